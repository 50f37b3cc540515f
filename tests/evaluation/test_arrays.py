import json
import tracemalloc

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import distlbp
from distlbp import DistlbpError, similarity
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.real_rows import RealRows, RoundedRows
from distlbp.locations import Location
from distlbp.stages.matcher import tile_bytes
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.features import feature_layout

SUBJECTS = np.repeat(np.arange(12), 3)


def labelled(values, query=SUBJECTS, target=SUBJECTS):
    """With the default subjects it is a set against itself, and otherwise two sets."""
    subjects = {"query_subject": ("query", query), "target_subject": ("target", target)}
    for side, labels in ("query", query), ("target", target):
        prefix = "" if labels is SUBJECTS else side
        subjects[f"{side}_path"] = (side, [f"{prefix}{k}" for k in range(len(labels))])
    return xr.DataArray(
        values + 2 * (query[:, None] == target).astype(values.dtype), subjects, ("query", "target")
    )


def figures(scores, **options):
    return distlbp.evaluate(scores, **options)["masks"]["all"]


@pytest.fixture
def rows(rng):
    return rng.normal(size=(12, 8))[SUBJECTS] + rng.normal(size=(36, 8))


@pytest.fixture
def features(rows, tmp_path):
    np.save(tmp_path / "rows.npy", rows)
    table = pd.DataFrame({"path": [f"{k}.png" for k in range(36)], "subject": SUBJECTS})
    table.to_csv(tmp_path / "list.csv", index=False)
    files = (tmp_path / name for name in ("rows.npy", "list.csv", "features.zarr"))
    return distlbp.import_embeddings(*files, name="net")


def test_lazy_stored_and_changed_scores(features, tmp_path):
    lazy = similarity(features, features, tile=20)
    stored = distlbp.match(features, features, tmp_path / "s.zarr", tile=20)
    assert lazy.chunks == ((18, 18), (18, 18))
    assert lazy.equals(stored["score"])
    expected = figures(stored)
    assert figures(lazy) == figures(xr.open_zarr(tmp_path / "s.zarr")) == expected
    upper = stored.assign(score=stored["score"].where(np.tri(36) == 0, -9))
    assert figures(upper)["eer"] > 0.45 > expected["eer"]
    probes = figures(stored.isel(query=slice(0, None, 3), target=slice(1, None, 3)))
    assert probes["genuine"] == probes["identification"]["enrolled"] == 12
    seen, unseen = (
        features.assign_coords(seen_subject=("sample", [s] * 36)) for s in (True, False)
    )
    leaky = distlbp.match(seen, seen, tmp_path / "leaky.zarr")["score"]
    for scores in leaky * 2, leaky + similarity(unseen, unseen):
        with pytest.raises(DistlbpError, match="trained on"):
            figures(scores)
    (tmp_path / "s.zarr/score/c/0/1").unlink()
    with pytest.raises(DistlbpError, match="NaN"):
        figures(xr.open_zarr(tmp_path / "s.zarr", chunks=None))


def test_embeddings(rows):
    array = xr.DataArray(rows, {"subject": ("sample", SUBJECTS)}, ("sample", "element"))
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    scores = similarity(array.chunk(sample=7, element=3), array.T, tile=10)
    np.testing.assert_allclose(scores, units @ units.T, atol=1e-6)
    np.testing.assert_allclose(
        similarity(array, array, metric="inner-product"), rows @ rows.T, 1e-6
    )
    assert figures(similarity(array, array)[:6])["genuine"] == 12
    assert figures(similarity(array[::3], array[1::3]))["genuine"] == 12
    with pytest.raises(DistlbpError, match="NaN"):
        similarity(array * np.nan, array).compute()


