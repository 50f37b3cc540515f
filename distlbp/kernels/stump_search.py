"""The inner loops of Gentle AdaBoost over pairs of faces. Genuine pairs always come first.

A candidate is a distance between two faces, such as the difference of one histogram bin in one
window. A stump compares it with a threshold. The search has two levels:

- Screening tries a few thresholds on all the windows of a strip of rows at once. The strip is cut
  into cells, one stride wide. A window's histogram is the difference of two running sums over the
  cells, so its cost does not depend on its area.
- Rounds of boosting try every threshold on the best of the screened candidates.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import ceil_divide, frozen, padded_empty
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.simd import (
    REGISTER_BYTES,
    convert,
    load,
    prefetch,
    reinterpret,
    splat,
    store,
    total,
    where,
)

#: Labels are below this, and histograms are padded to it.
BINS = 64
#: Screening tries these multiples of a candidate's mean difference as thresholds.
_THRESHOLD_FACTORS = (0.45, 0.9, 1.5, 2.4)
SCREEN_THRESHOLDS = len(_THRESHOLD_FACTORS)
#: Screening compares differences as signed bytes.
MAX_SCREEN_THRESHOLD = 126
#: The mean differences are estimated from this many pairs.
_PILOT_PAIRS = 48
_BYTE_LANES = REGISTER_BYTES
_SHORT_LANES = REGISTER_BYTES // 2
#: Two registers of 16-bit differences become the low and the high bytes of one, in this order.
_LANE_OF_BIN = np.arange(BINS).reshape(-1, _SHORT_LANES, 2).swapaxes(1, 2).ravel()
#: The differences of this many pairs stay in the L1 cache.
_BLOCK_PAIRS = 10
# Counts over this many pairs, or over this many rows of four pixels, fit 8 bits.
_RUN_PAIRS = 250
_RUN_ROWS = 255 // 4
_ONE_HOT = padded_empty((BINS, BINS), np.uint8)
_ONE_HOT[:] = np.eye(BINS)

_VOTE_LANES = 16
_PREFETCH_PAIRS = 6
# Votes are summed in fixed point. A vote is at most 2, so `_MAX_VOTES` of them fit 32 bits.
_VOTE_UNIT = 2**22
_MAX_VOTES = 240
#: Successive pairs often have the same distance. With a histogram each, none waits for another.
_COPIES = 4
#: The columns of the kernel's fitted stumps. A chosen stump has its row in place of its gain.
_GAIN, _THRESHOLD, _NEAR, _FAR = range(4)


def running_histograms(
    labels: Array, top: int, height: int, stride: int, out: Array | None = None
) -> Array:
    """Cumulative histograms along a strip: the count of each label left of each cell edge.

    Parameters
    ----------
    labels : uint8 array (images, rows, columns), below `BINS`
    top, height : the rows of the strip
    stride : the width of a cell
    out : the result for another strip of these labels, to be overwritten

    Returns
    -------
    uint16 array (images, edges, `BINS`). The sums may wrap; the difference of two is still right.
    """
    if out is None:
        out = padded_empty((len(labels), labels.shape[2] // stride + 1, BINS), np.uint16)
    _run_histograms(frozen(labels, np.uint8), top, height, stride, _ONE_HOT, out)
    return out


def choose_thresholds(running: Array, pairs: Array, edges: Array) -> Array:
    """Rising thresholds for `count_near`, scaled to each bin's mean difference in these pairs."""
    step = ceil_divide(len(pairs), _PILOT_PAIRS)
    first, second = np.asarray(pairs)[::step].T
    gaps = (running[first] - running[second]).view(np.int16).transpose(1, 0, 2)
    left, right = np.transpose(edges)
    means = np.abs(gaps[right] - gaps[left]).mean(axis=1, dtype=np.float32)
    thresholds = np.multiply.outer(np.array(_THRESHOLD_FACTORS, np.float32), means).astype(np.int32)
    for level in range(1, SCREEN_THRESHOLDS):
        np.maximum(thresholds[level], thresholds[level - 1] + 1, out=thresholds[level])
    return np.asarray(np.minimum(thresholds, MAX_SCREEN_THRESHOLD).transpose(1, 0, 2))


