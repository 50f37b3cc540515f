import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import additive_chi2_kernel, cosine_similarity

from distlbp import DistlbpError
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.histograms import MAX_COUNT
from distlbp.kernels.inner_product import InnerProduct, cosine, gain_for, integer_rows, unit_rows
from distlbp.kernels.stump_sum import (
    FIRST_PLANE,
    MAX_STUMPS,
    MAX_WEIGHT,
    StumpSum,
    weighted_sum_circuit,
)
from distlbp.kernels.window_stumps import WindowStumpSum, window_distances

shapes = given(
    st.sampled_from([1, 2, 3, 4, 7, 259]),
    st.integers(1, 140),
    st.integers(1, 150),
    st.integers(0, 99),
)


def scores(comparator, queries, targets):
    tile = comparator.compare(queries, comparator.prepare(targets))
    assert tile.dtype == np.float32
    return tile


def votes(near, weights):
    return (np.abs(weights) * (near == (weights > 0))).sum(axis=-1)


@shapes
def test_stump_sum_equals_the_definition(queries, targets, stumps, seed):
    rng = np.random.default_rng(seed)
    most = MAX_COUNT if seed % 2 else 6
    a, b = (rng.integers(0, most + 1, (rows, stumps)) for rows in (queries, targets))
    thresholds, weights = rng.integers(0, most + 1, stumps), rng.integers(-1023, 1024, stumps)
    found = scores(StumpSum(thresholds, weights), a.astype(np.uint16), b.astype(np.uint16))
    np.testing.assert_array_equal(found, votes(abs(a[:, None] - b) <= thresholds, weights))


@pytest.mark.parametrize("queries", [1, 256])
def test_the_largest_stump_sum_is_exact(queries):
    rows = np.zeros((queries, MAX_STUMPS), np.uint16)
    weights = np.r_[np.full(MAX_STUMPS - 1, MAX_WEIGHT), 2]
    assert int(scores(StumpSum(rows[0], weights), rows, rows[:1])[0, 0]) == weights.sum()


@given(st.lists(st.integers(0, MAX_WEIGHT) | st.integers(0, 3), min_size=1), st.integers(1, 40))
def test_the_circuit_adds_the_weights_of_the_bits_that_are_set(weights, stage):
    circuit, rng = weighted_sum_circuit(weights, stage), np.random.default_rng(0)
    bits, digits = rng.random((len(weights), 8)) < np.linspace(0, 1, 8), circuit.planes.shape[1]
    wires, sums = np.zeros((circuit.wires, 8), int), np.zeros((digits, 8), int)
    for number, planes in enumerate(circuit.planes):
        inputs = np.r_[sums, bits[number * stage :][:stage]]
        wires[FIRST_PLANE:][: len(inputs)] = inputs
        for *taken, low, carry in circuit.adders[slice(*circuit.stages[number : number + 2])]:
            wires[carry], wires[low] = divmod(wires[taken].sum(axis=0), 2)
        sums = wires[planes]
    np.testing.assert_array_equal(2 ** np.arange(digits) @ sums, weights @ bits)


@pytest.mark.parametrize("kind", range(3))
def test_thousands_of_queries_score_as_each_does_alone(kind, rng):
    """They go through tables, in several blocks. Some counts are alike, and some all differ."""
    comparator, rows = comparators(rng)[kind]
    queries = rows[rng.integers(len(rows), size=2400)]
    queries[::2, 3], queries[:, 70] = rng.integers(MAX_COUNT, size=1200), np.arange(2400)
    first, second = np.arange(2400), rng.integers(40, size=2400)
    found = scores(comparator, queries, rows[:40])[first, second]
    assert found.tobytes() == comparator.pairs(queries[first], rows[second]).tobytes()


@shapes
def test_chi_square_equals_the_definition_and_scikit_learn(queries, targets, bins, seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.poisson(0.7, (rows, bins)) * (1, 2000)[seed % 2] for rows in (queries, targets))
    weights = rng.choice([0.001, 1, 4, 1000], bins)
    found = scores(ChiSquare(weights), a.astype(np.uint16), b.astype(np.uint16))
    terms = (a[:, None] - b) ** 2 / np.maximum(a[:, None] + b, 1)
    np.testing.assert_allclose(found, -terms @ weights, rtol=1e-5)
    np.testing.assert_allclose(found, additive_chi2_kernel(a * weights, b * weights), rtol=1e-5)


