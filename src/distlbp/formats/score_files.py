"""bob's score files: one comparison on each line, as CSV or in four or five columns."""

import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.columns import plain_name
from distlbp.formats.delimited import MAX_TITLE_LINES, csv_rows, possible_headers
from distlbp.formats.files import packing, text_lines, word_lines
from distlbp.formats.spreadsheet import as_text, from_text
from distlbp.locations import Location, PathLike

Layout: TypeAlias = Literal["csv", "4col", "5col"]
#: A label and a subject.
_Sample: TypeAlias = tuple[str, str]
#: A line's number, query, target and score.
_Line: TypeAlias = tuple[int, _Sample, _Sample, str]

_CSV_COLUMNS = (
    "probe_template_id",
    "probe_subject_id",
    "bio_ref_template_id",
    "bio_ref_subject_id",
    "score",
)


@dataclass(frozen=True, eq=False)
class ScoreList:
    """Scored pairs, at 12 bytes each. No pair of rows occurs twice.

    Attributes
    ----------
    query, target
        The text columns `path` (the file's label) and `subject`, in order of first appearance.
        The two sides' labels are unrelated: equal ones need not mean the same image.
    query_rows, target_rows
        int32, (pairs,): positions in those tables.
    scores
        float32, (pairs,): similarities.
    identifies_probes
        False if the labels do not tell probes apart, so that ranks mean nothing.
    """

    query: pd.DataFrame
    target: pd.DataFrame
    query_rows: Array
    target_rows: Array
    scores: Array
    identifies_probes: bool


def read_scores(path: PathLike) -> ScoreList:
    """Read a score file of any of the three layouts, plain or ``.gz``."""
    location = Location.of(path)
    queries: dict[_Sample, int] = {}
    targets: dict[_Sample, int] = {}
    query_rows, target_rows, scores = array("i"), array("i"), array("f")
    for number, query, target, score in _lines(location):
        try:
            scores.append(float(score))
        except ValueError:
            raise DistlbpError(
                f"{location}, line {number}: the score {score[:40]!r} is not a number like -0.13."
            ) from None
        query_rows.append(queries.setdefault(query, len(queries)))
        target_rows.append(targets.setdefault(target, len(targets)))
    if not scores:
        raise DistlbpError(f"{location} holds no scores.")
    sides = [
        (pd.DataFrame(list(samples), columns=["path", "subject"], dtype=str), np.asarray(rows))
        for samples, rows in ((queries, query_rows), (targets, target_rows))
    ]
    repeats = _repeats(sides[0][1].astype(np.int64) * len(targets) + sides[1][1])
    # A pair recurs where a subject has several unnamed models, or where probes share a label.
    shares_labels = repeats is not None and not sides[0][0]["path"].is_unique
    if repeats is not None:
        side = 0 if shares_labels else 1
        sides[side] = _tell_apart(*sides[side], repeats)
    (query_table, rows), (target_table, columns) = sides
    return ScoreList(
        query_table, target_table, rows, columns, np.asarray(scores), not shares_labels
    )


def _repeats(pairs: Array) -> Array | None:
    """How often each pair has occurred before, or None if none recurs."""
    if np.diff(np.sort(pairs)).all():
        return None
    return pd.Series(pairs).groupby(pairs, sort=False).cumcount().to_numpy()


def _tell_apart(table: pd.DataFrame, rows: Array, repeats: Array) -> tuple[pd.DataFrame, Array]:
    """Give each recurrence a row of its own, labelled x#2, x#3 and so on."""
    new_rows, keys = pd.factorize(repeats * len(table) + rows)
    counts, old_rows = np.divmod(keys, len(table))
    table = table.take(old_rows).reset_index(drop=True)
    table["path"] += pd.Series([f"#{count + 1}" if count else "" for count in counts], dtype=str)
    return table, new_rows.astype(np.int32)


def _lines(location: Location) -> Iterator[_Line]:
    with closing(text_lines(location)) as lines:
        start = list(islice(lines, MAX_TITLE_LINES + 1))
        for index, delimiter, cells in possible_headers(start):
            if len(cells) > 1 and "score" in map(plain_name, cells):
                rows = csv_rows(location, chain(start[index:], lines), delimiter, index)
                yield from _csv_lines(location, rows, has_decimal_commas=delimiter != ",")
                return
    yield from _column_lines(location)


