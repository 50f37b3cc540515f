"""Passes over a matrix, which feed every tile to a set of collectors, and their checkpoints."""

import hashlib
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collected, Collectors, Scale
from distlbp.evaluation.masks import Masks
from distlbp.evaluation.tiles import Grid, ScoreMatrix, Tile, Tiles
from distlbp.fingerprints import fingerprint
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.files import reading
from distlbp.kernels.buffers import frozen, transposed
from distlbp.runtime.tasks import MOST_TASKS, Blocks, batches, reduce_blocks, thread_count
from distlbp.stores.scratch import Scratch

#: Raise this when a collector's result changes its meaning.
REVISION = 6
#: Setting up, packing and merging a task's counters costs as much as counting ten million cells.
CELLS_PER_TASK = 1 << 28
_FEWEST_CELLS_PER_TASK = 1 << 22
#: A sample has about this share of the tiles, within these limits, and half as many again that
#: are chosen for their genuine cells.
_SAMPLED_SHARE = 1 / 40
_FEWEST_SAMPLED = 4
_MOST_SAMPLED = 48


@dataclass(frozen=True)
class Checkpoints:
    """A place for the counts of whole passes and of parts of a pass. Its owner removes it.

    Attributes
    ----------
    key
        Starts the name of every file. Callers give a fingerprint of the scores.
    seconds_worth_saving
        A quicker task gets no checkpoint of its own.
    """

    scratch: Scratch
    key: str
    seconds_worth_saving: float = 1.0

    def for_evaluation(
        self, matrix: ScoreMatrix, texts: Mapping[str, str], masks: Masks, *options: Any
    ) -> "Checkpoints":
        """The same place, keyed by everything else that the counts depend on."""
        contents = [
            [name, file_digest(mask) if isinstance(mask, BeeMatrix) else texts[name]]
            for name, mask in masks.named.items()
        ]
        samples = (matrix.query, matrix.target, matrix.identification)
        code = (REVISION, version("distlbp"))
        return replace(self, key=fingerprint(code, self.key, samples, contents, options))

    def within(self, name: str) -> "Checkpoints":
        return replace(self, key=f"{self.key}-{name}")

    def part(self, tiles: range) -> "Checkpoints":
        """The checkpoint of a run of tiles."""
        return self.within(f"{tiles.start}-{tiles.stop}")

    def save(self, results: Collected) -> None:
        arrays = {
            f"{number}.{position}": array
            for number, result in enumerate(results.values())
            for position, array in enumerate(result)
        }
        self.scratch.save(self.key, arrays)

    def load(self, collectors: Collectors) -> Collected | None:
        """What was saved, or None if it is missing or damaged."""
        saved = self.scratch.load(self.key)
        if saved is None:
            return None
        return {
            key: [array for name, array in saved.items() if name.startswith(f"{number}.")]
            for number, key in enumerate(collectors)
        }

    def saved_parts(self) -> list[range]:
        """In order of their first tiles. Runs on different clusters may leave overlapping ones."""
        bounds = [name.split("-") for name in self._names_within()]
        parts = [range(int(start), int(stop)) for start, stop in bounds]
        return sorted(parts, key=lambda part: (part.start, part.stop))

    def remove_parts(self) -> None:
        for name in self._names_within():
            (self.scratch.location / self.within(name).key).remove()

    def _names_within(self) -> list[str]:
        prefix = f"{self.key}-"
        names = self.scratch.location.names()
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def file_digest(matrix: BeeMatrix) -> str:
    """The SHA-256 of a BEE file."""
    with reading(matrix.location) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True, eq=False)
