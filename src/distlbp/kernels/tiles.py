"""Rearranging tiles of scores."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel

_BLOCK = 16


def transposed(tile: Array) -> Array:
    """A contiguous transpose, several times faster than NumPy's on a tile that outgrows caches."""
    flipped = np.empty(tile.shape[::-1], np.float32)
    _transpose(frozen(tile, np.float32), flipped)
    return flipped


def add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    """Add ``tile[i, j]`` to float64 ``sums[row_owners[i], column_owners[j]]``."""
    _add_by_owner(frozen(tile, np.float32), row_owners, column_owners, sums)


@kernel
def _transpose(tile: Array, flipped: Array) -> None:
    for start in range(0, len(tile), _BLOCK):
        rows = tile[start : start + _BLOCK]
        for column in range(len(flipped)):
            line = flipped[column, start : start + _BLOCK]
            for row in range(len(line)):
                line[row] = rows[row, column]


@kernel
def _add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    for row in range(len(row_owners)):
        for column in range(len(column_owners)):
            sums[row_owners[row], column_owners[column]] += tile[row, column]
