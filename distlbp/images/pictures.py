"""Sources of pictures: whatever a user gives, as a table and the pictures that tasks read."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import crop_shape
from distlbp.fingerprints import digest, fingerprint
from distlbp.formats.images import (
    MAX_IMAGE_BYTES,
    UnreadableImageError,
    colour_image,
    decode_image,
    grey_image,
)
from distlbp.formats.sources import read_frame, read_source
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import compute_blocks, map_rows, task_name
from distlbp.stores.chunks import even_chunk
from distlbp.stores.coordinates import from_coordinates
from distlbp.stores.read import ROOT_METADATA, is_store
from distlbp.stores.rows import Origin
from distlbp.variables import COLOUR_IMAGE, FINDING_COLUMNS, IMAGE

if TYPE_CHECKING:
    import dask.array as da

#: A folder, a manifest, a Zarr group or a faces store; a table of paths; or labelled images.
Source: TypeAlias = PathLike | pd.DataFrame | xr.DataArray | xr.Dataset
#: A file's location or its bytes, or pixels.
Picture: TypeAlias = str | bytes | Array
#: A file's bytes, or pixels, or the reason why there are none.
Content: TypeAlias = bytes | Array | UnreadableImageError

#: The most pictures that one task reads, and the most bytes of a stack.
BLOCK_PICTURES = 256
_BLOCK_BYTES = 2**27
_READ_AHEAD_BYTES = 2**20
#: What users call the axes of an image.
_ACROSS = ("x", "width", "w", "column", "columns", "col", "cols")
_DOWN = ("y", "height", "h", "row", "rows")


@dataclass(frozen=True)
class Pictures:
    """Some pictures, which are files or a stack of pixels, with a row of `table` for each.

    Attributes
    ----------
    stack : (sample, y, x), perhaps with an axis of colours. Without it, the table has `location`.
    crop_attrs : how the pictures were made, if they are the crops of an earlier ingest
    colour_crops : the same crops in colour, if that ingest kept it
    """

    table: pd.DataFrame
    stack: "da.Array | None" = None
    crop_attrs: dict[str, Any] | None = None
    colour_crops: xr.Variable | None = None

    @classmethod
    def of(
        cls, source: Source, pattern: str | None = None, *, require_subject: bool = True
    ) -> "Pictures":
        """List a source's pictures, without reading any. A stack always needs its subjects."""
        if isinstance(source, str | os.PathLike | Location):
            location = Location.of(source)
            if is_store(location):
                raise DistlbpError(
                    f"{source} is a store already, not a folder of images or a manifest."
                )
            if not is_zarr_group(location):
                return cls(read_source(source, pattern=pattern, require_subject=require_subject))
            source = _open_zarr_group(location)
        if pattern is not None:
            raise DistlbpError("A pattern describes a folder, but the source is not one.")
        if isinstance(source, pd.DataFrame):
            return cls(read_frame(source, require_subject=require_subject))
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
        sample = dims[0]
        image = _unmasked(dataset[IMAGE].variable)
        count = image.sizes[sample]
        length = even_chunk(count, min(BLOCK_PICTURES, _most_in_a_block(image.nbytes, count)))
        chunks = dict.fromkeys(dims, -1) | {sample: length}
        # Without a name, Dask would hash all the pixels to make one.
        stack = image.chunk(chunks, name=task_name("stack")).transpose(*dims).data

        if isinstance(dataset.indexes.get(sample), pd.MultiIndex):
            dataset = dataset.reset_index(sample)
        labels = {name: each for name, each in dataset.variables.items() if each.dims == (sample,)}
        were_ingested = labels.keys() >= {"path", *FINDING_COLUMNS}
        if were_ingested:
            labels.pop("row", None)
            table = from_coordinates(xr.Dataset(coords=labels), str(sample))
            table["subject"] = read_frame(table[["subject"]], has_files=False)["subject"]
            crop_attrs = _crop_attrs(dataset.attrs, table, stack.shape[1:])
            return cls(table, stack, crop_attrs, dataset.variables.get(COLOUR_IMAGE))

        columns = {}
        for name, label in labels.items():
            # A fill value of 0 is Zarr's default. Any other was chosen to mark blanks.
            has_default_fill = label.encoding.get("_FillValue") == 0
            columns[name] = (_unmasked(label) if has_default_fill else label).to_numpy()
        return cls(read_frame(pd.DataFrame(columns), has_files=False), stack)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def most_in_a_block(self) -> int:
        """How many of these pictures fit in a task's memory. Files are read one after another."""
        if self.stack is None:
            return len(self)
        return _most_in_a_block(int(self.stack.nbytes), len(self))

    def map_blocks(
        self,
        stage: str,
        function: Callable[..., Any],
        example: Array,
        rows: Array,
        block_rows: int,
        *columns: Array,
    ) -> "da.Array":
        """Lazily call ``function(pictures, *columns)`` on these rows, so many at a time.

        Each column has an entry for each of `rows`. `example` is as for `tasks.map_rows`.
        """
        if self.stack is None:
            files = self.table["location"].iloc[rows].to_numpy(object)
            pictures = lazy_column(files, block_rows)
            if isinstance(files[0], str):
                function = partial(_call_beside, Location(files[0]), function)
        else:
            pictures = Origin.of(self.stack, ()).select(rows).lazy(block_rows)
        lazy_columns = [lazy_column(column, block_rows) for column in columns]
        return map_rows(stage, function, example, pictures, *lazy_columns)

    def digests(self) -> list[str]:
        """Read every picture for the digest of its file's bytes, or of its pixels in the stack."""
        stage = "hash images"
        length = min(BLOCK_PICTURES, self.most_in_a_block)
        lazy = self.map_blocks(stage, _digests, np.empty(0, object), np.arange(len(self)), length)
        return [each for block in compute_blocks(stage, lazy) for each in block]


