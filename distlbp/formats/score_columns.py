"""What the columns of a table of scores mean."""

import re
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells, is_flag, is_number
from distlbp.formats.columns import IMAGE_EXTENSION, LABEL_NAMES, column_key, plain_name
from distlbp.formats.tables import Table, read_table
from distlbp.locations import Location

#: The samples' labels and perhaps their subjects.
Side: TypeAlias = tuple[Cells, Cells | None]

#: bob's columns, each with the names that it goes by, the preferred one first.
_BOB_COLUMNS = (
    ("probe_template_id", "probe_key"),
    ("probe_subject_id",),
    # As in four columns, a model without a label goes by its subject.
    ("bio_ref_template_id", "bio_ref_subject_id"),
    ("bio_ref_subject_id",),
)
#: bob 8 names a probe by the first column, and earlier versions by the last.
CSV_HEADER = ",".join([*(names[0] for names in _BOB_COLUMNS), "score", "probe_key"])
_WHOLE = re.compile(r"-?[0-9]+")
_SIMILARITY = re.compile(r"(?:\w+_)?(?:scores?|similarity|similarities|sim)")
_DISTANCE = re.compile(r"(?:\w+_)?(?:dist|distances?|dissimilarity)(?:_\w+)?")


class ScoreColumns(NamedTuple):
    """`genuine` is None where subjects decide it. `is_clear` says that these are similarities."""

    scores: Array
    genuine: Array | None
    sides: tuple[Side, Side] | None
    is_clear: bool


def score_columns(location: Location, name: str | None, distances: bool) -> ScoreColumns:
    table = _read(location, name)
    label, sides = None, None
    if table.header:
        columns = table.named(list(map(plain_name, table.header)))
        if any(names[-1] in columns for names in _BOB_COLUMNS):
            sides = _bobs_sides(location, columns)
        else:
            label = _label(location, columns)
            images = [
                c for c in columns.values() if c.is_scalar and IMAGE_EXTENSION.search(c.at(0))
            ]
            sides = ((images[0], None), (images[1], None)) if len(images) == 2 else None
        score = _score(table, name, label)
    else:
        score, label, sides = _by_position(table, name)
    is_clear = distances or name is not None or bool(_SIMILARITY.fullmatch(score.name))
    is_clear |= not table.header and sides is not None
    genuine = None if label is None else label.flags()
    return ScoreColumns(_similarities(location, score, distances), genuine, sides, is_clear)


def listed_scores(location: Location, name: str | None, distances: bool) -> Array:
    """The scores of a file that holds one kind of pair, where they are last on each line."""
    table = _read(location, name)
    if table.header or name is not None:
        return _similarities(location, _score(table, name, None), distances)
    *others, last = table.columns
    if (
        table.delimiter == ","
        and others
        and last.at(0).isdigit()
        and others[-1].at(0)[-1:].isdigit()
    ):
        raise DistlbpError(
            f"{last.place(0)}: the comma in {','.join(table.row(0))[:80]!r} may part two columns "
            "or set off decimals. Write decimal points, or give the column as `score_column`."
        )
    return _similarities(location, last.renamed("the score"), distances)


def _read(location: Location, name: str | None) -> Table:
    table = read_table(location, partial(_as_header, name), _as_row, has_repeats=True)
    if not len(table):
        if table.header and "probe_subject_id" in (names := list(map(plain_name, table.header))):
            _bobs_sides(location, table.named(names))
        raise DistlbpError(f"{location} holds no scores.")
    return table


def _as_header(chosen: str | None, cells: list[str]) -> float:
    return not any(map(is_number, cells)) and sum(
        name == plain_name(chosen or "score")
        or column_key(name) in LABEL_NAMES
        or any(name in names for names in _BOB_COLUMNS)
        or bool(_SIMILARITY.fullmatch(name) or _DISTANCE.fullmatch(name)) / (1 + name.count("_"))
        for name in map(plain_name, cells)
    )


def _as_row(cells: list[str]) -> float:
    return any(map(is_number, cells[-2:])) * (1 + (len(cells) in (4, 5)))


def _similarities(location: Location, cells: Cells, distances: bool) -> Array:
    if _DISTANCE.fullmatch(cells.name) and not distances:
        raise DistlbpError(
            f"The column {cells.name} of {location} holds distances. Pass `distances`."
        )
    values = cells.floats()
    if np.isnan(values).any() and (is_blank := cells.blanks()).any():
        raise cells.error_at(is_blank, "but every line needs a score, or nan for a failure")
    return np.negative(values, out=values) if distances else values


def _score(table: Table, chosen: str | None, label: Cells | None) -> Cells:
    names = list(map(plain_name, table.header)) or [""] * len(table.columns)
    columns = [
        cells.renamed(n or cells.name) for n, cells in zip(names, table.columns, strict=True)
    ]
    if chosen is not None:
        chosen = str(chosen)
        found = [cells for cells in columns if cells.name == plain_name(chosen)]
        if found := found or [cells for n, cells in enumerate(columns, 1) if str(n) == chosen]:
            return found[0]
        raise DistlbpError(
            f"{table.location} has no column {chosen}. `score_column` is a number from 1 to "
            f"{len(columns)}{', or one of ' * bool(table.header)}{some_of(table.header, 20)}."
        )
    others = [c for n, c in zip(names, columns, strict=True) if n and c.is_scalar]
    others = [cells for cells in others if label is None or cells.name != label.name]
    found = (
        [cells for cells in others if cells.name == "score"]
        or [c for c in others if _SIMILARITY.fullmatch(c.name) or _DISTANCE.fullmatch(c.name)]
        or [cells for cells in others if cells.are_numbers]
    )
    if len(found) != 1:
        listed = some_of([cells.name for cells in found or columns], 20)
        raise DistlbpError(
            f"{table.location} does not show which of {listed} is the score. "
            "Name it with `score_column`."
        )
    return found[0]


