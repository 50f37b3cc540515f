"""An embedding that is among both the queries and the targets is never compared with itself."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distlbp
from distlbp import DistlbpError


@pytest.fixture
def embeddings(rng):
    subjects = np.arange(120) // 4
    rows = rng.normal(size=(30, 32))[subjects] + 1.5 * rng.normal(size=(120, 32))
    return xr.DataArray(rows, {"subject": ("sample", subjects)}, ("sample", "element"))


def counts(scores):
    found = distlbp.evaluate(scores)["masks"]["all"]
    return found["genuine"], found["impostor"]


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e.chunk(sample=10),
        lambda e: e.astype("f4"),
        lambda e: e.astype("f2"),
        lambda e: e / np.sqrt((e**2).sum("element")),
        lambda e: e[::-1],
    ],
)
def test_a_changed_copy_of_an_array_has_the_same_samples(change, embeddings):
    assert counts(distlbp.similarity(change(embeddings), embeddings)) == (120 * 3, 120 * 116)
    assert counts(distlbp.similarity(embeddings, change(embeddings))) == (120 * 3, 120 * 116)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_some_rows_against_all_give_the_rank_of_leaving_one_out(metric, embeddings):
    scores = distlbp.similarity(embeddings[10:60], embeddings, metric=metric)
    others = scores.values.copy()
    others[np.arange(50), np.arange(10, 60)] = -np.inf
    subjects = embeddings["subject"].values
    expected = np.mean(subjects[others.argmax(axis=1)] == subjects[10:60])
    assert expected < 0.9
    assert distlbp.evaluate(scores)["masks"]["all"]["identification"]["rank_1"] == expected


def test_names_on_one_side_alone_are_given_to_the_other(embeddings):
    named = embeddings.assign_coords(path=("sample", [f"{k}.jpg" for k in range(120)]))
    assert counts(distlbp.similarity(named[:8], embeddings)) == (8 * 3, 8 * 116)
    assert counts(distlbp.similarity(embeddings[:8], named)) == (8 * 3, 8 * 116)


def test_other_images_of_the_same_subjects_keep_every_genuine_score(embeddings):
    assert counts(distlbp.similarity(embeddings[::4], embeddings[1::4])) == (30, 30 * 29)
    far_off = embeddings + 1e4
    assert counts(distlbp.similarity(far_off[::4], far_off[1::4])) == (30, 30 * 29)


def test_codes_that_may_be_equal_by_chance_need_names(embeddings):
    codes = np.sign(embeddings)
    assert counts(distlbp.similarity(codes.copy(), codes)) == (120 * 3, 120 * 116)
    with pytest.raises(DistlbpError, match="coordinate `path`"):
        distlbp.evaluate(distlbp.similarity(codes[:50], codes))


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_imports_of_one_file_in_two_precisions_have_the_same_samples(dtype, embeddings, tmp_path):
    table = pd.DataFrame({"path": [f"{k}.jpg" for k in range(120)], "subject": embeddings.subject})
    table.to_csv(tmp_path / "list.csv", index=False)
    files = {"wide": embeddings, "narrow": embeddings.astype(dtype), "other": embeddings + 1}
    for name, rows in files.items():
        np.save(tmp_path / f"{name}.npy", rows)
        listed = tmp_path / f"{name}.npy", tmp_path / "list.csv"
        distlbp.import_embeddings(*listed, tmp_path / name, name="net")
    same = distlbp.match(tmp_path / "narrow", tmp_path / "wide", tmp_path / "same")
    assert counts(same) == (120 * 3, 120 * 116)
    # Two folders may hold different pictures under the same names.
    namesakes = distlbp.match(tmp_path / "other", tmp_path / "wide", tmp_path / "namesakes")
    assert counts(namesakes) == (120 * 4, 120 * 116)
