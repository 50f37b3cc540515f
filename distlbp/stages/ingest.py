"""Ingest: decode each image once, align it, and store the crop with its metadata."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_seed
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import batches, map_tasks, meanwhile, thread_count
from distlbp.stages.copies import open_with_originals, read_thumbnails, with_originals
from distlbp.stages.crops import Cropper, Crops, StoredCrops, stack_of
from distlbp.stages.photos import Preparation, check_failures, require_a_face
from distlbp.stages.pictures import BLOCK_PICTURES, Pictures, row_groups
from distlbp.stages.pictures import Source as Source
from distlbp.stages.thumbnails import thumbnails
from distlbp.stores.building import Build, ChunkWriter, building
from distlbp.stores.checked import read_json
from distlbp.stores.chunks import Index, Layout, even_chunk
from distlbp.stores.columns import coded_ahead
from distlbp.stores.plans import latest_plan, with_fingerprint
from distlbp.stores.samples import Samples, is_selection, open_store, sample_dataset
from distlbp.stores.shelf import Parcel, Shelf, shelf_in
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
    return ingest_store(
        source,
        faces,
        pattern=pattern,
        detect=detect,
        detector=detector,
        skip_unreadable=skip_unreadable,
        noise=noise,
        seed=seed,
        chunk_faces=chunk_faces,
    ).to_xarray()


def ingest_store(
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
) -> Store:
    """`ingest`, for callers that need no Dask array of the crops."""
    if not 0 <= noise <= 255:
        raise DistlbpError(f"Noise is a deviation in grey levels, from 0 to 255; got {noise}.")
    check_seed(seed)
    cropper = _cropper(source, pattern, detect, detector, noise, seed)
    if cropper.preparation.is_cropped:
        _check_not_read_from(Location.of(faces), source, cropper.pictures)
    count, shape = len(cropper.places), cropper.preparation.crop_shape
    chunks = (even_chunk(count, chunk_faces), *shape)
    layout = Layout(("sample", "y", "x"), (count, *shape), chunks, "uint8")

    # A first attempt reads each picture once, and so knows its fingerprint only at the end.
    stamp, digests = fingerprint("unread", cropper.attrs, count), None
    if earlier_stamp := latest_plan(faces).get("fingerprint"):
        with (
            building(faces, "faces", earlier_stamp, layout) as build,
            shelf_in(build.scratch) as shelf,
        ):
            digests = cropper.pictures.digests(shelf)
        stamp = stamp if earlier_stamp == stamp else cropper.fingerprint(digests)

    with building(faces, "faces", stamp, layout) as build:
        given = cropper.pictures.table.drop(columns="location", errors="ignore")
        with (
            shelf_in(build.scratch) as shelf,
            meanwhile(lambda: coded_ahead(sample_dataset(given))) as ahead,
        ):
            table, digests = _filled(build, shelf, cropper, digests, skip_unreadable)
        build = with_fingerprint(build, cropper.fingerprint(digests))
        return build.publish(sample_dataset(table, **cropper.attrs), ahead())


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
    cropper = _cropper(source, pattern, detect, detector)
    groups = row_groups(np.arange(len(cropper.places)))
    look = partial(_look, cropper.preparation)
    found = cropper.map_cuts("audit", look, groups, [Shelf()] * len(groups))
    table = cropper.table(each.findings for each in found)
    return with_originals(table, cropper, [each.thumbnails for each in found]), cropper


def hash_files(files: list[str]) -> list[str]:
    return Pictures(pd.DataFrame({"location": files})).digests()


def _cropper(
    source: Source,
    pattern: str | None,
    detect: bool,
    detector: PathLike | None,
    noise: float = 0.0,
    seed: int = 0,
) -> Cropper:
    cropper = Cropper.of(Pictures.of(source, pattern), detect, detector, noise, seed)
    if cropper.preparation.is_cropped and isinstance(source, xr.Dataset) and not noise:
        return replace(cropper, keeps_digests=stored_faces(source) is not None)
    return cropper


def _check_not_read_from(place: Location, source: Source, pictures: Pictures) -> None:
    origin = getattr(source, "encoding", {}).get("source")
    is_read = origin is not None and Location.of(origin).resolved() == place.resolved()
    assert pictures.stack is not None
    with suppress(DistlbpError):
        is_read |= Store.open(place).dask_name in pictures.stack.dask.layers
    if is_read:
        raise DistlbpError(f"These faces are read from {place}, so write them to another place.")


def _filled(
    build: Build, shelf: Shelf, cropper: Cropper, digests: list[str] | None, skip_unreadable: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Write the unfinished chunks. Returns the store's table, and each picture's digest."""
    writer, rows = build.writer, np.arange(len(cropper.places))
    layout = writer.array.layout
    groups = {unit: rows[layout.region(unit)[0]] for unit in layout.row_chunks()}
    findings = _finished_findings(writer, cropper, digests) if digests else {}
    resumed, units = list(findings), [unit for unit in groups if unit not in findings]
    write = partial(_write, writer, shelf, cropper.preparation, cropper.attrs)
    places = [(unit, fingerprint(cropper.places[groups[unit]])) for unit in units]
    found = cropper.map_cuts("ingest", write, [groups[u] for u in units], places, shelf, digests)
    findings.update(zip(units, (each.findings for each in found), strict=True))
    table = cropper.table(findings[unit] for unit in groups)
    check_failures(table, skip_unreadable)
    require_a_face(table)
    if digests and (earlier := build.finished()):
        return table.assign(original=earlier.small["original"].data.astype("str")), digests
    # Noise would hide the copies, so they are looked for in crops made without it.
    crops: Crops = cropper if cropper.preparation.noise else StoredCrops(writer.array, rows)
    small = dict(zip(units, (each.thumbnails for each in found), strict=True))
    read = read_thumbnails(crops, [groups[unit] for unit in resumed], shelf)
    small.update(zip(resumed, read, strict=True))
    table = with_originals(table, crops, [small[unit] for unit in groups], shelf)
    return table, digests or [*chain.from_iterable(each.digests for each in found)]


