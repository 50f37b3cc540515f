"""CSV files with any usual separator, and perhaps a title above the header."""

import csv
from collections.abc import Iterator

from distlbp.errors import DistlbpError
from distlbp.locations import Location

MAX_TITLE_LINES = 100

_DELIMITERS = ",;\t|"


def possible_headers(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line's position, with each delimiter and the cells that it gives."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            yield (
                index,
                delimiter,
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)),
            )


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
