import numpy as np
import pytest
import xarray as xr

from distlbp import open_dataset
from distlbp.faces import (
    BOX_EYES,
    FACE_BOX,
    MEAN_LANDMARKS,
    FaceBlock,
    unknown_landmarks,
)
from distlbp.kernels.warp import similarity_transform
from distlbp.learning import refiner as refining
from distlbp.learning.refiner import Refiner
from distlbp.methods import make_method
from distlbp.stores.samples import landmarks_in_box


@pytest.fixture(scope="module", autouse=True)
def fewer_examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refining, "_EXAMPLES", 1500)
        yield


@pytest.fixture(scope="module")
def exact(faces):
    opened = open_dataset(faces)
    return FaceBlock(opened["image"].to_numpy(), landmarks_in_box(opened))


@pytest.fixture(scope="module")
def rough(exact):
    noise = np.random.default_rng(1).normal(0, 2.5, exact.landmarks.shape)
    return FaceBlock(exact.images, exact.landmarks + noise)


@pytest.fixture(scope="module")
def refiner(rough):
    return Refiner.fit(part(rough, slice(48)), 0)


def part(faces, rows):
    return FaceBlock(faces.images[rows], faces.landmarks[rows])


def test_rough_landmarks_alone_teach_it_to_find_the_true_ones_of_new_people(refiner, rough, exact):
    new, truth = part(rough, slice(48, None)), exact.landmarks[48:]
    before, after = (
        np.linalg.norm(found - truth, axis=2).mean()
        for found in (new.landmarks, refiner.landmarks(new))
    )
    assert after < 0.65 * before


def test_a_face_is_refined_alike_alone_in_a_batch_and_from_a_store(refiner, rough, tmp_path):
    refiner.to_dataset().to_zarr(tmp_path / "model", consolidated=False)
    stored = Refiner.from_dataset(xr.open_zarr(tmp_path / "model", consolidated=False))
    alone = [stored.landmarks(part(rough, [row]))[0] for row in range(9)]
    np.testing.assert_array_equal(alone, refiner.landmarks(rough)[:9])


def test_the_seed_fixes_what_is_learnt(refiner, rough):
    again, other = (Refiner.fit(part(rough, slice(48)), seed).to_dataset() for seed in (0, 1))
    assert again.identical(refiner.to_dataset())
    assert not other.identical(again)


def test_blank_faces_and_unknown_landmarks_stay_near_the_mean(refiner):
    blank = np.zeros((2, *FACE_BOX), np.uint8)
    of_blanks = Refiner.fit(FaceBlock(blank, np.tile(MEAN_LANDMARKS, (2, 1, 1))), 0)
    for each in refiner, of_blanks:
        found = each.landmarks(FaceBlock(blank, unknown_landmarks(2)))
        assert np.abs(found - MEAN_LANDMARKS).max() < 20


def test_views_follow_refined_eyes_and_leave_the_other_faces_alone(exact):
    landmarks = exact.landmarks[:2] + np.array([[[3, -2]], [[0, 0]]])
    moved = FaceBlock(exact.images[:2], landmarks)
    shifted = FaceBlock(exact.images[:2].copy(), exact.landmarks[:2])
    shifted.images[0] = np.roll(shifted.images[0], (2, -3), axis=(0, 1))
    for shape in FACE_BOX, (64, 64):
        np.testing.assert_array_equal(moved.view(shape, "none"), shifted.view(shape, "none"))

    boosted = make_method("mblbp-boost", {"landmarks": False})
    jitter = similarity_transform(BOX_EYES, BOX_EYES + 1)
    np.testing.assert_array_equal(boosted.view(moved, jitter), boosted.view(shifted, jitter))
    completed = make_method("highdim-lbp", {"landmarks": False})._complete(landmarks)
    np.testing.assert_allclose(completed, MEAN_LANDMARKS + np.array([[[3, -2]], [[0, 0]]]))
