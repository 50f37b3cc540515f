import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlbp.errors import DistlbpError
from distlbp.kernels.histograms import patch_histograms, region_histograms
from distlbp.kernels.patterns import uniform_table


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 4), st.integers(1, 9))
def test_counts_the_pixels_of_each_cell_that_lie_in_the_image(height, width, cells, side):
    rng = np.random.default_rng(height * width)
    codes = rng.integers(256, size=(2, height, width), dtype=np.uint8)
    centres = rng.uniform(-15, 15, (2, 5, 2))
    found = patch_histograms(codes, centres, cells, side, uniform_table())

    expected = np.zeros((2, 5, cells, cells, 59), np.uint16)
    for image, patch, y, x in np.ndindex(2, 5, height, width):
        from_centre = [x - (width - 1) / 2, y - (height - 1) / 2] - centres[image, patch]
        column, row = np.floor(from_centre / side + cells / 2).astype(int)
        if 0 <= row < cells and 0 <= column < cells:
            expected[image, patch, row, column, uniform_table()[codes[image, y, x]]] += 1
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_patch_over_the_whole_image_is_a_grid_of_regions(rng):
    codes = rng.integers(256, size=(3, 20, 20), dtype=np.uint8)
    found = patch_histograms(codes, np.zeros((3, 1, 2)), 4, 5, uniform_table())
    np.testing.assert_array_equal(found[:, 0], region_histograms(codes, (4, 4), uniform_table()))


@pytest.mark.parametrize("centres", [np.full((2, 1, 2), np.nan), np.zeros((1, 1, 2))])
def test_unknown_or_missing_centres_are_refused(centres):
    with pytest.raises(DistlbpError, match="finite centres"):
        patch_histograms(np.zeros((2, 9, 9), np.uint8), centres, 2, 2, uniform_table())
