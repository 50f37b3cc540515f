"""Users' own codes, comparators and methods, and parts in other combinations."""

import numpy as np
import pytest
import xarray as xr
from helpers import QUICK_BOOST

import distlbp
from distlbp import DistlbpError, codes, comparators, methods
from distlbp.faces import FaceBlock
from distlbp.methods import make_method
from distlbp.stages.model import Model
from distlbp.stores.samples import landmarks_in_box

SMALL = {
    "lbp-chi2": {"grid": 3, "size": (48, 40)},
    "cbp-lpp": {"grid": 2, "radii": (1, 2)},
    "mblbp-boost": QUICK_BOOST | {"scales": (3, 6)},
    "lbp-boost": QUICK_BOOST,
    "highdim-lbp": {"radii": 2, "cell_sides": 10, "patch_components": 8, "jitter": 0},
    "gabor": {"step": 16},
}


def ternary(images, scale, threshold=3):
    """Local ternary patterns of six neighbours, against the image's mean as a seventh."""
    pixels, height, width = images.astype(int), *np.subtract(images.shape[1:], 2 * scale)
    centre = pixels[:, scale:-scale, scale:-scale]
    coded = (centre > images.mean(axis=(1, 2), keepdims=True)).astype(int)
    for y, x in np.array([[0, 0], [0, 1], [0, 2], [1, 2], [2, 1], [1, 0]]) * scale:
        gap = pixels[:, y : y + height, x : x + width] - centre
        coded = 3 * coded + 1 + (gap >= threshold) - (gap <= -threshold)
    return coded


@pytest.fixture(autouse=True)
def _with_ternary(registries):
    codes.register("ternary", bins=2 * 3**6)(ternary)


def scores_of(faces, folder, method, settings):
    model = distlbp.train(faces, folder / "model.zarr", method, SMALL.get(method, {}) | settings)
    features = distlbp.encode(model, faces, folder / "features.zarr", where="split == 'test'")
    return features, distlbp.match(features, features, folder / "scores.zarr")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {"code": "ternary"}) for method in SMALL if method != "gabor"),
        ("lbp-chi2", {"code": "ternary", "scoring": "joint-bayes", "grid": 2, "components": 20}),
        ("lbp-chi2", {"code": "mblbp", "radius": 3, "scoring": "cosine"}),
        ("mblbp-boost", {"scoring": "joint-bayes"}),
        ("mblbp-boost", {"code": "lbp", "scoring": "chi-square"}),
        ("cbp-lpp", {"scoring": "chi-square"}),
        ("gabor", {"scoring": "lpp"}),
    ],
    ids=str,
)
def test_parts_recombine_and_tell_new_people_apart(method, settings, faces, tmp_path):
    _, scores = scores_of(faces, tmp_path, method, settings)
    assert distlbp.evaluate(scores)["masks"]["all"]["eer"] < 0.44
    reopened = Model.open(tmp_path / "model.zarr").method
    assert reopened == make_method(method, SMALL[method] | settings)


def test_a_users_code_is_counted_in_full_and_takes_parameters(faces, tmp_path):
    settings = {"code": "ternary", "threshold": "5", "grid": 1}
    features, _ = scores_of(faces, tmp_path, "lbp-chi2", settings)
    tested = distlbp.open_dataset(faces).isel(sample=slice(36, None))
    images = FaceBlock(tested["image"].to_numpy(), landmarks_in_box(tested)).view((48, 40), "none")
    expected = [np.bincount(each.ravel(), minlength=2 * 3**6) for each in ternary(images, 2, 5)]
    np.testing.assert_array_equal(features["feature"], expected)


