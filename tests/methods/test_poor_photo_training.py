"""Training with degraded copies, on textures that stand for faces."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import zoom

import distlbp
from distlbp.faces import MEAN_LANDMARKS
from distlbp.frontal import MEAN_MESH, has_mesh
from distlbp.locations import Location
from distlbp.methods import Training
from distlbp.stores.scratch import Scratch

SETTINGS = {"size": "72x56", "grid": 2, "scoring": "joint-bayes"}


def textures(subjects, rng):
    """Two pictures (2 × subjects, 72, 56) of each subject's own smooth pattern."""
    coarse = rng.normal(size=(subjects, 9, 7)).repeat(2, axis=0)
    coarse += 0.3 * rng.normal(size=coarse.shape)
    return 128 + 30 * np.array([zoom(each, 8, order=1) for each in coarse])


def as_faces(pixels, prefix):
    names = [f"{prefix}{number // 2}" for number in range(len(pixels))]
    levels = pixels.clip(0, 255).astype(np.uint8)
    return xr.DataArray(levels, {"subject": ("sample", names)}, ("sample", "y", "x"))


def strangers_scores(model, pixels):
    features = distlbp.encode(model, as_faces(pixels[::2], "new"))
    scores = distlbp.similarity(features, features).to_numpy()
    return scores[np.triu_indices(len(scores), 1)]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    pixels = textures(500, np.random.default_rng(0))
    return distlbp.ingest(as_faces(pixels, "known"), tmp_path_factory.mktemp("textures") / "faces")


def test_strangers_do_not_match_because_both_photos_are_noisy(training, rng, tmp_path):
    model = distlbp.train(training, tmp_path / "model", "lbp-chi2", SETTINGS)
    clean = textures(80, rng)
    threshold = np.quantile(strangers_scores(model, clean), 0.99)
    noisy = clean + rng.normal(0, 15, clean.shape)
    assert np.mean(strangers_scores(model, noisy) > threshold) < 0.1


def test_frontal_copies_that_lost_their_detail_are_meshed_again(rng, tmp_path):
    count = 40
    images = da.from_array(rng.integers(0, 256, (count, 208, 176), np.uint8))
    landmarks = np.tile(MEAN_LANDMARKS + 1, (count, 1, 1))
    plain = Training(images, landmarks, np.arange(count), 0, Scratch(Location.of(tmp_path)))
    meshed_crops = []

    def find_no_face(crops):
        meshed_crops.extend(crops.compute())
        return da.full((len(crops), *MEAN_MESH.shape), np.nan, dtype=np.float32)

    mesh = np.tile(MEAN_MESH + 2, (count, 1, 1)).astype(np.float32)
    copies = plain.frontalized(mesh, find_no_face).degraded()
    is_lost = ~has_mesh(copies.mesh)
    assert 0 < is_lost.sum() < count / 2
    # The mesh saw the very pixels of those copies, which then stay unwarped.
    np.testing.assert_array_equal(meshed_crops, copies.images.compute()[is_lost])
    np.testing.assert_array_equal(copies.landmarks[is_lost], landmarks[is_lost])
    assert (copies.landmarks[~is_lost] == MEAN_LANDMARKS).all()


@pytest.mark.slow
def test_the_copies_do_not_depend_on_chunks_and_can_be_declined(training, tmp_path):
    first = distlbp.train(training, tmp_path / "first", "lbp-chi2", SETTINGS)
    second = distlbp.train(training.chunk(sample=77), tmp_path / "second", "lbp-chi2", SETTINGS)
    np.testing.assert_array_equal(first["cohort"], second["cohort"])
    plain = distlbp.train(training, tmp_path / "plain", "lbp-chi2", SETTINGS | {"restore": False})
    assert (first.sizes["cohort_face"], plain.sizes["cohort_face"]) == (1000, 500)
    assert "condition_bias" in first
    assert "condition_bias" not in plain


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "cohort"), [({}, 1000), ({"preset": "paper"}, 0)])
def test_stumps_are_normalised_with_degraded_copies_but_not_as_published(
    preset, cohort, training, tmp_path
):
    settings = {"size": "36x28", "scales": 3, "sides": 12, "stumps": 8, "views": 1}
    settings |= {"impostor_pairs": 500, "screen_pairs": 200}
    model = distlbp.train(training, tmp_path / "model", "mblbp-boost", preset | settings)
    assert model.sizes.get("cohort_face", 0) == cohort
