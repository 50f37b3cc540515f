"""Training against LightGBM's stumps on materialised pair differences, both on two cores.

LightGBM gets the same features, a random sample of the bank that fits in memory, and the quickest
of several settings. Making its table is not counted; distlbp's time is all of `train`.
"""

import shutil
import time

import lightgbm
import numpy as np
import pandas as pd
import xarray as xr

import distlbp
from benchmarks.common import print_header, print_row, timed
from benchmarks.training_jobs import TOY
from distlbp.evaluation import ArrayTiles, ScoreMatrix, evaluate_matrix
from distlbp.faces import FaceBlock
from distlbp.kernels.stump_search import bin_differences
from distlbp.kernels.stump_sum import MAX_WEIGHT, StumpSum
from distlbp.learning.boosting import integer_weights
from distlbp.learning.training_pairs import genuine_pairs, impostor_pairs
from distlbp.learning.windows import CANDIDATE_FIELDS, window_bank
from distlbp.stages.model import Model
from distlbp.stores.samples import (
    count_samples,
    landmarks_in_box,
    read_rows,
    select_where,
    table_of,
)

#: Candidates, genuine and impostor pairs, and stumps.
FULL, SMALL = (12_000, 20_000, 60_000, 2346), (50, 50, 200, 4)
SETTINGS = [
    {"learning_rate": 0.5, "feature_fraction": 0.02},
    {"learning_rate": 1.0, "feature_fraction": 0.01},
]
FIXED = {"objective": "binary", "num_leaves": 2, "num_threads": 2, "force_col_wise": True}
BINNING = {"max_bin": 31, "bin_construct_sample_cnt": 10_000, "enable_bundle": False, "verbose": -1}


def sampled_bank(model, count, rng):
    method = model.method
    bands = window_bank(method.size, method.labellings(model.learnt), method.sides)
    drawn = [
        band.candidates(rng.integers(len(band.strips)), rng.integers(len(band.spans), size=1), bin)
        for band, bin in zip(rng.choice(bands, count), rng.integers(64, size=count), strict=True)
    ]
    columns = zip(CANDIDATE_FIELDS, np.concatenate(drawn).T, strict=True)
    learnt = xr.Dataset({f"stump_{name}": ("stump", values) for name, values in columns})
    return learnt.assign(code_label=model.learnt["code_label"])


def encoded(method, learnt, faces):
    blocks = np.array_split(np.arange(count_samples(faces)), -(-count_samples(faces) // 256))
    landmarks = landmarks_in_box(faces)
    crops = (FaceBlock(read_rows(faces, "image", b), landmarks[b]) for b in blocks)
    return np.concatenate([method.encode(learnt, block) for block in crops])


def rates_by_stumps(rows, comparator, table, step):
    """The test VR at FAR 0.1% after each `step` stumps."""
    scores, rates = np.zeros((len(rows), len(rows)), np.float32), {}
    for start in range(0, rows.shape[1], step):
        part = slice(start, start + step)
        stumps = StumpSum(comparator.thresholds[part], comparator.weights[part])
        scores += stumps.compare(rows[:, part], stumps.prepare(rows[:, part]))
        found = evaluate_matrix(ScoreMatrix(ArrayTiles(scores, symmetric=True), table, table))
        at_far = found.to_json()["masks"]["all"]["vr_at_far"]
        rates[min(start + step, rows.shape[1])] = at_far.get("0.001") or 0
    return rates


def lightgbm_runs(model, training, test, candidates, most_genuine, most_impostor, stumps):
    """For each setting, (seconds, test VR, stumps) as training goes."""
    rng = np.random.default_rng(0)
    bank, subjects = (
        sampled_bank(model, candidates, rng),
        pd.factorize(table_of(training)["subject"])[0],
    )
    counts, test_counts = (encoded(model.method, bank, faces) for faces in (training, test))
    genuine = genuine_pairs(subjects, 1, most_genuine, rng)
    pairs = np.concatenate([genuine, impostor_pairs(subjects, 1, most_impostor, rng)])
    table = bin_differences(counts.T, pairs).T.astype(np.float32)
    labels = np.arange(len(pairs)) < len(genuine)
    binning, data = timed(lambda: lightgbm.Dataset(table, labels, params=BINNING).construct())
    for settings in SETTINGS:
        moments = [time.perf_counter()]
        note_time = [lambda _, moments=moments: moments.append(time.perf_counter())]
        booster = lightgbm.train(FIXED | BINNING | settings, data, stumps, callbacks=note_time)
        roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
        answers = [
            [root[f"{side}_child"]["leaf_value"] for side in ("left", "right")] for root in roots
        ]
        thresholds = np.array([root["threshold"] for root in roots]).astype(int)
        comparator = StumpSum(thresholds, integer_weights(np.array(answers), MAX_WEIGHT)[0])
        rows = test_counts[:, [root["split_feature"] for root in roots]]
        rates = rates_by_stumps(rows, comparator, table_of(test), 138)
        yield [(binning + moments[k] - moments[0], rate, k) for k, rate in rates.items()]


def measure(bench):
    training, test = (
        select_where(bench.faces, f"split == '{split}'") for split in ("train", "test")
    )
    path, settings = bench.folder / "equal.zarr", bench.size({}, TOY)
    settings = settings | {"normalize": "none"}  # Both sides are plain sums of stumps.

    def train(stumps):
        shutil.rmtree(path, ignore_errors=True)
        return timed(lambda: distlbp.train(training, path, settings=settings | {"stumps": stumps}))[
            0
        ]

    train(bench.size(FULL[-1], 20))
    model = Model.open(path)
    runs = list(lightgbm_runs(model, training, test, *bench.size(FULL, SMALL)))
    rates = rates_by_stumps(
        encoded(model.method, model.learnt, test), model.comparator, table_of(test), 48
    )
    target = min(max(rates.values()), max(rate for run in runs for _, rate, _ in run))
    theirs, _, trees = min(point for run in runs for point in run if point[1] >= target)
    stumps = min(count for count, rate in rates.items() if rate >= target)
    ours = min(train(stumps) for _ in range(2))
    print_header("Test VR at FAR 0.1%", "distlbp", "LightGBM")
    print_row(
        f"{target:.1%}", f"{ours:.1f} s, {stumps:,} stumps", f"{theirs:.1f} s, {trees:,} stumps"
    )
    bench.gap("Boosting to equal accuracy", ours, "LightGBM", theirs, 1)
