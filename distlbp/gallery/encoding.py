"""Turns the photos, faces or features that are enrolled or searched for into rows of features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.formats.columns import standard_names
from distlbp.formats.rules import Rule
from distlbp.formats.sources import read_source
from distlbp.gallery.state import State
from distlbp.kernels.comparator import Comparator
from distlbp.locations import Location
from distlbp.runtime.progress import report, unreported
from distlbp.runtime.tasks import compute_blocks, task_name, thread_count
from distlbp.stages.detection import NO_FACE
from distlbp.stages.encode import Encoded, Encoder, Faces, PhotoOptions, pieces, table_of
from distlbp.stages.ingest import hash_files
from distlbp.stages.model import Model
from distlbp.stages.photos import Preparation, check_failures
from distlbp.stages.pictures import Pictures
from distlbp.stores.chunks import ChunkedArray, Index, even_chunk
from distlbp.stores.claims import Permit
from distlbp.stores.faces import content_fingerprint, source_boxes, source_landmarks
from distlbp.stores.features import Features, in_form_of, stored_comparator
from distlbp.stores.samples import Samples, Stored, open_store
from distlbp.stores.store import Store, is_store

Given: TypeAlias = "Stored | pd.DataFrame"

_MOST_TASK_FACES = 256
#: So few are encoded sooner than a task could carry the model to a worker.
_FEW_FACES = 4


@dataclass(frozen=True)
class GalleryInput:
    """
    Attributes
    ----------
    images : a table of photos, or the samples of a faces or features store
    comparator : that of a features store
    encoder : for photos and faces, once they are `fitted` to a gallery
    """

    images: Faces
    comparator: Comparator | None = None
    encoder: Encoder | None = None

    @classmethod
    def open(cls, given: Given, pattern: str | None, where: str | None, labelled: bool) -> Self:
        if isinstance(given, xr.Dataset | Store):
            opened = cls._of(given, open_store(given, given.attrs.get("kind", "faces")), pattern)
        elif isinstance(given, pd.DataFrame):
            opened = cls(_photos(given, pattern, labelled))
        elif is_store(Location.of(given)):
            opened = cls._of(given, Store.open(given), pattern)
        else:
            opened = cls(read_source(given, pattern=pattern, require_subject=labelled))
        if where is not None:
            opened = opened.take(Rule.parse(where).select(opened.table))
        if opened.table.empty:
            raise DistlbpError("The source has no image" + (f" with {where}." if where else "."))
        return opened

    @classmethod
    def _of(cls, given: Stored, store: Store, pattern: str | None) -> Self:
        kind = store.attrs["kind"]
        if kind not in ("faces", "features"):
            raise DistlbpError(f"Expected faces or features, but {store.location} holds {kind}.")
        if pattern is not None:
            raise DistlbpError(f"`pattern` describes a folder, but {store.location} is a store.")
        samples = Samples.selected(given, store)
        if kind == "faces":
            return cls(samples)
        return cls(samples, stored_comparator(store.small)).assign(failure="")

    @property
    def table(self) -> pd.DataFrame:
        """Until photos are encoded they have a `location`, and neither `digest` nor `failure`."""
        return table_of(self.images)

    @property
    def stored(self) -> Samples:
        assert isinstance(self.images, Samples)
        return self.images

    def take(self, is_chosen: Array) -> Self:
        if is_chosen.all():
            return self
        return replace(self, images=self.images.take(np.flatnonzero(is_chosen)))

    def assign(self, **columns: str) -> Self:
        if isinstance(self.images, pd.DataFrame):
            return replace(self, images=self.images.assign(**columns))
        return replace(self, images=replace(self.images, table=self.table.assign(**columns)))

    def for_gallery(
        self, state: State, model: Model | None, options: PhotoOptions
    ) -> "GalleryInput":
        """Ready to give rows like the gallery's. Refuses a source that cannot."""
        if self.comparator is None:
            if model is None:
                raise DistlbpError(
                    "This gallery holds imported embeddings, so it takes no images. "
                    "Import theirs with `distlbp import`, and give the features store."
                )
            return replace(self, encoder=options.encoder(model, self.images, state.detector))
        features = Features(self.stored, self.comparator)
        if self.stored.attrs["model"] != state.identity and state.shards:
            # Imports of one name fit each other, whichever revision stored their rows.
            features = in_form_of(features, Features.of(min(state.shards, key=len).store()))
        if features.samples.attrs["model"] != state.identity:
            raise DistlbpError(
                f"{self.stored.location} comes from another model than the gallery's. Encode with "
                "the gallery's model, or import embeddings with the same `name` and options."
            )
        return GalleryInput(features.samples, features.comparator)

    @property
    def preparation(self) -> Preparation | None:
        return self.encoder.preparation if self.encoder else None

    def fingerprint(self) -> str:
        table = self.table
        content: list[Any]
        if self.preparation:
            files = hash_files(table["location"].tolist())
            content = [self.preparation.attrs, files, source_landmarks(table), source_boxes(table)]
        elif self.encoder:
            content = [content_fingerprint(self.stored)]
        else:
            content = [self.stored.attrs["fingerprint"], self.stored.rows]
        return fingerprint(content, table["subject"])

    def every_face(self) -> Self:
        if self.preparation is None:
            raise DistlbpError("`all_faces` takes photos. A store holds one face on each row.")
        return replace(self, images=self.preparation.every_face(self.table))

    def in_batches(
        self, stage: str, size: int, skip_unreadable: bool
    ) -> Iterator[tuple[pd.DataFrame, Array]]:
        """Each batch's table, with `digest` and `failure`, and the features of its usable rows."""
        outcomes, count = [], len(self.images)
        for number, batch in enumerate(pieces(self.images, size)):
            report(stage, number * size, count)
            table, features = self._in_memory(batch)
            failures = table["failure"].to_numpy()
            if self.preparation:
                outcomes.append(table)
                if not skip_unreadable and not set(failures) <= {"", NO_FACE}:
                    break
            yield table, features[failures == ""]
        if any((table["failure"] != "").any() for table in outcomes):
            check_failures(pd.concat(outcomes), skip_unreadable)
        report(stage, count, count)

    def _in_memory(self, batch: Faces) -> tuple[pd.DataFrame, Array]:
        if self.encoder is None:
            assert isinstance(batch, Samples)
            return batch.table, batch.array.take(batch.rows)
        if len(batch) <= _FEW_FACES:
            parts = [self.encoder.block(batch)]
        else:
            with unreported():
                blocks = self.encoder.blocks("encode probes", batch, _task_faces(batch))
                parts = compute_blocks("encode probes", blocks)
        features, notes = zip(*parts, strict=True)
        return self.encoder.table(batch, notes), np.concatenate(features)

    def staged(self, place: Location, permit: Permit) -> Samples:
        """The features, which the workers leave at `place` unless they are stored already."""
        source, encoder = self.images, self.encoder
        if encoder is None:
            return self.stored
        array = ChunkedArray(place, encoder.layout(source, _task_faces(source)))
        blocks = encoder.blocks(encoder.stage, source, array.layout.chunks[0])
        name = task_name(encoder.stage)
        written = blocks.map_blocks(_write, array, permit, dtype=object, name=name)
        table = encoder.table(source, compute_blocks(encoder.stage, written))
        return Samples(array, np.arange(len(source)), table, {})


def _photos(frame: pd.DataFrame, pattern: str | None, labelled: bool) -> pd.DataFrame:
    if labelled or "subject" in standard_names([str(name) for name in frame]):
        return Pictures.of(frame, pattern).table
    return Pictures.of(frame.assign(subject="unknown"), pattern).table.assign(subject="")


def _task_faces(faces: Faces) -> int:
    return even_chunk(len(faces), min(_MOST_TASK_FACES, -(-len(faces) // thread_count())))


def _write(encoded: Encoded, array: ChunkedArray, permit: Permit, block_id: Index = ()) -> Any:
    features, notes = encoded
    permit.confirm()
    array.write(array.layout.row_chunk(block_id[0]), features)
    return notes
