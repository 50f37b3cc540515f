"""What a search gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from distlbp.formats.spreadsheet import csv_text

_COLUMNS = ["probe", "identity", "rank", "subject", "path", "score", "failure"]


class Hit(NamedTuple):
    """A subject, with the enrolled image that scores highest."""

    subject: str
    path: str
    score: float


class Probe(NamedTuple):
    """`identity` is None for "unknown". A probe with a `failure` has no hits."""

    path: str
    identity: str | None
    hits: list[Hit]
    failure: str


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
            {"path": path, "identity": identity, "hits": [hit._asdict() for hit in hits]}
            | ({"failure": failure} if failure else {})
            for path, identity, hits, failure in self.probes
        ]

    def to_table(self) -> pd.DataFrame:
        """One row for each hit, and one for each probe that has none."""
        return pd.DataFrame(self._rows(), columns=_COLUMNS).astype({"rank": "Int64"})

    def to_csv(self) -> str:
        """`to_table` as text that is safe to open in a spreadsheet."""
        return csv_text([_COLUMNS, *self._rows()])

    def _rows(self) -> list[list[Any]]:
        rows: list[list[Any]] = []
        for path, identity, hits, failure in self.probes:
            rows += [[path, identity, rank, *hit, failure] for rank, hit in enumerate(hits, 1)]
            if not hits:
                rows.append([path, identity, None, None, None, None, failure])
        return rows
