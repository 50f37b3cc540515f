"""Figures over folds or seeds, whose models' scores share no scale and so cannot be pooled."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import fmean, stdev
from typing import Any, TypeAlias

import numpy as np

from distlbp.results import Figures, Mask, Searches

_CURVE_POINTS = 120
_DECISIONS = ("at_dev_threshold", "at_threshold", "cllr", "min_cllr", "generalised")

#: What becomes of the counts.
_Total: TypeAlias = Callable[[list[int]], int]


def accuracy_of_folds(accuracies: list[float]) -> dict[str, Any]:
    deviation = _deviation(accuracies)
    return {
        "accuracy": _mean(accuracies),
        "accuracy_deviation": deviation,
        "accuracy_error": deviation and deviation / len(accuracies) ** 0.5,
        "fold_accuracies": accuracies,
    }


def mean_of_folds(folds: list[dict[str, Mask]]) -> dict[str, Mask]:
    """For each mask, counts are added and rates averaged. A rate that a fold lacks is null."""
    return {
        name: _mean_mask([masks[name] for masks in folds], sum, "In a fold: ") for name in folds[0]
    }


def mean_of_seeds(seeds: list[Figures]) -> Figures:
    """Rates and counts are averaged, and ``fold_accuracies`` lists the folds of every seed."""
    masks = {
        name: _mean_mask([seed["masks"][name] for seed in seeds], _mean_count)
        for name in seeds[0]["masks"]
    }
    mean: Figures = {"masks": masks, "seeds": seeds}
    add_decisions(mean, seeds)
    if "accuracy" in seeds[0]:
        accuracies = [seed["accuracy"] for seed in seeds]
        mean["accuracy"], mean["accuracy_deviation"] = _mean(accuracies), _deviation(accuracies)
        mean["accuracy_error"] = _mean([seed["accuracy_error"] for seed in seeds])
        mean["fold_accuracies"] = [each for seed in seeds for each in seed["fold_accuracies"]]
    if "seconds_per_probe" in seeds[0]:
        mean["seconds_per_probe"] = _mean([seed["seconds_per_probe"] for seed in seeds])
    return mean


def add_decisions(whole: Any, parts: Sequence[Any]) -> None:
    """Add the means of the folds' or seeds' decisions and costs, and what any of them doubts."""
    for name, mask in whole["masks"].items():
        for key in _DECISIONS:
            if key in parts[0]["masks"][name] and key not in mask:
                mask[key] = _mean_rates([part["masks"][name].get(key) for part in parts])
    whole |= {
        key: whole["masks"]["all"][key] for key in _DECISIONS[:2] if key in whole["masks"]["all"]
    }
    if "failure_rates" in parts[0]:
        whole["failure_rates"] = parts[0]["failure_rates"]
    for key, name in (("suspect_labels", "path"), ("suspect_subjects", "subjects")):
        if key in parts[0]:
            found = {str(each[name]): each for part in parts[::-1] for each in part.get(key, ())}
            whole[key] = sorted(found.values(), key=itemgetter(name))


def _mean_rates(values: list[Any]) -> Any:
    """Nested as the parts are. Counts and intervals go, and so does a threshold that differs."""
    if len(values) == 1 or None in values:
        return values[0] if len(values) == 1 else None
    if not isinstance(values[0], dict):
        return _mean(values)
    dropped = "genuine", "impostor", "false_accepts", "false_rejects", "intervals", "threshold"
    mean = {k: _mean_rates([each[k] for each in values]) for k in values[0] if k not in dropped}
    if "hter" in mean:
        thresholds = {each["threshold"] for each in values}
        mean["threshold"] = thresholds.pop() if len(thresholds) == 1 else None
        rates = "far", "frr", "hter"
        mean["deviations"] = {k: _deviation([each[k] for each in values]) for k in rates}
    return mean


def _mean_mask(masks: list[Mask], total: _Total, where: str = "") -> Mask:
    eers, rates = [mask["eer"] for mask in masks], [mask["vr_at_far"] for mask in masks]
    impostors = [mask["impostor"] for mask in masks]
    searches = [mask["identification"] for mask in masks if "identification" in mask]
    mean: Mask = {
        "genuine": total([mask["genuine"] for mask in masks]),
        "impostor": total(impostors),
        "eer": _mean(eers),
        "vr_at_far": _by_key(_mean, rates),
        "deviations": {
            "eer": _deviation(eers),
            "vr_at_far": _by_key(_deviation, rates),
            "rank_1": _deviation([search["rank_1"] for search in searches]),
        },
        "reasons": _reasons([mask["reasons"] for mask in masks], where),
        "roc": _mean_curve([mask["roc"] for mask in masks], "far", "vr", min(impostors)),
    }
    if searches:
        mean["identification"] = mean_of_searches(searches, total, where)
        missed = [search["fnir_at_fpir"] for search in searches]
        mean["deviations"]["fnir_at_fpir"] = _by_key(_deviation, missed)
    return mean


def mean_of_searches(searches: list[Searches], total: _Total, where: str) -> Searches:
    strangers = [search["unenrolled"] for search in searches]
    curves = [search["open_set"] for search in searches]
    return {
        "enrolled": total([search["enrolled"] for search in searches]),
        "unenrolled": total(strangers),
        "rank_1": _mean([search["rank_1"] for search in searches]),
        "cmc": list(map(fmean, zip(*(search["cmc"] for search in searches), strict=False))),
        "fnir_at_fpir": _by_key(_mean, [search["fnir_at_fpir"] for search in searches]),
        "open_set": _mean_curve(curves, "fpir", "fnir", min(strangers)),
        "reasons": _reasons([search["reasons"] for search in searches], where),
    }


def _mean_curve(curves: list[Any], x: str, y: str, trials: int) -> Any:
    """The mean of step curves, from the least rate that all of them show."""
    if not all(curves):
        return None
    grid = np.geomspace(max(1 / trials, *(curve[x][0] for curve in curves)), 1, _CURVE_POINTS)
    steps = [np.take(c[y], np.searchsorted(c[x][1:], grid, side="right")) for c in curves]
    return {x: grid.tolist(), y: np.mean(steps, axis=0).tolist()}


def _reasons(reasons: list[dict[str, str]], where: str) -> dict[str, str]:
    return {figure: where + why for each in reasons for figure, why in each.items()}


def _by_key(
    statistic: Callable[[Sequence[Any]], float | None], rates: list[dict[str, float | None]]
) -> dict[str, float | None]:
    return {key: statistic([each[key] for each in rates]) for key in rates[0]}


def _mean_count(counts: list[int]) -> int:
    return round(fmean(counts))


def _mean(rates: Sequence[Any]) -> float | None:
    return None if not rates or None in rates else float(np.mean(rates))


def _deviation(rates: Sequence[Any]) -> float | None:
    return None if len(rates) < 2 or None in rates else stdev(rates)
