"""Boosting's weak classifiers, and the search for good ones in one band of windows.

A weak classifier is a stump: it thresholds a distance between two faces in one candidate's window.
Its *gain* is the share of the weighted squared error that it removes. A *screen* estimates the
gains of all candidates in some strips on a sample of pairs, and keeps the best as a *pool*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import padded_empty
from distlbp.kernels.histograms import count_labels, window_histograms
from distlbp.kernels.stump_search import (
    BINS,
    add_answers,
    best_splits,
    bin_differences,
    choose_thresholds,
    count_near,
    running_histograms,
)
from distlbp.kernels.window_stumps import TERM_STEPS, window_distances
from distlbp.learning.row_blocks import ReadableRows, even_bounds, row_blocks
from distlbp.learning.training_pairs import WeightedPairs
from distlbp.learning.windows import Band, window_areas

#: So many pairs' histograms, for every window of a strip, stay in cache.
_BLOCK_PAIRS = 32


@dataclass(frozen=True)
class Pool:
    """Candidates as integers (candidates, 6), and their features (candidates, images, ...)."""

    candidates: Array
    features: Array

    @classmethod
    def joined(cls, pools: Sequence["Pool"]) -> "Pool":
        candidates = np.concatenate([pool.candidates for pool in pools])
        return cls(candidates, np.concatenate([pool.features for pool in pools]))

    def take(self, rows: Array | list[Any]) -> "Pool":
        return Pool(self.candidates[rows], self.features[rows])


class Distance(Protocol):
    """The feature that a candidate takes from a face, and the distance between two of them."""

    #: How many candidates a window gives.
    bins: int

    def features(self, labels: Array, windows: Array) -> Array:
        """uint16 (images, windows, ...), for windows as top, left, height, width and bin."""

    def between(self, pool: Pool, pairs: Array) -> Array:
        """The distances, uint16 (candidates, pairs), for pairs of image numbers (pairs, 2)."""

    def add_answers(
        self, sums: Array, pool: Pool, pairs: Array, thresholds: Array, answers: Array
    ) -> None:
        """Add to each pair's sum the answers (near, far) of a stump on each candidate."""

    def screen(self, running: Array, edges: Array, drawn: WeightedPairs, areas: Array) -> Array:
        """The gain (windows, bins) on the drawn pairs of each candidate in one strip.

        `running` (images, edges, 64) holds the strip's histograms up to each multiple of the
        stride, and `edges` (windows, 2) says between which two each window lies.
        """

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
        rungs = choose_thresholds(running, drawn.pairs, edges)
        genuine, impostor = (
            share * count_near(running, drawn.pairs[members], edges, rungs).astype(np.float32)
            for share, members in zip(shares, drawn.classes(), strict=True)
        )
        balance = shares[0] * drawn.genuine * 2 - 1
        # With Σwy and Σw of the pairs on one side of a threshold, that side gains (Σwy)² / Σw.
        signed = genuine - impostor
        weight = genuine + impostor
        tiny = np.float32(1e-5)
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
        """One step of each window, in the integer units that the kernels add."""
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
        for block in row_blocks(len(distances), _BLOCK_PAIRS):
            images = running[drawn.pairs[block].ravel()]
            histograms = images.take(edges[:, 1], axis=1) - images.take(edges[:, 0], axis=1)
            pairs = np.arange(len(images)).reshape(-1, 2)
            distances[block] = window_distances(histograms, pairs, self.units(areas))
        return best_splits(distances.T, drawn.weights, drawn.genuine).gain[:, None]

    def from_strip(self, running: Array, left: int, right: int, label: int) -> Array:
        histograms: Array = running[:, right] - running[:, left]
        return histograms


