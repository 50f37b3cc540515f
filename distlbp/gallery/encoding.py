"""Turns the photos, faces or features that are enrolled or searched for into rows of features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.formats.columns import standard_names
from distlbp.formats.rules import Rule
from distlbp.formats.sources import read_source
from distlbp.gallery.state import State
from distlbp.images.alignment import FEW_PHOTOS, Aligner, alignment_of, check_failures, every_face
from distlbp.images.detection import NO_FACE, Detector
from distlbp.images.pictures import BLOCK_PICTURES, Pictures, Source, hash_files, is_zarr_group
from distlbp.locations import Location
from distlbp.runtime.progress import hide_progress, report
from distlbp.runtime.tasks import consume_blocks, thread_count
from distlbp.stages.arguments import PhotoOptions
from distlbp.stages.embeddings import as_features
from distlbp.stages.encode import encode_faces, encode_in_memory
from distlbp.stages.ingest import as_faces, load_faces
from distlbp.stages.model import Model
from distlbp.stores.chunks import ChunkedArray, Index, Layout
from distlbp.stores.claims import LockToken
from distlbp.stores.features import in_form_of, row_digests
from distlbp.stores.read import is_store, stored_kind
from distlbp.stores.rows import Origin, origin_of, values_fingerprint
from distlbp.stores.samples import (
    content_fingerprint,
    count_samples,
    failed_samples,
    read_rows,
    select,
    source_boxes,
    source_landmarks,
    table_of,
)

#: How many photos an enrolment holds in memory at a time, as crops of about 16 kB.
_ENROLMENT_BATCH = 8192


@dataclass(frozen=True)
class GalleryInput:
    """Some images to enrol or to search for.

    Attributes
    ----------
    table : a row for each. Photos have a `location`, and get `digest` and `failure` when read.
    dataset : the faces or features, lazy or stored, with a sample for each row; None for photos
    model, detector : what encodes faces and finds them in photos. `for_gallery` sets them.
    one_face : a photo with several comparable faces cannot be used
    """

    table: pd.DataFrame
    dataset: xr.Dataset | None = None
    model: Model | None = None
    detector: Detector | None = None
    one_face: bool = False

    @classmethod
    def open(
        cls,
        source: Source,
        options: PhotoOptions,
        skip_unreadable: bool,
        *,
        pattern: str | None = None,
        where: str | None = None,
        labelled: bool = False,
    ) -> Self:
        """List a source's images that satisfy `where`. If `labelled`, photos need a subject."""
        dataset = _as_dataset(source, options, skip_unreadable)
        if dataset is None:
            opened = cls(_list_photos(source, pattern, labelled))
        elif pattern is not None:
            raise DistlbpError("`pattern` describes a folder, but the source is faces or features.")
        elif "feature" in dataset:
            opened = cls(_features_table(dataset), dataset)
        else:
            opened = cls(table_of(dataset), dataset)
        if where is not None:
            opened = opened._select(np.flatnonzero(Rule.parse(where).select(opened.table)))
        if opened.table.empty:
            raise DistlbpError("The source has no image" + (f" with {where}." if where else "."))
        return opened

    @property
    def features(self) -> xr.Dataset | None:
        """The dataset, if the images have been encoded already."""
        return self.dataset if self.dataset is not None and "feature" in self.dataset else None

    def for_gallery(self, state: State, model: Model | None, options: PhotoOptions) -> Self:
        """The same images, ready to give rows like the gallery's. Refuses any that cannot."""
        if self.features is not None:
            return replace(self, dataset=_like_gallery(self.features, state))
        if model is None:
            raise DistlbpError(
                "This gallery holds imported embeddings, so it takes no images. "
                "Import theirs with `distlbp import`, and give the features store."
            )
        if self.dataset is None:
            detector = options.detector_for(model, self.table, state.detector)
            return replace(self, model=model, detector=detector)
        if not options.assume_aligned:
            model.check_alignment(self.dataset.attrs["alignment"])
        return replace(self, model=model)

    def every_face(self) -> Self:
        """A row for each face in the photos, and not only for the main one."""
        if self.dataset is not None:
            raise DistlbpError("`all_faces` takes photos. A store holds one face on each row.")
        return replace(self, table=every_face(self.table, self.detector))

    def fingerprint(self) -> str:
        """Covers the images' subjects, and all that decides their features under one model."""
        table = self.table
        content: list[Any]
        if self.dataset is None:
            attrs = Aligner(alignment_of(table, self.detector), self.detector).attrs
            files = hash_files(table["location"].tolist())
            content = [attrs, files, source_landmarks(table), source_boxes(table)]
        elif self.features is None:
            content = [content_fingerprint(self.dataset)]
        else:
            content = [values_fingerprint(self.features["feature"])]
        return fingerprint(content, table["subject"])

    def in_batches(
        self, stage: str, size: int, skip_unreadable: bool
    ) -> Iterator[tuple[pd.DataFrame, Array]]:
        """Each batch's table, with `digest` and `failure`, and the features of its usable rows."""
        for table, features in self._encode_batches(stage, size, skip_unreadable):
            with hide_progress():
                rows = np.empty((0, 0)) if features is None else read_rows(features, "feature")
            yield table, rows

    def on_disk(
        self, staging: Location, token: LockToken, skip_unreadable: bool
    ) -> tuple[pd.DataFrame, Origin | None]:
        """The table, with `digest` and `failure`, and the usable rows' features, if there are any.

        Tasks can read those from a store, or else from `staging`, where they are written.
        """
        size = _ENROLMENT_BATCH if self.dataset is None else len(self.table)
        tables = []
        staged: Origin | None = None
        for table, features in self._encode_batches("enroll images", size, skip_unreadable):
            tables.append(table)
            if features is None:
                continue
            origin = origin_of(features["feature"])
            if origin.reader is None:
                staged = _append_staged(staged, origin, staging, token)
            else:
                staged = origin  # Stored features come in one batch.
        return pd.concat(tables, ignore_index=True), staged

    def failed_earlier(self) -> pd.DataFrame:
        """The images that features lack, since an earlier stage could not use them."""
        return failed_samples(xr.Dataset() if self.features is None else self.features)

    def _select(self, positions: Array) -> Self:
        if len(positions) == len(self.table):
            return self
        dataset = None if self.dataset is None else select(self.dataset, positions)
        table = self.table.iloc[positions].reset_index(drop=True)
        return replace(self, table=table, dataset=dataset)

    def _encode_batches(
        self, stage: str, size: int, skip_unreadable: bool
    ) -> Iterator[tuple[pd.DataFrame, xr.Dataset | None]]:
        """Each batch's table, and the features of its usable rows, which may be lazy, or None."""
        count = len(self.table)
        outcomes = []
        for start in range(0, count, size):
            report(stage, start, count)
            batch = self._select(np.arange(start, min(start + size, count)))
            if batch.dataset is None:
                batch = batch._read_photos()
                outcomes.append(batch.table)
                is_readable = batch.table["failure"].isin(["", NO_FACE])
                if not (skip_unreadable or is_readable.all()):
                    break  # The check below raises.
            yield batch.table, batch._encode()
        if any((table["failure"] != "").any() for table in outcomes):
            check_failures(pd.concat(outcomes), skip_unreadable)
        report(stage, count, count)

    def _read_photos(self) -> Self:
        with hide_progress():
            faces = load_faces(self.table, detector=self.detector, one_face=self.one_face)
        return replace(self, table=table_of(faces), dataset=faces)

    def _encode(self) -> xr.Dataset | None:
        """The features of the usable rows, or None if there are none."""
        usable = self._select(np.flatnonzero(self.table["failure"] == "")).dataset
        assert usable is not None
        count = count_samples(usable)
        if not count:
            return None
        if self.model is None:
            return usable
        if count <= FEW_PHOTOS:
            return encode_in_memory(self.model, usable)
        chunk_rows = min(BLOCK_PICTURES, math.ceil(count / thread_count()))
        return encode_faces(self.model, usable, chunk_rows=chunk_rows)


