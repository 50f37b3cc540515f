"""Cosines, distances and inner products of rows of floats, in float64 or in 16-bit integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.comparator import Comparator, Searcher, Strips
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct, Products
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import REGISTER_BYTES, item, load, put, splat, store

COSINE, EUCLIDEAN, INNER_PRODUCT = range(3)
#: The product of two rows of this norm fits an int32.
LONGEST_INTEGER_ROW = 32_767
_LANES, _QUERIES = REGISTER_BYTES // 4, 4
# Sums of squares of such values stay finite.
_MOST_VALUE = 2.0**490
_MOST_SCORE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class RealRows(Comparator):
    """``metric(a / 2**exponent, b / 2**exponent) - shift``, rounded to float32 only at the end.

    `exponent` and `shift` keep the scores' order, and bring them to where float32 tells them apart.
    """

    name = "real-rows"

    metric: int
    exponent: int = 0
    shift: float = 0.0

    def prepare(self, targets: Array) -> Any:
        return targets  # Widened, they would take more memory than a gallery allows for.

    def compare(self, queries: Array, prepared: Any) -> Array:
        scores = self.unrounded(queries, prepared)
        return np.asarray(scores.clip(-_MOST_SCORE, _MOST_SCORE, out=scores), np.float32)

    def pairs(self, queries: Array, targets: Array) -> Array:
        is_from_one = self.metric == COSINE and self.shift == 1
        first, second = self._widened(queries, 1), self._widened(targets, 1)
        is_distance = is_from_one or self.metric == EUCLIDEAN
        terms = np.square(first - second) if is_distance else first * second
        # Added from 0 and in order, as in `_sum_terms`, which `sum` does not promise.
        scores = (terms.cumsum(axis=1)[:, -1] + 0) * (-0.5 if is_distance else 1.0)
        scores -= 0 if is_from_one else self.shift
        return np.asarray(scores.clip(-_MOST_SCORE, _MOST_SCORE), np.float32)

    def unrounded(self, queries: Array, targets: Array) -> Array:
        """Each target has a vector lane to itself, so every CPU adds the terms in one order."""
        # One less than a cosine is minus half a squared distance, in which nothing cancels.
        is_from_one = self.metric == COSINE and self.shift == 1
        first, second = self._widened(queries, _QUERIES), self._widened(targets, _LANES)
        panels = second.reshape(-1, _LANES, second.shape[1]).transpose(0, 2, 1)
        scores = with_slack((len(first), len(second)), np.float64)
        is_distance = is_from_one or self.metric == EUCLIDEAN
        _sum_terms(first, frozen(panels, np.float64), is_distance, scores)
        scores -= 0 if is_from_one else self.shift
        return scores[: len(queries), : len(targets)]

    def _widened(self, rows: Array, multiple: int) -> Array:
        wide = np.zeros((len(rows) + -len(rows) % multiple, rows.shape[1]))
        wide[: len(rows)] = directions(rows) if self.metric == COSINE else self._scaled(rows)
        return wide

    def _scaled(self, values: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            scaled: Array = np.ldexp(values.astype(np.float64), -self.exponent)
        return scaled.clip(-_MOST_VALUE, _MOST_VALUE, out=scaled)


@dataclass(frozen=True)
class RoundedRows(RealRows):
    """The same scores, several times sooner, from cosines that are off by about 0.00001."""

    name = "rounded-rows"

    def prepare(self, targets: Array) -> Any:
        rows, norms = self._rounded(targets)
        return InnerProduct(LONGEST_INTEGER_ROW).prepare(rows), norms

    def prepared_bytes(self, length: int, stored_bytes: int) -> int:
        return 2 * length + 16

    def compare(self, queries: Array, prepared: Any) -> Array:
        rows, norms = self._rounded(queries)
        scores = InnerProduct(LONGEST_INTEGER_ROW).compare(rows, prepared[0])
        return self._of_cosines(Strips.whole(scores), norms, prepared[1]).scores

    def searcher(self, queries: Array) -> Searcher:
        rows, norms = self._rounded(queries)
        products = Products(InnerProduct(LONGEST_INTEGER_ROW), rows)

        def search(prepared: Any, floors: Array) -> Strips:
            cosines = products.above(prepared[0], floors, self._terms, norms, prepared[1])
            return self._of_cosines(cosines, norms, prepared[1])

        return search

    def pairs(self, queries: Array, targets: Array) -> Array:
        (first, a), (second, b) = self._rounded(queries), self._rounded(targets)
        cosines = InnerProduct(LONGEST_INTEGER_ROW).pairs(first, second)
        if self.metric == COSINE:
            return cosines
        scores = cosines * (a * b) - (a * a + b * b) * self._square_weight
        return np.asarray(scores.clip(-_MOST_SCORE, _MOST_SCORE), np.float32)

    @property
    def _square_weight(self) -> float:
        return 0.5 * (self.metric == EUCLIDEAN)

    def _terms(self, norms: Array) -> Array:
        norms = np.ones(len(norms)) if self.metric == COSINE else norms
        return np.array([norms / LONGEST_INTEGER_ROW, norms * norms * -self._square_weight])

    def _of_cosines(self, strips: Strips, norms: Array, target_norms: Array) -> Strips:
        if self.metric == COSINE:
            return strips
        scores, own = np.ascontiguousarray(strips.scores), norms[strips.probes]
        _from_cosines(scores, strips.firsts, own, target_norms, self._square_weight)
        return strips._replace(scores=scores)

    def _rounded(self, rows: Array) -> tuple[Array, Array]:
        whole = np.zeros((len(rows), rows.shape[1] + OFFSET_COLUMNS), np.int16)
        largest, relative_norms = _normalised(rows, True, whole)
        return whole, self._scaled(largest) * relative_norms


def directions(rows: Array) -> Array:
    """Float64 rows of norm 1, however large or small the values are."""
    units = np.zeros(rows.shape)
    _normalised(rows, False, units)
    return units


def _normalised(rows: Array, is_whole: bool, out: Array) -> tuple[Array, Array]:
    """Each row's largest magnitude and its norm in that unit, since their product may overflow."""
    largest, norms = np.zeros(len(rows)), np.zeros(len(rows))
    _normalise(frozen(rows, rows.dtype), is_whole, np.empty(rows.shape[1]), out, largest, norms)
    return largest, norms


