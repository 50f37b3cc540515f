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
#: Tabled distances stop at this, so they serve the windows whose limits are all lower.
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
            is_far = np.isin(self.windows, self.windows[self.limits >= _MOST_TABLED])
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
        counts, bounds = values[:, 0].astype(np.float32), stumps[first : first + len(batch) + 1]
        _vote_by_tables(counts, starts, slots, bins, panels, bounds, limits, weights, table, sums)
    return sums.transpose(1, 0, 2).reshape(len(queries), -1)[:, : len(targets)]


def window_distances(histograms: Array, pairs: Array, units: Array) -> Array:
    """``distance // unit`` as uint16 (pairs, windows), from histograms (images, windows, 64)."""
    distances = with_slack((len(pairs), len(units)), np.uint16)
    _pair_distances(
        frozen(histograms, np.uint16), frozen(pairs, np.int32), frozen(units, np.int32), distances
    )
    return distances


@inline
def _terms(a: Any, b: Any, steps: Any, one: Any) -> Any:
    gap, both = a - b, a + b
    return convert(gap * gap * steps / where(both <= one, one, both), np.int32)


@inline
def _distance(first: Array, at: int, second: Array, other: int) -> Any:
    a, b = (
        convert(load(first, at, BINS), np.float32),
        convert(load(second, other, BINS), np.float32),
    )
    return total(_terms(a, b, splat(np.float32(TERM_STEPS), BINS), splat(np.float32(1), BINS)))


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
    table: Array,
    sums: Array,
) -> None:
    queries, pitch = sums.shape[1], slots.shape[1]
    steps, one = splat(np.float32(TERM_STEPS), _LANES), splat(np.float32(1), _LANES)
    most, none = splat(np.int32(_MOST_TABLED), _LANES), splat(np.int32(0), _LANES)
    for window in range(stumps.shape[0] - 1):
        first = window * bins
        least = item(starts, first)
        for panel in range(panels.shape[0]):
            origin = panel * panels.shape[1] + window * BINS
            for k in range(bins):
                counts = convert(load(panels, (origin + k) * _LANES, _LANES), np.float32)
                for entry in range(item(starts, first + k), item(starts, first + k + 1)):
                    terms = _terms(splat(item(values, entry), _LANES), counts, steps, one)
                    terms = where(terms >= most, most, where(terms <= none, none, terms))
                    store(table, (entry - least) * _LANES, convert(terms, np.uint16))
            for query in range(queries):
                distances = convert(none, np.uint16)
                for k in range(first, first + bins):
                    slot = item(slots, k * pitch + query)
                    added = distances + load(table, slot * _LANES, _LANES)
                    distances = where(added >= distances, added, convert(most, np.uint16))
                at, wide = (panel * queries + query) * _LANES, convert(distances, np.int32)
                score = load(sums, at, _LANES)
                for stump in range(item(stumps, window), item(stumps, window + 1)):
                    is_near = wide <= splat(item(limits, stump), _LANES)
                    score = score + where(is_near, splat(item(weights, stump), _LANES), none)
                store(sums, at, score)
