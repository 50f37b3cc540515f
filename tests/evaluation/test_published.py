"""Figures that bob.measure gives on its own sample files."""

import pandas as pd
import pytest
from evaluation.reference import evaluation, table

from distlbp.evaluation import BeeTiles, ScoreMatrix, evaluate_matrix, evaluate_pairs
from distlbp.formats.bee import BeeMatrix


@pytest.fixture
def bob(shared):
    return shared / "format-samples" / "bob"


def read_lines(path):
    names = ["model", "subject", "probe", "score"]
    return pd.read_csv(path, sep=r"\s+", names=names, dtype=dict.fromkeys(names[:3], str))


def searches(path):
    scores = read_lines(path).pivot(index=["subject", "probe"], columns="model", values="score")
    probes, gallery = table(scores.index.get_level_values(0), "p"), table(scores.columns, "g")
    found = evaluation(scores.to_numpy(), probes, gallery, identification=True)
    return found.masks["all"].identification


def test_bee_matrix(bob):
    matrix = ScoreMatrix(BeeTiles(BeeMatrix.open(bob / "scores.mtx")), None, None)
    found = evaluate_matrix(matrix, {"bob": str(bob / "scores.mask")}).to_json()["masks"]
    assert found["all"] == found["bob"]
    assert (found["bob"]["genuine"], found["bob"]["impostor"]) == (100, 1900)
    assert (found["bob"]["vr_at_far"]["0.001"], found["bob"]["eer"]) == (0.38, 0.08)


def test_score_lines(bob):
    lines = read_lines(bob / "dev-4col.txt")
    found = evaluate_pairs(lines["score"], lines["model"] == lines["subject"]).to_json()
    assert found["masks"]["all"]["eer"] == pytest.approx(0.066987, abs=1e-6)
    assert found["masks"]["all"]["vr_at_far"]["0.01"] == pytest.approx(0.782051, abs=1e-6)


def test_cmc(bob):
    cmc = searches(bob / "scores-cmc-4col.txt").to_json()["cmc"]
    assert cmc[:5] == [0.76, 0.89, 0.96, 0.98, 1.0]


@pytest.mark.parametrize(
    ("suffix", "fnir", "fpir"), [("", 0, 0), ("-one-error", 1 / 7, 0), ("-two-errors", 1 / 7, 0.5)]
)
def test_open_set(bob, suffix, fnir, fpir):
    found = searches(bob / f"scores-cmc-4col-open-set{suffix}.txt")
    assert (found.fnir(0.5), found.fpir(0.5)) == (fnir, fpir)
