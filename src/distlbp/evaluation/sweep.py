"""One streaming pass over a matrix, which feeds every tile to a set of collectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.tiles import TileSource, tile_slices
from distlbp.kernels.buffers import frozen
from distlbp.kernels.counting import row_extremes, transpose
from distlbp.runtime.tasks import MOST_TASKS, batches, reduce_tasks, thread_count

#: Setting up and packing a task's counters costs as much as counting a few million cells.
_CELLS_PER_TASK = 1 << 27
_FEWEST_CELLS_PER_TASK = 1 << 22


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


#: By mask, and then by a name of the caller's choice.
Collectors = dict[str, dict[str, Collector]]
Results = dict[str, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Sweep:
    """A matrix with its masks.

    Attributes
    ----------
    may_mirror
        The collectors accept mirrored blocks.
    """

    tiles: TileSource
    masks: Masks
    may_mirror: bool

    def run(self, stage: str, collectors: Collectors) -> Results:
        """Read each tile once, or the upper triangle of a symmetric matrix."""
        (rows, columns), (height, width) = self.tiles.shape, self.tiles.tile_shape
        down, across = -(-rows // height), -(-columns // width)
        if self.tiles.symmetric:
            indices = np.ravel_multi_index(np.triu_indices(down), (down, across))
        else:
            indices = np.arange(down * across)
        cells = len(indices) * min(height, rows) * min(width, columns)
        to_keep_busy = min(4 * thread_count(), cells // _FEWEST_CELLS_PER_TASK)
        tasks = min(MOST_TASKS, max(1, to_keep_busy, cells // _CELLS_PER_TASK))
        items = [indices[run[0] : run[-1] + 1] for run in batches(range(len(indices)), tasks)]
        merge = partial(_merge, [(mask, _mergers(named)) for mask, named in collectors.items()])
        return reduce_tasks(stage, _collect, merge, items, self, across, collectors)

    def blocks(self, row: int, column: int) -> Iterator[Block]:
        rows, columns = tile_slices(self.tiles, row, column)
        bits = frozen(self.tiles.tile(row, column), np.float32).view(np.int32)
        if bits.shape != (rows.stop - rows.start, columns.stop - columns.start):
            raise ValueError(f"Tile {row, column} has shape {bits.shape} for {rows}, {columns}.")
        has_mirror = self.tiles.symmetric and row != column
        # Only `all` is known to be symmetric; the other masks see the mirror image itself.
        shortcut = has_mirror and self.may_mirror and self.masks.samples is not None
        for mask, labels in self.masks.labels(rows, columns).items():
            if _keeps_any(labels):
                yield Block(mask, rows, columns, bits, labels, shortcut and mask == ALL)
        if not has_mirror or (shortcut and not self.masks.named):
            return
        mirror = None
        for mask, labels in self.masks.labels(columns, rows).items():
            if not (shortcut and mask == ALL) and _keeps_any(labels):
                mirror = _transposed(bits) if mirror is None else mirror
                yield Block(mask, columns, rows, mirror, labels, mirrored=False)


def _keeps_any(labels: Array) -> bool:
    return bool(labels.view(bool).any())


def _transposed(bits: Array) -> Array:
    mirror = np.empty(bits.shape[::-1], np.int32)
    transpose(bits, mirror)
    return frozen(mirror, np.int32)


def _collect(indices: Sequence[int], sweep: Sweep, across: int, collectors: Collectors) -> Results:
    states = {
        mask: {name: collector.start() for name, collector in named.items()}
        for mask, named in collectors.items()
    }
    for index in indices:
        for block in sweep.blocks(*divmod(int(index), across)):
            for name, collector in collectors[block.mask].items():
                collector.add(states[block.mask][name], block)
    return {
        mask: {name: collector.finish(states[mask][name]) for name, collector in named.items()}
        for mask, named in collectors.items()
    }


def _mergers(collectors: dict[str, Collector]) -> dict[str, Any]:
    return {name: collector.merge for name, collector in collectors.items()}


def _merge(mergers: list[tuple[str, dict[str, Any]]], results: list[Results]) -> Results:
    return {
        mask: {name: merge([part[mask][name] for part in results]) for name, merge in named.items()}
        for mask, named in mergers
    }