def _as_dataset(source: Source, options: PhotoOptions, skip_unreadable: bool) -> xr.Dataset | None:
    """The source as faces or features, or None if it is image files."""
    if isinstance(source, pd.DataFrame):
        return None
    if isinstance(source, xr.DataArray):
        is_features = source.name == "feature" or source.ndim == 2
    elif isinstance(source, xr.Dataset):
        is_features = "feature" in source
    else:
        location = Location.of(source)
        if not (is_store(location) or is_zarr_group(location)):
            return None
        kind = stored_kind(location)
        if kind not in (None, "faces", "features"):
            raise DistlbpError(f"Expected faces or features, but {location} holds {kind}.")
        is_features = kind == "features"
    if is_features:
        return as_features(source)
    return as_faces(
        source,
        detect=bool(options.detect),
        detector=options.detector,
        skip_unreadable=bool(skip_unreadable),
    )


def _features_table(features: xr.Dataset) -> pd.DataFrame:
    """The features' metadata, with the columns that a user's own array may lack."""
    table = table_of(features).assign(failure="")
    if "digest" in table:
        return table
    for name in ("path", "subject"):
        table[name] = table[name].fillna("").astype(str) if name in table else ""
    rows = origin_of(features["feature"]).lazy()
    blocks = consume_blocks("hash features", rows, _hash_rows, np.ndindex(rows.numblocks))
    values = [digest for block in blocks for digest in block]
    # As for an import, a row is known by its path and its values.
    return table.assign(digest=text_digests((table["path"] + values).tolist()))


