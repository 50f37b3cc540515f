"""Whatever is enrolled or searched for, as rows of features: photos, faces or features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.formats.rules import Rule
from distlbp.formats.sources import read_source
from distlbp.kernels.comparator import Comparator
from distlbp.locations import Location
from distlbp.runtime.progress import report, unreported
from distlbp.runtime.tasks import batches, map_tasks, thread_count
from distlbp.stages.detection import NO_FACE, Detector
from distlbp.stages.ingest import hash_files
from distlbp.stages.model import Model
from distlbp.stages.photos import Preparation, check_failures
from distlbp.stages.verify import Photos
from distlbp.stores.chunks import ChunkedArray, Layout, even_chunk
from distlbp.stores.claims import Permit
from distlbp.stores.faces import (
    content_fingerprint,
    landmarks_in_box,
    source_boxes,
    source_landmarks,
)
from distlbp.stores.features import stored_comparator
from distlbp.stores.fingerprints import fingerprint
from distlbp.stores.samples import Samples, Stored, open_store
from distlbp.stores.store import Store, is_store

_MOST_TASK_FACES = 256
#: So few are encoded sooner than a task could carry the model to a worker.
_FEW_FACES = 4


@dataclass(frozen=True)
class Source:
    """
    Attributes
    ----------
    table : one row for each image. Until photos are encoded they have a `location`, and neither
        a `digest` nor a `failure`.
    stored : the same rows of a faces or features store; None for photos
    comparator : that of a features store
    """

    table: pd.DataFrame
    stored: Samples | None = None
    comparator: Comparator | None = None

    @classmethod
    def open(
        cls, source: Stored, pattern: str | None, where: str | None, labelled: bool
    ) -> "Source":
        if isinstance(source, xr.Dataset):
            opened = cls._of_store(source, open_store(source, source.attrs.get("kind", "faces")))
        elif is_store(Location.of(source)):
            opened = cls._of_store(source, Store.open(source))
        else:
            opened = cls(read_source(source, pattern=pattern, require_subject=labelled))
        if opened.stored is not None and pattern is not None:
            raise DistlbpError(
                f"--pattern describes a folder, but {opened.stored.location} is a store."
            )
        if where is not None:
            opened = opened.take(np.flatnonzero(Rule.parse(where).select(opened.table)))
        if opened.table.empty:
            raise DistlbpError("The source has no image" + (f" with {where}." if where else "."))
        return opened

    @classmethod
    def _of_store(cls, source: Stored, store: Store) -> "Source":
        kind = store.attrs["kind"]
        if kind not in ("faces", "features"):
            raise DistlbpError(f"Expected faces or features, but {store.location} holds {kind}.")
        samples = Samples.selected(source, store)
        if kind == "faces":
            return cls(samples.table, samples)
        return cls(samples.table.assign(failure=""), samples, stored_comparator(store.small))

    def __len__(self) -> int:
        return len(self.table)

    def take(self, positions: Array) -> "Source":
        table = self.table.iloc[positions].reset_index(drop=True)
        stored = None if self.stored is None else self.stored.take(positions)
        return replace(self, table=table, stored=stored)

    def fingerprint(self) -> str:
        if self.stored is None:
            files = hash_files(self.table["location"].tolist())
            content = [files, source_landmarks(self.table), source_boxes(self.table)]
        elif self.comparator is None:
            content = [content_fingerprint(self.stored)]
        else:
            content = [self.stored.attrs["fingerprint"], self.stored.rows]
        return fingerprint(content, self.table["subject"])


@dataclass(frozen=True)
class Encoder:
    """Gives a source's features. Crops of photos exist only in a task's memory."""

    model: Model | None = None
    preparation: Preparation | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        identity: str,
        model: Model | None,
        photos: Photos,
        usual: Detector | None,
    ) -> "Encoder":
        """Refuses a source that does not fit a gallery with this model."""
        stored = source.stored
        if stored is not None and source.comparator is not None:
            if stored.attrs["model"] != identity:
                raise DistlbpError(
                    f"{stored.location} comes from another model than the gallery's. Encode with "
                    "the gallery's model, or import embeddings with the same --name and options."
                )
            return cls()
        if model is None:
            raise DistlbpError(
                "This gallery holds imported embeddings, so it takes no images. "
                "Import theirs with `distlbp import`, and give the features store."
            )
        if stored is None:
            return cls(model, photos.preparation(model, source.table, usual))
        if not photos.assume_aligned:
            model.check_alignment(stored.attrs["alignment"])
        return cls(model)

    def every_face(self, source: Source) -> Source:
        if self.preparation is None:
            raise DistlbpError("--all-faces takes photos. A store holds one face on each row.")
        return Source(self.preparation.every_face(source.table))

    def in_batches(
        self, stage: str, source: Source, size: int, skip_unreadable: bool
    ) -> Iterator[tuple[pd.DataFrame, Array]]:
        """Each batch's table, with `digest` and `failure`, and the features of its usable rows."""
        outcomes = []
        for number, batch in enumerate(_pieces(source, size)):
            report(stage, number * size, len(source))
            table, features = self._encode(batch)
            failures = table["failure"].to_numpy()
            if self.preparation:
                outcomes.append(table)
                if not skip_unreadable and not set(failures) <= {"", NO_FACE}:
                    break
            yield table, features[failures == ""]
        if any((table["failure"] != "").any() for table in outcomes):
            check_failures(pd.concat(outcomes), skip_unreadable)
        report(stage, len(source), len(source))

    def _encode(self, source: Source) -> tuple[pd.DataFrame, Array]:
        if self.model is None or len(source) <= _FEW_FACES:
            parts = [self.rows(source)]
        else:
            with unreported():
                pieces = _pieces(source, _task_faces(source))
                parts = map_tasks("encode probes", _encode, pieces, self)
        features, notes = zip(*parts, strict=True)
        return self._table(source, notes), np.concatenate(features)

    def stage(self, source: Source, place: Location, permit: Permit) -> Samples:
        """The features, which the workers leave at `place` unless they are stored already."""
        if self.model is None:
            assert source.stored is not None
            return replace(source.stored, table=source.table)
        example, chunk = self.rows(source.take(np.arange(1)))[0], _task_faces(source)
        length = example.shape[1]
        layout = Layout(
            ("sample", "element"), (len(source), length), (chunk, length), str(example.dtype)
        )
        array = ChunkedArray(place, layout)
        work = batches(list(enumerate(_pieces(source, chunk))))
        done = map_tasks(f"encode {self.model.method.name}", _stage, work, self, array, permit)
        return Samples(array, np.arange(len(source)), self._table(source, done), {})

    def _table(self, source: Source, notes: Sequence[list[Any]]) -> pd.DataFrame:
        table = source.table
        return self.preparation.with_findings(table, notes) if self.preparation else table

    def rows(self, source: Source) -> tuple[Array, list[Any]]:
        notes: list[Any] = []
        if source.stored is None:
            assert self.preparation is not None
            faces, notes = self.preparation.faces(source.table)
        elif self.model is None:
            return source.stored.array.take(source.stored.rows), notes
        else:
            images = source.stored.array.take(source.stored.rows)
            faces = FaceBlock(images, landmarks_in_box(source.stored))
        assert self.model is not None
        return self.model.encode(faces), notes


def _task_faces(source: Source) -> int:
    return even_chunk(len(source), min(_MOST_TASK_FACES, -(-len(source) // thread_count())))


def _pieces(source: Source, rows: int) -> list[Source]:
    if len(source) <= rows:
        return [source]
    starts = range(rows, len(source), rows)
    return [source.take(positions) for positions in np.split(np.arange(len(source)), starts)]


def _encode(piece: Source, encoder: Encoder) -> tuple[Array, list[Any]]:
    return encoder.rows(piece)


def _stage(
    work: Sequence[tuple[int, Source]], encoder: Encoder, array: ChunkedArray, permit: Permit
) -> list[Any]:
    every = []
    for position, piece in work:
        features, notes = encoder.rows(piece)
        permit.confirm()
        array.write(array.layout.row_chunk(position), features)
        every += notes
    return every
