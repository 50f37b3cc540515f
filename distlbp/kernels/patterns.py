"""Local binary patterns in exact integer arithmetic: circular LBP, CBP and multi-block LBP.

The kernels code `_LANES` neighbouring pixels at a time. The last vector of a row overruns into the
next row, which is written afterwards, or into the array's padding.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, padded_empty, padded_images
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.simd import convert, item, last, load, running_sum, splat, store, where

_LANES = 32

MAX_RADIUS = 16
UNIFORM_BINS = 59
# On a diagonal, a sample minus the centre is a + b√2 with integers a and b. No fraction with a
# smaller denominator lies between √2 and this convergent, so its sign, and a tie, are exact.
_ROOT_TWO_NUMERATOR = 665_857
_ROOT_TWO_DENOMINATOR = 470_832
#: The four bilinear weights of a sample add up to this.
TAP_UNIT = 2 * _ROOT_TWO_DENOMINATOR

#: The numbers of neighbours whose CBP codes fit a byte.
CBP_POINTS = (4, 6, 8, 10, 12)
MAX_CBP_THRESHOLD = 255
#: No difference is this low, so it turns off the test for negative differences.
_NO_LOWER_THRESHOLD = -(2**31)

#: The largest MB-LBP scale whose block sums fit 32 bits.
MAX_MBLBP_SCALE = 3 * 4096
#: An integral image may wrap around, as long as the block sums taken from it fit.
_MAX_16_BIT_SCALE = 3 * 16
#: The eight neighbours, in blocks down and across from the centre.
_CLOCKWISE = np.array([(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)])


@cache
def circle_taps(points: int, radius: int) -> Array:
    """Bilinear taps of points on a circle, from east anticlockwise.

    Returns int64 (points, 4, 3): row offset, column offset and weight out of `TAP_UNIT`. Taps at
    multiples of 45° keep ties exact; others are rounded.
    """
    if not 1 <= radius <= MAX_RADIUS or radius != int(radius):
        raise DistlbpError(f"A radius is a whole number from 1 to {MAX_RADIUS}; got {radius}.")
    taps = np.zeros((points, 4, 3), np.int64)
    for point in range(points):
        angle = 2 * math.pi * point / points
        y = round(-radius * math.sin(angle), 12)
        x = round(radius * math.cos(angle), 12)
        near_y = math.floor(abs(y))
        near_x = math.floor(abs(x))
        # A point lies a fraction of a pixel beyond its near corner. The fractions, and their
        # product, are in units of 1 / TAP_UNIT. On a diagonal, both coordinates are radius / √2.
        if abs(y) == abs(x):
            fraction_y = fraction_x = radius * _ROOT_TWO_NUMERATOR - near_x * TAP_UNIT
            fraction_xy = (radius**2 + 2 * near_x**2) * _ROOT_TWO_DENOMINATOR - (
                2 * radius * near_x * _ROOT_TWO_NUMERATOR
            )
        else:
            fraction_y = round(abs(y) % 1 * TAP_UNIT)
            fraction_x = round(abs(x) % 1 * TAP_UNIT)
            fraction_xy = round(fraction_y * fraction_x / TAP_UNIT)
        far_y = math.ceil(abs(y))
        far_x = math.ceil(abs(x))
        taps[point] = [
            (near_y, near_x, TAP_UNIT - fraction_y - fraction_x + fraction_xy),
            (near_y, far_x, fraction_x - fraction_xy),
            (far_y, near_x, fraction_y - fraction_xy),
            (far_y, far_x, fraction_xy),
        ]
        taps[point] *= [-1 if y < 0 else 1, -1 if x < 0 else 1, 1]
    return frozen(taps, np.int64)


@cache
def uniform_table() -> Array:
    """Map the 58 codes with at most two transitions to 0..57 in order, and the rest to 58."""
    codes = np.arange(256, dtype=np.uint8)
    rotated = codes << 1 | codes >> 7
    is_uniform = np.bitwise_count(codes ^ rotated) <= 2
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
    return _code_circles(_lbp_kernel, "LBP", images, 8, radius)


def cbp_bins(points: int) -> int:
    """The number of CBP codes: a bit for each pair of opposite points, and one for the centre."""
    return 1 << (points // 2 + 1)


def cbp_codes(
    images: Array, radius: int, *, points: int = 8, threshold: int, signed: bool = False
) -> Array:
    """Centralized binary patterns (Fu and Wei 2009, equations 2 to 4) wherever the circle fits.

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
    if points not in CBP_POINTS:
        raise DistlbpError(f"CBP's points must be one of {CBP_POINTS}; got {points}.")
    if not 0 <= threshold <= MAX_CBP_THRESHOLD or threshold != int(threshold):
        raise DistlbpError(
            f"CBP's threshold is a whole number from 0 to {MAX_CBP_THRESHOLD}; got {threshold}."
        )
    above = int(threshold) * TAP_UNIT
    below = _NO_LOWER_THRESHOLD if signed else -above
    return _code_circles(_cbp_kernel, "CBP", images, points, radius, above, below)


