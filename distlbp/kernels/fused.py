"""A weighted sum of several comparators' scores.

A fused row is the bytes of its members' rows, so a score still depends on its two rows alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.comparator import Comparator


@dataclass(frozen=True, eq=False)
class Fused(Comparator):
    """``weights[0] * first + weights[1] * second``. For more members, `second` is fused too.

    Attributes
    ----------
    first_bytes : where the first member's part of a row ends
    kinds, sizes : for both members, the code point of NumPy's kind of element, and its bytes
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
        """`examples` holds any number of each member's rows."""
        second, weight, dtype = members[1], weights[1], examples[1].dtype
        if len(members) > 2:
            second, weight, dtype = (
                cls.of(members[1:], weights[1:], examples[1:]),
                1,
                np.dtype("u1"),
            )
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
        return self._sum(
            self.first.compare(first, prepared[0]), self.second.compare(second, prepared[1])
        )

    def pairs(self, queries: Array, targets: Array) -> Array:
        first, second = zip(self._split(queries), self._split(targets), strict=True)
        return self._sum(self.first.pairs(*first), self.second.pairs(*second))

    def _split(self, rows: Array) -> list[Array]:
        parts = np.hsplit(rows, [self.first_bytes])
        return [
            part.copy().view(f"<{chr(kind)}{size}")
            for part, kind, size in zip(parts, self.kinds, self.sizes, strict=True)
        ]

    def _sum(self, first: Array, second: Array) -> Array:
        first *= self.weights[0]
        second *= self.weights[1]
        first += second
        return first


def joined(*rows: Array) -> Array:
    """The members' rows of the same faces, as rows for `Fused`."""
    return np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in rows])
