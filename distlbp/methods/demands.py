"""How a method's needs grow with its training set, to scale up a trial on a few faces.

The built-in methods follow their own limits. Any other is taken to grow in step with its faces.
"""

import math
from dataclasses import dataclass

import numpy as np

from distlbp.kernels.inner_product import OFFSET_COLUMNS
from distlbp.kernels.stump_search import BINS
from distlbp.learning.pca import MOST_EXACT_LENGTH
from distlbp.methods.base import Method
from distlbp.methods.boosted import Boosted, LbpBoost
from distlbp.methods.highdim_lbp import CELLS, PATCH_SAMPLE, HighdimLbp
from distlbp.methods.scorings import JointBayes, Lpp
from distlbp.stores.scratch import Scratch

#: Boosting's trial has this many views of each face, so that it has enough pairs to draw from.
_TRIAL_VIEWS = 8
_WARM_UP_STUMPS = 2
#: The shares of a trial's time that go to the views, the screens, the rounds and all pairs' sums.
_BOOSTING_SHARES = (0.1, 0.4, 0.35, 0.15)
#: More views fit the processor's caches less well, which costs about this power of their number.
_CACHE_POWER = 0.12
#: The share of training that the driver does alone, whatever the number of workers.
_SERIAL_SHARE = 0.1
_SERIAL_SHARE_OF_BOOSTING = 0.25
#: Bands of label images overlap.
_BAND_OVERLAP = 1.25
#: A pair's two numbers, its sum and its weight, with their copies.
_BYTES_PER_PAIR = 50
#: PCA holds so many float64 matrices of the size of its axes at once.
_PCA_MATRICES = 8
#: The fit to the degraded copies, whose number is limited.
_RESTORATION_BYTES = 350e6


@dataclass(frozen=True)
class TrainingMemory:
    """Bytes that all workers hold between them, and that one task or the driver needs."""

    shared: float = 0
    task: float = 0


def for_trial(method: Method, faces: int, real_faces: int) -> Method:
    """The method to train on a few faces, in place of this one on the real number."""
    if isinstance(method, Boosted) and faces < real_faces:
        return method.model_copy(update={"views": _TRIAL_VIEWS})
    return method


def for_warm_up(method: Method) -> Method:
    """A method that loads the same kernels, in as little time as possible."""
    if isinstance(method, Boosted):
        return method.model_copy(update={"stumps": _WARM_UP_STUMPS})
    return method


def work_ratio(method: Method, faces: int, trial: Method, trial_faces: int) -> float:
    """How many times as long the method's training takes as its trial's."""
    size = method.training_size(faces)
    trial_size = trial.training_size(trial_faces)
    if isinstance(method, Boosted) and isinstance(trial, Boosted):
        ratios = np.divide(_boosting_work(method, size), _boosting_work(trial, trial_size))
        return float(ratios @ _BOOSTING_SHARES * (size / trial_size) ** _CACHE_POWER)
    if isinstance(method, HighdimLbp):  # Half of the work is on a sample.
        return (size + min(size, PATCH_SAMPLE)) / (trial_size + min(trial_size, PATCH_SAMPLE))
    return size / trial_size


def _boosting_work(method: Boosted, views: int) -> tuple[float, ...]:
    """What the time of each part in `_BOOSTING_SHARES` is proportional to."""
    settings = dict(method) | method.effort(views)
    pairs = _boosting_pairs(method, views)
    screen = pairs  # Without screens, each round searches everything on all pairs.
    if settings["screen_pairs"]:
        screen = settings["strips"] * settings["screen_pairs"]
    return views, screen, min(settings["round_pairs"] or pairs, pairs), pairs


def _boosting_pairs(method: Boosted, views: int) -> int:
    settings = dict(method) | method.effort(views)
    return min(int(settings["impostor_pairs"]) + method.genuine_pairs, math.comb(views, 2))


def serial_share(method: Method) -> float:
    return _SERIAL_SHARE_OF_BOOSTING if isinstance(method, Boosted) else _SERIAL_SHARE


def trained_share(method: Method, scratch: Scratch) -> float:
    """The share of the training that an interrupted run's checkpoints spare."""
    if not isinstance(method, Boosted):
        return 0.0
    saved = scratch.load("boosting")
    return len(saved["thresholds"]) / method.stumps if saved else 0.0


def most_components(method: Method) -> int:
    """The most dimensions that the scoring's PCA keeps; 0 if it has none."""
    if isinstance(method.scoring, Lpp):
        return method.scoring.pca_components
    return method.scoring.components if isinstance(method.scoring, JointBayes) else 0


def degraded_copies(method: Method, faces: int) -> int:
    """How many degraded copies of so many training faces its scoring learns from."""
    return method.scoring.degraded_copies(method.training_size(faces))


def cohort_size(method: Method, faces: int, subjects: int) -> int:
    """The most faces that the model keeps for normalising, given such a training set."""
    is_too_small = method.normalize == "auto" and subjects < method.normalizes_from
    if is_too_small or method.normalize == "none":
        return 0
    return min(subjects, method.scoring.most_cohort) * (2 if degraded_copies(method, faces) else 1)


def most_row_length(method: Method, trial_length: int) -> int:
    """The longest that the extracted rows can be, if a trial's had this length."""
    return method.stumps * BINS if isinstance(method, LbpBoost) else trial_length


def most_feature_length(method: Method, trial_length: int) -> int:
    """The same for the features. Those of a projection grow with the training set."""
    components = most_components(method)
    if components:
        return max(components + OFFSET_COLUMNS, trial_length)
    return most_row_length(method, trial_length)


def training_memory(
    method: Method, faces: int, row_length: int, image_bytes: int
) -> TrainingMemory:
    """Upper estimates, for so many faces whose extracted rows and crops have these sizes."""
    size = method.training_size(faces)
    shared = task = 0.0
    if isinstance(method, Boosted):
        shared = _BAND_OVERLAP * size * len(method.code_scales) * math.prod(method.size)
        settings = dict(method) | method.effort(size)
        pairs = _boosting_pairs(method, size)
        pool = method.pool * (settings["round_pairs"] or pairs)
        if isinstance(method, LbpBoost):
            pool += method.pool * size * BINS * 2
        task = pairs * _BYTES_PER_PAIR + 3 * pool
    elif isinstance(method, HighdimLbp):
        patches = method.patches if method.mirror else 2 * method.patches
        task = 1.3 * min(size, PATCH_SAMPLE) * patches * CELLS**2 * BINS * 4
    elif method.learns_rows:  # It may gather all the crops and rows, and copy them as floats.
        task = size * (5 * image_bytes + 16 * row_length)
    components = most_components(method)
    if components:
        width = row_length if row_length <= MOST_EXACT_LENGTH else min(1.2 * components, size)
        task = max(task, _PCA_MATRICES * 8 * row_length * width)
    if components and degraded_copies(method, faces):
        task = max(task, _RESTORATION_BYTES)
    return TrainingMemory(shared, task)
