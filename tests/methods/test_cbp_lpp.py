"""The two methods of the CBP paper."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

from distlbp import encode, ingest, match, train
from distlbp.codes import Cbp
from distlbp.datasets import write_drawn_faces
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.kernels.filters import gabor_magnitudes
from distlbp.locations import Location
from distlbp.methods import make_method
from distlbp.methods.training import Training
from distlbp.stores.samples import landmarks_in_box
from distlbp.stores.scratch import Scratch

SUBJECTS = np.repeat(np.arange(12), 5)
#: A short row keeps PCA quick.
SMALL = {"grid": "4x4"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cbp")
    return ingest(write_drawn_faces(folder / "drawn", subjects=12, images=5), folder / "faces")


@pytest.fixture(scope="module")
def faces(store):
    return FaceBlock(store["image"].to_numpy(), landmarks_in_box(store))


@pytest.fixture
def fitted(faces, tmp_path_factory):
    def fitted(name, settings, subjects=SUBJECTS):
        method, images = make_method(name, settings), da.from_array(faces.images, (256, -1, -1))
        scratch = Scratch(Location.of(tmp_path_factory.mktemp("scratch")))
        return method, method.fit(Training(images, faces.landmarks, subjects, 0, scratch))

    return fitted


def all_scores(method, learnt, faces):
    rows, comparator = method.encode(learnt, faces), method.comparator(learnt)
    return comparator.compare(rows, comparator.prepare(rows))


def cosines(rows):
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return units @ units.T


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gabor", {}),
        ("cbp-lpp", SMALL),
        ("cbp-lpp", SMALL | {"preset": "signed", "learn_weights": "yes"}),
        ("cbp-lpp", SMALL | {"preset": "root", "graph": "neighbours"}),
    ],
)
def test_the_stages_tell_unseen_subjects_apart(store, tmp_path, name, settings):
    model = train(store, tmp_path / "model", name, settings)
    features = encode(model, store, tmp_path / "features", where="split == 'test'")
    scores = match(features, features, tmp_path / "scores")["score"].to_numpy()
    np.testing.assert_allclose(scores.diagonal(), 1, atol=1e-3)
    np.fill_diagonal(scores, -np.inf)
    assert np.mean(SUBJECTS[scores.argmax(axis=1)] == SUBJECTS[:30]) > 0.25  # Chance is 0.14.


@pytest.mark.parametrize(("name", "settings"), [("gabor", {}), ("cbp-lpp", SMALL)])
def test_a_row_does_not_depend_on_its_batch(fitted, faces, name, settings):
    method, learnt = fitted(name, settings)
    alone = method.encode(learnt, FaceBlock(faces.images[7:8], faces.landmarks[7:8]))
    assert np.array_equal(alone[0], method.encode(learnt, faces)[7])


@pytest.mark.parametrize("root", [False, True])
def test_scores_are_cosines_of_projected_weighted_histograms(fitted, faces, root):
    weights = np.arange(16) % 5
    method, learnt = fitted("cbp-lpp", SMALL | {"weights": weights, "root": root, "threshold": 5})
    counts = Cbp(threshold=5).summed_histograms(faces.view((64, 64), "none"), (1, 2, 3), (4, 4))
    rows = (counts ** (0.5 if root else 1) * weights.reshape(4, 4, 1)).reshape(60, -1)
    axes = (learnt["lpp_weight"] * learnt["lpp_step"]).to_numpy()
    expected = cosines((rows - rows.mean(axis=0)) @ axes)
    np.testing.assert_allclose(all_scores(method, learnt, faces), expected, atol=3e-3)


def test_two_training_subjects_still_give_graded_scores(fitted, faces):
    method, learnt = fitted("cbp-lpp", SMALL, subjects=SUBJECTS // 6)
    assert len(np.unique(all_scores(method, learnt, faces))) > 1000


def test_one_image_for_each_subject_is_refused_before_any_is_read(fitted, monkeypatch):
    monkeypatch.delattr(Training, "map_blocks")
    with pytest.raises(DistlbpError, match=r"two images of one.*neighbours"):
        fitted("cbp-lpp", {}, subjects=np.arange(60))


@pytest.mark.parametrize(("step", "size"), [(8, 64), (1, 40)])
def test_rounding_long_gabor_rows_barely_moves_a_cosine(faces, step, size):
    few = FaceBlock(faces.images[::6], faces.landmarks[::6])
    method = make_method("gabor", {"step": step, "size": size})
    exact = cosines(gabor_magnitudes(few.view((size, size), "none"), step).reshape(10, -1))
    np.testing.assert_allclose(all_scores(method, xr.Dataset(), few), exact, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cbp-lpp", {"threshold": 0}),
        ("cbp-lpp", {"points": 7}),
        ("cbp-lpp", {"radii": ""}),
        ("cbp-lpp", {"weights": "1,2"}),
        ("cbp-lpp", {"weights": [0] * 64}),
        ("cbp-lpp", {"learn_weights": True, "weights": [1] * 64}),
        ("cbp-lpp", {"components": 501}),
        ("cbp-lpp", {"ridge": -1}),
        ("gabor", {"step": 1, "size": 128}),
        ("gabor", {"scales": 0}),
    ],
)
def test_impossible_parameters_are_refused_by_name(name, settings):
    with pytest.raises(DistlbpError, match=f"{name}.{next(iter(settings))} must"):
        make_method(name, settings)
