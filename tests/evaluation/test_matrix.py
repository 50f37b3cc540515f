import tracemalloc

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from evaluation.reference import (
    FARS,
    assert_equals_scikit_learn,
    draw_scores,
    evaluate,
    evaluation,
    same_subject,
    table,
    watched_tiles,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from distlbp.errors import DistlbpError
from distlbp.evaluation import ScoreMatrix, evaluate_matrix
from distlbp.evaluation.counts import Counts
from distlbp.evaluation.curve import Curve

FACES = table(np.repeat(np.arange(20), 10), session=np.tile(np.arange(10), 20))
GENUINE = same_subject(FACES, FACES)
OFF_DIAGONAL = ~np.eye(200, dtype=bool)
LATER = {"later": "query.session > target.session"}

SHAPES = {
    "around zero": lambda scores: scores / 10,
    "few ties": lambda scores: np.round(scores * 3),
    "large integers": lambda scores: np.round(1e6 + 2e4 * scores),
    "narrow and far": lambda scores: 1000 + scores / 50,
    "negative and narrow": lambda scores: -4096 + scores / 2,
    "many magnitudes": lambda scores: -np.exp(-8 * scores),
}


MANY_TASKS = {"cells_per_task": 4000}


@pytest.mark.parametrize("shape", SHAPES)
def test_equals_scikit_learn(rng, shape):
    scores = SHAPES[shape](draw_scores(rng, FACES, FACES))
    found = evaluate(scores, FACES, FACES, LATER, tile=(70, 48))
    assert (found["all"]["genuine"], found["all"]["impostor"]) == (1800, 38000)
    assert_equals_scikit_learn(found["all"], scores[OFF_DIAGONAL], GENUINE[OFF_DIAGONAL])
    kept = FACES["session"].to_numpy()[:, None] > FACES["session"].to_numpy()
    assert_equals_scikit_learn(found["later"], scores[kept], GENUINE[kept])


@pytest.mark.parametrize("shape", ["around zero", "large integers", "narrow and far"])
def test_curves_are_smooth(rng, shape):
    found = evaluate(SHAPES[shape](draw_scores(rng, FACES, FACES)), FACES, FACES)["all"]
    far, vr = np.array(found["roc"]["far"]), np.array(found["roc"]["vr"])
    assert 250 < len(far) < 500
    assert max(np.diff(far).max(), np.diff(vr).max()) < 0.015
    assert np.count_nonzero(far < 0.01) > 80
    widths = np.diff(found["histogram"]["edges"])
    assert 60 < len(widths) < 135
    assert widths.max() < 1.5 * widths.min()
    assert sum(found["histogram"]["impostor"]) >= 0.999 * 38000


def test_far_of_one_in_a_million(rng):
    query, target = table(np.arange(1010) // 2, "q"), table(np.arange(1000) // 2, "t")
    scores = draw_scores(rng, query, target, gap=4)
    found = evaluate(scores, query, target, tile=(512, 512))["all"]
    assert found["reasons"] == {}
    assert_equals_scikit_learn(found, scores.ravel(), same_subject(query, target).ravel())


AWKWARD = st.sampled_from([0.0, -0.0, np.inf, -np.inf, 1.0, 1.0000001192092896, -(2.0**-149)])


@given(
    arrays(np.float32, (6, 7), elements=AWKWARD | st.floats(width=32, allow_nan=False)),
    st.tuples(st.integers(3, 8), st.integers(3, 8)),
)
def test_any_floats_and_tiling(scores, tile):
    query, target = table([0, 0, 1, 2, 3, 9], "q"), table([0, 1, 1, 2, 3, 4, 5], "t")
    found = evaluate(scores, query, target, tile=tile)["all"]
    assert_equals_scikit_learn(found, scores.ravel(), same_subject(query, target).ravel())


@pytest.mark.parametrize("shape", ["around zero", "few ties"])
@pytest.mark.parametrize("identification", [False, True])
def test_nothing_depends_on_tiles_or_symmetry(rng, shape, identification):
    scores = SHAPES[shape](draw_scores(rng, FACES, FACES, symmetric=True))
    options = {"by": ["session"], "intervals": True, "identification": identification}
    options |= MANY_TASKS
    whole = evaluate(scores, FACES, FACES, LATER, tile=(200, 200), **options)
    assert evaluate(scores, FACES, FACES, LATER, tile=(37, 90), **options) == whole
    assert evaluate(scores, FACES, FACES, LATER, tile=(61, 61), symmetric=True, **options) == whole


def test_a_dask_client_changes_nothing(rng):
    scores = draw_scores(rng, FACES, FACES, symmetric=True)
    options = {"by": ["session"], "intervals": True, "identification": True, "symmetric": True}
    options |= MANY_TASKS
    alone = evaluate(scores, FACES, FACES, LATER, **options)
    loopback = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with Client(processes=False, n_workers=2, protocol="tcp://", host="127.0.0.1", **loopback):
        assert evaluate(scores, FACES, FACES, LATER, **options) == alone


@pytest.mark.parametrize(("by", "passes"), [([], 1), (["session"], 2)])
def test_reads_only_the_upper_triangle_once_per_pass(rng, by, passes):
    scores, read = draw_scores(rng, FACES, FACES, symmetric=True), []
    tiles = watched_tiles(scores, 100, True, lambda index, block: read.append(index) or block)
    evaluate_matrix(ScoreMatrix(tiles, FACES, FACES), LATER, intervals=True, by=by)
    assert read == [(0, 0), (0, 1), (1, 1)] * passes


def test_separated_scores():
    found = evaluate(GENUINE.astype(np.float32), FACES, FACES)["all"]
    assert (found["eer"], found["vr_at_far"]["0.0001"]) == (0, 1)
    assert found["worst"] == {"false_accepts": [], "false_rejects": []}


@pytest.mark.parametrize("zeros", [(0.0, 0.0), (0.0, -0.0), (np.inf, np.inf), (-np.inf, -np.inf)])
def test_all_tied_scores(zeros):
    found = evaluate(np.where(GENUINE, *zeros), FACES, FACES, intervals=True, by=["session"])["all"]
    assert (found["eer"], found["vr_at_far"]["0.1"]) == (0.5, 0)
    assert {group["frr"] for group in found["groups"]["session"]} == {1}


def test_too_few_impostors_give_a_reason_and_no_figure(rng):
    found = evaluate(draw_scores(rng, FACES, FACES), FACES, FACES)["all"]
    assert list(found["vr_at_far"]) == FARS
    assert found["vr_at_far"]["1e-05"] is None
    assert "100,000 distinct impostor pairs; there are 19,000" in found["reasons"]["1e-05"]


@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFC00000, 0x7F800001])
def test_nan_is_an_error_only_where_it_counts(rng, bits):
    scores = draw_scores(rng, FACES, FACES)
    expected = evaluate(scores, FACES, FACES, identification=True, intervals=True)
    np.fill_diagonal(scores.view(np.uint32), bits)
    assert evaluate(scores, FACES, FACES, identification=True, intervals=True) == expected
    scores.view(np.uint32)[130, 71] = bits
    with pytest.raises(DistlbpError, match=r"query 130 and target 71 .* is NaN"):
        evaluate(scores, FACES, FACES)


