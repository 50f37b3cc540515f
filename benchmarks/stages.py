"""Whole stages: against a peer, their floor and the release, and on one worker against two."""

import json
import os
import shutil
import time
from contextlib import nullcontext

import cv2
import dask
import numpy as np
import zarr
from PIL import Image
from zarr.codecs import Crc32cCodec

import distlbp
from benchmarks.common import NO_SLOWER, print_header, print_row, timed
from benchmarks.processes import CHECKOUT
from benchmarks.stage_times import stage_times
from distlbp.formats.sources import read_source
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stores.features import stored_comparator
from distlbp.stores.read import Store
from distlbp.stores.samples import count_samples, select

#: Each decodes a file to an array of grey levels. Pillow is the one that ingest uses.
DECODERS = {
    "Pillow": lambda file: np.asarray(Image.open(file).convert("L")),
    "OpenCV": lambda file: cv2.imread(file, cv2.IMREAD_GRAYSCALE),
}


def evaluation(features, path):
    """Queries against other targets, so that no half of the matrix comes for free."""
    from sklearn.metrics import roc_curve

    rows = np.arange(count_samples(features))
    scores = distlbp.match(select(features, rows[::2]), select(features, rows[1::2]), path)
    with dask.config.set(num_workers=1):
        ours, found = timed(lambda: distlbp.evaluate(path, allow_overlap=True), 4)
    kept = (scores["query_digest"] != scores["target_digest"]).to_numpy()
    genuine = (scores["query_subject"] == scores["target_subject"]).to_numpy()[kept]
    values = scores["score"].to_numpy()[kept]
    theirs, (far, vr, _) = timed(lambda: roc_curve(genuine, values, drop_intermediate=False))
    for rate, reached in found["masks"]["all"]["vr_at_far"].items():
        assert reached is None or reached == vr[far <= float(rate)].max()
    shutil.rmtree(path)
    work = f"Exact evaluation of {values.size / 1e6:.0f} million scores from Zarr, one core"
    print_row(
        work,
        f"{ours:.2f} s",
        "scikit-learn `roc_curve` in memory",
        f"{theirs:.1f} s",
        f"{theirs / ours:.0f}× faster",
    )


def decode(files, decoder):
    for file in files:
        decoder(file)


def decoding(bench, ours):
    """The same workers only decode the files, and keep nothing."""
    files = read_source(bench.source)["location"].tolist()
    work = f"Ingest of {len(files):,} images, cluster already up"
    for name, decoder in DECODERS.items():
        floor = timed(lambda d=decoder: map_tasks("decode", decode, batches(files, 16), d), 2)[0]
        peer = f"decoding the files alone with {name}"
        print_row(work, f"{ours:.2f} s", peer, f"{floor:.2f} s", f"{ours / floor:.2f}× the time")
        bench.gap(work, ours, peer, floor, 1 / 1.5)


def kernel_and_write(units, stored, comparator, layout, path):
    """One worker's share of the bare work: the kernel on rows in memory, and Zarr's own write."""
    array, spent = zarr.open_array(path, mode="r+"), 0
    for unit in units:
        rows, columns = layout.region(unit)
        queries, targets = stored[rows], stored[columns]
        start = time.perf_counter()
        tile = comparator.compare(queries, comparator.prepare(targets))
        spent += time.perf_counter() - start
        tile = np.ascontiguousarray(tile)
        mirror = np.ascontiguousarray(tile.T)
        start = time.perf_counter()
        array[rows, columns] = tile
        if rows != columns:
            array[columns, rows] = mirror
        spent += time.perf_counter() - start
    return spent


def match_overhead(features, ours, folder, workers):
    layout, path = Store.open(folder / "scores.zarr").layout, folder / "bare"
    units = [unit for unit in np.ndindex(layout.grid) if unit[0] <= unit[1]]
    shares, times = [units[k::workers] for k in range(workers)], []
    for _ in range(2):
        options = {"shape": layout.shape, "chunks": layout.chunks, "compressors": [Crc32cCodec()]}
        zarr.create_array(path, dtype="float32", overwrite=True, **options)
        shared = (
            Store.open(folder / "features.zarr").bulk,
            stored_comparator(features),
            layout,
            path,
        )
        times.append(np.mean(map_tasks("bare", kernel_and_write, shares, *shared)))
    stored = zarr.open_array(folder / "scores.zarr/score")
    np.testing.assert_array_equal(zarr.open_array(path)[-3000:], stored[-3000:])
    shutil.rmtree(path)
    work = f"The `match` stage at {count_samples(features):,}², two workers"
    peer = "its kernel plus a bare Zarr write"
    print_row(
        work, f"{ours:.2f} s", peer, f"{min(times):.2f} s", f"{ours / min(times):.2f}× the time"
    )


def measure(bench):
    folder, method = bench.folder / "stages", bench.size("mblbp-boost", "lbp-chi2")
    arguments, repeats = (str(bench.source), folder, method), bench.size(3, 1)
    search = {"PYTHONPATH": f"{bench.release.folder}{os.pathsep}{CHECKOUT}"}
    script = "-m", "benchmarks.stage_times", *arguments, bench.size(2, 0)
    release = json.loads(bench.release.python(*script, environment=search).output)

    def cluster(workers):
        return nullcontext() if bench.is_toy else distlbp.connect(workers=workers)

    with cluster(1):
        one = stage_times(*arguments, min(2, repeats))
    print_header("Work", "distlbp", "Against", "Its time", "Ratio")
    with cluster(2):
        two = stage_times(*arguments, repeats)
        decoding(bench, two["Ingest"])
        features = distlbp.open_dataset(folder / "features.zarr")
        match_overhead(features, two["Match"], folder, 2)
    evaluation(features, folder / "halves.zarr")
    print_header("Stage", "One worker", "Two workers", "Ratio", "The release, on two", "Ratio")
    for stage, ours in two.items():
        cells = [f"{one[stage]:.2f} s", f"{ours:.2f} s", f"{one[stage] / ours:.2f}×"]
        work = f"{stage} {count_samples(features):,} images"
        print_row(work, *cells, f"{release[stage]:.2f} s", f"{release[stage] / ours:.1f}×")
        bench.gap(work, ours, "the release", release[stage], NO_SLOWER)
    for name in ("faces", "features", "scores"):
        shutil.rmtree(folder / f"{name}.zarr")
