"""The similarity matrix: lazy, or computed and written tile by tile on the workers."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.tiles import layout_of, tile_units
from distlbp.fingerprints import fingerprint
from distlbp.formats.pairs import PairList
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import RealRows
from distlbp.kernels.tiles import transposed
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import batches, map_tasks, task_name
from distlbp.stages.match_pairs import listed_sides, match_pairs
from distlbp.stages.pooling import Pooling
from distlbp.stages.tiles import MOST_TILE, FeatureTiles, computed_matrix, named_samples
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index
from distlbp.stores.features import COMPARATORS, METRICS, Features
from distlbp.stores.samples import Stored
from distlbp.stores.store import Store
from distlbp.stores.tables import as_coordinates, from_coordinates
from distlbp.stores.texts import with_numpy_texts

REVISION = 1
SCORE_BYTES = 4
SEEN = ("query_seen_subject", "query_seen_image", "target_seen_subject", "target_seen_image")
_NO_SCORES = np.empty((0, 0), np.float32)


def similarity(
    query: "Stored | xr.DataArray",
    target: "Stored | xr.DataArray",
    *,
    metric: str | None = None,
    pooling: Pooling = "scores",
    tile: int | None = None,
) -> xr.DataArray:
    """The scores of `match` as a lazy array. Nothing is scored or stored until it is computed.

    Parameters
    ----------
    query, target : features stores of one model, or arrays of embeddings (sample, element) with
        coordinates such as `subject`. Each row of an array is one sample.
    metric : for arrays: ``cosine``, which is the default, ``euclidean`` (minus half the squared
        distance), ``inner-product`` or the name of a function in `distlbp.comparators`
    pooling : for stores with templates, as for `match`
    tile : the longest side of a chunk

    Returns
    -------
    float32 (query, target), with coordinates such as `query_path` and `target_subject`.

    Examples
    --------
    >>> rows = xr.DataArray([[3, 4], [0, 2]], {"subject": ("sample", ["Ann", "Bob"])},
    ...                     ("sample", "element"))
    >>> similarity(rows, rows).values
    array([[1. , 0.8],
           [0.8, 1. ]], dtype=float32)
    """
    if isinstance(query, xr.DataArray) and isinstance(target, xr.DataArray):
        if pooling != "scores":
            raise DistlbpError("Each row of an array is one sample. For `pooling`, import them.")
        return _of_embeddings(query, target, metric or "cosine", tile)
    if isinstance(query, xr.DataArray) or isinstance(target, xr.DataArray) or metric:
        raise DistlbpError(
            "Give two arrays of embeddings, or two features stores, which carry their own metric."
        )
    import dask.array as da

    tiles, labels = _of_features(query, target, tile, pooling)
    chunks = da.core.normalize_chunks(tiles.tile_shape, tiles.shape)
    lazy = da.map_blocks(tiles.block, chunks=chunks, meta=_NO_SCORES, name=task_name("similarity"))
    del labels.attrs["symmetric"]  # It would outlive any change to the scores.
    return xr.DataArray(
        lazy, with_numpy_texts(labels).coords, ("query", "target"), "score", labels.attrs
    )


def match(
    query: "Stored | Features",
    target: "Stored | Features",
    scores: PathLike,
    *,
    pairs: "PathLike | PairList | None" = None,
    pooling: Pooling = "scores",
    tile: int | None = None,
) -> xr.Dataset:
    """Score every query against every target, or listed pairs alone.

    Images that share a split, subject and template are one sample.

    Parameters
    ----------
    query, target : features stores of one model. A set against itself takes half the time.
    scores : where to write the store
    pairs : a list of pairs, each of a query and a target: images, or templates
    pooling : two templates score the mean of their images' ``scores``, or as the means of their
        ``features`` do, in which `weight` counts and each `media` counts once
    tile : the longest side of a tile; by default set by worker memory and the length of a row

    Returns
    -------
    The store: float32 `score` (query, target), higher meaning more alike, with each side's
    metadata as coordinates such as `query_path` and `target_subject`. With `pairs` it is
    `score` (pair), and `query_row` and `target_row` say whose it is.
    """
    if pairs is not None:
        read = pairs if isinstance(pairs, PairList) else PairList.read(pairs)
        first, second, listed = listed_sides(read, *_open_both(query, target))
        matrix = computed_matrix(first, second, tile, pooling)
        return match_pairs(matrix, listed, scores, first.samples.attrs)
    return match_store(query, target, scores, pooling=pooling, tile=tile).to_xarray()


def match_store(
    query: "Stored | Features",
    target: "Stored | Features",
    scores: PathLike,
    *,
    pooling: Pooling = "scores",
    tile: int | None = None,
) -> Store:
    """`match` of every pair, for callers that need no Dask array of the scores."""
    tiles, labels = _of_features(query, target, tile, pooling)
    stamp = fingerprint(
        REVISION, tiles.query.fingerprint, tiles.target.fingerprint, tiles.symmetric
    )
    with building(scores, "scores", stamp, layout_of(tiles)) as build:
        layout = build.writer.array.layout
        tiles = replace(tiles, tile_shape=(layout.chunks[0], layout.chunks[1]))
        stage = f"match {labels.attrs['method']}"
        every = map(tuple, tile_units(layout, tiles.symmetric).tolist())
        units = build.unfinished(stage, list(every))
        chunks = sum(1 + (tiles.symmetric and row != column) for row, column in units)
        check_disk(build.folder, chunks * math.prod(layout.chunks) * SCORE_BYTES)
        map_tasks(stage, write_tiles, batches(units), build.writer, tiles)
        return build.publish(labels)


def _open_both(
    query: "Stored | Features", target: "Stored | Features"
) -> tuple[Features, Features]:
    queries = Features.open(query)
    are_paths = all(isinstance(side, str | os.PathLike | Location) for side in (query, target))
    is_same = target is query or (are_paths and target == query)
    return queries, queries if is_same else Features.open(target)


def _of_features(
    query: "Stored | Features", target: "Stored | Features", tile: int | None, pooling: str
) -> tuple[FeatureTiles, xr.Dataset]:
    """The tiles, and the coordinates and attributes of their matrix."""
    queries, targets = _open_both(query, target)
    matrix = computed_matrix(queries, targets, tile, pooling)
    assert isinstance(matrix.tiles, FeatureTiles)
    attrs = {key: queries.samples.attrs[key] for key in ("method", "model")}
    attrs["symmetric"] = matrix.tiles.symmetric
    if not (matrix.identification or matrix.tiles.symmetric):
        attrs["one_set"] = True  # Under Z-norm or T-norm.
    return matrix.tiles, xr.Dataset(coords=_coordinates(matrix.query, matrix.target), attrs=attrs)


def _coordinates(query: Any, target: Any) -> dict[str, Any]:
    sides = {"query": as_coordinates(query, "query")}
    sides["target"] = sides["query"] if target is query else as_coordinates(target, "target")
    named = {
        f"{side}_{name}": (side, values)
        for side, columns in sides.items()
        for name, (_, values) in columns.items()
    }
    # A sum drops the coordinates on which its terms disagree, so a leak leaves a mark that stays.
    return named | {f"any_{name}": True for name in SEEN if name in named and named[name][1].any()}


def _of_embeddings(
    query: xr.DataArray, target: xr.DataArray, metric: str, tile: int | None
) -> xr.DataArray:
    import dask.array as da
    from dask.base import tokenize

    if metric not in METRICS and metric in COMPARATORS.built_in:
        raise DistlbpError(f"{metric} needs a model. Choose from {', '.join(METRICS)}.")
    comparator = RealRows(METRICS.index(metric)) if metric in METRICS else COMPARATORS[metric]()
    sides = [a.transpose("sample", ...) if "sample" in a.dims else a for a in (query, target)]
    if any(a.ndim != 2 or a.dtype.kind not in "fiu" or not a.size for a in sides) or (
        sides[0].shape[1] != sides[1].shape[1]
    ):
        raise DistlbpError(
            "Embeddings are numbers of shape (sample, element), equally long on both sides; got "
            f"{query.dtype} {dict(query.sizes)} and {target.dtype} {dict(target.sizes)}."
        )
    if tile is not None and tile < 1:
        raise DistlbpError(f"A tile has a side of at least 1; got {tile}.")
    side = tile or max(1, min(MOST_TILE, MOST_TILE**2 // sides[0].shape[1]))
    first, second = (a.chunk(dict(zip(a.dims, (side, -1), strict=True))).data for a in sides)
    name = task_name("similarity")
    lazy = da.blockwise(
        _compare, "qt", first, "qe", second, "te", comparator, None,
        concatenate=True, meta=_NO_SCORES, name=name,
    )  # fmt: skip
    tables = [from_coordinates(a.coords.to_dataset(), str(a.dims[0])) for a in sides]
    tables = [t.reindex(range(len(a))) for t, a in zip(tables, sides, strict=True)]
    is_one_set = tokenize(first) == tokenize(second)
    labels = xr.Dataset(coords=_coordinates(*named_samples(tables[0], tables[1], is_one_set)))
    coordinates = with_numpy_texts(labels).coords
    return xr.DataArray(lazy, coordinates, ("query", "target"), "score", {"method": metric})


def _compare(queries: Array, targets: Array, comparator: Comparator) -> Array:
    if not all(np.isfinite(rows).all() and rows.any(axis=1).all() for rows in (queries, targets)):
        raise DistlbpError(
            "An embedding holds NaN or infinity, or is all zeros, as missing ones are. "
            "Leave those samples out."
        )
    queries, targets = (
        rows if rows.dtype == np.float32 else rows.astype(np.float64) for rows in (queries, targets)
    )
    return comparator.compare(queries, comparator.prepare(targets))


def write_tiles(units: Sequence[Index], writer: ChunkWriter, tiles: FeatureTiles) -> None:
    for row, column in units:
        tile = np.ascontiguousarray(tiles.tile(row, column))
        blocks: dict[Index, Array] = {(row, column): tile}
        if tiles.symmetric and row != column:
            blocks[column, row] = transposed(tile)
        writer.write((row, column), blocks)


def check_disk(folder: Location, needed: int) -> None:
    """Refuse scores that a local disk cannot hold."""
    if not folder.is_local:
        return
    existing = next(path for path in Path(folder.url, "x").parents if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise DistlbpError(
            f"The scores need {_size(needed)}, and the disk of {folder} has "
            f"{_size(free)} free. Make room, or run without `store_scores`, which "
            "gives the same figures straight from the features."
        )


def _size(count: int) -> str:
    power = min(max(1, (len(str(count)) - 1) // 3), 4)
    return f"{count / 1000**power:,.2f} {'kMGT'[power - 1]}B"
