"""A table, and its forms as CSV and LaTeX."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from distlbp.formats.spreadsheet import csv_text

MOST_ROWS = 120

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | dict.fromkeys([*map(chr, range(32)), "\x7f"], " ")
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the \\ that ends a row, these would be taken for its options.
        "[": "{[}",
        "*": "{*}",
        "−": "$-$",
        "×": r"$\times$",
    }
)


@dataclass(frozen=True)
class Number:
    """
    Attributes
    ----------
    value : None where there is no figure, and then `reason` may say why
    style : how the page shows it, after multiplying by `factor`. CSV holds the value itself.
    """

    value: float | None
    style: str = ","
    factor: float = 1
    interval: Sequence[float] | None = None
    reason: str = ""
    bold: bool = False

    @property
    def text(self) -> str:
        return "n/a" if self.value is None else self._shown(self.value)

    @property
    def interval_text(self) -> str:
        return " to ".join(map(self._shown, self.interval or ()))

    def _shown(self, value: float) -> str:
        return format(value * self.factor, self.style).replace("-", "−")


Rows: TypeAlias = list[list[str | Number]]


def rate(
    value: float | None,
    interval: Sequence[float] | None = None,
    reason: str = "",
    *,
    bold: bool = False,
) -> Number:
    return Number(value, ".2f", 100, interval, reason, bold)


@dataclass(frozen=True)
class Table:
    """
    Attributes
    ----------
    name : of its files
    rows : each column holds text alone, or numbers alone
    most : the rows that the page shows. CSV and LaTeX have all.
    bars : draw each rate as a bar too
    """

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Number]]
    caption: str = ""
    most: int = MOST_ROWS
    bars: bool = False
    #: The columns shown: those with any text or figure, or all if there are bars.
    columns: list[int] = field(init=False)

    def __post_init__(self) -> None:
        filled = [
            position
            for position, cells in enumerate(zip(*self.rows, strict=True))
            if self.bars or any(c if isinstance(c, str) else c.value is not None for c in cells)
        ]
        object.__setattr__(self, "columns", filled)

    @property
    def shown(self) -> Rows:
        return [[row[column] for column in self.columns] for row in self.rows[: self.most]]

    @property
    def footnotes(self) -> list[str]:
        """Why the figures that are shown as n/a are missing."""
        return _reasons([cell for row in self.shown for cell in row])

    @property
    def omissions(self) -> list[str]:
        """Why whole columns are missing. The first reason holds for the stricter ones too."""
        hidden = [cell for at, cell in enumerate(self.rows[0]) if at not in self.columns]
        return _reasons(hidden)[:1]

    def is_numeric(self, column: int) -> bool:
        return isinstance(self.rows[0][column], Number)

    def to_csv(self) -> bytes:
        """Rates are fractions, as in ``results.json``, and an interval is two more columns."""
        columns: list[list[object]] = []
        for title, cells in zip(self.header, zip(*self.rows, strict=True), strict=True):
            columns.append([title, *(c if isinstance(c, str) else c.value for c in cells)])
            intervals = [getattr(cell, "interval", None) for cell in cells]
            for end, suffix in enumerate(("low", "high") if any(intervals) else ()):
                columns.append([f"{title} {suffix}", *(i and i[end] for i in intervals)])
        return csv_text(zip(*columns, strict=True)).encode(errors="backslashreplace")

    def to_latex(self) -> bytes:
        """A ``tabular`` for the booktabs package."""
        alignment = "".join("r" if self.is_numeric(column) else "l" for column in self.columns)
        rows = [
            " & ".join(_latex(row[column]) for column in self.columns) + r" \\"
            for row in (self.header, *self.rows)
        ]
        lines = [
            f"% {_latex(self.title)}. {_latex(self.caption)}".rstrip(),
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            rows[0],
            r"\midrule",
            *rows[1:],
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join([*lines, ""]).encode(errors="backslashreplace")


def _reasons(cells: list[str | Number]) -> list[str]:
    missing = (cell for cell in cells if isinstance(cell, Number) and cell.value is None)
    return list(dict.fromkeys(cell.reason for cell in missing if cell.reason))


def _latex(cell: str | Number) -> str:
    if isinstance(cell, str):
        return cell.translate(_LATEX)
    text = rf"\textbf{{{_latex(cell.text)}}}" if cell.bold else _latex(cell.text)
    return rf"{text} {{\scriptsize ({_latex(cell.interval_text)})}}" if cell.interval else text
