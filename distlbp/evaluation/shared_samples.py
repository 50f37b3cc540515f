"""Finding the samples that are on both sides of a matrix which does not name them.

If query `i` is target `c` and query `j` is target `d`, then ``scores[i, d]`` equals
``scores[j, c]``. Many such equalities cannot be chance, so they show which cells compare a sample
with itself, in whatever order the sides are. The order of the labels is never used.
"""

from dataclasses import dataclass
from itertools import chain
from math import lgamma, log

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.labels import Subjects
from distlbp.evaluation.tiles import ArrayTiles, Tile, Tiles

#: The search starts among about so many genuine cells, of at least so many queries.
_CANDIDATES = 1500
_FEWEST_QUERIES = 8
#: So many queries of one subject are searched, so that a large subject leaves room for others.
_QUERIES_PER_SUBJECT = 4
#: Every other sample is recognised by its scores with up to so many that the search has found.
_REFERENCES = 64
#: Two scores of one pair differ by at most so many rounding steps, or this share of the spread.
_ROUNDING_STEPS = 8
_SHARE_OF_SPREAD = 1e-5
#: A pattern is believed if unrelated scores would show it less often than this.
_CHANCE = 1e-4
#: A question costs less than a wrong answer, so it is asked on weaker evidence.
_CHANCE_TO_ASK = 1e-3

_SETTLE = (
    "Name the images with the coordinates query_path and target_path. An image with the same name "
    "on both sides is not compared with itself, and all other cells count."
)


def find_shared_samples(tiles: Tiles, subjects: Subjects, stage: str) -> tuple[Array, Array]:
    """The rows and the columns of the cells that compare a sample with itself.

    Raises an error if the scores hint at such cells, but do not settle which they are.
    """
    none = (np.empty(0, np.intp), np.empty(0, np.intp))
    rows = _choose_queries(subjects)
    if len(rows) < 2:
        return none
    columns = np.flatnonzero(np.isin(subjects.target, subjects.query[rows]))
    (scores,) = _read_cells(tiles, stage, [(rows, columns)])
    sample = _Sample.of(scores, subjects.query[rows], subjects.target[columns])

    own_rows, own_columns = sample.largest_symmetric_part()
    if sample.is_beyond_chance(len(own_rows)):
        references = (rows[own_rows][:_REFERENCES], columns[own_columns][:_REFERENCES])
        return _match_all(tiles, subjects, stage, references, sample.tolerance)
    if sample.is_genuine.sum() == len(rows):  # Without these cells, no pair would be genuine.
        return none
    if len(own_rows) == len(rows):
        raise DistlbpError(
            "These scores are symmetric, as those of a set against itself are, but too few or too "
            f"often equal to show which cells compare an image with itself. {_SETTLE}"
        )
    if sample.has_partners() or sample.has_outstanding_cells():
        raise DistlbpError(
            "Each query of these scores has a best match of its own among its subject's targets. "
            "That may be the query itself, as in a set against itself after normalisation, or "
            f"another image. {_SETTLE}"
        )
    return none


def _choose_queries(subjects: Subjects) -> Array:
    """Ascending rows of a few queries each, from subjects that are on both sides."""
    targets_of = np.bincount(subjects.target, minlength=subjects.count)
    random = np.random.default_rng(0)
    rows = random.permutation(np.flatnonzero(targets_of[subjects.query] > 0))
    owners = subjects.query[rows]
    turn = pd.Series(owners).groupby(owners).cumcount().to_numpy() // _QUERIES_PER_SUBJECT
    rows = rows[np.lexsort((random.permutation(subjects.count)[owners], turn))]
    within_budget = np.cumsum(targets_of[subjects.query[rows]]) <= _CANDIDATES
    return np.sort(rows[: max(_FEWEST_QUERIES, int(within_budget.sum()))])


