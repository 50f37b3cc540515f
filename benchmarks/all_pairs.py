"""Exact evaluation of all pairs, with intervals and the report, against a script and the release.

    python -m benchmarks.all_pairs [embeddings] [boosted] [stored] [resumed] [--rows N] [--work DIR]

Each contender is a process of its own, so the times include its start. `resumed` is 125 billion
pairs, killed half way and resumed; it runs only when it is named.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

import distlbp
from benchmarks import limits
from benchmarks.common import Workbench, print_header, print_row
from distlbp.stages.match import match_features
from distlbp.stores.features import with_fingerprint
from distlbp.stores.samples import count_samples, load, select, table_of, with_table
from distlbp.stores.write import write_store

IMAGES_PER_SUBJECT = 10
#: The tile script takes the fastest of these numbers of rows in a block.
BLOCK_ROWS = (2000, 4000)
MASKS = {
    "same camera": "query.camera == target.camera",
    "other camera": "query.camera != target.camera",
    "later": "query.session > target.session",
}

# It keeps the genuine scores and the highest 0.1% of the impostors', and prints one VR.
TILE_SCRIPT = """
import sys
import numpy as np

rows = np.load(sys.argv[1])
subjects = np.load(sys.argv[2])
block = int(sys.argv[3])
rows /= np.linalg.norm(rows, axis=1, keepdims=True)
sizes = np.bincount(subjects)
kept = (len(rows) ** 2 - sizes @ sizes) // 2 // 1000 + 1
genuine, highest, floor = [], np.empty(0, np.float32), -np.inf
for top in range(0, len(rows), block):
    for left in range(top, len(rows), block):
        scores = rows[top : top + block] @ rows[left : left + block].T
        if top == left:
            scores[np.tri(len(scores), dtype=bool)] = -np.inf
        same = subjects[top : top + block, None] == subjects[left : left + block]
        if same.any():
            genuine.append(scores[same & (scores > -np.inf)])
            scores[same] = -np.inf
        highest = np.concatenate([highest, scores[scores > floor]])
        if len(highest) > 2 * kept:
            highest = np.partition(highest, -kept)[-kept:]
            floor = highest[0]
print(np.mean(np.concatenate(genuine) > np.partition(highest, -kept)[-kept]))
"""

# It prints the bytes that the process has read, where the system counts them.
EVALUATION = """
import json, sys
import distlbp, psutil

kind, path, out, masks = sys.argv[1:]
scores = path if kind == "scores" else distlbp.similarity(path, path)
distlbp.evaluate(scores, json.loads(masks), intervals=True, out=out, allow_overlap=True)
print(getattr(psutil.Process().io_counters(), "read_chars", 0))
"""


def sample_table(count):
    numbers = np.arange(count)
    columns = {"path": numbers.astype(str), "subject": (numbers // IMAGES_PER_SUBJECT).astype(str)}
    return pd.DataFrame(columns | {"camera": numbers % 3, "session": numbers % 4})


def embeddings(bench, count, length):
    """The folder of a store of generated embeddings, and of the same as NumPy's files."""
    folder = bench.folder / f"all-pairs-{count}x{length}"
    if not (folder / "features.zarr").exists():
        folder.mkdir(exist_ok=True)
        random = np.random.default_rng(0)
        subjects = np.arange(count) // IMAGES_PER_SUBJECT
        rows = random.standard_normal((subjects[-1] + 1, length), np.float32)[subjects]
        rows += np.float32((length / 40) ** 0.25) * random.standard_normal(rows.shape, np.float32)
        np.save(folder / "rows.npy", rows)
        np.save(folder / "subjects.npy", subjects)
        sample_table(count).to_csv(folder / "samples.csv", index=False)
        files = folder / "rows.npy", folder / "samples.csv", folder / "features.zarr"
        distlbp.import_embeddings(*files, name="generated")
    return folder


