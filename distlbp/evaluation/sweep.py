"""One streaming pass over a matrix, which feeds every tile to a set of collectors."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.collectors import Block, Collector, Collectors, Results
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.tiles import TileSource, tile_slices
from distlbp.fingerprints import fingerprint
from distlbp.kernels.buffers import frozen
from distlbp.kernels.tiles import transposed
from distlbp.runtime.tasks import MOST_TASKS, batches, reduce_tasks, thread_count

#: Setting up and packing a task's counters costs as much as counting a few million cells.
_CELLS_PER_TASK = 1 << 27
_FEWEST_CELLS_PER_TASK = 1 << 22
#: A quicker task is not worth a checkpoint of its own.
_SECONDS_WORTH_SAVING = 1.0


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
    checkpoints: Checkpoints | None = None

    def run(self, stage: str, name: str, collectors: Collectors) -> Results:
        """Read each tile once, or the upper triangle of a symmetric matrix.

        What the pass of this `name` has saved in an earlier run is not counted again.
        """
        if self.checkpoints is None:
            return self._reduce(f"{stage} {name}", collectors, None)
        whole = self.checkpoints.within(f"{name}-{fingerprint(list(collectors))[:16]}")
        if (results := whole.load(collectors)) is None:
            # A whole pass holds for any tiling, but its parts are runs of tiles.
            tiling = "x".join(map(str, self.tiles.tile_shape)) + "s" * self.tiles.symmetric
            results = self._reduce(f"{stage} {name}", collectors, whole.within(tiling))
            whole.save(collectors, results)
            whole.remove_parts()
        return results

    def indices(self) -> Array:
        """Integers (tiles, 2): the row and the column of each tile that a pass reads."""
        (rows, columns), (height, width) = self.tiles.shape, self.tiles.tile_shape
        read = np.ones((-(-rows // height), -(-columns // width)), bool)
        return np.argwhere(np.triu(read) if self.tiles.symmetric else read)

    def _reduce(self, stage: str, collectors: Collectors, parts: Checkpoints | None) -> Results:
        merge = partial(_merge, [(mask, _mergers(named)) for mask, named in collectors.items()])
        indices, reached = self.indices(), 0
        counted: list[Results] = []
        gaps = []
        for part in parts.saved_parts() if parts else ():
            if parts and part.start >= reached and (saved := parts.part(part).load(collectors)):
                counted = [merge([*counted, saved])]
                gaps.append(range(reached, part.start))
                reached = part.stop
        if runs := self._tasks([*gaps, range(reached, len(indices))]):
            items = [(run, indices[run.start : run.stop]) for run in runs]
            counted.append(reduce_tasks(stage, _collect, merge, items, self, collectors, parts))
        return merge(counted) if len(counted) > 1 else counted[0]

    def _tasks(self, gaps: list[range]) -> list[range]:
        """Cut the runs of tiles that are still to count into one run for each task."""
        (rows, columns), (height, width) = self.tiles.shape, self.tiles.tile_shape
        tiles = sum(map(len, gaps))
        cells = tiles * min(height, rows) * min(width, columns)
        to_keep_busy = min(4 * thread_count(), cells // _FEWEST_CELLS_PER_TASK)
        tasks = min(MOST_TASKS, max(1, to_keep_busy, cells // _CELLS_PER_TASK))
        return [
            range(run[0], run[-1] + 1)
            for gap in filter(None, gaps)
            for run in batches(gap, -(-tasks * len(gap) // tiles))
        ]

    def blocks(self, row: int, column: int, masks: Collection[str]) -> Iterator[Block]:
        rows, columns = tile_slices(self.tiles, row, column)
        bits = frozen(self.tiles.tile(row, column), np.float32).view(np.int32)
        if bits.shape != (rows.stop - rows.start, columns.stop - columns.start):
            raise ValueError(f"Tile {row, column} has shape {bits.shape} for {rows}, {columns}.")
        has_mirror = self.tiles.symmetric and row != column
        # Only `all` is known to be symmetric; the other masks see the mirror image itself.
        shortcut = has_mirror and self.may_mirror and self.masks.samples is not None
        for mask, labels in self.masks.labels(rows, columns, masks).items():
            if _keeps_any(labels):
                yield Block(mask, rows, columns, bits, labels, shortcut and mask == ALL)
        others = [mask for mask in masks if not (shortcut and mask == ALL)]
        if not has_mirror or not others:
            return
        mirror = None
        for mask, labels in self.masks.labels(columns, rows, others).items():
            if _keeps_any(labels):
                mirror = _transposed(bits) if mirror is None else mirror
                yield Block(mask, columns, rows, mirror, labels, mirrored=False)


def _keeps_any(labels: Array) -> bool:
    return bool(labels.view(bool).any())


def _transposed(bits: Array) -> Array:
    return frozen(transposed(bits.view(np.float32)).view(np.int32), np.int32)


def _collect(
    item: tuple[range, Array], sweep: Sweep, collectors: Collectors, parts: Checkpoints | None
) -> Results:
    run, indices = item
    # Dask repeats a finished task if the worker that held its result is lost.
    if parts and (saved := parts.part(run).load(collectors)):
        return saved
    start = time.monotonic()
    states = {
        mask: {name: collector.start() for name, collector in named.items()}
        for mask, named in collectors.items()
    }
    for row, column in indices.tolist():
        for block in sweep.blocks(row, column, collectors):
            for name, collector in collectors[block.mask].items():
                collector.add(states[block.mask][name], block)
    results = {
        mask: {name: collector.finish(states[mask].pop(name)) for name, collector in named.items()}
        for mask, named in collectors.items()
    }
    if parts and time.monotonic() - start >= _SECONDS_WORTH_SAVING:
        parts.part(run).save(collectors, results)
    return results


def _mergers(collectors: dict[str, Collector]) -> dict[str, Any]:
    return {name: collector.merge for name, collector in collectors.items()}


def _merge(mergers: list[tuple[str, dict[str, Any]]], results: list[Results]) -> Results:
    return {
        mask: {name: merge([part[mask][name] for part in results]) for name, merge in named.items()}
        for mask, named in mergers
    }
