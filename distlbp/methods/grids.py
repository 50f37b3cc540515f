"""The methods that look at a regular grid: Ahonen's, Fu and Wei's, and their Gabor baseline."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from pydantic import Field

from distlbp.arrays import Array
from distlbp.codes import Cbp, Code, Lbp
from distlbp.faces import FACE_BOX, FaceBlock
from distlbp.kernels.chi_square import WEIGHT_RANGE
from distlbp.kernels.filters import MAX_GABOR_ORIENTATIONS, MAX_GABOR_SCALES, gabor_magnitudes
from distlbp.learning.subject_statistics import fit_region_weights
from distlbp.methods.base import MOST_VECTOR_LENGTH, CodeMethod, Method, Scale, Scales, Scoring
from distlbp.methods.scorings import ChiSquareScoring, Lpp
from distlbp.methods.training import ON_DASK, Training
from distlbp.parts import Exhibit, Size

#: The region weights of Ahonen, Hadid and Pietikäinen (2004), top row first.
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
Regions = Annotated[int, Field(ge=1, le=32)]


class _GridMethod(CodeMethod):
    """Histograms of a grid of regions. `weights` has one for each, row by row, or one for all."""

    size: Size
    grid: tuple[Regions, Regions]
    weights: tuple[Annotated[float, Field(ge=0, le=WEIGHT_RANGE)], ...] = ()

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        regions = self.grid[0] * self.grid[1]
        self.require("weights", len(self.weights) in (0, 1, regions), f"{regions} numbers")
        used = [weight for weight in self.weights or (1,) if weight]
        needed = f"0 or at least {1 / WEIGHT_RANGE}, and not all 0"
        self.require("weights", used and min(used) >= 1 / WEIGHT_RANGE, needed)

    def describe(self, model: xr.Dataset) -> Iterator[str | Exhibit]:
        from distlbp.plots import region_weights

        if np.ptp(model["region_weight"].to_numpy()):
            yield "Lighter regions weigh more."
            if model.attrs["alignment"] != "none":
                yield "Rings mark where aligned eyes lie."
            title = "The grid of regions, and their weights"
            yield Exhibit("region-weights", title, region_weights(model))
        else:
            yield "Its {}×{} regions weigh the same.".format(*self.grid)

    def _weights_dataset(self, weights: Any) -> xr.Dataset:
        in_grid = np.resize(weights, self.grid).astype(np.float64)
        return xr.Dataset({"region_weight": (("region_row", "region_column"), in_grid)})


class LbpChi2(_GridMethod):
    """Ahonen et al. (2004): uniform LBP histograms of regions, and weighted chi-square.

    A row holds uint16 counts (regions, bins), without the regions that weigh nothing.
    """

    name = "lbp-chi2"

    code: Code = Lbp()
    scoring: Scoring = ChiSquareScoring()
    size: Size = FACE_BOX
    grid: tuple[Regions, Regions] = (7, 7)
    radius: Scale = 2

    @property
    def learns_rows(self) -> bool:
        return False

    @property
    def code_scales(self) -> tuple[int, ...]:
        return (self.radius,)

    def learn(self, training: Training) -> xr.Dataset:
        usual = AHONEN_WEIGHTS if self.grid == AHONEN_WEIGHTS.shape else 1.0
        return self._weights_dataset(self.weights or usual)

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        images = faces.view(self.size, self.preprocess)
        histograms = self.code.histograms(images, self.radius, self.grid)
        return histograms[:, learnt["region_weight"].to_numpy() > 0].reshape(len(faces), -1)

    def row_weights(self, learnt: xr.Dataset) -> Array:
        weights = learnt["region_weight"].to_numpy()
        return np.repeat(weights[weights > 0], self.code.bins)


class CbpLpp(_GridMethod):
    """Fu and Wei (2009): CBP histograms summed over several radii, projected by LPP.

    A row holds uint32 counts (regions, bins).
    """

    name = "cbp-lpp"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "root": {"root": True, "threshold": 3},
        "signed": {"signed": True, "root": True, "threshold": 2},
    }

    code: Code = Cbp()
    scoring: Scoring = Lpp()
    size: Size = (64, 64)
    grid: tuple[Regions, Regions] = (8, 8)
    radii: Scales = (1, 2, 3)
    root: bool = False
    learn_weights: bool = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        has_both = self.learn_weights and self.weights
        self.require("learn_weights", not has_both, "false if weights are given")

    @property
    def learns_rows(self) -> bool:
        return self.learn_weights

    @property
    def code_scales(self) -> tuple[int, ...]:
        return self.radii

    def learn(self, training: Training) -> xr.Dataset:
        given = self._weights_dataset(np.divide(self.weights or 1, max(self.weights, default=1)))
        if not self.learn_weights:
            return given
        # No weights were given, so these vectors weigh all regions the same.
        vectors = training.map_blocks(partial(self._face_vectors, given))
        rows = training.store("region weights", vectors)
        regions = self.grid[0] * self.grid[1]
        return self._weights_dataset(fit_region_weights(rows, training.subjects, regions, ON_DASK))

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        images = faces.view(self.size, self.preprocess)
        return self.code.summed_histograms(images, self.radii, self.grid).reshape(len(faces), -1)

    def row_weights(self, learnt: xr.Dataset) -> Array:
        return np.repeat(learnt["region_weight"].to_numpy(), self.code.bins)

    def vectors(self, learnt: xr.Dataset, rows: Array) -> Array:
        values = np.sqrt(rows, dtype=np.float32) if self.root else rows.astype(np.float32)
        weighted: Array = values * self.row_weights(learnt).astype(np.float32)
        return weighted

    def _face_vectors(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        return self.vectors(learnt, self.extract(learnt, faces))


class Gabor(Method):
    """The CBP paper's baseline: Gabor magnitudes at every `step`-th pixel, and their cosine.

    A row holds floats (scales, orientations, rows, columns).
    """

    name = "gabor"
    unfit_scorings = ("stumps", "chi-square")

    size: Size = (64, 64)
    step: Scale = 8
    scales: Annotated[int, Field(ge=1, le=MAX_GABOR_SCALES)] = 5
    orientations: Annotated[int, Field(ge=1, le=MAX_GABOR_ORIENTATIONS)] = 8

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.require("size", min(self.size) >= max(4, self.step), "at least 4, and the step")
        is_short = self.row_length(xr.Dataset()) <= MOST_VECTOR_LENGTH
        self.require("step", is_short, f"large enough to leave {MOST_VECTOR_LENGTH:,} magnitudes")

    def row_length(self, learnt: xr.Dataset) -> int:
        rows, columns = (len(range(self.step // 2, side, self.step)) for side in self.size)
        return self.scales * self.orientations * rows * columns

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        images = faces.view(self.size, self.preprocess)
        magnitudes = gabor_magnitudes(
            images, self.step, scales=self.scales, orientations=self.orientations
        )
        return magnitudes.reshape(len(faces), -1)
