"""The sums behind the measures of quality, against SciPy's filters."""

import numpy as np
import pytest
from scipy.ndimage import correlate

from distlbp.kernels.pixel_statistics import DIRECTIONS, pixel_sums

BOX = (144, 112)
READ = np.s_[8:134:3, 8:104]


def naive_sums(box):
    box = box.astype(np.int64)

    def shifted(down, across):
        return np.roll(box, (-down, -across), (0, 1))[READ]

    def energies(reach):
        steps = [(down * reach, across * reach) for down, across in DIRECTIONS]
        return [((shifted(y, x) + shifted(-y, -x) - 2 * box[READ]) ** 2).sum() for y, x in steps]

    response = correlate(box, np.outer([1, -2, 1], [1, -2, 1]))[READ]
    across = np.all([shifted(0, step) == box[READ] for step in (-1, 1, 2)], axis=0)
    down = np.all([shifted(step, 0) == box[READ] for step in (-1, 1, 2)], axis=0)
    return (
        np.bincount(box[READ].ravel(), minlength=256),
        abs(response).reshape(7, 6, 6, 16).sum(axis=(1, 3)),
        (response**2).sum(),
        (across | down).sum(),
        energies(2),
        energies(6),
    )


@pytest.mark.parametrize("margin", [0, 32])
def test_the_sums_are_the_naive_ones(rng, margin):
    shape = (BOX[0] + 2 * margin, BOX[1] + 2 * margin)
    chessboard = np.indices(shape).sum(axis=0) % 2 * 255  # The largest responses that there are.
    crops = np.uint8([rng.integers(0, 256, shape), rng.integers(0, 2, shape), chessboard])
    found = pixel_sums(crops, BOX)
    for face, crop in enumerate(crops):
        box = crop[margin : margin + BOX[0], margin : margin + BOX[1]]
        for sums, expected in zip(found, naive_sums(box), strict=True):
            np.testing.assert_array_equal(sums[face], expected)


def test_a_crop_smaller_than_the_box_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        pixel_sums(np.zeros((1, 100, 112), np.uint8), BOX)
