"""The inner loops of Gentle AdaBoost over pairs. Genuine pairs always come first."""

from typing import NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import load, splat, store, total, where

_LANES = 32
_VOTE_UNIT = 2**24


class Splits(NamedTuple):
    """The best weighted least-squares stump of each candidate.

    It answers `near` where the distance is at most `threshold`, and `far` elsewhere. `gain` is
    the weighted squared error that it removes.
    """

    gain: Array
    threshold: Array
    near: Array
    far: Array


def bin_differences(counts: Array, pairs: Array) -> Array:
    """``|a - b|`` as uint16 (pairs, candidates), from uint16 counts (images, candidates)."""
    differences = with_slack((len(pairs), counts.shape[1]), np.uint16)
    _subtract_rows(frozen(counts, np.uint16), frozen(pairs, np.int32), differences)
    return differences


def best_splits(distances: Array, weights: Array, genuine: int, levels: int) -> Splits:
    """Try every threshold of every column of uint16 (pairs, candidates), all under `levels`."""
    histograms = np.zeros((2, distances.shape[1], levels))
    distances = frozen(distances, np.uint16)
    _add_weights(distances[:genuine], weights[:genuine], histograms[0])
    _add_weights(distances[genuine:], weights[genuine:], histograms[1])
    splits = np.zeros((4, distances.shape[1]))
    _scan_thresholds(histograms, splits)
    return Splits(splits[0], splits[1].astype(np.int64), splits[2], splits[3])


def reweight(
    weights: Array, distances: Array, column: int, genuine: int, threshold: int, answers: Array
) -> None:
    """Multiply each weight by ``exp(-label * answer)``, for the answers (near, far)."""
    distances = frozen(distances, np.uint16)
    _scale_weights(weights[:genuine], distances[:genuine], column, threshold, np.exp(-answers))
    _scale_weights(weights[genuine:], distances[genuine:], column, threshold, np.exp(answers))


def add_answers(sums: Array, distances: Array, thresholds: Array, near: Array, far: Array) -> None:
    """Add one stump for each column of `distances`, which needs slack, to float32 `sums`."""
    padding = (0, -len(thresholds) % _LANES)
    votes = np.pad(np.rint((near - far) * _VOTE_UNIT), padding).astype(np.int32)
    limits = np.pad(thresholds, padding).astype(np.uint16)
    _add_votes(sums, frozen(distances, np.uint16), limits, votes, float(far.sum()))


def draw_by_weight(weights: Array, draws: int, offset: float) -> Array:
    """Systematic resampling: sorted indices, each as often as its share of the weight asks."""
    drawn = np.empty(draws, np.int64)
    _draw(weights, weights.sum(dtype=np.float64) / draws, offset, drawn)
    return drawn


@kernel
def _subtract_rows(counts: Array, pairs: Array, differences: Array) -> None:
    width = counts.shape[1]
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0] * width, pairs[pair, 1] * width
        if max(first, second) + width + _LANES > counts.size:  # No slack after the last rows.
            for k in range(width):
                gap = np.int32(counts[pairs[pair, 0], k]) - np.int32(counts[pairs[pair, 1], k])
                differences[pair, k] = abs(gap)
            continue
        for k in range(0, width, _LANES):
            a, b = load(counts, first + k, _LANES), load(counts, second + k, _LANES)
            store(differences, pair * width + k, where(a >= b, a - b, b - a))


@kernel
def _add_weights(distances: Array, weights: Array, histograms: Array) -> None:
    # Successive additions go to different candidates' histograms, so none waits for another.
    for pair in range(len(distances)):
        row, weight = distances[pair], weights[pair]
        for candidate in range(len(row)):
            histograms[candidate, row[candidate]] += weight


@kernel
def _scan_thresholds(histograms: Array, splits: Array) -> None:
    for candidate in range(histograms.shape[1]):
        genuine, impostor = histograms[0, candidate], histograms[1, candidate]
        all_signed = all_weight = signed = weight = 0.0
        for level in range(len(genuine)):
            all_signed += genuine[level] - impostor[level]
            all_weight += genuine[level] + impostor[level]
        for level in range(len(genuine)):
            if genuine[level] + impostor[level] == 0:
                continue
            signed += genuine[level] - impostor[level]
            weight += genuine[level] + impostor[level]
            near = signed / weight
            far = (all_signed - signed) / (all_weight - weight) if weight < all_weight else near
            gain = near * signed + far * (all_signed - signed)
            if gain > splits[0, candidate]:
                splits[0, candidate], splits[1, candidate] = gain, level
                splits[2, candidate], splits[3, candidate] = near, min(max(far, -1.0), 1.0)


@kernel
def _scale_weights(
    weights: Array, distances: Array, column: int, threshold: int, factors: Array
) -> None:
    for pair in range(len(weights)):
        weights[pair] *= factors[np.uint8(distances[pair, column] > threshold)]


@kernel
def _add_votes(sums: Array, distances: Array, limits: Array, votes: Array, base: float) -> None:
    width, none = distances.shape[1], splat(np.int32(0), _LANES)
    for pair in range(len(sums)):
        voted = 0
        for k in range(0, width, _LANES):
            near = load(distances, pair * width + k, _LANES) <= load(limits, k, _LANES)
            voted += total(where(near, load(votes, k, _LANES), none))
        sums[pair] += base + voted / _VOTE_UNIT


@kernel
def _draw(weights: Array, step: float, offset: float, drawn: Array) -> None:
    count, passed = 0, 0.0
    for index in range(len(weights)):
        passed += weights[index]
        while count < len(drawn) and passed > (count + offset) * step:
            drawn[count] = index
            count += 1
    for leftover in range(count, len(drawn)):  # Rounding may leave the very last draw.
        drawn[leftover] = len(weights) - 1
