"""Which lines of a score file compare the same two samples. There may be many millions."""

import numpy as np
import pandas as pd

from distlbp.arrays import Array

#: With up to so many possible pairs for each line, a place for each costs less than hashing.
_DENSE = 2
_ODD = np.uint64(0x9E3779B97F4A7C15)


def recurrences(rows: Array, columns: Array) -> Array | None:
    """How often each line's row and column have occurred before, or None if none recurs."""
    cells = _cells(rows, columns)
    cells.sort()
    if (cells[1:] != cells[:-1]).all():
        return None
    cells = _cells(rows, columns)
    return pd.Series(cells).groupby(cells, sort=False).cumcount().to_numpy()


def pairs_by_label(probes: Array, models: Array) -> Array:
    """An int32 for each line, equal where the two codes are the same in either order."""
    cells = _cells(np.minimum(probes, models), np.maximum(probes, models))
    if cells.max() >= min(_DENSE * len(cells), 2**31):
        cells = pd.factorize(cells)[0]
    return cells.astype(np.int32, copy=False)


def pairs_by_score(probes: Array, models: Array, scores: Array) -> Array:
    """Without labels, a set against itself shows by each score recurring with subjects swapped."""
    pairs, is_scored = np.arange(len(scores), dtype=np.int32), ~np.isnan(scores)
    halves = (probes < models) & is_scored, (probes > models) & is_scored
    if np.count_nonzero(halves[0]) != np.count_nonzero(halves[1]):
        return pairs
    cells = _cells(np.minimum(probes, models), np.maximum(probes, models))
    (forth, total), (back, other_total) = (_by_hash(pairs[h], cells, scores) for h in halves)
    if total != other_total:
        return pairs

    def unlike() -> Array:
        return np.flatnonzero((cells[forth] != cells[back]) | (scores[forth] != scores[back]))

    if len(places := unlike()):  # A few hashes collide.
        for lines in (forth, back):
            some = lines[places]
            lines[places] = some[np.lexsort((some, scores[some], cells[some]))]
        if len(unlike()):
            return pairs
    pairs[forth] = pairs[back] = np.minimum(forth, back)
    return pairs


def _by_hash(lines: Array, cells: Array, scores: Array) -> tuple[Array, int]:
    """The lines in the order of a hash of their cells and scores, and the sum of those hashes.

    Sorting integers that end in the lines' numbers is ten times faster than sorting by two keys.
    """
    hashes = (scores[lines] + 0).view(np.uint64)  # Adding 0 turns -0.0 into 0.0.
    hashes ^= hashes >> np.uint64(32)
    hashes *= _ODD
    hashes ^= cells[lines].astype(np.uint64)
    hashes *= _ODD
    total, low_bits = int(hashes.sum()), np.uint64(2 ** len(scores).bit_length() - 1)
    hashes &= ~low_bits
    hashes |= lines.view(np.uint32)
    hashes.sort()
    return (hashes & low_bits).astype(np.int32), total


def _cells(rows: Array, columns: Array) -> Array:
    width = int(columns.max()) + 1
    cells: Array = rows.astype(np.int32 if (int(rows.max()) + 1) * width < 2**31 else np.int64)
    cells *= width
    cells += columns
    return cells
