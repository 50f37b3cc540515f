import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import fftconvolve
from skimage.filters import gabor_kernel

from distlbp.errors import DistlbpError
from distlbp.kernels import filters
from distlbp.kernels.filters import gabor_magnitudes


@pytest.mark.parametrize(("shape", "step"), [((64, 64), 8), ((21, 34), 1), ((9, 14), 3)])
def test_equals_convolution_with_scikit_images_wavelets(rng, shape, step):
    image = rng.integers(0, 256, shape, np.uint8)
    found = gabor_magnitudes(image[None], step)[0]
    assert found.shape[:2] == (5, 8)
    for scale, orientation in np.ndindex(5, 8):
        k = np.pi / 2 / np.sqrt(2) ** scale
        width = 2 * np.pi / k
        wavelet = gabor_kernel(k / (2 * np.pi), np.pi * orientation / 8, 1, width, width, n_stds=7)
        padded = np.pad(image.astype(float), len(wavelet) // 2, mode="symmetric")
        expected = np.abs(fftconvolve(padded, wavelet, "valid"))[
            step // 2 :: step, step // 2 :: step
        ]
        np.testing.assert_allclose(found[scale, orientation], expected, atol=1e-3)


def test_products_are_exact_so_no_cpu_can_round_them_otherwise(rng):
    image = rng.choice(np.array([0, 255], np.uint8), (20, 20))
    down, across = (filters._gabor_matrix(20, 4, 4.0, direction) for direction in (0.0, 1.0))
    a, b, c, d = (part.astype(np.int64) for m in (down.T, across) for part in (m.real, m.imag))
    pixels = image.astype(np.int64) - int(image.mean())
    real, imaginary = a @ pixels @ c - b @ pixels @ d, a @ pixels @ d + b @ pixels @ c
    exact = np.sqrt(real.astype(float) ** 2 + imaginary.astype(float) ** 2) / 2**42
    assert np.array_equal(gabor_magnitudes(image[None], 4)[0, 0, 0], exact)


@given(count=st.integers(1, 9), step=st.integers(1, 11), level=st.integers(0, 55))
def test_neither_the_batch_nor_an_added_grey_level_changes_a_bit(count, step, level):
    images = np.random.default_rng(count).integers(0, 200, (count, 11, 18), np.uint8)
    together = gabor_magnitudes(images, step, scales=2, orientations=3)
    alone = gabor_magnitudes(images[-1:] + level, step, scales=2, orientations=3)
    assert np.array_equal(alone[0], together[-1])


def test_flat_images_have_no_response():
    flat = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 8, 8))
    assert not gabor_magnitudes(flat, 4).any()


@pytest.mark.parametrize("changes", [{"step": 0}, {"step": 9}, {"scales": 9}, {"orientations": 0}])
def test_impossible_parameters_are_refused_by_name(changes):
    with pytest.raises(DistlbpError, match=next(iter(changes))):
        gabor_magnitudes(np.zeros((1, 8, 12), np.uint8), **{"step": 2} | changes)
