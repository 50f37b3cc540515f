"""A place is the same by any name, and nothing is written into another store or gallery."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import read_manifest, save_manifest
from servers import s3  # noqa: F401

import distlbp
from distlbp.locations import Location
from distlbp.stores.claims import claiming


@pytest.fixture(scope="module")
def made(drawn, faces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    distlbp.train(faces, folder / "model.zarr", method="lbp-chi2")
    distlbp.encode(folder / "model.zarr", faces, folder / "features.zarr")
    distlbp.match(folder / "features.zarr", folder / "features.zarr", folder / "scores.zarr")
    distlbp.Gallery(folder / "staff.zarr").enroll(faces, model=folder / "model.zarr")
    np.save(folder / "vectors.npy", np.random.default_rng(0).normal(size=(72, 8)))
    return folder


@pytest.fixture
def here(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("current").symlink_to("staff.zarr")
    Path("deep").symlink_to("staff.zarr/shards")
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    "name", ["current", "current/", "deep/..", "file://{}/current", "file:{}/staff.zarr"]
)
def test_every_name_of_a_gallery_meets_its_writer(here, name):
    gallery = distlbp.Gallery(name.format(here))
    with claiming(Location.of("staff.zarr")), pytest.raises(distlbp.DistlbpError, match="writing"):
        gallery.remove(["s0000"], timeout=0)
    gallery.remove(["s0000"])
    assert distlbp.Gallery("staff.zarr").info()["images"] == 66


def test_a_gallery_that_is_renamed_keeps_its_one_writer(here):
    with claiming(Location.of("staff.zarr")):
        os.rename("staff.zarr", "other.zarr")
        with pytest.raises(distlbp.DistlbpError, match="is writing"):
            distlbp.Gallery("other.zarr").remove(["s0000"], timeout=0)


def test_a_link_to_a_future_store_meets_its_writer(here, drawn):
    Path("link").symlink_to("new.zarr")
    with claiming(Location.of("new.zarr")), pytest.raises(distlbp.DistlbpError, match="writing"):
        distlbp.ingest(drawn, "link")


def test_a_linked_store_is_replaced_where_it_lies(here, drawn, faces):
    shutil.copytree(faces, "disk/faces.zarr")
    Path("link.zarr").symlink_to("disk/faces.zarr")
    distlbp.ingest(save_manifest(read_manifest(drawn)[:9], here), "link.zarr")
    assert Path("link.zarr").is_symlink()
    assert distlbp.open_dataset("disk/faces.zarr")["image"].load().shape[0] == 9
    assert os.listdir("disk") == ["faces.zarr"]


@pytest.mark.parametrize("out", ["staff.zarr/model.zarr", "deep/a/b", "model.zarr/sub"])
def test_no_command_writes_into_a_store_or_gallery(here, drawn, faces, command, out):
    before = contents(here)
    for words in (
        ["ingest", drawn, out],
        ["train", faces, out, "--method", "lbp-chi2"],
        ["encode", "model.zarr", faces, out],
        ["match", "features.zarr", "features.zarr", out],
        ["import", "vectors.npy", drawn, out],
        ["export", "scores.zarr", f"{out}.mtx"],
        ["run", drawn, "--out", out, "--method", "lbp-chi2"],
        ["gallery", "enroll", f"{out}-2", faces, "--model", "model.zarr"],
        ["fetch", "olivetti", "--out", out],
        ["demo", "--out", out],
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sklearn.datasets.fetch_olivetti_faces", None)
            assert "store" in command(*words, status=2), words
        assert contents(here) == before, words


def test_a_gallerys_model_can_be_read(here, faces):
    distlbp.encode("current/model.zarr", faces, "again.zarr")
    again, first = (distlbp.open_dataset(name) for name in ("again.zarr", "features.zarr"))
    assert np.array_equal(again["feature"], first["feature"])


def test_replacing_a_store_deletes_no_other(here, drawn, faces):
    few = save_manifest(read_manifest(drawn)[:9], here)
    for name in "holder", "kept":
        shutil.copytree(faces, name)
    shutil.copytree("staff.zarr", "holder/staff.zarr")
    Path("linked.next").symlink_to("kept")
    before = contents(here)
    for out, reason in ("holder", "would delete"), ("linked", "successor"), ("a.next", "successor"):
        with pytest.raises(distlbp.DistlbpError, match=reason):
            distlbp.ingest(few, out)
    assert contents(here) == before


@pytest.mark.slow
def test_a_gallery_at_a_buckets_root(s3, made, faces):  # noqa: F811
    with pytest.raises(distlbp.DistlbpError, match=f"such as {s3}/model.zarr"):
        distlbp.train(faces, s3, method="lbp-chi2")
    gallery = distlbp.Gallery(f"{s3}/")
    gallery.enroll(faces, model=made / "model.zarr")
    with claiming(Location.of(s3)), pytest.raises(distlbp.DistlbpError, match="is writing"):
        distlbp.Gallery(f"{s3}/x/..".replace("s3:", "s3a:")).remove(["s0000"], timeout=0)
    gallery.remove(["s0000"])
    assert distlbp.Gallery(s3).info()["images"] == 66
    with pytest.raises(distlbp.DistlbpError, match="lies inside"):
        distlbp.train(faces, f"{s3}/model.zarr", method="lbp-chi2")


def test_a_forbidden_place_is_not_a_missing_one(here, drawn, command, monkeypatch):
    def stat(path, real=os.stat, **options):  # Modes do not bind root, who may run the tests.
        if "/locked/" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    for words in (
        ["ingest", "locked/faces", "out.zarr"],
        ["encode", "locked/model.zarr", "locked/faces.zarr", "out.zarr"],
        ["evaluate", "locked/scores.zarr"],
        ["gallery", "info", "locked/staff.zarr"],
    ):
        assert "Permission denied" in command(*words, status=2)


@pytest.mark.parametrize("unbuffered", ["1", ""])
def test_output_that_is_cut_short_is_an_error(tmp_path, unbuffered):
    pytest.importorskip("resource")
    program = (
        "import resource; from distlbp.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); main()"
    )
    with open(tmp_path / "out", "wb") as out:
        done = subprocess.run(
            [sys.executable, "-B", "-c", program, "--help"],
            stdout=out,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert (done.returncode, done.stderr) == (2, b"Error: [Errno 27] File too large\n")