def mblbp_codes(images: Array, scales: Sequence[int]) -> list[Array]:
    """Multi-scale block LBP (Liao et al. 2007, sections 2 and 3) wherever the filter fits.

    A block whose sum is at least the centre's gives 1. North-west is 128, then clockwise.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    scales : sides of the whole filter, multiples of 3

    Returns
    -------
    One uint8 array (images, height - scale + 1, width - scale + 1) for each scale, indexed by
    the filter's top left corner.

    Examples
    --------
    >>> image = np.array([[[9, 0, 0], [7, 5, 0], [0, 0, 0]]], np.uint8)
    >>> mblbp_codes(image, [3])[0]
    array([[[129]]], dtype=uint8)
    """
    for scale in scales:
        if scale % 3 or not 3 <= scale <= MAX_MBLBP_SCALE:
            raise DistlbpError(
                f"An MB-LBP scale is a multiple of 3 from 3 to {MAX_MBLBP_SCALE}; got {scale}."
            )
    images = padded_images(images, f"MB-LBP at scale {max(scales)}", max(scales))
    count, height, width = images.shape
    shapes = [(count, height - scale + 1, width - scale + 1) for scale in scales]
    sizes = [math.prod(shape) for shape in shapes]
    # All scales share one buffer. A gap after each takes the overrun of its last row.
    starts = np.cumsum([0, *(size + _LANES for size in sizes)])
    codes = padded_empty((starts[-1],), np.uint8)
    sum_type = np.uint16 if max(scales) <= _MAX_16_BIT_SCALE else np.uint32
    pitch = (width // _LANES + 2) * _LANES
    scratch = padded_empty((2, height + 1, pitch), sum_type)
    scratch[:] = 0
    blocks = frozen(np.asarray(scales) // 3, np.int64)
    neighbours = np.outer(blocks, _CLOCKWISE @ [pitch, 1])
    if count:
        _mblbp_kernel(images, blocks, neighbours, scratch[0], scratch[1], starts, codes)
    return [
        codes[start : start + size].reshape(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=False)
    ]


def semb_table(code_counts: Array, kept: int) -> Array:
    """The lookup table of statistically effective MB-LBP (Liao et al. 2007, equations 2 and 3).

    `code_counts` says how often each code occurs. The uint8 result maps the `kept` commonest codes
    to their ranks, and the rest to `kept`. Of equally common codes, the lower comes first.
    """
    table = np.full(len(code_counts), kept, np.uint8)
    commonest_first = np.argsort(-code_counts.astype(np.int64), kind="stable")
    table[commonest_first[:kept]] = np.arange(kept)
    return table


def _code_circles(
    code: Callable[..., None], name: str, images: Array, points: int, radius: int, *thresholds: int
) -> Array:
    """Check the images, and run the LBP or the CBP kernel over them with a circle's taps."""
    taps = circle_taps(points, radius)
    images = padded_images(images, f"{name} with radius {radius}", 2 * radius + 1)
    count, height, width = images.shape
    codes = padded_empty((count, height - 2 * radius, width - 2 * radius), np.uint8)
    offsets = frozen(taps[..., 0] * width + taps[..., 1], np.int64)
    weights = frozen(taps[..., 2], np.int32)
    pixels = padded_empty((height * width,), np.int32)
    flat_images = images.reshape(count, height * width)
    if count:
        code(flat_images, radius, offsets, weights, *thresholds, pixels, codes)
    return codes


@kernel
def _lbp_kernel(
    images: Array, radius: int, offsets: Array, weights: Array, pixels: Array, codes: Array
) -> None:
    """Fill `codes` from flattened images. `pixels` is scratch for one image, widened to int32.

    `offsets` and `weights` are (points, 4): each tap's distance from the centre in a flattened
    image, and its bilinear weight.
    """
    count, rows, columns = codes.shape
    width = columns + 2 * radius
    area = images.shape[1]
    for index in range(count):
        for at in range(0, area, _LANES):
            store(pixels, at, convert(load(images, index * area + at, _LANES), np.int32))
        for y in range(rows):
            for x in range(0, columns, _LANES):
                middle = (y + radius) * width + x + radius
                centre = load(pixels, middle, _LANES)
                scaled_centre = centre * splat(np.int32(TAP_UNIT), _LANES)
                code = splat(np.uint8(0), _LANES)
                # Even points lie on a pixel. The odd point after each is interpolated from four.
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


@kernel
def _cbp_kernel(
    images: Array,
    radius: int,
    offsets: Array,
    weights: Array,
    above: int,
    below: int,
    pixels: Array,
    codes: Array,
) -> None:
    """As `_lbp_kernel`. A difference sets its bit if it is at least `above` or at most `below`."""
    count, rows, columns = codes.shape
    width = columns + 2 * radius
    area = images.shape[1]
    points = offsets.shape[0]
    pairs = points // 2
    pair_above = splat(np.int32(above), _LANES)
    pair_below = splat(np.int32(below), _LANES)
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
                code = splat(np.uint8(0), _LANES)
                excess = splat(np.int64(0), _LANES)
                for pair in range(pairs):
                    neighbour = _sample_circle(pixels, middle, offsets, weights, pair)
                    opposite = _sample_circle(pixels, middle, offsets, weights, pair + pairs)
                    difference = neighbour - opposite
                    code = _set_bit_outside(code, pair, difference, pair_above, pair_below)
                    excess = excess + convert(two_centres - neighbour - opposite, np.int64)
                code = _set_bit_outside(code, pairs, excess, centre_above, centre_below)
                store(codes, (index * rows + y) * columns + x, code)


@inline
def _sample_circle(pixels: Array, middle: int, offsets: Array, weights: Array, point: int) -> Array:
    """Interpolate one point of the circle, for a vector of centres that starts at `middle`."""
    sample: Array = splat(np.int32(0), _LANES)
    for tap in range(4):
        if weights[point, tap]:
            corner = load(pixels, middle + offsets[point, tap], _LANES)
            sample = sample + corner * splat(weights[point, tap], _LANES)
    return sample


@inline
def _set_bit_outside(code: Array, bit: int, difference: Array, above: Array, below: Array) -> Array:
    """Set a bit of the code in the lanes whose difference reaches either threshold."""
    with_bit = code + splat(np.uint8(1 << bit), _LANES)
    chosen: Array = where(difference >= above, with_bit, where(difference <= below, with_bit, code))
    return chosen


@kernel
def _mblbp_kernel(
    images: Array,
    blocks: Array,
    neighbours: Array,
    integral: Array,
    sums: Array,
    starts: Array,
    codes: Array,
) -> None:
    """Write each scale's codes into the flat array `codes`, from its entry in `starts` on.

    `blocks` holds each scale's block side, and `neighbours` (scales, 8) the offsets of the outer
    blocks in `sums`. `integral` and `sums` are zeroed scratch for one image.
    """
    height = images.shape[1]
    width = images.shape[2]
    pitch = integral.shape[1]
    for index in range(images.shape[0]):
        # The integral image: a running sum along each row, plus the row above.
        for y in range(height):
            carried = splat(item(integral, 0), _LANES)  # Zeros, of the integral's type.
            for x in range(0, width, _LANES):
                row = load(images, (index * height + y) * width + x, _LANES)
                along_row = running_sum(convert(row, integral.dtype.type)) + carried
                carried = last(along_row)
                above = y * pitch + x + 1
                store(integral, above + pitch, along_row + load(integral, above, _LANES))
        for scale in range(blocks.shape[0]):
            block = item(blocks, scale)
            # The sum of the block at every position, from four corners of the integral image.
            for y in range(height - block + 1):
                for top in range(y * pitch, y * pitch + width - block + 1, _LANES):
                    bottom = top + block * pitch
                    top_right = load(integral, top + block, _LANES)
                    right = load(integral, bottom + block, _LANES) - top_right
                    left = load(integral, bottom, _LANES) - load(integral, top, _LANES)
                    store(sums, top, right - left)
            # Compare the centre block's sum with those of its eight neighbours.
            rows = height - 3 * block + 1
            columns = width - 3 * block + 1
            start = item(starts, scale) + index * rows * columns
            for y in range(rows):
                for x in range(0, columns, _LANES):
                    middle = (y + block) * pitch + x + block
                    centre = load(sums, middle, _LANES)
                    code = splat(np.uint8(0), _LANES)
                    for bit in range(8):
                        other = load(sums, middle + item(neighbours, 8 * scale + bit), _LANES)
                        with_bit = code + splat(np.uint8(128 >> bit), _LANES)
                        code = where(other >= centre, with_bit, code)
                    store(codes, start + y * columns + x, code)
