"""Circular LBP(8, R) with bilinear sampling, in exact integer arithmetic."""

import math
from functools import cache

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, image_stack, with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import convert, item, load, splat, store, where

_LANES = 32
MOST_RADIUS = 16
UNIFORM_BINS = 59

# On a diagonal, a sample minus the centre is a + b√2 with integers a and b. No fraction with a
# smaller denominator lies between √2 and this convergent, so its sign, and a tie, are exact.
_ROOT_TWO_NUMERATOR, _ROOT_TWO_DENOMINATOR = 665_857, 470_832
#: The four weights of a sample add up to this.
TAP_UNIT = 2 * _ROOT_TWO_DENOMINATOR


@cache
def circle_taps(points: int, radius: int) -> Array:
    """Bilinear taps of points on a circle, from east anticlockwise.

    Returns int64 (points, 4, 3): row offset, column offset and weight out of `TAP_UNIT`. Taps at
    multiples of 45° keep ties exact; others are rounded.
    """
    if not 1 <= radius <= MOST_RADIUS or radius != int(radius):
        raise DistlbpError(f"A radius is a whole number from 1 to {MOST_RADIUS}; got {radius}.")
    taps = np.zeros((points, 4, 3), np.int64)
    for point in range(points):
        angle = 2 * math.pi * point / points
        y, x = round(-radius * math.sin(angle), 12), round(radius * math.cos(angle), 12)
        near_y, near_x = math.floor(abs(y)), math.floor(abs(x))
        if abs(y) == abs(x):
            beyond_y = beyond_x = radius * _ROOT_TWO_NUMERATOR - near_x * TAP_UNIT
            beyond_both = (radius**2 + 2 * near_x**2) * _ROOT_TWO_DENOMINATOR - (
                2 * radius * near_x * _ROOT_TWO_NUMERATOR
            )
        else:
            beyond_y, beyond_x = round(abs(y) % 1 * TAP_UNIT), round(abs(x) % 1 * TAP_UNIT)
            beyond_both = round(beyond_y * beyond_x / TAP_UNIT)
        far_y, far_x = math.ceil(abs(y)), math.ceil(abs(x))
        taps[point] = [
            (near_y, near_x, TAP_UNIT - beyond_y - beyond_x + beyond_both),
            (near_y, far_x, beyond_x - beyond_both),
            (far_y, near_x, beyond_y - beyond_both),
            (far_y, far_x, beyond_both),
        ]
        taps[point] *= [-1 if y < 0 else 1, -1 if x < 0 else 1, 1]
    return frozen(taps, np.int64)


@cache
def uniform_table() -> Array:
    """Map the 58 codes with at most two transitions to 0..57 in order, and the rest to 58."""
    codes = np.arange(256, dtype=np.uint8)
    is_uniform = np.bitwise_count(codes ^ (codes << 1 | codes >> 7)) <= 2
    return frozen(np.where(is_uniform, np.cumsum(is_uniform) - 1, UNIFORM_BINS - 1), np.uint8)


def lbp_codes(images: Array, radius: int) -> Array:
    """LBP(8, radius) at every pixel whose circle fits.

    A neighbour at least as bright as the centre gives 1. East is 1, then anticlockwise.

    Parameters
    ----------
    images : uint8 array (images, height, width)

    Returns
    -------
    uint8 array (images, height - 2 radius, width - 2 radius)
    """
    taps = circle_taps(8, radius)
    images = image_stack(images, f"LBP with radius {radius}", 2 * radius + 1)
    count, height, width = images.shape
    codes = with_slack((count, height - 2 * radius, width - 2 * radius), np.uint8)
    offsets = frozen(taps[..., 0] * width + taps[..., 1], np.int64)
    weights = frozen(taps[..., 2], np.int32)
    pixels = with_slack((height * width,), np.int32)
    if count:
        _code_images(images.reshape(count, height * width), radius, offsets, weights, pixels, codes)
    return codes


@kernel
def _code_images(
    images: Array, radius: int, offsets: Array, weights: Array, pixels: Array, codes: Array
) -> None:
    count, rows, columns = codes.shape
    width, area = columns + 2 * radius, images.shape[1]
    for index in range(count):
        for at in range(0, area, _LANES):
            store(pixels, at, convert(load(images, index * area + at, _LANES), np.int32))
        for y in range(rows):
            for x in range(0, columns, _LANES):
                middle = (y + radius) * width + x + radius
                centre = load(pixels, middle, _LANES)
                scaled_centre = centre * splat(np.int32(TAP_UNIT), _LANES)
                code = splat(np.uint8(0), _LANES)
                for point in range(0, 8, 2):
                    on_axis = load(pixels, middle + item(offsets, 4 * point), _LANES) >= centre
                    code = where(on_axis, code + splat(np.uint8(1 << point), _LANES), code)
                    sample = splat(np.int32(0), _LANES)
                    for tap in range(4 * point + 4, 4 * point + 8):
                        corner = load(pixels, middle + item(offsets, tap), _LANES)
                        sample = sample + corner * splat(item(weights, tap), _LANES)
                    diagonal = sample >= scaled_centre
                    code = where(diagonal, code + splat(np.uint8(2 << point), _LANES), code)
                store(codes, (index * rows + y) * columns + x, code)
