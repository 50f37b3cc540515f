"""Reduce rows and scores by their owner: sums for each template, top hits for each probe."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.comparator import Strips
from distlbp.kernels.jit import kernel
from distlbp.kernels.simd import all_lanes, item, load, put, splat

_LANES = 16


def weighted_sums(rows: Array, weights: Array, owners: Array) -> Array:
    """Sum ``weights[k] * rows[k]`` into row ``owners[k]`` of a float64 array, in order of k."""
    sums = np.zeros((owners.max() + 1, rows.shape[1]))
    dtype = np.float32 if rows.dtype == np.float32 else np.float64
    _add_weighted_rows(
        frozen(rows, dtype), frozen(weights, np.float64), frozen(owners, np.int64), sums
    )
    return sums


def add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    """Add ``tile[i, j]`` to float64 ``sums[row_owners[i], column_owners[j]]``."""
    _add_by_owner(frozen(tile, np.float32), row_owners, column_owners, sums)


def empty_top_k(floors: Array, places: int) -> tuple[Array, Array]:
    """Empty lists of hits for `update_top_k`: float32 scores and int32 rows (probes, places).

    Only a score above its probe's entry in `floors` takes a place. An empty place has the row -1.
    """
    scores = np.repeat(floors.astype(np.float32)[:, None], places, axis=1)
    return scores, np.full(scores.shape, -1, np.int32)


def update_top_k(strips: Strips, first: int, subjects: Array, scores: Array, rows: Array) -> None:
    """Merge a tile into each probe's hits: the best row of each subject, highest score first.

    Tiles must come in the order of their target rows. Of equal scores, the earlier row then wins.

    Parameters
    ----------
    strips : the scores of a tile (probes, targets)
    first : the target row of the tile's first column
    subjects : int32, the subject of every target row
    scores, rows : from `empty_top_k`; changed in place
    """
    probes = frozen(strips.probes, np.int64)
    firsts = frozen(strips.firsts, np.int64)
    tile = frozen(strips.scores, np.float32)
    subjects = frozen(subjects, np.int32)
    _update_top_k(probes, firsts, tile, strips.columns, first, subjects, scores, rows)


@kernel
def _add_weighted_rows(rows: Array, weights: Array, owners: Array, sums: Array) -> None:
    for index in range(len(rows)):
        row = rows[index]
        weight = weights[index]
        total = sums[owners[index]]
        for k in range(len(row)):
            total[k] += weight * row[k]


@kernel
def _add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    for row in range(len(row_owners)):
        for column in range(len(column_owners)):
            sums[row_owners[row], column_owners[column]] += tile[row, column]


@kernel
def _update_top_k(
    probes: Array,
    firsts: Array,
    strips: Array,
    columns: int,
    first: int,
    subjects: Array,
    scores: Array,
    rows: Array,
) -> None:
    """Insertion sort into each probe's list, which runs from `best` to `last` in the outputs."""
    places = scores.shape[1]
    pitch = strips.shape[1]
    for strip in range(strips.shape[0]):
        best = item(probes, strip) * places
        left = item(firsts, strip)
        last = best + places - 1
        width = pitch if left + pitch < columns else columns - left
        floor = item(scores, last)
        for start in range(0, width, _LANES):
            stop = start + _LANES
            if stop > width:
                stop = width
            elif all_lanes(load(strips, strip * pitch + start, _LANES) <= splat(floor, _LANES)):
                continue  # The usual case: no score of this vector makes the list.
            for k in range(start, stop):
                score = item(strips, strip * pitch + k)
                row = first + left + k
                place = best
                if not score > floor:
                    continue
                # The place to overwrite: this subject's own, or an empty one, or else the last.
                while place < last and item(rows, place) >= 0:
                    if item(subjects, item(rows, place)) == item(subjects, row):
                        break
                    place += 1
                if score <= item(scores, place):
                    continue
                while place > best and item(scores, place - 1) < score:
                    put(scores, place, item(scores, place - 1))
                    put(rows, place, item(rows, place - 1))
                    place -= 1
                put(scores, place, score)
                put(rows, place, row)
                floor = item(scores, last)
