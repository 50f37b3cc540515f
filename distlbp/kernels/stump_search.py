"""The inner loops of Gentle AdaBoost over pairs. Genuine pairs always come first."""

import math
from typing import NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import load, prefetch, splat, total, where

_LANES, _PAIRS_AHEAD = 16, 6
#: A vote is at most 2, so those of a lane group add up within 32 bits.
_VOTE_UNIT, _MOST_VOTES = 2**22, 240
#: Successive pairs often have one distance. In histograms of their own, none waits for another.
_COPIES = 4


class Splits(NamedTuple):
    """The best weighted least-squares stump of each candidate.

    It answers `near` where the distance is at most `threshold`, and `far` elsewhere. `gain` is
    the share of the weighted squared error that it removes.
    """

    gain: Array
    threshold: Array
    near: Array
    far: Array


def bin_differences(counts: Array, pairs: Array) -> Array:
    """``|a - b|`` as uint16 (candidates, pairs), from uint16 counts (candidates, images)."""
    differences = np.empty((len(counts), len(pairs)), np.uint16)
    _subtract(frozen(counts, np.uint16), frozen(np.transpose(pairs), np.uint32), differences)
    return differences


def best_splits(distances: Array, weights: Array, genuine: int) -> Splits:
    """Try every threshold of every row of uint16 (candidates, pairs)."""
    gain, threshold, near, far = _boost(distances, weights, genuine, 0, 1.0, 0)[0].T
    return Splits(gain, threshold.astype(np.int64), near, far)


def run_rounds(
    distances: Array, weights: Array, genuine: int, rounds: int, shrinkage: float, looks: int
) -> tuple[Array, Array, Array]:
    """Choose stumps among the rows of uint16 (candidates, pairs), reweighting after each.

    A round changes most gains little. So it refits only the candidate with the best known gain,
    again and again until that one is up to date, or until it has refitted `looks` of them.

    Returns
    -------
    Each stump's row, its threshold, and its shrunken answers (near, far).
    """
    chosen = _boost(distances, weights, genuine, rounds, shrinkage, looks)[1]
    return chosen[:, 0].astype(np.int64), chosen[:, 1].astype(np.int64), chosen[:, 2:]


def add_answers(
    sums: Array, counts: Array, pairs: Array, thresholds: Array, answers: Array
) -> None:
    """Add to float32 `sums` the answers (near, far) of a stump for each row of `counts`."""
    for start in range(0, len(counts), _MOST_VOTES):
        part = slice(start, start + _MOST_VOTES)
        (near, far), stumps = answers[part].T, len(counts[part])
        padding = (0, -stumps % _LANES)
        votes = np.pad(np.rint((near - far) * _VOTE_UNIT), padding).astype(np.int32)
        limits = np.pad(thresholds[part], padding).astype(np.int16)
        by_image = with_slack((counts.shape[1], len(votes)), np.int16)
        by_image[:, :stumps] = counts[part].T
        _add_votes(sums, by_image, frozen(pairs, np.int32), limits, votes, float(far.sum()))


def draw_by_weight(weights: Array, draws: int, offset: float) -> Array:
    """Systematic resampling: sorted indices, each as often as its share of the weight asks."""
    drawn = np.empty(draws, np.int64)
    _draw(frozen(weights, np.float32), weights.sum(dtype=np.float64) / draws, offset, drawn)
    return drawn


def _boost(
    distances: Array, weights: Array, genuine: int, rounds: int, shrinkage: float, looks: int
) -> tuple[Array, Array]:
    levels = distances.max(axis=1).astype(np.int64) + 1
    splits, chosen = np.zeros((len(distances), 4)), np.empty((rounds, 4))
    _fit_and_choose(
        frozen(distances, np.uint16),
        levels,
        weights.astype(np.float64),
        np.array([0, genuine, len(weights)]),
        float(shrinkage),
        looks,
        np.zeros((2, levels.max(), _COPIES)),
        np.zeros(len(distances), np.int64),
        splits,
        chosen,
    )
    return splits, chosen


@kernel
def _subtract(counts: Array, pairs: Array, differences: Array) -> None:
    for row in range(counts.shape[0]):
        for pair in range(pairs.shape[1]):
            first, second = counts[row, pairs[0, pair]], counts[row, pairs[1, pair]]
            differences[row, pair] = abs(np.int32(first) - np.int32(second))


