import re
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_BOOST, read_manifest, save_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError
from distlbp.faces import BOX_COLUMNS, BOX_EYES, FaceBlock, moved_landmarks
from distlbp.images import detection
from distlbp.images.detection import Detector, main_face
from distlbp.kernels.warp import similarity_transform
from distlbp.learning.refiner import Refiner
from distlbp.stages.ingest import every_face, load_faces
from distlbp.stages.model import Model
from distlbp.stores.samples import (
    landmarks_in_box,
    select_where,
    source_landmarks,
    table_of,
    usable,
)


@pytest.fixture(scope="module")
def photos(drawn, tmp_path_factory):
    """Drawn faces of four people somewhere in larger pictures, and one picture of nothing."""
    folder = tmp_path_factory.mktemp("photos")
    table = read_manifest(drawn).groupby("subject").head(3)[:12]
    for number, (path, subject) in enumerate(zip(table["path"], table["subject"], strict=True)):
        (folder / subject).mkdir(exist_ok=True)
        photo = Image.new("L", (500, 400), 120)
        photo.paste(Image.open(path), (20 * number, 10 * number))
        photo.save(folder / subject / f"{number}.png")
    Image.new("L", (500, 400), 120).save(folder / subject / "wall.png")
    return folder


@pytest.fixture(scope="module")
def people(drawn):
    """A drawn face of each of four people."""
    paths = read_manifest(drawn).groupby("subject").head(1)["path"][:4]
    return [Image.open(path).convert("L") for path in paths]


def scene(size, *placed):
    photo = Image.new("L", size, 120)
    for picture, corner in placed:
        photo.paste(picture, corner)
    return photo


def ingested(folder, photos, boxes=None, **options):
    rows = pd.DataFrame({"path": [folder / f"{n}.png" for n in range(len(photos))], "subject": "a"})
    for photo, path in zip(photos, rows["path"], strict=True):
        photo.save(path, compress_level=1)
    if boxes is not None:
        rows[list(BOX_COLUMNS)] = boxes
    rows.to_csv(folder / "photos.csv", index=False)
    return distlbp.ingest(folder / "photos.csv", folder / "faces.zarr", **options)


def test_turned_photos_give_the_upright_face(people, weights, tmp_path):
    upright = [scene((300, 260), (person, (90, 20))) for person in people]
    turned = [photo.rotate(90 * turns, expand=True) for photo in upright for turns in range(4)]
    faces = ingested(tmp_path, turned, detector=weights)
    crops = faces["image"].values.reshape(4, 4, -1).astype(int)
    assert np.abs(crops - crops[:, :1]).mean(axis=2).max() < 0.5
    # Boxes refer to the photo as it is.
    x, y, width, height = (faces[name].values for name in BOX_COLUMNS)
    turned_once = np.array([y, 300 - x - width, height, width])[:, ::4]
    np.testing.assert_allclose(np.array([x, y, width, height])[:, 1::4], turned_once, atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [0, 1])
def test_a_small_face_in_a_large_photo(people, weights, tmp_path, turns):
    small = people[0].reduce(2)
    near, far = scene((160, 160), (small, (30, 30))), scene((4032, 3024), (small, (2700, 1340)))
    faces = ingested(tmp_path, [near, far.rotate(90 * turns, expand=True)], detector=weights)
    assert list(faces["found_faces"].values) == [1, 1]
    assert np.abs(np.diff(faces["image"].values.astype(int), axis=0)).mean() < 4


def test_faces_are_counted_and_a_box_says_who_is_meant(people, weights, tmp_path):
    first, second, small = (people[0], (20, 40)), (people[1], (300, 40)), people[2].reduce(2)
    group = scene((640, 300), first, second, (small, (520, 60)))
    boxes = [[np.nan] * 4, [20, 40, *people[0].size], [520, 60, *small.size], [200, 0, 80, 80]]
    faces = ingested(tmp_path, [group] * 4, boxes, detector=weights)
    assert list(faces["failure"].values) == ["", "", "", "no face found"]
    assert list(faces["found_faces"].values) == [3, 3, 3, 0]
    assert list(faces["rival_faces"].values) == [1, 0, 0, 0]
    assert list(np.digitize(faces["eye1_x"][:3], [300, 520])) == [1, 0, 2]


def test_a_box_finds_a_face_that_the_whole_photo_hides(people, weights, tmp_path):
    small = people[1].reduce(3)
    photo = scene((2000, 1500), (people[0].resize((1000, 1200)), (0, 0)), (small, (1700, 200)))
    faces = ingested(tmp_path, [photo], [[1700, 200, *small.size]], detector=weights)
    assert 1700 < faces["eye1_x"].item() < faces["eye2_x"].item() < 1700 + small.width


