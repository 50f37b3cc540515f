"""Score files: bob's, tables with labels, scores with a key, and genuine and impostor files."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.cells import Cells, as_text, is_missing, usual_marks
from distlbp.formats.columns import column_key, metadata_name, plain_label, plain_text
from distlbp.formats.files import log_reading, packing, unpacking
from distlbp.formats.pairs import PairList
from distlbp.formats.repeated_pairs import pairs_by_label, pairs_by_score, recurrences
from distlbp.formats.score_columns import (
    CSV_HEADER,
    SampleColumns,
    ScoreColumns,
    has_index,
    is_distance_name,
    is_similarity_name,
    labelled_columns,
    one_kind_columns,
    read_score_table,
    starts_with_column_numbers,
    titled_columns,
    unlabelled_columns,
    without_column_numbers,
)
from distlbp.formats.tables import Table
from distlbp.locations import Location, PathLike

Layout: TypeAlias = Literal["csv", "4col", "5col"]

_NPY_MAGIC = b"\x93NUMPY"
_BONA_FIDE = ("bonafide", "real", "live", "licit")
#: With 1 and 2 appended, these name the subjects of a pair.
_SUBJECT_STEMS = ("subject", "subject_id", "identity", "person", "id")
_SIDE_SUFFIX = re.compile(r"(\w+?)(_?)([12])")
#: So many scores of each kind tell which way the scores run.
_DIRECTION_SAMPLE = 100_000


@dataclass(frozen=True, eq=False)
class ScoredPairs:
    """A list of scored pairs, from a file, a store or an array.

    Attributes
    ----------
    scores
        Float (pairs,): similarities. In a file, NaN marks a failure.
    query, target
        The samples, with `path` (a file's label), and `subject` and metadata where they are
        known. None if the pairs have no names.
    rows
        Integers (pairs,): each pair's position in `query`, and its position in `target`.
    genuine
        bool (pairs,).
    pairs
        int32 (pairs,): equal for lines that compare the same two samples, in either order.
        None where the tables show that.
    identifies_probes
        The labels tell probes and their subjects apart, so that ranks mean something.
    is_attack
        bool (pairs,), if some probes are presentation attacks.
    """

    scores: Array
    query: pd.DataFrame | None
    target: pd.DataFrame | None
    rows: tuple[Array, Array] | None
    genuine: Array
    pairs: Array | None = None
    identifies_probes: bool = False
    is_attack: Array | None = None

    @classmethod
    def unnamed(cls, scores: Array, genuine: Array) -> "ScoredPairs":
        return cls(scores, None, None, None, genuine)

    def select(self, is_kept: Array) -> "ScoredPairs":
        """These pairs, and only the samples that they compare."""
        kept = replace(
            self,
            scores=self.scores[is_kept],
            genuine=self.genuine[is_kept],
            pairs=None if self.pairs is None else self.pairs[is_kept],
            is_attack=None if self.is_attack is None else self.is_attack[is_kept],
        )
        if self.query is None or self.target is None or self.rows is None:
            return kept
        query, query_rows = _used_samples(self.query, self.rows[0][is_kept])
        target, target_rows = _used_samples(self.target, self.rows[1][is_kept])
        return replace(kept, query=query, target=target, rows=(query_rows, target_rows))


def _used_samples(table: pd.DataFrame, rows: Array) -> tuple[pd.DataFrame, Array]:
    is_used = np.bincount(rows, minlength=len(table)) > 0
    new_rows = np.cumsum(is_used, dtype=np.int32) - 1
    return table[is_used].reset_index(drop=True), new_rows[rows]


def read_scores(
    path: PathLike,
    *,
    impostors: PathLike | None = None,
    key: PathLike | None = None,
    score_column: str | int | None = None,
    label_column: str | int | None = None,
    distances: bool = False,
    with_metadata: bool = False,
) -> ScoredPairs:
    """Read a score file of any layout, and log which columns were taken.

    The options are `evaluate`'s. Distances are negated. `with_metadata` keeps the other columns
    of a table with a header and a label, in tables that have a row for each line.
    """
    location = Location.of(path)
    score_column = None if score_column is None else str(score_column)
    label_column = None if label_column is None else str(label_column)
    sources = {"impostors": impostors, "key": key, "label_column": label_column}
    given = [name for name, value in sources.items() if value is not None]
    if len(given) > 1:
        raise DistlbpError(
            f"`{given[0]}` and `{given[1]}` both say which pairs are genuine. Give one of them."
        )
    if impostors is not None:
        pairs = _read_two_files(location, Location.of(impostors), score_column, distances)
        are_similarities = False
    elif key is not None:
        pairs = _read_with_key(location, Location.of(key), score_column, distances)
        are_similarities = False
    else:
        options = (score_column, label_column, distances, with_metadata)
        pairs, are_similarities = _read_labelled(location, *options)
    if not distances and score_column is None:
        _check_direction(location, pairs, are_similarities)
    return pairs


def _read_table(location: Location, *chosen: str | None) -> Table:
    table = read_score_table(location, chosen)
    return without_column_numbers(table) if starts_with_column_numbers(table) else table


def _read_npy(location: Location) -> Array | None:
    """The numbers of a NumPy file as (pairs,), or None for any other kind of file."""
    with unpacking(location) as stream:
        if stream.read(len(_NPY_MAGIC)) != _NPY_MAGIC:
            return None
        data = _NPY_MAGIC + stream.read()
    try:
        values: Array = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise DistlbpError(f"{location} is not a NumPy file of numbers: {error}") from error
    if values.dtype.kind not in "fiub" or not 0 < values.size == max(values.shape, default=0):
        raise DistlbpError(
            f"{location} must hold one number for each pair; got {values.dtype} values of shape "
            f"{values.shape}. Give a matrix to `evaluate` in Python, with its subjects."
        )
    return values.ravel() if values.dtype == np.float32 else values.ravel().astype(np.float64)


def _similarities(location: Location, cells: Cells, distances: bool) -> Array:
    """A column as float64, with NaN for failures."""
    if is_distance_name(cells.name) and not distances:
        raise DistlbpError(
            f"The column {cells.name} of {location} holds distances. Pass `distances`."
        )
    if cells.name.startswith("column "):
        cells = cells.renamed("the score")
    values = cells.floats()
    if np.isnan(values).any() and cells.blanks().any():
        raise cells.error_at(cells.blanks(), "but every line needs a score, or nan for a failure")
    return np.negative(values, out=values) if distances else values


def _count(pairs: ScoredPairs) -> str:
    """The numbers of pairs of each kind, in words."""
    is_attack = np.zeros(1, bool) if pairs.is_attack is None else pairs.is_attack
    genuine = np.count_nonzero(pairs.genuine & ~is_attack)
    attacks = np.count_nonzero(is_attack)
    impostor = len(pairs.scores) - genuine - attacks
    if attacks:
        return f"{genuine:,} genuine pairs, {impostor:,} impostor pairs and {attacks:,} attacks"
    return f"{genuine:,} genuine and {impostor:,} impostor pairs"


def _check_direction(location: Location, pairs: ScoredPairs, are_similarities: bool) -> None:
    """Refuse scores whose genuine pairs have the lower values.

    Where the layout says that they are similarities, that must be beyond chance.
    """
    samples = []
    for is_kind in (pairs.genuine, ~pairs.genuine):
        lines = np.flatnonzero(is_kind if pairs.is_attack is None else is_kind & ~pairs.is_attack)
        scores = pairs.scores[lines[:: 1 + len(lines) // _DIRECTION_SAMPLE]]
        samples.append(np.sort(scores[~np.isnan(scores)]))
    genuine, impostor = samples
    if not (len(genuine) and len(impostor)):
        return
    # The area under the ROC: how often a genuine score beats an impostor's, with ties as half.
    beaten = impostor.searchsorted(genuine, "left") + impostor.searchsorted(genuine, "right")
    area = beaten.mean() / (2 * len(impostor))
    deviation = np.sqrt((1 / len(genuine) + 1 / len(impostor)) / 12)
    if area < (0.4 - 3 * deviation if are_similarities else 0.5):
        raise DistlbpError(
            f"The genuine pairs of {location} have the lower values. If these are distances, pass "
            "`distances`. If they are similarities, give their column as `score_column`."
        )


# Genuine and impostor scores in two files


def _read_two_files(
    genuine: Location, impostor: Location, score_column: str | None, distances: bool
) -> ScoredPairs:
    locations = {"genuine": genuine, "impostor": impostor}
    arrays = {kind: _read_npy(location) for kind, location in locations.items()}
    tables = {
        kind: read_score_table(location, [score_column])
        for kind, location in locations.items()
        if arrays[kind] is None
    }
    # A lone 0 on the first line of just one of the files is a score.
    both_have_numbers = all(starts_with_column_numbers(table) for table in tables.values())
    scores = []
    for kind, location in locations.items():
        values = arrays[kind]
        if values is None:
            table = tables[kind]
            if starts_with_column_numbers(table) and (both_have_numbers or has_index(table)):
                table = without_column_numbers(table)
            columns = one_kind_columns(table, score_column)
            values = _scores_by_line(location, columns, distances)
            names = ", ".join(cells.name for cells in columns)
            table.log(f"{len(values):,} {kind} pairs", f"scores in {names}")
        else:
            values = -values if distances else values
            log_reading(location, f"{len(values):,} {kind} pairs")
        scores.append(values)
    flags = np.repeat([True, False], [len(values) for values in scores])
    return ScoredPairs.unnamed(np.concatenate(scores), flags)


def _scores_by_line(location: Location, columns: list[Cells], distances: bool) -> Array:
    """The scores of these columns, line by line. Of several columns, a line may fill only some."""
    if len(columns) == 1:
        return _similarities(location, columns[0], distances)
    values = np.column_stack([cells.floats() for cells in columns])
    is_blank = np.column_stack([cells.blanks() for cells in columns])
    scores: Array = values[~is_blank]
    return -scores if distances else scores


# Scores with a key


def _read_with_key(
    location: Location, key: Location, score_column: str | None, distances: bool
) -> ScoredPairs:
    """The trials of the key, each with the score of its names, or else the score in its place."""
    scores = _read_npy(location)
    sides = None
    details = []
    left_out: list[str] = []
    if scores is None:
        table = _read_table(location, score_column)
        columns = unlabelled_columns(table, score_column)
        scores = _similarities(location, columns.score, distances)
        sides = columns.sides
        details = columns.describe()
        left_out += table.left_out
    elif distances:
        scores = -scores

    trials = PairList.read(key)
    if trials.genuine is None:
        raise DistlbpError(f"The key {key} needs a label for each pair, such as 1 or 0.")
    if sides is not None:
        lines = _lines_of_trials(location, trials, sides, scores)
        unused = np.count_nonzero(np.bincount(lines, minlength=len(scores)) == 0)
        if unused:
            left_out.append(f"{unused:,} scores that no trial of the key takes")
        scores = scores[lines]
    elif len(scores) != len(trials):
        raise DistlbpError(
            f"{location} has {len(scores):,} scores without names, but the key {key} has "
            f"{len(trials):,} trials. Give one score for each trial, in the key's order."
        )
    names = pd.DataFrame({"path": pd.Series(trials.names, dtype=str)})
    query, query_rows = _used_samples(names, trials.first)
    target, target_rows = _used_samples(names, trials.second)
    pair_codes = pairs_by_label(trials.first, trials.second)
    pairs = ScoredPairs(
        scores, query, target, (query_rows, target_rows), trials.genuine, pair_codes
    )
    details.append(f"labels from {key}, joined by {'names' if sides else 'position'}")
    log_reading(location, _count(pairs), details, left_out)
    return pairs


def _lines_of_trials(
    location: Location,
    trials: PairList,
    sides: tuple[SampleColumns, SampleColumns],
    scores: Array,
) -> Array:
    """For each trial, the line of the scores that has its two names."""

    def spell(name: str) -> str:
        return plain_label(name).replace("\\", "/")

    known: dict[str, int] = {}
    key_codes = np.array([known.setdefault(spell(name), len(known)) for name in trials.names])
    codes = []
    for side in sides:
        of_names = [known.setdefault(spell(name), len(known)) for name in side.names.distinct]
        codes.append(np.array(of_names, np.int64)[side.names.codes])
    scored = codes[0] * len(known) + codes[1]
    wanted = key_codes[trials.first] * len(known) + key_codes[trials.second]
    if np.array_equal(scored, wanted):
        return np.arange(len(scored))

    distinct, first_lines, inverse = np.unique(scored, return_index=True, return_inverse=True)
    first_scores = scores[first_lines][inverse]
    differs = (scores != first_scores) & ~(np.isnan(scores) & np.isnan(first_scores))
    if differs.any():
        raise DistlbpError(
            f"{sides[0].names.place(int(differs.argmax()))}: this pair has another score on an "
            "earlier line. Keep one of them."
        )
    places = np.minimum(distinct.searchsorted(wanted), len(distinct) - 1)
    missing = np.flatnonzero(distinct[places] != wanted)
    if len(missing):
        first = trials.names[trials.first[missing[0]]]
        second = trials.names[trials.second[missing[0]]]
        raise DistlbpError(
            f"{location} has no score for {len(missing):,} of the {len(trials):,} trials of "
            f"{trials.location}, such as {first} against {second}. Both files must name a pair "
            "alike and in the same order. Give a trial that failed the score nan."
        )
    return np.asarray(first_lines[places])


# Tables that say which pairs are genuine


def _read_labelled(
    location: Location,
    score_column: str | None,
    label_column: str | None,
    distances: bool,
    with_metadata: bool,
) -> tuple[ScoredPairs, bool]:
    """The pairs, and whether the file's layout says that its scores are similarities."""
    if _read_npy(location) is not None:
        raise DistlbpError(
            f"{location} holds numbers alone, which do not say which pairs are genuine. Give a "
            "list of trials as `key`, or the impostors' scores as `impostors`."
        )
    table = _read_table(location, score_column, label_column)
    columns = labelled_columns(table, score_column, label_column)
    scores = _similarities(location, columns.score, distances)
    flags = None if columns.label is None else columns.label.flags()
    is_attack = None if columns.attack_type is None else _attack_flags(columns.attack_type)
    are_similarities = is_similarity_name(columns.score.name)
    are_similarities |= not table.header and columns.sides is not None
    details = columns.describe()
    left_out = table.left_out
    if flags is not None and table.header and with_metadata:
        pairs = _pairs_with_metadata(table, columns, scores, flags)
    elif columns.sides is None:
        assert flags is not None
        pairs = ScoredPairs.unnamed(scores, flags)
    else:
        sides = columns.sides
        # The file's text takes more memory than all that follows, and Arrow would keep it.
        del table, columns
        pa.default_memory_pool().release_unused()
        queries = _list_samples(sides[0])
        targets = _list_samples(sides[1])
        del sides
        pa.default_memory_pool().release_unused()
        pairs = _named_pairs(scores, flags, queries, targets)
    pairs = replace(pairs, is_attack=is_attack)
    log_reading(location, _count(pairs), details, left_out)
    return pairs, are_similarities


def _attack_flags(types: Cells) -> Array | None:
    """Which lines are presentation attacks; None if none is."""
    is_attack = [not is_missing(t) and column_key(t) not in _BONA_FIDE for t in types.distinct]
    return np.array(is_attack)[types.codes] if any(is_attack) else None


def _pairs_with_metadata(
    table: Table, columns: ScoreColumns, scores: Array, genuine: Array
) -> ScoredPairs:
    """Pairs with a query and a target for each line, which carry the line's other columns.

    Columns such as age1 and age2 also give `age`, and under either name the target has the other.
    """
    assert columns.label is not None
    others = {
        name: cells
        for name, cells in titled_columns(table).items()
        if cells.is_scalar and name not in (columns.score.name, columns.label.name)
    }
    marks = usual_marks(others.values(), may_use_commas=table.delimiter != ",")
    values = {metadata_name(name): cells.typed(marks) for name, cells in others.items()}
    values.pop("subject", None)  # One subject for a pair is not that of both its samples.
    values.pop("path", None)
    query = dict(values)
    target = dict(values)
    subjects = None
    for name in others:
        match = _SIDE_SUFFIX.fullmatch(name)
        partner = f"{match[1]}{match[2]}2" if match and match[3] == "1" else None
        if match is None or partner not in others:
            continue
        assert partner is not None
        stem = match[1]
        target[name] = values[partner]
        target[partner] = values[name]
        if stem in _SUBJECT_STEMS and np.array_equal(others[name].equals(others[partner]), genuine):
            subjects = (others[name].text(), others[partner].text())
        if stem not in (*values, "subject", "path"):
            query[metadata_name(stem)] = values[name]
            target[metadata_name(stem)] = values[partner]
    if subjects:
        query["subject"], target["subject"] = subjects
    if columns.sides:
        query["path"] = columns.sides[0].names.text()
        target["path"] = columns.sides[1].names.text()
    lines = np.arange(len(scores), dtype=np.int32)
    tables = (pd.DataFrame(query, index=lines), pd.DataFrame(target, index=lines))
    return ScoredPairs(scores, *tables, (lines, lines), genuine)


def _list_samples(side: SampleColumns) -> tuple[pd.DataFrame, Array]:
    """A table of the samples and each line's row in it. Names that look the same are the same."""
    names, subjects = side
    rows = names.codes
    name_of_sample = np.arange(len(names.distinct))
    subject_names = [""]
    subject_of_sample = np.zeros_like(name_of_sample)
    if subjects is not None:
        subject_names = subjects.distinct
        subject_of_sample = subject_of_sample.astype(subjects.codes.dtype)
        subject_of_sample[rows] = subjects.codes
        if not np.array_equal(subject_of_sample[rows], subjects.codes):  # Subjects share a label.
            rows, both = pd.factorize(rows.astype(np.int64) * len(subject_names) + subjects.codes)
            name_of_sample, subject_of_sample = np.divmod(both, len(subject_names))
    samples: dict[tuple[str, str], int] = {}
    merged_rows = []
    for name, subject in zip(name_of_sample, subject_of_sample, strict=True):
        path = plain_text(names.distinct[name]).strip()
        owner = plain_text(subject_names[subject]).strip()
        merged_rows.append(samples.setdefault((path, owner), len(samples)))
    table = pd.DataFrame(list(samples), columns=["path", "subject"], dtype=str)
    return table, np.array(merged_rows, np.int32)[rows]


def _named_pairs(
    scores: Array,
    flags: Array | None,
    queries: tuple[pd.DataFrame, Array],
    targets: tuple[pd.DataFrame, Array],
) -> ScoredPairs:
    """Pairs in which no two rows recur together. Without `flags`, subjects say what is genuine."""
    query, rows = queries
    target, columns = targets
    both = pd.concat([query, target])

    def codes(*names: str) -> list[Array]:
        """A code for each query and one for each target, equal where these columns are."""
        found = both.groupby(list(names)).ngroup().to_numpy(np.min_scalar_type(len(both)))
        return np.split(found, [len(query)])

    query_subjects, target_subjects = codes("subject")
    subjects = (query_subjects[rows], target_subjects[columns])
    repeats = recurrences(rows, columns)
    # A pair recurs where a subject has several unnamed models, or where probes share a label.
    shares_labels = repeats is not None and not query["path"].is_unique
    query_samples, target_samples = codes("subject", "path")
    if shares_labels or target["path"].equals(target["subject"]):
        pairs = pairs_by_score(*subjects, scores)
    elif repeats is None and not np.isin(query_samples, target_samples).any():
        pairs = np.arange(len(scores), dtype=np.int32)
    else:
        pairs = pairs_by_label(query_samples[rows], target_samples[columns])
    if repeats is not None and shares_labels:
        query, rows = _number_recurrences(query, rows, repeats)
    elif repeats is not None:
        target, columns = _number_recurrences(target, columns, repeats)
    if flags is not None:
        return ScoredPairs(scores, query[["path"]], target[["path"]], (rows, columns), flags, pairs)
    genuine = np.equal(*subjects)
    return ScoredPairs(scores, query, target, (rows, columns), genuine, pairs, not shares_labels)


def _number_recurrences(
    table: pd.DataFrame, rows: Array, repeats: Array
) -> tuple[pd.DataFrame, Array]:
    """Give each recurrence a row of its own, labelled x#2, x#3 and so on."""
    new_rows, keys = pd.factorize(repeats * len(table) + rows)
    counts, old_rows = np.divmod(keys, len(table))
    table = table.take(old_rows).reset_index(drop=True)
    table["path"] += pd.Series([f"#{count + 1}" if count else "" for count in counts], dtype=str)
    return table, new_rows.astype(np.int32)


# Writing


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
    if layout == "csv":
        line = "{probe}{model}{score!r},{key}\n"
        probes = [_csv_cells(label, subject) for label, subject in _samples(query)]
        models = [_csv_cells(label, subject) for label, subject in _samples(target)]
    else:
        line = "{model}{probe}{score!r}\n"
        probes = [_words(subject, label) for label, subject in _samples(query)]
        models = [
            _words(subject, label) if layout == "5col" else _words(subject)
            for label, subject in _samples(target)
        ]
    keys = [_csv_cell(label) for label in query["path"]]
    shape = (len(query), len(target))
    model_cells = np.array(models, object)
    row = 0
    with packing(Location.of(path)) as stream:
        if layout == "csv":
            stream.write(f"{CSV_HEADER}\n".encode())
        for block in row_blocks:
            if block.shape[1:] != shape[1:] or row + len(block) > shape[0]:
                raise ValueError(f"A block of {block.shape} at row {row} is not in {shape}.")
            for scores, is_kept in zip(np.asarray(block), ~np.ma.getmaskarray(block), strict=True):
                cells = zip(model_cells[is_kept], scores[is_kept].tolist(), strict=True)
                lines = [
                    line.format(probe=probes[row], model=model, score=score, key=keys[row])
                    for model, score in cells
                ]
                stream.write("".join(lines).encode())
                row += 1
        if row != shape[0]:
            raise ValueError(f"The blocks hold {row} rows, not {shape[0]}.")


def _samples(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    return zip(table["path"].tolist(), table["subject"].tolist(), strict=True)


def _csv_cells(*values: str) -> str:
    return "".join(f"{_csv_cell(value)}," for value in values)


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
