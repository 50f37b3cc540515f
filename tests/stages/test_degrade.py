"""Degraded copies of faces, and the measures of quality that tell them."""

import io

import numpy as np
import pytest
import xarray as xr
from PIL import Image
from scipy.ndimage import gaussian_filter

import distlbp
from distlbp import DistlbpError, degrade
from distlbp.degradation import RANDOM_LEVELS, degrade_crops, random_damage
from distlbp.images.quality_range import QualityRange
from distlbp.variables import PIXEL_QUALITY_COLUMNS


@pytest.fixture(scope="module")
def few(faces):
    return distlbp.open_dataset(faces).isel(sample=[0, 7, 14, 21])


@pytest.mark.parametrize(
    ("damage", "column", "rises", "fault"),
    [
        ({"blur": 3}, "crop_sharpness", False, "too blurred"),
        ({"small": 6}, "crop_resolution", False, "too blurred"),
        ({"noise": 15}, "crop_noise", True, "too noisy"),
        ({"dark": 0.1}, "crop_contrast", False, "too dark"),
        ({"jpeg": 5}, "crop_blockiness", True, "too flat"),
        ({"cover": 0.4}, "crop_levels", False, "too flat"),
    ],
)
def test_a_copy_keeps_its_identity_and_shows_its_damage(few, damage, column, rises, fault):
    poor = degrade(few, **damage)
    assert poor["image"].chunks is not None
    for name in ("original", "path", "subject", "eye1_x"):
        np.testing.assert_array_equal(poor[name], few[name])
    assert not set(poor["digest"].values) & set(few["digest"].values)
    ratios = poor[column].values / few[column].values
    assert (ratios > 1.5).all() if rises else (ratios < 1 / 1.5).all()
    assert [each["reason"][: len(fault)] for each in distlbp.audit(poor)["poor"]] == [fault] * 4


def test_clean_faces_are_not_poor(faces):
    assert distlbp.audit(faces)["poor"] == []


def test_noise_counts_against_the_contrast_for_a_decision_but_not_in_the_audit():
    faces = {"crop_noise": np.array([0.8, 0.8, 1.2]), "crop_contrast": np.array([40, 20, 40])}
    assert QualityRange.ordinary().contains(faces).tolist() == [True, False, False]
    assert QualityRange.lenient().contains(faces).all()


def test_a_sets_range_takes_in_its_dimmest_faces_but_not_far_noisier_ones():
    faces = dict.fromkeys(PIXEL_QUALITY_COLUMNS, np.ones(20))
    faces["crop_contrast"] = np.r_[np.full(19, 40), 26]
    assert QualityRange.of(faces).contains(faces).all()
    faces["crop_contrast"][-1] = 13
    assert QualityRange.of(faces).contains(faces).tolist() == [True] * 19 + [False]


def test_a_range_does_not_limit_a_measure_that_it_does_not_list():
    stored = QualityRange({"crop_noise": [0, 1]}, {"crop_noise": 0.5}, needs_mesh=False)
    faces = {"crop_noise": np.array([0.5, 2]), "crop_contrast": np.array([5, 5])}
    assert stored.contains(faces).tolist() == [True, False]
    assert stored.distances(faces)[0] == 0


def test_a_face_gets_the_same_damage_in_any_company(few):
    together = degrade(few, noise=9, jpeg=40)["image"].values
    apart = degrade(few.isel(sample=[3, 1]), noise=9, jpeg=40)["image"].values
    np.testing.assert_array_equal(apart, together[[3, 1]])
    assert (degrade(few, noise=9, jpeg=40, seed=1)["image"].values != together).any()


def test_a_failed_face_stays_blank_and_failed(few):
    pixels = few["image"].values[:2].astype(float) / 255
    pixels[0] = np.nan
    stack = xr.DataArray(pixels, {"subject": ("sample", ["a", "b"])}, ("sample", "y", "x"))
    poor = degrade(distlbp.ingest(stack, skip_unreadable=True), noise=20)
    assert [bool(reason) for reason in poor["failure"].values] == [True, False]
    assert not poor["image"].values[0].any()


