"""Restoration on Gaussian faces, whose damage is known."""

import numpy as np
import pytest

from distlbp.learning.restoration import Restoration

AXES = 24


def damaged(faces, kind, rng):
    """Kind 0 is harmless. Kinds 1 and 2 each move all faces, and drown a third of the axes."""
    if kind == 0:
        return faces + rng.normal(0, 0.05, faces.shape)
    drowned = np.arange(AXES) % 3 == kind
    return np.where(drowned, 9 + rng.normal(0, 2, faces.shape), 0.5 * faces)


@pytest.fixture(scope="module")
def restoration():
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(3, 290, AXES))
    degraded = [damaged(faces, kind, rng) for kind, faces in enumerate(clean)]
    return Restoration.fit(np.vstack(clean), np.vstack(degraded), seed=0)


def test_good_photos_stay_as_they_are(restoration, rng):
    faces = rng.normal(size=(200, AXES))
    np.testing.assert_array_equal(restoration(faces), faces)


@pytest.mark.parametrize("kind", [1, 2])
def test_what_survives_is_restored_and_what_is_drowned_is_dropped(restoration, kind, rng):
    faces = rng.normal(size=(500, AXES))
    ideal = np.where(np.arange(AXES) % 3 == kind, 0, faces)
    restored = restoration(damaged(faces, kind, rng))
    assert np.sqrt(np.mean(np.square(restored - ideal))) < 0.3


def test_without_strength_a_poor_photo_is_only_shifted(rng):
    clean = rng.normal(size=(400, AXES))
    shifting = Restoration.fit(clean, damaged(clean, 1, rng), seed=0, strength=0)
    poor = damaged(rng.normal(size=(50, AXES)), 1, rng)
    drowned = np.arange(AXES) % 3 == 1
    np.testing.assert_allclose(shifting(poor), poor - 9 * drowned, atol=0.5)


def test_a_stored_restoration_gives_a_face_the_same_bits_alone(restoration, rng):
    faces = np.vstack([damaged(rng.normal(size=(4, AXES)), kind, rng) for kind in range(3)])
    stored = Restoration.from_dataset(restoration.to_dataset())
    alone = np.vstack([stored(face[None]) for face in faces])
    assert alone.tobytes() == restoration(faces).tobytes()


@pytest.mark.parametrize("harm", [0, 0.01])
def test_nothing_is_learnt_from_damage_that_does_no_harm(harm, rng):
    faces = rng.normal(size=(900, AXES))
    assert Restoration.fit(faces, faces + harm * rng.normal(size=faces.shape), seed=0) is None
