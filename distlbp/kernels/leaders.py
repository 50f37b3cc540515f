"""Each probe's best subjects, kept up to date as tiles of scores go by."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.comparator import Strips
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import all_lanes, item, load, put, splat

_LANES = 16


def no_leaders(floors: Array, places: int) -> tuple[Array, Array]:
    """float32 scores and int32 rows (probes, places), for `update_leaders` to fill.

    Only a score above its probe's floor takes a place. An empty place has the row -1.
    """
    scores = np.repeat(floors.astype(np.float32)[:, None], places, axis=1)
    return scores, np.full(scores.shape, -1, np.int32)


def update_leaders(strips: Strips, first: int, subjects: Array, scores: Array, rows: Array) -> None:
    """Merge a tile into the leaders: one row for each subject, the best score first.

    Tiles must come in the order of their rows. Of equal scores the earlier row then leads.

    Parameters
    ----------
    strips : of a tile (probes, targets), for the target rows from `first` on
    subjects : int32, the subject of every target row
    scores, rows : from `no_leaders`; changed in place
    """
    probes, firsts = frozen(strips.probes, np.int64), frozen(strips.firsts, np.int64)
    tile, subjects = frozen(strips.scores, np.float32), frozen(subjects, np.int32)
    _update(probes, firsts, tile, strips.columns, first, subjects, scores, rows)


@kernel
def _update(
    probes: Array,
    firsts: Array,
    strips: Array,
    columns: int,
    first: int,
    subjects: Array,
    scores: Array,
    rows: Array,
) -> None:
    places, pitch = scores.shape[1], strips.shape[1]
    for strip in range(strips.shape[0]):
        best, left = item(probes, strip) * places, item(firsts, strip)
        last, width = best + places - 1, pitch if left + pitch < columns else columns - left
        floor = item(scores, last)
        for start in range(0, width, _LANES):
            stop = start + _LANES
            if stop > width:
                stop = width
            elif all_lanes(load(strips, strip * pitch + start, _LANES) <= splat(floor, _LANES)):
                continue
            for k in range(start, stop):
                score, row, place = item(strips, strip * pitch + k), first + left + k, best
                if not score > floor:
                    continue
                # The place to give up: its subject's, or an empty one, or else the last.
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
