"""Chi-square distances between window histograms, and Zhang's boosted score over them.

Each term is cut to a whole number of sixteenths, so that a distance does not depend on the order
of its terms, and training and matching agree exactly.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.stump_sum import votes
from distlbp.kernels.vectors import convert, load, splat, total, where

#: Histograms are padded to this length.
BINS = 64
TERM_STEPS = 16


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
        return frozen(targets.reshape(len(targets), -1, BINS).transpose(1, 0, 2), np.uint16)

    def compare(self, queries: Array, prepared: Array) -> Array:
        order = np.argsort(self.windows, kind="stable")
        starts = np.searchsorted(self.windows[order], np.arange(len(prepared) + 1))
        limits, weights = self.limits[order].astype(np.int32), self.weights[order].astype(np.int32)
        # A complemented stump gives its weight, less that weight where the distance is small.
        scores = np.full((len(queries), prepared.shape[1]), -weights[weights < 0].sum(), np.int32)
        _sum_stumps(self.prepare(queries), prepared, starts, limits, weights, scores)
        return scores.astype(np.float32)

    def pairs(self, queries: Array, targets: Array) -> Array:
        histograms = frozen(np.concatenate([queries, targets]), np.uint16)
        pairs = frozen(np.arange(len(histograms)).reshape(2, -1).T, np.int32)
        units = frozen(np.ones(queries.shape[1] // BINS), np.int32)
        distances = np.empty((len(pairs), len(units)), np.int32)
        _pair_distances(histograms, pairs, units, distances)
        return votes(distances[:, self.windows] <= self.limits, self.weights)


def window_distances(histograms: Array, pairs: Array, units: Array) -> Array:
    """``distance // unit`` as uint16 (pairs, windows), from histograms (images, windows, 64)."""
    distances = with_slack((len(pairs), len(units)), np.uint16)
    _pair_distances(
        frozen(histograms, np.uint16), frozen(pairs, np.int32), frozen(units, np.int32), distances
    )
    return distances


@inline
def _histogram(histograms: Array, index: int) -> Any:
    return convert(load(histograms, index * BINS, BINS), np.float32)


@inline
def _distance(a: Any, b: Any) -> Any:
    gap, both, one = a - b, a + b, splat(np.float32(1), BINS)
    terms = gap * gap * splat(np.float32(TERM_STEPS), BINS) / where(both >= one, both, one)
    return total(convert(terms, np.int32))


@kernel
def _pair_distances(histograms: Array, pairs: Array, units: Array, distances: Array) -> None:
    windows = len(units)
    for pair in range(len(pairs)):
        for window in range(windows):
            first = _histogram(histograms, pairs[pair, 0] * windows + window)
            second = _histogram(histograms, pairs[pair, 1] * windows + window)
            distances[pair, window] = np.uint32(_distance(first, second)) // np.uint32(
                units[window]
            )


@kernel
def _sum_stumps(
    queries: Array, targets: Array, starts: Array, limits: Array, weights: Array, scores: Array
) -> None:
    distances = np.empty(scores.shape[1], np.int32)
    for window in range(len(targets)):
        for query in range(len(scores)):
            histogram = _histogram(queries, window * len(scores) + query)
            for target in range(len(distances)):
                other = _histogram(targets, window * len(distances) + target)
                distances[target] = _distance(histogram, other)
            row = scores[query]
            for stump in range(starts[window], starts[window + 1]):
                limit, weight = limits[stump], weights[stump]
                for target in range(len(row)):
                    row[target] += weight if distances[target] <= limit else 0
