"""Imported embeddings give float64's figures, whatever their shape and scale."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import distlbp
from distlbp.fingerprints import fingerprint
from distlbp.kernels.inner_product import InnerProduct, gain_for, integer_rows, unit_rows
from distlbp.kernels.real_rows import RealRows, RoundedRows
from distlbp.stages.matcher import Matcher
from distlbp.stores.features import METRICS, feature_layout, with_comparator
from distlbp.stores.samples import sample_dataset
from distlbp.stores.write import building

PEOPLE, LENGTH = 400, 128


def ordinary(rng, length=LENGTH):
    """A gallery's rows, then those of the same people's probes."""
    people = np.tile(rng.normal(size=(PEOPLE, length)), (2, 1))
    return people + 1.5 * rng.normal(size=people.shape)


def in_clusters(rng, count, spread):
    centres = rng.normal(size=(count, LENGTH))[np.arange(2 * PEOPLE) % count]
    return centres + spread * ordinary(rng)


SHAPES = {
    "ordinary": ordinary,
    "offset of 30": lambda rng: ordinary(rng) + 30 * 1.8,
    "offset of 10,000": lambda rng: ordinary(rng) + 10_000 * 1.8,
    "one long row": lambda rng: ordinary(rng) * np.r_[1000, np.ones(2 * PEOPLE - 1)][:, None],
    "dominant dimensions": lambda rng: ordinary(rng) * np.r_[1e3, 1e3, np.ones(LENGTH - 2)],
    "short rows": lambda rng: ordinary(rng, 2),
    "near-identical rows": lambda rng: in_clusters(rng, 1, 1e-6),
    "tight clusters": lambda rng: in_clusters(rng, 10, 1e-4),
}


def in_float64(metric, queries, targets):
    if metric == "inner-product":
        return queries @ targets.T
    if metric == "cosine":
        return 1 - cdist(queries, targets, "cosine")
    return -cdist(queries, targets, "sqeuclidean") / 2


def rate(scores, far=0.001):
    impostors = np.sort(scores[~np.eye(len(scores), dtype=bool)])
    return np.mean(scores.diagonal() > impostors[-1 - int(far * len(impostors))])


def listing(rows, name, first=0):
    subjects = [f"s{first + k:04}" for k in range(len(rows))]
    return pd.DataFrame({"path": [f"{name}/{each}.png" for each in subjects], "subject": subjects})


def imported(rows, place, metric, first=0):
    array, manifest = place.with_suffix(".npy"), place.with_suffix(".csv")
    np.save(array, rows)
    listing(rows, place.name, first).to_csv(manifest, index=False)
    return distlbp.import_embeddings(array, manifest, place, name="net", metric=metric)


def imported_as_integers(rows, place, metric):
    """A store as revision 1 of the import wrote it."""
    norm = 1 if metric == "cosine" else np.linalg.norm(rows, axis=1).max()
    gain = gain_for(norm, LENGTH)
    offsets = -np.square(rows).sum(axis=1) / 2 if metric == "euclidean" else None
    whole = unit_rows(rows) if metric == "cosine" else integer_rows(rows, gain, offsets)
    table = listing(rows, place.name).assign(digest=[fingerprint(row) for row in rows])
    small = sample_dataset(table, method="net", model=fingerprint(1, "net", LENGTH, metric, gain))
    with building(place, "features", place.name, feature_layout(*whole.shape, np.int16)) as build:
        build.writer.write_one((0, 0), whole)
        return build.publish(with_comparator(small, InnerProduct(gain))).to_dataset()


def check_against_float64(rows, metric, folder, scale=1.0):
    gallery, probes = np.split(rows, 2)
    query = imported(probes * scale, folder / "probes", metric)
    target = imported(gallery * scale, folder / "gallery", metric)
    scores = distlbp.match(query, target, folder / "scores")["score"].to_numpy()
    expected = in_float64(metric, probes, gallery)
    assert rate(scores) == pytest.approx(rate(expected), abs=0.003)
    assert np.mean(scores.argmax(axis=1) == expected.argmax(axis=1)) >= 0.99


@pytest.mark.parametrize(
    ("shape", "metric"),
    [
        pytest.param(shape, metric, marks=() if "10,000" in shape else pytest.mark.slow)
        for shape in SHAPES
        for metric in METRICS
    ],
)
def test_figures_are_those_of_float64(shape, metric, rng, tmp_path):
    check_against_float64(SHAPES[shape](rng), metric, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("shape", ["ordinary", "offset of 30"])
def test_magnitude_changes_no_figure(shape, scale, metric, rng, tmp_path):
    check_against_float64(SHAPES[shape](rng), metric, tmp_path, scale)


@pytest.mark.parametrize("metric", METRICS)
def test_ordinary_rows_are_scored_as_integers(metric, rng, tmp_path):
    features = imported(ordinary(rng, 512).astype("f4"), tmp_path / "a", metric)
    assert features["feature"].dtype == "float32"
    assert Matcher.of(features, features).comparator == RoundedRows(METRICS.index(metric))


@pytest.mark.parametrize("shape", ["ordinary", "offset of 10,000"])
def test_a_lone_probe_and_small_tiles_change_no_bit(shape, rng, tmp_path):
    gallery, probes = np.split(SHAPES[shape](rng), 2)
    target = imported(gallery, tmp_path / "gallery", "cosine")
    many, one = (imported(probes[:n], tmp_path / f"probes{n}", "cosine") for n in (50, 1))
    whole = distlbp.match(many, target, tmp_path / "whole")["score"].to_numpy()
    alone = distlbp.match(target, one, tmp_path / "alone", tile=99)["score"].to_numpy()
    np.testing.assert_array_equal(alone.T, whole[:1])


@pytest.mark.parametrize("metric", METRICS)
def test_kernels_equal_a_naive_sum(metric, rng):
    queries, targets = rng.normal(size=(7, 33)), rng.normal(size=(70, 33))
    expected, number = in_float64(metric, queries, targets), METRICS.index(metric)
    for shift in (0, 1):
        unrounded = RealRows(number, shift=shift).unrounded(queries, targets)
        np.testing.assert_allclose(unrounded, expected - shift, atol=1e-13)
    for comparator in (RealRows(number), RoundedRows(number)):
        whole = comparator.compare(queries, comparator.prepare(targets))
        np.testing.assert_allclose(whole, expected, atol=1e-4 * abs(expected).max())
        turned = comparator.compare(targets[5:], comparator.prepare(queries[2:3]))
        np.testing.assert_array_equal(turned.T, whole[2:3, 5:])


@pytest.mark.parametrize("metric", METRICS)
def test_integer_imports_match_new_ones_of_their_name(metric, rng, tmp_path):
    gallery, probes = np.split(ordinary(rng)[:40], 2)
    old = imported_as_integers(gallery, tmp_path / "old", metric)
    new = imported(2 * probes, tmp_path / "new", metric)
    expected = in_float64(metric, 2 * probes, gallery)
    scores = distlbp.match(new, old, tmp_path / "scores")["score"].to_numpy()
    np.testing.assert_allclose(scores, expected, atol=2e-3 * abs(expected).max())
    np.testing.assert_array_equal(distlbp.match(old, new, tmp_path / "turned")["score"].T, scores)
    other = imported(probes, tmp_path / "other", METRICS[METRICS.index(metric) - 1])
    with pytest.raises(distlbp.DistlbpError, match="different models"):
        distlbp.match(other, old, tmp_path / "refused")


def top_hits(gallery, probes):
    hits = [probe.hits[0] for probe in gallery.search(probes, top=1).probes]
    return np.array([int(hit.subject[1:]) for hit in hits]), [hit.score for hit in hits]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", ["ordinary", "offset of 10,000"])
@pytest.mark.slow
def test_a_gallery_that_began_with_one_row_is_as_precise(shape, metric, rng, tmp_path):
    rows, probes = np.split(SHAPES[shape](rng), 2)
    with distlbp.Gallery(tmp_path / "people") as gallery:
        for start, stop in ((0, 1), (1, 300), (300, PEOPLE)):
            gallery.enroll(imported(rows[start:stop], tmp_path / f"from{start}", metric, start))
        found, scores = top_hits(gallery, imported(probes, tmp_path / "probes", metric))
        assert np.mean(found == in_float64(metric, probes, rows).argmax(axis=1)) >= 0.99
        assert top_hits(gallery, imported(probes[:1], tmp_path / "one", metric))[1] == scores[:1]


@pytest.mark.parametrize("metric", METRICS)
def test_a_gallery_of_integers_takes_new_imports_of_its_name(metric, rng, tmp_path):
    rows = ordinary(rng)[:20] * np.r_[np.ones(19), 2][:, None]
    expected = in_float64(metric, rows, rows).diagonal()
    old = imported_as_integers(rows[:10], tmp_path / "old", metric)
    with distlbp.Gallery(tmp_path / "people") as gallery:
        gallery.enroll(old)
        before = top_hits(gallery, old)[1]
        assert gallery.enroll(imported(rows[10:], tmp_path / "new", metric, 10))["added"] == 10
        assert top_hits(gallery, old)[1] == before
        every = imported(rows, tmp_path / "every", metric)
        found, scores = top_hits(gallery, every)
        assert (found.tolist(), scores[:10]) == (list(range(20)), before)
        np.testing.assert_allclose(scores, expected, atol=1e-3 * np.square(rows).sum(axis=1).min())
    with distlbp.Gallery(tmp_path / "newer") as gallery:
        gallery.enroll(every)
        assert top_hits(gallery, old)[0].tolist() == list(range(10))
