"""The one reader of tables: delimited text, xlsx or Parquet.

It finds the header and the delimiter, and gives each column as `Cells`. What the columns mean is
left to its callers. Arrow parses regular blocks of text, and Python's csv module the rest.
"""

import csv
import io
import math
import re
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, product, zip_longest
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells, is_missing, is_number
from distlbp.formats.files import (
    MAX_LINE_LENGTH,
    check_line,
    checked_lines,
    counted,
    log_reading,
    parsed_ahead,
    refuse_other_formats,
    text_stream,
    unpacking,
)
from distlbp.locations import Location

MAX_TITLE_LINES = 100
MAX_COLUMNS = 1_000
MAX_NAME_BYTES = 200
#: The limits for a table of embeddings.
MAX_WIDE_COLUMNS = 66_000
MAX_WIDE_LINE_LENGTH = 2_000_000
#: After decompression.
MAX_WORKBOOK_BYTES = 2**30

#: As a delimiter, this stands for any run of spaces and tabs.
SPACES = " "
DELIMITERS = "\t;|," + SPACES

#: Rates the cells of one line: the higher, the more they look like a header, or like a row.
LineRating = Callable[[list[str]], float]

_PARQUET_MAGIC = b"PAR1"
_ZIP_MAGIC = b"PK\3\4"
_BLOCK_CHARACTERS = 2**21
_BATCH_CELLS = 2**18
_SAMPLE_ROWS = 20
_SIMPLY_QUOTED = r'^(?:"[^"]*"|[^"]*)$'
_WORD = re.compile(r'"([^"]*)"(?!\S)|([^ \t\r\n]+)')
#: A spreadsheet's error values, such as #N/A and #DIV/0!, are cells and not comments.
_COMMENT = re.compile(r"\s*#(?!(?i:N/A|N/D|NV)\b|[A-Z][A-Z/0]+[!?])")
_TOTAL = re.compile(r"(?:(?:grand|sub)[- ]?)?totals?:?", re.IGNORECASE)
#: These may be people's names too, so only the numbers can tell.
_SUM_OR_MEAN = re.compile(r"(?:sum|mean|average|avg):?", re.IGNORECASE)
_BRACKETED = re.compile(r"\(.*\)|\[.*\]")


@dataclass(frozen=True)
class Table:
    """The columns of a file, not yet interpreted.

    Attributes
    ----------
    header : the columns' titles; empty if the file has none
    delimiter : empty for Parquet
    left_out : the lines that are not rows, in words, such as "2 comment lines"
    """

    location: Location
    header: list[str]
    columns: list[Cells]
    delimiter: str
    left_out: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def row(self, position: int) -> list[str]:
        """The cells of a row that are not blank."""
        cells = [column.at(position) for column in self.columns]
        return [cell for cell in cells if cell]

    def rows(self, start: int, stop: int) -> "Table":
        return replace(self, columns=[column.rows(start, stop) for column in self.columns])

    def title(self, position: int) -> str:
        """What messages call a column: its title, or else its number."""
        title = self.header[position] if self.header else ""
        return title or f"column {position + 1}"

    def named(self, names: Sequence[str]) -> dict[str, Cells]:
        """The columns under these names, without those that have neither a title nor a value."""
        names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
        titles = self.header or names
        for name, count in Counter(names).items():
            if count > 1:
                same = [repr(titles[n]) for n in range(len(names)) if names[n] == name]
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

    def log(self, what: str, *details: str) -> None:
        """Log what was read from the table, and which of its lines were left out."""
        log_reading(self.location, what, details, self.left_out)


