"""Lists of pairs in every form: tables, LFW's, CPLFW's, CFP's folders and insightface's .bin."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells, is_flag, is_number
from distlbp.formats.columns import (
    IMAGE_EXTENSION,
    LABEL_NAMES,
    column_key,
    plain_label,
    plain_text,
)
from distlbp.formats.files import counted, log_reading
from distlbp.formats.manifest import PathIndex
from distlbp.formats.tables import MAX_TITLE_LINES, Table, read_table
from distlbp.formats.verification_sets import VerificationSet, is_verification_set
from distlbp.locations import Location, PathLike

USUAL_FOLDS = 10

_WHOLE = re.compile(r"[0-9]{1,18}")
_FOLD_NAMES = ("fold", "foldid")
#: The key of a column that names one side of each pair.
_SIDE_NAME = re.compile(
    r"(?:im(?:g|age)?|path|file|name|face|photo|template|query|probe|target|gallery|enroll?"
    r"|verif|ref(?:erence)?|left|right|first|second|id|[12abxy])+|[pt][12]"
)
#: The keys of the header of LFW's lists as CSV, such as name,imagenum1,imagenum2.
_LFW_HEADER = re.compile(r"name1? (?:im(?:g|age))?num(?:ber)?1? (?:name2? )?\w*num(?:ber)?2?")
_NUMBERED_FILE = re.compile(r"(?<![0-9])([0-9]{1,9})(?:\.[A-Za-z]\w*)?\Z")


@dataclass(frozen=True, eq=False)
class PairList:
    """Pairs of named images or templates.

    Attributes
    ----------
    names : the distinct names
    first, second : (pairs,), positions in `names`
    genuine : (pairs,), or None if the list does not say
    fold : (pairs,), from 0; None if it follows from the order of the genuine and impostor pairs
    naming : whether a name is the end of an image's path, a template, or LFW's "Ann_Lee 3"
    source : the list's own images, as a source; None if it has none
    is_official : the labels are a data set's own, and hold whatever the subjects say
    """

    location: Location
    names: Sequence[str]
    first: Array
    second: Array
    genuine: Array | None
    fold: Array | None
    naming: Literal["path", "template", "number"] = "path"
    source: Location | None = None
    is_official: bool = False

    @classmethod
    def read(cls, location: PathLike) -> "PairList":
        """Read a list and check its form, which needs no faces."""
        location = Location.of(location)
        if location.is_folder():
            return _read_cfp(location)
        if is_verification_set(location):
            return _read_bin(location)
        table = read_table(location, _rate_header, _rate_row, has_repeats=True)
        if _is_header_a_row(table):
            table = read_table(location, lambda cells: 0, _rate_row, has_repeats=True)
        if not len(table):
            raise DistlbpError(f"{location} lists no pairs.")
        if _has_two_lines_a_pair(table):
            return _from_two_lines(table)
        if not table.header and _is_lfw(table):
            return _from_lfw(table)
        return _from_columns(table)

    def __len__(self) -> int:
        return len(self.first)

    @property
    def of_templates(self) -> bool:
        return self.naming == "template"

    def describe(self) -> str:
        """The counts, in words."""
        kind = "template" if self.of_templates else "image"
        text = f"{counted(len(self), 'pair')} of {counted(len(self.names), kind)}"
        if self.genuine is None:
            return text
        return f"{text} ({np.count_nonzero(self.genuine):,} genuine)"

    def find(self, names: Sequence[str], table: pd.DataFrame) -> Array:
        """The row in a face table of each of some of the list's `names`."""
        if "subject" not in table:
            table = table.assign(subject="")
        finders = {"path": _find_images, "template": _find_templates, "number": _find_numbered}
        return finders[self.naming](self.location, names, table)

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """The pairs in the list's order: `fold`, `query`, `target` and, if given, `genuine`.

        `query` and `target` are positions in a face table; of a template, that of its first row.
        """
        if "subject" not in table:
            table = table.assign(subject="")
        found = self.find(self.names, table)
        subjects = table["subject"].iloc[found]
        if not self.is_official:
            self._check_labels(subjects)
        fold = self.fold
        if fold is None:
            fold = _usual_folds(self._are_same(subjects) if self.genuine is None else self.genuine)
        columns = {"fold": fold, "query": found[self.first], "target": found[self.second]}
        if self.genuine is not None:
            columns["genuine"] = self.genuine
        return pd.DataFrame(columns, copy=False)

    def _are_same(self, subjects: "pd.Series[str]") -> Array:
        """Which pairs have one subject, given the subject of each name."""
        codes = pd.factorize(subjects)[0].astype(np.int32)
        return np.asarray(codes[self.first] == codes[self.second])

    def _check_labels(self, subjects: "pd.Series[str]") -> None:
        if self.genuine is None or (subjects == "").any():
            return
        is_wrong = self._are_same(subjects) != self.genuine
        if is_wrong.any():
            pair = int(is_wrong.argmax())
            one, other = (
                f"{self.names[n]} of {subjects.iloc[n]}"
                for n in (self.first[pair], self.second[pair])
            )
            raise DistlbpError(
                f"{self.location} contradicts the source's subjects in {is_wrong.sum():,} of its "
                f"{len(self):,} pairs: it calls {one} and {other} "
                f"{'one person' if self.genuine[pair] else 'two people'}. "
                "Mend the labels or the subjects."
            )


