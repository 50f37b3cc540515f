"""Means over folds or seeds, whose models' scores share no scale and so cannot be pooled.

Folds and seeds test many of the same people, so their figures are not independent. The interval
of a mean therefore narrows only as far as the people differ; see `mean_interval`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from math import sqrt
from operator import itemgetter
from statistics import NormalDist, fmean, stdev, variance
from typing import Any, TypeAlias

import numpy as np

from distlbp.results import Figures, Mask, Searches

_CURVE_POINTS = 120
#: Half of a 95% interval is so many standard errors.
_STANDARD_ERRORS = NormalDist().inv_cdf(0.975)
#: The keys of a mask that hold errors at a threshold which was set beforehand.
_FIXED_THRESHOLDS = ("at_dev_threshold", "at_threshold")
_DECISIONS = (*_FIXED_THRESHOLDS, "cllr", "min_cllr", "generalised")
_NOT_AVERAGED = ("genuine", "impostor", "false_accepts", "false_rejects", "intervals", "threshold")

#: Makes one count of the parts' counts.
_CombineCounts: TypeAlias = Callable[[list[int]], int]


def subject_overlap(tested: Sequence[set[str]]) -> float:
    """The mean share of their subjects that two of these tests have in common, from 0 to 1.

    It is the correlation of two tests' figures, if every subject weighs the same.

    >>> subject_overlap([{"a", "b"}, {"b", "c"}])
    0.5
    """
    shares = [len(a & b) / sqrt(len(a) * len(b)) for a, b in combinations(tested, 2)]
    return fmean(shares) if shares else 1.0


def mean_interval(
    values: Sequence[Any], intervals: Sequence[Any], overlap: float, lowest: float = 0.0
) -> list[float] | None:
    """The 95% interval of the mean of several figures, from their own; None if any lacks one.

    For k figures that correlate by `overlap`, the variance that subjects cause falls to
    ``(1 + (k - 1) * overlap) / k`` of one figure's. If the figures scatter more than their
    different subjects explain, as when training is random, that variance is added, divided by k.

    >>> np.round(mean_interval([0.5] * 4, [[0.4, 0.7]] * 4, overlap=1), 3).tolist()
    [0.4, 0.7]
    >>> np.round(mean_interval([0.5] * 4, [[0.4, 0.7]] * 4, overlap=0), 3).tolist()
    [0.45, 0.6]
    """
    if None in values or None in intervals:
        return None
    count = len(values)
    if count == 1:
        return list(intervals[0])
    margins = np.abs(np.subtract(intervals, np.reshape(values, (-1, 1)))).mean(axis=0)
    from_subjects = margins**2 * (1 + (count - 1) * overlap) / count
    explained = (1 - overlap) * (margins.mean() / _STANDARD_ERRORS) ** 2
    from_scatter = _STANDARD_ERRORS**2 * max(0, variance(values) - explained) / count
    below, above = np.sqrt(from_subjects + from_scatter).tolist()
    mean = fmean(values)
    return [max(lowest, mean - below), min(1.0, mean + above)]


def accuracy_of_folds(accuracies: list[float]) -> dict[str, Any]:
    deviation = _deviation(accuracies)
    return {
        "accuracy": _mean(accuracies),
        "accuracy_deviation": deviation,
        "accuracy_error": None if deviation is None else deviation / sqrt(len(accuracies)),
        "fold_accuracies": accuracies,
    }


def interval_of_accuracy(accuracies: list[float]) -> list[float] | None:
    """Student's 95% interval of the mean accuracy of folds that test different people."""
    from scipy.special import stdtrit

    count = len(accuracies)
    if count < 2:
        return None
    margin = float(stdtrit(count - 1, 0.975)) * stdev(accuracies) / sqrt(count)
    return [max(0.0, fmean(accuracies) - margin), min(1.0, fmean(accuracies) + margin)]


def mean_of_folds(folds: list[dict[str, Mask]], overlap: float = 1.0) -> dict[str, Mask]:
    """For each mask, counts are added and rates averaged. A rate that a fold lacks is null."""
    return {
        name: _mean_mask([masks[name] for masks in folds], sum, overlap, "In a fold: ")
        for name in folds[0]
    }


