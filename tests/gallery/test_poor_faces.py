"""Strangers get no name for being as poor as an entry."""

import json

import numpy as np
import pytest
from helpers import read_manifest
from PIL import Image

import distlbp
from distlbp import DistlbpError, Gallery
from distlbp.variables import QUALITY_COLUMNS


@pytest.fixture(scope="module")
def noisy(faces):
    return distlbp.degrade(faces, noise=25)


@pytest.mark.parametrize("is_measured", [True, False])
def test_noisy_strangers_get_hits_and_a_reason_but_no_name(
    gallery, faces, noisy, model, is_measured
):
    poor = distlbp.encode(model, noisy, where="subject == 's0000'")
    clean = distlbp.encode(model, faces, where="'s0000' < subject < 's0010'")
    if is_measured:
        assert gallery.enroll(clean, model=model)["poor"] == []
        named = gallery.enroll(poor)["poor"]
        assert [each["path"] for each in named] == poor["path"].values.tolist()
        assert "too noisy" in named[0]["reason"]
    else:  # As earlier versions stored them.
        for features in (clean, poor):
            gallery.enroll(features.drop_vars(QUALITY_COLUMNS, errors="ignore"), model=model)

    found = gallery.search(noisy, where="subject > 's0009'", fpir=0.3)
    for options in ({"threshold": found.threshold}, {"fpir": 0.3}):
        for probe in gallery.search(noisy, where="subject > 's0009'", **options).probes:
            assert probe.hits[0].score >= found.threshold
            assert probe.identity is None
            assert "too noisy" in probe.reason
    assert json.loads(json.dumps(found.to_json()))[0]["reason"] == found.to_table()["reason"][0]
    probes = gallery.search(clean, fpir=0.3).probes
    unnamed = [probe for probe in probes if probe.identity is None]
    # Without measures, the gallery cannot tell that some of its own faces are dim and noisy too.
    assert len(unnamed) <= (0 if is_measured else len(probes) / 2)
    assert all("too noisy for its contrast" in probe.reason for probe in unnamed)


def test_noisy_faces_get_names_where_the_calibration_met_such(gallery, noisy, model):
    assert gallery.enroll(noisy, model=model)["poor"] == []
    assert all(probe.identity for probe in gallery.search(noisy, fpir=0.3).probes)


def test_a_blank_is_never_compared(gallery, drawn, model, tmp_path):
    table = read_manifest(drawn)[:2]
    table.loc[0, "path"] = str(tmp_path / "white.png")
    Image.new("L", (400, 400), 255).save(table["path"][0])
    for number, source in enumerate([table, distlbp.ingest(table)]):
        opened = Gallery(tmp_path / str(number))
        done = opened.enroll(source, model=model)
        assert (done["added"], done["skipped"][0]["reason"]) == (1, "it is blank")
        blank, face = opened.search(source).probes
        assert (blank.hits, blank.failure, face.hits[0].score) == ([], "it is blank", 0)
    with pytest.raises(DistlbpError, match="image-0: it is blank"):
        gallery.enroll(np.zeros((90, 90), np.uint8), model=model, subject="x", assume_aligned=True)
