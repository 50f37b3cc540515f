"""Stored colour faces open whole, and a stored network gives the features that it gave."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import distlbp


@pytest.mark.parametrize("name", ["aligned", "plain"])
def test_stored_colour_faces_give_the_stored_features(name, tmp_path):
    with tarfile.open(Path(__file__).with_name("colour.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / name
    faces = distlbp.open_dataset(folder / "faces.zarr")
    assert faces.attrs["format_version"] == 2
    xr.testing.assert_equal(faces, xr.open_zarr(folder / "faces.zarr"))

    stored = distlbp.open_dataset(folder / "features.zarr")
    again = distlbp.encode(folder / "model.zarr", faces)
    assert again.attrs["model"] == stored.attrs["model"]
    # Another processor may round the network's floats, and so these integers, otherwise.
    np.testing.assert_allclose(again["feature"], stored["feature"], atol=1)
