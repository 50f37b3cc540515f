"""Screening all the windows of a strip of rows at once.

The strip is cut into cells, one stride wide. A window's histogram is the difference of two
running sums over cells, so its cost does not depend on its area.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import convert, load, reinterpret, splat, store, where

BINS = 64
#: The thresholds that screening tries. The rounds that follow try every one.
LADDER = (0, 1, 2, 3, 5, 7, 10, 14, 20, 28, 40, 60)
_RUNGS = len(LADDER)
_LADDER = np.array(LADDER, np.uint8)
#: Few enough for 8-bit counters, and odd, so that the edges' rows do not share cache sets.
_BLOCK_PAIRS = 249


def running_histograms(labels: Array, top: int, height: int, stride: int) -> Array:
    """Count each label in a strip, left of each cell edge.

    Takes uint8 labels (images, rows, columns) under 64, and returns uint16 (images, edges, 64).
    The sums may wrap; the difference of two is still right.
    """
    running = with_slack((len(labels), labels.shape[2] // stride + 1, BINS), np.uint16)
    cells = np.arange(stride * (running.shape[1] - 1)) // stride
    starts = ((cells + 1) * BINS).astype(np.uint32)
    _run_histograms(frozen(labels, np.uint8), top, height, starts, running)
    return running


def count_near(running: Array, pairs: Array, edges: Array) -> Array:
    """Count the pairs whose bin difference is at most each threshold of `LADDER`.

    Parameters
    ----------
    running : from `running_histograms`
    pairs : integer array (pairs, 2)
    edges : integer array (windows, 2), each window's left and right edge

    Returns
    -------
    int32 array (windows, thresholds, 64)
    """
    counts = with_slack((len(edges), _RUNGS, BINS), np.int32)
    counts[:] = 0
    differences = with_slack((running.shape[1], _BLOCK_PAIRS, BINS), np.uint16)
    _count_near(running, frozen(pairs, np.int32), frozen(edges, np.int64), differences, counts)
    return counts


@kernel
def _run_histograms(labels: Array, top: int, height: int, starts: Array, running: Array) -> None:
    size, flat = running.shape[1] * BINS, running.reshape(-1)
    # Neighbouring pixels often share a label. Two images at a time keep their increments apart.
    spare = np.empty(size, np.uint16)
    for index in range(0, len(labels), 2):
        other = min(index + 1, len(labels) - 1)
        first = flat[index * size : (index + 1) * size]
        second = flat[other * size : (other + 1) * size] if other > index else spare
        for at in range(0, size, BINS):
            store(first, at, splat(np.uint16(0), BINS))
            store(second, at, splat(np.uint16(0), BINS))
        for y in range(top, top + height):
            row, other_row = labels[index, y], labels[other, y]
            for x in range(len(starts)):
                start = starts[x]
                first[start + row[x]] += 1
                second[start + other_row[x]] += 1
        for at in range(BINS, size, BINS):
            store(first, at, load(first, at, BINS) + load(first, at - BINS, BINS))
            store(second, at, load(second, at, BINS) + load(second, at - BINS, BINS))


@inline
def _rung(counter: Any, difference: Any, rung: int) -> Any:
    near = difference <= splat(_LADDER[rung], BINS)
    return where(near, counter + splat(np.uint8(1), BINS), counter)


@inline
def _flush(counts: Array, at: int, first: Any, second: Any, third: Any, fourth: Any) -> None:
    for counter in (first, second, third, fourth):
        store(counts, at, load(counts, at, BINS) + convert(counter, np.int32))
        at += BINS


@kernel
def _count_near(
    running: Array, pairs: Array, edges: Array, differences: Array, counts: Array
) -> None:
    zero, most = splat(np.uint16(0), BINS), splat(np.uint16(255), BINS)
    size = running.shape[1] * BINS
    for start in range(0, len(pairs), _BLOCK_PAIRS):
        block = pairs[start : start + _BLOCK_PAIRS]
        for pair in range(len(block)):
            first, second = block[pair, 0] * size, block[pair, 1] * size
            for at in range(0, size, BINS):
                gap = load(running, first + at, BINS) - load(running, second + at, BINS)
                store(differences, at * _BLOCK_PAIRS + pair * BINS, gap)
        for window in range(len(edges)):
            left, right = edges[window, 0] * _BLOCK_PAIRS, edges[window, 1] * _BLOCK_PAIRS
            a = b = c = d = e = f = g = h = i = j = k = m = splat(np.uint8(0), BINS)
            for pair in range(len(block)):
                at_right = load(differences, (right + pair) * BINS, BINS)
                gap = at_right - load(differences, (left + pair) * BINS, BINS)
                gap = where(
                    reinterpret(gap, np.int16) >= reinterpret(zero, np.int16), gap, zero - gap
                )
                x = convert(where(gap <= most, gap, most), np.uint8)
                a, b, c, d = _rung(a, x, 0), _rung(b, x, 1), _rung(c, x, 2), _rung(d, x, 3)
                e, f, g, h = _rung(e, x, 4), _rung(f, x, 5), _rung(g, x, 6), _rung(h, x, 7)
                i, j, k, m = _rung(i, x, 8), _rung(j, x, 9), _rung(k, x, 10), _rung(m, x, 11)
            _flush(counts, window * _RUNGS * BINS, a, b, c, d)
            _flush(counts, (window * _RUNGS + 4) * BINS, e, f, g, h)
            _flush(counts, (window * _RUNGS + 8) * BINS, i, j, k, m)
