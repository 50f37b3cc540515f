"""Which columns of a score file hold the score, the label and the names of the two samples.

A column is taken only if no other could be meant. Otherwise the error names the option that
settles it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells, is_flag, is_missing, is_number
from distlbp.formats.columns import IMAGE_EXTENSION, LABEL_NAMES, column_key, plain_name
from distlbp.formats.tables import Table, read_table
from distlbp.locations import Location

#: As `score_column`, for a file of one kind of pair in which every number is a score.
EVERY_COLUMN = "all"

#: bob's columns, each with the names that it goes by, the preferred one first.
_BOB_COLUMNS = (
    ("probe_template_id", "probe_key"),
    ("probe_subject_id",),
    # As in four columns, a model without a label goes by its subject.
    ("bio_ref_template_id", "bio_ref_subject_id"),
    ("bio_ref_subject_id",),
)
_BOB_ATTACK_COLUMN = "probe_attack_type"
#: bob 8 names a probe by the first column, and earlier versions by the last.
CSV_HEADER = ",".join([*(names[0] for names in _BOB_COLUMNS), "score", "probe_key"])

_LABEL_KEYS = (*LABEL_NAMES, "gt")
#: A column with such a name may hold what a system decided, and not the truth.
_DECISION_KEYS = ("match", "ismatch", "decision")
_SIMILARITY = re.compile(r"(?:\w+_)?(?:scores?|similarity|similarities|sim)")
_DISTANCE = re.compile(r"(?:\w+_)?(?:dist|distances?|dissimilarity)(?:_\w+)?")
#: These are similarities in some tools, and distances in others.
_METRIC = re.compile(r"cos|cosine|euclidean|l2")
#: Scores of one image, which compare nothing.
_IMAGE_SCORE = re.compile(r"(?:det|detection|detector|faceness|quality|liveness|blur)_\w+")
_WHOLE = re.compile(r"-?[0-9]+")
_SAMPLE_ROWS = 200
#: In four columns without a header: where the score and the label may be, counted from 0.
_SCORE_AND_LABEL_PLACES = ((2, 3), (3, 2), (3, 0), (0, 3))


class SampleColumns(NamedTuple):
    """The columns that name one side's samples, and their subjects if the file has them."""

    names: Cells
    subjects: Cells | None = None


@dataclass(frozen=True)
class ScoreColumns:
    """The meaning of a table's columns.

    Attributes
    ----------
    label
        Says which pairs are genuine. None where the subjects do, or a key.
    sides
        The queries and the targets, if the file names them.
    attack_type
        Filled in where a probe is a presentation attack.
    """

    score: Cells
    label: Cells | None = None
    sides: tuple[SampleColumns, SampleColumns] | None = None
    attack_type: Cells | None = None

    def describe(self) -> list[str]:
        """The columns taken, in words."""
        taken = [f"scores in {self.score.name}"]
        if self.label is not None:
            taken.append(f"labels in {self.label.name}")
        if self.sides:
            query, target = self.sides
            taken.append(f"names in {query.names.name} and {target.names.name}")
            if query.subjects is not None and target.subjects is not None:
                taken.append(f"subjects in {query.subjects.name} and {target.subjects.name}")
        return taken


def read_score_table(location: Location, chosen: Sequence[str | None] = ()) -> Table:
    """Read a table with at least one row. The `chosen` names of columns help to find its header."""
    names = [plain_name(name) for name in chosen if name]
    table = read_table(location, partial(_rate_header, names), _rate_row, has_repeats=True)
    if not len(table):
        if "probe_subject_id" in _titles(table):
            _bob_sides(table)  # This names a missing column first.
        raise DistlbpError(f"{location} holds no scores.")
    return table


def _rate_header(chosen: list[str], cells: list[str]) -> float:
    if any(is_number(cell) or IMAGE_EXTENSION.search(cell) for cell in cells):
        return 0
    if len(cells) == 1 and re.search(r"[,;|\t]", cells[0]):  # It has another delimiter.
        return 0
    if any(cell.startswith("#") and is_missing(cell) for cell in cells):  # Such as #N/A.
        return 0
    rating = 0.0
    for name in map(plain_name, cells):
        is_bobs = any(name in names for names in _BOB_COLUMNS)
        if is_bobs or name in (*chosen, "score") or column_key(name) in _LABEL_KEYS:
            rating += 1
        elif _is_score_name(name):
            rating += 1 / (1 + name.count("_"))  # A title line may end in such a word.
    return rating


