"""A user's matrix that does not name its images."""

import numpy as np
import pytest
import xarray as xr

import distlbp
from distlbp import DistlbpError

SUBJECTS = np.repeat(np.arange(25), 4)


def embeddings(seed=0, subjects=SUBJECTS):
    centres = np.random.default_rng(9).normal(size=(subjects.max() + 1, 16))
    rows = centres[subjects] + np.random.default_rng(seed).normal(size=(len(subjects), 16))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def unnamed(scores, query=SUBJECTS, target=SUBJECTS):
    subjects = {"query_subject": ("query", query), "target_subject": ("target", target)}
    return xr.DataArray(scores, subjects, ("query", "target"))


def named(scores, rows, columns):
    paths = {"query_path": ("query", rows), "target_path": ("target", columns)}
    return scores.assign_coords(paths)


def figures(scores):
    whole = distlbp.evaluate(scores)["masks"]["all"]
    return whole["genuine"], whole["impostor"], whole["eer"]


SELECTIONS = {
    "whole": (np.arange(100), np.arange(100)),
    "one side shuffled": (np.random.default_rng(1).permutation(100), np.arange(100)),
    "some rows": (np.arange(30), np.arange(100)),
    "one row of each subject": (np.arange(1, 100, 4), np.arange(100)),
    "overlapping": (np.arange(62), np.arange(42, 100)),
    "apart": (np.arange(0, 100, 2), np.arange(1, 100, 2)),
}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("kind", ["cosine", "whole numbers", "no diagonal"])
def test_a_part_of_a_set_against_itself_counts_as_if_it_were_named(selection, kind):
    rows, columns = SELECTIONS[selection]
    vectors = embeddings()
    scores = vectors[rows] @ vectors[columns].T
    if kind == "whole numbers":
        scores = np.rint(10 * vectors[rows].astype(float) @ vectors[columns].T).astype(int)
    if kind == "no diagonal":
        scores[rows[:, None] == columns] = np.nan
    array = unnamed(scores, SUBJECTS[rows], SUBJECTS[columns])
    assert figures(array) == figures(named(array, rows, columns))


def test_a_large_lazy_matrix_is_identified_from_a_sample():
    subjects = np.repeat(np.arange(30), 20)
    vectors, order = embeddings(0, subjects), np.random.default_rng(0).permutation(600)
    found = distlbp.evaluate(
        unnamed(vectors @ vectors[order].T, subjects, subjects[order]).chunk(250)
    )
    assert found["masks"]["all"]["genuine"] == 600 * 19
    assert "600 of the 600 queries are also targets" in repr(found)


@pytest.mark.parametrize("images", [1, 2, 4])
def test_other_images_of_the_same_subjects_all_count(images):
    subjects = np.repeat(np.arange(25), images)
    scores = unnamed(embeddings(0, subjects) @ embeddings(1, subjects).T, subjects, subjects)
    found = distlbp.evaluate(scores)
    assert found["masks"]["all"]["genuine"] == 25 * images**2
    assert found["masks"]["all"]["identification"]["enrolled"] == 25 * images
    assert "every cell counts" in repr(found)


def test_what_the_values_do_not_settle_is_asked():
    scores = unnamed(embeddings() @ embeddings().T)
    normalised = (scores - scores.mean("target")) / scores.std("target")
    for unclear in normalised, unnamed(SUBJECTS[:, None] == SUBJECTS):
        with pytest.raises(DistlbpError, match="query_path and target_path"):
            distlbp.evaluate(unclear)
    assert figures(named(normalised, range(100), range(100)))[0] == 300


def test_a_normalised_set_of_a_few_large_subjects_is_asked():
    subjects = np.repeat(np.arange(6), 50)
    scores = unnamed(embeddings(0, subjects) @ embeddings(0, subjects).T, subjects, subjects)
    with pytest.raises(DistlbpError, match="query_path and target_path"):
        distlbp.evaluate(scores / scores.std("target"))


def test_a_result_without_genuine_pairs_warns():
    vectors, subjects = embeddings()[::4], np.arange(25)
    assert "no pair is genuine" in repr(
        distlbp.evaluate(unnamed(vectors @ vectors.T, subjects, subjects))
    )