@kernel
def _fit_and_choose(
    distances: Array,
    levels: Array,
    weights: Array,
    classes: Array,
    shrinkage: float,
    looks: int,
    histograms: Array,
    fitted_in: Array,
    splits: Array,
    chosen: Array,
) -> None:
    """Each pass fits one row: all in turn at first, and then as `run_rounds` says."""
    rows, row, turn, looked = distances.shape[0], 0, 0, 0
    while True:
        all_signed = all_weight = 0.0
        for kind in range(2):
            pair, stop = np.uint64(classes[kind]), np.uint64(classes[kind + 1])
            while pair + np.uint64(_COPIES) <= stop:
                for copy in range(_COPIES):
                    histograms[kind, distances[row, pair], copy] += weights[pair]
                    pair += np.uint64(1)
            while pair < stop:
                histograms[kind, distances[row, pair], 0] += weights[pair]
                pair += np.uint64(1)
            for level in range(levels[row]):
                mass = 0.0
                for copy in range(_COPIES):
                    mass += histograms[kind, level, copy]
                    histograms[kind, level, copy] = 0.0
                histograms[kind, level, 0] = mass
                all_signed, all_weight = all_signed + mass * (1 - 2 * kind), all_weight + mass
        splits[row, 0], signed, weight = -1.0, 0.0, 0.0
        for level in range(levels[row]):
            genuine, impostor = histograms[0, level, 0], histograms[1, level, 0]
            histograms[0, level, 0] = histograms[1, level, 0] = 0.0
            if genuine + impostor > 0:
                signed, weight = signed + genuine - impostor, weight + genuine + impostor
                near = far = signed / weight
                if all_weight - weight > 1e-12 * all_weight:
                    far = min(max((all_signed - signed) / (all_weight - weight), -1.0), 1.0)
                gain = (near * signed + far * (all_signed - signed)) / all_weight
                if gain > splits[row, 0]:
                    splits[row, 0], splits[row, 1] = gain, level
                    splits[row, 2], splits[row, 3] = near, far
        fitted_in[row], looked = turn, looked + 1

        if turn == 0 and looked < rows:
            row += 1
            continue
        if chosen.shape[0] == 0:
            return
        best = fresh = row
        for other in range(rows - 1, -1, -1):
            if splits[other, 0] >= splits[best, 0]:
                best = other
            if fitted_in[other] == turn and splits[other, 0] >= splits[fresh, 0]:
                fresh = other
        if splits[best, 0] > splits[fresh, 0] and looked < looks:
            row = best
            continue

        row, threshold = fresh, np.uint16(splits[fresh, 1])
        near, far = shrinkage * splits[row, 2], shrinkage * splits[row, 3]
        chosen[turn, 0], chosen[turn, 1] = row, threshold
        chosen[turn, 2], chosen[turn, 3] = near, far
        turn, looked = turn + 1, 0
        if turn == chosen.shape[0]:
            return
        for kind in range(2):
            sign, scale = 2 * kind - 1, 1 / all_weight  # Or the weights would underflow.
            if_near, if_far = scale * math.exp(sign * near), scale * math.exp(sign * far)
            for index in range(classes[kind], classes[kind + 1]):
                at = np.uint64(index)
                weights[at] *= if_near if distances[row, at] <= threshold else if_far


@kernel
def _add_votes(
    sums: Array, counts: Array, pairs: Array, limits: Array, votes: Array, base: float
) -> None:
    width, none, zero = counts.shape[1], splat(np.int32(0), _LANES), splat(np.int16(0), _LANES)
    for pair in range(sums.shape[0]):
        first, second, voted = pairs[pair, 0] * width, pairs[pair, 1] * width, none
        ahead = pairs[min(pair + _PAIRS_AHEAD, sums.shape[0] - 1), 1] * width
        for k in range(0, width, _LANES):
            prefetch(counts, ahead + k)
            gap = load(counts, first + k, _LANES) - load(counts, second + k, _LANES)
            near = where(gap >= zero, gap, zero - gap) <= load(limits, k, _LANES)
            voted = voted + where(near, load(votes, k, _LANES), none)
        sums[pair] += base + total(voted) * (1 / _VOTE_UNIT)


@kernel
def _draw(weights: Array, step: float, offset: float, drawn: Array) -> None:
    index, passed, last = 0, np.float64(weights[0]), weights.shape[0] - 1
    for count in range(drawn.shape[0]):
        # Rounding may leave the very last draw beyond the total.
        while passed <= (count + offset) * step and index < last:
            index += 1
            passed += weights[index]
        drawn[count] = index
