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
from distlbp.formats.columns import plain_name, plain_text
from distlbp.formats.delimited import MAX_TITLE_LINES, csv_rows, possible_headers
from distlbp.formats.files import packing, text_lines, word_lines
from distlbp.formats.spreadsheet import as_text, from_text
from distlbp.locations import Location, PathLike

Layout: TypeAlias = Literal["csv", "4col", "5col"]
#: A label and a subject.
_Sample: TypeAlias = tuple[str, str]
#: A line's number, query, target and score, and its flag of a genuine pair if it has one.
_Line: TypeAlias = tuple[int, _Sample, _Sample, str, bool | None]

#: The columns that are read, each with the names that it goes by, the preferred one first.
_CSV_COLUMNS = (
    ("probe_template_id", "probe_key"),
    ("probe_subject_id",),
    # As in four columns, a model without a label goes by its subject.
    ("bio_ref_template_id", "bio_ref_subject_id"),
    ("bio_ref_subject_id",),
    ("score",),
)
#: bob 8 names a probe by the first column, and earlier versions by the last.
_CSV_HEADER = ",".join([*(names[0] for names in _CSV_COLUMNS), "probe_key"])
_FLAGS = {"1": True, "1.0": True, "true": True} | dict.fromkeys(["0", "0.0", "-1", "false"], False)


@dataclass(frozen=True, eq=False)
class ScoreList:
    """Scored pairs. No pair of rows occurs twice.

    Attributes
    ----------
    query, target
        The text columns `path` (the file's label) and `subject`, in order of first appearance.
        A file that flags its genuine pairs names no subjects, and gives no such column.
    query_rows, target_rows
        int32, (pairs,): positions in those tables.
    scores
        float64, (pairs,): similarities.
    genuine
        bool, (pairs,).
    pairs
        int32, (pairs,): equal for lines that compare the same two samples, in either order.
    identifies_probes
        False if the labels do not tell probes and their subjects apart, so ranks mean nothing.
    """

    query: pd.DataFrame
    target: pd.DataFrame
    query_rows: Array
    target_rows: Array
    scores: Array
    genuine: Array
    pairs: Array
    identifies_probes: bool


def read_scores(path: PathLike) -> ScoreList:
    """Read a score file of any layout, plain or ``.gz``."""
    location = Location.of(path)
    queries: dict[_Sample, int] = {}
    targets: dict[_Sample, int] = {}
    query_rows, target_rows, values, flags = array("i"), array("i"), array("d"), array("b")
    for number, probe, model, score, flag in _lines(location):
        try:
            values.append(float(score))
        except ValueError:
            raise DistlbpError(
                f"{location}, line {number}: the score {score[:40]!r} is not a number like -0.13."
            ) from None
        query_rows.append(queries.setdefault(probe, len(queries)))
        target_rows.append(targets.setdefault(model, len(targets)))
        if flag is not None:
            flags.append(flag)
    if not values:
        raise DistlbpError(f"{location} holds no scores.")
    scores = np.asarray(values)
    (query, rows), (target, columns) = _side(queries, query_rows), _side(targets, target_rows)
    both = pd.concat([query, target])

    def codes(*names: str) -> tuple[Array, Array]:
        found = both.groupby(list(names)).ngroup().to_numpy(np.int32)
        return found[rows], found[len(query) :][columns]

    subjects, labels = codes("subject"), codes("subject", "path")
    repeats = _repeats(rows.astype(np.int64) * len(target) + columns)
    # A pair recurs where a subject has several unnamed models, or where probes share a label.
    shares_labels = repeats is not None and not query["path"].is_unique
    if shares_labels or target["path"].equals(target["subject"]):
        pairs = _pairs_by_score(*subjects, scores)
    else:
        pairs = pd.factorize(np.minimum(*labels) * np.int64(len(both)) + np.maximum(*labels))[0]
    if repeats is not None and shares_labels:
        query, rows = _tell_apart(query, rows, repeats)
    elif repeats is not None:
        target, columns = _tell_apart(target, columns, repeats)
    if flags:
        query, target = query[["path"]], target[["path"]]
    genuine = np.asarray(flags, bool) if flags else np.equal(*subjects)
    identifies = not (shares_labels or flags)
    return ScoreList(query, target, rows, columns, scores, genuine, pairs.astype("i4"), identifies)


