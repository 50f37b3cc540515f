"""The one reader of tables: text, xlsx or Parquet. Its callers say what the columns mean."""

import csv
import io
import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells
from distlbp.formats.delimited import DELIMITERS, SPACES, Batch, batches, split_line
from distlbp.formats.files import MAX_LINE_LENGTH, checked_lines, text_stream, unpacking
from distlbp.locations import Location

MAX_TITLE_LINES = 100
MAX_COLUMNS = 1_000
MAX_NAME_BYTES = 200
#: For tables of embeddings.
MAX_WIDE_COLUMNS, MAX_WIDE_LINE_LENGTH = 66_000, 2_000_000
#: After decompression.
MAX_WORKBOOK_BYTES = 2**30

#: Judges the cells of one line.
Judge = Callable[[list[str]], float]


@dataclass(frozen=True)
class Table:
    """`header` is empty if the file has none, and `delimiter` unless it is text."""

    location: Location
    header: list[str]
    columns: list[Cells]
    delimiter: str

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def row(self, position: int) -> list[str]:
        """The cells of a row that are not blank."""
        return [cell for column in self.columns if (cell := column.at(position))]

    def rows(self, start: int, stop: int) -> "Table":
        return replace(self, columns=[column.rows(start, stop) for column in self.columns])

    def named(self, names: Sequence[str]) -> dict[str, Cells]:
        """The columns under these names, without those that have neither a title nor a value."""
        names = [name or f"column_{n}" for n, name in enumerate(names, 1)]
        titles = self.header or names
        for name, count in Counter(names).items():
            if count > 1:
                same = [repr(t) for t, n in zip(titles, names, strict=True) if n == name]
                raise DistlbpError(
                    f"{self.location}: the columns {some_of(same)} all mean {name}. "
                    "Rename all but one."
                )
            if len(name.encode()) > MAX_NAME_BYTES:
                raise DistlbpError(
                    f"{self.location}: the name of the column {name[:40]}... is over "
                    f"{MAX_NAME_BYTES} bytes long. Shorten it."
                )
        return {
            name: column.renamed(name)
            for name, title, column in zip(names, titles, self.columns, strict=True)
            if title or not column.blanks().all()
        }


def read_table(
    location: Location,
    as_header: Judge,
    as_row: Judge,
    *,
    is_wide: bool = False,
    has_repeats: bool = False,
) -> Table:
    """Read a file, plain or ``.gz``, whose kind is known by its first bytes.

    Parameters
    ----------
    as_header
        The header is the first of the lines that it rates highest, if above 0.
    as_row
        Without a header, the delimiter is the one under which it rates the first lines highest.
    has_repeats
        Names recur on many lines, so each is kept once.
    """
    most, longest = (MAX_COLUMNS, MAX_LINE_LENGTH)
    if is_wide:
        most, longest = MAX_WIDE_COLUMNS, MAX_WIDE_LINE_LENGTH
    with unpacking(location) as stream:
        magic = stream.read(4)
        packed = magic + stream.read() if magic in (b"PAR1", b"PK\3\4") else b""
    if magic == b"PAR1":
        return _parquet(location, packed, most)
    with _sheet(location, packed, as_header) if packed else text_stream(location) as text:
        start = list(islice(checked_lines(location, text, longest), MAX_TITLE_LINES + 1))
        delimiters = "\t" if packed else DELIMITERS
        skipped, delimiter, header = _layout(start, delimiters, as_header, as_row)
        _check_width(location, len(header), most)
        parts = []
        layout = skipped, delimiter, header, longest, has_repeats
        for batch in batches(location, start[skipped:], text, *layout):
            _check_width(location, len(batch.columns), most)
            parts.append(batch)
    return Table(location, header, _joined(location, parts, len(header), delimiter), delimiter)


