"""Collectors, and the blocks of scores that a pass feeds to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.counting import row_extremes


@dataclass(frozen=True, eq=False)
class Block:
    """A tile under one mask.

    Attributes
    ----------
    bits, labels
        (rows, columns), as the counting kernels take them.
    mirrored
        The block also stands for its mirror image below the diagonal.
    """

    mask: str
    rows: slice
    columns: slice
    bits: Array
    labels: Array
    mirrored: bool

    @property
    def weight(self) -> int:
        return 2 if self.mirrored else 1

    @cached_property
    def extremes(self) -> Array:
        """int32 (3, rows): see `row_extremes`."""
        extremes = np.empty((3, len(self.bits)), np.int32)
        row_extremes(self.bits, self.labels, extremes)
        return extremes


class Collector(Protocol):
    """A reduction over the blocks of one mask, whose result does not depend on their order."""

    def start(self) -> Any:
        """A task's working state."""

    def add(self, state: Any, block: Block) -> None: ...

    def finish(self, state: Any) -> Any:
        """The task's result, which is small."""

    @staticmethod
    def merge(results: list[Any]) -> Any:
        """One result from several, which stay unchanged. Static, as every merging task holds it."""

    def to_arrays(self, result: Any) -> list[Array]:
        """A result as a checkpoint holds it."""

    def from_arrays(self, arrays: list[Array]) -> Any: ...


class ArrayCollector:
    """For collectors whose state is one array, which is also their result."""

    def finish(self, state: Array) -> Array:
        return state

    def to_arrays(self, result: Array) -> list[Array]:
        return [result]

    def from_arrays(self, arrays: list[Array]) -> Array:
        return arrays[0]


#: By mask, and then by a name of the caller's choice.
Collectors = dict[str, dict[str, Collector]]
Results = dict[str, dict[str, Any]]
