from dataclasses import replace

import numpy as np
import pytest
from distributed import Client
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits

from distlbp.errors import DistlbpError
from distlbp.learning.pca import MOST_EXACT_LENGTH, fit_pca, principal_axes
from distlbp.learning.row_blocks import TASK_ROWS


@pytest.fixture(params=["exact", "iterated"])
def fit(request):
    """Columns of zeros make rows too long for their whole covariance."""
    padding = MOST_EXACT_LENGTH if request.param == "iterated" else 0

    def fit(rows, components):
        with threadpool_limits(1, "blas"):
            pca = fit_pca(np.pad(rows, [(0, 0), (0, padding)]), components, 0)
        return replace(pca, mean=pca.mean[: rows.shape[1]], axes=pca.axes[: rows.shape[1]])

    return fit


def decaying_rows(rng, count, length):
    rotation = np.linalg.qr(rng.normal(size=(length, length)))[0]
    return 100 + (rng.normal(size=(count, length)) * 0.9 ** np.arange(length)) @ rotation


@pytest.mark.parametrize("shape", [(TASK_ROWS + 420, 90), (30, 90)])
def test_agrees_with_scikit_learn(fit, rng, shape):
    rows = decaying_rows(rng, *shape)
    found, expected = fit(rows, 12), PCA(12, svd_solver="full").fit(rows)
    np.testing.assert_allclose(found.mean, expected.mean_)
    np.testing.assert_allclose(found.variances, expected.explained_variance_, rtol=1e-4)
    np.testing.assert_allclose(found.axes, expected.components_.T, atol=1e-3)
    np.testing.assert_allclose(found.reduce(rows), expected.transform(rows), atol=1e-2)


def test_duplicates_lower_the_rank(fit, rng):
    rows = np.tile(rng.integers(256, size=(6, 80), dtype=np.uint8), (20, 1))
    found = fit(rows, 40)
    np.testing.assert_allclose(found.axes.T @ found.axes, np.eye(5), atol=1e-6)
    centred = rows - found.mean
    np.testing.assert_allclose(centred @ found.axes @ found.axes.T, centred, atol=1e-2)


@pytest.mark.parametrize("count", [1, 70])
def test_identical_rows_are_refused(fit, count):
    with pytest.raises(DistlbpError, match="look the same"):
        fit(np.full((count, 30), 7, np.uint8), 5)


def test_a_cluster_gives_the_same_bits_as_threads(fit, rng):
    rows = decaying_rows(rng, TASK_ROWS + 420, 90)
    alone = fit(rows, 12)
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=3, **loopback):
        shared = fit(rows, 12)
    np.testing.assert_equal(vars(alone), vars(shared))


def test_axes_of_rows_in_memory(rng):
    rows = decaying_rows(rng, 200, 90)
    found = principal_axes((rows - rows.mean(axis=0)).astype(np.float32), 12)
    np.testing.assert_allclose(found, PCA(12, svd_solver="full").fit(rows).components_.T, atol=1e-3)
    assert principal_axes(np.zeros((5, 90), np.float32), 12).shape == (90, 0)