def _rate_row(cells: list[str]) -> float:
    if any(is_number(cell) for cell in cells[-2:]):
        return 2 if len(cells) in (4, 5) else 1
    return 1 if is_number(cells[0]) else 0


def _is_score_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_SIMILARITY, _DISTANCE, _METRIC))


def is_similarity_name(name: str) -> bool:
    return bool(_SIMILARITY.fullmatch(name))


def is_distance_name(name: str) -> bool:
    return bool(_DISTANCE.fullmatch(name))


def _titles(table: Table) -> list[str]:
    return [plain_name(title) for title in table.header]


def titled_columns(table: Table) -> dict[str, Cells]:
    """The columns under a header by their plain names, without pandas' untitled index."""
    titles = _titles(table)
    columns = table.named(titles)
    return {name: cells for name, cells in columns.items() if name in titles}


def _first_values(cells: Cells) -> list[str]:
    """The distinct values of the first rows, without those that stand for a blank."""
    if not cells.is_scalar:
        return []
    first = {cells.at(row) for row in range(min(len(cells), _SAMPLE_ROWS))}
    return [text for text in first if not is_missing(text)]


def _holds_flags(cells: Cells) -> bool:
    return cells.is_scalar and is_flag(cells.at(0)) and all(map(is_flag, cells.distinct))


def _holds_fractions(cells: Cells) -> bool:
    """Whether it has numbers that are not whole, and so neither count nor name anything."""
    if not (cells.is_scalar and cells.are_numbers):
        return False
    for text in _first_values(cells):
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            continue
        if np.isfinite(number) and not number.is_integer():
            return True
    return False


# Headers that pandas writes for unnamed columns


def starts_with_column_numbers(table: Table) -> bool:
    """Whether the first row is 0, 1, 2 and so on, perhaps after the blank title of an index."""
    first = table.row(0)
    return not table.header and len(table) > 1 and first == [str(n) for n in range(len(first))]


def has_index(table: Table) -> bool:
    """Whether the first column numbers the rows under a blank title, as pandas saves them."""
    if len(table.columns) < 2 or table.header or table.columns[0].at(0):
        return False
    return len(table.row(0)) == len(table.columns) - 1


def without_column_numbers(table: Table) -> Table:
    """The table without the first row, which `starts_with_column_numbers`, and without an index.

    Without an index, that row is a header only if no score below it is written like it.
    """
    rest = table.rows(1, len(table))
    if has_index(table):
        left_out = ("pandas' header and index", *table.left_out)
        return replace(rest, columns=rest.columns[1:], left_out=left_out)
    scores = [cells for cells in rest.columns if _holds_fractions(cells)]
    if not scores or any(_WHOLE.fullmatch(text) for text in _first_values(scores[-1])):
        raise DistlbpError(
            f"The first row of {table.location} may hold a score, or be the header that pandas "
            "writes for unnamed columns. If it is a header, replace it by names such as "
            "label,score. If not, put such a header above it."
        )
    return replace(rest, left_out=("pandas' header", *table.left_out))


# Choosing columns


def _chosen_column(table: Table, chosen: str, option: str) -> Cells:
    """The column that a user gave by its name, or by its number from 1."""
    titles = _titles(table)
    if plain_name(chosen) in titles:
        position = titles.index(plain_name(chosen))
    elif chosen.isdecimal() and 1 <= int(chosen) <= len(table.columns):
        position = int(chosen) - 1
    else:
        names = f", or one of {some_of(table.header, 20)}" if table.header else ""
        raise DistlbpError(
            f"{table.location} has no column {chosen}. `{option}` is a number from 1 to "
            f"{len(table.columns)}{names}."
        )
    cells = table.columns[position]
    return cells.renamed(titles[position]) if titles and titles[position] else cells


