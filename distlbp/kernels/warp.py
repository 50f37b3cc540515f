"""Geometric transforms, and resampling by them or by a displacement field.

Resampling is done in fixed point, so every CPU gives the same pixels. SIMD libraries do not.
"""

import math
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import inline, kernel

# Source positions have 24 fractional bits, of which the highest 10 are the bilinear weight.
_FRACTION_BITS = 24
_WEIGHT_BITS = 10
_DROPPED_BITS = _FRACTION_BITS - _WEIGHT_BITS
#: Positions are 32 bits wide, and a view may reach several times as far as its image.
MAX_SIDE = 2**18

#: A displacement field has a node at every fourth pixel.
GRID_STEP = 4
#: Displacements are integers, in which one pixel is this much.
PIXEL = 64


def warp(images: Array, to_source: Array, shape: tuple[int, int]) -> Array:
    """Resample images bilinearly, averaging over each pixel's footprint when shrinking.

    Pixel centres are at whole coordinates, and the edge is repeated beyond the image.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    to_source : float array (2, 3) or (images, 2, 3), from output (x, y, 1) to source (x, y)
    shape : output height and width

    Returns
    -------
    uint8 array (images, *shape)
    """
    matrices = np.reshape(to_source, (-1, 2, 3))
    if len(matrices) not in (1, len(images)):
        raise ValueError(f"{len(matrices)} transforms for {len(images)} images")
    if max(images.shape[1:]) > MAX_SIDE:
        raise DistlbpError(
            f"An image has at most {MAX_SIDE:,} pixels a side; got {images.shape[1:]}."
        )
    if min(images.shape[1:]) < 2:  # The kernel reads two pixels each way.
        images = np.pad(images, [(0, 0), (0, 1), (0, 1)], "edge")
    warped = np.empty((len(images), *shape), np.uint8)
    _warp(frozen(images, np.uint8), frozen(matrices, np.float64), warped)
    return warped


def similarity_transform(points: Array, targets: Array) -> Array:
    """The least-squares rotation, scale and shift that take `points` to `targets`.

    Takes (..., points, 2) arrays of x, y and returns float64 (..., 2, 3).
    """
    points, targets = np.broadcast_arrays(np.asarray(points, float), np.asarray(targets, float))
    origin = points.mean(axis=-2)
    destination = targets.mean(axis=-2)
    x, y = np.moveaxis(points - origin[..., None, :], -1, 0)
    u, v = np.moveaxis(targets - destination[..., None, :], -1, 0)
    spread = (x * x + y * y).sum(axis=-1)
    cosine = (x * u + y * v).sum(axis=-1) / spread
    sine = (x * v - y * u).sum(axis=-1) / spread
    shift_x = destination[..., 0] - (cosine * origin[..., 0] - sine * origin[..., 1])
    shift_y = destination[..., 1] - (sine * origin[..., 0] + cosine * origin[..., 1])
    rows = np.stack([cosine, -sine, shift_x, sine, cosine, shift_y], axis=-1)
    return rows.reshape(*rows.shape[:-1], 2, 3)


def compose(outer: Array, inner: Array) -> Array:
    """The (..., 2, 3) transform that applies `inner` and then `outer`.

    It is written out, since the rounding of a matrix product depends on the batch and the CPU.
    """
    product: Array = outer[..., :1] * inner[..., :1, :] + outer[..., 1:2] * inner[..., 1:, :]
    product[..., 2] += outer[..., 2]
    return product


def determinants(transforms: Array) -> Array:
    """The signed factor by which each of the transforms (n, 2, 3) scales areas."""
    (a, b), (c, d) = transforms[..., :2].transpose(1, 2, 0)
    return np.asarray(a * d - b * c)


def invert(transforms: Array) -> Array:
    """The inverses of transforms (n, 2, 3). `numpy.linalg` is slow for so many tiny matrices."""
    (a, b, x), (c, d, y) = transforms.transpose(1, 2, 0)
    adjugates = np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]])
    return np.asarray((adjugates / determinants(transforms)).transpose(2, 0, 1))


