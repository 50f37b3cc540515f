"""Score matrices that are read one tile at a time, or computed by Dask one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.samples import Pairs
from distlbp.formats.bee import BeeMatrix
from distlbp.runtime.tasks import compute_blocks, task_name
from distlbp.stores.chunks import Layout

if TYPE_CHECKING:
    import dask.array as da

#: The rows and the columns that some scores cover, and those scores.
Tile = tuple[slice, slice, Array]


class TileSource(Protocol):
    """Similarities, with a row per query and a column per target. Small and picklable."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def tile_shape(self) -> tuple[int, int]:
        """Tiles at the edges are smaller."""

    @property
    def symmetric(self) -> bool:
        """The queries are the targets, tiles are square and ``score(q, t) == score(t, q)``."""

    def tile(self, row: int, column: int) -> Array:
        """The float32 tile with these tile indices. It may be read-only or strided."""


@dataclass(frozen=True)
class ScoreMatrix:
    """Scores, and what their rows and columns stand for.

    Attributes
    ----------
    tiles
        The scores.
    query, target
        One row per matrix row and per matrix column, with ``path``, ``subject``, metadata and
        usually ``digest``: a hash of the image's content, or several joined by spaces for a
        template. ``original`` likewise holds the digest that stands for all copies of an image.
        None for a bare BEE matrix, whose mask files then say what is genuine.
    identification
        The queries are probes and the targets a gallery: also give CMC and open-set rates.
    pairs
        Which cells compare the same two samples, where the tables do not show it.
    """

    tiles: "TileSource | LazyTiles"
    query: DataFrame | None
    target: DataFrame | None
    identification: bool = False
    pairs: Pairs | None = None


def layout_of(tiles: TileSource) -> Layout:
    """Its `region` gives the rows and the columns that a tile covers."""
    return Layout(("query", "target"), tiles.shape, tiles.tile_shape, "float32")


def tile_units(layout: Layout, symmetric: bool) -> Array:
    """Integers (tiles, 2): each tile's row and column; if symmetric, in the upper triangle."""
    every = np.ones(layout.grid, bool)
    return np.argwhere(np.triu(every) if symmetric else every)


@dataclass(frozen=True)
class ArrayTiles:
    """A matrix in memory, of shape (queries, targets). It is evaluated without rounding."""

    scores: Array
    tile_shape: tuple[int, int] = (2048, 2048)
    symmetric: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.scores.shape
        return rows, columns

    def tile(self, row: int, column: int) -> Array:
        return np.asarray(self.scores[layout_of(self).region((row, column))], np.float32)


@dataclass(frozen=True)
class BeeTiles:
    """A BEE similarity or distance file, in bands of whole rows, which lie together on disk."""

    matrix: BeeMatrix
    cells_per_tile: int = 1 << 22
    symmetric = False

    def __post_init__(self) -> None:
        if self.matrix.is_mask:
            raise DistlbpError(
                f"{self.matrix.location} is a BEE mask. Give the matrix of scores (type MF), "
                "and this file as one of the `masks`."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def tile_shape(self) -> tuple[int, int]:
        width = max(1, min(self.shape[1], self.cells_per_tile))
        return self.cells_per_tile // width, width

    def tile(self, row: int, column: int) -> Array:
        return self.matrix.read(*layout_of(self).region((row, column)))


@dataclass(frozen=True, eq=False)
class LazyTiles:
    """A Dask array (queries, targets) with any chunks. It is evaluated without rounding."""

    scores: "da.Array"

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.scores.shape
        return rows, columns

    def reduce(self, stage: str, function: Callable[[Tile], Any], merge: Callable[..., Any]) -> Any:
        """Merge ``function(tile)`` of all tiles, on the workers.

        It is one graph, so what the blocks share, such as a mean, is computed once.
        """
        import dask.array as da
        from dask.delayed import delayed

        blocks = self.scores.rechunk("auto", block_size_limit=self.scores.itemsize << 22)
        shared = delayed(function, name=task_name(f"{stage} inputs"), traverse=False)
        meta = np.empty((0, 0), object)
        found = blocks.map_blocks(_apply, shared, chunks=(1, 1), meta=meta, name=task_name(stage))
        combine = partial(_combine, merge)
        merged = da.reduction(found, combine, combine, dtype=object, split_every=4, keepdims=True)
        return compute_blocks(stage, merged)[0].item()


def _apply(block: Array, function: Callable[[Tile], Any], block_info: Any = None) -> Array:
    rows, columns = (slice(*ends) for ends in block_info[0]["array-location"])
    return _boxed(function((rows, columns, np.ma.filled(block, np.nan))))


def _combine(merge: Callable[..., Any], boxes: Array, **_: Any) -> Array:
    return _boxed(merge(list(boxes.flat))) if boxes.size > 1 else boxes


def _boxed(result: Any) -> Array:
    box = np.empty((1, 1), object)
    box[0, 0] = result
    return box
