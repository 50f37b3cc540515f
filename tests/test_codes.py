"""Coding stacks of any kind."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from skimage.feature import local_binary_pattern

from distlbp import DistlbpError, codes
from distlbp.kernels.patterns import cbp_codes, lbp_codes, mblbp_codes, uniform_table

CODES = [
    (lambda stack: codes.mblbp(stack, scale=6), lambda images: mblbp_codes(images, [6])[0]),
    (lambda stack: codes.lbp(stack, scale=2), lambda images: lbp_codes(images, 2)),
    (lambda stack: codes.lbp(stack, uniform=True), lambda i: uniform_table()[lbp_codes(i, 1)]),
    (lambda stack: codes.cbp(stack, 3, threshold=9), lambda i: cbp_codes(i, 3, threshold=9)),
]


@pytest.fixture
def images(rng):
    return rng.integers(0, 256, (10, 20, 24), np.uint8)


def never(*_, **__):
    raise AssertionError("computed")


@pytest.mark.parametrize(("code", "kernel"), CODES)
def test_every_kind_of_stack_gives_the_kernels_codes_in_its_own_kind(code, kernel, images):
    expected = kernel(images)
    np.testing.assert_array_equal(code(images), expected, strict=True)
    np.testing.assert_array_equal(code(images[3]), expected[3])
    np.testing.assert_array_equal(code(images / 255), expected)
    np.testing.assert_array_equal(code(images.reshape(2, 5, 20, 24))[1], expected[5:])
    assert code(images[:0]).shape == expected[:0].shape

    lazy = da.from_array(images, (4, 7, 9))
    labels = {"subject": ("sample", list("aabbccddee")), "y": np.arange(20)}
    labelled = xr.DataArray(lazy, labels, ("sample", "y", "x")).transpose("x", "sample", "y")
    with dask.config.set(scheduler=never):
        from_dask, from_xarray = code(lazy), code(labelled)
    assert from_dask.chunks[0] == (4, 4, 2)
    assert from_dask.dtype == from_xarray.dtype == np.uint8
    np.testing.assert_array_equal(from_dask.compute(), expected)
    np.testing.assert_array_equal(from_xarray, expected)
    assert from_xarray.dims == ("sample", "y", "x")
    assert from_xarray["subject"].equals(labelled["subject"])
    assert from_xarray["y"][0] == (20 - expected.shape[1]) // 2


def test_two_scales_of_one_stack_stay_apart_in_one_graph(images):
    lazy = da.from_array(images)
    plain, signed = dask.compute(codes.cbp(lazy), codes.cbp(lazy, signed=True))
    assert (plain != signed).any()


def test_lbp_agrees_with_scikit_image(images):
    theirs = local_binary_pattern(images[0], 8, 1)[1:-1, 1:-1]
    assert (codes.lbp(images[0]) == theirs).mean() > 0.99  # It breaks a few ties the other way.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: images.astype(float), "floats from 0 to 1"),
        (lambda images: images * np.nan, "floats from 0 to 1"),
        (lambda images: images.astype(int) + 256, "integers from 0 to 255"),
        (lambda images: np.stack([images] * 3, axis=-1), "grey images"),
        (lambda images: da.from_array(images[:, :8]), "at least 9×9"),
    ],
)
def test_what_is_no_stack_of_grey_images_is_refused(images, change, message):
    with pytest.raises(DistlbpError, match=message):
        codes.mblbp(change(images), 9)
