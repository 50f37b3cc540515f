import pickle
import tracemalloc

import numpy as np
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

from distlbp.errors import DistlbpError
from distlbp.evaluation import BeeTiles, ScoreMatrix, check_masks, evaluate_matrix
from distlbp.evaluation.labels import CellLabels
from distlbp.formats import bee

FACES = table(np.repeat(np.arange(10), 4), light=list("abcd") * 10)
GENUINE = same_subject(FACES, FACES)
OFF_DIAGONAL = ~np.eye(40, dtype=bool)
LISTS = {"query_list": "q.xml", "target_list": "t.xml"}


def write_mask(path, kept, genuine=GENUINE):
    codes = np.where(genuine, bee.GENUINE, bee.IMPOSTOR) * kept
    bee.write_mask(path, [codes.astype(np.uint8)], codes.shape, **LISTS)
    return str(path)


def bare_matrix(path, scores):
    bee.write_matrix(path, [scores], scores.shape, **LISTS)
    return ScoreMatrix(BeeTiles(bee.BeeMatrix.open(path), cells_per_tile=300), None, None)


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_file_keeps_its_cells_but_never_the_diagonal(rng, tmp_path, symmetric):
    scores, kept = draw_scores(rng, FACES, FACES, symmetric), rng.random((40, 40)) < 0.5
    masks = {"half": write_mask(tmp_path / "a = b (1).mask", kept)}
    found = evaluate(scores, FACES, FACES, masks, tile=(16, 16), symmetric=symmetric)
    kept &= OFF_DIAGONAL
    assert_equals_scikit_learn(found["half"], scores[kept], GENUINE[kept])
    assert_equals_scikit_learn(found["all"], scores[OFF_DIAGONAL], GENUINE[OFF_DIAGONAL], 2)


def test_a_bare_matrix_counts_what_any_file_labels(rng, tmp_path):
    scores = draw_scores(rng, FACES, FACES)
    one, two = rng.random((2, 40, 40)) < 0.4
    scores[~(one | two)] = np.nan
    masks = {"one": write_mask(tmp_path / "1", one), "two": write_mask(tmp_path / "2", two)}
    matrix = bare_matrix(tmp_path / "s.mtx", scores)
    found = evaluate_matrix(matrix, masks, intervals=True).to_json()["masks"]
    for name, kept in {"all": one | two, "one": one, "two": two}.items():
        assert_equals_scikit_learn(found[name], scores[kept], GENUINE[kept])
    assert found["all"]["intervals"]["eer"] is None
    assert "named subjects" in found["all"]["reasons"]["intervals"]


def test_what_a_bare_matrix_cannot_do(rng, tmp_path):
    matrix = bare_matrix(tmp_path / "s.mtx", draw_scores(rng, FACES, FACES))
    right = write_mask(tmp_path / "right", True)
    wrong = write_mask(tmp_path / "wrong", True, genuine=~OFF_DIAGONAL)
    with pytest.raises(DistlbpError, match="Give a BEE mask file"):
        evaluate_matrix(matrix)
    with pytest.raises(DistlbpError, match="a rule needs metadata"):
        evaluate_matrix(matrix, {"m": "query.light == 'a'"})
    with pytest.raises(DistlbpError, match=r"'wrong'.*another mask calls it genuine"):
        evaluate_matrix(matrix, {"right": right, "wrong": wrong})
    with pytest.raises(DistlbpError, match="is a BEE mask"):
        BeeTiles(bee.BeeMatrix.open(right))
    with pytest.raises(DistlbpError, match="without metadata"):
        evaluate_matrix(matrix, {"right": right}, by=["light"])


