"""Ingest: decode each picture, align it, and give the crops with their metadata."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_seed
from distlbp.fingerprints import fingerprint
from distlbp.images.alignment import (
    Aligner,
    alignment_of,
    check_failures,
    require_a_face,
)
from distlbp.images.alignment import every_face as every_face
from distlbp.images.colour import STAGE as COLOUR_STAGE
from distlbp.images.colour import ColourCropper, crop_checksums, cut_in_colour, source_geometry
from distlbp.images.crops import (
    IDENTITY_COLUMNS,
    CroppedBlock,
    Cropper,
    CropSummary,
    complete_identity,
    crop_block,
    has_identity,
    with_hashes,
)
from distlbp.images.detection import Detector
from distlbp.images.pictures import BLOCK_PICTURES, Pictures
from distlbp.images.pictures import Source as Source
from distlbp.images.pictures import hash_files as hash_files
from distlbp.images.quality import has_quality, with_quality
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import batches, consume_blocks, light_task_count, map_tasks
from distlbp.stores.chunks import ChunkedArray, Index, Layout, checksum, even_chunk, read_json
from distlbp.stores.read import Store, is_store
from distlbp.stores.rows import Origin, lazy_variable, recorded_origin
from distlbp.stores.samples import (
    as_dataset,
    for_user,
    has_colour,
    require_colour,
    sample_dataset,
    source_places,
    stored_at,
    table_of,
    with_array,
    with_table,
)
from distlbp.stores.write import Build, ChunkWriter, building, check_disk, latest_plan
from distlbp.variables import COLOUR_CHECKSUM, COLOUR_IMAGE, FINDING_COLUMNS, IMAGE, QUALITY_COLUMNS

if TYPE_CHECKING:
    import dask.array as da

_STAGE = "ingest"
_DIMS = ("sample", "y", "x")


def ingest(
    source: Source,
    faces: PathLike | None = None,
    *,
    pattern: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    skip_unreadable: bool = False,
    colour: bool = False,
    noise: float = 0.0,
    seed: int = 0,
    chunk_faces: int = BLOCK_PICTURES,
) -> xr.Dataset:
    """Decode and align images, lazily or into a faces store.

    Parameters
    ----------
    source : a folder with one subfolder for each subject; a CSV manifest, or a DataFrame with its
        columns; a DataArray (sample, y, x) with those columns as coordinates, or a Dataset or Zarr
        group that holds one as `image`. Faces that were ingested before are not aligned again, and
        keep their identity even if their pixels were changed.
    faces : where to write the store. Without it nothing is written: the pictures are read once
        now, for the table, and again whenever `image` is computed.
    pattern : takes columns from a folder's paths, as in ``'{subject}/{session}/*'``
    detect : find each photo's face and landmarks, whatever landmarks the source gives. A photo
        without a face is treated as `skip_unreadable` treats an unreadable one.
    detector : a file of YuNet's weights to detect with, instead of the model hub's
    skip_unreadable : go on without images that cannot be used. They keep their rows, with a
        blank crop and the reason in `failure`, and no later stage scores them.
    colour : also keep each crop in RGB, as `colour_image`, for the methods that need colour
    noise, seed : add Gaussian noise with this deviation, in grey levels, to each crop
    chunk_faces : the most faces in a chunk, which is one task's work

    Returns
    -------
    uint8 `image` (sample, y, x), with the table's columns as coordinates. `original` is the
    `digest` of the one image that stands for all its resized or recompressed copies.

    Examples
    --------
    >>> pixels = np.random.default_rng(0).random((2, 40, 30))
    >>> stack = xr.DataArray(pixels, {"subject": ("sample", [7, 8])}, ("sample", "y", "x"))
    >>> lazy = distlbp.ingest(stack)
    >>> lazy["image"].shape
    (2, 144, 112)
    >>> lazy.equals(distlbp.ingest(stack, tmp_path / "faces.zarr"))
    True
    """
    options = _Options(pattern, detect, detector, skip_unreadable, colour, noise, seed, chunk_faces)
    if faces is None:
        return for_user(_ingest_lazily(source, options))
    return for_user(_ingest_into(faces, source, options).to_dataset())


def ingest_store(source: Source, faces: PathLike, **options: Any) -> Store:
    """`ingest` into a store, for callers within the package."""
    return _ingest_into(faces, source, _Options(**options))


def ingest_fingerprint(source: Source, **options: Any) -> str:
    """The fingerprint of the store that `ingest_store` would write. It hashes every picture."""
    checked = _Options(**options)
    cropper = _cropper(source, checked)
    digests = cropper.pictures.digests()
    return (ColourCropper(cropper) if checked.colour else cropper).fingerprint(digests)


def as_faces(source: Source, **options: Any) -> xr.Dataset:
    """The faces of any source, failed ones included. The options are those of `_Options`.

    A faces store, or faces that a stage gave, are taken as they are. Anything else is ingested
    lazily, and so are faces whose pixels were changed or are to get noise. With `colour`, faces
    that were ingested without it are refused.
    """
    checked = _Options(**options)
    faces = ingested_faces(source)
    if faces is not None and checked.colour:
        require_colour(faces)
    if faces is not None and not checked.noise:
        return faces
    return _ingest_lazily(source if faces is None else faces, checked)


def inspect_faces(source: Source, **options: Any) -> xr.Dataset:
    """As `as_faces`, but it neither refuses nor logs the pictures that cannot be used."""
    faces = ingested_faces(source)
    if faces is not None:
        return faces
    return _ingest_lazily(source, _Options(**options), checks_failures=False)


def ingested_faces(source: Source) -> xr.Dataset | None:
    """The source, if it is a faces store or faces whose pixels are just as ingest gave them."""
    if isinstance(source, str | os.PathLike | Location):
        if not is_store(Location.of(source)):
            return None
    elif not isinstance(source, xr.Dataset) or not _looks_ingested(source):
        return None
    faces = as_dataset(source, "faces")
    origin = recorded_origin(faces[IMAGE])
    if origin is None or (has_colour(faces) and recorded_origin(faces[COLOUR_IMAGE]) is None):
        return None
    table = table_of(faces)
    if has_identity(table):
        return with_quality(faces)
    is_noisy = faces.attrs["noise"]["deviation"] > 0
    table = complete_identity(table, partial(_lazy_crops, origin), is_noisy)
    return with_quality(with_table(faces, table))


def load_faces(
    photos: pd.DataFrame,
    *,
    detector: Detector | None = None,
    one_face: bool = False,
    colour: bool = False,
) -> xr.Dataset:
    """The faces of some photos, cropped by the calling thread and held in memory.

    Pictures that cannot be used keep their rows, with the reason in `failure`. Copies are not
    searched for, so `original` is each picture's own `digest`.

    Parameters
    ----------
    photos : a table with each photo's `location`, as `read_source` gives it
    detector : finds the faces. Without it they are aligned by the table's eyes, if it has any.
    one_face : a photo with several comparable faces fails, unless a box says who is meant
    colour : as for `ingest`
    """
    aligner = Aligner(alignment_of(photos, detector), detector, one_face=one_face)
    cropper = Cropper(Pictures(photos.reset_index(drop=True)), aligner)
    files = photos["location"]
    block = crop_block(aligner, files, source_places(photos))
    table = cropper.table([aligner.findings_table(block.findings)])
    table = with_hashes(table, CropSummary.of(block.crops)).assign(original=table["digest"])
    images: dict[str, Any] = {IMAGE: (_DIMS, block.crops)}
    if colour:
        in_colour = ColourCropper(cropper)
        geometry = source_geometry(table)
        rgb = cut_in_colour(aligner, files, geometry, table["digest"], block.source_digests)
        table = in_colour.with_checksums(table, crop_checksums(rgb))
        images[COLOUR_IMAGE] = in_colour.dims, rgb
    return sample_dataset(table, kind="faces", **cropper.attrs).assign(images)


@dataclass(frozen=True)
class _Options:
    """The options of `ingest`, checked, and two more for callers within the package.

    Attributes
    ----------
    require_subject : as for `read_source`
    hashes_colour : if false, lazy faces take each `COLOUR_CHECKSUM` from the photo and not from its
        colour crop. That spares a pass over the photos, but cannot show that a crop was changed,
        so such faces must not reach a user.
    """

    pattern: str | None = None
    detect: bool = False
    detector: PathLike | None = None
    skip_unreadable: bool = False
    colour: bool = False
    noise: float = 0.0
    seed: int = 0
    chunk_faces: int = BLOCK_PICTURES
    require_subject: bool = True
    hashes_colour: bool = True

    def __post_init__(self) -> None:
        flag = (bool | np.bool_, "True or False")
        needed: dict[str, tuple[Any, str]] = {
            "pattern": (str | None, "text"),
            "detect": flag,
            "detector": (str | os.PathLike | Location | None, "the path of a file"),
            "skip_unreadable": flag,
            "colour": flag,
            "noise": (Real, "a number"),
            "seed": (Integral, "a whole number"),
            "chunk_faces": (Integral, "a whole number"),
        }
        for name, (types, description) in needed.items():
            value = getattr(self, name)
            if not isinstance(value, types):
                raise DistlbpError(f"`{name}` must be {description}; got {value!r}.")
        if not 0 <= self.noise <= 255:
            raise DistlbpError(
                f"Noise is a deviation in grey levels, from 0 to 255; got {self.noise}."
            )
        check_seed(self.seed)
        if self.chunk_faces < 1:
            raise DistlbpError(f"`chunk_faces` must be at least 1; got {self.chunk_faces}.")


class _BlockReport(NamedTuple):
    """What a task of the first pass sends to the driver."""

    findings: pa.Table
    source_digests: list[str]
    summary: CropSummary


def _report(aligner: Aligner, _: Index, block: CroppedBlock) -> _BlockReport:
    findings = aligner.findings_table(block.findings)
    return _BlockReport(findings, block.source_digests, CropSummary.of(block.crops))


def _looks_ingested(dataset: xr.Dataset) -> bool:
    has_attrs = dataset.attrs.keys() >= {"revision", "alignment", "noise"}
    return has_attrs and all(name in dataset for name in (IMAGE, *FINDING_COLUMNS))


def _cropper(source: Source, options: _Options) -> Cropper:
    # An early store's rows first get the identity that they would have in any other stage.
    if isinstance(source, xr.Dataset) and "crop_checksum" not in source:
        faces = ingested_faces(source)
        source = source if faces is None else faces
    pictures = Pictures.of(source, options.pattern, require_subject=options.require_subject)
    cropper = Cropper.of(pictures, options.detect, options.detector, options.noise, options.seed)
    # This refuses metadata that no store can hold, before any picture is read.
    sample_dataset(pictures.table.select_dtypes("datetime"))
    return cropper


def _block_length(pictures: Pictures, most: int) -> int:
    return even_chunk(len(pictures), min(int(most), pictures.most_in_a_block))


def _lazy_crops(origin: Origin, rows: Array, block_rows: int) -> "da.Array":
    return origin.select(rows).lazy(block_rows)


def _check_failures(table: pd.DataFrame, cropper: Cropper, options: _Options) -> None:
    """Faces that failed in an earlier ingest were reported then."""
    checked = table
    if cropper.aligner.is_cropped:
        checked = table[cropper.pictures.table["failure"] == ""]
    check_failures(checked, options.skip_unreadable)
    require_a_face(table)


def _ingest_lazily(source: Source, options: _Options, checks_failures: bool = True) -> xr.Dataset:
    cropper = _cropper(source, options)
    in_colour = ColourCropper(cropper) if options.colour else None
    length = _block_length(cropper.pictures, options.chunk_faces)
    blocks = cropper.first_pass(_STAGE, length)
    report = partial(_report, cropper.aligner)
    reports = consume_blocks(_STAGE, blocks, report, np.ndindex(blocks.numblocks))
    table = cropper.table(each.findings for each in reports)
    if checks_failures:
        _check_failures(table, cropper, options)

    crops = cropper.crop_reader(table, with_noise=True)(np.arange(len(table)), length)
    summary = CropSummary.join([each.summary for each in reports])
    table = cropper.with_identity(table, summary, cropper.crop_reader(table, with_noise=False))
    digests = [digest for each in reports for digest in each.source_digests]
    faces = sample_dataset(table, kind="faces", **cropper.attrs)
    faces = with_quality(with_array(faces, IMAGE, _DIMS, crops, cropper.fingerprint(digests)))
    if in_colour is None:
        return faces

    rgb = in_colour.crops(table, digests, length)
    if options.hashes_colour or cropper.aligner.is_cropped:
        parts = consume_blocks(COLOUR_STAGE, rgb, _block_checksums, np.ndindex(rgb.numblocks))
        checksums = list(chain.from_iterable(parts))
    else:
        checksums = [checksum(digest.encode()) for digest in digests]
    table = in_colour.with_checksums(table_of(faces), checksums)
    colour_fingerprint = fingerprint(cropper.fingerprint(digests), table[COLOUR_CHECKSUM])
    return with_array(
        with_table(faces, table), COLOUR_IMAGE, in_colour.dims, rgb, colour_fingerprint
    )


def _block_checksums(_: Index, crops: Array) -> list[int]:
    return crop_checksums(crops)


def _ingest_into(path: PathLike, source: Source, options: _Options) -> Store:
    """The first pass writes each block's crops at once, so only colour reads a picture twice."""
    if not isinstance(path, str | os.PathLike | Location):
        raise DistlbpError(f"`faces` is the path of the store to write; got {type(path).__name__}.")
    _check_not_read_from(Location.of(path), source)
    cropper = _cropper(source, options)
    in_colour = ColourCropper(cropper) if options.colour else None
    store_fingerprint = (in_colour or cropper).fingerprint
    count = len(cropper.pictures)
    length = _block_length(cropper.pictures, options.chunk_faces)
    crop_shape = cropper.aligner.crop_shape
    layout = Layout(_DIMS, (count, *crop_shape), (length, *crop_shape), "uint8")

    # A first attempt knows its fingerprint only at the end, and goes by a provisional one until
    # then. A later attempt hashes the pictures first, to see which chunks it can keep.
    plan_fingerprint = fingerprint("unread", cropper.attrs, count)
    earlier_fingerprint = latest_plan(path).get("fingerprint")
    digests = None
    if earlier_fingerprint:
        with building(path, "faces", earlier_fingerprint, layout):  # Refuses a busy store early.
            digests = cropper.pictures.digests()
        if earlier_fingerprint != plan_fingerprint:
            plan_fingerprint = store_fingerprint(digests)

    with building(path, "faces", plan_fingerprint, layout) as build:
        kept, reports = _write_chunks(build, cropper, digests)
        findings = kept | {unit: report.findings for unit, report in reports.items()}
        table = cropper.table(findings[unit] for unit in sorted(findings))
        _check_failures(table, cropper, options)
        table = _with_stored_identity(build, cropper, table, None if kept else [*reports.values()])
        if not has_quality(table):  # The crops have noise, or an earlier version wrote them.
            crops = lazy_variable(Origin.of(build.writer.array, _DIMS))
            table = table_of(with_quality(sample_dataset(table).assign({IMAGE: crops})))
        if digests is None:
            digests = [digest for each in reports.values() for digest in each.source_digests]
        build = build.with_fingerprint(store_fingerprint(digests))
        colour_layout = None
        if in_colour is not None:
            colour_layout, checksums = _write_colour(build, in_colour, table, digests)
            table = in_colour.with_checksums(table, checksums)
        return build.publish(sample_dataset(table, **cropper.attrs), colour_layout)


def _write_colour(
    build: Build, in_colour: ColourCropper, table: pd.DataFrame, digests: list[str]
) -> tuple[Layout, list[int]]:
    """Write the unfinished chunks of the colour crops. Returns their layout and all checksums."""
    length = build.writer.array.layout.chunks[0]
    shape = in_colour.shape
    layout = Layout(in_colour.dims, (len(table), *shape), (length, *shape), "uint8")
    writer = replace(build.writer, array=ChunkedArray(build.folder / COLOUR_IMAGE, layout))
    units = layout.row_chunks()
    checksums: dict[Index, list[int]] = {}
    work = batches(units, light_task_count())
    for part in map_tasks(f"check {COLOUR_STAGE}", _kept_checksums, work, writer):
        checksums.update(part)

    unfinished = [unit for unit in units if unit not in checksums]
    if unfinished:
        check_disk(build.folder, len(unfinished) * length * layout.row_bytes, "faces")
        crops = in_colour.crops(table, digests, length)
        write = partial(_write_colour_chunk, writer)
        written = consume_blocks(COLOUR_STAGE, crops, write, unfinished)
        checksums.update(zip(unfinished, written, strict=True))
    return layout, [each for unit in units for each in checksums[unit]]


def _kept_checksums(units: Sequence[Index], writer: ChunkWriter) -> dict[Index, list[int]]:
    finished = filter(writer.is_finished, units)
    return {unit: read_json(writer.entry(unit))["notes"] for unit in finished}


def _write_colour_chunk(writer: ChunkWriter, unit: Index, crops: Array) -> list[int]:
    checksums = crop_checksums(crops)
    writer.write_one(unit, crops, checksums)
    return checksums


def _check_not_read_from(place: Location, source: Source) -> None:
    if not isinstance(source, xr.Dataset | xr.DataArray):
        return
    origin = stored_at(source)
    is_read = origin is not None and origin.resolved() == place.resolved()
    image = source.get(IMAGE) if isinstance(source, xr.Dataset) else source
    if image is not None and image.chunks is not None:
        with suppress(DistlbpError):
            is_read |= as_dataset(place, "faces")[IMAGE].data.name in image.data.dask.layers
    if is_read:
        raise DistlbpError(f"These faces are read from {place}, so write them to another place.")


def _write_chunks(
    build: Build, cropper: Cropper, digests: list[str] | None
) -> tuple[dict[Index, pa.Table], dict[Index, _BlockReport]]:
    """Returns the findings of the chunks that were kept, and the reports of those written."""
    writer = build.writer
    layout = writer.array.layout
    places = source_places(cropper.pictures.table)
    rows = {unit: layout.region(unit)[0] for unit in layout.row_chunks()}
    place_fingerprints = {unit: fingerprint(places[rows[unit]]) for unit in rows}

    kept: dict[Index, pa.Table] = {}
    if digests is not None:
        expected = [
            (unit, _chunk_fingerprint(cropper.attrs, digests[rows[unit]], place_fingerprints[unit]))
            for unit in rows
        ]
        work = batches(expected, light_task_count())
        for part in map_tasks(f"check {_STAGE}", _kept_findings, work, writer, cropper.aligner):
            kept.update(part)

    units = [unit for unit in rows if unit not in kept]
    if not units:
        return kept, {}
    blocks = cropper.first_pass(_STAGE, layout.chunks[0], digests)
    write = partial(_write_chunk, writer, cropper.aligner, cropper.attrs, place_fingerprints)
    reports = consume_blocks(_STAGE, blocks, write, [unit[:1] for unit in units])
    return kept, dict(zip(units, reports, strict=True))


def _chunk_fingerprint(attrs: dict[str, Any], digests: Sequence[str], places: str) -> str:
    """What a chunk is made from. Its task knows that before the store's fingerprint is known."""
    return fingerprint(attrs, digests, places)


def _kept_findings(
    expected: Sequence[tuple[Index, str]], writer: ChunkWriter, aligner: Aligner
) -> dict[Index, pa.Table]:
    """The recorded findings of those chunks that are intact and have the expected fingerprint."""
    return {
        unit: aligner.findings_table(read_json(writer.entry(unit))["notes"])
        for unit, chunk_fingerprint in expected
        if replace(writer, fingerprint=chunk_fingerprint).is_finished(unit)
    }


def _write_chunk(
    writer: ChunkWriter,
    aligner: Aligner,
    attrs: dict[str, Any],
    place_fingerprints: dict[Index, str],
    index: Index,
    block: CroppedBlock,
) -> _BlockReport:
    unit = writer.array.layout.row_chunk(index[0])
    report = _report(aligner, index, block)
    crops = aligner.add_noise(block.crops, report.findings["digest"].to_pylist())
    chunk_fingerprint = _chunk_fingerprint(attrs, block.source_digests, place_fingerprints[unit])
    replace(writer, fingerprint=chunk_fingerprint).write_one(unit, crops, block.findings)
    return report


def _with_stored_identity(
    build: Build, cropper: Cropper, table: pd.DataFrame, reports: list[_BlockReport] | None
) -> pd.DataFrame:
    """Add the identity columns. `reports` are those of all chunks, if all were just written."""
    earlier = build.finished() if reports is None else None
    if earlier is not None:
        earlier_table = table_of(earlier.small)
        if has_identity(earlier_table):
            kept = earlier_table.filter(["digest", *IDENTITY_COLUMNS, *QUALITY_COLUMNS])
            return table.assign(**{str(name): column for name, column in kept.items()})

    if cropper.aligner.noise:  # Noise would hide the copies.
        read_crops = cropper.crop_reader(table, with_noise=False)
    else:
        read_crops = partial(_lazy_crops, Origin.of(build.writer.array, _DIMS))
    if reports is None:
        summary = CropSummary.read(read_crops, len(table))
    else:
        summary = CropSummary.join([report.summary for report in reports])
    return cropper.with_identity(table, summary, read_crops)
