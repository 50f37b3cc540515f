"""Manifests, and the face table that every source becomes; `read_source` describes it."""

import io
import math
import os
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells, usual_marks
from distlbp.formats.columns import (
    BOX,
    EYES,
    FOLD_COLUMN,
    IMAGE_EXTENSION,
    LANDMARKS,
    MOUTH,
    NOSE,
    SPLITS,
    VECTOR_NAME,
    column_key,
    manifest_names,
    numbered_columns,
)
from distlbp.formats.files import packing
from distlbp.formats.margins import without_margins
from distlbp.formats.spreadsheet import as_text
from distlbp.formats.tables import MAX_TITLE_LINES, Table, read_table
from distlbp.locations import Location, PathLike

_ABSOLUTE = re.compile(r"[A-Za-z][\w+.-]*://|[A-Za-z]:/|~/")
_NOT_PLAIN = r"^[/~.]|:|/[/.]|/$|^$"
_DITTO_MARKS = {'"', "''", "\u3003", "\u201c", "\u201d", "\u201e", "\u2033"}
_LABELS = ("path", "subject", "split", "template", "media")
#: A box's columns, without underscores, and whether the last two are a corner and not a size.
_BOX_SPELLINGS = [
    ([prefix + name for name in names.split()], is_corner)
    for prefix in ("face", "box", "bbox", "bb", "")
    for names, is_corner in [
        ("x y width height", False),
        ("x y w h", False),
        ("x1 y1 width height", False),
        ("left top width height", False),
        ("left top right bottom", True),
        ("xmin ymin xmax ymax", True),
        ("x1 y1 x2 y2", True),
    ]
    if prefix or names != "x1 y1 x2 y2"  # Alone, these are as often the eyes.
]


def read_manifest(
    path: PathLike, *, require_subject: bool = True, needs_images: bool = True
) -> pd.DataFrame:
    """Read a manifest to the table that `read_source` describes."""
    location = Location.of(path)
    table = read_table(
        location, partial(_as_header, needs_images), _as_row, is_wide=not needs_images
    )
    table = table if needs_images else _without_vectors(table)
    names = manifest_names(table.header) if table.header else _names_by_content(table)
    if not len(table):
        raise DistlbpError(f"{location} has a header but no rows.")
    columns = {name: cells for name, cells in table.named(names).items() if cells.is_scalar}
    for column in columns.values():
        column.refuse(_DITTO_MARKS, "a ditto mark. Write the value that it stands for")
    if needs_images and "path" not in columns:
        raise DistlbpError(f"{location} has no column path, only {some_of(columns, 20)}.")
    # Spreadsheets use semicolons where the comma is the decimal mark.
    return listed_faces(location, columns, require_subject, table.delimiter == ";")


def listed_faces(
    location: Location,
    columns: Mapping[str, Cells],
    require_subject: bool,
    may_use_commas: bool = False,
) -> pd.DataFrame:
    """The face table of a file's columns. Without `path`, rows are named by their numbers."""
    if "subject" not in columns and (require_subject or "path" not in columns):
        raise DistlbpError(
            f"{location} has no column subject, only {some_of(columns, 20) or 'numbers'}. "
            "Give that name to the column that says who is in each image."
        )
    if "path" not in columns:
        paths = "row-" + pd.Series(range(len(columns["subject"]))).astype(str)
    else:
        columns["path"].refuse([""], "but every row needs the path of an image")
        paths = columns["path"].paths()
    return face_table(
        location,
        paths,
        locate(location.parent, paths),
        columns,
        require_subject=require_subject,
        may_use_commas=may_use_commas,
    )


def _without_vectors(table: Table) -> Table:
    """A table of embeddings may be its own manifest."""
    numbered = numbered_columns(table.header)
    if numbered and FOLD_COLUMN.fullmatch(manifest_names(table.header)[numbered[0]]):
        numbered = []
    table = without_margins(table, numbered) if numbered else table
    dropped = set(numbered if len(numbered) > len(table.header) / 2 else ())
    for n, (title, cells) in enumerate(zip(table.header, table.columns, strict=False)):
        is_named = VECTOR_NAME.fullmatch(column_key(title)) and cells.is_scalar and len(cells)
        if is_named and cells.at(0).startswith("["):
            dropped.add(n)
    header = [title for n, title in enumerate(table.header) if n not in dropped]
    columns = [cells for n, cells in enumerate(table.columns) if n not in dropped]
    return replace(table, header=header, columns=columns)


def _as_header(needs_images: bool, cells: list[str]) -> float:
    """A line with both path and subject, or else the widest with one that will do."""
    names = [] if any(map(IMAGE_EXTENSION.search, cells)) else manifest_names(cells)
    if "path" in names:
        return math.inf if "subject" in names else len(names)
    return 0 if needs_images or "subject" not in names else 1 - 1 / (1 + len(names))


def _as_row(cells: list[str]) -> float:
    return (len(cells) == 2) + 2 * any(map(IMAGE_EXTENSION.search, cells))


def _names_by_content(table: Table) -> list[str]:
    """Without a header, there are file names and perhaps subjects."""
    first = table.row(0) if len(table) else []
    names = ["path" if IMAGE_EXTENSION.search(cell) else "subject" for cell in first]
    if sorted(names) in (["path"], ["path", "subject"]) and len(names) == len(table.columns):
        return names
    found = f"It starts with {table.delimiter.join(first)[:80]!r}" if first else "It is empty"
    raise DistlbpError(
        f"{table.location} has no header with the columns path and subject in its first "
        f"{MAX_TITLE_LINES} lines, and only a list of nothing but those two can do without. "
        f"{found}."
    )


