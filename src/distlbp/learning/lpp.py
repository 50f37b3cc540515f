"""Locality preserving projections (He et al. 2005), after PCA.

With samples as the rows of X, a graph W, its row sums D and L = D − W, the axes solve
(XᵀLX + rI) a = λ XᵀDX a for the smallest λ. Tasks sum both matrices over shares of the graph that
the data alone fixes, so W is never dense and no result depends on the number of workers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import dask.array as da
import numpy as np

from distlbp.arrays import Array
from distlbp.learning.pca import Pca, fit_pca, fixed_signs
from distlbp.learning.shares import (
    TASK_ROWS,
    add_all,
    check_subjects,
    pieces,
    row_runs,
    subject_shares,
)
from distlbp.runtime.tasks import map_tasks, reduce_tasks
from distlbp.stores.chunks import ChunkedArray, Layout
from distlbp.stores.scratch import Scratch

Graph = Literal["supervised", "neighbours"]

#: Of XᵀDX's mean eigenvalue. Duplicates and a disconnected graph make XᵀLX singular.
_LEAST_RIDGE = 1e-9


@dataclass(frozen=True)
class Lpp:
    """``(rows - mean) @ axes``.

    Attributes
    ----------
    mean : float64 (length,)
    axes : float64 (length, components), each one's largest element positive. aᵀXᵀDXa = 1, as
        published; but with subjects and a ridge, a subject's samples differ equally along each.
    eigenvalues : float64 (components,), rising
    """

    mean: Array
    axes: Array
    eigenvalues: Array


def check_supervision(subjects: Array) -> None:
    check_subjects(subjects, "Supervised LPP", "set graph to neighbours, which needs no labels")


def fit_lpp(
    stage: str,
    rows: da.Array,
    subjects: Array | None,
    *,
    components: int,
    pca_components: int,
    neighbours: int,
    ridge: float,
    seed: int,
    scratch: Scratch,
) -> Lpp:
    """Find up to `components` axes that keep linked samples close.

    Parameters
    ----------
    stage : names the tasks and the checkpoints
    rows : numbers (rows, length) in equal blocks of whole rows
    subjects : labels (rows,). A subject's n samples are all linked, with weight 1/n. With None,
        samples are linked if either is among the other's `neighbours` nearest after PCA, with
        weight exp(−d²/2t²), where t² is the mean d² of all pairs. That search takes rows² time.
    components : 0 gives one fewer than the subjects, or without them as many as PCA keeps
    ridge : r as a share of XᵀLX's mean eigenvalue; 0 gives the published method
    """
    from scipy.linalg import eigh

    if subjects is not None:
        check_supervision(subjects)
    name = re.sub(r"\W+", "-", stage)
    spilled = scratch.spill(stage, f"{name}-rows", rows)
    pca = fit_pca(f"{stage} PCA", spilled, pca_components, seed=seed, scratch=scratch)
    reduced = ChunkedArray(scratch.location / f"{name}-reduced", _reduced_layout(spilled, pca))
    map_tasks(f"{stage} reduce", _reduce, row_runs(spilled), spilled, pca, reduced)

    if subjects is None:
        sums = _neighbour_sums(stage, reduced, neighbours, 2 * pca.variances.sum())
    else:
        sums = _subject_sums(stage, reduced, subjects)
        components = components or len(np.unique(subjects)) - 1
    spread, linked = sums / len(rows)
    roughness = spread - (linked + linked.T) / 2
    added = max(ridge * np.trace(roughness), _LEAST_RIDGE * np.trace(spread)) / len(spread)
    # Solved for 1/λ, which needs only the ridged side to be definite and scales the axes by it.
    inverses, vectors = eigh(spread, roughness + added * np.eye(len(spread)))
    kept = np.flatnonzero(inverses > 0)[::-1][: components or None]
    if subjects is None or not ridge:
        vectors[:, kept] /= np.sqrt(inverses[kept] * len(rows))
    return Lpp(pca.mean, fixed_signs(pca.axes @ vectors[:, kept]), 1 / inverses[kept])


def _reduced_layout(rows: ChunkedArray, pca: Pca) -> Layout:
    layout, length = rows.layout, len(pca.variances)
    return Layout(layout.dims, (layout.shape[0], length), (layout.chunks[0], length), "float64")


def _reduce(run: Sequence[int], rows: ChunkedArray, pca: Pca, reduced: ChunkedArray) -> None:
    for position in run:
        reduced.write((position, 0), (rows.read((position, 0)) - pca.mean) @ pca.axes)


def _subject_sums(stage: str, rows: ChunkedArray, subjects: Array) -> Array:
    return reduce_tasks(f"{stage} LPP", _sum_subjects, add_all, subject_shares(subjects), rows)


def _sum_subjects(share: tuple[Array, Array], rows: ChunkedArray) -> Array:
    """XᵀDX and XᵀWX of whole subjects: D is the identity, and W leaves each subject's sum."""
    members, owners = share
    counts, length = np.bincount(owners), rows.layout.shape[1]
    spread, sums = np.zeros((length, length)), np.zeros((len(counts), length))
    for part, piece in pieces(rows, members):
        spread += piece.T @ piece
        np.add.at(sums, owners[part], piece)
    return np.stack([spread, sums.T @ (sums / counts[:, None])])


