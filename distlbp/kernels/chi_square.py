"""The weighted chi-square distance between histograms, negated into a similarity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.distinct import distinct_values
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.panels import transposed_panels
from distlbp.kernels.vectors import convert, item, load, splat, store, where

#: Positive weights lie within this factor of 1, which keeps every product in float32's range.
WEIGHT_RANGE = 1000
_LANES = 32
#: So many pairs of bins share a table, which stays in the second cache.
_GROUP = 4
_BLOCK_QUERIES = 2048
# Stands in for an empty bin, so that two of them give 0 / tiny instead of 0 / 0.
_EMPTY = np.float32(2.0**-40)


@dataclass(frozen=True)
class ChiSquare(Comparator):
    """``-sum(weight * (a - b)**2 / (a + b))`` over uint16 counts, with a weight for each bin.

    Each target has a vector lane to itself and bins are added in order, so the rounding does not
    depend on the CPU's vector width. Bins go in twos. Many queries have the same two counts, so
    their terms are worked out once for a panel of targets, and then looked up.
    """

    name = "chi-square"

    weights: Array

    def prepare(self, targets: Array) -> tuple[Array, int]:
        return transposed_panels(self.counts(targets, len(self.weights)), _LANES), len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, int]) -> Array:
        return self.scorer(queries)(prepared)

    def scorer(self, queries: Array) -> Callable[[tuple[Array, int]], Array]:
        queries, (bins, weights) = self.counts(queries, len(self.weights)), self._padded(2 * _GROUP)
        blocks = []
        for first in range(0, len(queries), _BLOCK_QUERIES):
            part = slice(first, first + _BLOCK_QUERIES)
            values, starts, slots = distinct_values(queries[part], bins[::2], bins[1::2], _GROUP)
            weighted = _weighted(values, weights.reshape(-1, 2).repeat(np.diff(starts), axis=0))
            blocks.append((part, weighted, starts, slots, np.diff(starts[::_GROUP]).max()))

        def score(prepared: tuple[Array, int]) -> Array:
            panels, target_count = prepared
            scores = with_slack((len(queries), len(panels) * _LANES), np.float32)
            for part, weighted, starts, slots, table_size in blocks:
                table = with_slack((table_size, _LANES), np.float32)
                sums = with_slack((len(scores[part]), _LANES), np.float32)
                _sum_terms(
                    weighted, starts, slots, bins, weights, panels, table, sums, scores[part]
                )
            return scores[:, :target_count]

        return score

    def pairs(self, queries: Array, targets: Array) -> Array:
        bins, weights = self._padded(2)
        a, b = (self.counts(rows, len(self.weights)).take(bins, 1) for rows in (queries, targets))
        a, b = _weighted(a, weights), _weighted(b, weights)
        terms = _fraction(a[:, ::2], a[:, 1::2], b[:, ::2], b[:, 1::2])
        # Added in order, as in `_sum_terms`, which `sum` does not promise.
        scores: Array = 0 - terms.cumsum(axis=1)[:, -1]
        return scores

    def _padded(self, multiple: int) -> tuple[Array, Array]:
        """Bins and their weights. Those that fill up the multiple weigh nothing."""
        count = len(self.weights)
        weights = np.zeros(count + -count % multiple, np.float32)
        weights[:count] = self.weights
        return np.arange(len(weights)) % count, weights


def _weighted(counts: Array, weights: Array) -> Array:
    """Weighting both counts weights their term."""
    weighted: Array = counts * weights
    return np.maximum(weighted, _EMPTY, out=weighted)


def _fraction(a: Any, b: Any, first: Any, second: Any) -> Any:
    """Two bins' terms over a common denominator, since division is the slow step."""
    gap_a, sum_a, gap_b, sum_b = a - first, a + first, b - second, b + second
    return (gap_a * gap_a * sum_b + gap_b * gap_b * sum_a) / (sum_a * sum_b)


_lane_fractions = inline(_fraction)


@kernel
def _sum_terms(
    values: Array,
    starts: Array,
    slots: Array,
    bins: Array,
    weights: Array,
    panels: Array,
    table: Array,
    sums: Array,
    scores: Array,
) -> None:
    queries, pitch, empty = sums.shape[0], slots.shape[1], splat(_EMPTY, _LANES)
    for panel in range(panels.shape[0]):
        origin = panel * panels.shape[1]
        for query in range(queries):
            store(sums, query * _LANES, empty - empty)
        for group in range(0, slots.shape[0], _GROUP):
            entry = least = item(starts, group)
            for pair in range(group, group + _GROUP):
                first = load(panels, (origin + item(bins, 2 * pair)) * _LANES, _LANES)
                first = convert(first, np.float32) * splat(item(weights, 2 * pair), _LANES)
                first = where(first <= empty, empty, first)
                second = load(panels, (origin + item(bins, 2 * pair + 1)) * _LANES, _LANES)
                second = convert(second, np.float32) * splat(item(weights, 2 * pair + 1), _LANES)
                second = where(second <= empty, empty, second)
                stop = item(starts, pair + 1)
                while entry < stop:
                    a, b = item(values, 2 * entry), item(values, 2 * entry + 1)
                    terms = _lane_fractions(splat(a, _LANES), splat(b, _LANES), first, second)
                    store(table, (entry - least) * _LANES, terms)
                    entry += 1
            for query in range(queries):
                running = load(sums, query * _LANES, _LANES)
                for k in range(_GROUP):
                    slot = item(slots, (group + k) * pitch + query)
                    running = running - load(table, slot * _LANES, _LANES)
                store(sums, query * _LANES, running)
        for query in range(queries):
            finished = load(sums, query * _LANES, _LANES)
            store(scores, query * scores.shape[1] + panel * _LANES, finished)