def hash_files(files: list[str]) -> list[str]:
    """The digest of each file's bytes, or the reason why it cannot be read."""
    return Pictures(pd.DataFrame({"location": files})).digests()


def lazy_column(values: Array, block_rows: int) -> "da.Array":
    """An array with a row for each picture, as a Dask array in blocks of so many rows."""
    import dask.array as da

    lazy: da.Array = da.from_array(values, (block_rows, *values.shape[1:]), task_name("rows"))
    return lazy


def is_zarr_group(location: Location) -> bool:
    if location.is_web:  # A server need not list the group.
        return location.name.endswith(".zarr")
    return location.is_folder() and any((location / n).exists() for n in (ROOT_METADATA, ".zgroup"))


def grey_pixels(picture: Picture | Content) -> Array:
    """uint8 (height, width), or else an `UnreadableImageError`."""
    content = _read_file(picture) if isinstance(picture, str) else picture
    if isinstance(content, UnreadableImageError):
        raise content
    return decode_image(content) if isinstance(content, bytes) else grey_image(content)


def colour_pixels(picture: Picture, expected_digest: str) -> Array:
    """uint8 (height, width, 3), or (height, width) if it is grey, of a picture read before."""
    content, _ = _read(picture, expected_digest)
    assert not isinstance(content, UnreadableImageError)  # Its digest would not be as expected.
    if isinstance(content, bytes):
        return decode_image(content, colour=True)
    return colour_image(content)


def read_pictures(
    pictures: Iterable[Picture], expected_digests: Iterable[str | None]
) -> Iterator[tuple[Content, str]]:
    """Each picture, decoded if it is a file, and its digest as `Pictures.digests` gives it.

    Small files are read in runs and then decoded in runs, which keeps each step's code in the
    processor's caches and saves a third of the time.
    """
    read = (_read(*each) for each in zip(pictures, expected_digests, strict=True))
    return _in_runs((_decode(content), found) for content, found in _in_runs(read))


def changed_picture(picture: Picture) -> DistlbpError:
    name = picture if isinstance(picture, str) else "The stack"
    return DistlbpError(f"{name} changed while it was being read. Run the same command again.")


def _call_beside(_: Location, function: Callable[..., Any], *blocks: Array) -> Any:
    """Carry one file's `Location`, since a graph's locations are checked on every worker.

    A worker that cannot see the photos would otherwise report them as missing.
    """
    return function(*blocks)


def _digests(pictures: Iterable[Picture]) -> Array:
    return np.array([_read(picture, None)[1] for picture in pictures], object)


def _read(picture: Picture, expected_digest: str | None) -> tuple[Content, str]:
    """The content and its digest. Only that shows a file that kept its size and time to be new."""
    content: Content
    if isinstance(picture, str):
        try:
            content = _read_file(picture)
            found = digest(content)
        except UnreadableImageError as error:
            content = error
            found = str(error)
    elif isinstance(picture, bytes):
        content = picture
        found = digest(content)
    else:
        content = np.ascontiguousarray(picture)
        found = fingerprint(content)
    # Its crop would be stored under the fingerprint of the picture that was expected.
    if expected_digest not in (None, found):
        raise changed_picture(picture)
    return content, found


