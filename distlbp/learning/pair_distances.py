"""The two distances that a weak classifier can threshold."""

from typing import Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.histograms import count_labels, window_histograms
from distlbp.kernels.screening import BINS, choose_rungs, count_near
from distlbp.kernels.stump_search import add_answers, best_splits, bin_differences
from distlbp.kernels.window_stumps import TERM_STEPS, window_distances
from distlbp.learning.pairs import WeightedPairs
from distlbp.learning.windows import Pool, window_areas

#: Pairs whose histograms, for every window of a strip, stay in cache.
_BLOCK_PAIRS = 32


class Distance(Protocol):
    #: How many candidates a window gives.
    bins: int

    def features(self, labels: Array, windows: Array) -> Array:
        """uint16 (images, windows, ...), for windows as top, left, height, width and bin."""

    def between(self, pool: Pool, pairs: Array) -> Array:
        """uint16 (candidates, pairs)."""

    def add_answers(
        self, sums: Array, pool: Pool, pairs: Array, thresholds: Array, answers: Array
    ) -> None:
        """Add to each pair's sum the answers (near, far) of a stump on each candidate."""

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        """Each candidate's gain on the drawn pairs, as (windows, bins), in one strip."""

    def from_strip(self, running: Array, left: int, right: int, label: int) -> Array:
        """One candidate's feature in every image, from the running histograms of its strip."""


class BinDifference:
    """The absolute difference of one histogram bin (Liao et al. 2007, equation 5)."""

    bins = BINS

    def features(self, labels: Array, windows: Array) -> Array:
        return count_labels(labels, windows)

    def between(self, pool: Pool, pairs: Array) -> Array:
        return bin_differences(pool.features, pairs)

    def add_answers(
        self, sums: Array, pool: Pool, pairs: Array, thresholds: Array, answers: Array
    ) -> None:
        add_answers(sums, pool.features, pairs, thresholds, answers)

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        # All the pairs that were drawn from a class have one weight.
        shares = drawn.weights[[0, -1]] / drawn.weights.sum()
        rungs = choose_rungs(running, drawn.pairs, edges)
        genuine, impostor = (
            share * count_near(running, drawn.pairs[members], edges, rungs).astype(np.float32)
            for share, members in zip(shares, drawn.classes(), strict=True)
        )
        balance = shares[0] * drawn.genuine * 2 - 1
        signed, weight, tiny = genuine - impostor, genuine + impostor, np.float32(1e-5)
        gains = signed**2 / (weight + tiny) + (balance - signed) ** 2 / (1 - weight + tiny)
        # Overlapping windows of one bin say the same thing, so each bin offers its best only.
        gains = gains.max(axis=1)
        return np.where(np.arange(len(gains))[:, None] == gains.argmax(axis=0), gains, -1)

    def from_strip(self, running: Array, left: int, right: int, label: int) -> Array:
        counts: Array = running[:, right, label] - running[:, left, label]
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

    def between(self, pool: Pool, pairs: Array) -> Array:
        # One window at a time, since its histograms then stay in cache.
        windows = zip(pool.features, self.units(window_areas(pool.candidates)), strict=True)
        return np.stack(
            [window_distances(each[:, None], pairs, unit[None])[:, 0] for each, unit in windows]
        )

    def add_answers(
        self, sums: Array, pool: Pool, pairs: Array, thresholds: Array, answers: Array
    ) -> None:
        for row, (threshold, both) in enumerate(zip(thresholds, answers, strict=True)):
            is_far = self.between(pool.take([row]), pairs)[0] > int(threshold)
            sums += both.astype(np.float32).take(is_far)

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        distances = np.empty((len(drawn.pairs), len(edges)), np.uint16)
        for start in range(0, len(distances), _BLOCK_PAIRS):
            images = running[drawn.pairs[start : start + _BLOCK_PAIRS].ravel()]
            histograms = images.take(edges[:, 1], axis=1) - images.take(edges[:, 0], axis=1)
            pairs = np.arange(len(images)).reshape(-1, 2)
            distances[start : start + _BLOCK_PAIRS] = window_distances(
                histograms, pairs, self.units(areas)
            )
        return best_splits(distances.T, drawn.weights, drawn.genuine).gain[:, None]

    def from_strip(self, running: Array, left: int, right: int, label: int) -> Array:
        histograms: Array = running[:, right] - running[:, left]
        return histograms
