"""Manifests, and the face table that every source becomes. `read_source` describes that table."""

import io
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.archives import as_folder, find_image_column
from distlbp.formats.cells import Cells, as_text, is_number, usual_marks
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
    plain_text,
)
from distlbp.formats.files import counted, packing
from distlbp.formats.tables import MAX_TITLE_LINES, Table, drop_units_and_total, read_table
from distlbp.locations import Location, PathLike

_ABSOLUTE = re.compile(r"[A-Za-z][\w+.-]*://|[A-Za-z]:/|~/")
#: Paths that cannot simply be appended to a folder's.
_NOT_PLAIN = r"^[/~.]|:|/[/.]|/$|^$"
_DITTO_MARKS = {'"', "''", "\u3003", "\u201c", "\u201d", "\u201e", "\u2033"}
#: The columns that stay text, whatever they hold.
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
    """Read a manifest, or a Parquet image set, to the table that `read_source` describes."""
    location = Location.of(path)
    rate_header = partial(_rate_header, needs_images)
    table = read_table(location, rate_header, _rate_row, is_wide=not needs_images)
    if not needs_images:
        table = _without_vectors(table)
    names = manifest_names(table.header) if table.header else _names_by_content(table)
    if not len(table):
        raise DistlbpError(f"{location} has a header but no rows.")
    columns = {name: cells for name, cells in table.named(names).items() if cells.is_scalar}
    for column in columns.values():
        column.refuse(_DITTO_MARKS, "a ditto mark. Write the value that it stands for")
    scalars = [n for n, column in enumerate(table.columns) if column.is_scalar]
    details = describe_columns([table.title(n) for n in scalars], [names[n] for n in scalars])
    unused = [n for n, column in enumerate(table.columns) if not column.is_scalar]

    held_images = find_image_column(table)
    if held_images:
        place = table.columns[held_images.position].place
        columns.setdefault("path", Cells("path", held_images.names, place))
        details.insert(0, f"the images in {table.title(held_images.position)}")
        unused.remove(held_images.position)
    if needs_images and "path" not in columns:
        raise DistlbpError(f"{location} has no column path, only {some_of(table.header, 20)}.")
    # Spreadsheets use semicolons where the comma is the decimal mark.
    faces = listed_faces(location, columns, require_subject, table.delimiter == ";")
    if held_images:
        faces["location"] = [f"{as_folder(location)}/{name}" for name in held_images.names]
    elif "path" in columns:
        completed = add_extensions(faces, include_remote=needs_images)
        if completed:
            details.append(f"the extension of {counted(completed, 'path')} found in the folder")

    if unused:
        details.append(f"not used: {some_of(table.title(n) for n in unused)}")
    if "template" in faces and "media" not in faces:
        details.append(_no_media_note(table))
    table.log(describe_faces(faces), *details)
    return faces


def describe_faces(faces: pd.DataFrame) -> str:
    """The counts of a face table, in words."""
    images = counted(len(faces), "image")
    subjects = faces["subject"][faces["subject"] != ""].nunique()
    return f"{images} of {counted(subjects, 'subject')}" if subjects else images


def describe_columns(titles: Sequence[str], names: Sequence[str]) -> list[str]:
    """In words, which of a file's columns were taken for what, given their standard names."""
    phrases = []
    others = []
    for title, name in zip(titles, names, strict=True):
        if name in (*_LABELS, "weight"):
            phrases.append(f"{name} in {title}" if column_key(title) != name else name)
        else:
            others.append(title)
    if others:
        phrases.append(f"also {some_of(others, 8)}")
    return [", ".join(phrases)] if phrases else []


def _no_media_note(table: Table) -> str:
    note = "no media is known, so pooling features counts each image as one"
    for title in table.header:
        if column_key(title) == "sightingid":  # NIST's lists of IJB-B and IJB-C have it.
            return f"{note} (if {title} names the photo or video, call it media)"
    return note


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
    """A table without any embeddings in it, so that it can be its own manifest."""
    numbered = numbered_columns(table.header)
    if numbered and FOLD_COLUMN.fullmatch(manifest_names(table.header)[numbered[0]]):
        numbered = []  # They are split_1, split_2 and so on.
    if numbered:
        table = drop_units_and_total(table, numbered)
    dropped = set(numbered) if len(numbered) > len(table.header) / 2 else set()
    for position, title in enumerate(table.header):
        column = table.columns[position]
        is_named = VECTOR_NAME.fullmatch(column_key(title))
        if is_named and column.is_scalar and len(column) and column.at(0).startswith("["):
            dropped.add(position)
    header = [title for n, title in enumerate(table.header) if n not in dropped]
    columns = [cells for n, cells in enumerate(table.columns) if n not in dropped]
    return replace(table, header=header, columns=columns)