def count_near(
    running: Array, pairs: Array, edges: Array, thresholds: Array | None = None
) -> Array:
    """Count the pairs whose bin difference is at most each threshold.

    Parameters
    ----------
    running : from `running_histograms`
    pairs : integer array (pairs, 2)
    edges : integer array (windows, 2), each window's left and right edge
    thresholds : integer array (windows, `SCREEN_THRESHOLDS`, `BINS`), up to `MAX_SCREEN_THRESHOLD`;
        by default from `choose_thresholds`

    Returns
    -------
    int32 array (windows, `SCREEN_THRESHOLDS`, `BINS`)
    """
    if thresholds is None:
        thresholds = choose_thresholds(running, pairs, edges)
    shape = len(edges), SCREEN_THRESHOLDS, BINS
    limits = padded_empty(shape, np.int8)
    limits[..., _LANE_OF_BIN] = thresholds
    byte_counts = padded_empty(shape, np.uint8)
    byte_counts[:] = 0
    far = padded_empty(shape, np.int32)
    far[:] = 0
    gaps = padded_empty((_BLOCK_PAIRS, *running.shape[1:]), np.int16)
    pairs = frozen(pairs, np.int32)
    edges = frozen(edges, np.int64)
    _count_far(running.view(np.int16), pairs, edges, limits, gaps, byte_counts, far)
    return len(pairs) - far.take(_LANE_OF_BIN, axis=2)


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
    """Fit a stump to each row of uint16 `distances` (candidates, pairs), trying every threshold.

    `weights` has one entry for each pair, and the first `genuine` pairs are genuine.
    """
    splits, _ = _boost(distances, weights, genuine, rounds=0, shrinkage=1.0, looks=0)
    gain, threshold, near, far = splits.T
    return Splits(gain, threshold.astype(np.int64), near, far)


def run_rounds(
    distances: Array, weights: Array, genuine: int, rounds: int, shrinkage: float, looks: int
) -> tuple[Array, Array, Array]:
    """Choose stumps among the rows of uint16 (candidates, pairs), reweighting after each.

    A round changes most gains little. So it refits only the candidate with the best known gain,
    and repeats that until the best one is up to date, or until it has made `looks` refits.

    Returns
    -------
    Each stump's row, its threshold, and its shrunken answers (near, far).
    """
    _, chosen = _boost(distances, weights, genuine, rounds, shrinkage, looks)
    rows = chosen[:, 0].astype(np.int64)
    return rows, chosen[:, _THRESHOLD].astype(np.int64), chosen[:, _NEAR:]


def add_answers(
    sums: Array, counts: Array, pairs: Array, thresholds: Array, answers: Array
) -> None:
    """Add the answers of some stumps to the float32 `sums` (pairs,).

    Parameters
    ----------
    counts : uint16 array (stumps, images), the bin count that each stump looks at
    pairs : integer array (pairs, 2)
    thresholds : integer array (stumps,)
    answers : float array (stumps, 2), for a near and for a far pair
    """
    for start in range(0, len(counts), _MAX_VOTES):
        part = slice(start, start + _MAX_VOTES)
        near, far = answers[part].T
        stumps = len(counts[part])
        padding = (0, -stumps % _VOTE_LANES)
        votes = np.pad(np.rint((near - far) * _VOTE_UNIT), padding).astype(np.int32)
        limits = np.pad(thresholds[part], padding).astype(np.int16)
        by_image = padded_empty((counts.shape[1], len(votes)), np.int16)
        by_image[:, :stumps] = counts[part].T
        _add_votes(sums, by_image, frozen(pairs, np.int32), limits, votes, float(far.sum()))


