"""The weighted chi-square distance between histograms, negated into a similarity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import padded_empty, round_up
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.panels import distinct_values, transposed_panels
from distlbp.kernels.simd import convert, item, load, splat, store, where

#: Positive weights lie within this factor of 1, which keeps every product in float32's range.
WEIGHT_RANGE = 1000
_LANES = 32
#: This many pairs of bins share a lookup table, which stays in the L2 cache.
_GROUP = 4
_BLOCK_QUERIES = 2048
#: Stands in for an empty bin, so that two of them give 0 / tiny instead of 0 / 0.
_EMPTY = np.float32(2.0**-40)


@dataclass(frozen=True)
class ChiSquare(Comparator):
    """``-sum(weight * (a - b)**2 / (a + b))`` over uint16 counts, with a weight for each bin.

    Each target has a vector lane to itself and bins are added in order, so the rounding does not
    depend on the CPU's vector width. Bins are taken in pairs. Many queries have the same two
    counts, so their terms are computed once for a panel of targets, and then looked up.
    """

    name = "chi-square"

    weights: Array

    def prepare(self, targets: Array) -> tuple[Array, int]:
        return transposed_panels(self.counts(targets, len(self.weights)), _LANES), len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, int]) -> Array:
        return self.scorer(queries)(prepared)

    def scorer(self, queries: Array) -> Callable[[tuple[Array, int]], Array]:
        queries = self.counts(queries, len(self.weights))
        bins, weights = self._padded_bins(2 * _GROUP)
        blocks = []
        for first in range(0, len(queries), _BLOCK_QUERIES):
            part = slice(first, first + _BLOCK_QUERIES)
            values, starts, slots = distinct_values(queries[part], bins[::2], bins[1::2], _GROUP)
            entry_weights = weights.reshape(-1, 2).repeat(np.diff(starts), axis=0)
            weighted = _weighted(values, entry_weights)
            table_size = np.diff(starts[::_GROUP]).max()
            blocks.append((part, weighted, starts, slots, table_size))

        def score(prepared: tuple[Array, int]) -> Array:
            panels, target_count = prepared
            scores = padded_empty((len(queries), len(panels) * _LANES), np.float32)
            for part, weighted, starts, slots, table_size in blocks:
                table = padded_empty((table_size, _LANES), np.float32)
                sums = padded_empty((len(scores[part]), _LANES), np.float32)
                _sum_terms(
                    weighted, starts, slots, bins, weights, panels, table, sums, scores[part]
                )
            return scores[:, :target_count]

        return score

    def pairs(self, queries: Array, targets: Array) -> Array:
        bins, weights = self._padded_bins(2)
        a = _weighted(self.counts(queries, len(self.weights)).take(bins, 1), weights)
        b = _weighted(self.counts(targets, len(self.weights)).take(bins, 1), weights)
        terms = _two_terms(a[:, ::2], a[:, 1::2], b[:, ::2], b[:, 1::2])
        # `cumsum` adds in order, as `_sum_terms` does. `sum` does not promise that.
        scores: Array = 0 - terms.cumsum(axis=1)[:, -1]
        return scores

    def _padded_bins(self, multiple: int) -> tuple[Array, Array]:
        """Bin indices and float32 weights, padded to a multiple with bins of weight 0."""
        count = len(self.weights)
        weights = np.zeros(round_up(count, multiple), np.float32)
        weights[:count] = self.weights
        return np.arange(len(weights)) % count, weights


def _weighted(counts: Array, weights: Array) -> Array:
    """Weighted counts, kept above 0. Weighting both counts of a term weights the term."""
    weighted: Array = counts * weights
    return np.maximum(weighted, _EMPTY, out=weighted)


def _two_terms(query_a: Any, query_b: Any, target_a: Any, target_b: Any) -> Any:
    """The terms of bins a and b over a common denominator, since division is the slow step."""
    gap_a = query_a - target_a
    sum_a = query_a + target_a
    gap_b = query_b - target_b
    sum_b = query_b + target_b
    return (gap_a * gap_a * sum_b + gap_b * gap_b * sum_a) / (sum_a * sum_b)


_two_vector_terms = inline(_two_terms)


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
    """Fill `scores` (queries, panels × lanes). `table` and `sums` are scratch.

    `values`, `starts` and `slots` describe the queries, as from `distinct_values`. The values are
    already weighted; the counts in `panels` are not.
    """
    queries = sums.shape[0]
    pitch = slots.shape[1]
    empty = splat(_EMPTY, _LANES)
    for panel in range(panels.shape[0]):
        origin = panel * panels.shape[1]
        for query in range(queries):
            store(sums, query * _LANES, empty - empty)  # Zeros.
        for group in range(0, slots.shape[0], _GROUP):
            # Tabulate the terms of each distinct pair of query counts against the panel.
            entry = group_start = item(starts, group)
            for pair in range(group, group + _GROUP):
                first = load(panels, (origin + item(bins, 2 * pair)) * _LANES, _LANES)
                first = convert(first, np.float32) * splat(item(weights, 2 * pair), _LANES)
                first = where(first <= empty, empty, first)
                second = load(panels, (origin + item(bins, 2 * pair + 1)) * _LANES, _LANES)
                second = convert(second, np.float32) * splat(item(weights, 2 * pair + 1), _LANES)
                second = where(second <= empty, empty, second)
                stop = item(starts, pair + 1)
                while entry < stop:
                    a = item(values, 2 * entry)
                    b = item(values, 2 * entry + 1)
                    terms = _two_vector_terms(splat(a, _LANES), splat(b, _LANES), first, second)
                    store(table, (entry - group_start) * _LANES, terms)
                    entry += 1
            # Each query looks up its terms.
            for query in range(queries):
                running = load(sums, query * _LANES, _LANES)
                for k in range(_GROUP):
                    slot = item(slots, (group + k) * pitch + query)
                    running = running - load(table, slot * _LANES, _LANES)
                store(sums, query * _LANES, running)
        for query in range(queries):
            finished = load(sums, query * _LANES, _LANES)
            store(scores, query * scores.shape[1] + panel * _LANES, finished)
