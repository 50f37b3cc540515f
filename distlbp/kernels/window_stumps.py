"""Chi-square distances between window histograms, and Zhang's boosted score over them.

Each term is cut to a whole number of sixteenths, so that a distance does not depend on the order
of its terms, and training and matching agree exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.distinct import distinct_values
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.panels import transposed_panels
from distlbp.kernels.stump_sum import votes
from distlbp.kernels.vectors import convert, item, load, put, splat, store, total, where

#: Histograms are padded to this length.
BINS = 64
TERM_STEPS = 16
# Stands in for an empty bin, so that two of them give 0 instead of 0 / 0.
_EMPTY = np.float32(2.0**-40)
#: Tables work in 16 bits: they serve the windows with lower limits, whose votes fit an int16.
_MOST_TABLED = 2**16 - 1
_LEAST_TABLED_ROWS, _LEAST_TABLED_SCORES = 32, 2**13
_LANES = 32
#: Without tables, so many targets are voted on at a time.
_BAND = 8
_BLOCK_QUERIES = 2**16 // BINS
#: Odd, so that the rows of a batch do not share cache sets.
_BATCH_WINDOWS = 15


@dataclass(frozen=True)
class WindowStumpSum(Comparator):
    """``sum(|weight| * ((distance[window] <= limit) == (weight > 0)))``.

    A row is one histogram after another, and `windows` says which one each stump looks at.
    """

    name = "window-stump-sum"

    windows: Array
    limits: Array
    weights: Array

    def prepare(self, targets: Array) -> Array:
        return frozen(targets, np.uint16)

    def compare(self, queries: Array, prepared: Array) -> Array:
        queries = frozen(queries, np.uint16)
        count, direct = len(prepared), self._all_stumps
        # A complemented stump gives its weight, less that weight where the distance is small.
        base = -self.weights.clip(max=0).sum()
        scores = np.full((len(queries), count + -count % _BAND), base, np.int32)
        if min(len(queries), count) >= _LEAST_TABLED_ROWS and scores.size >= _LEAST_TABLED_SCORES:
            is_far = np.isin(
                self.windows, self.windows[(self.limits < 0) | (self.limits >= _MOST_TABLED)]
            )
            is_far |= np.bincount(self.windows, abs(self.weights))[self.windows] >= 2**15
            direct, tabled = self._stumps(is_far), self._stumps(~is_far)
            for first in range(0, len(queries), _BLOCK_QUERIES):
                part = slice(first, first + _BLOCK_QUERIES)
                scores[part, :count] += _by_tables(queries[part], prepared, *tabled)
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
        return votes(distances[:, self.windows] <= self.limits, self.weights)

    @cached_property
    def _all_stumps(self) -> tuple[Array, Array, Array, Array]:
        return self._stumps(np.ones(len(self.windows), bool))

    def _stumps(self, is_chosen: Array) -> tuple[Array, Array, Array, Array]:
        """Some stumps' windows; then, in their order, each stump's own, its limit and weight."""
        chosen = np.flatnonzero(is_chosen)
        chosen = chosen[np.argsort(self.windows[chosen])]
        windows, owners = np.unique(self.windows[chosen].astype(np.int64), return_inverse=True)
        limits, weights = (
            self.limits[chosen].astype(np.int32),
            self.weights[chosen].astype(np.int32),
        )
        return windows, owners, limits, weights


def _by_tables(
    queries: Array, targets: Array, windows: Array, owners: Array, limits: Array, weights: Array
) -> Array:
    """Work out the terms of each distinct count among the queries once, and look them up."""
    sums = with_slack((-(-len(targets) // _LANES), len(queries), _LANES), np.int32)
    sums[:] = 0
    # Of a set against itself, the lower half will do.
    is_square = np.array_equal(queries[0], targets[0]) and np.array_equal(queries, targets)
    stumps = owners.searchsorted(np.arange(len(windows) + 1))
    for first in range(0, len(windows), _BATCH_WINDOWS):
        batch = windows[first : first + _BATCH_WINDOWS]
        a, b = (rows.reshape(len(rows), -1, BINS).take(batch, 1) for rows in (queries, targets))
        # The bins that pad a histogram add nothing.
        is_used = np.maximum(a.max(axis=0), b.max(axis=0)).any(axis=0)
        bins = int(np.flatnonzero(is_used).max(initial=0)) + 1
        columns = (np.arange(len(batch))[:, None] * BINS + np.arange(bins)).ravel()
        values, starts, slots = distinct_values(a.reshape(len(a), -1), columns, columns, bins)
        panels = transposed_panels(b.reshape(len(b), -1), _LANES)
        table = with_slack((np.diff(starts[::bins]).max(), _LANES), np.uint16)
        counts, bounds = (
            values[:, 0] * np.float32(TERM_STEPS),
            stumps[first : first + len(batch) + 1],
        )
        entries, stumps_of_batch = (counts, starts, slots), (bounds, limits, weights)
        _vote_by_tables(*entries, bins, panels, *stumps_of_batch, is_square, table, sums)
    scores = sums.transpose(1, 0, 2).reshape(len(queries), -1)[:, : len(targets)]
    return np.tril(scores) + np.tril(scores, -1).T if is_square else scores


def window_distances(histograms: Array, pairs: Array, units: Array) -> Array:
    """``distance // unit`` as uint16 (pairs, windows), from histograms (images, windows, 64)."""
    distances = with_slack((len(pairs), len(units)), np.uint16)
    _pair_distances(
        frozen(histograms, np.uint16), frozen(pairs, np.int32), frozen(units, np.int32), distances
    )
    return distances


