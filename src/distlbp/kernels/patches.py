"""Histograms of square patches that lie elsewhere in each image, as around landmarks."""

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen
from distlbp.kernels.histograms import check_window_area
from distlbp.kernels.jit import kernel


def patch_histograms(codes: Array, centres: Array, cells: int, side: int, table: Array) -> Array:
    """Count ``table[code]`` in a grid of cells around each centre.

    A patch is placed to the nearest pixel. What lies outside the image is not counted.

    Parameters
    ----------
    codes : uint8 array (images, height, width)
    centres : float array (images, patches, 2), x and y from the middle of the image
    cells : cells down and across a patch
    side : of a cell, in pixels
    table : uint8 array (256,), the bin of each code

    Returns
    -------
    uint16 array (images, patches, cells, cells, bins)
    """
    check_window_area(side, side)
    if len(centres) != len(codes) or not np.isfinite(centres).all():
        raise DistlbpError("Patches need finite centres, and as many sets of them as images.")
    size = np.array(codes.shape[:0:-1])
    corners = np.clip(np.rint(centres + (size - cells * side) / 2), -cells * side, size)
    histograms = np.zeros((*centres.shape[:2], cells, cells, int(table.max()) + 1), np.uint16)
    _count_patches(
        frozen(codes, np.uint8),
        frozen(corners, np.int64),
        side,
        frozen(table, np.uint8),
        histograms,
    )
    return histograms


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
                        # Unsigned indices spare the test for counting from the end.
                        histogram[table[image[np.uint64(y), np.uint64(x)]]] += 1
