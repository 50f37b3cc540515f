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
from distlbp.kernels.screening import LADDER, count_near, running_histograms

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


@pytest.mark.parametrize("stride", [1, 4, 5])
def test_strip_screening_equals_slices(stride, rng):
    labels = np.minimum(rng.exponential(rng.uniform(0.1, 30, (9, 1, 1)), (9, 40, 43)), 63)
    labels = labels.astype(np.uint8)
    pairs, edges = rng.integers(0, 9, (600, 2)), np.array([[0, 1], [2, 7], [0, 43 // stride]])
    histograms = np.array(
        [
            [np.bincount(image[3:33, a:b].ravel(), minlength=64) for a, b in edges * stride]
            for image in labels
        ]
    )
    gaps = abs(histograms[pairs[:, 0]] - histograms[pairs[:, 1]])
    expected = np.stack([(gaps <= rung).sum(axis=0) for rung in LADDER], axis=1)
    running = running_histograms(labels, 3, 30, stride)
    np.testing.assert_array_equal(count_near(running, pairs, edges), expected)
    np.testing.assert_array_equal(running[:, edges[:, 1]] - running[:, edges[:, 0]], histograms)