def _neighbour_sums(stage: str, rows: ChunkedArray, neighbours: int, mean_square: float) -> Array:
    from scipy.sparse import csr_array

    count = rows.layout.shape[0]
    neighbours = min(neighbours, count - 1)
    runs = [range(at, min(at + TASK_ROWS, count)) for at in range(0, count, TASK_ROWS)]
    found = map_tasks(f"{stage} neighbours", _nearest, runs, rows, neighbours)
    nearest, squares = (np.concatenate(parts).ravel() for parts in zip(*found, strict=True))
    links = (np.repeat(np.arange(count), neighbours), nearest)
    one_way = csr_array((np.exp(-squares / (2 * mean_square)), links), shape=(count, count))
    graph = one_way.maximum(one_way.T)
    shares = [(run, graph[run.start : run.stop]) for run in runs]
    return reduce_tasks(f"{stage} LPP", _sum_links, add_all, shares, rows)


def _nearest(run: range, rows: ChunkedArray, neighbours: int) -> tuple[Array, Array]:
    """Each row's nearest others and their squared distances, both (rows, neighbours)."""
    own = np.array(run)
    queries = rows.take(own)
    query_squares = np.square(queries).sum(axis=1, keepdims=True)
    nearest = np.zeros((len(own), neighbours), np.int64)
    best = np.full(nearest.shape, np.inf)
    for position in range(rows.layout.grid[0]):
        block = rows.read((position, 0))
        others = position * rows.layout.chunks[0] + np.arange(len(block))
        squares = np.maximum(
            query_squares + np.square(block).sum(axis=1) - 2 * queries @ block.T, 0
        )
        squares[own[:, None] == others] = np.inf
        # After the first blocks, few rows still find anything nearer.
        better = np.flatnonzero(squares.min(axis=1) < best[:, -1])
        pooled = np.hstack([best[better], squares[better]])
        names = np.hstack([nearest[better], np.tile(others, (len(better), 1))])
        order = np.argsort(pooled, axis=1, kind="stable")[:, :neighbours]
        best[better] = np.take_along_axis(pooled, order, axis=1)
        nearest[better] = np.take_along_axis(names, order, axis=1)
    return nearest, best


def _sum_links(share: tuple[range, Any], rows: ChunkedArray) -> Array:
    """What some rows of a sparse W add to XᵀDX and XᵀWX."""
    run, links = share
    own, others = rows.take(np.array(run)), np.unique(links.indices)
    pulled = np.zeros_like(own)
    for part, piece in pieces(rows, others):
        pulled += links[:, others[part]] @ piece
    return np.stack([own.T @ (own * links.sum(axis=1)[:, None]), own.T @ pulled])
