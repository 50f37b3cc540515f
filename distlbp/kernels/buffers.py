"""Allocate and lay out arrays as the kernels need them."""

import math
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

_CACHE_LINE_BYTES = 64
#: The most lanes that a vector reads or writes past the end of an array.
_PADDING_ELEMENTS = 64
_TRANSPOSE_BAND_ROWS = 128


def padded_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """Like `np.empty`, but aligned to a cache line and padded, so a vector may overrun its end."""
    size = (math.prod(shape) + _PADDING_ELEMENTS) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return np.ndarray(shape, dtype, memory, start)


def frozen(array: Any, dtype: Any) -> Array:
    """A C-contiguous, read-only view of `array` as `dtype`, copied only if it must be.

    Numba compiles a kernel once for writable and once for read-only arrays. Passing every input as
    read-only saves the second compilation.
    """
    view: Array = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def padded_images(images: Array, operator: str, side: int) -> Array:
    """Check a uint8 stack (images, height, width), and return a padded, read-only copy.

    `operator` names the filter in errors, and `side` is the number of pixels that it spans.
    """
    if images.dtype != np.uint8 or images.ndim != 3:
        raise DistlbpError(
            f"{operator} needs uint8 images of shape (images, height, width); "
            f"got {images.dtype} of shape {images.shape}."
        )
    if min(images.shape[1:]) < side:
        raise DistlbpError(
            f"{operator} needs images of at least {side}×{side} pixels; "
            f"got {images.shape[1]}×{images.shape[2]}."
        )
    copy = padded_empty(images.shape, np.uint8)
    copy[:] = images
    return frozen(copy, np.uint8)


def round_up(count: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `count`."""
    return count + -count % multiple


def ceil_divide(count: int, size: int) -> int:
    """How many groups of `size` it takes to hold `count` items."""
    return -(-count // size)


def odd_pitch(length: int, itemsize: int) -> int:
    """A row length above `length` that spans an odd number of cache lines.

    The elements of a column then fall into different cache sets, and do not evict each other.
    """
    line = _CACHE_LINE_BYTES // itemsize
    lines = length // line + 1
    return (lines | 1) * line


def transposed(tile: Array) -> Array:
    """A contiguous float32 transpose, several times faster than NumPy's on a large tile."""
    flipped = np.empty(tile.shape[::-1], np.float32)
    # The rows of a tile are a power of two apart, so a column of it shares one cache set.
    # Bands of rows therefore pass through a padded buffer.
    padded = np.empty((_TRANSPOSE_BAND_ROWS, odd_pitch(tile.shape[1], 4)), np.float32)
    for top in range(0, len(tile), _TRANSPOSE_BAND_ROWS):
        band = padded[: len(tile) - top, : tile.shape[1]]
        band[:] = tile[top : top + _TRANSPOSE_BAND_ROWS]
        flipped[:, top : top + _TRANSPOSE_BAND_ROWS] = band.T
    return flipped