def _rate_header(needs_images: bool, cells: list[str]) -> float:
    """Best is a line with path and subject; then the widest with path; then with subject."""
    if any(IMAGE_EXTENSION.search(cell) for cell in cells):
        return 0
    names = manifest_names(cells)
    if "path" in names:
        return math.inf if "subject" in names else len(names)
    if "subject" in names and not needs_images:
        return len(names) / (1 + len(names))  # Below 1.
    return 0


def _rate_row(cells: list[str]) -> float:
    """A row without a header has an image, and is likely to have two cells."""
    rating = 2 if any(IMAGE_EXTENSION.search(cell) for cell in cells) else 0
    return rating + 1 if len(cells) == 2 else rating


def _names_by_content(table: Table) -> list[str]:
    """The names of the columns of a list without a header: file names, and perhaps subjects."""
    first = table.row(0) if len(table) else []
    names = ["path" if IMAGE_EXTENSION.search(cell) else "subject" for cell in first]
    if sorted(names) in (["path"], ["path", "subject"]) and len(names) == len(table.columns):
        return names
    if len(first) == 3 and "path" in names[1:] and sum(is_number(cell) for cell in first) == 2:
        header = "index, subject and path" if names[2] == "path" else "aligned, path and subject"
        raise DistlbpError(
            f"{table.location} looks like an image list of MXNet or insightface (.lst), which "
            f"does not say which number is the subject. To make it a manifest, put the titles "
            f"{header} above its columns, if that is what they are."
        )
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
    real_folder = os.path.realpath(folder.url).replace(os.sep, "/")

    def make_absolute(path: str) -> str:
        if path.startswith("/"):
            return posixpath.normpath(path)
        if _ABSOLUTE.match(path):
            return Location.of(path).url
        if not folder.is_local:
            return Location.of((folder / path).url).url
        path = posixpath.normpath(path)
        start = real_folder if path.startswith("../") else folder.url
        return posixpath.normpath(f"{start.rstrip('/')}/{path}")

    given = pd.Series(paths, dtype=str)
    is_plain = ~given.str.contains(_NOT_PLAIN) & folder.is_local
    found = f"{folder.url.rstrip('/')}/" + given
    if not is_plain.all():
        found[~is_plain] = given[~is_plain].map(make_absolute).astype(str)
    return found


def add_extensions(faces: pd.DataFrame, *, include_remote: bool = True) -> int:
    """Complete, in place, each `location` that lacks its file's extension, as in bob's lists.

    Returns how many were completed. A location that names a file, or none, stays as it is.
    """
    locations = faces["location"]
    has_extension = locations.str.contains(IMAGE_EXTENSION.pattern.replace(r"\Z", "$"), case=False)
    listings: dict[str, dict[str, list[str]]] = {}
    completed: dict[Any, str] = {}
    for row, url in locations[~has_extension].items():
        folder, _, name = url.rpartition("/")
        if folder not in listings:
            listings[folder] = _files_by_stem(Location(folder or "/"), include_remote)
        files = listings[folder].get(name, [])
        if not files or name in files:
            continue
        if len(files) > 1:
            raise DistlbpError(
                f"{url} has no extension, and may be any of {some_of(files)}. Write the "
                "extensions in the manifest."
            )
        completed[row] = f"{folder}/{files[0]}"
    if completed:
        faces.loc[list(completed), "location"] = list(completed.values())
    return len(completed)


def _files_by_stem(folder: Location, include_remote: bool) -> dict[str, list[str]]:
    """The names in a folder, by what is left of each without an image's extension."""
    files: dict[str, list[str]] = defaultdict(list)
    if folder.is_local or (include_remote and not folder.is_web):
        with suppress(DistlbpError):  # A user may have the right to read files but not to list.
            for name in folder.names():
                files[IMAGE_EXTENSION.sub("", name)].append(name)
    return files


