"""How a model's scores move when photos are poor, learnt from degraded copies of some faces.

A *condition* is one fixed damage. Every face gets each, and all copies are scored against each
other. A new face is placed among the conditions by its measures of quality alone.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.degradation import Damage
from distlbp.evaluation.calibration import Calibration
from distlbp.images.quality import measure_crops
from distlbp.images.quality_range import Columns, QualityRange
from distlbp.stages.degrade import with_degraded_pixels
from distlbp.stages.encode import encode_faces
from distlbp.stages.model import Model
from distlbp.stores.samples import count_samples, load, read_rows, select, table_of
from distlbp.variables import IMAGE

#: The first is the faces as they are. The ranges of neighbouring levels overlap.
CONDITIONS: list[Damage] = [
    {},
    *({"noise": level} for level in (4, 7, 12, 20, 34)),
    *({"blur": level} for level in (1.2, 2.2, 4)),
    *({"small": level} for level in (3, 6)),
    *({"dark": level} for level in (0.4, 0.22, 0.12, 0.065)),
    *({"jpeg": level} for level in (22, 12, 7)),
    {"dark": 0.5, "noise": 3},
    {"dark": 0.25, "noise": 5},
    {"blur": 2, "noise": 6},
    {"small": 2.5, "jpeg": 25},
]
UNDAMAGED = 0
UNKNOWN = -1

#: Photos vary of themselves, so a face counts as undamaged unless a condition is nearer than that
#: by this squared distance.
_UNDAMAGED_BONUS = 1.5
#: A threshold is raised by so many spreads over the root of the number of faces, for its error.
_MARGIN = 2.0
_ENCODED_AT_ONCE = 64


@dataclass(frozen=True)
class Conditions:
    """The quality of each condition's faces, and the scores between any two conditions.

    Attributes
    ----------
    ranges : of each condition
    centres, spreads : (conditions, conditions), with a row for the first photo's condition. The
        impostor scores' median, and the root mean square of the higher half's distance from it.
    slopes, offsets : likewise, of the natural log of the likelihood ratio
    faces : how many faces each condition had
    genuine_pairs : how many genuine pairs those make
    """

    ranges: list[QualityRange]
    centres: list[list[float]]
    spreads: list[list[float]]
    slopes: list[list[float]]
    offsets: list[list[float]]
    faces: int
    genuine_pairs: int

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Conditions":
        fields = dict(record)
        fields["ranges"] = [QualityRange(**each) for each in record["ranges"]]
        return cls(**fields)

    @classmethod
    def learn(cls, model: Model, faces: xr.Dataset, undamaged: QualityRange) -> "Conditions | None":
        """From a few faces with mates among them. `undamaged` is the range of their whole set.

        It is None for a model whose scores are not finite or have no spread.
        """
        count = count_samples(faces)
        repeated = select(faces, np.tile(np.arange(count), len(CONDITIONS)))
        damages = [damage for damage in CONDITIONS for _ in range(count)]
        copies = load(with_degraded_pixels(repeated, damages, seed=0), IMAGE)
        rows = read_rows(encode_faces(model, copies, chunk_rows=_ENCODED_AT_ONCE), "feature")
        scores = model.comparator.compare(rows, model.comparator.prepare(rows))
        if not np.isfinite(scores).all():
            return None
        measures = pd.DataFrame(measure_crops(copies[IMAGE].to_numpy()))
        conditions = cls._of(scores, measures, table_of(faces), undamaged)
        return conditions if conditions.spreads[UNDAMAGED][UNDAMAGED] > 0 else None

    @classmethod
    def _of(
        cls, scores: Array, measures: pd.DataFrame, faces: pd.DataFrame, undamaged: QualityRange
    ) -> "Conditions":
        """From the scores and measures of all copies, ordered by condition and then by face."""
        count = len(faces)
        ranges = [undamaged]
        for start in range(count, len(measures), count):
            ranges.append(
                QualityRange.around(measures[start : start + count], undamaged.needs_mesh)
            )

        subjects = pd.factorize(faces["subject"])[0]
        pictures = pd.factorize(faces["original"])[0]
        is_compared = pictures[:, None] != pictures
        is_mated = subjects[:, None] == subjects
        blocks = scores.reshape(len(ranges), count, len(ranges), count).transpose(0, 2, 1, 3)
        genuine = blocks[:, :, is_compared & is_mated].astype(np.float64)
        impostor = blocks[:, :, is_compared & ~is_mated].astype(np.float64)

        centres = np.median(impostor, axis=2)
        excess = np.maximum(impostor - centres[..., None], 0)
        spreads = np.sqrt(2 * np.square(excess).mean(axis=2))
        # Two Gaussians of one variance, since so few genuine pairs fit nothing finer.
        genuine_means = genuine.mean(axis=2)
        impostor_means = impostor.mean(axis=2)
        variances = (genuine.var(axis=2) + impostor.var(axis=2)) / 2
        gaps = np.maximum(genuine_means - impostor_means, 0)
        slopes = np.divide(gaps, variances, out=np.zeros_like(gaps), where=variances > 0)
        offsets = -slopes * (genuine_means + impostor_means) / 2
        return cls(
            ranges,
            _rounded(centres),
            _rounded(spreads),
            _rounded(slopes),
            _rounded(offsets),
            faces=count,
            genuine_pairs=genuine.shape[2] // 2,
        )

    def place(self, columns: Columns) -> Array:
        """(faces, 2): the two nearest conditions whose range holds each face.

        Where there is only one, or the nearest is `UNDAMAGED`, it comes twice. Where there is
        none, both are `UNKNOWN`.
        """
        distances = np.column_stack(
            [
                np.where(each.contains(columns), each.distances(columns), np.inf)
                for each in self.ranges
            ]
        )
        distances[:, UNDAMAGED] -= _UNDAMAGED_BONUS
        nearest = np.argsort(distances, axis=1, kind="stable")[:, :2]
        nearest[np.isinf(np.take_along_axis(distances, nearest, axis=1))] = UNKNOWN
        stands_alone = (nearest[:, 0] == UNDAMAGED) | (nearest[:, 1] == UNKNOWN)
        nearest[stands_alone, 1] = nearest[stands_alone, 0]
        return nearest

    def scale(self, undamaged: Calibration, first: int, second: int) -> Calibration:
        """What gives the likelihood ratios between two conditions."""
        if first == second == UNDAMAGED:
            return undamaged
        impostor_pairs = math.comb(self.faces, 2) - self.genuine_pairs
        slope = self.slopes[first][second]
        offset = self.offsets[first][second]
        return Calibration(
            slope, offset, {}, [], self.genuine_pairs, impostor_pairs, impostor_pairs
        )

    def thresholds(self, undamaged: float) -> Array:
        """(conditions, conditions): the thresholds that keep the FAR that `undamaged` does.

        Each lies as many spreads above its impostors' centre as that one, and is never lower.
        """
        centres = np.array(self.centres)
        spreads = np.array(self.spreads)
        reach = (undamaged - centres[UNDAMAGED, UNDAMAGED]) / spreads[UNDAMAGED, UNDAMAGED]
        reach += _MARGIN / math.sqrt(self.faces)
        thresholds: Array = np.maximum(centres + reach * spreads, undamaged)
        thresholds[UNDAMAGED, UNDAMAGED] = undamaged
        return thresholds


def _rounded(table: Array) -> list[list[float]]:
    return [[float(f"{value:.7g}") for value in row] for row in table]
