"""Multi-scale block LBP codes from integral images (Liao et al. 2007, sections 2 and 3)."""

from collections.abc import Sequence

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, image_stack, with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import convert, item, last, load, running_sum, splat, store, where

_LANES = 32
#: The largest scale whose block sums fit 32 bits.
MOST_SCALE = 3 * 4096
# An integral image may wrap, so long as the block sums taken from it fit.
_MOST_16_BIT_SCALE = 3 * 16
#: Blocks down and across from the centre.
_CLOCKWISE = np.array([(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)])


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
    blocks = frozen(np.asarray(scales) // 3, np.int64)
    neighbours = np.outer(blocks, _CLOCKWISE @ [pitch, 1])
    if count:
        _code_images(images, blocks, neighbours, scratch[0], scratch[1], starts, codes)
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
    blocks: Array,
    neighbours: Array,
    integral: Array,
    sums: Array,
    starts: Array,
    codes: Array,
) -> None:
    height, width, pitch = images.shape[1], images.shape[2], integral.shape[1]
    for index in range(images.shape[0]):
        for y in range(height):  # The integral image.
            carried = splat(item(integral, 0), _LANES)
            for x in range(0, width, _LANES):
                row = load(images, (index * height + y) * width + x, _LANES)
                along_row = running_sum(convert(row, integral.dtype.type)) + carried
                carried, above = last(along_row), y * pitch + x + 1
                store(integral, above + pitch, along_row + load(integral, above, _LANES))
        for scale in range(blocks.shape[0]):
            block = item(blocks, scale)
            for y in range(height - block + 1):  # The sum of every block.
                for top in range(y * pitch, y * pitch + width - block + 1, _LANES):
                    low = top + block * pitch
                    right = load(integral, low + block, _LANES) - load(
                        integral, top + block, _LANES
                    )
                    left = load(integral, low, _LANES) - load(integral, top, _LANES)
                    store(sums, top, right - left)
            rows, columns = height - 3 * block + 1, width - 3 * block + 1
            start = item(starts, scale) + index * rows * columns
            for y in range(rows):
                for x in range(0, columns, _LANES):
                    middle = (y + block) * pitch + x + block
                    centre, code = load(sums, middle, _LANES), splat(np.uint8(0), _LANES)
                    for bit in range(8):
                        other = load(sums, middle + item(neighbours, 8 * scale + bit), _LANES)
                        code = where(
                            other >= centre, code + splat(np.uint8(128 >> bit), _LANES), code
                        )
                    store(codes, start + y * columns + x, code)
