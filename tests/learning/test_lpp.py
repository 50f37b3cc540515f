from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client
from scipy.linalg import eigh, subspace_angles
from scipy.spatial.distance import pdist, squareform
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from distlbp.errors import DistlbpError
from distlbp.estimators import LocalityPreservingProjection
from distlbp.learning.row_blocks import TASK_ROWS
from distlbp.learning.subject_statistics import fit_region_weights

both_graphs = pytest.mark.parametrize("supervised", [True, False])


def fit(rows, subjects, components=4, pca_components=99, neighbours=3, ridge=0):
    graph = "neighbours" if subjects is None else "supervised"
    options = {"n_neighbors": neighbours, "pca_components": pca_components, "ridge": ridge}
    lpp = LocalityPreservingProjection(components, graph=graph, **options).fit(rows, subjects)
    return SimpleNamespace(mean=lpp.mean_, axes=lpp.components_.T, eigenvalues=lpp.eigenvalues_)


def clustered(rng, count=130, length=12, people=9):
    """Subjects are shuffled and of unequal size, and the last has one sample."""
    subjects = np.append(rng.integers(people - 1, size=count - 1), people - 1)
    return 5 + rng.normal(size=(people, length))[subjects] + rng.normal(
        size=(count, length)
    ), subjects


def dense_lpp(rows, subjects, pca_components, ridge):
    centred = rows - rows.mean(axis=0)
    basis = np.linalg.svd(centred, full_matrices=False)[2][:pca_components].T
    x = centred @ basis
    if subjects is None:
        squares = squareform(pdist(x, "sqeuclidean"))
        near = squares <= np.partition(squares, 3, axis=1)[:, [3]]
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
def test_equals_the_dense_equations(rng, supervised, pca_components, ridge):
    rows, subjects = clustered(rng, TASK_ROWS + 99)  # Enough for two tasks.
    subjects = subjects if supervised else None
    found = fit(rows, subjects, pca_components=pca_components, ridge=ridge)
    values, axes = dense_lpp(rows, subjects, pca_components, ridge)
    np.testing.assert_allclose(found.mean, rows.mean(axis=0))
    np.testing.assert_allclose(found.eigenvalues, values[:4], rtol=1e-4)
    np.testing.assert_allclose(found.axes, axes[:, :4], atol=1e-4 * abs(axes[:, :4]).max())


def test_the_supervised_graph_spans_scikit_learns_discriminants(rng):
    rows, subjects = clustered(rng, people=5)
    expected = LinearDiscriminantAnalysis().fit(rows, subjects).scalings_
    found = fit(rows, subjects, components=None).axes
    assert found.shape == expected.shape
    assert subspace_angles(found, expected).max() < 1e-5


@both_graphs
@pytest.mark.parametrize("ridge", [0, 0.1])
@pytest.mark.parametrize("case", ["duplicates", "fewer samples than dimensions", "disconnected"])
def test_singular_problems_still_separate_subjects(rng, supervised, ridge, case):
    subjects = np.arange(30) % 5
    length, noise = {"duplicates": (8, 0), "disconnected": (8, 0.01)}.get(case, (200, 0.3))
    rows = rng.normal(size=(5, length))[subjects] + noise * rng.normal(size=(30, length))
    found = fit(rows, subjects if supervised else None, ridge=ridge)
    distances = squareform(pdist((rows - found.mean) @ found.axes))
    same = subjects[:, None] == subjects
    assert distances[same].max() < distances[~same].min()
    assert (found.axes.max(axis=0) >= -found.axes.min(axis=0)).all()


@both_graphs
def test_the_order_of_samples_changes_no_sign(rng, supervised):
    rows, subjects = clustered(rng)
    first, second = (
        fit(rows[order], subjects[order] if supervised else None)
        for order in (np.arange(130), rng.permutation(130))
    )
    np.testing.assert_allclose(first.axes, second.axes, atol=1e-4)


def test_more_neighbours_than_samples_links_them_all(rng):
    rows = rng.normal(size=(4, 6))
    np.testing.assert_equal(vars(fit(rows, None, neighbours=50)), vars(fit(rows, None)))


def test_a_cluster_gives_the_same_bits_as_threads(rng):
    rows, subjects = clustered(rng, TASK_ROWS + 99)
    alone = [vars(fit(rows, labels)) for labels in (subjects, None)]
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=3, protocol="tcp://", host="127.0.0.1", **loopback):
        np.testing.assert_equal([vars(fit(rows, labels)) for labels in (subjects, None)], alone)


@pytest.mark.parametrize("subjects", [np.arange(20), np.zeros(20, int)])
def test_labels_without_pairs_of_both_kinds_are_refused(rng, subjects):
    with pytest.raises(DistlbpError, match="two subjects, and two images of one"):
        fit(rng.normal(size=(20, 5)), subjects)


def test_region_weights_equal_an_analysis_of_variance(rng):
    rows, subjects = clustered(rng)
    rows[:, 3:6] += 3 * rng.normal(size=(130, 3))
    rows[:, 9:] = 0.1
    means = np.array([rows[subjects == subject].mean(axis=0) for subject in subjects])
    within = np.square(rows - means).sum(axis=0).reshape(4, 3).sum(axis=1)[:3] / (130 - 9)
    expected = np.sqrt(rows.var(axis=0, ddof=1).reshape(4, 3).sum(axis=1)[:3] / within - 1)
    found = fit_region_weights(rows, subjects, 4)
    np.testing.assert_allclose(found, [*expected / expected.max(), 0])
    assert found[1] < found[[0, 2]].min()


@pytest.mark.parametrize("spread", [0, 1])
def test_region_weights_are_equal_where_every_subject_is_duplicates(rng, spread):
    subjects = np.arange(12) % 3
    rows = spread * rng.normal(size=(3, 8))[subjects]
    np.testing.assert_allclose(fit_region_weights(rows, subjects, 4), 1)
