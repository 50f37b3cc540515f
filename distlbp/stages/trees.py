"""Random trees, which pair each of many short rows of integers with some that are near it."""

import numpy as np

from distlbp.arrays import Array, sorted_distinct
from distlbp.stages.pictures import row_groups

_WINDOW = 6
#: A key's projection lies within half of 2 to this power from 0.
_PROJECTION_BITS = 17
#: So many rows stay in the cache.
AT_ONCE = 2048


def nearest_in_tree(seed: int, keys: Array) -> Array:
    """Halve the rows again and again along random directions, and pair those that end up close.

    Each row gets its nearest on either side. Pairs are ``lower * rows + higher``, in order.
    `keys` is int16, not negative, and each of its rows sums to less than 2 ** 16.
    """
    count, order = len(keys), _tree_order(seed, keys)
    places, steps = np.arange(count), np.arange(1, _WINDOW + 1)[: count - 1]
    ahead = np.empty((len(steps), count), np.int32)
    for block in row_groups(places, AT_ONCE):
        near = keys.take(order.take(np.arange(block[0], block[-1] + 1 + _WINDOW), mode="wrap"), 0)
        for step in steps:
            ahead[step - 1, block] = squares(near[: len(block)] - near[step : step + len(block)])
    behind = np.array([np.roll(ahead[step - 1], step) for step in steps])
    nearest = np.array([steps[ahead.argmin(axis=0)], -steps[behind.argmin(axis=0)]])
    others = order.take(places + nearest, mode="wrap")
    return sorted_distinct((np.minimum(order, others) * count + np.maximum(order, others)).ravel())


def squares(rows: Array) -> Array:
    wide = rows.astype(np.int32)
    return np.asarray(np.einsum("ij,ij->i", wide, wide))


def _tree_order(seed: int, keys: Array) -> Array:
    rng, count = np.random.default_rng(seed), len(keys)
    levels, signs = range((count // _WINDOW).bit_length() + 1), np.array([-1, 1], np.int32)
    directions = np.array([rng.choice(signs, keys.shape[1]) for _ in levels])
    order = places = np.arange(count)
    for level, along in zip(levels, _projections(directions, keys), strict=True):
        # Integers that end in their place in the node sort stably, far faster than by `lexsort`.
        nodes = (places << level) // count
        starts, bits = -(-nodes * count >> level), ((count >> level) + 1).bit_length()
        ranked = np.sort((nodes << _PROJECTION_BITS | along[order]) << bits | places - starts)
        order = order[starts + (ranked & (1 << bits) - 1)]
    return order


def _projections(directions: Array, keys: Array) -> Array:
    """(directions, rows), shifted to be positive. Sums of one sign fit 16 bits, which are quick."""
    taken = np.vstack([directions > 0, np.ones(keys.shape[1], bool)]).astype(np.uint16)
    blocks = (np.ascontiguousarray(block.T, np.uint16) for block in row_groups(keys, AT_ONCE))
    sums = np.hstack([np.einsum("lk,kf->lf", taken, block) for block in blocks], dtype=np.int32)
    return np.asarray(2 * sums[:-1] - (sums[-1] - (1 << _PROJECTION_BITS - 1)))
