import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distlbp.learning.projection import Projection


@given(st.integers(1, 3000), st.integers(1, 20), st.integers(0, 100))
def test_close_to_the_float_product(inputs, outputs, seed):
    rng = np.random.default_rng(seed)
    mean, rows = rng.normal(size=inputs) + 5, rng.normal(size=(4, inputs)) + 5
    matrix = rng.normal(size=(inputs, outputs)) * 10 ** rng.uniform(-6, 6, outputs)
    errors = Projection.from_matrix(mean, matrix)(rows) - (rows - mean) @ matrix
    sizes = np.outer(np.linalg.norm(rows - mean, axis=1), np.linalg.norm(matrix, axis=0))
    assert (np.abs(errors) < 6e-4 * sizes).all()


def test_same_bits_in_any_batch_or_memory_order(rng):
    # Positive rows and columns are nearly parallel, so the sums come close to 2**24.
    projection = Projection.from_matrix(np.zeros(5000), 1 + rng.random((5000, 33)))
    rows = 1 + rng.random((70, 5000))
    together = projection(rows).tobytes()
    assert projection(np.asfortranarray(rows)).tobytes() == together
    assert np.concatenate([projection(row[None]) for row in rows]).tobytes() == together


def test_zero_rows_and_columns_give_zero():
    projection = Projection.from_matrix(np.ones(3), np.array([[1.0, 0], [2, 0], [3, 0]]))
    projected = projection(np.array([[1, 1, 1], [2, 1, 1]], np.uint8))
    np.testing.assert_allclose(projected, [[0, 0], [1, 0]], rtol=1e-3)


def test_round_trip_through_a_dataset(rng):
    projection = Projection.from_matrix(rng.random(9), rng.random((9, 4)))
    again = Projection.from_dataset(projection.to_dataset("first"), "first")
    np.testing.assert_equal(vars(again), vars(projection))
