"""Ingest: decode each image once, align it, and store the crop with its metadata."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_seed
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import compute_blocks
from distlbp.stages.copies import (
    Crops,
    crops_of,
    open_with_originals,
    read_thumbnails,
    thumbnails,
    with_originals,
)
from distlbp.stages.detection import chosen_detector
from distlbp.stages.photos import Preparation, check_failures, require_a_face
from distlbp.stages.pictures import BLOCK_PICTURES, Pictures, map_rows, row_groups
from distlbp.stages.pictures import Source as Source
from distlbp.stages.reading import digest_pictures, read_picture
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index, Layout, even_chunk
from distlbp.stores.faces import source_places
from distlbp.stores.samples import Samples, is_selection, open_store, sample_dataset
from distlbp.stores.store import Store, is_store


def ingest(
    source: Source,
    faces: PathLike,
    *,
    pattern: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    skip_unreadable: bool = False,
    noise: float = 0.0,
    seed: int = 0,
    chunk_faces: int = BLOCK_PICTURES,
) -> xr.Dataset:
    """Decode and align images into a faces store.

    Parameters
    ----------
    source : a folder with one subfolder for each subject; a CSV manifest, or a DataFrame with its
        columns; a DataArray (sample, y, x) with those columns as coordinates, or a Dataset or Zarr
        group that holds one as `image`. The crops of a faces store are not aligned again.
    faces : where to write the store
    pattern : takes columns from a folder's paths, as in ``'{subject}/{session}/*'``
    detect : find each photo's face and landmarks, whatever landmarks the source gives. A photo
        without a face is treated as `skip_unreadable` treats an unreadable one.
    detector : a file of YuNet's weights to detect with, instead of the model hub's
    skip_unreadable : go on without images that cannot be used. They keep their rows, with a
        blank crop and the reason in `failure`, and no later stage sees them.
    noise, seed : add Gaussian noise with this deviation, in grey levels, to each crop
    chunk_faces : the most faces in a chunk, which is one task's work

    Returns
    -------
    The store: uint8 `image` (sample, y, x), with the table's columns as coordinates. `original`
    is the `digest` of the one image that stands for all its resized or recompressed copies.

    Examples
    --------
    >>> pixels = np.random.default_rng(0).random((2, 40, 30))
    >>> stack = xr.DataArray(pixels, {"subject": ("sample", [7, 8])}, ("sample", "y", "x"))
    >>> distlbp.ingest(stack, tmp_path / "faces.zarr")["image"].shape
    (2, 144, 112)
    """
    if not 0 <= noise <= 255:
        raise DistlbpError(f"Noise is a deviation in grey levels, from 0 to 255; got {noise}.")
    check_seed(seed)
    cropper = _Cropper.of(source, pattern, detect, detector, noise, seed)
    pictures, preparation = cropper.pictures, cropper.preparation
    count, shape, attrs = len(pictures.table), preparation.crop_shape, cropper.attrs
    chunks = (even_chunk(count, chunk_faces), *shape)
    layout = Layout(("sample", "y", "x"), (count, *shape), chunks, "uint8")
    inputs: list[Any] = [attrs, digests := _hash(pictures), cropper.places]
    if preparation.is_cropped:
        _check_not_read_from(Location.of(faces), source, pictures)
        inputs += [pictures.table.filter(["digest", "original"]), cropper.keeps_digests]

    with building(faces, "faces", fingerprint(*inputs), layout) as build:
        array, rows = build.writer.array, np.arange(count)
        groups = {unit: rows[array.layout.region(unit)[0]] for unit in array.layout.row_chunks()}
        small: dict[Index, Array] = {}
        if units := build.unfinished("ingest", list(groups)):
            prepared = cropper.prepared([groups[unit] for unit in units], np.array(digests, object))
            written = map_rows(
                "ingest", partial(_write, build.writer, preparation), prepared, units
            )
            small.update(zip(units, compute_blocks("ingest", written), strict=True))
        table = cropper.table(build.notes(list(groups)))
        check_failures(table, skip_unreadable)
        require_a_face(table)
        if earlier := build.finished():
            table["original"] = earlier.small["original"].to_numpy().tolist()
        else:
            # Noise would hide the copies, so they are looked for in crops made without it.
            crops: Crops = cropper.crops if noise else partial(crops_of, array, rows)
            resumed = {unit: group for unit, group in groups.items() if unit not in small}
            small.update(zip(resumed, read_thumbnails(crops, [*resumed.values()]), strict=True))
            table = with_originals(table, crops, np.concatenate([small[unit] for unit in groups]))
        return build.publish(sample_dataset(table, **attrs)).to_xarray()


def stored_faces(source: Source) -> Samples | None:
    """Every row, if the source is a faces store or a selection of one with unchanged pixels."""
    if isinstance(source, str | os.PathLike | Location):
        return open_with_originals(source) if is_store(Location.of(source)) else None
    if not isinstance(source, xr.Dataset) or "fingerprint" not in source.attrs:
        return None
    if "source" not in source.encoding or not is_store(Location.of(source.encoding["source"])):
        return None
    store = open_store(source, "faces")
    return open_with_originals(Samples.of(store, source)) if is_selection(source, store) else None


def inspect(
    source: Source, pattern: str | None, detect: bool, detector: PathLike | None
) -> tuple[pd.DataFrame, Crops]:
    """The table that `ingest` would store, and a way to its crops, without storing any."""
    cropper = _Cropper.of(source, pattern, detect, detector)
    prepared = cropper.prepared(row_groups(np.arange(len(cropper.places))))
    notes, small = zip(*compute_blocks("audit", map_rows("audit", _look, prepared)), strict=True)
    return with_originals(cropper.table(notes), cropper.crops, np.concatenate(small)), cropper.crops


def hash_files(files: list[str]) -> list[str]:
    return _hash(Pictures(pd.DataFrame(), np.array(files, object))) if files else []


@dataclass(frozen=True)
class _Cropper:
    """The lazy crops of a source. `keeps_digests` says that they are a store's, unchanged."""

    pictures: Pictures
    preparation: Preparation
    places: Array
    keeps_digests: bool

    @classmethod
    def of(
        cls,
        source: Source,
        pattern: str | None,
        detect: bool,
        detector: PathLike | None,
        noise: float = 0.0,
        seed: int = 0,
    ) -> "_Cropper":
        pictures = Pictures.of(source, pattern)
        table, cropped = pictures.table, pictures.crop_attrs
        if cropped and (detect or detector) and cropped["alignment"] != "detected":
            raise DistlbpError(
                "These faces were ingested without `detect`. Give the photos instead."
            )
        finder = None if cropped else chosen_detector(detect, detector)
        preparation = Preparation.of(table, finder, noise, seed)
        if not cropped:
            return cls(pictures, preparation, source_places(table), False)
        preparation = replace(preparation, alignment=cropped["alignment"], is_cropped=True)
        is_unchanged = isinstance(source, xr.Dataset) and stored_faces(source) is not None
        return cls(pictures, preparation, source_places(table), is_unchanged and not noise)

    @property
    def attrs(self) -> dict[str, Any]:
        ours, earlier = self.preparation.attrs, self.pictures.crop_attrs or {}
        return earlier | ours if self.preparation.noise else ours | earlier

    def prepared(self, groups: Sequence[Array], digests: Array | None = None) -> da.Array:
        """A block for each group of rows, with each row's crop and note."""
        blocks = self.pictures.blocks(groups)
        parts = np.split(np.concatenate(groups), np.cumsum(blocks.chunks[0])[:-1])
        places = [self.places[part] for part in parts]
        expected = [[None] * len(part) if digests is None else digests[part] for part in parts]
        prepared = map_rows("crop", partial(_crop, self.preparation), blocks, places, expected)
        # Regrouped only now, since pictures may be far larger than their crops.
        regrouped: da.Array = prepared.rechunk((tuple(map(len, groups)),))
        return regrouped

    def crops(self, groups: Sequence[Array]) -> da.Array:
        return map_rows("crop", _stacked, self.prepared(groups))

    def table(self, notes: Iterable[list[Any]]) -> pd.DataFrame:
        given = self.pictures.table
        table = self.preparation.with_findings(given, notes)
        if self.preparation.is_cropped:
            failure = given["failure"].where(given["failure"] != "", table["failure"])
            digest = (given if self.keeps_digests else table)["digest"].where(failure == "", "")
            return given.assign(
                failure=failure, digest=digest, grey_deviation=table["grey_deviation"]
            )
        if (table["path"] == "").all():
            table["path"] = _names(table)
        return table


def _names(table: pd.DataFrame) -> "pd.Series[str]":
    """Paths for a stack that has none, which stay the same in any order or selection."""
    positions = "sample-" + table.index.to_series().astype(str)
    names = (
        table["subject"] + "/" + table["digest"].str[:12].where(table["digest"] != "", positions)
    )
    repeats = names.groupby(names).cumcount()
    return names.where(repeats == 0, names + "-" + (repeats + 1).astype(str))


def _check_not_read_from(place: Location, source: Source, pictures: Pictures) -> None:
    origin = getattr(source, "encoding", {}).get("source")
    is_read = origin is not None and Location.of(origin).resolved() == place.resolved()
    with suppress(DistlbpError):
        is_read |= Store.open(place).dask_name in da.asarray(pictures.values).dask.layers
    if is_read:
        raise DistlbpError(f"These faces are read from {place}, so write them to another place.")


def _hash(pictures: Pictures) -> list[str]:
    blocks = pictures.blocks(row_groups(np.arange(len(pictures.values))))
    return [
        *chain(*compute_blocks("hash images", map_rows("hash images", digest_pictures, blocks)))
    ]


def _crop(preparation: Preparation, pictures: Array, places: Array, expected: Array) -> Array:
    contents = (content for content, _ in map(read_picture, pictures, expected))
    return np.fromiter(map(preparation.crop, contents, places), object)


def _stacked(prepared: Array) -> Array:
    return np.stack([crop for crop, _ in prepared])


def _look(prepared: Array) -> tuple[list[Any], Array]:
    return [note for _, note in prepared], thumbnails(_stacked(prepared))


def _write(writer: ChunkWriter, preparation: Preparation, prepared: Array, unit: Index) -> Array:
    """Store a chunk, and return its thumbnails without noise."""
    notes, small = _look(prepared)
    writer.write_one(unit, np.stack([preparation.with_noise(*each) for each in prepared]), notes)
    return small
