"""Errors by group, and the worst errors by name."""

import numpy as np
import pandas as pd
import pytest
from evaluation.reference import draw_scores, evaluate, same_subject, table

from distlbp.errors import DistlbpError
from distlbp.evaluation import check_groups
from distlbp.evaluation.worst import LISTED

FACES = table(np.repeat(np.arange(40), 5), age=np.resize([10, 9, np.nan], 200))
GENUINE = same_subject(FACES, FACES)
OFF_DIAGONAL = ~np.eye(200, dtype=bool)


def test_groups_equal_brute_force(rng):
    scores = draw_scores(rng, FACES, FACES)
    found = evaluate(scores, FACES, FACES, by=["age"])["all"]
    point, groups = found["operating_point"], found["groups"]["age"]
    assert (point["at"], point["threshold"]) == ("0.001", found["thresholds"]["vr_at_far"]["0.001"])
    assert [group["value"] for group in groups] == ["9", "10", None]
    accepted, age = scores >= point["threshold"], FACES["age"].to_numpy()

    def counts(kept):
        genuine, impostor = kept & OFF_DIAGONAL & GENUINE, kept & ~GENUINE
        return [x.sum() for x in (genuine, impostor, impostor & accepted, genuine & ~accepted)]

    names = ["genuine", "impostor", "false_accepts", "false_rejects"]
    assert [point[name] for name in names] == counts(True)
    for group, member in zip(groups, [age == 9, age == 10, np.isnan(age)], strict=True):
        assert [group[name] for name in names] == counts(member[:, None])
        within = member[:, None] & (age[:, None] == age)
        assert [group["within"][name] for name in names] == counts(within)
        assert group["far"] == group["false_accepts"] / group["impostor"]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (["b", "", "a"], ["a", "b", None]),
        ([True, False, True], ["False", "True"]),
        (pd.to_datetime(["2004-01-02", None, "2003-05-06"]), ["2003-05-06", "2004-01-02", None]),
    ],
)
def test_a_column_that_only_queries_have(rng, column, values):
    query = table([0, 1, 2], "q", kind=column)
    groups = evaluate(draw_scores(rng, query, FACES), query, FACES, by=["kind"])["all"]["groups"]
    assert [group["value"] for group in groups["kind"]] == values
    assert {group["within"]["far"] for group in groups["kind"]} == {None}


def test_bad_columns_are_refused():
    with pytest.raises(DistlbpError, match="Choose from path, subject, age"):
        check_groups(["sex"], FACES, FACES)
    many = table(range(1001))
    with pytest.raises(DistlbpError, match="1,001 values"):
        check_groups(["path"], many, many)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("step", [1e-4, 0.5])
def test_worst_errors_equal_brute_force(rng, symmetric, step):
    scores = np.round(draw_scores(rng, FACES, FACES, symmetric) / step)
    found = evaluate(scores, FACES, FACES, symmetric=symmetric)["all"]
    accepted = scores >= found["operating_point"]["threshold"]
    sides = {
        "false_accepts": (~GENUINE & accepted, -1),
        "false_rejects": (GENUINE & OFF_DIAGONAL & ~accepted, 1),
    }
    for name, (errors, sign) in sides.items():
        cells = sorted(np.argwhere(errors).tolist(), key=lambda cell: sign * scores[tuple(cell)])
        unique = [cell for k, cell in enumerate(cells) if cell[::-1] not in cells[:k]][:LISTED]
        assert len(unique) > 3
        assert found["worst"][name] == [
            {
                "score": scores[row, column],
                "query": {"index": row, **FACES.loc[row, ["path", "subject"]]},
                "target": {"index": column, **FACES.loc[column, ["path", "subject"]]},
            }
            for row, column in unique
        ]