def mean_of_seeds(seeds: list[Figures], overlap: float = 1.0) -> Figures:
    """Rates and counts are averaged, and ``fold_accuracies`` lists the folds of every seed."""
    masks = {
        name: _mean_mask([seed["masks"][name] for seed in seeds], _mean_count, overlap)
        for name in seeds[0]["masks"]
    }
    mean: Figures = {"masks": masks, "seeds": seeds}
    add_mean_decisions(mean, seeds, overlap)
    if "accuracy" in seeds[0]:
        accuracies = [seed["accuracy"] for seed in seeds]
        mean["accuracy"] = _mean(accuracies)
        mean["accuracy_deviation"] = _deviation(accuracies)
        mean["accuracy_error"] = _mean([seed["accuracy_error"] for seed in seeds])
        mean["fold_accuracies"] = [each for seed in seeds for each in seed["fold_accuracies"]]
    if "accuracy_interval" in seeds[0]:
        intervals = [seed.get("accuracy_interval") for seed in seeds]
        mean["accuracy_interval"] = mean_interval(accuracies, intervals, overlap)
    if "seconds_per_probe" in seeds[0]:
        mean["seconds_per_probe"] = _mean([seed["seconds_per_probe"] for seed in seeds])
    return mean


def mean_of_comparisons(comparisons: list[Any], overlap: float) -> Any:
    """The mean paired differences of two contenders, from those of each fold or seed."""

    combine = partial(mean_difference, overlap=overlap)
    masks = {}
    for name in comparisons[0]["masks"]:
        parts = [each["masks"][name] for each in comparisons]
        masks[name] = _for_each_rate(combine, parts)
        if all("rank_1" in part for part in parts):
            masks[name]["rank_1"] = combine([part["rank_1"] for part in parts])
    return {"masks": masks}


def mean_difference(differences: Sequence[Any], overlap: float) -> dict[str, Any] | None:
    """The mean of paired differences, with its interval; None if any of them is missing."""
    if None in differences:
        return None
    values = [each["difference"] for each in differences]
    intervals = [each["interval"] for each in differences]
    return {"difference": fmean(values), "interval": mean_interval(values, intervals, overlap, -1)}


def add_mean_decisions(whole: Any, parts: Sequence[Any], overlap: float) -> None:
    """Add to `whole` the means of its parts' errors at fixed thresholds, costs and failures.

    The parts are folds or seeds. Labels that any of them suspects are listed too.
    """
    first = parts[0]
    for name, mask in whole["masks"].items():
        for key in _DECISIONS:
            if key in first["masks"][name] and key not in mask:
                mask[key] = _mean_nested([part["masks"][name].get(key) for part in parts], overlap)
    for key in _FIXED_THRESHOLDS:
        if key in whole["masks"]["all"]:
            whole[key] = whole["masks"]["all"][key]
    if "failure_rates" in first:
        whole["failure_rates"] = _by_key(_mean, [part["failure_rates"] for part in parts])
    for key in ("resampling", "standardised_scores"):
        if key in first:
            whole[key] = first[key]
    for key, name in (("suspect_labels", "path"), ("suspect_subjects", "subjects")):
        if key in first:
            found = {str(each[name]): each for part in parts[::-1] for each in part.get(key, ())}
            whole[key] = sorted(found.values(), key=itemgetter(name))


def _mean_nested(values: list[Any], overlap: float) -> Any:
    """The mean of rates, or of dictionaries of them, without counts and differing thresholds."""
    if len(values) == 1:
        return values[0]
    if None in values:
        return None
    if not isinstance(values[0], dict):
        return _mean(values)
    mean = {
        key: _mean_nested([each[key] for each in values], overlap)
        for key in values[0]
        if key not in _NOT_AVERAGED and all(key in each for each in values)
    }
    if "hter" not in mean:
        return mean
    thresholds = {each["threshold"] for each in values}
    mean["threshold"] = thresholds.pop() if len(thresholds) == 1 else None
    rates = {key: [each[key] for each in values] for key in ("far", "frr", "hter")}
    mean["deviations"] = {key: _deviation(rates[key]) for key in rates}
    if all("intervals" in each for each in values):
        mean["intervals"] = {
            key: mean_interval(rates[key], [each["intervals"][key] for each in values], overlap)
            for key in rates
        }
    return mean


