"""Count the scores of a tile, and find its highest ones, by label and by class.

The kernels take `bits`, the int32 view of a C-ordered float32 tile, and `labels`, uint8 of the
same shape, which marks each cell `IGNORED`, `IMPOSTOR` or `GENUINE`. Scores are compared as *keys*:
int32 values in the order of the floats, with one key for both zeros and the highest for NaN.

The many casts keep the arithmetic in 32-bit vector lanes, where numba would widen it to 64 bits.
Unsigned indices skip numba's test for negative ones. A row is often walked twice, so that the first
loop vectorises and only the second has to scatter.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.jit import inline, kernel

IGNORED, IMPOSTOR, GENUINE = range(3)

#: Below the key of every score.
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
    """The key of one score, from its bits."""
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
        line = labels[row]
        subject = query[row]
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
    """Histogram the keys: add `weight` per cell to int64 `counts`, (label, bin, lane) flattened.

    Returns the bitwise or of the keys, which shows the low bits that no score uses.
    """
    rows, columns = bits.shape
    places = np.empty(columns, np.uint32)
    used = np.uint32(0)
    for row in range(rows):
        row_bits = bits[row]
        row_labels = labels[row]
        for column in range(columns):
            key = _unsigned_key(row_bits[column])
            used = np.uint32(used | key)
            coarse = np.uint32(row_labels[column] * COARSE_BINS + np.uint32(key >> LOW_BITS))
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
        row_bits = bits[row]
        row_labels = labels[row]
        for column in range(columns):
            keys[column] = _unsigned_key(row_bits[column])
            starts[column] = row_labels[column] * per_label
        for column in range(columns):
            key = keys[column]
            coarse = np.uint32(key >> LOW_BITS)
            counts[np.uint32(starts[column] + bases[coarse] + (key >> shifts[coarse]))] += weight


@kernel
def row_extremes(bits: Array, labels: Array, out: Array) -> None:
    """Fill `out`, int32 (3, rows), with keys; NO_KEY where a row has no such cell.

    They are the highest impostor key, the highest genuine key and minus the lowest genuine key.
    """
    no_key = np.int32(NO_KEY)
    for row in range(bits.shape[0]):
        row_bits = bits[row]
        row_labels = labels[row]
        impostor = genuine = negated = no_key
        for column in range(len(row_bits)):
            key = key_of(row_bits[column])
            label = row_labels[column]
            impostor = max(impostor, key if label == IMPOSTOR else no_key)
            genuine = max(genuine, key if label == GENUINE else no_key)
            negated = max(negated, np.int32(-key) if label == GENUINE else no_key)
        out[0, row] = impostor
        out[1, row] = genuine
        out[2, row] = negated


@kernel
def count_accepted(
    bits: Array, labels: Array, thresholds: Array, by_row: Array, by_column: Array
) -> None:
    """Count the cells at or above each of the ascending int32 `thresholds`, all above NO_KEY.

    `by_row` and `by_column` are zeroed int32 arrays (impostor or genuine, thresholds, length).
    """
    rows, columns = bits.shape
    no_key = np.int32(NO_KEY)
    keys = np.empty(columns, np.int32)
    for row in range(rows):
        row_bits = bits[row]
        row_labels = labels[row]
        for side in range(2):
            wanted = np.uint8(IMPOSTOR + side)
            highest = no_key
            for column in range(columns):
                key = key_of(row_bits[column])
                key = key if row_labels[column] == wanted else no_key
                keys[column] = key
                highest = max(highest, key)
            for level in range(len(thresholds)):
                threshold = thresholds[level]
                totals = by_column[side, level]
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
        row_bits = bits[row]
        row_labels = labels[row]
        floor = floors[row]
        found = 0
        # Few cells reach the floor, so a vectorised maximum first rules out 128 at a time.
        for first in range(0, len(row_bits), 128):
            part = row_bits[first : first + 128]
            highest = np.int32(NO_KEY)
            for column in range(len(part)):
                highest = max(highest, key_of(part[column]))
            if highest < floor or found == rivals.shape[1]:
                continue
            for column in range(first, first + len(part)):
                if key_of(row_bits[column]) >= floor and row_labels[column] == IMPOSTOR:
                    subject = subjects[column]
                    if seen[subject] != row and found < rivals.shape[1]:
                        seen[subject] = row
                        rivals[row, found] = subject
                        found += 1


@kernel
def count_by_class(
    bits: Array,
    labels: Array,
    threshold: int,
    row_classes: Array,
    column_classes: Array,
    by_row: Array,
    by_column: Array,
) -> None:
    """Make four counts by class: impostors, accepted impostors, genuines, accepted genuines.

    Parameters
    ----------
    threshold : the lowest key that is accepted
    row_classes, column_classes : int32, such as the demographic group of each row and column
    by_row : int32 (2, 4, rows); gets each row's counts over all columns, and over those of its
        class
    by_column : int32 (row classes, 4, columns), zeroed; gets each column's counts by the rows'
        class
    """
    threshold_key = np.int32(threshold)
    flags = np.empty(bits.shape[1], np.int32)
    for row in range(bits.shape[0]):
        row_bits = bits[row]
        row_labels = labels[row]
        row_class = row_classes[row]
        for column in range(len(row_bits)):
            # Bits 0 and 1 are the label, and bits 2 and 3 the label again if it is accepted.
            label = np.int32(row_labels[column])
            is_accepted = key_of(row_bits[column]) >= threshold_key
            flags[column] = label | (label << 2) if is_accepted else label
        for count in range(4):
            totals = by_column[row_class, count]
            # The four counts are of bits 0, 2, 1 and 3.
            shift = np.int32(count // 2 + count % 2 * 2)
            overall = within = np.int32(0)
            for column in range(len(row_bits)):
                flag = np.int32(np.int32(flags[column] >> shift) & 1)
                totals[column] += flag
                overall = np.int32(overall + flag)
                within = np.int32(
                    within + (flag if column_classes[column] == row_class else np.int32(0))
                )
            by_row[0, count, row] = overall
            by_row[1, count, row] = within


@kernel
def best_by_class(bits: Array, labels: Array, classes: Array, best: Array) -> None:
    """Raise `best`, int32 (rows, classes + 1), to each class's highest impostor key in a row.

    `classes` is int32 (columns,). The last entry takes the highest genuine key.
    """
    for row in range(bits.shape[0]):
        row_bits = bits[row]
        row_labels = labels[row]
        highest = best[row]
        for column in range(len(row_bits)):
            is_genuine = row_labels[column] == GENUINE
            place = np.uint32(len(highest) - 1 if is_genuine else classes[column])
            key = key_of(row_bits[column])
            if key > highest[place] and row_labels[column] != IGNORED:
                highest[place] = key


@kernel
def best_by_row_class(bits: Array, labels: Array, classes: Array, best: Array) -> None:
    """As `best_by_class` of the transposed tile, with `best` as (classes + 1, columns)."""
    no_key = np.int32(NO_KEY)
    for row in range(bits.shape[0]):
        row_bits = bits[row]
        row_labels = labels[row]
        impostor = best[classes[row]]
        genuine = best[-1]
        for column in range(len(row_bits)):
            key = key_of(row_bits[column])
            label = row_labels[column]
            impostor[column] = max(impostor[column], key if label == IMPOSTOR else no_key)
            genuine[column] = max(genuine[column], key if label == GENUINE else no_key)


@kernel
def nearest_neighbours(bits: Array, labels: Array, by_row: Array, by_column: Array) -> None:
    """Find the best impostor and the best genuine score of each row and each column.

    The outputs are int32 (3, rows) and (3, columns), and arrive filled with NO_KEY. They get the
    highest impostor key, the index where it first occurs, and the highest genuine key. `by_column`
    may have no columns, which skips that side.
    """
    no_key = np.int32(NO_KEY)
    columns = bits.shape[1]
    impostor_keys = np.empty(columns, np.int32)
    genuine_keys = np.empty(columns, np.int32)
    highest = by_column[0]
    places = by_column[1]
    highest_genuine = by_column[2]
    for row in range(bits.shape[0]):
        row_bits = bits[row]
        row_labels = labels[row]
        best_impostor = best_genuine = no_key
        for column in range(columns):
            key = key_of(row_bits[column])
            label = row_labels[column]
            impostor_key = key if label == IMPOSTOR else no_key
            genuine_key = key if label == GENUINE else no_key
            impostor_keys[column] = impostor_key
            genuine_keys[column] = genuine_key
            best_impostor = max(best_impostor, impostor_key)
            best_genuine = max(best_genuine, genuine_key)
        # A minimum over all columns vectorises; a search that stops early would not.
        first = end = np.int32(columns)
        for column in range(columns):
            first = min(first, np.int32(column) if impostor_keys[column] == best_impostor else end)
        by_row[0, row] = best_impostor
        by_row[1, row] = first
        by_row[2, row] = best_genuine
        this_row = np.int32(row)
        for column in range(len(highest)):
            before = highest[column]
            place = places[column]
            places[column] = this_row if impostor_keys[column] > before else place
            highest[column] = max(before, impostor_keys[column])
        for column in range(len(highest)):
            highest_genuine[column] = max(highest_genuine[column], genuine_keys[column])
