"""Collectors, which reduce a matrix block by block, and the two that count an exact curve.

The curve takes two passes. The first counts scores by their leading bits. The second splits the
few bins that decide a figure down to single scores, and the others as finely as a plot needs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.curve import Curve
from distlbp.kernels.counting import (
    COARSE_BINS,
    IGNORED,
    IMPOSTOR,
    LANES,
    LOW_BITS,
    NAN_KEY,
    NO_KEY,
    count_coarse,
    count_fine,
    keys_of,
    row_extremes,
    scores_of,
)

BINS_FOR_PLOTS = 1 << 12
#: Cllr sums over the whole curve, so it takes finer bins than a plot does.
BINS_FOR_COSTS = 1 << 17
#: A coarse bin with this share of the curve may hold it all in a sliver, so it is split fully.
_CROWDED_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Scale:
    """The map between scores and their keys: the int32 values, in the same order, that are counted.

    Attributes
    ----------
    values
        Ascending float64 scores, whose positions are the keys. None for float32 scores, whose
        bits give the keys.
    is_sample
        `values` are only some of the scores, so a key stands for all those up to the next.
    """

    values: Array | None = None
    is_sample: bool = False

    def scores(self, keys: Array) -> Array:
        """The lowest score of each key."""
        if self.values is None:
            return scores_of(keys)
        return self.values.take(keys, mode="clip")

    def highest(self, keys: Array) -> Array:
        """An upper bound on the scores of each key."""
        if not self.is_sample:
            return self.scores(keys)
        below_next = np.nextafter(self.scores(keys + 1), -np.inf)
        return np.asarray(np.maximum(below_next, self.scores(keys)))

    def keys(self, thresholds: Array) -> Array:
        """The lowest key that each float64 threshold accepts; NaN accepts nothing."""
        if self.values is None:
            with np.errstate(over="ignore"):
                rounded = thresholds.astype(np.float32)
            keys = keys_of(rounded)
            keys = np.where(rounded < thresholds, keys + 1, keys)
        else:
            keys = np.searchsorted(self.values, thresholds).astype(np.int32)
        return np.where(np.isnan(thresholds), NAN_KEY, keys)

    def bits(self, scores: Array) -> Array:
        """The scores as the int32 array that the counting kernels take."""
        if self.values is None:
            return np.asarray(scores, np.float32).view(np.int32)
        flat = scores.ravel()
        bits = np.empty(scores.size, np.int32)
        order = np.argsort(flat)  # Searching in order keeps to the cache.
        bits[order] = np.searchsorted(self.values, flat[order], "right") - 1
        bits[np.isnan(flat)] = NAN_KEY
        return bits.reshape(scores.shape)


@dataclass(frozen=True, eq=False)
class Block:
    """A tile of scores under one mask.

    Attributes
    ----------
    bits
        int32 (rows, columns): the scores, from `Scale.bits`.
    labels
        uint8 (rows, columns): genuine, impostor or ignored.
    mirrored
        The block also stands for its mirror image below the diagonal.
    """

    mask: str
    rows: slice
    columns: slice
    bits: Array
    labels: Array
    mirrored: bool

    @property
    def weight(self) -> int:
        """How many cells of the matrix each of the block's stands for."""
        return 2 if self.mirrored else 1

    @cached_property
    def extremes(self) -> Array:
        """int32 (3, rows): each row's highest impostor and genuine key, and minus its lowest."""
        extremes = np.empty((3, len(self.bits)), np.int32)
        row_extremes(self.bits, self.labels, extremes)
        return extremes


class Collector(ABC):
    """A reduction over the blocks of one mask, whose result does not depend on their order.

    A result is a small sequence of arrays, which a checkpoint gives back as a list.
    """

    @abstractmethod
    def start(self) -> Any:
        """A task's working state, before any block."""

    @abstractmethod
    def add(self, state: Any, block: Block) -> None:
        """Update the state with a block."""

    def finish(self, state: Any) -> Any:
        """The task's result."""
        return state

    def collect(self, block: Block) -> Any:
        """The result for one block alone."""
        state = self.start()
        self.add(state, block)
        return self.finish(state)

    @staticmethod
    @abstractmethod
    def merge(results: list[Any]) -> Any:
        """One result from several, which stay unchanged. Static, as every merging task holds it."""


#: By mask and a name of the caller's choice.
Collectors = dict[tuple[str, str], Collector]
Collected = dict[tuple[str, str], Any]


class Counts(NamedTuple):
    """The numbers of scores in the bins that hold any.

    Attributes
    ----------
    bins
        int32 (n,), ascending.
    counts
        Unsigned (impostor or genuine, n), in as few bytes as they need.
    used_bits
        The bitwise or of all keys.
    """

    bins: Array
    counts: Array
    used_bits: int = 0

    @classmethod
    def pack(cls, dense: Array, used_bits: int = 0) -> "Counts":
        """From counts (impostor or genuine, all bins)."""
        bins = np.flatnonzero(np.logical_or(dense[0], dense[1])).astype(np.int32)
        counts = dense[:, bins]
        narrowest = np.min_scalar_type(counts.max(initial=0))
        return cls(bins, counts.astype(narrowest), used_bits)

    @classmethod
    def sum(cls, results: list["Counts"]) -> "Counts":
        last_bin = max(bins.max(initial=0) for bins, _, _ in results)
        dense = np.zeros((2, last_bin + 1), np.int64)
        all_used_bits = 0
        for bins, counts, used_bits in results:
            for total, added in zip(dense, counts, strict=True):
                total[bins] += added.astype(np.int64)
            all_used_bits |= int(used_bits)
        return cls.pack(dense, all_used_bits)

    def curve(self, lowest_keys: Array, shifts: Array | int, scale: Scale) -> Curve:
        """The curve, if each bin begins at its lowest key and is ``2 ** shift`` keys wide."""
        impostor, genuine = self.counts.astype(np.int64)
        highest_keys = lowest_keys + (np.int64(1) << shifts) - 1
        return Curve(scale.scores(lowest_keys), scale.highest(highest_keys), genuine, impostor)


