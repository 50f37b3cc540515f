"""The people that genuine pairs make of unnamed samples."""

import numpy as np

from distlbp.arrays import Array


def linked_groups(first: Array, second: Array, count: int) -> Array:
    """The group of each of `count` rows, numbered in the order of their first rows.

    These are SciPy's `connected_components`, whose import takes longer than any list does here.
    """
    roots = np.arange(count)
    while not np.array_equal(one := roots[first], other := roots[second]):
        np.minimum.at(roots, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
    return np.asarray((roots == np.arange(count)).cumsum()[roots] - 1)
