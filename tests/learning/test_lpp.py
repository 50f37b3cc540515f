import dask.array as da
import numpy as np
import pytest
from distributed import Client
from scipy.linalg import eigh, subspace_angles
from scipy.spatial.distance import pdist, squareform
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from threadpoolctl import threadpool_limits

from distlbp.errors import DistlbpError
from distlbp.learning import lpp, shares
from distlbp.learning.lpp import fit_lpp
from distlbp.learning.region_weights import fit_region_weights
from distlbp.locations import Location
from distlbp.stores.scratch import Scratch

both_graphs = pytest.mark.parametrize("supervised", [True, False])


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """Makes fresh scratch folders. Tasks are small, so that a fit takes several."""
    monkeypatch.setattr(lpp, "TASK_ROWS", 24)
    monkeypatch.setattr(shares, "TASK_ROWS", 24)
    return lambda: Scratch(Location.of(tmp_path_factory.mktemp("scratch")))


@pytest.fixture
def fit(scratch):
    def fit(rows, subjects, **changes):
        options = {"components": 4, "pca_components": 99, "neighbours": 3, "ridge": 0} | changes
        with threadpool_limits(1, "blas"):
            lazy = da.from_array(rows, (17, -1))
            return fit_lpp("test", lazy, subjects, seed=0, scratch=scratch(), **options)

    return fit


def clustered(rng, count=130, length=12, people=9):
    """Subjects are shuffled and of unequal size, and the last has one sample."""
    subjects = np.append(rng.integers(people - 1, size=count - 1), people - 1)
    return 5 + rng.normal(size=(people, length))[subjects] + rng.normal(
        size=(count, length)
    ), subjects


def dense_lpp(rows, subjects, pca_components, ridge):
    centred = rows - rows.mean(axis=0)
    basis = np.linalg.svd(centred)[2][:pca_components].T
    x = centred @ basis
    if subjects is None:
        squares = squareform(pdist(x, "sqeuclidean"))
        near = squares.argsort(axis=1).argsort(axis=1) <= 3
        graph = (near | near.T) * np.exp(-squares / (2 * pdist(x, "sqeuclidean").mean()))
        np.fill_diagonal(graph, 0)
    else:
        same = subjects[:, None] == subjects
        graph = same / same.sum(axis=1)
    degrees = np.diag(graph.sum(axis=1))
    roughness = x.T @ (degrees - graph) @ x
    roughness += ridge * np.trace(roughness) / len(roughness) * np.eye(len(roughness))
    values, vectors = eigh(roughness, x.T @ degrees @ x)
    axes = basis @ vectors  # SciPy scales them as published: aᵀXᵀDXa = 1.
    if ridge and subjects is not None:
        axes *= np.sqrt(len(rows) / values)
    return values, axes * np.sign(axes[np.abs(axes).argmax(axis=0), range(len(values))])


@both_graphs
@pytest.mark.parametrize(("pca_components", "ridge"), [(12, 0), (7, 0.3)])
def test_equals_the_dense_equations(fit, rng, supervised, pca_components, ridge):
    rows, subjects = clustered(rng)
    subjects = subjects if supervised else None
    found = fit(rows, subjects, pca_components=pca_components, ridge=ridge)
    values, axes = dense_lpp(rows, subjects, pca_components, ridge)
    np.testing.assert_allclose(found.mean, rows.mean(axis=0))
    np.testing.assert_allclose(found.eigenvalues, values[:4], rtol=1e-4)
    np.testing.assert_allclose(found.axes, axes[:, :4], atol=1e-4 * abs(axes[:, :4]).max())


def test_the_supervised_graph_spans_scikit_learns_discriminants(fit, rng):
    rows, subjects = clustered(rng, people=5)
    expected = LinearDiscriminantAnalysis().fit(rows, subjects).scalings_
    found = fit(rows, subjects, components=0).axes
    assert found.shape == expected.shape
    assert subspace_angles(found, expected).max() < 1e-5


@both_graphs
@pytest.mark.parametrize("ridge", [0, 0.1])
@pytest.mark.parametrize("case", ["duplicates", "fewer samples than dimensions", "disconnected"])
def test_singular_problems_still_separate_subjects(fit, rng, supervised, ridge, case):
    subjects = np.arange(30) % 5
    length, noise = {"duplicates": (8, 0), "disconnected": (8, 0.01)}.get(case, (200, 0.3))
    rows = rng.normal(size=(5, length))[subjects] + noise * rng.normal(size=(30, length))
    found = fit(rows, subjects if supervised else None, ridge=ridge)
    distances = squareform(pdist((rows - found.mean) @ found.axes))
    same = subjects[:, None] == subjects
    assert distances[same].max() < distances[~same].min()
    assert (found.axes.max(axis=0) >= -found.axes.min(axis=0)).all()


@both_graphs
def test_the_order_of_samples_changes_no_sign(fit, rng, supervised):
    rows, subjects = clustered(rng)
    first, second = (
        fit(rows[order], subjects[order] if supervised else None)
        for order in (np.arange(130), rng.permutation(130))
    )
    np.testing.assert_allclose(first.axes, second.axes, atol=1e-4)


def test_more_neighbours_than_samples_links_them_all(fit, rng):
    rows = rng.normal(size=(4, 6))
    np.testing.assert_equal(vars(fit(rows, None, neighbours=50)), vars(fit(rows, None)))


def test_a_cluster_gives_the_same_bits_as_threads(fit, rng):
    rows, subjects = clustered(rng)
    alone = [vars(fit(rows, labels)) for labels in (subjects, None)]
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=3, protocol="tcp://", host="127.0.0.1", **loopback):
        np.testing.assert_equal([vars(fit(rows, labels)) for labels in (subjects, None)], alone)


@pytest.mark.parametrize("subjects", [np.arange(20), np.zeros(20, int)])
def test_labels_without_pairs_of_both_kinds_are_refused(fit, rng, subjects):
    with pytest.raises(DistlbpError, match="two subjects, and two images of one"):
        fit(rng.normal(size=(20, 5)), subjects)


def region_weights(scratch, rows, subjects, regions):
    spilled = scratch().spill("test", "rows", da.from_array(rows, (17, -1)))
    return fit_region_weights("test", spilled, subjects, regions)


def test_region_weights_equal_an_analysis_of_variance(scratch, rng):
    rows, subjects = clustered(rng)
    rows[:, 3:6] += 3 * rng.normal(size=(130, 3))
    rows[:, 9:] = 0.1
    means = np.array([rows[subjects == subject].mean(axis=0) for subject in subjects])
    within = np.square(rows - means).sum(axis=0).reshape(4, 3).sum(axis=1)[:3] / (130 - 9)
    expected = np.sqrt(rows.var(axis=0, ddof=1).reshape(4, 3).sum(axis=1)[:3] / within - 1)
    found = region_weights(scratch, rows, subjects, 4)
    np.testing.assert_allclose(found, [*expected / expected.max(), 0])
    assert found[1] < found[[0, 2]].min()


@pytest.mark.parametrize("spread", [0, 1])
def test_region_weights_are_equal_where_every_subject_is_duplicates(scratch, rng, spread):
    subjects = np.arange(12) % 3
    rows = spread * rng.normal(size=(3, 8))[subjects]
    np.testing.assert_allclose(region_weights(scratch, rows, subjects, 4), 1)
