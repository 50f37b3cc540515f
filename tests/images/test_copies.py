"""Copies that were resized or compressed again, and photos that nobody cropped."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import counting_tasks, read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError

CHI2 = {"methods": ["lbp-chi2"], "intervals": False}
#: Scale and JPEG quality.
WAYS = [(1, 95), (1, 30), (0.5, 75), (2, 50), (0.75, 60), (1, 60)]


def copy_of(row, file, scale=1, quality=75):
    """A manifest's row for a copy, with its landmarks in whole pixels."""
    image = Image.open(row["path"])
    size = round(image.width * scale), round(image.height * scale)
    image.resize(size).save(file, quality=quality)
    marks = row.filter(regex="_[xy]$").astype(float)
    return {**row, **((marks + 0.5) * scale - 0.5).round(), "path": str(file)}


def with_copies(table, rows, folder):
    made = [
        copy_of(table.loc[row], folder / f"copy-{number}.jpg", *WAYS[number % len(WAYS)])
        for number, row in enumerate(rows)
    ]
    return pd.concat([table, pd.DataFrame(made)], ignore_index=True)


def groups(faces):
    return pd.factorize(faces["original"].to_numpy().astype(object))[0].tolist()


def counts(method):
    return method["masks"]["all"]["genuine"], method["masks"]["all"]["impostor"]


@pytest.mark.parametrize("eyes", [True, False])
def test_copies_share_an_original_whatever_the_chunks_order_and_noise(drawn, tmp_path, eyes):
    table = with_copies(read_manifest(drawn)[:24], range(12), tmp_path)
    table = table if eyes else table[["path", "subject"]]
    manifest = save_manifest(table, tmp_path)
    faces = distlbp.ingest(manifest, tmp_path / "a.zarr")
    assert groups(faces) == [*range(24), *range(12)]
    originals, digests = (faces[name].to_numpy().tolist() for name in ("original", "digest"))
    assert [originals[row] for row in (2, 3, 20)] == [digests[row] for row in (2, 27, 20)]
    expected = [[table["path"][row], table["path"][24 + row]] for row in range(12)]
    assert [each["paths"] for each in distlbp.audit(manifest)["near_duplicates"]] == expected

    backwards = save_manifest(table[::-1], tmp_path)
    noisy = distlbp.ingest(backwards, tmp_path / "b.zarr", chunk_faces=7, noise=25)
    assert noisy["original"].to_numpy().tolist() == originals[::-1]


def test_many_copies_of_one_image_are_one_group(drawn, tmp_path):
    table = read_manifest(drawn)[:6]
    made = [
        copy_of(table.loc[0], tmp_path / f"{scale}-{quality}.jpg", scale, quality)
        for scale in (0.5, 1)
        for quality in range(70, 96, 2)
    ]
    manifest = save_manifest(pd.concat([table, pd.DataFrame(made)]), tmp_path)
    assert groups(distlbp.ingest(manifest, tmp_path / "faces.zarr")) == [*range(6), *[0] * 26]


def test_shots_of_one_sitting_are_not_copies(drawn, tmp_path, rng):
    scene = np.asarray(Image.open(read_manifest(drawn)["path"][0]), float)
    shots = [scene, scene, np.roll(scene, 1, 0), np.roll(scene, 1, 1), scene * 0.92]
    shots = [rng.normal(shot, 3) for shot in shots]
    shots += [rng.normal(2, 1, scene.shape) for _ in range(3)]  # The light was off.
    shots += [np.full(scene.shape, level) for level in (0, 1)]
    (tmp_path / "in/one").mkdir(parents=True)
    for number, shot in enumerate(shots):
        Image.fromarray(shot.clip(0, 255).astype(np.uint8)).save(tmp_path / f"in/one/{number}.png")
    assert groups(distlbp.ingest(tmp_path / "in", tmp_path / "faces.zarr")) == list(range(10))


def test_images_that_are_all_alike_are_each_compared_with_a_few_others(rng):
    count = 300
    images = rng.integers(0, 3, (count, 144, 112), np.uint8)
    stack = xr.DataArray(images, {"subject": ("sample", ["a"] * count)}, ("sample", "y", "x"))
    with counting_tasks() as tasks:
        assert groups(distlbp.ingest(stack)) == list(range(count))
    assert 0 < tasks["check for copies"] <= 10  # Every pair would take 176.


