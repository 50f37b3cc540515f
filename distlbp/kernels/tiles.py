"""Rearranging tiles of scores."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel

_SQUARE = 128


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
    # The rows of a tile are a power of two apart, so a column of it shares one cache set.
    # Squares therefore pass through a padded buffer.
    square = np.empty((_SQUARE, _SQUARE + 1), np.float32)
    for left in range(0, tile.shape[1], _SQUARE):
        width = min(_SQUARE, tile.shape[1] - left)
        for top in range(0, tile.shape[0], _SQUARE):
            height = min(_SQUARE, tile.shape[0] - top)
            for row in range(height):
                line = tile[top + row, left:]
                for column in range(width):
                    square[row, column] = line[column]
            for column in range(width):
                line_out = flipped[left + column, top:]
                for row in range(height):
                    line_out[row] = square[row, column]


@kernel
def _add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    for row in range(len(row_owners)):
        for column in range(len(column_owners)):
            sums[row_owners[row], column_owners[column]] += tile[row, column]
