"""Rearranging tiles of scores."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel

_BAND, _LINE = 128, 16


def transposed(tile: Array) -> Array:
    """A contiguous transpose, several times faster than NumPy's on a tile that outgrows caches."""
    flipped = np.empty(tile.shape[::-1], np.float32)
    # The rows of a tile are a power of two apart, so a column of it shares one cache set.
    # Bands of rows therefore pass through a padded buffer.
    padded = np.empty((_BAND, (tile.shape[1] // _LINE + 1 | 1) * _LINE), np.float32)
    for top in range(0, len(tile), _BAND):
        band = padded[: len(tile) - top, : tile.shape[1]]
        band[:] = tile[top : top + _BAND]
        flipped[:, top : top + _BAND] = band.T
    return flipped


def add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    """Add ``tile[i, j]`` to float64 ``sums[row_owners[i], column_owners[j]]``."""
    _add_by_owner(frozen(tile, np.float32), row_owners, column_owners, sums)


@kernel
def _add_by_owner(tile: Array, row_owners: Array, column_owners: Array, sums: Array) -> None:
    for row in range(len(row_owners)):
        for column in range(len(column_owners)):
            sums[row_owners[row], column_owners[column]] += tile[row, column]
