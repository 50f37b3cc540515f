"""The cells of a table: columns of text read as numbers, dates or flags, and text written safely.

What can be read in two ways is refused.
"""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.columns import plain_digits, plain_label, plain_text

#: Blanks among numbers and dates, as R, databases and spreadsheets write them. Text keeps them.
_MISSING = {"", "na", "<na>", "n/a", "#n/a", "nan", "nat", "null", "\\n", "none", "-", "."}
#: For each decimal mark, the marks that may set off thousands.
_GROUP_MARKS = {".": ", '\u2019\u00a0\u202f", ",": ". '\u2019\u00a0\u202f"}
#: A number under each decimal mark, in the syntax of Arrow's regular expressions.
_NUMBER = {
    mark: "^[-+\u2212]?"
    rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][-+]?\d{1,3})?$"
    for mark, groups in _GROUP_MARKS.items()
}
#: Leading zeros and very long integers mark identifiers, which a number would change.
_IDENTIFIER = r"^(?:0\p{Nd}+|[-+]?\p{Nd}{16,})$"
_FLAGS = {
    **dict.fromkeys(
        ("1", "+1", "true", "yes", "same", "genuine", "match", "mated", "target"), True
    ),
    **dict.fromkeys(("0", "-1", "false", "no", "different", "diff", "impostor", "imposter"), False),
    **dict.fromkeys(("mismatch", "nonmatch", "nomatch", "nonmated", "nontarget"), False),
}
_SAMPLE_ROWS = 50
#: What looks like a date. 1.2.10 and 01-02-03 are more often codes, so these need a longer form.
_DATE = re.compile(
    r"""^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,?\ )?
    (?P<date>\d{4}(?P<mark>[-/.:])\d\d?(?P=mark)\d\d?
      | \d\d?\.\ ?\d\d?\.\ ?\d{4} | \d\d\.\d\d\.\d\d
      | (?P<either>\d\d?-\d\d?-\d{4} | \d\d?/\d\d?/(?:\d\d){1,2})
      | (?:\w{1,4}[-/.,\ ]{1,2}[A-Z]{3,9} | [A-Z]{3,9}[-/.,\ ]{1,2}\w{1,4})[-/.,\ ]{1,2}\w{1,4})
    (?:(?:T|,?\ +)(?P<time>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?\s?(?:[AP]M)?
      \ ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?))?$""",
    re.VERBOSE | re.IGNORECASE,
)
#: These reduce a date to three words, such as 31 JAN 2004. Two-digit years mean 1940 to 2039.
_DATE_CHANGES = [
    (r"(?<=\d)(ST|ND|RD|TH)\b", ""),
    (r"\W+", " "),
    (r"\bSEPT\b", "SEP"),
    (r"^(?!\d{4})(.*) ([0-3]\d)$", r"\1 20\2"),
    (r"^(?!\d{4})(.*) ([4-9]\d)$", r"\1 19\2"),
]
_DATE_FORMATS = ["%Y %m %d", "%d %m %Y"]
_DATE_FORMATS += [
    form.format(m) for form in ("%d {} %Y", "{} %d %Y", "%Y {} %d") for m in ("%b", "%B")
]
#: Text that a spreadsheet would run. Leading apostrophes count, so that `from_text` is exact.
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


def _flag_key(text: str) -> str:
    """One spelling for a flag: ``Non-Match`` becomes ``nonmatch``, and ``1.0`` becomes ``1``."""
    return re.sub(r"(?<=[a-z])[-_ ]|(?<=\d)(?:[.,]0+)?(?:e\+0+)?$", "", plain_digits(text).lower())


def is_flag(text: str) -> bool:
    """Whether a cell says that a pair is genuine, or that it is not."""
    return _flag_key(text) in _FLAGS


def is_missing(text: str) -> bool:
    """Whether a cell among numbers or dates stands for a blank."""
    return text.lower() in _MISSING


def is_number(text: str) -> bool:
    """Whether a cell looks like a number, with either decimal mark."""
    return bool(
        re.fullmatch(r"[-+\u2212]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|nan|inf(?:inity)?)", text.lower())
    )