def test_counts_do_not_wrap():
    half = Counts.pack(np.array([[3 << 30, 1 << 30, 0], [0, 1 << 30, 3 << 30]]))
    impostor, genuine = Counts.sum([half] * 64).counts.astype(np.int64)
    values = np.arange(3, dtype=np.float32)
    curve = Curve(values, values, genuine, impostor)
    assert curve.impostor_total == curve.genuine_total == 1 << 38
    assert (curve.figure("eer"), curve.figure("1e-06")) == (0.125, 0.75)


def test_lists_must_fit_the_scores():
    with pytest.raises(DistlbpError, match="200 queries × 199 targets"):
        evaluate(np.zeros((200, 199)), FACES, FACES)
    with pytest.raises(DistlbpError, match="nothing to evaluate"):
        evaluate(np.zeros((0, 200)), FACES[:0], FACES)


def test_a_blank_subject_is_refused():
    with pytest.raises(DistlbpError, match=r"subject of every query sample.*/1\.png"):
        evaluate(np.zeros((2, 200)), table(["a", ""]), FACES)


@pytest.mark.parametrize(
    "squeeze", [lambda s: 1 - 1e-10 * np.exp(-s), lambda s: 1e-60 * s, lambda s: 1e12 + 1e3 * s]
)
def test_double_precision_is_not_rounded(rng, squeeze):
    query, target = table(np.arange(400) // 2, "q", side=np.arange(400) % 2), FACES.assign(side=0)
    plain = np.round(draw_scores(rng, query, target) * 2**14) / 2**14
    scores, genuine = squeeze(plain.astype(np.float64)), same_subject(query, target)
    options = {"by": ["side"], "intervals": True, "identification": True}
    found = evaluate(scores, query, target, **options)["all"]
    assert_equals_scikit_learn(found, scores.ravel(), genuine.ravel())
    assert found["worst"]["false_accepts"][0]["score"] == scores[~genuine].max()
    expected = evaluate(plain, query, target, **options)["all"]
    assert found["groups"] == expected["groups"]
    assert found["intervals"]["eer"] == pytest.approx(expected["intervals"]["eer"], abs=0.002)
    for key in "cmc", "fnir_at_fpir":
        assert found["identification"][key] == expected["identification"][key]
    threshold = found["identification"]["thresholds"]["0.1"]
    assert np.mean(scores[40:].max(axis=1) >= threshold) == 0.1


@given(arrays(np.float64, (6, 7), elements=AWKWARD | st.floats(allow_nan=False)))
def test_any_doubles(scores):
    query, target = table([0, 0, 1, 2, 3, 9], "q"), table([0, 1, 1, 2, 3, 4, 5], "t")
    found = evaluate(scores, query, target)["all"]
    assert_equals_scikit_learn(found, scores.ravel(), same_subject(query, target).ravel())


def test_nan_among_doubles_is_named(rng):
    scores = rng.normal(size=(200, 200))
    scores[0, 0] = scores[3, 150] = np.nan
    with pytest.raises(DistlbpError, match="query 3 and target 150"):
        evaluate(scores, FACES, FACES)


@pytest.mark.parametrize("targets", ["symmetric", "shuffled", "overlapping", "copied"])
def test_a_far_needs_enough_distinct_pairs(rng, targets):
    query = FACES.assign(digest=[f"{k:03}" for k in range(200)])
    target = {
        "symmetric": query,
        "shuffled": query.sample(frac=1, random_state=0),
        "overlapping": query[80:],
        "copied": pd.concat([query, query.assign(original=query["digest"], digest="new")]),
    }[targets].reset_index(drop=True)
    symmetric = targets == "symmetric"
    scores = draw_scores(rng, query, target, symmetric)
    masks = LATER | {"early": "query.session < 7 and target.session < 8"}
    found = evaluate(scores, query, target, masks, symmetric=symmetric)
    cells = query.merge(target, how="cross").query("subject_x != subject_y")
    kept = {
        "all": cells,
        "later": cells.query("session_x > session_y"),
        "early": cells.query("session_x < 7 and session_y < 8"),
    }
    for name, listed in kept.items():
        pairs = len(set(map(frozenset, zip(listed["path_x"], listed["path_y"], strict=True))))
        assert found[name]["impostor"] == len(listed)
        assert found[name]["reasons"]["1e-05"].endswith(f"there are {pairs:,}.")
        assert (found[name]["vr_at_far"]["0.0001"] is None) == (pairs < 10_000)


@pytest.mark.slow
def test_working_memory_does_not_grow_with_the_masks(rng):
    scores = draw_scores(rng, FACES, FACES)

    def peak(count):
        masks = {f"m{k}": f"query.session != {k}" for k in range(count)}
        tracemalloc.start()
        try:
            found = evaluation(scores, FACES, FACES, masks, tile=(200, 200))
            kept, most = tracemalloc.get_traced_memory()  # The result keeps each mask's curve.
            return most - kept, found.to_json()["masks"]
        finally:
            tracemalloc.stop()

    (few, _), (many, found) = peak(8), peak(24)
    assert many < 1.3 * few
    assert [mask["impostor"] for mask in found.values()] == [38000] + [34200] * 10 + [38000] * 14
