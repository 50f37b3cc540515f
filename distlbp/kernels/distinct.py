"""The distinct counts in each column of a block of queries.

Histogram bins take few values. A comparator can therefore work out each value's terms once for a
panel of targets, and have every query look them up.
"""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import item, put

_BUCKETS, _HASH_FACTOR, _HASH_SHIFT = 2**14, 0x9E3779B1, 18
_LINE_SLOTS = 32


def distinct_values(
    rows: Array, firsts: Array, seconds: Array, group: int = 1
) -> tuple[Array, Array, Array]:
    """List the values of pairs of columns. A value is now and then listed again.

    Parameters
    ----------
    rows : uint16 (rows, columns)
    firsts, seconds : the two columns of each pair, which may be the same
    group : so many pairs number their entries together; times the rows, at most 2¹⁶

    Returns
    -------
    values : uint16 (entries, 2), one pair's after another's
    starts : int64 (pairs + 1,), the first entry of each pair
    slots : uint16 (pairs, rows or more), each row's entry, counted from its group's first
    """
    assert group * len(rows) <= 2**16
    values, starts = np.empty(len(firsts) * len(rows), np.uint32), np.zeros(len(firsts) + 1, int)
    # An odd number of cache lines, so that one row's slots do not share a cache set.
    pitch = (
        (len(rows) // _LINE_SLOTS + 1 | 1) * _LINE_SLOTS if len(rows) > _LINE_SLOTS else len(rows)
    )
    slots = np.empty((len(firsts), pitch), np.uint16)
    leaders = np.arange(len(firsts)) // group * group
    columns, latest = frozen(np.c_[firsts, seconds, leaders], np.int64), np.full(_BUCKETS, -1)
    _list_values(frozen(rows, np.uint16), columns, latest, values, starts, slots)
    return values[: starts[-1]].astype("<u4", copy=False).view("<u2").reshape(-1, 2), starts, slots


@kernel
def _list_values(
    rows: Array,
    columns: Array,
    latest: Array,
    values: Array,
    starts: Array,
    slots: Array,
) -> None:
    count, length = 0, rows.shape[1]
    for pair in range(columns.shape[0]):
        first, second = item(columns, 3 * pair), item(columns, 3 * pair + 1)
        start, least = count, item(starts, item(columns, 3 * pair + 2))
        for row in range(rows.shape[0]):
            value = item(rows, row * length + first) + item(rows, row * length + second) * 0x10000
            # Of values that share a bucket only the latest is found, which costs time alone.
            bucket = value * _HASH_FACTOR >> _HASH_SHIFT & _BUCKETS - 1
            found = item(latest, bucket)
            entry = found >> 32
            if entry < start or found & 0xFFFFFFFF != value:
                entry, count = count, count + 1
                put(latest, bucket, entry << 32 | value)
                put(values, entry, value)
            put(slots, pair * slots.shape[1] + row, entry - least)
        put(starts, pair + 1, count)