def read_table(
    location: Location,
    as_header: LineRating,
    as_row: LineRating,
    *,
    is_wide: bool = False,
    has_repeats: bool = False,
) -> Table:
    """Read a file, plain or ``.gz``, whose format is known by its first bytes.

    Parameters
    ----------
    as_header
        The header is the first of the lines that this rates highest, if above 0.
    as_row
        Without a header, the delimiter is the one under which this rates the first lines highest.
    is_wide
        Apply the higher limits of a table of embeddings.
    has_repeats
        Names recur on many lines, so text columns are dictionary-encoded to save memory.
    """
    max_columns = MAX_WIDE_COLUMNS if is_wide else MAX_COLUMNS
    max_length = MAX_WIDE_LINE_LENGTH if is_wide else MAX_LINE_LENGTH
    with unpacking(location) as stream:
        data = stream.read(16)
        refuse_other_formats(location, data)
        if data.startswith((_PARQUET_MAGIC, _ZIP_MAGIC)):
            data += stream.read()
    if data.startswith(_PARQUET_MAGIC):
        return _read_parquet(location, data, max_columns)

    is_workbook = data.startswith(_ZIP_MAGIC)
    opened = _open_sheet(location, data, as_header) if is_workbook else text_stream(location)
    with opened as text:
        first_lines = list(islice(checked_lines(location, text, max_length), MAX_TITLE_LINES + 1))
        layout = _find_layout(first_lines, "\t" if is_workbook else DELIMITERS, as_header, as_row)
        _check_width(location, len(layout.header), max_columns)
        parser = _TextParser(location, layout, max_length)
        batches = []
        for batch in parser.parse(first_lines, text, has_repeats):
            _check_width(location, len(batch.columns), max_columns)
            batches.append(batch)
    columns = _join_batches(location, batches, layout)
    left_out = tuple(counted(count, kind) for kind, count in parser.skipped.items() if count)
    return Table(location, layout.header, columns, layout.delimiter, left_out)


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without its trailing blanks."""
    if delimiter == SPACES:
        if _COMMENT.match(line):
            return []
        return _trim([quoted or word for quoted, word in _WORD.findall(line)])
    try:
        return _trim(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:  # A cell is too long, so this is not the delimiter.
        return []


def _trim(cells: list[str]) -> list[str]:
    row = [cell.strip() for cell in cells]
    while row and not row[-1]:
        row.pop()
    return row


def _check_width(location: Location, width: int, max_columns: int) -> None:
    if width > max_columns:
        raise DistlbpError(f"{location} has {width:,} columns; the limit is {max_columns:,}.")


class _TextLayout(NamedTuple):
    #: The header and the title lines above it.
    lines_above_rows: int
    delimiter: str
    header: list[str]


def _find_layout(
    lines: list[str], delimiters: str, as_header: LineRating, as_row: LineRating
) -> _TextLayout:
    """Try each of a file's first lines as the header, under each delimiter."""
    cells = {each: [split_line(line, each) for line in lines] for each in delimiters}

    def rate_header(index: int, delimiter: str) -> tuple[float, bool, bool]:
        """Ties go to a delimiter other than spaces, and to one that splits the next line too."""
        line = lines[index]
        row = cells[delimiter][index]
        below = next(filter(None, cells[delimiter][index + 1 :]), row)
        # Spaces separate the words of titles too, and a comment may hold anything.
        is_prose = delimiter == SPACES and any(mark in line for mark in ",;|")
        is_doubtful = delimiter == SPACES or line.startswith("#")
        if not row or is_prose or (is_doubtful and not 1 < len(row) == len(below)):
            return 0, False, False
        return as_header(row), delimiter != SPACES, (len(row) > 1) == (len(below) > 1)

    def rate_rows(delimiter: str) -> tuple[float, int]:
        rows = [row for row in cells[delimiter] if row]
        return sum(as_row(row) for row in rows), sum(len(row) > 1 for row in rows)

    best = None
    best_rating = (0.0, True, True)
    for index, delimiter in product(range(len(lines)), delimiters):
        rating = rate_header(index, delimiter)
        if rating > best_rating:
            best = _TextLayout(index + 1, delimiter, cells[delimiter][index])
            best_rating = rating
        if best_rating == (math.inf, True, True):  # No later line can beat it.
            break
    return best or _TextLayout(0, max(delimiters, key=rate_rows), [])


class _RowBatch(NamedTuple):
    """Rows, as the line on which each starts and an Arrow array of text for each column."""

    lines: Sequence[int]
    columns: list[Any]