def _decode(content: Content) -> Content:
    try:
        return decode_image(content) if isinstance(content, bytes) else content
    except UnreadableImageError as error:
        return error.with_traceback(None)


def _in_runs(items: Iterator[tuple[Content, str]]) -> Iterator[tuple[Content, str]]:
    """The same items, made `_READ_AHEAD_BYTES` at a time before any of those is passed on."""
    run = []
    run_bytes = 0
    for content, found in items:
        run.append((content, found))
        run_bytes += len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
        if run_bytes >= _READ_AHEAD_BYTES:
            yield from run
            run = []
            run_bytes = 0
    yield from run


def _read_file(file: str) -> bytes:
    try:
        location = Location(file)
        if not location.is_local:
            _check_size(location.size())
            return location.read()
        with open(file, "rb", buffering=0) as stream:
            _check_size(os.fstat(stream.fileno()).st_size)
            return stream.read()
    except FileNotFoundError:
        raise UnreadableImageError("no such file") from None
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"larger than {MAX_IMAGE_BYTES // 2**20} MiB")


def _most_in_a_block(stack_bytes: int, count: int) -> int:
    return max(1, _BLOCK_BYTES * count // stack_bytes)


def _open_zarr_group(location: Location) -> xr.Dataset:
    try:
        with location.reaching():
            dataset: xr.Dataset = xr.open_zarr(location.url, consolidated=location.is_web)
    except (OSError, KeyError, ValueError) as error:
        raise DistlbpError(f"xarray cannot open {location} as a Zarr group: {error}") from error
    return dataset


def _unmasked(variable: xr.Variable) -> xr.Variable:
    """The values as they were stored.

    xarray takes the fill value of a Zarr 2 array for a missing one, and zarr-python's is 0. So
    black pixels and the subject 0 arrive as NaN, in an array of floats.
    """
    fill = variable.encoding.get("_FillValue")
    is_scaled = "scale_factor" in variable.encoding or "add_offset" in variable.encoding
    if fill is None or is_scaled or variable.dtype.kind != "f" or np.isnan(fill):
        return variable
    unmasked = xr.DataArray(variable).fillna(fill).variable
    return unmasked.astype(variable.encoding.get("dtype", variable.dtype))


def _dimensions(dataset: xr.Dataset) -> list[Hashable]:
    """The names of the axes of samples, rows, columns and any colours."""
    if IMAGE not in dataset or "subject" not in dataset:
        raise DistlbpError(
            f"A stack needs `{IMAGE}` (sample, y, x) and a coordinate 'subject', but this one has "
            f"{some_of(map(str, dataset.variables), 20)}."
        )
    image = dataset[IMAGE]
    samples = dataset["subject"].dims
    plane = [name for name in image.dims if name not in samples]
    colours = []
    if len(plane) == 3:
        colours = [name for name in plane if image.sizes[name] in (1, 3, 4)][-1:]
        plane = [name for name in plane if name not in colours]
    if len(samples) != 1 or samples[0] not in image.dims or len(plane) != 2 or not image.size:
        raise DistlbpError(
            "A stack needs some images (sample, y, x), perhaps with 3 colours, and 'subject' along "
            f"the samples. Got images of {dict(image.sizes)} and 'subject' along {samples}."
        )
    if image.dtype.kind not in "biuf":
        raise DistlbpError(f"Pixels must be numbers; got {image.dtype}.")
    if str(plane[0]).lower() in _ACROSS and str(plane[1]).lower() in _DOWN:
        plane.reverse()
    return [*samples, *plane, *colours]


def _crop_attrs(attrs: dict[Any, Any], table: pd.DataFrame, shape: Any) -> dict[str, Any]:
    """How some crops were made. A DataArray lacks the attributes, but has telling columns."""
    alignment = "eyes" if "eye1_x" in table else "none"
    if "found_faces" in table:
        alignment = "detected"
    recorded = {name: attrs[name] for name in ("alignment", "noise", "detector") if name in attrs}
    crop_attrs = {"alignment": alignment} | recorded
    needed = crop_shape(crop_attrs["alignment"] != "none")
    if shape != needed:
        raise DistlbpError(
            f"These are the crops of a faces store, which are {needed}, but now they are {shape}. "
            "Keep their size, or drop `digest`, landmarks and boxes to ingest them as new pictures."
        )
    return crop_attrs
