"""The exact curve of a mask from one pass, under a `Plan` that a sample of tiles suggests.

Every score is counted in a bin of its leading bits. A figure also needs the single scores of the
bin in which its threshold lies. Near the ends of the curve those are among the worst cells, which
are listed. Elsewhere the plan must have split that bin. If it has not, the counts say exactly what
was needed, and a second pass collects that. The plan therefore decides the time, never a result.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import FARS, Curve
from distlbp.evaluation.intervals import Partition
from distlbp.evaluation.worst import ListedCells, WorstCells
from distlbp.kernels.buffers import odd_pitch
from distlbp.kernels.counting import (
    BIN_WIDTH,
    BINS,
    GENUINE,
    IGNORED,
    IMPOSTOR,
    LOW_BITS,
    NO_KEY,
    count_bins,
)

#: At least so many of the highest impostor scores are listed, and of the lowest genuine ones.
LISTED_IMPOSTORS = 1 << 18
LISTED_GENUINES = 1 << 20
#: The curve has a step for each single score among so many of the worst of both kinds.
_SINGLE_SCORES = 1 << 16
#: A bin with this share of either kind of score is too coarse for a plot, so it is split.
_CROWDED_SHARE = 1 / 32
_FEWEST_IN_CROWD = 64
#: Among more than `_SINGLE_SCORES` errors, resampling may count this share more or fewer.
_TALLY_TOLERANCE = 1 / 8
#: A bracket reaches so many standard errors to either side of a sample's rate.
_STANDARD_ERRORS = 4
#: The number of impostors that a sample suggests may be wrong by this factor.
_TOTAL_MARGIN = 1.25
#: The counters of a split bin take 256 kB.
MOST_SPLIT_BINS = 256

_NONE = np.empty(0, np.int64)


class Counts(NamedTuple):
    """The numbers of scores in the bins that hold any.

    Attributes
    ----------
    bins
        int32 (n,), ascending.
    counts
        Unsigned (impostor or genuine, n), in as few bytes as they need.
    """

    bins: Array
    counts: Array

    @classmethod
    def pack(cls, dense: Array) -> "Counts":
        """From counts (impostor or genuine, all bins)."""
        bins = np.flatnonzero(np.logical_or(dense[0], dense[1]))
        return cls(bins.astype(np.int32), _narrowed(dense.take(bins, axis=1)))

    @classmethod
    def sum(cls, parts: list["Counts"]) -> "Counts":
        last_bin = max(bins.max(initial=0) for bins, _ in parts)
        dense = np.zeros((2, last_bin + 1), np.int64)
        for bins, counts in parts:
            for total, added in zip(dense, counts, strict=True):
                np.add.at(total, bins, added.astype(np.int64))
        return cls.pack(dense)


def _narrowed(counts: Array) -> Array:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def _lowest_keys(bins: Array) -> Array:
    return (bins.astype(np.int64) << LOW_BITS) + NO_KEY


def _bins_of(keys: Array) -> Array:
    return (keys.astype(np.int64) - NO_KEY) >> LOW_BITS


@dataclass(frozen=True, eq=False)
class Histogram(Collector):
    """Collects `Counts` by bin, `Counts` by key within the `split` bins, and counts by lot.

    The last are (impostor or genuine, 1 + split bins, lots): all scores, and then those in each
    split bin or above it. A score counts for the lots of both its samples. NaN is refused.
    """

    split: Array = field(default_factory=_NONE.copy)
    lots: Partition | None = None

    def start(self) -> list[Array]:
        levels = np.zeros(BINS, np.uint16)
        levels[self.split] = 1
        pitch = odd_pitch(self.lots.count, 8) if self.lots else 0
        return [
            levels.cumsum(dtype=np.uint16),
            np.zeros((3, BINS), np.int64),
            np.zeros((2, len(self.split) * BIN_WIDTH), np.int64),
            np.zeros((2, 1 + len(self.split), pitch), np.int64),
        ]

    def add(self, state: list[Array], block: Block) -> None:
        row_lots = column_lots = np.empty(0, np.int32)
        if self.lots:
            row_lots = self.lots.query[block.rows].copy()
            column_lots = self.lots.target[block.columns].copy()
        split = self.split.astype(np.int64)
        count_bins(block.bits, block.labels, block.weight, row_lots, column_lots, split, *state)
        by_bin = state[1]
        if by_bin[IMPOSTOR:, -1].any():  # NaN falls in the last bin.
            is_counted_nan = np.isnan(block.bits.view(np.float32)) & (block.labels != IGNORED)
            row, column = np.argwhere(is_counted_nan)[0]
            raise DistlbpError(
                f"The score of query {block.rows.start + row:,} and target "
                f"{block.columns.start + column:,} (counted from 0) is NaN, and the mask "
                f"'{block.mask}' counts it. A chunk that is missing reads as NaN too. "
                "Compute that score again, or leave the sample out."
            )

    def finish(self, state: list[Array]) -> list[Array]:
        _, by_bin, by_key, by_level = state
        by_level = by_level[..., : self.lots.count if self.lots else 0]
        by_lot = by_level[:, ::-1].cumsum(axis=1)[:, ::-1]
        by_lot[0, 0] = by_level[0, 0]  # The kernel has put every impostor there.
        return [*Counts.pack(by_bin[IMPOSTOR:]), *Counts.pack(by_key), _narrowed(by_lot)]

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        by_bin = Counts.sum([Counts(*result[0:2]) for result in results])
        by_key = Counts.sum([Counts(*result[2:4]) for result in results])
        by_lot = sum(result[4].astype(np.int64) for result in results)
        return [*by_bin, *by_key, _narrowed(np.asarray(by_lot))]


class SampleCounts(Collector):
    """Collects int64 (5, entries): a block's first row and column, a bin, and its two counts."""

    def start(self) -> list[list[Array]]:
        return [[np.empty((5, 0), np.int64)]]

    def add(self, state: list[list[Array]], block: Block) -> None:
        bins, counts, *_ = Histogram().collect(block)
        corner = np.broadcast_to([[block.rows.start], [block.columns.start]], (2, len(bins)))
        state.append([np.vstack([corner, bins, counts.astype(np.int64)])])

    def finish(self, state: list[list[Array]]) -> list[Array]:
        return self.merge(state)

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [np.hstack([entries for (entries,) in results])]