class Cells:
    """One column, as text or as any Arrow array. Each distinct value is converted once.

    Parameters
    ----------
    cells
        Strings, or a chunked Arrow array. A dictionary array must have no nulls, and must list
        only the values that occur, in order of appearance.
    place
        Names a row for an error message, given its position.
    is_csv
        Whether an apostrophe may have been put before a formula.
    """

    def __init__(
        self, name: str, cells: Any, place: Callable[[int], str], is_csv: bool = False
    ) -> None:
        self.name = name
        self.place = place
        self._is_csv = is_csv
        if not isinstance(cells, pa.ChunkedArray):
            cells = pa.chunked_array([pa.array(cells, pa.large_string())])
        self.values = cells

    def __len__(self) -> int:
        return len(self.values)

    def renamed(self, name: str) -> "Cells":
        other = copy(self)
        other.name = name
        return other

    def rows(self, start: int, stop: int) -> "Cells":
        values = self.values[start:stop]
        return Cells(self.name, values, lambda row: self.place(start + row), self._is_csv)

    @property
    def is_scalar(self) -> bool:
        """False for Parquet's columns of lists, records and bytes."""
        kind = self.values.type
        return not (pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))

    def _as_trimmed_text(self, values: Any) -> Any:
        """As one Arrow array of trimmed text."""
        if not self.is_scalar:
            raise DistlbpError(f"{self.place(0)}: {self.name} holds {self.values.type}, not text.")
        texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()).fill_null(""))
        if isinstance(texts, pa.ChunkedArray):
            texts = texts.combine_chunks()
        if self._is_csv:
            texts = _change_where(texts, pc.starts_with(texts, "'"), from_text)
        return texts

    def at(self, row: int) -> str:
        """The text of one cell."""
        return str(self._as_trimmed_text(self.values.slice(row, 1))[0])

    @property
    def _is_encoded(self) -> bool:
        return bool(pa.types.is_dictionary(self.values.type))

    @cached_property
    def _texts(self) -> Any:
        """Each row's text. This is cheaper than `distinct`, which hashes every value."""
        return self._as_trimmed_text(self.values)

    @cached_property
    def _joined_dictionaries(self) -> Any:
        """The chunks' dictionaries, end to end, as one dictionary array."""
        parts = pa.chunked_array([chunk.dictionary for chunk in self.values.chunks])
        return self._as_trimmed_text(parts).dictionary_encode()

    @cached_property
    def _encoded(self) -> tuple[Array, Any]:
        """Each row's code, and the distinct values as an Arrow array."""
        if not self._is_encoded:
            encoded = self._texts.dictionary_encode()
            return encoded.indices.to_numpy(), encoded.dictionary
        joined = self._joined_dictionaries
        # From the position in the joined dictionaries to that among the distinct values.
        new_codes = joined.indices.to_numpy()
        if len(joined.dictionary) < 2**15:
            new_codes = new_codes.astype(np.int16)
        codes = np.empty(len(self), new_codes.dtype)
        row = 0
        for chunk in self.values.chunks:
            codes[row : row + len(chunk)] = new_codes.take(chunk.indices.to_numpy())
            new_codes = new_codes[len(chunk.dictionary) :]
            row += len(chunk)
        return codes, joined.dictionary

    @property
    def codes(self) -> Array:
        """Each row's position in `distinct`. The integers may be as narrow as 16 bits."""
        return self._encoded[0]

    @cached_property
    def distinct(self) -> list[str]:
        """The distinct values, in the order of their first rows."""
        return list(self._encoded[1].to_pylist())

    def refuse(self, values: Iterable[str], cause: str) -> None:
        """Raise an error about the first row that holds any of these."""
        is_faulty = self._rows_holding(values)
        if is_faulty.any():
            raise self.error_at(is_faulty, cause)

    def _rows_holding(self, values: Iterable[str]) -> Array:
        texts = self._joined_dictionaries.dictionary if self._is_encoded else self._texts
        found: Array = _as_numpy(pc.is_in(texts, pa.array(values, texts.type)))
        if self._is_encoded:
            return found[self.codes] if found.any() else np.zeros(len(self), bool)
        return found

    def blanks(self) -> Array:
        """Which rows are empty."""
        if self.values.type == pa.string() and not self.values.null_count:
            return _as_numpy(pc.equal(self.values, ""))  # Millions of scores are not copied.
        return self._rows_holding([""])

    def equals(self, other: "Cells") -> Array:
        """In which rows the two columns look the same."""
        both = _as_plain_text(pa.concat_arrays([self._encoded[1], other._encoded[1]]))
        ours, theirs = np.split(both.dictionary_encode().indices.to_numpy(), [len(self.distinct)])
        return np.asarray(ours[self.codes] == theirs[other.codes])

    def flags(self) -> Array:
        """Which rows say that a pair is genuine."""
        other = [value for value in self.distinct if not is_flag(value)]
        if other:
            raise self.error(other[0], "but must be 1 for a genuine pair and 0 for an impostor")
        return np.array([_FLAGS[_flag_key(value)] for value in self.distinct], bool)[self.codes]

    def floats(self) -> Array:
        """Like `numbers`, with ``inf`` too, and fast for millions of distinct values."""
        floats = np.empty(len(self))
        row = 0
        try:
            for chunk in self.values.chunks:
                floats[row : row + len(chunk)] = _as_numpy(chunk.cast(pa.float64(), safe=False))
                row += len(chunk)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return self.numbers(".,")
        return floats

    @property
    def are_numbers(self) -> bool:
        """Whether any of the first cells is a number, so that one slip does not make it text."""
        sample = self._as_trimmed_text(self.values.slice(0, _SAMPLE_ROWS))
        return any(is_number(text) for text in sample.to_pylist())

    def error(self, value: str, cause: str) -> DistlbpError:
        """An error about the first row that holds `value`."""
        return self.error_at(self.codes == self.distinct.index(value), cause)

    def error_at(self, is_faulty: Array, cause: str) -> DistlbpError:
        """An error about the first faulty row."""
        row = int(np.argmax(is_faulty))
        value = self.at(row)
        shown = repr(value[:60]) if value else "blank"
        return DistlbpError(f"{self.place(row)}: {self.name} is {shown}, {cause}.")

    @cached_property
    def _is_filled(self) -> Array:
        texts = pc.ascii_lower(self._encoded[1])
        return ~_as_numpy(pc.is_in(texts, pa.array(_MISSING, texts.type)))

    @cached_property
    def _filled(self) -> Any:
        return self._encoded[1].filter(self._is_filled)

    @cached_property
    def filled(self) -> list[str]:
        """The distinct values that do not stand for a blank."""
        return list(self._filled.to_pylist())

    @property
    def is_blank(self) -> bool:
        """Whether every value stands for a blank."""
        return not len(self._filled)

    def first_with(self, pattern: str) -> str:
        """The first of `filled` in which a regular expression is found, or ""."""
        found = _matching(self._filled, pattern)
        return str(self._filled[found.argmax()]) if found.any() else ""

    @cached_property
    def decimal_marks(self) -> list[str]:
        """The decimal marks under which every value is a number."""
        # A sample rules out most columns of text at little cost.
        parts = self._filled[:_SAMPLE_ROWS], self._filled[_SAMPLE_ROWS:]
        return [
            mark
            for mark, number in _NUMBER.items()
            if all(_matching(part, number).all() for part in parts if len(part))
        ]

    def text(self, change: Callable[[str], str] | None = None) -> "pd.Series[str]":
        """The column as `plain_text`, or with another change to each value."""
        if change is None:
            return pd.Series(_as_plain_text(self._texts), dtype="str")
        changed = pa.array(map(change, self.distinct), pa.large_string())
        return pd.Series(changed.take(self.codes), dtype="str")

    def paths(self) -> "pd.Series[str]":
        """The column with forward slashes, and otherwise spelt as it is."""
        return pd.Series(pc.replace_substring(self._texts, "\\", "/"), dtype="str")

    def labels(self) -> "pd.Series[str]":
        """The column as `plain_label`, with "" for whatever stands for a blank."""
        return self.text(lambda value: "" if is_missing(value) else plain_label(value))

    def first_other_than_number(self) -> str:
        """The first value that is no number, under the decimal mark that fits for longest."""
        firsts = (_matching(self._filled, number).argmin() for number in _NUMBER.values())
        return str(self._filled[max(firsts)])

    def numbers(self, usual_marks: Collection[str]) -> Array:
        """The column as float64, NaN for blanks. `usual_marks` settles the likes of 1,234."""
        marks = self.decimal_marks
        if not marks:
            value = self.first_other_than_number()
            raise self.error(value, "which is not a number written like the others")
        value = self.first_with("[.,]") if len(marks) > 1 else ""
        if value:
            marks = list(usual_marks)
            if len(marks) != 1:
                raise self.error(
                    value,
                    "where the mark may set off decimals or thousands. "
                    "Write no mark for thousands, and more or fewer than three decimals",
                )
        return self._for_each_row(_parse_numbers(self._filled, marks[0]), np.nan)

    def require_filled(self, cause: str) -> None:
        if not self._is_filled.all():
            raise self.error_at(~self._is_filled[self.codes], cause)

    def typed(self, usual_marks: Collection[str]) -> "Array | pd.Series[str]":
        """The column as int64, float64, datetime64 or text: the first that holds every value."""
        if self.is_blank or self.first_with(_IDENTIFIER):
            return self.text()
        if self.decimal_marks:
            numbers = self.numbers(usual_marks)
            if not np.isinf(numbers).any():
                is_whole = (np.abs(numbers) < 2**53).all() and (numbers == np.round(numbers)).all()
                return numbers.astype(np.int64) if is_whole else numbers
        sample = self._filled[:_SAMPLE_ROWS].to_pylist()
        if any(map(_DATE.fullmatch, sample)):
            day_first, month_first = _read_dates(sample)
            if day_first.fillna(month_first).notna().mean() > 0.5:
                return self._dates(*_read_dates(self.filled))
        if _matching(self._filled, "(?i)^(?:true|false)$").all():
            return self.text(str.lower)  # Spreadsheets save these in capitals.
        return self.text()

    def _dates(self, day_first: pd.Series, month_first: pd.Series) -> Array:
        is_other = day_first.isna() & month_first.isna()
        if is_other.any():
            raise self.error(
                self.filled[is_other.argmax()],
                "which is not a date like the others. Write 2004-01-31, or a blank",
            )
        complete = [dates for dates in (day_first, month_first) if dates.notna().all()]
        if not complete or not complete[0].equals(complete[-1]):
            raise self.error(
                self.filled[(day_first != month_first).argmax()],
                "and the column does not settle whether days or months come first. "
                "Write dates as year-month-day, such as 2004-01-31",
            )
        return self._for_each_row(
            complete[0].to_numpy("datetime64[us]"), np.datetime64("NaT", "us")
        )

    def _for_each_row(self, values: Array, blank: object) -> Array:
        """Expand one value for each of `filled` to one for each row."""
        distinct = np.full(len(self._is_filled), blank, values.dtype)
        distinct[self._is_filled] = values
        return distinct[self.codes]


