"""Exact inner products, with an offset for each row.

Vectors are rounded to integers of norm under 4,096. A product is then an integer under 2²⁴, which
float32 holds exactly. 16-bit integers also take half the memory of floats, and half the time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import ge
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.byte_bounds import LANES, QUERIES, Bounds
from distlbp.kernels.comparator import Comparator, Searcher, Strips
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import (
    REGISTER_BYTES,
    convert,
    item,
    load,
    paired_products,
    reinterpret,
    splat,
    store,
)

MOST_NORM = 4096
#: Offsets are int32, kept in a row's last two int16 columns.
OFFSET_COLUMNS = 2
#: With fewer queries, or pairs of elements, rounding targets to bytes costs more than it saves.
_LEAST_BOUNDED_SHAPE = 160, 16

#: Targets as int32 (panels, pairs, lanes), their float32 offsets, and how many they are.
Panels = tuple[Array, Array, int]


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

    def prepare(self, targets: Array) -> Panels:
        pairs, offsets = _split(targets, LANES)
        panels = with_slack((len(pairs) // LANES, pairs.shape[1], LANES), np.int32)
        panels[:] = pairs.reshape(len(panels), LANES, pairs.shape[1]).transpose(0, 2, 1)
        return frozen(panels, np.int32), offsets, len(targets)

    def compare(self, queries: Array, prepared: Panels) -> Array:
        return Products(self, queries).tile(prepared)

    def searcher(self, queries: Array) -> Searcher:
        products = Products(self, queries)

        def terms(offsets: Array) -> Array:
            factors = np.full(len(offsets), 1 / self.gain)
            return np.array([factors, offsets.astype(float) * self.gain**-2])

        def search(prepared: Panels, floors: Array) -> Strips:
            return products.above(prepared, floors, terms, products.offsets, prepared[1])

        return search

    def pairs(self, queries: Array, targets: Array) -> Array:
        (a, a_offsets), (b, b_offsets) = _split(queries, 1), _split(targets, 1)
        sums = np.einsum("pk,pk->p", a.view(np.int16), b.view(np.int16), dtype=np.int32)
        scores: Array = (sums.astype(np.float32) + (a_offsets + b_offsets)) * np.float32(
            self.gain**-2
        )
        return scores


def cosine(length: int) -> InnerProduct:
    return InnerProduct(gain_for(1, length))


class Products:
    """The scores of some queries with one block of targets after another."""

    def __init__(self, comparator: InnerProduct, queries: Array) -> None:
        self._comparator, self._queries = comparator, queries
        self._pairs, self.offsets = _split(queries, 1)
        self._bounds: Bounds | None = None
        self._rest = self._last_rest = 0
        is_large = all(map(ge, self._pairs.shape, _LEAST_BOUNDED_SHAPE))
        self._is_large = is_large and REGISTER_BYTES >= 32  # Narrower ones multiply no bytes.

    def tile(self, prepared: Panels) -> Array:
        panels, count = len(prepared[0]), len(self._queries)
        spans = np.zeros(panels, int), np.full(panels, count)
        return self._scores(prepared, np.arange(count), *spans, panels * LANES)[:, : prepared[2]]

    def above(
        self,
        prepared: Panels,
        floors: Array,
        terms: Callable[[Array], Array],
        own: Array,
        others: Array,
    ) -> Strips:
        """At least the products that pass the floors.

        `terms` turns `own` and `others` into the queries' and the targets' terms for `Bounds`.
        """
        contested = None
        if self._rest:
            self._rest -= 1
        elif self._is_large and np.isfinite(floors).all():
            if self._bounds is None:
                self._bounds = Bounds(self._comparator.prepare(self._queries)[0], terms(own))
            contested = self._bounds.contested(prepared[0], terms(others), floors)
            # Where scores lie too close for the bounds, they are tried less and less often.
            self._rest = self._last_rest = 2 * self._last_rest + 1 if contested is None else 0
        if contested is None:
            return Strips.whole(self.tile(prepared))
        probes, starts = contested
        firsts = np.arange(0, prepared[2], LANES).repeat(starts[1:] - starts[:-1])
        scores = self._scores(prepared, probes, starts[:-1], starts[1:], LANES)
        return Strips(probes, firsts, scores, prepared[2])

    def _scores(
        self, prepared: Panels, probes: Array, starts: Array, stops: Array, width: int
    ) -> Array:
        """A row for each of `probes`. Each panel scores those from its start to its stop."""
        listed = np.zeros(len(probes) + QUERIES, np.int64)
        listed[: len(probes)] = probes
        scores, scale = with_slack((len(listed), width), np.float32), self._comparator.gain**-2
        _multiply(
            self._pairs,
            self.offsets,
            listed,
            starts,
            stops,
            *prepared[:2],
            np.float32(scale),
            scores,
        )
        return scores[: len(probes)]


def _split(rows: Array, multiple: int) -> tuple[Array, Array]:
    """An even number of int32 with two elements each, and float32 offsets. Rows are padded too."""
    count, length = -(-len(rows) // multiple) * multiple, rows.shape[1] - OFFSET_COLUMNS
    vectors, offsets = (
        np.zeros((count, length + -length % 4), np.int16),
        np.zeros(count, np.float32),
    )
    vectors[: len(rows), :length] = rows[:, :length]
    offsets[: len(rows)] = np.ascontiguousarray(rows[:, length:]).view("<i4")[:, 0]
    return vectors.view(np.int32), offsets


@inline
def _terms(targets: Any, pair: Any) -> Any:
    return paired_products(targets, reinterpret(splat(pair, LANES), np.int16))


@inline
def _scaled(sums: Any, query_offset: Any, target_offsets: Any, scale: Any) -> Any:
    # The offsets are added first, so that swapping the two rows rounds alike.
    offsets = splat(query_offset, LANES) + target_offsets
    return (convert(sums, np.float32) + offsets) * splat(scale, LANES)


@kernel
def _multiply(
    queries: Array,
    offsets: Array,
    listed: Array,
    starts: Array,
    stops: Array,
    panels: Array,
    target_offsets: Array,
    scale: Any,
    scores: Array,
) -> None:
    pairs, pitch = queries.shape[1], scores.shape[1]
    for panel in range(panels.shape[0]):
        others = load(target_offsets, panel * LANES, LANES)
        # Rows beyond the stop are spare, or are written again by a later panel.
        for row in range(item(starts, panel), item(stops, panel), QUERIES):
            a, b = item(listed, row), item(listed, row + 1)
            c, d = item(listed, row + 2), item(listed, row + 3)
            sums0 = sums1 = sums2 = sums3 = splat(np.int32(0), LANES)
            for k in range(pairs):
                targets = reinterpret(load(panels, (panel * pairs + k) * LANES, LANES), np.int16)
                sums0 = sums0 + _terms(targets, item(queries, a * pairs + k))
                sums1 = sums1 + _terms(targets, item(queries, b * pairs + k))
                sums2 = sums2 + _terms(targets, item(queries, c * pairs + k))
                sums3 = sums3 + _terms(targets, item(queries, d * pairs + k))
            at = row * pitch + (panel * LANES if pitch > LANES else 0)
            store(scores, at, _scaled(sums0, item(offsets, a), others, scale))
            store(scores, at + pitch, _scaled(sums1, item(offsets, b), others, scale))
            store(scores, at + 2 * pitch, _scaled(sums2, item(offsets, c), others, scale))
            store(scores, at + 3 * pitch, _scaled(sums3, item(offsets, d), others, scale))
