"""Weights for the regions of a face, from how well each tells the training subjects apart."""

import numpy as np

from distlbp.arrays import Array
from distlbp.learning.shares import Rows, add_all, check_subjects, subject_moments, subject_shares
from distlbp.runtime.tasks import reduce_tasks

#: Of a region's variance. Keeps the ratio finite where every subject's images are duplicates.
_LEAST_WITHIN = 1e-6


def fit_region_weights(rows: Rows, subjects: Array, regions: int) -> Array:
    """The root of each region's variance between subjects over that within them.

    Parameters
    ----------
    rows : numbers (rows, regions × bins), region by region
    subjects : labels (rows,)

    Returns
    -------
    float64 (regions,), the largest being 1; all 1 if no region tells subjects apart
    """
    check_subjects(subjects, "Learning region weights", "use equal weights")
    shares = subject_shares(subjects)
    sums, squares, explained = reduce_tasks("variances", _sum_columns, add_all, shares, rows)
    count, people = len(subjects), len(np.unique(subjects))
    overall = (squares - sums**2 / count).reshape(regions, -1).sum(axis=1) / (count - 1)
    within = (squares - explained).reshape(regions, -1).sum(axis=1) / (count - people)
    # A region that never changes keeps only the rounding error of these differences.
    varies = overall > 1e-12 * squares.reshape(regions, -1).sum(axis=1) / count
    within = np.where(varies, np.maximum(within, _LEAST_WITHIN * overall), np.inf)
    weights: Array = np.sqrt(np.maximum(overall / within - 1, 0))
    return weights / weights.max() if weights.any() else np.ones(regions)


def _sum_columns(share: tuple[Array, Array], rows: Rows) -> Array:
    """For whole subjects: each column's sum, its squares, and the part their means explain."""
    counts, (sums, squares) = np.bincount(share[1]), subject_moments(share, rows, diagonal=True)
    return np.stack([sums.sum(axis=0), squares, (sums**2 / counts[:, None]).sum(axis=0)])
