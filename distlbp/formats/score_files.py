"""Score files: bob's, any table with a label and a score, and genuine and impostor files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.cells import Cells
from distlbp.formats.columns import plain_text
from distlbp.formats.files import packing
from distlbp.formats.repeated_pairs import pairs_by_label, pairs_by_score, recurrences
from distlbp.formats.score_columns import CSV_HEADER, listed_scores, score_columns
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

    def as_matrices(self) -> list[Array]:
        """`scores` and `pairs` as (queries, targets), if every probe meets every model."""
        shape = len(self.query), len(self.target)
        rows, columns = self.query_rows.reshape(shape), self.target_rows.reshape(shape)
        if (rows == np.arange(shape[0])[:, None]).all() and (columns == np.arange(shape[1])).all():
            return [self.scores.reshape(shape), self.pairs.reshape(shape)]
        matrices = [np.empty(shape, each.dtype) for each in (self.scores, self.pairs)]
        for matrix, values in zip(matrices, (self.scores, self.pairs), strict=True):
            matrix[self.query_rows, self.target_rows] = values
        return matrices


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
        flags = np.repeat([True, False], [len(each) for each in kinds])
        bare = BareScores(np.concatenate(kinds), flags)
        return _check_direction(location, bare, distances or score_column is not None)
    found = score_columns(location, score_column, distances)
    if found.genuine is not None:
        bare = _check_direction(location, BareScores(found.scores, found.genuine), found.is_clear)
        if found.sides is None:
            return bare
    assert found.sides is not None
    # The file's text takes more memory than all that follows, and Arrow would keep it for reuse.
    pa.default_memory_pool().release_unused()
    scores, genuine, sides = found.scores, found.genuine, [_side(*side) for side in found.sides]
    del found
    pa.default_memory_pool().release_unused()
    return _named(scores, genuine, *sides)


def _check_direction(location: Location, bare: BareScores, is_clear: bool) -> BareScores:
    if is_clear or bare.genuine.all() or not bare.genuine.any():
        return bare
    genuine, impostor = (
        np.median(bare.scores[kind], overwrite_input=True) for kind in (bare.genuine, ~bare.genuine)
    )
    if genuine < impostor:
        raise DistlbpError(
            f"The genuine pairs of {location} have the lower values. If these are distances, pass "
            "`distances`. If they are similarities, give their column as `score_column`."
        )
    return bare


def _named(
    scores: Array,
    flags: Array | None,
    probes: tuple[pd.DataFrame, Array],
    models: tuple[pd.DataFrame, Array],
) -> ScoreList:
    (query, rows), (target, columns) = probes, models
    both = pd.concat([query, target])

    def codes(*names: str) -> list[Array]:
        """One for each query, and one for each target."""
        found = both.groupby(list(names)).ngroup().to_numpy(np.min_scalar_type(len(both)))
        return np.split(found, [len(query)])

    of_queries, of_targets = codes("subject")
    subjects = of_queries[rows], of_targets[columns]
    repeats = recurrences(rows, columns)
    # A pair recurs where a subject has several unnamed models, or where probes share a label.
    shares_labels = repeats is not None and not query["path"].is_unique
    of_queries, of_targets = codes("subject", "path")
    if shares_labels or target["path"].equals(target["subject"]):
        pairs = pairs_by_score(*subjects, scores)
    elif repeats is None and not np.isin(of_queries, of_targets).any():
        pairs = np.arange(len(scores), dtype=np.int32)
    else:
        pairs = pairs_by_label(of_queries[rows], of_targets[columns])
    if repeats is not None and shares_labels:
        query, rows = _tell_apart(query, rows, repeats)
    elif repeats is not None:
        target, columns = _tell_apart(target, columns, repeats)
    if flags is not None:
        query, target = query[["path"]], target[["path"]]
    genuine = np.equal(*subjects) if flags is None else flags
    identifies = flags is None and not shares_labels
    return ScoreList(query, target, rows, columns, scores, genuine, pairs, identifies)


def _side(labels: Cells, subjects: Cells | None) -> tuple[pd.DataFrame, Array]:
    """A table of the samples and each line's row in it. Names that look the same are the same."""
    rows, own = labels.codes, np.arange(len(labels.distinct))
    names, owners = [""], np.zeros_like(own)
    if subjects:
        names, owners = subjects.distinct, owners.astype(subjects.codes.dtype)
        owners[rows] = subjects.codes
        if not np.array_equal(owners[rows], subjects.codes):  # Subjects share a label.
            rows, keys = pd.factorize(rows.astype(np.int64) * len(names) + subjects.codes)
            own, owners = np.divmod(keys, len(names))
    plain: dict[tuple[str, ...], int] = {}
    samples = ((labels.distinct[a], names[b]) for a, b in zip(own, owners, strict=True))
    merged = [
        plain.setdefault(tuple(plain_text(name).strip() for name in sample), len(plain))
        for sample in samples
    ]
    table = pd.DataFrame(list(plain), columns=["path", "subject"], dtype=str)
    return table, np.array(merged, np.int32)[rows]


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
