"""Count the scores of a tile, by label.

Every kernel takes `bits`, the int32 view of a C-ordered float32 tile, and `labels`, uint8 of the
same shape. Scores are compared as *keys*: int32 values in the order of the floats, with one key
for both zeros and the highest for NaN. The casts keep the arithmetic in 32-bit vector lanes, and
unsigned indices spare numba's test for negative ones.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.jit import inline, kernel

IGNORED, IMPOSTOR, GENUINE = 0, 1, 2

NO_KEY = -(2**31)
NAN_KEY = 2**31 - 1
INFINITE_KEY = 0x7F800000

#: A coarse bin holds the keys that differ only in this many low bits.
LOW_BITS = 16
COARSE_BINS = 1 << (32 - LOW_BITS)
#: Neighbouring cells use separate counters, or each would wait for the last one's store.
LANES = 4


def keys_of(scores: Array) -> Array:
    """The int32 keys of float32 scores that are not NaN."""
    bits = scores.view(np.int32)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def scores_of(keys: Array) -> Array:
    """The float32 scores of integer keys. Keys beyond an infinity give that infinity."""
    magnitude = np.minimum(np.abs(keys.astype(np.int64)), INFINITE_KEY).astype(np.int32)
    return np.where(keys < 0, -magnitude.view(np.float32), magnitude.view(np.float32))


@inline
def key_of(bits: Any) -> Any:
    magnitude = np.int32(bits & 0x7FFFFFFF)
    key = np.int32(-magnitude) if bits < 0 else magnitude
    return np.int32(NAN_KEY) if magnitude > INFINITE_KEY else key


@inline
def _unsigned_key(bits: Any) -> Any:
    return np.uint32(key_of(bits) - NO_KEY)


@kernel
def label_by_subject(query: Array, target: Array, labels: Array) -> None:
    """Fill `labels` (rows, columns) from the int32 subject codes of the rows and the columns."""
    for row in range(len(query)):
        line, subject = labels[row], query[row]
        for column in range(len(target)):
            line[column] = GENUINE if target[column] == subject else IMPOSTOR


@kernel
def ignore_cells(rows: Array, starts: Array, stops: Array, columns: Array, labels: Array) -> None:
    """In each ``rows[k]`` of `labels`, ignore ``columns[starts[k]:stops[k]]``. All int64."""
    for k in range(len(rows)):
        for position in range(starts[k], stops[k]):
            labels[rows[k], columns[position]] = IGNORED


@kernel
def count_coarse(bits: Array, labels: Array, weight: int, counts: Array) -> int:
    """Add `weight` per cell to `counts`: int64, (label, coarse bin, lane) flattened.

    Returns the bitwise or of the keys, which shows low bits that no score uses.
    """
    rows, columns = bits.shape
    places = np.empty(columns, np.uint32)
    used = np.uint32(0)
    for row in range(rows):
        line, kinds = bits[row], labels[row]
        for column in range(columns):
            key = _unsigned_key(line[column])
            used = np.uint32(used | key)
            coarse = np.uint32(kinds[column] * COARSE_BINS + np.uint32(key >> LOW_BITS))
            places[column] = coarse * LANES + (column & (LANES - 1))
        for column in range(columns):
            counts[places[column]] += weight
    return int(used)


@kernel
def count_fine(
    bits: Array, labels: Array, weight: int, bases: Array, shifts: Array, counts: Array
) -> None:
    """Add `weight` per cell to `counts`: int64, (label, fine bin) flattened.

    With ``u = key - NO_KEY`` in coarse bin ``c``, the fine bin is ``bases[c] + (u >> shifts[c])``
    modulo 2**32. `bases` is uint32 and `shifts` uint8.
    """
    rows, columns = bits.shape
    per_label = np.uint32(len(counts) // 3)
    keys = np.empty(columns, np.uint32)
    starts = np.empty(columns, np.uint32)
    for row in range(rows):
        line, kinds = bits[row], labels[row]
        for column in range(columns):
            keys[column] = _unsigned_key(line[column])
            starts[column] = kinds[column] * per_label
        for column in range(columns):
            key = keys[column]
            coarse = np.uint32(key >> LOW_BITS)
            counts[np.uint32(starts[column] + bases[coarse] + (key >> shifts[coarse]))] += weight


@kernel
def row_extremes(bits: Array, labels: Array, out: Array) -> None:
    """Fill `out`, int32 (3, rows), with keys; NO_KEY where a row has no such cell.

    They are the highest impostor key, the highest genuine key and minus the lowest genuine key.
    """
    none = np.int32(NO_KEY)
    for row in range(bits.shape[0]):
        line, kinds = bits[row], labels[row]
        impostor = genuine = negated = none
        for column in range(len(line)):
            key, kind = key_of(line[column]), kinds[column]
            impostor = max(impostor, key if kind == IMPOSTOR else none)
            genuine = max(genuine, key if kind == GENUINE else none)
            negated = max(negated, np.int32(-key) if kind == GENUINE else none)
        out[0, row], out[1, row], out[2, row] = impostor, genuine, negated


@kernel
def count_accepted(
    bits: Array, labels: Array, thresholds: Array, by_row: Array, by_column: Array
) -> None:
    """Count the cells at or above each of the ascending int32 `thresholds`, all above NO_KEY.

    `by_row` and `by_column` are zeroed int32 arrays (impostor or genuine, thresholds, length).
    """
    rows, columns = bits.shape
    none = np.int32(NO_KEY)
    keys = np.empty(columns, np.int32)
    for row in range(rows):
        line, kinds = bits[row], labels[row]
        for side in range(2):
            wanted = np.uint8(IMPOSTOR + side)
            highest = none
            for column in range(columns):
                key = key_of(line[column])
                key = key if kinds[column] == wanted else none
                keys[column] = key
                highest = max(highest, key)
            for level in range(len(thresholds)):
                threshold, totals = thresholds[level], by_column[side, level]
                if threshold > highest:
                    break
                total = np.int32(0)
                for column in range(columns):
                    accepted = np.int32(keys[column] >= threshold)
                    totals[column] += accepted
                    total = np.int32(total + accepted)
                by_row[side, level, row] = total


@kernel
def list_rivals(
    bits: Array, labels: Array, floors: Array, subjects: Array, seen: Array, rivals: Array
) -> None:
    """List, for each row, the distinct subjects with an impostor key of ``floors[row]`` or more.

    `floors` (rows,) and the `subjects` of the columns are int32. `seen` is int32 scratch with an
    entry per subject and `rivals` int32 (rows, most); both arrive filled with -1. A row's list
    stops when it is full.
    """
    for row in range(bits.shape[0]):
        line, kinds, floor = bits[row], labels[row], floors[row]
        found = 0
        for first in range(0, len(line), 128):
            part = line[first : first + 128]
            highest = np.int32(NO_KEY)
            for column in range(len(part)):
                highest = max(highest, key_of(part[column]))
            if highest < floor or found == rivals.shape[1]:
                continue
            for column in range(first, first + len(part)):
                if key_of(line[column]) >= floor and kinds[column] == IMPOSTOR:
                    subject = subjects[column]
                    if seen[subject] != row and found < rivals.shape[1]:
                        seen[subject] = row
                        rivals[row, found] = subject
                        found += 1
