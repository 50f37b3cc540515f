"""Scoring two sets of features against each other, one tile of their matrix at a time."""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array, index_runs, renumbered
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import RealRows
from distlbp.kernels.reductions import add_by_owner
from distlbp.runtime.deferred import on_threads
from distlbp.runtime.tasks import (
    Index,
    consume_blocks,
    memory_per_task,
    one_per_block,
    shared_value,
    task_name,
    thread_count,
)
from distlbp.stages.identity import with_shared_identities
from distlbp.stages.precision import choose_precision
from distlbp.stages.templates import Templates, cannot_pool, has_pooled_rows, pool_templates
from distlbp.stores.chunks import Layout, even_chunk
from distlbp.stores.features import FULL_PRECISION, in_form_of, stored_comparator
from distlbp.stores.rows import Origin, RowReader, load_rows, origin_of
from distlbp.stores.samples import describe, table_of

if TYPE_CHECKING:
    import dask.array as da

#: Limits on the images along a tile's side. Between them, memory and the number of workers decide.
MOST_TILE = 2048
_LEAST_SPREAD_TILE = 512
_LEAST_BLOCK_ROWS = 16
_TILES_PER_THREAD = 12
#: Any worker has this much to spare for a task.
_SAFE_BYTES = 2**26

#: While a matrix is computed, each process keeps so many bytes of prepared targets.
_KEPT_BYTES = 2**27

_PAIRS_AT_ONCE = 512
#: One pair scored alone costs as much as 64 cells of a tile, or 4 if its samples are templates.
_CELLS_PER_PAIR = 64
_CELLS_PER_TEMPLATE_PAIR = 4
#: For a list of pairs, the whole matrix is scored if it has at most 8 cells for each pair.
_DENSE_CELLS_PER_PAIR = 8
_MOST_DENSE_CELLS = 2**27


@dataclass(frozen=True, eq=False)
class Side:
    """The queries or the targets of a comparison.

    Attributes
    ----------
    origin : the images' features, in the order of the templates' members
    table : the metadata, with one row for each sample
    """

    features: xr.Dataset
    templates: Templates
    origin: Origin
    table: pd.DataFrame

    @classmethod
    def of(cls, features: xr.Dataset, templates: Templates) -> "Side":
        origin = origin_of(features["feature"]).select(templates.members)
        return cls(features, templates, origin, templates.sample_table(table_of(features)))

    def __len__(self) -> int:
        return len(self.templates)

    @property
    def fingerprint(self) -> str | None:
        """Of the features and of which form each sample. None if only reading them can tell."""
        if self.origin.fingerprint is None:
            return None
        return fingerprint(self.origin.fingerprint, self.origin.rows, self.templates.starts)

    def has_rows_of(self, other: "Side") -> bool:
        """Whether both sides are known to have the same features, in the same samples."""
        return (
            self.origin.has_base_of(other.origin)
            and np.array_equal(self.origin.rows, other.origin.rows)
            and np.array_equal(self.templates.starts, other.templates.starts)
        )


