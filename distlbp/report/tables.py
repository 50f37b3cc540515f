"""A table of the report and its cells, from which the page, CSV and LaTeX are all made."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import TypeAlias

import numpy as np

from distlbp.formats.cells import csv_text

#: The page shows at most this many rows of a table.
MAX_SHOWN_ROWS = 120
#: The page splits a table that has more columns than these, beside those that name its rows.
_MAX_SHOWN_COLUMNS = 9
_MAX_KEY_COLUMNS = 5
#: Where one of these columns has a single value, the page gives that in the caption instead.
_CAPTION_COLUMNS = ("Mask", "Rate")


@dataclass(frozen=True)
class Number:
    """A numeric cell of a table.

    Attributes
    ----------
    value : None where there is no figure, and then `reason` may say why
    style, factor : the page and LaTeX show ``format(value * factor, style)``; CSV holds the value
    interval : the ends of its confidence interval
    deviation : its standard deviation over seeds or folds
    """

    value: float | None
    style: str = ","
    factor: float = 1
    interval: Sequence[float] | None = None
    reason: str = ""
    bold: bool = False
    deviation: float | None = None

    @property
    def text(self) -> str:
        return "n/a" if self.value is None else self._format(self.value)

    @property
    def deviation_text(self) -> str:
        """Empty for a deviation that rounds to 0, which would read as a claim of certainty."""
        if self.deviation is None or self._format(self.deviation) == self._format(0):
            return ""
        return f"± {self._format(self.deviation)}"

    @property
    def interval_ends(self) -> list[str]:
        return [self._format(end) for end in self.interval or ()]

    @property
    def uncertainty(self) -> dict[str, float]:
        """The further CSV columns of this cell, by the suffixes of their titles."""
        columns = {}
        if self.interval:
            columns["low"], columns["high"] = self.interval
        if self.deviation is not None:
            columns["deviation"] = self.deviation
        return columns

    def _format(self, value: float) -> str:
        return format(value * self.factor, self.style).replace("-", "−")


TableRow: TypeAlias = list[str | Number]
#: A `Number` that is a fraction, shown in %.
percent = partial(Number, style=".2f", factor=100)


@dataclass(frozen=True)
class ReportTable:
    """A table of the report. The page leaves out one that has no rows.

    Attributes
    ----------
    name : the stem of its exported files
    rows : each column holds only text, or only numbers
    max_shown : the number of rows that the page shows. CSV and LaTeX have all.
    bars : draw each rate as a bar too
    warnings : reasons not to trust the figures. The page has them at its top, and LaTeX under the
        table, which is read without the page.
    """

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Number]]
    caption: str = ""
    max_shown: int = MAX_SHOWN_ROWS
    bars: bool = False
    warnings: Sequence[str] = ()

    @cached_property
    def columns(self) -> list[int]:
        """The positions of the columns that are shown: all if there are bars, else those in use."""
        return [
            position
            for position, cells in enumerate(zip(*self.rows, strict=True))
            if self.bars or not all(_is_empty(cell) for cell in cells)
        ]

    @property
    def key_columns(self) -> list[int]:
        """The leading columns of text, which name the rows. Each part of a split table has them."""
        leading = takewhile(lambda column: not self.is_numeric(column), self.columns)
        return list(leading)[:_MAX_KEY_COLUMNS]

    @property
    def caption_values(self) -> dict[str, str]:
        """By its column's title, each value that all shown rows share and the caption gives."""
        shared = {}
        for column in self.key_columns:
            values = {str(row[column]) for row in self.shown_rows}
            if self.header[column] in _CAPTION_COLUMNS and len(values) == 1:
                shared[self.header[column]] = values.pop()
        leaves_row_names = len(shared) < len(self.key_columns)
        return shared if self.caption and leaves_row_names else {}

    @property
    def page_parts(self) -> list[list[int]]:
        """The columns of each part that the page shows. Most tables have one part."""
        in_caption = self.caption_values
        keys = [column for column in self.key_columns if self.header[column] not in in_caption]
        others = self.columns[len(self.key_columns) :]
        count = max(1, math.ceil(len(others) / _MAX_SHOWN_COLUMNS))
        return [keys + part.tolist() for part in np.array_split(others, count)]

    @property
    def shown_rows(self) -> Sequence[Sequence[str | Number]]:
        return self.rows[: self.max_shown]

    @property
    def footnotes(self) -> list[str]:
        """Why the figures that are shown as n/a are missing."""
        return _reasons(row[column] for row in self.shown_rows for column in self.columns)

    @property
    def omission(self) -> str:
        """The first column that is left out for a reason. That holds for the stricter rates too."""
        for column, cell in enumerate(self.rows[0]):
            if column not in self.columns and _reasons([cell]):
                return f"There is no column “{self.header[column]}”. {_reasons([cell])[0]}"
        return ""

    def is_numeric(self, column: int) -> bool:
        return isinstance(self.rows[0][column], Number)

    def to_csv(self) -> bytes:
        """Rates are fractions, as in ``results.json``. Their uncertainty takes more columns."""
        columns: list[list[object]] = []
        for title, cells in zip(self.header, zip(*self.rows, strict=True), strict=True):
            values = [cell if isinstance(cell, str) else cell.value for cell in cells]
            columns.append([title, *values])
            extras = [cell.uncertainty for cell in cells if isinstance(cell, Number)]
            for suffix in ("low", "high", "deviation"):
                if any(suffix in each for each in extras):
                    columns.append([f"{title} {suffix}", *(each.get(suffix) for each in extras)])
        return csv_text(zip(*columns, strict=True)).encode(errors="backslashreplace")


def _is_empty(cell: str | Number) -> bool:
    return not cell if isinstance(cell, str) else cell.value is None


def _reasons(cells: Iterable[str | Number]) -> list[str]:
    """The distinct reasons why figures among these cells are missing."""
    missing = (cell for cell in cells if isinstance(cell, Number) and cell.value is None)
    return list(dict.fromkeys(cell.reason for cell in missing if cell.reason))