@kernel
def _normalise(
    rows: Array, is_whole: bool, scaled: Array, out: Array, largest: Array, norms: Array
) -> None:
    length = rows.shape[1]
    for row in range(rows.shape[0]):
        most = squares = 0.0
        for k in range(length):
            size = abs(item(rows, row * length + k))
            most = size if size > most else most
        if most == 0:
            continue
        for k in range(length):
            put(scaled, k, item(rows, row * length + k) / most)
        for k in range(length):
            squares += item(scaled, k) * item(scaled, k)
        largest[row], norms[row] = most, np.sqrt(squares)
        gain = (LONGEST_INTEGER_ROW if is_whole else 1) / norms[row]
        for k in range(length):
            value = item(scaled, k) * gain
            put(out, row * out.shape[1] + k, np.rint(value) if is_whole else value)


@kernel
def _from_cosines(
    scores: Array, firsts: Array, norms: Array, target_norms: Array, square_weight: float
) -> None:
    pitch, columns = scores.shape[1], target_norms.shape[0]
    for strip in range(scores.shape[0]):
        a, first = item(norms, strip), item(firsts, strip)
        for k in range(pitch if first + pitch < columns else columns - first):
            b = item(target_norms, first + k)
            score = item(scores, strip * pitch + k) * (a * b) - (a * a + b * b) * square_weight
            score = -_MOST_SCORE if score < -_MOST_SCORE else score
            put(scores, strip * pitch + k, _MOST_SCORE if score > _MOST_SCORE else score)


@inline
def _term(value: Any, targets: Any, is_distance: bool) -> Any:
    if is_distance:
        gap = splat(value, _LANES) - targets
        return gap * gap
    return splat(value, _LANES) * targets


@kernel
def _sum_terms(queries: Array, panels: Array, is_distance: bool, scores: Array) -> None:
    length, pitch = queries.shape[1], scores.shape[1]
    factor = splat(-0.5 if is_distance else 1.0, _LANES)
    for panel in range(panels.shape[0]):
        for query in range(0, queries.shape[0], _QUERIES):
            sums0 = sums1 = sums2 = sums3 = splat(0.0, _LANES)
            for k in range(length):
                targets, at = (
                    load(panels, (panel * length + k) * _LANES, _LANES),
                    query * length + k,
                )
                sums0 = sums0 + _term(item(queries, at), targets, is_distance)
                sums1 = sums1 + _term(item(queries, at + length), targets, is_distance)
                sums2 = sums2 + _term(item(queries, at + 2 * length), targets, is_distance)
                sums3 = sums3 + _term(item(queries, at + 3 * length), targets, is_distance)
            at = query * pitch + panel * _LANES
            store(scores, at, sums0 * factor)
            store(scores, at + pitch, sums1 * factor)
            store(scores, at + 2 * pitch, sums2 * factor)
            store(scores, at + 3 * pitch, sums3 * factor)
