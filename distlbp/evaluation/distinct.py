"""How many different pairs lie behind the impostor scores, which limits the FARs they support."""

from dataclasses import dataclass

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block
from distlbp.evaluation.curve import FARS
from distlbp.evaluation.samples import sample_codes
from distlbp.kernels.counting import IMPOSTOR

#: More pairs than these support no further figure.
_ENOUGH = max(FARS.values())


@dataclass(frozen=True, eq=False)
class Pairs:
    """Which cells compare the same two samples: those with the same two codes, in either order.

    Attributes
    ----------
    first, second
        Integers from 0 to 2**31, which broadcast to the matrix.
    most_repeats
        No pair has more cells than this.
    """

    first: Array
    second: Array
    most_repeats: int

    @classmethod
    def of_tables(cls, query: DataFrame, target: DataFrame) -> "Pairs":
        return cls.of_samples(*sample_codes(query, target))

    @classmethod
    def of_samples(cls, rows: Array, columns: Array) -> "Pairs":
        """From a code for each row and each column."""
        orders = 2 if np.isin(rows, columns).any() else 1
        copies = int(np.bincount(rows).max()) * int(np.bincount(columns).max())
        return cls(rows[:, None], columns[None], orders * copies)

    @classmethod
    def of_cells(cls, numbers: Array) -> "Pairs":
        """From a number for each cell's pair."""
        return cls(numbers, numbers, int(np.bincount(numbers.ravel()).max()))

    def need_counting(self, impostors: int) -> bool:
        return self.most_repeats > 1 and impostors < _ENOUGH * self.most_repeats


def pair_numbers(first: Array, second: Array) -> Array:
    """An int64 for each two codes, whichever comes first."""
    return np.asarray(np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second))


@dataclass(frozen=True, eq=False)
class DistinctImpostors:
    """Collects the ascending numbers of the impostor pairs, until there are enough."""

    pairs: Pairs

    def start(self) -> list[Array]:
        return [np.empty(0, np.int64)]

    def add(self, state: list[Array], block: Block) -> None:
        codes = np.broadcast_arrays(self.pairs.first, self.pairs.second)
        first, second = (each[block.rows, block.columns] for each in codes)
        height = max(1, _ENOUGH // first.shape[1])
        for band in (slice(top, top + height) for top in range(0, len(first), height)):
            if len(state[0]) < _ENOUGH and (kept := block.labels[band] == IMPOSTOR).any():
                state[0] = self.merge([*state, pair_numbers(first[band][kept], second[band][kept])])

    def finish(self, state: list[Array]) -> Array:
        return state[0]

    @staticmethod
    def merge(results: list[Array]) -> Array:
        numbers = np.sort(np.concatenate(results))
        return numbers[np.flatnonzero(np.diff(numbers, prepend=-1))[:_ENOUGH]]

    def to_arrays(self, result: Array) -> list[Array]:
        return [result]

    def from_arrays(self, arrays: list[Array]) -> Array:
        return arrays[0]
