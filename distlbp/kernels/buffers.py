"""Arrays laid out for vector loops."""

import math
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

_CACHE_LINE = 64
_SLACK_ELEMENTS = 64


def with_slack(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array that starts on a cache line and that a vector may overrun at its end."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE + _SLACK_ELEMENTS * np.dtype(dtype).itemsize, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return np.ndarray(shape, dtype, memory, start)


def frozen(array: Any, dtype: Any) -> Array:
    """A contiguous read-only view. Numba would compile writable input a second time."""
    view: Array = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def image_stack(images: Array, operator: str, side: int) -> Array:
    """A copy with slack, if an operator which spans `side` pixels can code this stack of images."""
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
    copy = with_slack(images.shape, np.uint8)
    copy[:] = images
    return frozen(copy, np.uint8)
