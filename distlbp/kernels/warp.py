"""Affine resampling that gives the same pixels on every CPU, which SIMD libraries do not."""

import math

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel

_FRACTION_BITS = 24
_WEIGHT_BITS = 10


def warp(images: Array, to_source: Array, shape: tuple[int, int]) -> Array:
    """Resample images bilinearly, averaging over each pixel's footprint when shrinking.

    Pixel centres are at whole coordinates, and the edge is repeated beyond the image.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    to_source : float array (2, 3) or (images, 2, 3), from output (x, y, 1) to source (x, y)
    shape : output height and width
    """
    matrices = np.broadcast_to(to_source, (len(images), 2, 3))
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


@kernel
def _warp(images: Array, matrices: Array, warped: Array) -> None:
    one, full = 1 << _FRACTION_BITS, 1 << _WEIGHT_BITS
    dropped = _FRACTION_BITS - _WEIGHT_BITS
    height, width = images.shape[1:]
    most_x, most_y = (width - 1) * one, (height - 1) * one
    sums = np.empty(warped.shape[2], np.int64)
    for index in range(len(images)):
        image, m = images[index], matrices[index]
        step_across = math.sqrt(m[0, 0] * m[0, 0] + m[1, 0] * m[1, 0])
        step_down = math.sqrt(m[0, 1] * m[0, 1] + m[1, 1] * m[1, 1])
        # Bilinear sampling covers one source pixel; more samples spread over the remainder.
        across, down = max(1, math.ceil(step_across - 0.1)), max(1, math.ceil(step_down - 0.1))
        gap_across = (1 - 1 / step_across) / (across - 1) if across > 1 else 0.0
        gap_down = (1 - 1 / step_down) / (down - 1) if down > 1 else 0.0
        step_x, step_y = round(m[0, 0] * one), round(m[1, 0] * one)
        divisor = across * down * full * full
        for row in range(warped.shape[1]):
            for column in range(len(sums)):
                sums[column] = divisor // 2
            for sample in range(across * down):
                u = (sample % across - (across - 1) / 2) * gap_across
                v = (sample // across - (down - 1) / 2) * gap_down + row
                start_x = round((m[0, 0] * u + m[0, 1] * v + m[0, 2]) * one) + (1 << dropped - 1)
                start_y = round((m[1, 0] * u + m[1, 1] * v + m[1, 2]) * one) + (1 << dropped - 1)
                for column in range(len(sums)):
                    x = min(max(start_x + column * step_x, 0), most_x)
                    y = min(max(start_y + column * step_y, 0), most_y)
                    left, top = np.uint64(x >> _FRACTION_BITS), np.uint64(y >> _FRACTION_BITS)
                    right, bottom = left + np.uint64(x < most_x), top + np.uint64(y < most_y)
                    east, south = x >> dropped & full - 1, y >> dropped & full - 1
                    upper = image[top, left] * (full - east) + image[top, right] * east
                    lower = image[bottom, left] * (full - east) + image[bottom, right] * east
                    sums[column] += upper * (full - south) + lower * south
            line = warped[index, row]
            if across * down == 1:  # The usual case, and a shift is far cheaper than a division.
                for column in range(len(sums)):
                    line[column] = sums[column] >> 2 * _WEIGHT_BITS
            else:
                for column in range(len(sums)):
                    line[column] = np.uint8(sums[column] / divisor)