def resize_transform(source: tuple[int, int], shape: tuple[int, int]) -> Array:
    """The (2, 3) transform with which `warp` resizes an image of shape `source` to `shape`."""
    step_y = source[0] / shape[0]
    step_x = source[1] / shape[1]
    return np.array([[step_x, 0, (step_x - 1) / 2], [0, step_y, (step_y - 1) / 2]])


def displace(images: Array, grid_moves: Array, offset: int) -> Array:
    """Resample images bilinearly by a smooth displacement field. The edge is repeated.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    grid_moves : integer array (images, rows, columns, 2). At each node of the grid, the x and y
        displacement of the source position, in units of 1 / `PIXEL`. It is linear between nodes.
    offset : the row and column of the images at which the undisplaced result begins

    Returns
    -------
    uint8 array (images, (rows - 1) × GRID_STEP, (columns - 1) × GRID_STEP)
    """
    shape = ((side - 1) * GRID_STEP for side in grid_moves.shape[1:3])
    displaced = np.empty((len(images), *shape), np.uint8)
    _displace(frozen(images, np.uint8), frozen(grid_moves, np.int64), offset, displaced)
    return displaced


@inline
def _split_position(position: int) -> tuple[Any, Any]:
    """Split a fixed-point position into two int32: its pixel and weight, and the lower bits."""
    low_mask = (1 << _DROPPED_BITS) - 1
    return np.int32(position >> _DROPPED_BITS), np.int32(position & low_mask)


@inline
def _pixel_and_weight(start: tuple[Any, Any], high: Any, low: Any, length: Any) -> tuple[Any, Any]:
    """Add the split positions `start` and (`high`, `low`), and clamp the sum to `length` pixels.

    Returns the first of the two pixels around that position, and the weight of the second.
    """
    position = np.int32(start[0] + high + (np.int32(start[1] + low) >> _DROPPED_BITS))
    inside = min(max(position, np.int32(0)), np.int32((length - 1) << _WEIGHT_BITS))
    first = min(np.int32(inside >> _WEIGHT_BITS), np.int32(length - 2))
    return first, np.int32(inside - (first << _WEIGHT_BITS))


@inline
def _blend(first: Any, second: Any, weight: Any) -> Any:
    """Interpolate between two values. The result has `_WEIGHT_BITS` more fractional bits."""
    low = np.int32(first)
    high = np.int32(second)
    return np.int32((low << _WEIGHT_BITS) + (high - low) * np.int32(weight))


