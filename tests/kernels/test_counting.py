import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from distlbp.kernels import counting
from distlbp.kernels.counting import COARSE_BINS, GENUINE, IMPOSTOR, LANES, NO_KEY


@pytest.fixture(params=[(1, 1), (13, 7), (135, 301)])
def tile(request, rng):
    """Bits, labels and keys, with ties, both zeros and both infinities."""
    values = np.append(rng.normal(size=40), [0, -0.0, np.inf, -np.inf]).astype(np.float32)
    scores = rng.choice(values, request.param)
    bits = scores.view(np.int32)
    bits.flags.writeable = False
    return bits, rng.integers(3, size=bits.shape, dtype=np.uint8), counting.keys_of(scores)


@given(arrays(np.float32, 8, elements=st.floats(width=32, allow_nan=False)))
def test_keys_keep_order_and_value(scores):
    keys = counting.keys_of(scores)
    np.testing.assert_array_equal(keys[:, None] < keys, scores[:, None] < scores)
    np.testing.assert_array_equal(counting.scores_of(keys), scores)


def test_count_coarse(tile):
    bits, labels, keys = tile
    unsigned = keys.astype(np.int64) - NO_KEY
    counts, expected = np.zeros((3, COARSE_BINS, LANES), np.int64), np.zeros((3, COARSE_BINS))
    used = counting.count_coarse(bits, labels, 2, counts.ravel())
    np.add.at(expected, (labels, unsigned >> 16), 2)
    np.testing.assert_array_equal(counts.sum(axis=2), expected)
    assert used == np.bitwise_or.reduce(unsigned, axis=None)


def test_count_fine(tile, rng):
    bits, labels, keys = tile
    unsigned = keys.astype(np.int64) - NO_KEY
    shifts = rng.integers(14, 17, COARSE_BINS)
    coarse = np.arange(COARSE_BINS)
    bases = 4 * coarse - (coarse << (16 - shifts))
    counts, expected = np.zeros((2, 3, 4 * COARSE_BINS), np.int64)
    counting.count_fine(bits, labels, 1, bases.astype("u4"), shifts.astype("u1"), counts.ravel())
    high, low = np.divmod(unsigned, 1 << 16)
    np.add.at(expected, (labels, 4 * high + (low >> shifts[high])), 1)
    np.testing.assert_array_equal(counts, expected)


def test_row_extremes(tile):
    bits, labels, keys = tile
    out = np.empty((3, len(bits)), np.int32)
    counting.row_extremes(bits, labels, out)
    wanted = [(keys, IMPOSTOR), (keys, GENUINE), (-keys, GENUINE)]
    expected = [x.max(axis=1, where=labels == label, initial=NO_KEY) for x, label in wanted]
    np.testing.assert_array_equal(out, expected)


def test_count_accepted(tile):
    bits, labels, keys = tile
    thresholds = np.unique(keys)[::5].copy()
    by_row, by_column = (np.zeros((2, len(thresholds), n), np.int32) for n in bits.shape)
    counting.count_accepted(bits, labels, thresholds, by_row, by_column)
    accepted = keys >= thresholds[:, None, None]
    expected = np.stack([accepted & (labels == IMPOSTOR), accepted & (labels == GENUINE)])
    np.testing.assert_array_equal(by_row, expected.sum(axis=3))
    np.testing.assert_array_equal(by_column, expected.sum(axis=2))


def test_list_rivals(tile, rng):
    bits, labels, keys = tile
    floors, subjects = keys[:, 0].copy(), rng.integers(30, size=bits.shape[1], dtype=np.int32)
    rivals = np.full((len(bits), 10), -1, np.int32)
    counting.list_rivals(bits, labels, floors, subjects, np.full(30, -1, np.int32), rivals)
    for found, beats in zip(rivals, (keys >= floors[:, None]) & (labels == IMPOSTOR), strict=True):
        assert found[found >= 0].tolist() == list(dict.fromkeys(subjects[beats]))[:10]
