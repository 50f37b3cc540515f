"""Score matrices that are read one tile at a time."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.distinct import Pairs
from distlbp.formats.bee import BeeMatrix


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

    tiles: TileSource
    query: DataFrame | None
    target: DataFrame | None
    identification: bool = False
    pairs: Pairs | None = None


def tile_slices(tiles: TileSource, row: int, column: int) -> tuple[slice, slice]:
    """The rows and the columns of the matrix that a tile covers."""
    (height, width), (rows, columns) = tiles.tile_shape, tiles.shape
    return (
        slice(row * height, min((row + 1) * height, rows)),
        slice(column * width, min((column + 1) * width, columns)),
    )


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
        return np.asarray(self.scores[tile_slices(self, row, column)], np.float32)


@dataclass(frozen=True)
class BeeTiles:
    """A BEE similarity or distance file, in bands of whole rows, which lie together on disk."""

    matrix: BeeMatrix
    cells_per_tile: int = 1 << 22

    def __post_init__(self) -> None:
        if self.matrix.is_mask:
            raise DistlbpError(
                f"{self.matrix.location} is a BEE mask. Give the matrix of scores (type MF), "
                "and this file as --mask NAME=FILE."
            )

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def tile_shape(self) -> tuple[int, int]:
        width = max(1, min(self.shape[1], self.cells_per_tile))
        return self.cells_per_tile // width, width

    @property
    def symmetric(self) -> bool:
        return False

    def tile(self, row: int, column: int) -> Array:
        return self.matrix.read(*tile_slices(self, row, column))
