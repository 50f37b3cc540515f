"""People who are enrolled under two names, and look-alikes who are not."""

import json

import numpy as np
import pytest

from distlbp import DistlbpError, Gallery

PEOPLE, LENGTH = 600, 128


@pytest.fixture
def photos(imported, rng):
    """Makes features with one noisy picture for each row of `faces`."""

    def make(faces, noise=0.5, numbers=None):
        numbers = range(len(faces)) if numbers is None else numbers
        return imported(faces + noise * rng.normal(size=faces.shape), [f"p{k:03}" for k in numbers])

    return make


def relatives(faces, likeness, rng):
    likeness = np.reshape(likeness, (-1, 1))
    return likeness * faces + np.sqrt(1 - likeness**2) * rng.normal(size=faces.shape)


def named_share(search):
    return np.mean([probe.identity is not None for probe in search.probes])


def test_people_enrolled_twice_are_named_and_are_no_strangers(gallery, photos, rng):
    faces = rng.normal(size=(PEOPLE, LENGTH))
    faces[-20:] = faces[:20]
    gallery.enroll(photos(faces))
    mates = photos(faces[100:300])
    found = gallery.search(mates)
    assert named_share(found) == 1
    pairs = [(f"p{k:03}", f"p{PEOPLE - 20 + k}") for k in range(20)]
    assert sorted(each.subjects for each in found.duplicates) == pairs
    assert " = ".join(found.duplicates[0].subjects) in found.note
    assert Gallery(gallery.location).search(mates) == found
    assert named_share(gallery.search(photos(rng.normal(size=(1000, LENGTH))))) < 0.025


@pytest.mark.parametrize("kind", ["weak model", "relatives", "families", "twins"])
def test_look_alikes_stay_among_the_strangers(gallery, photos, rng, kind):
    faces, numbers = rng.normal(size=(PEOPLE, LENGTH)), np.arange(PEOPLE)
    if kind == "relatives":
        faces[-60:] = relatives(faces[:60], np.linspace(0.2, 0.9, 60), rng)
    elif kind == "families":
        faces[-30:] = relatives(np.tile(faces[:10], (3, 1)), 0.95, rng)
    elif kind == "twins":
        # Only the genuine scores of subjects with two images tell these from duplicates.
        faces[-15:] = relatives(faces[:15], 0.7, rng)
        numbers = np.r_[numbers, 100:200]
    entries = photos(faces[numbers], 1.5 if kind == "weak model" else 0.5, numbers)
    gallery.enroll(entries)
    assert gallery.search(entries.isel(sample=[0])).duplicates == []


def test_the_command_lists_every_pair_also_of_a_person_enrolled_thrice(
    command, gallery, photos, rng
):
    faces = rng.normal(size=(PEOPLE, LENGTH))
    faces[-3:] = faces[[0, 0, 1]]
    gallery.enroll(photos(faces))
    listed = json.loads(command("gallery", "duplicates", gallery.location, "--json"))
    pairs = [["p000", "p597"], ["p000", "p598"], ["p001", "p599"], ["p597", "p598"]]
    assert sorted(each["subjects"] for each in listed) == pairs
    assert gallery.duplicates(among="subject > 'p001'")[0].subjects == ("p597", "p598")
    assert gallery.duplicates(among="subject < 'p500'") == []


def test_a_threshold_lists_the_pairs_of_brute_force(gallery, rng, small_machine):
    vectors = rng.normal(size=(50, 24))
    subjects = np.array([f"s{k}" for k in rng.integers(30, size=50)])
    with small_machine(24):
        gallery.enroll(vectors, subject=subjects)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    rows, columns = np.nonzero((units @ units.T >= 0.42) & (subjects[:, None] < subjects))
    expected = set(zip(subjects[rows], subjects[columns], strict=True))
    assert len(expected) > 5
    assert {each.subjects for each in gallery.duplicates(threshold=0.42)} == expected
    with pytest.raises(DistlbpError, match="too few subjects"):
        gallery.duplicates(among="subject < 's15'")
