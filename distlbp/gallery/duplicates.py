"""Finds people who are enrolled under two names, from each image's best scores with others.

Such a pair has a genuine score. Counted among the strangers' scores, a few of them lift the
threshold above most genuine scores. A pair of look-alikes must stay among them, or strangers would
get names more often than stated. So a pair is a duplicate only on clear evidence.
"""

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.gallery.ranking import Ranker
from distlbp.runtime.progress import report

#: If more of the pairs than this share stand out, that is the gallery's nature and no accident.
_MOST_DUPLICATE_SHARE = 0.25
#: The scale of the tail below a gap is measured on this many scores, and never on fewer than that.
_TAIL_SCORES, _FEWEST_TAIL_SCORES = 30, 10
#: An exponential tail leaves a gap of this many times its scale in one gallery of a hundred.
_GAP_SCALES = 5
_FEWEST_GENUINE_SCORES = 20
#: A search for duplicates lists an image with up to so many other subjects.
_MOST_OTHER_SUBJECTS = 5
#: Between the quartiles of a Gumbel distribution lie this many times its scale.
_GUMBEL_QUARTILE_RANGE = 1.5725


def pairs_with_others(candidates: Array, ids: Array, subjects: Array) -> pd.DataFrame:
    """A row for each of some entries and each other subject that it found, best score first.

    Parameters
    ----------
    candidates : from `Ranker.candidates`, for the features of these entries
    ids, subjects : the entries' ids, and the keys of their subjects

    Returns
    -------
    `probe`, the entry's position; its `id` and the `other_id` that it found; their `score`; and
    the keys of the two subjects, as `first` and `second` in ascending order.
    """
    found = pd.DataFrame(candidates[candidates["subject"] != subjects[candidates["probe"]]])
    found = found.sort_values(["score", "subject"], ascending=[False, True])
    found = found.drop_duplicates(["probe", "subject"])
    probes = found["probe"].to_numpy()
    others = found["subject"].to_numpy()
    return pd.DataFrame(
        {
            "probe": probes,
            "id": ids[probes],
            "other_id": found["entry"].to_numpy(),
            "score": found["score"].to_numpy(np.float64),
            "first": np.minimum(subjects[probes], others),
            "second": np.maximum(subjects[probes], others),
        }
    )


def scores_without_duplicates(
    pairs: pd.DataFrame, genuine: Array
) -> tuple["pd.Series[float]", pd.DataFrame]:
    """Each entry's best score with a subject that is another person, for a calibration.

    Parameters
    ----------
    pairs : from `pairs_with_others`, with at least the two best others of each entry
    genuine : scores between two images of one subject; there may be none

    Returns
    -------
    The scores by `probe`, and a row of `pairs` for each duplicate, highest score first.
    """
    ranks = pairs.groupby("probe").cumcount()
    nearest = pairs[ranks == 0].set_index("probe")
    next_scores = pairs[ranks == 1].set_index("probe")["score"]
    nearest["next_score"] = next_scores.reindex(nearest.index).fillna(nearest["score"])
    best = _best_of_each_pair(nearest)
    scores = best["score"].to_numpy()
    found = best[: _count_duplicates(scores, genuine)]
    if len(found):
        # An image that stands out with two other subjects is one of a family, or a poor photo.
        found = found[found["next_score"] <= _highest_by_chance(scores)]
    is_duplicate = _subject_pairs(nearest).isin(_subject_pairs(found))
    return nearest["score"].mask(is_duplicate, nearest["next_score"]), found


def search_all_entries(ranker: Ranker, threshold: float | None) -> pd.DataFrame:
    """`pairs_with_others` for every entry of the ranker, with the scores that reach `threshold`."""
    top = 1 + _MOST_OTHER_SUBJECTS
    floor = np.nextafter(np.float32(-np.inf if threshold is None else threshold), -np.inf)
    total = sum(map(len, ranker.parts))
    done = 0
    tables = []
    for part in ranker.parts:
        report("find duplicates", done, total)
        features = np.concatenate(list(part.blocks()))
        candidates = ranker.candidates(features, top, np.full(len(part), floor))
        table = pairs_with_others(candidates, part.ids(), part.keys()["subject"])
        tables.append(table.assign(probe=table["probe"] + done))
        done += len(part)
    report("find duplicates", total, total)
    return pd.concat(tables, ignore_index=True)


def lowest_duplicate_score(pairs: pd.DataFrame, genuine: Array) -> float | None:
    """The least score of the pairs that are probably one person, or infinity if there are none.

    It is None if there are too few subjects to tell what chance gives. Unlike a calibration, it
    takes any pair that is beyond chance and scores as one person usually does.
    """
    scores = _best_of_each_pair(pairs.drop_duplicates("probe"))["score"].to_numpy()
    if _most_duplicates(scores) < 1:
        return None
    count = _count_duplicates(scores, genuine)
    # Midway, since the third pair of a person who is enrolled thrice is nobody's best.
    lowest = float(scores[count - 1 : count + 1].mean()) if count else np.inf
    if len(genuine) < _FEWEST_GENUINE_SCORES:
        return lowest
    return min(lowest, max(float(np.median(genuine)), _highest_by_chance(scores)))


def pairs_from(pairs: pd.DataFrame, lowest: float) -> pd.DataFrame:
    """A row for each two subjects whose best score is at least `lowest`, highest first."""
    return _best_of_each_pair(pairs[pairs["score"] >= lowest])


def _best_of_each_pair(pairs: pd.DataFrame) -> pd.DataFrame:
    best = pairs.sort_values(["score", "first", "second"], ascending=[False, True, True])
    best = best.drop_duplicates(["first", "second"])
    finite: pd.DataFrame = best[np.isfinite(best["score"])]
    return finite


def _subject_pairs(pairs: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(pairs[["first", "second"]])


def _most_duplicates(scores: Array) -> int:
    """How many of so many pairs can stand out from the rest."""
    return min(int(_MOST_DUPLICATE_SHARE * len(scores)), len(scores) - _FEWEST_TAIL_SCORES - 1)


def _count_duplicates(scores: Array, genuine: Array) -> int:
    """How many of the pairs' descending scores, from the first, are too high for two people."""
    most = _most_duplicates(scores)
    if most < 1:
        return 0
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
