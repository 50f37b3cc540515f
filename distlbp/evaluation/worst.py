"""The highest impostor scores and the lowest genuine scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import finite
from distlbp.kernels.counting import IMPOSTOR, NAN_KEY, NO_KEY, keys_of, list_cells

LISTED = 20
#: Half of the cells may be the mirror images of the others.
_KEPT = 2 * LISTED
#: The worst of so many scores bound the worst of all, which spares most of the sorting.
_FIRST_SCORES = 1 << 18


class Cell(NamedTuple):
    """A score, its query and its target, and perhaps its position in a list of pairs."""

    score: float
    row: int
    column: int
    position: int | None = None


class ListedCells(NamedTuple):
    """Some cells of a matrix, in no order: int32 (cells,)."""

    keys: Array
    rows: Array
    columns: Array

    def select(self, chosen: Array) -> "ListedCells":
        return ListedCells(self.keys[chosen], self.rows[chosen], self.columns[chosen])

    def worst(self, label: int, count: int) -> "ListedCells":
        """The highest impostors or the lowest genuines. Of equal ones, the first are kept."""
        if len(self.keys) <= count:
            return self
        merits = _merits(self.keys, label)
        last = np.partition(merits, count - 1)[count - 1]
        is_kept = merits < last
        tied = np.flatnonzero(merits == last)
        positions = self.rows[tied].astype(np.int64) << 32 | self.columns[tied]
        room = count - np.count_nonzero(is_kept)
        is_kept[tied[np.argpartition(positions, room - 1)[:room]]] = True
        return self.select(is_kept)

    def describe(self, label: int, scale: Scale) -> list[Cell]:
        """The very worst cells, in order."""
        keys, rows, columns = self.worst(label, _KEPT)
        order = np.lexsort((columns, rows, _merits(keys, label)))
        columns_of_cells = (scale.scores(keys[order]), rows[order], columns[order])
        return [
            Cell(*cell) for cell in zip(*(each.tolist() for each in columns_of_cells), strict=True)
        ]


def _merits(keys: Array, label: int) -> Array:
    """Values that are lowest for the worst cells."""
    return -keys if label == IMPOSTOR else keys


@dataclass
class _Listing:
    parts: list[list[Array]]
    highest_merit: int


@dataclass(frozen=True)
class WorstCells(Collector):
    """Collects the worst `count` cells with a label, as `ListedCells`.

    A cell is passed over if its key, negated for an impostor, is above `highest_merit`.
    """

    label: int
    count: int
    highest_merit: int = NAN_KEY

    def start(self) -> _Listing:
        return _Listing([[np.empty(0, np.int32)] * 3], self.highest_merit)

    def add(self, state: _Listing, block: Block) -> None:
        if self.label == IMPOSTOR:
            wanted_keys = (-state.highest_merit, NAN_KEY)
        else:
            wanted_keys = (NO_KEY, state.highest_merit)
        positions = np.empty(block.bits.size, np.int64)
        positions = positions[
            : list_cells(block.bits, block.labels, self.label, *wanted_keys, positions)
        ]
        keys = keys_of(block.bits.take(positions).view(np.float32))
        rows, columns = np.divmod(positions, block.bits.shape[1])
        rows = (rows + block.rows.start).astype(np.int32)
        columns = (columns + block.columns.start).astype(np.int32)
        state.parts.append([keys, rows, columns])
        if block.mirrored:
            state.parts.append([keys, columns, rows])
        if sum(len(part[0]) for part in state.parts) > 2 * self.count:
            kept = self.finish(state)
            state.parts = [kept]
            state.highest_merit = int(_merits(kept[0], self.label).max())

    def finish(self, state: _Listing) -> list[Array]:
        return self.merge(state.parts)

    def merge(self, results: list[list[Array]]) -> list[Array]:
        cells = ListedCells(*(np.concatenate(parts) for parts in zip(*results, strict=True)))
        return list(cells.worst(self.label, self.count))


def worst_pairs(
    scores: Array, genuine: Array, rows: Sequence[Array], kept: Array | slice | None = None
) -> list[list[Cell]]:
    """The worst impostors and genuines of a list, given the rows of its queries and targets.

    If `kept` says how they were selected from a longer list, the cells get their positions in it.
    """
    sides = []
    for worst in (_lowest_positions(-scores, ~genuine), _lowest_positions(scores, genuine)):
        positions = np.flatnonzero(kept)[worst] if isinstance(kept, np.ndarray) else worst
        cells = []
        for pair, position in zip(worst.tolist(), positions.tolist(), strict=True):
            cell = Cell(float(scores[pair]), int(rows[0][pair]), int(rows[1][pair]))
            cells.append(cell if kept is None else cell._replace(position=position))
        sides.append(cells)
    return sides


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
        for cell, one, other in zip(listed, queries, targets, strict=True):
            if cell.position is not None:
                one["index"] = other["index"] = cell.position
            named = one["path"] is not None and other["path"] is not None
            pair = frozenset([one["path"], other["path"]]) if named else (cell.row, cell.column)
            pairs.setdefault(pair, {"score": finite(cell.score), "query": one, "target": other})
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