def _chunk_stamp(attrs: dict[str, Any], digests: Sequence[str], places: str) -> str:
    """What a chunk was made from, which its task knows before the whole store's is known."""
    return fingerprint(attrs, digests, places)


def _finished_findings(
    writer: ChunkWriter, cropper: Cropper, digests: list[str]
) -> dict[Index, pa.Table]:
    """The findings of the chunks that are intact, and were made from today's pictures."""
    layout, names, recorded = writer.array.layout, set(writer.record.names()), []
    for unit in layout.row_chunks():
        if writer.entry(unit).name in names:
            rows = layout.region(unit)[0]
            places = fingerprint(cropper.places[rows])
            recorded.append((unit, _chunk_stamp(cropper.attrs, digests[rows], places)))
    work, preparation = batches(recorded, 8 * thread_count()), cropper.preparation
    return dict(chain(*map_tasks("check ingest", _findings_among, work, writer, preparation)))


def _findings_among(
    recorded: Sequence[tuple[Index, str]], writer: ChunkWriter, preparation: Preparation
) -> list[tuple[Index, pa.Table]]:
    # Stores of the first release record each chunk with the fingerprint of the whole.
    return [
        (unit, preparation.findings(read_json(writer.entry(unit))["notes"]))
        for unit, stamp in recorded
        if replace(writer, fingerprint=stamp).is_finished(unit) or writer.is_finished(unit)
    ]


class _Found(NamedTuple):
    """What a task found out about its pictures. The thumbnails are without noise."""

    findings: pa.Table
    digests: list[str]
    thumbnails: Parcel


def _look(
    preparation: Preparation, shelf: Shelf, cuts: Array, crops: Array | None = None
) -> _Found:
    _, notes, digests = map(list, zip(*cuts, strict=True))
    small = thumbnails(stack_of(cuts) if crops is None else crops)
    return _Found(preparation.findings(notes), digests, shelf.put(small))


def _write(
    writer: ChunkWriter,
    shelf: Shelf,
    preparation: Preparation,
    attrs: dict[str, Any],
    chunk: tuple[Index, str],
    cuts: Array,
) -> _Found:
    (unit, places), crops = chunk, stack_of(cuts)
    found, notes = _look(preparation, shelf, cuts, crops), [note for _, note, _ in cuts]
    if preparation.noise:
        crops = np.stack(list(map(preparation.with_noise, crops, notes)))
    stamp = _chunk_stamp(attrs, found.digests, places)
    replace(writer, fingerprint=stamp).write_one(unit, crops, notes)
    return found
