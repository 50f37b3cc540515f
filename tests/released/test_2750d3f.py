"""What commit 2750d3f stored opens whole, and gives the same scores and hits."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
import xarray as xr
from stored_hits import assert_same_hits

import distlbp

ARCHIVE = Path(__file__).with_name("2750d3f.tar.xz")
BUILT_IN = ["calibrated", "normalised", "adaptive", "joint-bayes", "fused"]
PLUG_INS = ["plugin-code", "plugin-numbered", "plugin-comparator", "plugin-method", "plugin-fused"]
EMBEDDINGS = ["embeddings", "embeddings-offset", "embeddings-euclidean", "embeddings-normalised"]
FRONTAL_MODELS = ["frontal-crops/model.zarr", "frontal-run/highdim-lbp/model.zarr"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("2750d3f")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(unpacked, registries, tmp_path):
    """The archive's folder, with its plug-in loaded. Tests change only copies of its stores."""
    distlbp.load_plugin(shutil.copy(unpacked / "plugin.py", tmp_path))
    return unpacked


@pytest.fixture(scope="module")
def with_mesh_weights(unpacked, faces, tmp_path_factory):
    """The archive's folder with the published weights put back, which its checksums then verify."""
    model = tmp_path_factory.mktemp("weights") / "model.zarr"
    try:
        distlbp.train(faces, model, "lbp-chi2", {"grid": 1}, frontalize=True)
    except distlbp.DistlbpError as error:
        if os.environ.get("CI") == "true" or "Cannot fetch" not in str(error):
            raise
        pytest.skip(f"needs a package index: {error}")
    weights = distlbp.open_dataset(model)["mesh_weights"].to_numpy().tobytes()
    checksum = google_crc32c.value(weights).to_bytes(4, "little")
    for name in FRONTAL_MODELS:
        (unpacked / name / "mesh_weights/c/0").write_bytes(weights + checksum)
    return unpacked


def read_json(path):
    return json.loads(path.read_text())


def score_array(path):
    return xr.open_zarr(path)["score"].to_numpy()


def assert_opens_whole(path):
    """Every variable that plain xarray finds is there, with the same values."""
    opened = distlbp.open_dataset(path).load()
    for name, variable in xr.open_zarr(path).variables.items():
        xr.testing.assert_equal(opened[name].variable, variable)
    return opened.attrs["kind"]


def rates(results):
    masks = {label: method["masks"]["all"] for label, method in results["methods"].items()}
    keys = ("genuine", "impostor", "eer", "vr_at_far")
    return {label: {key: mask[key] for key in keys} for label, mask in masks.items()}


@pytest.mark.slow
def test_every_store_opens_whole(stored):
    others = {*stored.glob("*/gallery.zarr"), *(stored / name for name in FRONTAL_MODELS)}
    kinds = {assert_opens_whole(path) for path in set(stored.rglob("*.zarr")) - others}
    assert kinds == {"faces", "mesh", "model", "features", "scores", "pair scores"}


def test_copies_and_failures_stay_known(stored, tmp_path):
    faces = distlbp.open_dataset(stored / "copies.zarr")
    assert np.flatnonzero(faces["failure"].to_numpy() != "").tolist() == [3]
    features = distlbp.encode(stored / "calibrated/model.zarr", faces, tmp_path / "features")
    matched = distlbp.match(features, features, tmp_path / "scores")
    for scores in (stored / "calibrated/scores.zarr", matched):
        counts = distlbp.evaluate(scores)["masks"]["all"]
        # Each person has two pictures, one of them twice, and no picture meets its copy.
        assert (counts["genuine"], counts["impostor"]) == (8, 18)


@pytest.mark.parametrize("name", BUILT_IN + PLUG_INS)
def test_a_model_gives_its_scores(stored, name, tmp_path):
    model = stored / name / "model.zarr"
    features = distlbp.encode(model, stored / "copies.zarr", tmp_path / "features")
    matched = distlbp.match(features, stored / name / "features.zarr", tmp_path / "scores")
    np.testing.assert_array_equal(matched["score"], score_array(stored / name / "scores.zarr"))

    verdict = distlbp.verify(model, stored / "crops/30.pgm", stored / "crops/31.pgm")
    expected = read_json(stored / name / "verdict.json")
    assert verdict == expected["score"]
    assert verdict.likelihood_ratio == pytest.approx(expected.get("likelihood_ratio"))


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings_give_their_scores(stored, name, tmp_path):
    features = stored / name / "features.zarr"
    matched = distlbp.match(features, features, tmp_path / "scores")
    np.testing.assert_array_equal(matched["score"], score_array(stored / name / "scores.zarr"))


