"""The two distances that a weak classifier can threshold."""

from typing import Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.histograms import count_labels, window_histograms
from distlbp.kernels.screening import BINS, count_near, running_histograms
from distlbp.kernels.stump_search import best_splits, bin_differences
from distlbp.kernels.window_stumps import TERM_STEPS, window_distances
from distlbp.learning.pairs import WeightedPairs
from distlbp.learning.windows import HEIGHT, WIDTH, Band


class Distance(Protocol):
    #: How many candidates a window gives.
    bins: int

    def features(self, labels: Array, windows: Array) -> Array:
        """uint16 (images, windows, ...), for windows as top, left, height, width and bin."""

    def between(self, features: Array, candidates: Array, pairs: Array) -> Array:
        """uint16 (pairs, candidates), with slack."""

    def screen(
        self, labels: Array, band: Band, strip: int, drawn: WeightedPairs
    ) -> tuple[Array, Array]:
        """Promising and unlike candidates of one strip, with their gains on the drawn pairs."""


class BinDifference:
    """The absolute difference of one histogram bin (Liao et al. 2007, equation 5)."""

    bins = BINS

    def features(self, labels: Array, windows: Array) -> Array:
        return count_labels(labels, windows)

    def between(self, features: Array, candidates: Array, pairs: Array) -> Array:
        return bin_differences(features, pairs)

    def screen(
        self, labels: Array, band: Band, strip: int, drawn: WeightedPairs
    ) -> tuple[Array, Array]:
        top, height = band.strips[strip]
        # All the pairs that were drawn from a class have one weight.
        genuine, impostor = (
            np.float32(drawn.weights[members][0] / drawn.weights.sum())
            * count_near(
                labels, drawn.pairs[members], top - band.rows.start, height, band.stride, band.edges
            ).astype(np.float32)
            for members in drawn.classes()
        )
        balance = np.float32(2 * drawn.weights[: drawn.genuine].sum() / drawn.weights.sum() - 1)
        signed, weight, tiny = genuine - impostor, genuine + impostor, np.float32(1e-5)
        gains = (signed**2 / (weight + tiny) + (balance - signed) ** 2 / (1 - weight + tiny)).max(1)
        # Overlapping windows of one bin say the same thing, so each bin offers its best only.
        return band.candidates(strip, gains.argmax(axis=0), np.arange(BINS)), gains.max(axis=0)


class WindowChiSquare:
    """The chi-square distance of a window's histograms (Zhang et al. 2004).

    It is counted in steps of 1/256 of the window's area, of which there are at most 512.
    """

    bins = 1

    @staticmethod
    def units(candidates: Array) -> Array:
        areas: Array = candidates[:, HEIGHT] * candidates[:, WIDTH]
        return -(-areas * TERM_STEPS // 256)

    def features(self, labels: Array, windows: Array) -> Array:
        return window_histograms(labels, windows, BINS)

    def between(self, features: Array, candidates: Array, pairs: Array) -> Array:
        return window_distances(features, pairs, self.units(candidates))

    def screen(
        self, labels: Array, band: Band, strip: int, drawn: WeightedPairs
    ) -> tuple[Array, Array]:
        top, height = band.strips[strip]
        candidates = band.candidates(strip, np.arange(len(band.spans)), 0)
        left, right = band.edges.T
        distances = np.empty((len(drawn.pairs), len(candidates)), np.uint16)
        for start in range(0, len(distances), _BLOCK_PAIRS):
            images = drawn.pairs[start : start + _BLOCK_PAIRS].ravel()
            running = running_histograms(labels, images, top - band.rows.start, height, band.stride)
            distances[start : start + _BLOCK_PAIRS] = self.between(
                running[:, right] - running[:, left],
                candidates,
                np.arange(len(images)).reshape(-1, 2),
            )
        gains = best_splits(distances, drawn.weights, drawn.genuine, int(distances.max()) + 1).gain
        return candidates, gains


_BLOCK_PAIRS = 32
