"""Single entries: where their photos lie, removing one, several writers, and checking them all."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_manifest

import distlbp
from distlbp import DamagedStoreError, DistlbpError, Gallery
from distlbp.stores.claims import claiming


@pytest.fixture
def two_days(gallery, drawn, model, tmp_path):
    """The gallery has dayA/Ann/1.png, dayB/Ann/1.png and dayB/Bob/1.png."""
    names = ["dayA/Ann/1.png", "dayB/Ann/1.png", "dayB/Bob/1.png"]
    for name, photo in zip(names, read_manifest(drawn)["path"][[0, 1, 6]], strict=True):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(photo, tmp_path / name)
    for day in ("dayA", "dayB"):
        gallery.enroll(tmp_path / day, model=model, assume_aligned=True, metadata={"day": day})
    return [str(tmp_path / name) for name in names]


def test_one_image_is_removed_by_its_location(command, gallery, two_days):
    assert sorted(gallery.entries()["location"]) == two_days
    remove = ("gallery", "remove", gallery.location)
    assert "2 images have the path" in command(*remove, "--path", "Ann/1.png", status=2)
    assert "no such image" in command(*remove, "--path", "Bob/1.png", "--subject", "Ann", status=2)
    assert "--subject or --path" in command(*remove, status=2)
    assert "removed: 1" in command(*remove, "--path", two_days[0])
    stored = [path for path in Path(gallery.location.url).rglob("*") if path.is_file()]
    assert not any(b"dayA" in path.read_bytes() for path in stored)
    gone = ("--subject", "Eve", "--subject", "Bob", "--missing-ok")
    assert "removed: 1" in command(*remove, *gone)
    assert gallery.entries()["location"].tolist() == two_days[1:2]
    assert gallery.remove([]) == 0
    assert gallery.remove(paths=[gallery.entries()["digest"][0], "gone"], missing_ok=True) == 1


def test_the_entries_can_be_enrolled_under_a_new_model(gallery, two_days, tmp_path):
    faces = distlbp.ingest(tmp_path / "dayB")
    other = distlbp.train(faces, tmp_path / "other", "lbp-chi2", {"grid": "2x2"})
    moved = Gallery(tmp_path / "moved")
    assert moved.enroll(gallery.entries(), model=other)["added"] == 3
    pd.testing.assert_frame_equal(moved.entries(), gallery.entries())


def test_an_entry_from_a_store_learns_where_its_photo_lies(gallery, drawn, faces, model):
    gallery.enroll(faces, model=model, where="subject == 's0000'")
    assert gallery.enroll(drawn, where="subject == 's0000'")["updated"] == 6
    assert all(Path(location).is_file() for location in gallery.entries()["location"])


def test_writers_take_turns(gallery):
    def enrol(number):
        Gallery(gallery.location).enroll(np.eye(4)[number], subject=str(number))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(enrol, range(3)))
    assert gallery.info()["images"] == 3
    with claiming(gallery.location):
        with pytest.raises(DistlbpError, match="is writing"):
            gallery.remove("0", timeout=0)
        waiting = threading.Thread(target=enrol, args=[3])
        waiting.start()
        waiting.join(0.2)
        assert gallery.info()["images"] == 3
    waiting.join()
    assert gallery.info()["images"] == 4


def test_check_names_a_flipped_bit_in_any_file(command, gallery, two_days, caplog):
    gallery.search(two_days[0], assume_aligned=True)
    assert json.loads(command("gallery", "check", gallery.location, "--json"))["images"] == 3
    files = [path for path in Path(gallery.location.url).rglob("*") if path.is_file()]
    # The small arrays of a store are all checked by one routine.
    files = [path for path in files if path.name != "zarr.json" and "crop_" not in str(path)]
    assert len(files) > 10
    for victim in files:
        whole = victim.read_bytes()
        victim.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
        if "calibrations" in victim.parts:
            gallery.check()
            assert f"{victim} fails its checksum. Nothing is lost" in caplog.text
        else:
            with pytest.raises(DamagedStoreError, match=f"{victim} fails .* Restore the gallery"):
                gallery.check()
        victim.write_bytes(whole)
