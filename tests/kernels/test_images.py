import itertools

import cv2
import numpy as np
import pytest
from scipy import ndimage
from skimage.transform import SimilarityTransform

from distlbp.faces import BOX_EYES, MARGIN, FaceBlock, box_landmarks, crop_face
from distlbp.kernels.buffers import transposed
from distlbp.kernels.filters import equalize, tan_triggs
from distlbp.kernels.warp import resize_transform, similarity_transform, warp


def test_enlarging_equals_scipy_bilinear(rng):
    image = rng.integers(0, 256, (30, 40), np.uint8)
    matrix = np.array([[0.7, 0.2, -3.3], [-0.2, 0.7, 4.1]])
    y, x = np.mgrid[:50, :60]
    across, down = np.tensordot(matrix, [x, y, np.ones_like(x)], 1)
    expected = ndimage.map_coordinates(image.astype(float), [down, across], order=1, mode="nearest")
    np.testing.assert_allclose(warp(image[None], matrix, (50, 60))[0], expected, atol=0.75)


@pytest.mark.parametrize("factor", [1, 2, 5])
def test_shrinking_by_a_whole_factor_averages_blocks(factor, rng):
    image = rng.integers(0, 256, (8 * factor, 6 * factor), np.uint8)
    shrunk = warp(image[None], resize_transform(image.shape, (8, 6)), (8, 6))[0]
    np.testing.assert_allclose(shrunk, image.reshape(8, factor, 6, factor).mean((1, 3)), atol=0.5)


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (1200, 600))
    crop = crop_face(stripes, np.array([[500.0, 500], [720, 520]]))
    assert np.ptp(crop[MARGIN:-MARGIN, MARGIN:-MARGIN]) < 40


def test_similarity_transform_equals_scikit_image(rng):
    points, targets = rng.normal(size=(2, 5, 2))
    expected = SimilarityTransform.from_estimate(points, targets).params[:2]
    np.testing.assert_allclose(similarity_transform(points, targets), expected, atol=1e-12)


def test_alignment_puts_pixels_and_landmarks_in_the_same_place():
    landmarks = np.array([[100.0, 130], [180, 110], [150, 170], [130, 210], [190, 195]])
    in_box = box_landmarks(landmarks[None])
    np.testing.assert_allclose(in_box[0, :2], BOX_EYES)
    for (x, y), expected in zip(landmarks.astype(int), in_box[0], strict=True):
        image = np.zeros((300, 300), np.uint8)
        image[y - 3 : y + 4, x - 3 : x + 4] = 255
        faces = FaceBlock(crop_face(image, landmarks[:2])[None], in_box)
        found = ndimage.center_of_mass(faces.view((144, 112), "none")[0])[::-1]
        np.testing.assert_allclose(found, expected, atol=0.1)
        halved = ndimage.center_of_mass(faces.view((72, 56), "none")[0])[::-1]
        np.testing.assert_allclose(halved, (expected - 0.5) / 2, atol=0.1)


def test_equalize_equals_opencv(rng):
    images = rng.normal(90, 12, (3, 31, 37)).astype(np.uint8)
    images[2] = 7
    np.testing.assert_allclose(equalize(images), list(map(cv2.equalizeHist, images)), atol=0)


def test_tan_triggs_equals_its_equations(rng):
    images = rng.integers(0, 256, (2, 40, 30), np.uint8)
    images[1] = 99
    bright = images[0] ** 0.2
    blurred = [
        cv2.GaussianBlur(bright, (8 * s + 1,) * 2, s, borderType=cv2.BORDER_REFLECT) for s in (1, 2)
    ]
    band = blurred[0] - blurred[1]
    band /= np.mean(abs(band) ** 0.1) ** 10
    band /= np.mean(np.minimum(10, abs(band)) ** 0.1) ** 10
    normalised = tan_triggs(images)
    np.testing.assert_allclose(normalised[0], 127.5 * (1 + np.tanh(band / 10)), atol=0.501)
    assert set(normalised[1].flat) == {128}


def test_transposed_equals_numpy(rng):
    tile = rng.random((135, 304), np.float32)[:, 3:]
    np.testing.assert_array_equal(transposed(tile), tile.T)


def naive_warp(image, matrix, shape):
    """Positions have 24 bits of fraction, and weights 10."""
    steps = np.hypot(*matrix[:, :2])
    counts = np.maximum(1, np.ceil(steps - 0.1)).astype(int)
    offsets = [
        (np.arange(n) - (n - 1) / 2) * ((1 - 1 / step) / (n - 1) if n > 1 else 0)
        for n, step in zip(counts, steps, strict=True)
    ]
    padded, (rows, columns) = np.pad(image, (0, 1)).astype(int), np.indices(shape)
    sums = np.zeros(shape, int)
    for u, v in itertools.product(*offsets):
        starts = [np.rint((m[0] * u + m[1] * (v + rows) + m[2]) * 2**24) for m in matrix]
        (x, east), (y, south) = (
            np.divmod(
                (start.astype(int) + 2**13 + columns * round(m[0] * 2**24) >> 14).clip(0, most),
                1024,
            )
            for start, m, most in zip(
                starts, matrix, (np.array(image.shape[::-1]) - 1) * 1024, strict=True
            )
        )
        for down, weight in enumerate((1024 - south, south)):
            sums += weight * (padded[y + down, x] * (1024 - east) + padded[y + down, x + 1] * east)
    return (sums + counts.prod() * 2**19) // (counts.prod() * 2**20)


def test_warp_equals_a_naive_one_to_the_bit(rng):
    for case in range(150):
        image = rng.integers(0, 256, rng.integers(1, [3, 40][case % 4 > 0], 2), np.uint8)
        matrix, shape = rng.normal(0, [1, 1, 15], (2, 3)), tuple(rng.integers(1, 45, 2))
        found = warp(image[None], matrix, shape)[0]
        np.testing.assert_array_equal(found, naive_warp(image, matrix, shape))


def test_a_crop_is_the_warp_by_the_similarity_of_its_eyes(rng):
    image = rng.integers(0, 256, (90, 80), np.uint8)
    for eyes in rng.uniform(0, 80, (30, 2, 2)):
        expected = warp(image[None], similarity_transform(BOX_EYES + MARGIN, eyes), (208, 176))
        np.testing.assert_array_equal(crop_face(image, eyes), expected[0])
