"""What users stored with a release opens whole, and gives the same results, in every later one."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from stored_hits import assert_same_hits

import distlbp
from distlbp.stores.read import FORMAT_VERSION

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))
MODELS = ["mblbp-boost", "lbp-boost", "lbp-chi2", "cbp-lpp", "gabor", "highdim-lbp", "refined"]


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_the_current_format_is_frozen():
    assert f"format-{FORMAT_VERSION}.tar.xz" in [path.name for path in ARCHIVES]


@pytest.mark.slow
def test_every_kind_of_store_opens_whole(stored):
    kinds = set()
    for path in {*stored.glob("*.zarr"), *stored.glob("*/*.zarr")} - {stored / "gallery.zarr"}:
        opened = distlbp.open_dataset(path).load()
        xr.testing.assert_equal(opened, xr.open_zarr(path))
        kinds.add(opened.attrs["kind"])
    assert kinds == {"faces", "model", "features", "scores", "pair scores"}


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_gives_the_stored_scores(stored, name, tmp_path):
    model, features, scores = (stored / name / f"{k}.zarr" for k in ("model", "features", "scores"))
    again = distlbp.encode(model, stored / "faces.zarr", tmp_path / "features", assume_aligned=True)
    matched = distlbp.match(again, features, tmp_path / "scores")
    np.testing.assert_array_equal(matched["score"], distlbp.open_dataset(scores)["score"])
    assert distlbp.evaluate(scores, allow_overlap=True)["masks"]["all"]["genuine"] == 4


def test_a_stored_gallery_gives_its_hits_and_can_be_changed(stored):
    with distlbp.Gallery(stored / "gallery.zarr") as gallery:
        found = gallery.search(stored / "faces.zarr")
        assert_same_hits(found, stored / "hits.json")
        assert gallery.enroll(stored / "faces.zarr")["added"] == 2
        assert gallery.remove("s0000") == 2
        assert gallery.entries()["subject"].tolist() == ["s0001"] * 2
