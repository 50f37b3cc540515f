r"""The report's tables as LaTeX that fits a page of the ``article`` class, with booktabs alone.

Nothing is shrunk. Intervals go under their rates, masks become headings, and long text is wrapped.
A table that is still too wide is transposed, or else split into parts. All widths are in ems,
so that they hold at 10, 11 and 12 pt, and are estimated from the widths of Computer Modern.
"""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import zip_longest
from typing import TypeAlias

import numpy as np

from distlbp.report.tables import Number, ReportTable

_Row: TypeAlias = Sequence[str | Number]
#: The columns of one part of a table: the width of each, by its position.
_Widths: TypeAlias = dict[int, float]

#: The narrowest line of `article`, which is that at 11 pt.
_LINE_WIDTH = 32.8
_COLUMN_GAP = 0.9
#: What the columns that name the rows may take, however many others there are: in all, and each.
_MIN_KEYS_WIDTH = 15.0
_MIN_KEY_WIDTH = 4.6
#: Text in any other column is wrapped beyond this.
_MAX_TEXT_WIDTH = 9.0
#: A part of a table is at most this many lines high, so that it fits a page.
_MAX_LINES = 35
_MAX_TRANSPOSED_ROWS = 6
_SMALL_SCALE = 0.82
_BOLD_SCALE = 1.16

#: Commands that a table defines if it uses them, unless the user's document has its own.
_COMMANDS = {
    r"\distlbprate": r"[2]{\begin{tabular}[t]{@{}r@{}}#1\\[-0.7ex]\scriptsize#2\end{tabular}}",
    # pdfLaTeX stops at a character that its fonts lack, so it gets the code point.
    r"\distlbpchar": r"[2]{\ifdefined\Umathchar#1\else{\scriptsize U+#2}\fi}",
}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Delta"
)
_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **dict.fromkeys([*map(chr, range(32)), "\x7f", "\xa0"], " "),
    **{
        letter: f"$\\{name}$"
        for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΔ", _GREEK.split(), strict=True)
    },
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": "{}`",  # After ! or ?, it would form a ligature.
    # After the \\ that ends a row, these would be taken for its options.
    "[": "{[}",
    "*": "{*}",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "²": "$^2$",
}
#: Beyond ASCII, pdfLaTeX's default fonts have these, and Latin letters with one of these accents.
_TYPESET_CHARACTERS = "ßæÆøØłŁœŒ–—“”\u0131\u2018\u2019"
_TYPESET_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_LAST_LATIN_LETTER = "ž"
_CODE_POINT_WIDTH = 3.5
#: The widths of characters, rounded up. Any other that can be typeset is at most 1.03 wide.
_WIDTHS = {
    **dict.fromkeys(string.ascii_uppercase + "&+=<>@−±×w", 0.79),
    **dict.fromkeys('bdhknpquvxy"', 0.56),
    **dict.fromkeys(string.digits + "acegoz/\\*$?{}^~_", 0.5),
    **dict.fromkeys("frstjI()", 0.4),
    **dict.fromkeys("il.,:;'`![]|", 0.28),
    **dict.fromkeys("m%#", 0.84),
    **dict.fromkeys(" -", 0.34),
    "M": 0.92,
    "W": 1.03,
}


def to_latex(table: ReportTable) -> bytes:
    r"""The text of a file for ``\input``: one ``tabular``, or several under each other."""
    blocks = list(_choose_layout(table).tabulars())
    blocks += [_format_text(warning, _LINE_WIDTH) for warning in table.warnings]
    body = "\\par\\medskip\n\\noindent ".join(blocks)
    comment = " ".join(f"{table.title}. {table.caption}".split())
    lines = [
        "% " + "".join(character for character in comment if character.isprintable()),
        r"\begingroup",
        *(rf"\providecommand{{{name}}}{code}%" for name, code in _COMMANDS.items() if name in body),
        rf"\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2}em}}%",
        rf"\par\noindent{body}\par",
        r"\endgroup",
    ]
    return "\n".join([*lines, ""]).encode(errors="backslashreplace")


