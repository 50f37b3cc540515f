"""Lay out rows of histogram counts for the comparators of counts.

Targets are transposed into panels, so that a vector holds one bin of many targets. Queries are
reduced to the distinct counts in each bin, which are few. A comparator can then compute each
count's terms once for a panel, and have every query look them up.
"""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import ceil_divide, frozen, odd_pitch, padded_empty
from distlbp.kernels.jit import kernel
from distlbp.kernels.simd import item, put

#: The number of uint16 values in a cache line.
_LINE = 32

# A multiplicative hash, from 32 bits to 14.
_BUCKETS = 2**14
_HASH_FACTOR = 0x9E3779B1
_HASH_SHIFT = 18


def transposed_panels(rows: Array, lanes: int, order: Array | None = None) -> Array:
    """Turn uint16 (rows, features) into (panels, features, lanes): one row in each lane.

    `lanes` is a multiple of 32, and lanes beyond the last row are padding.
    `order` permutes the features.
    """
    panels = padded_empty((ceil_divide(len(rows), lanes), rows.shape[1], lanes), np.uint16)
    if len(rows) % lanes:
        panels[-1] = 0
    places = np.arange(rows.shape[1]) if order is None else np.argsort(order)
    # Rows are copied in bands that fill a cache line of the panel. These are the bands' offsets.
    firsts = np.arange(0, len(rows), _LINE)
    origins = firsts // lanes * rows.shape[1] * lanes + firsts % lanes
    _transpose(frozen(rows, np.uint16), origins, places * lanes, panels)
    return panels


def distinct_values(
    rows: Array, firsts: Array, seconds: Array, group: int = 1
) -> tuple[Array, Array, Array]:
    """List the distinct values in pairs of columns. A value may occasionally be listed twice.

    Parameters
    ----------
    rows : uint16 (rows, columns)
    firsts, seconds : integer (pairs,), the two columns of each pair, which may be the same
    group : this many consecutive pairs share a lookup table; ``group * rows`` is at most 2¹⁶

    Returns
    -------
    values : uint16 (entries, 2), the entries of one pair after those of another
    starts : int64 (pairs + 1,), the first entry of each pair
    slots : uint16 (pairs, rows or more), each row's entry, counted from the first of its group
    """
    assert group * len(rows) <= 2**16
    values = np.empty(len(firsts) * len(rows), np.uint32)
    starts = np.zeros(len(firsts) + 1, int)
    pitch = odd_pitch(len(rows), 2) if len(rows) > _LINE else len(rows)
    slots = np.empty((len(firsts), pitch), np.uint16)
    group_firsts = np.arange(len(firsts)) // group * group
    columns = frozen(np.c_[firsts, seconds, group_firsts], np.int64)
    latest = np.full(_BUCKETS, -1)
    _list_values(frozen(rows, np.uint16), columns, latest, values, starts, slots)
    packed = values[: starts[-1]].astype("<u4", copy=False)
    return packed.view("<u2").reshape(-1, 2), starts, slots


@kernel
def _transpose(rows: Array, origins: Array, places: Array, panels: Array) -> None:
    """Copy each band of rows to `panels`, at the band's origin plus each feature's place."""
    last = rows.shape[0] - 1
    features = rows.shape[1]
    for band in range(origins.size):
        first = band * _LINE
        for feature in range(features):
            target = item(origins, band) + item(places, feature)
            for k in range(_LINE):
                row = first + k if first + k < last else last
                put(panels, target + k, item(rows, row * features + feature))


@kernel
def _list_values(
    rows: Array,
    columns: Array,
    latest: Array,
    values: Array,
    starts: Array,
    slots: Array,
) -> None:
    """Fill the outputs of `distinct_values`, with a pair's two counts packed into 32 bits.

    A row of `columns` holds a pair's two columns and the first pair of its group. `latest` is a
    hash table, in which a bucket holds ``entry << 32 | value``.
    """
    count = 0
    length = rows.shape[1]
    for pair in range(columns.shape[0]):
        first = item(columns, 3 * pair)
        second = item(columns, 3 * pair + 1)
        start = count
        group_start = item(starts, item(columns, 3 * pair + 2))
        for row in range(rows.shape[0]):
            value = item(rows, row * length + first) + item(rows, row * length + second) * 0x10000
            # A collision evicts the older value, which is then listed again. That only costs time.
            bucket = (value * _HASH_FACTOR >> _HASH_SHIFT) & (_BUCKETS - 1)
            found = item(latest, bucket)
            entry = found >> 32
            if entry < start or found & 0xFFFFFFFF != value:
                entry = count
                count = count + 1
                put(latest, bucket, entry << 32 | value)
                put(values, entry, value)
            put(slots, pair * slots.shape[1] + row, entry - group_start)
        put(starts, pair + 1, count)
