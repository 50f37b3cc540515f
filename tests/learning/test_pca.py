import dask.array as da
import numpy as np
import pytest
from distributed import Client
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits

from distlbp.errors import DistlbpError
from distlbp.learning import pca as pca_module
from distlbp.learning import shares
from distlbp.learning.pca import fit_pca, principal_axes
from distlbp.locations import Location
from distlbp.runtime.progress import listening
from distlbp.stores.scratch import Scratch


@pytest.fixture(params=["exact", "iterated"])
def fit(request, tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "TASK_ROWS", 64)
    if request.param == "iterated":
        monkeypatch.setattr(pca_module, "MOST_EXACT_LENGTH", 0)

    def fit(rows, components, folder="scratch"):
        scratch = Scratch(Location.of(tmp_path / folder))
        with threadpool_limits(1, "blas"):
            return fit_pca(
                "pca", da.from_array(rows, (50, -1)), components, seed=0, scratch=scratch
            )

    return fit


def decaying_rows(rng, count, length):
    rotation = np.linalg.qr(rng.normal(size=(length, length)))[0]
    return 100 + (rng.normal(size=(count, length)) * 0.9 ** np.arange(length)) @ rotation


@pytest.mark.parametrize("shape", [(420, 90), (30, 90)])
def test_agrees_with_scikit_learn(fit, rng, shape):
    rows = decaying_rows(rng, *shape)
    found, expected = fit(rows, 12), PCA(12, svd_solver="full").fit(rows)
    np.testing.assert_allclose(found.mean, expected.mean_)
    np.testing.assert_allclose(found.variances, expected.explained_variance_, rtol=1e-4)
    np.testing.assert_allclose(found.axes, expected.components_.T, atol=1e-3)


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
    rows = decaying_rows(rng, 420, 90)
    alone = fit(rows, 12)
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=3, **loopback):
        shared = fit(rows, 12, "other")
    np.testing.assert_equal(vars(alone), vars(shared))


def test_a_finished_fit_is_not_repeated(fit, rng):
    rows, first, second = decaying_rows(rng, 120, 40), [], []
    with listening(first.append):
        found = fit(rows, 5)
    with listening(second.append):
        np.testing.assert_equal(vars(fit(rows, 5)), vars(found))
    assert first
    assert not second


def test_axes_of_rows_in_memory(rng):
    rows = decaying_rows(rng, 200, 90)
    found = principal_axes((rows - rows.mean(axis=0)).astype(np.float32), 12)
    np.testing.assert_allclose(found, PCA(12, svd_solver="full").fit(rows).components_.T, atol=1e-3)
    assert principal_axes(np.zeros((5, 90), np.float32), 12).shape == (90, 0)
