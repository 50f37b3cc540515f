"""Export: a scores store in the formats that other tools read, a band of rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.tiles import layout_of
from distlbp.formats import bee
from distlbp.formats.score_files import write_scores
from distlbp.formats.signature_sets import write_signature_set
from distlbp.kernels.counting import GENUINE, IMPOSTOR
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import report
from distlbp.stages.templates import PATH_JOINER
from distlbp.stages.tiles import StoredTiles, stored_matrix
from distlbp.stores.samples import Stored

Format = Literal["bee", "csv", "4col", "5col"]
_CELLS_PER_BAND = 2**25


def export(
    scores: Stored, out: PathLike, format: Format = "bee", masks: Mapping[str, str] | None = None
) -> list[Location]:
    """Write stored scores as a BEE matrix or a bob score file, and return the new files.

    A matrix ``NAME.mtx`` comes with ``NAME.query.xml``, ``NAME.target.xml`` and a
    ``NAME.MASK.mask`` for ``all`` and each other mask. A score file holds the cells of one mask,
    by default ``all``. No existing file is replaced.
    """
    matrix, out, masks = stored_matrix(scores), Location.of(out), masks or {}
    tiles, query, target = matrix.tiles, matrix.query, matrix.target
    assert isinstance(tiles, StoredTiles)
    assert query is not None
    assert target is not None
    bound = Masks.of(masks, tiles.shape, query, target)

    def labels(name: str) -> Callable[[slice], Array]:
        return lambda rows: bound.labels(rows, slice(0, tiles.shape[1]), [name])[name]

    if format != "bee":
        if len(masks) > 1:
            raise DistlbpError("A score file holds the cells of one mask; give at most one.")
        _refuse_existing([out])
        kept = labels(next(iter(masks), ALL))
        blocks = _bands(tiles, lambda rows: np.ma.array(_scores(tiles, rows), mask=kept(rows) == 0))
        write_scores(out, blocks, query, target, layout=format)
        return [out]

    stem = out.name.removesuffix(".mtx")
    if any("/" in name or "\\" in name for name in masks):
        raise DistlbpError(
            "A mask's name becomes part of a file's name, so it cannot hold a slash."
        )
    lists = {"query_list": f"{stem}.query.xml", "target_list": f"{stem}.target.xml"}
    mask_files = {name: out.parent / f"{stem}.{name}.mask" for name in bound.names}
    files = [out, *(out.parent / name for name in lists.values()), *mask_files.values()]
    _refuse_existing(files)
    for table, name in zip((query, target), lists.values(), strict=True):
        write_signature_set(_presentations(table), out.parent / name)
    as_bee = np.zeros(256, np.uint8)
    as_bee[[GENUINE, IMPOSTOR]] = bee.GENUINE, bee.IMPOSTOR
    for name, file in mask_files.items():
        bee.write_mask(file, (as_bee[b] for b in _bands(tiles, labels(name))), tiles.shape, **lists)
    bee.write_matrix(out, _bands(tiles, lambda rows: _scores(tiles, rows)), tiles.shape, **lists)
    return files


def _refuse_existing(files: list[Location]) -> None:
    for file in files:
        if file.exists():
            raise DistlbpError(f"{file} exists. Remove it, or choose another name.")


def _presentations(samples: pd.DataFrame) -> pd.DataFrame:
    """One row for each image, with each sample as a template of its own."""
    paths = [
        path.split(PATH_JOINER) if " " in digests else [path]
        for path, digests in zip(samples["path"], samples["digest"], strict=True)
    ]
    table = samples[["subject"]].assign(path=pd.Series(paths), template=samples.index.astype(str))
    return table.explode("path")


def _bands(tiles: StoredTiles, read: Callable[[slice], Array]) -> Iterator[Array]:
    """Bands of whole rows, none of which straddles two rows of tiles."""
    (rows, columns), height = tiles.shape, tiles.tile_shape[0]
    step = max(1, _CELLS_PER_BAND // columns)
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        for start in range(top, bottom, step):
            report("export", start, rows)
            yield read(slice(start, min(start + step, bottom)))
    report("export", rows, rows)


def _scores(tiles: StoredTiles, rows: slice) -> Array:
    row, first = divmod(rows.start, tiles.tile_shape[0])
    within = slice(first, first + rows.stop - rows.start)
    across = range(layout_of(tiles).grid[1])
    return np.concatenate([tiles.tile(row, column)[within].copy() for column in across], axis=1)
