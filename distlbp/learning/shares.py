"""Sums on the workers: dealing rows or whole subjects to tasks, whatever the cluster."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.runtime.tasks import MOST_TASKS, batches

BLOCK_ROWS, TASK_ROWS = 256, 2048
#: A share of the subjects may have rows in every block, so this bounds how often one is read.
_MOST_SUBJECT_SHARES = 64


class Rows(Protocol):
    """A NumPy array, or a stored one that a task can read in the same way."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


def check_subjects(subjects: Array, purpose: str, alternative: str) -> None:
    """Refuse labels that show no difference between subjects, or none within one."""
    counts = np.unique(subjects, return_counts=True)[1]
    if len(counts) < 2 or counts.max() < 2:
        raise DistlbpError(
            f"{purpose} needs at least two subjects, and two images of one of them; got "
            f"{len(subjects):,} sample(s) of {len(counts):,} subject(s). Add training images, "
            f"or {alternative}."
        )


def row_blocks(count: int, rows: int = BLOCK_ROWS) -> list[slice]:
    return [slice(start, min(start + rows, count)) for start in range(0, count, rows)]


def row_runs(count: int) -> list[Sequence[slice]]:
    """The blocks that each task of a pass reads."""
    return batches(row_blocks(count), min(MOST_TASKS, -(-count // TASK_ROWS)))


def subject_shares(subjects: Array) -> list[tuple[Array, Array]]:
    """Deal whole subjects to tasks: each gets its rows, rising, and their subjects from 0."""
    numbers = np.unique(subjects, return_inverse=True)[1]
    count = min(_MOST_SUBJECT_SHARES, -(-len(subjects) // TASK_ROWS))
    shares = []
    for run in batches(range(numbers.max() + 1), count):
        members = np.flatnonzero((numbers >= run[0]) & (numbers <= run[-1]))
        shares.append((members, numbers[members] - run[0]))
    return shares


def subject_moments(
    share: tuple[Array, Array], rows: Rows, weights: Array | None = None, diagonal: bool = False
) -> tuple[Array, Array]:
    """Each subject's sum, and the outer products of all rows, times their subject's weight."""
    members, owners = share
    sums, products = np.zeros((owners.max() + 1, rows.shape[1])), np.zeros(1)
    for part in row_blocks(len(members), TASK_ROWS):
        piece = rows[members[part]].astype(np.float64)
        np.add.at(sums, owners[part], piece)
        piece *= 1 if weights is None else np.sqrt(weights[owners[part], None])
        products = products + (np.square(piece).sum(axis=0) if diagonal else piece.T @ piece)
    return sums, products


def add_all(parts: list[Array]) -> Array:
    return sum(parts[1:], parts[0])
