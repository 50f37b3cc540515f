"""Scoring listed pairs alone, for protocols such as LFW's and IJB's.

A list is a table whose `query` and `target` are positions among the samples of each side.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.evaluation.tiles import ScoreMatrix, layout_of
from distlbp.fingerprints import fingerprint
from distlbp.formats.pairs import PairList
from distlbp.locations import PathLike
from distlbp.runtime.reserve import on_threads
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.pooling import HeldRows
from distlbp.stages.templates import Templates, in_parts, renumbered
from distlbp.stages.tiles import FeatureTiles
from distlbp.stores.building import building
from distlbp.stores.chunks import Index
from distlbp.stores.features import Features
from distlbp.stores.tables import as_coordinates

SIDES = ("query", "target")
_PAIRS_AT_ONCE = 512
#: A pair by itself costs about so many cells of a tile: of single rows, and of templates.
_CELLS_PER_PAIR, _CELLS_PER_TEMPLATE_PAIR = 64, 4
#: The whole matrix is scored if it has up to so many cells for each pair, and so many in all.
_DENSE, _MOST_HELD_CELLS = 8, 2**27


def listed_sides(
    listed: PairList, query: Features, target: Features
) -> tuple[Features, Features, pd.DataFrame]:
    """What the list names first among the queries and second among the targets, and its pairs."""
    sides, columns = [], {}
    for side, features, codes in zip(
        SIDES, (query, target), (listed.first, listed.second), strict=True
    ):
        table = features.samples.table
        if not listed.of_templates:
            table = table.drop(columns="template", errors="ignore")
        used, places = renumbered(codes)
        found = listed.find(listed.location, [listed.names[code] for code in used], table)
        rows, samples = Templates.of(table).containing(found)
        sides.append(replace(features, samples=replace(features.samples, table=table)).take(rows))
        columns[side] = samples[places]
    labels = {} if listed.genuine is None else {"genuine": listed.genuine}
    return sides[0], sides[1], pd.DataFrame(columns | labels, copy=False)


def match_pairs(
    matrix: ScoreMatrix, pairs: pd.DataFrame, scores: PathLike, attrs: dict[str, str]
) -> xr.Dataset:
    """Score and store the listed cells of a matrix that is computed from features."""
    tiles = matrix.tiles
    assert isinstance(tiles, FeatureTiles)
    stamp = fingerprint(tiles.query.fingerprint, tiles.target.fingerprint, pairs[list(SIDES)])
    with building(scores, "pair scores", stamp) as build:
        if earlier := build.finished():
            values = earlier.small["score"].to_numpy()
        else:
            values = score_pairs(matrix, pairs, attrs["method"])
        coordinates = as_coordinates(pairs.rename(columns={s: f"{s}_row" for s in SIDES}), "pair")
        for side, table in zip(SIDES, (matrix.query, matrix.target), strict=True):
            assert table is not None
            coordinates |= as_coordinates(table, side, f"{side}_")
        named = {key: attrs[key] for key in ("method", "model")}
        return build.publish(
            xr.Dataset({"score": ("pair", values)}, coordinates, named)
        ).to_xarray()


def score_pairs(matrix: ScoreMatrix, pairs: pd.DataFrame, method: str) -> Array:
    """float32 (pairs,)."""
    tiles = matrix.tiles
    assert isinstance(tiles, FeatureTiles)
    query, target = (pairs[side].to_numpy() for side in SIDES)
    is_held = isinstance(tiles.query.features, HeldRows)
    with on_threads() if is_held else nullcontext():  # Sending the rows would take longer.
        is_dense = is_held and prod(tiles.shape) <= min(_DENSE * len(pairs), _MOST_HELD_CELLS)
        return (_from_matrix if is_dense else _by_tiles)(f"match {method}", tiles, query, target)


def _from_matrix(stage: str, tiles: FeatureTiles, query: Array, target: Array) -> Array:
    """Where a list has much of the matrix, picking from it costs less than sorting the pairs."""
    layout, matrix = layout_of(tiles), np.empty(tiles.shape, np.float32)

    def fill(index: Index) -> None:
        matrix[layout.region(index)] = tiles.tile(*index)

    map_tasks(stage, fill, np.ndindex(layout.grid))
    scores = np.empty(len(query), np.float32)
    for part in in_parts(len(scores)):
        scores[part] = matrix.take(query[part].astype(np.intp) * matrix.shape[1] + target[part])
    return scores


def _by_tiles(stage: str, tiles: FeatureTiles, query: Array, target: Array) -> Array:
    """The pairs of one tile are scored together."""
    (height, width), (down, across) = tiles.tile_shape, layout_of(tiles).grid
    narrow = np.min_scalar_type(down * across)  # NumPy sorts up to 16 bits in linear time.
    keys = (query // height).astype(narrow) * across + (target // width).astype(narrow)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    cuts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    work = list(zip(np.split(query[order], cuts), np.split(target[order], cuts), strict=True))
    scores = np.empty(len(query), np.float32)
    scores[order] = np.concatenate(map_tasks(stage, _score, batches(work), tiles))
    return scores


def _score(work: Sequence[tuple[Array, Array]], tiles: FeatureTiles) -> Array:
    return np.concatenate([_in_tile(query, target, tiles) for query, target in work])


def _in_tile(query: Array, target: Array, tiles: FeatureTiles) -> Array:
    (rows, at_row), (columns, at_column) = renumbered(query), renumbered(target)
    are_single = all(s.templates.are_single_images for s in (tiles.query, tiles.target))
    worth = _CELLS_PER_PAIR if are_single else _CELLS_PER_TEMPLATE_PAIR
    if len(rows) * len(columns) <= worth * len(query):
        return tiles.cells(rows, columns).take(at_row.astype(np.intp) * len(columns) + at_column)
    scores = np.empty(len(query), np.float32)
    if not are_single:
        for row in rows:
            scores[query == row] = tiles.cells(row[None], target[query == row])[0]
        return scores
    first = tiles.query.features.take(tiles.query.templates.members[rows])
    second = tiles.target.features.take(tiles.target.templates.members[columns])
    for start in range(0, len(query), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        scores[part] = tiles.comparator.pairs(first[at_row[part]], second[at_column[part]])
    return scores
