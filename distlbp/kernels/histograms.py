"""Histograms of codes: over whole images, a grid of regions, given windows, or moving patches.

A *code* is the pattern at a pixel. A lookup table maps it to its *label*: its histogram bin.
"""

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import ceil_divide, frozen, padded_empty
from distlbp.kernels.jit import kernel
from distlbp.kernels.simd import convert, item, load, put, splat, total, where

#: The most pixels in a region or window, so that a difference of two counts fits an int16.
MAX_COUNT = 2**15 - 1
_LANES = 32
_LANE_NUMBERS = np.arange(_LANES, dtype=np.uint16)


def check_window_area(height: int, width: int) -> None:
    """Refuse a window whose counts could overflow 16 bits."""
    if height * width > MAX_COUNT:
        raise DistlbpError(
            f"A window of {height}×{width} pixels is too large for 16-bit counts "
            f"(at most {MAX_COUNT:,} pixels). Use smaller windows or more regions."
        )


def code_counts(codes: Array, values: int = 256) -> Array:
    """How often each code occurs in each of a stack's images, as int64 (images, values)."""
    counts = np.zeros((len(codes), 4, values), np.int32)
    _count_codes(_unsigned(codes).reshape(len(codes), -1), counts)
    return np.asarray(counts.sum(axis=1, dtype=np.int64))


def relabel(codes: Array, table: Array) -> Array:
    """``table[codes]`` as uint8, in a padded array, as `count_labels` needs it."""
    labels = padded_empty(codes.shape, np.uint8)
    _look_up(_unsigned(codes).reshape(-1), _unsigned(table), labels.reshape(-1))
    return labels


