"""Which lines of a score file compare the same two samples. There may be many millions."""

import numpy as np
import pandas as pd

from distlbp.arrays import Array

#: With up to so many possible pairs for each line, a place for each costs less than hashing.
_DENSE = 2
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def recurrences(rows: Array, columns: Array) -> Array | None:
    """How often each line's row and column have occurred before, or None if none recurs."""
    cells = _cell_numbers(rows, columns)
    cells.sort()
    if (cells[1:] != cells[:-1]).all():
        return None
    cells = _cell_numbers(rows, columns)
    return pd.Series(cells).groupby(cells, sort=False).cumcount().to_numpy()


def pairs_by_label(probes: Array, models: Array) -> Array:
    """An int32 for each line, equal where the two codes are the same in either order."""
    cells = _cell_numbers(np.minimum(probes, models), np.maximum(probes, models))
    if cells.max() >= min(_DENSE * len(cells), 2**31):
        cells = pd.factorize(cells)[0]
    return cells.astype(np.int32, copy=False)


def pairs_by_score(probes: Array, models: Array, scores: Array) -> Array:
    """As `pairs_by_label`, from the codes of the subjects, for samples without labels.

    The lines are a set against itself if each impostor score recurs with the subjects swapped.
    Otherwise every line is a pair of its own.
    """
    pairs = np.arange(len(scores), dtype=np.int32)
    is_scored = ~np.isnan(scores)
    is_upper = (probes < models) & is_scored
    is_lower = (probes > models) & is_scored
    if np.count_nonzero(is_upper) != np.count_nonzero(is_lower):
        return pairs
    cells = _cell_numbers(np.minimum(probes, models), np.maximum(probes, models))
    upper, upper_sum = _sort_by_hash(pairs[is_upper], cells, scores)
    lower, lower_sum = _sort_by_hash(pairs[is_lower], cells, scores)
    if upper_sum != lower_sum:
        return pairs

    def mismatches() -> Array:
        return np.flatnonzero((cells[upper] != cells[lower]) | (scores[upper] != scores[lower]))

    places = mismatches()
    if len(places):  # A few hashes collide.
        for lines in (upper, lower):
            some = lines[places]
            lines[places] = some[np.lexsort((some, scores[some], cells[some]))]
        if len(mismatches()):
            return pairs
    pairs[upper] = pairs[lower] = np.minimum(upper, lower)
    return pairs


def _sort_by_hash(lines: Array, cells: Array, scores: Array) -> tuple[Array, int]:
    """The lines in the order of a hash of their cells and scores, and the sum of those hashes.

    Sorting integers that end in the lines' numbers is ten times faster than sorting by two keys.
    """
    hashes = (scores[lines] + 0).view(np.uint64)  # Adding 0 turns -0.0 into 0.0.
    hashes ^= hashes >> np.uint64(32)
    hashes *= _HASH_FACTOR
    hashes ^= cells[lines].astype(np.uint64)
    hashes *= _HASH_FACTOR
    total = int(hashes.sum())
    low_bits = np.uint64(2 ** len(scores).bit_length() - 1)
    hashes &= ~low_bits
    hashes |= lines.view(np.uint32)
    hashes.sort()
    return (hashes & low_bits).astype(np.int32), total


def _cell_numbers(rows: Array, columns: Array) -> Array:
    """One number for each row and column."""
    width = int(columns.max()) + 1
    cells: Array = rows.astype(np.int32 if (int(rows.max()) + 1) * width < 2**31 else np.int64)
    cells *= width
    cells += columns
    return cells