def draw_by_weight(weights: Array, draws: int, offset: float) -> Array:
    """Systematic resampling: `draws` sorted indices, each drawn in proportion to its weight.

    `offset`, from 0 to 1, places the first draw.
    """
    drawn = np.empty(draws, np.int64)
    _draw(frozen(weights, np.float32), weights.sum(dtype=np.float64) / draws, offset, drawn)
    return drawn


def _boost(
    distances: Array, weights: Array, genuine: int, rounds: int, shrinkage: float, looks: int
) -> tuple[Array, Array]:
    """Each candidate's last fit, float64 (candidates, 4), and the chosen stumps (rounds, 4)."""
    levels = distances.max(axis=1).astype(np.int64) + 1
    splits = np.zeros((len(distances), 4))
    chosen = np.empty((rounds, 4))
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
def _run_histograms(
    labels: Array, top: int, height: int, stride: int, one_hot: Array, running: Array
) -> None:
    """Fill `running`. Adding a label's one-hot vector in registers beats a counter in memory."""
    rows = labels.shape[1]
    columns = labels.shape[2]
    edges = running.shape[1]
    for index in range(labels.shape[0]):
        sums = splat(np.uint16(0), BINS)
        first = (index * rows + top) * columns
        store(running, index * edges * BINS, sums)
        ahead = first + rows * columns  # The same strip of the next image, to prefetch.
        for edge in range(1, edges):
            x = (edge - 1) * stride
            while x < edge * stride:
                # Walk down four columns at once while the cell has that many left.
                is_four = x + 4 <= edge * stride
                y = 0
                while y < height:
                    counts = splat(np.uint8(0), BINS)
                    stop = min(y + _RUN_ROWS, height)
                    at = first + y * columns + x
                    end = first + stop * columns + x
                    while is_four and at < end:
                        # `total` of a single lane just reads it as a number.
                        four = total(reinterpret(load(labels, at, 4), np.uint32))
                        for k in range(4):
                            counts = counts + load(one_hot, ((four >> (8 * k)) & 255) * BINS, BINS)
                        prefetch(labels, ahead)
                        at = at + columns
                        ahead = ahead + 4
                    while at < end:
                        counts = counts + load(one_hot, total(load(labels, at, 1)) * BINS, BINS)
                        at += columns
                    sums = sums + convert(counts, np.uint16)
                    y = stop
                x += 4 if is_four else 1
            store(running, (index * edges + edge) * BINS, sums)


@inline
def _capped_gap(gaps: Array, left: int, right: int) -> Any:
    """A window's absolute bin differences, capped so that they fit signed bytes."""
    gap = load(gaps, right, _SHORT_LANES) - load(gaps, left, _SHORT_LANES)
    zero = splat(np.int16(0), _SHORT_LANES)
    cap = splat(np.int16(MAX_SCREEN_THRESHOLD + 1), _SHORT_LANES)
    gap = where(gap >= zero, gap, zero - gap)
    return where(gap >= cap, cap, gap)