def test_a_plain_crop_is_damaged_as_its_photo_would_be(few):
    crops = few["image"].values[:1, 32:-32, 32:-32]
    file = io.BytesIO()
    Image.fromarray(crops[0]).save(file, "JPEG", quality=10)
    np.testing.assert_array_equal(degrade_crops(crops, ["1"], {"jpeg": 10})[0], Image.open(file))
    blurred = gaussian_filter(crops[0].astype(float), 2, mode="nearest")
    assert abs(degrade_crops(crops, ["1"], {"blur": 2})[0] - blurred).mean() < 0.5
    noise = degrade_crops(crops, ["1"], {"noise": 5}) - crops.astype(float)
    assert noise.std() == pytest.approx(5, rel=0.05)


def test_noise_has_the_grain_of_the_photo():
    flat = np.full((2, 208, 176), 128, np.uint8)
    fine, coarse = degrade_crops(flat, ["1", "2"], {"noise": 20}, scales=np.array([1, 0.3]))
    likeness = [np.corrcoef(x[:, 2:].ravel(), x[:, :-2].ravel())[0, 1] for x in (fine, coarse)]
    assert likeness[0] < 0.1
    assert likeness[1] > 0.5


def test_colours_are_damaged_like_grey(few):
    grey = few["image"].values[:1]
    damage = {"cover": 0.2, "blur": 1, "dark": 0.8, "small": 2}
    coloured = degrade_crops(np.stack([grey] * 3, axis=-1), ["1"], damage)
    np.testing.assert_array_equal(coloured[..., 1], degrade_crops(grey, ["1"], damage))


def test_faces_in_colour_are_degraded_in_colour(few):
    pixels = few["image"].values[:2, ..., None] * np.array([1, 0.8, 0.6]) / 255
    stack = xr.DataArray(pixels, {"subject": ("sample", ["a", "b"])}, ("sample", "y", "x", "rgb"))
    faces = distlbp.ingest(stack, colour=True)
    expected = faces["colour_image"].values.mean(axis=(0, 1, 2)) / 2
    found = degrade(faces, dark=0.5, jpeg=60)["colour_image"].values.mean(axis=(0, 1, 2))
    np.testing.assert_allclose(found, expected, atol=1.5)


def test_random_damage_has_one_or_several_kinds_within_their_levels(rng):
    drawn = [random_damage(rng) for _ in range(200)]
    assert {len(damage) for damage in drawn} >= {1, 2, 3}
    for name, ends in RANDOM_LEVELS.items():
        levels = [damage[name] for damage in drawn if name in damage]
        assert min(ends) <= min(levels) < max(levels) <= max(ends)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({}, "Name a kind"),
        ({"dark": 2}, "factor of brightness, from 0 to 1"),
        ({"blur": "2"}, "level of blur"),
        ({"noise": float("nan")}, "level of noise"),
        ({"blur": 1, "seed": -1}, "A seed"),
    ],
)
def test_a_wrong_level_is_refused(few, damage, message):
    with pytest.raises(DistlbpError, match=message):
        degrade(few, **damage)


def test_features_carry_quality_beside_a_users_columns_of_like_names(few, tmp_path):
    columns = {"subject": list("aabb"), "sharpness": [1, 2, 3, 4], "quality": list("wxyz")}
    coordinates = {name: ("sample", values) for name, values in columns.items()}
    faces = distlbp.ingest(xr.DataArray(few["image"].values, coordinates, ("sample", "y", "x")))
    model = distlbp.train(faces, tmp_path / "model", "lbp-chi2", {"grid": 1})
    least = faces["crop_sharpness"].values.min()
    features = distlbp.encode(model, faces, where=f"crop_sharpness > {least}")
    kept = faces["crop_sharpness"].values > least
    for name in ("sharpness", "quality", "crop_noise"):
        np.testing.assert_array_equal(features[name], faces[name][kept])