@dataclass
class _CoarseState:
    counts: Array
    used_bits: int = 0


class CoarseBins(Collector):
    """Collects `Counts` by the leading bits of the scores, and refuses NaN."""

    merge = staticmethod(Counts.sum)

    def start(self) -> _CoarseState:
        return _CoarseState(np.zeros((3, COARSE_BINS, LANES), np.int64))

    def add(self, state: _CoarseState, block: Block) -> None:
        counts = state.counts.ravel()
        state.used_bits |= count_coarse(block.bits, block.labels, block.weight, counts)
        if state.counts[IMPOSTOR:, -1].any():  # NaN falls in the last bin.
            is_counted_nan = np.isnan(block.bits.view(np.float32)) & (block.labels != IGNORED)
            row, column = np.argwhere(is_counted_nan)[0]
            raise DistlbpError(
                f"The score of query {block.rows.start + row:,} and target "
                f"{block.columns.start + column:,} (counted from 0) is NaN, and the mask "
                f"'{block.mask}' counts it. A chunk that is missing reads as NaN too. "
                "Compute that score again, or leave the sample out."
            )

    def finish(self, state: _CoarseState) -> Counts:
        by_lane = np.moveaxis(state.counts[IMPOSTOR:], -1, 0)
        return Counts.pack(reduce(np.add, by_lane), state.used_bits)


@dataclass(frozen=True, eq=False)
class FineBins(Collector):
    """Collects `Counts` in bins of ``2 ** shifts[k]`` keys within each of the `coarse` bins.

    The lowest `unused_bits` of every key are zero, so a bin no wider than that is one score.
    """

    coarse: Array
    shifts: Array
    unused_bits: int = 0
    merge = staticmethod(Counts.sum)

    @classmethod
    def refining(cls, counted: Counts, along_curve: int = BINS_FOR_PLOTS) -> "FineBins":
        """Bins that make every figure exact, with about `along_curve` spread over the curve."""
        coarse = counted.bins.astype(np.int64)
        if not len(coarse):
            return cls(coarse, coarse)
        curve = counted.curve((coarse << LOW_BITS) + NO_KEY, LOW_BITS, Scale())
        share = np.diff(curve.distance_along())
        wanted = np.maximum(share, 1 / len(coarse) / 8) * along_curve
        shifts = LOW_BITS - np.ceil(np.log2(np.maximum(wanted, 1))).astype(np.int64)
        shifts[share > _CROWDED_SHARE] = 0
        shifts[[point.deciding_bin for point in curve.points.values()]] = 0
        # Integer scores leave low bits unused; counters for those would only crowd the cache.
        used_bits = int(counted.used_bits) | (1 << LOW_BITS)
        lowest_used_bit = used_bits & -used_bits
        unused_bits = lowest_used_bit.bit_length() - 1
        return cls(coarse, np.maximum(shifts, unused_bits), unused_bits)

    @cached_property
    def _first_bins(self) -> Array:
        """Each coarse bin's first fine bin, and then their number. Bin 0 takes ignored cells."""
        return np.cumsum(np.append(1, 1 << (LOW_BITS - self.shifts)))

    def start(self) -> tuple[Array, Array, Array]:
        shifts = np.full(COARSE_BINS, LOW_BITS, np.int64)
        shifts[self.coarse] = self.shifts
        first_bins = np.zeros(COARSE_BINS, np.int64)
        first_bins[self.coarse] = self._first_bins[:-1]
        bases = first_bins - (np.arange(COARSE_BINS, dtype=np.int64) << (LOW_BITS - shifts))
        counts = np.zeros((3, self._first_bins[-1]), np.int64)
        return bases.astype(np.uint32), shifts.astype(np.uint8), counts

    def add(self, state: tuple[Array, Array, Array], block: Block) -> None:
        bases, shifts, counts = state
        count_fine(block.bits, block.labels, block.weight, bases, shifts, counts.ravel())

    def finish(self, state: tuple[Array, Array, Array]) -> Counts:
        _, _, counts = state
        return Counts.pack(counts[IMPOSTOR:])

    def curve(self, fine: Counts, coarse: Counts, scale: Scale) -> Curve:
        """The curve of this pass's counts, which must add up to those of the first pass."""
        parents = np.searchsorted(self._first_bins, fine.bins, "right") - 1
        starts = np.flatnonzero(np.diff(parents, prepend=-2))
        summed = np.add.reduceat(fine.counts.astype(np.int64), starts, axis=1)
        if (parents < 0).any() or not np.array_equal(summed, coarse.counts):
            raise DistlbpError(
                "The scores or a mask changed while they were being evaluated. "
                "Evaluate again once nothing writes to them."
            )
        shifts = self.shifts[parents]
        offsets = (fine.bins - self._first_bins[parents]) << shifts
        keys = (self.coarse[parents] << LOW_BITS) + offsets + NO_KEY
        return fine.curve(keys, np.where(shifts > self.unused_bits, shifts, 0), scale)
