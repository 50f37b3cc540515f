import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.feature import local_binary_pattern, multiblock_lbp
from skimage.transform import integral_image

from distlbp import DistlbpError
from distlbp.kernels.patterns import lbp_codes, mblbp_codes, semb_table, uniform_table

CLOCKWISE = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]
OPERATORS = {
    "mblbp 3": lambda images: mblbp_codes(images, [3])[0],
    "mblbp 9": lambda images: mblbp_codes(images, [9])[0],
    "lbp 1": lambda images: lbp_codes(images, 1),
    "lbp 2": lambda images: lbp_codes(images, 2),
    "lbp 3": lambda images: lbp_codes(images, 3),
}
each_operator = pytest.mark.parametrize("code", OPERATORS.values(), ids=OPERATORS)


def naive_mblbp(image, scale):
    side = scale // 3
    codes = np.zeros((image.shape[0] - scale + 1, image.shape[1] - scale + 1), np.uint8)
    for y, x in np.ndindex(codes.shape):
        sums = image[y : y + scale, x : x + scale].reshape(3, side, 3, side).sum((1, 3), int)
        codes[y, x] = sum(128 >> bit for bit, at in enumerate(CLOCKWISE) if sums[at] >= sums[1, 1])
    return codes


def naive_lbp(image, radius):
    """In 60-digit arithmetic, where only a true tie comes within 1e-40 of zero."""
    codes = np.zeros((image.shape[0] - 2 * radius, image.shape[1] - 2 * radius), np.uint8)
    padded = np.pad(image, (0, 1)).tolist()
    with localcontext(prec=60):
        r, d = Decimal(radius), radius / Decimal(2).sqrt()
        circle = [(0, r), (-d, d), (-r, 0), (-d, -d), (0, -r), (d, -d), (r, 0), (d, d)]
        for y, x in np.ndindex(codes.shape):
            for bit, (down, across) in enumerate(circle):
                v, u = y + radius + down, x + radius + across
                top, left = math.floor(v), math.floor(u)
                sample = sum(
                    padded[top + i][left + j] * (1 - abs(v - top - i)) * (1 - abs(u - left - j))
                    for i, j in np.ndindex(2, 2)
                )
                codes[y, x] |= (sample - padded[y + radius][x + radius] > Decimal("-1e-40")) << bit
    return codes


@given(st.integers(0, 999), st.integers(1, 4), st.integers(0, 5), st.integers(0, 70), st.booleans())
def test_mblbp_equals_the_definition(seed, side, taller, wider, few_levels):
    shape = (2, 3 * side + taller, 3 * side + wider)
    images = np.random.default_rng(seed).integers(0, 2 if few_levels else 256, shape, np.uint8)
    for scale, codes in zip([3 * side, 3], mblbp_codes(images, [3 * side, 3]), strict=True):
        np.testing.assert_array_equal(codes, [naive_mblbp(image, scale) for image in images])


@pytest.mark.parametrize("scale", [3, 9, 21, 33, 48, 51])
def test_mblbp_equals_scikit_image(scale, rng):
    image = rng.integers(0, 256, (70, 66), np.uint8)
    (codes,), integral = mblbp_codes(image[None], [scale])[0], integral_image(image)
    expected = [
        multiblock_lbp(integral, *at, scale // 3, scale // 3) for at in np.ndindex(codes.shape)
    ]
    np.testing.assert_array_equal(codes.ravel(), expected)


@pytest.mark.parametrize("scale", [3, 48, 51])
def test_sums_lose_no_bit_in_a_large_bright_image(scale, rng):
    image = rng.integers(254, 256, (700, 700), np.uint8)
    codes = mblbp_codes(image[None], [scale])[0][0]
    corner = naive_mblbp(image[-scale - 9 :, -scale - 9 :], scale)
    np.testing.assert_array_equal(codes[-10:, -10:], corner)


@pytest.mark.parametrize("radius", [1, 2, 3, 16])
@pytest.mark.parametrize("levels", [3, 256])
def test_lbp_equals_exact_arithmetic_ties_included(radius, levels, rng):
    image = rng.integers(0, levels, (2 * radius + 10, 2 * radius + 37), np.uint8)
    np.testing.assert_array_equal(lbp_codes(image[None], radius)[0], naive_lbp(image, radius))


@pytest.mark.parametrize("radius", [1, 2, 3])
def test_lbp_equals_scikit_image_where_nothing_ties(radius, rng):
    image = rng.permutation(256).astype(np.uint8).reshape(16, 16)
    expected = local_binary_pattern(image, 8, radius)[radius:-radius, radius:-radius]
    np.testing.assert_array_equal(lbp_codes(image[None], radius)[0], expected)


def test_uniform_labels_group_pixels_as_scikit_image_does(rng):
    image = rng.integers(0, 256, (120, 120), np.uint8)
    ours = uniform_table()[lbp_codes(image[None], 1)[0]]
    untied = lbp_codes(image[None], 1)[0] == local_binary_pattern(image, 8, 1)[1:-1, 1:-1]
    theirs = local_binary_pattern(image, 8, 1, "nri_uniform")[1:-1, 1:-1]
    assert len(set(zip(ours[untied], theirs[untied], strict=True))) == len(set(ours.flat)) == 59


@each_operator
def test_every_flat_level_has_one_code(code):
    flat = np.arange(256, dtype=np.uint8)[:, None, None] * np.ones((12, 12), np.uint8)
    assert set(code(flat).flat) == {255}


@each_operator
def test_codes_follow_a_shift_and_ignore_added_grey(code, rng):
    images = rng.integers(0, 4, (1, 30, 50), np.uint8)
    np.testing.assert_array_equal(code(images[:, 3:, 5:]), code(images)[:, 3:, 5:])
    np.testing.assert_array_equal(code(images + 251), code(images))


@each_operator
def test_sliced_and_read_only_arrays_are_accepted(code, rng):
    images = rng.integers(0, 256, (4, 40, 40), np.uint8)[::2, ::-2].transpose(0, 2, 1)
    images.flags.writeable = False
    np.testing.assert_array_equal(code(images), code(images.copy()))


@each_operator
def test_tiny_images_and_other_types_are_refused(code):
    with pytest.raises(DistlbpError, match=r"at least .* got 2×40"):
        code(np.zeros((1, 2, 40), np.uint8))
    with pytest.raises(DistlbpError, match="got float64"):
        code(np.zeros((1, 40, 40)))


def test_impossible_parameters_are_refused_by_name():
    images = np.zeros((1, 40, 40), np.uint8)
    for scale in (0, -3, 4, 3 * 2**40):
        with pytest.raises(DistlbpError, match="scale"):
            mblbp_codes(images, [scale])
    for radius in (0, -1, 1.5, 2**40):
        with pytest.raises(DistlbpError, match="radius"):
            lbp_codes(images, radius)


def test_semb_ranks_by_count_and_then_by_code():
    counts = np.zeros(256, np.int64)
    counts[[200, 7, 9, 3]] = 50, 20, 20, 1
    table = semb_table(counts, 5)
    assert table[[200, 7, 9, 3, 0]].tolist() == [0, 1, 2, 3, 4]
    assert np.count_nonzero(table == 5) == 251
