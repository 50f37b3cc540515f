"""Inner products that BLAS computes exactly, with an offset for each row.

Vectors are rounded to integers of norm under 4,096. Every partial sum of a product is then an
integer under 2²⁴, which float32 holds exactly in whatever order BLAS adds.
"""

from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

MOST_NORM = 4096
#: Offsets are int32, kept in a row's last two int16 columns.
OFFSET_COLUMNS = 2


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
class InnerProduct:
    """``(a @ b + offset_a + offset_b) / gain**2`` over rows from `integer_rows`."""

    gain: float

    def prepare(self, targets: Array) -> Array:
        return targets

    def compare(self, queries: Array, prepared: Array) -> Array:
        query_vectors, query_offsets = _split(queries)
        target_vectors, target_offsets = _split(prepared)
        scores: Array = query_vectors @ target_vectors.T
        if query_offsets.any() or target_offsets.any():
            # The offsets are added first, so that swapping the two rows rounds alike.
            scores += query_offsets[:, None] + target_offsets
        scores *= np.float32(self.gain**-2)
        return scores


def cosine(length: int) -> InnerProduct:
    return InnerProduct(gain_for(1, length))


def _split(rows: Array) -> tuple[Array, Array]:
    offsets = np.ascontiguousarray(rows[:, -OFFSET_COLUMNS:]).view("<i4")[:, 0]
    return rows[:, :-OFFSET_COLUMNS].astype(np.float32), offsets.astype(np.float32)