@dataclass(frozen=True)
class BandLabels:
    """A band, and its label images of all training views.

    `labels` is uint8 (views, rows, columns), in memory or in files.
    """

    band: Band
    labels: ReadableRows

    @classmethod
    def from_views(cls, views: ReadableRows, band: Band) -> "BandLabels":
        """Code the band's rows of uint8 (faces, views of each, height, width)."""
        faces, copies, _, width = views.shape[:4]
        labels = np.empty((faces * copies, *band.shape(width)), np.uint8)
        for block in row_blocks(faces):
            images = views[block].reshape(-1, *views.shape[2:])
            labels[block.start * copies : block.stop * copies] = band.labelling(images, band.rows)
        return cls(band, labels)

    def __sizeof__(self) -> int:
        """Whatever holds many of these decides by this when memory is full."""
        return self.labels.nbytes if isinstance(self.labels, np.ndarray) else 0

    def screen(self, distance: Distance, drawn: WeightedPairs, strips: Array, kept: int) -> Pool:
        """The `kept` best candidates of each of the given strips, judged on the drawn pairs.

        It takes no more label images into memory than the drawn pairs have members.
        """
        if len(self.labels) <= drawn.pairs.size:
            return self._screen_images(self.labels[:], distance, drawn, strips, kept)
        # Many images are in no drawn pair. They are needed only in the winners' windows.
        images, pairs = np.unique(drawn.pairs, return_inverse=True)
        renumbered = replace(drawn, pairs=pairs)
        winners = self._screen_images(self.labels[images], distance, renumbered, strips, kept)
        return Pool(winners.candidates, self._features(distance, winners.candidates))

    def _screen_images(
        self, labels: Array, distance: Distance, drawn: WeightedPairs, strips: Array, kept: int
    ) -> Pool:
        """`screen` for some label images, to which the pairs' numbers and the features refer."""
        band = self.band
        edges = band.edges
        running = None  # Each strip uses the memory of the one before.
        candidates = []
        features = []
        for strip in strips:
            running = running_histograms(labels, *band.strip_in_band(strip), running)
            areas = band.strips[strip, 1] * band.spans[:, 1]
            gains = distance.screen(running, edges, drawn, areas)
            best = np.argsort(-gains, axis=None, kind="stable")[:kept]
            spans, bins = np.unravel_index(best, gains.shape)
            candidates.append(band.candidates(strip, spans, bins))
            for (left, right), label in zip(edges[spans], bins, strict=True):
                features.append(distance.from_strip(running, left, right, label))
        return Pool(np.concatenate(candidates), np.stack(features))

    def _features(self, distance: Distance, candidates: Array) -> Array:
        """The candidates' features in every image, as in a `Pool`."""
        windows = self.band.in_band(candidates)
        blocks = (_padded(self.labels[block]) for block in row_blocks(len(self.labels)))
        features = [distance.features(labels, windows) for labels in blocks]
        return np.ascontiguousarray(np.concatenate(features).swapaxes(0, 1))

    def search_all(self, distance: Distance, pairs: WeightedPairs) -> tuple[float, Pool]:
        """The highest gain of any candidate on all the pairs, and the first candidate with it."""
        band = self.band
        labels = _padded(self.labels[:])

        def best_in_window(strip: int, span: int) -> tuple[float, Pool]:
            candidates = band.candidates(strip, np.array([span]), np.arange(distance.bins))
            features = distance.features(labels, band.in_band(candidates))
            pool = Pool(candidates, features.swapaxes(0, 1))
            distances = distance.between(pool, pairs.pairs)
            gains = best_splits(distances, pairs.weights, pairs.genuine).gain
            return gains.max(), pool.take([gains.argmax()])

        windows = np.ndindex(len(band.strips), len(band.spans))
        return max((best_in_window(*window) for window in windows), key=lambda found: found[0])


def _padded(labels: Array) -> Array:
    """A copy that a kernel's vector loads may overrun."""
    copy = padded_empty(labels.shape, np.uint8)
    copy[:] = labels
    return copy


def spread_strips(total: int, count: int, screen: int, seed: int) -> Array:
    """The strips of one screen: one from each of `count` equal ranges of the bank's `total`.

    All bands thus have equal work. Successive screens go through each range in bit-reversed order,
    from a random start. They cover it evenly, and two that run together use different halves.
    """
    bounds = even_bounds(total, count)
    count = len(bounds) - 1
    offset = int(f"{screen:032b}"[::-1], 2) / 2**32
    places = (np.random.default_rng([seed, count]).random(count) + offset) % 1
    strips: Array = bounds[:-1] + (places * np.diff(bounds)).astype(np.int64)
    return strips