def _layout(
    lines: list[str], delimiters: str, as_header: Judge, as_row: Judge
) -> tuple[int, str, list[str]]:
    """The number of lines above the rows, the delimiter and the header."""
    cells = {each: [split_line(line, each) for line in lines] for each in delimiters}

    def rating(index: int, delimiter: str) -> tuple[float, bool, bool]:
        """Among equals, the line that is parted as the next one is."""
        row = cells[delimiter][index]
        below = next(filter(None, cells[delimiter][index + 1 :]), row)
        # Spaces part the words of titles too, and a comment may hold anything.
        is_words = delimiter == SPACES and any(mark in lines[index] for mark in ",;|")
        is_doubtful = delimiter == SPACES or lines[index].startswith("#")
        if not row or is_words or (is_doubtful and not 1 < len(row) == len(below)):
            return 0, False, False
        return as_header(row), delimiter != SPACES, (len(row) > 1) == (len(below) > 1)

    best, highest = None, (0.0, True, True)
    for place in product(range(len(lines)), delimiters):
        if (rated := rating(*place)) > highest:
            best, highest = place, rated
        if highest == (math.inf, True, True):  # No later line can beat it.
            break
    if best:
        return best[0] + 1, best[1], cells[best[1]][best[0]]

    def fit(delimiter: str) -> tuple[float, int]:
        rows = list(filter(None, cells[delimiter]))
        return sum(map(as_row, rows)), sum(len(row) > 1 for row in rows)

    return 0, max(delimiters, key=fit), []


def _check_width(location: Location, width: int, most: int) -> None:
    if width > most:
        raise DistlbpError(f"{location} has {width:,} columns; the limit is {most:,}.")


def _joined(location: Location, parts: list[Batch], width: int, delimiter: str) -> list[Cells]:
    lines = [part.lines for part in parts]

    def place(row: int) -> str:
        return f"{location}, line {next(islice(chain(*lines), row, None))}"

    def column(index: int) -> Cells:
        chunks = [
            part.columns[index] if index < len(part.columns) else pa.repeat("", len(part.lines))
            for part in parts
        ]
        if any(pa.types.is_dictionary(chunk.type) for chunk in chunks):
            chunks = [chunk.dictionary_encode() for chunk in chunks]
            widest = max((chunk.type for chunk in chunks), key=lambda t: t.index_type.bit_width)
            values = pa.chunked_array([chunk.cast(widest) for chunk in chunks])
        else:
            values = pa.chunked_array(chunks, pa.string())
        return Cells(f"column {index + 1}", values, place, is_csv=delimiter != SPACES)

    return list(map(column, range(max([width, *(len(part.columns) for part in parts)]))))


def _parquet(location: Location, data: bytes, most: int) -> Table:
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError) as error:
        raise DistlbpError(f"{location} is a damaged Parquet file: {error}") from error
    _check_width(location, table.num_columns, most)
    header = [name for name in table.column_names if not name.startswith("__index_level_")]
    columns = [
        Cells(name, _decoded(values), lambda row: f"{location}, row {row + 1}")
        for name, values in zip(table.column_names, table.columns, strict=True)
        if name in header
    ]
    return Table(location, header, columns, "")


def _decoded(values: Any) -> Any:
    """Parquet's dictionaries may list their values in any order, and some that no row has."""
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


@contextmanager
def _sheet(location: Location, data: bytes, as_header: Judge) -> Iterator[TextIO]:
    """A workbook's only sheet, or its only one with a header, as text with tabs."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_WORKBOOK_BYTES:,} bytes")
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a wrong size.
            text = io.StringIO(newline="")
            rows = ([_spelt(cell) for cell in row] for row in sheet.values)
            csv.writer(text, delimiter="\t").writerows(rows)
            if sheet.sheet_state == "visible" and text.getvalue().strip():
                sheets[sheet.title] = text.getvalue()
    except Exception as error:  # The library raises many types on damaged data.
        raise DistlbpError(
            f"{location} is a zip file, but not a readable .xlsx workbook ({error}). "
            "Give the table as .xlsx, Parquet or CSV."
        ) from error

    def has_header(text: str) -> bool:
        return len(_layout(text.splitlines()[: MAX_TITLE_LINES + 1], "\t", as_header, len)[2]) > 1

    sheets = {title: text for title, text in sheets.items() if has_header(text)} or sheets
    if len(sheets) > 1:
        raise DistlbpError(
            f"{location} has the sheets {some_of(sheets)}. Hide or delete all but the one to read."
        )
    yield io.StringIO("".join(sheets.values()), newline="")


def _spelt(cell: object) -> object:
    return np.format_float_positional(cell, trim="-") if isinstance(cell, float) else cell
