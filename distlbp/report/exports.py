"""Tables as CSV and LaTeX, and the folders of exported files, which users may add to and edit."""

import hashlib
import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from distlbp.formats.spreadsheet import csv_text
from distlbp.locations import Location
from distlbp.runtime.progress import log

MOST_ROWS = 120

#: Lists each file that distlbp wrote, with the digest of what it wrote.
_RECORD = ".distlbp.json"
_LONGEST_STEM = 60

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
        "±": r"$\pm$",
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
    deviation: float | None = None

    @property
    def text(self) -> str:
        return "n/a" if self.value is None else self._shown(self.value)

    @property
    def spread(self) -> str:
        if self.deviation is not None:
            return f"± {self._shown(self.deviation)}"
        return " to ".join(map(self._shown, self.interval or ()))

    @property
    def spread_columns(self) -> dict[str, float]:
        ends = dict(zip(("low", "high"), self.interval or (), strict=False))
        return ends if self.deviation is None else {"deviation": self.deviation}

    def _shown(self, value: float) -> str:
        return format(value * self.factor, self.style).replace("-", "−")


Rows: TypeAlias = list[list[str | Number]]
#: A `Number` in %.
rate = partial(Number, style=".2f", factor=100)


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

    @cached_property
    def columns(self) -> list[int]:
        """Those shown: with any text or figure, or all if there are bars."""
        return [
            position
            for position, cells in enumerate(zip(*self.rows, strict=True))
            if self.bars or any(c if isinstance(c, str) else c.value is not None for c in cells)
        ]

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
        """Rates are fractions, as in ``results.json``, and their spread takes more columns."""
        columns: list[list[object]] = []
        for title, cells in zip(self.header, zip(*self.rows, strict=True), strict=True):
            columns.append([title, *(c if isinstance(c, str) else c.value for c in cells)])
            spreads = [getattr(cell, "spread_columns", {}) for cell in cells]
            for suffix in max(spreads, key=len):
                columns.append([f"{title} {suffix}", *(each.get(suffix) for each in spreads)])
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


def file_stem(name: str, taken: Container[str]) -> str:
    """A name that is safe on any file system and in LaTeX, and not yet taken."""
    stem = plain = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LONGEST_STEM].strip("-")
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
    recorded, present = _recorded(folder), set(folder.names())
    ours = {
        name: digest
        for name in present & {name for name, _ in recorded}
        if not (folder / name).is_folder()
        and (name, digest := _digest((folder / name).read())) in recorded
    }
    for name in sorted(present & files.keys() - ours.keys()):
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


def _recorded(folder: Location) -> set[tuple[str, str]]:
    try:
        return {(name, digest) for name, digest in json.loads((folder / _RECORD).read())}
    except (FileNotFoundError, ValueError, TypeError):
        return set()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _reasons(cells: list[str | Number]) -> list[str]:
    missing = (cell for cell in cells if isinstance(cell, Number) and cell.value is None)
    return list(dict.fromkeys(cell.reason for cell in missing if cell.reason))


def _latex(cell: str | Number) -> str:
    if isinstance(cell, str):
        return cell.translate(_LATEX)
    text = rf"\textbf{{{_latex(cell.text)}}}" if cell.bold else _latex(cell.text)
    spread = f"({cell.spread})" if cell.interval else cell.spread
    return rf"{text} {{\scriptsize {_latex(spread)}}}" if spread else text
