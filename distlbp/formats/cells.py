"""Columns of text to numbers and dates. What can be read in two ways is refused."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.columns import plain_text
from distlbp.formats.dates import read_date

#: Blanks among numbers and dates, as R, databases and spreadsheets write them. Text keeps them.
_MISSING = {"", "na", "<na>", "n/a", "#n/a", "nan", "nat", "null", "\\n", "none", "-", "."}
_GROUP_MARKS = {".": ", '\u2019\u00a0\u202f", ",": ". '\u2019\u00a0\u202f"}
#: For each decimal mark, any number of numbers with a line break after each.
_NUMBERS = {
    mark: re.compile(
        rf"(?:[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?\n)*+",
        re.ASCII,
    )
    for mark, groups in _GROUP_MARKS.items()
}
#: Leading zeros and very long integers mark identifiers, which a number would change.
_IDENTIFIER = re.compile(r"^(?:0\d+|[-+]?\d{16,})$", re.MULTILINE)
_DATE_SAMPLE = 50


class Cells:
    """One column as text. Each distinct value is converted once.

    Parameters
    ----------
    place
        Names a row for an error message, given its position.
    """

    def __init__(self, name: str, cells: Sequence[str], place: Callable[[int], str]) -> None:
        self.name = name
        self._place = place
        self._codes, distinct = pd.factorize(np.array(cells, object))
        self.distinct: list[str] = distinct.tolist()

    def error(self, value: str, cause: str) -> DistlbpError:
        """An error about the first row that holds `value`."""
        return self.error_at(self._codes == self.distinct.index(value), cause)

    def error_at(self, is_faulty: Array, cause: str) -> DistlbpError:
        """An error about the first faulty row."""
        row = int(np.argmax(is_faulty))
        value = self.distinct[self._codes[row]]
        shown = repr(value[:60]) if value else "blank"
        return DistlbpError(f"{self._place(row)}: {self.name} is {shown}, {cause}.")

    @cached_property
    def filled(self) -> list[str]:
        """The distinct values that do not stand for a blank."""
        return [value for value in self.distinct if value.lower() not in _MISSING]

    @cached_property
    def _lines(self) -> str:
        return "".join(value.replace("\n", "\r") + "\n" for value in self.filled)

    @cached_property
    def decimal_marks(self) -> list[str]:
        """The decimal marks under which every value is a number."""
        return [mark for mark, numbers in _NUMBERS.items() if numbers.fullmatch(self._lines)]

    def text(self, change: Callable[[str], str] = plain_text) -> "pd.Series[str]":
        values = [change(value) for value in self.distinct]
        return pd.Series(np.array(values, object)[self._codes], dtype=str)

    def labels(self) -> "pd.Series[str]":
        """The column as text, with "" for whatever stands for a blank."""
        return self.text(lambda value: "" if value.lower() in _MISSING else plain_text(value))

    def numbers(self, usual_marks: Collection[str]) -> Array:
        """The column as float64, NaN for blanks. `usual_marks` settles the likes of 1,234."""
        marks = self.decimal_marks
        if not marks:
            fitting = max((p.match(self._lines) for p in _NUMBERS.values()), key=_length)
            value = self.filled[self._lines.count("\n", 0, _length(fitting))]
            raise self.error(value, "which is not a number written like the others")
        if len(marks) > 1 and (value := next(filter(re.compile("[.,]").search, self.filled), "")):
            marks = list(usual_marks)
            if len(marks) != 1:
                raise self.error(
                    value,
                    "where the mark may set off decimals or thousands. "
                    "Write no mark for thousands, and more or fewer than three decimals",
                )
        plain = str.maketrans(marks[0] + "\u2212", ".-", _GROUP_MARKS[marks[0]])
        return self._spread(np.array(self._lines.translate(plain).split(), np.float64), np.nan)

    def require_filled(self, cause: str) -> None:
        if len(self.filled) < len(self.distinct):
            raise self.error(next(v for v in self.distinct if v.lower() in _MISSING), cause)

    def typed(self, usual_marks: Collection[str]) -> "Array | pd.Series[str]":
        """The column as int64, float64, datetime64 or text: the first that holds every value."""
        if not self.filled or _IDENTIFIER.search(self._lines):
            return self.text()
        if self.decimal_marks and not np.isinf(numbers := self.numbers(usual_marks)).any():
            is_whole = (np.abs(numbers) < 2**53).all() and (numbers == np.round(numbers)).all()
            return numbers.astype(np.int64) if is_whole else numbers
        sample = self.filled[:_DATE_SAMPLE]
        if 2 * sum(any(read_date(value)) for value in sample) > len(sample):
            return self._dates()
        if all(value.lower() in ("true", "false") for value in self.filled):
            return self.text(str.lower)  # Spreadsheets save these in capitals.
        return self.text()

    def _dates(self) -> Array:
        readings = [read_date(value) for value in self.filled]
        for value, reading in zip(self.filled, readings, strict=True):
            if not any(reading):
                raise self.error(
                    value, "which is not a date like the others. Write 2004-01-31, or a blank"
                )
        orders = [dates for dates in zip(*readings, strict=True) if all(dates)]
        if len(set(orders)) != 1:
            value = next(v for v, r in zip(self.filled, readings, strict=True) if len(set(r)) > 1)
            raise self.error(
                value,
                "and the column does not settle whether days or months come first. "
                "Write dates as year-month-day, such as 2004-01-31",
            )
        return self._spread(np.array(orders[0], "datetime64[us]"), np.datetime64("NaT", "us"))

    def _spread(self, values: Array, blank: object) -> Array:
        """One value for each of `filled`, to one for each row."""
        distinct = np.full(len(self.distinct), blank, values.dtype)
        distinct[[value.lower() not in _MISSING for value in self.distinct]] = values
        return distinct[self._codes]


def _length(match: re.Match[str] | None) -> int:
    return match.end() if match else 0