def test_listed_pairs_give_their_scores(stored, tmp_path):
    features = stored / "calibrated/features.zarr"
    matched = distlbp.match(features, features, tmp_path / "pairs", pairs=stored / "pairs.csv")
    np.testing.assert_array_equal(matched["score"], score_array(stored / "pairs.zarr"))
    counts = distlbp.evaluate(stored / "pairs.zarr")["masks"]["all"]
    assert (counts["genuine"], counts["impostor"]) == (2, 1)


@pytest.mark.parametrize("name", ["normalised", "fused", "plugin-method"])
def test_a_models_gallery_gives_its_hits_and_can_be_changed(stored, name, tmp_path):
    copy = shutil.copytree(stored / name / "gallery.zarr", tmp_path / "gallery.zarr")
    with distlbp.Gallery(copy) as gallery:
        assert_same_hits(
            gallery.search(stored / name / "features.zarr"), stored / name / "hits.json"
        )
        faces = distlbp.open_dataset(stored / "copies.zarr")
        assert gallery.enroll(faces.isel(sample=[0, 1, 4]))["added"] == 1
        assert gallery.remove("s0010") == 2


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_gallery_of_embeddings_gives_its_hits_and_can_be_changed(stored, name, tmp_path):
    copy = shutil.copytree(stored / name / "gallery.zarr", tmp_path / "gallery.zarr")
    features = stored / name / "features.zarr"
    with distlbp.Gallery(copy) as gallery:
        assert_same_hits(gallery.search(features, fpir=0.1), stored / name / "hits.json")
        assert gallery.entries()["site"].tolist() == ["north"] * 36
        rows = distlbp.open_dataset(features)["feature"].to_numpy()
        found = gallery.search(rows, fpir=0.1, among="site == 'north'")
        assert [probe[1:] for probe in found.probes] == [
            probe[1:] for probe in gallery.search(features, fpir=0.1).probes
        ]
        assert gallery.check()["images"] == 36
        assert gallery.enroll(features)["added"] == 44
        assert gallery.remove("p00") == 2


def test_a_runs_folder_is_cleaned_and_reported(stored, tmp_path):
    out = shutil.copytree(stored / "run", tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = {path.relative_to(out) for path in out.rglob("*") if path.is_file()}
    distlbp.clean(out)
    after = {path.relative_to(out) for path in out.rglob("*") if path.is_file()}
    assert after >= {path for path in before if not {"previous", "dropped"} & set(path.parts)}
    assert not [path for path in after if {"previous", "dropped"} & set(path.parts)]

    (out / "report.html").unlink()
    distlbp.write_report(out)
    assert "cbp-lpp" in (out / "report.html").read_text(encoding="utf-8")


def test_a_run_is_repeated_in_its_folder(stored, tmp_path):
    out = shutil.copytree(stored / "run", tmp_path / "run")
    results = distlbp.run(stored / "crops/manifest.csv", out, **read_json(stored / "run.json"))
    assert rates(results) == rates(read_json(stored / "run/results.json"))
    for label in results["methods"]:
        scores = f"{label}/scores.zarr"
        np.testing.assert_array_equal(
            score_array(out / scores), score_array(stored / "run" / scores)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "source", "where"),
    [
        ("frontal-crops", "copies.zarr", None),
        ("frontal-run/highdim-lbp", "frontal-run/faces.zarr", "split == 'test'"),
    ],
)
def test_a_frontal_model_gives_its_scores(with_mesh_weights, folder, source, where, tmp_path):
    model, features, scores = (
        with_mesh_weights / folder / f"{kind}.zarr" for kind in ("model", "features", "scores")
    )
    assert_opens_whole(model)
    expected = score_array(scores)
    matched = distlbp.match(features, features, tmp_path / "stored")
    np.testing.assert_array_equal(matched["score"], expected)

    # The mesh's network computes in floats, whose last bits depend on the CPU and on OpenCV.
    again = distlbp.encode(model, with_mesh_weights / source, tmp_path / "features", where=where)
    matched = distlbp.match(again, features, tmp_path / "again")
    np.testing.assert_allclose(matched["score"], expected, atol=0.02 * np.ptp(expected))
