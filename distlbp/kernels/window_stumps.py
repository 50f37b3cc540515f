"""Chi-square distances between window histograms, and Zhang's boosted score over them.

Each term is truncated to a whole number of sixteenths, so that a distance does not depend on the
order of its terms, and training and matching agree exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import ceil_divide, frozen, padded_empty, round_up
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.panels import distinct_values, transposed_panels
from distlbp.kernels.simd import convert, item, load, put, splat, store, total, where
from distlbp.kernels.stump_sum import sum_votes

#: Histograms are padded to this length.
BINS = 64
#: A distance of 1 is this many integer steps.
TERM_STEPS = 16
#: Stands in for an empty bin, so that two of them give 0 instead of 0 / 0.
_EMPTY = np.float32(2.0**-40)
#: Lookup tables work in 16 bits, so their distances saturate here.
_MAX_TABLED = 2**16 - 1
# Smaller tiles are scored directly, since tables would not pay.
_MIN_TABLED_ROWS = 32
_MIN_TABLED_SCORES = 2**13
_LANES = 32
#: Without tables, this many targets are scored at a time.
_BAND = 8
_BLOCK_QUERIES = 2**16 // BINS
#: Odd, so that the rows of a batch do not share cache sets.
_BATCH_WINDOWS = 15


@dataclass(frozen=True)
class WindowStumpSum(Comparator):
    """``sum(|weight| * ((distance[window] <= limit) == (weight > 0)))``.

    A uint16 row is one histogram of `BINS` counts after another. The fields are integer arrays
    (stumps,): the histogram that each stump looks at, its threshold and its weight.
    """

    name = "window-stump-sum"

    windows: Array
    limits: Array
    weights: Array

    def prepare(self, targets: Array) -> Array:
        return frozen(targets, np.uint16)

    def compare(self, queries: Array, prepared: Array) -> Array:
        queries = frozen(queries, np.uint16)
        count = len(prepared)
        direct = self._all_stumps
        # A stump of negative weight gives |weight|, plus its weight where the distance is small.
        base = -self.weights.clip(max=0).sum()
        scores = np.full((len(queries), round_up(count, _BAND)), base, np.int32)
        if min(len(queries), count) >= _MIN_TABLED_ROWS and scores.size >= _MIN_TABLED_SCORES:
            needs_32_bits = self._needs_32_bits()
            direct = self._select_stumps(needs_32_bits)
            tabled = self._select_stumps(~needs_32_bits)
            for first in range(0, len(queries), _BLOCK_QUERIES):
                part = slice(first, first + _BLOCK_QUERIES)
                scores[part, :count] += _score_by_tables(queries[part], prepared, *tabled)
        if len(direct[0]):
            distances = np.zeros((len(direct[0]), _BAND), np.int32)
            _vote_directly(queries, prepared, *direct, distances, scores)
        return scores[:, :count].astype(np.float32)

    def pairs(self, queries: Array, targets: Array) -> Array:
        histograms = frozen(np.concatenate([queries, targets]), np.uint16)
        pairs = frozen(np.arange(len(histograms)).reshape(2, -1).T, np.int32)
        units = frozen(np.ones(queries.shape[1] // BINS), np.int32)
        distances = np.empty((len(pairs), len(units)), np.int32)
        _pair_distances(histograms, pairs, units, distances)
        return sum_votes(distances[:, self.windows] <= self.limits, self.weights)

    def _needs_32_bits(self) -> Array:
        """For each stump, whether its window has a limit or a sum of weights beyond 16 bits."""
        is_out_of_range = (self.limits < 0) | (self.limits >= _MAX_TABLED)
        window_weights = np.bincount(self.windows, abs(self.weights))
        is_heavy: Array = window_weights[self.windows] >= 2**15
        return np.isin(self.windows, self.windows[is_out_of_range]) | is_heavy

    @cached_property
    def _all_stumps(self) -> tuple[Array, Array, Array, Array]:
        return self._select_stumps(np.ones(len(self.windows), bool))

    def _select_stumps(self, is_chosen: Array) -> tuple[Array, Array, Array, Array]:
        """The chosen stumps, sorted by window, as the kernels take them.

        Returns their distinct windows, and for each stump an index into those (its owner), its
        limit and its weight.
        """
        chosen = np.flatnonzero(is_chosen)
        chosen = chosen[np.argsort(self.windows[chosen])]
        windows, owners = np.unique(self.windows[chosen].astype(np.int64), return_inverse=True)
        limits = self.limits[chosen].astype(np.int32)
        weights = self.weights[chosen].astype(np.int32)
        return windows, owners, limits, weights


def _score_by_tables(
    queries: Array, targets: Array, windows: Array, owners: Array, limits: Array, weights: Array
) -> Array:
    """Sum stumps as int32 (queries, targets), with each distinct count's terms computed once."""
    sums = padded_empty((ceil_divide(len(targets), _LANES), len(queries), _LANES), np.int32)
    sums[:] = 0
    # A set against itself needs only the lower triangle. The first row is a quick test.
    is_square = np.array_equal(queries[0], targets[0]) and np.array_equal(queries, targets)
    first_stumps = owners.searchsorted(np.arange(len(windows) + 1))
    for first in range(0, len(windows), _BATCH_WINDOWS):
        batch = windows[first : first + _BATCH_WINDOWS]
        query_counts = queries.reshape(len(queries), -1, BINS).take(batch, 1)
        target_counts = targets.reshape(len(targets), -1, BINS).take(batch, 1)
        # The bins that pad a histogram add nothing.
        is_used = np.maximum(query_counts.max(axis=0), target_counts.max(axis=0)).any(axis=0)
        bins = int(np.flatnonzero(is_used).max(initial=0)) + 1
        columns = (np.arange(len(batch))[:, None] * BINS + np.arange(bins)).ravel()
        query_rows = query_counts.reshape(len(queries), -1)
        values, starts, slots = distinct_values(query_rows, columns, columns, bins)
        panels = transposed_panels(target_counts.reshape(len(target_counts), -1), _LANES)
        table = padded_empty((np.diff(starts[::bins]).max(), _LANES), np.uint16)
        counts = values[:, 0] * np.float32(TERM_STEPS)
        bounds = first_stumps[first : first + len(batch) + 1]
        _vote_by_tables(
            counts, starts, slots, bins, panels, bounds, limits, weights, is_square, table, sums
        )
    scores = sums.transpose(1, 0, 2).reshape(len(queries), -1)[:, : len(targets)]
    return np.tril(scores) + np.tril(scores, -1).T if is_square else scores