@dataclass(frozen=True, eq=False)
class Plan:
    """What a pass over one mask collects in detail.

    Attributes
    ----------
    impostors, genuines
        How many of the worst cells of each kind to list.
    lowest_impostor
        No impostor key below this is listed, which spares the sorting of most.
    split
        Ascending: the bins in which every key is counted.
    """

    impostors: int = LISTED_IMPOSTORS
    genuines: int = LISTED_GENUINES
    lowest_impostor: int = NO_KEY + 1
    split: Array = field(default_factory=_NONE.copy)

    def collectors(self, lots: Partition | None = None) -> dict[str, Collector]:
        """By name, for the results that `MaskCounts` takes."""
        return {
            "histogram": Histogram(self.split, lots),
            "impostors": WorstCells(IMPOSTOR, self.impostors, -self.lowest_impostor),
            "genuines": WorstCells(GENUINE, self.genuines),
        }

    def guided_by(
        self, sample: list[Array], sample_of_all: list[Array], cells: int, most_split: int
    ) -> "Plan":
        """The plan that probably suffices for a matrix of so many cells.

        The samples are the `SampleCounts` of this mask and of the mask ``all``.
        """
        (entries,) = sample
        _, block = np.unique(entries[0] << 32 | entries[1], return_inverse=True)
        bins, place = np.unique(entries[2], return_inverse=True)
        counts = np.zeros((2, block.max(initial=0) + 1, len(bins)))
        counts[:, block, place] = entries[3:]
        if not counts[0].any():
            return self

        far, far_margin = _shares_at_or_above(counts[0])
        impostor_total = cells * counts[0].sum() / sample_of_all[0][3:].sum()
        listed_far = self.impostors / impostor_total
        lowest_impostor = self.lowest_impostor
        reaches_enough = np.flatnonzero(far - far_margin >= _TOTAL_MARGIN * listed_far)
        if len(reaches_enough) > 1:
            lowest_impostor = int(_lowest_keys(bins[reaches_enough[-1]]))

        # A threshold among the listed impostors needs no split bins.
        surely_listed_far = listed_far / _TOTAL_MARGIN
        wanted = [1 / one_in for one_in in FARS.values() if 1 / one_in > surely_listed_far]
        brackets = [_bracket(bins, far - each, far_margin) for each in wanted]
        if counts[1].any():
            vr, vr_margin = _shares_at_or_above(counts[1])
            first, likeliest, last = _bracket(bins, far - (1 - vr), far_margin + vr_margin)
            if (far + far_margin)[bins.searchsorted(first)] > surely_listed_far:
                brackets.append((first, likeliest, last))

        # If the brackets have too many bins, those furthest from their likeliest are left out.
        distances = np.full(BINS, np.inf)
        distances[bins[_are_crowded(counts.sum(axis=1), _CROWDED_SHARE / 1.5)]] = 0
        for first, likeliest, last in brackets:
            within = np.arange(first, last + 1)
            distances[within] = np.minimum(distances[within], np.abs(within - likeliest))
        candidates = np.flatnonzero(np.isfinite(distances))
        nearest = np.argsort(distances[candidates], kind="stable")[:most_split]
        return Plan(self.impostors, self.genuines, lowest_impostor, np.sort(candidates[nearest]))


