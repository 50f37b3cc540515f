"""Principal components of more rows than one process can hold.

With centred rows X, they are the leading eigenvectors of the scatter matrix XᵀX. Tasks sum that
matrix, or its product with a few vectors, over blocks of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.learning.row_blocks import SERIAL, ReadableRows, TaskRunner, add_all, blocks_of_tasks

#: Rows up to this long get exact components: from XᵀX, or from XXᵀ if that is smaller.
MOST_EXACT_LENGTH = 2048
#: Longer rows get this many passes of subspace iteration (Halko, Martinsson and Tropp 2011).
_PASSES = 4
#: Products are float32, so a smaller share of the largest variance is rounding error.
_LEAST_VARIANCE = 1e-6


@dataclass(frozen=True)
class Pca:
    """Principal components.

    Attributes
    ----------
    mean : float64 (length,)
    axes : float64 (length, components), orthonormal; each one's largest element is positive
    variances : float64 (components,), falling
    """

    mean: Array
    axes: Array
    variances: Array

    def reduce(self, rows: Array) -> Array:
        """The rows' components, as float32."""
        reduced: Array = (rows - self.mean).astype(np.float32) @ self.axes.astype(np.float32)
        return reduced


def fit_pca(rows: ReadableRows, components: int, seed: int, runner: TaskRunner = SERIAL) -> Pca:
    """Find the leading principal components of (rows, length); fewer if their rank is lower.

    A task holds one block of rows and a few arrays the size of the axes.
    """
    count, length = rows.shape
    tasks = blocks_of_tasks(count)
    mean = runner.sum("mean", _column_sums, tasks, rows) / count

    def scatter_times(basis: Array | None) -> Array:
        return runner.sum("covariance", _scatter, tasks, rows, mean, basis)

    if count < length <= MOST_EXACT_LENGTH:
        squares, axes = _singular_vectors((rows[:] - mean).T, _LEAST_VARIANCE)
        squares = squares[:components]
        axes = fixed_signs(axes[:, :components])
    elif length <= MOST_EXACT_LENGTH:
        squares, axes = leading_eigenvectors(scatter_times(None), components)
    else:
        squares, axes = _subspace_iteration(scatter_times, (count, length), components, seed)
    if not len(squares):
        raise DistlbpError(f"Nothing can be learnt: all {count:,} training images look the same.")
    return Pca(mean, axes, squares / (count - 1))


def principal_axes(centred: Array, components: int) -> Array:
    """The leading axes (length, up to `components`) of float32 rows that fit in memory."""

    def scatter_times(basis: Array) -> Array:
        product: Array = centred.T @ (centred @ basis)
        return product

    return _subspace_iteration(scatter_times, centred.shape, components, seed=0)[1]


def leading_eigenvectors(
    matrix: Array, most: int, least_share: float = _LEAST_VARIANCE
) -> tuple[Array, Array]:
    """The `most` largest eigenvalues of a symmetric matrix, and their vectors as columns.

    Those under `least_share` of the largest are left out.
    """
    values, vectors = np.linalg.eigh(matrix)
    kept = np.flatnonzero(values > values.max(initial=0) * least_share)[::-1][:most]
    return values[kept], fixed_signs(vectors[:, kept])


def fixed_signs(axes: Array) -> Array:
    """Flip columns so that the element of largest magnitude is positive."""
    if not axes.size:
        return axes
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=0)[None], axis=0)
    flipped: Array = np.ascontiguousarray(axes * np.sign(largest))
    return flipped


def _subspace_iteration(
    scatter_times: Callable[[Array], Array], shape: tuple[int, int], components: int, seed: int
) -> tuple[Array, Array]:
    """The leading eigenvalues and vectors of XᵀX, from X's shape and the map from B to XᵀXB."""
    count, length = shape
    width = min(components + max(16, components // 8), count + 16, length)
    sketch = np.random.default_rng(seed).standard_normal((length, width))
    for _ in range(_PASSES):
        basis = _singular_vectors(sketch)[1].astype(np.float32)
        sketch = scatter_times(basis).astype(np.float64, copy=False)
    # Nyström's approximation of the scatter gains half a pass over projecting it.
    values, vectors = leading_eigenvectors(basis.T @ sketch, width)
    squares, axes = _singular_vectors(sketch @ (vectors / np.sqrt(values)), _LEAST_VARIANCE)
    return squares[:components], fixed_signs(axes[:, :components])


def _singular_vectors(tall: Array, least_share: float = _LEAST_VARIANCE**2) -> tuple[Array, Array]:
    """Squared singular values and left vectors, several times faster than by SVD or QR."""
    squares, vectors = leading_eigenvectors(tall.T @ tall, tall.shape[1], least_share)
    return squares, tall @ (vectors / np.sqrt(squares))


def _column_sums(blocks: Sequence[slice], rows: ReadableRows) -> Array:
    return add_all([rows[block].sum(axis=0, dtype=np.float64) for block in blocks])


def _scatter(
    blocks: Sequence[slice], rows: ReadableRows, mean: Array, basis: Array | None
) -> Array:
    """The scatter matrix of some rows about `mean`, times `basis` if there is one."""
    total = np.zeros((len(mean), len(mean)) if basis is None else basis.shape)
    for block in blocks:
        centred = (rows[block] - mean).astype(np.float32)
        total += centred.T @ (centred if basis is None else centred @ basis)
    return total
