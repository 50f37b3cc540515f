"""Illumination normalisation of uint8 stacks (images, height, width)."""

import numpy as np

from distlbp.arrays import Array

_GAMMA, _ALPHA, _TAU = 0.2, 0.1, 10.0
_INNER_SIGMA, _OUTER_SIGMA = 1.0, 2.0
# Far above the rounding error of filtering a flat image, far below one grey level's step.
_FLAT = 1e-9


def equalize(images: Array) -> Array:
    """Spread each image's grey levels by their cumulative histogram. Flat images stay."""
    equalized = images.copy()
    for image in equalized:
        cumulative = np.bincount(image.ravel(), minlength=256).cumsum()
        above_darkest = np.maximum(cumulative - cumulative[image.min()], 0)
        if span := above_darkest[-1]:
            image[:] = ((above_darkest * 510 + span) // (2 * span)).astype(np.uint8)[image]
    return equalized


def tan_triggs(images: Array) -> Array:
    """Gamma, difference of Gaussians and contrast equalisation (Tan and Triggs 2010).

    The result, which lies between -10 and 10, is mapped to 0..255.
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
        first = powered.mean()
        second = np.minimum(powered / first, _TAU**_ALPHA).mean()
        squashed = np.tanh(band / ((first * second) ** (1 / _ALPHA) * _TAU))
        out[:] = np.rint(127.5 * (1 + squashed))
    return normalised
