import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from distlbp.kernels import counting
from distlbp.kernels.counting import BIN_WIDTH, BINS, GENUINE, IMPOSTOR, NO_KEY


@pytest.fixture(params=[(1, 1), (13, 7), (35, 1301)])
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


def test_count_bins(tile, rng):
    bits, labels, keys = tile
    bins, low_bits = np.divmod(keys.astype(np.int64) - NO_KEY, BIN_WIDTH)
    split = np.unique(bins)[2::7].copy()
    levels = np.searchsorted(split, np.arange(BINS), "right").astype(np.uint16)
    row_lots, column_lots = (rng.integers(5, size=n, dtype=np.int32) for n in bits.shape)
    shapes = (3, BINS), (2, len(split) * BIN_WIDTH), (2, 1 + len(split), 5)
    found, expected = ([np.zeros(shape, np.int64) for shape in shapes] for _ in range(2))
    counting.count_bins(bits, labels, 2, row_lots, column_lots, split, levels, *found)

    for row, column in np.argwhere(labels):
        label, number = labels[row, column], bins[row, column]
        level = int(levels[number])
        expected[0][label, number] += 2
        if number in split:
            expected[1][label - 1, (level - 1) * BIN_WIDTH + low_bits[row, column]] += 2
        for lot in row_lots[row], column_lots[column]:
            expected[2][label - 1, list({level, 0} if label == IMPOSTOR else {level}), lot] += 2
    found[0][0] = 0
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("label", [IMPOSTOR, GENUINE])
def test_list_cells(tile, label):
    bits, labels, keys = tile
    low, high = (int(key) for key in np.quantile(keys, [0.9, 0.97], method="lower"))
    positions = np.empty(bits.size, np.int64)
    found = counting.list_cells(bits, labels, label, low, high, positions)
    expected = np.flatnonzero((labels == label) & (keys >= low) & (keys <= high))
    np.testing.assert_array_equal(positions[:found], expected)


def test_best_by_row(tile):
    bits, labels, keys = tile
    out = np.empty((2, len(bits)), np.int32)
    counting.best_by_row(bits, labels, out)
    expected = [keys.max(axis=1, where=labels == k, initial=NO_KEY) for k in (IMPOSTOR, GENUINE)]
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


def test_keep_rivals(tile, rng):
    bits, labels, keys = tile
    floors, subjects = keys[:, 0].copy(), rng.integers(30, size=bits.shape[1], dtype=np.int32)
    rivals, best = (np.full((len(bits), 10), blank, np.int32) for blank in (-1, NO_KEY))
    counting.keep_rivals(bits, labels, floors, subjects, rivals, best)
    for row, beats in enumerate((keys >= floors[:, None]) & (labels == IMPOSTOR)):
        expected = {s: keys[row, beats & (subjects == s)].max() for s in set(subjects[beats])}
        found = {s: key for s, key in zip(rivals[row], best[row], strict=True) if s >= 0}
        assert found.items() <= expected.items()
        assert sorted(found.values()) == sorted(expected.values())[-10:]