def test_without_detection_the_box_is_the_crop(people, tmp_path):
    first, second = (person.resize((112, 144)) for person in people[:2])
    photo = scene((400, 200), (first, (10, 20)), (second, (250, 30)))
    boxes = [[10, 20, 112, 144], [250, 30, 112, 144], [395, 0, 50, 50], [0, 0, 1e9, 1e9]]
    faces = ingested(tmp_path, [photo] * 4, boxes, skip_unreadable=True)
    np.testing.assert_array_equal(faces["image"][:2], [first, second])
    assert all("the box" in failure for failure in faces["failure"].values[2:])


def test_another_box_gives_other_features(people, tmp_path):
    features = []
    for left in (0, 30):
        faces = ingested(tmp_path, people[:2], [[left, 0, 80, 100]] * 2)
        model = distlbp.train(faces, tmp_path / "model", "lbp-chi2")
        features.append(distlbp.encode(model, faces, tmp_path / "features")["feature"].values)
    assert (features[0] != features[1]).any()


@pytest.mark.parametrize("copies", [1, 3])
def test_every_face_gets_a_row_that_needs_no_choice(people, weights, tmp_path, copies):
    scene((640, 300), (people[0], (20, 40)), (people[1], (300, 40))).save(tmp_path / "two.png")
    files = [str(tmp_path / name) for name in ("two.png", "missing.png")] * copies
    table = pd.DataFrame({"location": files})
    detector = Detector.load(weights)
    each = every_face(table, detector)
    refused = table_of(load_faces(table, detector=detector, one_face=True))
    found = table_of(load_faces(each, detector=detector, one_face=True))
    assert list(found["failure"]) == ["", "", "no such file"] * copies
    assert list(found["eye1_x"][:2] > 300) == [True, False]
    named = re.findall(r"\((\d+), (\d+), (\d+), (\d+)\)", refused["failure"][0])
    np.testing.assert_array_equal(np.array(named, float), each[list(BOX_COLUMNS)][:2])
    assert "face_x, face_y, face_width, face_height" in refused["failure"][0]


def test_lazy_crops_equal_stored_ones_without_a_second_detection(
    photos, weights, tmp_path, monkeypatch
):
    stored = distlbp.ingest(photos, tmp_path / "faces.zarr", detector=weights)
    lazy = distlbp.ingest(photos, detector=weights)
    monkeypatch.delattr(Detector, "faces")
    assert lazy.equals(stored)


def test_fetched_weights_must_be_the_published_ones(weights, tmp_path, monkeypatch):
    hub, fetched = pytest.importorskip("huggingface_hub"), tmp_path / "fetched.onnx"
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_: fetched)
    fetched.write_bytes(weights.read_bytes())
    assert Detector.load() == Detector.load(weights)
    fetched.write_bytes(weights.read_bytes() + b"\x32\x01x")
    with pytest.raises(DistlbpError, match=r"not the published .* SHA-256"):
        Detector.load()


def test_the_main_face_is_the_most_central_of_the_large_ones():
    large, nearly_as_large, small = [0, 0, 100, 100], [110, 60, 80, 80], [180, 80, 40, 40]
    assert main_face(np.array([small, large]), (200, 400)) == 1
    assert main_face(np.array([small, large, nearly_as_large]), (200, 400)) == 2


@pytest.mark.parametrize("zoom", [1, 12])
def test_detected_eyes_agree_with_given_ones(shared, weights, zoom):
    table = read_manifest(shared / "faces/lfw/manifest.csv")[::1300]
    detector, errors = Detector.load(weights), []
    for path, given in zip(table["path"], source_landmarks(table), strict=True):
        image = Image.open(path).resize((160 * zoom, 176 * zoom))
        found = (detector.faces(np.asarray(image))[0].landmarks + 0.5) / zoom - 0.5
        errors.append(np.hypot(*(found - given)[:2].T).mean() / np.hypot(*(given[1] - given[0])))
    assert np.median(errors) < 0.09