@pytest.mark.parametrize("sides", [(7, 11), (130, 70)])
def test_window_stumps_equal_the_definition(sides, rng):
    a, b = (rng.poisson(3, (rows, 17, 64)) for rows in sides)
    for side in (a, b):
        side[..., 59:] = 0
        side[::3, 1:3] *= 40  # Distances beyond 16 bits,
        side[::4, 3, 0] = 5000  # and single terms.
    distances = (16 * (a[:, None] - b) ** 2 // np.maximum(a[:, None] + b, 1)).sum(axis=-1)
    windows, weights = np.arange(40) % 17, rng.integers(-1023, 1024, 40)
    limits = rng.choice(distances[..., 0].ravel(), 40)
    limits[1:4] = distances[0, 1, 1], 2**16 - 2, 50_000
    assert limits[1] > 2**16
    rows = [side.reshape(len(side), -1).astype(np.uint16) for side in (a, b)]
    found = scores(WindowStumpSum(windows, limits, weights), *rows)
    np.testing.assert_array_equal(found, votes(distances[..., windows] <= limits, weights))
    pairs, units = np.c_[np.arange(7), len(a) + np.arange(7)], np.arange(3, 20)
    listed = window_distances(np.concatenate([a, b]), pairs, units)
    np.testing.assert_array_equal(listed, distances[range(7), range(7)] // units)


def test_inner_products_are_close_to_real_ones(rng):
    vectors, offsets = rng.normal(size=(20, 500)), rng.normal(0, 100, 20)
    rows = unit_rows(vectors)
    np.testing.assert_allclose(
        scores(cosine(500), rows, rows), cosine_similarity(vectors), atol=1e-3
    )
    gain = gain_for(np.linalg.norm(vectors, axis=1).max(), 500)
    rows = integer_rows(vectors, gain, offsets)
    expected = vectors @ vectors.T + offsets[:, None] + offsets
    np.testing.assert_allclose(scores(InnerProduct(gain), rows, rows), expected, atol=0.3)


def comparators(rng):
    counts = rng.poisson(3, (150, 192)).astype(np.uint16)
    weights = rng.integers(-1023, 1024, 192)
    vectors = integer_rows(rng.normal(size=(150, 300)), 1000, rng.normal(0, 30, 150))
    return [
        (StumpSum(rng.integers(0, 3, 192), weights), counts),
        (ChiSquare(rng.uniform(0.5, 4, 192)), counts),
        (WindowStumpSum(rng.integers(0, 3, 192), rng.integers(800, 1200, 192), weights), counts),
        (InnerProduct(1000), vectors),
    ]


@pytest.mark.parametrize("kind", range(4))
def test_a_score_depends_on_its_two_rows_alone(kind, rng):
    comparator, rows = comparators(rng)[kind]
    whole = scores(comparator, rows, rows)
    assert whole.tobytes() == whole.T.tobytes()
    for queries, targets in [(slice(5, 6), slice(None)), (slice(1, 8), slice(131, 134))]:
        part = scores(comparator, rows[queries], rows[targets])
        assert part.tobytes() == whole[queries, targets].tobytes()


@pytest.mark.parametrize("kind", range(4))
def test_listed_pairs_score_as_in_a_tile(kind, rng):
    comparator, rows = comparators(rng)[kind]
    first, second = rng.integers(len(rows), size=(2, 300))
    listed = comparator.pairs(rows[first], rows[second])
    assert listed.tobytes() == scores(comparator, rows, rows)[first, second].tobytes()


@pytest.mark.parametrize("rows", [np.full((2, 4), 0.25), np.full((2, 4), -1), np.ones((2, 5), int)])
def test_chi_square_refuses_rows_that_are_not_its_counts(rows):
    comparator = ChiSquare(np.ones(4))
    with pytest.raises(DistlbpError, match="4 whole counts"):
        comparator.prepare(rows)
    with pytest.raises(DistlbpError, match="4 whole counts"):
        comparator.compare(rows, comparator.prepare(np.ones((2, 4), int)))
