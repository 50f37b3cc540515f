"""Fu and Wei's method: multi-radius CBP histograms, projected by LPP, and their cosine."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.kernels.cbp import MOST_THRESHOLD, POINTS, cbp_histograms
from distlbp.kernels.circular import MOST_RADIUS
from distlbp.kernels.inner_product import InnerProduct, cosine, unit_rows
from distlbp.learning.lpp import Graph, check_supervision, fit_lpp
from distlbp.learning.projection import Projection
from distlbp.learning.region_weights import fit_region_weights
from distlbp.methods.base import MOST_IMAGE_SIDE, Method
from distlbp.methods.training import Training

_MOST_GRID = 16
_MOST_COMPONENTS = 4096
_MOST_NEIGHBOURS = 256
#: Two training subjects alone would leave one axis, and every cosine at 1 or -1.
_LEAST_DEFAULT_COMPONENTS = 16
_PAPER_COMPONENTS = 298


@dataclass(frozen=True, kw_only=True)
class CbpLpp(Method):
    """
    Parameters
    ----------
    size : height and width to which the face box is resized
    grid : regions down and across
    radii : their histograms are summed in each region
    points : neighbours on each circle, M of equation 3
    threshold : C of equation 2, in grey levels
    signed : test x ≥ C, where the paper tests |x| ≥ C
    root : take the square root of each count, which the paper does not
    weights : one for each region, row by row; by default equal
    learn_weights : weigh each region by how well it tells the training subjects apart
    graph : link the images of a subject, or each image to its `neighbours` nearest
    pca_components : the most dimensions that PCA passes to LPP
    components : the most that LPP keeps. 0 gives one fewer than the training subjects but at
        least 16, and the paper's 298 for the graph of neighbours.
    ridge : regularises LPP; 0 gives the published method
    """

    name = "cbp-lpp"
    revision = 2
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {1: {}}  # Only training changed.
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "root": {"root": True, "threshold": 3},
        "signed": {"signed": True, "root": True, "threshold": 2},
    }

    size: tuple[int, int] = (64, 64)
    grid: tuple[int, int] = (8, 8)
    radii: tuple[int, ...] = (1, 2, 3)
    points: int = 8
    threshold: int = 4
    signed: bool = False
    root: bool = False
    weights: tuple[float, ...] = ()
    learn_weights: bool = False
    graph: Graph = "supervised"
    neighbours: int = 5
    pca_components: int = 500
    components: int = 0
    ridge: float = 0.03

    def __post_init__(self) -> None:
        self.require_range("radii", 1, MOST_RADIUS)
        self.require_range("size", 2 * max(self.radii) + 1, MOST_IMAGE_SIDE)
        self.require_range("grid", 1, min(_MOST_GRID, *self.size))
        self.require("points", self.points in POINTS, f"one of {', '.join(map(str, POINTS))}")
        # Every difference passes |x| ≥ 0, so all faces would look the same.
        self.require_range("threshold", 0 if self.signed else 1, MOST_THRESHOLD)
        if self.weights:
            regions = self.grid[0] * self.grid[1]
            self.require("weights", len(self.weights) == regions, f"{regions} numbers")
            usable = min(self.weights) >= 0 and max(self.weights) > 0
            self.require("weights", usable, "0 or more, and not all 0")
            self.require("learn_weights", not self.learn_weights, "false if weights are given")
        self.require_range("neighbours", 1, _MOST_NEIGHBOURS)
        self.require_range("pca_components", 1, _MOST_COMPONENTS)
        self.require_range("components", 0, self.pca_components)
        self.require_range("ridge", 0, 1000)

    def fit(self, training: Training) -> xr.Dataset:
        subjects, components = None, _PAPER_COMPONENTS
        if self.graph == "supervised":
            subjects = training.subjects
            check_supervision(subjects)
            components = max(int(subjects.max()), _LEAST_DEFAULT_COMPONENTS)
        weights = self._region_weights(training)
        lpp = fit_lpp(
            training.stage,
            training.map_blocks(partial(self._histograms, weights)),
            subjects,
            components=self.components or components,
            pca_components=self.pca_components,
            neighbours=self.neighbours,
            ridge=self.ridge,
            seed=training.seed,
            scratch=training.scratch,
        )
        learnt = Projection.from_matrix(lpp.mean, lpp.axes).to_dataset("lpp")
        return learnt.assign(
            region_weight=(("region_row", "region_column"), weights),
            lpp_eigenvalue=("lpp_output", lpp.eigenvalues),
        )

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        histograms = self._histograms(learnt["region_weight"].to_numpy(), faces)
        return unit_rows(Projection.from_dataset(learnt, "lpp")(histograms))

    def comparator(self, learnt: xr.Dataset) -> InnerProduct:
        return cosine(learnt.sizes["lpp_output"])

    def _region_weights(self, training: Training) -> Array:
        """float64 in the shape of the grid, the largest being 1."""
        if not self.learn_weights:
            given = np.resize(self.weights or 1.0, self.grid).astype(np.float64)
            scaled: Array = given / given.max()
            return scaled
        stage, equal = f"{training.stage} region weights", np.ones(self.grid)
        unweighted = training.map_blocks(partial(self._histograms, equal))
        rows = training.scratch.spill(stage, "unweighted-rows", unweighted)
        return fit_region_weights(stage, rows, training.subjects, equal.size).reshape(self.grid)

    def _histograms(self, weights: Array, faces: FaceBlock) -> Array:
        counts = cbp_histograms(
            faces.view(self.size, self.preprocess),
            self.radii,
            self.grid,
            points=self.points,
            threshold=self.threshold,
            signed=self.signed,
        ).astype(np.float32)
        values = np.sqrt(counts) if self.root else counts
        weighted: Array = values * weights[..., None].astype(np.float32)
        return weighted.reshape(len(faces), -1)