def _as_numpy(values: Any) -> Array:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _matching(texts: Any, pattern: str) -> Array:
    return _as_numpy(pc.match_substring_regex(texts, pattern))


def _parse_numbers(numbers: Any, mark: str) -> Array:
    """float64, from texts that are numbers under this decimal mark."""
    if mark == ".":
        with suppress(pa.ArrowInvalid):  # Few numbers have any other mark.
            return _as_numpy(numbers.cast(pa.float64()))
    changes = dict.fromkeys(_GROUP_MARKS[mark], "") | {mark: ".", "\u2212": "-"}
    for old, new in changes.items():
        numbers = pc.replace_substring(numbers, old, new)
    return _as_numpy(numbers.cast(pa.float64()))


def _change_where(texts: Any, is_chosen: Any, change: Callable[[str], str]) -> Any:
    """An Arrow array of text, with only the chosen values passed through Python."""
    if not pc.any(is_chosen).as_py():
        return texts
    chosen = texts.filter(is_chosen).dictionary_encode()
    changed = pa.array(map(change, chosen.dictionary.to_pylist()), texts.type)
    return pc.replace_with_mask(texts, is_chosen, changed.take(chosen.indices))


def _as_plain_text(texts: Any) -> Any:
    return _change_where(texts, pc.invert(pc.string_is_ascii(texts)), plain_text)


