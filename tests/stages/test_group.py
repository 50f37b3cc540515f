"""Sorting unlabelled faces into people, and the nearest neighbours that it rests on."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import distlbp
from distlbp import DistlbpError
from distlbp.stages import group as grouping
from distlbp.stages import matcher
from distlbp.stages.neighbours import nearest_neighbours
from distlbp.variables import QUALITY_COLUMNS


def people(rng, sizes, noise=0.7, length=64):
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = rng.normal(size=(len(sizes), length))[truth]
    return (rows + noise * rng.normal(size=rows.shape)).astype("f4"), truth


def imported(rows, path=None):
    table = pd.DataFrame({"path": [f"{k}.jpg" for k in range(len(rows))]})
    return distlbp.import_embeddings(rows, table, path, name="net")


@pytest.mark.parametrize("kind", [None, "z"])
@pytest.mark.parametrize("floor", [-np.inf, 0.4])
def test_neighbours_are_those_of_sorting_the_matrix(kind, floor, rng, monkeypatch):
    monkeypatch.setattr(matcher, "MOST_TILE", 17)
    features = imported(np.sign(rng.normal(size=(150, 12))))  # Codes, whose scores tie.
    if kind:
        named = features.assign_coords(subject=("sample", np.arange(150).astype(str)))
        features = distlbp.normalize(features, named, kind=kind)
    scores = distlbp.similarity(features, features).values
    np.fill_diagonal(scores, -np.inf)
    expected = np.argsort(-scores, kind="stable")[:, :5]
    best = np.take_along_axis(scores, expected, 1)
    positions, found = nearest_neighbours(features, 5, floor)
    np.testing.assert_array_equal(positions, np.where(best > floor, expected, -1))
    np.testing.assert_array_equal(found[best > floor], best[best > floor])


def test_groups_are_those_of_average_linkage(rng, tmp_path):
    features = imported(people(rng, rng.integers(1, 9, 80), noise=1.2)[0], tmp_path / "features")
    distances = 1 - distlbp.similarity(features, features).values.astype(float)
    reference = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=0.7
    )
    found = distlbp.group(tmp_path / "features", threshold=0.3)
    assert adjusted_rand_score(reference.fit_predict(distances), found["group"]) == 1
    assert found["group"].value_counts().sort_index().is_monotonic_decreasing


def test_a_chain_of_look_alikes_is_not_one_person():
    angles = np.linspace(0, 3, 200)
    rows = xr.DataArray(np.column_stack([np.cos(angles), np.sin(angles)]), dims=("sample", "e"))
    assert distlbp.group(rows, threshold=np.cos(0.3))["group"].nunique() >= 5


def test_people_with_bursts_of_photos_or_more_than_a_part_holds_stay_whole(rng, monkeypatch):
    monkeypatch.setattr(grouping, "_MOST_PART_FACES", 64)
    rows, truth = people(rng, [3] * 30, noise=0.5)
    repeats = np.where(truth < 4, 30, 1)
    rows, truth = rows.repeat(repeats, axis=0), truth.repeat(repeats)
    rows += 0.01 * rng.normal(size=rows.shape).astype("f4")
    assert adjusted_rand_score(truth, distlbp.group(imported(rows), threshold=0.5)["group"]) == 1


@pytest.mark.parametrize("sizes", [[4] * 150, [150, 40, *[2] * 150], [10] * 8])
def test_the_threshold_keeps_its_rate_without_labels(sizes, rng):
    rows, truth = people(rng, sizes)
    features = imported(rows)
    found = distlbp.group(features, far=1e-3)
    assert adjusted_rand_score(truth, found["group"]) > 0.95
    strangers = distlbp.similarity(features, features).values[truth[:, None] != truth]
    assert np.mean(strangers > found.attrs["threshold"]) < 3e-3


@pytest.fixture(scope="module")
def model(drawn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    distlbp.train(drawn.parent / "images", folder / "model", "lbp-chi2", {"grid": 4})
    return folder / "model"


@pytest.fixture(scope="module")
def model_of_eyes(faces, tmp_path_factory):
    return distlbp.train(faces, tmp_path_factory.mktemp("group") / "model", "lbp-chi2", {"grid": 4})


def test_a_folder_of_any_layout_gives_a_manifest(drawn, model, tmp_path, command):
    (photos := tmp_path / "photos").mkdir()
    for subject in ("s0000", "s0001"):
        for copy in "ab":
            shutil.copy(drawn.parent / f"images/{subject}/00.png", photos / f"{subject}{copy}.png")
    found = distlbp.group(photos, model, threshold=-1)
    assert found["group"].tolist() == [0, 0, 1, 1]
    assert distlbp.ingest(found)["subject"].values.tolist() == ["group-0"] * 2 + ["group-1"] * 2

    arguments = "group", photos, "--model", model, "--threshold", -1
    assert json.loads(command(*arguments, "--json"))[2] == {"path": "s0001a.png", "group": 1}
    (tmp_path / "people.csv").write_text(command(*arguments))
    assert distlbp.ingest(tmp_path / "people.csv")["subject"].values[3] == "group-1"


def test_strangers_are_not_joined_for_being_poor_alike(faces, model_of_eyes):
    stored = distlbp.open_dataset(faces)
    is_poor = np.arange(stored.sizes["sample"]) % 6 < 2
    clean = distlbp.encode(model_of_eyes, stored).compute()
    noisy = distlbp.encode(model_of_eyes, distlbp.degrade(stored, noise=25)).compute()
    mixed = xr.concat(
        [clean.isel(sample=~is_poor), noisy.isel(sample=is_poor)], "sample", "minimal"
    )

    def most_people_in_a_group(features, **options):
        found = distlbp.group(features, **options)
        return found.groupby("group")["given_subject"].nunique().max()

    threshold = distlbp.group(clean, far=0.01).attrs["threshold"]
    unmeasured = mixed.drop_vars(QUALITY_COLUMNS, errors="ignore")
    assert most_people_in_a_group(unmeasured, threshold=threshold) > 5
    assert most_people_in_a_group(mixed, threshold=threshold) <= 2
    assert most_people_in_a_group(mixed, far=0.01) <= 2
    # Faces that are all poor are grouped by their own scores.
    assert distlbp.group(noisy, far=0.01)["group"].duplicated().any()


def test_mistakes_are_named(drawn, model, rng):
    features = imported(rng.normal(size=(5, 8)))
    for arguments, options, message in [
        ((drawn,), {}, "need a `model`"),
        ((features, model), {}, "another model"),
        ((features,), {}, "too few"),
        ((features,), {"far": 2}, "between 0 and 1"),
        ((features,), {"far": 0.1, "threshold": 0}, "either"),
    ]:
        with pytest.raises(DistlbpError, match=message):
            distlbp.group(*arguments, **options)
