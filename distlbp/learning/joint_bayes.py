"""The joint Bayesian score (Chen, Cao, Wang, Wen and Sun 2012), as an inner product.

A row is its subject's mean plus a deviation, both Gaussian. On axes where the deviations have
variance 1 and the means variance b, the log likelihood ratio of "same subject" to "different
subjects" is, up to a constant, the sum of ``c x y - c b (x² + y²) / (2 b + 2)`` with
``c = b / (2 b + 1)``: an inner product, and an offset for each row.
"""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.inner_product import gain_for, integer_rows
from distlbp.learning.pca import fixed_signs
from distlbp.learning.projection import row_norms
from distlbp.learning.subject_statistics import Covariances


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
    """The factor by which `joint_rows` scales vectors to integers, with room for the longest."""
    largest = variances.max()
    longest = np.sqrt(len(variances) * largest * (1 + largest) / (2 * largest + 1))
    return gain_for(longest, len(variances))


def joint_rows(coordinates: Array, variances: Array) -> Array:
    """Rows that `InnerProduct(joint_gain(variances))` scores by their log likelihood ratio.

    `variances` (axes,) holds b. Each row of `coordinates` (rows, axes) is first scaled to the
    length that the model expects (Garcia-Romero and Espy-Wilson 2011). Otherwise faces near the
    mean would match everyone.
    """
    lengths = row_norms(coordinates / np.sqrt(len(variances) * (1 + variances)))
    scaled = coordinates / np.where(lengths > 0, lengths, 1)[:, None]
    vectors = scaled * np.sqrt(variances / (2 * variances + 1))
    offsets = -np.square(row_norms(vectors * np.sqrt(variances / (2 * variances + 2))))
    return integer_rows(vectors, joint_gain(variances), offsets)