def _bracket(bins: Array, falling: Array, margin: Array) -> tuple[int, int, int]:
    """The first, the likeliest and the last bin in which a falling curve may pass zero."""
    edges = np.append(bins, bins[-1] + 1)
    first = max(int(np.argmax(np.append(falling - margin, 0) <= 0)) - 1, 0)
    likeliest = np.argmax(np.append(falling, 0) <= 0)
    last = np.flatnonzero(np.append(1, falling + margin) >= 0)[-1]
    return int(edges[first]), int(edges[likeliest]), int(edges[last])


def _shares_at_or_above(counts: Array) -> tuple[Array, Array]:
    """From counts (blocks, bins): the share of scores in each bin or above, and its margin.

    Blocks differ by more than chance where subjects do, so their spread gives the margin.
    """
    above = counts[:, ::-1].cumsum(axis=1)[:, ::-1]
    sizes = above[:, :1]
    total = sizes.sum()
    shares = above.sum(axis=0) / total
    blocks = total**2 / np.square(sizes).sum()
    between = np.square(above - shares * sizes).sum(axis=0) * blocks / max(blocks - 1, 1)
    # The cells of a block share their samples, so they are worth fewer independent trials.
    within = 4 * (total * shares * (1 - shares) + 1)
    return shares, _STANDARD_ERRORS * np.sqrt(between + within) / total


def _are_crowded(counts: Array, share: float = _CROWDED_SHARE) -> Array:
    """Which bins hold more than this share of either kind, from counts (2, bins)."""
    most = np.maximum(share * counts.sum(axis=1, keepdims=True), _FEWEST_IN_CROWD)
    return np.asarray((counts > most).any(axis=0))


