"""Counts and best scores of a tile, by the classes of its rows and columns.

`bits`, `labels` and keys are those of `counting`. A row chooses which line of an output its cells
are added to, so that the loop over columns needs no scatter.
"""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.counting import GENUINE, IMPOSTOR, NO_KEY, key_of
from distlbp.kernels.jit import kernel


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
    """Count impostors, accepted impostors, genuines and accepted genuines. All is int32.

    `by_row` (all or within, 4, rows) gets each row's cells, and those in the columns of its class.
    `by_column` (row classes, 4, columns) arrives zeroed, and gets each column's cells by class.
    """
    least = np.int32(threshold)
    flags = np.empty(bits.shape[1], np.int32)
    for row in range(bits.shape[0]):
        line, kinds, own = bits[row], labels[row], row_classes[row]
        for column in range(len(line)):
            # Bits 0 and 1 are the label, and bits 2 and 3 the label again if it is accepted.
            label = np.int32(kinds[column])
            flags[column] = label | label << 2 if key_of(line[column]) >= least else label
        for count in range(4):
            totals, shift = by_column[own, count], np.int32(count // 2 + count % 2 * 2)
            every = within = np.int32(0)
            for column in range(len(line)):
                one = np.int32(np.int32(flags[column] >> shift) & 1)
                totals[column] += one
                every = np.int32(every + one)
                within = np.int32(within + (one if column_classes[column] == own else np.int32(0)))
            by_row[0, count, row], by_row[1, count, row] = every, within


@kernel
def best_by_class(bits: Array, labels: Array, classes: Array, best: Array) -> None:
    """Raise `best`, int32 (rows, classes + 1), to each class's highest impostor key in a row.

    `classes` is int32 (columns,). The last entry takes the highest genuine key.
    """
    for row in range(bits.shape[0]):
        line, kinds, highest = bits[row], labels[row], best[row]
        for column in range(len(line)):
            place = np.uint32(len(highest) - 1 if kinds[column] == GENUINE else classes[column])
            key = key_of(line[column])
            if key > highest[place] and kinds[column]:
                highest[place] = key


@kernel
def best_by_row_class(bits: Array, labels: Array, classes: Array, best: Array) -> None:
    """As `best_by_class` of the transposed tile, with `best` as (classes + 1, columns)."""
    none = np.int32(NO_KEY)
    for row in range(bits.shape[0]):
        line, kinds, impostor, genuine = bits[row], labels[row], best[classes[row]], best[-1]
        for column in range(len(line)):
            key, kind = key_of(line[column]), kinds[column]
            impostor[column] = max(impostor[column], key if kind == IMPOSTOR else none)
            genuine[column] = max(genuine[column], key if kind == GENUINE else none)


@kernel
def nearest(bits: Array, labels: Array, by_row: Array, by_column: Array) -> None:
    """The highest impostor key, where it first occurs, and the highest genuine key.

    The outputs are int32 (3, rows) and (3, columns), and arrive filled with NO_KEY. `by_column`
    may have no columns, which spares that side.
    """
    none, columns = np.int32(NO_KEY), bits.shape[1]
    others, mates = np.empty(columns, np.int32), np.empty(columns, np.int32)
    highest, places, highest_mates = by_column[0], by_column[1], by_column[2]
    for row in range(bits.shape[0]):
        line, kinds = bits[row], labels[row]
        other = mate = none
        for column in range(columns):
            key, kind = key_of(line[column]), kinds[column]
            as_other, as_mate = key if kind == IMPOSTOR else none, key if kind == GENUINE else none
            others[column], mates[column] = as_other, as_mate
            other, mate = max(other, as_other), max(mate, as_mate)
        first = end = np.int32(columns)
        for column in range(columns):
            first = min(first, np.int32(column) if others[column] == other else end)
        by_row[0, row], by_row[1, row], by_row[2, row] = other, first, mate
        here = np.int32(row)
        for column in range(len(highest)):
            before, place = highest[column], places[column]
            places[column] = here if others[column] > before else place
            highest[column] = max(before, others[column])
        for column in range(len(highest)):
            highest_mates[column] = max(highest_mates[column], mates[column])
