"""Principal components of more rows than one process can hold.

Tasks sum over fixed runs of rows and their sums are merged in a fixed tree, so the result does
not depend on the number of workers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.learning.shares import Rows, add_all, row_runs
from distlbp.runtime.tasks import reduce_tasks

#: Rows up to this long get exact components, from their covariance or, if fewer, their products.
MOST_EXACT_LENGTH = 2048
#: Longer rows get this many passes of subspace iteration (Halko, Martinsson and Tropp 2011).
_PASSES = 4
#: Products are float32, so a smaller share of the largest variance is rounding error.
_LEAST_VARIANCE = 1e-6


@dataclass(frozen=True)
class Pca:
    """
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


def fit_pca(rows: Rows, components: int, seed: int) -> Pca:
    """Find the leading principal components of (rows, length); fewer if their rank is lower.

    A task holds one block of rows and a few arrays the size of the axes.
    """
    count, length = rows.shape
    runs = row_runs(count)
    mean = reduce_tasks("mean", _column_sums, add_all, runs, rows) / count

    def scatter_times(basis: Array | None) -> Array:
        return reduce_tasks("covariance", _scatter, add_all, runs, rows, mean, basis)

    if count < length <= MOST_EXACT_LENGTH:
        squares, axes = _singular_vectors((rows[:] - mean).T, _LEAST_VARIANCE)
        squares, axes = squares[:components], fixed_signs(axes[:, :components])
    elif length <= MOST_EXACT_LENGTH:
        squares, axes = leading_eigenvectors(scatter_times(None), components)
    else:
        squares, axes = _iterate(scatter_times, (count, length), components, seed)
    if not len(squares):
        raise DistlbpError(f"Nothing can be learnt: all {count:,} training images look the same.")
    return Pca(mean, axes, squares / (count - 1))


def principal_axes(centred: Array, components: int) -> Array:
    """The leading axes (length, up to `components`) of float32 rows that fit in memory."""
    return _iterate(lambda basis: centred.T @ (centred @ basis), centred.shape, components, 0)[1]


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


def _iterate(
    scatter_times: Callable[[Array], Array], shape: tuple[int, int], components: int, seed: int
) -> tuple[Array, Array]:
    """The leading eigenvalues and vectors of the scatter matrix of rows of the given shape."""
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


def _column_sums(run: Sequence[slice], rows: Rows) -> Array:
    return add_all([rows[block].sum(axis=0, dtype=np.float64) for block in run])


def _scatter(run: Sequence[slice], rows: Rows, mean: Array, basis: Array | None) -> Array:
    """The scatter matrix of some rows about `mean`, times `basis` if there is one."""
    total = np.zeros((len(mean), len(mean)) if basis is None else basis.shape)
    for block in run:
        centred = (rows[block] - mean).astype(np.float32)
        total += centred.T @ (centred if basis is None else centred @ basis)
    return total
