"""Tiles of the similarity matrix, computed from features or read from a scores store."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.tiles import ScoreMatrix, layout_of
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import RealRows
from distlbp.kernels.tiles import add_by_owner
from distlbp.runtime.tasks import memory_per_task, thread_count
from distlbp.stages.pooling import cannot_pool, has_pooled_rows, pooled
from distlbp.stages.precision import suited
from distlbp.stages.templates import Templates
from distlbp.stores.chunks import ChunkedArray, Layout, even_chunk
from distlbp.stores.features import Features, in_form_of
from distlbp.stores.samples import Samples, Stored, open_store
from distlbp.stores.shipping import Packed
from distlbp.stores.tables import from_coordinates

MOST_TILE = 2048
_LEAST_SPREAD_TILE = 512
_LEAST_BLOCK_ROWS = 16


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

    def __reduce__(self) -> tuple[Any, ...]:
        members, starts = map(Packed, (self.templates.members, self.templates.starts))
        return _side, (self.features, members, starts, self.fingerprint)

    def blocks(self, samples: slice, most: int) -> list[tuple[Array, Array]]:
        """Feature rows of these samples, at most `most` at a time, and the sample of each."""
        starts = self.templates.starts[samples.start : samples.stop + 1]
        rows = self.templates.members[starts[0] : starts[-1]]
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        step = even_chunk(len(rows), most)
        return [(rows[k : k + step], owners[k : k + step]) for k in range(0, len(rows), step)]


def _side(features: ChunkedArray, members: Array, starts: Array, stamp: str) -> Side:
    return Side(features, Templates(members, starts), stamp)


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
        rows, columns = layout_of(self).region((row, column))
        if self.query.templates.are_single_images and self.target.templates.are_single_images:
            prepared = self._prepare(self.target.templates.members[columns])
            return self._compare(self.query.templates.members[rows], prepared)
        return self._template_means(rows, columns)

    def cells(self, rows: Array, columns: Array) -> Array:
        """The scores of some queries and targets, no more of each than a tile has."""
        query = replace(self.query, templates=self.query.templates.take(rows))
        target = replace(self.target, templates=self.target.templates.take(columns))
        shape = len(rows), len(columns)
        return replace(self, query=query, target=target, tile_shape=shape).tile(0, 0)

    def block(self, block_id: tuple[int, int]) -> Array:
        """`tile`, as Dask's `map_blocks` calls it."""
        return self.tile(*block_id)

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


def tile_bytes(rows: int, features: Layout, are_pooled: bool = False) -> int:
    """The most memory that it takes to score so many rows against as many, and write the tile."""
    # Rows of floats are compared as float64, and rows of integers as float32 at most.
    working = 8 if np.dtype(features.dtype).kind == "f" else 4
    chunks = 2 * features.chunks[0] * features.row_bytes  # One is read while the last is held.
    # Both sides as stored and as widened, and two temporary copies of one side.
    blocks = rows * (2 * features.row_bytes + 4 * working * features.shape[1])
    # The scores, then as float32: whole, mirrored and padded. Templates add sums, sizes and means.
    return chunks + blocks + rows**2 * (working + 3 * 4 + 3 * 8 * are_pooled)


def computed_matrix(
    query: Features, target: Features, tile: int | None = None, pooling: str = "scores"
) -> ScoreMatrix:
    """The matrix between two sets of features. Nothing is scored until a tile is asked for."""
    if isinstance(query.comparator, RealRows):
        target = in_form_of(target, query)
    else:
        query = in_form_of(query, target)
    sets = (query.samples, target.samples)
    if len({samples.attrs["model"] for samples in sets}) > 1:
        raise DistlbpError(
            f"{sets[0].location} and {sets[1].location} come from different models, so their "
            "features cannot be compared. Encode both with one model, or import both with the "
            "same `name` and `metric`."
        )
    if tile is not None and tile < 1:
        raise DistlbpError(f"A tile has a side of at least 1; got {tile}.")
    templates = [Templates.of(samples.table) for samples in sets]
    layouts = [samples.array.layout for samples in sets]
    are_pooled = not all(each.are_single_images for each in templates)
    if has_pooled_rows(query.comparator, pooling) and are_pooled:
        query, target = map(pooled, (query, target), templates, [pooling] * 2)
        return computed_matrix(query, target, tile)
    if are_pooled and pooling == "features":
        raise cannot_pool(sets[0].attrs["method"])
    # Half of a worker's memory is left to everything else.
    block_rows = _LEAST_BLOCK_ROWS + bisect_right(
        range(_LEAST_BLOCK_ROWS + 1, MOST_TILE + 1),
        memory_per_task() // 2,
        key=lambda rows: max(tile_bytes(rows, each, are_pooled) for each in layouts),
    )
    # Several tiles for each worker, so that none stands idle at the end.
    spread = math.isqrt(len(sets[0]) * len(sets[1]) // (12 * thread_count()))
    images = min(block_rows, max(spread, _LEAST_SPREAD_TILE))
    rows, columns = (
        even_chunk(len(each), tile or max(1, images * len(each) // len(each.members)))
        for each in templates
    )
    queries, targets = map(Side.of, sets, templates)
    query_table, target_table = map(Templates.sample_table, templates, (s.table for s in sets))
    is_one_set = queries.fingerprint == targets.fingerprint and query_table.equals(target_table)
    comparator = suited(query.comparator, [samples.array for samples in sets])
    symmetric = is_one_set and comparator.is_symmetric
    tiles = FeatureTiles(queries, targets, comparator, (rows, columns), block_rows, symmetric)
    return ScoreMatrix(tiles, query_table, target_table, identification=not is_one_set)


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
    is_one_set = store.attrs.get("one_set", symmetric)
    return ScoreMatrix(tiles, query, target, identification=not is_one_set)


def named_samples(
    query: pd.DataFrame, target: pd.DataFrame, is_one_set: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both tables with a `path`, by which evaluation knows a sample that is on both sides."""

    def named(table: pd.DataFrame, side: str) -> pd.DataFrame:
        if "path" in table:
            return table
        if "sample" in table and table["sample"].dtype == "str":
            subjects = table.get("subject", pd.Series())
            if table["sample"].is_unique and not table["sample"].equals(subjects):
                return table.assign(path=table["sample"])
        return table.assign(path=("sample" if is_one_set else side) + " " + table.index.astype(str))

    return named(query, "query"), named(target, "target")
