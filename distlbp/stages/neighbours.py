"""Each sample's nearest neighbours within one set of features, exactly and without a matrix."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.kernels.buffers import transposed
from distlbp.kernels.comparator import Strips
from distlbp.kernels.reductions import empty_top_k, update_top_k
from distlbp.runtime.tasks import Blocks, Index, reduce_blocks, thread_count
from distlbp.stages.matcher import Matcher
from distlbp.stores.chunks import Layout

#: A task takes a square of at most so many tiles a side, and keeps lists for its rows and columns.
_MOST_TILES_A_SIDE = 12
_TASKS_PER_THREAD = 8

#: By the number of a block of samples: each one's best scores so far, and whose they are.
_Lists = dict[int, tuple[Array, Array]]


def nearest_neighbours(
    features: xr.Dataset, count: int, floor: float = -np.inf
) -> tuple[Array, Array]:
    """Find the `count` other samples that score highest with each, and above `floor`.

    Of equal scores, the earlier sample comes first. If scores are symmetric, only half of the
    tiles are computed.

    Returns
    -------
    int32 positions and float32 scores, both (samples, count). An empty place has the position -1.
    """
    matcher = Matcher.of(features, features)
    layout = matcher.layout
    search = _NeighbourSearch(layout, matcher.comparator.is_symmetric, count, floor)
    stage = f"find neighbours {features.attrs['method']}"
    lists = reduce_blocks(stage, matcher.matrix(), search.tile_groups(), search.scan, _merge)
    scores, positions = zip(*(lists[block] for block in range(layout.grid[0])), strict=True)
    return np.concatenate(positions), np.concatenate(scores)


@dataclass(frozen=True)
class _NeighbourSearch:
    layout: Layout
    symmetric: bool
    count: int
    floor: float

    def tile_groups(self) -> list[list[Index]]:
        """Squares of tiles, each in the order of its rows and then its columns."""
        blocks = self.layout.grid[0]
        side = int(blocks / np.sqrt(_TASKS_PER_THREAD * thread_count()))
        side = min(max(side, 1), _MOST_TILES_A_SIDE)
        bands = [range(first, min(first + side, blocks)) for first in range(0, blocks, side)]
        groups: list[list[Index]] = [
            [index for index in product(rows, columns) if self._is_needed(index)]
            for rows, columns in product(bands, bands)
        ]
        return [group for group in groups if group]

    def _is_needed(self, index: Index) -> bool:
        return not self.symmetric or index[0] <= index[1]

    def scan(self, _: int, tiles: Blocks) -> _Lists:
        """The lists from one group's tiles. Each list meets its candidates in ascending order."""
        lists: _Lists = {}
        everyone = np.arange(self.layout.shape[0], dtype=np.int32)

        def add(row: int, column: int, tile: Array) -> None:
            if row not in lists:
                lists[row] = empty_top_k(np.full(len(tile), self.floor), self.count)
            first = column * self.layout.chunks[1]
            update_top_k(Strips.whole(tile), first, everyone, *lists[row])

        for (row, column), block in tiles:
            tile = np.array(block) if row == column else np.ascontiguousarray(block)
            if row == column:
                np.fill_diagonal(tile, -np.inf)
            add(row, column, tile)
            if self.symmetric and row != column:
                add(column, row, transposed(tile))
        return lists


def _merge(parts: list[_Lists]) -> _Lists:
    merged: _Lists = {}
    for block in {block for part in parts for block in part}:
        found = [part[block] for part in parts if block in part]
        if len(found) == 1:
            merged[block] = found[0]
            continue
        scores = np.hstack([each for each, _ in found])
        positions = np.hstack([each for _, each in found])
        best = np.lexsort((positions, -scores))[:, : found[0][0].shape[1]]
        merged[block] = np.take_along_axis(scores, best, 1), np.take_along_axis(positions, best, 1)
    return merged
