import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client
from sklearn.metrics import roc_auc_score

import distlbp
from distlbp.errors import DistlbpError
from distlbp.faces import MARGIN, MEAN_LANDMARKS, FaceBlock, complete_landmarks
from distlbp.locations import Location
from distlbp.methods import make_method
from distlbp.methods.training import Training
from distlbp.runtime.progress import listening
from distlbp.stages.model import Model
from distlbp.stores.samples import landmarks_in_box
from distlbp.stores.scratch import Scratch

SMALL = {"radii": "1,3", "cell_sides": "10,14", "patch_components": 8, "components": 60}


def split_of(faces, name):
    chosen = distlbp.open_dataset(faces)
    chosen = chosen.isel(sample=chosen["split"].to_numpy() == name)
    block = FaceBlock(chosen["image"].to_numpy(), landmarks_in_box(chosen))
    return block, pd.factorize(chosen["subject"].to_numpy().astype(object))[0]


def fitted(method, block, subjects, folder):
    images, scratch = da.from_array(block.images, (16, -1, -1)), Scratch(Location.of(folder))
    return method.fit(Training(images, block.landmarks, subjects, 0, scratch))


def scores_of(method, learnt, block):
    rows, comparator = method.encode(learnt, block), method.comparator(learnt)
    return comparator.compare(rows, comparator.prepare(rows))


def area_under_roc(method, learnt, block, subjects):
    pairs = np.triu_indices(len(block), 1)
    genuine = subjects[:, None] == subjects
    return roc_auc_score(genuine[pairs], scores_of(method, learnt, block)[pairs])


@pytest.fixture(scope="module")
def model(faces, tmp_path_factory):
    path = tmp_path_factory.mktemp("highdim") / "model.zarr"
    distlbp.train(faces, path, "highdim-lbp")
    return Model.open(path)


def test_beats_chi_square_on_new_people(model, faces, tmp_path):
    baseline = make_method("lbp-chi2")
    weights = fitted(baseline, *split_of(faces, "train"), tmp_path)
    test = split_of(faces, "test")
    found = area_under_roc(model.method, model.learnt, *test)
    assert found > area_under_roc(baseline, weights, *test)


def test_a_row_is_the_same_alone_and_as_short_as_the_training_set_needs(model, faces):
    block, _ = split_of(faces, "test")
    together = model.encode(block)
    assert together.shape == (36, 8 * 36 - 1 + 2)
    for face in (0, 17, 35):
        alone = model.encode(FaceBlock(block.images[[face]], block.landmarks[[face]]))
        np.testing.assert_array_equal(alone[0], together[face])


def test_a_face_and_its_mirror_image_have_nearly_one_row(model, faces):
    block, _ = split_of(faces, "test")
    landmarks = block.landmarks[:, [1, 0, 2, 4, 3]] * [-1, 1] + [111, 0]
    rows = model.encode(block)[:, :-2].astype(float)
    mirrored = model.encode(FaceBlock(block.images[:, :, ::-1], landmarks))[:, :-2]
    assert np.linalg.norm(rows - mirrored) < 0.05 * np.linalg.norm(rows)


@pytest.mark.parametrize("known", [0, 2])
@pytest.mark.parametrize("mirror", [True, False])
def test_learns_from_eyes_alone_and_from_cropped_faces(faces, tmp_path, known, mirror):
    def reduced(name):
        block, subjects = split_of(faces, name)
        block.landmarks[:, known:] = np.nan
        images = block.images if known else block.images[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
        return FaceBlock(images, block.landmarks), subjects

    method = make_method("highdim-lbp", {**SMALL, "mirror": mirror})
    learnt = fitted(method, *reduced("train"), tmp_path)
    assert area_under_roc(method, learnt, *reduced("test")) > 0.8


def test_landmarks_are_completed_ordered_and_kept_in_the_crop():
    given = np.stack([MEAN_LANDMARKS] * 3)
    given[0, 2:] = np.nan
    given[1, 3:] = MEAN_LANDMARKS[[4, 3]]
    given[2, 2] = 1e9, -1e9
    completed = complete_landmarks(given)
    np.testing.assert_array_equal(completed[:2], [MEAN_LANDMARKS] * 2)
    np.testing.assert_array_equal(completed[2, 2], [112 + MARGIN, -MARGIN])


def test_three_images_are_enough_and_a_blank_face_scores(faces, tmp_path):
    block, _ = split_of(faces, "train")
    method, few = make_method("highdim-lbp", SMALL), [0, 1, 6]
    training = FaceBlock(block.images[few], block.landmarks[few])
    learnt = fitted(method, training, np.array([0, 0, 1]), tmp_path)
    training.images[2] = 0
    assert np.isfinite(scores_of(method, learnt, training)).all()


@pytest.mark.parametrize("subjects", [np.arange(36), np.zeros(36, int)])
def test_one_image_each_or_one_subject_is_refused_before_any_work(faces, tmp_path, subjects):
    events = []
    with (
        listening(events.append),
        pytest.raises(DistlbpError, match=r"lbp needs .* two images of one"),
    ):
        fitted(make_method("highdim-lbp"), split_of(faces, "train")[0], subjects, tmp_path)
    assert not events


def test_identical_images_are_refused(faces, tmp_path):
    block, subjects = split_of(faces, "train")
    blank = FaceBlock(np.zeros_like(block.images), block.landmarks * np.nan)
    with pytest.raises(DistlbpError, match="look the same"):
        fitted(make_method("highdim-lbp", SMALL), blank, subjects, tmp_path)


@pytest.mark.slow
def test_a_cluster_and_a_resumed_run_give_the_same_model(faces, tmp_path):
    method, training = make_method("highdim-lbp", SMALL), split_of(faces, "train")
    first = fitted(method, *training, tmp_path / "threads")
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=3, **loopback):
        xr.testing.assert_identical(fitted(method, *training, tmp_path / "cluster"), first)

    # With the checkpoints in place, the pixels are not needed again.
    training[0].images[:] = 0
    xr.testing.assert_identical(fitted(method, *training, tmp_path / "threads"), first)


@pytest.mark.parametrize(
    ("name", "value"),
    [("radii", "0"), ("cell_sides", "8,8"), ("components", 1023), ("ridge", 0)],
)
def test_impossible_parameters_are_refused_by_name(name, value):
    with pytest.raises(DistlbpError, match=f"highdim-lbp.{name} must be"):
        make_method("highdim-lbp", {name: value})
