"""Locality preserving projections (He et al. 2005).

With samples as the rows of X, a graph W, its row sums D and L = D − W, the axes solve
(XᵀLX + rI) a = λ XᵀDX a for the smallest λ. Tasks sum both matrices over shares of the graph that
the data alone fixes, so W is never dense and no result depends on the number of workers.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.learning.shares import (
    TASK_ROWS,
    Rows,
    add_all,
    check_subjects,
    row_blocks,
    subject_moments,
    subject_shares,
)
from distlbp.runtime.tasks import map_tasks, reduce_tasks

#: Of XᵀDX's mean eigenvalue. Duplicates and a disconnected graph make XᵀLX singular.
_LEAST_RIDGE = 1e-9


def check_supervision(subjects: Array) -> None:
    check_subjects(subjects, "Supervised LPP", "set graph to neighbours, which needs no labels")


def fit_lpp(
    rows: Rows, subjects: Array | None, components: int, neighbours: int, ridge: float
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
        sums = _neighbour_sums(rows, min(neighbours, len(rows) - 1))
    else:
        sums = reduce_tasks("LPP", _sum_subjects, add_all, subject_shares(subjects), rows)
    spread, linked = sums / len(rows)
    roughness = spread - (linked + linked.T) / 2
    added = max(ridge * np.trace(roughness), _LEAST_RIDGE * np.trace(spread)) / len(spread)
    # Solved for 1/λ, which needs only the ridged side to be definite and scales the axes by it.
    inverses, axes = eigh(spread, roughness + added * np.eye(len(spread)))
    kept = np.flatnonzero(inverses > 0)[::-1][:components]
    is_published = subjects is None or not ridge
    lengths = np.sqrt(inverses[kept] * len(rows)) if is_published else 1
    return axes[:, kept] / lengths, 1 / inverses[kept]


def _sum_subjects(share: tuple[Array, Array], rows: Rows) -> Array:
    """XᵀDX and XᵀWX of whole subjects: D is the identity, and W leaves each subject's sum."""
    sums, spread = subject_moments(share, rows)
    return np.stack([spread, sums.T @ (sums / np.bincount(share[1])[:, None])])


def _neighbour_sums(rows: Rows, neighbours: int) -> Array:
    from scipy.sparse import csr_array

    count, runs = len(rows), row_blocks(len(rows), TASK_ROWS)
    found = zip(*map_tasks("neighbours", _nearest, runs, rows, neighbours), strict=True)
    nearest, squares, own_squares = (np.concatenate(parts).ravel() for parts in found)
    links = (np.repeat(np.arange(count), neighbours), nearest)
    mean_square = 2 * own_squares.sum() / (count - 1)
    one_way = csr_array((np.exp(-squares / (2 * mean_square)), links), shape=(count, count))
    graph = one_way.maximum(one_way.T)
    return reduce_tasks("LPP", _sum_links, add_all, [(run, graph[run]) for run in runs], rows)


def _nearest(run: slice, rows: Rows, neighbours: int) -> tuple[Array, Array, Array]:
    """Each row's nearest others, their squared distances, and its own squared length."""
    own, queries = np.r_[run], rows[run].astype(np.float64)
    lengths = np.square(queries).sum(axis=1, keepdims=True)
    nearest = np.zeros((len(own), neighbours), np.int64)
    best = np.full(nearest.shape, np.inf)
    for part in row_blocks(len(rows)):
        others, block = np.r_[part], rows[part].astype(np.float64)
        squares = np.maximum(lengths + np.square(block).sum(axis=1) - 2 * queries @ block.T, 0)
        squares[own[:, None] == others] = np.inf
        # After the first blocks, few rows still find anything nearer.
        better = np.flatnonzero(squares.min(axis=1) < best[:, -1])
        pooled = np.hstack([best[better], squares[better]])
        names = np.hstack([nearest[better], np.tile(others, (len(better), 1))])
        order = np.argsort(pooled, axis=1, kind="stable")[:, :neighbours]
        best[better] = np.take_along_axis(pooled, order, axis=1)
        nearest[better] = np.take_along_axis(names, order, axis=1)
    return nearest, best, lengths


def _sum_links(share: tuple[slice, Any], rows: Rows) -> Array:
    """What some rows of a sparse W add to XᵀDX and XᵀWX."""
    run, links = share
    own, others = rows[run].astype(np.float64), np.unique(links.indices)
    pulled = np.zeros_like(own)
    for part in row_blocks(len(others), TASK_ROWS):
        pulled += links[:, others[part]] @ rows[others[part]]
    return np.stack([own.T @ (own * links.sum(axis=1)[:, None]), own.T @ pulled])