def test_any_form_of_an_array(rng):
    scores = 1 + 1e-12 * labelled(rng.normal(size=(36, 36)))
    expected = figures(scores)
    assert (expected["genuine"], "identification" in expected) == (72, False)
    assert 0 < expected["eer"] < 0.3
    uneven = scores.chunk(query=(1, 30, 5), target=(20, 16))
    for form in scores.T, uneven.T.persist(), uneven.rename(query="a").to_dataset(name="x"):
        assert figures(form) == expected
    single = np.arange(9)
    assert figures(labelled(rng.normal(size=(9, 9)), single, single))["genuine"] == 9
    with pytest.raises(DistlbpError, match="query_subject"):
        figures(scores.drop_vars("target_subject"))


def test_lazy_doubles_beyond_the_sample_are_exact(rng):
    query, target = np.arange(900) % 600, np.arange(900) % 300
    scores = labelled(rng.normal(size=(900, 900)), query, target)
    expected, found = (figures(s, intervals=True) for s in (scores, scores.chunk(300)))
    interval = found["intervals"]["eer"]
    assert interval == pytest.approx(expected["intervals"]["eer"], abs=1e-3)
    for key in "eer", "vr_at_far", "thresholds", "worst", "operating_point", "identification":
        assert found[key] == expected[key]
    impostors = scores.data[query[:, None] != target]
    assert (
        found["histogram"]["impostor"]
        == np.histogram(impostors, found["histogram"]["edges"])[0].tolist()
    )


def test_a_mean_is_computed_once_in_a_pass(rng):
    reads = []
    scores = labelled(rng.normal(size=(36, 36)).astype("f4")).chunk(9)
    scores.data = scores.data.map_blocks(
        lambda b: reads.append(1) or b, meta=np.empty((0, 0), "f4"), name="counted"
    )
    figures((scores - scores.mean()) / scores.std())
    assert len(reads) == 16


def test_out_resumes_only_the_same_scores(rng, tmp_path):
    values, reads, life = labelled(rng.normal(size=(36, 36)).astype("f4")), [], [2]

    def read(block):
        reads.append(1)
        if len(reads) > life[0]:
            raise InterruptedError
        return values.data

    scores = values.chunk().rename("mine")
    scores.data = scores.data.map_blocks(read, meta=np.empty((0, 0), "f4"), name="constant")
    for is_changed in False, True:
        reads[:], life[0] = [], 2
        with pytest.raises(InterruptedError), dask.config.set(num_workers=1):
            figures(scores, out=tmp_path / "out", by=["subject"])
        reads[:], life[0] = [], 9
        values.data[0] += is_changed
        found = figures(scores, out=tmp_path / "out", by=["subject"])
        assert (found, len(reads)) == (figures(values, by=["subject"]), 2 + is_changed)
    saved = json.loads((tmp_path / "out/results.json").read_text())
    assert saved["methods"]["mine"]["masks"]["all"] == found
    assert (saved["protocol"]["images"], saved["protocol"]["subjects"]) == (36, 12)
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize("kind", [RealRows, RoundedRows])
@pytest.mark.parametrize("metric", range(3))
def test_pairs_score_as_tiles_do(rng, kind, metric):
    a, b = rng.normal(size=(2, 50, 131))
    b[0] = a[0]
    for comparator in kind(metric), kind(metric, 64), kind(metric, 0, float(kind is RealRows)):
        tile = comparator.compare(a, comparator.prepare(b))
        assert comparator.pairs(a, b).tobytes() == tile.diagonal().tobytes()


@pytest.mark.parametrize(
    ("comparator", "dtype"), [(ChiSquare(np.ones(2000)), "uint16"), (RealRows(1), "float64")]
)
def test_the_memory_of_a_tile_is_predicted(rng, tmp_path, comparator, dtype):
    layout = feature_layout(128, 2000, dtype, most_rows=32)
    array, rows = ChunkedArray(Location.of(tmp_path / "rows"), layout), np.arange(128)
    for index in layout.row_chunks():
        array.write(index, rng.integers(9, size=layout.chunks).astype(dtype))
    comparator.compare(array[:1], comparator.prepare(array[:1]))  # Compiling takes memory too.
    tracemalloc.start()
    comparator.compare(array.take(rows), comparator.prepare(array.take(rows)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.4 < peak / tile_bytes(128, layout) <= 1
