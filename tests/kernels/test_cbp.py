import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from distlbp.errors import DistlbpError
from distlbp.estimators import CbpHistograms
from distlbp.kernels.patterns import CBP_POINTS, cbp_bins, cbp_codes

HALF_ROOT = Decimal(2).sqrt() / 2
COSINES = [1, HALF_ROOT, 0, -HALF_ROOT, -1, -HALF_ROOT, 0, HALF_ROOT]


def bilinear(image, y, x):
    top, left = math.floor(y), math.floor(x)
    down, across = y - top, x - left
    return sum(
        row_weight * column_weight * int(image[row, column])
        for row, row_weight in ((top, 1 - down), (math.ceil(y), down))
        for column, column_weight in ((left, 1 - across), (math.ceil(x), across))
    )


def naive_code(image, y, x, radius, threshold, signed):
    """Equations 2 and 3 for eight points, in 28 digits so that ties show as ties."""

    def s(difference):
        difference = round(Decimal(difference), 18)
        return int((difference if signed else abs(difference)) >= threshold)

    g = [bilinear(image, y - radius * COSINES[m - 2], x + radius * COSINES[m]) for m in range(8)]
    centre = int(image[y, x])
    pairs = sum(s(g[m] - g[m + 4]) * 2**m for m in range(4))
    return pairs + s(centre - (sum(g) + centre) / 9) * 2**4


def naive_codes(image, radius, threshold, signed):
    rows, columns = (range(radius, side - radius) for side in image.shape)
    return [[naive_code(image, y, x, radius, threshold, signed) for x in columns] for y in rows]


@given(
    radius=st.sampled_from([1, 2, 3, 7]),
    columns=st.integers(1, 40),
    levels=st.sampled_from([(0, 1, 2, 3), (0, 9), (0, 255), tuple(range(256))]),
    threshold=st.sampled_from([0, 1, 2, 9, 60, 255]),
    signed=st.booleans(),
    seed=st.integers(0, 99),
)
def test_codes_equal_the_equations(radius, columns, levels, threshold, signed, seed):
    shape = (2, 2 * radius + 2, 2 * radius + columns)
    images = np.random.default_rng(seed).choice(np.array(levels, np.uint8), shape)
    codes = cbp_codes(images, radius, threshold=threshold, signed=signed)
    assert codes.tolist() == [naive_codes(image, radius, threshold, signed) for image in images]


@pytest.mark.parametrize("points", CBP_POINTS)
def test_any_count_of_points_agrees_with_scipys_interpolation(rng, points):
    image = rng.integers(0, 256, (30, 45), np.uint8)
    y, x = np.mgrid[2:28, 2:43]
    angles = 2 * np.pi * np.arange(points)[:, None, None] / points
    at = np.round([y - 2 * np.sin(angles), x + 2 * np.cos(angles)], 12)
    g, centre = map_coordinates(image.astype(float), at, order=1), image[y, x]
    half = points // 2
    margins = np.abs([*(g[:half] - g[half:]), centre - (g.sum(0) + centre) / (points + 1)]) - 40
    expected = np.tensordot(2 ** np.arange(half + 1), margins >= 0, 1)
    clear = (np.abs(margins) > 1e-2).all(axis=0)
    codes = cbp_codes(image[None], 2, points=points, threshold=40)[0]
    assert clear.mean() > 0.9
    assert np.array_equal(codes[clear], expected[clear])
    assert codes.max() == cbp_bins(points) - 1


@pytest.mark.parametrize("points", CBP_POINTS)
@pytest.mark.parametrize(("threshold", "signed"), [(0, True), (1, True), (1, False)])
def test_all_flat_levels_have_one_code(points, threshold, signed):
    flat = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 7, 9))
    codes = cbp_codes(flat, 3, points=points, threshold=threshold, signed=signed)
    assert np.unique(codes).tolist() == [0 if threshold else cbp_bins(points) - 1]


def test_a_shift_or_an_added_grey_level_changes_no_code(rng):
    images = rng.integers(0, 6, (3, 20, 50), np.uint8)
    codes = cbp_codes(images, 2, threshold=2)
    assert np.array_equal(cbp_codes(images + 250, 2, threshold=2), codes)
    images.flags.writeable = False
    assert np.array_equal(cbp_codes(images[::2, 3:, 5:], 2, threshold=2), codes[::2, 3:, 5:])


def cbp_histograms(images, radii, grid, **operator):
    rows = CbpHistograms(radii=radii, grid=grid, **operator).fit_transform(images)
    return rows.reshape(len(images), *grid, -1)


def test_histograms_put_a_pixel_in_one_region_at_every_radius(rng):
    images = rng.integers(0, 30, (2, 13, 17), np.uint8)
    expected = np.zeros((2, 3, 4, 32), int)
    for radius in (1, 2, 3):
        for (index, y, x), code in np.ndenumerate(cbp_codes(images, radius, threshold=5)):
            expected[index, (y + radius) * 3 // 13, (x + radius) * 4 // 17, code] += 1
    assert np.array_equal(cbp_histograms(images, (1, 2, 3), (3, 4), threshold=5), expected)


def test_summed_counts_do_not_wrap():
    counts = cbp_histograms(np.zeros((1, 180, 180), np.uint8), (1, 2, 3), (1, 1), threshold=1)
    assert counts[0, 0, 0, 0] == 178**2 + 176**2 + 174**2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"radii": (4,)}, "at least 9×9"),
        ({"radii": (0,)}, "radius"),
        ({"radii": ()}, "one radius"),
        ({"points": 16}, "points"),
        ({"threshold": -1}, "threshold"),
        ({"threshold": 2.5}, "threshold"),
        ({"threshold": 256}, "threshold"),
        ({"grid": (9, 1)}, "grid"),
    ],
)
def test_impossible_parameters_are_refused_by_name(changes, message):
    arguments = {"radii": (1,), "grid": (2, 2), "threshold": 5} | changes
    with pytest.raises(DistlbpError, match=message):
        cbp_histograms(np.zeros((1, 8, 8), np.uint8), **arguments)
