import pickle
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from joblib.externals.loky import get_reusable_executor
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import distlbp
from distlbp.datasets import draw_face
from distlbp.errors import DistlbpError
from distlbp.estimators import (
    CbpHistograms,
    FaceClassifier,
    GaborMagnitudes,
    LbpHistograms,
    LocalityPreservingProjection,
    MbLbpHistograms,
)
from distlbp.faces import FaceBlock, crop_face, unknown_landmarks
from distlbp.kernels.patterns import mblbp_codes
from distlbp.methods import METHODS, Method, make_method

SHAPE = (48, 40)
NAMES = np.tile(["zoe", "adam", "mia", "007"], 6)


@pytest.fixture(scope="module")
def images():
    drawn = [draw_face(index % 4, index // 4) for index in range(24)]
    crops = np.stack([crop_face(face.image, face.landmarks[:2]) for face in drawn])
    return FaceBlock(crops, unknown_landmarks(len(crops))).view(SHAPE, "none")


@pytest.mark.parametrize(
    ("descriptor", "length"),
    [
        (LbpHistograms, 7 * 7 * 59),
        (MbLbpHistograms, 3 * 4 * 4 * 64),
        (CbpHistograms, 8 * 8 * 32),
        (GaborMagnitudes, 40 * 6 * 5),
    ],
)
def test_stacks_rows_integers_and_floats_give_the_same_features(images, descriptor, length):
    fitted = descriptor().fit(images)
    expected, rows = fitted.transform(images), images.reshape(24, -1)
    assert expected.shape == (24, length) == (24, len(fitted.get_feature_names_out()))
    for same in (rows, rows / np.float32(255), images / 255, list(images), rows.astype(int)):
        assert np.array_equal(descriptor(image_shape=SHAPE).fit_transform(same), expected)
        assert np.array_equal(fitted.transform(same[:2]), expected[:2])


def test_semb_keeps_the_training_images_commonest_codes(images):
    counts = np.bincount(mblbp_codes(images, [9])[0].ravel(), minlength=256)
    every, kept = (
        MbLbpHistograms(scales=(9,), grid=(1, 1), kept_codes=kept).fit_transform(images).sum(axis=0)
        for kept in (None, 10)
    )
    assert np.array_equal(every, counts)
    assert kept.tolist() == [*np.sort(counts)[::-1][:10], np.sort(counts)[:-10].sum()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: images.reshape(24, -1), "image_shape"),
        (lambda images: images.astype(float), "floats from 0 to 1"),
        (lambda images: images.astype(int) - 300, "integers from 0 to 255"),
        (lambda images: np.stack([images] * 3, axis=-1), "grey"),
        (lambda images: images[:, :4], "at least 5×5"),
    ],
)
def test_what_is_no_stack_of_grey_images_is_refused(images, change, message):
    with pytest.raises(ValueError, match=message) as caught:
        LbpHistograms().fit(change(images))
    assert isinstance(caught.value, DistlbpError)


def test_images_of_another_shape_than_in_training_are_refused(images):
    with pytest.raises(ValueError, match="Expected images of shape"):
        LbpHistograms().fit(images).transform(images.transpose(0, 2, 1))


def test_a_pipeline_can_be_searched(images):
    steps = CbpHistograms(grid=(5, 5)), LocalityPreservingProjection(), KNeighborsClassifier(1)
    grid = {"localitypreservingprojection__pca_components": [1, 50]}
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2, error_score="raise")
    search.fit(images, NAMES)
    assert search.best_estimator_[1].components_.shape == (3, 5 * 5 * 32)
    assert search.best_score_ > 0.6  # Chance is 0.25.


def test_a_methods_parameters_can_be_searched(images):
    settings = {"grid": 3}
    pipeline = make_pipeline(FaceClassifier("cbp-lpp", settings, image_shape=SHAPE))
    grid = {"faceclassifier__settings__components": [1, 3]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise")
    best = search.fit(images.reshape(24, -1) / 255, NAMES).best_estimator_[0]
    assert best.method_ == make_method("cbp-lpp", {"grid": 3, "components": 3})
    assert settings == {"grid": 3}


def test_a_class_scores_as_its_nearest_image(images):
    fitted = FaceClassifier("gabor").fit(images[:16], NAMES[:16])
    boxes = np.stack([crop_face(image, None) for image in images])
    rows = fitted.method_.encode(fitted.learnt_, FaceBlock(boxes, unknown_landmarks(len(boxes))))
    comparator = fitted.method_.comparator(fitted.learnt_)
    scores = comparator.compare(rows[16:], comparator.prepare(rows[:16]))
    expected = [scores[:, NAMES[:16] == name].max(axis=1) for name in sorted(set(NAMES))]
    assert np.array_equal(fitted.decision_function(images[16:]).T, expected)
    assert np.array_equal(fitted.predict(images[16:]), NAMES[scores.argmax(axis=1)])


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in METHODS.built_in if name != "onnx"])
def test_every_method_recognises_its_gallery(images, method):
    settings = {"stumps": 24} if "stumps" in make_method(method).parameters else {}
    assert FaceClassifier(method, settings).fit(images, NAMES).score(images, NAMES) == 1


