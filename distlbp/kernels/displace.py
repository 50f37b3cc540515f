"""Resampling by a smooth field of moves, in integers, so that every CPU gives the same pixels."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel

#: Moves are given at every fourth pixel, and count in these parts of a pixel.
GRID_STEP, PIXEL = 4, 64


def displace(images: Array, grid_moves: Array, offset: int) -> Array:
    """Read each pixel bilinearly from where its move points. The edge is repeated.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    grid_moves : whole numbers (images, rows, columns, 2), x and y; they are linear in between
    offset : where the result's first pixel lies in the images, down and across, before it moves

    Returns
    -------
    uint8 array (images, (rows - 1) × GRID_STEP, (columns - 1) × GRID_STEP)
    """
    shape = ((side - 1) * GRID_STEP for side in grid_moves.shape[1:3])
    displaced = np.empty((len(images), *shape), np.uint8)
    _displace(frozen(images, np.uint8), frozen(grid_moves, np.int64), offset, displaced)
    return displaced


@kernel
def _displace(images: Array, grid_moves: Array, offset: int, displaced: Array) -> None:
    most_y, most_x = (images.shape[1] - 1) * PIXEL, (images.shape[2] - 1) * PIXEL
    area = GRID_STEP * GRID_STEP
    for index in range(len(images)):
        image = images[index]
        for row in range(displaced.shape[1]):
            node, below = row // GRID_STEP, row % GRID_STEP
            moves = grid_moves[index, node] * (GRID_STEP - below)
            moves += grid_moves[index, node + 1] * below
            for column in range(displaced.shape[2]):
                node, beyond = column // GRID_STEP, column % GRID_STEP
                across = moves[node, 0] * (GRID_STEP - beyond) + moves[node + 1, 0] * beyond
                down = moves[node, 1] * (GRID_STEP - beyond) + moves[node + 1, 1] * beyond
                x = min(max((column + offset) * PIXEL + (across + area // 2) // area, 0), most_x)
                y = min(max((row + offset) * PIXEL + (down + area // 2) // area, 0), most_y)
                left, top = np.uint64(x // PIXEL), np.uint64(y // PIXEL)
                right, bottom = left + np.uint64(x < most_x), top + np.uint64(y < most_y)
                east, south = x % PIXEL, y % PIXEL
                upper = image[top, left] * (PIXEL - east) + image[top, right] * east
                lower = image[bottom, left] * (PIXEL - east) + image[bottom, right] * east
                total = upper * (PIXEL - south) + lower * south
                displaced[index, row, column] = (total + PIXEL * PIXEL // 2) // (PIXEL * PIXEL)