def usual_marks(columns: Iterable[Cells], may_use_commas: bool) -> Collection[str]:
    """The decimal marks that a table's numbers show it to use, or else may use."""
    numeric = [cells for cells in columns if cells.decimal_marks]
    shown = {cells.decimal_marks[0] for cells in numeric if len(cells.decimal_marks) == 1}
    if shown:
        return shown
    has_commas = any(cells.first_with(",") for cells in numeric)
    return ".," if may_use_commas or has_commas else "."


def _read_dates(values: list[str]) -> list[pd.Series]:
    """The values as UTC times, read once with days first and once with months first.

    The two differ only for forms such as 01/02/2004. What is no date is NaT.
    """
    parts = pd.Series(values, dtype=object).str.upper().str.extract(_DATE)
    dates = parts["date"]
    for old, new in _DATE_CHANGES:
        dates = dates.str.replace(old, new, regex=True)
    times = pd.to_datetime(
        "2000-01-01 " + parts["time"].fillna("00:00"), format="mixed", utc=True, errors="coerce"
    )
    time_of_day = (times - pd.Timestamp("2000-01-01", tz="UTC")).dt.as_unit("us")
    day_first = pd.Series(pd.NaT, dates.index, "datetime64[us]")
    for form in _DATE_FORMATS:
        unread = dates[day_first.isna()]
        day_first = day_first.fillna(pd.to_datetime(unread, format=form, errors="coerce"))
    is_ambiguous = parts["either"].notna()
    month_first = pd.to_datetime(dates[is_ambiguous], format="%m %d %Y", errors="coerce")
    return [day_first + time_of_day, day_first.mask(is_ambiguous, month_first) + time_of_day]
