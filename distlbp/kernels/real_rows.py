"""Cosines, distances and inner products of rows of floats, in float64 or in 16-bit integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen, with_slack
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import REGISTER_BYTES, load, splat, store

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

    def compare(self, queries: Array, prepared: Any) -> Array:
        rows, norms = self._rounded(queries)
        scores = InnerProduct(LONGEST_INTEGER_ROW).compare(rows, prepared[0])
        if self.metric != COSINE:
            scores = np.ascontiguousarray(scores)
            _from_cosines(scores, norms, prepared[1], 0.5 * (self.metric == EUCLIDEAN))
        return scores

    def pairs(self, queries: Array, targets: Array) -> Array:
        (first, a), (second, b) = self._rounded(queries), self._rounded(targets)
        cosines = InnerProduct(LONGEST_INTEGER_ROW).pairs(first, second)
        if self.metric == COSINE:
            return cosines
        scores = cosines * (a * b) - (a * a + b * b) * (0.5 * (self.metric == EUCLIDEAN))
        return np.asarray(scores.clip(-_MOST_SCORE, _MOST_SCORE), np.float32)

    def _rounded(self, rows: Array) -> tuple[Array, Array]:
        whole = np.zeros((len(rows), rows.shape[1] + OFFSET_COLUMNS), np.int16)
        largest, relative_norms = _normalise(frozen(rows, rows.dtype), True, whole)
        return whole, self._scaled(largest) * relative_norms


def directions(rows: Array) -> Array:
    """Float64 rows of norm 1, however large or small the values are."""
    units = np.zeros(rows.shape)
    _normalise(frozen(rows, rows.dtype), False, units)
    return units


@kernel
def _normalise(rows: Array, is_whole: bool, out: Array) -> tuple[Array, Array]:
    """Each row's largest magnitude and its norm in that unit, since their product may overflow."""
    largest, norms, scaled = np.zeros(len(rows)), np.zeros(len(rows)), np.empty(rows.shape[1])
    for index in range(len(rows)):
        row, target, most, squares = rows[index], out[index], 0.0, 0.0
        for value in row:
            most = max(most, abs(value))
        if most == 0:
            continue
        for k in range(len(row)):
            scaled[k] = row[k] / most
        for value in scaled:
            squares += value * value
        largest[index], norms[index] = most, np.sqrt(squares)
        gain = (LONGEST_INTEGER_ROW if is_whole else 1) / norms[index]
        for k in range(len(row)):
            target[k] = np.rint(scaled[k] * gain) if is_whole else scaled[k] * gain
    return largest, norms


@kernel
def _from_cosines(scores: Array, norms: Array, target_norms: Array, square_weight: float) -> None:
    for query in range(len(norms)):
        a, row = norms[query], scores[query]
        for target in range(len(target_norms)):
            b = target_norms[target]
            score = row[target] * (a * b) - (a * a + b * b) * square_weight
            row[target] = min(max(score, -_MOST_SCORE), _MOST_SCORE)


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
    for panel in range(len(panels)):
        for query in range(0, len(queries), _QUERIES):
            sums0 = sums1 = sums2 = sums3 = splat(0.0, _LANES)
            for k in range(np.uint64(length)):
                targets = load(panels, (panel * length + np.int64(k)) * _LANES, _LANES)
                sums0 = sums0 + _term(queries[query, k], targets, is_distance)
                sums1 = sums1 + _term(queries[query + 1, k], targets, is_distance)
                sums2 = sums2 + _term(queries[query + 2, k], targets, is_distance)
                sums3 = sums3 + _term(queries[query + 3, k], targets, is_distance)
            for row, sums in enumerate((sums0, sums1, sums2, sums3)):
                store(scores, (query + row) * pitch + panel * _LANES, sums * factor)
