"""Crops: the faces on the ArcFace template, for a model that runs elsewhere."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Integral
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type
from distlbp.faces import (
    BOX_COLUMNS,
    LANDMARK_COLUMNS,
    TEMPLATE_SIDE,
    FaceBlock,
    as_rgb,
    colour_pictures,
    template_crops,
)
from distlbp.formats.manifest import write_manifest
from distlbp.images.pictures import BLOCK_PICTURES, lazy_column
from distlbp.locations import Location, PathLike
from distlbp.outputs import check_outside_stores
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import compute_blocks, map_rows
from distlbp.stages.ingest import Source, as_faces, ingested_faces
from distlbp.stores.chunks import even_chunk
from distlbp.stores.coordinates import as_coordinates, from_coordinates, with_numpy_texts
from distlbp.stores.samples import (
    colour_shapes,
    count_samples,
    describe,
    has_colour,
    lazy_rows,
    map_faces,
    select_where,
    table_of,
    usable,
)
from distlbp.variables import COLOUR_IMAGE, IMAGE, RESERVED_NAMES

if TYPE_CHECKING:
    import dask.array as da

_DIMS = ("sample", "y", "x", "channel")
_MOST_SIDE = 512
#: What ingest found out about a photo is not true of its crop.
_NOT_METADATA = re.compile("|".join([*LANDMARK_COLUMNS, *BOX_COLUMNS, *RESERVED_NAMES]))
_LONGEST_NAME = 48


def crops(faces: Source, size: int = TEMPLATE_SIDE, *, where: str | None = None) -> xr.DataArray:
    """Give the faces as most neural models take them: in RGB, on the ArcFace template.

    These are the pixels that the method ``onnx`` gives its network.

    Parameters
    ----------
    faces : faces from `ingest`, lazy or stored, or anything that `ingest` takes. Faces without
        landmarks are taken as aligned already, and only resized. Faces that were ingested without
        `colour` get three equal channels.
    size : the height and width of a crop
    where : a rule that selects the faces; by default all

    Returns
    -------
    Lazy uint8 (sample, y, x, channel), with `path`, `subject` and your other columns as
    coordinates. Faces whose image could not be used are left out.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path, subjects=2, images=2)
    >>> crops(photos, size=160).shape
    (4, 160, 160, 3)
    """
    check_type("size", size, Integral, "a whole number")
    if not 1 <= size <= _MOST_SIDE:
        raise DistlbpError(f"`size` is a number of pixels from 1 to {_MOST_SIDE}; got {size}.")
    listed = select_where(_with_any_colour(faces), where)
    chosen = select_where(usable(listed), None)
    failed = count_samples(listed) - count_samples(chosen)
    if failed:
        log.info("%d of the faces could not be used, and have no crop.", failed)
    if not has_colour(chosen):
        log.warning("The crops are grey, since %s was ingested without colour.", describe(chosen))

    pixels = _lazy_pixels(chosen, int(size))
    table = table_of(chosen)
    table = table[[name for name in table if not _NOT_METADATA.fullmatch(str(name))]]
    table = table.rename(columns={name: f"user_{name}" for name in _DIMS})
    labelled = xr.Dataset({IMAGE: (_DIMS, pixels)}, as_coordinates(table, "sample"))
    return with_numpy_texts(labelled)[IMAGE]


def write_crops(
    faces: Source, folder: PathLike, size: int = TEMPLATE_SIDE, *, where: str | None = None
) -> Location:
    """Write `crops` as ``SUBJECT/NAME.png`` into a new folder, and return their manifest.

    The manifest is written last. It keeps each photo's path as `source_path`.
    """
    root = Location.of(folder)
    check_outside_stores(root)
    if root.exists() and (not root.is_folder() or root.names()):
        raise DistlbpError(f"{root} exists, and is left alone. Name a new or empty folder.")
    images = crops(faces, size, where=where)
    table = from_coordinates(images.coords.to_dataset(), "sample")
    paths = np.array(_file_paths(table), object)
    lazy_paths = lazy_column(paths, images.data.chunksize[0])
    stage = "write crops"
    write = partial(_write_files, root)
    compute_blocks(stage, map_rows(stage, write, np.empty(0, bool), images.data, lazy_paths))
    manifest = root / "manifest.csv"
    write_manifest(table.assign(path=paths, source_path=table["path"]), manifest)
    return manifest


def _with_any_colour(source: Source) -> xr.Dataset:
    """The faces in colour, unless an earlier ingest has dropped it."""
    faces = ingested_faces(source)
    if faces is not None:
        return faces
    if isinstance(source, xr.DataArray):
        source = source.to_dataset(name=IMAGE)
    is_grey = (
        isinstance(source, xr.Dataset) and "grey_deviation" in source and COLOUR_IMAGE not in source
    )
    return as_faces(source, colour=not is_grey, hashes_colour=False)


def _lazy_pixels(faces: xr.Dataset, size: int) -> "da.Array":
    example = np.empty((0, size, size, 3), np.uint8)
    block_rows = even_chunk(count_samples(faces), BLOCK_PICTURES)
    if not has_colour(faces):
        return map_faces("crop", partial(_crops_of_grey, size), example, faces, block_rows)
    # A `FaceBlock` would also take the grey crops, and so read each photo once more.
    stored = lazy_rows(faces, COLOUR_IMAGE, block_rows)
    shapes = lazy_column(colour_shapes(faces), block_rows)
    crop = partial(_crops_of_colour, size, faces.attrs["alignment"] != "none")
    return map_rows("crop", crop, example, stored, shapes)


def _crops_of_grey(size: int, faces: FaceBlock) -> Array:
    return as_rgb(faces.crops(size))


def _crops_of_colour(size: int, aligned: bool, stored: Array, shapes: Array) -> Array:
    return template_crops(colour_pictures(stored, shapes), (size, size), aligned)


def _file_paths(table: pd.DataFrame) -> list[str]:
    """A distinct path for each face, with one folder for each subject."""
    subjects = table["subject"].unique()
    folders = dict(zip(subjects, _distinct(map(_file_name, subjects)), strict=True))
    stems = (
        f"{folders[subject]}/{_file_name(PurePosixPath(path).stem)}"
        for subject, path in zip(table["subject"], table["path"], strict=True)
    )
    return [f"{stem}.png" for stem in _distinct(stems)]


def _file_name(text: str) -> str:
    """A name that no file system takes for a path, an option or a hidden file."""
    return re.sub(r"[^\w-]|^-", "_", text)[:_LONGEST_NAME] or "_"


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """The names, with a number after any that has occurred, in whatever letter case."""
    counts: dict[str, int] = {}
    for name in names:
        key = name.casefold()
        counts[key] = counts.get(key, 0) + 1
        # `_file_name` leaves no plus, so a numbered name equals no other.
        yield name if counts[key] == 1 else f"{name}+{counts[key]}"


def _write_files(root: Location, images: Array, paths: Array) -> Array:
    for image, path in zip(images, paths, strict=True):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG", compress_level=1)
        (root / path).write(file.getbuffer())
    return np.ones(len(paths), bool)
