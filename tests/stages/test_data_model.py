"""Every stage takes any earlier stage's result, lazy or stored, and gives the same bits."""

from collections import Counter
from unittest import mock

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import QUICK_BOOST, read_manifest

import distlbp
from distlbp import DistlbpError
from distlbp.methods import METHODS

TEST = "split == 'test'"
SMALL = {
    "mblbp-boost": QUICK_BOOST,
    "lbp-boost": QUICK_BOOST,
    "highdim-lbp": {"radii": (1, 2), "cell_sides": (6, 8), "patches": 4, "components": 60},
    "gabor": {"step": 16},
}


@pytest.fixture(scope="module")
def stack(faces):
    """The drawn faces as a user's array, with no name but their subjects."""
    image = distlbp.open_dataset(faces)["image"][:, 32:-32, 32:-32].load()
    return image.drop_vars(set(image.coords) - {"subject", "split"}).drop_encoding()


@pytest.fixture(scope="module")
def model(faces, tmp_path_factory):
    return distlbp.train(faces, tmp_path_factory.mktemp("model") / "m", "lbp-chi2", {"grid": 2})


def same_bits(first, second):
    return first.dtype == second.dtype and first.values.tobytes() == second.values.tobytes()


@pytest.mark.parametrize("method", [name for name in METHODS.built_in if name != "onnx"])
def test_the_lazy_chain_equals_the_stored_one(method, stack, tmp_path):
    lazy, stored = tmp_path / "lazy", tmp_path / "stored"
    faces = distlbp.ingest(stack)
    model = distlbp.train(faces, lazy / "model.zarr", method, SMALL.get(method))
    features = distlbp.encode(model, faces, where=TEST)
    scores = distlbp.similarity(features, features)
    results = distlbp.evaluate(scores, intervals=True)
    assert all(each.chunks for each in (faces["image"], features["feature"], scores))
    assert [path.name for path in lazy.iterdir()] == ["model.zarr"]

    distlbp.ingest(stack, stored / "faces", chunk_faces=7)
    stored_model = distlbp.train(stored / "faces", stored / "model", method, SMALL.get(method))
    distlbp.encode(
        stored / "model", stored / "faces", stored / "features", where=TEST, chunk_rows=7
    )
    stored_scores = distlbp.match(stored / "features", stored / "features", stored / "s", tile=7)
    assert model.identical(stored_model)
    assert same_bits(features["feature"], distlbp.open_dataset(stored / "features")["feature"])
    assert same_bits(scores, stored_scores["score"])
    assert results == distlbp.evaluate(stored / "s", intervals=True)
    assert results["masks"]["all"]["eer"] < 0.4

    hits = []
    for folder, given in ((lazy, features), (stored, stored / "features")):
        with distlbp.Gallery(folder / "gallery") as gallery:
            gallery.enroll(given, model=model)
            hits.append(gallery.search(given).to_json())
    assert hits[0] == hits[1]


def test_lazy_features_are_encoded_once_for_all_tiles(model, faces, tmp_path, registries):
    counts = Counter()

    @distlbp.methods.register("counted", revision=1)
    class Counted(distlbp.methods.Method):
        def extract(self, learnt, faces):
            counts["faces"] += len(faces)
            return faces.view((6, 6), "none").reshape(len(faces), -1).astype("f4") + 1

    features = distlbp.encode(distlbp.train(faces, tmp_path / "m", "counted"), faces, chunk_rows=9)
    counts.clear()
    scores = distlbp.similarity(features, features, tile=9)
    assert not counts
    scores.compute()
    assert counts["faces"] == 72


def test_selected_and_changed_features_are_matched_as_they_are(model, faces, tmp_path):
    stored = distlbp.encode(model, faces, tmp_path / "features", chunk_rows=10)
    expected = distlbp.similarity(stored, stored).values
    rows = [40, 3, 17]
    for features in (stored, distlbp.encode(model, faces), xr.open_zarr(tmp_path / "features")):
        some = features.isel(sample=rows)
        np.testing.assert_array_equal(distlbp.similarity(some, features), expected[rows])
        matched = distlbp.match(some.compute(), features, tmp_path / "scores")
        np.testing.assert_array_equal(matched["score"], expected[rows])
    # The store of the last match must not pass for this one's.
    reversed_rows = some.assign(feature=some["feature"].copy(data=some["feature"].data[::-1]))
    matched = distlbp.match(reversed_rows, stored, tmp_path / "scores")
    np.testing.assert_array_equal(matched["score"], expected[rows[::-1]])
    with pytest.raises(DistlbpError, match="not the form that they were made in"):
        distlbp.similarity(stored.assign(feature=stored["feature"] / 2), stored)


