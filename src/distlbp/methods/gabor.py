"""The CBP paper's baseline: the cosine between Gabor magnitudes."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.kernels.gabor import MOST_ORIENTATIONS, MOST_SCALES, gabor_magnitudes
from distlbp.kernels.inner_product import InnerProduct, cosine, unit_rows
from distlbp.methods.base import MOST_IMAGE_SIDE, Method
from distlbp.methods.training import Training

#: Rows are rounded to integers of norm 4,096. Up to this length a typical element is still 15,
#: and rounding moves a cosine by about 1e-4, as it does for short rows.
MOST_LENGTH = 2**16


@dataclass(frozen=True, kw_only=True)
class Gabor(Method):
    """
    Parameters
    ----------
    size : height and width to which the face box is resized
    step : magnitudes are kept at every `step`-th pixel, down and across
    scales : wavelengths, from 4 pixels upwards by factors of √2
    orientations : directions of the waves
    """

    name = "gabor"
    revision = 1

    size: tuple[int, int] = (64, 64)
    step: int = 8
    scales: int = 5
    orientations: int = 8

    def __post_init__(self) -> None:
        self.require_range("size", 4, MOST_IMAGE_SIDE)
        self.require_range("step", 1, min(self.size))
        self.require_range("scales", 1, MOST_SCALES)
        self.require_range("orientations", 1, MOST_ORIENTATIONS)
        needed = f"large enough to leave at most {MOST_LENGTH:,} magnitudes, not {self.length:,}"
        self.require("step", self.length <= MOST_LENGTH, needed)

    @property
    def length(self) -> int:
        rows, columns = (len(range(self.step // 2, side, self.step)) for side in self.size)
        return self.scales * self.orientations * rows * columns

    @property
    def learns(self) -> bool:
        return False

    def fit(self, training: Training) -> xr.Dataset:
        return xr.Dataset()

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        images = faces.view(self.size, self.preprocess)
        magnitudes = gabor_magnitudes(
            images, self.step, scales=self.scales, orientations=self.orientations
        )
        return unit_rows(np.reshape(magnitudes, (len(faces), self.length)))

    def comparator(self, learnt: xr.Dataset) -> InnerProduct:
        return cosine(self.length)
