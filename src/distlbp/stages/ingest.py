"""Ingest: decode each image once, align it, and store the crop with its metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_seed
from distlbp.formats.sources import read_source
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import MOST_TASKS, batches, map_tasks
from distlbp.stages.copies import Crops, thumbnails, with_originals
from distlbp.stages.detection import Detector, chosen_detector
from distlbp.stages.photos import Preparation, check_failures, digest_files, require_a_face
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index, Layout, even_chunk
from distlbp.stores.fingerprints import fingerprint
from distlbp.stores.samples import sample_dataset
from distlbp.stores.store import is_store

CHUNK_FACES = 256


@dataclass(frozen=True)
class _Chunk:
    index: Index
    files: list[str]
    file_digests: list[str]
    places: Array


def ingest(
    source: "PathLike | pd.DataFrame",
    faces: PathLike,
    *,
    pattern: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    skip_unreadable: bool = False,
    noise: float = 0.0,
    seed: int = 0,
    chunk_faces: int = CHUNK_FACES,
) -> xr.Dataset:
    """Decode and align images into a faces store.

    Parameters
    ----------
    source : a folder with one subfolder for each subject, a CSV manifest, or a table from
        `read_source`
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
    """
    if not 0 <= noise <= 255:
        raise DistlbpError(f"Noise is a deviation in grey levels, from 0 to 255; got {noise}.")
    check_seed(seed)
    table = source if isinstance(source, pd.DataFrame) else _read_images(source, pattern)
    preparation = Preparation.of(table, chosen_detector(detect, detector), noise, seed)
    files, places = table["location"].tolist(), preparation.places(table)
    attrs, shape = preparation.attrs, preparation.crop_shape
    chunks = (even_chunk(len(files), chunk_faces), *shape)
    layout = Layout(("sample", "y", "x"), (len(files), *shape), chunks, "uint8")
    file_digests = hash_files(files)

    with building(faces, "faces", fingerprint(attrs, file_digests, places), layout) as build:
        layout = build.writer.array.layout
        units = layout.row_chunks()
        work = []
        for unit in build.unfinished("ingest", units):
            rows = layout.region(unit)[0]
            work.append(_Chunk(unit, files[rows], file_digests[rows], places[rows]))
        map_tasks("ingest", _ingest_chunks, batches(work), build.writer, preparation)
        table = preparation.with_findings(table, build.notes(units))
        check_failures(table, skip_unreadable)
        require_a_face(table)
        if earlier := build.finished():
            table["original"] = earlier.small["original"].to_numpy().tolist()
        elif noise:  # It would hide the copies, so they are looked for in crops made without it.
            clean = replace(preparation, noise=0)
            table = with_originals(table, partial(_crop_again, clean, files, places))
        else:
            table = with_originals(table, build.writer.array.take)
        return build.publish(sample_dataset(table, **attrs)).to_xarray()


def inspect(
    source: PathLike, pattern: str | None = None, detector: Detector | None = None
) -> tuple[pd.DataFrame, Crops]:
    """The table that `ingest` would store, and a way to its crops, without storing any."""
    table = _read_images(source, pattern)
    preparation = Preparation.of(table, detector)
    files, places = table["location"].tolist(), preparation.places(table)
    work = _in_tasks(list(zip(files, places, strict=True)))
    notes, small = zip(*map_tasks("audit", _inspect_files, work, preparation), strict=True)
    crops = partial(_crop_again, preparation, files, places)
    table = preparation.with_findings(table, notes)
    return with_originals(table, crops, np.concatenate(small)), crops


def _read_images(source: PathLike, pattern: str | None) -> pd.DataFrame:
    if is_store(Location.of(source)):
        raise DistlbpError(f"{source} is a store already, not a folder of images or a manifest.")
    return read_source(source, pattern=pattern)


def _in_tasks(items: Sequence[Any]) -> list[Sequence[Any]]:
    return batches(items, min(-(-len(items) // CHUNK_FACES), MOST_TASKS))


def hash_files(files: list[str]) -> list[str]:
    parts = map_tasks("hash images", digest_files, _in_tasks(files))
    return [each for part in parts for each in part]


def _ingest_chunks(work: Sequence[_Chunk], writer: ChunkWriter, preparation: Preparation) -> None:
    for chunk in work:
        prepared = map(preparation.crop, chunk.files, chunk.places, chunk.file_digests)
        crops, notes = zip(*prepared, strict=True)
        writer.write_one(chunk.index, np.stack(crops), notes)


def _inspect_files(
    files: Sequence[tuple[str, Array]], preparation: Preparation
) -> tuple[list[Any], Array]:
    notes, small = [], []
    for file, place in files:
        crop, note = preparation.crop(file, place)
        notes.append(note)
        small.append(thumbnails(crop[None]))
    return notes, np.concatenate(small)


def _crop_again(preparation: Preparation, files: list[str], places: Array, rows: Array) -> Array:
    return np.stack([preparation.crop(files[row], places[row])[0] for row in rows])
