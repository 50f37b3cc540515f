"""Z-, T-, S- and adaptive S-norm against their definitions, through every way to a score."""

import numpy as np
import pytest
import xarray as xr
from helpers import read_manifest

import distlbp
from distlbp import DistlbpError
from distlbp.kernels.comparator import Normalized, with_statistics
from distlbp.kernels.inner_product import cosine, unit_rows
from distlbp.kernels.real_rows import COSINE, RealRows
from distlbp.stores.features import stored_comparator

KINDS = ["z", "t", "s", "adaptive-s"]
SMALL = {"size": (48, 40), "grid": 3}


def by_definition(scores, with_cohort, kind):
    """`with_cohort` is (faces, cohort), for a set against itself."""
    if kind == "adaptive-s":
        with_cohort = np.sort(with_cohort, axis=1)[:, -50:]
    mean, deviation = with_cohort.mean(axis=1), with_cohort.std(axis=1)
    z, t = (scores - mean) / deviation, (scores - mean[:, None]) / deviation[:, None]
    return {"z": z, "t": t}.get(kind, (z + t) / 2)


def cosines(a, b):
    return a @ b.T / np.outer(*(np.linalg.norm(rows, axis=1) for rows in (a, b)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_tiles_and_pairs_equal_the_definition_and_each_other(kind, dtype, rng):
    vectors, others = rng.normal(1, 1, (37, 20)), rng.normal(1, 1, (130, 20))
    as_rows = unit_rows if dtype is np.int16 else lambda values: values.astype(dtype)
    inner = cosine(20) if dtype is np.int16 else RealRows(COSINE)
    rows = with_statistics(as_rows(vectors), as_rows(others), inner, kind)
    alone = with_statistics(as_rows(vectors[5:6]), as_rows(others), inner, kind)
    assert rows.dtype == dtype
    assert alone.tobytes() == rows[5].tobytes()

    comparator = Normalized.of(inner, kind)
    tile = comparator.compare(rows, comparator.prepare(rows))
    expected = by_definition(cosines(vectors, vectors), cosines(vectors, others), kind)
    np.testing.assert_allclose(tile, expected, atol=0.02 if dtype is np.int16 else 1e-4)
    first, second = rng.integers(37, size=(2, 99))
    assert comparator.pairs(rows[first], rows[second]).tobytes() == tile[first, second].tobytes()
    assert (tile.tobytes() == tile.T.tobytes()) == comparator.is_symmetric


@pytest.mark.parametrize("kind", ["t", "s"])
def test_match_the_gallery_and_verify_give_one_normalised_score(kind, drawn, tmp_path):
    photos = drawn.parent / "images"
    faces = distlbp.ingest(photos, tmp_path / "faces")
    training, tested = faces.isel(sample=slice(36)), faces.isel(sample=slice(36, None))
    plain = distlbp.train(training, tmp_path / "plain", "lbp-chi2", SMALL)
    every = distlbp.encode(plain, faces, tmp_path / "every")
    raw = distlbp.similarity(every, every).to_numpy().astype(float)[36:]

    model = distlbp.train(training, tmp_path / "model", "lbp-chi2", SMALL | {"normalize": kind})
    features = distlbp.encode(model, tested, tmp_path / "features")
    stored = distlbp.match(features, features, tmp_path / "scores", tile=10)
    scores, paths = stored["score"].to_numpy(), features["path"].to_numpy().tolist()
    np.testing.assert_allclose(scores, by_definition(raw[:, 36:], raw[:, :36:6], kind), atol=1e-3)
    assert "identification" not in distlbp.evaluate(stored)["masks"]["all"]
    assert distlbp.verify(model, photos / paths[3], photos / paths[20]) == scores[3, 20]
    with distlbp.Gallery(tmp_path / "gallery") as gallery:
        gallery.enroll(tested, model=model)
        hits = gallery.search(photos / paths[3]).probes[0].hits
    assert [hit.score for hit in hits] == [scores[3, paths.index(hit.path)] for hit in hits]


def test_embeddings_are_normalised_by_the_training_subjects(drawn, faces, rng, tmp_path):
    np.save(file := tmp_path / "rows.npy", vectors := rng.normal(1, 1, (72, 16)))
    options = {"methods": [], "embeddings": {"net": file}, "intervals": False}
    results = distlbp.run(faces, tmp_path / "out", settings={"net.normalize": "z"}, **options)
    assert results["methods"]["net"]["parameters"]["normalize"] == "z"
    tested, cohort = vectors[36:], vectors[:36:6]
    expected = by_definition(cosines(tested, tested), cosines(tested, cohort), "z")
    scores = distlbp.open_dataset(tmp_path / "out/net/scores.zarr")["score"]
    np.testing.assert_allclose(scores, expected, atol=2e-3)

    imported = distlbp.import_embeddings(file, drawn, tmp_path / "imported", name="net")
    is_training = (read_manifest(drawn)["split"] == "train").to_numpy()
    others, rest = imported.isel(sample=is_training), imported.isel(sample=~is_training)
    normalized = distlbp.normalize(rest, others, tmp_path / "normalized", "z")
    np.testing.assert_allclose(distlbp.similarity(normalized, normalized), expected, atol=2e-3)
    with pytest.raises(DistlbpError, match="at least 5 training subjects"):
        distlbp.normalize(rest, others.isel(sample=slice(24)), tmp_path / "few")


@pytest.mark.slow
@pytest.mark.parametrize(("subjects", "is_normalised"), [(499, False), (500, True)])
def test_joint_bayes_is_normalised_by_default_if_the_cohort_is_large(
    subjects, is_normalised, rng, tmp_path
):

    pixels = (
        rng.random((subjects, 16, 16)).repeat(2, axis=0) * 0.8
        + rng.random((2 * subjects, 16, 16)) / 5
    )
    stack = xr.DataArray(
        pixels, {"subject": ("sample", np.arange(2 * subjects) // 2)}, ("sample", "y", "x")
    )
    faces = distlbp.ingest(stack, tmp_path / "faces")
    model = distlbp.train(
        faces, tmp_path / "model", "lbp-chi2", {"grid": 1, "scoring": "joint-bayes"}
    )
    features = distlbp.encode(model, faces.isel(sample=[0]), tmp_path / "features")
    assert isinstance(stored_comparator(features), Normalized) == is_normalised
