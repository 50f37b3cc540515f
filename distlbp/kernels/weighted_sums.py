"""Sums of weighted rows, as pooling needs them."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel


def weighted_sums(rows: Array, weights: Array, owners: Array) -> Array:
    """float64 (owners, length): each owner's rows times their weights, added in their order."""
    sums = np.zeros((owners.max() + 1, rows.shape[1]))
    kind = np.float32 if rows.dtype == np.float32 else np.float64
    _add(frozen(rows, kind), frozen(weights, np.float64), frozen(owners, np.int64), sums)
    return sums


@kernel
def _add(rows: Array, weights: Array, owners: Array, sums: Array) -> None:
    for index in range(len(rows)):
        row, weight, total = rows[index], weights[index], sums[owners[index]]
        for k in range(len(row)):
            total[k] += weight * row[k]
