"""Whole stages: against a peer, against their own kernel, and on one worker against two."""

import shutil
import time
from collections import defaultdict
from unittest import mock

import dask
import numpy as np
import zarr
from sklearn.metrics import roc_curve
from zarr.codecs import Crc32cCodec

import distlbp
from benchmarks.common import print_header, print_row, timed
from distlbp.learning.candidate_search import CandidateSearch
from distlbp.runtime.tasks import map_tasks
from distlbp.stores.store import Store

FRGC_IMAGES = 16_028


def evaluation(bench):
    """Queries against other targets, so that no half of the matrix comes for free."""
    features, path = bench.features(), bench.folder / "halves.zarr"
    rows = np.arange(len(features.samples))
    scores = distlbp.match(features.take(rows[::2]), features.take(rows[1::2]), path)
    with dask.config.set(num_workers=1):
        ours, found = timed(lambda: distlbp.evaluate(path, allow_overlap=True), 4)
    kept = (scores["query_digest"] != scores["target_digest"]).to_numpy()
    genuine = (scores["query_subject"] == scores["target_subject"]).to_numpy()[kept]
    values = scores["score"].to_numpy()[kept]
    theirs, (far, vr, _) = timed(lambda: roc_curve(genuine, values, drop_intermediate=False))
    for rate, reached in found["masks"]["all"]["vr_at_far"].items():
        assert reached == vr[far <= float(rate)].max()
    shutil.rmtree(path)
    work = f"Exact evaluation of {values.size / 1e6:.0f} million scores from Zarr, one core"
    print_row(
        work,
        f"{ours:.2f} s",
        "scikit-learn `roc_curve` in memory",
        f"{theirs:.1f} s",
        f"{theirs / ours:.0f}× faster",
    )


def fresh(path, write):
    """A call that writes `path` anew each time, and is timed without the deletion."""
    shutil.rmtree(path, ignore_errors=True)
    return timed(write)[0]


def kernel_and_write(units, features, layout, path):
    """One worker's share of the bare work: the kernel on rows in memory, and Zarr's own write."""
    samples, array, spent = features.samples, zarr.open_array(path, mode="r+"), 0
    for unit in units:
        rows, columns = layout.region(unit)
        queries, targets = (samples.array.take(samples.rows[part]) for part in (rows, columns))
        start = time.perf_counter()
        tile = features.comparator.compare(queries, features.comparator.prepare(targets))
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
    for _ in range(3):
        options = {"shape": layout.shape, "chunks": layout.chunks, "compressors": [Crc32cCodec()]}
        zarr.create_array(path, dtype="float32", overwrite=True, **options)
        times.append(np.mean(map_tasks("bare", kernel_and_write, shares, features, layout, path)))
    stored = zarr.open_array(folder / "scores.zarr/score")
    np.testing.assert_array_equal(zarr.open_array(path)[-3000:], stored[-3000:])
    shutil.rmtree(path)
    work = f"The `match` stage at {FRGC_IMAGES:,}², two workers"
    peer = "its kernel plus a bare Zarr write"
    print_row(
        work, f"{ours:.2f} s", peer, f"{min(times):.2f} s", f"{ours / min(times):.2f}× the time"
    )


def stage_times(bench, model, features):
    folder, times, screens = bench.folder, {}, []
    faces = bench.faces.take(np.resize(np.arange(len(bench.faces)), FRGC_IMAGES))
    real_screen = CandidateSearch.screen

    def screen(*arguments):
        seconds, pool = timed(lambda: real_screen(*arguments))
        screens.append(seconds)
        return pool

    def best(name, write):
        return min(fresh(folder / name, lambda: write(folder / name)) for _ in range(3))

    times["Encode"] = best("encoded.zarr", lambda path: distlbp.encode(model, faces, path))
    times["Match"] = best("scores.zarr", lambda path: distlbp.match(features, features, path))
    training, path = bench.faces.where("split == 'train'"), folder / "trained.zarr"
    with mock.patch.object(CandidateSearch, "screen", screen):
        times["Whole training"] = fresh(path, lambda: distlbp.train(training, path))
    assert distlbp.open_dataset(path)["stump_weight"].equals(model.dataset["stump_weight"])
    # The first screen also loads the shards.
    times["Candidate screening"] = sum(screens[1:])
    return times


def measure(bench):
    model, features = bench.model(), bench.features()
    features = features.take(np.resize(np.arange(len(features.samples)), FRGC_IMAGES))
    print_header("Work", "distlbp", "Against", "Its time", "Ratio")
    evaluation(bench)
    times = defaultdict(list)
    for workers in (1, 2):
        with distlbp.connect(workers=workers):
            for stage, seconds in stage_times(bench, model, features).items():
                times[stage].append(seconds)
            if workers == 2:
                match_overhead(features, times["Match"][-1], bench.folder, workers)
    shutil.rmtree(bench.folder / "scores.zarr")
    print_header("Stage", "One worker", "Two workers", "Ratio")
    for stage, (one, two) in times.items():
        print_row(stage, f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}×")
