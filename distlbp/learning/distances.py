"""The two distances that a weak classifier can threshold."""

from typing import Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.histograms import count_labels, window_histograms
from distlbp.kernels.screening import BINS, count_near
from distlbp.kernels.stump_search import best_splits, bin_differences
from distlbp.kernels.window_stumps import TERM_STEPS, window_distances
from distlbp.learning.pairs import WeightedPairs
from distlbp.learning.windows import window_areas

#: Pairs whose histograms, for every window of a strip, stay in cache.
_BLOCK_PAIRS = 32


class Distance(Protocol):
    #: How many candidates a window gives.
    bins: int

    def features(self, labels: Array, windows: Array) -> Array:
        """uint16 (images, windows, ...), for windows as top, left, height, width and bin."""

    def between(self, features: Array, candidates: Array, pairs: Array) -> Array:
        """uint16 (pairs, candidates), with slack."""

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        """Each candidate's gain on the drawn pairs, as (windows, bins), in one strip."""

    def from_strip(self, running: Array, edges: Array, bins: Array) -> Array:
        """`features`, taken from the running histograms of a strip."""


class BinDifference:
    """The absolute difference of one histogram bin (Liao et al. 2007, equation 5)."""

    bins = BINS

    def features(self, labels: Array, windows: Array) -> Array:
        return count_labels(labels, windows)

    def between(self, features: Array, candidates: Array, pairs: Array) -> Array:
        return bin_differences(features, pairs)

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        # All the pairs that were drawn from a class have one weight.
        shares = (drawn.weights / drawn.weights.sum()).astype(np.float32)
        genuine, impostor = (
            shares[members][0] * count_near(running, drawn.pairs[members], edges).astype(np.float32)
            for members in drawn.classes()
        )
        balance = shares[0] * drawn.genuine * 2 - 1
        signed, weight, tiny = genuine - impostor, genuine + impostor, np.float32(1e-5)
        gains = signed**2 / (weight + tiny) + (balance - signed) ** 2 / (1 - weight + tiny)
        # Overlapping windows of one bin say the same thing, so each bin offers its best only.
        gains = gains.max(axis=1)
        return np.where(np.arange(len(gains))[:, None] == gains.argmax(axis=0), gains, -1)

    def from_strip(self, running: Array, edges: Array, bins: Array) -> Array:
        counts: Array = running[:, edges[:, 1], bins] - running[:, edges[:, 0], bins]
        return counts


class WindowChiSquare:
    """The chi-square distance of a window's histograms (Zhang et al. 2004).

    It is counted in steps of 1/256 of the window's area, of which there are at most 512
    (twice that for a folded face).
    """

    bins = 1

    @staticmethod
    def units(areas: Array) -> Array:
        units: Array = -(-areas * TERM_STEPS // 256)
        return units

    def features(self, labels: Array, windows: Array) -> Array:
        return window_histograms(labels, windows, BINS)

    def between(self, features: Array, candidates: Array, pairs: Array) -> Array:
        return window_distances(features, pairs, self.units(window_areas(candidates)))

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        distances = np.empty((len(drawn.pairs), len(edges)), np.uint16)
        for start in range(0, len(distances), _BLOCK_PAIRS):
            images = drawn.pairs[start : start + _BLOCK_PAIRS].ravel()
            histograms = self.from_strip(running[images], edges, np.zeros_like(areas))
            pairs = np.arange(len(images)).reshape(-1, 2)
            distances[start : start + _BLOCK_PAIRS] = window_distances(
                histograms, pairs, self.units(areas)
            )
        levels = int(distances.max()) + 1
        return best_splits(distances, drawn.weights, drawn.genuine, levels).gain[:, None]

    def from_strip(self, running: Array, edges: Array, bins: Array) -> Array:
        return running.take(edges[:, 1], axis=1) - running.take(edges[:, 0], axis=1)
