"""Turns the photos, faces or features that are enrolled or searched for into rows of features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.formats.columns import plain_text, standard_names
from distlbp.formats.rules import Rule
from distlbp.formats.sources import read_frame
from distlbp.gallery.photos import BLANK, EncodedPhotos, PhotoEncoder, Staging, mark_blanks
from distlbp.gallery.shards import INTERNAL_COLUMN
from distlbp.gallery.state import SEEN, State
from distlbp.gallery.vectors import given_vectors, vector_features
from distlbp.images.alignment import FEW_PHOTOS, Aligner, alignment_of, check_failures, every_face
from distlbp.images.detection import NO_FACE, Detector
from distlbp.images.in_memory import InMemory, is_in_memory, photos_table
from distlbp.images.mesh import with_meshes_in_memory
from distlbp.images.pictures import BLOCK_PICTURES, Pictures, Source, hash_files, is_zarr_group
from distlbp.images.quality import has_quality
from distlbp.images.quality_range import Columns
from distlbp.locations import Location
from distlbp.runtime.progress import hide_progress, log, report
from distlbp.runtime.tasks import consume_blocks, light_task_count, thread_count
from distlbp.stages.arguments import PhotoOptions
from distlbp.stages.embeddings import as_features
from distlbp.stages.encode import encode_faces, encode_in_memory
from distlbp.stages.ingest import as_faces
from distlbp.stages.model import Model
from distlbp.stores.chunks import Index, even_chunk
from distlbp.stores.claims import LockToken
from distlbp.stores.features import in_form_of, row_digests
from distlbp.stores.read import is_store, stored_kind
from distlbp.stores.rows import Origin, origin_of, values_fingerprint
from distlbp.stores.samples import (
    content_fingerprint,
    count_samples,
    failed_samples,
    select,
    source_boxes,
    source_landmarks,
    table_of,
)
from distlbp.variables import HAS_MESH

#: Whatever can be enrolled or searched for.
GallerySource: TypeAlias = Source | InMemory
#: One name for all of a source's images, or one for each.
Subjects: TypeAlias = str | Sequence[Any] | Array | pd.Series
#: Further columns of a source: a row for each image, or in a mapping also one value for all.
Metadata: TypeAlias = pd.DataFrame | Mapping[str, Any]

#: An enrolment stops at an unreadable photo once it has read the batch of so many that holds it.
_ENROLMENT_BATCH = 8192
#: Failures that do not stop a command, since the file itself is sound.
_FACELESS = ("", NO_FACE, BLANK)
#: So many digits of its digest name an entry that has no path.
_NAME_DIGITS = 12


@dataclass(frozen=True)
class GalleryInput:
    """Some images to enrol or to search for.

    Attributes
    ----------
    table : a row for each. Photos have a `location`, and get `digest` and `failure` when read.
    dataset : the faces or features, lazy or stored, with a sample for each row; None for photos
    model, detector : what encodes faces and finds them in photos. `for_gallery` sets them.
    one_face : a photo with several comparable faces cannot be used
    has_own_paths : False if the paths of photos or vectors in memory are only their numbers
    """

    table: pd.DataFrame
    dataset: xr.Dataset | None = None
    model: Model | None = None
    detector: Detector | None = None
    one_face: bool = False
    has_own_paths: bool = True

    @classmethod
    def open(
        cls,
        source: GallerySource,
        state: State | None,
        model: Model | None,
        options: PhotoOptions,
        skip_unreadable: bool,
        *,
        pattern: str | None = None,
        labelled: bool = False,
    ) -> Self:
        """List a source's images for a gallery and a model. If `labelled`, they need a subject."""
        if is_in_memory(source):
            if pattern is not None:
                raise DistlbpError("`pattern` describes a folder, but the source is in memory.")
            return cls._of_memory(source, state, model)
        dataset = _as_dataset(source, options, skip_unreadable, bool(model and model.colour))
        if dataset is None:
            return cls(_list_photos(source, pattern, labelled))
        if pattern is not None:
            raise DistlbpError("`pattern` describes a folder, but the source is faces or features.")
        table = _features_table(dataset) if "feature" in dataset else table_of(dataset)
        if has_quality(table):
            mark_blanks(table)
        return cls(table, dataset)

    @classmethod
    def _of_memory(cls, source: Any, state: State | None, model: Model | None) -> Self:
        vectors = given_vectors(source, state, model)
        if vectors is None:
            return cls(photos_table(source), has_own_paths=False)
        if not len(vectors):
            raise DistlbpError("The source has no vector.")
        features = vector_features(vectors, state, model)
        table = _features_table(features).assign(path=vector_names(0, len(vectors)))
        return cls(model.mark_seen(table) if model else table, features, has_own_paths=False)

    @property
    def features(self) -> xr.Dataset | None:
        """The dataset, if the images have been encoded already."""
        return self.dataset if self.dataset is not None and "feature" in self.dataset else None

    def with_labels(self, subjects: Subjects | None, metadata: Metadata | None) -> Self:
        """The same images with these columns, which are read as those of a manifest are."""
        columns = {} if metadata is None else {str(name): each for name, each in metadata.items()}
        if subjects is not None and not isinstance(subjects, str):
            columns["subject"] = subjects
        if not columns:
            return self
        labels = _label_table(columns, len(self.table))
        table = self.table.assign(**{str(name): column for name, column in labels.items()})
        if "path" in labels and self.features is not None and not self.has_own_paths:
            table["digest"] = _vector_digests(table["path"], self.features)
        return replace(self, table=table, has_own_paths=self.has_own_paths or "path" in labels)

    def with_subject(self, subject: str | None) -> Self:
        """The same images with a subject for every one: its own, or else this one."""
        name = plain_subject(subject or "")
        if not name:
            unnamed = self.table["path"][self.table["subject"] == ""].tolist()
            if unnamed:
                raise DistlbpError(
                    f"Enrolment needs a subject for {some_of(unnamed)}. Pass `subject`."
                )
            return self
        others = sorted(set(self.table["subject"]) - {"", name})
        if others:
            raise DistlbpError(
                f"`subject` names who is in unlabelled images, but these have the subjects "
                f"{some_of(others)}. To enrol some of them, use `where`."
            )
        return replace(self, table=self.table.assign(subject=name))

    def where(self, rule: str | None) -> Self:
        """The images that satisfy a rule, or all. There must be some."""
        chosen = self
        if rule is not None:
            chosen = self._select(np.flatnonzero(Rule.parse(rule).select(self.table)))
        if chosen.table.empty:
            raise DistlbpError("The source has no image" + (f" with {rule}." if rule else "."))
        return chosen

    def for_gallery(self, state: State, model: Model | None, options: PhotoOptions) -> Self:
        """The same images, ready to give rows like the gallery's. Refuses any that cannot."""
        if self.features is not None:
            return replace(self, dataset=_like_gallery(self.features, state))
        if model is None:
            raise DistlbpError(
                "This gallery holds imported embeddings, so it takes no images. "
                "Give their vectors, or import those with `distlbp import`."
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
        elif self.model is not None:
            content = [content_fingerprint(self.dataset, colour=self.model.colour)]
        else:
            content = [values_fingerprint(self.dataset["feature"])]
        return fingerprint(content, table["subject"])

    def in_batches(
        self, stage: str, size: int, skip_unreadable: bool
    ) -> Iterator[tuple[Columns, Array]]:
        """Each batch's columns, with `digest` and `failure`, and its usable rows' features."""
        nothing = np.empty((0, 0))
        if self.dataset is None:
            for photos, encoded in self._encode_photos(stage, size, skip_unreadable, None):
                labels = {name: photos[name].to_numpy() for name in ("path", "subject")}
                features = nothing if encoded.features is None else encoded.features
                yield encoded.table.assign(**labels), features
            return
        count = len(self.table)
        # Features need no Dataset of their own for each batch.
        stored = None if self.features is None else origin_of(self.features["feature"])
        for start in range(0, count, size):
            report(stage, start, count)
            with hide_progress():
                if stored is None:
                    batch = self._select(np.arange(start, min(start + size, count)))
                    table, origin = batch._encode_samples()
                else:
                    table = self.table[start : start + size]
                    origin = stored.select(start + np.flatnonzero(table["failure"] == ""))
                features = nothing if origin is None else origin.take(origin.rows)
            yield table, features
        report(stage, count, count)

    def on_disk(
        self, place: Location, token: LockToken, skip_unreadable: bool
    ) -> tuple[pd.DataFrame, Origin | None]:
        """The table, with `digest` and `failure`, and the usable rows' features, if there are any.

        Tasks can read those from a store, or else from `place`, where they are written.
        """
        if self.dataset is None:
            staging = Staging(place, token, _block_rows(len(self.table)))
            table, origin = self._stage_photos(staging, skip_unreadable)
        else:
            table, origin = self._encode_samples()
            _note_blanks(table["path"][table["failure"] == BLANK].tolist())
            if origin is not None and origin.reader is None:
                origin = _stage_rows(origin, Staging(place, token, origin.layout.chunks[0]))
        if not self.has_own_paths:
            # A number would name another image in the next enrolment.
            is_unnamed = (table["failure"] == "") & (table.get("location", "") == "")
            names = table["subject"] + "/" + table["digest"].str[:_NAME_DIGITS]
            table = table.assign(path=table["path"].mask(is_unnamed, names))
        return table, origin

    def failed_earlier(self) -> pd.DataFrame:
        """The images that features lack, since an earlier stage could not use them."""
        return failed_samples(xr.Dataset() if self.features is None else self.features)

    def _select(self, positions: Array) -> Self:
        if len(positions) == len(self.table):
            return self
        dataset = None if self.dataset is None else select(self.dataset, positions)
        table = self.table.iloc[positions].reset_index(drop=True)
        return replace(self, table=table, dataset=dataset)

    def _encode_photos(
        self, stage: str, size: int, skip_unreadable: bool, staging: Staging | None
    ) -> Iterator[tuple[pd.DataFrame, EncodedPhotos]]:
        """Each batch's rows of the table, and what became of them."""
        assert self.model is not None
        encoder = PhotoEncoder.of(self.model, self.detector, self.one_face, staging)
        count = len(self.table)
        failures: list[str] = []
        for start in range(0, count, size):
            report(stage, start, count)
            photos = self.table if count <= size else self.table[start : start + size]
            block_rows = _block_rows(len(photos)) if staging is None else staging.chunk_rows
            with hide_progress():
                encoded = encoder.encode_photos(photos, block_rows, start)
            found = encoded.table["failure"].tolist()
            failures += found
            if not (skip_unreadable or set(found).issubset(_FACELESS)):
                break  # The check below raises.
            yield photos, encoded
        if any(failures):
            outcomes = self.table[["path"]][: len(failures)].assign(failure=failures)
            is_blank = outcomes["failure"] == BLANK
            check_failures(
                outcomes.assign(failure=outcomes["failure"].mask(is_blank, "")), skip_unreadable
            )
            _note_blanks(outcomes["path"][is_blank].tolist())
        report(stage, count, count)

    def _stage_photos(
        self, staging: Staging, skip_unreadable: bool
    ) -> tuple[pd.DataFrame, Origin | None]:
        chunk_rows = staging.chunk_rows
        size = chunk_rows * max(1, _ENROLMENT_BATCH // chunk_rows)
        batches = [
            e for _, e in self._encode_photos("enroll images", size, skip_unreadable, staging)
        ]
        found = pd.concat([batch.table for batch in batches], ignore_index=True)
        files = [each if isinstance(each, str) else "" for each in self.table["location"].tolist()]
        table = pd.DataFrame(dict(self.table.items()) | dict(found.items()) | {"location": files})

        examples = [batch.features for batch in batches if batch.features is not None]
        if not examples:
            return table, None
        # Each block's usable rows lie at the start of its chunk.
        chunks = np.flatnonzero(found["failure"] == "") // chunk_rows
        rows = chunks * chunk_rows + np.arange(len(chunks)) - chunks.searchsorted(chunks)
        array = staging.array(int(chunks[-1]) + 1, examples[0])
        return table, Origin(array, array.layout, rows)

    def _encode_samples(self) -> tuple[pd.DataFrame, Origin | None]:
        """The table, and the usable rows' features, which may be lazy, or None without any."""
        table = self.table
        is_usable = (table["failure"] == "").to_numpy()
        usable = self._select(np.flatnonzero(is_usable)).dataset
        assert usable is not None
        count = count_samples(usable)
        if not count:
            return table, None
        if self.model is None:
            return table, origin_of(usable["feature"])
        mesher = self.model.mesher
        if mesher and "mesh" not in usable:
            usable = with_meshes_in_memory(usable, mesher)
            is_meshed = is_usable.copy()
            is_meshed[is_usable] = usable[HAS_MESH]
            table = table.assign(**{HAS_MESH: is_meshed})
        if count <= FEW_PHOTOS:
            features = encode_in_memory(self.model, usable)
        else:
            features = encode_faces(self.model, usable, chunk_rows=_block_rows(count))
        return table, origin_of(features["feature"])


def plain_subject(subject: str) -> str:
    """The name as it would be spelt when read from a manifest."""
    return plain_text(subject).strip()


def vector_names(start: int, stop: int) -> list[str]:
    """What a search calls the vectors at these positions of its source."""
    return [f"vector-{number}" for number in range(start, stop)]


def _block_rows(count: int) -> int:
    """How many of so many images a task encodes: evenly many, and some for every thread."""
    if count <= FEW_PHOTOS:
        return count
    return even_chunk(count, min(BLOCK_PICTURES, math.ceil(count / thread_count())))


def _note_blanks(paths: list[str]) -> None:
    if paths:
        log.info("These images are blank, and are left out: %s.", some_of(paths))


def _label_table(columns: dict[str, Any], count: int) -> pd.DataFrame:
    """A checked table with `count` rows. A column that is one value has it in every row."""
    lists = {}
    for name, values in columns.items():
        lists[name] = list(values) if pd.api.types.is_list_like(values) else [values] * count
        if len(lists[name]) != count:
            raise DistlbpError(
                f"The source has {count:,} images or vectors, but there are {len(lists[name]):,} "
                f"values of {name}. Give one for each, in their order."
            )
    missing = {"path", "subject"} - set(standard_names(list(columns)))
    has_subject = "subject" not in missing
    table = read_frame(pd.DataFrame(lists), has_files=False, require_subject=has_subject)
    return table.drop(columns=list(missing))


def _as_dataset(
    source: Any, options: PhotoOptions, skip_unreadable: bool, colour: bool
) -> xr.Dataset | None:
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
        colour=colour,
    )


def _features_table(features: xr.Dataset) -> pd.DataFrame:
    """The features' metadata, with the columns that a user's own array may lack."""
    table = table_of(features).reindex(range(count_samples(features))).assign(failure="")
    if "digest" in table:
        return table
    for name in ("path", "subject"):
        table[name] = table[name].fillna("").astype(str) if name in table else ""
    return table.assign(digest=_vector_digests(table["path"], features))


def _vector_digests(paths: "pd.Series[str]", features: xr.Dataset) -> list[str]:
    """As for an import, a row is known by its path and its values."""
    rows = origin_of(features["feature"]).lazy()
    indices = np.ndindex(rows.numblocks)
    blocks = consume_blocks("hash features", rows, _hash_rows, indices, light_task_count())
    values = [digest for block in blocks for digest in block]
    return text_digests((paths + values).tolist())


def _hash_rows(_: Index, block: Array) -> list[str]:
    return row_digests(block)


def _list_photos(source: Any, pattern: str | None, labelled: bool) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame) and SEEN in source and "digest" in source:
        source = _entries_as_photos(source)
    return Pictures.of(source, pattern, require_subject=labelled).table


def _entries_as_photos(entries: pd.DataFrame) -> pd.DataFrame:
    """A table from `Gallery.entries`, without what the enrolment itself found out.

    An entry that does not know where its photo lies is looked for by its path.
    """
    known = entries["location"].fillna("") if "location" in entries else [""] * len(entries)
    pairs = zip(known, entries["path"], strict=True)
    locations = [location or Location.of(path).url for location, path in pairs]
    given = [name for name in entries.columns if not INTERNAL_COLUMN.fullmatch(name)]
    return entries[given].assign(location=locations)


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


def _stage_rows(rows: Origin, staging: Staging) -> Origin:
    """Compute features that lie in no store into the staging area."""
    blocks = rows.lazy(staging.chunk_rows)
    write = partial(_stage_block, staging)
    consume_blocks("encode entries", blocks, write, np.ndindex(blocks.numblocks))
    array = staging.array(blocks.numblocks[0], np.empty((0, blocks.shape[1]), blocks.dtype))
    return Origin(array, array.layout, np.arange(len(rows.rows)))


def _stage_block(staging: Staging, index: Index, block: Array) -> None:
    staging.write(index[0], block)
