"""Filters on uint8 images: illumination normalisation, Gabor wavelets and gradient histograms."""

import math
from functools import lru_cache

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, padded_images
from distlbp.kernels.jit import kernel

# The parameters of Tan and Triggs, under the paper's names.
_GAMMA = 0.2
_ALPHA = 0.1
_TAU = 10.0
_INNER_SIGMA = 1.0
_OUTER_SIGMA = 2.0
#: Far above the rounding error of filtering a flat image, far below one grey level's step.
_FLAT = 1e-9

MAX_GABOR_SCALES = 8
MAX_GABOR_ORIENTATIONS = 16
#: A Gabor filter's weights add up to this in magnitude, so that sums stay below 2⁸ · 2⁴² · 2.
_GABOR_UNIT = 2**21
#: Beyond this many standard deviations a Gabor weight would round to 0.
_GABOR_REACH = 6

#: Gradient directions: east, south-east and so on, clockwise.
DIRECTIONS = 8
# The lengths of a step along an axis and along a diagonal, as integers: 17 / 12 is about √2.
_STRAIGHT = 12
_DIAGONAL = 17


def equalize(images: Array) -> Array:
    """Equalise the histogram of each image of a uint8 stack. A flat image stays as it is."""
    equalized = images.copy()
    for image in equalized:
        cumulative = np.bincount(image.ravel(), minlength=256).cumsum()
        above_darkest = np.maximum(cumulative - cumulative[image.min()], 0)
        span = above_darkest[-1]
        if span:
            # 255 * above_darkest / span, rounded to the nearest integer.
            levels = (above_darkest * 510 + span) // (2 * span)
            image[:] = levels.astype(np.uint8)[image]
    return equalized


def tan_triggs(images: Array) -> Array:
    """Gamma, difference of Gaussians and contrast equalisation (Tan and Triggs 2010).

    Takes and returns uint8 (images, height, width). The paper's result, which lies between -10 and
    10, is mapped to 0..255.
    """
    from scipy.ndimage import gaussian_filter

    gamma_table = np.arange(256.0) ** _GAMMA
    normalised = np.full(images.shape, 128, np.uint8)
    for image, out in zip(images, normalised, strict=True):
        bright = gamma_table[image]
        band = gaussian_filter(bright, _INNER_SIGMA) - gaussian_filter(bright, _OUTER_SIGMA)
        band[np.abs(band) < _FLAT] = 0
        if not band.any():
            continue
        powered = np.abs(band) ** _ALPHA
        first_mean = powered.mean()
        second_mean = np.minimum(powered / first_mean, _TAU**_ALPHA).mean()
        squashed = np.tanh(band / ((first_mean * second_mean) ** (1 / _ALPHA) * _TAU))
        out[:] = np.rint(127.5 * (1 + squashed))
    return normalised