def write_manifest(table: pd.DataFrame, path: PathLike) -> None:
    """Write a face table as a manifest.

    Where the table has `location`, the paths lead to the same images from the new manifest:
    relative for those under its folder, and absolute for the rest.
    """
    location = Location.of(path)
    rows = table.drop(columns="location", errors="ignore")
    if "location" in table:
        rows["path"] = table["location"].str.removeprefix((location.parent / "").url)
    for name in rows.columns:
        if rows[name].dtype.kind not in "biufM":
            rows[name] = rows[name].astype(str).map(as_text, na_action="ignore")
    with packing(location) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        rows.to_csv(text, index=False, header=[as_text(str(name)) for name in rows.columns])
        text.detach()


def locate(folder: Location, paths: "Sequence[str] | pd.Series[str]") -> "pd.Series[str]":
    """The absolute, normalised form of paths that are absolute or relative to `folder`."""
    # Above a linked folder lies the parent of its target, not of the link.
    real_base = os.path.realpath(folder.url)

    def absolute(path: str) -> str:
        if path.startswith("/"):
            return posixpath.normpath(path)
        if _ABSOLUTE.match(path):
            return Location.of(path).url
        if not folder.is_local:
            return Location.of((folder / path).url).url
        start = real_base if path.startswith("../") else folder.url
        return posixpath.normpath(f"{start.rstrip('/')}/{path}")

    given = pd.Series(paths, dtype=str)
    is_plain = ~given.str.contains(_NOT_PLAIN) & folder.is_local
    found = f"{folder.url.rstrip('/')}/" + given
    if not is_plain.all():
        found[~is_plain] = given[~is_plain].map(absolute).astype(str)
    return found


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
        if require_subject:
            columns["subject"].refuse([""], "but every image needs a subject")
        table["subject"] = columns["subject"].text()
    if "split" in columns and not columns["split"].is_blank:
        table["split"] = _splits(columns["split"])
    folds = [name for name in columns if FOLD_COLUMN.fullmatch(name)]
    table |= {name: _splits(columns[name], may_be_blank=True) for name in folds}
    table |= {name: columns[name].labels() for name in ("template", "media") if name in columns}

    others = {name: cells for name, cells in columns.items() if name not in (*_LABELS, *folds)}
    marks = usual_marks(others.values(), may_use_commas)
    if "weight" in others and not others["weight"].is_blank:
        table["weight"] = _weights(others.pop("weight"), marks)
    for name in _landmark_names(source, others):
        table[name] = others[name].numbers(marks)
    table |= {name: cells.typed(marks) for name, cells in others.items() if name not in LANDMARKS}
    result = pd.DataFrame(table | _box(source, others, marks))
    order_landmarks(result)
    return result


def _splits(cells: Cells, may_be_blank: bool = False) -> "pd.Series[str]":
    for value in cells.filled if may_be_blank else cells.distinct:
        if value.lower() not in SPLITS:
            raise cells.error(value, "but must be train, dev, test, gallery or probe")
    return cells.labels().str.lower()


def _weights(cells: Cells, marks: Collection[str]) -> Array:
    cause = "but a weight in pooling is a finite number, 0 or more. Rename any other weight"
    if not cells.decimal_marks:
        raise cells.error(cells.first_other_than_number(), cause)
    weights = cells.numbers(marks)
    if (is_faulty := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise cells.error_at(is_faulty, cause)
    return weights


def _box(
    source: Location, columns: Mapping[str, Cells], marks: Collection[str]
) -> dict[str, Array]:
    """The `BOX` columns, if the source gives boxes in any spelling."""
    by_key = {name.replace("_", ""): cells for name, cells in columns.items()}
    for keys, is_corner in _BOX_SPELLINGS:
        if by_key.keys() >= set(keys):
            box = np.array([by_key[key].numbers(marks) for key in keys])
            if is_corner:
                box[2:] -= box[:2]
            is_fit = np.isfinite(box) & (box > [[-np.inf], [-np.inf], [0], [0]])
            for key, is_faulty in zip(keys, ~is_fit & ~np.isnan(box).all(axis=0), strict=True):
                if is_faulty.any():
                    raise by_key[key].error_at(
                        is_faulty, "but a box needs a place and a positive size, or four blanks"
                    )
            return dict(zip(BOX, box, strict=True))
    if columns.keys() & BOX[:2]:
        raise DistlbpError(f"{source} gives part of a box. Give all of {', '.join(BOX)}, or none.")
    return {}


def _landmark_names(source: Location, columns: Mapping[str, Cells]) -> list[str]:
    present = [name for name in LANDMARKS if name in columns and not columns[name].is_blank]
    for group in (EYES, NOSE, MOUTH):
        given = [name for name in group if name in present]
        missing = [name for name in dict.fromkeys(group + EYES) if name not in present]
        if given and missing:
            raise DistlbpError(
                f"{source} gives {', '.join(given)} but not {', '.join(missing)}. "
                "Add those columns, or remove the incomplete landmarks."
            )
    return present