def window_distances(histograms: Array, pairs: Array, units: Array) -> Array:
    """``distance // unit`` for each pair of images and each window, as uint16 (pairs, windows).

    `histograms` is uint16 (images, windows, `BINS`), `pairs` is integer (pairs, 2) and `units` is
    integer (windows,).
    """
    distances = padded_empty((len(pairs), len(units)), np.uint16)
    _pair_distances(
        frozen(histograms, np.uint16), frozen(pairs, np.int32), frozen(units, np.int32), distances
    )
    return distances


@inline
def _distance(first: Array, at: int, second: Array, other: int) -> Any:
    """The chi-square distance between the histograms at offsets `at` and `other`, in steps."""
    a = convert(load(first, at, BINS), np.float32)
    b = convert(load(second, other, BINS), np.float32)
    gap = a - b
    both = a + b
    one = splat(np.float32(1), BINS)
    terms = gap * gap * splat(np.float32(TERM_STEPS), BINS) / where(both <= one, one, both)
    return total(convert(terms, np.int32))


@kernel
def _pair_distances(histograms: Array, pairs: Array, units: Array, distances: Array) -> None:
    windows = units.shape[0]
    for pair in range(pairs.shape[0]):
        first = item(pairs, 2 * pair) * windows
        second = item(pairs, 2 * pair + 1) * windows
        for k in range(windows):
            distance = _distance(histograms, (first + k) * BINS, histograms, (second + k) * BINS)
            put(distances, pair * windows + k, np.uint32(distance) // np.uint32(item(units, k)))


@kernel
def _vote_directly(
    queries: Array,
    targets: Array,
    windows: Array,
    owners: Array,
    limits: Array,
    weights: Array,
    distances: Array,
    scores: Array,
) -> None:
    """Add the weights of the stumps that pass to int32 `scores`. `distances` is scratch."""
    length = queries.shape[1]
    count = targets.shape[0]
    zero = splat(np.int32(0), _BAND)
    for first in range(0, count, _BAND):
        for query in range(queries.shape[0]):
            for lane in range(_BAND if first + _BAND < count else count - first):
                query_start = query * length
                target_start = (first + lane) * length
                for k in range(windows.size):
                    at = item(windows, k) * BINS
                    distance = _distance(queries, query_start + at, targets, target_start + at)
                    put(distances, k * _BAND + lane, distance)
            at = query * scores.shape[1] + first
            score = load(scores, at, _BAND)
            for stump in range(owners.size):
                found = load(distances, item(owners, stump) * _BAND, _BAND)
                is_near = found <= splat(item(limits, stump), _BAND)
                score = score + where(is_near, splat(item(weights, stump), _BAND), zero)
            store(scores, at, score)


@kernel
def _vote_by_tables(
    values: Array,
    starts: Array,
    slots: Array,
    bins: int,
    panels: Array,
    first_stumps: Array,
    limits: Array,
    weights: Array,
    is_square: bool,
    table: Array,
    sums: Array,
) -> None:
    """Add the weights of the stumps that pass to int32 `sums` (panels, queries, lanes).

    `values`, `starts` and `slots` describe the queries, as from `distinct_values`, with the values
    times `TERM_STEPS`. `first_stumps` says where each window's stumps begin. `table` is scratch.
    """
    queries = sums.shape[1]
    pitch = slots.shape[1]
    steps = splat(np.float32(TERM_STEPS), _LANES)
    empty = splat(_EMPTY, _LANES)
    limit_32 = splat(np.int32(_MAX_TABLED), _LANES)
    zero = splat(np.int32(0), _LANES)
    saturated = convert(limit_32, np.uint16)
    for window in range(first_stumps.shape[0] - 1):
        first = window * bins
        window_start = item(starts, first)
        for panel in range(panels.shape[0]):
            origin = panel * panels.shape[1] + window * BINS
            # Tabulate the term of each distinct query count against the panel.
            for k in range(bins):
                b = convert(load(panels, (origin + k) * _LANES, _LANES), np.float32) * steps + empty
                for entry in range(item(starts, first + k), item(starts, first + k + 1)):
                    # As in `_distance`: scaling both counts by a power of two rounds alike.
                    a = splat(item(values, entry), _LANES)
                    terms = convert((a - b) * (a - b) / (a + b), np.int32)
                    terms = where(terms >= limit_32, limit_32, where(terms <= zero, zero, terms))
                    store(table, (entry - window_start) * _LANES, convert(terms, np.uint16))
            first_query = panel * _LANES if is_square else 0
            # Two queries at a time, whose additions overlap. An odd last one is taken twice.
            for query in range(first_query, queries, 2):
                other = query + 1 if query + 1 < queries else query
                distance = other_distance = convert(zero, np.uint16)
                for k in range(first, first + bins):
                    slot = item(slots, k * pitch + query)
                    # The compiler turns the next two lines into a saturating addition.
                    added = distance + load(table, slot * _LANES, _LANES)
                    distance = where(added >= distance, added, saturated)
                    other_slot = item(slots, k * pitch + other)
                    added = other_distance + load(table, other_slot * _LANES, _LANES)
                    other_distance = where(added >= other_distance, added, saturated)
                votes = other_votes = convert(zero, np.int16)
                for stump in range(item(first_stumps, window), item(first_stumps, window + 1)):
                    limit = splat(np.uint16(item(limits, stump)), _LANES)
                    weight = splat(np.int16(item(weights, stump)), _LANES)
                    votes = where(distance <= limit, votes + weight, votes)
                    other_votes = where(other_distance <= limit, other_votes + weight, other_votes)
                at = (panel * queries + query) * _LANES
                other_at = (panel * queries + other) * _LANES
                # Both are loaded before either is stored, since the two may be one query.
                other_score = load(sums, other_at, _LANES) + convert(other_votes, np.int32)
                store(sums, at, load(sums, at, _LANES) + convert(votes, np.int32))
                store(sums, other_at, other_score)
