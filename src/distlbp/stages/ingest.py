"""Ingest: decode each image once, align it, and store the crop with its metadata."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import crop_face, crop_shape
from distlbp.formats.images import MAX_IMAGE_BYTES, UnreadableImageError, decode_image
from distlbp.formats.sources import read_source
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import MOST_TASKS, batches, map_tasks
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index, Layout, even_chunk
from distlbp.stores.faces import INSPECTION_COLUMNS, source_landmarks
from distlbp.stores.fingerprints import digest, fingerprint
from distlbp.stores.samples import sample_dataset
from distlbp.stores.store import is_store

REVISION = 1
CHUNK_FACES = 256
#: Enlarging anything smaller gives a smooth patch that matches every other such patch.
LEAST_SIDE = 12
_LEAST_EYE_DISTANCE = 4


@dataclass(frozen=True)
class _Preparation:
    aligned: bool
    noise: float
    seed: int


@dataclass(frozen=True)
class _Chunk:
    index: Index
    files: list[str]
    file_digests: list[str]
    eyes: Array


def ingest(
    source: "PathLike | pd.DataFrame",
    faces: PathLike,
    *,
    pattern: str | None = None,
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
    skip_unreadable : go on without images that cannot be used. They keep their rows, with a
        blank crop and the reason in `failure`, and no later stage sees them.
    noise, seed : add Gaussian noise with this deviation, in grey levels, to each crop
    chunk_faces : the most faces in a chunk, which is one task's work

    Returns
    -------
    The store: uint8 `image` (sample, y, x), with the table's columns as coordinates.
    """
    if not 0 <= noise <= 255:
        raise DistlbpError(f"Noise is a deviation in grey levels, from 0 to 255; got {noise}.")
    table = source if isinstance(source, pd.DataFrame) else _read_images(source, pattern)
    files, eyes = table["location"].tolist(), source_landmarks(table)[:, :2]
    preparation = _Preparation("eye1_x" in table, noise, seed if noise else 0)
    attrs = {
        "revision": REVISION,
        "alignment": "eyes" if preparation.aligned else "none",
        "noise": {"deviation": float(noise), "seed": preparation.seed},
    }
    shape = crop_shape(preparation.aligned)
    chunks = (even_chunk(len(files), chunk_faces), *shape)
    layout = Layout(("sample", "y", "x"), (len(files), *shape), chunks, "uint8")
    file_digests = _digest_files(files)

    with building(faces, "faces", fingerprint(attrs, file_digests, eyes), layout) as build:
        layout = build.writer.array.layout
        units = [layout.row_chunk(position) for position in range(layout.grid[0])]
        work = [
            _Chunk(unit, files[rows], file_digests[rows], eyes[rows])
            for unit in build.unfinished("ingest", units)
            for rows in layout.region(unit)[:1]
        ]
        map_tasks("ingest", _ingest_chunks, batches(work), build.writer, preparation)
        table = _with_findings(table, build.notes(units))
        _check_failures(table, skip_unreadable)
        return build.publish(sample_dataset(table, **attrs)).to_xarray()


def inspect(source: PathLike, pattern: str | None = None) -> pd.DataFrame:
    """The table that `ingest` would store, without storing any face."""
    table = _read_images(source, pattern)
    preparation = _Preparation("eye1_x" in table, 0, 0)
    files = list(zip(table["location"], source_landmarks(table)[:, :2], strict=True))
    parts = map_tasks("audit", _inspect_files, _in_tasks(files), preparation)
    return _with_findings(table, parts)


def _read_images(source: PathLike, pattern: str | None) -> pd.DataFrame:
    if is_store(Location.of(source)):
        raise DistlbpError(f"{source} is a store already, not a folder of images or a manifest.")
    return read_source(source, pattern=pattern)


def _with_findings(table: pd.DataFrame, parts: Iterable[list[Any]]) -> pd.DataFrame:
    notes = [row for part in parts for row in part]
    found = pd.DataFrame(notes, columns=["digest", *INSPECTION_COLUMNS])
    return table.drop(columns="location").reset_index(drop=True).assign(**found)


