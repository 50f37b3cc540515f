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
#: Few enough for 8-bit counters, and for their differences to stay in cache.
_BLOCK_PAIRS = 96


def running_histograms(labels: Array, images: Array, top: int, height: int, stride: int) -> Array:
    """uint16 (images, cells + 1, 64): each label's count in the strip left of each cell edge.

    The sums may wrap; the difference of two is still right.
    """
    running = np.zeros((len(images), labels.shape[2] // stride + 1, BINS), np.uint16)
    _run_histograms(
        frozen(labels, np.uint8), frozen(images, np.int32), top, height, stride, running
    )
    return running


def count_near(
    labels: Array, pairs: Array, top: int, height: int, stride: int, edges: Array
) -> Array:
    """Count the pairs whose bin difference is at most each threshold of `LADDER`.

    Parameters
    ----------
    labels : uint8 array (images, rows, columns), under 64
    pairs : integer array (pairs, 2)
    edges : integer array (windows, 2), each window's left and right edge in strides

    Returns
    -------
    int32 array (windows, thresholds, 64)
    """
    cells = labels.shape[2] // stride
    counts = with_slack((len(edges), _RUNGS, BINS), np.int32)
    counts[:] = 0
    _count_near(
        frozen(labels, np.uint8),
        frozen(pairs, np.int32),
        top,
        height,
        stride,
        frozen(edges, np.int64),
        with_slack((cells, BINS), np.uint16),
        with_slack((cells + 1, _BLOCK_PAIRS, BINS), np.uint16),
        counts,
    )
    return counts


@inline
def _tally(strip: Array, stride: int, step: Any, cells: Array) -> None:
    # Neighbouring pixels often share a label. Visiting the cells in turn keeps successive
    # increments apart.
    for y in range(len(strip)):
        for phase in range(stride):
            row, x = strip[y], np.uint64(phase)
            for cell in range(len(cells)):
                cells[cell, row[x]] += step
                x += np.uint64(stride)


@kernel
def _run_histograms(
    labels: Array, images: Array, top: int, height: int, stride: int, running: Array
) -> None:
    for index in range(len(images)):
        edges = running[index]
        _tally(labels[images[index], top : top + height], stride, np.uint16(1), edges[1:])
        for at in range(BINS, edges.size, BINS):
            store(edges, at, load(edges, at, BINS) + load(edges, at - BINS, BINS))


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
    labels: Array,
    pairs: Array,
    top: int,
    height: int,
    stride: int,
    edges: Array,
    cells: Array,
    running: Array,
    counts: Array,
) -> None:
    zero, most = splat(np.uint16(0), BINS), splat(np.uint16(255), BINS)
    for start in range(0, len(pairs), _BLOCK_PAIRS):
        block = pairs[start : start + _BLOCK_PAIRS]
        for pair in range(len(block)):
            for at in range(0, cells.size, BINS):
                store(cells, at, zero)
            _tally(labels[block[pair, 0], top : top + height], stride, np.uint16(1), cells)
            _tally(labels[block[pair, 1], top : top + height], stride, np.uint16(0xFFFF), cells)
            passed = zero
            store(running, pair * BINS, passed)
            for cell in range(len(cells)):
                passed = passed + load(cells, cell * BINS, BINS)
                store(running, ((cell + 1) * _BLOCK_PAIRS + pair) * BINS, passed)
        for window in range(len(edges)):
            left, right = edges[window, 0] * _BLOCK_PAIRS, edges[window, 1] * _BLOCK_PAIRS
            a = b = c = d = e = f = g = h = i = j = k = m = splat(np.uint8(0), BINS)
            for pair in range(len(block)):
                gap = load(running, (right + pair) * BINS, BINS) - load(
                    running, (left + pair) * BINS, BINS
                )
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
