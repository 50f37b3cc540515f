import os
import shutil
from unittest import mock

import numpy as np
import pytest
from helpers import counting_tasks, read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError
from distlbp.formats.sources import read_source
from distlbp.runtime.progress import listening
from distlbp.stages.ingest import as_faces, load_faces
from distlbp.stores.samples import for_user


@pytest.fixture
def folder(drawn, tmp_path):
    for subject, name in (("s0000", "s10"), ("s0001", "s2"), ("s0002", "007"), ("s0003", "NA")):
        shutil.copytree(drawn.parent / "images" / subject, tmp_path / "images" / name)
    return tmp_path / "images"


def test_labels_travel_with_their_images_for_any_chunking(folder, tmp_path):
    stored = distlbp.ingest(folder, tmp_path / "a.zarr", chunk_faces=5)
    assert stored["image"].equals(distlbp.ingest(folder, tmp_path / "b.zarr")["image"])
    assert set(stored["subject"].to_numpy().tolist()) == {"s10", "s2", "007", "NA"}
    for row in range(24):
        path, subject = (str(stored[name].to_numpy()[row]) for name in ("path", "subject"))
        assert path.startswith(f"{subject}/")
        resized = Image.open(folder / path).resize((112, 144), Image.Resampling.BILINEAR)
        assert abs(stored["image"][row].to_numpy() - np.asarray(resized, float)).mean() < 1.5


def test_swapped_eye_labels_give_the_same_crops(drawn, faces, tmp_path):
    swap = {f"eye{a}_{axis}": f"eye{b}_{axis}" for a, b in ("12", "21") for axis in "xy"}
    manifest = save_manifest(read_manifest(drawn).rename(columns=swap), tmp_path)
    swapped = distlbp.ingest(manifest, tmp_path / "faces.zarr")
    np.testing.assert_array_equal(swapped["image"], distlbp.open_dataset(faces)["image"])


def test_every_unusable_image_is_named_and_can_be_skipped(folder, tmp_path):
    (folder / "s2/00.png").write_bytes((folder / "s2/00.png").read_bytes()[:2000])
    (folder / "NA/03.png").write_text("not a picture")
    Image.new("L", (3, 3)).save(folder / "007/01.png")
    with pytest.raises(DistlbpError, match=r"3 of 24 images") as refusal:
        distlbp.ingest(folder, tmp_path / "faces.zarr")
    for words in ("s2/00.png", "NA/03.png", "007/01.png: only 3×3", "`skip_unreadable`"):
        assert words in str(refusal.value)
    with counting_tasks() as tasks:
        faces = distlbp.ingest(folder, tmp_path / "faces.zarr", skip_unreadable=True)
    assert tasks["ingest"] == 0
    model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2")
    assert distlbp.encode(model, faces, tmp_path / "features.zarr").sizes["sample"] == 21


def test_missing_files_and_impossible_eyes_are_named(drawn, tmp_path):
    table = read_manifest(drawn).head(5)
    table.loc[0, "path"] = "gone.png"
    table.loc[1, "eye2_x"] = 1e9
    table.loc[2, ["eye1_x", "eye1_y", "eye2_x", "eye2_y"]] = 50
    with pytest.raises(DistlbpError, match=r"(?s)gone.png: no such file.*outside.*pixels apart"):
        distlbp.ingest(save_manifest(table, tmp_path), tmp_path / "faces.zarr")


def test_an_image_replaced_with_its_size_and_time_kept_is_read_again(folder, tmp_path):
    file = folder / "s2/new.pgm"
    crops = []
    for level in (10, 200):
        Image.new("L", (40, 40), level).save(file)
        os.utime(file, (0, 0))
        stored = distlbp.ingest(folder, tmp_path / "faces.zarr")
        crops.append(stored["image"].to_numpy()[stored["path"] == "s2/new.pgm"].max())
    assert crops == [10, 200]


