"""Delimited text to columns. Arrow parses regular blocks, and Python's csv what people typed."""

import csv
import io
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from distlbp.errors import DistlbpError
from distlbp.formats.cells import is_number
from distlbp.formats.files import check_line, checked_lines, parsed_ahead
from distlbp.locations import Location

#: Any run of spaces and tabs.
SPACES = " "
DELIMITERS = "\t;|," + SPACES

_BLOCK_CHARACTERS = 2**21
_BATCH_CELLS = 2**18
_SAMPLE_ROWS = 20
_SIMPLY_QUOTED = r'^(?:"[^"]*"|[^"]*)$'
_WORD = re.compile(r'"([^"]*)"(?!\S)|([^ \t\r\n]+)')


class Batch(NamedTuple):
    """Rows, as the line on which each starts and an Arrow array of text for each column."""

    lines: Sequence[int]
    columns: list[Any]


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without its trailing blanks."""
    if delimiter == SPACES:
        words = [quoted or word for quoted, word in _WORD.findall(line)]
        return [] if line.lstrip().startswith("#") else _trimmed(words)
    try:
        return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:  # A cell is too long, so this is not the delimiter.
        return []


def batches(
    location: Location,
    start: list[str],
    text: TextIO,
    skipped: int,
    delimiter: str,
    header: list[str],
    longest: int,
    has_repeats: bool,
) -> Iterator[Batch]:
    """The rows of the lines `start` and of the rest of `text`, which follow `skipped` lines.

    With `has_repeats`, regular columns come as dictionary arrays, unless they hold fractions.
    """

    def blocks(block: str) -> Iterator[str]:
        while block := block + text.read(_BLOCK_CHARACTERS):
            yield block + check_line(location, text.readline(longest), longest)
            block = ""

    def lines_of(block: str) -> list[str]:
        return list(checked_lines(location, io.StringIO(block, newline=""), longest))

    rows_above = [split_line(line, delimiter) for line in start[:_SAMPLE_ROWS] if has_repeats]
    encoded = {
        index
        for index, cells in enumerate(zip_longest(*rows_above, fillvalue=""))
        if not any(is_number(cell) and not cell.lstrip("-+").isdigit() for cell in cells)
    }
    parsed = parsed_ahead(partial(_regular, delimiter, header, encoded), blocks("".join(start)))
    for block, columns in parsed:
        if columns:
            yield Batch(range(skipped + 1, skipped + 1 + len(columns[0])), columns)
            skipped += len(columns[0])
        else:
            lines = lines_of(block)
            # A quoted cell may run on into the next block.
            rest = (line for b, _ in parsed for line in lines_of(b)) if '"' in block else ()
            rows = _rows(location, chain(lines, rest), delimiter, skipped)
            yield from _irregular(location, rows, header)
            skipped += len(lines)


def _regular(delimiter: str, header: list[str], encoded: set[int], block: str) -> list[Any] | None:
    """The columns, if each line is a row of one width, and quotes only enclose whole cells."""
    first = re.match(r"[^\r\n]*", block)
    width = first[0].count(delimiter) + 1 if first else 0
    marks = "\0\ufeff" + "\t" * (delimiter == SPACES)
    if any(mark in block for mark in marks) or width != (len(header) or width):
        return None
    coded = pa.dictionary(pa.int32(), pa.string())
    types = {str(n): coded if n in encoded else pa.string() for n in range(width)}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data := block.encode()),
            pyarrow.csv.ReadOptions(column_names=[*types], block_size=len(data), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=False, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    texts = [column.dictionary if column.type == coded else column for column in columns]
    if '"' in block:
        if not all(pc.all(pc.match_substring_regex(t, _SIMPLY_QUOTED)).as_py() for t in texts):
            return None
        texts = [pc.ascii_trim(each, '"') for each in texts]
    if delimiter != SPACES and (" " in block or "\t" in block):
        texts = list(map(pc.ascii_trim_whitespace, texts))
    # Blanks may be an empty row, a run of spaces, or without a header no column at all.
    filled = texts if delimiter == SPACES else texts[:1] if header else texts[:1] + texts[-1:]
    if any(not pc.min(pc.binary_length(each)).as_py() for each in filled):
        return None
    if header and pc.any(pc.equal(texts[0], header[0])).as_py():
        return None
    if "#" in block and pc.any(pc.starts_with(texts[0], "#")).as_py():
        return None
    return [
        _narrow(column.indices, each) if column.type == coded else each
        for column, each in zip(columns, texts, strict=True)
    ]


def _narrow(indices: Any, texts: Any) -> Any:
    indices = indices.cast(pa.int16(), safe=False) if len(texts) < 2**15 else indices
    return pa.DictionaryArray.from_arrays(indices, texts, safe=False)


def _irregular(
    location: Location, rows: Iterator[tuple[int, list[str]]], header: list[str]
) -> Iterator[Batch]:
    # Tables joined end to end repeat the header. Without one, there may be comments.
    kept = ((n, row) for n, row in rows if (row != header if header else row[0][:1] != "#"))
    for first in kept:
        batch = [first, *islice(kept, _BATCH_CELLS // len(first[1]))]
        for line, row in batch:
            if header and len(row) > len(header):
                raise DistlbpError(
                    f"{location}, line {line}: there are {len(row)} cells, but the header has "
                    f"{len(header)}. Name every column, and put quotes around a cell that holds "
                    "the separator."
                )
        columns = zip_longest(*(row for _, row in batch), fillvalue="")
        lines = array("q", (line for line, _ in batch))
        yield Batch(lines, [pa.array(column, pa.string()) for column in columns])


def _rows(
    location: Location, lines: Iterable[str], delimiter: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, without its trailing blanks, and the line it starts on."""
    if delimiter == SPACES:
        rows = enumerate((split_line(line, SPACES) for line in lines), skipped + 1)
        yield from ((line, row) for line, row in rows if row)
        return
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
            if row := _trimmed(raw):
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise DistlbpError(
            f"{location}, line {line}: a quoted cell does not end with its closing quote "
            f'({error}). Write a quote inside a cell as "".'
        ) from error


def _trimmed(cells: list[str]) -> list[str]:
    row = list(map(str.strip, cells))
    while row and not row[-1]:
        row.pop()
    return row


def _is_several_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each line of a row has cells enough to be a row of its own."""
    lines = filter(None, delimiter.join(cells).splitlines())
    return all(line.count(delimiter) >= len(cells) - 1 for line in lines)