@kernel
def _count_far(
    running: Array,
    pairs: Array,
    edges: Array,
    limits: Array,
    gaps: Array,
    byte_counts: Array,
    far: Array,
) -> None:
    """Add to `far` the number of pairs whose difference exceeds each of the four `limits`.

    `gaps` and the zeroed `byte_counts` are scratch.
    """
    size = running.shape[1] * BINS
    last = pairs.shape[0] - 1
    one = splat(np.uint8(1), _BYTE_LANES)
    high_byte = splat(np.int16(256), _SHORT_LANES)
    for start in range(0, last + 1, _BLOCK_PAIRS):
        count = min(_BLOCK_PAIRS, last + 1 - start)
        # Subtract each pair's running histograms once, for all the windows.
        for pair in range(count):
            first = pairs[start + pair, 0] * size
            second = pairs[start + pair, 1] * size
            ahead = pairs[min(start + pair + 2, last), 1] * size
            for at in range(0, size, _SHORT_LANES):
                of_first = load(running, first + at, _SHORT_LANES)
                of_second = load(running, second + at, _SHORT_LANES)
                store(gaps, pair * size + at, of_first - of_second)
                prefetch(running, ahead + at)
        for window in range(edges.shape[0]):
            for lane in range(0, BINS, _BYTE_LANES):
                left = edges[window, 0] * BINS + lane
                right = edges[window, 1] * BINS + lane
                at = window * SCREEN_THRESHOLDS * BINS + lane
                # One counter for each threshold, kept in registers for the whole block.
                a = load(byte_counts, at, _BYTE_LANES)
                limit_a = load(limits, at, _BYTE_LANES)
                b = load(byte_counts, at + 64, _BYTE_LANES)
                limit_b = load(limits, at + 64, _BYTE_LANES)
                c = load(byte_counts, at + 128, _BYTE_LANES)
                limit_c = load(limits, at + 128, _BYTE_LANES)
                d = load(byte_counts, at + 192, _BYTE_LANES)
                limit_d = load(limits, at + 192, _BYTE_LANES)
                for row in range(0, count * size, size):
                    low = _capped_gap(gaps, row + left, row + right)
                    high = _capped_gap(gaps, row + left + _SHORT_LANES, row + right + _SHORT_LANES)
                    packed = reinterpret(low + high * high_byte, np.int8)
                    a = where(packed <= limit_a, a, a + one)
                    b = where(packed <= limit_b, b, b + one)
                    c = where(packed <= limit_c, c, c + one)
                    d = where(packed <= limit_d, d, d + one)
                store(byte_counts, at, a)
                store(byte_counts, at + 64, b)
                store(byte_counts, at + 128, c)
                store(byte_counts, at + 192, d)
        # Move the 8-bit counters into the totals before they can overflow.
        if (start + count) % _RUN_PAIRS == 0 or start + count > last:
            for at in range(0, far.size, _BYTE_LANES):
                added = convert(load(byte_counts, at, _BYTE_LANES), np.int32)
                store(far, at, load(far, at, _BYTE_LANES) + added)
                store(byte_counts, at, splat(np.uint8(0), _BYTE_LANES))


@kernel
def _subtract(counts: Array, pairs: Array, differences: Array) -> None:
    for row in range(counts.shape[0]):
        for pair in range(pairs.shape[1]):
            first = counts[row, pairs[0, pair]]
            second = counts[row, pairs[1, pair]]
            differences[row, pair] = abs(np.int32(first) - np.int32(second))


