"""Score files as other tools save them: read right, or refused with the option that settles it."""

import logging

import numpy as np
import pandas as pd
import pytest

import distlbp
from distlbp import DistlbpError
from distlbp.evaluation import compare, evaluate_pairs

GENUINE = np.arange(60) % 3 == 0
SCORES = np.round(np.random.default_rng(0).normal(0.2 + 0.3 * GENUINE, 0.15), 4)
FIRST = [f"s{k % 10}/{k}.jpg" for k in range(60)]
SECOND = [f"s{(k + (not same)) % 10}/{k + 60}.jpg" for k, same in enumerate(GENUINE)]
LABELS = GENUINE.astype(int)


def figures(results):
    return tuple(results["masks"]["all"][key] for key in ("genuine", "impostor", "eer"))


EXPECTED = figures(evaluate_pairs(SCORES, GENUINE).to_json())


@pytest.fixture
def write(tmp_path):
    def write(*columns, header="", name="scores", delimiter=" "):
        lines = [delimiter.join(map(str, row)) for row in zip(*columns, strict=True)]
        (tmp_path / name).write_text("\n".join([header, *lines] if header else lines))
        return tmp_path / name

    return write


def test_a_decision_is_not_taken_for_the_truth(write, caplog):
    decisions = (SCORES > 0.35).astype(int)
    with caplog.at_level(logging.INFO, "distlbp"):
        found = distlbp.evaluate(write(LABELS, SCORES, decisions, header="gt score match"))
    assert figures(found) == EXPECTED
    assert "20 genuine and 40 impostor pairs" in caplog.text
    assert "scores in score; labels in gt" in caplog.text
    for header in "answer score match", "answer score same":
        file = write(LABELS, SCORES, decisions, header=header)
        with pytest.raises(DistlbpError, match=r"answer.*`label_column`"):
            distlbp.evaluate(file)
        assert figures(distlbp.evaluate(file, label_column="answer")) == EXPECTED


def test_a_score_of_one_image_is_not_taken_for_the_score(write):
    noise = np.round(np.random.default_rng(1).random(60), 3)
    file = write(LABELS, SCORES, noise, header="label cosine det_score")
    assert figures(distlbp.evaluate(file)) == EXPECTED
    with pytest.raises(DistlbpError, match=r"ours, pose_score.*`score_column`"):
        distlbp.evaluate(write(LABELS, SCORES, noise, header="label ours pose_score"))


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("name", [None, "score"])
def test_the_header_of_pandas_is_no_score(tmp_path, index, name):
    files = tmp_path / "genuine.csv", tmp_path / "impostor.csv"
    for file, kind in zip(files, (GENUINE, ~GENUINE), strict=True):
        pd.Series(SCORES[kind], name=name).to_csv(file, index=index)
    assert figures(distlbp.evaluate(files[0], impostors=files[1])) == EXPECTED
    columns = name and ["label", name]
    pd.DataFrame(np.c_[LABELS, SCORES], columns=columns).to_csv(files[0], index=index)
    assert figures(distlbp.evaluate(files[0])) == EXPECTED


def test_a_first_score_of_zero_is_kept(write):
    found = distlbp.evaluate(write([7, 5, 2]), impostors=write([0, 3, 1], name="others"))
    assert figures(found)[:2] == (3, 3)
    with pytest.raises(DistlbpError, match="may hold a score, or be the header"):
        distlbp.evaluate(write([0, 1, 0], [1, 7, 2]))


def test_several_scores_on_a_line(tmp_path):
    files = tmp_path / "genuine", tmp_path / "impostor"
    for file, scores in zip(files, (SCORES[GENUINE], SCORES[~GENUINE]), strict=True):
        lines = [" ".join(map(str, scores[k : k + 6])) for k in range(0, len(scores), 6)]
        file.write_text("\n".join(lines))
    with pytest.raises(DistlbpError, match="Pass all as `score_column`"):
        distlbp.evaluate(files[0], impostors=files[1])
    assert figures(distlbp.evaluate(files[0], impostors=files[1], score_column="all")) == EXPECTED


@pytest.mark.parametrize("missing", ["#N/A", "nan"])
def test_unnamed_failures_are_counted(write, missing):
    file = write([missing] * 6 + [*SCORES], [1] * 5 + [0, *LABELS], delimiter=",")
    found = distlbp.evaluate(file, threshold=0.35)
    assert (figures(found), found["failures_to_acquire"]) == (EXPECTED, 6)
    accepted = SCORES >= 0.35
    assert found["at_threshold"]["gfrr"] == pytest.approx(1 - accepted[GENUINE].sum() / 25)
    assert found["at_threshold"]["gfar"] == pytest.approx(accepted[~GENUINE].sum() / 41)


@pytest.mark.parametrize("names", [(FIRST, SECOND), (range(2, 62), range(100, 160))])
def test_the_label_may_come_first_or_last(write, names):
    for columns in (LABELS, *names, SCORES), (SCORES, *names, LABELS):
        assert figures(distlbp.evaluate(write(*columns))) == EXPECTED