def test_dates_are_stored_or_refused_by_name(drawn, tmp_path):
    def ingest(*dates, store="faces.zarr"):
        table = read_manifest(drawn)[:2].assign(taken=dates)
        return distlbp.ingest(save_manifest(table, tmp_path), tmp_path / store)

    for widest in ("1678-01-01", "1969-12-31"), ("2261-12-31", "1970-01-01"):
        assert ingest(*widest)["taken"].to_numpy().astype("M8[D]").astype(str).tolist() == [*widest]
    for unknown in ("9999-12-31", "0001-01-01", "1700-01-01"):
        with pytest.raises(DistlbpError, match=f"dates of taken run .*{unknown}"):
            ingest("2004-01-31", unknown)
    with counting_tasks() as tasks, pytest.raises(DistlbpError, match="dates of taken run"):
        ingest("2004-01-31", "9999-12-31", store="new.zarr")
    assert not tasks


def test_an_impossible_seed_is_refused(drawn, tmp_path):
    with pytest.raises(DistlbpError, match="A seed is a whole number from 0"):
        distlbp.ingest(drawn, tmp_path / "faces.zarr", noise=2, seed=-1)


def test_a_store_under_way_in_the_source_holds_no_images(folder, tmp_path):
    chunk = folder / "out/faces.zarr.next/image/c/0/0/0"
    chunk.parent.mkdir(parents=True)
    chunk.write_bytes(bytes([255, 216, 255, 200]))  # Pixels that happen to start like a JPEG.
    assert distlbp.ingest(folder, tmp_path / "faces.zarr").sizes["sample"] == 24


def test_noise_has_its_deviation_and_follows_the_seed(drawn, faces, tmp_path):
    def noisy(name, seed, **options):
        stored = distlbp.ingest(drawn, tmp_path / name, noise=5, seed=seed, **options)
        return stored["image"].to_numpy().astype(int)

    first = noisy("a", 1)
    assert (first - distlbp.open_dataset(faces)["image"].to_numpy()).std() == pytest.approx(5, 0.05)
    np.testing.assert_array_equal(noisy("b", 1, chunk_faces=7), first)
    assert (noisy("a", 2) != first).mean() > 0.9


def test_the_audit_finds_what_was_planted(drawn, tmp_path):
    table = read_manifest(drawn)
    assert not any(distlbp.audit(drawn).values())
    pictures = {
        1: Image.open(table["path"][0]),
        7: Image.open(table["path"][40]),
        14: Image.new("L", (160, 176), 128),
        20: Image.open(table["path"][20]).reduce(4),
    }
    for row, picture in pictures.items():
        picture.save(tmp_path / f"{row}.bmp")
        table.loc[row, "path"] = f"{row}.bmp"
    table.loc[20, table.columns.str.match(r".*_[xy]$")] /= 4
    table.loc[25, "nose_y"] = 2
    table.loc[30, "split"] = "test"
    table.loc[33, "path"] = "gone.png"
    findings = distlbp.audit(save_manifest(table, tmp_path))
    paths = table["path"]
    assert {kind: [entry["paths"] for entry in found] for kind, found in findings.items()} == {
        "unreadable": [["gone.png"]],
        "duplicates": [[paths[0], "1.bmp"]],
        "conflicts": [["7.bmp", paths[40]]],
        "near_duplicates": [],
        "uncropped": [],
        "several_faces": [],
        "odd_sizes": [["20.bmp"]],
        "blank": [["14.bmp"]],
        "odd_landmarks": [[paths[25]]],
        "poor": [["20.bmp"]],
        "shared_subjects": [[paths[31]]],
        "shared_images": [["7.bmp"]],
    }


@pytest.mark.slow
def test_the_audit_finds_the_known_duplicates_of_lfw(shared):
    findings = distlbp.audit(shared / "faces/lfw/manifest.csv")
    leaked = [entry["paths"][0].split("/")[1] for entry in findings["shared_images"]]
    assert leaked == ["Emmy_Rossum", "Raul_Ibanez"]
    assert {entry["reason"] for entry in findings["conflicts"]} == {
        "under Bart_Hendricks and Ricky_Ray",
        "under Carlos_Beltran and Raul_Ibanez",
    }


def test_a_first_ingest_opens_each_file_once_and_a_rerun_writes_nothing(folder, tmp_path):
    with mock.patch("builtins.open", wraps=open) as opening:
        first = distlbp.ingest(folder, tmp_path / "faces.zarr")
    opened = [str(call.args[0]) for call in opening.call_args_list]
    assert sorted(name for name in opened if name.endswith(".png")) == sorted(
        map(str, folder.rglob("*.png"))
    )
    with counting_tasks() as tasks:
        assert distlbp.ingest(folder, tmp_path / "faces.zarr").identical(first)
    assert tasks["ingest"] == 0
    assert not (tmp_path / "faces.zarr/record/scratch").exists()