@kernel
def _warp(images: Array, matrices: Array, warped: Array) -> None:
    """Fill `warped`. A row takes several loops, so that all but the pixel fetches vectorise."""
    one = 1 << _FRACTION_BITS
    full_weight = 1 << _WEIGHT_BITS
    half_weight = 1 << (_DROPPED_BITS - 1)
    height = images.shape[1]
    width = images.shape[2]
    columns = warped.shape[2]
    # Unsigned indices skip numba's test for negative ones.
    next_column = np.uint64(1)
    next_row = np.uint64(width)
    offsets = np.empty((4, columns), np.int32)
    sums = np.zeros(columns)
    work = np.empty((5, columns), np.uint32)
    corners = work[0]
    easts = work[1]
    souths = work[2]
    uppers = work[3]
    lowers = work[4]
    for index in range(len(images)):
        pixels = images[index].ravel()
        m = matrices[index % len(matrices)]
        step_across = math.sqrt(m[0, 0] * m[0, 0] + m[1, 0] * m[1, 0])
        step_down = math.sqrt(m[0, 1] * m[0, 1] + m[1, 1] * m[1, 1])
        # Bilinear sampling covers one source pixel; more samples spread over the remainder.
        across = max(1, math.ceil(step_across - 0.1))
        down = max(1, math.ceil(step_down - 0.1))
        gap_across = (1 - 1 / step_across) / (across - 1) if across > 1 else 0.0
        gap_down = (1 - 1 / step_down) / (down - 1) if down > 1 else 0.0
        step_x = round(m[0, 0] * one)
        step_y = round(m[1, 0] * one)
        # Each column's source position, relative to the start of its row.
        for column in range(columns):
            offsets[0, column], offsets[1, column] = _split_position(column * step_x)
            offsets[2, column], offsets[3, column] = _split_position(column * step_y)
        samples = across * down
        for row in range(warped.shape[1]):
            line = warped[index, row]
            for sample in range(samples):
                u = (sample % across - (across - 1) / 2) * gap_across
                v = (sample // across - (down - 1) / 2) * gap_down + row
                source_x = m[0, 0] * u + m[0, 1] * v + m[0, 2]
                source_y = m[1, 0] * u + m[1, 1] * v + m[1, 2]
                x = _split_position(round(source_x * one) + half_weight)
                y = _split_position(round(source_y * one) + half_weight)
                # Find each column's upper left source pixel, and its two bilinear weights.
                for column in range(columns):
                    left, easts[column] = _pixel_and_weight(
                        x, offsets[0, column], offsets[1, column], width
                    )
                    top, souths[column] = _pixel_and_weight(
                        y, offsets[2, column], offsets[3, column], height
                    )
                    corners[column] = top * width + left
                # Fetch the four pixels, packed in twos.
                for column in range(columns):
                    above = np.uint64(corners[column])
                    below = above + next_row
                    uppers[column] = pixels[above] | pixels[above + next_column] << 8
                    lowers[column] = pixels[below] | pixels[below + next_column] << 8
                # Blend them, and add a half so that the final shift or division rounds.
                for column in range(columns):
                    east = easts[column]
                    top_two = uppers[column]
                    bottom_two = lowers[column]
                    upper = _blend(top_two & 255, top_two >> 8, east)
                    lower = _blend(bottom_two & 255, bottom_two >> 8, east)
                    blended = _blend(upper, lower, souths[column])
                    uppers[column] = blended + full_weight * full_weight // 2
                if samples == 1:  # The usual case, and a shift is far cheaper than a division.
                    for column in range(columns):
                        line[column] = uppers[column] >> (2 * _WEIGHT_BITS)
                else:
                    for column in range(columns):
                        sums[column] += np.int32(uppers[column])
            if samples > 1:
                for column in range(columns):
                    line[column] = np.int32(sums[column] / (samples * full_weight * full_weight))
                    sums[column] = 0


@kernel
def _displace(images: Array, grid_moves: Array, offset: int, displaced: Array) -> None:
    """Fill `displaced`. Positions are in units of 1 / `PIXEL`."""
    max_y = (images.shape[1] - 1) * PIXEL
    max_x = (images.shape[2] - 1) * PIXEL
    area = GRID_STEP * GRID_STEP
    for index in range(len(images)):
        image = images[index]
        for row in range(displaced.shape[1]):
            # Interpolate the field between two rows of nodes, and then between two columns.
            node = row // GRID_STEP
            below = row % GRID_STEP
            moves = grid_moves[index, node] * (GRID_STEP - below)
            moves += grid_moves[index, node + 1] * below
            for column in range(displaced.shape[2]):
                node = column // GRID_STEP
                beyond = column % GRID_STEP
                across = moves[node, 0] * (GRID_STEP - beyond) + moves[node + 1, 0] * beyond
                down = moves[node, 1] * (GRID_STEP - beyond) + moves[node + 1, 1] * beyond
                x = min(max((column + offset) * PIXEL + (across + area // 2) // area, 0), max_x)
                y = min(max((row + offset) * PIXEL + (down + area // 2) // area, 0), max_y)
                left = np.uint64(x // PIXEL)
                top = np.uint64(y // PIXEL)
                # The next pixel, unless this is the last one.
                right = left + np.uint64(x < max_x)
                bottom = top + np.uint64(y < max_y)
                east = x % PIXEL
                south = y % PIXEL
                upper = image[top, left] * (PIXEL - east) + image[top, right] * east
                lower = image[bottom, left] * (PIXEL - east) + image[bottom, right] * east
                total = upper * (PIXEL - south) + lower * south
                displaced[index, row, column] = (total + PIXEL * PIXEL // 2) // (PIXEL * PIXEL)
