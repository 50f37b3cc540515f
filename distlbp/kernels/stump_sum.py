"""The boosted score of MB-LBP: a weighted count of bins that lie close together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.adders import Circuit, weighing_circuit
from distlbp.kernels.buffers import with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.panels import transposed_panels
from distlbp.kernels.stump_tables import PANEL, STAGE_STUMPS, doubled, tabled
from distlbp.kernels.vectors import convert, item, load, reinterpret, splat, store, where

#: Weights have ten bits, so that at least 64 of them add up in a 16-bit lane.
MOST_WEIGHT = 1023
#: With more stumps a sum could pass 2²⁴ and be rounded as float32.
MOST_STUMPS = 16_384
#: Four such vectors of sums, half a panel, stay in registers.
_LANES, _PAIRS = PANEL // 8, PANEL // 16
_RUN_STUMPS = 64
_LEAST_TABLED_QUERIES, _BLOCK_QUERIES = 256, 2048


@dataclass(frozen=True)
class StumpSum(Comparator):
    """``sum(|weight| * ((|a - b| <= threshold) == (weight > 0)))`` over uint16 bin counts."""

    name = "stump-sum"

    thresholds: Array
    weights: Array

    def prepare(self, targets: Array) -> tuple[Array, int]:
        counts = self.counts(targets, len(self.weights))
        return transposed_panels(counts, PANEL, self._order), len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, int]) -> Array:
        return self.scorer(queries)(prepared)

    def scorer(self, queries: Array) -> Callable[[tuple[Array, int]], Array]:
        queries = self.counts(queries, len(self.weights))
        parts = [slice(k, k + _BLOCK_QUERIES) for k in range(0, len(queries), _BLOCK_QUERIES)]
        fills = [self._filler(queries[part]) for part in parts]

        def score(prepared: tuple[Array, int]) -> Array:
            panels, target_count = prepared
            scores = with_slack((len(queries), len(panels) * PANEL), np.float32)
            for part, fill in zip(parts, fills, strict=True):
                fill(panels, scores[part])
            return scores[:, :target_count]

        return score

    def pairs(self, queries: Array, targets: Array) -> Array:
        gaps = np.maximum(queries, targets) - np.minimum(queries, targets)
        return votes(gaps <= self.thresholds, self.weights)

    def _filler(self, queries: Array) -> Callable[[Array, Array], None]:
        offsets, spans, weights = self._stumps
        if len(queries) >= _LEAST_TABLED_QUERIES:
            return tabled(queries, self._order, offsets, spans, self._circuit)
        lows = queries.take(self._order, axis=1) + offsets
        stumps = doubled(lows), doubled(spans), doubled(weights)
        return lambda panels, scores: _sum_stumps(
            *stumps, panels, np.empty(4 * _LANES, np.int16), scores
        )

    @cached_property
    def _order(self) -> Array:
        return np.argsort(abs(self.weights), kind="stable")

    @cached_property
    def _stumps(self) -> tuple[Array, Array, Array]:
        """Offsets, spans and weights. Either test is one range: ``b - (a + offset) <= span``.

        It wraps in 16 bits. Both sides are moved by 2¹⁵, since AVX2 compares signed numbers alone.
        """
        thresholds, weights = (
            self.thresholds[self._order].astype(np.int64),
            self.weights[self._order],
        )
        offsets = np.where(weights > 0, -thresholds, thresholds + 1) + 2**15
        spans = np.where(weights > 0, 2 * thresholds, 2**16 - 2 - 2 * thresholds) + 2**15
        return offsets.astype(np.uint16), spans.astype(np.int16), abs(weights).astype(np.uint16)

    @cached_property
    def _circuit(self) -> Circuit:
        return weighing_circuit(self._stumps[2].tolist(), STAGE_STUMPS)


def votes(is_near: Array, weights: Array) -> Array:
    """The scores of pairs, from whether each stump finds them near. float32 adds them exactly."""
    scores: Array = (is_near == (weights > 0)).astype(np.float32) @ abs(weights).astype(np.float32)
    return scores


@inline
def _broadcast(values: Array, k: int) -> Any:
    return reinterpret(splat(item(values, k), _PAIRS), np.int16)


@inline
def _vote(sums: Any, counts: Any, low: Any, span: Any, weight: Any) -> Any:
    return where(reinterpret(counts, np.int16) - low <= span, sums + weight, sums)


@kernel
def _sum_stumps(
    lows: Array, spans: Array, weights: Array, panels: Array, sums: Array, scores: Array
) -> None:
    stumps, pitch = spans.size, scores.shape[1]
    for panel in range(panels.shape[0]):
        for first in range(0, stumps, _RUN_STUMPS):
            stop = first + _RUN_STUMPS if first + _RUN_STUMPS < stumps else stumps
            for task in range(2 * lows.shape[0]):
                query, lane = task >> 1, (task & 1) * 4 * _LANES
                # As one vector, all its parts would be loaded at once, and overflow the registers.
                a = b = c = d = splat(np.int16(0), _LANES)
                for k in range(first, stop):
                    at, low = (
                        (panel * stumps + k) * PANEL + lane,
                        _broadcast(lows, query * stumps + k),
                    )
                    span, weight = _broadcast(spans, k), _broadcast(weights, k)
                    a = _vote(a, load(panels, at, _LANES), low, span, weight)
                    b = _vote(b, load(panels, at + _LANES, _LANES), low, span, weight)
                    c = _vote(c, load(panels, at + 2 * _LANES, _LANES), low, span, weight)
                    d = _vote(d, load(panels, at + 3 * _LANES, _LANES), low, span, weight)
                store(sums, 0, a)
                store(sums, _LANES, b)
                store(sums, 2 * _LANES, c)
                store(sums, 3 * _LANES, d)
                for part in range(0, 4 * _LANES, _LANES):
                    at = query * pitch + panel * PANEL + lane + part
                    added = convert(reinterpret(load(sums, part, _LANES), np.uint16), np.float32)
                    store(scores, at, added + load(scores, at, _LANES) if first else added)