def test_an_unfinished_ingest_redoes_just_the_chunks_whose_inputs_changed(drawn, tmp_path):
    def ingest(name):
        with counting_tasks() as tasks:
            stored = distlbp.ingest(save_manifest(table, tmp_path), tmp_path / name, chunk_faces=3)
        return stored, tasks["ingest"]

    table = read_manifest(drawn)[:12]
    files = table["path"].tolist()
    table.loc[0, "path"] = shutil.copy(files[0], str(tmp_path / "replaced.png"))
    table.loc[11, "path"] = "late.png"
    with pytest.raises(DistlbpError, match="no such file"):
        ingest("faces.zarr")
    shutil.copy(files[11], tmp_path / "late.png")
    shutil.copy(files[7], tmp_path / "replaced.png")
    table.loc[4, "eye1_x"] += 1
    resumed, tasks = ingest("faces.zarr")
    assert tasks == 3
    assert resumed.identical(ingest("fresh.zarr")[0])


def test_a_file_that_changes_during_a_repair_is_refused(folder, tmp_path):
    def change(event):
        if event.stage == "ingest":
            shutil.copy(folder / "NA/00.png", folder / "s2/00.png")

    distlbp.ingest(folder, tmp_path / "faces.zarr")
    (chunk := tmp_path / "faces.zarr/image/c/0/0/0").unlink()
    with listening(change), pytest.raises(DistlbpError, match=r"s2/00.png changed while"):
        distlbp.ingest(folder, tmp_path / "faces.zarr")
    assert not chunk.exists()


@pytest.mark.parametrize("options", [{}, {"noise": 4, "seed": 3, "chunk_faces": 5}])
def test_lazy_faces_equal_stored_ones(folder, tmp_path, options):
    (folder / "NA/03.png").write_text("not a picture")
    Image.open(folder / "s2/00.png").save(folder / "s2/copy.jpg")
    lazy = distlbp.ingest(folder, skip_unreadable=True, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["images"]
    assert lazy["image"].chunks is not None
    stored = distlbp.ingest(folder, tmp_path / "faces.zarr", skip_unreadable=True, **options)
    assert lazy.equals(stored)
    assert lazy.attrs.items() <= stored.attrs.items()


def test_lazy_faces_refuse_a_file_that_has_changed_since(folder):
    lazy = distlbp.ingest(folder)
    shutil.copy(folder / "NA/00.png", folder / "s2/00.png")
    with pytest.raises(DistlbpError, match=r"s2/00.png changed while"):
        lazy.compute()


@pytest.mark.parametrize("count", [2, 9])
def test_loaded_faces_equal_ingested_ones(drawn, faces, count):
    with counting_tasks() as tasks:
        loaded = load_faces(read_source(drawn)[:count])
    assert not tasks
    assert loaded["image"].chunks is None
    assert for_user(loaded).equals(distlbp.open_dataset(faces).isel(sample=slice(count)))


def test_a_store_without_hashes_gets_them_on_demand(faces):
    stored = distlbp.open_dataset(faces)
    early = stored.drop_vars(["original", "perceptual_hash", "crop_checksum"])
    assert for_user(as_faces(early)).equals(stored)


@pytest.mark.parametrize(
    "wrong",
    [
        {"faces": 3},
        {"pattern": 3},
        {"detect": "no"},
        {"detector": True},
        {"skip_unreadable": "no"},
        {"noise": "5"},
        {"seed": 1.5},
        {"chunk_faces": "8"},
        {"chunk_faces": 0},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_by_name(drawn, tmp_path, wrong):
    (name,) = wrong
    with pytest.raises(DistlbpError, match=f"`{name}`"):
        distlbp.ingest(drawn, **{"faces": tmp_path / "faces.zarr"} | wrong)


def test_the_audit_lists_a_source_of_which_nothing_can_be_read(drawn):
    table = read_manifest(drawn)[:2].assign(path=["gone.png", "lost.png"])
    assert len(distlbp.audit(table)["unreadable"]) == 2
