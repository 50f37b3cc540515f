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
from distlbp.kernels.simd import all_lanes, convert, item, load, put, splat

IGNORED, IMPOSTOR, GENUINE = range(3)

#: Below the key of every score.
NO_KEY = -(2**31)
NAN_KEY = 2**31 - 1
INFINITE_KEY = 0x7F800000

#: A bin holds the keys that differ only in this many low bits.
LOW_BITS = 14
BIN_WIDTH = 1 << LOW_BITS
BINS = 1 << (32 - LOW_BITS)

#: So many cells of a row are counted at once, so that their scratch arrays stay in the L1 cache.
_RUN_CELLS = 1024
#: Where few cells are wanted, a vectorised test first rules out so many at a time.
_TESTED_CELLS = 64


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
def count_bins(
    bits: Array,
    labels: Array,
    weight: int,
    row_lots: Array,
    column_lots: Array,
    split: Array,
    levels: Array,
    by_bin: Array,
    by_key: Array,
    by_level: Array,
) -> None:
    """Add `weight` for each cell to three int64 histograms.

    Parameters
    ----------
    row_lots, column_lots : int32; both empty if `by_level` has no lots
    split : int64, ascending: the bins in which each key is counted
    levels : uint16 (`BINS`,): for each bin, how many split bins lie at or below it
    by_bin : (label, `BINS`), where a key's bin is ``(key - NO_KEY) >> LOW_BITS``. Only the counts
        of impostor and genuine cells mean anything.
    by_key : (impostor or genuine, split bins × `BIN_WIDTH`)
    by_level : (impostor or genuine, 1 + split bins, lots). A cell counts for its row's lot and for
        its column's. Level 0 of the impostors gets them all, whatever their own level.
    """
    rows, columns = bits.shape
    lots = by_level.shape[2]
    # The genuine bins follow those of the impostors, so one comparison picks from both.
    first_picked = np.uint32(IMPOSTOR * BINS + (split[0] if len(split) else BINS))
    places = np.empty(_RUN_CELLS, np.uint32)
    picked = np.empty(_RUN_CELLS + 1, np.uint32)
    column_impostors = np.zeros(len(column_lots), np.int32)
    for row in range(rows):
        row_lot = row_lots[row] if lots else 0
        for first in range(0, columns, _RUN_CELLS):
            length = min(_RUN_CELLS, columns - first)
            origin = row * columns + first
            for k in range(length):
                label = item(labels, origin + k)
                bin_number = np.uint32(_unsigned_key(item(bits, origin + k)) >> LOW_BITS)
                place = np.uint32(label * BINS + bin_number)
                # Ignored cells take turns among a few counters, so that none waits for another.
                put(places, k, np.uint32(k & 15) if label == IGNORED else place)

            # A branch here would often be mispredicted, so every cell is written and few are kept.
            found = 0
            for k in range(length):
                place = item(places, k)
                put(by_bin, place, item(by_bin, place) + weight)
                put(picked, found, k)
                found += place >= first_picked

            # Likewise, the picked cells that lie in a split bin are moved to the front.
            in_split = 0
            for position in range(found):
                k = item(picked, position)
                place = item(places, k)
                bin_number = place % BINS
                level = item(levels, bin_number)
                put(picked, in_split, k)
                in_split += level != item(levels, bin_number - 1)
                if lots:
                    start = ((place // BINS - IMPOSTOR) * by_level.shape[1] + level) * lots
                    at = start + row_lot
                    put(by_level, at, item(by_level, at) + weight)
                    at = start + item(column_lots, first + k)
                    put(by_level, at, item(by_level, at) + weight)

            for position in range(in_split):
                k = item(picked, position)
                place = item(places, k)
                slot = (place // BINS - IMPOSTOR) * len(split) + item(levels, place % BINS) - 1
                at = slot * BIN_WIDTH + _unsigned_key(item(bits, origin + k)) % BIN_WIDTH
                put(by_key, at, item(by_key, at) + weight)

        if lots:
            row_impostors = np.int32(0)
            for column in range(columns):
                is_impostor = np.int32(item(labels, row * columns + column) == IMPOSTOR)
                put(column_impostors, column, item(column_impostors, column) + is_impostor)
                row_impostors = np.int32(row_impostors + is_impostor)
            by_level[0, 0, row_lot] += weight * row_impostors
    for column in range(len(column_lots)):
        by_level[0, 0, column_lots[column]] += weight * column_impostors[column]


@kernel
def list_cells(
    bits: Array, labels: Array, label: int, lowest: int, highest: int, positions: Array
) -> int:
    """List the flat positions of the cells with this label and a key from `lowest` to `highest`.

    `positions` is int64 with room for every cell. Returns how many there are.
    """
    wanted = np.uint8(label)
    low = np.int32(lowest)
    high = np.int32(highest)
    found = 0
    for first in range(0, bits.size, _TESTED_CELLS):
        is_whole = first + _TESTED_CELLS <= bits.size
        if is_whole and (not _has_label(labels, first, wanted) or _highest_key(bits, first) < low):
            continue
        for position in range(first, min(first + _TESTED_CELLS, bits.size)):
            key = key_of(item(bits, position))
            put(positions, found, position)
            found += (item(labels, position) == wanted) & (key >= low) & (key <= high)
    return found


@inline
def _has_label(labels: Array, first: int, label: Any) -> Any:
    """Whether any of `_TESTED_CELLS` cells has this label."""
    is_equal = load(labels, first, _TESTED_CELLS) == splat(label, _TESTED_CELLS)
    return not all_lanes(convert(is_equal, np.uint8) == splat(np.uint8(0), _TESTED_CELLS))


@inline
def _highest_key(bits: Array, first: int) -> Any:
    """The highest key among `_TESTED_CELLS` cells, whatever their labels."""
    highest = np.int32(NO_KEY)
    for k in range(_TESTED_CELLS):
        highest = max(highest, key_of(item(bits, first + k)))
    return highest


@kernel
def best_by_row(bits: Array, labels: Array, out: Array) -> None:
    """Fill `out`, int32 (2, rows), with the highest impostor and genuine key, or with NO_KEY."""
    no_key = np.int32(NO_KEY)
    for row in range(bits.shape[0]):
        row_bits = bits[row]
        row_labels = labels[row]
        impostor = genuine = no_key
        for column in range(len(row_bits)):
            key = key_of(row_bits[column])
            label = row_labels[column]
            impostor = max(impostor, key if label == IMPOSTOR else no_key)
            genuine = max(genuine, key if label == GENUINE else no_key)
        out[0, row] = impostor
        out[1, row] = genuine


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
def keep_rivals(
    bits: Array, labels: Array, floors: Array, subjects: Array, rivals: Array, keys: Array
) -> None:
    """Keep each row's best distinct subjects among its impostors of ``floors[row]`` or more.

    `floors` (rows,) and the `subjects` of the columns are int32. `rivals` and `keys` are int32
    (rows, most), in no order: the subjects so far and their best keys, or -1 and NO_KEY.
    """
    rows, columns = bits.shape
    most = np.int32(rivals.shape[1])
    for row in range(rows):
        row_rivals = rivals[row]
        row_keys = keys[row]
        weakest = _lowest(row_keys)
        floor = floors[row]
        for first in range(0, columns, _TESTED_CELLS):
            stop = min(first + _TESTED_CELLS, columns)
            if stop - first == _TESTED_CELLS:
                highest = _highest_key(bits, row * columns + first)
                if highest < floor or highest <= weakest:
                    continue
            for column in range(first, stop):
                key = key_of(item(bits, row * columns + column))
                if key < floor or key <= weakest or labels[row, column] != IMPOSTOR:
                    continue
                place = _first_place(row_rivals, subjects[column])
                if place == most:
                    place = _first_place(row_keys, weakest)
                row_rivals[place] = subjects[column]
                row_keys[place] = max(row_keys[place], key)
                weakest = _lowest(row_keys)


@inline
def _lowest(values: Array) -> Any:
    lowest = np.int32(NAN_KEY)
    for k in range(len(values)):
        lowest = min(lowest, item(values, k))
    return lowest


@inline
def _first_place(values: Array, value: Any) -> Any:
    """Where an int32 array first holds a value, or else its length."""
    # A minimum over all places vectorises; a search that stops early would not.
    first = end = np.int32(len(values))
    for k in range(len(values)):
        first = min(first, np.int32(k) if item(values, k) == value else end)
    return first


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
