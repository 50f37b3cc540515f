"""Histograms of gradient directions, in whole numbers so that every CPU gives the same."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel

#: East, south-east and so on, clockwise.
DIRECTIONS = 8
#: The length of a step along an axis, and of one along a diagonal.
_STRAIGHT, _DIAGONAL = 12, 17


def gradient_histograms(patches: Array, side: int) -> Array:
    """Sum the gradients of square patches over a grid of cells, by direction.

    A gradient is a central difference, split between the two nearest directions by the
    parallelogram rule. A pixel counts in the four nearest cells bilinearly, so that the sums
    follow even a small shift.

    Parameters
    ----------
    patches : uint8 array (patches, cells × side + 2, cells × side + 2)
    side : of a cell, in pixels

    Returns
    -------
    int64 array (patches, cells, cells, 8), in which a difference of one grey level along an axis
    adds 48 × side² in all.
    """
    cells = (patches.shape[1] - 2) // side
    # A ring of further cells takes the shares that fall outside the grid.
    sums = np.zeros((len(patches), cells + 2, cells + 2, DIRECTIONS), np.int64)
    _sum_gradients(frozen(patches, np.uint8), side, sums)
    return sums[:, 1:-1, 1:-1]


@kernel
def _sum_gradients(patches: Array, side: int, sums: Array) -> None:
    whole = 2 * side
    pixels = (sums.shape[1] - 2) * side
    cell, share = np.divmod(2 * np.arange(pixels) + 1 + side, whole)
    for index in range(len(patches)):
        patch, grid = patches[index], sums[index]
        for y in range(pixels):
            for x in range(pixels):
                east = np.int64(patch[y + 1, x + 2]) - np.int64(patch[y + 1, x])
                south = np.int64(patch[y + 2, x + 1]) - np.int64(patch[y, x + 1])
                across, down = abs(east), abs(south)
                axis = (0 if east > 0 else 4) if across > down else (2 if south > 0 else 6)
                diagonal = (1 if east > 0 else 3) if south > 0 else (7 if east > 0 else 5)
                on_axis, on_diagonal = _STRAIGHT * abs(across - down), _DIAGONAL * min(across, down)
                for below in range(2):
                    for right in range(2):
                        weight = share[y] if below else whole - share[y]
                        weight *= share[x] if right else whole - share[x]
                        grid[cell[y] + below, cell[x] + right, axis] += weight * on_axis
                        grid[cell[y] + below, cell[x] + right, diagonal] += weight * on_diagonal
