"""The joint Bayesian score (Chen, Cao, Wang, Wen and Sun 2012), as an inner product.

A row is its subject's mean plus a deviation, both Gaussian. On axes where the deviations have
variance 1 and the means variance b, the log likelihood ratio of "same subject" to "different
subjects" is, up to a constant, the sum of ``c x y - c b (x² + y²) / (2 b + 2)`` with
``c = b / (2 b + 1)``: an inner product, and an offset for each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.inner_product import gain_for, integer_rows
from distlbp.learning.pca import Pca, fixed_signs
from distlbp.learning.projection import row_norms
from distlbp.learning.shares import row_runs
from distlbp.runtime.tasks import reduce_tasks
from distlbp.stores.chunks import ChunkedArray

#: A subject with more images counts as this many, so that a few people do not set the metric.
MOST_SUBJECT_WEIGHT = 10
#: Less than this share of the variance within subjects is rounding error.
_LEAST_WITHIN = 1e-9


@dataclass(frozen=True)
class Covariances:
    """Of the subjects' means about `mean`, and of rows about their subject's mean."""

    mean: Array
    between: Array
    within: Array


def subject_covariances(stage: str, rows: ChunkedArray, subjects: Array, pca: Pca) -> Covariances:
    """The covariances of the principal components of `rows`, in one pass on the workers.

    `subjects` (rows,) are numbered from 0, and one at least has two rows.
    """
    sizes = np.bincount(subjects)
    sums = reduce_tasks(stage, _sum_run, _merge, row_runs(rows), rows, subjects, sizes, pca)
    mean = sums.means / len(sizes)
    between = sums.between / len(sizes) - np.outer(mean, mean)
    within = sums.within / ((sizes - 1) * _row_weights(sizes)).sum()
    if np.trace(within) <= _LEAST_WITHIN * pca.variances.sum():
        raise DistlbpError(
            f"Nothing can be learnt in {stage}: each subject's training images are copies of "
            "one picture. Add different images of the same people."
        )
    return Covariances(mean, between, within)


def joint_axes(covariances: Covariances, ridge: float) -> tuple[Array, Array]:
    """Axes (length, length) that whiten `within` and make `between` diagonal, and that diagonal.

    `ridge` times its mean variance is first added to `within`. The largest variance comes first.
    """
    within = covariances.within
    ridged = within + ridge * np.trace(within) / len(within) * np.eye(len(within))
    whitening = np.linalg.inv(np.linalg.cholesky(ridged)).T
    variances, rotation = np.linalg.eigh(whitening.T @ covariances.between @ whitening)
    return fixed_signs(whitening @ rotation[:, ::-1]), np.maximum(variances[::-1], 0)


def joint_gain(variances: Array) -> float:
    """The gain of `joint_rows`, which leaves room for the longest vector that they can hold."""
    largest = variances.max()
    longest = np.sqrt(len(variances) * largest * (1 + largest) / (2 * largest + 1))
    return gain_for(longest, len(variances))


def joint_rows(coordinates: Array, variances: Array) -> Array:
    """Rows that `InnerProduct(joint_gain(variances))` scores by their log likelihood ratio.

    Each row of `coordinates` (rows, axes) is first scaled to the length that the model expects
    (Garcia-Romero and Espy-Wilson 2011). Otherwise faces near the mean would match everyone.
    """
    lengths = row_norms(coordinates / np.sqrt(len(variances) * (1 + variances)))
    scaled = coordinates / np.where(lengths > 0, lengths, 1)[:, None]
    vectors = scaled * np.sqrt(variances / (2 * variances + 1))
    offsets = -np.square(row_norms(vectors * np.sqrt(variances / (2 * variances + 2))))
    return integer_rows(vectors, joint_gain(variances), offsets)


@dataclass(frozen=True)
class _Sums:
    """Sums over some rows. A subject is open, and kept apart, until all its rows are in."""

    within: Array
    between: Array
    means: Array
    open_subjects: Array
    open_sums: Array
    open_sizes: Array
    #: How many rows of each open subject are in.
    open_counts: Array


def _row_weights(sizes: Array) -> Array:
    weights: Array = np.minimum(1, MOST_SUBJECT_WEIGHT / sizes)
    return weights


def _sum_run(
    run: Sequence[int], rows: ChunkedArray, subjects: Array, sizes: Array, pca: Pca
) -> _Sums:
    axes = pca.axes.astype(np.float32)
    parts: list[_Sums] = []
    for position in run:
        members = subjects[rows.layout.region((position, 0))[0]]
        block = ((rows.read((position, 0)) - pca.mean).astype(np.float32) @ axes).astype(float)
        weighted = block * np.sqrt(_row_weights(sizes[members]))[:, None]
        outer, ones = weighted.T @ weighted, np.ones_like(members)
        nothing = np.zeros_like(outer)
        parts.append(_Sums(outer, nothing, nothing[0], members, block, sizes[members], ones))
        parts = [_merge(parts)]
    return parts[0]


def _merge(parts: list[_Sums]) -> _Sums:
    def joined(name: str) -> Array:
        return np.concatenate([getattr(part, f"open_{name}") for part in parts])

    order = np.argsort(joined("subjects"), kind="stable")
    subjects, starts = np.unique(joined("subjects")[order], return_index=True)
    sums, counts = (np.add.reduceat(joined(name)[order], starts) for name in ("sums", "counts"))
    sizes = joined("sizes")[order][starts]
    done = counts == sizes
    means = sums[done] / sizes[done, None]
    weighted = means * np.sqrt(sizes * _row_weights(sizes))[done, None]
    return _Sums(
        sum(part.within for part in parts) - weighted.T @ weighted,
        sum(part.between for part in parts) + means.T @ means,
        sum(part.means for part in parts) + means.sum(axis=0),
        *(values[~done] for values in (subjects, sums, sizes, counts)),
    )