def region_histograms(codes: Array, grid: tuple[int, int], table: Array) -> Array:
    """Count ``table[code]`` in each region of a grid that covers every coded pixel.

    Parameters
    ----------
    codes : unsigned array (images, height, width)
    grid : regions down and across; their sides differ by at most a pixel
    table : integer array, the bin of each code

    Returns
    -------
    uint16 array (images, grid[0], grid[1], bins)
    """
    count, height, width = codes.shape
    if not (1 <= grid[0] <= height and 1 <= grid[1] <= width):
        raise DistlbpError(
            f"A grid of {grid[0]}×{grid[1]} regions does not fit {height}×{width} coded pixels."
        )
    check_window_area(ceil_divide(height, grid[0]), ceil_divide(width, grid[1]))
    bins = int(table.max()) + 1
    # Where a pixel's histogram begins is the sum of an offset for its row and one for its column.
    row_starts = np.arange(height) * grid[0] // height * grid[1] * bins
    column_starts = np.arange(width) * grid[1] // width * bins
    histograms = np.zeros((count, grid[0] * grid[1] * bins), np.uint16)
    _count_regions(
        _unsigned(codes),
        _unsigned(table),
        np.add.outer(np.arange(count) * histograms.shape[1], row_starts),
        column_starts,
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
    _count_labels(
        frozen(labels, np.uint8), _checked_windows(labels, windows), _LANE_NUMBERS, counts
    )
    return counts


def window_histograms(labels: Array, windows: Array, bins: int) -> Array:
    """The histogram of each window, as uint16 (images, windows, bins).

    `labels` is uint8 (images, height, width), below `bins`. A row of the integer array `windows`
    begins with top, left, height and width.
    """
    histograms = np.zeros((len(labels), len(windows), bins), np.uint16)
    _count_windows(frozen(labels, np.uint8), _checked_windows(labels, windows), histograms)
    return histograms


def patch_histograms(codes: Array, centres: Array, cells: int, side: int, table: Array) -> Array:
    """Count ``table[code]`` in a grid of cells around each centre.

    A patch is placed to the nearest pixel. What lies outside the image is not counted.

    Parameters
    ----------
    codes : unsigned array (images, height, width)
    centres : float array (images, patches, 2), x and y from the middle of the image
    cells : cells down and across a patch
    side : the side of a cell, in pixels
    table : integer array, the bin of each code

    Returns
    -------
    uint16 array (images, patches, cells, cells, bins)
    """
    check_window_area(side, side)
    if len(centres) != len(codes) or not np.isfinite(centres).all():
        raise DistlbpError("Patches need finite centres, and as many sets of them as images.")
    size = np.array([codes.shape[2], codes.shape[1]])
    corners = np.clip(np.rint(centres + (size - cells * side) / 2), -cells * side, size)
    histograms = np.zeros((*centres.shape[:2], cells, cells, int(table.max()) + 1), np.uint16)
    _count_patches(
        _unsigned(codes),
        frozen(corners, np.int64),
        side,
        _unsigned(table),
        histograms,
    )
    return histograms


def _unsigned(values: Array) -> Array:
    """Codes or a table as uint8, or as uint16 if they need it. The kernels take these two types."""
    fits_bytes = values.dtype == np.uint8 or values.max() < 256
    return frozen(values, np.uint8 if fits_bytes else np.uint16)


def _checked_windows(labels: Array, windows: Array) -> Array:
    """The windows as int64, if all lie inside the images. The kernels check no bounds."""
    corners = windows[:, :2]
    sides = windows[:, 2:4]
    if (corners < 0).any() or (corners + sides > labels.shape[1:]).any():
        raise DistlbpError(f"A window lies outside the {labels.shape[1:]} coded pixels.")
    return frozen(windows, np.int64)


@kernel
def _count_codes(codes: Array, counts: Array) -> None:
    """Count codes (images, pixels) into `counts` (images, 4, values): four partial histograms."""
    length = codes.shape[1]
    values = counts.shape[2]
    for index in range(codes.shape[0]):
        for k in range(index * length, (index + 1) * length):
            # Neighbours often share a code; separate counters keep their increments independent.
            at = (4 * index + (k & 3)) * values + item(codes, k)
            put(counts, at, item(counts, at) + 1)


@kernel
def _look_up(codes: Array, table: Array, labels: Array) -> None:
    for k in range(codes.size):
        put(labels, k, item(table, item(codes, k)))


@kernel
def _count_regions(
    codes: Array, table: Array, row_starts: Array, column_starts: Array, histograms: Array
) -> None:
    """Count each pixel in the histogram that begins at its row's start plus its column's start."""
    width = column_starts.size
    for row in range(row_starts.size):
        start = item(row_starts, row)
        for x in range(width):
            at = start + item(column_starts, x) + item(table, item(codes, row * width + x))
            put(histograms, at, item(histograms, at) + 1)


@kernel
def _count_labels(labels: Array, windows: Array, lane_numbers: Array, counts: Array) -> None:
    """Fill `counts` (images, windows). A vector runs down a band of a window's columns."""
    rows = labels.shape[1]
    columns = labels.shape[2]
    zero = splat(np.uint16(0), _LANES)
    one = splat(np.uint16(1), _LANES)
    for index in range(labels.shape[0]):
        for window in range(windows.shape[0]):
            k = 5 * window
            found = zero
            corner = (index * rows + item(windows, k)) * columns + item(windows, k + 1)
            wanted = splat(np.uint16(item(windows, k + 4)), _LANES)
            width = item(windows, k + 3)
            for x in range(0, width, _LANES):
                hits = zero
                for y in range(item(windows, k + 2)):
                    row = convert(load(labels, corner + y * columns + x, _LANES), np.uint16)
                    hits = where(row == wanted, hits + one, hits)
                # The last band may be wider than what is left of the window.
                outside = load(lane_numbers, 0, _LANES) >= splat(np.uint16(width - x), _LANES)
                found = found + where(outside, zero, hits)
            put(counts, index * windows.shape[0] + window, total(found))


@kernel
def _count_windows(labels: Array, windows: Array, histograms: Array) -> None:
    rows = labels.shape[1]
    columns = labels.shape[2]
    for index in range(labels.shape[0]):
        for window in range(windows.shape[0]):
            k = window * windows.shape[1]
            start = (index * windows.shape[0] + window) * histograms.shape[2]
            for y in range(item(windows, k + 2)):
                left = (index * rows + item(windows, k) + y) * columns + item(windows, k + 1)
                for x in range(left, left + item(windows, k + 3)):
                    at = start + item(labels, x)
                    put(histograms, at, item(histograms, at) + 1)


@kernel
def _count_patches(
    codes: Array, corners: Array, side: int, table: Array, histograms: Array
) -> None:
    count, height, width = codes.shape
    patches, cells = histograms.shape[1:3]
    for index in range(count):
        image = codes[index]
        for patch in range(patches):
            for cell in range(cells * cells):
                left = corners[index, patch, 0] + cell % cells * side
                top = corners[index, patch, 1] + cell // cells * side
                histogram = histograms[index, patch, cell // cells, cell % cells]
                for y in range(max(top, 0), min(top + side, height)):
                    for x in range(max(left, 0), min(left + side, width)):
                        # Unsigned indices skip numba's test for negative ones.
                        histogram[table[image[np.uint64(y), np.uint64(x)]]] += 1
