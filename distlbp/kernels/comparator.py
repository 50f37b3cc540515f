"""The interface of comparators, which score feature rows, and two that wrap other comparators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import frozen
from distlbp.kernels.jit import inline, kernel

Normalization = Literal["z", "t", "s", "adaptive-s"]

#: The weight of the query's cohort statistics in each normalisation. The target's have the rest.
_QUERY_SHARES = {"z": 0.0, "t": 1.0, "s": 0.5, "adaptive-s": 0.5}
#: Adaptive S-norm uses this many of a face's highest scores in the cohort.
NEAREST_IN_COHORT = 50


class Strips(NamedTuple):
    """A sparse tile of scores: runs of neighbouring columns, from left to right for each probe.

    Attributes
    ----------
    probes : int64 (strips,), the row of the tile that each strip belongs to
    firsts : int64 (strips,), the column of the tile at which each strip begins
    scores : float32 (strips, width)
    columns : the width of the tile; scores beyond it are padding
    """

    probes: Array
    firsts: Array
    scores: Array
    columns: int

    @classmethod
    def whole(cls, tile: Array) -> "Strips":
        """A dense tile, as one strip for each row."""
        return cls(np.arange(len(tile)), np.zeros(len(tile), np.int64), tile, tile.shape[1])


#: Takes prepared targets, and float32 `floors` (queries,). Returns strips that hold every score
#: above its query's floor, and possibly others.
Searcher = Callable[[Any, Array], Strips]


class Comparator(ABC):
    """Turns two blocks of feature rows into similarities.

    A score depends on its two rows alone, bit for bit: not on the rest of the block, or the CPU. A
    subclass is a dataclass. Its `name` and its fields are stored with models and features.
    """

    name: ClassVar[str]
    revision: ClassVar[int | None] = 1

    @property
    def is_symmetric(self) -> bool:
        """Whether two rows score the same in either order."""
        return True

    def prepare(self, targets: Array) -> Any:
        """Lay out target rows for `compare`. The result serves any number of queries."""
        return targets

    def prepared_bytes(self, length: int, stored_bytes: int) -> int:
        """About how many bytes a row of `length` elements takes after `prepare`."""
        return stored_bytes

    @abstractmethod
    def compare(self, queries: Array, prepared: Any) -> Array:
        """Return float32 (queries, targets), higher meaning more alike."""

    def scorer(self, queries: Array) -> Callable[[Any], Array]:
        """`compare` with fixed queries, which are laid out once for all blocks of targets."""
        return partial(self.compare, queries)

    def searcher(self, queries: Array) -> Searcher:
        """Like `scorer`, but it may skip the scores that are too low to be among the hits."""
        score = self.scorer(queries)
        return lambda prepared, _: Strips.whole(score(prepared))

    def pairs(self, queries: Array, targets: Array) -> Array:
        """Score ``queries[k]`` against ``targets[k]`` as `compare` would: float32 (pairs,)."""
        rows = zip(queries[:, None], targets[:, None], strict=True)
        return np.array([self.compare(a, self.prepare(b))[0, 0] for a, b in rows], np.float32)

    def counts(self, rows: Array, length: int) -> Array:
        """Check that these are rows of `length` counts, and return them as uint16.

        The kernels check neither types nor bounds.
        """
        is_valid = rows.dtype.kind in "iu" and rows.shape[1:] == (length,)
        if is_valid and rows.dtype != np.uint16:
            is_valid = np.array_equal(rows, rows.astype(np.uint16))
        if not is_valid:
            raise DistlbpError(
                f"{self.name} compares rows of {length:,} whole counts from 0 to 65,535; got "
                f"{rows.dtype} of shape {rows.shape}."
            )
        return rows.astype(np.uint16, copy=False)


@dataclass(frozen=True, eq=False)
class Fused(Comparator):
    """``weights[0] * first + weights[1] * second``. For more members, `second` is fused too.

    A fused row is the bytes of its members' rows, from `join_rows`, so a score still depends on its
    two rows alone.

    Attributes
    ----------
    weights : float32 (2,)
    first_bytes : the length in bytes of the first member's part of a row
    kinds, sizes : each member's dtype, as ``ord(dtype.kind)`` and ``dtype.itemsize``
    """

    name = "fused"

    first: Comparator
    second: Comparator
    weights: Array
    first_bytes: int
    kinds: Array
    sizes: Array

    @classmethod
    def of(
        cls, members: Sequence[Comparator], weights: Sequence[float], examples: Sequence[Array]
    ) -> "Fused":
        """Fuse two or more comparators. `examples` holds some rows of each, for their layout."""
        second = members[1]
        weight = weights[1]
        dtype = examples[1].dtype
        if len(members) > 2:
            second = cls.of(members[1:], weights[1:], examples[1:])
            weight = 1
            dtype = np.dtype("u1")
        first = examples[0]
        return cls(
            members[0],
            second,
            np.array([weights[0], weight], np.float32),
            first.shape[1] * first.itemsize,
            np.array([ord(first.dtype.kind), ord(dtype.kind)]),
            np.array([first.itemsize, dtype.itemsize]),
        )

    @property
    def is_symmetric(self) -> bool:
        return self.first.is_symmetric and self.second.is_symmetric

    def prepare(self, targets: Array) -> tuple[Any, Any]:
        first, second = self._split(targets)
        return self.first.prepare(first), self.second.prepare(second)

    def compare(self, queries: Array, prepared: tuple[Any, Any]) -> Array:
        first, second = self._split(queries)
        return self._weighted_sum(
            self.first.compare(first, prepared[0]), self.second.compare(second, prepared[1])
        )

    def pairs(self, queries: Array, targets: Array) -> Array:
        first_queries, second_queries = self._split(queries)
        first_targets, second_targets = self._split(targets)
        return self._weighted_sum(
            self.first.pairs(first_queries, first_targets),
            self.second.pairs(second_queries, second_targets),
        )

    def _split(self, rows: Array) -> list[Array]:
        """Each member's part of these fused rows, in its own dtype."""
        parts = np.hsplit(rows, [self.first_bytes])
        return [
            part.copy().view(f"<{chr(kind)}{size}")
            for part, kind, size in zip(parts, self.kinds, self.sizes, strict=True)
        ]

    def _weighted_sum(self, first: Array, second: Array) -> Array:
        first *= self.weights[0]
        second *= self.weights[1]
        first += second
        return first


