"""`verify` on poor photos: strangers are not accepted, and what cannot be backed is not said."""

import itertools
import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter1d

import distlbp
from distlbp import DistlbpError
from distlbp.datasets.drawing import draw_face
from distlbp.locations import Location
from distlbp.stores.chunks import read_json, write_json

PEOPLE = 12
DAMAGES = {
    "clean": lambda photo, rng: photo,
    "noise": lambda photo, rng: rng.normal(photo, 14),
    "dark": lambda photo, rng: photo * 0.1,
    "dim and grainy": lambda photo, rng: rng.normal(photo * 0.5, 3),
    "blur": lambda photo, rng: gaussian_filter(photo, 3),
    "motion": lambda photo, rng: uniform_filter1d(photo, 21),
    "specks": lambda photo, rng: np.where(rng.random(photo.shape) < 0.01, 255, photo),
    "posterised": lambda photo, rng: photo // 64 * 64 + 32,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Plain photos of some people, in a folder for each."""
    folder = tmp_path_factory.mktemp("site") / "staff"
    for subject, image in itertools.product(range(PEOPLE), range(2)):
        (folder / str(subject)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_face(subject, image).image).save(folder / f"{subject}/{image}.png")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    model = folder.parent / "my model"
    distlbp.train(folder, model, "lbp-chi2", {"grid": "3x3"})
    distlbp.calibrate(model, folder)
    return model


@pytest.fixture
def unrecorded(model, tmp_path):
    """The model, with a calibration that has no record of its photos."""
    copy = shutil.copytree(model, tmp_path / "model")
    location = Location.of(copy / "record/calibration")
    kept = "model", "stamp", "is_chosen", "people", "calibration"
    write_json(location, {key: read_json(location)[key] for key in kept})
    return copy


@pytest.fixture
def strangers(rng, tmp_path):
    def save(kind, count):
        paths = [tmp_path / f"{kind}-{number}.png" for number in range(count)]
        for subject, path in enumerate(paths, PEOPLE):
            photo = DAMAGES[kind](draw_face(subject, 0).image.astype(float), rng)
            Image.fromarray(np.rint(photo).clip(0, 255).astype(np.uint8)).save(path)
        return paths

    return save


@pytest.mark.parametrize("kind", ["noise", pytest.param("dark", marks=pytest.mark.slow)])
def test_poor_photos_get_a_threshold_that_keeps_strangers_out(model, strangers, kind):
    usual = distlbp.verify(model, *strangers("clean", 2)).threshold
    verdicts = [distlbp.verify(model, *two) for two in itertools.pairwise(strangers(kind, 6))]
    assert sum(verdict >= usual for verdict in verdicts) >= 3
    assert [verdict.accepted for verdict in verdicts].count(False) >= 4
    assert max(verdict.likelihood_ratio or 0 for verdict in verdicts) < 10
    (photo,) = strangers(kind, 1)
    assert distlbp.verify(model, photo, photo).accepted


@pytest.mark.parametrize("kind", ["motion", "posterised"])
def test_damage_that_the_calibration_never_met_gets_a_reason(model, strangers, kind):
    (poor,) = strangers(kind, 1)
    (clean,) = strangers("clean", 1)
    verdict = distlbp.verify(model, clean, poor)
    found = json.loads(json.dumps(verdict.to_json()))
    assert [found[key] for key in ("accepted", "threshold", "likelihood_ratio")] == [None] * 3
    assert f"{poor} is too " in found["reason"]
    assert str(clean) not in found["reason"]
    assert verdict.sentences() == [f"No decision. {found['reason']}"]


@pytest.mark.slow
def test_a_calibration_without_a_record_decides_on_ordinary_photos_alone(unrecorded, strangers):
    assert distlbp.verify(unrecorded, *strangers("clean", 2)).accepted is not None
    for kind in DAMAGES.keys() - {"clean"}:
        verdict = distlbp.verify(unrecorded, *strangers(kind, 2))
        assert verdict.accepted is None
        assert (verdict.likelihood_ratio or 1) < 10


@pytest.mark.slow
def test_calibrating_on_poor_photos_backs_decisions_on_their_like(folder, unrecorded, strangers):
    faces = distlbp.ingest(folder)
    distlbp.calibrate(unrecorded, faces.assign(image=faces["image"] // 64 * 64 + 32))
    assert distlbp.verify(unrecorded, *strangers("posterised", 2)).accepted is not None


@pytest.mark.slow
def test_a_calibration_on_soft_photos_lends_sharp_ones_no_threshold(folder, unrecorded, strangers):
    distlbp.calibrate(unrecorded, distlbp.degrade(folder, blur=3))
    soft = distlbp.verify(unrecorded, *strangers("blur", 2))
    sharp = distlbp.verify(unrecorded, *strangers("clean", 2))
    assert soft.accepted is not None
    assert sharp.accepted is None or sharp.threshold > soft.threshold


def test_a_blank_is_never_compared(model, strangers, tmp_path):
    Image.new("L", (90, 110), 255).save(tmp_path / "white.png")
    with pytest.raises(DistlbpError, match=r"white\.png cannot be used: it is blank"):
        distlbp.verify(model, *strangers("clean", 1), tmp_path / "white.png")


@pytest.mark.slow
def test_a_decision_names_its_photos_and_a_command_that_works(
    model, folder, strangers, command, tmp_path
):
    photos = strangers("clean", 2)
    copy = shutil.copytree(model, tmp_path / "it's a copy")
    decision = command("verify", copy, *photos, "--far", 0.1).splitlines()[-1]
    assert f"measured on 24 photos of 12 people in {folder.parent.name}/staff," in decision
    words = shlex.split(decision.partition("on your own photos: distlbp ")[2])
    own = shutil.copytree(folder, tmp_path / "own", ignore=shutil.ignore_patterns("11"))
    command(*(own if word == "YOUR_PHOTOS" else word for word in words))
    assert distlbp.verify(copy, *photos).calibrated_on.startswith("22 photos of 11 people")


def test_photos_and_features_in_memory_score_like_files(model, folder):
    first, second = folder / "0/0.png", folder / "0/1.png"
    expected = distlbp.verify(model, first, second)
    row = distlbp.encode(model, folder, where="subject == '0'")["feature"].values[1]
    for given in (second.read_bytes(), Image.open(second), np.asarray(Image.open(second)), row):
        verdict = distlbp.verify(model, first, given)
        assert (verdict, verdict.accepted) == (expected, expected.accepted)
    with pytest.raises(DistlbpError, match="`second` is one photo or one row of features; got 2"):
        distlbp.verify(model, first, [first, second])
