"""Rules on entries, given thresholds, and calibrations that follow the gallery's changes."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import counting_tasks

from distlbp import DistlbpError, Gallery
from distlbp.gallery import stand_ins


def hits(search):
    return [probe.hits for probe in search.probes]


def test_a_rule_gives_the_hits_and_threshold_of_a_gallery_of_its_entries(
    gallery, people, small_machine, tmp_path
):
    entries = people(range(60), images=2, site=["ams", "ber", "ber"] * 40)
    with small_machine(24):
        gallery.enroll(entries)
    probes = people(range(50, 70))
    alone = Gallery(tmp_path / "alone")
    alone.enroll(entries, where="site == 'ams'")
    expected = alone.search(probes, fpir=0.1)
    assert gallery.search(probes, fpir=0.1) != expected
    assert gallery.search(probes, fpir=0.1, among="site == 'ams'") == expected
    gallery.close()
    with small_machine(24):
        assert gallery.search(probes, fpir=0.1, among="site == 'ams'") == expected
    nobody = gallery.search(probes, among="site == 'rome'")
    assert (hits(nobody)[0], nobody.note) == ([], "No entry satisfies site == 'rome'.")


def test_a_short_watch_list_is_calibrated_on_everybody(gallery, people):
    gallery.enroll(people(range(1000), wanted=[1] * 20 + [0] * 980))
    found = gallery.search(people(range(1000, 3000)), top=1, fpir=0.1, among="wanted == 1")
    assert 0.07 < np.mean([probe.identity is not None for probe in found.probes]) < 0.13
    assert found.threshold < gallery.search(people([0]), fpir=0.1).threshold


def test_a_rule_sees_all_shards_as_one_table(gallery, people, small_machine):
    def selected(rule):
        found = gallery.search(np.ones(24), top=100, threshold=2, among=rule)
        return sorted(int(hit.subject[-2:]) for hit in hits(found)[0])

    with small_machine(24):
        gallery.enroll(people(range(20)))
        gallery.enroll(people(range(20, 40), badge=range(20)))
        assert selected("badge == 3") == [23]
        assert selected("not badge == badge") == list(range(20))
        gallery.enroll(people([40], badge=[3]))
        assert selected("badge == 3") == [23, 40]
        gallery.enroll(people([41], badge=["A1"]))
    assert selected("badge in ('3', 'A1')") == [23, 40, 41]
    for rule, message in (("badge == 3", "cannot be compared"), ("floor == 3", "no column floor")):
        with pytest.raises(DistlbpError, match=message):
            selected(rule)


def test_hits_carry_their_metadata_and_json_its_details(command, gallery, tmp_path, imported):
    metadata = {"site": ["=ams", ""], "rank": [7, None], "day": pd.to_datetime(["2020-01-02"] * 2)}
    entries = imported(np.eye(2), ["Ann", "Bob"], **metadata)
    gallery.enroll(entries)
    found = gallery.search([1, 0.1], threshold=0.5)
    ann, bob = found.probes[0].hits
    assert ann.metadata == {"site": "=ams", "rank": 7, "day": pd.Timestamp("2020-01-02")}
    assert list(bob.metadata) == ["day"]
    assert found.to_table()["entry_rank"][0] == 7
    assert "'=ams" in found.to_csv()

    search = ("gallery", "search", gallery.location, entries.encoding["source"], "--json")
    printed = json.loads(command(*search, "--details", "--threshold", 2, "--among", "rank == 7"))
    info = gallery.info()
    assert [printed[key] for key in ("threshold", "fpir", "model", "version")] == [
        2,
        None,
        info["model"],
        info["version"],
    ]
    assert printed["probes"][1]["hits"][0]["metadata"]["day"] == "2020-01-02T00:00:00"
    assert "leave out --fpir" in command(*search, "--threshold", 2, "--fpir", 0.1, status=2)


def test_a_threshold_needs_no_calibration(gallery):
    gallery.enroll(np.eye(2), subject=["Ann", "Bob"])
    found = gallery.search([[1, 0.1], [1, 1]], threshold=0.9)
    assert [probe.identity for probe in found.probes] == ["Ann", None]
    assert not (gallery.location / "record/calibrations").names()


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.slow
def test_a_calibration_that_follows_changes_equals_a_new_one(
    gallery, rng, small_machine, monkeypatch, tmp_path, is_warm
):
    monkeypatch.setattr(stand_ins, "MOST_STAND_INS", 40)
    vectors = rng.normal(size=(90, 24))
    names = [f"s{k}" for k in rng.integers(60, size=90)]
    fpirs = np.linspace(0.1, 0.95, 18)

    def thresholds(opened):
        return [opened.search(vectors[0], fpir=fpir).threshold for fpir in fpirs]

    def enrol(rows, **metadata):
        gallery.enroll(vectors[rows], subject=names[rows], metadata=metadata)

    with small_machine(24):
        enrol(slice(70))
        earlier = thresholds(gallery)
        for change in (
            lambda: enrol(slice(70, 75)),
            lambda: enrol(slice(75, 90)),
            lambda: enrol(slice(5), site="ams"),
            lambda: gallery.remove(set(names[:8])),
        ):
            change()
            if not is_warm:
                gallery.close()
            copy = shutil.copytree(gallery.location.url, tmp_path / gallery.info()["version"])
            shutil.rmtree(copy / "record/calibrations", ignore_errors=True)
            assert thresholds(gallery) == thresholds(Gallery(copy))
    assert thresholds(gallery) != earlier


def test_an_enrolment_leaves_most_of_the_calibration_standing(gallery, rng, small_machine):
    with small_machine(24):
        gallery.enroll(rng.normal(size=(60, 24)), subject=range(60))
        gallery.search(np.ones(24))
        gallery.enroll(rng.normal(size=(3, 24)), subject=list("abc"))
    with counting_tasks() as searched:
        assert "on 63 images" in Gallery(gallery.location).search(np.ones(24), fpir=0.1).note
    assert searched["calibrate"] == 3


def test_a_reader_who_cannot_write_calibrates_once_and_keeps_no_name(
    gallery, rng, monkeypatch, tmp_path
):
    vectors = rng.normal(size=(100, 64))
    vectors[1] = vectors[0] + 0.1 * vectors[1]
    gallery.enroll(vectors, subject=[f"person-{k}" for k in range(100)])
    gallery.search(vectors[0], threshold=0.5)  # So that its kernels are compiled.

    def open_unless_in_gallery(path, flags):
        if path.startswith(gallery.location.url):
            raise PermissionError(13, "Read-only file system")
        return os.open(path, flags)

    monkeypatch.setattr("distlbp.locations._open_for_owner", open_unless_in_gallery)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first = gallery.search(vectors[0], fpir=0.1)
    assert first.duplicates[0].subjects == ("person-0", "person-1")
    with counting_tasks() as tasks:
        assert Gallery(gallery.location).search(vectors[0], fpir=0.1) == first
    assert "calibrate" not in tasks
    (kept,) = Path(tmp_path, "cache/distlbp/calibrations").glob("*/*/*")
    assert b"person" not in kept.read_bytes()