@dataclass(frozen=True)
class _Layout:
    """The cells of a table, and the parts that it is split into.

    Attributes
    ----------
    header, body : rows of cells
    keys : the number of leading columns that name the rows, and that each part repeats
    headings : for each row of the body, the heading that it stands under; or none at all
    """

    header: Sequence[_Row]
    body: Sequence[_Row]
    keys: int
    headings: Sequence[str] = ()

    def transposed(self) -> "_Layout":
        rows = list(zip(*self.header, *self.body, strict=True))
        return _Layout(rows[: self.keys], rows[self.keys :], len(self.header))

    def with_headings(self) -> "_Layout":
        """The same table, with its first column as headings between the rows."""
        headings = [f"{self.header[0][0]}: {row[0]}" for row in self.body]
        header = [row[1:] for row in self.header]
        return _Layout(header, [row[1:] for row in self.body], self.keys - 1, headings)

    @cached_property
    def natural_widths(self) -> list[float]:
        return [max(map(_width, cells)) for cells in zip(*self.header, *self.body, strict=True)]

    @property
    def fits_unwrapped(self) -> bool:
        return _total_width(self.natural_widths) <= _LINE_WIDTH

    @cached_property
    def column_parts(self) -> list[_Widths]:
        """As few parts as fit, of about the same number of columns."""
        if self.fits_unwrapped:
            return [dict(enumerate(self.natural_widths))]
        key_widths = self.natural_widths[: self.keys]
        others = {at: self._narrow_width(at) for at in range(self.keys, len(self.natural_widths))}
        keys_need = min(
            sum(key_widths) + _COLUMN_GAP * self.keys,
            max(_MIN_KEYS_WIDTH, _MIN_KEY_WIDTH * self.keys),
        )
        for count in range(1, len(others) + 2):
            splits = np.array_split(list(others), count)
            parts = [{at: others[at] for at in split.tolist()} for split in splits]
            left_over = [_LINE_WIDTH - _total_width(list(part.values())) for part in parts]
            if min(left_over) >= keys_need:
                break
        return [
            dict(enumerate(_share_room(key_widths, room - _COLUMN_GAP * self.keys))) | part
            for part, room in zip(parts, left_over, strict=True)
        ]

    def tabulars(self) -> Iterator[str]:
        for widths in self.column_parts:
            alignment = "".join("r" if self._is_numeric[at] else "l" for at in widths)
            header = [self._format_row(row, widths, "b") for row in self.header]
            for rows in self._body_parts(widths):
                lines = [
                    rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
                    r"\toprule",
                    *([*header, r"\midrule"] if header else []),
                    *rows,
                    r"\bottomrule",
                    r"\end{tabular}",
                ]
                yield "\n".join(lines)

    @cached_property
    def _is_numeric(self) -> list[bool]:
        columns = zip(*self.body, strict=True)
        return [any(isinstance(cell, Number) for cell in cells) for cells in columns]

    def _narrow_width(self, column: int) -> float:
        """The width of a column's numbers, or more if its text needs it to wrap legibly."""
        cells = [row[column] for row in self.body]
        numbers = [_width(cell) for cell in cells if isinstance(cell, Number)]
        texts = [_width(cell) for cell in cells if isinstance(cell, str)]
        for row in self.header:  # A title may take three lines, and keeps its words whole.
            title = str(row[column])
            texts += [_width(title) / 2.5, *map(_width, title.split())]
        return max([*numbers, min(max(texts, default=0), _MAX_TEXT_WIDTH)])

    def _body_parts(self, widths: _Widths) -> Iterator[list[str]]:
        """The body's rows as LaTeX, in runs that each fit a page with the header."""
        room = _MAX_LINES - sum(_row_height(row, widths) for row in self.header)
        part: list[str] = []
        used = 0.0
        last_heading = None
        for row, heading in zip_longest(self.body, self.headings):
            height = _row_height(row, widths)
            heading_height = 0.5 + _line_count(heading, _LINE_WIDTH) if heading else 0
            if part and used + heading_height + height > room:
                yield part
                part = []
                used = 0
                last_heading = None
            if heading != last_heading:
                space = r"\addlinespace" if part else ""
                text = _format_text(heading, _LINE_WIDTH)
                part.append(
                    rf"{space}\multicolumn{{{len(widths)}}}{{@{{}}l@{{}}}}{{\slshape {text}}} \\"
                )
                used += heading_height
                last_heading = heading
            part.append(self._format_row(row, widths, "t"))
            used += height
        yield part

    def _format_row(self, row: _Row, widths: _Widths, position: str) -> str:
        cells = []
        for at, width in widths.items():
            cell = row[at]
            if isinstance(cell, Number):
                cells.append(_format_number(cell))
            else:
                cells.append(_format_text(cell, width, position, is_right=self._is_numeric[at]))
        return " & ".join(cells) + r" \\"


