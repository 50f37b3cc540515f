"""Score files: bob's, any table with a label and a score, and genuine and impostor files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.cells import Cells
from distlbp.formats.columns import plain_text
from distlbp.formats.files import packing
from distlbp.formats.score_columns import CSV_HEADER, Side, listed_scores, score_columns
from distlbp.formats.spreadsheet import as_text
from distlbp.locations import Location, PathLike

Layout: TypeAlias = Literal["csv", "4col", "5col"]
#: A label and a subject.
_Sample: TypeAlias = tuple[str, str]


@dataclass(frozen=True, eq=False)
class BareScores:
    """Similarities of pairs that have no names."""

    scores: Array
    genuine: Array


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


def read_scores(
    path: PathLike,
    *,
    impostors: PathLike | None = None,
    score_column: str | None = None,
    distances: bool = False,
) -> ScoreList | BareScores:
    """Read a score file of any layout. The options are `evaluate`'s. Distances are negated."""
    location = Location.of(path)
    if impostors is not None:
        kinds = [listed_scores(Location.of(p), score_column, distances) for p in (path, impostors)]
        genuine = np.repeat([True, False], [len(each) for each in kinds])
        bare = BareScores(np.concatenate(kinds), genuine)
        return _check_direction(location, bare, distances or score_column is not None)
    found = score_columns(location, score_column, distances)
    if found.genuine is not None:
        bare = _check_direction(location, BareScores(found.scores, found.genuine), found.is_clear)
        if found.sides is None:
            return bare
    assert found.sides is not None
    return _named(found.scores, found.genuine, *found.sides)


def _check_direction(location: Location, bare: BareScores, is_clear: bool) -> BareScores:
    genuine, impostor = bare.scores[bare.genuine], bare.scores[~bare.genuine]
    if is_clear or not (len(genuine) and len(impostor)):
        return bare
    if np.median(genuine) < np.median(impostor):
        raise DistlbpError(
            f"The genuine pairs of {location} have the lower values. If these are distances, pass "
            "`distances`. If they are similarities, give their column as `score_column`."
        )
    return bare


def _named(scores: Array, flags: Array | None, probes: Side, models: Side) -> ScoreList:
    (query, rows), (target, columns) = _side(*probes), _side(*models)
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
    if flags is not None:
        query, target = query[["path"]], target[["path"]]
    genuine = np.equal(*subjects) if flags is None else flags
    identifies = flags is None and not shares_labels
    return ScoreList(query, target, rows, columns, scores, genuine, pairs.astype("i4"), identifies)


def _side(labels: Cells, subjects: Cells | None) -> tuple[pd.DataFrame, Array]:
    """A table of the samples and each line's row in it. Names that look the same are the same."""
    names, codes = (subjects.distinct, subjects.codes) if subjects else ([""], 0)
    rows, keys = pd.factorize(labels.codes.astype(np.int64) * len(names) + codes)
    plain: dict[tuple[str, ...], int] = {}
    samples = ((labels.distinct[k // len(names)], names[k % len(names)]) for k in keys.tolist())
    merged = [
        plain.setdefault(tuple(plain_text(name).strip() for name in sample), len(plain))
        for sample in samples
    ]
    table = pd.DataFrame(list(plain), columns=["path", "subject"], dtype=str)
    return table, np.array(merged, np.int32)[rows]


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
            stream.write(f"{CSV_HEADER}\n".encode())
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
        if value.split() != [value] or value.startswith(("#", '"')):
            raise DistlbpError(
                f"{value!r} cannot be written in four or five columns, which spaces separate "
                "and where # starts a comment and a quote a quotation. Write the scores as CSV."
            )
    return " ".join(values) + " "
