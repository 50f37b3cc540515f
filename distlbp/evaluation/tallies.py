"""Errors at a few thresholds, summed by subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.scales import Scale
from distlbp.kernels.counting import count_accepted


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
    """

    thresholds: Sequence[float]
    parts: Partition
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
        ascending, place = np.unique(np.array(self.keys, np.int32), return_inverse=True)
        by_row, by_column = (np.zeros((2, len(ascending), n), np.int32) for n in block.bits.shape)
        count_accepted(block.bits, block.labels, ascending, by_row, by_column)
        sums = np.stack([self._sum(by_row, query), self._sum(by_column, target)])[:, :, place]
        state += sums + sums[::-1] if block.mirrored else sums

    @staticmethod
    def merge(results: list[Array]) -> Array:
        return np.asarray(np.sum(results, axis=0))

    def of_pairs(self, scores: Array, genuine: Array, query: Array, target: Array) -> Array:
        """The same counts for a list of pairs, with the rows of their queries and targets."""
        counts, parts, listed = self.start(), self.parts, [scores, genuine, query, target]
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