def _score_by_title(table: Table, label: Cells | None) -> Cells:
    columns = {
        name: cells
        for name, cells in titled_columns(table).items()
        if cells.is_scalar and (label is None or name != label.name)
    }
    if "score" in columns:
        return columns["score"]
    numeric = [name for name, cells in columns.items() if cells.are_numbers]
    numeric = [name for name in numeric if not _IMAGE_SCORE.fullmatch(name)]
    named = [name for name in columns if _is_score_name(name) and not _IMAGE_SCORE.fullmatch(name)]
    candidates = named or numeric
    if len(named) == 1 and named[0].endswith(("_score", "_scores")):  # It may score anything.
        candidates = [name for name in numeric if name in named or _holds_fractions(columns[name])]
    if len(candidates) != 1:
        raise DistlbpError(
            f"{table.location} does not show which of {some_of(candidates or columns, 20)} is the "
            "score. Name it with `score_column`."
        )
    return columns[candidates[0]]


def _label_by_title(table: Table) -> Cells:
    columns = titled_columns(table)
    named = [name for name in columns if column_key(name) in _LABEL_KEYS]
    if len(named) > 1:
        named = [name for name in named if is_flag(columns[name].at(0))]
    truths = [name for name in named if column_key(name) not in _DECISION_KEYS]
    if not named:
        raise DistlbpError(
            f"{table.location} needs a column that says which pairs are genuine, and has "
            f"{some_of(columns, 20)}. Name it with `label_column`, give a list of trials as "
            "`key`, or give the impostors' scores in a second file with `impostors`."
        )
    candidates = truths or [
        name for name in columns if name in named or _holds_flags(columns[name])
    ]
    if len(candidates) > 1:
        raise _unclear_label(table, candidates)
    return columns[candidates[0]]


def _check_label_is_no_decision(table: Table, label: Cells, score: Cells) -> None:
    """A label that a threshold on the score gives exactly may be a decision, beside the truth."""
    others = [
        name
        for name, cells in titled_columns(table).items()
        if name not in (label.name, score.name) and _holds_flags(cells) and len(cells.distinct) > 1
    ]
    if not others:
        return
    flags = label.flags()
    values = score.floats()
    is_scored = ~np.isnan(values)
    genuine = values[flags & is_scored]
    impostor = values[~flags & is_scored]
    if not (len(genuine) and len(impostor)):
        return
    is_separated = genuine.min() > impostor.max() or genuine.max() < impostor.min()
    columns = titled_columns(table)
    others = [name for name in others if column_key(name) not in _DECISION_KEYS]
    # A truth agrees with most decisions, which other metadata does not.
    others = [name for name in others if 0.75 < np.mean(columns[name].flags() == flags) < 1]
    if is_separated and others:
        raise _unclear_label(table, [label.name, *others])


def _unclear_label(table: Table, names: list[str]) -> DistlbpError:
    return DistlbpError(
        f"{table.location} does not show which of {some_of(names, 20)} says which pairs are truly "
        "genuine. Name it with `label_column`."
    )


def labelled_columns(
    table: Table, score_column: str | None, label_column: str | None
) -> ScoreColumns:
    """The columns of a table that says by itself which pairs are genuine."""
    score = None if score_column is None else _chosen_column(table, score_column, "score_column")
    label = None if label_column is None else _chosen_column(table, label_column, "label_column")
    if score is not None and label is not None and score.name == label.name:
        raise DistlbpError("`score_column` and `label_column` must be two different columns.")
    if not table.header:
        if label is not None:
            return _around_label(table, score, label)
        return _by_position(table, score)
    columns = titled_columns(table)
    is_bobs = any(names[-1] in columns for names in _BOB_COLUMNS)
    if is_bobs and label is None:
        sides = _bob_sides(table)
        score = _score_by_title(table, None) if score is None else score
        return ScoreColumns(score, None, sides, columns.get(_BOB_ATTACK_COLUMN))
    label = _label_by_title(table) if label is None else label
    score = _score_by_title(table, label) if score is None else score
    if label_column is None:
        _check_label_is_no_decision(table, label, score)
    images = [cells for cells in columns.values() if _holds_images(cells)]
    return ScoreColumns(score, label, _as_sides(images), columns.get(_BOB_ATTACK_COLUMN))


def _holds_images(cells: Cells) -> bool:
    return cells.is_scalar and bool(IMAGE_EXTENSION.search(cells.at(0)))


def _as_sides(names: list[Cells]) -> tuple[SampleColumns, SampleColumns] | None:
    return (SampleColumns(names[0]), SampleColumns(names[1])) if len(names) == 2 else None


