"""FNIR at a fixed FPIR against the size of the gallery, from nested random galleries."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.identification import FPIRS
from distlbp.evaluation.samples import Subjects
from distlbp.kernels.counting import NO_KEY
from distlbp.kernels.grouping import best_by_class, best_by_row_class

_SMALLEST, _MOST_SIZES = 4, 12


@dataclass(frozen=True, eq=False)
class GallerySizes(Collector):
    """Collects int32 (probes, sizes + 1): the best key of each size's newcomers, and a mate's.

    Attributes
    ----------
    sizes
        Subjects in each gallery, ascending. Each has half of the next one's.
    joins
        int32 (targets,): the first gallery that holds each target.
    """

    sizes: list[int]
    joins: Array
    probes: int

    @classmethod
    def of(cls, subjects: Subjects, seed: int) -> "GallerySizes":
        enrolled, places = np.unique(subjects.target, return_inverse=True)
        halved = [len(enrolled) >> times for times in range(_MOST_SIZES)]
        sizes = sorted({len(enrolled), *(size for size in halved if size >= _SMALLEST)})
        turns = np.random.default_rng([seed, 2]).permutation(len(enrolled))[places]
        joins = np.searchsorted(sizes, turns, "right").astype(np.int32)
        return cls(sizes, joins, len(subjects.query))

    def start(self) -> list[Array]:
        return [np.full((self.probes, len(self.sizes) + 1), NO_KEY, np.int32)]

    def add(self, state: list[Array], block: Block) -> None:
        best = state[0]
        best_by_class(block.bits, block.labels, self.joins[block.columns].copy(), best[block.rows])
        if block.mirrored:
            by_column = best[block.columns].T.copy()
            best_by_row_class(block.bits, block.labels, self.joins[block.rows].copy(), by_column)
            best[block.columns] = by_column.T

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [np.maximum.reduce([best for (best,) in results])]

    def describe(self, result: list[Array]) -> dict[str, Any] | None:
        """A mate is in every gallery, so that the same searches count at each size."""
        (best,) = result
        tops, mates = np.maximum.accumulate(best[:, :-1], axis=1), best[:, -1]
        is_mated, is_searched = mates != NO_KEY, tops[:, -1] != NO_KEY
        if not is_mated.any():
            return None
        strangers = tops[is_searched & ~is_mated]
        if mates_removed := len(strangers) < min(FPIRS.values()):
            strangers = tops[is_searched]
        ordered, tops, mates = np.sort(strangers, axis=0), tops[is_mated], mates[is_mated, None]

        def missed(one_in: int) -> list[float] | None:
            if len(ordered) < one_in:
                return None
            beaten = np.maximum(tops, ordered[-1 - len(ordered) // one_in])
            return list(map(float, np.mean(mates <= beaten, axis=0)))

        return {
            "subjects": self.sizes,
            "mated": len(mates),
            "non_mated": len(ordered),
            "mates_removed": mates_removed,
            "rank_1": np.mean(mates > tops, axis=0).tolist(),
            "fnir_at_fpir": {name: missed(one_in) for name, one_in in FPIRS.items()},
        }
