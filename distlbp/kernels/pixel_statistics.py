"""Sums over the pixels of a face box, from which its quality is measured.

They are integers, so every CPU gives the same. Every third row is read, which is a third of the
work and does not line up with JPEG's blocks.
"""

from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import inline, kernel

#: The pixels that are read lie this far inside the box, so that all their neighbours exist.
BORDER = 8
ROW_STEP = 3
#: A cell has so many of the rows that are read, and so many columns.
CELL_ROWS = 6
CELL_COLUMNS = 16
#: How far a second difference reaches to either side.
FINE_REACH = 2
COARSE_REACH = 6
#: Steps down and across: along a row, along a column, and the two diagonals.
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


class PixelSums(NamedTuple):
    """int64 arrays with a row for each face.

    Attributes
    ----------
    histogram : (faces, 256), the counts of the grey levels
    residual : (faces, bands, cells), each cell's sum of absolute responses to Immerkær's 3×3 mask,
        which cancels smooth shading and leaves noise
    squared_residual : (faces,), the sum of those responses' squares
    flat : (faces,), the pixels that lie in a run of four equal ones, across or down
    fine, coarse : (faces, directions), the sums of squared second differences at the two reaches
    """

    histogram: Array
    residual: Array
    squared_residual: Array
    flat: Array
    fine: Array
    coarse: Array


def pixel_sums(crops: Array, box: tuple[int, int]) -> PixelSums:
    """The sums of uint8 crops (faces, height, width), over a box of this shape at their centre."""
    count, height, width = crops.shape
    if height < box[0] or width < box[1]:
        raise ValueError(f"A box of {box} does not fit crops of {(height, width)}")
    bands = (box[0] - 2 * BORDER) // (ROW_STEP * CELL_ROWS)
    cells = (box[1] - 2 * BORDER) // CELL_COLUMNS
    shapes = [(256,), (bands, cells), (), (), (len(DIRECTIONS),), (len(DIRECTIONS),)]
    sums = PixelSums(*(np.zeros((count, *shape), np.int64) for shape in shapes))
    top = (height - box[0]) // 2 + BORDER
    left = (width - box[1]) // 2 + BORDER
    _add_sums(frozen(crops, np.uint8), top * width + left, *sums)
    return sums


@inline
def _second_difference(pixels: Array, at: Any, step: Any) -> Any:
    """Unsigned indices skip numba's test for negative ones, so that the loops vectorise."""
    before = np.int32(pixels[np.uint64(at - step)])
    after = np.int32(pixels[np.uint64(at + step)])
    return np.int32(before + after - 2 * np.int32(pixels[np.uint64(at)]))


@inline
def _sum_squares(pixels: Array, start: Any, length: Any, step: Any) -> Any:
    total = np.int32(0)
    for at in range(start, start + length):
        difference = _second_difference(pixels, at, step)
        total = np.int32(total + difference * difference)
    return total


@inline
def _starts_flat_run(pixels: Array, at: Any, step: Any) -> Any:
    level = pixels[np.uint64(at)]
    return (
        (pixels[np.uint64(at - step)] == level)
        & (pixels[np.uint64(at + step)] == level)
        & (pixels[np.uint64(at + 2 * step)] == level)
    )


@kernel
def _add_sums(
    crops: Array,
    first: int,
    histogram: Array,
    residual: Array,
    squared_residual: Array,
    flat: Array,
    fine: Array,
    coarse: Array,
) -> None:
    """Add to the arrays of `PixelSums`. `first` is the flat position of the first pixel to read."""
    width = crops.shape[2]
    length = residual.shape[2] * CELL_COLUMNS
    magnitudes = np.empty(length, np.int32)
    for face in range(len(crops)):
        pixels = crops[face].ravel()
        counts = histogram[face]
        for row in range(residual.shape[1] * CELL_ROWS):
            start = first + row * ROW_STEP * width
            for at in range(start, start + length):
                counts[pixels[np.uint64(at)]] += 1

            squares = np.int32(0)
            runs = np.int32(0)
            for column in range(length):
                at = start + column
                above = _second_difference(pixels, at - width, 1)
                below = _second_difference(pixels, at + width, 1)
                response = np.int32(above + below - 2 * _second_difference(pixels, at, 1))
                magnitudes[column] = abs(response)
                squares = np.int32(squares + response * response)
            for at in range(start, start + length):
                is_flat = _starts_flat_run(pixels, at, 1) | _starts_flat_run(pixels, at, width)
                runs = np.int32(runs + np.int32(is_flat))
            squared_residual[face] += squares
            flat[face] += runs
            for cell in range(residual.shape[2]):
                total = 0
                for column in range(CELL_COLUMNS):
                    total += magnitudes[np.uint64(cell * CELL_COLUMNS + column)]
                residual[face, row // CELL_ROWS, cell] += total

            for direction, (down, across) in enumerate(DIRECTIONS):
                step = down * width + across
                fine[face, direction] += _sum_squares(pixels, start, length, FINE_REACH * step)
                coarse[face, direction] += _sum_squares(pixels, start, length, COARSE_REACH * step)