def boosted_features(bench, count):
    """A store of `mblbp-boost` features: the bench's faces, repeated with a little noise."""
    path = bench.folder / f"all-pairs-boosted-{count}.zarr"
    if not path.exists():
        features = load(bench.features(), "feature")
        faces = count_samples(features)
        copies, originals = np.divmod(np.arange(count), faces)
        repeated = select(features, originals)
        rows = repeated["feature"].to_numpy()
        rows = rows + np.random.default_rng(0).integers(2, size=rows.shape, dtype=rows.dtype)
        subjects = table_of(repeated)["subject"].astype(str).to_numpy(object)
        table = sample_table(count).assign(subject=subjects + "-" + copies.astype(str))
        table["digest"] = table["path"]
        repeated = with_table(repeated.assign(feature=(repeated["feature"].dims, rows)), table)
        write_store(with_fingerprint(repeated), path, "repeat")
    return path


def evaluate(version, kind, path, masks=None, before=lambda: None, repeats=2):
    """The fastest of some evaluations, and their masks' results. The first may compile kernels."""
    out = path.with_suffix(".out")
    runs = []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        before()
        runs.append(version.python("-c", EVALUATION, kind, path, out, json.dumps(masks or {})))
    return min(runs, key=lambda run: run.seconds), read_masks(out)


def read_masks(out):
    (method,) = json.loads((out / "results.json").read_text())["methods"].values()
    return method["masks"]


def assert_same_figures(ours, released):
    for name, theirs in released.items():
        mask = ours[name]
        assert (mask["eer"], mask["worst"]) == (theirs["eer"], theirs["worst"]), name
        assert mask["vr_at_far"].items() >= theirs["vr_at_far"].items(), name
        thresholds = mask["thresholds"]["vr_at_far"]
        assert thresholds.items() >= theirs["thresholds"]["vr_at_far"].items(), name


def report(bench, work, ours, against, theirs, goal, note):
    ratio = f"{theirs.seconds / ours.seconds:.2f}×"
    print_row(
        work,
        f"{ours.seconds:.1f}",
        f"{ours.memory:.2f}",
        against,
        f"{theirs.seconds:.1f}",
        ratio,
        note,
    )
    bench.gap(work, ours.seconds, against, theirs.seconds, goal)


def measure_embeddings(bench, count=None):
    # By its module's name, so that another process finds it when this file runs as a script.
    against_script = import_module("benchmarks.all_pairs").against_script
    limits.at_each_level(partial(against_script, count or bench.size(60_000, 600)), bench)


def against_script(count, bench):
    folder = embeddings(bench, count, 512)
    out = folder / "out"
    options = "--embeddings", f"generated={folder / 'rows.npy'}", "--no-store-scores"
    runs = []
    for _ in range(bench.size(2, 1)):  # The first may compile kernels.
        shutil.rmtree(out, ignore_errors=True)
        runs.append(bench.ours.command("run", folder / "samples.csv", "--out", out, *options))
    ours = min(runs, key=lambda run: run.seconds)
    masks = read_masks(out)
    files = folder / "rows.npy", folder / "subjects.npy"
    scripts = [bench.ours.python("-c", TILE_SCRIPT, *files, rows) for rows in BLOCK_ROWS]
    script = min(scripts, key=lambda run: run.seconds)
    # Our cosines are of 16-bit rows, so a few scores near the threshold change sides.
    gap = abs(float(script.output) - masks["all"]["vr_at_far"]["0.001"])
    assert gap <= 10 / masks["all"]["genuine"] + 1e-4, f"VR differs by {gap}"
    lowest = [far for far, vr in masks["all"]["vr_at_far"].items() if vr is not None][-1]
    note = f"FARs down to {lowest}; VR differs by {gap:.5f}"
    work = f"All pairs of {count:,} × 512, with {limits.LEVEL}"
    report(bench, work, ours, "The tile script", script, 1.25, note)


