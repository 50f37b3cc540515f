"""Scoring listed pairs alone, for protocols such as LFW's and IJB's.

A list is a table whose `query` and `target` are positions among the samples of each side.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.evaluation.tiles import ScoreMatrix, layout_of
from distlbp.fingerprints import fingerprint
from distlbp.formats.pairs import PairList
from distlbp.locations import PathLike
from distlbp.runtime.tasks import batches, current_client, map_tasks
from distlbp.stages.pooling import HeldRows
from distlbp.stages.templates import Templates, renumbered
from distlbp.stages.tiles import FeatureTiles
from distlbp.stores.building import building
from distlbp.stores.features import Features
from distlbp.stores.tables import as_coordinates

SIDES = ("query", "target")
_PAIRS_AT_ONCE = 512
#: A pair by itself costs about so many cells of a tile: of single rows, and of templates.
_CELLS_PER_PAIR, _CELLS_PER_TEMPLATE_PAIR = 64, 4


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
    """float32 (pairs,). The pairs of one tile are scored together."""
    tiles = matrix.tiles
    assert isinstance(tiles, FeatureTiles)
    query, target = (pairs[side].to_numpy() for side in SIDES)
    (height, width), (down, across) = tiles.tile_shape, layout_of(tiles).grid
    narrow = np.min_scalar_type(down * across)  # NumPy sorts up to 16 bits in linear time.
    keys = (query // height).astype(narrow) * across + (target // width).astype(narrow)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    cuts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    work = list(zip(np.split(query[order], cuts), np.split(target[order], cuts), strict=True))
    if isinstance(tiles.query.features, HeldRows) and current_client():
        found = [_score(work, tiles)]  # Sending the rows would take longer.
    else:
        found = map_tasks(f"match {method}", _score, batches(work), tiles)
    scores = np.empty(len(pairs), np.float32)
    scores[order] = np.concatenate(found)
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
