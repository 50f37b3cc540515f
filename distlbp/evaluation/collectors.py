"""Collectors, and the blocks of scores that a pass feeds to them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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


class Collector(ABC):
    """A reduction over the blocks of one mask, whose result does not depend on their order.

    A result is a small sequence of arrays, which a checkpoint gives back as a list.
    """

    @abstractmethod
    def start(self) -> Any:
        """A task's working state."""

    @abstractmethod
    def add(self, state: Any, block: Block) -> None: ...

    def finish(self, state: Any) -> Any:
        """The task's result."""
        return state

    def of_block(self, block: Block) -> Any:
        self.add(state := self.start(), block)
        return self.finish(state)

    @staticmethod
    @abstractmethod
    def merge(results: list[Any]) -> Any:
        """One result from several, which stay unchanged. Static, as every merging task holds it."""


#: By mask and a name of the caller's choice.
Collectors = dict[tuple[str, str], Collector]
Collected = dict[tuple[str, str], Any]
