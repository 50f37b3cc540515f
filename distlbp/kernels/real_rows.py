"""Cosines, distances and inner products of rows of floats, in float64 or in 16-bit integers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, padded_empty, round_up
from distlbp.kernels.comparator import Comparator, Searcher, Strips
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct, ProductScorer
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.simd import REGISTER_BYTES, item, load, put, splat, store

COSINE, EUCLIDEAN, INNER_PRODUCT = range(3)
#: The norm to which rows are scaled before rounding. The product of two such rows fits an int32.
LONGEST_INTEGER_ROW = 32_767
_LANES = REGISTER_BYTES // 4
_QUERIES = 4
#: Values are clipped to this, so that sums of their squares stay finite.
_MAX_VALUE = 2.0**490
_MAX_SCORE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class RealRows(Comparator):
    """``metric(a / 2**exponent, b / 2**exponent) - shift``, rounded to float32 only at the end.

    `metric` is `COSINE`, `INNER_PRODUCT` or `EUCLIDEAN`, which is minus half the squared distance.
    `exponent` and `shift` keep the scores' order, and bring them to where float32 tells them apart.
    """

    name = "real-rows"

    metric: int
    exponent: int = 0
    shift: float = 0.0

    def prepare(self, targets: Array) -> Any:
        return targets  # As float64, they would take more memory than a gallery allows for.

    def compare(self, queries: Array, prepared: Any) -> Array:
        scores = self.unrounded(queries, prepared)
        return np.asarray(scores.clip(-_MAX_SCORE, _MAX_SCORE, out=scores), np.float32)

    def pairs(self, queries: Array, targets: Array) -> Array:
        first = self._as_float64(queries, 1)
        second = self._as_float64(targets, 1)
        terms = np.square(first - second) if self._is_distance else first * second
        # As in `_sum_terms`, the terms are added in order, and from +0 so that no sum is -0.
        sums = terms.cumsum(axis=1)[:, -1] + 0
        scores = sums * (-0.5 if self._is_distance else 1.0)
        if not self._is_cosine_minus_one:
            scores -= self.shift
        return np.asarray(scores.clip(-_MAX_SCORE, _MAX_SCORE), np.float32)

    def unrounded(self, queries: Array, targets: Array) -> Array:
        """The float64 scores (queries, targets), before `compare` rounds them."""
        first = self._as_float64(queries, _QUERIES)
        second = self._as_float64(targets, _LANES)
        panels = second.reshape(-1, _LANES, second.shape[1]).transpose(0, 2, 1)
        scores = padded_empty((len(first), len(second)), np.float64)
        _sum_terms(first, frozen(panels, np.float64), self._is_distance, scores)
        if not self._is_cosine_minus_one:
            scores -= self.shift
        return scores[: len(queries), : len(targets)]

    @property
    def _is_cosine_minus_one(self) -> bool:
        """That is minus half the squared distance of unit vectors, in which no digits cancel."""
        return self.metric == COSINE and self.shift == 1

    @property
    def _is_distance(self) -> bool:
        return self._is_cosine_minus_one or self.metric == EUCLIDEAN

    def _as_float64(self, rows: Array, multiple: int) -> Array:
        """Rows normalised or scaled for the metric, and padded with zero rows to a multiple."""
        wide = np.zeros((round_up(len(rows), multiple), rows.shape[1]))
        wide[: len(rows)] = directions(rows) if self.metric == COSINE else self._scaled(rows)
        return wide

    def _scaled(self, values: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            scaled: Array = np.ldexp(values.astype(np.float64), -self.exponent)
        return scaled.clip(-_MAX_VALUE, _MAX_VALUE, out=scaled)


@dataclass(frozen=True)
class RoundedRows(RealRows):
    """`RealRows`, several times faster, from int16 unit vectors: cosines are off by about 1e-5.

    The other metrics follow from the cosine and the two rows' norms.
    """

    name = "rounded-rows"

    def prepare(self, targets: Array) -> Any:
        rows, norms = self._rounded(targets)
        return InnerProduct(LONGEST_INTEGER_ROW).prepare(rows), norms

    def split(self, prepared: Any, rows: int) -> list[Any]:
        """As `InnerProduct.split`."""
        blocks = InnerProduct(LONGEST_INTEGER_ROW).split(prepared[0], rows)
        norms = np.split(prepared[1], range(rows, len(prepared[1]), rows))
        return list(zip(blocks, norms, strict=True))

    def prepared_bytes(self, length: int, stored_bytes: int) -> int:
        return 2 * length + 16

    def compare(self, queries: Array, prepared: Any) -> Array:
        return self.scorer(queries)(prepared)

    def scorer(self, queries: Array) -> Callable[[Any], Array]:
        rows, norms = self._rounded(queries)
        products = ProductScorer(InnerProduct(LONGEST_INTEGER_ROW), rows)

        def score(prepared: Any) -> Array:
            cosines = Strips.whole(products.tile(prepared[0]))
            return self._to_scores(cosines, norms, prepared[1]).scores

        return score

    def searcher(self, queries: Array) -> Searcher:
        rows, norms = self._rounded(queries)
        products = ProductScorer(InnerProduct(LONGEST_INTEGER_ROW), rows)

        def search(prepared: Any, floors: Array) -> Strips:
            cosines = products.above(prepared[0], floors, self._bound_terms, norms, prepared[1])
            return self._to_scores(cosines, norms, prepared[1])

        return search

    def pairs(self, queries: Array, targets: Array) -> Array:
        first, a = self._rounded(queries)
        second, b = self._rounded(targets)
        cosines = InnerProduct(LONGEST_INTEGER_ROW).pairs(first, second)
        if self.metric == COSINE:
            return cosines
        scores = cosines * (a * b) - (a * a + b * b) * self._square_weight
        return np.asarray(scores.clip(-_MAX_SCORE, _MAX_SCORE), np.float32)

    @property
    def _square_weight(self) -> float:
        """The weight with which a score subtracts the rows' squared norms."""
        return 0.5 if self.metric == EUCLIDEAN else 0.0

    def _bound_terms(self, norms: Array) -> Array:
        """The factors and offsets (2, rows) that make a score of an integer product."""
        norms = np.ones(len(norms)) if self.metric == COSINE else norms
        return np.array([norms / LONGEST_INTEGER_ROW, norms * norms * -self._square_weight])

    def _to_scores(self, strips: Strips, norms: Array, target_norms: Array) -> Strips:
        """Turn strips of cosines into scores of the metric."""
        if self.metric == COSINE:
            return strips
        scores = np.ascontiguousarray(strips.scores)
        query_norms = norms[strips.probes]
        _cosines_to_scores(scores, strips.firsts, query_norms, target_norms, self._square_weight)
        return strips._replace(scores=scores)

    def _rounded(self, rows: Array) -> tuple[Array, Array]:
        """The rows' directions as int16 rows for `InnerProduct`, and their float64 norms."""
        integers = np.zeros((len(rows), rows.shape[1] + OFFSET_COLUMNS), np.int16)
        largest, relative_norms = _normalize_rows(rows, True, integers)
        return integers, self._scaled(largest) * relative_norms