def gabor_magnitudes(images: Array, step: int, *, scales: int = 5, orientations: int = 8) -> Array:
    """Magnitudes of the usual Gabor wavelets for faces: k = π/2 / √2^scale, sigma = 2π.

    So wavelengths are 4, 4√2, 8... pixels, each under a round Gaussian whose standard deviation
    is one wavelength and whose integral is 1. The image is mirrored at its border.

    A wavelet is a column filter times a row filter, so filtering, mirroring and downsampling
    together are two matrix products. Their weights are integers, small enough that float64 BLAS
    adds them exactly in any order. The result is thus the same for any batch and CPU.

    Parameters
    ----------
    images : uint8 array (images, height, width)
    step : keep the pixels ``step // 2 :: step`` down and across
    orientations : the waves' directions divide half a turn, from east towards south

    Returns
    -------
    float64 array (images, scales, orientations, rows, columns), in grey levels
    """
    for name, value, limit in (
        ("step", step, max(images.shape[1:], default=1)),
        ("scales", scales, MAX_GABOR_SCALES),
        ("orientations", orientations, MAX_GABOR_ORIENTATIONS),
    ):
        if not 1 <= value <= limit or value != int(value):
            raise DistlbpError(f"Gabor {name} is a whole number from 1 to {limit}; got {value}.")
    images = padded_images(images, f"Gabor filtering with step {step}", step)
    count, height, width = images.shape
    # The wavelets ignore a constant, but their rounded weights would not quite.
    means = images.sum(axis=(1, 2), dtype=np.int64, keepdims=True) // (height * width)
    lines = (images - means).astype(np.float64).reshape(count * height, width)
    rows = len(range(step // 2, height, step))
    columns = len(range(step // 2, width, step))
    magnitudes = np.empty((count, scales, orientations, rows, columns))
    for scale, orientation in np.ndindex(scales, orientations):
        wavelength = 4 * 2 ** (scale / 2)
        angle = math.pi * orientation / orientations
        across = _gabor_matrix(width, step, wavelength, math.cos(angle))
        down = _gabor_matrix(height, step, wavelength, math.sin(angle))
        filtered = (lines @ across.view(np.float64)).view(np.complex128)
        response = down.T @ filtered.reshape(count, height, columns)
        # Not `abs`, which rounds differently on different CPUs.
        magnitudes[:, scale, orientation] = np.sqrt(response.real**2 + response.imag**2)
    magnitudes /= _GABOR_UNIT**2
    return magnitudes


@lru_cache(maxsize=2 * MAX_GABOR_SCALES * MAX_GABOR_ORIENTATIONS)
def _gabor_matrix(length: int, step: int, wavelength: float, direction: float) -> Array:
    """A 1-D Gabor filter as a complex128 matrix, from `length` pixels to every `step`-th one."""
    reach = math.ceil(_GABOR_REACH * wavelength)
    offsets = np.arange(-reach, reach + 1)
    turns = offsets / wavelength
    taps = np.exp(-(turns**2) / 2 + 2j * math.pi * direction * turns)
    taps *= _GABOR_UNIT / (math.sqrt(2 * math.pi) * wavelength)
    mirrored = np.pad(np.arange(length), reach, mode="symmetric")
    kept = np.arange(step // 2, length, step)[:, None]
    matrix = np.zeros((length, len(kept)), np.complex128)
    np.add.at(matrix, (mirrored[kept + reach - offsets], kept // step), taps)
    return frozen(np.rint(matrix), np.complex128)


def gradient_histograms(patches: Array, side: int) -> Array:
    """Sum the gradients of square patches over a grid of cells, by direction.

    A gradient is a central difference, split between the two nearest directions by the
    parallelogram rule. A pixel counts in the four nearest cells bilinearly, so that the sums
    follow even a small shift.

    Parameters
    ----------
    patches : uint8 array (patches, cells × side + 2, cells × side + 2)
    side : the side of a cell, in pixels

    Returns
    -------
    int64 array (patches, cells, cells, 8), in which a difference of one grey level along an axis
    adds 48 × side² in all. Integers make the result the same on every CPU.
    """
    cells = (patches.shape[1] - 2) // side
    # A ring of further cells takes the shares that fall outside the grid.
    sums = np.zeros((len(patches), cells + 2, cells + 2, DIRECTIONS), np.int64)
    _sum_gradients(frozen(patches, np.uint8), side, sums)
    return sums[:, 1:-1, 1:-1]


@kernel
def _sum_gradients(patches: Array, side: int, sums: Array) -> None:
    """Add to `sums`, int64 (patches, cells + 2, cells + 2, directions)."""
    full_weight = 2 * side
    pixels = (sums.shape[1] - 2) * side
    # For each pixel: the cell whose centre lies before it, and its weight in the next cell.
    cell, share = np.divmod(2 * np.arange(pixels) + 1 + side, full_weight)
    for index in range(len(patches)):
        patch = patches[index]
        grid = sums[index]
        for y in range(pixels):
            for x in range(pixels):
                east = np.int64(patch[y + 1, x + 2]) - np.int64(patch[y + 1, x])
                south = np.int64(patch[y + 2, x + 1]) - np.int64(patch[y, x + 1])
                across = abs(east)
                down = abs(south)
                # The gradient lies between one axis and one diagonal, numbered clockwise from east.
                axis = (0 if east > 0 else 4) if across > down else (2 if south > 0 else 6)
                diagonal = (1 if east > 0 else 3) if south > 0 else (7 if east > 0 else 5)
                on_axis = _STRAIGHT * abs(across - down)
                on_diagonal = _DIAGONAL * min(across, down)
                for below in range(2):
                    for right in range(2):
                        weight = share[y] if below else full_weight - share[y]
                        weight *= share[x] if right else full_weight - share[x]
                        grid[cell[y] + below, cell[x] + right, axis] += weight * on_axis
                        grid[cell[y] + below, cell[x] + right, diagonal] += weight * on_diagonal