def _in_tasks(items: Sequence[Any]) -> list[Sequence[Any]]:
    return batches(items, min(-(-len(items) // CHUNK_FACES), MOST_TASKS))


def _digest_files(files: list[str]) -> list[str]:
    """By content, since a replaced file may keep its size and its time."""
    parts = map_tasks("hash images", _digest_batch, _in_tasks(files))
    return [each for part in parts for each in part]


def _digest_batch(files: Sequence[str]) -> list[str]:
    digests = []
    for file in files:
        try:
            digests.append(digest(_read_image_file(file)))
        except UnreadableImageError as error:
            digests.append(str(error))
    return digests


def _read_image_file(file: str) -> bytes:
    try:
        location = Location(file)
        if location.size() > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"larger than {MAX_IMAGE_BYTES // 2**20} MiB")
        return location.read()
    except FileNotFoundError:
        raise UnreadableImageError("no such file") from None
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def _ingest_chunks(work: Sequence[_Chunk], writer: ChunkWriter, preparation: _Preparation) -> None:
    for chunk in work:
        prepared = [
            _prepare_file(partial(_read_unchanged, file, expected), eyes, preparation)
            for file, expected, eyes in zip(
                chunk.files, chunk.file_digests, chunk.eyes, strict=True
            )
        ]
        crops, notes = zip(*prepared, strict=True)
        writer.write_one(chunk.index, np.stack(crops), notes)


def _inspect_files(files: Sequence[tuple[str, Array]], preparation: _Preparation) -> list[Any]:
    return [_prepare_file(partial(_read_image_file, f), eyes, preparation)[1] for f, eyes in files]


def _prepare_file(
    read: Callable[[], bytes], eyes: Array, preparation: _Preparation
) -> tuple[Array, Any]:
    """The crop, and the image's digest followed by its `INSPECTION_COLUMNS`."""
    try:
        return _prepare(decode_image(read()), eyes if preparation.aligned else None, preparation)
    except UnreadableImageError as error:
        return np.zeros(crop_shape(preparation.aligned), np.uint8), ["", str(error), 0, 0, 0.0]


def _read_unchanged(file: str, expected: str) -> bytes:
    """A file that differs from its digest would be stored under the wrong fingerprint."""
    try:
        data = _read_image_file(file)
        if digest(data) == expected:
            return data
    except UnreadableImageError as error:
        if str(error) == expected:
            raise
    raise DistlbpError(f"{file} changed while it was being read. Run the same command again.")


def _prepare(image: Array, eyes: Array | None, preparation: _Preparation) -> tuple[Array, Any]:
    height, width = image.shape
    if min(height, width) < LEAST_SIDE:
        raise UnreadableImageError(
            f"only {width}×{height} pixels; a face needs {LEAST_SIDE} a side"
        )
    if eyes is not None:
        if not ((eyes >= -1) & (eyes <= [width, height])).all():
            raise UnreadableImageError(f"an eye lies outside the {width}×{height} image")
        if np.hypot(*(eyes[1] - eyes[0])) < _LEAST_EYE_DISTANCE:
            raise UnreadableImageError(f"the eyes are under {_LEAST_EYE_DISTANCE} pixels apart")
    # Pixels, not bytes: one picture saved in two lossless formats is the same image.
    content = digest(f"{height}x{width}".encode(), np.ascontiguousarray(image).data)
    crop = crop_face(image, eyes)
    note = [content, "", height, width, round(float(crop[::4, ::4].std()), 3)]
    if preparation.noise:
        rng = np.random.default_rng([preparation.seed, int(content, 16)])
        crop = np.rint(np.clip(rng.normal(crop, preparation.noise), 0, 255)).astype(np.uint8)
    return crop, note


def _check_failures(table: pd.DataFrame, skip_unreadable: bool) -> None:
    failed = table[table["failure"] != ""]
    if failed.empty:
        return
    listing = "".join("\n  " + failed["path"] + ": " + failed["failure"])
    summary = f"{len(failed):,} of {len(table):,} images cannot be used:{listing}"
    if len(failed) == len(table):
        raise DistlbpError(summary)
    if not skip_unreadable:
        raise DistlbpError(f"{summary}\nMend them, or pass --skip-unreadable to go on without.")
    log.info("%s\nGoing on without them.", summary)
