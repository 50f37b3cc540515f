"""The boosted methods, which choose their windows and their stumps together.

A *view* is the image of a face that is coded. A small training set gets several views of each
face, with slightly moved eyes. `learning.windows` and `learning.boosting` explain the other terms.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import xarray as xr
from pydantic import Field

from distlbp.arrays import Array
from distlbp.codes import Code, Lbp, Mblbp
from distlbp.errors import DistlbpError
from distlbp.faces import (
    BOX_EYES,
    FACE_BOX,
    MEAN_LANDMARKS,
    FaceBlock,
    complete_landmarks,
    eye_alignment,
)
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.histograms import check_window_area
from distlbp.kernels.stump_search import BINS
from distlbp.kernels.stump_sum import MAX_STUMPS, MAX_WEIGHT, StumpSum
from distlbp.kernels.warp import compose, resize_transform, similarity_transform
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.learning.boosting import Ensemble, Schedule, boost, integer_weights
from distlbp.learning.subject_statistics import check_subjects
from distlbp.learning.training_pairs import genuine_pairs, impostor_pairs
from distlbp.learning.weak_classifiers import BinDifference, Distance, WindowChiSquare
from distlbp.learning.windows import (
    CANDIDATE_FIELDS,
    SCALE,
    Labelling,
    stump_candidates,
    window_areas,
    window_bank,
)
from distlbp.methods.base import CodeMethod, Method, Scale, Scales, Scoring
from distlbp.methods.sharded_search import ShardedSearch
from distlbp.methods.training import Training
from distlbp.parts import Exhibit, Size
from distlbp.runtime.progress import report
from distlbp.runtime.tasks import task_name
from distlbp.stores.chunks import checksum


class _Effort(NamedTuple):
    """How a parameter that is not set follows the number of training views.

    It is `usual` for `_USUAL_VIEWS`, and grows with that `power` of their number, within limits.
    """

    usual: int
    power: float
    least: int
    most: int

    def for_views(self, views: int) -> int:
        scaled = round(self.usual * math.pow(views / _USUAL_VIEWS, self.power))
        return min(max(scaled, self.least), self.most)


#: Extra views are made only while all views together stay under this number.
_VIEW_BUDGET = 12_000
_USUAL_VIEWS = 10_000
_EFFORTS = {
    "strips": _Effort(50, 1, 24, 192),
    "screen_pairs": _Effort(16_000, 0.5, 4000, 20_000),
    "round_pairs": _Effort(60_000, 0.5, 12_000, 60_000),
    "impostor_pairs": _Effort(2_000_000, 1, 200_000, 2_000_000),
}
#: Gentle AdaBoost as published: whole steps, one set of pairs, and images and scores as they are.
_AS_PUBLISHED = {
    "landmarks": False,
    "mirror": False,
    "shrinkage": 1.0,
    "focus": 0.0,
    "views": 1,
    "genuine_pairs": 20_000,
    "impostor_pairs": 60_000,
    "round_pairs": 0,
    "normalize": "none",
}
Few = Annotated[int, Field(ge=1, le=1024)]
Pairs = Annotated[int, Field(ge=1, le=50_000_000)]
DrawnPairs = Annotated[int, Field(ge=0, le=1_000_000)]
StumpCount = Annotated[int, Field(ge=1, le=MAX_STUMPS)]


class Stumps(Scoring):
    """A boosted method's own score: the sum of its stumps' answers."""

    name = "stumps"
    revision = 2
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {1: {}}  # Only the cohort changed.
    most_cohort = 512  # Six times as many gained under a point on held-out subjects, at some cost.

    def degraded_copies(self, faces: int) -> int:
        return min(faces, 2 * self.most_cohort)  # Only one copy of each subject joins the cohort.

    def comparator(self, method: Method, learnt: xr.Dataset) -> Comparator:
        assert isinstance(method, Boosted)
        return method.stump_sum(learnt)


class Boosted(CodeMethod):
    """Gentle AdaBoost of stumps on a `distance` between two faces' histograms in a window."""

    revision = 2
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {1: {}}  # Only training changed.
    presets: ClassVar[dict[str, dict[str, Any]]] = {"paper": _AS_PUBLISHED}
    part_defaults: ClassVar[dict[str, dict[str, Any]]] = {"joint-bayes": {"ridge": 0.3}}
    unfit_scorings = ()
    distance: ClassVar[Distance]

    scoring: Scoring = Stumps()
    size: Size = FACE_BOX
    landmarks: bool = True
    mirror: bool = True
    sides: Scales = (8, 12, 16, 24, 32)
    stride: Scale = 4
    stumps: StumpCount
    shrinkage: Annotated[float, Field(gt=0, le=1)] = 0.45
    focus: Annotated[float, Field(ge=0, le=0.5)] = 0.001
    genuine_pairs: Pairs = 30_000
    impostor_pairs: Pairs | None = None
    views: Few = 8
    jitter: Annotated[float, Field(ge=0, le=10)] = 1.0
    screen_pairs: DrawnPairs | None = None
    strips: Few | None = None
    pool: Few = 384
    rounds: Few = 128
    round_pairs: DrawnPairs | None = None
    bands: Few = 1

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        on_grid = all(side % self.stride == 0 for side in self.sides)
        self.require("sides", on_grid, f"multiples of the stride, {self.stride}")
        height, width = (min(max(self.sides), length) for length in self.size)
        check_window_area(2 * height if self.mirror else height, width)

    @abstractmethod
    def stump_sum(self, learnt: xr.Dataset) -> Comparator:
        """The comparator that sums the stumps' answers for two rows."""

    @property
    def stump_scales(self) -> tuple[int, ...]:
        """The number that a model records for each of `code_scales`."""
        return self.code_scales

    @property
    def kept_codes(self) -> int:
        """How many of the commonest codes get a bin of their own."""
        return BINS - 1

    def training_size(self, faces: int) -> int:
        return faces * max(1, min(self.views, _VIEW_BUDGET // faces))

    def learn(self, training: Training) -> xr.Dataset:
        subjects = training.subjects
        check_subjects(subjects, self.name, "use lbp-chi2, which needs no training")
        if not window_bank(self.size, self.labellings(xr.Dataset()), self.sides):
            raise DistlbpError(
                f"{self.name}: no window with sides {self.sides} fits a coded image of size "
                f"{self.size}. Use a larger size, or smaller sides or scales."
            )
        copies = self.training_size(len(subjects)) // len(subjects)
        settings = dict(self) | self.effort(len(subjects) * copies)
        cut_views = partial(self._cut_views, copies, training.seed)
        views = training.store("views", training.map_blocks(cut_views))

        first_views = replace(training, images=views.lazy(task_name("read"))[:, 0], mesh=None)
        labels = self.learn_labels(first_views, _images, self.kept_codes)
        labellings = self.labellings(labels)
        bank = window_bank(self.size, labellings, self.sides)

        rng = np.random.default_rng(training.seed)
        genuine = genuine_pairs(subjects, copies, self.genuine_pairs, rng)
        impostor = impostor_pairs(subjects, copies, settings["impostor_pairs"], rng)
        search = ShardedSearch(
            views, bank, self.bands, self.distance, settings["screen_pairs"], training.scratch
        )
        with closing(search):
            learnt = _as_dataset(self._boost(search, genuine, impostor, settings, training))

        windows = sum(len(band.strips) * len(band.spans) for band in bank)
        learnt.attrs["candidates"] = windows * self.distance.bins
        learnt.attrs["training_pairs"] = {"genuine": len(genuine), "impostor": len(impostor)}
        learnt.attrs["operator_sides"] = [[each.scale, each.side] for each in labellings]
        if not labels:
            return learnt
        return learnt.merge(labels.assign_coords(scale=list(self.stump_scales)))

    def effort(self, views: int) -> dict[str, int]:
        """For this many training views, the values of the parameters that were not set."""
        unset = [name for name in _EFFORTS if getattr(self, name) is None]
        return {name: _EFFORTS[name].for_views(views) for name in unset}

    def labellings(self, learnt: xr.Dataset) -> list[Labelling]:
        """For each scale, what turns views into label images."""
        tables = self.label_tables(learnt)
        return [
            Labelling(
                code=partial(self.code, scale=scale),
                table=tables[index],
                scale=self.stump_scales[index],
                side=self._sides[index],
                stride=self.stride,
                folded=self.mirror,
                is_local=self.code.is_local,
            )
            for index, scale in enumerate(self.code_scales)
        ]

    def view(self, faces: FaceBlock, jitter: Array | None = None) -> Array:
        """The images to code. `jitter` (faces, 2, 3) first moves the box within itself."""
        has_nose_or_mouth = self.landmarks and not np.isnan(faces.landmarks[:, 2:]).all()
        if not has_nose_or_mouth and jitter is None:
            return faces.view(self.size, self.preprocess)
        if has_nose_or_mouth:
            to_box = similarity_transform(MEAN_LANDMARKS, complete_landmarks(faces.landmarks))
        else:
            to_box = eye_alignment(faces.landmarks)
        if jitter is not None:
            to_box = compose(to_box, jitter)
        to_box = compose(to_box, resize_transform(FACE_BOX, self.size))
        return faces.warped(to_box, self.size, self.preprocess)

    def describe(self, model: xr.Dataset) -> Iterator[str | Exhibit]:
        from distlbp import plots

        genuine = model.attrs["training_pairs"]["genuine"]
        impostor = model.attrs["training_pairs"]["impostor"]
        rejects = float(model["curve_false_rejects"][-1])
        accepts = float(model["curve_false_accepts"][-1])
        yield (
            f"Boosting chose {model.sizes['stump']:,} stumps from {model.attrs['candidates']:,} "
            f"candidates. In training they misjudge {round(rejects * genuine):,} of {genuine:,} "
            f"genuine pairs and {round(accepts * impostor):,} of {impostor:,} impostor pairs."
        )
        yield "Rings in the maps mark where aligned eyes lie."
        yield Exhibit("training", "The training curve", plots.training_curve(model))
        yield Exhibit("windows", "The chosen windows", plots.chosen_windows(model))

    def _cut_views(self, views: int, seed: int, faces: FaceBlock) -> Array:
        """uint8 (faces, views, height, width). The first view is the one that `extract` sees."""
        first = self.view(faces)
        # Seeded by the pixels, since a task does not know which block it has.
        rng = np.random.default_rng([seed, checksum(np.ascontiguousarray(first))])
        eyes = BOX_EYES + rng.normal(0, self.jitter, (views - 1, len(faces), 2, 2))
        jittered = [self.view(faces, jitter) for jitter in similarity_transform(BOX_EYES, eyes)]
        return np.stack([first, *jittered], axis=1)

    def _boost(
        self,
        search: ShardedSearch,
        genuine: Array,
        impostor: Array,
        settings: dict[str, Any],
        training: Training,
    ) -> Ensemble:
        """Go on from the last checkpoint, and write one after each screen."""
        schedule = Schedule(**{field.name: settings[field.name] for field in fields(Schedule)})
        saved = training.scratch.load("boosting")
        ensemble = Ensemble(**saved) if saved else Ensemble.empty(len(genuine) + len(impostor))
        report("", len(ensemble), self.stumps)
        with closing(boost(ensemble, search, genuine, impostor, schedule, training.seed)) as sizes:
            for done in sizes:
                training.scratch.save("boosting", vars(ensemble))
                report("", done, self.stumps)
        return ensemble


class MblbpBoost(Boosted):
    """Liao et al. (2007): boosted bins of sub-window histograms of multi-scale block LBP."""

    name = "mblbp-boost"
    distance = BinDifference()
    # Whole steps soon outdate a pool, so there are more and smaller ones.
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": _AS_PUBLISHED | {"screen_pairs": 20_000, "strips": 24, "pool": 96, "rounds": 32}
    }

    code: Code = Mblbp()
    stumps: StumpCount = 2346
    scales: Scales = (3, 9, 15, 21, 27, 33)
    codes: Annotated[int, Field(ge=1, lt=BINS)] = 63

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.require("scales", len(set(self.scales)) == len(self.scales), "all different")

    @property
    def code_scales(self) -> tuple[int, ...]:
        return self.scales

    @property
    def kept_codes(self) -> int:
        return self.codes

    @property
    def normalizes_from(self) -> float:
        """Its stumps are cheap enough to score a cohort for each face, unlike `lbp-boost`'s."""
        return 500 if isinstance(self.scoring, Stumps) else super().normalizes_from

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """uint16 (faces, stumps): the count in each stump's bin of its window."""
        candidates = stump_candidates(learnt)
        images = self.view(faces)
        counts = np.empty((len(faces), len(candidates)), np.uint16)
        for labelling in self.labellings(learnt):
            chosen = candidates[:, SCALE] == labelling.scale
            if chosen.any():
                windows = labelling.windows(candidates[chosen])
                counts[:, chosen] = self.distance.features(labelling(images), windows)
        return counts

    def stump_sum(self, learnt: xr.Dataset) -> StumpSum:
        return StumpSum(learnt["stump_threshold"].to_numpy(), learnt["stump_weight"].to_numpy())

    def describe(self, model: xr.Dataset) -> Iterator[str | Exhibit]:
        from distlbp.plots import models as plots

        yield from super().describe(model)
        first = ", ".join(map(str, model["stump_scale"].to_numpy()[: plots.FIRST_PICKS]))
        yield f"The first stumps have the scales {first}."
        yield Exhibit("scales", "Stumps at each scale", plots.chosen_scales(model))
        if isinstance(self.code, Mblbp):  # Only its codes can be told uniform or not.
            for scale in self.scales:
                plot = plots.code_histograms(model, scales=[scale])
                yield Exhibit(f"codes-{scale}", f"The histogram of codes at scale {scale}", plot)
            yield Exhibit("scales", "Scales", plots.scale_table(model))


class LbpBoost(Boosted):
    """Zhang et al. (2004): boosted chi-square distances of sub-window LBP histograms."""

    name = "lbp-boost"
    distance = WindowChiSquare()

    code: Code = Lbp()
    stumps: StumpCount = 3072
    radius: Scale = 2
    # A window costs 64 numbers for each face where a bin costs one, so there are fewer of
    # everything.
    sides: Scales = (8, 16, 24, 32, 48)
    impostor_pairs: Pairs | None = 200_000
    views: Few = 1
    screen_pairs: DrawnPairs | None = 3000
    strips: Few | None = 8
    pool: Few = 32
    rounds: Few = 32

    @property
    def code_scales(self) -> tuple[int, ...]:
        return (self.radius,)

    @property
    def stump_scales(self) -> tuple[int, ...]:
        return (2 * self.radius + 1,)

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """uint16 (faces, windows × 64): the histogram of each window that a stump uses."""
        (labelling,) = self.labellings(learnt)
        windows = labelling.windows(np.unique(stump_candidates(learnt), axis=0))
        return self.distance.features(labelling(self.view(faces)), windows).reshape(len(faces), -1)

    def stump_sum(self, learnt: xr.Dataset) -> WindowStumpSum:
        candidates = stump_candidates(learnt)
        windows = np.unique(candidates, axis=0, return_inverse=True)[1]
        levels = learnt["stump_threshold"].to_numpy().astype(np.int64)
        # The largest distance that is still within each threshold's step.
        limits = (levels + 1) * WindowChiSquare.units(window_areas(candidates)) - 1
        return WindowStumpSum(windows, limits, learnt["stump_weight"].to_numpy())


def _images(faces: FaceBlock) -> Array:
    return faces.images


def _as_dataset(ensemble: Ensemble) -> xr.Dataset:
    """A model's variables: `stump_*` (stump,), and the training curve `curve_*` (screen,)."""
    weights, scale, offset = integer_weights(ensemble.answers, MAX_WEIGHT)
    stumps = dict(zip(CANDIDATE_FIELDS, ensemble.candidates.T.astype(np.int16), strict=True))
    stumps |= {"threshold": ensemble.thresholds.astype(np.int16), "weight": weights}
    curve = zip(("stumps", "false_rejects", "false_accepts"), ensemble.curve.T, strict=True)
    return xr.Dataset(
        {f"stump_{name}": ("stump", values) for name, values in stumps.items()}
        | {f"curve_{name}": ("screen", values) for name, values in curve},
        attrs={"decision_scale": scale, "decision_offset": offset},
    )