def test_a_copy_is_found_although_its_eyes_were_marked_elsewhere(drawn, tmp_path):
    table = with_copies(read_manifest(drawn)[:6], range(6), tmp_path)
    table.loc[6:, ["eye1_x", "eye2_y"]] += 1
    assert groups(distlbp.ingest(table)) == [*range(6)] * 2


def test_joined_stores_are_searched_for_copies_of_each_other(drawn, tmp_path):
    table = with_copies(read_manifest(drawn)[:4], [0, 1], tmp_path)
    parts = [distlbp.ingest(table[:4]), distlbp.ingest(table[4:])]
    joined = xr.concat(parts, "sample")
    assert groups(joined) == list(range(6))
    assert groups(distlbp.ingest(joined)) == [0, 1, 2, 3, 0, 1]


def test_copies_are_no_pair_and_never_on_both_sides(drawn, tmp_path):
    table = with_copies(read_manifest(drawn), [36, 37, 38, 50], tmp_path)
    table.loc[75, ["subject", "split"]] = "s0000", "train"
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **CHI2)
    # The first test subject has nine images now, of which three pairs are copies.
    assert counts(results["methods"]["lbp-chi2"]) == (5 * 30 + 72 - 6, 39 * 38 - 5 * 30 - 72)
    assert results["protocol"]["folds"][0]["train"]["images"] == 36
    assert results["audit"]["shared_images"][0]["paths"] == [table["path"][75]]
    assert "under s0008 and s0000" in results["audit"]["near_duplicates"][3]["reason"]


def test_kfold_keeps_copies_in_one_fold(drawn, tmp_path):
    table = with_copies(read_manifest(drawn)[:13], range(13), tmp_path)
    distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", protocol="kfold", folds=2, **CHI2)
    probes = []
    for fold in (1, 2):
        scores = distlbp.open_dataset(tmp_path / f"out/lbp-chi2/fold-{fold}/scores.zarr")
        query, target = (scores[f"{side}_path"].to_numpy().tolist() for side in ("query", "target"))
        for rows in (table["path"].isin(query), table["path"].isin(target)):
            assert rows[:13].tolist() == rows[13:].tolist()
        probes += query
    # The last subject has only an image and its copy, so no mate.
    assert sorted(probes) == sorted(table["path"].drop([12, 25]))


def test_templates_that_share_a_copy_are_no_pair(drawn, tmp_path):
    table = with_copies(read_manifest(drawn)[:12], [0], tmp_path)
    table = table.assign(split="test", template=[*"aabbccddeeff", "b"])
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **CHI2)
    assert counts(results["methods"]["lbp-chi2"]) == (10, 18)


def test_listed_copies_count_with_a_note(drawn, tmp_path):
    table = read_manifest(drawn)[:24]
    (tmp_path / "s0000").mkdir()
    table.loc[1] = pd.Series(copy_of(table.loc[0], tmp_path / "s0000/01.jpg"))
    for row, (path, subject) in enumerate(zip(table["path"], table["subject"], strict=True)):
        table.loc[row, "path"] = name = f"{subject}_{row % 6 + 1:04d}.png"
        Image.open(path).save(tmp_path / name)
    pairs = tmp_path / "pairs.txt"
    pairs.write_text("2 1\ns0000 1 2\ns0000 1 s0001 1\ns0002 1 2\ns0002 1 s0003 1\n")
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", pairs=pairs, **CHI2)
    assert counts(results["methods"]["lbp-chi2"]) == (2, 2)
    note = results["protocol"]["notes"][-1]
    assert "1 of the 4 listed pairs" in note
    assert "s0000_0001.png with s0000_0002.png" in note


@pytest.mark.parametrize("recorded", [True, False])
def test_the_steps_refuse_a_copy_of_a_training_image(drawn, tmp_path, recorded):
    table = with_copies(read_manifest(drawn)[18:48].reset_index(drop=True), [0], tmp_path)
    table.loc[30] = pd.Series(copy_of(table.loc[0], tmp_path / "small.jpg", 0.5))
    table.loc[30, ["subject", "split"]] = "s0007", "test"
    faces = distlbp.ingest(save_manifest(table, tmp_path), tmp_path / "faces.zarr")
    if not recorded:  # As in a store of the first release, where the name was free.
        faces = faces.assign_coords(original=("sample", ["yes"] * 31))
    assert len(distlbp.audit(faces)["near_duplicates"]) == 1
    model = distlbp.train(faces, tmp_path / "model.zarr", "cbp-lpp")
    features = distlbp.encode(model, faces, tmp_path / "test.zarr", where="split == 'test'")
    with pytest.raises(DistlbpError, match=r"trained on 1 of these images .*small\.jpg"):
        distlbp.evaluate(distlbp.match(features, features, tmp_path / "scores.zarr"))


