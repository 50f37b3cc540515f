"""The joint Bayesian score (Chen, Cao, Wang, Wen and Sun 2012), as an inner product.

A row is its subject's mean plus a deviation, both Gaussian. On axes where the deviations have
variance 1 and the means variance b, the log likelihood ratio of "same subject" to "different
subjects" is, up to a constant, the sum of ``c x y - c b (x² + y²) / (2 b + 2)`` with
``c = b / (2 b + 1)``: an inner product, and an offset for each row.
"""

from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.inner_product import gain_for, integer_rows
from distlbp.learning.pca import fixed_signs
from distlbp.learning.projection import row_norms
from distlbp.learning.shares import Rows, add_all, subject_moments, subject_shares
from distlbp.runtime.tasks import reduce_tasks

#: A subject with more images counts as this many, so that a few people do not set the metric.
MOST_SUBJECT_WEIGHT = 50
#: Less than this share of the variance within subjects is rounding error.
_LEAST_WITHIN = 1e-9


@dataclass(frozen=True)
class Covariances:
    """Of the subjects' means about `mean`, and of rows about their subject's mean."""

    mean: Array
    between: Array
    within: Array


def subject_covariances(rows: Rows, subjects: Array) -> Covariances:
    """In one pass on the workers. `subjects` are numbered from 0, and one has two rows or more."""
    sizes = np.bincount(subjects)
    sums = reduce_tasks("subjects", _sum_subjects, add_all, subject_shares(subjects), rows)
    mean, (between, within) = sums[0] / len(sizes), np.split(sums[1:], 2)
    between = between / len(sizes) - np.outer(mean, mean)
    within = within / ((sizes - 1) * _row_weights(sizes)).sum()
    if np.trace(within) <= _LEAST_WITHIN * np.trace(between):
        raise DistlbpError(
            "Nothing can be learnt: each subject's training images are copies of one picture. "
            "Add different images of the same people."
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


def _row_weights(sizes: Array) -> Array:
    weights: Array = np.minimum(1, MOST_SUBJECT_WEIGHT / sizes)
    return weights


def _sum_subjects(share: tuple[Array, Array], rows: Rows) -> Array:
    """Stacked: the sum of the subjects' means, their scatter, and the scatter about them."""
    sizes = np.bincount(share[1])
    sums, products = subject_moments(share, rows, _row_weights(sizes))
    means = sums / sizes[:, None]
    weighted = means * np.sqrt(sizes * _row_weights(sizes))[:, None]
    return np.vstack([means.sum(axis=0), means.T @ means, products - weighted.T @ weighted])
