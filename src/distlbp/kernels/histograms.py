"""Histograms of codes: over whole images, a grid of regions, or given windows."""

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import convert, load, splat, total, where

#: The most pixels in a region or window. Half of 16 bits, so that differences fit as well.
MOST_COUNT = 2**15 - 1
_LANES = 32
_LANE_NUMBERS = np.arange(_LANES, dtype=np.uint16)


def check_window_area(height: int, width: int) -> None:
    if height * width > MOST_COUNT:
        raise DistlbpError(
            f"A window of {height}×{width} pixels is too large for 16-bit counts "
            f"(at most {MOST_COUNT:,} pixels). Use smaller windows or more regions."
        )


def code_counts(codes: Array) -> Array:
    """How often each code occurs in each of a uint8 stack's images, as int64 (images, 256)."""
    counts = np.zeros((len(codes), 4, 256), np.int32)
    _count_codes(frozen(codes, np.uint8).reshape(len(codes), -1), counts)
    return np.asarray(counts.sum(axis=1, dtype=np.int64))


def relabel(codes: Array, table: Array) -> Array:
    """``table[codes]`` for uint8 arrays, in an array that `count_labels` may read."""
    labels = with_slack(codes.shape, np.uint8)
    _look_up(frozen(codes, np.uint8).reshape(-1), frozen(table, np.uint8), labels.reshape(-1))
    return labels


def region_histograms(codes: Array, grid: tuple[int, int], table: Array) -> Array:
    """Count ``table[code]`` in each region of a grid that covers every coded pixel.

    Parameters
    ----------
    codes : uint8 array (images, height, width)
    grid : regions down and across; their sides differ by at most a pixel
    table : uint8 array (256,), the bin of each code

    Returns
    -------
    uint16 array (images, grid[0], grid[1], bins)
    """
    count, height, width = codes.shape
    if not (1 <= grid[0] <= height and 1 <= grid[1] <= width):
        raise DistlbpError(
            f"A grid of {grid[0]}×{grid[1]} regions does not fit {height}×{width} coded pixels."
        )
    check_window_area(-(-height // grid[0]), -(-width // grid[1]))
    bins = int(table.max()) + 1
    row_starts = np.arange(height) * grid[0] // height * grid[1] * bins
    column_starts = np.arange(width) * grid[1] // width * bins
    histograms = np.zeros((count, grid[0] * grid[1] * bins), np.uint16)
    _count_regions(
        frozen(codes, np.uint8),
        frozen(table, np.uint8),
        row_starts,
        column_starts.astype(np.uint32),
        histograms,
    )
    return histograms.reshape(count, *grid, bins)


def count_labels(labels: Array, windows: Array) -> Array:
    """Count one label in each window, without the rest of its histogram.

    Parameters
    ----------
    labels : uint8 array (images, height, width), from `relabel`
    windows : integer array (windows, 5): top, left, height, width, label

    Returns
    -------
    uint16 array (images, windows)
    """
    counts = np.empty((len(labels), len(windows)), np.uint16)
    _count_labels(frozen(labels, np.uint8), _inside(labels, windows), counts)
    return counts


def window_histograms(labels: Array, windows: Array, bins: int) -> Array:
    """Whole histograms, uint16 (images, windows, bins), of windows (top, left, height, width)."""
    histograms = np.zeros((len(labels), len(windows), bins), np.uint16)
    _count_windows(frozen(labels, np.uint8), _inside(labels, windows), histograms)
    return histograms


def _inside(labels: Array, windows: Array) -> Array:
    corners, sides = windows[:, :2], windows[:, 2:4]
    if (corners < 0).any() or (corners + sides > labels.shape[1:]).any():
        raise DistlbpError(f"A window lies outside the {labels.shape[1:]} coded pixels.")
    return frozen(windows, np.int64)


@kernel
def _count_codes(codes: Array, counts: Array) -> None:
    # Neighbours often share a code; separate counters keep their increments independent.
    for index in range(len(codes)):
        image, counters = codes[index], counts[index]
        for position in range(len(image)):
            counters[position & 3, image[position]] += 1


@kernel
def _look_up(codes: Array, table: Array, labels: Array) -> None:
    for position in range(len(codes)):
        labels[position] = table[codes[position]]


@kernel
def _count_regions(
    codes: Array, table: Array, row_starts: Array, column_starts: Array, histograms: Array
) -> None:
    for index in range(len(codes)):
        for y in range(codes.shape[1]):
            row, regions = codes[index, y], histograms[index, row_starts[y] :]
            for x in range(len(row)):
                regions[column_starts[x] + table[row[x]]] += 1


@kernel
def _count_labels(labels: Array, windows: Array, counts: Array) -> None:
    count, rows, columns = labels.shape
    zero, one = splat(np.uint16(0), _LANES), splat(np.uint16(1), _LANES)
    lane_numbers = load(_LANE_NUMBERS, 0, _LANES)
    for index in range(count):
        for window in range(len(windows)):
            top, left = windows[window, 0], windows[window, 1]
            height, width = windows[window, 2], windows[window, 3]
            wanted = splat(np.uint16(windows[window, 4]), _LANES)
            found = zero
            for x in range(0, width, _LANES):
                start, hits = (index * rows + top) * columns + left + x, zero
                for y in range(height):
                    row = convert(load(labels, start + y * columns, _LANES), np.uint16)
                    hits = where(row == wanted, hits + one, hits)
                outside = lane_numbers >= splat(np.uint16(width - x), _LANES)
                found = found + where(outside, zero, hits)
            counts[index, window] = total(found)


@kernel
def _count_windows(labels: Array, windows: Array, histograms: Array) -> None:
    for index in range(len(labels)):
        for window in range(len(windows)):
            top, left = windows[window, 0], windows[window, 1]
            histogram = histograms[index, window]
            for y in range(top, top + windows[window, 2]):
                row = labels[index, y, left : left + windows[window, 3]]
                for x in range(len(row)):
                    histogram[row[x]] += 1