class MaskCounts:
    """What a pass has counted of one mask, from the results of a plan's collectors.

    Attributes
    ----------
    impostors, genuines
        The worst cells of each kind.
    """

    def __init__(self, plan: Plan, results: dict[str, Any], scale: Scale) -> None:
        self.plan = plan
        self.scale = scale
        self.impostors = ListedCells(*results["impostors"])
        self.genuines = ListedCells(*results["genuines"])
        self._bins, counts, places, self._by_key, self._by_lot = results["histogram"]
        self._counts = counts.astype(np.int64)
        self._keys = _lowest_keys(plan.split)[places >> LOW_BITS] + (places & (BIN_WIDTH - 1))

    @property
    def impostor_total(self) -> int:
        return int(self._counts[0].sum())

    def better_plan(self) -> Plan | None:
        """A plan that is sure to give the curve and the worst cells, or None if this one has."""
        listed = min(self.plan.impostors, self.impostor_total)
        is_known = self._is_split | self._is_listed.all(axis=0)
        if len(self.impostors.keys) == listed and is_known[self._needs_keys].all():
            return None
        at_or_above = self._counts[0, ::-1].cumsum()[::-1]
        lowest_impostor = int(_lowest_keys(self._bins[at_or_above >= listed][-1]))
        split = self._bins[self._decides | _are_crowded(self._counts)]
        return Plan(self.plan.impostors, self.plan.genuines, lowest_impostor, split)

    def check_same_scores(self, earlier: "MaskCounts") -> None:
        """Refuse counts that differ from those of an earlier pass."""
        are_same = np.array_equal(self._bins, earlier._bins)
        if not (are_same and np.array_equal(self._counts, earlier._counts)):
            raise DistlbpError(
                "The scores or a mask changed while they were being evaluated. "
                "Evaluate again once nothing writes to them."
            )

    def curve(self, distinct: int | None = None) -> Curve:
        """The curve, which is the same for every plan that suffices."""
        lowest, highest, (impostor, genuine) = self._steps
        scale = self.scale
        return Curve(scale.scores(lowest), scale.highest(highest), genuine, impostor, distinct)

    def tally_keys(self, curve: Curve) -> Array:
        """int64 (impostor or genuine, points): the keys at which resampling counts each lot.

        That is each point's deciding score. Where the errors are too many to list, it is the start
        of that score's bin, if this hardly changes their number.
        """
        lowest = self._steps[0]
        exact = np.array([point.deciding_bin for point in curve.points.values()])
        starts = _lowest_keys(_bins_of(lowest[exact]))
        rounded = lowest.searchsorted(starts)
        keys = []
        for errors in (curve.false_accepts, curve.false_rejects):
            fewer = np.minimum(errors[exact], errors.max() - errors[exact])
            is_close = np.abs(errors[rounded] - errors[exact]) <= _TALLY_TOLERANCE * fewer
            keys.append(
                np.where(is_close & (errors[exact] > _SINGLE_SCORES), starts, lowest[exact])
            )
        return np.array(keys)

    def tally(self, curve: Curve, lots: Partition) -> Array | None:
        """The scores of each lot, and those that reach the `tally_keys`; None if any is unknown.

        The result is int64 (impostor or genuine, 1 + points, lots).
        """
        levels = {int(key): level for level, key in enumerate(_lowest_keys(self.plan.split), 1)}
        by_lot = self._by_lot.astype(np.int64)
        tally = np.repeat(by_lot[:, :1], 1 + len(curve.points), axis=1)
        for kind, keys in enumerate(self.tally_keys(curve).tolist()):
            for point, key in enumerate(keys, 1):
                index = self._steps[0].searchsorted(key)
                if key in levels:
                    tally[kind, point] = by_lot[kind, levels[key]]
                    continue
                if kind == 0:
                    errors = self.impostors.select(self.impostors.keys >= key)
                    are_all_listed = len(errors.keys) == curve.false_accepts[index]
                    tally[kind, point] = _count_by_lot(errors, lots)
                else:
                    errors = self.genuines.select(self.genuines.keys < key)
                    are_all_listed = len(errors.keys) == curve.false_rejects[index]
                    tally[kind, point] -= _count_by_lot(errors, lots)
                if not are_all_listed:
                    return None
        return tally

    @cached_property
    def _decides(self) -> Array:
        """For each bin, whether a figure's threshold lies in it."""
        impostor, genuine = self._counts
        points = Curve(self._bins, self._bins, genuine, impostor).points
        decides = np.zeros(len(self._bins), bool)
        decides[[point.deciding_bin for point in points.values()]] = True
        return decides

    @cached_property
    def _needs_keys(self) -> Array:
        """For each bin, whether the curve has a step for each of its scores."""
        impostor, genuine = self._counts
        is_among_worst = (
            np.maximum(impostor[::-1].cumsum()[::-1], genuine.cumsum()) <= _SINGLE_SCORES
        )
        return np.asarray(is_among_worst | self._decides | _are_crowded(self._counts))

    @cached_property
    def _is_split(self) -> Array:
        return np.isin(self._bins, self.plan.split)

    @cached_property
    def _is_listed(self) -> Array:
        """bool (impostor or genuine, bins): whether all such scores are among the worst cells."""
        lists = (self.impostors, self.genuines)
        listed = [np.bincount(_bins_of(cells.keys), minlength=BINS)[self._bins] for cells in lists]
        return np.asarray(listed == self._counts)

    @cached_property
    def _steps(self) -> tuple[Array, Array, Array]:
        """The lowest and the highest key of each step of the curve, and its counts (2, steps)."""

        def lie_in(keys: Array, is_chosen_bin: Array) -> Array:
            is_chosen = np.zeros(BINS, bool)
            is_chosen[self._bins] = is_chosen_bin
            return np.asarray(is_chosen[_bins_of(keys)])

        is_whole = ~self._needs_keys
        is_needed = lie_in(self._keys, self._needs_keys)
        lowest = [_lowest_keys(self._bins[is_whole]), self._keys[is_needed]]
        counts = [self._counts[:, is_whole], self._by_key[:, is_needed].astype(np.int64)]
        for kind, cells in enumerate((self.impostors, self.genuines)):
            listed = cells.keys[lie_in(cells.keys, self._needs_keys & ~self._is_split)]
            keys, repeats = np.unique(listed, return_counts=True)
            lowest.append(keys)
            counts.append(np.outer([kind == 0, kind == 1], repeats))

        keys = np.concatenate(lowest)
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=NO_KEY))
        keys = keys[order[starts]]
        highest = np.where(lie_in(keys, is_whole), keys + BIN_WIDTH - 1, keys)
        return keys, highest, np.add.reduceat(np.hstack(counts)[:, order], starts, axis=1)


def _count_by_lot(cells: ListedCells, lots: Partition) -> Array:
    """int64 (lots,), in which a cell counts for the lots of both its samples."""
    by_query = np.bincount(lots.query[cells.rows], minlength=lots.count)
    return by_query + np.bincount(lots.target[cells.columns], minlength=lots.count)