def test_a_label_that_may_be_a_subject_is_asked_for(write):
    file = write(LABELS, range(1, 121, 2), range(200, 260), SCORES)
    with pytest.raises(DistlbpError, match="1 as `label_column`"):
        distlbp.evaluate(file)
    assert figures(distlbp.evaluate(file, label_column=1)) == EXPECTED


def test_no_genuine_pair_and_reversed_scores_never_pass(write):
    subjects = [[path.split("/")[0] for path in side] for side in (SECOND, FIRST)]
    with pytest.raises(DistlbpError, match=r"No pair .* is genuine"):
        distlbp.evaluate(write([name.upper() for name in subjects[0]], subjects[1], FIRST, SCORES))
    distances = np.round(1 - SCORES - 0.3 * GENUINE, 4)
    file = write(*subjects, FIRST, distances)
    with pytest.raises(DistlbpError, match="`distances`"):
        distlbp.evaluate(file)
    assert "Warning" not in repr(distlbp.evaluate(file, distances=True))
    assert "worse than chance" in repr(distlbp.evaluate(file, score_column=4))


def test_a_key_is_joined_by_names_or_else_by_position(write, tmp_path):
    key = write(FIRST, SECOND, np.where(GENUINE, "target", "nontarget"), name="kaldi")
    voxceleb = write(LABELS, FIRST, SECOND, name="voxceleb")
    reordered = write(FIRST[::-1], SECOND[::-1], SCORES[::-1])
    assert figures(distlbp.evaluate(reordered, key=key)) == EXPECTED
    assert figures(distlbp.evaluate(write(SCORES, FIRST, SECOND), key=voxceleb)) == EXPECTED
    np.save(tmp_path / "scores.npy", SCORES)
    assert figures(distlbp.evaluate(tmp_path / "scores.npy", key=key)) == EXPECTED
    refusals = {
        "no score for 1 of the 60": (FIRST[1:], SECOND[1:], SCORES[1:]),
        "59 scores without names": (SCORES[1:],),
        "line 61: this pair has another score": (FIRST * 2, SECOND * 2, [*SCORES, *SCORES + 1]),
    }
    for message, columns in refusals.items():
        with pytest.raises(DistlbpError, match=message):
            distlbp.evaluate(write(*columns), key=key)
    with pytest.raises(DistlbpError, match="`key`"):
        distlbp.evaluate(write(FIRST, SECOND, SCORES))


def test_attacks_are_counted_apart(write):
    subjects = [[path.split("/")[0] for path in side + FIRST[:8]] for side in (SECOND, FIRST)]
    attacks = np.arange(8) / 8
    file = write(
        *subjects,
        range(68),
        [""] * 60 + ["print"] * 8,
        [*SCORES, *attacks],
        header="bio_ref_subject_id,probe_subject_id,probe_key,probe_attack_type,score",
        delimiter=",",
    )
    found = distlbp.evaluate(file, {"one": "query.subject == 's7'"})
    whole = found["masks"]["all"]
    assert figures(found) == EXPECTED
    accepted = np.mean(attacks >= whole["operating_point"]["threshold"])
    assert whole["attacks"] == {"count": 8, "accepted": accepted}
    assert found["masks"]["one"]["attacks"]["count"] == 1
    assert "IAPAR" in repr(found)


def test_a_tables_other_columns_give_groups_and_subjects(write):
    subjects = [[int(path[1]) for path in side] for side in (FIRST, SECOND)]
    groups = [["ab"[subject % 2] for subject in side] for side in subjects]
    header = "p1 p2 label id1 id2 att1 att2 ours theirs"
    file = write(FIRST, SECOND, LABELS, *subjects, *groups, SCORES, SCORES * 2, header=header)
    found = distlbp.evaluate(file, score_column="ours", by="att1", intervals=True)
    assert figures(found) == EXPECTED
    entries = found["masks"]["all"]["groups"]["att1"]
    assert [(e["value"], e["genuine"], e["within"]["impostor"]) for e in entries] == [
        ("a", 10, 0),
        ("b", 10, 0),
    ]
    other = distlbp.evaluate(file, score_column="theirs", intervals=True)
    assert compare(found, other)["masks"]["all"]["eer"]["difference"] == 0
    with pytest.raises(DistlbpError, match="got dict"):
        compare(dict(found), other)


@pytest.mark.parametrize(
    "options",
    [
        {"scores": np.eye(3)},
        {"scores": None},
        {"masks": ["query.a == 1"]},
        {"masks": {"a": 3}},
        {"by": 3},
        {"seed": "1"},
        {"threshold": "high"},
        {"far": [0.1]},
        {"out": 5},
        {"dev": [0.1, 0.2]},
    ],
)
def test_a_wrong_type_of_argument_is_named(write, options):
    with pytest.raises(DistlbpError, match="must be"):
        distlbp.evaluate(**{"scores": write(LABELS, SCORES)} | options)
