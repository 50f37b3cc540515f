"""Match: the similarity matrix, computed and written tile by tile on the workers."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.kernels.tiles import transposed
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.tiles import FeatureTiles, computed_matrix
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index, Layout
from distlbp.stores.features import Features
from distlbp.stores.samples import Stored
from distlbp.stores.tables import as_coordinates

REVISION = 1
SCORE_BYTES = 4


def match(
    query: "Stored | Features",
    target: "Stored | Features",
    scores: PathLike,
    *,
    tile: int | None = None,
) -> xr.Dataset:
    """Score every query against every target.

    Images that share a split, subject and template are one sample, and two samples score the
    mean of their images' scores.

    Parameters
    ----------
    query, target : features stores of one model. A set against itself takes half the time.
    scores : where to write the store
    tile : the longest side of a tile; by default set by worker memory and the length of a row

    Returns
    -------
    The store: float32 `score` (query, target), higher meaning more alike, with each side's
    metadata as coordinates such as `query_path` and `target_subject`.
    """
    queries = Features.open(query)
    matrix = computed_matrix(queries, Features.open(target), tile)
    tiles, attrs = matrix.tiles, queries.samples.attrs
    assert isinstance(tiles, FeatureTiles)
    assert matrix.query is not None
    assert matrix.target is not None
    layout = Layout(("query", "target"), tiles.shape, tiles.tile_shape, "float32")
    stamp = fingerprint(
        REVISION, tiles.query.fingerprint, tiles.target.fingerprint, tiles.symmetric
    )

    with building(scores, "scores", stamp, layout) as build:
        layout = build.writer.array.layout
        tiles = replace(tiles, tile_shape=(layout.chunks[0], layout.chunks[1]))
        stage = f"match {attrs['method']}"
        units = build.unfinished(stage, tile_units(layout, tiles.symmetric))
        chunks = sum(1 + (tiles.symmetric and row != column) for row, column in units)
        check_disk(build.folder, chunks * math.prod(layout.chunks) * SCORE_BYTES)
        map_tasks(stage, write_tiles, batches(units), build.writer, tiles)
        small = xr.Dataset(
            coords=as_coordinates(matrix.query, "query", "query_")
            | as_coordinates(matrix.target, "target", "target_"),
            attrs={
                "method": attrs["method"],
                "model": attrs["model"],
                "symmetric": tiles.symmetric,
            },
        )
        return build.publish(small).to_xarray()


def tile_units(layout: Layout, symmetric: bool) -> list[Index]:
    return [index for index in np.ndindex(layout.grid) if not symmetric or index[0] <= index[1]]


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
            f"{_size(free)} free. Make room, or use `distlbp run --no-store-scores`, which "
            "gives the same figures straight from the features."
        )


def _size(count: int) -> str:
    power = min(max(1, (len(str(count)) - 1) // 3), 4)
    return f"{count / 1000**power:,.2f} {'kMGT'[power - 1]}B"
