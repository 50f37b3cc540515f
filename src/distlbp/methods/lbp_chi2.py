"""Ahonen's baseline: uniform LBP histograms of a grid of regions, and weighted chi-square."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import FACE_BOX, FaceBlock
from distlbp.kernels.chi_square import WEIGHT_RANGE, ChiSquare
from distlbp.kernels.circular import MOST_RADIUS, UNIFORM_BINS, lbp_codes, uniform_table
from distlbp.kernels.histograms import region_histograms
from distlbp.methods.base import MOST_IMAGE_SIDE, Method
from distlbp.methods.training import Training

#: Ahonen, Hadid and Pietikäinen (2004), top row first.
AHONEN_WEIGHTS = np.array(
    [
        [2, 1, 1, 1, 1, 1, 2],
        [2, 4, 4, 1, 4, 4, 2],
        [1, 1, 1, 0, 1, 1, 1],
        [0, 1, 1, 0, 1, 1, 0],
        [0, 1, 1, 1, 1, 1, 0],
        [0, 1, 1, 2, 1, 1, 0],
        [0, 1, 1, 1, 1, 1, 0],
    ],
    np.float64,
)


@dataclass(frozen=True, kw_only=True)
class LbpChi2(Method):
    """
    Parameters
    ----------
    size : height and width to which the face box is resized
    grid : regions down and across
    radius : of the eight neighbours
    weights : one for each region, row by row, or one for all. By default Ahonen's for a 7×7
        grid, and equal weights for any other.
    """

    name = "lbp-chi2"
    revision = 1

    size: tuple[int, int] = FACE_BOX
    grid: tuple[int, int] = (7, 7)
    radius: int = 2
    weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self.require_range("radius", 1, MOST_RADIUS)
        self.require_range("size", 2 * self.radius + 1, MOST_IMAGE_SIDE)
        self.require_range("grid", 1, min(32, min(self.size) - 2 * self.radius))
        regions = self.grid[0] * self.grid[1]
        self.require("weights", len(self.weights) in (0, 1, regions), f"{regions} numbers")
        used = [weight for weight in self.weights or (1,) if weight]
        in_range = all(1 / WEIGHT_RANGE <= weight <= WEIGHT_RANGE for weight in used)
        needed = f"0 or from {1 / WEIGHT_RANGE} to {WEIGHT_RANGE}, and not all 0"
        self.require("weights", in_range and bool(used), needed)

    @property
    def learns(self) -> bool:
        return False

    def fit(self, training: Training) -> xr.Dataset:
        default = AHONEN_WEIGHTS if self.grid == AHONEN_WEIGHTS.shape else 1.0
        weights = np.resize(self.weights or default, self.grid).astype(np.float64)
        return xr.Dataset({"region_weight": (("region_row", "region_column"), weights)})

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        codes = lbp_codes(faces.view(self.size, self.preprocess), self.radius)
        histograms = region_histograms(codes, self.grid, uniform_table())
        return histograms[:, learnt["region_weight"].to_numpy() > 0].reshape(len(faces), -1)

    def comparator(self, learnt: xr.Dataset) -> ChiSquare:
        weights = learnt["region_weight"].to_numpy()
        return ChiSquare(np.repeat(weights[weights > 0], UNIFORM_BINS))
