"""Each group's error rates at a shared threshold, and how unequal they are (ISO/IEC 19795-10)."""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.groups import Groups
from distlbp.evaluation.intervals import FEWEST_SUBJECTS, LEVEL, Estimate, Resampling
from distlbp.evaluation.tallies import error_rates

_RATES = ("fmr", "fnmr")
_TOO_SMALL = f"A group's rate needs pairs of at least {FEWEST_SUBJECTS} subjects."


def describe_groups(
    groups: Groups, counts: list[Array], resampling: Resampling | None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """An entry for each group with any pair, and the measures across the groups."""
    by_unit, crossed = counts
    entries: list[dict[str, Any]] = []
    estimates: dict[str, list[Estimate]] = {rate: [] for rate in _RATES}
    sizes = []
    for group, value in enumerate([*groups.values, None]):
        units = slice(*groups.unit_groups.searchsorted([group, group + 1]))
        own, subjects = by_unit[..., units], groups.unit_subjects[units]
        if value is None:
            own = own * [[[1]], [[0]]]  # Two blanks are not one group.
        sizes.append(int(own[:, 0].any(axis=(0, 1)).sum()))
        if not own[0, 0].any():
            continue
        entry = {"value": value, "subjects": sizes[-1], **_errors(own[0, 0])}
        entry["within"] = _errors(own[0, 1])
        entry |= {"intervals": dict.fromkeys(_RATES)} if resampling else {}
        # A false match is between two of the group, and counts for both their subjects.
        impostor, false_accepts = own[:, 1, :2].sum(axis=0)
        genuine, true_accepts = own[0, 0, 2:]
        errors = {"fmr": (false_accepts, impostor), "fnmr": (genuine - true_accepts, genuine)}
        for rate, (hits, trials) in errors.items():
            if np.count_nonzero(trials) < FEWEST_SUBJECTS:
                entry |= {rate: None, "reason": _TOO_SMALL}
                continue
            entry[rate] = int(hits.sum()) / int(trials.sum())
            if resampling:
                lots = resampling.by_lot(subjects, hits), resampling.by_lot(subjects, trials)
                estimate = (resampling.far if rate == "fmr" else resampling.frr)(*lots)
                entry["intervals"][rate] = estimate.interval()
                estimates[rate] += [estimate] * (value is not None)
        entries.append(entry)
    named = [entry for entry in entries if entry["value"] is not None]
    measures = {
        rate: _inequality([e[rate] for e in named if e[rate] is not None], estimates[rate])
        for rate in _RATES
    }
    return entries, measures | {"between": _between(groups.values, sizes, crossed)}


def _errors(by_unit: Array) -> dict[str, Any]:
    impostor, false_accepts, genuine, true_accepts = by_unit.sum(axis=-1).tolist()
    return error_rates(genuine, impostor, false_accepts, genuine - true_accepts)


def _between(values: list[str], sizes: list[int], crossed: Array) -> dict[str, Any] | None:
    """False matches, with a row for the query's group and a column for the target's."""
    shown = [group for group, size in enumerate(sizes[: len(values)]) if size >= FEWEST_SUBJECTS]
    if not (crossed.size and shown):
        return None
    impostor, false_accepts = crossed[:2, shown][:, :, shown].tolist()
    return {
        "values": [values[group] for group in shown],
        "impostor": impostor,
        "false_accepts": false_accepts,
        "fmr": [
            [hits / trials if trials else None for hits, trials in zip(*row, strict=True)]
            for row in zip(false_accepts, impostor, strict=True)
        ],
    }


def _inequality(listed: list[float], estimates: list[Estimate]) -> dict[str, Any]:
    """The worst rate over the geometric mean, and the Gini coefficient for a small sample."""
    rates = np.array(listed)
    found: dict[str, Any] = {"groups": len(rates), "worst_to_geomean": None, "gini": None}
    intervals = dict.fromkeys(["worst_to_geomean", "gini"])
    found |= {"intervals": intervals} if estimates else {}
    if len(rates) < 2:
        return found | {"reason": "Comparing takes two groups that are large enough."}
    if not rates.all():
        found["reason"] = "A group has no such error, so the geometric mean is zero."
    if not rates.any():
        return found
    found["gini"] = float(_gaps(rates) / rates.sum())
    if rates.all():
        found["worst_to_geomean"] = round(float(np.exp(_excess(np.log(rates)))), 12)
    if not estimates:
        return found
    # Resampled rates are more unequal than the true ones, so their own quantiles would never
    # reach equality. But both measures are subadditive: the errors' own measure bounds the change.
    truths = np.array([each.plausible(k) for k, each in enumerate(estimates)]).T
    reach = _gaps(truths - rates) * [[-1], [1]]
    low, high = (_gaps(rates) + reach) / np.maximum(truths.sum(axis=1), 1e-300)
    ends = np.quantile(low, 1 - LEVEL), np.quantile(high, LEVEL)
    ends = min(ends[0], found["gini"]), max(ends[1], found["gini"])
    intervals["gini"] = np.clip(ends, 0, 1).round(12).tolist()
    if rates.all():
        errors = np.log(np.maximum(truths, 1e-300) / rates)
        down, up = (np.quantile(_excess(sign * errors), LEVEL) for sign in (-1, 1))
        logs = np.clip(_excess(np.log(rates)) + np.array([-down, up]), 0, 100)
        intervals["worst_to_geomean"] = [float(f"{end:.10g}") for end in np.exp(logs)]
    return found


def _excess(logs: Array) -> Any:
    return logs.max(axis=-1) - logs.mean(axis=-1)


def _gaps(rates: Array) -> Any:
    """The sum of the distances between each two rates, over their number less one."""
    count = rates.shape[-1]
    return np.abs((np.sort(rates) * np.arange(1 - count, count, 2)).sum(axis=-1)) / (count - 1)