def _csv_lines(
    location: Location, rows: Iterator[tuple[int, list[str]]], *, has_decimal_commas: bool
) -> Iterator[_Line]:
    header = [plain_name(cell) for cell in next(rows)[1]]
    # As in four columns, a model without a label goes by its subject.
    optional = "bio_ref_template_id"
    wanted = [
        "bio_ref_subject_id" if n == optional and n not in header else n for n in _CSV_COLUMNS
    ]
    if missing := [name for name in dict.fromkeys(wanted) if name not in header]:
        raise DistlbpError(f"The scores in {location} need the columns {', '.join(missing)}.")
    positions = [header.index(name) for name in wanted]
    for number, row in rows:
        cells = [from_text(row[position]) for position in positions if position < len(row)]
        if len(row) > len(header) or len(cells) < len(positions) or not all(cells):
            raise DistlbpError(
                f"{location}, line {number}: there must be at most {len(header)} cells, "
                f"with a value for each of {', '.join(dict.fromkeys(wanted))}."
            )
        probe, probe_subject, model, model_subject, score = cells
        score = score.replace(",", ".") if has_decimal_commas else score
        yield number, (probe, probe_subject), (model, model_subject), score


def _column_lines(location: Location) -> Iterator[_Line]:
    widths: tuple[int, ...] = (4, 5)
    for number, words in word_lines(location):
        if len(words) not in widths:
            raise DistlbpError(
                f"{location}, line {number}: there are {len(words)} columns, not "
                f"{' or '.join(map(str, widths))}. A line holds the gallery subject, optionally a "
                "model label, the probe's subject, its label and the score; a CSV file needs "
                f"the header {','.join(_CSV_COLUMNS)}."
            )
        widths = (len(words),)
        yield number, (words[-2], words[-3]), (words[-4], words[0]), words[-1]


def write_scores(
    path: PathLike,
    row_blocks: Iterable[Array],
    query: pd.DataFrame,
    target: pd.DataFrame,
    *,
    layout: Layout = "csv",
) -> None:
    """Write similarities, with each table's `path` as the label; compressed if named ``.gz``.

    Parameters
    ----------
    row_blocks
        Consecutive blocks of whole rows, each (rows, targets). The hidden cells of a NumPy
        masked array are left out: hide a sample's score with itself, or bob will count it.
    """
    location = Location.of(path)
    if layout == "csv":
        probes, models = (
            [f"{_csv_cell(label)},{_csv_cell(subject)}," for label, subject in _samples(table)]
            for table in (query, target)
        )
    else:
        probes = [_words(subject, label) for label, subject in _samples(query)]
        models = [
            _words(subject, label) if layout == "5col" else _words(subject)
            for label, subject in _samples(target)
        ]
    line = "{0}{1}{2:.9g}\n" if layout == "csv" else "{1}{0}{2:.9g}\n"
    shape, model_cells, written = (len(query), len(target)), np.array(models, object), 0
    with packing(location) as stream:
        if layout == "csv":
            stream.write(f"{','.join(_CSV_COLUMNS)}\n".encode())
        for block in row_blocks:
            if block.shape[1:] != shape[1:] or written + len(block) > shape[0]:
                raise ValueError(f"A block of {block.shape} at row {written} is not in {shape}.")
            for scores, kept in zip(np.asarray(block), ~np.ma.getmaskarray(block), strict=True):
                pairs = zip(model_cells[kept], scores[kept].tolist(), strict=True)
                probe, written = probes[written], written + 1
                stream.write("".join([line.format(probe, *pair) for pair in pairs]).encode())
        if written != shape[0]:
            raise ValueError(f"The blocks hold {written} rows, not {shape[0]}.")


def _samples(table: pd.DataFrame) -> Iterator[_Sample]:
    return zip(table["path"].tolist(), table["subject"].tolist(), strict=True)


def _csv_cell(value: str) -> str:
    cell = as_text(value)
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', cell) else cell


def _words(*values: str) -> str:
    for value in values:
        if value.split() != [value] or value.startswith("#"):
            raise DistlbpError(
                f"{value!r} cannot be written in four or five columns, which spaces separate "
                "and where # starts a comment. Write the scores as CSV."
            )
    return " ".join(values) + " "
