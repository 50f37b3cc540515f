"""A method may gain parameters and revisions without locking users out of what they stored."""

import tarfile
from pathlib import Path
from typing import ClassVar

import pytest
from stored_hits import assert_same_hits

import distlbp
from distlbp.methods import METHODS

Released = METHODS["mblbp-boost"]


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


class WithAnotherParameter(Released):
    sharpness: int = 3


class WithAnotherRevision(Released):
    revision = Released.revision + 1
    earlier_revisions = {1: {"doubled": False}}  # noqa: RUF012

    doubled: bool = True

    def encode(self, learnt, faces):
        return super().encode(learnt, faces) * (1 + self.doubled)


class WithNoWayBack(Released):
    revision = Released.revision + 1
    earlier_revisions: ClassVar = {}


@pytest.mark.parametrize("upgraded", [WithAnotherParameter, WithAnotherRevision])
def test_a_released_gallery_gives_its_hits_after_an_upgrade(upgraded, stored, monkeypatch):
    monkeypatch.setitem(METHODS.parts, "mblbp-boost", upgraded)
    with distlbp.Gallery(stored / "gallery.zarr") as gallery:
        found = gallery.search(stored / "faces.zarr")
        assert_same_hits(found, stored / "hits.json")
        assert gallery.enroll(stored / "mblbp-boost/features.zarr")["added"] == 2


def test_a_revision_that_cannot_encode_still_lets_users_look_and_erase(stored, monkeypatch):
    monkeypatch.setitem(METHODS.parts, "mblbp-boost", WithNoWayBack)
    with distlbp.Gallery(stored / "gallery.zarr") as gallery:
        assert gallery.info()["images"] == 2
        with pytest.raises(distlbp.DistlbpError, match="revision 1 of mblbp-boost"):
            gallery.search(stored / "faces.zarr")
        assert gallery.remove("s0000") == 1