def directions(rows: Array) -> Array:
    """The rows scaled to norm 1, as float64, however large or small their values are."""
    units = np.zeros(rows.shape)
    _normalize_rows(rows, False, units)
    return units


def _normalize_rows(rows: Array, as_integers: bool, out: Array) -> tuple[Array, Array]:
    """Fill `out` with unit vectors, or with rounded vectors of norm `LONGEST_INTEGER_ROW`.

    Returns each row's largest magnitude, and its norm divided by that. Their product may overflow.
    """
    largest = np.zeros(len(rows))
    norms = np.zeros(len(rows))
    _normalize(frozen(rows, rows.dtype), as_integers, np.empty(rows.shape[1]), out, largest, norms)
    return largest, norms


@kernel
def _normalize(
    rows: Array, as_integers: bool, scaled: Array, out: Array, largest: Array, norms: Array
) -> None:
    """See `_normalize_rows`. `scaled` is scratch for a row divided by its largest magnitude."""
    length = rows.shape[1]
    for row in range(rows.shape[0]):
        peak = squares = 0.0
        for k in range(length):
            magnitude = abs(item(rows, row * length + k))
            peak = magnitude if magnitude > peak else peak
        if peak == 0:
            continue
        for k in range(length):
            put(scaled, k, item(rows, row * length + k) / peak)
        for k in range(length):
            squares += item(scaled, k) * item(scaled, k)
        largest[row] = peak
        norms[row] = np.sqrt(squares)
        gain = (LONGEST_INTEGER_ROW if as_integers else 1) / norms[row]
        for k in range(length):
            value = item(scaled, k) * gain
            put(out, row * out.shape[1] + k, np.rint(value) if as_integers else value)


@kernel
def _cosines_to_scores(
    scores: Array, firsts: Array, norms: Array, target_norms: Array, square_weight: float
) -> None:
    """In place, ``cosine * a * b - (a² + b²) * square_weight`` for the norms a and b, clipped."""
    pitch = scores.shape[1]
    columns = target_norms.shape[0]
    for strip in range(scores.shape[0]):
        a = item(norms, strip)
        first = item(firsts, strip)
        for k in range(pitch if first + pitch < columns else columns - first):
            b = item(target_norms, first + k)
            score = item(scores, strip * pitch + k) * (a * b) - (a * a + b * b) * square_weight
            score = -_MAX_SCORE if score < -_MAX_SCORE else score
            put(scores, strip * pitch + k, _MAX_SCORE if score > _MAX_SCORE else score)


@inline
def _term(value: Any, targets: Any, is_distance: bool) -> Any:
    if is_distance:
        gap = splat(value, _LANES) - targets
        return gap * gap
    return splat(value, _LANES) * targets


@kernel
def _sum_terms(queries: Array, panels: Array, is_distance: bool, scores: Array) -> None:
    """Fill float64 `scores`. Each target has its own lane, so every CPU adds in the same order."""
    length = queries.shape[1]
    pitch = scores.shape[1]
    factor = splat(-0.5 if is_distance else 1.0, _LANES)
    for panel in range(panels.shape[0]):
        for query in range(0, queries.shape[0], _QUERIES):
            sums0 = sums1 = sums2 = sums3 = splat(0.0, _LANES)
            for k in range(length):
                targets = load(panels, (panel * length + k) * _LANES, _LANES)
                at = query * length + k
                sums0 = sums0 + _term(item(queries, at), targets, is_distance)
                sums1 = sums1 + _term(item(queries, at + length), targets, is_distance)
                sums2 = sums2 + _term(item(queries, at + 2 * length), targets, is_distance)
                sums3 = sums3 + _term(item(queries, at + 3 * length), targets, is_distance)
            at = query * pitch + panel * _LANES
            store(scores, at, sums0 * factor)
            store(scores, at + pitch, sums1 * factor)
            store(scores, at + 2 * pitch, sums2 * factor)
            store(scores, at + 3 * pitch, sums3 * factor)
