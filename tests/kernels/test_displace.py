import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from distlbp.kernels.warp import GRID_STEP, PIXEL, displace


def rounded_bilinear(table, y, x):
    return np.floor(map_coordinates(table.astype(float), [y, x], order=1, mode="nearest") + 0.5)


@pytest.mark.parametrize("offset", [0, -5, 3])
def test_equals_bilinear_sampling_at_interpolated_moves(rng, offset):
    images = rng.integers(0, 256, (3, 21, 17), np.uint8)
    moves = rng.integers(-9 * PIXEL, 9 * PIXEL, (3, 7, 6, 2))
    y, x = np.mgrid[: 6 * GRID_STEP, : 5 * GRID_STEP]
    for image, grid, found in zip(images, moves, displace(images, moves, offset), strict=True):
        across, down = (
            rounded_bilinear(grid[..., axis], y / GRID_STEP, x / GRID_STEP) / PIXEL
            for axis in (0, 1)
        )
        expected = rounded_bilinear(image, y + offset + down, x + offset + across)
        np.testing.assert_array_equal(found, expected)
