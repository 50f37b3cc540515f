"""Affine resampling that gives the same pixels on every CPU, which SIMD libraries do not."""

import math
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import inline, kernel

_FRACTION_BITS = 24
_WEIGHT_BITS = 10
_DROPPED_BITS = _FRACTION_BITS - _WEIGHT_BITS
#: Positions are 32 bits wide, and a view may reach several times as far as its image.
MOST_SIDE = 2**18


def warp(images: Array, to_source: Array, shape: tuple[int, int]) -> Array:
    """Resample images bilinearly, averaging over each pixel's footprint when shrinking.

    Pixel centres are at whole coordinates, and the edge is repeated beyond the image.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    to_source : float array (2, 3) or (images, 2, 3), from output (x, y, 1) to source (x, y)
    shape : output height and width
    """
    matrices = np.reshape(to_source, (-1, 2, 3))
    if len(matrices) not in (1, len(images)):
        raise ValueError(f"{len(matrices)} transforms for {len(images)} images")
    if max(images.shape[1:]) > MOST_SIDE:
        raise DistlbpError(
            f"An image has at most {MOST_SIDE:,} pixels a side; got {images.shape[1:]}."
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
    origin, destination = points.mean(axis=-2), targets.mean(axis=-2)
    x, y = np.moveaxis(points - origin[..., None, :], -1, 0)
    u, v = np.moveaxis(targets - destination[..., None, :], -1, 0)
    spread = (x * x + y * y).sum(axis=-1)
    cosine, sine = (x * u + y * v).sum(axis=-1) / spread, (x * v - y * u).sum(axis=-1) / spread
    shift_x = destination[..., 0] - (cosine * origin[..., 0] - sine * origin[..., 1])
    shift_y = destination[..., 1] - (sine * origin[..., 0] + cosine * origin[..., 1])
    rows = np.stack([cosine, -sine, shift_x, sine, cosine, shift_y], axis=-1)
    return rows.reshape(*rows.shape[:-1], 2, 3)


def compose(outer: Array, inner: Array) -> Array:
    """The (..., 2, 3) transform that applies `inner` and then `outer`.

    No matrix product, whose rounding would depend on the batch and the CPU.
    """
    product: Array = outer[..., :1] * inner[..., :1, :] + outer[..., 1:2] * inner[..., 1:, :]
    product[..., 2] += outer[..., 2]
    return product


def resize_transform(source: tuple[int, int], shape: tuple[int, int]) -> Array:
    """The `to_source` matrix that stretches an image of shape `source` over `shape`."""
    step_y, step_x = source[0] / shape[0], source[1] / shape[1]
    return np.array([[step_x, 0, (step_x - 1) / 2], [0, step_y, (step_y - 1) / 2]])


@inline
def _split(position: int) -> tuple[Any, Any]:
    """A position's bits that make the pixel and the weight, and those below. Both fit 32 bits."""
    return np.int32(position >> _DROPPED_BITS), np.int32(position & (1 << _DROPPED_BITS) - 1)


@inline
def _cell(start: tuple[Any, Any], high: Any, low: Any, length: Any) -> tuple[Any, Any]:
    """The first of the two pixels around the sum of split positions, and the second's weight."""
    position = np.int32(start[0] + high + (np.int32(start[1] + low) >> _DROPPED_BITS))
    inside = min(max(position, np.int32(0)), np.int32(length - 1 << _WEIGHT_BITS))
    first = min(np.int32(inside >> _WEIGHT_BITS), np.int32(length - 2))
    return first, np.int32(inside - (first << _WEIGHT_BITS))


@inline
def _blend(first: Any, second: Any, weight: Any) -> Any:
    low, high = np.int32(first), np.int32(second)
    return np.int32((low << _WEIGHT_BITS) + (high - low) * np.int32(weight))


@kernel
def _warp(images: Array, matrices: Array, warped: Array) -> None:
    """A row takes several loops, so that only the fetching of pixels is left unvectorised."""
    one, full = 1 << _FRACTION_BITS, 1 << _WEIGHT_BITS
    half_weight = 1 << _DROPPED_BITS - 1
    height, width, columns = images.shape[1], images.shape[2], warped.shape[2]
    next_column, next_row = np.uint64(1), np.uint64(width)
    offsets, sums = np.empty((4, columns), np.int32), np.zeros(columns)
    work = np.empty((5, columns), np.uint32)
    corners, easts, souths, uppers, lowers = work[0], work[1], work[2], work[3], work[4]
    for index in range(len(images)):
        pixels, m = images[index].ravel(), matrices[index % len(matrices)]
        step_across = math.sqrt(m[0, 0] * m[0, 0] + m[1, 0] * m[1, 0])
        step_down = math.sqrt(m[0, 1] * m[0, 1] + m[1, 1] * m[1, 1])
        # Bilinear sampling covers one source pixel; more samples spread over the remainder.
        across, down = max(1, math.ceil(step_across - 0.1)), max(1, math.ceil(step_down - 0.1))
        gap_across = (1 - 1 / step_across) / (across - 1) if across > 1 else 0.0
        gap_down = (1 - 1 / step_down) / (down - 1) if down > 1 else 0.0
        step_x, step_y = round(m[0, 0] * one), round(m[1, 0] * one)
        for column in range(columns):
            offsets[0, column], offsets[1, column] = _split(column * step_x)
            offsets[2, column], offsets[3, column] = _split(column * step_y)
        samples = across * down
        for row in range(warped.shape[1]):
            line = warped[index, row]
            for sample in range(samples):
                u = (sample % across - (across - 1) / 2) * gap_across
                v = (sample // across - (down - 1) / 2) * gap_down + row
                x = _split(round((m[0, 0] * u + m[0, 1] * v + m[0, 2]) * one) + half_weight)
                y = _split(round((m[1, 0] * u + m[1, 1] * v + m[1, 2]) * one) + half_weight)
                for column in range(columns):
                    left, easts[column] = _cell(x, offsets[0, column], offsets[1, column], width)
                    top, souths[column] = _cell(y, offsets[2, column], offsets[3, column], height)
                    corners[column] = top * width + left
                for column in range(columns):
                    above = np.uint64(corners[column])
                    below = above + next_row
                    uppers[column] = pixels[above] | pixels[above + next_column] << 8
                    lowers[column] = pixels[below] | pixels[below + next_column] << 8
                for column in range(columns):
                    east, top_two, bottom_two = easts[column], uppers[column], lowers[column]
                    upper = _blend(top_two & 255, top_two >> 8, east)
                    lower = _blend(bottom_two & 255, bottom_two >> 8, east)
                    uppers[column] = _blend(upper, lower, souths[column]) + full * full // 2
                if samples == 1:  # The usual case, and a shift is far cheaper than a division.
                    for column in range(columns):
                        line[column] = uppers[column] >> 2 * _WEIGHT_BITS
                else:
                    for column in range(columns):
                        sums[column] += np.int32(uppers[column])
            if samples > 1:
                for column in range(columns):
                    line[column] = np.int32(sums[column] / (samples * full * full))
                    sums[column] = 0