def test_scratch_is_private_and_gone_even_after_an_error(images, tmp_path, monkeypatch):
    modes = []

    def fail(method, training):
        modes.append(stat.S_IMODE(Path(training.scratch.location.url).stat().st_mode))
        training.scratch.save("features", {"rows": images})
        raise DistlbpError("stopped")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Method, "fit", fail)
    with pytest.raises(ValueError, match="stopped"):
        FaceClassifier().fit(images, NAMES)
    assert modes == [0o700]
    assert not list(tmp_path.iterdir())


def test_a_stack_that_is_shared_among_threads_keeps_its_order(rng):
    images = rng.integers(0, 256, (70, 24, 24), np.uint8)
    descriptor = LbpHistograms(grid=(2, 2)).fit(images)
    one_by_one = np.concatenate([descriptor.transform(image[None]) for image in images])
    np.testing.assert_array_equal(descriptor.transform(images), one_by_one)
    subjects = rng.permutation(70) // 2
    assert (FaceClassifier("lbp-chi2").fit(images, subjects).predict(images) == subjects).all()


def test_distlbps_own_arrays_give_what_numpys_do(faces):
    stored = distlbp.open_dataset(faces).isel(sample=slice(12))
    image, subject = stored["image"], stored["subject"]
    descriptor = LbpHistograms(grid=(2, 2))
    rows = descriptor.fit_transform(image.to_numpy())
    for same in (stored, image, image.data, image.transpose("x", "sample", "y")):
        np.testing.assert_array_equal(descriptor.fit_transform(same), rows)

    assert FaceClassifier("lbp-chi2").fit(stored, subject).score(image, subject) == 1
    search = GridSearchCV(FaceClassifier("lbp-chi2"), {"settings__grid": [2]}, cv=2)
    assert search.fit(image, subject.to_numpy().tolist()).best_score_ > 0

    features = xr.Dataset({"feature": (("sample", "element"), rows)}).chunk(sample=5)
    expected = LocalityPreservingProjection().fit_transform(rows, subject.to_numpy().tolist())
    for same in (features, features["feature"].T, features["feature"].data):
        found = LocalityPreservingProjection().fit_transform(same, subject)
        np.testing.assert_allclose(found, expected)

    with pytest.raises(ValueError, match="without the variable 'image'"):
        descriptor.fit(features)
    with pytest.raises(ValueError, match=r"12 face.* could not be read"):
        descriptor.fit(stored.assign_coords(failure=("sample", ["no face"] * 12)))


@pytest.mark.parametrize(
    ("estimator", "name"),
    [
        (LbpHistograms(radius="2"), "radius"),
        (LbpHistograms(grid=3), "grid"),
        (LbpHistograms(image_shape=48), "image_shape"),
        (MbLbpHistograms(scales=None), "scales"),
        (GaborMagnitudes(step=2.5), "step"),
        (FaceClassifier(method=3), "method"),
        (FaceClassifier(settings="grid=3"), "settings"),
    ],
)
def test_a_parameter_of_a_wrong_type_is_named(images, estimator, name):
    with pytest.raises(DistlbpError, match=f"`{name}` must be"):
        estimator.fit(images, NAMES)


def register_rising():
    distlbp.codes.register("rising", bins=2)(lambda i, s: i[:, s:, s:] > i[:, :-s, :-s])


def test_a_fitted_classifier_is_pickled_with_its_plugin(images, registries):
    register_rising()
    fitted = FaceClassifier("lbp-chi2", {"code": "rising"}).fit(images, NAMES)
    assert pickle.loads(pickle.dumps(fitted)).score(images, NAMES) == 1


@pytest.mark.slow
def test_a_search_in_other_processes_keeps_the_plugins(images, registries):
    def search(jobs):
        grid = {"settings__code": ["lbp", "rising"]}
        searched = GridSearchCV(FaceClassifier("lbp-chi2"), grid, cv=2, n_jobs=jobs)
        return searched.fit(images, NAMES).cv_results_["mean_test_score"].tolist()

    register_rising()
    try:
        first = search(jobs=2)
        assert first == search(jobs=1)
        # The same processes serve the next search.
        distlbp.codes.register("rising", bins=2)(lambda i, s: i[:, s:, s:] > 255)
        assert search(jobs=2) == search(jobs=1) != first
    finally:
        get_reusable_executor().shutdown()
