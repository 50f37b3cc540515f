"""The face table that every source becomes; `read_source` describes its columns."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.formats.cells import Cells
from distlbp.formats.columns import EYES, LANDMARKS, MOUTH, NOSE, SPLITS
from distlbp.locations import Location

_ABSOLUTE = re.compile(r"[A-Za-z][\w+.-]*://|[A-Za-z]:/|~/")
_LABELS = ("path", "subject", "split", "template")


def locate(folder: Location, paths: Iterable[str]) -> "pd.Series[str]":
    """The absolute, normalised form of paths that are absolute or relative to `folder`."""
    scheme, separator, base = folder.url.rpartition("://")
    # Above a linked folder lies the parent of its target, not of the link.
    real_base = os.path.realpath(base) if folder.is_local else base

    def absolute(path: str) -> str:
        if path.startswith("/"):
            return posixpath.normpath(path)
        if _ABSOLUTE.match(path):
            return Location.of(path).url
        start = real_base if path.startswith("../") else base
        return scheme + separator + posixpath.normpath(f"{start.rstrip('/')}/{path}")

    return pd.Series([absolute(path) for path in paths], dtype=str)


def order_landmarks(table: pd.DataFrame) -> None:
    """Put the eye and the mouth corner with the smaller x first, in place."""
    for names in (EYES, MOUTH):
        if names[0] in table:
            points = table[list(names)].to_numpy(np.float64)
            is_swapped = points[:, [0]] > points[:, [2]]
            table[list(names)] = np.where(is_swapped, points[:, [2, 3, 0, 1]], points)


def face_table(
    source: Location,
    paths: "pd.Series[str]",
    locations: "pd.Series[str]",
    columns: Mapping[str, Cells],
    *,
    require_subject: bool,
    may_use_commas: bool = False,
) -> pd.DataFrame:
    """Check and type the columns of a source, which have their standard names.

    `may_use_commas` says that the decimal mark may be a comma although no number shows one.
    """
    table: dict[str, object] = {"path": paths, "location": locations, "subject": ""}
    if "subject" in columns:
        if require_subject and "" in columns["subject"].distinct:
            raise columns["subject"].error("", "but every image needs a subject")
        table["subject"] = columns["subject"].text()
    if "split" in columns and any(columns["split"].distinct):
        table["split"] = _splits(columns["split"])
    if "template" in columns:
        table["template"] = columns["template"].text()

    others = {name: cells for name, cells in columns.items() if name not in _LABELS}
    marks = _decimal_marks(others.values(), may_use_commas)
    for name in _landmark_names(source, others):
        others[name].require_filled("but other rows have it. Give landmarks on all rows or none")
        table[name] = others[name].numbers(marks)
    table |= {name: cells.typed(marks) for name, cells in others.items() if name not in LANDMARKS}
    result = pd.DataFrame(table)
    order_landmarks(result)
    return result


def _decimal_marks(columns: Iterable[Cells], may_use_commas: bool) -> Collection[str]:
    """The decimal marks that a source's numbers show it to use, or else may use."""
    numeric = [cells for cells in columns if cells.decimal_marks]
    if shown := {cells.decimal_marks[0] for cells in numeric if len(cells.decimal_marks) == 1}:
        return shown
    has_commas = any("," in value for cells in numeric for value in cells.filled)
    return ".," if may_use_commas or has_commas else "."


def _splits(cells: Cells) -> "pd.Series[str]":
    for value in cells.distinct:
        if value.lower() not in SPLITS:
            raise cells.error(value, "but must be train, test, gallery or probe")
    return cells.text(str.lower)


def _landmark_names(source: Location, columns: Mapping[str, Cells]) -> list[str]:
    present = [name for name in LANDMARKS if name in columns and columns[name].filled]
    for group in (EYES, NOSE, MOUTH):
        given = [name for name in group if name in present]
        missing = [name for name in dict.fromkeys(group + EYES) if name not in present]
        if given and missing:
            raise DistlbpError(
                f"{source} gives {', '.join(given)} but not {', '.join(missing)}. "
                "Add those columns, or remove the incomplete landmarks."
            )
    return present
