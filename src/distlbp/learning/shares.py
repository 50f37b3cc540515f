"""Sums on the workers: dealing blocks of rows or whole subjects to tasks, and reading them."""

from collections.abc import Iterator, Sequence

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.runtime.tasks import MOST_TASKS, batches
from distlbp.stores.chunks import ChunkedArray

TASK_ROWS = 2048
#: A share of the subjects may have rows in every block, so this bounds how often one is read.
_MOST_SUBJECT_SHARES = 64


def check_subjects(subjects: Array, purpose: str, alternative: str) -> None:
    """Refuse labels that show no difference between subjects, or none within one."""
    counts = np.unique(subjects, return_counts=True)[1]
    if len(counts) < 2 or counts.max() < 2:
        raise DistlbpError(
            f"{purpose} needs at least two subjects, and two images of one of them; got "
            f"{len(subjects):,} sample(s) of {len(counts):,} subject(s). Add training images, "
            f"or {alternative}."
        )


def row_runs(rows: ChunkedArray) -> list[Sequence[int]]:
    """The blocks that each task of a pass over `rows` reads, whatever the cluster."""
    tasks = min(MOST_TASKS, -(-rows.layout.shape[0] // TASK_ROWS))
    return batches(range(rows.layout.grid[0]), tasks)


def subject_shares(subjects: Array) -> list[tuple[Array, Array]]:
    """Deal whole subjects to tasks: each gets its rows, rising, and their subjects from 0."""
    numbers = np.unique(subjects, return_inverse=True)[1]
    count = min(_MOST_SUBJECT_SHARES, -(-len(subjects) // TASK_ROWS))
    shares = []
    for run in batches(range(numbers.max() + 1), count):
        members = np.flatnonzero((numbers >= run[0]) & (numbers <= run[-1]))
        shares.append((members, numbers[members] - run[0]))
    return shares


def pieces(rows: ChunkedArray, members: Array) -> Iterator[tuple[slice, Array]]:
    """Read the given rows a task's worth at a time, as float64, with their place in `members`."""
    for start in range(0, len(members), TASK_ROWS):
        part = slice(start, start + TASK_ROWS)
        yield part, rows.take(members[part]).astype(np.float64, copy=False)


def add_all(parts: list[Array]) -> Array:
    return sum(parts[1:], parts[0])
