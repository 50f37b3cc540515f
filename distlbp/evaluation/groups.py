"""Errors at one threshold, by the groups of a metadata column or the levels of a quality.

How unequal the groups are is measured as in ISO/IEC 19795-10.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import error_rates
from distlbp.evaluation.intervals import FEWEST_SUBJECTS, LEVEL, Estimate, Partition, Resampling
from distlbp.evaluation.labels import Subjects
from distlbp.formats.columns import metadata_name
from distlbp.kernels.counting import count_by_class

MOST_GROUPS = 1000
#: Of more groups than this, the errors between each two are not counted.
MOST_CROSSED = 64
_QUALITY_LEVELS = 50
_RATES = ("fmr", "fnmr")
_TOO_SMALL = f"A group's rate needs pairs of at least {FEWEST_SUBJECTS} subjects."


@dataclass(frozen=True, eq=False)
class GroupTally(Collector):
    """Collects two int64 arrays of impostors, false accepts, genuines and true accepts.

    The first is (by query or by target, all pairs or those within a group, 4, units), and the
    second (4, query's group, target's group), or empty for very many groups.

    Attributes
    ----------
    units
        Parts of the samples, each within one group.
    unit_groups
        int32 (units,): their groups.
    """

    threshold: float
    units: Partition
    unit_groups: Array
    key: int = 0

    def with_scale(self, scale: Scale) -> "GroupTally":
        """The collector for a matrix of this scale, with the threshold as `key`."""
        return replace(self, key=int(scale.keys(np.array([self.threshold]))[0]))

    def start(self) -> list[Array]:
        groups = int(self.unit_groups.max(initial=0)) + 1
        crossed = groups if groups <= MOST_CROSSED + 1 else 0
        shapes = (2, 2, 4, self.units.count), (4, crossed, crossed)
        return [np.zeros(shape, np.int64) for shape in shapes]

    def add(self, state: list[Array], block: Block) -> None:
        query = self.units.query[block.rows]
        target = self.units.target[block.columns]
        by_unit, crossed = state
        present, classes = np.unique(self.unit_groups[query], return_inverse=True)
        groups = self.unit_groups[target]
        # Each target's group among those of the queries, or -1.
        own = np.minimum(present.searchsorted(groups), len(present) - 1).astype(np.int32)
        own[present[own] != groups] = -1
        by_row = np.empty((2, 4, len(query)), np.int32)
        by_class = np.zeros((len(present), 4, len(target)), np.int32)
        classes = classes.astype(np.int32)
        count_by_class(block.bits, block.labels, self.key, classes, own, by_row, by_class)
        within = np.where(own >= 0, by_class[own, :, np.arange(len(target))].T, 0)
        by_column = np.stack([by_class.sum(axis=0), within])
        for side, (units, counts) in enumerate(((query, by_row), (target, by_column))):
            distinct, sums = _sum_by(units, counts)
            by_unit[side][..., distinct] += sums
            if block.mirrored:
                by_unit[1 - side][..., distinct] += sums
        if crossed.size:
            distinct, sums = _sum_by(groups, by_class.swapaxes(0, 1))
            crossed[:, present[:, None], distinct] += sums
            if block.mirrored:
                crossed.swapaxes(1, 2)[:, present[:, None], distinct] += sums

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [sum(parts[1:], parts[0]) for parts in zip(*results, strict=True)]

    def count_pairs(
        self, scores: Array, genuine: Array, query: Array, target: Array
    ) -> list[Array]:
        """The same counts for a list of pairs, with the rows of their queries and targets."""
        by_unit, crossed = self.start()
        # From 0 to 3: a rejected impostor, a false accept, a false reject, a true accept.
        kinds = genuine * np.int32(2) + (scores >= np.float64(self.threshold))
        units = self.units.query[query], self.units.target[target]
        first, second = (self.unit_groups[each] for each in units)

        def counts(places: Array, kinds: Array, size: int) -> Array:
            found = np.bincount(4 * places + kinds, minlength=4 * size).reshape(size, 4).T
            found[::2] += found[1::2]  # From the rejected pairs of each kind to all of them.
            return found

        for side, unit in enumerate(units):
            for scope, kept in enumerate((slice(None), first == second)):
                by_unit[side, scope] = counts(unit[kept], kinds[kept], self.units.count)
        size = crossed.shape[1]
        if size:
            crossed = counts(first * size + second, kinds, size**2).reshape(crossed.shape)
        return [by_unit, crossed]


def _sum_by(parts: Array, counts: Array) -> tuple[Array, Array]:
    """The distinct parts, and the counts of each, summed along the last axis."""
    order = np.argsort(parts, kind="stable")
    starts = np.flatnonzero(np.diff(parts[order], prepend=-1))
    return parts[order[starts]], np.add.reduceat(counts[..., order], starts, -1, np.int64)


@dataclass(frozen=True, eq=False)
class Groups:
    """The values of a column, or of several together, as text. One more group takes the blanks.

    Attributes
    ----------
    units
        The samples of one subject in one group.
    unit_groups, unit_subjects
        int32 (units,).
    """

    values: list[str]
    units: Partition
    unit_groups: Array
    unit_subjects: Array

    @classmethod
    def of(cls, columns: Sequence[str], query: pd.DataFrame, target: pd.DataFrame) -> "Groups":
        parts = [_factorize(_column(name, "group by", query, target)) for name in columns]
        codes = np.zeros(len(query) + len(target), np.int64)
        known = np.all([own >= 0 for own, _ in parts], axis=0)
        values = [""]
        for number, (own, texts) in enumerate(parts):
            used, codes[known] = np.unique((codes * len(texts) + own)[known], return_inverse=True)
            if len(used) > MOST_GROUPS:
                raise DistlbpError(
                    f"Cannot group by '{','.join(columns)}': it has {len(used):,} values, and the "
                    f"limit is {MOST_GROUPS:,}. Add a column that gathers them into fewer groups."
                )
            joiner = ", " if number else ""
            values = [values[k // len(texts)] + joiner + texts[k % len(texts)] for k in used]
        codes[~known] = len(values)
        if "subject" in query or "subject" in target:
            subjects = Subjects.of(query, target).of_both
        else:  # Each query then stands for a subject, and so does the target in the same row.
            subjects = np.r_[np.arange(len(query)), np.arange(len(target))]
        subject_count = int(subjects.max(initial=0)) + 1
        distinct, units = np.unique(codes * subject_count + subjects, return_inverse=True)
        groups, owners = np.array(np.divmod(distinct, subject_count), np.int32)
        return cls(values, _partition(units, len(query), len(distinct)), groups, owners)

    def tally(self, threshold: float) -> GroupTally:
        return GroupTally(threshold, self.units, self.unit_groups)


@dataclass(frozen=True, eq=False)
class Quality:
    """Samples in levels of about equal size, the worst first. A blank is worse than any value.

    Attributes
    ----------
    least
        The worst value in each level; None for that of the blanks.
    """

    least: list[float | None]
    levels: Partition

    @classmethod
    def of(cls, name: str, query: pd.DataFrame, target: pd.DataFrame) -> "Quality":
        sign = -1 if name.startswith("-") else 1
        given = _column(name.removeprefix("-"), "discard by", query, target)
        values = sign * pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
        known = np.isfinite(values)
        others = given[given.notna().to_numpy() & ~known]
        if len(others) or not known.any():
            raise DistlbpError(
                f"Cannot discard by '{name}': a quality is a finite number; "
                f"got {some_of(others.unique()) or 'only blanks'}."
            )
        ordered = np.sort(values[known])
        cuts = np.unique(ordered[np.arange(_QUALITY_LEVELS) * len(ordered) // _QUALITY_LEVELS])
        levels = np.where(known, cuts.searchsorted(values, "right"), 0)
        least = [None, *(sign * cuts + 0).tolist()]
        return cls(least, _partition(levels, len(query), len(least)))

    def tally(self, threshold: float) -> GroupTally:
        return GroupTally(threshold, self.levels, np.arange(self.levels.count, dtype=np.int32))

    def describe(self, counts: list[Array]) -> dict[str, list[float | None]]:
        """Error against discard: a pair goes as soon as either of its samples does."""
        crossed = counts[1]
        left = np.array([crossed[:, k:, k:].sum(axis=(1, 2)) for k in range(len(self.least))])
        # Of levels that leave the same pairs the last is kept, so there is no point for no blanks.
        kept = (left != np.r_[left[1:], [[0] * 4]]).any(axis=1) & (left[:, 2] > 0)
        impostor, false_accepts, genuine, true_accepts = left[kept].T.tolist()
        return {
            "quality": [self.least[level] for level in np.flatnonzero(kept)],
            "discarded": [1 - each / genuine[0] for each in genuine],
            "fnmr": _ratios(np.subtract(genuine, true_accepts).tolist(), genuine),
            "fmr": _ratios(false_accepts, impostor),
        }


def make_groups(by: Sequence[str], query: pd.DataFrame, target: pd.DataFrame) -> dict[str, Groups]:
    """The groups of each column. ``a,b`` stands for a, b and their intersection."""
    named: dict[str, list[str]] = {}
    for text in by:
        columns = [text] if text in query else [name.strip() for name in text.split(",")]
        named |= {name: [name] for name in columns} | {",".join(columns): columns}
    return {name: Groups.of(columns, query, target) for name, columns in named.items()}


def check_groups(
    by: Sequence[str], query: pd.DataFrame, target: pd.DataFrame, quality: Sequence[str] = ()
) -> None:
    """Refuse a column that cannot be grouped or discarded by, before there are any scores."""
    make_groups(by, query, target)
    for name in quality:
        Quality.of(name, query, target)


def _column(name: str, use: str, query: pd.DataFrame, target: pd.DataFrame) -> "pd.Series[Any]":
    """Its values for the queries and then the targets, with blanks as missing."""
    if metadata_name(name) in query:  # As in rules, the user's column goes before ours.
        name = metadata_name(name)
    if name not in query:
        raise DistlbpError(
            f"Cannot {use} '{name}': there is no such column. "
            f"Choose from {some_of(query.columns, 30)}."
        )
    both = pd.concat([table[name] for table in (query, target) if name in table], ignore_index=True)
    return both.mask(both == "").reindex(range(len(query) + len(target)))


def _factorize(column: "pd.Series[Any]") -> tuple[Array, list[str]]:
    """A code for each value, -1 for a blank, and the text of each code."""
    codes, values = pd.factorize(column, sort=True)
    texts = [str(value) for value in pd.Index(values).astype(str)]
    # A blank makes pandas hold whole numbers as floats.
    whole = pd.api.types.is_float_dtype(column)
    return codes, [text.removesuffix(".0") if whole else text for text in texts]


def _partition(parts: Array, queries: int, count: int) -> Partition:
    return Partition(parts[:queries].astype(np.int32), parts[queries:].astype(np.int32), count)


def describe_groups(
    groups: Groups, counts: list[Array], resampling: Resampling | None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """An entry for each group with any pair, and the measures across the groups.

    `counts` is the result of the groups' `GroupTally`.
    """
    by_unit, crossed = counts
    entries: list[dict[str, Any]] = []
    estimates: dict[str, list[Estimate]] = {rate: [] for rate in _RATES}
    sizes = []
    for group, value in enumerate([*groups.values, None]):
        units = slice(*groups.unit_groups.searchsorted([group, group + 1]))
        own = by_unit[..., units].copy()
        if value is None:
            own[:, 1] = 0  # Two blanks are not one group.
        has_pairs = own[:, 0].any(axis=(0, 1))
        sizes.append(int(has_pairs.sum()))
        if not own[0, 0].any():
            continue
        entry = {"value": value, "subjects": sizes[-1], **_sum_errors(own[0, 0])}
        entry["within"] = _sum_errors(own[0, 1])
        if resampling:
            entry["intervals"] = dict.fromkeys(_RATES)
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
                subjects = groups.unit_subjects[units]
                by_lot = (resampling.by_lot(subjects, hits), resampling.by_lot(subjects, trials))
                estimate = resampling.far(*by_lot) if rate == "fmr" else resampling.frr(*by_lot)
                entry["intervals"][rate] = estimate.interval()
                if value is not None:
                    estimates[rate].append(estimate)
        entries.append(entry)

    measures: dict[str, Any] = {}
    named = [entry for entry in entries if entry["value"] is not None]
    for rate in _RATES:
        rates = np.array([entry[rate] for entry in named if entry[rate] is not None])
        measures[rate] = _measure_inequality(rates, estimates[rate])
    measures["between"] = _false_matches_between(groups.values, sizes, crossed)
    return entries, measures


def _sum_errors(by_unit: Array) -> dict[str, Any]:
    impostor, false_accepts, genuine, true_accepts = by_unit.sum(axis=-1).tolist()
    return error_rates(genuine, impostor, false_accepts, genuine - true_accepts)


def _ratios(hits: list[int], trials: list[int]) -> list[float | None]:
    return [part / whole if whole else None for part, whole in zip(hits, trials, strict=True)]


def _false_matches_between(
    values: list[str], sizes: list[int], crossed: Array
) -> dict[str, Any] | None:
    """Tables with a row for the query's group and a column for the target's."""
    shown = [group for group, size in enumerate(sizes[: len(values)]) if size >= FEWEST_SUBJECTS]
    if not (crossed.size and shown):
        return None
    impostor, false_accepts = crossed[:2, shown][:, :, shown].tolist()
    return {
        "values": [values[group] for group in shown],
        "impostor": impostor,
        "false_accepts": false_accepts,
        "fmr": [_ratios(*row) for row in zip(false_accepts, impostor, strict=True)],
    }


def _measure_inequality(rates: Array, estimates: list[Estimate]) -> dict[str, Any]:
    """The worst rate over the geometric mean, and the Gini coefficient for a small sample."""
    measures: dict[str, Any] = {"groups": len(rates), "worst_to_geomean": None, "gini": None}
    intervals = dict.fromkeys(["worst_to_geomean", "gini"])
    if estimates:
        measures["intervals"] = intervals
    if len(rates) < 2:
        return measures | {"reason": "Comparing takes two groups that are large enough."}
    if not rates.all():
        measures["reason"] = "A group has no such error, so the geometric mean is zero."
    if not rates.any():
        return measures
    gini = float(_sum_of_gaps(rates) / rates.sum())
    measures["gini"] = gini
    if rates.all():
        measures["worst_to_geomean"] = round(float(np.exp(_max_less_mean(np.log(rates)))), 12)
    if not estimates:
        return measures

    # Resampled rates are more unequal than the true ones, so their own quantiles would never
    # reach equality. But both measures are subadditive: the errors' own measure bounds the change.
    truths = np.array([each.plausible_rates(seed) for seed, each in enumerate(estimates)]).T
    reach = _sum_of_gaps(truths - rates)
    totals = np.maximum(truths.sum(axis=1), 1e-300)
    low = np.quantile((_sum_of_gaps(rates) - reach) / totals, 1 - LEVEL)
    high = np.quantile((_sum_of_gaps(rates) + reach) / totals, LEVEL)
    intervals["gini"] = np.clip([min(low, gini), max(high, gini)], 0, 1).round(12).tolist()
    if rates.all():
        errors = np.log(np.maximum(truths, 1e-300) / rates)
        down = np.quantile(_max_less_mean(-errors), LEVEL)
        up = np.quantile(_max_less_mean(errors), LEVEL)
        logs = np.clip(_max_less_mean(np.log(rates)) + np.array([-down, up]), 0, 100)
        intervals["worst_to_geomean"] = [float(f"{end:.10g}") for end in np.exp(logs)]
    return measures


def _max_less_mean(logs: Array) -> Any:
    return logs.max(axis=-1) - logs.mean(axis=-1)


def _sum_of_gaps(rates: Array) -> Any:
    """The sum of the distances between each two rates, over their number less one."""
    count = rates.shape[-1]
    weights = np.arange(1 - count, count, 2)
    return np.abs((np.sort(rates) * weights).sum(axis=-1)) / (count - 1)