@dataclass(frozen=True, eq=False)
class Matcher:
    """Two sets of features that are ready to be scored, and how their matrix is cut into tiles.

    `block_rows` is the most images of one side that a task scores at once.
    """

    query: Side
    target: Side
    comparator: Comparator
    tile_shape: tuple[int, int]
    block_rows: int

    @classmethod
    def of(
        cls, query: xr.Dataset, target: xr.Dataset, tile: int | None = None, pooling: str = "scores"
    ) -> "Matcher":
        """Check that the features can be compared, and pool their templates where that is exact."""
        if tile is not None and not (isinstance(tile, int | np.integer) and tile >= 1):
            raise DistlbpError(f"A tile has a side of at least 1; got {tile!r}.")
        query, target = _of_one_model(query, target)
        query, target = with_shared_identities(query, target)
        comparator = stored_comparator(query)
        query_templates = _templates(query)
        target_templates = query_templates if target is query else _templates(target)
        are_images = query_templates.are_single_images and target_templates.are_single_images

        if has_pooled_rows(comparator, pooling) and not are_images:
            pooled = pool_templates(query, query_templates, pooling)
            if target is query:
                return cls.of(pooled, pooled, tile)
            return cls.of(pooled, pool_templates(target, target_templates, pooling), tile)
        if pooling == "features" and not are_images:
            raise cannot_pool(query.attrs["method"])

        queries = Side.of(query, query_templates)
        targets = queries if target is query else Side.of(target, target_templates)
        if FULL_PRECISION not in query.attrs:
            origins = [queries.origin]
            if not targets.origin.has_base_of(queries.origin):
                origins.append(targets.origin)
            comparator = choose_precision(comparator, origins)
        block_rows = _block_rows(queries, targets)
        tile_shape = _tile_shape(queries, targets, block_rows, tile)
        return cls(queries, targets, comparator, tile_shape, block_rows)

    @property
    def stage(self) -> str:
        return f"match {self.query.features.attrs['method']}"

    @property
    def layout(self) -> Layout:
        shape = len(self.query), len(self.target)
        return Layout(("query", "target"), shape, self.tile_shape, "float32")

    def matrix(self) -> "da.Array":
        """The lazy scores, float32 (query, target)."""
        down, across = (one_per_block("tiles", range(count)) for count in self.layout.grid)
        return self._map_tiles(_TileScorer.score_tile, down, "q", across, "t")

    def score_pairs(self, query: Array, target: Array) -> Array:
        """The float32 scores of the queries and the targets at these positions, pair by pair."""
        is_in_memory = self.query.origin.is_in_memory
        most_cells = min(_DENSE_CELLS_PER_PAIR * len(query), _MOST_DENSE_CELLS)
        # Sending rows from this process's memory to workers would take longer than scoring them.
        with on_threads() if is_in_memory else nullcontext():
            if is_in_memory and len(self.query) * len(self.target) <= most_cells:
                return self._pick_from_matrix(query, target)
            return self._score_pairs_by_tile(query, target)

    def _pick_from_matrix(self, query: Array, target: Array) -> Array:
        """Where a list has much of the matrix, picking from it costs less than sorting pairs."""
        layout = self.layout
        matrix = np.empty(layout.shape, np.float32)

        def keep(index: Index, tile: Array) -> None:
            matrix[layout.region(index)] = tile

        consume_blocks(self.stage, self.matrix(), keep, np.ndindex(layout.grid))
        scores = np.empty(len(query), np.float32)
        for run in index_runs(len(scores)):
            scores[run] = matrix.take(query[run].astype(np.intp) * matrix.shape[1] + target[run])
        return scores

    def _score_pairs_by_tile(self, query: Array, target: Array) -> Array:
        """Sort the pairs by the tile that they lie in, and score each tile's together."""
        import dask.array as da

        height, width = self.tile_shape
        down, across = self.layout.grid
        narrow = np.min_scalar_type(down * across)  # NumPy sorts up to 16 bits in linear time.
        tiles = (query // height).astype(narrow) * across + (target // width).astype(narrow)
        order = np.argsort(tiles, kind="stable")
        tiles = tiles[order]
        cuts = np.flatnonzero(tiles[1:] != tiles[:-1]) + 1
        indices = [divmod(int(tile), across) for tile in tiles[np.r_[0, cuts]]]

        pairs_by_tile = np.empty((down, across), object)
        for index, pairs in zip(indices, np.split(order, cuts), strict=True):
            pairs_by_tile[index] = query[pairs] % height, target[pairs] % width
        listed = da.from_array(pairs_by_tile, 1, name=task_name("pairs"))
        lazy = self._map_tiles(_TileScorer.score_pairs, listed, "qt")
        scores = np.empty(len(query), np.float32)
        scores[order] = np.concatenate(consume_blocks(self.stage, lazy, _second, indices))
        return scores

    def _map_tiles(self, function: Callable[..., Array], *arguments: Any) -> "da.Array":
        """Lazily call a method of `_TileScorer` for each tile, with any further block arguments."""
        import dask.array as da
        from dask.delayed import delayed

        scorer = _TileScorer(
            self.comparator, self.query.origin.reader, self.target.origin.reader, self.block_rows
        )
        # A task makes a copy for each computation, so that what the copy keeps is freed with it.
        name = task_name(f"{self.stage} inputs")
        copy = delayed(replace)(shared_value(self.stage, scorer), dask_key_name=name)
        inputs: list[Any] = [copy, None]
        chunks = {}
        blocks: dict[tuple[Side, int], tuple[da.Array, da.Array]] = {}
        for side, length, axes in (
            (self.query, self.tile_shape[0], "qe"),
            (self.target, self.tile_shape[1], "tf"),
        ):
            runs = side.templates.split(length)
            if (side, length) not in blocks:  # A set against itself is computed once.
                groups = side.origin.row_groups(tuple(len(run.members) for run in runs))
                blocks[side, length] = groups, one_per_block("samples", runs)
            groups, samples = blocks[side, length]
            inputs += [groups, axes, samples, axes[0]]
            chunks[axes[0]] = tuple(len(run) for run in runs)
        lazy: da.Array = da.blockwise(
            function,
            "qt",
            *inputs,
            *arguments,
            adjust_chunks=chunks,
            align_arrays=False,
            concatenate=True,
            meta=np.empty((0, 0), np.float32),
            name=task_name(self.stage),
        )
        return lazy


def _second(_: Index, block: Array) -> Array:
    return block


def _of_one_model(query: xr.Dataset, target: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    if isinstance(stored_comparator(query), RealRows):
        target = in_form_of(target, query)
    else:
        query = in_form_of(query, target)
    if query.attrs["model"] != target.attrs["model"]:
        raise DistlbpError(
            f"The queries ({describe(query)}) and the targets ({describe(target)}) come from "
            "different models, so their features cannot be compared. Encode both with one model, "
            "or import both with the same `name` and `metric`."
        )
    return query, target


def _templates(features: xr.Dataset) -> Templates:
    if FULL_PRECISION in features.attrs:  # Each row of a user's array is one sample.
        return Templates.of_single_images(features.sizes["sample"])
    return Templates.of(table_of(features))


def tile_bytes(rows: int, features: Layout, has_templates: bool = False) -> int:
    """The most memory that it takes to score so many rows against as many, and write the tile."""
    # Rows of floats are compared as float64, and rows of integers as float32 at most.
    working = 8 if np.dtype(features.dtype).kind == "f" else 4
    chunks = 2 * features.chunks[0] * features.row_bytes  # One is read while the last is held.
    # Both sides as stored and as widened, and two temporary copies of one side.
    blocks = rows * (2 * features.row_bytes + 4 * working * features.shape[1])
    # The scores, then as float32: whole, mirrored and padded.
    cell = working + 3 * 4
    if has_templates:
        cell += 3 * 8  # Sums, sizes and means.
    return chunks + blocks + rows**2 * cell


def _block_rows(*sides: Side) -> int:
    """The most images of each side that fit half of a task's memory."""
    has_templates = not all(side.templates.are_single_images for side in sides)

    def needed(rows: int) -> int:
        return max(tile_bytes(rows, side.origin.layout, has_templates) for side in sides)

    images = max(len(side.origin.rows) for side in sides)
    if needed(min(images, MOST_TILE)) <= _SAFE_BYTES:
        return MOST_TILE
    lengths = range(_LEAST_BLOCK_ROWS + 1, MOST_TILE + 1)
    return _LEAST_BLOCK_ROWS + bisect_right(lengths, memory_per_task() // 2, key=needed)


def _tile_shape(query: Side, target: Side, block_rows: int, tile: int | None) -> tuple[int, int]:
    """In samples. There are several tiles for each worker, so that none stands idle at the end."""
    cells = len(query.origin.rows) * len(target.origin.rows)
    spread = math.isqrt(cells // (_TILES_PER_THREAD * thread_count()))
    images = min(block_rows, max(spread, _LEAST_SPREAD_TILE))

    def length(side: Side) -> int:
        samples = max(1, images * len(side) // len(side.origin.rows))
        return even_chunk(len(side), tile or samples)

    return length(query), length(target)


@dataclass(frozen=True)
class _TileScorer:
    """What the task of a tile does.

    Its methods get each side as a block of `Origin.row_groups`, and an array that holds the
    `Templates` of that block's rows.
    """

    comparator: Comparator
    query_reader: RowReader | None
    target_reader: RowReader | None
    block_rows: int
    #: By column of tiles, as far as `_KEPT_BYTES` allows.
    _prepared: dict[int, Any] = field(default_factory=dict, init=False)
    #: By thread: the row of tiles that it is working along, and the scorer of those queries.
    _scorers: dict[int, tuple[int, Any]] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """What has been kept stays in its process."""
        return type(self), (self.comparator, self.query_reader, self.target_reader, self.block_rows)

    def score_tile(
        self,
        queries: Array,
        query_samples: Array,
        targets: Array,
        target_samples: Array,
        down: Array,
        across: Array,
    ) -> Array:
        """float32 (queries, targets). `down` and `across` hold the tile's place in the matrix."""
        first: Templates = query_samples.item()
        second: Templates = target_samples.item()
        if not (first.are_single_images and second.are_single_images):
            return self._score_samples(queries, first, targets, second)
        score = self._kept_scorer(down.item(), queries, first.members)
        return score(self._kept_targets(across.item(), targets, second.members))

    def _kept_scorer(self, down: int, queries: Array, images: Array) -> Callable[[Any], Array]:
        thread = threading.get_ident()
        if thread not in self._scorers or self._scorers[thread][0] != down:
            rows = load_rows(queries, self.query_reader, images)
            self._scorers[thread] = down, self.comparator.scorer(rows)
        score: Callable[[Any], Array] = self._scorers[thread][1]
        return score

    def _kept_targets(self, across: int, targets: Array, images: Array) -> Any:
        if across in self._prepared:
            return self._prepared[across]
        rows = load_rows(targets, self.target_reader, images)
        prepared = self.comparator.prepare(rows)
        row_bytes = self.comparator.prepared_bytes(rows.shape[1], rows[0].nbytes)
        if (len(self._prepared) + 1) * max(len(rows), self.block_rows) * row_bytes <= _KEPT_BYTES:
            self._prepared[across] = prepared
        return prepared

    def score_pairs(
        self,
        queries: Array,
        query_samples: Array,
        targets: Array,
        target_samples: Array,
        pairs: Array,
    ) -> Array:
        """float32 (pairs,). `pairs` holds each pair's row and column within the tile."""
        pair_rows, pair_columns = pairs.item()
        rows, row_places = renumbered(pair_rows)
        columns, column_places = renumbered(pair_columns)
        first: Templates = query_samples.item().take(rows)
        second: Templates = target_samples.item().take(columns)
        are_images = first.are_single_images and second.are_single_images

        cells_per_pair = _CELLS_PER_PAIR if are_images else _CELLS_PER_TEMPLATE_PAIR
        if len(rows) * len(columns) <= cells_per_pair * len(pair_rows):
            cells = self._score_samples(queries, first, targets, second)
            return cells.take(row_places.astype(np.intp) * len(columns) + column_places)

        scores = np.empty(len(pair_rows), np.float32)
        if not are_images:
            for row in range(len(rows)):
                is_in_row = row_places == row
                one = first.take(np.array([row]))
                others = second.take(column_places[is_in_row])
                scores[is_in_row] = self._score_samples(queries, one, targets, others)[0]
            return scores
        query_rows = load_rows(queries, self.query_reader, first.members)
        target_rows = load_rows(targets, self.target_reader, second.members)
        for start in range(0, len(scores), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            scores[part] = self.comparator.pairs(
                query_rows[row_places[part]], target_rows[column_places[part]]
            )
        return scores

    def _score_samples(
        self, queries: Array, first: Templates, targets: Array, second: Templates
    ) -> Array:
        """float32 (first, second): for two templates, the mean of their images' scores."""
        if first.are_single_images and second.are_single_images:
            prepared = self._prepare(targets, second.members)
            return self._compare(queries, first.members, prepared)
        # Float64 has the spare bits to add float32 scores exactly, hence in any order.
        sums = np.zeros((len(first), len(second)))
        for target_images, target_owners in self._parts(second):
            prepared = self._prepare(targets, target_images)
            for query_images, query_owners in self._parts(first):
                scores = self._compare(queries, query_images, prepared)
                add_by_owner(scores, query_owners, target_owners, sums)
        return np.asarray(sums / np.outer(first.sizes, second.sizes), np.float32)

    def _parts(self, templates: Templates) -> Sequence[tuple[Array, Array]]:
        """The templates' images, at most `block_rows` at a time, and the sample of each."""
        images = templates.members
        owners = templates.member_samples
        step = even_chunk(len(images), self.block_rows)
        return [(images[k : k + step], owners[k : k + step]) for k in range(0, len(images), step)]

    def _prepare(self, targets: Array, images: Array) -> Any:
        return self.comparator.prepare(load_rows(targets, self.target_reader, images))

    def _compare(self, queries: Array, images: Array, prepared: Any) -> Array:
        return self.comparator.compare(load_rows(queries, self.query_reader, images), prepared)
