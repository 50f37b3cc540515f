"""Exact inner products, with an offset for each row.

Vectors are rounded to integers of norm under 4,096. A product is then an integer under 2²⁴, which
float32 holds exactly. 16-bit integers also take half the memory of floats, and half the time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.paired_products import paired_products
from distlbp.kernels.vectors import REGISTER_BYTES, convert, load, reinterpret, splat, store

MOST_NORM = 4096
#: Offsets are int32, kept in a row's last two int16 columns.
OFFSET_COLUMNS = 2
# Four queries' sums, and the targets, must stay in registers: AVX-512 has 32, the others 16.
_LANES = 64 if REGISTER_BYTES == 64 else REGISTER_BYTES // 2
_QUERIES = 4


def gain_for(largest_norm: float, length: int) -> float:
    """The factor that brings vectors up to `largest_norm` just under the limit once rounded."""
    return float((MOST_NORM - 1 - np.sqrt(length) / 2) / largest_norm)


def integer_rows(vectors: Array, gain: float, offsets: Array | None = None) -> Array:
    """Round float vectors (rows, length), and their offsets, into int16 (rows, length + 2).

    `InnerProduct(gain)` then scores about ``a @ b + offset_a + offset_b``. A vector longer than
    `gain` allows for is shortened to fit.
    """
    if not np.isfinite(vectors).all():
        raise DistlbpError("Feature vectors must be finite; got NaN or infinity.")
    scaled = vectors.astype(np.float64) * gain
    norms = np.sqrt(np.square(scaled).sum(axis=1, keepdims=True))
    limit = gain_for(1, vectors.shape[1])
    rows = np.zeros((len(vectors), vectors.shape[1] + OFFSET_COLUMNS), np.int16)
    rows[:, :-OFFSET_COLUMNS] = np.rint(scaled * (limit / np.maximum(norms, limit)))
    if offsets is not None:
        whole = np.rint(np.clip(offsets * gain**2, -(2**30), 2**30)).astype("<i4")
        rows[:, -OFFSET_COLUMNS:] = whole[:, None].view("<i2")
    return rows


def unit_rows(vectors: Array) -> Array:
    """Rows for cosine scores under `cosine(length)`. A zero vector scores 0."""
    vectors = vectors.astype(np.float64)
    norms = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
    return integer_rows(vectors / np.where(norms > 0, norms, 1), gain_for(1, vectors.shape[1]))


@dataclass(frozen=True)
class InnerProduct(Comparator):
    """``(a @ b + offset_a + offset_b) / gain**2`` over rows from `integer_rows`."""

    name = "inner-product"

    gain: float

    def prepare(self, targets: Array) -> tuple[Array, Array, int]:
        pairs, offsets = _split(targets, _LANES)
        panels = with_slack((len(pairs) // _LANES, pairs.shape[1], _LANES), np.int32)
        panels[:] = pairs.reshape(len(panels), _LANES, pairs.shape[1]).transpose(0, 2, 1)
        return frozen(panels, np.int32), offsets, len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, Array, int]) -> Array:
        panels, target_offsets, target_count = prepared
        pairs, offsets = _split(queries, _QUERIES)
        scores = with_slack((len(pairs), len(target_offsets)), np.float32)
        _multiply(pairs, offsets, panels, target_offsets, np.float32(self.gain**-2), scores)
        return scores[: len(queries), :target_count]

    def pairs(self, queries: Array, targets: Array) -> Array:
        (a, a_offsets), (b, b_offsets) = _split(queries, 1), _split(targets, 1)
        sums = _multiply_pairs(a.view(np.int16), b.view(np.int16))
        scores: Array = (sums + (a_offsets + b_offsets)) * np.float32(self.gain**-2)
        return scores


def cosine(length: int) -> InnerProduct:
    return InnerProduct(gain_for(1, length))


def _split(rows: Array, multiple: int) -> tuple[Array, Array]:
    """Two elements to an int32, and float32 offsets, padded to a multiple of rows."""
    count, length = -(-len(rows) // multiple) * multiple, rows.shape[1] - OFFSET_COLUMNS
    vectors, offsets = np.zeros((count, length + length % 2), np.int16), np.zeros(count, np.float32)
    vectors[: len(rows), :length] = rows[:, :length]
    offsets[: len(rows)] = np.ascontiguousarray(rows[:, length:]).view("<i4")[:, 0]
    return vectors.view(np.int32), offsets


@inline
def _terms(targets: Any, pair: Any) -> Any:
    return paired_products(targets, reinterpret(splat(pair, _LANES), np.int16))


@inline
def _scores(sums: Any, query_offset: Any, target_offsets: Any, scale: Any) -> Any:
    # The offsets are added first, so that swapping the two rows rounds alike.
    offsets = splat(query_offset, _LANES) + target_offsets
    return (convert(sums, np.float32) + offsets) * splat(scale, _LANES)


@kernel
def _multiply_pairs(queries: Array, targets: Array) -> Array:
    sums = np.empty(len(queries), np.float32)
    for pair in range(len(queries)):
        a, b, total = queries[pair], targets[pair], np.int32(0)
        for k in range(len(a)):
            total = np.int32(total + np.int32(a[k]) * np.int32(b[k]))
        sums[pair] = total
    return sums


@kernel
def _multiply(
    queries: Array, offsets: Array, panels: Array, target_offsets: Array, scale: Any, scores: Array
) -> None:
    pairs, pitch = queries.shape[1], scores.shape[1]
    for panel in range(len(panels)):
        for query in range(0, len(queries), _QUERIES):
            sums0 = sums1 = sums2 = sums3 = splat(np.int32(0), _LANES)
            # An unsigned index spares numba's test for negative ones.
            for k in range(np.uint64(pairs)):
                packed = load(panels, (panel * pairs + np.int64(k)) * _LANES, _LANES)
                targets = reinterpret(packed, np.int16)
                sums0 = sums0 + _terms(targets, queries[query, k])
                sums1 = sums1 + _terms(targets, queries[query + 1, k])
                sums2 = sums2 + _terms(targets, queries[query + 2, k])
                sums3 = sums3 + _terms(targets, queries[query + 3, k])
            others, at = (
                load(target_offsets, panel * _LANES, _LANES),
                query * pitch + panel * _LANES,
            )
            store(scores, at, _scores(sums0, offsets[query], others, scale))
            store(scores, at + pitch, _scores(sums1, offsets[query + 1], others, scale))
            store(scores, at + 2 * pitch, _scores(sums2, offsets[query + 2], others, scale))
            store(scores, at + 3 * pitch, _scores(sums3, offsets[query + 3], others, scale))