def test_bad_masks_are_refused_before_there_are_scores(tmp_path):
    flipped = GENUINE.copy()
    flipped[33, 2] = True
    bare_matrix(tmp_path / "s.mtx", np.zeros((40, 40)))
    refusals = {
        write_mask(tmp_path / "wrong", True, flipped): "query 33 and target 2 .*subjects differ",
        write_mask(tmp_path / "small", True, GENUINE[:39]): "39 queries × 40 targets",
        str(tmp_path / "s.mtx"): "holds scores",
        str(tmp_path / "no such (1).mtx"): "no such",
        "query.age > 3": "age",
        "query.light = ": "Mask 'm'",
        "": "Mask 'm'",
    }
    for mask, message in refusals.items():
        with pytest.raises(DistlbpError, match=message):
            check_masks({"m": mask}, FACES, FACES)
    with pytest.raises(DistlbpError, match="always there"):
        check_masks({"all": "query.light == 'a'"}, FACES, FACES)
    good = {"file": write_mask(tmp_path / "right", True), "rule": "query.path != 's3://a/b.mtx'"}
    check_masks(good, FACES, FACES)


@pytest.mark.parametrize(
    ("rule", "genuine", "impostor", "reason"),
    [
        ("query.light != query.light", 0, 0, "no genuine and no impostor scores"),
        ("query.light == target.light", 0, 360, "no genuine scores"),
        ("query.subject == target.subject", 120, 0, "no impostor scores"),
    ],
)
def test_empty_masks_give_reasons(rng, rule, genuine, impostor, reason):
    options = {"intervals": True, "by": ["light"], "identification": True}
    found = evaluate(draw_scores(rng, FACES, FACES), FACES, FACES, {"m": rule}, **options)["m"]
    assert (found["genuine"], found["impostor"], found["eer"]) == (genuine, impostor, None)
    assert set(found["vr_at_far"].values()) == {None}
    assert reason in found["reasons"]["eer"]


DIGESTS = st.lists(st.lists(st.sampled_from("abcdef"), max_size=3), min_size=2, max_size=9)


@given(DIGESTS, DIGESTS)
def test_samples_that_share_an_image_are_not_compared(ours, theirs):
    query = table(np.arange(len(ours)) % 3, "q", digest=[" ".join(d) for d in ours])
    target = table(np.arange(len(theirs)) % 2, "t", digest=[" ".join(d) or None for d in theirs])
    apart = np.array([[not set(one) & set(other) for other in theirs] for one in ours])
    expected = (1 + same_subject(query, target)) * apart
    samples = CellLabels.of(query.set_axis([7] * len(query)), target)
    labels = samples.labels(slice(1, len(ours)), slice(0, len(theirs) - 1))
    np.testing.assert_array_equal(labels, expected[1:, :-1])


def test_without_digests_identity_is_the_whole_path():
    query = table(["a", "a"]).assign(path=["x/my 1.png", "y/my 1.png"])
    target = table(["a", "a"]).assign(path=["y/my 1.png", "z/my 1.png"])
    labels = CellLabels.of(query, target).labels(slice(0, 2), slice(0, 2))
    assert labels.tolist() == [[2, 2], [0, 2]]


def test_one_image_repeated_takes_linear_memory():
    faces = table(np.arange(20_000) // 2, digest="ab12")
    CellLabels.of(FACES, FACES).labels(slice(0, 1), slice(0, 1))
    tracemalloc.start()
    samples = CellLabels.of(faces, faces)
    labels = samples.labels(slice(0, 2000), slice(5000, 7000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not labels.any()
    assert peak < 16e6
    assert len(pickle.dumps(samples)) < 50 * len(faces)


def test_samples_share_an_image_if_their_digests_or_originals_meet():
    query = table("aaa", "q", digest=["d1", "d2", "d3 d4"], original=["d1", "d1", "d3 d8"])
    target = table("aaaa", "t", digest=["d2", "d5", "d6", "d7"], original=["d9", "d1", "d8", "d7"])
    shared = CellLabels.of(query, target).labels(slice(0, 3), slice(0, 4)) == 0
    assert np.argwhere(shared).tolist() == [[0, 1], [1, 0], [1, 1], [2, 2]]


def test_a_users_own_column_named_original_joins_nothing():
    faces = table("aab", digest=["d1", "d2", "d3"], original="yes")
    assert evaluate(np.zeros((3, 3)), faces, faces)["all"]["impostor"] == 4
