"""Errors at a few thresholds, summed by subject or by the groups of a metadata column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.scales import Scale
from distlbp.formats.columns import metadata_name
from distlbp.kernels.counting import count_accepted

MOST_GROUPS = 1000


@dataclass(frozen=True, eq=False)
class Partition:
    """The part, from 0 to ``count - 1``, of each query and each target; int32."""

    query: Array
    target: Array
    count: int


@dataclass(frozen=True, eq=False)
class Tally(Collector):
    """Collects int64 (by query or by target, impostor or genuine, 1 + thresholds, parts).

    The first level counts every score, and the others those that a threshold accepts.

    Attributes
    ----------
    within
        Count only the pairs whose two samples are in one part.
    """

    thresholds: Sequence[float]
    parts: Partition
    within: bool = False
    keys: tuple[int, ...] = ()

    def on(self, scale: Scale) -> "Tally":
        """The collector for a matrix of this scale, with the levels as `keys`."""
        return replace(self, keys=tuple(scale.keys(self._levels).tolist()))

    @property
    def _levels(self) -> Array:
        return np.array([-np.inf, *self.thresholds])

    def start(self) -> Array:
        return np.zeros((2, 2, len(self._levels), self.parts.count), np.int64)

    def add(self, state: Array, block: Block) -> None:
        query, target = self.parts.query[block.rows], self.parts.target[block.columns]
        labels = block.labels
        if self.within:
            labels = labels * (query[:, None] == target).view(np.uint8)
        ascending, place = np.unique(np.array(self.keys, np.int32), return_inverse=True)
        by_row, by_column = (np.zeros((2, len(ascending), n), np.int32) for n in labels.shape)
        count_accepted(block.bits, labels, ascending, by_row, by_column)
        sums = np.stack([self._sum(by_row, query), self._sum(by_column, target)])[:, :, place]
        state += sums + sums[::-1] if block.mirrored else sums

    @staticmethod
    def merge(results: list[Array]) -> Array:
        return np.asarray(np.sum(results, axis=0))

    def of_pairs(self, scores: Array, genuine: Array, query: Array, target: Array) -> Array:
        """The same counts for a list of pairs, with the rows of their queries and targets."""
        counts, parts, listed = self.start(), self.parts, [scores, genuine, query, target]
        if self.within:
            listed = [each[parts.query[query] == parts.target[target]] for each in listed]
        for level in np.argsort(self._levels):  # Each threshold leaves fewer pairs for the next.
            if not (accepted := listed[0] >= self._levels[level]).all():
                kept = np.flatnonzero(accepted)
                listed = [each[kept] for each in listed]
            for side, part_of in enumerate((parts.query, parts.target)):
                rows, size = listed[2 + side], len(part_of)
                every, same = (np.bincount(r, minlength=size) for r in (rows, rows[listed[1]]))
                by_row = np.array([[every - same], [same]])
                counts[side, :, level] = self._sum(by_row, part_of)[:, 0]
        return counts

    def _sum(self, counts: Array, parts: Array) -> Array:
        sums = [[np.bincount(parts, level, self.parts.count) for level in side] for side in counts]
        return np.array(sums, np.int64)


@dataclass(frozen=True, eq=False)
class Groups:
    """The values of a column, as text.

    Two more parts follow theirs, for blank queries and blank targets, which so never match.
    """

    values: list[str]
    parts: Partition

    @classmethod
    def of(cls, column: str, query: pd.DataFrame | None, target: pd.DataFrame | None) -> "Groups":
        if query is None or target is None:
            raise DistlbpError(f"Cannot group by '{column}': these scores come without metadata.")
        if metadata_name(column) in query:  # As in rules, the user's column goes before ours.
            column = metadata_name(column)
        if column not in query:
            raise DistlbpError(
                f"Cannot group by '{column}': there is no such column. "
                f"Choose from {some_of(query.columns, 30)}."
            )
        both = pd.concat([table[column] for table in (query, target) if column in table])
        codes, values = pd.factorize(both.mask(both == ""), sort=True)
        if len(values) > MOST_GROUPS:
            raise DistlbpError(
                f"Cannot group by '{column}': it has {len(values):,} values, and the limit is "
                f"{MOST_GROUPS:,}. Add a column that gathers them into fewer groups."
            )
        of_query = codes[: len(query)]
        of_target = codes[len(query) :] if column in target else np.full(len(target), -1)
        parts = Partition(
            np.where(of_query < 0, len(values), of_query).astype(np.int32),
            np.where(of_target < 0, len(values) + 1, of_target).astype(np.int32),
            len(values) + 2,
        )
        texts = [str(value) for value in pd.Index(values).astype(str)]
        # A blank makes pandas hold whole numbers as floats.
        whole = pd.api.types.is_float_dtype(both)
        return cls([text.removesuffix(".0") if whole else text for text in texts], parts)

    def describe(self, by_query: Array, within: Array) -> list[dict[str, Any]]:
        """One entry for each group with any pair, from two `Tally` results at one threshold."""
        return [
            {
                "value": value,
                **_errors(by_query[0, ..., part]),
                "within": _errors(within[0, ..., part]),
            }
            for part, value in enumerate([*self.values, None])
            if by_query[0, :, 0, part].any()
        ]


def check_groups(by: Sequence[str], query: pd.DataFrame, target: pd.DataFrame) -> None:
    """Refuse a column that cannot be grouped by, before there are any scores."""
    for column in by:
        Groups.of(column, query, target)


def error_rates(
    genuine: int, impostor: int, false_accepts: int, false_rejects: int
) -> dict[str, Any]:
    return {
        "genuine": genuine,
        "impostor": impostor,
        "false_accepts": false_accepts,
        "false_rejects": false_rejects,
        "far": false_accepts / impostor if impostor else None,
        "frr": false_rejects / genuine if genuine else None,
    }


def _errors(counts: Array) -> dict[str, Any]:
    (impostor, false_accepts), (genuine, true_accepts) = counts.tolist()
    return error_rates(genuine, impostor, false_accepts, genuine - true_accepts)
