"""Passes over more rows than one process holds, as tasks that each read blocks of them.

The number of rows alone decides how they are divided, so that sums of floats are the same however
many tasks run at once.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np

from distlbp.arrays import Array

Result = TypeVar("Result")

#: How many rows are read at a time, and about how many make a task.
BLOCK_ROWS = 256
TASK_ROWS = 2048
_MOST_TASKS = 2048


class ReadableRows(Protocol):
    """A NumPy array, or anything that gives its rows as one does, such as a stored array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


class TaskRunner:
    """Runs the tasks of a pass, here one after another. A subclass may run them anywhere.

    `name` says what the tasks do, for reports of progress.
    """

    def map(
        self, name: str, function: Callable[..., Result], items: Sequence[Any], *shared: Any
    ) -> list[Result]:
        """``function(item, *shared)`` for each item, in order."""
        return [function(item, *shared) for item in items]

    def sum(
        self, name: str, function: Callable[..., Array], items: Sequence[Any], *shared: Any
    ) -> Array:
        """The sum of those results, added in an order that depends on their number alone."""
        return add_all(self.map(name, function, items, *shared))


SERIAL = TaskRunner()


def add_all(parts: list[Array]) -> Array:
    """The sum of arrays from first to last, which changes none of them."""
    return sum(parts[1:], parts[0])


def row_blocks(count: int, rows: int = BLOCK_ROWS) -> list[slice]:
    """Slices that cover `count` rows, with `rows` in each but the last."""
    return [slice(start, min(start + rows, count)) for start in range(0, count, rows)]


def even_bounds(count: int, parts: int) -> Array:
    """The bounds, from 0 to `count`, of at most `parts` ranges of nearly equal length."""
    parts = min(parts, count)
    return np.arange(parts + 1) * count // parts


def blocks_of_tasks(count: int) -> list[list[slice]]:
    """For each task of a pass over `count` rows, the blocks that it reads."""
    blocks = row_blocks(count)
    tasks = min(_MOST_TASKS, -(-count // TASK_ROWS))
    return [blocks[start:stop] for start, stop in pairwise(even_bounds(len(blocks), tasks))]