def test_a_variable_of_features_keeps_its_comparator(model, faces):
    features = distlbp.encode(model, faces, where=TEST)
    expected = distlbp.similarity(features, features)
    feature = features["feature"]
    assert same_bits(distlbp.similarity(feature, feature), expected)
    assert same_bits(distlbp.similarity(feature[:5], feature), expected[:5])
    roots = np.sqrt(feature)
    with pytest.raises(DistlbpError, match="choose a `metric`"):
        distlbp.similarity(roots, roots)
    assert distlbp.similarity(roots, roots, metric="cosine").values[0, 0] == pytest.approx(1)


def test_imports_are_normalised_and_pooled_alike_lazily_and_from_stores(rng, tmp_path):
    rows = rng.normal(size=(60, 16)).astype("f4")
    table = pd.DataFrame({"path": np.arange(60).astype(str), "subject": np.arange(60) // 6})
    table["template"] = np.arange(60) // 3
    lazy = distlbp.import_embeddings(rows, table, name="net")
    stored = distlbp.import_embeddings(rows, table, tmp_path / "features", name="net")
    for pooling in ("scores", "features"):
        scores = distlbp.match(stored, stored, tmp_path / "scores", pooling=pooling)["score"]
        assert scores.shape == (20, 20)
        assert same_bits(distlbp.similarity(lazy, lazy, pooling=pooling), scores)
    normalized = distlbp.normalize(stored, stored, tmp_path / "normalized")
    assert same_bits(distlbp.normalize(lazy, lazy)["feature"], normalized["feature"])


def test_faces_that_failed_are_counted_by_every_way_to_a_result(model, drawn, tmp_path):
    table = read_manifest(drawn).query(TEST).reset_index(drop=True)
    table.loc[[0, 7, 8], "path"] = [str(tmp_path / f"{name}.png") for name in "abc"]
    faces = distlbp.ingest(table, tmp_path / "faces", skip_unreadable=True)
    lazy = distlbp.encode(model, faces)
    distlbp.encode(model, faces, tmp_path / "features")
    distlbp.match(tmp_path / "features", tmp_path / "features", tmp_path / "scores")
    results = distlbp.evaluate(tmp_path / "scores")
    assert results == distlbp.evaluate(distlbp.similarity(lazy, lazy))
    assert results["failures_to_acquire"] == 3


def test_a_boolean_on_which_a_template_disagrees_is_blank(model, faces):
    features = distlbp.encode(model, faces, where=TEST).assign_coords(
        template=("sample", (np.arange(36) // 2).astype(str)),
        glasses=("sample", [True, True, True, False, False, False] * 6),
    )
    scores = distlbp.similarity(features, features)
    np.testing.assert_array_equal(scores["query_glasses"], [1, np.nan, 0] * 6)
    found = distlbp.evaluate(scores, {"worn": "query.glasses == 1"})["masks"]["worn"]
    assert found["genuine"] == 6 * 2


def test_the_graph_of_a_match_holds_no_features(rng, tmp_path):
    rows = rng.normal(size=(2000, 256)).astype("f4")
    table = pd.DataFrame({"path": np.arange(2000).astype(str), "subject": "Ann"})
    features = distlbp.import_embeddings(rows, table, tmp_path / "features")
    with (
        mock.patch("dask.threaded.get", side_effect=InterruptedError) as get,
        pytest.raises(InterruptedError),
    ):
        distlbp.match(features, features, tmp_path / "scores", tile=500)
    assert len(cloudpickle.dumps(get.call_args.args[0])) < rows.nbytes / 10


@pytest.mark.parametrize("wrong", [None, 3, ["a.png"], np.ones((2, 2))])
def test_arguments_of_the_wrong_type_are_named(wrong, model, faces, tmp_path):
    for call in (
        lambda: distlbp.similarity(wrong, wrong),
        lambda: distlbp.match(wrong, wrong, tmp_path / "scores"),
        lambda: distlbp.normalize(wrong, wrong),
        lambda: distlbp.encode(wrong, faces),
        lambda: distlbp.encode(model, wrong),
        lambda: distlbp.train(wrong, tmp_path / "model"),
        lambda: distlbp.train(faces, wrong, "lbp-chi2"),
        lambda: distlbp.fuse(wrong, faces, tmp_path / "fused"),
        lambda: distlbp.import_embeddings(wrong),
        lambda: distlbp.open_dataset(wrong),
    ):
        with pytest.raises(DistlbpError):
            call()
