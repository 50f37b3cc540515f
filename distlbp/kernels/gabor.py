"""Magnitudes of Gabor wavelets, the same bits for any batch and CPU.

A wavelet is a column filter times a row filter, so filtering, mirroring at the border and
downsampling together are two matrix products. Their weights are whole numbers, small enough
that float64 BLAS adds them exactly in any order.
"""

import math
from functools import lru_cache

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, image_stack

MOST_SCALES, MOST_ORIENTATIONS = 8, 16
#: A filter's weights add up to this in magnitude, so that sums stay below 2⁸ · 2⁴² · 2.
_UNIT = 2**21
#: Beyond this many standard deviations a weight would round to 0.
_REACH = 6


def gabor_magnitudes(images: Array, step: int, *, scales: int = 5, orientations: int = 8) -> Array:
    """Filter with the usual wavelets of face recognition: k = π/2 / √2^scale, sigma = 2π.

    So wavelengths are 4, 4√2, 8... pixels, each under a round Gaussian whose standard deviation
    is one wavelength and whose integral is 1. The image is mirrored at its border.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    step : keep the pixels ``step // 2 :: step`` down and across
    orientations : the waves' directions divide half a turn, from east towards south

    Returns
    -------
    float64 array (images, scales, orientations, rows, columns), in grey levels
    """
    for name, value, most in (
        ("step", step, max(images.shape[1:], default=1)),
        ("scales", scales, MOST_SCALES),
        ("orientations", orientations, MOST_ORIENTATIONS),
    ):
        if not 1 <= value <= most or value != int(value):
            raise DistlbpError(f"Gabor {name} is a whole number from 1 to {most}; got {value}.")
    images = image_stack(images, f"Gabor filtering with step {step}", step)
    count, height, width = images.shape
    # The wavelets ignore a constant, but their rounded weights would not quite.
    levels = images.sum(axis=(1, 2), dtype=np.int64, keepdims=True) // (height * width)
    lines = (images - levels).astype(np.float64).reshape(count * height, width)
    rows, columns = (len(range(step // 2, side, step)) for side in (height, width))
    magnitudes = np.empty((count, scales, orientations, rows, columns))
    for scale, orientation in np.ndindex(scales, orientations):
        wavelength, angle = 4 * 2 ** (scale / 2), math.pi * orientation / orientations
        across = _filter_matrix(width, step, wavelength, math.cos(angle))
        down = _filter_matrix(height, step, wavelength, math.sin(angle))
        filtered = (lines @ across.view(np.float64)).view(np.complex128)
        response = down.T @ filtered.reshape(count, height, columns)
        # Not `abs`, which rounds differently on different CPUs.
        magnitudes[:, scale, orientation] = np.sqrt(response.real**2 + response.imag**2)
    magnitudes /= _UNIT**2
    return magnitudes


@lru_cache(maxsize=2 * MOST_SCALES * MOST_ORIENTATIONS)
def _filter_matrix(length: int, step: int, wavelength: float, direction: float) -> Array:
    """complex128 (length, outputs): what each pixel of a line adds to each one that is kept."""
    reach = math.ceil(_REACH * wavelength)
    offsets = np.arange(-reach, reach + 1)
    turns = offsets / wavelength
    taps = np.exp(-(turns**2) / 2 + 2j * math.pi * direction * turns)
    taps *= _UNIT / (math.sqrt(2 * math.pi) * wavelength)
    mirrored = np.pad(np.arange(length), reach, mode="symmetric")
    kept = np.arange(step // 2, length, step)[:, None]
    matrix = np.zeros((length, len(kept)), np.complex128)
    np.add.at(matrix, (mirrored[kept + reach - offsets], kept // step), taps)
    return frozen(np.rint(matrix), np.complex128)
