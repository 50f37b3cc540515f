"""How rows vary between subjects and within them, from one pass in which tasks take whole subjects.

Throughout, `rows` are numbers (rows, length), and `subjects` has a label for each row.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.learning.row_blocks import (
    SERIAL,
    TASK_ROWS,
    ReadableRows,
    TaskRunner,
    even_bounds,
    row_blocks,
)

#: A subject with more images counts as this many, so that a few people do not set the metric.
MOST_SUBJECT_WEIGHT = 50
#: A group of subjects may have rows in every block, so this bounds how often a block is read.
_MOST_GROUPS = 64
#: A variance within subjects under this share of that between them is rounding error.
_LEAST_WITHIN = 1e-9
#: As a share of a region's variance. Keeps its weight finite if all of a subject's images agree.
_LEAST_WITHIN_REGION = 1e-6


class SubjectGroup(NamedTuple):
    """The subjects of one task: their rows in rising order, and each row's subject, from 0."""

    rows: Array
    subjects: Array

    @property
    def sizes(self) -> Array:
        """The number of rows of each subject."""
        return np.bincount(self.subjects)


@dataclass(frozen=True)
class Covariances:
    """The two covariances of a model in which a row is its subject's mean plus a deviation.

    Attributes
    ----------
    mean : float64 (length,), the mean of the subjects' means
    between : float64 (length, length), the covariance of the subjects' means
    within : the same, of the rows about their subject's mean
    """

    mean: Array
    between: Array
    within: Array


def check_subjects(subjects: Array, purpose: str, alternative: str) -> None:
    """Refuse labels that give no impostor pair, or no genuine pair."""
    counts = np.unique(subjects, return_counts=True)[1]
    if len(counts) < 2 or counts.max() < 2:
        raise DistlbpError(
            f"{purpose} needs at least two subjects, and two images of one of them; got "
            f"{len(subjects):,} sample(s) of {len(counts):,} subject(s). Add training images, "
            f"or {alternative}."
        )


def subject_groups(subjects: Array) -> list[SubjectGroup]:
    """Divide the subjects among tasks."""
    numbers = np.unique(subjects, return_inverse=True)[1]
    tasks = min(_MOST_GROUPS, -(-len(subjects) // TASK_ROWS))
    groups = []
    for first, stop in pairwise(even_bounds(numbers.max() + 1, tasks)):
        rows = np.flatnonzero((numbers >= first) & (numbers < stop))
        groups.append(SubjectGroup(rows, numbers[rows] - first))
    return groups


def subject_moments(
    group: SubjectGroup, rows: ReadableRows, weights: Array | None = None, diagonal: bool = False
) -> tuple[Array, Array]:
    """Each subject's sum (subjects, length), and Σ w x xᵀ over the group's rows x.

    w is the weight of the row's subject, or 1. With `diagonal`, only that of the second is given.
    """
    sums = np.zeros((len(group.sizes), rows.shape[1]))
    products = np.zeros(1)
    for block in row_blocks(len(group.rows), TASK_ROWS):
        values = rows[group.rows[block]].astype(np.float64)
        np.add.at(sums, group.subjects[block], values)
        if weights is not None:
            values *= np.sqrt(weights[group.subjects[block], None])
        products = products + (np.square(values).sum(axis=0) if diagonal else values.T @ values)
    return sums, products


def subject_covariances(
    rows: ReadableRows, subjects: Array, runner: TaskRunner = SERIAL
) -> Covariances:
    """`subjects` must be numbered from 0, and one of them must have two rows or more."""
    sizes = np.bincount(subjects)
    sums = runner.sum("subjects", _scatter_sums, subject_groups(subjects), rows)
    mean = sums[0] / len(sizes)
    between, within = np.split(sums[1:], 2)
    between = between / len(sizes) - np.outer(mean, mean)
    within = within / ((sizes - 1) * _row_weights(sizes)).sum()
    if np.trace(within) <= _LEAST_WITHIN * np.trace(between):
        raise DistlbpError(
            "Nothing can be learnt: each subject's training images are copies of one picture. "
            "Add different images of the same people."
        )
    return Covariances(mean, between, within)


def fit_region_weights(
    rows: ReadableRows, subjects: Array, regions: int, runner: TaskRunner = SERIAL
) -> Array:
    """Weigh each region by the root of its variance between subjects over that within them.

    A row holds the bins of one region after another. The result is float64 (regions,), the largest
    being 1. All are 1 if no region tells subjects apart.
    """

    def by_region(columns: Array) -> Array:
        sums: Array = columns.reshape(regions, -1).sum(axis=1)
        return sums

    check_subjects(subjects, "Learning region weights", "use equal weights")
    sums, squares, explained = runner.sum("variances", _column_sums, subject_groups(subjects), rows)
    count = len(subjects)
    overall = by_region(squares - sums**2 / count) / (count - 1)
    within = by_region(squares - explained) / (count - len(np.unique(subjects)))
    # A region that never changes keeps only the rounding error of these differences.
    varies = overall > 1e-12 * by_region(squares) / count
    within = np.where(varies, np.maximum(within, _LEAST_WITHIN_REGION * overall), np.inf)
    weights: Array = np.sqrt(np.maximum(overall / within - 1, 0))
    return weights / weights.max() if weights.any() else np.ones(regions)


def _row_weights(sizes: Array) -> Array:
    """The weight of one row of each subject, from its number of rows."""
    weights: Array = np.minimum(1, MOST_SUBJECT_WEIGHT / sizes)
    return weights


def _scatter_sums(group: SubjectGroup, rows: ReadableRows) -> Array:
    """Stacked: the sum of the subjects' means, their scatter, and the rows' scatter about them."""
    sizes = group.sizes
    sums, products = subject_moments(group, rows, _row_weights(sizes))
    means = sums / sizes[:, None]
    weighted = means * np.sqrt(sizes * _row_weights(sizes))[:, None]
    return np.vstack([means.sum(axis=0), means.T @ means, products - weighted.T @ weighted])


def _column_sums(group: SubjectGroup, rows: ReadableRows) -> Array:
    """(3, length): the sum, the sum of squares, and the part of it that subjects' means explain."""
    sums, squares = subject_moments(group, rows, diagonal=True)
    explained = (sums**2 / group.sizes[:, None]).sum(axis=0)
    return np.stack([sums.sum(axis=0), squares, explained])
