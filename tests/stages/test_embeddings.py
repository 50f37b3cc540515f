import numpy as np
import pytest
import zarr
from helpers import read_manifest, save_manifest
from scipy.spatial.distance import cdist

import distlbp
from distlbp import DistlbpError


@pytest.fixture
def vectors(rng):
    """For the drawn faces: six noisy rows for each of twelve people."""
    return np.repeat(rng.normal(size=(12, 33)), 6, axis=0) + 0.1 * rng.normal(size=(72, 33))


@pytest.fixture
def file(vectors, tmp_path):
    np.save(tmp_path / "rows.npy", vectors)
    return tmp_path / "rows.npy"


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "inner-product"])
def test_scores_equal_scipys(metric, vectors, file, drawn, tmp_path):
    expected = {
        "cosine": 1 - cdist(vectors, vectors, "cosine"),
        "euclidean": -cdist(vectors, vectors, "sqeuclidean") / 2,
        "inner-product": vectors @ vectors.T,
    }[metric]
    features = distlbp.import_embeddings(file, drawn, tmp_path / "features", metric=metric)
    scores = distlbp.match(features, features, tmp_path / "scores")
    np.testing.assert_allclose(scores["score"], expected, atol=1e-3 * abs(expected).max())
    assert distlbp.evaluate(scores)["masks"]["all"]["eer"] == 0


def test_zarr_and_column_order_give_the_same_features(vectors, file, drawn, tmp_path):
    vectors = np.tile(vectors, 2**15 // vectors.shape[1])  # Long enough for several blocks.
    np.save(file, vectors)
    expected = distlbp.import_embeddings(file, drawn, tmp_path / "plain")
    zarr.create_array(tmp_path / "a.zarr", data=vectors, chunks=(10, 20_000))
    np.save(tmp_path / "b.npy", np.asfortranarray(vectors.astype(">f8")))
    for name in ("a.zarr", "b.npy"):
        assert distlbp.import_embeddings(tmp_path / name, drawn, tmp_path / name[0]).identical(
            expected
        )


def test_only_a_name_joins_two_files(vectors, file, drawn, tmp_path):
    np.save(tmp_path / "other.npy", vectors[::-1])

    def match(first, second):
        a = distlbp.import_embeddings(file, drawn, tmp_path / "a", name=first)
        b = distlbp.import_embeddings(tmp_path / "other.npy", drawn, tmp_path / "b", name=second)
        return distlbp.match(a, b, tmp_path / "scores")

    for names in ((None, None), ("one", "two")):
        with pytest.raises(DistlbpError, match=r"different models.*`name`"):
            match(*names)
    assert match("one", "one").attrs["method"] == "one"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[1:], "has 71 rows, but 72 images"),
        (lambda rows: rows[:, 0], r"shape \(72,\)"),
        (lambda rows: rows.astype(object), "neither a local .npy file of numbers"),
        (lambda rows: rows * np.r_[np.nan, np.ones(71)][:, None], r"rows of \S+ hold NaN"),
        (lambda rows: rows * np.r_[np.ones(71), 0][:, None], r"rows of \S+ are all zeros"),
    ],
)
def test_bad_arrays_are_refused(change, message, vectors, file, drawn, tmp_path):
    np.save(file, change(vectors))
    with pytest.raises(DistlbpError, match=message):
        distlbp.import_embeddings(file, drawn, tmp_path / "features")
    assert not (tmp_path / "features").exists()


def test_bad_options_are_refused(file, drawn, tmp_path):
    for options, message in (
        ({"name": "two\nlines"}, "one line"),
        ({"name": "lbp-chi2"}, "need a name"),
        ({"metric": "l1"}, "no metric"),
        ({"metric": "euclidean", "largest_norm": 1}, "above `largest_norm`"),
    ):
        with pytest.raises(DistlbpError, match=message):
            distlbp.import_embeddings(file, drawn, tmp_path / "features", **options)
    with pytest.raises(DistlbpError, match="is a folder"):
        distlbp.run(drawn.parent / "images", tmp_path / "out", embeddings={"net": file})


@pytest.mark.parametrize(
    "protocol",
    ["split", *(pytest.param(name, marks=pytest.mark.slow) for name in ("kfold", "pairs"))],
)
def test_a_run_puts_embeddings_beside_the_methods(protocol, vectors, file, drawn, tmp_path, rng):
    order = rng.permutation(72)
    table = read_manifest(drawn).iloc[order].reset_index(drop=True)
    table.loc[0, "path"] = "lost.png"
    np.save(file, np.r_[np.full((1, 33), np.nan), vectors[order[1:]]])
    options = {"protocol": protocol, "folds": 2, "skip_unreadable": True, "methods": "lbp-chi2"}
    if protocol == "pairs":
        a, b = sorted(set(table["subject"]) - {table["subject"][0]})[:2]
        options["pairs"] = tmp_path / "pairs.txt"
        options["pairs"].write_text(f"2\n{a} 1 2\n{b} 1 2\n{a} 1 {b} 2\n{a} 3 {b} 1\n")
    results = distlbp.run(
        save_manifest(table, tmp_path), tmp_path / "out", embeddings={"net": file}, **options
    )
    ours, theirs = (results["methods"][name]["masks"]["all"] for name in ("lbp-chi2", "net"))
    assert (theirs["genuine"], theirs["impostor"]) == (ours["genuine"], ours["impostor"])
    assert theirs["eer"] == 0
    assert f"--embeddings net={file}" in results["run"]["command"]
    assert ">net<" in (tmp_path / "out" / "report.html").read_text()
