"""The results of a search: its probes, their hits, and both as JSON, a table or CSV."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distlbp.faces import BOX_COLUMNS
from distlbp.formats.cells import csv_text
from distlbp.gallery.duplicates import Duplicate
from distlbp.stores.samples import source_boxes

_COLUMNS = ["probe", "identity", "rank", "subject", "path", "score", "failure"]


class Hit(NamedTuple):
    """A subject, with the enrolled image that scores highest."""

    subject: str
    path: str
    score: float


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
    box : x, y, width and height of a detected face
    faces : for a detected face, how many were found in its photo
    """

    box: list[float] | None = None
    faces: int | None = None


def probes_of(table: pd.DataFrame, ranked: list[list[Hit]], threshold: float | None) -> list[Probe]:
    """A probe for each row of the table. `ranked` has the hits of the rows without a failure."""
    probes = []
    remaining = iter(ranked)
    for path, failure in zip(table["path"], table["failure"], strict=True):
        hits = [] if failure else next(remaining)
        identity = None
        if threshold is not None and hits and hits[0].score >= threshold:
            identity = hits[0].subject
        probes.append(Probe(path, identity, hits, failure))
    if "found_faces" in table:
        boxes = np.round(source_boxes(table), 1).tolist()
        for probe, box, faces in zip(probes, boxes, table["found_faces"], strict=True):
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
    """

    probes: list[Probe]
    threshold: float | None
    note: str
    duplicates: list[Duplicate] = field(default_factory=list)

    def __repr__(self) -> str:
        named = sum(probe.identity is not None for probe in self.probes)
        return f"<Search of {len(self.probes):,} probes, {named:,} identified. {self.note}>"

    def to_json(self) -> list[dict[str, Any]]:
        """One object for each probe, with its hits."""
        objects = []
        for probe in self.probes:
            hits = [hit._asdict() for hit in probe.hits]
            found: dict[str, Any] = {"path": probe.path, "identity": probe.identity, "hits": hits}
            if probe.box:
                found |= {"box": probe.box, "faces": probe.faces}
            if probe.failure:
                found["failure"] = probe.failure
            objects.append(found)
        return objects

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
        detected = ["faces", *BOX_COLUMNS] if any(probe.box for probe in self.probes) else []
        rows: list[list[Any]] = [_COLUMNS + detected]
        for probe in self.probes:
            face = [probe.faces, *probe.box] if probe.box else [None] * len(detected)
            ranked: list[Any] = [(rank, *hit) for rank, hit in enumerate(probe.hits, 1)]
            for hit in ranked or [[None] * 4]:
                rows.append([probe.path, probe.identity, *hit, probe.failure, *face])
        return rows
