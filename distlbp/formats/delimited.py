"""The one reader of tables in text: any usual separator, and perhaps a title above the header."""

import csv
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells
from distlbp.formats.files import text_lines
from distlbp.formats.spreadsheet import from_text
from distlbp.locations import Location

MAX_TITLE_LINES = 100
MAX_COLUMNS = 1_000
MAX_NAME_BYTES = 200

_DELIMITERS = ",;\t|"
_BATCH_CELLS = 1 << 16
_DITTO_MARKS = {'"', "''", "\u3003", "\u201c", "\u201d", "\u201e", "\u2033"}


def read_table(
    location: Location, wanted: Sequence[str], naming: Callable[[list[str]], list[str]]
) -> tuple[dict[str, Cells], str]:
    """A table's columns by name, and its delimiter.

    Parameters
    ----------
    wanted
        The header is the first line with all these names, or else the widest with the first.
    naming
        Gives the columns' names for a line's cells.
    """
    with closing(text_lines(location)) as lines:
        start = list(islice(lines, MAX_TITLE_LINES + 1))
        headers = [
            (math.inf if set(wanted) <= set(names) else len(names), index, delimiter)
            for index, delimiter, cells in possible_headers(start)
            if wanted[0] in (names := naming(cells))
        ]
        if not headers:
            first = next((line.strip() for line in start if line.strip()), "")
            found = f"It starts with {first[:80]!r}" if first else "It is empty"
            raise DistlbpError(
                f"{location} has no header with the columns {' and '.join(wanted)}, separated by "
                f"commas, semicolons or tabs, in its first {MAX_TITLE_LINES} lines. {found}."
            )
        _, titles, delimiter = max(headers, key=lambda header: header[0])
        rows = csv_rows(location, chain(start[titles:], lines), delimiter, titles)
        _, header = next(rows)
        names = _column_names(location, header, naming(header))
        line_numbers, cells = _columns(location, rows, header)
    if not line_numbers:
        raise DistlbpError(f"{location} has a header but no rows.")
    columns = {
        name: Cells(name, column, lambda row: f"{location}, line {line_numbers[row]}")
        for name, title, column in zip(names, header, cells, strict=True)
        if title or any(column)
    }
    for column in columns.values():
        for mark in _DITTO_MARKS.intersection(column.distinct):
            raise column.error(mark, "a ditto mark. Write the value that it stands for")
    return columns, delimiter


def possible_headers(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line's position, with each delimiter and the cells that it gives."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            yield index, delimiter, cells


def csv_rows(
    location: Location, lines: Iterator[str], delimiter: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, without its trailing blanks, and the line it starts on."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for raw in reader:
            if skipped + reader.line_num > line and _is_several_rows(raw, delimiter):
                raise DistlbpError(
                    f"{location}, line {line}: a quote opens a cell that runs over the rows down "
                    f"to line {skipped + reader.line_num}. Write the value in place of a ditto "
                    'mark, and a quote inside a cell as "".'
                )
            row = list(map(str.strip, raw))
            while row and not row[-1]:
                row.pop()
            if row:
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DistlbpError(
            f"{location}, line {line}: a quoted cell does not end with its closing quote "
            f'({error}). Write a quote inside a cell as "".'
        ) from error


def _is_several_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each line of a row has cells enough to be a row of its own."""
    lines = filter(None, delimiter.join(cells).splitlines())
    return all(line.count(delimiter) >= len(cells) - 1 for line in lines)


def _column_names(location: Location, header: list[str], names: list[str]) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise DistlbpError(f"{location} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
    names = [name or f"column_{n}" for n, name in enumerate(names, 1)]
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
