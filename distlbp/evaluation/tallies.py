"""Accepted scores at a few thresholds, summed by a label of their rows and of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.collectors import ArrayCollector, Block
from distlbp.evaluation.scales import Scale
from distlbp.kernels.counting import count_accepted


@dataclass(frozen=True, eq=False)
class Partition:
    """The part, from 0 to ``count - 1``, of each query and each target; int32."""

    query: Array
    target: Array
    count: int


@dataclass(frozen=True, eq=False)
class Tally(ArrayCollector):
    """Collects int64 (by query or by target, impostor or genuine, 1 + thresholds, parts).

    The first level counts every score, and the others those that a threshold accepts.

    Attributes
    ----------
    within
        Count only the pairs whose two samples are in one part.
    keys
        The levels as `add` needs them: see `on`.
    """

    thresholds: Sequence[float]
    parts: Partition
    within: bool = False
    keys: tuple[int, ...] = ()

    def on(self, scale: Scale) -> "Tally":
        """The collector for a matrix of this scale."""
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

    def of_pairs(self, scores: Array, genuine: Array, kept: Array) -> Array:
        """The same counts for a list of pairs, each with its own query and target."""
        query, target = self.parts.query, self.parts.target
        kept = kept & (query == target) if self.within else kept
        accepted = scores >= self._levels[:, None]
        counted = np.stack([accepted & kept & ~genuine, accepted & kept & genuine])
        return np.stack([self._sum(counted, query), self._sum(counted, target)])

    def _sum(self, counts: Array, parts: Array) -> Array:
        sums = [[np.bincount(parts, level, self.parts.count) for level in side] for side in counts]
        return np.array(sums, np.int64)
