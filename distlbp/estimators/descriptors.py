"""Descriptors as transformers, from images of any one size to float32 rows."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from distlbp.arrays import Array
from distlbp.codes import Cbp, Lbp, Mblbp
from distlbp.estimators.common import EstimatorError, ImageEstimator, on_all_cores, value_errors
from distlbp.kernels.gabor import gabor_magnitudes
from distlbp.kernels.histograms import region_histograms
from distlbp.kernels.mblbp import semb_table
from distlbp.methods.grids import CbpLpp, Gabor, LbpChi2
from distlbp.parts import defaults, validated

_LBP, _CBP, _GABOR = defaults(LbpChi2), defaults(CbpLpp) | defaults(Cbp), defaults(Gabor)


class _Descriptor(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ImageEstimator, ABC):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the parameters against the images, and learn whatever there is to learn."""
        images = self._read_images(X, reset=True)
        with value_errors():
            self._learn(images)
            self._n_features_out = self._describe(images[:1]).size
        return self

    def transform(self, X: Any) -> Array:
        """Return float32 (images, features)."""
        check_is_fitted(self)
        images = self._read_images(X, reset=False)
        rows = np.empty((len(images), self._n_features_out), np.float32)

        def fill(positions: Array) -> None:
            part = slice(positions[0], positions[-1] + 1)
            rows[part] = self._describe(images[part]).reshape(len(positions), -1)

        on_all_cores(fill, np.arange(len(images)))
        return rows

    def _learn(self, images: Array) -> None:
        """Most descriptors have nothing to learn."""

    @abstractmethod
    def _describe(self, images: Array) -> Array: ...


class LbpHistograms(_Descriptor):
    """Counts of the 59 uniform LBP(8, radius) patterns: (grid rows, grid columns, 59), flattened.

    Parameters
    ----------
    radius : of the eight neighbours
    grid : regions down and across
    image_shape : height and width, needed when each image comes as one row
    """

    def __init__(
        self,
        *,
        radius: int = _LBP["radius"],
        grid: tuple[int, int] = _LBP["grid"],
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.radius = radius
        self.grid = grid
        self.image_shape = image_shape

    def _describe(self, images: Array) -> Array:
        return Lbp().histograms(images, self.radius, self.grid)


class MbLbpHistograms(_Descriptor):
    """Counts of MB-LBP codes: (scales, grid rows, grid columns, bins), flattened.

    Parameters
    ----------
    scales : sides of the whole filter, multiples of 3
    grid : regions down and across
    kept_codes : SEMB-LBP: at each scale, this many of the training images' commonest codes get a
        bin each, and the rest share one. None gives each of the 256 codes its bin.
    image_shape : height and width, needed when each image comes as one row

    Attributes
    ----------
    tables_ : uint8 (scales, 256), the bin of each code
    """

    def __init__(
        self,
        *,
        scales: tuple[int, ...] = (3, 9, 15),
        grid: tuple[int, int] = (4, 4),
        kept_codes: int | None = 63,
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.scales = scales
        self.grid = grid
        self.kept_codes = kept_codes
        self.image_shape = image_shape

    def _learn(self, images: Array) -> None:
        if self.kept_codes is None:
            self.tables_ = np.tile(np.arange(256, dtype=np.uint8), (len(self.scales), 1))
            return
        if self.kept_codes not in range(1, 256):
            raise EstimatorError(
                f"kept_codes must be from 1 to 255, or None; got {self.kept_codes}."
            )
        counts = np.sum(on_all_cores(lambda b: Mblbp().counts(b, self.scales).sum(0), images), 0)
        self.tables_ = np.stack([semb_table(row, self.kept_codes) for row in counts])

    def _describe(self, images: Array) -> Array:
        tables = zip(self.scales, self.tables_, strict=True)
        return np.stack([region_histograms(Mblbp()(images, s), self.grid, t) for s, t in tables], 1)


class CbpHistograms(_Descriptor):
    """Counts of CBP codes, summed over the radii: (grid rows, grid columns, bins), flattened.

    Parameters
    ----------
    radii, grid, points, threshold, signed, root : as for the method `cbp-lpp`
    image_shape : height and width, needed when each image comes as one row
    """

    def __init__(
        self,
        *,
        radii: tuple[int, ...] = _CBP["radii"],
        grid: tuple[int, int] = _CBP["grid"],
        points: int = _CBP["points"],
        threshold: int = _CBP["threshold"],
        signed: bool = _CBP["signed"],
        root: bool = _CBP["root"],
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.radii = radii
        self.grid = grid
        self.points = points
        self.threshold = threshold
        self.signed = signed
        self.root = root
        self.image_shape = image_shape

    def _describe(self, images: Array) -> Array:
        code = validated(Cbp, {name: getattr(self, name) for name in Cbp.model_fields})
        counts = code.summed_histograms(images, self.radii, self.grid)
        return np.sqrt(counts) if self.root else counts


class GaborMagnitudes(_Descriptor):
    """Magnitudes of Gabor wavelets: (scales, orientations, rows, columns), flattened.

    Parameters
    ----------
    step, scales, orientations : as for the method `gabor`
    image_shape : height and width, needed when each image comes as one row
    """

    def __init__(
        self,
        *,
        step: int = _GABOR["step"],
        scales: int = _GABOR["scales"],
        orientations: int = _GABOR["orientations"],
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.step = step
        self.scales = scales
        self.orientations = orientations
        self.image_shape = image_shape

    def _describe(self, images: Array) -> Array:
        return gabor_magnitudes(
            images, self.step, scales=self.scales, orientations=self.orientations
        )
