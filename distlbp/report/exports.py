"""The report's tables as CSV and LaTeX, and the folders that they and the plots are exported to.

Users may add files to those folders and edit what is there. Only a file that is still exactly as
distlbp wrote it is ever replaced or removed.
"""

import hashlib
import json
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from distlbp.formats.cells import csv_text
from distlbp.locations import Location
from distlbp.runtime.progress import log

#: The page shows at most this many rows of a table.
MAX_SHOWN_ROWS = 120

#: In each folder of exports: lists every file that distlbp wrote, with the digest of its content.
_RECORD = ".distlbp.json"
_MAX_STEM_LENGTH = 60

_LATEX_ESCAPES = str.maketrans(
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
        "±": r"$\pm$",
        "×": r"$\times$",
    }
)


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
    def interval_text(self) -> str:
        return " to ".join(self._format(end) for end in self.interval or ())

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
    def shown(self) -> list[TableRow]:
        """The cells that the page shows."""
        return [[row[column] for column in self.columns] for row in self.rows[: self.max_shown]]

    @property
    def footnotes(self) -> list[str]:
        """Why the figures that are shown as n/a are missing."""
        return _reasons([cell for row in self.shown for cell in row])

    @property
    def omissions(self) -> list[str]:
        """Why whole columns are left out. The first reason holds for the stricter rates too."""
        hidden = [cell for at, cell in enumerate(self.rows[0]) if at not in self.columns]
        return _reasons(hidden)[:1]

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

    def to_latex(self) -> bytes:
        """A ``tabular`` for the booktabs package."""
        alignment = "".join("r" if self.is_numeric(column) else "l" for column in self.columns)
        rows = [
            " & ".join(_latex(row[column]) for column in self.columns) + r" \\"
            for row in (self.header, *self.rows)
        ]
        note_cell = rf"\multicolumn{{{len(self.columns)}}}{{p{{0.9\linewidth}}}}"
        notes = [rf"{note_cell}{{{_latex(warning)}}} \\" for warning in self.warnings]
        lines = [
            f"% {_latex(self.title)}. {_latex(self.caption)}".rstrip(),
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            rows[0],
            r"\midrule",
            *rows[1:],
            r"\bottomrule",
            *notes,
            r"\end{tabular}",
        ]
        return "\n".join([*lines, ""]).encode(errors="backslashreplace")


def file_stem(name: str, taken: Container[str]) -> str:
    """A name that is safe on any file system and in LaTeX, and not yet taken."""
    stem = plain = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_MAX_STEM_LENGTH].strip("-")
    number = 1
    while stem in taken:
        number += 1
        stem = f"{plain}-{number}"
    return stem


def replace_exports(folder: Location, files: dict[str, bytes]) -> None:
    """Write these files and remove earlier exports. Any other or edited file is left alone."""
    if folder.exists() and not folder.is_folder():
        log.warning("%s is a file, so nothing is exported there.", folder)
        return
    present = set(folder.names())
    ours = _unedited_exports(folder, present)
    for name in sorted((present & files.keys()) - ours.keys()):
        log.warning(
            "%s is not as distlbp wrote it, so it is not brought up to date.", folder / name
        )
    written = {name: data for name, data in files.items() if name in ours or name not in present}
    # Recorded first, old and new, so that an interruption leaves no file unaccounted for.
    record = [*ours.items(), *((name, _digest(data)) for name, data in written.items())]
    (folder / _RECORD).write(json.dumps(record).encode())
    for name, data in written.items():
        (folder / name).write(data)
    for name in ours.keys() - written.keys():
        (folder / name).remove()


def _unedited_exports(folder: Location, present: set[str]) -> dict[str, str]:
    """The digests of those present files that are still as distlbp wrote them, by name."""
    try:
        recorded = {(name, digest) for name, digest in json.loads((folder / _RECORD).read())}
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    unedited = {}
    for name in present & {name for name, _ in recorded}:
        if not (folder / name).is_folder():
            digest = _digest((folder / name).read())
            if (name, digest) in recorded:
                unedited[name] = digest
    return unedited


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_empty(cell: str | Number) -> bool:
    return not cell if isinstance(cell, str) else cell.value is None


def _reasons(cells: Iterable[str | Number]) -> list[str]:
    """The distinct reasons why figures among these cells are missing."""
    missing = (cell for cell in cells if isinstance(cell, Number) and cell.value is None)
    return list(dict.fromkeys(cell.reason for cell in missing if cell.reason))


def _latex(cell: str | Number) -> str:
    if isinstance(cell, str):
        return cell.translate(_LATEX_ESCAPES)
    text = rf"\textbf{{{_latex(cell.text)}}}" if cell.bold else _latex(cell.text)
    interval = f"({cell.interval_text})" if cell.interval else ""
    small = f"{cell.deviation_text} {interval}".strip()
    return rf"{text} {{\scriptsize {_latex(small)}}}" if small else text