def _hash_rows(_: Index, block: Array) -> list[str]:
    return row_digests(block)


def _list_photos(source: Source, pattern: str | None, labelled: bool) -> pd.DataFrame:
    if not isinstance(source, pd.DataFrame):
        assert not isinstance(source, xr.Dataset | xr.DataArray)
        return read_source(source, pattern=pattern, require_subject=labelled)
    if labelled or "subject" in standard_names([str(name) for name in source]):
        return Pictures.of(source, pattern).table
    # The reader insists on a subject.
    return Pictures.of(source.assign(subject="unknown"), pattern).table.assign(subject="")


def _like_gallery(features: xr.Dataset, state: State) -> xr.Dataset:
    """The features in the form of the gallery's. Refuses those of another model."""
    if features.attrs["model"] != state.identity and state.shards:
        # Imports of one name fit each other, whichever revision stored their rows.
        features = in_form_of(features, min(state.shards, key=len).store().to_dataset())
    if features.attrs["model"] != state.identity:
        raise DistlbpError(
            "These features come from another model than the gallery's. Encode with the "
            "gallery's model, or import embeddings with the same `name` and options."
        )
    return features


def _append_staged(staged: Origin | None, new: Origin, place: Location, token: LockToken) -> Origin:
    """Compute more features into the array at `place`, whose rows in use are those of `staged`.

    Each addition starts a new chunk, so that no chunk is written twice.
    """
    earlier_rows = np.empty(0, np.int64) if staged is None else staged.rows
    start = 0 if staged is None else staged.layout.shape[0]
    chunks = (new if staged is None else staged).layout.chunks
    blocks = new.lazy(chunks[0])
    shape = (start + blocks.numblocks[0] * chunks[0], chunks[1])
    array = ChunkedArray(place, Layout(new.layout.dims, shape, chunks, new.layout.dtype))
    write = partial(_write_chunk, array, start // chunks[0], token)
    consume_blocks("encode entries", blocks, write, np.ndindex(blocks.numblocks))
    return Origin(array, array.layout, np.r_[earlier_rows, start + np.arange(len(new.rows))])


def _write_chunk(
    array: ChunkedArray, first_chunk: int, token: LockToken, index: Index, block: Array
) -> None:
    missing = array.layout.chunks[0] - len(block)
    chunk = np.pad(block, [(0, missing), (0, 0)]) if missing else np.ascontiguousarray(block)
    token.confirm()
    array.write(array.layout.row_chunk(first_chunk + index[0]), chunk)