@dataclass(frozen=True, eq=False)
class _Sample:
    """Some queries against all targets of their subjects.

    Attributes
    ----------
    tolerance
        Scores that differ by no more count as equal.
    tie_rate
        How often the scores of two unrelated pairs count as equal.
    """

    scores: Array
    is_genuine: Array
    tolerance: float
    tie_rate: float

    @classmethod
    def of(cls, scores: Array, query_subjects: Array, target_subjects: Array) -> "_Sample":
        rounding_step = float(np.finfo(scores.dtype).eps) if scores.dtype.kind == "f" else 0.0
        scores = scores.astype(np.float64)
        is_genuine = query_subjects[:, None] == target_subjects
        # Cells on one side of the diagonal of subjects are not mirror images of each other.
        unrelated = scores[query_subjects[:, None] < target_subjects]
        unrelated = np.sort(unrelated[np.abs(unrelated) < np.finfo(np.float32).max])
        if len(unrelated) < 2:
            return cls(scores, is_genuine, 0.0, 1.0)
        tolerance = max(
            _ROUNDING_STEPS * rounding_step * float(np.quantile(np.abs(unrelated), 0.99)),
            _SHARE_OF_SPREAD * float(unrelated.std()),
        )
        ends = unrelated.searchsorted(unrelated + tolerance, "right")
        ties = np.sum(ends - np.arange(1, len(unrelated) + 1))
        pairs = len(unrelated) * (len(unrelated) - 1) / 2
        return cls(scores, is_genuine, tolerance, float((ties + 1) / (pairs + 1)))

    def largest_symmetric_part(self) -> tuple[Array, Array]:
        """Genuine cells, in distinct rows and columns, that all agree on being self-comparisons."""
        rows, columns = np.nonzero(self.is_genuine)
        crossed = self.scores[rows[:, None], columns]
        agree = _are_equal(crossed, crossed.T, self.tolerance)
        agree &= (rows[:, None] != rows) & (columns[:, None] != columns)
        chosen = []
        is_left = np.ones(len(rows), bool)
        support = agree.sum(axis=1)
        while is_left.any():
            best = int(np.where(is_left, support, -1).argmax())
            chosen.append(best)
            support -= agree[is_left & ~agree[best]].sum(axis=0)
            is_left &= agree[best]
        return rows[chosen], columns[chosen]

    def is_beyond_chance(self, size: int) -> bool:
        """Whether unrelated scores would hardly ever have a symmetric part of so many samples."""
        candidates = int(self.is_genuine.sum())
        log_choices = lgamma(candidates + 1) - lgamma(size + 1) - lgamma(candidates - size + 1)
        equalities = size * (size - 1) / 2
        return size > 2 and log_choices + equalities * log(self.tie_rate) < log(_CHANCE)

    def has_partners(self) -> bool:
        """Whether queries of a subject share their best target far less often than by chance."""
        genuine = np.where(self.is_genuine, np.nan_to_num(self.scores, nan=np.inf), -np.inf)
        best = genuine.argmax(axis=1)
        subject = self.is_genuine.argmax(axis=1)  # Its first column stands for it.
        targets = self.is_genuine.sum(axis=1)
        are_mates = np.triu(subject[:, None] == subject, 1)
        # Each query would meet the best targets of the queries before it by this chance.
        chances = are_mates.sum(axis=0) / targets
        chances = chances[chances < 1]
        shared = np.count_nonzero(are_mates & (best[:, None] == best))
        is_unlikely = np.log1p(-chances).sum() < log(_CHANCE_TO_ASK)
        return bool(is_unlikely and shared < 0.05 * chances.sum())

    def has_outstanding_cells(self) -> bool:
        """Whether nearly every query's best genuine score stands far above its next two.

        By chance, the first gap is three times the second in at most about 40% of the rows.
        """
        is_finite = self.is_genuine & np.isfinite(self.scores)
        genuine = np.where(is_finite, self.scores, -np.inf)[is_finite.sum(axis=1) >= 3]
        if len(genuine) * log(0.4) > log(_CHANCE):
            return False
        third, second, best = np.sort(genuine, axis=1)[:, -3:].T
        return bool(np.mean(best - second > 3 * (second - third)) > 0.85)


def _match_all(
    tiles: Tiles, subjects: Subjects, stage: str, references: tuple[Array, Array], tolerance: float
) -> tuple[Array, Array]:
    """The genuine cells whose query and target score alike with each of the reference samples."""
    every_row = np.arange(len(subjects.query))
    every_column = np.arange(len(subjects.target))
    wanted = [(every_row, references[1]), (references[0], every_column)]
    of_queries, of_targets = (part.astype(np.float64) for part in _read_cells(tiles, stage, wanted))
    queries = pd.DataFrame({"subject": subjects.query, "row": every_row})
    targets = pd.DataFrame({"subject": subjects.target, "column": every_column})
    cells = queries.merge(targets, on="subject")
    rows = cells["row"].to_numpy()
    columns = cells["column"].to_numpy()
    for reference in range(len(references[0])):
        agree = _are_equal(of_queries[rows, reference], of_targets[reference, columns], tolerance)
        rows = rows[agree]
        columns = columns[agree]
    return rows, columns


def _are_equal(first: Array, second: Array, tolerance: float) -> Array:
    return np.isclose(first, second, rtol=0, atol=tolerance, equal_nan=True)


def _read_cells(tiles: Tiles, stage: str, wanted: list[tuple[Array, Array]]) -> list[Array]:
    """The scores of each choice of rows against columns, from one pass over the matrix."""
    if isinstance(tiles, ArrayTiles):
        return [np.asarray(tiles.array)[np.ix_(rows, columns)] for rows, columns in wanted]

    def pick(tile: Tile) -> list[tuple[int, Array, Array, Array]]:
        pieces = []
        for number, (rows, columns) in enumerate(wanted):
            down = np.flatnonzero((rows >= tile.rows.start) & (rows < tile.rows.stop))
            across = np.flatnonzero((columns >= tile.columns.start) & (columns < tile.columns.stop))
            within = np.ix_(rows[down] - tile.rows.start, columns[across] - tile.columns.start)
            pieces.append((number, down, across, tile.scores[within]))
        return pieces

    dtype = tiles.scores.dtype
    parts = [np.empty((len(rows), len(columns)), dtype) for rows, columns in wanted]
    pieces = tiles.reduce(f"{stage} identify", pick, lambda lists: list(chain(*lists)))
    for number, down, across, scores in pieces:
        parts[number][np.ix_(down, across)] = scores
    return parts
