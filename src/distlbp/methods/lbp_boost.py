"""Zhang et al. (2004): boosted chi-square distances of sub-window LBP histograms."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.kernels.circular import MOST_RADIUS, lbp_codes, uniform_table
from distlbp.kernels.histograms import relabel
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.learning.distances import WindowChiSquare
from distlbp.learning.windows import Labelling, window_areas
from distlbp.methods.boosted import Boosted, stump_candidates
from distlbp.methods.training import Training


@dataclass(frozen=True, kw_only=True)
class LbpBoost(Boosted):
    """
    Parameters
    ----------
    radius : of the eight neighbours
    """

    name = "lbp-boost"
    revision = 1
    presets: ClassVar[dict[str, dict[str, Any]]] = {"paper": Boosted.PLAIN}

    stumps: int = 3072
    radius: int = 2
    # A window costs 64 numbers for each face where a bin costs one, so there are fewer of
    # everything.
    sides: tuple[int, ...] = (8, 16, 24, 32, 48)
    stride: int = 4
    impostor_pairs: int = 200_000
    views: int = 1
    screen_pairs: int = 3000
    strips: int = 8
    pool: int = 32
    rounds: int = 32
    bands: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("radius", 1, MOST_RADIUS)

    def fit(self, training: Training) -> xr.Dataset:
        views, scales = self.training_views(training), (2 * self.radius + 1,)
        return self.boost(training, views, scales, self._labelling, WindowChiSquare())

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        labels = self._labelling(self.view(faces), 2 * self.radius + 1)
        windows = self._labelling.windows(np.unique(stump_candidates(learnt), axis=0))
        return WindowChiSquare().features(labels, windows).reshape(len(faces), -1)

    def comparator(self, learnt: xr.Dataset) -> WindowStumpSum:
        candidates = stump_candidates(learnt)
        windows = np.unique(candidates, axis=0, return_inverse=True)[1]
        levels = learnt["stump_threshold"].to_numpy().astype(np.int64)
        limits = (levels + 1) * WindowChiSquare.units(window_areas(candidates)) - 1
        return WindowStumpSum(windows, limits, learnt["stump_weight"].to_numpy())

    @property
    def _labelling(self) -> Labelling:
        return Labelling(_labels, self.stride, self.mirror)


def _labels(images: Array, scale: int) -> Array:
    return relabel(lbp_codes(images, scale // 2), uniform_table())
