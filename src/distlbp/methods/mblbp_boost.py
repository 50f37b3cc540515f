"""Liao et al. (2007): boosted bins of sub-window histograms of multi-scale block LBP."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.kernels.histograms import code_counts, count_labels, relabel
from distlbp.kernels.mblbp import mblbp_codes, semb_table
from distlbp.kernels.screening import BINS
from distlbp.kernels.stump_sum import StumpSum
from distlbp.learning.distances import BinDifference
from distlbp.learning.windows import SCALE, Labelling
from distlbp.methods.boosted import Boosted, stump_candidates
from distlbp.methods.training import Training
from distlbp.runtime.tasks import compute_blocks, task_name


@dataclass(frozen=True, kw_only=True)
class MblbpBoost(Boosted):
    """
    Parameters
    ----------
    scales : sides of the whole filter, multiples of 3
    codes : the paper's N, how many of the commonest codes get a label of their own
    """

    name = "mblbp-boost"
    revision = 1
    presets: ClassVar[dict[str, dict[str, Any]]] = {"paper": Boosted.PLAIN}

    stumps: int = 2346
    scales: tuple[int, ...] = (3, 9, 15, 21, 27, 33)
    codes: int = 63

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("scales", 3, min(self.size))
        self.require("scales", not any(scale % 3 for scale in self.scales), "multiples of 3")
        self.require("scales", len(set(self.scales)) == len(self.scales), "all different")
        self.require_range("codes", 1, BINS - 1)

    def fit(self, training: Training) -> xr.Dataset:
        views, stage = self.training_views(training), f"{training.stage} codes"
        by_block = views.lazy(task_name(stage)).map_blocks(
            self._count_codes, chunks=(1, 1, len(self.scales), 256), meta=np.empty([0] * 4, int)
        )
        counts = np.concatenate(compute_blocks(stage, by_block)).sum(axis=(0, 1))
        tables = np.stack([semb_table(row, self.codes) for row in counts])
        learnt = self.boost(training, views, self.scales, self._labelling(tables), BinDifference())
        return learnt.assign(
            code_count=(("scale", "code"), counts), code_label=(("scale", "code"), tables)
        ).assign_coords(scale=list(self.scales))

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        candidates, images = stump_candidates(learnt), self.view(faces)
        labelling = self._labelling(learnt["code_label"].to_numpy())
        counts = np.empty((len(faces), len(candidates)), np.uint16)
        for scale in np.unique(candidates[:, SCALE]).tolist():
            chosen = candidates[:, SCALE] == scale
            windows = labelling.windows(candidates[chosen])
            counts[:, chosen] = count_labels(labelling(images, scale), windows)
        return counts

    def comparator(self, learnt: xr.Dataset) -> StumpSum:
        return StumpSum(learnt["stump_threshold"].to_numpy(), learnt["stump_weight"].to_numpy())

    def _labelling(self, tables: Array) -> Labelling:
        label = partial(_labels, dict(zip(self.scales, tables, strict=True)))
        return Labelling(label, self.stride, self.mirror)

    def _count_codes(self, views: Array) -> Array:
        """(1, 1, scales, 256), over the first view of each face."""
        coded = mblbp_codes(views[:, 0], self.scales)
        return np.array([[[code_counts(codes).sum(axis=0) for codes in coded]]])


def _labels(tables: dict[int, Array], images: Array, scale: int) -> Array:
    return relabel(mblbp_codes(images, [scale])[0], tables[scale])