@kernel
def _fit_and_choose(
    distances: Array,
    levels: Array,
    weights: Array,
    class_starts: Array,
    shrinkage: float,
    looks: int,
    histograms: Array,
    fitted_in: Array,
    splits: Array,
    chosen: Array,
) -> None:
    """Fit every row once, and then run a round of `run_rounds` for each row of `chosen`.

    Each pass of the loop fits one row, so the fitting code is compiled only once. `levels` is each
    row's largest distance plus 1. Side 0 is the genuine pairs and side 1 the impostors, and
    `class_starts` bounds them. `histograms` (2, levels, `_COPIES`) is zeroed scratch, and
    `fitted_in` records the round in which each row was last fitted.
    """
    rows = distances.shape[0]
    row = 0
    round_number = 0
    fits = 0
    while True:
        # Histogram the pairs' weights by distance. Signed sums count impostors as negative.
        total_signed = total_weight = 0.0
        for side in range(2):
            pair = np.uint64(class_starts[side])
            stop = np.uint64(class_starts[side + 1])
            while pair + np.uint64(_COPIES) <= stop:
                for copy in range(_COPIES):
                    histograms[side, distances[row, pair], copy] += weights[pair]
                    pair += np.uint64(1)
            while pair < stop:
                histograms[side, distances[row, pair], 0] += weights[pair]
                pair += np.uint64(1)
            for level in range(levels[row]):
                mass = 0.0
                for copy in range(_COPIES):
                    mass += histograms[side, level, copy]
                    histograms[side, level, copy] = 0.0
                histograms[side, level, 0] = mass
                total_signed = total_signed + mass * (1 - 2 * side)
                total_weight = total_weight + mass

        # Sweep the threshold upwards. Each answer is the weighted mean of the labels on its side.
        splits[row, _GAIN] = -1.0
        signed = 0.0
        weight = 0.0
        for level in range(levels[row]):
            genuine = histograms[0, level, 0]
            impostor = histograms[1, level, 0]
            histograms[0, level, 0] = histograms[1, level, 0] = 0.0
            if genuine + impostor > 0:
                signed = signed + genuine - impostor
                weight = weight + genuine + impostor
                near = far = signed / weight
                if total_weight - weight > 1e-12 * total_weight:
                    far = min(max((total_signed - signed) / (total_weight - weight), -1.0), 1.0)
                gain = (near * signed + far * (total_signed - signed)) / total_weight
                if gain > splits[row, _GAIN]:
                    splits[row, _GAIN] = gain
                    splits[row, _THRESHOLD] = level
                    splits[row, _NEAR] = near
                    splits[row, _FAR] = far
        fitted_in[row] = round_number
        fits += 1

        if round_number == 0 and fits < rows:
            row += 1
            continue
        if chosen.shape[0] == 0:
            return

        # Find the best gain of all, and the best that was fitted with the current weights.
        best = fresh = row
        for other in range(rows - 1, -1, -1):
            if splits[other, _GAIN] >= splits[best, _GAIN]:
                best = other
            if fitted_in[other] == round_number and splits[other, _GAIN] >= splits[fresh, _GAIN]:
                fresh = other
        if splits[best, _GAIN] > splits[fresh, _GAIN] and fits < looks:
            row = best
            continue

        # Choose that stump, and reweight the pairs by its answers.
        row = fresh
        threshold = np.uint16(splits[row, _THRESHOLD])
        near = shrinkage * splits[row, _NEAR]
        far = shrinkage * splits[row, _FAR]
        chosen[round_number, 0] = row
        chosen[round_number, _THRESHOLD] = threshold
        chosen[round_number, _NEAR] = near
        chosen[round_number, _FAR] = far
        round_number += 1
        fits = 0
        if round_number == chosen.shape[0]:
            return
        for side in range(2):
            sign = 2 * side - 1
            scale = 1 / total_weight  # Renormalise, or the weights would underflow.
            if_near = scale * math.exp(sign * near)
            if_far = scale * math.exp(sign * far)
            for index in range(class_starts[side], class_starts[side + 1]):
                at = np.uint64(index)
                weights[at] *= if_near if distances[row, at] <= threshold else if_far


@kernel
def _add_votes(
    sums: Array, counts: Array, pairs: Array, limits: Array, votes: Array, base: float
) -> None:
    """Add `base`, and the votes of the stumps that find a pair near. Each lane is one stump."""
    width = counts.shape[1]
    no_votes = splat(np.int32(0), _VOTE_LANES)
    zero = splat(np.int16(0), _VOTE_LANES)
    for pair in range(sums.shape[0]):
        first = pairs[pair, 0] * width
        second = pairs[pair, 1] * width
        voted = no_votes
        ahead = pairs[min(pair + _PREFETCH_PAIRS, sums.shape[0] - 1), 1] * width
        for k in range(0, width, _VOTE_LANES):
            prefetch(counts, ahead + k)
            gap = load(counts, first + k, _VOTE_LANES) - load(counts, second + k, _VOTE_LANES)
            near = where(gap >= zero, gap, zero - gap) <= load(limits, k, _VOTE_LANES)
            voted = voted + where(near, load(votes, k, _VOTE_LANES), no_votes)
        sums[pair] += base + total(voted) * (1 / _VOTE_UNIT)


@kernel
def _draw(weights: Array, step: float, offset: float, drawn: Array) -> None:
    index = 0
    cumulative = np.float64(weights[0])
    last = weights.shape[0] - 1
    for count in range(drawn.shape[0]):
        # Rounding may leave the very last draw beyond the total.
        while cumulative <= (count + offset) * step and index < last:
            index += 1
            cumulative += weights[index]
        drawn[count] = index
