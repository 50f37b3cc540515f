"""IJB-C's 1:1 protocol on generated embeddings: one command against the usual NumPy procedure."""

import json
import shutil

import numpy as np
import pandas as pd

from benchmarks.common import print_header, print_row, timed

IMAGES, ENROLLED, PROBES, PAIRS, LENGTH = 469_375, 3_531, 19_593, 15_658_489, 512
FARS = ("1e-06", "1e-05", "0.0001", "0.001", "0.01", "0.1")
GOAL = 10
_BLOCK = 100_000


def generate(folder, scale):
    """IJB-C's images and pairs times `scale`. Each probe has one mate, as there."""
    rng, meta = np.random.default_rng(0), folder / "meta"
    meta.mkdir(parents=True, exist_ok=True)
    images = round(IMAGES * scale)
    enrolled, probes = (round(count * scale**0.5) for count in (ENROLLED, PROBES))
    subjects = np.r_[np.arange(enrolled), rng.integers(enrolled, size=probes)]
    numbers = rng.permutation(8 * len(subjects))[: len(subjects)]
    sizes = rng.lognormal(0, 1.2, len(subjects))
    sizes = 1 + rng.multinomial(images - len(subjects), sizes / sizes.sum())
    owners = np.repeat(np.arange(len(subjects)), sizes)
    media = np.cumsum((rng.random(images) < 0.25) | (np.diff(owners, prepend=-1) > 0))
    names = [f"{number}.jpg" for number in range(1, images + 1)]

    def write(name, columns):
        path = meta / f"ijbc_{name}.txt"
        pd.DataFrame(dict(enumerate(columns))).to_csv(path, sep=" ", header=False, index=False)

    write("face_tid_mid", [names, numbers[owners], media])
    points = rng.uniform(20, 200, (10, images)).round(3)
    write("name_5pts_score", [names, *points, rng.uniform(0.3, 1, images).round(3)])
    cells = enrolled * probes
    is_listed = rng.random(cells, np.float32) < (PAIRS * scale - probes) / cells
    is_listed[subjects[enrolled:] * probes + np.arange(probes)] = True
    first, second = np.divmod(np.flatnonzero(is_listed), probes)
    labels = (first == subjects[enrolled + second]).astype(np.int8)
    write("template_pair_label", [numbers[first], numbers[enrolled + second], labels])

    people = rng.standard_normal((enrolled, LENGTH), np.float32)
    sittings = people[subjects] + 1.7 * rng.standard_normal((len(subjects), LENGTH), np.float32)
    rows = np.lib.format.open_memmap(folder / "rows.npy", "w+", np.float32, (images, LENGTH))
    for start in range(0, images, _BLOCK):
        block = sittings[owners[start : start + _BLOCK]]
        rows[start : start + _BLOCK] = block + 2 * rng.standard_normal(block.shape, np.float32)
    rows.flush()
    return len(first)


def usual_procedure(folder):
    """VR at each FAR: the highest whose FAR does not exceed it."""
    from sklearn.metrics import roc_curve

    def read(name):
        return pd.read_csv(folder / f"meta/ijbc_{name}.txt", sep=" ", header=None)

    templates, media = read("face_tid_mid")[[1, 2]].to_numpy().T
    first, second, labels = read("template_pair_label").to_numpy().T
    rows = np.load(folder / "rows.npy")
    rows *= read("name_5pts_score")[[11]].to_numpy(np.float32)
    numbers = np.unique(templates)
    pooled = np.zeros((len(numbers), rows.shape[1]))
    for place, number in enumerate(numbers):
        (own,) = np.where(templates == number)
        for each in np.unique(media[own]):
            pooled[place] += rows[own[media[own] == each]].mean(axis=0)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    places = np.zeros(numbers.max() + 1, int)
    places[numbers] = np.arange(len(numbers))
    scores = np.zeros(len(labels))
    for start in range(0, len(scores), _BLOCK):
        part = slice(start, start + _BLOCK)
        scores[part] = np.sum(pooled[places[first[part]]] * pooled[places[second[part]]], -1)
    far, vr, _ = roc_curve(labels, scores)
    return {name: vr[far <= float(name)].max() for name in FARS}


def one_command(version, folder):
    """The finished command, and VR at each FAR."""
    shutil.rmtree(out := folder / "out", ignore_errors=True)
    options = "--protocol", "ijb-c", "--embeddings", f"net={folder / 'rows.npy'}"
    finished = version.command("run", folder, "--out", out, *options)
    results = json.loads((out / "results.json").read_text())
    return finished, results["methods"]["net"]["masks"]["all"]["vr_at_far"]


def measure(bench):
    folder = bench.folder / "ijb"
    pairs = generate(folder, bench.size(1, 0.01))
    # The first run may compile kernels, and competes with the writing of the generated files.
    for _ in range(bench.size(2, 1)):
        run, ours = one_command(bench.ours, folder)
    usual_seconds, usual = timed(lambda: usual_procedure(folder))
    gap = max(abs(ours[name] - usual[name]) for name in FARS if ours[name] is not None)
    assert gap <= bench.size(0.001, 0.01), f"VR differs by {gap}"
    print_header(f"IJB-C 1:1, {pairs:,} pairs", "Seconds", "VR at FAR 0.01%", "GB")
    print_row("NumPy and `roc_curve`", f"{usual_seconds:.1f}", f"{usual['0.0001']:.4f}", "")
    figures = f"{run.seconds:.1f}", f"{ours['0.0001']:.4f}", f"{run.memory:.2f}"
    print_row("`distlbp run`, to the report", *figures)
    print(f"\n{usual_seconds / run.seconds:.1f}× as fast; no VR differs by more than {gap:.5f}.")
    bench.gap("`run` at IJB-C's size", run.seconds, "NumPy and `roc_curve`", usual_seconds, GOAL)
