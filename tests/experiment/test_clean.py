import shutil

import pytest
from helpers import read_manifest, save_manifest

import distlbp
from distlbp import DistlbpError
from distlbp.locations import Location
from distlbp.stores.claims import claiming

pytestmark = pytest.mark.slow

OPTIONS = {"methods": ["lbp-chi2"], "intervals": False}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def twice(drawn, tmp_path_factory):
    """A folder with a run in folds on some people, and then a run on a store of others."""
    root = tmp_path_factory.mktemp("twice")
    table = read_manifest(drawn).assign(split="test")
    is_earlier = table["subject"].isin(table["subject"].unique()[:4])
    earlier = table[is_earlier].assign(subject="earlier-" + table["subject"])
    options = OPTIONS | {"protocol": "kfold", "folds": 2, "show_faces": True}
    distlbp.run(save_manifest(earlier, root), root / "out", **options)
    distlbp.ingest(save_manifest(table[~is_earlier], root), root / "others.zarr")
    distlbp.run(root / "others.zarr", root / "out", **OPTIONS)
    return root


@pytest.fixture
def out(twice, tmp_path):
    return shutil.copytree(twice / "out", tmp_path / "out")


def test_the_earlier_people_are_mentioned_and_then_erased(twice, out, caplog):
    results = distlbp.run(twice / "others.zarr", out, **OPTIONS)
    assert f"distlbp clean {out}" in caplog.messages[-1]
    assert "other people's faces" in caplog.messages[-1]
    method = out / "lbp-chi2"
    shutil.copytree(method / "fold-1/features.zarr", method / "features.zarr.next")
    (method / ".evaluation").mkdir()
    (method / ".evaluation/counts").write_text("earlier-")
    before = files(out)
    listed = distlbp.clean(out, dry_run=True)
    assert files(out) == before
    assert str(out / "faces.zarr") in listed

    assert distlbp.clean(out) == listed
    assert names(out)[:2] == [".distlbp-status", ".distlbp-stores"]
    assert names(out)[2:] == ["lbp-chi2", "plots", "report.html", "results.json", "tables"]
    assert names(method) == ["features.zarr", "model.zarr", "scores.zarr"]
    assert all(data == before[path] for path, data in files(out).items() if path.name[0] != ".")
    assert not any(b"earlier-" in data for data in files(out).values())
    caplog.clear()
    again = distlbp.run(twice / "others.zarr", out, **OPTIONS)
    assert again["methods"]["lbp-chi2"]["masks"] == results["methods"]["lbp-chi2"]["masks"]
    assert "distlbp clean" not in caplog.text
    caplog.set_level("INFO", "distlbp")
    distlbp.run(twice / "others.zarr", out, **OPTIONS, masks={"first": "query.session == 1"})
    assert caplog.messages[-1].startswith("Earlier results and reports are kept in previous/.")


def test_what_is_not_a_runs_own_stays(twice, out, tmp_path):
    method = out / "lbp-chi2"
    for gallery in (out / "people", out / "old/features.zarr"):
        with distlbp.Gallery(gallery) as people:
            people.enroll(method / "features.zarr", model=method / "model.zarr")
    shutil.copytree(twice / "out", out / "nested")
    shutil.copytree(method / "model.zarr", out / "mine.zarr")
    (out / "linked").symlink_to(shutil.copytree(method, tmp_path / "elsewhere"))
    (out / "old/model.zarr").symlink_to(tmp_path / "elsewhere/model.zarr")
    (out / "faces.zarr/link").symlink_to(tmp_path / "elsewhere/features.zarr/feature")
    notes = [out / n for n in ("previous/a.txt", "faces.zarr/a.txt", "old/scores.zarr/zarr.json")]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    kept = [*(out / name for name in ("people", "old", "nested", "mine.zarr")), out / "linked"]
    before = [files(folder) for folder in kept]

    distlbp.clean(out)
    assert [files(folder) for folder in kept] == before
    assert all(note.read_text() == "mine" for note in notes)
    assert names(out / "faces.zarr") == ["a.txt", "link"]


def test_a_runs_store_behind_a_link_is_only_mentioned(out, tmp_path, caplog):
    elsewhere = (out / "lbp-chi2/fold-1").rename(tmp_path / "elsewhere")
    (out / "lbp-chi2/fold-1").symlink_to(elsewhere)
    before = files(elsewhere)
    distlbp.clean(out)
    assert files(elsewhere) == before
    assert "behind a link" in caplog.text


def test_faces_in_use_stay_by_any_name_and_after_a_move(out, tmp_path):
    (tmp_path / "link").symlink_to(out / "faces.zarr")
    distlbp.run(tmp_path / "link", out, **OPTIONS)
    assert str(out / "faces.zarr") not in distlbp.clean(out)
    distlbp.run(out / "faces.zarr", out, **OPTIONS)
    moved = out.rename(tmp_path / "moved")
    distlbp.clean(moved)
    assert distlbp.open_dataset(moved / "faces.zarr").sizes["sample"] == 24


@pytest.mark.parametrize("written", ["results.json", "lbp-chi2/fold-2/scores.zarr"])
def test_nothing_is_deleted_beside_a_writer(written, out):
    before = files(out)
    with claiming(Location.of(out / written)), pytest.raises(DistlbpError, match="is writing"):
        distlbp.clean(out)
    assert files(out) == before


def test_a_folder_without_results_is_refused(out):
    (out / "results.json").unlink()
    with pytest.raises(DistlbpError, match="distlbp run --out"):
        distlbp.clean(out)
    assert (out / "faces.zarr").exists()


def test_the_command_lists_and_deletes(out, command):
    assert f"Would delete {out / 'faces.zarr'}\n" in command("clean", out, "--dry-run")
    assert f"Deleted {out / 'faces.zarr'}\n" in command("clean", out)
    assert command("clean", out) == "Nothing to delete.\n"