def _choose_layout(table: ReportTable) -> _Layout:
    header = [table.header[column] for column in table.columns]
    rows = [[row[column] for column in table.columns] for row in table.rows]
    plain = _Layout([header], rows, len(table.key_columns))
    layout = plain
    if header[0] == "Mask" and plain.keys > 1 and not plain.fits_unwrapped:
        layout = plain.with_headings()
    if len(layout.column_parts) > 1 and len(rows) <= _MAX_TRANSPOSED_ROWS:
        transposed = plain.transposed()
        if len(transposed.column_parts) == 1:
            return transposed
    return layout


def _row_height(row: _Row, widths: _Widths) -> float:
    """About how many lines high a row is."""
    height = 1.0
    for at, width in widths.items():
        cell = row[at]
        if isinstance(cell, str):
            height = max(height, _line_count(cell, width))
        elif cell.interval:
            height = max(height, 1.75)
    return height


def _line_count(text: str, width: float) -> int:
    """How many lines this text takes if each is filled as far as it can be."""
    lines = 1
    used = 0.0
    for word in text.split():
        for piece in _split_word(word, width):
            if used and used + _width(piece) > width:
                lines += 1
                used = 0
            used += _width(piece)
        used += _width(" ")
    return lines


def _total_width(widths: Sequence[float]) -> float:
    return sum(widths) + _COLUMN_GAP * max(0, len(widths) - 1)


def _share_room(widths: list[float], room: float) -> list[float]:
    """Narrow the widest of these columns, until together they fit the room."""
    limit = room
    for narrower, width in enumerate(sorted(widths)):
        limit = room / (len(widths) - narrower)
        if width > limit:
            break
        room -= width
    return [min(width, limit) for width in widths]


def _format_number(cell: Number) -> str:
    text = _escape(cell.text)
    if cell.bold:
        text = rf"\textbf{{{text}}}"
    if cell.deviation_text:
        text += rf" {{\scriptsize {_escape(cell.deviation_text)}}}"
    if cell.interval:
        text = rf"\distlbprate{{{text}}}{{[{_escape(', '.join(cell.interval_ends))}]}}"
    return text


def _format_text(text: str, width: float, position: str = "t", is_right: bool = False) -> str:
    """The text, wrapped in a box if it is wider than `width`.

    `position` says which of its lines is then level with its row: "t" for the top, or "b".
    """
    if _width(text) <= width:
        return _escape(text)
    alignment = r"\raggedleft" if is_right else r"\raggedright"
    words = [
        r"\allowbreak{}".join(map(_escape, _split_word(word, width)))
        for word in unicodedata.normalize("NFC", text).split()
    ]
    content = rf"{alignment}\strut {' '.join(words)}\strut"
    return rf"\parbox[{position}]{{{width:.2f}em}}{{{content}}}"


def _split_word(word: str, width: float) -> Iterator[str]:
    """A word that is too wide may break after its punctuation, or else between any two letters."""
    if _width(word) <= width:
        yield word
        return
    for piece in re.findall(r".+?(?:[/\\_@,=+.-]|$)", word):
        if _width(piece) <= width:
            yield piece
        else:
            yield from piece


def _escape(text: str) -> str:
    """LaTeX that prints this text as it is."""
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.


@cache
def _escape_character(character: str) -> str:
    if _is_typeset(character):
        return _ESCAPES.get(character, character)
    shown = character if character.isprintable() else ""
    return rf"\distlbpchar{{{shown}}}{{{ord(character):04X}}}"


def _is_typeset(character: str) -> bool:
    """Whether pdfLaTeX can print this character without any package."""
    if character.isascii() or character in _ESCAPES or character in _TYPESET_CHARACTERS:
        return True
    accents = unicodedata.normalize("NFD", character)[1:]
    return character <= _LAST_LATIN_LETTER and len(accents) == 1 and accents in _TYPESET_ACCENTS


def _width(cell: str | Number) -> float:
    """The width of a cell that is not wrapped, or a little more."""
    if isinstance(cell, str):
        return sum(map(_character_width, cell))
    width = _width(cell.text) * (_BOLD_SCALE if cell.bold else 1)
    if cell.deviation_text:
        width += _width(" ") + _SMALL_SCALE * _width(cell.deviation_text)
    if cell.interval:
        width = max(width, _SMALL_SCALE * _width(f"[{', '.join(cell.interval_ends)}]"))
    return width


@cache
def _character_width(character: str) -> float:
    if not _is_typeset(character):
        return _CODE_POINT_WIDTH
    letter = unicodedata.normalize("NFD", character)[0]
    if letter != character:  # An accent may be wider than its letter.
        return max(_character_width(letter), 0.56)
    return _WIDTHS.get(character, 1.03)
