"""Whatever a user gives as a source, as a table and pictures that tasks read."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import crop_shape
from distlbp.formats.sources import read_frame, read_source
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import compute_blocks, map_tasks, task_name
from distlbp.stages.reading import Picture, read_picture
from distlbp.stores.chunks import even_chunk
from distlbp.stores.shelf import NO_SHELF, Listing, Shelf
from distlbp.stores.store import ROOT_METADATA, is_store
from distlbp.stores.tables import from_coordinates
from distlbp.variables import FINDING_COLUMNS, IMAGE

if TYPE_CHECKING:
    import dask.array as da

#: A folder, a manifest, a Zarr group or a faces store; a table of paths; or labelled images.
Source: TypeAlias = PathLike | pd.DataFrame | xr.DataArray | xr.Dataset

BLOCK_PICTURES = 256
_BLOCK_BYTES = 2**27
_ACROSS = ("x", "width", "w", "column", "columns", "col", "cols")
_DOWN = ("y", "height", "h", "row", "rows")


@dataclass(frozen=True)
class Pictures:
    """A row of `table` for each picture, which is a file's location or an array of pixels.

    Attributes
    ----------
    stack : (sample, y, x) with perhaps an axis of colours. Without it, the table has `location`.
    crop_attrs : how the pictures were cropped, if they come from a faces store
    """

    table: pd.DataFrame
    stack: "da.Array | None" = None
    crop_attrs: dict[str, Any] | None = None

    @classmethod
    def of(cls, source: Source, pattern: str | None = None) -> "Pictures":
        if isinstance(source, str | os.PathLike | Location):
            location = Location.of(source)
            if is_store(location):
                raise DistlbpError(
                    f"{source} is a store already, not a folder of images or a manifest."
                )
            if not is_zarr_group(location):
                return cls(read_source(source, pattern=pattern))
            source = _open_zarr_group(location)
        if pattern is not None:
            raise DistlbpError("A pattern describes a folder, but the source is not one.")
        if isinstance(source, pd.DataFrame):
            return cls(read_frame(source))
        if isinstance(source, xr.DataArray):
            return cls._of_stack(source.to_dataset(name=IMAGE))
        if isinstance(source, xr.Dataset):
            return cls._of_stack(source)
        raise DistlbpError(
            f"A source is a path, a DataFrame or a labelled array, not {type(source).__name__}. "
            'Label one with xr.DataArray(images, dims=("sample", "y", "x"), '
            'coords={"subject": ("sample", subjects)}).'
        )

    @classmethod
    def _of_stack(cls, dataset: xr.Dataset) -> "Pictures":
        dims = _dimensions(dataset)
        image, sample = dataset[IMAGE].variable, dims[0]
        most = np.clip(_BLOCK_BYTES * image.sizes[sample] // image.nbytes, 1, BLOCK_PICTURES)
        chunks = dict.fromkeys(dims, -1) | {sample: even_chunk(image.sizes[sample], int(most))}
        stack = image.chunk(chunks).transpose(*dims).data
        if isinstance(dataset.indexes.get(sample), pd.MultiIndex):
            dataset = dataset.reset_index(sample)
        labels = {name: each for name, each in dataset.variables.items() if each.dims == (sample,)}
        if not labels.keys() >= {"path", "row", *FINDING_COLUMNS}:
            frame = pd.DataFrame({name: each.to_numpy() for name, each in labels.items()})
            return cls(read_frame(frame, has_files=False), stack)
        table = from_coordinates(xr.Dataset(coords=labels), str(sample)).drop(columns="row")
        table["subject"] = read_frame(table[["subject"]], has_files=False)["subject"]
        return cls(table, stack, _crop_attrs(dataset.attrs, table, stack.shape[1:]))

    def lazy(
        self,
        stage: str,
        read: Callable[..., Array],
        groups: Sequence[Array],
        columns: dict[str, Any],
        shelf: Shelf = NO_SHELF,
    ) -> "da.Array":
        """A block for each group of rows, with what `read` gives for each of them.

        ``read(pictures, table)`` gets some pictures and their rows of `columns`.
        """
        if self.stack is None:
            listings = _entries("files", self._listed(groups, columns, shelf))
            return map_rows(stage, partial(_read_entry, read), listings)
        blocks = self.stack[rows := np.concatenate(groups)]
        parts = np.split(rows, np.cumsum(blocks.chunks[0])[:-1])
        listings = shelf.listed(pa.table(columns), parts)
        # Regrouped only now, since pictures may be far larger than what is made of them.
        lazy: da.Array = map_rows(stage, partial(_read_block, read), blocks, listings).rechunk(
            (tuple(map(len, groups)),)
        )
        return lazy

    def map(
        self,
        stage: str,
        read: Callable[..., Array],
        then: Callable[..., Any],
        groups: Sequence[Array],
        items: Sequence[Any],
        columns: dict[str, Any],
        shelf: Shelf = NO_SHELF,
    ) -> list[Any]:
        """``then(item, block)`` for each block of `lazy`. Files need no Dask array for that."""
        if not groups:
            return []
        if self.stack is None:
            work = zip(self._listed(groups, columns, shelf), items, strict=True)
            return map_tasks(stage, _read_then, work, read, then)
        blocks = self.lazy(f"{stage} read", read, groups, columns, shelf)
        return compute_blocks(stage, map_rows(stage, partial(_item_first, then), blocks, items))

    def digests(self, shelf: Shelf = NO_SHELF) -> list[str]:
        rows = np.arange(len(self.table))
        groups, columns = row_groups(rows), {"row": rows}
        parts = self.map(
            "hash images", _digests, _as_list, groups, [None] * len(groups), columns, shelf
        )
        return [*chain(*parts)]

    def _listed(
        self, groups: Sequence[Array], columns: dict[str, Any], shelf: Shelf
    ) -> list[Listing]:
        return shelf.listed(pa.table(columns | {"location": self.table["location"]}), groups)


def _read_files(read: Callable[..., Array], listing: Listing) -> Array:
    table = listing.open()
    return read(table["location"].to_pylist(), table)


def _read_entry(read: Callable[..., Array], listings: Array) -> Array:
    return _read_files(read, listings[0])


def _read_block(read: Callable[..., Array], block: Array, listing: Listing) -> Array:
    return read(block, listing.open())


def _read_then(
    work: tuple[Listing, Any], read: Callable[..., Array], then: Callable[..., Any]
) -> Any:
    return then(work[1], _read_files(read, work[0]))


def _item_first(then: Callable[..., Any], block: Array, item: Any) -> Any:
    return then(item, block)


def _digests(pictures: Iterable[Picture], _: pa.Table) -> Array:
    return np.array([read_picture(picture)[1] for picture in pictures], object)


def _as_list(_: None, block: Array) -> list[Any]:
    return list(block)


def row_groups(rows: Array, length: int = BLOCK_PICTURES) -> list[Array]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def map_rows(
    stage: str, function: Callable[..., Any], blocks: "da.Array", *items: Sequence[Any]
) -> "da.Array":
    """Lazily call `function` with each block of rows, and that block's entry in each of `items`.

    The results, whatever they are, become the blocks of an array with one axis.
    """
    import dask.array as da

    # As a node of its own, the function travels to each worker once.
    arguments = [_entries(f"{stage} inputs", [partial(function)]), "f"]
    arguments += [blocks, "iyxc"[: blocks.ndim]]
    for each in items:
        arguments += [_entries(f"{stage} rows", each), "i"]
    meta, name = np.empty(0, object), task_name(stage)
    lazy: da.Array = da.blockwise(
        _call, "i", *arguments, align_arrays=False, concatenate=True, meta=meta, name=name
    )
    return lazy


def _entries(name: str, items: Sequence[Any]) -> Any:
    import dask.array as da

    return da.from_array(np.fromiter(items, object), 1, task_name(name))


def _call(function: Array, block: Array, *items: Array) -> Any:
    return function[0](block, *(each[0] for each in items))


def is_zarr_group(location: Location) -> bool:
    if location.is_web:  # A server need not list the group.
        return location.name.endswith(".zarr")
    return location.is_folder() and any((location / n).exists() for n in (ROOT_METADATA, ".zgroup"))


def _open_zarr_group(location: Location) -> xr.Dataset:
    try:
        with location.reaching():
            dataset: xr.Dataset = xr.open_zarr(location.url, consolidated=location.is_web)
    except (OSError, KeyError, ValueError) as error:
        raise DistlbpError(f"xarray cannot open {location} as a Zarr group: {error}") from error
    return dataset


def _dimensions(dataset: xr.Dataset) -> list[Hashable]:
    """The names of the axes of samples, rows, columns and any colours."""
    if IMAGE not in dataset or "subject" not in dataset:
        raise DistlbpError(
            f"A stack needs `{IMAGE}` (sample, y, x) and a coordinate 'subject', but this one has "
            f"{some_of(map(str, dataset.variables), 20)}."
        )
    image, samples = dataset[IMAGE], dataset["subject"].dims
    plane = [name for name in image.dims if name not in samples]
    colours = [name for name in plane if len(plane) == 3 and image.sizes[name] in (1, 3, 4)][-1:]
    plane = [name for name in plane if name not in colours]
    if len(samples) != 1 or samples[0] not in image.dims or len(plane) != 2 or not image.size:
        raise DistlbpError(
            "A stack needs some images (sample, y, x), perhaps with 3 colours, and 'subject' along "
            f"the samples. Got images of {dict(image.sizes)} and 'subject' along {samples}."
        )
    if image.dtype.kind not in "biuf":
        raise DistlbpError(f"Pixels must be numbers; got {image.dtype}.")
    is_turned = str(plane[0]).lower() in _ACROSS and str(plane[1]).lower() in _DOWN
    return [*samples, *(plane[::-1] if is_turned else plane), *colours]


def _crop_attrs(attrs: dict[Any, Any], table: pd.DataFrame, shape: Any) -> dict[str, Any]:
    """A DataArray has lost its store's attributes, but its columns show the alignment."""
    alignment = "detected" if "found_faces" in table else "eyes" if "eye1_x" in table else "none"
    kept = {name: attrs[name] for name in ("alignment", "noise", "detector") if name in attrs}
    kept = {"alignment": alignment} | kept
    if shape != (needed := crop_shape(kept["alignment"] != "none")):
        raise DistlbpError(
            f"These are the crops of a faces store, which are {needed}, but now they are {shape}. "
            "Keep their size, or drop `digest`, landmarks and boxes to ingest them as new pictures."
        )
    return kept
