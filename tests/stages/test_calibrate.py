"""A model's calibration, and the decisions that `verify` bases on it."""

import json

import pytest

import distlbp
from distlbp import DistlbpError
from distlbp.locations import Location
from distlbp.stores.chunks import read_json, write_json

QUICK = {"grid": "2x2"}


@pytest.fixture
def faces(faces):
    return distlbp.open_dataset(faces)


@pytest.fixture
def verify(drawn, faces):
    # Two well-lit shots. Left unaligned, dimmer ones are too noisy for a decision.
    photos = [drawn.parent / path for path in faces["path"].values[[6, 8]]]
    return lambda model, **options: distlbp.verify(model, *photos, assume_aligned=True, **options)


@pytest.fixture
def model(faces, tmp_path):
    distlbp.train(faces, tmp_path / "model", "lbp-chi2", QUICK)
    return tmp_path / "model"


def of_first(faces, people):
    subjects = sorted(set(faces["subject"].values))[:people]
    return faces.isel(sample=faces["subject"].isin(subjects).values)


@pytest.mark.parametrize("is_counted", [True, False], ids=["counted", "from the numbers of pairs"])
def test_a_far_takes_people_however_many_pairs_there_are(model, faces, verify, is_counted):
    def calibrate(people):
        distlbp.calibrate(model, of_first(faces, people), where="session > -1")
        if not is_counted:
            location = Location.of(model / "record/calibration")
            write_json(location, {k: v for k, v in read_json(location).items() if k != "people"})

    calibrate(4)
    for verdict in (verify(model), verify(model, far=0.01)):
        found = json.loads(json.dumps(verdict.to_json()))
        assert (found["accepted"], found["far"], found["threshold"]) == (None, None, None)
        assert "count as 4 people" in verdict.reason
        assert verdict.likelihood_ratio > 0
        assert verdict.sentences()[-1].startswith("No decision. A FAR of")
    calibrate(9)
    verdict = verify(model)
    assert (verdict.far, verdict.accepted) == (0.1, verdict >= verdict.threshold)
    assert "takes a calibration on 25 people" in verify(model, far=0.01).reason


def test_a_calibration_goes_with_its_dev_faces_unless_it_was_chosen(faces, tmp_path, verify):
    def train(given):
        return distlbp.train(given, tmp_path / "model", "lbp-chi2", QUICK | {"scoring": "lpp"})

    splits = [split.replace("test", "dev") for split in faces["split"].values]
    assert verify(train(faces.assign_coords(split=("sample", splits)))).likelihood_ratio
    assert verify(train(faces)).likelihood_ratio is None
    distlbp.calibrate(tmp_path / "model", faces, where="split == 'test'")
    assert verify(train(faces)).likelihood_ratio


def test_an_argument_of_the_wrong_type_is_named(model, faces, verify):
    for name, call in [
        ("model", lambda: verify(3)),
        ("far", lambda: verify(model, far=[0.1])),
        ("second", lambda: distlbp.verify(model, "a.png", None)),
        ("faces", lambda: distlbp.calibrate(model, [1, 2])),
        ("where", lambda: distlbp.calibrate(model, faces, where=1)),
    ]:
        with pytest.raises(DistlbpError, match=f"`{name}` "):
            call()
