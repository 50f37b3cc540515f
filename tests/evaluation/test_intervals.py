import runpy
from pathlib import Path

import numpy as np
import pytest
from evaluation.reference import draw_scores, evaluate, evaluation, same_subject, table

from distlbp.errors import DistlbpError
from distlbp.evaluation import compare, intervals

FACES = table(np.repeat(np.arange(60), 4))
GENUINE = same_subject(FACES, FACES)


@pytest.fixture(scope="module")
def simulation():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "interval_coverage.py"))


def simulated_scores(simulation, rng, **effects):
    subjects = np.repeat(np.arange(60), 4)
    design = simulation["Design"]((4,) * 60, **effects)
    return design.effects(rng, subjects, subjects) + np.float32(2) * GENUINE


@pytest.mark.parametrize("lots", [2048, 12])
@pytest.mark.slow
def test_coverage_with_subject_effects(simulation, monkeypatch, lots):
    monkeypatch.setattr(intervals, "MOST_LOTS", lots)
    held = simulation["coverage"](simulation["Design"]((6,) * 24, hard_to_match=1), trials=50)
    assert min(held.values()) >= 0.86
    assert 0.92 <= np.mean(list(held.values())) < 0.995


@pytest.mark.parametrize(
    "effects",
    [{}, {"hard_to_match": 0, "easy_to_imitate": 0.6, "image": 0.1, "noise": 0.4}],
    ids=["genuine scores vary", "the threshold varies"],
)
def test_replicates_follow_a_full_resampling_of_subjects(simulation, rng, effects):
    scores = simulated_scores(simulation, rng, **effects)
    result = evaluation(scores, FACES, FACES, intervals=True)
    weights = result.resampling._weights[:200, result.resampling.lots.query]
    rows, columns = np.nonzero(~np.eye(240, dtype=bool))
    order = np.argsort(-scores[rows, columns])
    rows, columns = rows[order], columns[order]
    genuine, full = GENUINE[rows, columns], []
    for weight in weights:
        vr = np.cumsum(weight[rows] * genuine)
        far = np.cumsum(weight[rows] * weight[columns] * ~genuine)
        vr, far = vr / vr[-1], far / far[-1]
        full.append([far[np.argmin(np.abs(far + vr - 1))], vr[far <= 0.1][-1]])
    for name, expected in zip(["eer", "0.1"], np.transpose(full), strict=True):
        replicates = result.masks["all"].estimates[name].replicates[:200]
        assert np.corrcoef(replicates, expected)[0, 1] > 0.9
        assert replicates.std() == pytest.approx(expected.std(), rel=0.2)


def test_replicates_depend_on_the_seed_and_not_on_the_order(rng):
    scores, order = draw_scores(rng, FACES, FACES), rng.permutation(240)
    found = evaluate(scores, FACES, FACES, intervals=True)["all"]["intervals"]
    shuffled = FACES.iloc[order]
    again = evaluate(scores[order][:, order], shuffled, shuffled, intervals=True)
    assert again["all"]["intervals"] == found
    assert evaluate(scores, FACES, FACES, intervals=True, seed=1)["all"]["intervals"] != found


def test_no_errors_still_leave_doubt():
    perfect = evaluation(GENUINE * 1.0, FACES, FACES, intervals=True)
    low, high = perfect.to_json()["masks"]["all"]["intervals"]["vr_at_far"]["0.01"]
    assert (low, high) == (pytest.approx(0.025 ** (1 / 60), abs=0.005), 1)
    assert compare(perfect, perfect)["masks"]["all"]["eer"]["interval"][1] > 0.05


def test_pairing_shows_a_gain_that_separate_intervals_hide(simulation, rng):
    scores = simulated_scores(simulation, rng)
    worse = evaluation(scores, FACES, FACES, intervals=True)
    better = evaluation(scores + 0.1 * GENUINE, FACES, FACES, intervals=True)
    low, high = worse.masks["all"].estimates["0.1"].interval()
    assert low < better.masks["all"].curve.figure("0.1") < high
    gains = compare(better, worse)["masks"]["all"]["vr_at_far"]
    assert 0 < gains["0.1"]["interval"][0] < gains["0.1"]["difference"]
    assert gains["1e-06"] is None


def test_only_paired_evaluations_are_compared(rng):
    scores = draw_scores(rng, FACES, FACES)
    ours = evaluation(scores, FACES, FACES, intervals=True)
    others = FACES.assign(subject="x" + FACES["subject"])
    with pytest.raises(DistlbpError, match="intervals=True"):
        compare(ours, evaluation(scores, FACES, FACES))
    with pytest.raises(DistlbpError, match="same seed"):
        compare(ours, evaluation(scores, FACES, FACES, intervals=True, seed=1))
    with pytest.raises(DistlbpError, match="same subjects"):
        compare(ours, evaluation(scores, others, others, intervals=True))


def test_too_few_subjects_give_a_reason(rng):
    found = evaluate(draw_scores(rng, FACES, FACES)[:16], FACES[:16], FACES, intervals=True)["all"]
    assert found["intervals"]["eer"] is None
    assert "at least 5" in found["reasons"]["intervals"]
