"""What a search gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distlbp.faces import BOX_COLUMNS
from distlbp.formats.spreadsheet import csv_text
from distlbp.stores.faces import source_boxes

_COLUMNS = ["probe", "identity", "rank", "subject", "path", "score", "failure"]


class Hit(NamedTuple):
    """A subject, with the enrolled image that scores highest."""

    subject: str
    path: str
    score: float


class _Outcome(NamedTuple):
    path: str
    identity: str | None
    hits: list[Hit]
    failure: str


class Probe(_Outcome):
    """Unpacks as `path`, `identity`, `hits` and `failure`.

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
    """`ranked` has the hits of the rows without a failure."""
    probes, remaining = [], iter(ranked)
    for path, failure in zip(table["path"], table["failure"], strict=True):
        hits = [] if failure else next(remaining)
        is_close = threshold is not None and hits and hits[0].score >= threshold
        probes.append(Probe(path, hits[0].subject if is_close else None, hits, failure))
    if "found_faces" in table:
        boxes = np.round(source_boxes(table), 1).tolist()
        for probe, box, faces in zip(probes, boxes, table["found_faces"], strict=True):
            if not probe.failure:
                probe.box, probe.faces = box, int(faces)
    return probes


@dataclass(frozen=True, repr=False)
class Search:
    """
    Attributes
    ----------
    probes : in the source's order
    threshold : the least score that gives an identity; None if there could be no calibration
    note : where the threshold comes from, or why there is none
    """

    probes: list[Probe]
    threshold: float | None
    note: str

    def __repr__(self) -> str:
        named = sum(probe.identity is not None for probe in self.probes)
        return f"<Search of {len(self.probes):,} probes, {named:,} identified. {self.note}>"

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"path": p.path, "identity": p.identity, "hits": [hit._asdict() for hit in p.hits]}
            | ({"box": p.box, "faces": p.faces} if p.box else {})
            | ({"failure": p.failure} if p.failure else {})
            for p in self.probes
        ]

    def to_table(self) -> pd.DataFrame:
        """One row for each hit, and one for each probe that has none."""
        header, *rows = self._rows()
        counts = {name: "Int64" for name in ("rank", "faces") if name in header}
        return pd.DataFrame(rows, columns=header).astype(counts)

    def to_csv(self) -> str:
        """`to_table` as text that is safe to open in a spreadsheet."""
        return csv_text(self._rows())

    def _rows(self) -> list[list[Any]]:
        detected = ["faces", *BOX_COLUMNS] if any(probe.box for probe in self.probes) else []
        rows: list[list[Any]] = [_COLUMNS + detected]
        for probe in self.probes:
            face = [probe.faces, *probe.box] if probe.box else [None] * len(detected)
            ranked: list[Any] = [(rank, *hit) for rank, hit in enumerate(probe.hits, 1)]
            for hit in ranked or [[None] * 4]:
                rows.append([probe.path, probe.identity, *hit, probe.failure, *face])
        return rows