def test_uncropped_photos_are_found_and_the_figures_say_so(drawn, tmp_path, rng):
    table = read_manifest(drawn)[["path", "subject"]][:24]
    assert not distlbp.audit(save_manifest(table, tmp_path))["uncropped"]
    for row, path in enumerate(table["path"]):
        scene = Image.fromarray(rng.integers(0, 256, (9, 12), np.uint8)).resize((400, 300))
        side = int(rng.integers(80, 180))
        corner = rng.integers(400 - side), rng.integers(300 - side)
        scene.paste(Image.open(path).resize((side, side)), corner)
        scene.save(tmp_path / f"{row}.png")
        table.loc[row, "path"] = f"{row}.png"
    results = distlbp.run(save_manifest(table, tmp_path), tmp_path / "out", **CHI2)
    assert [each["paths"][0] for each in results["audit"]["uncropped"]] == table["path"].tolist()
    assert "--detect" in results["protocol"]["notes"][0]
    assert "seem uncropped" in (tmp_path / "out/report.html").read_text()


def test_photos_with_rival_faces_are_listed(faces):
    stored = distlbp.open_dataset(faces)
    assert not distlbp.audit(stored)["several_faces"]
    rivals = stored.assign_coords(rival_faces=("sample", np.arange(72) // 71))
    (entry,) = distlbp.audit(rivals)["several_faces"]
    assert entry["paths"] == [stored["path"].to_numpy()[71]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orl", "yale-b"])
def test_real_sittings_have_no_copies_but_those_that_are_made(shared, tmp_path, name):
    table = read_manifest(shared / f"faces/{name}/manifest.csv")
    copied = with_copies(table, range(0, len(table), 10), tmp_path)
    findings = distlbp.audit(save_manifest(copied, tmp_path))
    found = [each["paths"] for each in findings["near_duplicates"]]
    made = [
        list(pair) for pair in zip(table["path"][::10], copied["path"][len(table) :], strict=True)
    ]
    assert all(pair in made for pair in found)
    assert len(found) > 0.95 * len(made)
    assert not findings["uncropped"]


@pytest.mark.parametrize("eyes", [True, False])
def test_a_model_knows_copies_of_its_training_photos_in_another_store(drawn, tmp_path, eyes):
    table = with_copies(read_manifest(drawn)[:24], range(12), tmp_path)
    table = table if eyes else table[["path", "subject"]]
    copies = table[24:].assign(subject="other " + table["subject"][24:], split="train")
    training = distlbp.ingest(copies, tmp_path / "training.zarr")
    model = distlbp.train(training, tmp_path / "model.zarr", "cbp-lpp")
    faces = distlbp.ingest(table[:24], tmp_path / "faces.zarr")
    features = distlbp.encode(model, faces, tmp_path / "features.zarr")
    assert features["seen_image"][:12].sum() >= (10 if eyes else 12)
    assert not features["seen_image"][12:].any()
    with pytest.raises(DistlbpError, match=r"trained on 1\d of these images"):
        distlbp.evaluate(distlbp.match(features, features, tmp_path / "scores.zarr"))


def test_a_training_photo_that_is_a_test_photo_cut_otherwise_is_listed(drawn, tmp_path):
    table = read_manifest(drawn)[34:38]
    photo = Image.open(table["path"][37])
    photo.crop((0, 0, photo.width - 6, photo.height - 6)).save(tmp_path / "cut.png")
    table.loc[34] = table.loc[37]
    table.loc[34, ["path", "subject", "split"]] = str(tmp_path / "cut.png"), "other", "train"
    (entry,) = distlbp.audit(table)["shared_images"]
    assert entry["paths"] == [table["path"][34]]
    assert table["path"][37] in entry["reason"]
