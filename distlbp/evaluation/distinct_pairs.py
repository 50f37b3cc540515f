"""How many different pairs of samples lie behind the impostor scores, which bounds the lowest FAR.

Two cells are of one pair if one mirrors the other, or if their samples are copies. The counts need
no scores. Each is exact, or else a lower bound of a million at least.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from distlbp.arrays import Array, sorted_distinct
from distlbp.evaluation.curve import FARS, USUAL_FARS
from distlbp.evaluation.masks import Masks
from distlbp.kernels.counting import IMPOSTOR

#: Below this a count is exact, since the results quote it as the reason for a missing figure.
_ALWAYS_COUNTED = FARS[USUAL_FARS[-1]]
#: No more pairs of a matrix than these are listed to count them. Each takes up to 8 bytes.
_MOST_LISTED = 10**7
_PAIRS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class PairCodes:
    """Which cells compare the same two samples: those with the same two codes, in either order.

    Attributes
    ----------
    first, second
        Integers from 0 to 2**31, which broadcast to the matrix.
    most_repeats
        No pair has more cells than this.
    copied_cells
        So many cells repeat an earlier one's codes in the same order.
    mirrored_pairs
        So many pairs occur in both orders.
    """

    first: Array
    second: Array
    most_repeats: int
    copied_cells: int
    mirrored_pairs: int

    @classmethod
    def of_samples(cls, rows: Array, columns: Array) -> "PairCodes":
        """From a code for each row and each column."""
        row_codes, row_copies = np.unique(rows, return_counts=True)
        column_codes, column_copies = np.unique(columns, return_counts=True)
        shared = int(np.isin(row_codes, column_codes).sum())
        orders = 2 if shared else 1
        return cls(
            rows[:, None],
            columns[None],
            most_repeats=orders * int(row_copies.max()) * int(column_copies.max()),
            copied_cells=len(rows) * len(columns) - len(row_codes) * len(column_codes),
            mirrored_pairs=shared * (shared - 1) // 2,
        )

    @classmethod
    def of_cells(cls, numbers: Array) -> "PairCodes":
        """From a number for each cell's pair."""
        repeats = np.bincount(numbers.ravel())
        copied_cells = numbers.size - int(np.count_nonzero(repeats))
        return cls(numbers, numbers, int(repeats.max()), copied_cells, 0)


def count_distinct_cells(
    pairs: PairCodes, masks: Masks, mask: str, edges: tuple[list[int], list[int]], impostors: int
) -> int:
    """The different pairs among a mask's impostor cells. `edges` cuts the matrix into tiles."""
    if pairs.most_repeats == 1:
        return impostors
    most = impostors // 2 if mask in masks.symmetric else impostors
    if mask in masks.symmetric and not pairs.copied_cells:
        return most

    originals = impostors - pairs.copied_cells
    mirrored = min(pairs.mirrored_pairs, originals // 2)
    if mask in masks.one_way_cells:
        # Of the cells that the mask keeps one way only, some may be genuine or copies.
        others = pairs.copied_cells + masks.same_subject_cells
        one_way = max(0, masks.one_way_cells[mask] - others)
        mirrored = min(mirrored, max(0, originals - one_way) // 2)
    least = max(originals - mirrored, impostors // pairs.most_repeats)
    enough = min(_enough_pairs(most), _MOST_LISTED)
    if least >= enough:
        return least

    def numbers() -> Iterator[Array]:
        first, second = np.broadcast_arrays(pairs.first, pairs.second)
        codes = _count_codes(pairs.first, pairs.second)
        for down, across in product(pairwise(edges[0]), pairwise(edges[1])):
            tile = (slice(*down), slice(*across))
            is_impostor = masks.labels(*tile, [mask])[mask] == IMPOSTOR
            yield _pair_numbers(first[tile][is_impostor], second[tile][is_impostor], codes)

    return _count_distinct(numbers(), enough)


def count_distinct_listed(
    query_codes: Array, target_codes: Array, rows: Sequence[Array], genuine: Array
) -> int:
    """The different impostor pairs of a list, given the code of each table's rows."""
    codes = _count_codes(query_codes, target_codes)

    def numbers() -> Iterator[Array]:
        for start in range(0, len(genuine), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            is_impostor = ~genuine[part]
            first = query_codes.take(rows[0][part][is_impostor])
            second = target_codes.take(rows[1][part][is_impostor])
            yield _pair_numbers(first, second, codes)

    return _count_distinct(numbers(), _enough_pairs(len(genuine) - int(np.count_nonzero(genuine))))


def _enough_pairs(most: int) -> int:
    """The count beyond which no further FAR is backed, if there cannot be more than `most`."""
    backed: list[int] = [one_in for one_in in FARS.values() if one_in <= most]
    return max([_ALWAYS_COUNTED, *backed])


def _count_distinct(batches: Iterable[Array], enough: int) -> int:
    """How many distinct integers there are, or `enough` if there are more."""
    kept: list[Array] = [np.empty(0, np.int32)]
    sort_at = enough
    for batch in batches:
        kept.append(batch)
        if sum(map(len, kept)) >= sort_at:
            kept = [sorted_distinct(np.concatenate(kept))]
            if len(kept[0]) >= enough:
                return enough
            sort_at = enough + enough // 2
    return min(len(sorted_distinct(np.concatenate(kept))), enough)


def _count_codes(first: Array, second: Array) -> int:
    return int(max(first.max(initial=0), second.max(initial=0))) + 1


def _pair_numbers(first: Array, second: Array, codes: int) -> Array:
    """A number for each two codes, whichever comes first. Narrow numbers sort twice as fast."""
    dtype = np.int32 if codes**2 < 2**31 else np.int64
    lower = np.minimum(first, second).astype(dtype)
    return np.asarray(lower * codes + np.maximum(first, second).astype(dtype))