@inline
def _distance(first: Array, at: int, second: Array, other: int) -> Any:
    a = convert(load(first, at, BINS), np.float32)
    b = convert(load(second, other, BINS), np.float32)
    gap, both, one = a - b, a + b, splat(np.float32(1), BINS)
    terms = gap * gap * splat(np.float32(TERM_STEPS), BINS) / where(both <= one, one, both)
    return total(convert(terms, np.int32))


@kernel
def _pair_distances(histograms: Array, pairs: Array, units: Array, distances: Array) -> None:
    windows = units.shape[0]
    for pair in range(pairs.shape[0]):
        first, second = item(pairs, 2 * pair) * windows, item(pairs, 2 * pair + 1) * windows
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
    length, count, none = queries.shape[1], targets.shape[0], splat(np.int32(0), _BAND)
    for first in range(0, count, _BAND):
        for query in range(queries.shape[0]):
            for lane in range(_BAND if first + _BAND < count else count - first):
                own, other = query * length, (first + lane) * length
                for k in range(windows.size):
                    at = item(windows, k) * BINS
                    put(
                        distances,
                        k * _BAND + lane,
                        _distance(queries, own + at, targets, other + at),
                    )
            at = query * scores.shape[1] + first
            score = load(scores, at, _BAND)
            for stump in range(owners.size):
                found = load(distances, item(owners, stump) * _BAND, _BAND)
                is_near = found <= splat(item(limits, stump), _BAND)
                score = score + where(is_near, splat(item(weights, stump), _BAND), none)
            store(scores, at, score)


@kernel
def _vote_by_tables(
    values: Array,
    starts: Array,
    slots: Array,
    bins: int,
    panels: Array,
    stumps: Array,
    limits: Array,
    weights: Array,
    is_square: bool,
    table: Array,
    sums: Array,
) -> None:
    queries, pitch = sums.shape[1], slots.shape[1]
    steps, empty = splat(np.float32(TERM_STEPS), _LANES), splat(_EMPTY, _LANES)
    most, none = splat(np.int32(_MOST_TABLED), _LANES), splat(np.int32(0), _LANES)
    full = convert(most, np.uint16)
    for window in range(stumps.shape[0] - 1):
        first = window * bins
        least = item(starts, first)
        for panel in range(panels.shape[0]):
            origin = panel * panels.shape[1] + window * BINS
            for k in range(bins):
                b = convert(load(panels, (origin + k) * _LANES, _LANES), np.float32) * steps + empty
                for entry in range(item(starts, first + k), item(starts, first + k + 1)):
                    # As in `_distance`: scaling both counts by a power of two rounds alike.
                    a = splat(item(values, entry), _LANES)
                    terms = convert((a - b) * (a - b) / (a + b), np.int32)
                    terms = where(terms >= most, most, where(terms <= none, none, terms))
                    store(table, (entry - least) * _LANES, convert(terms, np.uint16))
            for query in range(panel * _LANES * is_square, queries, 2):
                other = query + 1 if query + 1 < queries else query
                distance = other_distance = convert(none, np.uint16)
                for k in range(first, first + bins):
                    added = distance + load(table, item(slots, k * pitch + query) * _LANES, _LANES)
                    distance = where(added >= distance, added, full)
                    added = other_distance + load(
                        table, item(slots, k * pitch + other) * _LANES, _LANES
                    )
                    other_distance = where(added >= other_distance, added, full)
                own_votes = other_votes = convert(none, np.int16)
                for stump in range(item(stumps, window), item(stumps, window + 1)):
                    limit = splat(np.uint16(item(limits, stump)), _LANES)
                    weight = splat(np.int16(item(weights, stump)), _LANES)
                    own_votes = where(distance <= limit, own_votes + weight, own_votes)
                    other_votes = where(other_distance <= limit, other_votes + weight, other_votes)
                at, other_at = (
                    (panel * queries + query) * _LANES,
                    (panel * queries + other) * _LANES,
                )
                other_score = load(sums, other_at, _LANES) + convert(other_votes, np.int32)
                store(sums, at, load(sums, at, _LANES) + convert(own_votes, np.int32))
                store(sums, other_at, other_score)
