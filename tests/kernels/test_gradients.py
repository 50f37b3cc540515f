import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from distlbp.kernels.filters import gradient_histograms

STEPS = np.array([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])


def by_direction(gradient):
    """The gradient as a sum of the two steps that it lies between, by their lengths."""
    first = int(np.arctan2(*gradient[::-1]) // (np.pi / 4))
    between = [first % 8, (first + 1) % 8]
    amounts = np.zeros(8)
    amounts[between] = np.linalg.solve(STEPS[between].T, gradient)
    return amounts * np.tile([12, 17], 4)


@given(st.integers(1, 4), st.integers(1, 5), st.sampled_from([2, 256]))
def test_each_gradient_is_shared_between_two_directions_and_four_cells(cells, side, levels):
    pixels = cells * side
    patch = np.random.default_rng(pixels).integers(levels, size=(pixels + 2,) * 2, dtype=np.uint8)
    east, south = (
        ndimage.correlate1d(patch.astype(int), [-1, 0, 1], axis)[1:-1, 1:-1] for axis in (1, 0)
    )
    amounts = np.apply_along_axis(by_direction, 2, np.dstack([east, south]))
    apart = (np.arange(pixels) + 0.5) / side - (np.arange(cells)[:, None] + 0.5)
    shares = np.maximum(1 - np.abs(apart), 0)
    expected = 4 * side**2 * np.einsum("ry,cx,yxd->rcd", shares, shares, amounts)
    np.testing.assert_array_equal(gradient_histograms(patch[None], side)[0], np.rint(expected))


def test_the_steepest_ramp_does_not_wrap_around():
    patch = np.tile(np.array([0, 0, 255, 255], np.uint8), (1, 4, 1))
    assert np.flatnonzero(gradient_histograms(patch, 2)).tolist() == [0]
    assert np.flatnonzero(gradient_histograms(patch[:, :, ::-1], 2)).tolist() == [4]
