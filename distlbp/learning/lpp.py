"""Locality preserving projections (He et al. 2005).

With samples as the rows of X, a graph W, its row sums D and L = D − W, the axes a solve
(XᵀLX + rI) a = λ XᵀDX a for the smallest λ. Tasks sum XᵀDX and XᵀWX over parts of the graph, so W
is never dense.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.learning.row_blocks import SERIAL, TASK_ROWS, ReadableRows, TaskRunner, row_blocks
from distlbp.learning.subject_statistics import (
    SubjectGroup,
    check_subjects,
    subject_groups,
    subject_moments,
)

#: As a share of XᵀDX's mean eigenvalue. Duplicates and a disconnected graph make XᵀLX singular.
_LEAST_RIDGE = 1e-9


def check_supervision(subjects: Array) -> None:
    """Refuse labels from which the supervised graph would learn nothing."""
    check_subjects(subjects, "Supervised LPP", "set graph to neighbours, which needs no labels")


def fit_lpp(
    rows: ReadableRows,
    subjects: Array | None,
    components: int,
    neighbours: int,
    ridge: float,
    runner: TaskRunner = SERIAL,
) -> tuple[Array, Array]:
    """Find up to `components` axes that keep linked samples close.

    Parameters
    ----------
    rows : centred numbers (rows, length), such as principal components
    subjects : labels (rows,). A subject's n samples are all linked, with weight 1/n. With None,
        samples are linked if either is among the other's `neighbours` nearest, with weight
        exp(−d²/2t²), where t² is the mean d² of all pairs. That search takes rows² time.
    ridge : r as a share of XᵀLX's mean eigenvalue; 0 gives the published method

    Returns
    -------
    The axes (length, components) and their rising eigenvalues. aᵀXᵀDXa = 1, as published; but
    with subjects and a ridge, a subject's samples differ equally along each axis.
    """
    from scipy.linalg import eigh

    if subjects is None:
        sums = _neighbour_products(rows, min(neighbours, len(rows) - 1), runner)
    else:
        sums = runner.sum("LPP", _subject_products, subject_groups(subjects), rows)
    xdx, xwx = sums / len(rows)
    xlx = xdx - (xwx + xwx.T) / 2
    added = max(ridge * np.trace(xlx), _LEAST_RIDGE * np.trace(xdx)) / len(xdx)
    # Solving for 1/λ needs only the side with the ridge to be definite, and scales the axes by it.
    inverses, axes = eigh(xdx, xlx + added * np.eye(len(xdx)))
    kept = np.flatnonzero(inverses > 0)[::-1][:components]
    has_published_scale = subjects is None or not ridge
    lengths = np.sqrt(inverses[kept] * len(rows)) if has_published_scale else 1
    return axes[:, kept] / lengths, 1 / inverses[kept]


def _subject_products(group: SubjectGroup, rows: ReadableRows) -> Array:
    """XᵀDX and XᵀWX of some subjects. D is the identity, and WX holds each subject's mean."""
    sums, xdx = subject_moments(group, rows)
    return np.stack([xdx, sums.T @ (sums / group.sizes[:, None])])


def _neighbour_products(rows: ReadableRows, neighbours: int, runner: TaskRunner) -> Array:
    """XᵀDX and XᵀWX for the graph of nearest neighbours."""
    from scipy.sparse import csr_array

    count = len(rows)
    parts = row_blocks(count, TASK_ROWS)
    found = runner.map("neighbours", _nearest_neighbours, parts, rows, neighbours)
    nearest, distances, norms = (np.concatenate(each).ravel() for each in zip(*found, strict=True))
    # Of centred rows, this is the mean squared distance of all pairs.
    mean_distance = 2 * norms.sum() / (count - 1)
    weights = np.exp(-distances / (2 * mean_distance))
    links = (np.repeat(np.arange(count), neighbours), nearest)
    one_way = csr_array((weights, links), shape=(count, count))
    graph = one_way.maximum(one_way.T)
    return runner.sum("LPP", _link_products, [(part, graph[part]) for part in parts], rows)


def _nearest_neighbours(
    part: slice, rows: ReadableRows, neighbours: int
) -> tuple[Array, Array, Array]:
    """For some rows: their nearest other rows, the squared distances, and their squared norms."""
    queries = rows[part].astype(np.float64)
    positions = np.arange(part.start, part.stop)
    norms = np.square(queries).sum(axis=1, keepdims=True)
    nearest = np.zeros((len(queries), neighbours), np.int64)
    best = np.full(nearest.shape, np.inf)
    for block in row_blocks(len(rows)):
        targets = rows[block].astype(np.float64)
        others = np.arange(block.start, block.stop)
        distances = np.maximum(norms + np.square(targets).sum(axis=1) - 2 * queries @ targets.T, 0)
        distances[positions[:, None] == others] = np.inf
        # After the first blocks, few rows still find anything nearer.
        improved = np.flatnonzero(distances.min(axis=1) < best[:, -1])
        pooled = np.hstack([best[improved], distances[improved]])
        pooled_rows = np.hstack([nearest[improved], np.tile(others, (len(improved), 1))])
        order = np.argsort(pooled, axis=1, kind="stable")[:, :neighbours]
        best[improved] = np.take_along_axis(pooled, order, axis=1)
        nearest[improved] = np.take_along_axis(pooled_rows, order, axis=1)
    return nearest, best, norms


def _link_products(task: tuple[slice, Any], rows: ReadableRows) -> Array:
    """What some rows of X, with their rows of the sparse W, add to XᵀDX and XᵀWX."""
    part, links = task
    x = rows[part].astype(np.float64)
    linked = np.unique(links.indices)
    wx = np.zeros_like(x)
    for block in row_blocks(len(linked), TASK_ROWS):
        wx += links[:, linked[block]] @ rows[linked[block]]
    return np.stack([x.T @ (x * links.sum(axis=1)[:, None]), x.T @ wx])
