"""Centralized binary patterns (Fu and Wei 2009, equations 2 to 4), in integer arithmetic."""

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, image_stack, with_slack
from distlbp.kernels.circular import TAP_UNIT, circle_taps
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import convert, load, splat, store, where

_LANES = 32
#: The counts of neighbours whose codes fit a byte.
POINTS = (4, 6, 8, 10, 12)
MOST_THRESHOLD = 255
_NEVER = -(2**31)


def cbp_bins(points: int) -> int:
    """How many codes there are: a bit for each opposite pair, and one for the centre."""
    return 2 << points // 2


def cbp_codes(
    images: Array, radius: int, *, points: int = 8, threshold: int, signed: bool = False
) -> Array:
    """CBP(points, radius) at every pixel whose circle fits.

    Bit m tests neighbour m minus the one opposite, from east anticlockwise. The highest bit
    tests the centre minus the mean of the centre and its neighbours. Ties are exact with 4 or 8
    points; other bilinear weights are rounded to about a millionth.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    threshold : C of equation 2, in grey levels: a difference x gives 1 if ``|x| >= C``
    signed : test ``x >= C`` instead, which tells dark-to-light from light-to-dark

    Returns
    -------
    uint8 array (images, height - 2 radius, width - 2 radius), below `cbp_bins(points)`

    Examples
    --------
    >>> image = np.array([[[0, 0, 0], [9, 0, 0], [0, 0, 0]]], np.uint8)
    >>> cbp_codes(image, 1, threshold=5)
    array([[[1]]], dtype=uint8)
    """
    if points not in POINTS:
        raise DistlbpError(f"CBP's points must be one of {POINTS}; got {points}.")
    if not 0 <= threshold <= MOST_THRESHOLD or threshold != int(threshold):
        raise DistlbpError(
            f"CBP's threshold is a whole number from 0 to {MOST_THRESHOLD}; got {threshold}."
        )
    taps = circle_taps(points, radius)
    images = image_stack(images, f"CBP with radius {radius}", 2 * radius + 1)
    count, height, width = images.shape
    codes = with_slack((count, height - 2 * radius, width - 2 * radius), np.uint8)
    offsets = frozen(taps[..., 0] * width + taps[..., 1], np.int64)
    weights = frozen(taps[..., 2], np.int32)
    pixels = with_slack((height * width,), np.int32)
    above = int(threshold) * TAP_UNIT
    below = _NEVER if signed else -above
    flat_images = images.reshape(count, height * width)
    if count:
        _code_images(flat_images, radius, offsets, weights, above, below, pixels, codes)
    return codes


@kernel
def _code_images(
    images: Array,
    radius: int,
    offsets: Array,
    weights: Array,
    above: int,
    below: int,
    pixels: Array,
    codes: Array,
) -> None:
    count, rows, columns = codes.shape
    width, area, points = columns + 2 * radius, images.shape[1], offsets.shape[0]
    pairs = points // 2
    pair_above, pair_below = splat(np.int32(above), _LANES), splat(np.int32(below), _LANES)
    # The centre's test is multiplied through by points + 1, which outgrows 32 bits.
    centre_above = splat(np.int64(above * (points + 1)), _LANES)
    centre_below = splat(np.int64(below * (points + 1)), _LANES)
    for index in range(count):
        for at in range(0, area, _LANES):
            store(pixels, at, convert(load(images, index * area + at, _LANES), np.int32))
        for y in range(rows):
            for x in range(0, columns, _LANES):
                middle = (y + radius) * width + x + radius
                two_centres = load(pixels, middle, _LANES) * splat(np.int32(2 * TAP_UNIT), _LANES)
                code, excess = splat(np.uint8(0), _LANES), splat(np.int64(0), _LANES)
                for pair in range(pairs):
                    near = _sample(pixels, middle, offsets, weights, pair)
                    far = _sample(pixels, middle, offsets, weights, pair + pairs)
                    code = _with_bit(code, pair, near - far, pair_above, pair_below)
                    excess = excess + convert(two_centres - near - far, np.int64)
                code = _with_bit(code, pairs, excess, centre_above, centre_below)
                store(codes, (index * rows + y) * columns + x, code)


@inline
def _sample(pixels: Array, middle: int, offsets: Array, weights: Array, point: int) -> Array:
    sample: Array = splat(np.int32(0), _LANES)
    for tap in range(4):
        if weights[point, tap]:
            corner = load(pixels, middle + offsets[point, tap], _LANES)
            sample = sample + corner * splat(weights[point, tap], _LANES)
    return sample


@inline
def _with_bit(code: Array, bit: int, difference: Array, above: Array, below: Array) -> Array:
    raised = code + splat(np.uint8(1 << bit), _LANES)
    chosen: Array = where(difference >= above, raised, where(difference <= below, raised, code))
    return chosen
