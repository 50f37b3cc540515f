import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp import DistlbpError
from distlbp.kernels.histograms import (
    code_counts,
    count_labels,
    region_histograms,
    relabel,
    window_histograms,
)

SAME = np.arange(256, dtype=np.uint8)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 20), st.integers(0, 20))
def test_every_coded_pixel_is_in_one_region(down, across, taller, wider):
    rng = np.random.default_rng(taller)
    codes = rng.integers(0, 256, (2, down + taller, across + wider), np.uint8)
    table = rng.permutation(SAME) % 5
    expected = np.zeros((2, down, across, 5), np.uint16)
    for index, y, x in np.ndindex(codes.shape):
        region = y * down // codes.shape[1], x * across // codes.shape[2]
        expected[index, *region, table[codes[index, y, x]]] += 1
    histograms = region_histograms(codes, (down, across), table)
    np.testing.assert_array_equal(histograms, expected, strict=True)
    assert histograms.sum(axis=3).min() > 0


def test_grids_that_do_not_fit_are_refused():
    with pytest.raises(DistlbpError, match="does not fit"):
        region_histograms(np.zeros((1, 3, 9), np.uint8), (4, 4), SAME)
    with pytest.raises(DistlbpError, match="16-bit"):
        region_histograms(np.zeros((1, 200, 200), np.uint8), (1, 1), SAME)


def test_code_counts_equal_bincount(rng):
    codes = rng.integers(0, 256, (3, 17, 9), np.uint8)
    expected = [np.bincount(image.ravel(), minlength=256) for image in codes]
    np.testing.assert_array_equal(code_counts(codes), expected)


@given(st.integers(0, 999))
def test_window_counts_equal_slices(seed):
    rng = np.random.default_rng(seed)
    labels = relabel(rng.integers(0, 256, (3, 300, 80), np.uint8), SAME // 250)
    corners = rng.integers(0, (300, 80), (9, 2))
    sides = rng.integers(1, (301, 81) - corners)
    windows = np.c_[corners, sides, rng.integers(0, 2, 9)]
    expected = np.array(
        [
            [
                np.bincount(image[y : y + h, x : x + w].ravel(), minlength=4)
                for y, x, h, w, _ in windows
            ]
            for image in labels
        ]
    )
    np.testing.assert_array_equal(window_histograms(labels, windows, 4), expected)
    np.testing.assert_array_equal(
        count_labels(labels, windows), expected[:, range(9), windows[:, 4]]
    )


def test_a_window_outside_the_image_is_refused():
    labels = relabel(np.zeros((1, 8, 8), np.uint8), SAME)
    with pytest.raises(DistlbpError, match="outside"):
        count_labels(labels, np.array([[4, 0, 5, 8, 0]]))
