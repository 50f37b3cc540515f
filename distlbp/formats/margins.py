"""The lines that spreadsheets add to a table of numbers: units above it, and a total below."""

import re
from collections.abc import Sequence

import numpy as np

from distlbp.errors import DistlbpError
from distlbp.formats.cells import is_missing, is_number
from distlbp.formats.tables import Table

_TOTAL = re.compile(r"(?:(?:grand|sub)[- ]?)?totals?:?", re.IGNORECASE)
#: These may be names too, so only the numbers can tell.
_SUM_OR_MEAN = re.compile(r"(?:sum|mean|average|avg):?", re.IGNORECASE)
_BRACKETED = re.compile(r"\(.*\)|\[.*\]")


def without_margins(table: Table, numeric: Sequence[int]) -> Table:
    """The table's own rows. `numeric` are the positions of the columns that hold numbers."""
    if len(table) > 1 and table.header and _starts_with_units(table, numeric):
        table = table.rows(1, len(table))
    if len(table) > 2 and _ends_in_total(table, numeric):
        table = table.rows(0, len(table) - 1)
    return table


def _starts_with_units(table: Table, numeric: Sequence[int]) -> bool:
    """A row that names an image, or is marked as missing as others are, is a failed embedding."""
    first = table.columns[numeric[0]]
    if is_number(unit := first.at(0)) or (is_missing(unit) and unit != "-"):
        return False
    others = set(range(len(table.columns))).difference(numeric)
    labels = [table.columns[n].at(0) for n in others if table.columns[n].is_scalar]
    return (
        not any(is_number(table.columns[n].at(0)) for n in numeric)
        and all(is_missing(label) or _BRACKETED.fullmatch(label) for label in labels)
        and first.codes[0] not in first.codes[1:]
    )


def _ends_in_total(table: Table, numeric: Sequence[int]) -> bool:
    last = len(table) - 1
    others = sorted(set(range(len(table.columns))).difference(numeric[1:]))
    words = [table.columns[n].at(last) for n in others if table.columns[n].is_scalar]
    is_named = any(map(_TOTAL.fullmatch, words))
    if not is_named and not any(map(_SUM_OR_MEAN.fullmatch, words)):
        return False
    given = [table.columns[n] for n in numeric if is_number(table.columns[n].at(last))]
    if not given:
        return False
    numbers = np.array([cells.floats() for cells in given])
    sums = np.nansum(numbers[:, :-1], axis=1)
    # A spreadsheet may round a total to two decimals.
    if any(np.allclose(numbers[:, -1], sums / count, 1e-3, 0.006) for count in (1, last)):
        return True
    if is_named:
        raise DistlbpError(
            f"{table.columns[0].place(last)} is called a total, but its numbers are not the sums "
            "of those above. Remove the line, or if it is an image's, give it another name."
        )
    return False
