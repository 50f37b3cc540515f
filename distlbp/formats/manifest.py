"""CSV manifests, as programs write them, spreadsheets save them and people type them."""

import io
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice

import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells
from distlbp.formats.columns import standard_names
from distlbp.formats.delimited import MAX_TITLE_LINES, csv_rows, possible_headers
from distlbp.formats.files import packing, text_lines
from distlbp.formats.spreadsheet import as_text, from_text
from distlbp.formats.tables import face_table, locate
from distlbp.locations import Location, PathLike

MAX_COLUMNS = 1_000
MAX_NAME_BYTES = 200

_BATCH_CELLS = 1 << 16
_DITTO_MARKS = {'"', "''", "\u3003", "\u201c", "\u201d", "\u201e", "\u2033"}


def read_manifest(path: PathLike, *, require_subject: bool = True) -> pd.DataFrame:
    """Read a manifest to the table that `read_source` describes."""
    location = Location.of(path)
    with closing(text_lines(location)) as lines:
        start = list(islice(lines, MAX_TITLE_LINES + 1))
        titles, delimiter = _find_header(location, start, require_subject)
        rows = csv_rows(location, chain(start[titles:], lines), delimiter, titles)
        _, header = next(rows)
        names = _column_names(location, header)
        line_numbers, cells = _columns(location, rows, header)
    if not line_numbers:
        raise DistlbpError(f"{location} has a header but no rows. List one image on each row.")

    def place(row: int) -> str:
        return f"{location}, line {line_numbers[row]}"

    columns = {
        name: Cells(name, column, place)
        for name, title, column in zip(names, header, cells, strict=True)
        if title or any(column)
    }
    for column in columns.values():
        for mark in _DITTO_MARKS.intersection(column.distinct):
            raise column.error(mark, "a ditto mark. Write the value that it stands for")
    if "" in columns["path"].distinct:
        raise columns["path"].error("", "but every row needs the path of an image")
    paths = columns["path"].text(lambda path: path.replace("\\", "/"))
    return face_table(
        location,
        paths,
        locate(location.parent, paths.tolist()),
        columns,
        require_subject=require_subject,
        # Spreadsheets use semicolons where the comma is the decimal mark.
        may_use_commas=delimiter == ";",
    )


def _find_header(location: Location, lines: list[str], require_subject: bool) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    without_subject = []
    for index, delimiter, cells in possible_headers(lines):
        names = standard_names(cells)
        if "path" in names and "subject" in names:
            return index, delimiter
        if "path" in names:
            without_subject.append((index, delimiter, names))
    if not without_subject:
        first = next((line.strip() for line in lines if line.strip()), "")
        found = f"It starts with {first[:80]!r}" if first else "It is empty"
        raise DistlbpError(
            f"{location} has no header with the columns path and subject, separated by commas, "
            f"semicolons or tabs, in its first {MAX_TITLE_LINES} lines. {found}."
        )
    index, delimiter, names = max(without_subject, key=lambda header: len(header[2]))
    if require_subject:
        raise DistlbpError(
            f"{location}, line {index + 1}: there is no column subject, only {some_of(names, 20)}. "
            "Give that name to the column that says who is in each image."
        )
    return index, delimiter


def _column_names(location: Location, header: list[str]) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise DistlbpError(f"{location} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
    names = [name or f"column_{n}" for n, name in enumerate(standard_names(header), 1)]
    for name, count in Counter(names).items():
        if count > 1:
            titles = [repr(t) for t, n in zip(header, names, strict=True) if n == name]
            raise DistlbpError(
                f"{location}: the columns {some_of(titles)} all mean {name}. Rename all but one."
            )
        if len(name.encode()) > MAX_NAME_BYTES:
            raise DistlbpError(
                f"{location}: the name of the column {name[:40]}... is over {MAX_NAME_BYTES} "
                "bytes long. Shorten it."
            )
    return names


def _columns(
    location: Location, rows: Iterator[tuple[int, list[str]]], header: list[str]
) -> tuple["array[int]", list[list[str]]]:
    width = len(header)
    line_numbers = array("q")
    columns: list[list[str]] = [[] for _ in header]
    while batch := list(islice(rows, _BATCH_CELLS // width)):
        cells: list[str] = []
        for line, row in batch:
            if len(row) > width:
                raise DistlbpError(
                    f"{location}, line {line}: there are {len(row)} cells, but the header has "
                    f"{width}. Name every column, and put quotes around a cell that holds the "
                    "separator."
                )
            if row != header:  # Manifests joined end to end repeat it.
                line_numbers.append(line)
                cells += row + [""] * (width - len(row))
        # Equal cells become one object, which is most of a large manifest's memory.
        cleaned = {cell: from_text(cell) for cell in set(cells)}
        for index, column in enumerate(columns):
            column += map(cleaned.__getitem__, cells[index::width])
    return line_numbers, columns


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
