"""One streaming pass over a matrix, which feeds every tile to a set of collectors."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.collectors import Block, Collected, Collectors
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.packing import Travelling
from distlbp.evaluation.scales import Scale
from distlbp.evaluation.tiles import LazyTiles, Tile, TileSource, layout_of, tile_units
from distlbp.fingerprints import fingerprint
from distlbp.kernels.buffers import frozen
from distlbp.kernels.tiles import transposed
from distlbp.runtime.tasks import MOST_TASKS, batches, reduce_tasks, thread_count

#: Setting up and packing a task's counters costs as much as counting a few million cells.
CELLS_PER_TASK = 1 << 27
_FEWEST_CELLS_PER_TASK = 1 << 22


@dataclass(frozen=True, eq=False)
class Sweep:
    """A matrix with its masks. With `may_mirror`, the collectors accept mirrored blocks."""

    stage: str
    tiles: TileSource | LazyTiles
    scale: Scale
    masks: Masks
    may_mirror: bool
    checkpoints: Checkpoints | None
    cells_per_task: int

    def run(self, name: str, collectors: Collectors) -> Collected:
        """Read each tile once, or the upper triangle of a symmetric matrix.

        What the pass of this `name` has saved in an earlier run is not counted again.
        """
        sample = self.scale.values if self.scale.is_sample else None
        key = f"{name}-{fingerprint(list(collectors), sample)[:16]}"
        whole = self.checkpoints.within(key) if self.checkpoints else None
        if whole and (saved := whole.load(collectors)):
            return saved
        stage, feed = f"{self.stage} {name}", _Feed(collectors, self.masks)
        merge = partial(_merge, {key: collector.merge for key, collector in collectors.items()})
        if isinstance(self.tiles, LazyTiles):
            of_tile = self._for_tasks(partial(feed.of_scores, self.scale))
            results: Collected = self.tiles.reduce(stage, of_tile, merge)
        else:
            results = self._reduce(stage, self.tiles, feed, merge, whole)
        if whole:
            whole.save(results)
            whole.remove_parts()
        return results

    def _reduce(
        self, stage: str, tiles: TileSource, feed: "_Feed", merge: Any, whole: Checkpoints | None
    ) -> Collected:
        # A whole pass holds for any tiling, but its parts are runs of tiles.
        tiling = "x".join(map(str, tiles.tile_shape)) + "s" * tiles.symmetric
        parts = whole.within(tiling) if whole else None
        indices, reached = tile_units(layout_of(tiles), tiles.symmetric), 0
        counted: list[Collected] = []
        gaps = []
        for part in parts.saved_parts() if parts else ():
            if (
                parts
                and part.start >= reached
                and (saved := parts.part(part).load(feed.collectors))
            ):
                counted = [merge([*counted, saved])]
                gaps.append(range(reached, part.start))
                reached = part.stop
        if runs := self._tasks(tiles, [*gaps, range(reached, len(indices))]):
            narrow = np.min_scalar_type(indices.max())
            items = [(run, indices[run.start : run.stop].astype(narrow)) for run in runs]
            collect = self._for_tasks(partial(_collect, tiles, feed, self.may_mirror, parts))
            counted.append(reduce_tasks(stage, collect, merge, items))
        return merge(counted) if len(counted) > 1 else counted[0]

    def _for_tasks(self, function: Callable[[Any], Collected]) -> Callable[[Any], Collected]:
        return Travelling(function, self.checkpoints.scratch if self.checkpoints else None)

    def _tasks(self, tiles: TileSource, gaps: list[range]) -> list[range]:
        """Cut the runs of tiles that are still to count into one run for each task."""
        count = sum(map(len, gaps))
        cells = count * int(np.minimum(tiles.shape, tiles.tile_shape).prod())
        to_keep_busy = min(4 * thread_count(), cells // _FEWEST_CELLS_PER_TASK)
        tasks = min(MOST_TASKS, max(1, to_keep_busy, cells // self.cells_per_task))
        return [
            range(run[0], run[-1] + 1)
            for gap in filter(None, gaps)
            for run in batches(gap, -(-tasks * len(gap) // count))
        ]


@dataclass(frozen=True, eq=False)
class _Feed:
    """What a task needs to turn tiles into results."""

    collectors: Collectors
    masks: Masks

    def of_scores(self, scale: Scale, tile: Tile) -> Collected:
        rows, columns, scores = tile
        return self.of_bits([(rows, columns, scale.bits(scores))])

    def of_bits(
        self, tiles: Iterable[Tile], symmetric: bool = False, may_mirror: bool = False
    ) -> Collected:
        states = {key: collector.start() for key, collector in self.collectors.items()}
        for tile in tiles:
            for block in self._blocks(tile, symmetric, may_mirror):
                for key, collector in self.collectors.items():
                    if key[0] == block.mask:
                        collector.add(states[key], block)
        return {key: each.finish(states.pop(key)) for key, each in self.collectors.items()}

    def _blocks(self, tile: Tile, symmetric: bool, may_mirror: bool) -> Iterator[Block]:
        rows, columns, bits = *tile[:2], frozen(tile[2], np.int32)
        if bits.shape != (rows.stop - rows.start, columns.stop - columns.start):
            raise ValueError(f"The tile of {rows} and {columns} has the shape {bits.shape}.")
        masks, has_mirror = {mask for mask, _ in self.collectors}, symmetric and rows != columns
        # Only `all` is known to be symmetric; the other masks see the mirror image itself.
        doubled = {ALL} if has_mirror and may_mirror and self.masks.samples else set()
        for mask, labels in self._labels(rows, columns, masks):
            yield Block(mask, rows, columns, bits, labels, mask in doubled)
        if has_mirror and (mirrored := self._labels(columns, rows, masks - doubled)):
            bits = frozen(transposed(bits.view(np.float32)).view(np.int32), np.int32)
            for mask, labels in mirrored:
                yield Block(mask, columns, rows, bits, labels, mirrored=False)

    def _labels(
        self, rows: slice, columns: slice, masks: Collection[str]
    ) -> list[tuple[str, Array]]:
        """Of those masks that keep any cell."""
        labels = self.masks.labels(rows, columns, masks) if masks else {}
        return [(mask, each) for mask, each in labels.items() if each.view(bool).any()]


def _collect(
    tiles: TileSource,
    feed: _Feed,
    may_mirror: bool,
    parts: Checkpoints | None,
    item: tuple[range, Array],
) -> Collected:
    run, indices = item
    # Dask repeats a finished task if the worker that held its result is lost.
    if parts and (saved := parts.part(run).load(feed.collectors)):
        return saved

    def read(index: list[int]) -> Tile:
        rows, columns = layout_of(tiles).region(tuple(index))
        return rows, columns, Scale().bits(tiles.tile(*index))

    start = time.monotonic()
    results = feed.of_bits(map(read, indices.tolist()), tiles.symmetric, may_mirror)
    if parts and time.monotonic() - start >= parts.seconds_worth_saving:
        parts.part(run).save(results)
    return results


def _merge(mergers: dict[tuple[str, str], Any], results: list[Collected]) -> Collected:
    return {key: merge([part[key] for part in results]) for key, merge in mergers.items()}