def _usual_folds(genuine: Array) -> Array:
    """Ten consecutive folds if the pairs divide so, with both kinds in each; otherwise one fold.

    If all pairs of one kind come first, fold k is the k-th tenth of each kind.
    """
    changes = np.flatnonzero(np.diff(genuine)) + 1
    parts = np.split(genuine, changes) if len(changes) == 1 else [genuine]
    if all(len(part) % USUAL_FOLDS == 0 for part in parts):
        numbers = np.arange(USUAL_FOLDS, dtype=np.int32)
        fold = np.concatenate([numbers.repeat(len(part) // USUAL_FOLDS) for part in parts])
        if all(len(np.unique(fold[kind])) == USUAL_FOLDS for kind in (genuine, ~genuine)):
            return fold
    return np.zeros(len(genuine), np.int32)


# Telling the forms apart


def _is_lfw_header(cells: list[str]) -> bool:
    return bool(_LFW_HEADER.fullmatch(" ".join(column_key(cell) for cell in cells)))


def _rate_header(cells: list[str]) -> float:
    """The number of titles that a list of pairs may have."""
    if len(cells) < 2 or any(is_number(cell) or IMAGE_EXTENSION.search(cell) for cell in cells):
        return 0
    if _is_lfw_header(cells):  # It fits only some of the rows, so `_from_lfw` deals with it.
        return 0
    keys = [column_key(cell) for cell in cells]
    known = [
        key for key in keys if key in (*LABEL_NAMES, *_FOLD_NAMES) or _SIDE_NAME.fullmatch(key)
    ]
    if len(known) == 1 and any(is_flag(cell) for cell in cells):  # A row that ends in "same".
        return 0
    return len(known)


def _is_header_a_row(table: Table) -> bool:
    """In Kaldi's "id1 id2 target", the last title is a label like those below it."""
    if not table.header or not is_flag(table.header[-1]) or not table.columns[-1].is_scalar:
        return False
    return table.header[-1] in table.columns[-1].distinct and _are_flags(table.columns[-1])


def _rate_row(cells: list[str]) -> float:
    """A row ends in a number or a flag, or else it has two images, or is nothing but one."""
    if len(cells) > 1 and (is_number(cells[-1]) or is_flag(cells[-1])):
        return 1
    if not IMAGE_EXTENSION.search(cells[-1]):
        return 0
    if len(cells) == 1:
        return 0.5
    # Otherwise a space in a lone image's name would pass for a delimiter.
    return 1 if any(IMAGE_EXTENSION.search(cell) for cell in cells[:-1]) else 0


def _are_whole(column: Cells) -> bool:
    return all(_WHOLE.fullmatch(plain_label(value)) for value in column.distinct)


def _are_flags(column: Cells) -> bool:
    return all(is_flag(value) for value in column.distinct)


def _are_images(column: Cells) -> bool:
    return column.is_scalar and bool(IMAGE_EXTENSION.search(column.at(0)))


def _encode_names(
    *sides: Cells, spell: Callable[[str], str] = plain_text
) -> tuple[list[str], list[Array]]:
    """The distinct names, and each column as positions among them."""
    names: dict[str, int] = {}
    codes = []
    for side in sides:
        side.refuse([""], "but a pair needs two names")
        positions = [names.setdefault(spell(name), len(names)) for name in side.distinct]
        codes.append(np.array(positions, np.int32)[side.codes])
    return list(names), codes


# One line for each pair


class _PairColumns(NamedTuple):
    sides: list[Cells]
    label: Cells | None
    fold: Cells | None
    unused: list[str]


def _from_columns(table: Table) -> PairList:
    columns = _columns_by_title(table) if table.header else _columns_by_position(table)
    sides = columns.sides
    genuine = None if columns.label is None else columns.label.flags()
    are_called_templates = all("template" in side.name for side in sides)
    are_templates = all(_are_whole(side) for side in sides) or (
        are_called_templates and not _are_images(sides[0])
    )
    spell = plain_label if are_templates else plain_text
    names, (first, second) = _encode_names(*sides, spell=spell)
    fold = None
    if columns.fold is not None:
        fold = _fold_numbers(columns.fold)
    elif are_templates:
        fold = np.zeros(len(table), np.int32)
    naming: Literal["path", "template"] = "template" if are_templates else "path"
    pairs = PairList(table.location, names, first, second, genuine, fold, naming)

    details = [f"names in {sides[0].name} and {sides[1].name}"]
    if columns.label is not None:
        details.append(f"labels in {columns.label.name}")
    if columns.fold is not None:
        details.append(f"folds in {columns.fold.name}")
    if columns.unused:
        details.append(f"not used: {some_of(columns.unused, 10)}")
    table.log(pairs.describe(), *details)
    return pairs


def _fold_numbers(column: Cells) -> Array:
    """Each row's fold from 0, in the natural order of the folds' names."""
    column.require_filled("but other pairs have a fold")
    padded = [plain_label(value).zfill(20) for value in column.distinct]
    return np.unique(padded, return_inverse=True)[1].astype(np.int32)[column.codes]


def _columns_by_title(table: Table) -> _PairColumns:
    columns = table.named([column_key(title) for title in table.header])

    def take(keys: Sequence[str], what: str) -> Cells | None:
        found = [key for key in columns if key in keys]
        if len(found) > 1:
            raise DistlbpError(
                f"{table.location}: any of {some_of(found)} may be the {what}. Rename all but one."
            )
        return columns.pop(found[0]) if found else None

    fold = take(_FOLD_NAMES, "fold")
    label_keys = list(LABEL_NAMES)
    if "target" in columns and not _are_flags(columns["target"]):  # As in query,target.
        label_keys.remove("target")
    label = take(label_keys, "label")
    for keys in (
        [key for key, column in columns.items() if _are_images(column)],
        [key for key in columns if _SIDE_NAME.fullmatch(key)],
        list(columns),
    ):
        if len(keys) == 2:
            if keys[1] == keys[0][:-1] + "1":  # As in image2,image1.
                keys.reverse()
            unused = [key for key in columns if key not in keys]
            return _PairColumns([columns[key] for key in keys], label, fold, unused)
    raise DistlbpError(
        f"{table.location} does not show which two of the columns {some_of(table.header, 20)} "
        "name a pair. Call them image1 and image2, or template1 and template2."
    )


def _columns_by_position(table: Table) -> _PairColumns:
    """Two names, and perhaps a label, or a label and a fold of which only one looks like flags."""
    sides = [column for column in table.columns if _are_images(column)]
    if len(sides) != 2:
        # VoxCeleb's lists have the label first.
        has_label_first = (
            len(table.columns) == 3
            and _are_flags(table.columns[0])
            and not _are_flags(table.columns[2])
        )
        sides = table.columns[1:] if has_label_first else table.columns[:2]
    rest = [column for column in table.columns if column not in sides]
    if len(sides) == 2 and len(rest) < 2:
        return _PairColumns(sides, rest[0] if rest else None, None, [])
    labels = [column for column in rest if _are_flags(column)]
    if len(rest) == 2 and len(labels) == 1:
        rest.remove(labels[0])
        return _PairColumns(sides, labels[0], rest[0], [])
    raise DistlbpError(
        f"{table.location} starts with {' '.join(table.row(0))[:80]!r} and has no header that "
        "says what its columns are. Put one above them, such as image1,image2,label,fold, "
        "and quotes around names that hold the separator."
    )


# Two lines for each pair


def _has_two_lines_a_pair(table: Table) -> bool:
    if len(table.columns) > 2 or not _are_images(table.columns[0]):
        return False
    if len(table.columns) == 1:
        return True
    return all(is_flag(value) or _WHOLE.fullmatch(value) for value in table.columns[1].distinct)


def _from_two_lines(table: Table) -> PairList:
    """SLLFW has an image on each line. CPLFW adds the label, and CALFW a genuine pair's fold."""
    names, (codes,) = _encode_names(table.columns[0])
    genuine = None
    if len(table.columns) == 2:
        labels = table.columns[1].renamed("the label")
        is_second_line = np.arange(len(table)) % 2 == 1
        is_faulty = is_second_line & (labels.codes != np.roll(labels.codes, 1))
        if is_faulty.any():
            cause = "unlike the line above, though the two lines form a pair"
            raise labels.error_at(is_faulty, cause)
        flags = labels.floats() > 0 if _are_whole(labels) else labels.flags()
        genuine = flags[::2]
    if len(table) % 2:
        raise DistlbpError(f"{table.location} has two lines for each pair, but one is left over.")
    pairs = PairList(table.location, names, codes[::2], codes[1::2], genuine, None)
    table.log(pairs.describe(), "two lines for each pair")
    return pairs


# LFW's form


def _lfw_counts(table: Table) -> list[int]:
    """The numbers of folds and of genuine pairs in each, if the first line gives them."""
    words = " ".join(table.row(0)).split()
    if len(words) <= 2 < len(table.columns) and all(_WHOLE.fullmatch(word) for word in words):
        return [int(word) for word in words]
    return []


def _find_lfw_header(table: Table) -> int | None:
    """The row of a header such as name,imagenum1,imagenum2."""
    if len(table.columns) >= 3:
        for row in range(min(len(table), MAX_TITLE_LINES)):
            if _is_lfw_header(table.row(row)):
                return row
    return None


def _is_lfw(table: Table) -> bool:
    columns = table.columns
    if _lfw_counts(table) or _find_lfw_header(table) is not None:
        return True
    if len(columns) < 3 or _are_images(columns[0]) or not _are_whole(columns[1]):
        return False
    # Subjects that are numbers look like templates, unless the genuine lines are shorter.
    has_short_lines = len(columns) == 4 and "" in columns[3].distinct
    return has_short_lines or not _are_whole(columns[0])


def _from_lfw(table: Table) -> PairList:
    counts = _lfw_counts(table)
    first_row = 1 if counts else 0
    header_row = _find_lfw_header(table)
    # Above a header lies a title, unless two lists were joined and the first had no header.
    if header_row and not _is_lfw_pair(table.row(header_row - 1)):
        first_row = header_row
        table = replace(table, left_out=(*table.left_out, counted(header_row, "title line")))
    rows = range(first_row, len(table))
    lines = {row: table.row(row) for row in rows}
    listed = [
        _parse_lfw_line(table, row, cells)
        for row, cells in lines.items()
        if not _is_lfw_header(cells)
    ]
    if not listed:
        raise DistlbpError(f"{table.location} lists no pairs.")
    images = [f"{subject} {number}" for pair in listed for subject, number in pair]
    codes, names = pd.factorize(np.array(images))
    genuine = np.array([first[0] == second[0] for first, second in listed])
    fold = _promised_folds(table.location, genuine, counts) if counts else _folds_by_runs(genuine)
    pairs = PairList(
        table.location, names.tolist(), codes[::2], codes[1::2], genuine, fold, "number"
    )
    table.log(pairs.describe(), "LFW's form", counted(int(fold.max()) + 1, "fold"))
    return pairs


def _is_lfw_pair(cells: list[str]) -> bool:
    return len(cells) in (3, 4) and all(_WHOLE.fullmatch(plain_label(cells[n])) for n in (1, -1))


def _parse_lfw_line(table: Table, row: int, cells: list[str]) -> list[tuple[str, int]]:
    """The subject and the number of each of a pair's images."""
    place = table.columns[0].place
    if not _is_lfw_pair(cells):
        raise DistlbpError(
            f"{place(row)}: {' '.join(cells)[:80]!r} is not a pair "
            "such as 'Ann_Lee 1 3' or 'Ann_Lee 1 Bo_Kim 2'."
        )
    fields = [plain_text(cell) for cell in cells]
    if len(fields) == 3:  # A genuine pair names its subject once.
        fields.insert(2, fields[0])
    first = (fields[0], int(plain_label(fields[1])))
    second = (fields[2], int(plain_label(fields[3])))
    if first == second:
        raise DistlbpError(f"{place(row)}: an image is paired with itself.")
    return [first, second]


def _promised_folds(location: Location, genuine: Array, counts: list[int]) -> Array:
    """The folds that the first line describes, if the pairs are as it says."""
    folds = counts[0] if len(counts) == 2 else 1
    per_kind = counts[-1]
    if len(genuine) != folds * 2 * per_kind:
        raise DistlbpError(
            f"{location} lists {len(genuine):,} pairs, but its first line promises {folds} × "
            f"({per_kind:,} genuine + {per_kind:,} impostor). Copy it again, or mend that line."
        )
    for number, count in enumerate(genuine.reshape(folds, -1).sum(axis=1), 1):
        if count != per_kind:
            raise DistlbpError(
                f"Fold {number} of {location} has {count:,} genuine pairs, but the first line "
                f"promises {per_kind:,}. The lines must stay in the order of their folds."
            )
    return np.arange(folds, dtype=np.int32).repeat(2 * per_kind)


def _folds_by_runs(genuine: Array) -> Array:
    """Without the first line, LFW's folds show as equal runs of each kind in turn."""
    run = int(np.argmax(genuine != genuine[0]))
    if run > 1 and len(genuine) % (2 * run) == 0:
        genuine_counts = genuine.reshape(-1, 2 * run).sum(axis=1)
        if (genuine_counts == run).all():
            return np.arange(len(genuine_counts), dtype=np.int32).repeat(2 * run)
    return _usual_folds(genuine)


# CFP's folders, and insightface's .bin


def _read_cfp(folder: Location) -> PairList:
    """A folder for each fold, whose same.txt and diff.txt give the numbers of images."""
    subfolders = [folder / name for name in sorted(folder.names(), key=lambda name: name.zfill(20))]
    fold_folders = [each for each in [folder, *subfolders] if (each / "same.txt").exists()]
    upwards = [folder, *folder.parents]
    protocol = next((each for each in upwards if (each / "Pair_list_F.txt").exists()), None)
    if not fold_folders or protocol is None:
        raise DistlbpError(
            f"{folder} is a folder, but not CFP's Split/FF or Split/FP, which hold same.txt and "
            "diff.txt for each fold and have Pair_list_F.txt above them."
        )
    # Each side's numbers refer to the list of frontal images, or to that of profiles.
    views = "FP" if fold_folders[0].parent.name.upper() == "FP" else "FF"
    indexes = [protocol / f"Pair_list_{view}.txt" for view in views]
    paths_by_number = [_read_cfp_index(index) for index in indexes]

    images: list[str] = []
    folds: list[int] = []
    genuine: list[bool] = []
    for number, fold_folder in enumerate(fold_folders):
        for file in ("same.txt", "diff.txt"):
            sides = []
            for side, column in enumerate(_read_two_columns(fold_folder / file)):
                paths = paths_by_number[side]
                unknown = [value for value in column.distinct if value not in paths]
                if unknown:
                    raise column.error(unknown[0], f"which is not a number in {indexes[side].name}")
                sides.append(column.text(paths.__getitem__))
            for pair in zip(*sides, strict=True):
                images += pair
                folds.append(number)
                genuine.append(file == "same.txt")
    codes, names = pd.factorize(np.array(images, object))
    fold = np.array(folds, np.int32)
    pairs = PairList(folder, names.tolist(), codes[::2], codes[1::2], np.array(genuine), fold)
    log_reading(folder, pairs.describe(), [f"CFP's {views}", counted(len(fold_folders), "fold")])
    return pairs


def _read_cfp_index(location: Location) -> dict[str, str]:
    numbers, paths = _read_two_columns(location)
    return dict(zip(numbers.text(), paths.text(), strict=True))


def _read_two_columns(location: Location) -> list[Cells]:
    table = read_table(location, lambda cells: 0, lambda cells: is_number(cells[0]))
    if len(table.columns) != 2:
        raise DistlbpError(f"{location} must have two columns, not {len(table.columns)}.")
    return table.columns


def _read_bin(location: Location) -> PairList:
    packed = VerificationSet.read(location)
    names = list(packed.images)
    first = np.arange(0, len(names), 2)
    pairs = PairList(location, names, first, first + 1, packed.genuine, None, source=location)
    log_reading(location, pairs.describe())
    return pairs


# From names to the rows of a face table

#: For each name, the rows that it may mean, under a description of each.
_Candidates = dict[str, dict[str, int]]


def _find_images(location: Location, names: Sequence[str], table: pd.DataFrame) -> Array:
    paths = table["path"].tolist()
    subjects = table["subject"].tolist()
    index = PathIndex(paths)
    candidates: _Candidates = {name: {} for name in names}
    for name in names:
        for row in index.find(name):  # An image that is listed twice is its first row.
            candidates[name].setdefault(f"{paths[row]} of {subjects[row]}", row)
    advice = f"Its paths are like {paths[0]}; a name must be the end of one, or end in one"
    return _single_rows(location, candidates, "images", advice)


def _find_numbered(location: Location, names: Sequence[str], table: pd.DataFrame) -> Array:
    """LFW's names: a subject, a space and the number in which a file's name ends."""
    candidates: _Candidates = {name: {} for name in names}
    subjects = table["subject"].tolist()
    for row, path in enumerate(table["path"].tolist()):
        number = _NUMBERED_FILE.search(path)
        name = f"{subjects[row]} {int(number[1])}" if number else ""
        if name in candidates:
            candidates[name].setdefault(path, row)
    advice = (
        "'Ann_Lee 3' is the image of the subject Ann_Lee whose name ends in 3, "
        "such as Ann_Lee_0003.jpg"
    )
    return _single_rows(location, candidates, "images", advice)


def _find_templates(location: Location, names: Sequence[str], table: pd.DataFrame) -> Array:
    if "template" not in table:
        raise DistlbpError(
            f"{location} names templates, such as {names[0]}, but the source has no column "
            "template. Add one, or list the images by their file names."
        )
    keys = table.filter(["template", "subject", "split"]).reset_index(drop=True).drop_duplicates()
    candidates: _Candidates = {name: {} for name in names}
    for row, (template, *owner) in zip(keys.index, keys.to_numpy().tolist(), strict=True):
        name = plain_label(str(template))
        if name in candidates:
            candidates[name]["that of " + " in ".join(str(part) for part in owner)] = row
    advice = "Give the manifest that the list goes with"
    return _single_rows(location, candidates, "templates", advice)


def _single_rows(location: Location, candidates: _Candidates, kind: str, advice: str) -> Array:
    """The row of each name. A name with none, or with several, is an error."""
    missing = [name for name, rows in candidates.items() if not rows]
    if missing:
        raise DistlbpError(
            f"{location} names {kind} that the source lacks: {some_of(missing)}. {advice}."
        )
    for name, rows in candidates.items():
        if len(rows) > 1:
            raise DistlbpError(
                f"In {location}, '{name}' may be any of {some_of(rows)}. "
                "Give a source that has only one of them."
            )
    return np.array([row for rows in candidates.values() for row in rows.values()], np.int32)


# Subjects, where only the genuine pairs say who is who


def connected_groups(first: Array, second: Array, count: int) -> Array:
    """The group of each of `count` rows that the pairs link, in the order of their first rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1])


def group_names(groups: Array) -> Array:
    """A subject's name for each of `connected_groups`."""
    return np.array([f"group {group}" for group in groups.tolist()], object)


def linked_subjects(pairs: pd.DataFrame, rows: int) -> Array:
    """A name for each row, shared by those that genuine pairs link. `pairs` is `PairList.rows`."""
    genuine = pairs.iloc[np.flatnonzero(pairs["genuine"])]
    first = genuine["query"].to_numpy()
    second = genuine["target"].to_numpy()
    return group_names(connected_groups(first, second, rows))


def verification_set_subjects(packed: VerificationSet) -> list[str]:
    """A name for each image of a ``.bin``, shared by genuine pairs and by equal images."""
    rows = np.arange(len(packed.images))
    codes = pd.factorize(np.array(list(packed.images.values()), object))[0]
    first_copies = np.unique(codes, return_index=True)[1][codes]
    genuine_firsts = rows[::2][packed.genuine]

    def link(copies: Array) -> Array:
        first = np.concatenate([genuine_firsts, rows])
        second = np.concatenate([genuine_firsts + 1, copies])
        return connected_groups(first, second, len(rows))

    # Where equal images would join an impostor pair, its flag still counts, so they stay apart.
    groups = link(first_copies)
    is_joined_impostor = ~packed.genuine & (groups[::2] == groups[1::2])
    is_contradicted = np.isin(groups, groups[::2][is_joined_impostor])
    groups = link(np.where(is_contradicted, rows, first_copies))
    return [f"s{group:05}" for group in groups]