def _label(location: Location, columns: dict[str, Cells]) -> Cells:
    found = [name for name in columns if column_key(name) in LABEL_NAMES]
    if len(found) > 1:
        found = [name for name in found if is_flag(columns[name].at(0))]
    if len(found) != 1:
        raise DistlbpError(
            f"{location} needs one column that says which pairs are genuine, and has "
            f"{some_of(found or columns, 20)}. Name that one label and no other, or give the "
            "impostors' scores in a second file with `impostors`."
        )
    return columns[found[0]]


def _bobs_sides(location: Location, columns: dict[str, Cells]) -> tuple[Side, Side]:
    wanted = [next((n for n in names if n in columns), names[0]) for names in _BOB_COLUMNS]
    if missing := [name for name in wanted if name not in (*columns, "bio_ref_template_id")]:
        raise DistlbpError(f"The scores in {location} need the columns {', '.join(missing)}.")
    probes, probe_subjects, models, model_subjects = found = [columns[name] for name in wanted]
    for cells in found:
        cells.refuse([""], "but every line needs one")
    return (probes, probe_subjects), (models, model_subjects)


def _by_position(
    table: Table, chosen: str | None
) -> tuple[Cells, Cells | None, tuple[Side, Side] | None]:
    columns, width = table.columns, len(table.row(0))
    _check_widths(table, width)
    flagged = [cells for cells in columns[:-3:-1] if is_flag(cells.at(0))]
    if chosen is not None:
        score = _score(table, chosen, None)
        flagged = [cells for cells in flagged if cells.name != score.name]
    flagged = [cells for cells in flagged if width != 5 and all(map(is_flag, cells.distinct))]
    others = [columns[-2] if cells is columns[-1] else columns[-1] for cells in flagged]
    options = [(s, f) for s, f in zip(others, flagged, strict=True) if s.are_numbers]
    if width == 2 and len(options) == 1:
        return options[0][0].renamed("the score"), options[0][1], None
    if width == 2:
        raise DistlbpError(
            f"{table.location} does not show which of its two columns is a label of 1 or 0. Put a "
            "header such as label,score above them, or give the impostors' file as `impostors`."
        )
    if options and (
        chosen or not _may_be_bobs(table, len(options) == 1 and flagged[0] is columns[3])
    ):
        score, label = options[0]
        return score.renamed("the score"), label, ((columns[0], None), (columns[1], None))
    if width == 5:
        first, second, third = columns[:3]
        if not first.equals(third).any() and 0 < first.equals(second).sum() < len(table):
            raise DistlbpError(
                f"{table.location} seems to have four columns with a space in each probe's label: "
                "read as five, it has no genuine pair. Take the spaces out of the labels, or "
                f"write a CSV file with the header {CSV_HEADER}."
            )
    score = columns[-1] if chosen is None else score
    return score.renamed("the score"), None, ((columns[-2], columns[-3]), (columns[-4], columns[0]))


def _check_widths(table: Table, width: int) -> None:
    row = 0
    if width == 1:
        raise DistlbpError(
            f"{table.location} has one column, which does not say which pairs are genuine. Give "
            "the file of genuine scores, and that of impostor scores as `impostors`."
        )
    if width in (2, 4, 5):
        is_other = np.zeros(len(table), bool)
        for index, cells in enumerate(table.columns):
            is_other |= cells.blanks() == (index < width)
        if not is_other.any():
            return
        row = int(is_other.argmax())
    raise DistlbpError(
        f"{table.columns[0].place(row)}: there are {len(table.row(row))} columns, not "
        f"{width if row else '2, 4 or 5'}. A line holds a label and a score; or the gallery "
        "subject, optionally a model label, the probe's subject, its label and the score. Names "
        f"with spaces need a CSV file with the header {CSV_HEADER}. Scores of one kind need "
        "`impostors`."
    )


def _may_be_bobs(table: Table, is_flag_last: bool) -> bool:
    """bob's four columns look like two names, a score and a flag if probes are numbered.

    They then have genuine lines, which start with one name twice, and whole numbers third.
    """
    first, second, third, last = table.columns
    if not _WHOLE.fullmatch(third.at(0)) or not all(map(_WHOLE.fullmatch, third.distinct)):
        return False
    if not first.equals(second).any():
        return False
    if is_flag_last and len(last.distinct) > 1:
        raise DistlbpError(
            f"The last column of {table.location} has only two values. If they flag genuine pairs, "
            "pass 3 as `score_column`. If they are the scores, write a CSV file with the header "
            f"{CSV_HEADER}."
        )
    return True