def _mean_mask(
    masks: list[Any], combine_counts: _CombineCounts, overlap: float, prefix: str = ""
) -> Mask:
    impostors = [mask["impostor"] for mask in masks]
    searches = [mask["identification"] for mask in masks if "identification" in mask]
    mean: Any = {
        "genuine": combine_counts([mask["genuine"] for mask in masks]),
        "impostor": combine_counts(impostors),
        **_for_each_rate(_mean, masks),
        "deviations": _for_each_rate(_deviation, masks),
        "reasons": _merge_reasons([mask["reasons"] for mask in masks], prefix),
        "roc": _mean_curve([mask["roc"] for mask in masks], "far", "vr", min(impostors)),
    }
    if all("intervals" in mask for mask in masks):
        intervals = [mask["intervals"] for mask in masks]
        mean["intervals"] = _for_each_rate(
            lambda rates, ends: mean_interval(rates, ends, overlap), masks, intervals
        )
        if searches and all("rank_1" in each for each in intervals):
            ranks = [search["rank_1"] for search in searches]
            ends = [each["rank_1"] for each in intervals]
            mean["intervals"]["rank_1"] = mean_interval(ranks, ends, overlap)
    mean["deviations"]["rank_1"] = _deviation([search["rank_1"] for search in searches])
    if searches:
        mean["identification"] = mean_of_searches(searches, combine_counts, prefix)
        missed = [search["fnir_at_fpir"] for search in searches]
        mean["deviations"]["fnir_at_fpir"] = _by_key(_deviation, missed)
    described: Mask = mean
    return described


def mean_of_searches(
    searches: list[Searches], combine_counts: _CombineCounts, prefix: str
) -> Searches:
    """Mean ranks and open-set rates. `prefix` goes before each reason for a missing figure."""
    strangers = [search["unenrolled"] for search in searches]
    curves = [search["open_set"] for search in searches]
    by_rank = zip(*(search["cmc"] for search in searches), strict=False)
    return {
        "enrolled": combine_counts([search["enrolled"] for search in searches]),
        "unenrolled": combine_counts(strangers),
        "rank_1": _mean([search["rank_1"] for search in searches]),
        "cmc": [fmean(rates) for rates in by_rank],
        "fnir_at_fpir": _by_key(_mean, [search["fnir_at_fpir"] for search in searches]),
        "open_set": _mean_curve(curves, "fpir", "fnir", min(strangers)),
        "reasons": _merge_reasons([search["reasons"] for search in searches], prefix),
    }


def _mean_curve(curves: list[Any], x: str, y: str, trials: int) -> Any:
    """The mean of step curves, from the least rate that all of them show."""
    if not all(curves):
        return None
    grid = np.geomspace(max(1 / trials, *(curve[x][0] for curve in curves)), 1, _CURVE_POINTS)
    steps = [np.take(c[y], np.searchsorted(c[x][1:], grid, side="right")) for c in curves]
    return {x: grid.tolist(), y: np.mean(steps, axis=0).tolist()}


def _merge_reasons(reasons: list[dict[str, str]], prefix: str) -> dict[str, str]:
    return {figure: prefix + why for each in reasons for figure, why in each.items()}


def _for_each_rate(combine: Callable[..., Any], *groups: Sequence[Any]) -> dict[str, Any]:
    """Combine the parts' entries for the EER and for each FAR.

    Rates, intervals and differences all have the keys `eer` and `vr_at_far`. `combine` gets one
    list of entries from each group of parts. A FAR that only some parts have is left out.
    """
    eer = combine(*([part["eer"] for part in parts] for parts in groups))
    vr_at_far = {
        far: combine(*([part["vr_at_far"][far] for part in parts] for parts in groups))
        for far in groups[0][0]["vr_at_far"]
        if all(far in part["vr_at_far"] for parts in groups for part in parts)
    }
    return {"eer": eer, "vr_at_far": vr_at_far}


def _by_key(statistic: Callable[[Sequence[Any]], float | None], rates: list[Any]) -> dict[str, Any]:
    return {key: statistic([each[key] for each in rates]) for key in rates[0]}


def _mean_count(counts: list[int]) -> int:
    return round(fmean(counts))


def _mean(rates: Sequence[Any]) -> float | None:
    return None if not rates or None in rates else fmean(rates)


def _deviation(rates: Sequence[Any]) -> float | None:
    return None if len(rates) < 2 or None in rates else stdev(rates)
