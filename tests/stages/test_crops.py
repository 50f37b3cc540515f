"""Crops on the ArcFace template, lazily and as files."""

import cv2
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import read_manifest
from PIL import Image
from skimage.transform import SimilarityTransform

import distlbp
from distlbp import DistlbpError
from distlbp.faces import ARCFACE_TEMPLATE, LANDMARK_COLUMNS
from distlbp.stages.crops import write_crops

FRONTAL = [[110, 120], [170, 126], [138, 158], [112, 186], [160, 191]]
PROFILE = [[150, 120], [162, 122], [185, 155], [150, 190], [163, 191]]


@pytest.mark.parametrize(("size", "tolerance"), [(112, 1.2), (160, 0.6)])
def test_crops_are_those_of_scikit_image_and_opencv(size, tolerance, rng):
    photo = cv2.resize(rng.integers(0, 256, (20, 20, 3), np.uint8), (300, 300))
    landmarks = np.array([FRONTAL, PROFILE], float)
    coords = {
        n: ("sample", v) for n, v in zip(LANDMARK_COLUMNS, landmarks.reshape(2, -1).T, strict=True)
    }
    coords["subject"] = ("sample", ["a", "b"])
    stack = xr.DataArray([photo, photo], coords, ("sample", "y", "x", "channel"))
    crops = distlbp.crops(stack, size)
    assert crops.dims == ("sample", "y", "x", "channel")
    assert crops.chunks
    assert set(crops.coords) == {"path", "subject"}
    for crop, points in zip(crops.to_numpy(), landmarks, strict=True):
        transform = SimilarityTransform.from_estimate(points, ARCFACE_TEMPLATE * size / 112)
        expected = cv2.warpAffine(photo, transform.params[:2], (size, size))
        assert np.abs(crop.astype(int) - expected).mean() < tolerance


def test_grey_faces_give_equal_channels_and_a_warning(faces, caplog):
    few = distlbp.open_dataset(faces).isel(sample=[0, 1])
    for given in (few, few.compute(), few["image"]):
        crops = distlbp.crops(given).to_numpy()
        assert crops.shape == (2, 112, 112, 3)
        assert (crops == crops[..., :1]).all()
    assert "ingested without colour" in caplog.text


def test_files_stay_in_their_folder_and_come_back_as_they_are(drawn, tmp_path):
    table = read_manifest(drawn).iloc[[0, 6, 12, 18, 24]]
    table = table.assign(subject=["../up", "=1+1", "Ann", "ann", "ann"], channel="left")
    manifest = write_crops(table, tmp_path / "crops", 64)
    written = pd.read_csv(manifest.url)
    assert written["path"].tolist() == [
        *("___up/00.png", "_1_1/00.png", "Ann/00.png", "ann+2/00.png", "ann+2/00+2.png")
    ]
    assert written["subject"][1] == "'=1+1"
    expected = distlbp.crops(table, 64)
    np.testing.assert_array_equal(Image.open(tmp_path / "crops/Ann/00.png"), expected[2])
    again = distlbp.crops(manifest, 64)
    np.testing.assert_array_equal(again, expected)
    assert again["subject"].values.tolist() == table["subject"].tolist()
    with pytest.raises(DistlbpError, match="new or empty folder"):
        write_crops(table, tmp_path / "crops")


@pytest.mark.parametrize("size", [0, 513, "112", 1.5])
def test_a_wrong_size_is_refused(faces, size):
    with pytest.raises(DistlbpError, match="`size`"):
        distlbp.crops(faces, size)
