"""Multi-scale block LBP codes from integral images (Liao et al. 2007, sections 2 and 3)."""

from collections.abc import Sequence

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, image_stack, with_slack
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import convert, last, load, running_sum, splat, store, where

_LANES = 32
#: The largest scale whose block sums fit 32 bits.
MOST_SCALE = 3 * 4096
# An integral image may wrap, so long as the block sums taken from it fit.
_MOST_16_BIT_SCALE = 3 * 16


def mblbp_codes(images: Array, scales: Sequence[int]) -> list[Array]:
    """Code every position where the filter fits, at each scale.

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
        if scale % 3 or not 3 <= scale <= MOST_SCALE:
            raise DistlbpError(
                f"An MB-LBP scale is a multiple of 3 from 3 to {MOST_SCALE}; got {scale}."
            )
    images = image_stack(images, f"MB-LBP at scale {max(scales)}", max(scales))
    count, height, width = images.shape
    shapes = [(count, height - scale + 1, width - scale + 1) for scale in scales]
    sizes = [n * rows * columns for n, rows, columns in shapes]
    # A gap between scales takes the overrun of each one's last row.
    starts = np.cumsum([0, *(size + _LANES for size in sizes)])
    codes = with_slack((starts[-1],), np.uint8)
    sum_type = np.uint16 if max(scales) <= _MOST_16_BIT_SCALE else np.uint32
    pitch = (width // _LANES + 2) * _LANES
    scratch = with_slack((2, height + 1, pitch), sum_type)
    scratch[:] = 0
    pixels = with_slack((height * width,), np.uint8)
    blocks = frozen(np.asarray(scales) // 3, np.int64)
    flat_images = images.reshape(count, height * width)
    _code_images(flat_images, width, blocks, pixels, scratch[0], scratch[1], starts, codes)
    return [
        codes[start : start + size].reshape(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=False)
    ]


def semb_table(code_counts: Array, kept: int) -> Array:
    """Map the `kept` commonest codes to their ranks, and the rest to `kept` (equations 2, 3).

    The lower code comes first on equal counts. Takes and returns a value for each code.
    """
    table = np.full(len(code_counts), kept, np.uint8)
    table[np.argsort(-code_counts.astype(np.int64), kind="stable")[:kept]] = np.arange(kept)
    return table


@kernel
def _code_images(
    images: Array,
    width: int,
    blocks: Array,
    pixels: Array,
    integral: Array,
    sums: Array,
    starts: Array,
    codes: Array,
) -> None:
    height = len(integral) - 1
    for index in range(len(images)):
        # The caller's array has no slack for a vector to overrun.
        image = images[index]
        for pixel in range(len(image)):
            pixels[pixel] = image[pixel]
        _integrate(pixels, height, width, integral)
        for scale in range(len(blocks)):
            block = blocks[scale]
            rows, columns = height - 3 * block + 1, width - 3 * block + 1
            _sum_blocks(integral, height, width, block, sums)
            _compare_blocks(
                sums, block, rows, columns, codes, starts[scale] + index * rows * columns
            )


@inline
def _integrate(pixels: Array, height: int, width: int, integral: Array) -> None:
    pitch = integral.shape[1]
    for y in range(height):
        carried = splat(integral[0, 0], _LANES)
        for x in range(0, width, _LANES):
            row = convert(load(pixels, y * width + x, _LANES), integral.dtype.type)
            along_row = running_sum(row) + carried
            carried = last(along_row)
            above = y * pitch + x + 1
            store(integral, above + pitch, along_row + load(integral, above, _LANES))


@inline
def _sum_blocks(integral: Array, height: int, width: int, block: int, sums: Array) -> None:
    pitch = integral.shape[1]
    for y in range(height - block + 1):
        for top in range(y * pitch, y * pitch + width - block + 1, _LANES):
            bottom = top + block * pitch
            right = load(integral, bottom + block, _LANES) - load(integral, top + block, _LANES)
            store(sums, top, right - (load(integral, bottom, _LANES) - load(integral, top, _LANES)))


@inline
def _compare_blocks(
    sums: Array, block: int, rows: int, columns: int, codes: Array, start: int
) -> None:
    pitch = sums.shape[1]
    east, south = block, block * pitch
    clockwise = (
        -south - east,
        -south,
        east - south,
        east,
        south + east,
        south,
        south - east,
        -east,
    )
    for y in range(rows):
        for x in range(0, columns, _LANES):
            middle = y * pitch + x + south + east
            centre = load(sums, middle, _LANES)
            code = splat(np.uint8(0), _LANES)
            for bit in range(8):
                at_least = load(sums, middle + clockwise[bit], _LANES) >= centre
                code = where(at_least, code + splat(np.uint8(128 >> bit), _LANES), code)
            store(codes, start + y * columns + x, code)
