"""Score matrices as Dask arrays, whose blocks are the tiles that evaluation reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.distinct_pairs import PairCodes
from distlbp.fingerprints import fingerprint
from distlbp.formats.bee import BeeMatrix
from distlbp.runtime.tasks import Blocks, batches, reduce_blocks, shared_value, task_name

if TYPE_CHECKING:
    import dask.array as da

Result = TypeVar("Result")

#: A tile of this many float32 scores, with its labels, takes about 20 MB.
CELLS_PER_TILE = 1 << 22


class Tile(NamedTuple):
    """A block of a matrix, with the rows and the columns that it covers."""

    rows: slice
    columns: slice
    scores: Array


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the tiles of a matrix begin and end. Unlike a Dask array, it is cheap to send."""

    row_edges: list[int]
    column_edges: list[int]

    def place(self, blocks: Blocks) -> Iterator[Tile]:
        """Each block as a tile. Masked cells become NaN."""
        for (row, column), block in blocks:
            rows = slice(self.row_edges[row], self.row_edges[row + 1])
            columns = slice(self.column_edges[column], self.column_edges[column + 1])
            if block.shape != (rows.stop - rows.start, columns.stop - columns.start):
                raise ValueError(f"The tile of {rows} and {columns} has the shape {block.shape}.")
            yield Tile(rows, columns, np.ma.filled(block, np.nan))


@dataclass(frozen=True, eq=False)
class Tiles:
    """Similarities of any numeric type, which are evaluated without rounding.

    Attributes
    ----------
    scores
        A Dask array (query, target). Each of its blocks is a tile.
    symmetric
        The queries are the targets, both axes are chunked alike and ``scores[q, t]`` equals
        ``scores[t, q]``. Only the upper triangle is then read.
    """

    scores: "da.Array"
    symmetric: bool = False

    def __post_init__(self) -> None:
        if self.symmetric and self.scores.chunks[0] != self.scores.chunks[1]:
            raise DistlbpError("A symmetric matrix is square, and so are its tiles.")

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.scores.shape
        return int(rows), int(columns)

    @cached_property
    def grid(self) -> Grid:
        heights, widths = self.scores.chunks
        return Grid(np.cumsum([0, *heights]).tolist(), np.cumsum([0, *widths]).tolist())

    def indices(self) -> list[tuple[int, int]]:
        """The row and the column of each tile that has to be read."""
        heights, widths = self.scores.chunks
        is_read = np.outer(np.array(heights) > 0, np.array(widths) > 0)
        if self.symmetric:
            is_read = np.triu(is_read)
        return [(row, column) for row, column in np.argwhere(is_read).tolist()]

    def reduce(
        self,
        stage: str,
        function: Callable[[Tile], Result],
        combine: Callable[[list[Result]], Result],
    ) -> Result:
        """Apply `function` to each tile on the workers, and combine the results."""
        groups = batches(self.indices())
        return reduce_blocks(
            stage, self.scores, groups, _reduce_group, combine, self.grid, function, combine
        )

    def fingerprint(self, stage: str) -> str:
        """A fingerprint of the values. Dask's names do not follow files, so they are read."""
        digests = self.reduce(
            stage,
            lambda tile: [fingerprint(tile.rows.start, tile.columns.start, tile.scores)],
            lambda lists: sorted(chain(*lists)),
        )
        return fingerprint(digests, self.symmetric)


def _reduce_group(
    _: int,
    blocks: Blocks,
    grid: Grid,
    function: Callable[[Tile], Result],
    combine: Callable[[list[Result]], Result],
) -> Result:
    tiles = grid.place(blocks)
    result = function(next(tiles))
    for tile in tiles:
        result = combine([result, function(tile)])
    return result


class ArrayTiles(Tiles):
    """The tiles of a matrix in memory, of shape (queries, targets). It is not copied."""

    array: Array

    def __init__(
        self, scores: ArrayLike, tile_shape: tuple[int, int] = (2048, 2048), symmetric: bool = False
    ) -> None:
        array = np.asanyarray(scores)
        if array.ndim != 2 or array.dtype.kind not in "fiub":
            raise DistlbpError(
                "Scores are numbers of shape (queries, targets); "
                f"got {array.dtype} values of shape {array.shape}."
            )
        lazy = _read_lazily(lambda *region: array[region], array.shape, tile_shape, array.dtype)
        super().__init__(lazy, symmetric)
        object.__setattr__(self, "array", array)


class BeeTiles(Tiles):
    """The tiles of a BEE matrix: bands of whole rows, which lie together on disk."""

    def __init__(self, matrix: BeeMatrix, cells_per_tile: int = CELLS_PER_TILE) -> None:
        if matrix.is_mask:
            raise DistlbpError(
                f"{matrix.location} is a BEE mask. Give the matrix of scores (type MF), "
                "and this file as one of the `masks`."
            )
        width = max(1, min(matrix.shape[1], cells_per_tile))
        tile_shape = (cells_per_tile // width, width)
        super().__init__(_read_lazily(matrix.read, matrix.shape, tile_shape, np.float32))


def _read_lazily(
    read: Callable[[slice, slice], Array],
    shape: tuple[int, ...],
    tile_shape: tuple[int, int],
    dtype: Any,
) -> "da.Array":
    """A Dask array whose blocks are ``read(rows, columns)``."""
    import dask.array as da

    scores: da.Array = da.map_blocks(
        _read_block,
        shared_value("scores", read),
        tile_shape,
        chunks=da.core.normalize_chunks(tile_shape, shape),
        meta=np.empty((0, 0), dtype),
        name=task_name("scores"),
    )
    return scores


def _read_block(
    read: Callable[[slice, slice], Array],
    tile_shape: tuple[int, int],
    block_id: tuple[int, int] = (0, 0),
) -> Array:
    height, width = tile_shape
    row, column = block_id
    return read(
        slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
    )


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

    tiles: Tiles
    query: DataFrame | None
    target: DataFrame | None
    identification: bool = False
    pairs: PairCodes | None = None
