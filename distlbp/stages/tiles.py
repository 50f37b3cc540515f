"""Tiles of the similarity matrix, computed from features or read from a scores store."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.tiles import ScoreMatrix
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import RealRows
from distlbp.kernels.tiles import add_by_owner
from distlbp.runtime.tasks import memory_per_task, thread_count
from distlbp.stages.precision import suited
from distlbp.stages.templates import Templates
from distlbp.stores.chunks import ChunkedArray, even_chunk
from distlbp.stores.features import Features
from distlbp.stores.integer_imports import in_form_of
from distlbp.stores.samples import Samples, Stored, open_store
from distlbp.stores.tables import from_coordinates

MOST_TILE = 2048
_LEAST_SPREAD_TILE = 512
# A task holds both blocks of features, their chunks and a transposed or widened copy of each,
# and leaves most of the worker's memory to everything else.
_FEATURE_COPIES = 24


@dataclass(frozen=True)
class Side:
    """The queries or the targets. `templates.members` are rows of `features`."""

    features: ChunkedArray
    templates: Templates
    fingerprint: str

    @classmethod
    def of(cls, samples: Samples, templates: Templates) -> "Side":
        in_store = Templates(samples.rows[templates.members], templates.starts)
        stamp = fingerprint(samples.attrs["fingerprint"], in_store.members, in_store.starts)
        return cls(samples.array, in_store, stamp)

    def blocks(self, samples: slice, most: int) -> list[tuple[Array, Array]]:
        """Feature rows of these samples, at most `most` at a time, and the sample of each."""
        starts = self.templates.starts[samples.start : samples.stop + 1]
        rows = self.templates.members[starts[0] : starts[-1]]
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        step = even_chunk(len(rows), most)
        return [(rows[k : k + step], owners[k : k + step]) for k in range(0, len(rows), step)]


@dataclass(frozen=True)
class FeatureTiles:
    query: Side
    target: Side
    comparator: Comparator
    tile_shape: tuple[int, int]
    block_rows: int
    symmetric: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.query.templates), len(self.target.templates)

    def tile(self, row: int, column: int) -> Array:
        rows, columns = (
            slice(index * side, min((index + 1) * side, length))
            for index, side, length in zip((row, column), self.tile_shape, self.shape, strict=True)
        )
        if self.query.templates.are_single_images and self.target.templates.are_single_images:
            prepared = self._prepare(self.target.templates.members[columns])
            return self._compare(self.query.templates.members[rows], prepared)
        return self._template_means(rows, columns)

    def _prepare(self, rows: Array) -> Any:
        return self.comparator.prepare(self.target.features.take(rows))

    def _compare(self, rows: Array, prepared: Any) -> Array:
        return self.comparator.compare(self.query.features.take(rows), prepared)

    def _template_means(self, rows: slice, columns: slice) -> Array:
        # Float64 has the spare bits to add float32 scores exactly, hence in any order.
        sums = np.zeros((rows.stop - rows.start, columns.stop - columns.start))
        for targets, target_owners in self.target.blocks(columns, self.block_rows):
            prepared = self._prepare(targets)
            for queries, query_owners in self.query.blocks(rows, self.block_rows):
                add_by_owner(self._compare(queries, prepared), query_owners, target_owners, sums)
        query_sizes = np.diff(self.query.templates.starts[rows.start : rows.stop + 1])
        target_sizes = np.diff(self.target.templates.starts[columns.start : columns.stop + 1])
        return np.asarray(sums / np.outer(query_sizes, target_sizes), np.float32)


@dataclass(frozen=True)
class StoredTiles:
    scores: ChunkedArray
    symmetric: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.scores.layout.shape
        return rows, columns

    @property
    def tile_shape(self) -> tuple[int, int]:
        rows, columns = self.scores.layout.chunks
        return rows, columns

    def tile(self, row: int, column: int) -> Array:
        return self.scores.read((row, column))


def computed_matrix(query: Features, target: Features, tile: int | None = None) -> ScoreMatrix:
    """The matrix between two sets of features. Nothing is computed until a tile is asked for."""
    if isinstance(query.comparator, RealRows):
        target = in_form_of(target, query)
    else:
        query = in_form_of(query, target)
    sets = (query.samples, target.samples)
    if len({samples.attrs["model"] for samples in sets}) > 1:
        raise DistlbpError(
            f"{sets[0].location} and {sets[1].location} come from different models, so their "
            "features cannot be compared. Encode both with one model, or import both with the "
            "same --name and --metric."
        )
    if tile is not None and tile < 1:
        raise DistlbpError(f"A tile has a side of at least 1; got {tile}.")
    templates = [Templates.of(samples.table) for samples in sets]
    row_bytes = max(samples.array.layout.row_bytes for samples in sets)
    block_rows = min(MOST_TILE, max(1, memory_per_task() // (_FEATURE_COPIES * row_bytes)))
    # Several tiles for each worker, so that none stands idle at the end.
    spread = math.isqrt(len(sets[0]) * len(sets[1]) // (12 * thread_count()))
    images = min(block_rows, max(spread, _LEAST_SPREAD_TILE))
    rows, columns = (
        even_chunk(len(each), tile or max(1, images * len(each) // len(each.members)))
        for each in templates
    )
    queries, targets = map(Side.of, sets, templates)
    query_table, target_table = map(Templates.sample_table, templates, (s.table for s in sets))
    symmetric = queries.fingerprint == targets.fingerprint and query_table.equals(target_table)
    comparator = suited(query.comparator, [samples.array for samples in sets])
    tiles = FeatureTiles(queries, targets, comparator, (rows, columns), block_rows, symmetric)
    return ScoreMatrix(tiles, query_table, target_table, identification=not symmetric)


def stored_matrix(scores: Stored) -> ScoreMatrix:
    store = open_store(scores, "scores")
    dataset = store.small
    if isinstance(scores, xr.Dataset):
        if getattr(scores["score"].data, "name", None) != store.dask_name:
            raise DistlbpError(
                f"These scores are a changed or partial view of {store.location}. "
                "Pass the whole dataset, and select cells with a mask."
            )
        dataset = scores
    symmetric = bool(store.attrs["symmetric"])
    query, target = (from_coordinates(dataset, side, f"{side}_") for side in ("query", "target"))
    tiles = StoredTiles(store.bulk, symmetric and query.equals(target))
    return ScoreMatrix(tiles, query, target, identification=not symmetric)
