"""Finds people who are enrolled under two names, from each image's best scores with others.

Such a pair has a genuine score. Counted among the strangers' scores, a few of them lift the
threshold above most genuine scores. A pair of look-alikes must stay among them, or strangers would
get names more often than stated. So a pair is a duplicate only on clear evidence.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array

#: If more of the pairs than this share stand out, that is the gallery's nature and no accident.
_MOST_DUPLICATE_SHARE = 0.25
#: The scale of the tail below a gap is measured on this many scores, and never on fewer than that.
_TAIL_SCORES, _FEWEST_TAIL_SCORES = 30, 10
#: An exponential tail leaves a gap of this many times its scale in one gallery of a hundred.
_GAP_SCALES = 5
_FEWEST_GENUINE_SCORES = 20
#: Between the quartiles of a Gumbel distribution lie this many times its scale.
_GUMBEL_QUARTILE_RANGE = 1.5725


class Duplicate(NamedTuple):
    """Two subjects who are probably one person, and the best score between their images."""

    subjects: tuple[str, str]
    score: float


def find_duplicates(neighbours: pd.DataFrame, genuine: Array) -> tuple[list[Duplicate], Array]:
    """Find the pairs of subjects whose score only one person could have.

    Parameters
    ----------
    neighbours : a row for each of some enrolled images, with its `subject`, the `nearest` other
        subject, its `score` with that one, and its `next_score` with the second nearest
    genuine : scores between two images of one subject; there may be none

    Returns
    -------
    The duplicates, highest score first, and for each row whether `nearest` is its duplicate.
    """
    is_ordered = neighbours["subject"] < neighbours["nearest"]
    pairs = neighbours.assign(
        first=neighbours["subject"].where(is_ordered, neighbours["nearest"]),
        second=neighbours["nearest"].where(is_ordered, neighbours["subject"]),
    )
    best = pairs.sort_values(["score", "first", "second"], ascending=[False, True, True])
    best = best.drop_duplicates(["first", "second"])
    best = best[np.isfinite(best["score"])]
    scores = best["score"].to_numpy(np.float64)
    most = min(int(_MOST_DUPLICATE_SHARE * len(scores)), len(scores) - _FEWEST_TAIL_SCORES - 1)
    if most < 1:
        return [], np.zeros(len(neighbours), bool)
    found = best[: _count_duplicates(scores, genuine, most)]
    # An image that stands out with two other subjects is one of a family, or a poor photo.
    found = found[found["next_score"] <= _highest_by_chance(scores)]
    names = list(zip(found["first"], found["second"], strict=True))
    is_duplicate = pd.MultiIndex.from_frame(pairs[["first", "second"]]).isin(names)
    duplicates = [Duplicate(*each) for each in zip(names, found["score"].tolist(), strict=True)]
    return duplicates, is_duplicate


def _count_duplicates(scores: Array, genuine: Array, most: int) -> int:
    """How many of the pairs' descending scores, from the first, are too high for two people."""
    most = min(most, int(np.count_nonzero(scores > _highest_by_chance(scores))))
    count = _count_above_gap(scores, most)
    if len(genuine) >= _FEWEST_GENUINE_SCORES:
        lower, median, upper = np.quantile(genuine, [0.25, 0.5, 0.75])
        if lower > _highest_by_chance(scores):
            # The model tells people apart, so half of the duplicates pass the genuine median.
            expected = 2 * int(np.count_nonzero(scores >= median))
            count = max(count, min(expected, most))
        # Twins stand out too, but score less than a person does with themselves.
        lowest_genuine = lower - 2 * (upper - lower)
        count = min(count, int(np.count_nonzero(scores >= lowest_genuine)))
    return count


def _count_above_gap(scores: Array, most: int) -> int:
    """How many of the descending scores lie above a gap too wide for the tail below it.

    Look-alikes lengthen the tail, but leave no such gap.
    """
    for count in range(most, 0, -1):
        tail = scores[count : count + _TAIL_SCORES + 1]
        scale = np.mean(tail[:-1] - tail[-1])
        gap = scores[count - 1] - scores[count]
        # A tail of tied scores has no scale to judge a gap by.
        if scale > 0 and gap >= _GAP_SCALES * scale:
            return count
    return 0


def _highest_by_chance(scores: Array) -> float:
    """The score that one of so many strangers is expected to reach.

    Best scores follow a Gumbel distribution, here fitted to the quartiles.
    """
    lower, median, upper = np.quantile(scores, [0.25, 0.5, 0.75])
    scale = (upper - lower) / _GUMBEL_QUARTILE_RANGE
    return float(median + scale * np.log(len(scores) * np.log(2)))
