"""The results of a search: its probes, their hits, and both as JSON, a table or CSV."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.faces import BOX_COLUMNS
from distlbp.formats.cells import csv_text
from distlbp.gallery.shards import metadata_columns
from distlbp.images.quality_range import Columns, QualityRange
from distlbp.stores.coordinates import with_integers

_COLUMNS = ["probe", "identity", "rank", "subject", "path", "score", "failure"]
_DETECTION_COLUMNS = ["faces", *BOX_COLUMNS]


class Duplicate(NamedTuple):
    """Two subjects who are probably one person, and the best score between their images."""

    subjects: tuple[str, str]
    score: float


class _HitTuple(NamedTuple):
    subject: str
    path: str
    score: float


class Hit(_HitTuple):
    """A subject, with its enrolled image that scores highest. It unpacks as these three.

    Attributes
    ----------
    metadata : that image's own columns, and its `location`, without those that are blank
    """

    metadata: Mapping[str, Any] = MappingProxyType({})

    def to_json(self) -> dict[str, Any]:
        if not self.metadata:
            return self._asdict()
        values = {
            name: value.isoformat() if isinstance(value, datetime.date) else value
            for name, value in self.metadata.items()
        }
        return self._asdict() | {"metadata": values}


def listed_columns(table: pd.DataFrame) -> pa.RecordBatch:
    """What hits say of some entries: `subject`, `path`, and their metadata."""
    names = ["subject", "path", *table.columns.intersection(["location"]), *metadata_columns(table)]
    columns = {name: pa.array(with_integers(table[name]), from_pandas=True) for name in names}
    return pa.table(columns).combine_chunks().to_batches()[0]


def hits_of(entries: pa.RecordBatch, scores: Array) -> list[Hit]:
    """A hit for each row of `listed_columns`."""
    columns = entries.to_pydict()
    rows = zip(columns.pop("subject"), columns.pop("path"), scores.tolist(), strict=True)
    hits = [Hit(*row) for row in rows]
    for hit, *values in zip(hits, *columns.values(), strict=True) if columns else ():
        pairs = zip(columns, values, strict=True)
        hit.metadata = {name: value for name, value in pairs if value not in (None, "")}
    return hits


class _ProbeTuple(NamedTuple):
    path: str
    identity: str | None
    hits: list[Hit]
    failure: str


class Probe(_ProbeTuple):
    """The result for one image. It unpacks as `path`, `identity`, `hits` and `failure`.

    Attributes
    ----------
    identity : None for "unknown"
    failure : why there are no hits, or ""
    reason : why a probe with hits cannot have an identity, whatever its scores, or ""
    box : x, y, width and height of a detected face
    faces : for a detected face, how many were found in its photo
    """

    reason: str = ""
    box: list[float] | None = None
    faces: int | None = None


def probes_of(
    columns: Columns, ranked: list[list[Hit]], threshold: float | None, quality: QualityRange | None
) -> list[Probe]:
    """A probe for each row. `ranked` has the hits of the rows without a failure.

    A face outside `quality` gets no identity: a stranger as poor as an entry would get its name.
    """
    paths = list(columns["path"])
    faults = [""] * len(paths) if quality is None else quality.reasons(columns)
    remaining = iter(ranked)
    probes = []
    for path, failure, fault in zip(paths, columns["failure"], faults, strict=True):
        hits = [] if failure else next(remaining)
        is_close = threshold is not None and bool(hits) and hits[0].score >= threshold
        probe = Probe(path, hits[0].subject if is_close and not fault else None, hits, failure)
        if fault and hits:
            probe.reason = f"the face is {fault}, unlike those that the threshold holds for"
        probes.append(probe)
    if "found_faces" in columns:
        boxes = np.column_stack([columns[name] for name in BOX_COLUMNS]).round(1).tolist()
        for probe, box, faces in zip(probes, boxes, columns["found_faces"], strict=True):
            if not probe.failure:
                probe.box = box
                probe.faces = int(faces)
    return probes


@dataclass(frozen=True, repr=False)
class Search:
    """The results of a search.

    Attributes
    ----------
    probes : in the source's order
    threshold : the least score that gives an identity; None if there could be no calibration
    note : where the threshold comes from, or why there is none
    duplicates : the pairs of subjects that the calibration found to be probably one person
    fpir : the rate that was asked for; None if the threshold was given
    method, model : the name of the gallery's method, and its model's identity
    version : the gallery's, which every change replaces
    """

    probes: list[Probe]
    threshold: float | None
    note: str
    duplicates: list[Duplicate] = field(default_factory=list)
    fpir: float | None = None
    method: str = ""
    model: str = ""
    version: str = field(default="", compare=False)

    def __repr__(self) -> str:
        named = sum(probe.identity is not None for probe in self.probes)
        return f"<Search of {len(self.probes):,} probes, {named:,} identified. {self.note}>"

    def to_json(self, *, details: bool = False) -> Any:
        """A list with one object for each probe, with its hits.

        With `details`, an object that has that list as `probes`, beside the other attributes.
        """
        objects = []
        for probe in self.probes:
            hits = [hit.to_json() for hit in probe.hits]
            found: dict[str, Any] = {"path": probe.path, "identity": probe.identity, "hits": hits}
            if probe.box:
                found |= {"box": probe.box, "faces": probe.faces}
            if probe.failure:
                found["failure"] = probe.failure
            if probe.reason:
                found["reason"] = probe.reason
            objects.append(found)
        if not details:
            return objects
        duplicates = [{"subjects": list(two), "score": score} for two, score in self.duplicates]
        return vars(self) | {"probes": objects, "duplicates": duplicates}

    def to_table(self) -> pd.DataFrame:
        """One row for each hit, and one for each probe that has none."""
        header, *rows = self._rows()
        counts = {name: "Int64" for name in ("rank", "faces") if name in header}
        return pd.DataFrame(rows, columns=header).astype(counts)

    def to_csv(self) -> str:
        """`to_table` as text that is safe to open in a spreadsheet."""
        return csv_text(self._rows())

    def _rows(self) -> list[list[Any]]:
        """The header, and then the rows of `to_table`."""
        detected = _DETECTION_COLUMNS if any(probe.box for probe in self.probes) else []
        reasons = ["reason"] if any(probe.reason for probe in self.probes) else []
        hits = (hit for probe in self.probes for hit in probe.hits)
        metadata = sorted({name for hit in hits for name in hit.metadata})
        taken = {*_COLUMNS, *_DETECTION_COLUMNS, "reason"}
        titles = [f"entry_{name}" if name in taken else name for name in metadata]
        rows: list[list[Any]] = [_COLUMNS + detected + reasons + titles]
        for probe in self.probes:
            face = [probe.faces, *probe.box] if probe.box else [None] * len(detected)
            outcome = [probe.failure, *face, *(probe.reason for _ in reasons)]
            if not probe.hits:
                rows.append([probe.path, None, *[None] * 4, *outcome, *[None] * len(metadata)])
            for rank, hit in enumerate(probe.hits, 1):
                values = [hit.metadata.get(name) for name in metadata]
                rows.append([probe.path, probe.identity, rank, *hit, *outcome, *values])
        return rows
