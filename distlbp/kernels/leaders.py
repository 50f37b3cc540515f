"""Each probe's best subjects, kept up to date as tiles of scores go by."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import inline, kernel

_RUN = 64


def no_leaders(probes: int, places: int) -> tuple[Array, Array]:
    """float32 scores and int32 rows (probes, places), for `update_leaders` to fill."""
    return np.full((probes, places), -np.inf, np.float32), np.full((probes, places), -1, np.int32)


def update_leaders(tile: Array, first: int, subjects: Array, scores: Array, rows: Array) -> None:
    """Merge a tile into the leaders: one row for each subject, the best score first.

    Tiles must come in the order of their rows. Of equal scores the earlier row then leads.

    Parameters
    ----------
    tile : float32 (probes, targets), for the target rows from `first` on
    subjects : int32, the subject of every target row
    scores, rows : from `no_leaders`; changed in place
    """
    _update(frozen(tile, np.float32), first, frozen(subjects, np.int32), scores, rows)


@inline
def _insert(score: float, row: int, subjects: Array, scores: Array, rows: Array) -> None:
    place = len(rows) - 1
    for held in range(len(rows)):
        if rows[held] < 0 or subjects[rows[held]] == subjects[row]:
            place = held
            break
    if score <= scores[place]:
        return
    while place > 0 and scores[place - 1] < score:
        scores[place], rows[place] = scores[place - 1], rows[place - 1]
        place -= 1
    scores[place], rows[place] = score, row


@kernel
def _update(tile: Array, first: int, subjects: Array, scores: Array, rows: Array) -> None:
    last = scores.shape[1] - 1
    for probe in range(len(tile)):
        for start in range(0, tile.shape[1], _RUN):
            # Nearly every run holds no contender, and this loop finds that out in vectors.
            floor, is_contested = scores[probe, last], False
            stop = min(start + _RUN, tile.shape[1])
            for column in range(np.uint64(start), np.uint64(stop)):
                is_contested |= tile[probe, column] > floor
            if is_contested:
                for k in range(start, stop):
                    if tile[probe, k] > scores[probe, last]:
                        _insert(tile[probe, k], first + k, subjects, scores[probe], rows[probe])