def test_boosting_sees_a_code_of_the_whole_image_as_encoding_does(faces, tmp_path):
    plain = {"code": "ternary", "preset": "paper", "views": 1, "bands": 4, "stumps": 3}
    model = distlbp.train(faces, tmp_path / "m", settings=SMALL["mblbp-boost"] | plain)
    features = distlbp.encode(model, faces, tmp_path / "f", where="split == 'train'")
    scores = distlbp.match(features, features, tmp_path / "s")["score"]
    answers = (model.decision_scale * scores + model.decision_offset).to_numpy()
    impostor = (scores["query_subject"] != scores["target_subject"]).to_numpy()
    assert (answers[impostor] >= 0).mean() == pytest.approx(model["curve_false_accepts"][-1])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images, scale: images / 64, "gave float64"),
        (lambda images, scale: images[0] // 64, "of shape"),
        (lambda images, scale: images[:, 2:] // 64, "as many rows as columns"),
        (lambda images, scale: images, "its 64 bins hold 0 to 63"),
        (lambda images, scale: -images.astype(int), "its 64 bins hold 0 to 63"),
    ],
)
@pytest.mark.parametrize("method", ["lbp-boost", "lbp-chi2"])
def test_a_codes_output_is_checked(function, message, method, faces, tmp_path):
    codes.register("wrong", bins=64)(function)
    with pytest.raises(DistlbpError, match=f"The code wrong .*{message}"):
        scores_of(faces, tmp_path, method, {"code": "wrong"})


def test_a_users_comparator_scores_any_methods_rows(faces, tmp_path):
    comparators.register("city-block")(lambda a, b: -abs(a[:, None] - b).sum(axis=-1))
    features, scores = scores_of(faces, tmp_path, "lbp-chi2", {"scoring": "city-block"})
    rows = features["feature"].to_numpy().astype(int)
    np.testing.assert_array_equal(scores["score"], -abs(rows[:, None] - rows).sum(axis=-1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a @ b[0], "finite score for each query and target"),
        (lambda a, b: a @ b.T * np.nan, "not finite"),
        (lambda a, b: a[:, :1] * 1000 - b[:, 1], "must be symmetric"),
    ],
)
def test_a_comparators_scores_are_checked(function, message, faces, tmp_path):
    comparators.register("wrong")(function)
    with pytest.raises(DistlbpError, match=message):
        scores_of(faces, tmp_path, "lbp-chi2", {"scoring": "wrong"})


class Centred(methods.Method):
    side: int = 12

    def learn(self, training):
        pixels = training.compute("pixels", training.map_blocks(self.pixels))
        return xr.Dataset({"mean_face": ("pixel", pixels.mean(axis=0))})

    def extract(self, learnt, faces):
        return self.pixels(faces) - learnt["mean_face"].to_numpy()

    def pixels(self, faces):
        return faces.view((self.side, self.side), self.preprocess).reshape(len(faces), -1)


def test_a_users_method_learns_and_keeps_a_gallery(faces, tmp_path):
    methods.register("centred")(Centred)
    _, scores = scores_of(faces, tmp_path, "centred", {"side": "10"})
    stored = distlbp.open_dataset(faces)
    block = FaceBlock(stored["image"].to_numpy(), landmarks_in_box(stored))
    pixels = block.view((10, 10), "none").reshape(72, -1)
    rows = pixels[36:] - pixels[:36].mean(axis=0)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(scores["score"], rows @ rows.T, atol=1e-3)
    with distlbp.Gallery(tmp_path / "gallery.zarr") as gallery:
        gallery.enroll(faces, model=tmp_path / "model.zarr")
        assert all(probe.hits[0].path == probe.path for probe in gallery.search(faces).probes)
    with pytest.raises(DistlbpError, match="whole counts"):
        scores_of(faces, tmp_path, "centred", {"scoring": "chi-square"})


def test_names_and_parameters_may_not_clash():
    with pytest.raises(DistlbpError, match="has its own code lbp"):
        codes.register("lbp", bins=2)(ternary)
    codes.register("clash", bins=2)(lambda images, scale, grid=1: images > 0)
    with pytest.raises(DistlbpError, match="its own parameter grid"):
        make_method("lbp-chi2", {"code": "clash"})