@pytest.mark.slow
def test_from_plain_photos_to_an_identity(photos, weights, tmp_path, monkeypatch):
    results = distlbp.run(photos, tmp_path / "run", methods="lbp-chi2", detector=weights)
    (faceless,) = results["skipped"]
    assert (faceless["reason"], results["failures_to_enrol"]) == ("no face found", 1)
    assert distlbp.audit(photos, detector=weights)["unreadable"][0]["paths"] == [faceless["path"]]
    model = tmp_path / "run/lbp-chi2/model.zarr"
    scores = distlbp.open_dataset(tmp_path / "run/lbp-chi2/scores.zarr")
    first, second = (photos / path for path in scores["query_path"].values[:2])

    monkeypatch.setattr(detection, "_download", lambda: weights)
    assert distlbp.verify(model, first, second) == scores["score"][0, 1]
    with pytest.raises(DistlbpError, match=r"wall\.png cannot be used: no face found"):
        distlbp.verify(model, first, photos / faceless["path"])
    gallery = distlbp.Gallery(tmp_path / "gallery")
    done = gallery.enroll(photos, model=model)
    assert (done["added"], done["skipped"]) == (12, [faceless])

    monkeypatch.setattr(detection, "_download", None)  # The gallery carries the weights.
    assert gallery.search(first).probes[0].hits[0] == (
        first.parent.name,
        scores["query_path"][0],
        0,
    )
    assert gallery.search(photos / faceless["path"]).probes[0][1:] == (None, [], "no face found")


@pytest.mark.slow
def test_a_model_refines_landmarks_alike_in_every_use(drawn, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "_download", lambda: weights)
    faces = tmp_path / "faces"
    distlbp.ingest(drawn, faces, detect=True)
    model = distlbp.train(faces, tmp_path / "model", "mblbp-boost", QUICK_BOOST)
    assert {"refiner_revision", "decision_scale"} <= set(model.attrs)
    features = distlbp.encode(model, faces, tmp_path / "features", where="split == 'test'")
    scores = distlbp.match(features, features, tmp_path / "scores")["score"].values
    first, second = (drawn.parent / path for path in features["path"].values[:2])
    assert distlbp.verify(model, first, second) == scores[0, 1]
    with distlbp.Gallery(tmp_path / "gallery") as gallery:
        gallery.enroll(features.isel(sample=[1]), model=model)
        assert gallery.search(first).probes[0].hits[0].score == scores[0, 1]

    # The refiner is at work: the method alone sees other windows.
    opened = Model.open(model)
    tested = select_where(usable(distlbp.open_dataset(faces)), "split == 'test'")
    block = FaceBlock(tested["image"].to_numpy(), landmarks_in_box(tested))
    np.testing.assert_array_equal(opened.encode(block), features["feature"])
    assert (opened.method.encode(opened.learnt, block) != features["feature"]).any()

    few = distlbp.train(
        faces, tmp_path / "few", "mblbp-boost", QUICK_BOOST, where="subject in ('s0000', 's0001')"
    )
    assert "refiner_mean" not in few


@pytest.mark.slow
def test_refining_makes_up_for_the_detector_on_real_faces(shared, weights, tmp_path):
    table = read_manifest(shared / "faces/lfw/manifest.csv").query("split == 'train'")[::20]
    distlbp.ingest(save_manifest(table, tmp_path), tmp_path / "faces", detector=weights)
    faces = distlbp.open_dataset(tmp_path / "faces")
    assert (faces["failure"] == "").all()
    images, detected = faces["image"].to_numpy(), landmarks_in_box(faces)
    to_box = similarity_transform(source_landmarks(table_of(faces))[:, :2], BOX_EYES)
    given = moved_landmarks(source_landmarks(table), to_box)

    refiner = Refiner.fit(FaceBlock(images[:300], detected[:300]), 0)
    refined = refiner.landmarks(FaceBlock(images[300:], detected[300:]))
    before, after = (
        np.linalg.norm(error - np.median(error, axis=0), axis=2)[:, [0, 1, 3, 4]].mean()
        for error in (detected[300:] - given[300:], refined - given[300:])
    )
    assert after < 0.85 * before


def test_other_weights_recompute_the_faces(photos, weights, tmp_path):
    before = distlbp.ingest(photos, tmp_path / "faces", detector=weights).attrs
    # The same network, with an ONNX doc string appended.
    (tmp_path / "other.onnx").write_bytes(weights.read_bytes() + b"\x32\x01x")
    after = distlbp.ingest(photos, tmp_path / "faces", detector=tmp_path / "other.onnx").attrs
    assert before["alignment"] == "detected"
    assert before["fingerprint"] != after["fingerprint"]


def test_missing_and_wrong_weights_are_explained(drawn, monkeypatch):
    with pytest.raises(DistlbpError, match=r"cannot run .* as a YuNet"):
        Detector.load(drawn)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(DistlbpError, match=r"extra .detect.*`detector`"):
        Detector.load()


def test_a_failing_hub_is_explained(monkeypatch):
    def fail(*_):
        raise OSError("No connection.\nMore detail.")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", fail)
    with pytest.raises(DistlbpError, match=r"model hub \(No connection\).*`detector`"):
        Detector.load()
