"""The highest impostor scores and the lowest genuine scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.curve import finite
from distlbp.evaluation.scales import Scale
from distlbp.kernels.counting import GENUINE, IMPOSTOR, NO_KEY, keys_of

LISTED = 20
#: Half of the cells may be the mirror images of the others.
_KEPT = 2 * LISTED
#: The worst of so many scores bound the worst of all, which spares most of the sorting.
_GLANCE = 1 << 18

#: A score, its row and its column.
Cell = tuple[float, int, int]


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
            rows = _lowest(merit_of_row, merit_of_row <= bound)
            if len(rows) == _KEPT:
                bound = merit_of_row[rows].max()
            rows.sort()
            merit = sign * keys_of(block.bits[rows].view(np.float32)).ravel()
            chosen = _lowest(merit, (block.labels[rows].ravel() == label) & (merit <= bound))
            row, column = np.divmod(chosen, block.bits.shape[1])
            cells = [merit[chosen], rows[row] + block.rows.start, column + block.columns.start]
            state[side] = _first([state[side], np.column_stack(cells)])

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [_first(list(side)) for side in zip(*results, strict=True)]

    @staticmethod
    def cells(result: list[Array], scale: Scale) -> list[list[Cell]]:
        return [
            list(zip(scale.scores(sign * side[:, 0]).tolist(), *side.T[1:].tolist(), strict=True))
            for sign, side in zip((-1, 1), result, strict=True)
        ]


def worst_pairs(scores: Array, genuine: Array, rows: Sequence[Array]) -> list[list[Cell]]:
    """As `WorstCells.cells`, for a list of pairs with the rows of their queries and targets."""
    sides = _lowest(-scores, ~genuine), _lowest(scores, genuine)
    return [[(float(scores[k]), int(rows[0][k]), int(rows[1][k])) for k in side] for side in sides]


def describe_worst(
    cells: list[list[Cell]], threshold: float, query: DataFrame | None, target: DataFrame | None
) -> dict[str, Any]:
    """The cells that are errors at the threshold, by name, with each pair of paths once."""
    impostors, genuines = cells
    errors = {
        "false_accepts": [cell for cell in impostors if cell[0] >= threshold],
        "false_rejects": [cell for cell in genuines if not cell[0] >= threshold],
    }
    described = {}
    for name, listed in errors.items():
        pairs: dict[object, dict[str, Any]] = {}
        rows, columns = [cell[1] for cell in listed], [cell[2] for cell in listed]
        samples = _describe(query, rows), _describe(target, columns)
        for (score, row, column), one, other in zip(listed, *samples, strict=True):
            named = one["path"] is not None and other["path"] is not None
            pair = frozenset([one["path"], other["path"]]) if named else (row, column)
            pairs.setdefault(pair, {"score": finite(score), "query": one, "target": other})
        described[name] = list(pairs.values())[:LISTED]
    return described


def _describe(table: DataFrame | None, indices: list[int]) -> list[dict[str, Any]]:
    paths, subjects = (
        map(str, table[column].array[indices])
        if table is not None and column in table
        else [None] * len(indices)
        for column in ("path", "subject")
    )
    samples = zip(indices, paths, subjects, strict=True)
    return [{"index": index, "path": path, "subject": subject} for index, path, subject in samples]


def _lowest(values: Array, eligible: Array) -> Array:
    """The positions of the lowest eligible values, the earlier first on ties."""
    if len(some := values[:_GLANCE][eligible[:_GLANCE]]) > _KEPT:
        eligible = eligible & (values <= np.partition(some, _KEPT)[_KEPT])
    positions = np.flatnonzero(eligible)
    return positions[np.argsort(values[positions], kind="stable")[:_KEPT]]


def _first(parts: list[Array]) -> Array:
    cells = np.concatenate(parts)
    return cells[np.lexsort(cells.T[::-1])[:_KEPT]]