def measure_boosted(bench, count=None):
    count = count or bench.size(60_000, 600)
    path = boosted_features(bench, count)
    for version in bench.size([bench.ours, bench.release], []):  # Compiles the kernels.
        evaluate(version, "features", boosted_features(bench, count // 6), MASKS, repeats=1)
    ours, masks = evaluate(bench.ours, "features", path, MASKS, repeats=1)
    released, its_masks = evaluate(bench.release, "features", path, MASKS, repeats=1)
    assert_same_figures(masks, its_masks)
    work = f"All pairs of {count:,} `mblbp-boost` faces, with three masks"
    report(bench, work, ours, "The release", released, 2.5, "The same figures")


def measure_stored(bench, count=None):
    count = count or bench.size(30_000, 600)
    folder = embeddings(bench, count, 128)
    path = folder / "scores.zarr"
    distlbp.match(folder / "features.zarr", folder / "features.zarr", path)
    files = [file for file in (path / "score").rglob("*") if file.is_file()]

    def drop_from_page_cache():
        os.sync()
        for file in files:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    options = {"before": drop_from_page_cache, "repeats": bench.size(2, 1)}
    ours, masks = evaluate(bench.ours, "scores", path, **options)
    released, its_masks = evaluate(bench.release, "scores", path, **options)
    assert_same_figures(masks, its_masks)
    gigabytes = [int(run.output) / 1e9 for run in (ours, released)]
    note = f"{gigabytes[0]:.1f} GB read against {gigabytes[1]:.1f}"
    note += f"; one triangle has {2 * count**2 / 1e9:.1f}"
    report(bench, f"A stored {count:,}² matrix, from disk", ours, "The release", released, 2, note)


def measure_resumed(bench, count=None):
    """Kill an evaluation once half of its tiles are saved, and run it again."""
    count = count or 500_000
    path = embeddings(bench, count, 128) / "features.zarr"
    out = path.with_suffix(".out")
    shutil.rmtree(out, ignore_errors=True)
    features = distlbp.open_dataset(path)
    side = match_features(features, features)["score"].data.numblocks[0]
    tiles = side * (side + 1) // 2

    def saved_tiles():
        parts = (file.name.split("-") for file in out.glob(".evaluation/*-count-*-*-*-*[0-9]"))
        return sum(int(stop) - int(start) for *_, start, stop in parts if start.isdigit())

    arguments = "-c", EVALUATION, "features", path, out, "{}"
    environment = os.environ | {"PYTHONPATH": str(bench.ours.folder)}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-P", *arguments], env=environment) as process:
        while saved_tiles() < tiles / 2:
            assert process.poll() is None, "It ended before half was saved; give more --rows."
            time.sleep(0.2)
        process.kill()
    before = time.perf_counter() - start
    saved = saved_tiles()
    resumed = bench.ours.python(*arguments)

    whole = read_masks(out)["all"]
    sizes = np.bincount(np.arange(count) // IMAGES_PER_SUBJECT)
    assert (whole["genuine"], whole["impostor"]) == (
        sizes @ sizes - count,
        count**2 - sizes @ sizes,
    )
    lowest = [far for far, vr in whole["vr_at_far"].items() if vr is not None][-1]
    note = (
        f"Killed after {before:.1f} s with {saved:,} of {tiles:,} tiles saved, and resumed in "
        f"{resumed.seconds:.1f} s; FARs down to {lowest}"
    )
    seconds = f"{before + resumed.seconds:.1f}"
    print_row(f"All pairs of {count:,} × 128", seconds, f"{resumed.memory:.2f}", "", "", "", note)


ROWS = {"embeddings": measure_embeddings, "boosted": measure_boosted, "stored": measure_stored}


def measure(bench, names=tuple(ROWS), count=None):
    print_header("Work", "Seconds", "GB", "Against", "Its seconds", "Speed ratio", "Notes")
    for name in names:
        (ROWS | {"resumed": measure_resumed})[name](bench, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="embeddings, boosted, stored or resumed")
    parser.add_argument("--rows", type=int, help="samples in place of the full size")
    parser.add_argument("--manifest", type=Path, help="real faces, such as LFW; else drawn ones")
    parser.add_argument("--work", type=Path, help="keep faces, features and scores here")
    parser.add_argument("--toy", action="store_true", help="only see that it works")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        bench = Workbench(work, options.manifest and options.manifest.resolve(), options.toy)
        measure(bench, options.names or tuple(ROWS), options.rows)


if __name__ == "__main__":
    main()
