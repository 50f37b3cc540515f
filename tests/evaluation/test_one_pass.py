"""A sample of tiles decides how many passes an evaluation takes, and never a result."""

from collections import Counter

import numpy as np
import pytest
from evaluation.reference import (
    assert_equals_scikit_learn,
    draw_scores,
    evaluate,
    same_subject,
    table,
    watched_tiles,
)

from distlbp.errors import DistlbpError
from distlbp.evaluation import ScoreMatrix, counts, evaluate_matrix, evaluate_pairs, matrix

SIDE = 240
FACES = table(np.arange(SIDE) // 6, session=np.arange(SIDE) % 3)
GENUINE = same_subject(FACES, FACES)
COUNTED = ~np.eye(SIDE, dtype=bool)
MASKS = {"across": "query.session != target.session", "later": "query.session > target.session"}

DISTORTIONS = {
    "none": lambda scores, _: scores + 4,
    "ties": lambda scores, _: np.round(4 * scores),
    "narrow": lambda scores, _: 1000 + scores / 2,
    "around zero": lambda scores, _: scores - np.quantile(scores, 0.9),
    # Each tile has a level of its own, so no sample of them tells of the others.
    "misleading": lambda scores, levels: scores + 3 * np.kron(levels + levels.T, np.ones((40, 40))),
}


@pytest.fixture
def short_lists(monkeypatch):
    """A small matrix then outgrows the lists of worst cells, as a large one does."""
    monkeypatch.setattr(matrix, "LISTED_IMPOSTORS", 600)
    monkeypatch.setattr(matrix, "_LISTED_GENUINES_IN_ALL", 900)
    monkeypatch.setattr(counts, "_SINGLE_SCORES", 200)


def read_and_evaluate(scores, faces, side, masks, **options):
    """Each mask's results, and how often most tiles were read."""
    reads = Counter()
    tiles = watched_tiles(scores, side, True, lambda index, block: reads.update([index]) or block)
    found = evaluate_matrix(ScoreMatrix(tiles, faces, faces), masks, intervals=True, **options)
    return found.to_json(), min(reads.values())


@pytest.mark.usefixtures("short_lists")
@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3))])
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_any_sample_gives_the_same_exact_results(distortion, seed):
    rng = np.random.default_rng(seed)
    plain = draw_scores(rng, FACES, FACES, symmetric=True)
    scores = DISTORTIONS[distortion](plain, rng.normal(size=(6, 6))).astype(np.float32)
    found, passes = read_and_evaluate(scores, FACES, 40, MASKS, suspects=False)
    if distortion == "misleading":
        assert passes > 1
    session = FACES["session"].to_numpy()
    kept = {
        "all": COUNTED,
        "across": session[:, None] != session,
        "later": session[:, None] > session,
    }
    for name, cells in kept.items():
        repeats = 1 if name == "later" else 2
        assert_equals_scikit_learn(found["masks"][name], scores[cells], GENUINE[cells], repeats)
    options = {"intervals": True, "suspects": False}
    assert evaluate(scores, FACES, FACES, MASKS, tile=(SIDE, SIDE), **options) == found["masks"]


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_a_large_matrix_is_read_once(rng, order):
    subjects = np.arange(2000) // 5
    faces = table(subjects if order == "sorted" else rng.permutation(subjects))
    scores = draw_scores(rng, faces, faces, symmetric=True, gap=6)
    mislabelled = faces.copy()
    mislabelled.loc[7, "subject"] = faces["subject"][1500]
    found, passes = read_and_evaluate(scores, mislabelled, 400, {})
    assert passes == 1
    assert [each["path"] for each in found["suspect_labels"]] == [faces["path"][7]]

    rows = np.nonzero(~np.eye(2000, dtype=bool))
    genuine = same_subject(mislabelled, mislabelled)[rows]
    whole = found["masks"]["all"]
    impostors = np.sort(scores[rows][~genuine])
    for far, threshold in whole["thresholds"]["vr_at_far"].items():
        rejected = impostors[-1 - len(impostors) // round(1 / float(far))]
        assert threshold == np.nextafter(rejected, np.inf)
        assert whole["vr_at_far"][far] == np.mean(scores[rows][genuine] > rejected)


@pytest.mark.usefixtures("short_lists")
def test_intervals_hardly_differ_from_those_of_a_list(rng):
    scores = draw_scores(rng, FACES, FACES, symmetric=True) + np.float32(4)
    found, _ = read_and_evaluate(scores, FACES, 40, {})
    rows = np.nonzero(COUNTED)
    listed = evaluate_pairs(
        scores[rows], GENUINE[rows], query=FACES, target=FACES, rows=rows, intervals=True
    )
    ours, theirs = (each["masks"]["all"]["intervals"] for each in (found, listed.to_json()))
    assert ours["eer"] == pytest.approx(theirs["eer"], abs=1e-3)
    for far in "0.1", "0.01", "0.001":
        assert ours["vr_at_far"][far] == pytest.approx(theirs["vr_at_far"][far], abs=1e-3)


@pytest.mark.usefixtures("short_lists")
def test_scores_that_change_between_passes_are_refused(rng):
    drifts = [np.float32(2), np.float32(1), np.float32(0)]
    scores = draw_scores(rng, FACES, FACES)
    tiles = watched_tiles(scores, SIDE, False, lambda _, block: block + drifts.pop())
    with pytest.raises(DistlbpError, match="changed while"):
        evaluate_matrix(ScoreMatrix(tiles, FACES, FACES))


@pytest.mark.slow
def test_a_far_is_quoted_wherever_distinct_pairs_back_it(rng):
    faces = table(np.arange(4600) // 2, place=np.arange(4600) % 100)
    scores = draw_scores(rng, faces, faces, symmetric=True, gap=5)
    masks = {"one way": "query.place > target.place", "fewer": "query.place > 25"}
    found = evaluate(scores, faces, faces, masks, tile=(1200, 1200), symmetric=True, intervals=True)
    # 10.6, 10.5 and 9.9 million pairs, though the last mask has 15.6 million scores.
    assert ["1e-07" in mask["vr_at_far"] for mask in found.values()] == [True, True, False]
    genuine = same_subject(faces, faces)
    rejected = np.sort(scores[~genuine])[-3]
    genuine &= ~np.eye(4600, dtype=bool)
    assert found["all"]["vr_at_far"]["1e-07"] == np.mean(scores[genuine] > rejected)
    assert list(found["all"]["intervals"]["vr_at_far"])[-1] == "1e-07"


def test_rank_1_has_an_interval(rng):
    probes = table(np.arange(120) // 3, "probe")
    scores = draw_scores(rng, probes, FACES)
    found = evaluate(scores, probes, FACES, identification=True, intervals=True)["all"]
    low, high = found["intervals"]["rank_1"]
    assert low < found["identification"]["rank_1"] < high < low + 0.3
