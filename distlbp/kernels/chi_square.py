"""The weighted chi-square distance between histograms, negated into a similarity."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, transposed_panels, with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import REGISTER_BYTES, convert, load, splat, store, where

#: Positive weights lie within this factor of 1, which keeps every product in float32's range.
WEIGHT_RANGE = 1000
_LANES = REGISTER_BYTES // 2
# Stands in for an empty bin, so that two of them give 0 / tiny instead of 0 / 0.
_EMPTY = np.float32(2.0**-40)


@dataclass(frozen=True)
class ChiSquare(Comparator):
    """``-sum(weight * (a - b)**2 / (a + b))`` over uint16 counts, with a weight for each bin.

    Each target has a vector lane to itself and bins are added in order, so the rounding does not
    depend on the CPU's vector width.
    """

    name = "chi-square"

    weights: Array

    def prepare(self, targets: Array) -> tuple[Array, int]:
        return transposed_panels(self.counts(targets, len(self.weights)), _LANES), len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, int]) -> Array:
        panels, target_count = prepared
        weights, weighted = frozen(self.weights, np.float32), self._weighted(queries)
        panel = with_slack((weighted.shape[1], _LANES), np.float32)
        scores = with_slack((len(queries), len(panels) * _LANES), np.float32)
        _sum_terms(weighted, weights, panels, panel, scores)
        return scores[:, :target_count]

    def pairs(self, queries: Array, targets: Array) -> Array:
        return _sum_pairs(self._weighted(queries), self._weighted(targets))

    def _weighted(self, rows: Array) -> Array:
        """Weighting both counts weights their term. Bins go in twos, so an odd count is padded."""
        bins, weights = len(self.weights), np.asarray(self.weights, np.float32)
        weighted = np.full((len(rows), bins + bins % 2), _EMPTY)
        np.maximum(self.counts(rows, bins) * weights, _EMPTY, out=weighted[:, :bins])
        return weighted


@inline
def _fraction(a: Any, b: Any, first: Any, second: Any) -> Any:
    """Two bins' terms over a common denominator, since division is the slow step."""
    gap_a, sum_a, gap_b, sum_b = a - first, a + first, b - second, b + second
    return (gap_a * gap_a * sum_b + gap_b * gap_b * sum_a) / (sum_a * sum_b)


@kernel
def _sum_pairs(queries: Array, targets: Array) -> Array:
    scores = np.zeros(len(queries), np.float32)
    for pair in range(len(queries)):
        a, b, total = queries[pair], targets[pair], np.float32(0)
        for k in range(0, len(a), 2):
            total -= _fraction(a[k], a[k + 1], b[k], b[k + 1])
        scores[pair] = total
    return scores


@inline
def _two_terms(queries: Array, query: int, k: Any, first: Any, second: Any) -> Any:
    a, b = splat(queries[query, k], _LANES), splat(queries[query, k + np.uint64(1)], _LANES)
    return _fraction(a, b, first, second)


@inline
def _weighted(panels: Array, index: int, weights: Array, k: int) -> Any:
    """One bin of a panel's targets. The bin that pads an odd count is empty."""
    empty = splat(_EMPTY, _LANES)
    if k == len(weights):
        return empty
    counts = convert(load(panels, (index * len(weights) + k) * _LANES, _LANES), np.float32)
    weighted = counts * splat(weights[k], _LANES)
    return where(weighted >= empty, weighted, empty)


@kernel
def _sum_terms(queries: Array, weights: Array, panels: Array, panel: Array, scores: Array) -> None:
    pitch, zero = scores.shape[1], splat(np.float32(0), _LANES)
    paired = len(queries) // 2 * 2
    for index in range(len(panels)):
        if paired < len(queries):
            # A lone probe is limited by memory, so it works while the targets stream in.
            sums = zero
            for k in range(0, len(panel), 2):
                first = _weighted(panels, index, weights, k)
                second = _weighted(panels, index, weights, k + 1)
                sums = sums - _two_terms(queries, paired, np.uint64(k), first, second)
            store(scores, paired * pitch + index * _LANES, sums)
        if not paired:
            continue
        for k in range(len(panel)):
            store(panel, k * _LANES, _weighted(panels, index, weights, k))
        for query in range(0, paired, 2):
            sums = next_sums = zero
            for k in range(0, len(panel), 2):
                first = load(panel, k * _LANES, _LANES)
                second = load(panel, (k + 1) * _LANES, _LANES)
                sums = sums - _two_terms(queries, query, np.uint64(k), first, second)
                next_sums = next_sums - _two_terms(queries, query + 1, np.uint64(k), first, second)
            store(scores, query * pitch + index * _LANES, sums)
            store(scores, (query + 1) * pitch + index * _LANES, next_sums)
