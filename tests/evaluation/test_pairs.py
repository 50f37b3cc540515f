import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from evaluation.reference import (
    assert_equals_scikit_learn,
    draw_scores,
    evaluate,
    same_subject,
    table,
)
from hypothesis import given
from hypothesis import strategies as st

import distlbp
from distlbp.errors import DistlbpError
from distlbp.evaluation import best_threshold, evaluate_pairs
from distlbp.evaluation.distinct_pairs import count_distinct_listed

SCORES = st.sampled_from([0.0, -0.0, 1.0, 1 + 2**-52, np.inf, -np.inf]) | st.floats(allow_nan=False)
PAIRS = st.lists(st.tuples(SCORES, st.booleans()), min_size=1, max_size=40)


@given(PAIRS, SCORES, SCORES)
def test_equals_scikit_learn_in_double_precision(pairs, one, other):
    scores, genuine = map(np.array, zip(*pairs, (one, True), (other, False), strict=True))
    found = evaluate_pairs(scores, genuine).to_json()
    json.dumps(found, allow_nan=False)
    assert_equals_scikit_learn(found["masks"]["all"], scores, genuine)


def test_the_cells_of_a_matrix_as_pairs_give_its_results(rng):
    query = table(np.arange(60) // 3, "q", light=rng.integers(3, size=60))
    target = table(np.arange(40) // 2, "t", light=rng.integers(3, size=40))
    scores = np.round(8 * draw_scores(rng, query, target))
    options = {"by": ["light"], "intervals": True, "seed": 3}
    expected = evaluate(scores, query, target, {"dim": "query.light < 2"}, **options)
    rows, columns = np.indices(scores.shape).reshape(2, -1)
    found = evaluate_pairs(
        scores.ravel(),
        same_subject(query, target).ravel(),
        {"dim": query["light"].iloc[rows] < 2},
        query=query.iloc[rows],
        target=target.iloc[columns],
        **options,
    ).to_json()["masks"]
    for result in (*found.values(), *expected.values()):
        for error in (*result["worst"]["false_accepts"], *result["worst"]["false_rejects"]):
            del error["query"]["index"], error["target"]["index"]
    assert found == expected


@given(PAIRS)
def test_no_threshold_is_more_accurate_than_the_best(pairs):
    scores, genuine = map(np.array, zip(*pairs, strict=True))
    with np.errstate(over="ignore"):
        rivals = [*scores, np.nextafter(scores.max(), np.inf)]
    best = max(np.sum((scores >= threshold) == genuine) for threshold in rivals)
    assert np.sum((scores >= best_threshold(scores, genuine)) == genuine) == best


def test_listed_copies_count_as_listed():
    query = table("aaab", "q", digest=["1", "2 3", "2", "4"])
    target = table("aaac", "t", digest=["1", "3", "3", "5"])
    found = evaluate_pairs([9, 9, 1, 2], [1, 1, 1, 0], {"m": [1] * 4}, query=query, target=target)
    assert [m["genuine"] for m in found.to_json()["masks"].values()] == [3, 3]


def test_the_best_threshold_lies_midway():
    assert best_threshold([1, 2, 6, 7], [0, 0, 1, 1]) == 4


def test_no_pairs_give_reasons():
    assert evaluate_pairs([], []).to_json()["masks"]["all"]["eer"] is None


@pytest.mark.parametrize(
    ("scores", "genuine", "message"),
    [
        ([1, np.nan], [0, 1], "pair 1 .* is NaN"),
        ([1, 2], [1], "each of 2 scores"),
        ([1, 2], [-1, 1], "true or false"),
        ([[1, 2]], [[0, 1]], "one score each"),
    ],
)
def test_bad_lists_are_refused(scores, genuine, message):
    with pytest.raises(DistlbpError, match=message):
        evaluate_pairs(scores, genuine)


def test_a_pair_that_is_listed_again_supports_no_lower_far():
    faces = table(range(61))
    ones, others = faces.iloc[[0] * 61], faces
    query, target = pd.concat([ones, others, ones]), pd.concat([others, ones, others])
    genuine = query["subject"].to_numpy() == target["subject"].to_numpy()
    found = evaluate_pairs(genuine, genuine, query=query, target=target).to_json()["masks"]["all"]
    assert (found["impostor"], found["vr_at_far"]["0.01"]) == (180, None)
    assert found["reasons"]["0.01"].endswith("there are 60.")


def test_a_long_list_of_rows_is_counted_as_it_would_be_sorted(rng):
    samples = table(np.arange(2000) // 20, light=rng.integers(3, size=2000))
    rows = tuple(rng.integers(2000, size=(2, 300_000)))
    genuine = rows[0] // 20 == rows[1] // 20
    scores = np.round(rng.normal(2 * genuine), 3).astype(np.float32)
    options = {"query": samples, "target": samples, "rows": rows, "by": ["light"]}
    counted, ordered = (
        evaluate_pairs(each, genuine, **options).to_json()["masks"]["all"]
        for each in (scores, scores.astype(np.float64))
    )
    for key in ("eer", "vr_at_far", "worst", "groups"):
        assert counted[key] == ordered[key]
    assert counted["worst"]["false_accepts"][0]["score"] == scores[~genuine].max()


def test_stored_pair_scores_count_the_faces_that_failed(tmp_path):
    manifest = Path(distlbp.write_drawn_faces(tmp_path / "drawn", subjects=3, images=2).url)
    paths = pd.read_csv(manifest)["path"]
    (manifest.parent / paths[0]).write_bytes(b"not an image")
    pairs = [(0, 1), (2, 3), (4, 5), (0, 2), (1, 3), (3, 4), (1, 5)]
    (tmp_path / "pairs.txt").write_text("".join(f"{paths[a]} {paths[b]}\n" for a, b in pairs))
    faces = distlbp.ingest(manifest, tmp_path / "faces.zarr", skip_unreadable=True)
    model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": "2x2"})
    features = distlbp.encode(model, faces, tmp_path / "features.zarr")
    distlbp.match(features, features, tmp_path / "scores.zarr", pairs=tmp_path / "pairs.txt")

    found = distlbp.evaluate(tmp_path / "scores.zarr", threshold=-1e30, allow_overlap=True)
    assert found["failure_rates"] == {"enrol": 0, "acquire": 1 / 5}
    errors = found["at_threshold"]
    assert (errors["genuine"], errors["impostor"]) == (2, 3)
    assert (errors["gfar"], errors["gfrr"]) == pytest.approx((3 / 4, 1 / 3))


@pytest.mark.parametrize("codes", [50, 46_340, 46_341, 2**31])
def test_distinct_pairs_are_counted_with_codes_of_any_size(codes):
    rng = np.random.default_rng(0)
    highest = np.r_[0, codes - 1 - np.arange(30)]
    rows = rng.integers(len(highest), size=(2, 600))
    genuine = rng.random(600) < 0.1
    expected = {frozenset(pair) for pair in highest[rows].T[~genuine].tolist()}
    assert count_distinct_listed(highest, highest, rows, genuine) == len(expected)