def join_rows(*rows: Array) -> Array:
    """Join each member's rows of the same faces into uint8 rows for `Fused`."""
    return np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in rows])


@dataclass(frozen=True)
class Normalized(Comparator):
    """The scores of `inner`, standardised by each face's scores in a cohort of other people.

    Z-norm uses the target's statistics, T-norm the query's, and S-norm is the mean of the two.
    `with_statistics` appends them to each row, so a score still depends on its two rows alone.
    """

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
        rows, means, factors = _split_statistics(targets, 1 - self.query_share)
        return self.inner.prepare(rows), means, factors

    def compare(self, queries: Array, prepared: tuple[Any, Array, Array]) -> Array:
        rows, means, factors = _split_statistics(queries, self.query_share)
        scores = np.ascontiguousarray(self.inner.compare(rows, prepared[0]))
        _normalize(scores, means, factors, *prepared[1:])
        return scores

    def pairs(self, queries: Array, targets: Array) -> Array:
        query_rows, means, factors = _split_statistics(queries, self.query_share)
        target_rows, target_means, target_factors = _split_statistics(targets, 1 - self.query_share)
        scores = self.inner.pairs(query_rows, target_rows)
        return _normalize_pairs(scores, means, factors, target_means, target_factors)


def with_statistics(rows: Array, cohort: Array, inner: Comparator, kind: Normalization) -> Array:
    """Append to each row the mean and standard deviation of its scores against the cohort.

    The two are float32. In rows of integers they are kept as their eight bytes.
    """
    scores = inner.compare(rows, inner.prepare(cohort))
    if kind == "adaptive-s":
        nearest = min(NEAREST_IN_COHORT, len(cohort))
        best = np.partition(scores, -nearest, axis=1)[:, -nearest:]
        scores = np.sort(best, axis=1)  # So that their sum has one order on every CPU.
    scores = np.array(scores, np.float64, order="C")
    deviations = scores.std(axis=1).astype(np.float32)
    statistics = np.c_[scores.mean(axis=1), np.where(deviations > 0, deviations, 1)].astype("<f4")
    tail = statistics if rows.dtype.kind == "f" else statistics.view(rows.dtype)
    return np.hstack([rows, tail])


def _split_statistics(rows: Array, share: float) -> tuple[Array, Array, Array]:
    """Undo `with_statistics`: the plain rows, their means, and ``share / deviation``."""
    is_float = rows.dtype.kind == "f"
    width = 2 if is_float else 8 // rows.itemsize
    tail = np.ascontiguousarray(rows[:, -width:])
    statistics = tail.astype(np.float32) if is_float else tail.view("<f4")
    means, deviations = statistics.T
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
    """Normalise a float32 tile in place."""
    for query in range(len(means)):
        row = scores[query]
        mean = means[query]
        factor = factors[query]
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
