"""Export: a matrix of scores in the formats that other tools read, a band of rows at a time."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation import ScoreMatrix, Tiles
from distlbp.evaluation.masks import ALL, Masks
from distlbp.formats import bee
from distlbp.formats.score_files import write_scores
from distlbp.formats.signature_sets import write_signature_set
from distlbp.kernels.counting import GENUINE, IGNORED, IMPOSTOR
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import hide_progress, report
from distlbp.runtime.tasks import compute_blocks
from distlbp.stages.evaluate import ScoresLike, open_scores
from distlbp.stages.templates import PATH_JOINER
from distlbp.stores.samples import as_dataset

Format = Literal["bee", "csv", "4col", "5col"]
_CELLS_PER_BAND = 2**25


def export(
    scores: ScoresLike,
    out: PathLike,
    format: Format = "bee",
    masks: Mapping[str, str] | None = None,
) -> list[Location]:
    """Write scores, stored or lazy, as a BEE matrix or a bob score file; return the new files.

    A matrix ``NAME.mtx`` comes with ``NAME.query.xml``, ``NAME.target.xml`` and a
    ``NAME.MASK.mask`` for ``all`` and each other mask. A score file holds the cells of one mask,
    by default ``all``. No existing file is replaced.
    """
    if format not in get_args(Format):
        raise DistlbpError(f"`format` is one of {', '.join(get_args(Format))}; got {format!r}.")
    if not isinstance(scores, xr.Dataset | xr.DataArray):
        scores = as_dataset(scores, "scores")
    matrix = open_scores(scores).scores
    if not isinstance(matrix, ScoreMatrix) or matrix.query is None or matrix.target is None:
        raise DistlbpError("Only a matrix of scores can be exported, and not a list of pairs.")
    tiles = matrix.tiles
    out = Location.of(out)
    bound_masks = Masks.of(masks or {}, tiles.shape, matrix.query, matrix.target)

    def labels(mask: str, rows: slice) -> Array:
        return bound_masks.labels(rows, slice(0, tiles.shape[1]), [mask])[mask]

    if format != "bee":
        if len(bound_masks.named) > 1:
            raise DistlbpError("A score file holds the cells of one mask; give at most one.")
        _refuse_existing([out])
        chosen = next(iter(bound_masks.named), ALL)
        bands = (
            np.ma.array(band, mask=labels(chosen, rows) == IGNORED)
            for rows, band in _score_bands(tiles)
        )
        write_scores(out, bands, matrix.query, matrix.target, layout=format)
        return [out]

    if any("/" in name or "\\" in name for name in bound_masks.named):
        raise DistlbpError(
            "A mask's name becomes part of a file's name, so it cannot hold a slash."
        )
    stem = out.name.removesuffix(".mtx")
    lists = {"query_list": f"{stem}.query.xml", "target_list": f"{stem}.target.xml"}
    mask_files = {name: out.parent / f"{stem}.{name}.mask" for name in bound_masks.names}
    files = [out, *(out.parent / name for name in lists.values()), *mask_files.values()]
    _refuse_existing(files)
    write_signature_set(_presentations(matrix.query), out.parent / lists["query_list"])
    write_signature_set(_presentations(matrix.target), out.parent / lists["target_list"])
    bee_codes = np.zeros(256, np.uint8)
    bee_codes[GENUINE] = bee.GENUINE
    bee_codes[IMPOSTOR] = bee.IMPOSTOR
    for name, file in mask_files.items():
        codes = (bee_codes[labels(name, rows)] for rows in _row_bands(tiles))
        bee.write_mask(file, codes, tiles.shape, **lists)
    bee.write_matrix(out, (band for _, band in _score_bands(tiles)), tiles.shape, **lists)
    return files


def _refuse_existing(files: list[Location]) -> None:
    for file in files:
        if file.exists():
            raise DistlbpError(f"{file} exists. Remove it, or choose another name.")


def _presentations(samples: pd.DataFrame) -> pd.DataFrame:
    """One row for each image, with each sample as a template of its own."""
    all_digests = samples.get("digest", [""] * len(samples))
    paths = [
        path.split(PATH_JOINER) if " " in digests else [path]
        for path, digests in zip(samples["path"], all_digests, strict=True)
    ]
    table = (
        samples[["subject"]]
        .astype(str)
        .assign(path=pd.Series(paths), template=samples.index.astype(str))
    )
    return table.explode("path")


def _row_bands(tiles: Tiles) -> Iterator[slice]:
    """Bands of whole rows, none of which straddles two rows of tiles."""
    rows, columns = tiles.shape
    height = max(1, _CELLS_PER_BAND // columns)
    for top, bottom in pairwise(tiles.grid.row_edges):
        for start in range(top, bottom, height):
            report("export", start, rows)
            yield slice(start, min(start + height, bottom))
    report("export", rows, rows)


def _score_bands(tiles: Tiles) -> Iterator[tuple[slice, Array]]:
    for rows in _row_bands(tiles):
        # A copy of each tile's part lets the rest of the tile go.
        band = tiles.scores[rows].map_blocks(np.copy)
        with hide_progress():
            blocks = compute_blocks("export", band)
        yield rows, np.concatenate(blocks, axis=1)
