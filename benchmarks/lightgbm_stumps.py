"""Training against LightGBM's stumps on materialised pair differences, both on two cores.

LightGBM gets the same features, a random sample of the bank that fits in memory, and the quickest
of several settings. Making its table is not counted; distlbp's time is all of `train`. Needs 7 GB
of memory.
"""

import shutil
import time
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import xarray as xr

import distlbp
from benchmarks.common import print_header, print_row, timed
from benchmarks.training_jobs import TEST, TOY, TRAIN
from distlbp.evaluation import ArrayTiles, ScoreMatrix, evaluate_matrix
from distlbp.faces import FaceBlock
from distlbp.kernels.stump_search import bin_differences
from distlbp.kernels.stump_sum import MAX_WEIGHT, StumpSum
from distlbp.learning.boosting import integer_weights
from distlbp.learning.row_blocks import row_blocks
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


class Problem(NamedTuple):
    """What LightGBM is given, and how many stumps it fits."""

    candidates: int
    genuine_pairs: int
    impostor_pairs: int
    stumps: int


class Point(NamedTuple):
    """How long training took for some stumps, and their test VR at FAR 0.1%."""

    seconds: float
    stumps: int
    rate: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.stumps:,} stumps, VR {self.rate:.1%}"


FULL = Problem(12_000, 20_000, 60_000, 2346)
SMALL = Problem(50, 50, 200, 4)
#: Times are compared at these shares of the best VR that both sides reach.
SHARES = (0.9, 1)
#: The VR is found after each so many stumps.
STEP = 64
SETTINGS = [
    {"learning_rate": 0.5, "feature_fraction": 0.02},
    {"learning_rate": 1.0, "feature_fraction": 0.01},
]
SIDES = ("left_child", "right_child")
FIXED = {"objective": "binary", "num_leaves": 2, "num_threads": 2, "force_col_wise": True}
BINNING = {"max_bin": 31, "bin_construct_sample_cnt": 10_000, "enable_bundle": False, "verbose": -1}


def sampled_bank(model, count, rng):
    """A model's arrays with `count` random candidates in place of its stumps."""
    method = model.method
    bands = window_bank(method.size, method.labellings(model.learnt), method.sides)
    drawn = []
    for band in rng.choice(bands, count):
        strip = rng.integers(len(band.strips))
        span = rng.integers(len(band.spans), size=1)
        drawn.append(band.candidates(strip, span, rng.integers(64)))
    columns = zip(CANDIDATE_FIELDS, np.concatenate(drawn).T, strict=True)
    learnt = xr.Dataset({f"stump_{name}": ("stump", values) for name, values in columns})
    return learnt.assign(code_label=model.learnt["code_label"])


def encode_faces(method, learnt, faces):
    rows = np.arange(count_samples(faces))
    landmarks = landmarks_in_box(faces)
    features = []
    for block in row_blocks(len(rows)):
        crops = FaceBlock(read_rows(faces, "image", rows[block]), landmarks[block])
        features.append(method.encode(learnt, crops))
    return np.concatenate(features)


def rates_by_stumps(rows, comparator, table, step):
    """The test VR at FAR 0.1% after each `step` stumps."""
    scores = np.zeros((len(rows), len(rows)), np.float32)
    rates = {}
    for part in row_blocks(rows.shape[1], step):
        stumps = StumpSum(comparator.thresholds[part], comparator.weights[part])
        scores += stumps.compare(rows[:, part], stumps.prepare(rows[:, part]))
        found = evaluate_matrix(ScoreMatrix(ArrayTiles(scores, symmetric=True), table, table))
        rates[part.stop] = found.to_json()["masks"]["all"]["vr_at_far"].get("0.001") or 0
    return rates


def bin_pairs(counts, subjects, problem, rng):
    """The seconds that LightGBM takes to bin the table of pair differences, and its dataset."""
    genuine = genuine_pairs(subjects, 1, problem.genuine_pairs, rng)
    pairs = np.concatenate([genuine, impostor_pairs(subjects, 1, problem.impostor_pairs, rng)])
    table = bin_differences(counts.T, pairs).T.astype(np.float32)
    labels = np.arange(len(pairs)) < len(genuine)
    return timed(lambda: lightgbm.Dataset(table, labels, params=BINNING).construct())


def fit_lightgbm(data, settings, stumps):
    """Each stump's column, the stumps as a comparator, and the seconds after each of them."""
    seconds = {}
    start = time.perf_counter()

    def note_time(state):
        seconds.setdefault(state.model.num_trees(), time.perf_counter() - start)

    booster = lightgbm.train(FIXED | BINNING | settings, data, stumps, callbacks=[note_time])
    roots = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
    answers = [[root[side]["leaf_value"] for side in SIDES] for root in roots]
    thresholds = np.array([root["threshold"] for root in roots]).astype(int)
    comparator = StumpSum(thresholds, integer_weights(np.array(answers), MAX_WEIGHT)[0])
    return [root["split_feature"] for root in roots], comparator, seconds


def lightgbm_points(model, training, test, problem):
    """The points that LightGBM's training passes through, with each of the settings."""
    rng = np.random.default_rng(0)
    bank = sampled_bank(model, problem.candidates, rng)
    subjects = pd.factorize(table_of(training)["subject"])[0]
    binning, data = bin_pairs(encode_faces(model.method, bank, training), subjects, problem, rng)
    test_counts = encode_faces(model.method, bank, test)
    for settings in SETTINGS:
        columns, comparator, seconds = fit_lightgbm(data, settings, problem.stumps)
        rates = rates_by_stumps(test_counts[:, columns], comparator, table_of(test), STEP)
        for stumps, rate in rates.items():
            yield Point(binning + seconds[stumps], stumps, rate)


def measure(bench):
    training = select_where(bench.faces, TRAIN)
    test = select_where(bench.faces, TEST)
    problem = bench.size(FULL, SMALL)
    path = bench.folder / "equal.zarr"
    settings = bench.size({}, TOY) | {"normalize": "none"}  # Both sides are plain sums of stumps.

    def train(stumps):
        """The seconds that distlbp takes, its model, and the VR by the number of stumps."""
        shutil.rmtree(path, ignore_errors=True)
        chosen = settings | {"stumps": stumps}
        seconds, _ = timed(lambda: distlbp.train(training, path, settings=chosen))
        model = Model.open(path)
        rows = encode_faces(model.method, model.learnt, test)
        return seconds, model, rates_by_stumps(rows, model.comparator, table_of(test), STEP)

    train(SMALL.stumps)  # Loads the kernels.
    seconds, model, rates = train(problem.stumps)
    whole = Point(seconds, problem.stumps, rates[problem.stumps])
    points = list(lightgbm_points(model, training, test, problem))
    best = max(points, key=lambda point: point.rate)

    print_header("Test VR at FAR 0.1%", "distlbp", "LightGBM")
    for share in SHARES:
        target = share * min(best.rate, max(rates.values()))
        theirs = min(point for point in points if point.rate >= target)
        stumps = min(count for count, rate in rates.items() if rate >= target)
        seconds, _, reached = train(stumps)
        ours = Point(seconds, stumps, reached[stumps])
        print_row(f"At least {target:.1%}", ours, theirs)
    print_row("All of distlbp's stumps, and LightGBM's best", whole, best)
    bench.gap("Boosting to equal accuracy", ours.seconds, "LightGBM", theirs.seconds, 1)
