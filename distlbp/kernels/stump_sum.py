"""The boosted score of MB-LBP: a weighted count of bins that lie close together."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, transposed_panels, with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import REGISTER_BYTES, convert, load, reinterpret, splat, store, where

#: Weights have ten bits, so that at least 64 of them add up in a 16-bit lane.
MOST_WEIGHT = 1023
#: With more stumps a sum could pass 2²⁴ and be rounded as float32.
MOST_STUMPS = 16_384
# Four queries' sums, and the targets, must stay in registers: AVX-512 has 32, the others 16.
_LANES = 128 if REGISTER_BYTES == 64 else REGISTER_BYTES
_DOUBLE_LANES = _LANES // 2
_QUERIES = 4
_BLOCK_QUERIES = 256


@dataclass(frozen=True)
class StumpSum(Comparator):
    """``sum(|weight| * ((|a - b| <= threshold) == (weight > 0)))`` over uint16 bin counts."""

    name = "stump-sum"

    thresholds: Array
    weights: Array

    def prepare(self, targets: Array) -> tuple[Array, int]:
        return transposed_panels(self.counts(targets, len(self.weights)), _LANES), len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, int]) -> Array:
        (panels, target_count), queries = prepared, self.counts(queries, len(self.weights))
        # Either test is one wrapping range: b - (a + start) <= span, in unsigned arithmetic.
        thresholds, near = self.thresholds.astype(np.int64), self.weights > 0
        starts = np.where(near, -thresholds, thresholds + 1).astype(np.uint16)
        spans = np.where(near, 2 * thresholds, 2**16 - 2 - 2 * thresholds)
        doubled = _doubled(spans), _doubled(np.abs(self.weights))
        rows = -(-len(queries) // _QUERIES) * _QUERIES
        scores = with_slack((rows, len(panels) * _LANES), np.float32)
        lows = np.zeros((min(rows, _BLOCK_QUERIES), len(starts)), np.uint32)
        for first in range(0, rows, _BLOCK_QUERIES):
            block = slice(first, first + _BLOCK_QUERIES)
            _fill_lows(frozen(queries[block], np.uint16), starts, lows)
            _sum_stumps(lows, *doubled, self._runs, panels, scores[block])
        return scores[: len(queries), :target_count]

    def pairs(self, queries: Array, targets: Array) -> Array:
        gaps = np.maximum(queries, targets) - np.minimum(queries, targets)
        return votes(gaps <= self.thresholds, self.weights)

    @cached_property
    def _runs(self) -> Array:
        """The bounds of the longest runs of stumps whose weights add up within 16 bits."""
        passed, bounds = np.r_[0, np.abs(self.weights).cumsum(dtype=np.int64)], [0]
        while bounds[-1] < len(self.weights):
            bounds.append(int(passed.searchsorted(passed[bounds[-1]] + 2**16)) - 1)
        return np.array(bounds, np.uint64)


def votes(is_near: Array, weights: Array) -> Array:
    """The scores of pairs, from whether each stump finds them near. float32 adds them exactly."""
    scores: Array = (is_near == (weights > 0)).astype(np.float32) @ abs(weights).astype(np.float32)
    return scores


def _doubled(values: Array) -> Array:
    """Each 16-bit value twice in 32 bits, which CPUs broadcast from memory at no cost."""
    return values.astype(np.uint32) * np.uint32(0x10001)


@kernel
def _fill_lows(queries: Array, starts: Array, lows: Array) -> None:
    for query in range(len(queries)):
        for stump in range(len(starts)):
            lows[query, stump] = np.uint16(queries[query, stump] + starts[stump]) * 0x10001


@inline
def _broadcast(doubled: Any) -> Any:
    return reinterpret(splat(doubled, _DOUBLE_LANES), np.uint16)


@inline
def _vote(sums: Any, targets: Any, low: Any, span: Any, weight: Any) -> Any:
    return where(targets - _broadcast(low) <= span, sums + weight, sums)


@inline
def _carry(totals: Array, query: int, sums: Any) -> None:
    store(totals, query * _LANES, load(totals, query * _LANES, _LANES) + convert(sums, np.int32))


@kernel
def _sum_stumps(
    lows: Array, spans: Array, weights: Array, runs: Array, panels: Array, scores: Array
) -> None:
    stumps = len(spans)
    totals = np.empty(_QUERIES * _LANES, np.int32)
    for panel in range(len(panels)):
        for query in range(0, len(scores), _QUERIES):
            totals[:] = 0
            for run in range(len(runs) - 1):
                sums0 = sums1 = sums2 = sums3 = splat(np.uint16(0), _LANES)
                # An unsigned index spares numba's test for negative ones.
                for k in range(runs[run], runs[run + 1]):
                    targets = load(panels, (panel * stumps + np.int64(k)) * _LANES, _LANES)
                    span, weight = _broadcast(spans[k]), _broadcast(weights[k])
                    sums0 = _vote(sums0, targets, lows[query, k], span, weight)
                    sums1 = _vote(sums1, targets, lows[query + 1, k], span, weight)
                    sums2 = _vote(sums2, targets, lows[query + 2, k], span, weight)
                    sums3 = _vote(sums3, targets, lows[query + 3, k], span, weight)
                _carry(totals, 0, sums0)
                _carry(totals, 1, sums1)
                _carry(totals, 2, sums2)
                _carry(totals, 3, sums3)
            for row in range(_QUERIES):
                finished = convert(load(totals, row * _LANES, _LANES), np.float32)
                store(scores, (query + row) * scores.shape[1] + panel * _LANES, finished)