class PathIndex:
    """Finds the paths that another file's name for an image may mean.

    A name fits a path if one ends in the other, with or else without their extensions.

    >>> PathIndex(["all/Ann/1.png", "all/Bo/1.png"]).find("Bo/1.jpg")
    [1]
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._rows_by_stem: dict[str, list[int]] = defaultdict(list)
        for row, path in enumerate(paths):
            self._rows_by_stem[_path_stem(path)].append(row)
        self._stems_by_ending: dict[str, list[str]] = defaultdict(list)
        for stem in self._rows_by_stem:
            for ending in _endings(stem):
                self._stems_by_ending[ending].append(stem)

    def find(self, name: str) -> list[int]:
        """The positions of the paths that fit best."""
        stem = _path_stem(name)
        if stem in self._rows_by_stem:
            stems = [stem]
        elif stem in self._stems_by_ending:
            stems = self._stems_by_ending[stem]
        else:
            stems = [ending for ending in _endings(stem) if ending in self._rows_by_stem][:1]
        rows = [row for each in stems for row in self._rows_by_stem[each]]
        extension = posixpath.splitext(name)[1]
        return [row for row in rows if self._paths[row].endswith(extension)] or rows


def same_image(one: str, other: str) -> bool:
    """Whether two paths differ only in their extensions, or in folders that one has above."""
    one_stem = f"/{_path_stem(one)}"
    other_stem = f"/{_path_stem(other)}"
    return one_stem.endswith(other_stem) or other_stem.endswith(one_stem)


def _path_stem(path: str) -> str:
    """A path without an image's extension, and without leading dots and slashes."""
    path = posixpath.normpath("/" + plain_text(path).replace("\\", "/")).lstrip("/")
    return IMAGE_EXTENSION.sub("", path)


def _endings(path: str) -> list[str]:
    """For a/b/c: a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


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
        subjects = columns["subject"].text()
        _refuse_two_spellings(columns["subject"], subjects)
        table["subject"] = subjects
    if "split" in columns and not columns["split"].is_blank:
        table["split"] = _read_splits(columns["split"])
    folds = [name for name in columns if FOLD_COLUMN.fullmatch(name)]
    table |= {name: _read_splits(columns[name], may_be_blank=True) for name in folds}
    table |= {name: columns[name].labels() for name in ("template", "media") if name in columns}

    others = {name: cells for name, cells in columns.items() if name not in (*_LABELS, *folds)}
    marks = usual_marks(others.values(), may_use_commas)
    if "weight" in others and not others["weight"].is_blank:
        table["weight"] = _read_weights(others.pop("weight"), marks)
    for name in _landmark_names(source, others):
        table[name] = others[name].numbers(marks)
    table |= {name: cells.typed(marks) for name, cells in others.items() if name not in LANDMARKS}
    result = pd.DataFrame(table | _read_box(source, others, marks))
    order_landmarks(result)
    return result


def _refuse_two_spellings(subjects: Cells, names: "pd.Series[str]") -> None:
    """Subjects are text, so 7 and 7.0, as joined tables may have, would be two people."""
    with_decimals = names[names.str.fullmatch(r"\d+[.,]0+")]
    if with_decimals.empty:
        return
    is_twin = with_decimals.str.replace(r"[.,]0+$", "", regex=True).isin(names)
    if is_twin.any():
        raise subjects.error_at(
            names.index == is_twin.idxmax(),
            "and other rows have that number without decimals. Write one person's name in one way",
        )


def _read_splits(cells: Cells, may_be_blank: bool = False) -> "pd.Series[str]":
    for value in cells.filled if may_be_blank else cells.distinct:
        if value.lower() not in SPLITS:
            raise cells.error(value, "but must be train, dev, test, gallery or probe")
    return cells.labels().str.lower()


def _read_weights(cells: Cells, marks: Collection[str]) -> Array:
    cause = "but a weight in pooling is a finite number, 0 or more. Rename any other weight"
    if not cells.decimal_marks:
        raise cells.error(cells.first_other_than_number(), cause)
    weights = cells.numbers(marks)
    is_faulty = ~(np.isfinite(weights) & (weights >= 0))
    if is_faulty.any():
        raise cells.error_at(is_faulty, cause)
    return weights


def _read_box(
    source: Location, columns: Mapping[str, Cells], marks: Collection[str]
) -> dict[str, Array]:
    """The `BOX` columns, if the source gives boxes in any spelling."""
    by_key = {name.replace("_", ""): cells for name, cells in columns.items()}
    for keys, is_corner in _BOX_SPELLINGS:
        if by_key.keys() >= set(keys):
            box = np.array([by_key[key].numbers(marks) for key in keys])
            if is_corner:
                box[2:] -= box[:2]
            is_valid = np.isfinite(box)
            is_valid[2:] &= box[2:] > 0
            has_box = ~np.isnan(box).all(axis=0)
            for key, is_faulty in zip(keys, has_box & ~is_valid, strict=True):
                if is_faulty.any():
                    raise by_key[key].error_at(
                        is_faulty, "but a box needs a place and a positive size, or four blanks"
                    )
            return dict(zip(BOX, box, strict=True))
    if columns.keys() & BOX[:2]:
        raise DistlbpError(f"{source} gives part of a box. Give all of {', '.join(BOX)}, or none.")
    return {}


def _landmark_names(source: Location, columns: Mapping[str, Cells]) -> list[str]:
    """The landmark columns that are filled. The nose and the mouth need the eyes."""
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
