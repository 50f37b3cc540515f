"""The highest impostor scores and the lowest genuine scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import finite
from distlbp.kernels.counting import GENUINE, IMPOSTOR, NO_KEY, keys_of

LISTED = 20
#: Half of the cells may be the mirror images of the others.
_KEPT = 2 * LISTED
#: The worst of so many scores bound the worst of all, which spares most of the sorting.
_FIRST_SCORES = 1 << 18


class Cell(NamedTuple):
    """A score, and where it lies in its matrix."""

    score: float
    row: int
    column: int


class WorstCells(Collector):
    """Collects, for impostors and then genuines, int64 (cells, 3): merit, row and column.

    The merit is the key, negated for impostors, so that sorting puts the worst first.
    """

    def start(self) -> list[Array]:
        return [np.empty((0, 3), np.int64)] * 2

    def add(self, state: list[Array], block: Block) -> None:
        sides = (IMPOSTOR, -1, block.extremes[0]), (GENUINE, 1, block.extremes[2])
        for side, (label, sign, extremes) in enumerate(sides):
            merit_of_row = -extremes.astype(np.int64)
            bound = state[side][-1, 0] if len(state[side]) == _KEPT else -NO_KEY - 1
            # The worst cells lie in the rows with the worst extremes.
            rows = _lowest_positions(merit_of_row, merit_of_row <= bound)
            if len(rows) == _KEPT:
                bound = merit_of_row[rows].max()
            rows.sort()
            merit = sign * keys_of(block.bits[rows].view(np.float32)).ravel()
            chosen = _lowest_positions(
                merit, (block.labels[rows].ravel() == label) & (merit <= bound)
            )
            row, column = np.divmod(chosen, block.bits.shape[1])
            cells = [merit[chosen], rows[row] + block.rows.start, column + block.columns.start]
            state[side] = _keep_worst([state[side], np.column_stack(cells)])

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [_keep_worst(list(side)) for side in zip(*results, strict=True)]

    @staticmethod
    def cells(result: list[Array], scale: Scale) -> list[list[Cell]]:
        """The worst impostor cells and the worst genuine cells, the worst first."""
        sides = []
        for sign, side in zip((-1, 1), result, strict=True):
            scores = scale.scores(sign * side[:, 0]).tolist()
            places = side[:, 1:].tolist()
            sides.append([Cell(score, *at) for score, at in zip(scores, places, strict=True)])
        return sides


def worst_pairs(scores: Array, genuine: Array, rows: Sequence[Array]) -> list[list[Cell]]:
    """As `WorstCells.cells`, for a list of pairs with the rows of their queries and targets."""
    sides = _lowest_positions(-scores, ~genuine), _lowest_positions(scores, genuine)
    return [
        [Cell(float(scores[k]), int(rows[0][k]), int(rows[1][k])) for k in side] for side in sides
    ]


def describe_worst(
    cells: list[list[Cell]], threshold: float, query: DataFrame | None, target: DataFrame | None
) -> dict[str, Any]:
    """The cells that are errors at the threshold, by name, with each pair of paths once."""
    impostors, genuines = cells
    errors = {
        "false_accepts": [cell for cell in impostors if cell.score >= threshold],
        "false_rejects": [cell for cell in genuines if not cell.score >= threshold],
    }
    described = {}
    for name, listed in errors.items():
        pairs: dict[object, dict[str, Any]] = {}
        queries = _describe_samples(query, [cell.row for cell in listed])
        targets = _describe_samples(target, [cell.column for cell in listed])
        for (score, row, column), one, other in zip(listed, queries, targets, strict=True):
            named = one["path"] is not None and other["path"] is not None
            pair = frozenset([one["path"], other["path"]]) if named else (row, column)
            pairs.setdefault(pair, {"score": finite(score), "query": one, "target": other})
        described[name] = list(pairs.values())[:LISTED]
    return described


def _describe_samples(table: DataFrame | None, indices: list[int]) -> list[dict[str, Any]]:
    def texts(column: str) -> list[str | None]:
        if table is None or column not in table:
            return [None] * len(indices)
        return [str(value) for value in table[column].array[indices]]

    samples = zip(indices, texts("path"), texts("subject"), strict=True)
    return [{"index": index, "path": path, "subject": subject} for index, path, subject in samples]


def _lowest_positions(values: Array, eligible: Array) -> Array:
    """The positions of the lowest eligible values, the earlier first on ties."""
    some = values[:_FIRST_SCORES][eligible[:_FIRST_SCORES]]
    if len(some) > _KEPT:
        eligible = eligible & (values <= np.partition(some, _KEPT)[_KEPT])
    positions = np.flatnonzero(eligible)
    return positions[np.argsort(values[positions], kind="stable")[:_KEPT]]


def _keep_worst(parts: list[Array]) -> Array:
    cells = np.concatenate(parts)
    return cells[np.lexsort(cells.T[::-1])[:_KEPT]]
