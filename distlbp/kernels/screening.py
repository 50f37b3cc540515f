"""Screening all the windows of a strip of rows at once.

The strip is cut into cells, one stride wide. A window's histogram is the difference of two
running sums over cells, so its cost does not depend on its area.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import (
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

BINS = 64
#: Screening tries these multiples of a candidate's mean difference as thresholds. The rounds that
#: follow try every threshold.
_RUNG_FACTORS = (0.45, 0.9, 1.5, 2.4)
RUNGS = len(_RUNG_FACTORS)
#: Differences are compared as signed bytes.
HIGHEST_RUNG = 126
_PILOT_PAIRS = 48
_LANES, _WORDS = REGISTER_BYTES, REGISTER_BYTES // 2
#: Two registers of 16-bit differences become the low and the high bytes of one.
_LANE_OF_BIN = np.arange(BINS).reshape(-1, _WORDS, 2).swapaxes(1, 2).ravel()
#: The differences of a block stay in the first cache, and the counts of a run fit 8 bits.
_BLOCK_PAIRS, _RUN_PAIRS = 10, 250
_RUN_ROWS = 255 // 4
_ONE_HOT = with_slack((BINS, BINS), np.uint8)
_ONE_HOT[:] = np.eye(BINS)


def running_histograms(
    labels: Array, top: int, height: int, stride: int, out: Array | None = None
) -> Array:
    """Count each label in a strip, left of each cell edge.

    Takes uint8 labels (images, rows, columns) under 64, and returns uint16 (images, edges, 64),
    in `out` if that is the result for another strip of these labels. The sums may wrap; the
    difference of two is still right.
    """
    if out is None:
        out = with_slack((len(labels), labels.shape[2] // stride + 1, BINS), np.uint16)
    _run_histograms(frozen(labels, np.uint8), top, height, stride, _ONE_HOT, out)
    return out


def choose_rungs(running: Array, pairs: Array, edges: Array) -> Array:
    """Rising thresholds (windows, `RUNGS`, 64) that suit each bin's differences in these pairs."""
    first, second = np.asarray(pairs)[:: -(-len(pairs) // _PILOT_PAIRS)].T
    gaps = (running[first] - running[second]).view(np.int16).transpose(1, 0, 2)
    left, right = np.transpose(edges)
    means = np.abs(gaps[right] - gaps[left]).mean(axis=1, dtype=np.float32)
    rungs = np.multiply.outer(np.array(_RUNG_FACTORS, np.float32), means).astype(np.int32)
    for rung in range(1, RUNGS):
        np.maximum(rungs[rung], rungs[rung - 1] + 1, out=rungs[rung])
    return np.asarray(np.minimum(rungs, HIGHEST_RUNG).transpose(1, 0, 2))


def count_near(running: Array, pairs: Array, edges: Array, rungs: Array | None = None) -> Array:
    """Count the pairs whose bin difference is at most each threshold.

    Parameters
    ----------
    running : from `running_histograms`
    pairs : integer array (pairs, 2)
    edges : integer array (windows, 2), each window's left and right edge
    rungs : integer array (windows, `RUNGS`, 64), up to `HIGHEST_RUNG`; by default `choose_rungs`

    Returns
    -------
    int32 array (windows, `RUNGS`, 64)
    """
    shape = len(edges), RUNGS, BINS
    limits, tallies, far = (with_slack(shape, kind) for kind in (np.int8, np.uint8, np.int32))
    limits[..., _LANE_OF_BIN] = choose_rungs(running, pairs, edges) if rungs is None else rungs
    tallies[:], far[:] = 0, 0
    gaps = with_slack((_BLOCK_PAIRS, *running.shape[1:]), np.int16)
    pairs, edges = frozen(pairs, np.int32), frozen(edges, np.int64)
    _count_far(running.view(np.int16), pairs, edges, limits, gaps, tallies, far)
    return len(pairs) - far.take(_LANE_OF_BIN, axis=2)


@kernel
def _run_histograms(
    labels: Array, top: int, height: int, stride: int, one_hot: Array, running: Array
) -> None:
    # Adding a label's row of `one_hot` in registers is quicker than a counter in memory.
    rows, columns, edges = labels.shape[1], labels.shape[2], running.shape[1]
    for index in range(labels.shape[0]):
        sums, first = splat(np.uint16(0), BINS), (index * rows + top) * columns
        store(running, index * edges * BINS, sums)
        ahead = first + rows * columns
        for edge in range(1, edges):
            x = (edge - 1) * stride
            while x < edge * stride:
                is_four, y = x + 4 <= edge * stride, 0
                while y < height:
                    counts, stop = splat(np.uint8(0), BINS), min(y + _RUN_ROWS, height)
                    at, end = first + y * columns + x, first + stop * columns + x
                    while is_four and at < end:
                        four = total(reinterpret(load(labels, at, 4), np.uint32))
                        for k in range(4):
                            counts = counts + load(one_hot, (four >> 8 * k & 255) * BINS, BINS)
                        prefetch(labels, ahead)
                        at, ahead = at + columns, ahead + 4
                    while at < end:
                        counts = counts + load(one_hot, total(load(labels, at, 1)) * BINS, BINS)
                        at += columns
                    sums, y = sums + convert(counts, np.uint16), stop
                x += 4 if is_four else 1
            store(running, (index * edges + edge) * BINS, sums)


@inline
def _capped_gap(gaps: Array, left: int, right: int) -> Any:
    gap = load(gaps, right, _WORDS) - load(gaps, left, _WORDS)
    zero, most = splat(np.int16(0), _WORDS), splat(np.int16(HIGHEST_RUNG + 1), _WORDS)
    gap = where(gap >= zero, gap, zero - gap)
    return where(gap >= most, most, gap)


@kernel
def _count_far(
    running: Array,
    pairs: Array,
    edges: Array,
    limits: Array,
    gaps: Array,
    tallies: Array,
    far: Array,
) -> None:
    size, last = running.shape[1] * BINS, pairs.shape[0] - 1
    one, high_byte = splat(np.uint8(1), _LANES), splat(np.int16(256), _WORDS)
    for start in range(0, last + 1, _BLOCK_PAIRS):
        count = min(_BLOCK_PAIRS, last + 1 - start)
        for pair in range(count):
            first, second = pairs[start + pair, 0] * size, pairs[start + pair, 1] * size
            ahead = pairs[min(start + pair + 2, last), 1] * size
            for at in range(0, size, _WORDS):
                both = load(running, first + at, _WORDS) - load(running, second + at, _WORDS)
                store(gaps, pair * size + at, both)
                prefetch(running, ahead + at)
        for window in range(edges.shape[0]):
            for lane in range(0, BINS, _LANES):
                left, right = edges[window, 0] * BINS + lane, edges[window, 1] * BINS + lane
                at = window * RUNGS * BINS + lane
                a, limit_a = load(tallies, at, _LANES), load(limits, at, _LANES)
                b, limit_b = load(tallies, at + 64, _LANES), load(limits, at + 64, _LANES)
                c, limit_c = load(tallies, at + 128, _LANES), load(limits, at + 128, _LANES)
                d, limit_d = load(tallies, at + 192, _LANES), load(limits, at + 192, _LANES)
                for row in range(0, count * size, size):
                    low = _capped_gap(gaps, row + left, row + right)
                    high = _capped_gap(gaps, row + left + _WORDS, row + right + _WORDS)
                    x = reinterpret(low + high * high_byte, np.int8)
                    a, b = where(x <= limit_a, a, a + one), where(x <= limit_b, b, b + one)
                    c, d = where(x <= limit_c, c, c + one), where(x <= limit_d, d, d + one)
                store(tallies, at, a)
                store(tallies, at + 64, b)
                store(tallies, at + 128, c)
                store(tallies, at + 192, d)
        if (start + count) % _RUN_PAIRS == 0 or start + count > last:
            for at in range(0, far.size, _LANES):
                store(far, at, load(far, at, _LANES) + convert(load(tallies, at, _LANES), np.int32))
                store(tallies, at, splat(np.uint8(0), _LANES))