def _bob_sides(table: Table) -> tuple[SampleColumns, SampleColumns]:
    columns = titled_columns(table)
    wanted = [next((name for name in names if name in columns), names[0]) for names in _BOB_COLUMNS]
    missing = [name for name in wanted if name not in (*columns, "bio_ref_template_id")]
    if missing:
        raise DistlbpError(f"The scores in {table.location} need the columns {', '.join(missing)}.")
    for name in wanted:
        columns[name].refuse([""], "but every line needs one")
    probes, probe_subjects, models, model_subjects = (columns[name] for name in wanted)
    return SampleColumns(probes, probe_subjects), SampleColumns(models, model_subjects)


def _only_score(table: Table, columns: list[Cells]) -> Cells:
    """The one among these untitled columns that can be the score."""
    numeric = [cells for cells in columns if cells.are_numbers]
    candidates = [cells for cells in numeric if _holds_fractions(cells)] or numeric
    if len(candidates) != 1:
        names = some_of([cells.name for cells in candidates or columns], 20)
        raise DistlbpError(
            f"{table.location} does not show which of {names} is the score. "
            "Give its number as `score_column`."
        )
    return candidates[0]


def _around_label(table: Table, score: Cells | None, label: Cells) -> ScoreColumns:
    others = [cells for cells in table.columns if cells is not label]
    score = _only_score(table, others) if score is None else score
    return ScoreColumns(score, label, _as_sides([cells for cells in others if cells is not score]))


def _by_position(table: Table, score: Cells | None) -> ScoreColumns:
    width = _check_widths(table)
    columns = table.columns[:width]
    if width == 2:
        orders = [(columns[0], columns[1]), (columns[1], columns[0])]
        fits = [order for order in orders if _can_be_score_and_label(*order, score)]
        if len(fits) != 1:
            raise DistlbpError(
                f"{table.location} does not show which of its two columns is a label of 1 or 0. "
                "Give its number as `label_column`, or give the impostors' file as `impostors`."
            )
        return ScoreColumns(*fits[0])
    flagged = _flagged_pairs(table, score) if width == 4 else None
    if flagged:
        return flagged
    first, second, third = columns[:3]
    has_no_genuine = width == 5 and not first.equals(third).any()
    if has_no_genuine and 0 < first.equals(second).sum() < len(table):
        raise DistlbpError(
            f"{table.location} seems to have four columns with a space in each probe's label: "
            "read as five, it has no genuine pair. Take the spaces out of the labels, or "
            f"write a CSV file with the header {CSV_HEADER}."
        )
    sides = (SampleColumns(columns[-2], columns[-3]), SampleColumns(columns[-4], columns[0]))
    return ScoreColumns(columns[-1] if score is None else score, None, sides)


def _can_be_score_and_label(score: Cells, label: Cells, chosen_score: Cells | None) -> bool:
    is_allowed = chosen_score is None or score is chosen_score
    return is_allowed and score.are_numbers and _holds_flags(label)


def _flagged_pairs(table: Table, chosen_score: Cells | None) -> ScoreColumns | None:
    """Four columns as two names, a score and a label; None if they are bob's."""
    columns = table.columns[:4]
    readings = []
    for score_place, label_place in _SCORE_AND_LABEL_PLACES:
        score = columns[score_place]
        label = columns[label_place]
        if score_place == 0 and not _holds_fractions(score):  # bob's subjects may be numbered.
            continue
        if _can_be_score_and_label(score, label, chosen_score):
            names = [cells for cells in columns if cells not in (score, label)]
            readings.append(ScoreColumns(score, label, _as_sides(names)))
    readings = [each for each in readings if _holds_fractions(each.score)] or readings
    if not readings:
        return None
    first, second, third, last = columns
    # bob's genuine lines start with one subject twice, and its probes may be numbered.
    has_bobs_genuine = bool(first.equals(second).any())
    if readings[0].label is first:
        if not has_bobs_genuine:
            return readings[0]
        if _holds_flags(second):  # There are just two subjects.
            return None
        raise _two_readings(table, "a label, two names and a score", "1 as `label_column`")
    has_numbered_probes = bool(_WHOLE.fullmatch(third.at(0))) and all(
        _WHOLE.fullmatch(text) for text in third.distinct
    )
    if chosen_score is None and has_bobs_genuine and has_numbered_probes:
        if readings[0].label is last and len(readings) == 1 and len(last.distinct) > 1:
            raise DistlbpError(
                f"The last column of {table.location} has only two values. If they flag genuine "
                "pairs, pass 4 as `label_column`. If they are the scores, write a CSV file with "
                f"the header {CSV_HEADER}."
            )
        return None
    if len(readings) > 1:
        titles = {cells.name for each in readings for cells in (each.score, each.label) if cells}
        raise DistlbpError(
            f"{table.location} does not show which of {some_of(sorted(titles))} are the score and "
            "the label. Give their numbers as `score_column` and `label_column`."
        )
    return readings[0]


