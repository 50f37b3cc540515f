"""Errors at one threshold, by the groups of a metadata column or the levels of a quality."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.samples import Subjects
from distlbp.evaluation.scales import Scale
from distlbp.evaluation.tallies import Partition
from distlbp.formats.columns import metadata_name
from distlbp.kernels.grouping import count_by_class

MOST_GROUPS = 1000
#: Of more groups than this, the errors between each two are not counted.
MOST_CROSSED = 64
_QUALITY_LEVELS = 50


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

    def on(self, scale: Scale) -> "GroupTally":
        return replace(self, key=int(scale.keys(np.array([self.threshold]))[0]))

    def start(self) -> list[Array]:
        groups = int(self.unit_groups.max(initial=0)) + 1
        crossed = groups if groups <= MOST_CROSSED + 1 else 0
        shapes = (2, 2, 4, self.units.count), (4, crossed, crossed)
        return [np.zeros(shape, np.int64) for shape in shapes]

    def add(self, state: list[Array], block: Block) -> None:
        query, target = self.units.query[block.rows], self.units.target[block.columns]
        present, classes = np.unique(self.unit_groups[query], return_inverse=True)
        groups = self.unit_groups[target]
        own = np.minimum(present.searchsorted(groups), len(present) - 1).astype(np.int32)
        own[present[own] != groups] = -1
        by_row = np.empty((2, 4, len(query)), np.int32)
        by_class = np.zeros((len(present), 4, len(target)), np.int32)
        classes = classes.astype(np.int32)
        count_by_class(block.bits, block.labels, self.key, classes, own, by_row, by_class)
        within = by_class[own, :, np.arange(len(target))].T * (own >= 0)
        by_column = np.stack([by_class.sum(axis=0), within])
        for side, (units, counts) in enumerate(((query, by_row), (target, by_column))):
            distinct, sums = _sum_by(units, counts)
            for totals in state[0] if block.mirrored else state[0][side : side + 1]:
                totals[..., distinct] += sums
        if state[1].size:
            distinct, sums = _sum_by(groups, by_class.swapaxes(0, 1))
            for totals in (state[1], state[1].swapaxes(1, 2))[: block.weight]:
                totals[:, present[:, None], distinct] += sums

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [sum(parts[1:], parts[0]) for parts in zip(*results, strict=True)]

    def of_pairs(self, scores: Array, genuine: Array, query: Array, target: Array) -> list[Array]:
        """The same counts for a list of pairs, with the rows of their queries and targets."""
        by_unit, crossed = self.start()
        kinds = genuine * np.int32(2) + (scores >= np.float64(self.threshold))
        units = self.units.query[query], self.units.target[target]
        first, second = (self.unit_groups[each] for each in units)

        def counts(places: Array, kinds: Array, size: int) -> Array:
            found = np.bincount(4 * places + kinds, minlength=4 * size).reshape(size, 4).T
            found[::2] += found[1::2]
            return found

        for side, unit in enumerate(units):
            for scope, kept in enumerate((slice(None), first == second)):
                by_unit[side, scope] = counts(unit[kept], kinds[kept], self.units.count)
        if size := crossed.shape[1]:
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
        parts = [_coded(_column(name, "group by", query, target)) for name in columns]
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
            joiner = ", " * bool(number)
            values = [values[k // len(texts)] + joiner + texts[k % len(texts)] for k in used]
        codes[~known] = len(values)
        subjects = Subjects.of(query, target)
        both = codes * subjects.count + np.r_[subjects.query, subjects.target]
        distinct, units = np.unique(both, return_inverse=True)
        groups, owners = np.array(np.divmod(distinct, subjects.count), np.int32)
        return cls(values, _partition(units, len(query), len(distinct)), groups, owners)

    def tally(self, threshold: float) -> GroupTally:
        return GroupTally(threshold, self.units, self.unit_groups)


@dataclass(frozen=True, eq=False)
class Quality:
    """Samples in levels of about equal size, the worst first. A blank is worse than any value.

    Attributes
    ----------
    least : the worst value in each level; None for that of the blanks
    """

    least: list[float | None]
    levels: Partition

    @classmethod
    def of(cls, name: str, query: pd.DataFrame, target: pd.DataFrame) -> "Quality":
        sign = -1 if name.startswith("-") else 1
        given = _column(name.removeprefix("-"), "discard by", query, target)
        values = sign * pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
        known = np.isfinite(values)
        if len(others := given[given.notna().to_numpy() & ~known]) or not known.any():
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
            "fnmr": [(n - hits) / n for hits, n in zip(true_accepts, genuine, strict=True)],
            "fmr": [k / n if n else None for k, n in zip(false_accepts, impostor, strict=True)],
        }


def groupings(by: Sequence[str], query: pd.DataFrame, target: pd.DataFrame) -> dict[str, Groups]:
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
    groupings(by, query, target)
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


def _coded(column: "pd.Series[Any]") -> tuple[Array, list[str]]:
    codes, values = pd.factorize(column, sort=True)
    texts = [str(value) for value in pd.Index(values).astype(str)]
    # A blank makes pandas hold whole numbers as floats.
    whole = pd.api.types.is_float_dtype(column)
    return codes, [text.removesuffix(".0") if whole else text for text in texts]


def _partition(parts: Array, queries: int, count: int) -> Partition:
    return Partition(parts[:queries].astype(np.int32), parts[queries:].astype(np.int32), count)
