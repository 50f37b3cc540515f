"""Scores in deviations from those that each face has in a cohort of other people.

A face's mean and deviation end its row, so a score still depends on its two rows alone.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import frozen
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel

Normalization = Literal["z", "t", "s", "adaptive-s"]

#: How much the query's statistics count; the target's count the rest.
_QUERY_SHARES = {"z": 0.0, "t": 1.0, "s": 0.5, "adaptive-s": 0.5}
#: Adaptive S-norm looks at so many of a face's best scores.
NEAREST_IN_COHORT = 50


@dataclass(frozen=True)
class Normalized(Comparator):
    """Z-norm (by the target), T-norm (by the query) or their mean, S-norm, of `inner`'s scores."""

    name = "normalized"

    inner: Comparator
    query_share: float

    @classmethod
    def of(cls, inner: Comparator, kind: Normalization) -> "Normalized":
        return cls(inner, _QUERY_SHARES[kind])

    @property
    def is_symmetric(self) -> bool:
        return self.query_share == 0.5

    def prepare(self, targets: Array) -> tuple[Any, Array, Array]:
        rows, means, factors = _split(targets, 1 - self.query_share)
        return self.inner.prepare(rows), means, factors

    def compare(self, queries: Array, prepared: tuple[Any, Array, Array]) -> Array:
        rows, means, factors = _split(queries, self.query_share)
        scores = np.ascontiguousarray(self.inner.compare(rows, prepared[0]))
        _normalize(scores, means, factors, *prepared[1:])
        return scores

    def pairs(self, queries: Array, targets: Array) -> Array:
        a, *of_queries = _split(queries, self.query_share)
        b, *of_targets = _split(targets, 1 - self.query_share)
        scores = self.inner.pairs(a, b)
        return _normalize_pairs(scores, *of_queries, *of_targets)


def with_statistics(rows: Array, cohort: Array, inner: Comparator, kind: Normalization) -> Array:
    """Rows for `Normalized`: each with the mean and deviation of its scores in the cohort."""
    scores = inner.compare(rows, inner.prepare(cohort))
    if kind == "adaptive-s":  # Sorted, so that their sum has one order on every CPU.
        scores = np.sort(scores, axis=1)[:, -NEAREST_IN_COHORT:]
    scores = np.array(scores, np.float64, order="C")
    deviations = scores.std(axis=1).astype(np.float32)
    statistics = np.c_[scores.mean(axis=1), np.where(deviations > 0, deviations, 1)].astype("<f4")
    tail = statistics if rows.dtype.kind == "f" else statistics.view(rows.dtype)
    return np.hstack([rows, tail])


def _split(rows: Array, share: float) -> tuple[Array, Array, Array]:
    """The rows as they were, their means, and the factors on their scores' distances from those."""
    is_float = rows.dtype.kind == "f"
    width = 2 if is_float else 8 // rows.itemsize
    tail = np.ascontiguousarray(rows[:, -width:])
    means, deviations = (tail.astype(np.float32) if is_float else tail.view("<f4")).T
    return (
        rows[:, :-width],
        frozen(means, np.float32),
        frozen(np.float32(share) / deviations, np.float32),
    )


@inline
def _normalized(score: Any, mean: Any, factor: Any, other_mean: Any, other_factor: Any) -> Any:
    return (score - mean) * factor + (score - other_mean) * other_factor


@kernel
def _normalize(
    scores: Array, means: Array, factors: Array, target_means: Array, target_factors: Array
) -> None:
    for query in range(len(means)):
        row, mean, factor = scores[query], means[query], factors[query]
        for k in range(len(row)):
            row[k] = _normalized(row[k], mean, factor, target_means[k], target_factors[k])


@kernel
def _normalize_pairs(
    scores: Array, means: Array, factors: Array, target_means: Array, target_factors: Array
) -> Array:
    normalized = np.empty(len(scores), np.float32)
    for k in range(len(scores)):
        normalized[k] = _normalized(
            scores[k], means[k], factors[k], target_means[k], target_factors[k]
        )
    return normalized