def _side(samples: dict[_Sample, int], rows: "array[int]") -> tuple[pd.DataFrame, Array]:
    """A table of the samples and each line's row in it. Names that look the same are the same."""
    plain: dict[tuple[str, ...], int] = {}
    merged = [
        plain.setdefault(tuple(plain_text(name).strip() for name in sample), len(plain))
        for sample in samples
    ]
    table = pd.DataFrame(list(plain), columns=["path", "subject"], dtype=str)
    return table, np.array(merged, np.int32)[np.asarray(rows)]


def _pairs_by_score(probes: Array, models: Array, scores: Array) -> Array:
    """Without labels, a set against itself shows by each score recurring with subjects swapped."""
    pairs = np.arange(len(scores))
    lines = np.flatnonzero((probes != models) & ~np.isnan(scores))
    forth, back = (
        lines[np.lexsort((scores[lines], one[lines], other[lines]))]
        for one, other in ((probes, models), (models, probes))
    )
    swapped = (probes, models), (models, probes), (scores, scores)
    if all(np.array_equal(one[forth], other[back]) for one, other in swapped):
        pairs[forth] = np.minimum(forth, back)
    return pairs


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
    wanted = [next((n for n in names if n in header), names[0]) for names in _CSV_COLUMNS]
    if missing := [name for name in wanted if name not in (*header, "bio_ref_template_id")]:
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
        yield number, (probe, probe_subject), (model, model_subject), score, None


def _column_lines(location: Location) -> Iterator[_Line]:
    if flag_at := _flag_column(location):
        for number, words in word_lines(location):
            flag = _FLAGS[words.pop(flag_at).lower()]
            yield number, (words[0], ""), (words[1], ""), words[2], flag
        return
    widths: tuple[int, ...] = (4, 5)
    has_genuine, starts_with_twins = False, set()
    for number, words in word_lines(location):
        if len(words) not in widths:
            raise DistlbpError(
                f"{location}, line {number}: there are {len(words)} columns, not "
                f"{' or '.join(map(str, widths))}. A line holds the gallery subject, optionally a "
                "model label, the probe's subject, its label and the score. Names with spaces "
                f"need a CSV file with the header {_CSV_HEADER}."
            )
        widths = (len(words),)
        has_genuine |= words[0] == words[-3]
        starts_with_twins.add(words[0] == words[1])
        yield number, (words[-2], words[-3]), (words[-4], words[0]), words[-1], None
    if not has_genuine and len(starts_with_twins) == 2:
        raise DistlbpError(
            f"{location} seems to have four columns with a space in each probe's label: read as "
            "five, it has no genuine pair. Take the spaces out of the labels, or write a CSV "
            f"file with the header {_CSV_HEADER}."
        )


def _flag_column(location: Location) -> int | None:
    """Where the flag stands, if each line holds two names, a score and a flag of genuine pairs.

    bob's four columns can look like that if probes are labelled by number. They then have genuine
    lines, which start with one name twice, and whole numbers in the third column.
    """
    places, has_twins, are_labels = [3, 2], False, True
    for _, words in word_lines(location):
        if len(words) != 4:
            return None
        places = [at for at in places if words[at].lower() in _FLAGS and _is_number(words[5 - at])]
        if not places:
            return None
        has_twins |= words[0] == words[1]
        are_labels &= words[2].isdigit()
    if not (has_twins and are_labels):
        return places[0]
    if places == [3]:
        raise DistlbpError(
            f"The last column of {location} has only two values. If they flag genuine pairs, give "
            "the scores before them a decimal point. If they are the scores, write a CSV file "
            f"with the header {_CSV_HEADER}."
        )
    return None


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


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
    line = "{0}{2}{3!r},{1}\n" if layout == "csv" else "{2}{0}{3!r}\n"
    keys = [_csv_cell(label) for label in query["path"]]
    shape, model_cells, written = (len(query), len(target)), np.array(models, object), 0
    with packing(location) as stream:
        if layout == "csv":
            stream.write(f"{_CSV_HEADER}\n".encode())
        for block in row_blocks:
            if block.shape[1:] != shape[1:] or written + len(block) > shape[0]:
                raise ValueError(f"A block of {block.shape} at row {written} is not in {shape}.")
            for scores, kept in zip(np.asarray(block), ~np.ma.getmaskarray(block), strict=True):
                pairs = zip(model_cells[kept], scores[kept].tolist(), strict=True)
                probe, written = (probes[written], keys[written]), written + 1
                stream.write("".join([line.format(*probe, *pair) for pair in pairs]).encode())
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
