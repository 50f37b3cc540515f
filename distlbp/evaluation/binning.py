"""The two counting passes that give an exact curve.

The first counts by the leading bits of each score. The second splits the few bins that decide a
figure down to single scores, and the others as finely as a smooth curve needs.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.curve import Curve
from distlbp.evaluation.scales import Scale
from distlbp.kernels.counting import (
    COARSE_BINS,
    IGNORED,
    IMPOSTOR,
    LANES,
    LOW_BITS,
    NO_KEY,
    count_coarse,
    count_fine,
)

_BINS_ALONG_CURVE = 1 << 12
#: Cllr sums over the whole curve, so it takes finer bins than a plot does.
BINS_FOR_COSTS = 1 << 17
#: A coarse bin with this share of the curve may hold it all in a sliver, so it is split fully.
_CROWDED_SHARE = 1 / 8


class Counts(NamedTuple):
    """Sparse counts.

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
        bins = np.flatnonzero(np.logical_or(*dense)).astype(np.int32)
        counts = dense[:, bins]
        return cls(bins, counts.astype(np.min_scalar_type(counts.max(initial=0))), used_bits)

    @classmethod
    def sum(cls, results: list["Counts"]) -> "Counts":
        bins, counts, used_bits = zip(*results, strict=True)
        dense = np.zeros((2, 1 + max(each.max(initial=0) for each in bins)), np.int64)
        for places, both in zip(bins, counts, strict=True):
            for total, added in zip(dense, both, strict=True):
                total[places] += added.astype(np.int64)
        return cls.pack(dense, int(np.bitwise_or.reduce(used_bits)))

    def curve(self, lowest_keys: Array, shifts: Array | int, scale: Scale) -> Curve:
        impostor, genuine = self.counts.astype(np.int64)
        highest_keys = lowest_keys + (np.int64(1) << shifts) - 1
        return Curve(scale.scores(lowest_keys), scale.highest(highest_keys), genuine, impostor)


@dataclass
class _CoarseState:
    counts: Array
    used_bits: int = 0


class CoarseBins(Collector):
    """Collects `Counts` by leading bits, and refuses NaN."""

    merge = staticmethod(Counts.sum)

    def start(self) -> _CoarseState:
        return _CoarseState(np.zeros((3, COARSE_BINS, LANES), np.int64))

    def add(self, state: _CoarseState, block: Block) -> None:
        state.used_bits |= count_coarse(
            block.bits, block.labels, block.weight, state.counts.ravel()
        )
        if state.counts[IMPOSTOR:, -1].any():
            counted = np.isnan(block.bits.view(np.float32)) & (block.labels != IGNORED)
            row, column = np.argwhere(counted)[0]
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
    def refining(cls, counted: Counts, along_curve: int = _BINS_ALONG_CURVE) -> "FineBins":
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
        used = int(counted.used_bits) | 1 << LOW_BITS
        unused = (used & -used).bit_length() - 1
        return cls(coarse, np.maximum(shifts, unused), unused)

    @cached_property
    def _firsts(self) -> Array:
        """Each coarse bin's first fine bin, and then their number. Bin 0 takes ignored cells."""
        return np.cumsum(np.append(1, 1 << (LOW_BITS - self.shifts)))

    def start(self) -> tuple[Array, Array, Array]:
        shifts = np.full(COARSE_BINS, LOW_BITS, np.int64)
        firsts = np.zeros(COARSE_BINS, np.int64)
        shifts[self.coarse], firsts[self.coarse] = self.shifts, self._firsts[:-1]
        bases = firsts - (np.arange(COARSE_BINS, dtype=np.int64) << (LOW_BITS - shifts))
        counts = np.zeros((3, self._firsts[-1]), np.int64)
        return bases.astype(np.uint32), shifts.astype(np.uint8), counts

    def add(self, state: tuple[Array, Array, Array], block: Block) -> None:
        bases, shifts, counts = state
        count_fine(block.bits, block.labels, block.weight, bases, shifts, counts.ravel())

    def finish(self, state: tuple[Array, Array, Array]) -> Counts:
        return Counts.pack(state[-1][IMPOSTOR:])

    def curve(self, fine: Counts, coarse: Counts, scale: Scale) -> Curve:
        """The curve of this pass's counts, which must add up to those of the first pass."""
        owner = np.searchsorted(self._firsts, fine.bins, "right") - 1
        starts = np.flatnonzero(np.diff(owner, prepend=-2))
        summed = np.add.reduceat(fine.counts.astype(np.int64), starts, axis=1)
        if (owner < 0).any() or not np.array_equal(summed, coarse.counts):
            raise DistlbpError(
                "The scores or a mask changed while they were being evaluated. "
                "Evaluate again once nothing writes to them."
            )
        shifts = self.shifts[owner]
        within = (fine.bins - self._firsts[owner]) << shifts
        keys = (self.coarse[owner] << LOW_BITS) + within + NO_KEY
        return fine.curve(keys, np.where(shifts > self.unused_bits, shifts, 0), scale)
