"""A search may skip scores, but never one that passes its floor, and it alters none."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.kernels.inner_product import (
    LANES,
    ByteBounds,
    InnerProduct,
    cosine,
    gain_for,
    integer_rows,
    unit_rows,
)
from distlbp.kernels.real_rows import COSINE, EUCLIDEAN, INNER_PRODUCT, RoundedRows
from distlbp.kernels.simd import REGISTER_BYTES

PROBES, TARGETS = 163, 1000
KINDS = {
    "even": lambda rng, shape: rng.normal(size=shape),
    # These reach the limits of 16-bit sums, and their rounding errors all point one way.
    "flat": lambda rng, shape: np.ones(shape) * rng.choice([-1, 1], (shape[0], 1)),
    "signs": lambda rng, shape: rng.choice([-1.0, 1.0], (9, shape[1]))[
        rng.integers(9, size=shape[0])
    ],
    "sparse": lambda rng, shape: (
        np.eye(shape[1] // 2 + 1).repeat(2, axis=1)[rng.integers(4, size=shape[0]), : shape[1]]
        * rng.normal(size=(shape[0], 1))
    ),
    "decaying": lambda rng, shape: rng.normal(size=shape) / np.arange(1, shape[1] + 1),
    "clustered": lambda rng, shape: rng.normal(size=shape[1]) + rng.normal(0, 1e-3, shape),
    "uneven": lambda rng, shape: rng.normal(size=shape) * 2.0 ** rng.integers(-9, 9, (shape[0], 1)),
}


def comparator_and_rows(vectors, metric, rng):
    if metric is not None:
        return RoundedRows(metric), vectors
    gain = gain_for(np.linalg.norm(vectors, axis=1).max(), vectors.shape[1])
    offsets = rng.normal(0, 4096**2 / gain**2 * rng.choice([0, 0.01, 30]), len(vectors))
    return InnerProduct(gain), integer_rows(vectors, gain, offsets)


def searched(search, prepared, floors):
    """The tile, with NaN for what was skipped."""
    strips = search(prepared, floors)
    tile = np.full((len(floors), strips.columns + LANES), np.nan, np.float32)
    columns = strips.firsts[:, None] + np.arange(strips.scores.shape[1])
    tile[strips.probes[:, None], columns] = strips.scores
    return tile[:, : strips.columns]


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.sampled_from([None, COSINE, EUCLIDEAN, INNER_PRODUCT]),
    st.sampled_from([33, 128, 130, 300]),
    st.integers(0, 99),
)
def test_a_search_keeps_every_score_above_its_floor(kind, metric, length, seed):
    rng = np.random.default_rng(seed)
    comparator, rows = comparator_and_rows(KINDS[kind](rng, (PROBES + 150, length)), metric, rng)
    queries, prepared = rows[:PROBES], comparator.prepare(rows[PROBES:])
    whole = comparator.compare(queries, prepared)
    floors = np.nextafter(whole.max(axis=1), -np.inf)
    floors[rng.random(PROBES) < 0.8] = 1e30  # Or ties would have the whole tile scored.
    found = searched(comparator.searcher(queries), prepared, floors)
    is_kept = ~np.isnan(found)
    assert is_kept[whole > floors[:, None]].all()
    assert found[is_kept].tobytes() == whole[is_kept].tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_every_product_is_under_its_bound(kind, rng):
    """With one target in a panel, no neighbour can hide a miss."""
    rows, product = unit_rows(KINDS[kind](rng, (PROBES, 260))), cosine(260)
    whole = product.compare(rows, product.prepare(rows))
    terms = np.array([np.full(PROBES, 1 / product.gain), np.zeros(PROBES)])
    bounds = ByteBounds(product.prepare(rows)[0], terms)
    for target in range(12):
        panels = product.prepare(rows[[target] * LANES])[0]
        own = terms[:, :1].repeat(LANES, axis=1)
        assert len(bounds.candidates(panels, own, whole[:, target].copy())[0]) == PROBES
        assert not len(bounds.candidates(panels, own, whole[:, target] + 0.15)[0])


@pytest.mark.skipif(REGISTER_BYTES < 32, reason="bytes are no faster on this processor")
def test_most_scores_are_skipped_unless_they_tie(rng):
    rows, product = unit_rows(rng.normal(size=(PROBES + TARGETS, 256))), cosine(256)
    search, floors = product.searcher(rows[:PROBES]), np.full(PROBES, 0.25, np.float32)
    spread = product.prepare(rows[PROBES:])
    assert np.isnan(searched(search, spread, floors)).mean() > 0.9
    assert not np.isnan(searched(search, spread, floors - 0.25)).any()
    # After such a block it rests for one, and then tries again.
    assert [np.isnan(searched(search, spread, floors)).any() for _ in range(2)] == [False, True]


@pytest.mark.parametrize("size", [1e-30, 1e-15, 1e12, 1e30])
@pytest.mark.parametrize("metric", [EUCLIDEAN, INNER_PRODUCT])
def test_rows_of_any_size_keep_their_best_scores(size, metric, rng):
    rows, comparator = rng.normal(size=(PROBES + 100, 64)) * size, RoundedRows(metric)
    prepared = comparator.prepare(rows[PROBES:])
    whole = comparator.compare(rows[:PROBES], prepared)
    floors = np.sort(whole)[:, -2]
    found, is_above = (
        searched(comparator.searcher(rows[:PROBES]), prepared, floors),
        whole > floors[:, None],
    )
    assert found[is_above].tobytes() == whole[is_above].tobytes()


@pytest.mark.parametrize("start", [0, 128, 256])
def test_a_match_in_any_run_survives_the_bounds_of_earlier_runs(start, rng):
    """Most rows vary in their first run alone, so that the bounds after it are tried."""
    vectors = rng.normal(size=(PROBES + TARGETS, 384)) / np.arange(1, 385) ** 0.5
    matches = rng.choice(TARGETS, 20, replace=False)
    vectors[:20, start : start + 128] = 3 * rng.normal(size=(20, 128))
    vectors[PROBES + matches, start : start + 128] = vectors[:20, start : start + 128]
    comparator = RoundedRows(COSINE)
    queries, prepared = vectors[:PROBES], comparator.prepare(vectors[PROBES:])
    whole = comparator.compare(queries, prepared)
    floors = np.full(PROBES, 0.9, np.float32)
    floors[:20] = np.nextafter(whole[np.arange(20), matches], -np.inf)
    found = searched(comparator.searcher(queries), prepared, floors)
    assert found[np.arange(20), matches].tobytes() == whole[np.arange(20), matches].tobytes()
    assert REGISTER_BYTES < 32 or np.isnan(found).mean() > 0.9