class _TextParser:
    """Parses delimited text to batches of rows, and counts the lines that are not rows."""

    def __init__(self, location: Location, layout: _TextLayout, max_length: int) -> None:
        self.location = location
        self.lines_above_rows = layout.lines_above_rows
        self.delimiter = layout.delimiter
        self.header = layout.header
        self.max_length = max_length
        self.skipped: Counter[str] = Counter()
        #: The positions of the columns to dictionary-encode.
        self.encoded: set[int] = set()

    def parse(self, first_lines: list[str], rest: TextIO, has_repeats: bool) -> Iterator[_RowBatch]:
        """The rows of a file whose `first_lines` have been read already."""
        done = self.lines_above_rows
        titles = first_lines[:done][:-1]
        self.skipped["title line"] = sum(bool(line.strip(DELIMITERS + "\r\n")) for line in titles)
        if has_repeats:
            self.encoded = self._columns_without_fractions(first_lines[done:][:_SAMPLE_ROWS])
        blocks = parsed_ahead(self._parse_regular, self._blocks("".join(first_lines[done:]), rest))
        for block, columns in blocks:
            if columns:
                count = len(columns[0])
                yield _RowBatch(range(done + 1, done + 1 + count), columns)
                done += count
                continue
            lines = self._lines(block)
            later_lines: Iterable[str] = ()
            if '"' in block:  # A quoted cell may run on into the next block.
                later_lines = (line for later, _ in blocks for line in self._lines(later))
            yield from self._parse_irregular(chain(lines, later_lines), done)
            done += len(lines)

    def _columns_without_fractions(self, lines: list[str]) -> set[int]:
        rows = [split_line(line, self.delimiter) for line in lines]
        return {
            position
            for position, cells in enumerate(zip_longest(*rows, fillvalue=""))
            if not any(is_number(cell) and not cell.lstrip("-+").isdigit() for cell in cells)
        }

    def _blocks(self, start: str, rest: TextIO) -> Iterator[str]:
        """The text in blocks of whole lines."""
        block = start + rest.read(_BLOCK_CHARACTERS)
        while block:
            yield block + check_line(self.location, rest.readline(self.max_length), self.max_length)
            block = rest.read(_BLOCK_CHARACTERS)

    def _lines(self, block: str) -> list[str]:
        return list(checked_lines(self.location, io.StringIO(block, newline=""), self.max_length))

    def _parse_regular(self, block: str) -> list[Any] | None:
        """The columns, if each line is a row of one width and quotes only enclose whole cells."""
        columns = self._split_with_arrow(block)
        if columns is None:
            return None
        is_encoded = [pa.types.is_dictionary(column.type) for column in columns]
        texts = [each.dictionary if is_encoded[n] else each for n, each in enumerate(columns)]
        if '"' in block:
            for text in texts:
                if not pc.all(pc.match_substring_regex(text, _SIMPLY_QUOTED)).as_py():
                    return None
            texts = [pc.ascii_trim(text, '"') for text in texts]
        if self.delimiter != SPACES and (" " in block or "\t" in block):
            texts = [pc.ascii_trim_whitespace(text) for text in texts]
        if self._may_have_other_lines(texts, block):
            return None
        return [
            _dictionary_array(columns[n].indices, text) if is_encoded[n] else text
            for n, text in enumerate(texts)
        ]

    def _split_with_arrow(self, block: str) -> list[Any] | None:
        first_line = re.match(r"[^\r\n]*", block)
        width = first_line[0].count(self.delimiter) + 1 if first_line else 0
        odd_characters = "\0\ufeff\t" if self.delimiter == SPACES else "\0\ufeff"
        if any(character in block for character in odd_characters):
            return None
        if self.header and width != len(self.header):
            return None
        dictionary = pa.dictionary(pa.int32(), pa.string())
        types = {str(n): dictionary if n in self.encoded else pa.string() for n in range(width)}
        data = block.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=list(types), block_size=len(data), use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, quote_char=False, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        return [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        ]

    def _may_have_other_lines(self, texts: list[Any], block: str) -> bool:
        """Whether a block's columns show a line that may not be a plain row."""
        first = texts[0]
        if self.delimiter == SPACES:
            never_blank = texts  # A blank is a run of spaces.
        elif self.header:
            never_blank = [first]  # A blank may be an empty row.
        else:
            never_blank = [first, texts[-1]]  # A blank last column may be no column at all.
        if any(not pc.min(pc.binary_length(text)).as_py() for text in never_blank):
            return True
        if self.header and pc.any(pc.equal(first, self.header[0])).as_py():
            return True
        return "#" in block and bool(pc.any(pc.starts_with(first, "#")).as_py())

    def _parse_irregular(self, lines: Iterable[str], lines_above: int) -> Iterator[_RowBatch]:
        split = self._split_words if self.delimiter == SPACES else self._split_cells
        rows = ((line, row) for line, row in split(lines, lines_above) if self._keep(line, row))
        for first in rows:
            batch = [first, *islice(rows, _BATCH_CELLS // len(first[1]))]
            columns = zip_longest(*(row for _, row in batch), fillvalue="")
            numbers = array("q", (line for line, _ in batch))
            yield _RowBatch(numbers, [pa.array(column, pa.string()) for column in columns])

    def _keep(self, line: int, row: list[str]) -> bool:
        if not row:
            return False
        if row == self.header:  # Tables that were joined end to end repeat it.
            self.skipped["repeated header"] += 1
            return False
        if not self.header and _COMMENT.match(row[0]):
            self.skipped["comment line"] += 1
            return False
        if self.header and len(row) > len(self.header):
            raise DistlbpError(
                f"{self.location}, line {line}: there are {len(row)} cells, but the header has "
                f"{len(self.header)}. Name every column, and put quotes around a cell that holds "
                "the separator."
            )
        return True

    def _split_words(
        self, lines: Iterable[str], lines_above: int
    ) -> Iterator[tuple[int, list[str]]]:
        """Each line's number and cells, where spaces separate them."""
        for number, line in enumerate(lines, lines_above + 1):
            if _COMMENT.match(line):
                self.skipped["comment line"] += 1
            else:
                yield number, split_line(line, SPACES)

    def _split_cells(
        self, lines: Iterable[str], lines_above: int
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells. A quoted cell may span lines."""
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        first_line = lines_above + 1
        try:
            for cells in reader:
                last_line = lines_above + reader.line_num
                if last_line > first_line and self._is_several_rows(cells):
                    raise DistlbpError(
                        f"{self.location}, line {first_line}: a quote opens a cell that runs over "
                        f"the rows down to line {last_line}. Write the value in place of a ditto "
                        'mark, and a quote inside a cell as "".'
                    )
                yield first_line, _trim(cells)
                first_line = last_line + 1
        except csv.Error as error:
            raise DistlbpError(
                f"{self.location}, line {first_line}: a quoted cell does not end with its closing "
                f'quote ({error}). Write a quote inside a cell as "".'
            ) from error

    def _is_several_rows(self, cells: list[str]) -> bool:
        """Whether each line of a row has enough cells to be a row of its own."""
        lines = self.delimiter.join(cells).splitlines()
        return all(line.count(self.delimiter) >= len(cells) - 1 for line in lines if line)


def _dictionary_array(indices: Any, texts: Any) -> Any:
    if len(texts) < 2**15:
        indices = indices.cast(pa.int16(), safe=False)
    return pa.DictionaryArray.from_arrays(indices, texts, safe=False)


def _join_batches(location: Location, batches: list[_RowBatch], layout: _TextLayout) -> list[Cells]:
    lines = [batch.lines for batch in batches]

    def place(row: int) -> str:
        line = next(islice(chain(*lines), row, None))
        return f"{location}, line {line}"

    def join_column(index: int) -> Cells:
        chunks = [
            batch.columns[index] if index < len(batch.columns) else pa.repeat("", len(batch.lines))
            for batch in batches
        ]
        if any(pa.types.is_dictionary(chunk.type) for chunk in chunks):
            chunks = [chunk.dictionary_encode() for chunk in chunks]
            widest = max((chunk.type for chunk in chunks), key=lambda t: t.index_type.bit_width)
            values = pa.chunked_array([chunk.cast(widest) for chunk in chunks])
        else:
            values = pa.chunked_array(chunks, pa.string())
        return Cells(f"column {index + 1}", values, place, is_csv=layout.delimiter != SPACES)

    width = max([len(layout.header), *(len(batch.columns) for batch in batches)])
    return [join_column(index) for index in range(width)]


def _read_parquet(location: Location, data: bytes, max_columns: int) -> Table:
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError) as error:
        raise DistlbpError(f"{location} is a damaged Parquet file: {error}") from error
    _check_width(location, table.num_columns, max_columns)
    header = []
    columns = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        # Parquet's dictionaries may list their values in any order, and some that no row has.
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        # pandas' unnamed index holds either row numbers, or text that names the rows.
        is_index = name.startswith("__index_level_")
        if is_index and pa.types.is_integer(values.type):
            continue
        header.append("" if is_index else name)
        columns.append(Cells(name, values, lambda row: f"{location}, row {row + 1}"))
    return Table(location, header, columns, "")


@contextmanager
def _open_sheet(location: Location, data: bytes, as_header: LineRating) -> Iterator[TextIO]:
    """A workbook's only sheet, or its only one with a header, as tab-separated text."""
    try:
        sheets = _visible_sheets(data)
    except Exception as error:  # The library raises many types on damaged data.
        raise DistlbpError(
            f"{location} is a zip file, but not a readable .xlsx workbook ({error}). "
            "Give the table as .xlsx, Parquet or CSV."
        ) from error

    def has_header(text: str) -> bool:
        first_lines = text.splitlines()[: MAX_TITLE_LINES + 1]
        return len(_find_layout(first_lines, "\t", as_header, len).header) > 1

    sheets = {title: text for title, text in sheets.items() if has_header(text)} or sheets
    if len(sheets) > 1:
        raise DistlbpError(
            f"{location} has the sheets {some_of(sheets)}. Hide or delete all but the one to read."
        )
    yield io.StringIO("".join(sheets.values()), newline="")


def _visible_sheets(data: bytes) -> dict[str, str]:
    """By title, the text of each sheet that is neither hidden nor empty."""
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_WORKBOOK_BYTES:,} bytes")
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheets = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size.
        text = io.StringIO(newline="")
        rows = ([_without_exponent(cell) for cell in row] for row in sheet.values)
        csv.writer(text, delimiter="\t").writerows(rows)
        if sheet.sheet_state == "visible" and text.getvalue().strip():
            sheets[sheet.title] = text.getvalue()
    return sheets


def _without_exponent(cell: object) -> object:
    return np.format_float_positional(cell, trim="-") if isinstance(cell, float) else cell


def drop_units_and_total(table: Table, numeric: Sequence[int]) -> Table:
    """Leave out what spreadsheets add to a table of numbers: units above it, and a total below.

    `numeric` are the positions of the columns that hold the numbers.
    """
    left_out = list(table.left_out)
    if len(table) > 1 and table.header and _starts_with_units(table, numeric):
        table = table.rows(1, len(table))
        left_out.append("a line of units")
    if len(table) > 2 and _ends_in_total(table, numeric):
        table = table.rows(0, len(table) - 1)
        left_out.append("a line of totals")
    return replace(table, left_out=tuple(left_out))


def _other_cells(table: Table, row: int, excluded: Sequence[int]) -> list[str]:
    others = set(range(len(table.columns))).difference(excluded)
    return [table.columns[n].at(row) for n in others if table.columns[n].is_scalar]


def _starts_with_units(table: Table, numeric: Sequence[int]) -> bool:
    """A row that names an image, or is marked as missing as others are, is a failed embedding."""
    first = table.columns[numeric[0]]
    unit = first.at(0)
    if is_missing(unit) and unit != "-":
        return False
    if any(is_number(table.columns[n].at(0)) for n in numeric):
        return False
    labels = _other_cells(table, 0, numeric)
    if not all(is_missing(label) or _BRACKETED.fullmatch(label) for label in labels):
        return False
    return first.codes[0] not in first.codes[1:]


def _ends_in_total(table: Table, numeric: Sequence[int]) -> bool:
    last = len(table) - 1
    words = _other_cells(table, last, numeric[1:])  # The word may stand in the first of them.
    is_called_total = any(_TOTAL.fullmatch(word) for word in words)
    if not is_called_total and not any(_SUM_OR_MEAN.fullmatch(word) for word in words):
        return False
    summed = [table.columns[n] for n in numeric if is_number(table.columns[n].at(last))]
    if not summed:
        return False
    numbers = np.array([cells.floats() for cells in summed])
    sums = np.nansum(numbers[:, :-1], axis=1)
    # A spreadsheet may round a total to two decimals.
    if any(
        np.allclose(numbers[:, -1], each, rtol=1e-3, atol=0.006) for each in (sums, sums / last)
    ):
        return True
    if is_called_total:
        raise DistlbpError(
            f"{table.columns[0].place(last)} is called a total, but its numbers are not the sums "
            "of those above. Remove the line, or if it is an image's, give it another name."
        )
    return False