def _two_readings(table: Table, reading: str, option: str) -> DistlbpError:
    return DistlbpError(
        f"{table.location} may hold {reading} on each line, or bob's four columns. For the first, "
        f"pass {option}. For bob's, write a CSV file with the header {CSV_HEADER}."
    )


def _check_widths(table: Table) -> int:
    """The number of columns, which must be that of a known layout on every line."""
    width = len(table.row(0))
    if width == 1:
        raise DistlbpError(
            f"{table.location} has one column, which does not say which pairs are genuine. Give "
            "a list of trials as `key`; or the file of genuine scores, and that of impostor "
            "scores as `impostors`."
        )
    row = 0
    if width in (2, 4, 5):
        has_other_width = np.zeros(len(table), bool)
        for position, cells in enumerate(table.columns):
            has_other_width |= cells.blanks() if position < width else ~cells.blanks()
        if not has_other_width.any():
            return width
        row = int(has_other_width.argmax())
    raise DistlbpError(
        f"{table.columns[0].place(row)}: there are {len(table.row(row))} columns, not "
        f"{width if row else '2, 4 or 5'}. A line holds a label and a score; or the gallery "
        "subject, optionally a model label, the probe's subject, its label and the score. Names "
        f"with spaces need a CSV file with the header {CSV_HEADER}. Two names and a score need a "
        "list of trials as `key`, scores of one kind need `impostors`, and other layouts need "
        "`label_column`."
    )


def unlabelled_columns(table: Table, score_column: str | None) -> ScoreColumns:
    """The columns of a table whose labels are in a key: a score, and perhaps two names."""
    columns = list(titled_columns(table).values()) if table.header else table.columns
    if score_column is not None:
        score = _chosen_column(table, score_column, "score_column")
    elif table.header:
        score = _score_by_title(table, None)
    else:
        score = _only_score(table, columns)
    others = [cells for cells in columns if cells.name != score.name]
    images = [cells for cells in others if _holds_images(cells)]
    sides = _as_sides(images) or _as_sides([c for c in others if not _holds_fractions(c)])
    if sides is None and len(others) > 1:
        raise DistlbpError(
            f"{table.location} does not show which two of "
            f"{some_of([cells.name for cells in others], 20)} name a pair of the key. "
            "Leave out the others."
        )
    return ScoreColumns(score, None, sides)


def one_kind_columns(table: Table, score_column: str | None) -> list[Cells]:
    """The columns of scores in a file that holds only genuine pairs, or only impostor pairs."""
    if score_column == EVERY_COLUMN and EVERY_COLUMN not in _titles(table):
        return list(titled_columns(table).values()) if table.header else table.columns
    if score_column is not None:
        return [_chosen_column(table, score_column, "score_column")]
    if table.header:
        return [_score_by_title(table, None)]
    *others, last = table.columns
    is_cut_at_comma = table.delimiter == "," and bool(others) and last.at(0).isdigit()
    if is_cut_at_comma and others[-1].at(0)[-1:].isdigit():
        raise DistlbpError(
            f"{last.place(0)}: the comma in {','.join(table.row(0))[:80]!r} may part two columns "
            "or set off decimals. Write decimal points, or give the column as `score_column`."
        )
    # Up to two whole numbers before a score are the names of its samples.
    are_all_numbers = len(others) > 2 and all(cells.are_numbers for cells in others)
    if are_all_numbers or any(_holds_fractions(cells) for cells in others):
        raise DistlbpError(
            f"{table.location} has several numbers on a line, which may all be scores, or only "
            f"one of them. Pass {EVERY_COLUMN} as `score_column`, or the number of the column, "
            f"from 1 to {len(table.columns)}."
        )
    return [last]