class Passes:
    """Runs passes over one matrix with its masks.

    Attributes
    ----------
    scale
        Turns the tiles into keys.
    may_mirror
        The collectors accept a block that also stands for its mirror image.
    """

    stage: str
    tiles: Tiles
    scale: Scale
    masks: Masks
    may_mirror: bool
    checkpoints: Checkpoints | None
    cells_per_task: int

    def run(self, name: str, collectors: Collectors, plan: Any = None) -> Collected:
        """Read each tile once, or the upper triangle of a symmetric matrix.

        What the pass of this `name` has saved in an earlier run is not counted again. `plan` is
        all else that its collectors depend on, in any form that has a fingerprint.
        """
        indices = self.tiles.indices()
        return self._run_tiles(name, collectors, plan, indices)

    def sample(self, collectors: Collectors) -> Collected:
        """As `run`, for a seeded sample of the tiles.

        Where subjects are sorted, few tiles have genuine cells, so some of those are added.
        """
        random = np.random.default_rng(0)
        indices = self.tiles.indices()
        count = int(np.clip(len(indices) * _SAMPLED_SHARE, _FEWEST_SAMPLED, _MOST_SAMPLED))
        chosen = {indices[k] for k in random.permutation(len(indices))[:count]}
        if self.masks.cells:
            grid = self.tiles.grid
            for row, column in self.masks.cells.subjects.draw_genuine_cells(count // 2, random):
                down = bisect_right(grid.row_edges, row) - 1
                across = bisect_right(grid.column_edges, column) - 1
                is_mirrored = self.tiles.symmetric and down > across
                chosen.add((across, down) if is_mirrored else (down, across))
        return self._run_tiles("sample", collectors, None, sorted(chosen))

    def _run_tiles(
        self, name: str, collectors: Collectors, plan: Any, indices: list[tuple[int, int]]
    ) -> Collected:
        if self.checkpoints is None:
            return self._collect(name, collectors, indices, None)
        sample = self.scale.values if self.scale.is_sample else None
        settings = fingerprint(list(collectors), sample, plan)[:16]
        whole = self.checkpoints.within(f"{name}-{settings}")
        results = whole.load(collectors)
        if not results:
            # A whole pass holds for any tiling, but its parts are runs of tiles.
            tiling = fingerprint(vars(self.tiles.grid), self.tiles.symmetric)[:16]
            results = self._collect(name, collectors, indices, whole.within(tiling))
            whole.save(results)
            whole.remove_parts()
        return results

    def _collect(
        self,
        name: str,
        collectors: Collectors,
        indices: list[tuple[int, int]],
        parts: Checkpoints | None,
    ) -> Collected:
        merge = partial(_merge, {key: collector.merge for key, collector in collectors.items()})
        results, gaps = _load_parts(parts, collectors, merge, len(indices))
        runs = self._split_into_tasks(gaps)
        if runs:
            task = _Task(
                collectors,
                self.masks,
                self.scale,
                self.tiles.grid,
                self.tiles.symmetric,
                self.may_mirror,
                parts,
                runs,
            )
            groups = [indices[run.start : run.stop] for run in runs]
            stage = f"{self.stage} {name}"
            results.append(reduce_blocks(stage, self.tiles.scores, groups, task.run, merge))
        return merge(results) if len(results) > 1 else results[0]

    def _split_into_tasks(self, gaps: list[range]) -> list[range]:
        """Cut the runs of tiles that are still to count into one run for each task."""
        tiles = sum(len(gap) for gap in gaps)
        height, width = self.tiles.scores.chunksize
        cells = tiles * int(height) * int(width)
        to_keep_busy = min(4 * thread_count(), cells // _FEWEST_CELLS_PER_TASK)
        tasks = min(MOST_TASKS, max(1, to_keep_busy, cells // self.cells_per_task))
        runs = []
        for gap in gaps:
            share = -(-tasks * len(gap) // tiles)  # Rounded up.
            runs += [range(run[0], run[-1] + 1) for run in batches(gap, share)]
        return runs


def _load_parts(
    parts: Checkpoints | None,
    collectors: Collectors,
    merge: Callable[[list[Collected]], Collected],
    tiles: int,
) -> tuple[list[Collected], list[range]]:
    """The merged result of the saved parts, if there are any, and the runs of tiles they lack."""
    if parts is None:
        return [], [range(tiles)]
    results: list[Collected] = []
    gaps = []
    reached = 0
    for part in parts.saved_parts():
        saved = parts.part(part).load(collectors) if part.start >= reached else None
        if saved:
            results = [merge([*results, saved])]
            gaps.append(range(reached, part.start))
            reached = part.stop
    gaps.append(range(reached, tiles))
    return results, [gap for gap in gaps if gap]


def _merge(mergers: dict[tuple[str, str], Any], results: list[Collected]) -> Collected:
    return {key: merge([part[key] for part in results]) for key, merge in mergers.items()}


@dataclass(frozen=True, eq=False)
class _Task:
    """What all tasks of a pass share. Task `k` counts the tiles numbered ``runs[k]``."""

    collectors: Collectors
    masks: Masks
    scale: Scale
    grid: Grid
    symmetric: bool
    may_mirror: bool
    parts: Checkpoints | None
    runs: list[range]

    def run(self, number: int, blocks: Blocks) -> Collected:
        if self.parts is None:
            return self._collect(blocks)
        checkpoint = self.parts.part(self.runs[number])
        # Dask repeats a finished task if the worker that held its result is lost.
        results = checkpoint.load(self.collectors)
        if not results:
            start = time.monotonic()
            results = self._collect(blocks)
            if time.monotonic() - start >= checkpoint.seconds_worth_saving:
                checkpoint.save(results)
        return results

    def _collect(self, blocks: Blocks) -> Collected:
        states = {key: collector.start() for key, collector in self.collectors.items()}
        for tile in self.grid.place(blocks):
            for block in self._under_masks(tile):
                for (mask, name), collector in self.collectors.items():
                    if mask == block.mask:
                        collector.add(states[mask, name], block)
        return {key: each.finish(states.pop(key)) for key, each in self.collectors.items()}

    def _under_masks(self, tile: Tile) -> Iterator[Block]:
        """A block for each mask that keeps any cell of the tile, or of its mirror image."""
        rows, columns, scores = tile
        bits = frozen(self.scale.bits(scores), np.int32)
        masks = {mask for mask, _ in self.collectors}
        has_mirror = self.symmetric and rows != columns
        # The masks that are not known to be symmetric see the mirror image itself.
        doubled = self.masks.symmetric if has_mirror and self.may_mirror else set()
        for mask, labels in self._labels(rows, columns, masks):
            yield Block(mask, rows, columns, bits, labels, mirrored=mask in doubled)
        mirror_labels = self._labels(columns, rows, masks - doubled) if has_mirror else []
        if mirror_labels:
            bits = frozen(transposed(bits.view(np.float32)).view(np.int32), np.int32)
            for mask, labels in mirror_labels:
                yield Block(mask, columns, rows, bits, labels, mirrored=False)

    def _labels(
        self, rows: slice, columns: slice, masks: Collection[str]
    ) -> list[tuple[str, Array]]:
        by_mask = self.masks.labels(rows, columns, masks) if masks else {}
        return [(mask, labels) for mask, labels in by_mask.items() if labels.view(bool).any()]
