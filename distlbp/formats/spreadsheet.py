"""Keeps text from running as a formula when a CSV file is opened in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

# Apostrophes that are already there count too, so that `from_text` is an exact inverse.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


def as_text(value: str) -> str:
    """Put an apostrophe before a text cell that a spreadsheet would run. Not for numbers.

    >>> as_text("=1+1"), as_text("Ann")
    ("'=1+1", 'Ann')
    """
    return f"'{value}" if _FORMULA.match(value) else value


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Rows as CSV, with every text cell through `as_text`."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()
