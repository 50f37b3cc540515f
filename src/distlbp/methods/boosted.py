"""What the boosted methods share: their parameters, their training views and their training."""

from contextlib import closing
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import (
    BOX_EYES,
    FACE_BOX,
    MEAN_LANDMARKS,
    FaceBlock,
    complete_landmarks,
    eye_alignment,
)
from distlbp.kernels.histograms import check_window_area
from distlbp.kernels.stump_sum import MOST_STUMPS, MOST_WEIGHT
from distlbp.kernels.warp import compose, resize_transform, similarity_transform
from distlbp.learning.boosting import Schedule, boost, integer_weights
from distlbp.learning.candidate_search import CandidateSearch
from distlbp.learning.distances import Distance
from distlbp.learning.pairs import genuine_pairs, impostor_pairs
from distlbp.learning.shares import check_subjects
from distlbp.learning.windows import CANDIDATE_FIELDS, Labelling, window_bands
from distlbp.methods.base import MOST_IMAGE_SIDE, Method
from distlbp.methods.training import Training
from distlbp.stores.checked import checksum
from distlbp.stores.chunks import ChunkedArray

_MOST_PAIRS = 50_000_000
#: Extra views are made only while all views together stay under this number.
_VIEW_BUDGET = 12_000


@dataclass(frozen=True, kw_only=True)
class Boosted(Method):
    """
    Parameters
    ----------
    size : height and width to which the face box is resized
    landmarks : align on nose and mouth as well as the eyes, where they are known
    mirror : count each window in the face and in its mirror image together
    sides, stride : a window has any two of these sides, and lies at any multiple of the stride
    stumps : weak classifiers to choose
    shrinkage : the share of each step that is taken; 1 is plain Gentle AdaBoost
    focus : the false accept rate around which pairs weigh most, and at which the sign of the
        strong classifier decides; 0 gives AdaBoost's own weights
    genuine_pairs, impostor_pairs : the most training pairs of each kind
    views : the most views of each training image; fewer for large training sets
    jitter : the deviation, in pixels, by which the eyes are moved in views after the first
    screen_pairs : pairs drawn by weight for each screen; 0 searches all candidates on all pairs
        in every round, which only small problems can afford
    strips : strips of windows in each screen
    pool : candidates that each screen returns
    rounds : stumps chosen from each pool
    round_pairs : pairs drawn by weight for those rounds; 0 takes all
    bands : the least shards for each scale. No more workers than shards can screen at once.
    """

    #: Gentle AdaBoost as published: whole steps, one set of pairs, and the images as they are.
    PLAIN: ClassVar[dict[str, Any]] = {
        "landmarks": False,
        "mirror": False,
        "shrinkage": 1.0,
        "focus": 0.0,
        "views": 1,
        "genuine_pairs": 20_000,
        "impostor_pairs": 60_000,
        "round_pairs": 0,
    }

    size: tuple[int, int] = FACE_BOX
    landmarks: bool = True
    mirror: bool = True
    sides: tuple[int, ...] = (8, 12, 16, 24, 32)
    stride: int = 4
    stumps: int
    shrinkage: float = 0.45
    focus: float = 0.001
    genuine_pairs: int = 30_000
    impostor_pairs: int = 2_000_000
    views: int = 8
    jitter: float = 1.0
    screen_pairs: int = 20_000
    strips: int = 24
    pool: int = 72
    rounds: int = 24
    round_pairs: int = 60_000
    bands: int = 2

    def __post_init__(self) -> None:
        self.require_range("size", 4, MOST_IMAGE_SIDE)
        self.require_range("stride", 1, MOST_IMAGE_SIDE)
        self.require_range("sides", 1, MOST_IMAGE_SIDE)
        on_grid = all(side % self.stride == 0 for side in self.sides)
        self.require("sides", on_grid, f"multiples of the stride, {self.stride}")
        height, width = (min(max(self.sides), length) for length in self.size)
        check_window_area(height * (1 + self.mirror), width)
        self.require_range("stumps", 1, MOST_STUMPS)
        self.require("shrinkage", 0 < self.shrinkage <= 1, "above 0 and at most 1")
        self.require_range("focus", 0, 0.5)
        self.require_range("jitter", 0, 10)
        for name in ("genuine_pairs", "impostor_pairs"):
            self.require_range(name, 1, _MOST_PAIRS)
        for name in ("screen_pairs", "round_pairs"):
            self.require_range(name, 0, 1_000_000)
        for name in ("views", "strips", "pool", "rounds", "bands"):
            self.require_range(name, 1, 1024)

    def training_views(self, training: Training) -> ChunkedArray:
        """uint8 (faces, views, height, width). The first view is the one that `encode` sees."""
        check_subjects(training.subjects, self.name, "use lbp-chi2, which needs no training")
        views = max(1, min(self.views, _VIEW_BUDGET // len(training.subjects)))
        lazy_views = training.map_blocks(partial(self._cut_views, views, training.seed))
        return training.scratch.spill(f"{training.stage} views", "views", lazy_views)

    def boost(
        self,
        training: Training,
        stored: ChunkedArray,
        scales: tuple[int, ...],
        labelling: Labelling,
        distance: Distance,
    ) -> xr.Dataset:
        """Choose stumps among the windows of the stored views' label images at these scales."""
        subjects, views = training.subjects, stored.layout.shape[1]
        bands = window_bands(
            self.size, scales, self.sides, labelling, self.bands, len(subjects) * views
        )
        if not bands:
            raise DistlbpError(
                f"{self.name}: no window with sides {self.sides} fits a coded image of size "
                f"{self.size}. Use a larger size, or smaller sides or scales."
            )
        rng = np.random.default_rng(training.seed)
        genuine = genuine_pairs(subjects, views, self.genuine_pairs, rng)
        impostor = impostor_pairs(subjects, views, self.impostor_pairs, rng)
        schedule = Schedule(**{field.name: getattr(self, field.name) for field in fields(Schedule)})
        with closing(CandidateSearch(training.stage, stored, bands, distance)) as search:
            ensemble = boost(search, genuine, impostor, schedule, training.seed, training.scratch)
        weights, scale, offset = integer_weights(ensemble.answers, MOST_WEIGHT)
        stumps = dict(zip(CANDIDATE_FIELDS, ensemble.candidates.T.astype(np.int16), strict=True))
        stumps |= {"threshold": ensemble.thresholds.astype(np.int16), "weight": weights}
        curve = zip(("stumps", "false_rejects", "false_accepts"), ensemble.curve.T, strict=True)
        return xr.Dataset(
            {f"stump_{name}": ("stump", values) for name, values in stumps.items()}
            | {f"curve_{name}": ("screen", values) for name, values in curve},
            attrs={
                "decision_scale": scale,
                "decision_offset": offset,
                "candidates": sum(len(b.strips) * len(b.spans) for b in bands) * distance.bins,
                "training_pairs": {"genuine": len(genuine), "impostor": len(impostor)},
            },
        )

    def view(self, faces: FaceBlock, jitter: Array | None = None) -> Array:
        """The images to code. `jitter` (faces, 2, 3) first moves the box within itself."""
        knows_more = self.landmarks and not np.isnan(faces.landmarks[:, 2:]).all()
        if not knows_more and jitter is None:
            return faces.view(self.size, self.preprocess)
        if knows_more:
            to_box = similarity_transform(MEAN_LANDMARKS, complete_landmarks(faces.landmarks))
        else:
            to_box = eye_alignment(faces.landmarks)
        if jitter is not None:
            to_box = compose(to_box, jitter)
        to_box = compose(to_box, resize_transform(FACE_BOX, self.size))
        return faces.warped(to_box, self.size, self.preprocess)

    def _cut_views(self, views: int, seed: int, faces: FaceBlock) -> Array:
        rng = np.random.default_rng([seed, checksum(np.ascontiguousarray(faces.images))])
        eyes = BOX_EYES + rng.normal(0, self.jitter, (views - 1, len(faces), 2, 2))
        jitters = [None, *similarity_transform(BOX_EYES, eyes)]
        return np.stack([self.view(faces, jitter) for jitter in jitters], axis=1)


def stump_candidates(learnt: xr.Dataset) -> Array:
    """A boosted model's stumps as integers (stumps, 6), with the columns of `windows`."""
    columns = [learnt[f"stump_{name}"].to_numpy() for name in CANDIDATE_FIELDS]
    return np.stack(columns, axis=1).astype(np.int64)
