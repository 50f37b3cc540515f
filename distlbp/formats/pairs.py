"""Lists of pairs in every form: tables, LFW's, CPLFW's, CFP's folders and insightface's .bin."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
from distlbp.formats.pair_names import image_rows, numbered_rows, template_rows
from distlbp.formats.tables import Table, read_table
from distlbp.formats.verification_sets import VerificationSet, is_verification_set
from distlbp.locations import Location, PathLike

USUAL_FOLDS = 10

_WHOLE = re.compile(r"[0-9]{1,18}")
_FOLD_NAMES = ("fold", "foldid")
_SIDE_NAME = re.compile(
    r"(?:im(?:g|age)?|path|file|name|face|photo|template|query|probe|target|gallery|enroll?"
    r"|verif|ref(?:erence)?|left|right|first|second|id|[12abxy])+|[pt][12]"
)


@dataclass(frozen=True, eq=False)
class PairList:
    """Pairs of names. `first` and `second` are positions in `names`.

    Attributes
    ----------
    fold : from 0; None if it follows from the order of the genuine and impostor pairs
    genuine : None if the list does not say
    source : the list's own images, as a source; None if it has none
    """

    location: Location
    names: Sequence[str]
    first: Array
    second: Array
    genuine: Array | None
    fold: Array | None
    find: Callable[[Location, Sequence[str], pd.DataFrame], Array] = image_rows
    source: Location | None = None

    @classmethod
    def read(cls, location: PathLike) -> "PairList":
        """Read a list and check its form, which needs no faces."""
        location = Location.of(location)
        if location.is_folder():
            return _indexed(location)
        if is_verification_set(location):
            packed = VerificationSet.read(location)
            first, second = np.arange(len(packed.images)).reshape(-1, 2).T
            names = list(packed.images)
            return cls(location, names, first, second, packed.genuine, None, source=location)
        table = read_table(location, _as_header, _as_row, has_repeats=True)
        if not len(table):
            raise DistlbpError(f"{location} lists no pairs.")
        if len(table.columns) == 2 and _is_two_lines(*table.columns):
            return _two_lines(table)
        return _lfw(table) if not table.header and _is_lfw(table) else _of_table(table)

    def __len__(self) -> int:
        return len(self.first)

    @property
    def of_templates(self) -> bool:
        return self.find is template_rows

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """The pairs in the list's order: `fold`, `query`, `target` and, if given, `genuine`.

        `query` and `target` are positions in a face table; of a template, that of its first row.
        """
        if "subject" not in table:
            table = table.assign(subject="")
        found = self.find(self.location, self.names, table)
        subjects = table["subject"].iloc[found]
        codes = pd.factorize(subjects)[0].astype(np.int32)
        same = codes[self.first] == codes[self.second]
        is_known = (subjects != "").all()
        if self.genuine is not None and is_known and (is_wrong := same != self.genuine).any():
            pair = int(is_wrong.argmax())
            one, other = (
                f"{self.names[n]} of {subjects.iloc[n]}"
                for n in (self.first[pair], self.second[pair])
            )
            raise DistlbpError(
                f"{self.location} contradicts the source's subjects in {is_wrong.sum():,} of its "
                f"{len(self):,} pairs: it calls {one} and {other} "
                f"{'two people' if same[pair] else 'one person'}. Mend the labels or the subjects."
            )
        fold = self.fold
        if fold is None:
            fold = _folds(same if self.genuine is None else self.genuine)
        columns = {"fold": fold, "query": found[self.first], "target": found[self.second]}
        labels = {} if self.genuine is None else {"genuine": self.genuine}
        return pd.DataFrame(columns | labels, copy=False)


def _folds(genuine: Array) -> Array:
    """Ten consecutive folds, if the pairs divide so. Sorted by kind, each kind has its ten."""
    kinds = np.split(genuine, np.flatnonzero(np.diff(genuine))[:2] + 1)
    parts = kinds if len(kinds) == 2 else [genuine]
    if not any(len(part) % USUAL_FOLDS for part in parts):
        numbers = np.arange(USUAL_FOLDS, dtype=np.int32)
        fold = np.concatenate([numbers.repeat(len(part) // USUAL_FOLDS) for part in parts])
        if all(np.bincount(fold[k], minlength=USUAL_FOLDS).all() for k in (genuine, ~genuine)):
            return fold
    return np.zeros(len(genuine), np.int32)


def _as_header(cells: list[str]) -> float:
    if len(cells) < 2 or any(is_number(cell) or IMAGE_EXTENSION.search(cell) for cell in cells):
        return 0
    keys = map(column_key, cells)
    count = sum(
        key in (*LABEL_NAMES, *_FOLD_NAMES) or bool(_SIDE_NAME.fullmatch(key)) for key in keys
    )
    return count if count > 1 or not any(map(is_flag, cells)) else 0


def _as_row(cells: list[str]) -> float:
    ends = is_number(cells[-1]) or is_flag(cells[-1]) or IMAGE_EXTENSION.search(cells[-1])
    return len(cells) > 1 and bool(ends)


def _is_whole(cells: Cells) -> bool:
    return all(_WHOLE.fullmatch(plain_label(value)) for value in cells.distinct)


def _are_images(cells: Cells) -> bool:
    return bool(IMAGE_EXTENSION.search(cells.at(0)))


def _coded(
    *sides: Cells, spell: Callable[[str], str] = plain_text
) -> tuple[list[str], list[Array]]:
    """The distinct names, and each column as positions among them."""
    names: dict[str, int] = {}
    codes = []
    for side in sides:
        side.refuse([""], "but a pair needs two names")
        places = [names.setdefault(spell(name), len(names)) for name in side.distinct]
        codes.append(np.array(places, np.int32)[side.codes])
    return list(names), codes


def _of_table(table: Table) -> PairList:
    sides, label, fold = _by_name(table) if table.header else _by_position(table)
    genuine = None if label is None else label.flags()
    are_templates = all(map(_is_whole, sides)) or (
        all("template" in side.name for side in sides) and not _are_images(sides[0])
    )
    names, (first, second) = _coded(*sides, spell=plain_label if are_templates else plain_text)
    folds = np.zeros(len(table), np.int32) if are_templates else None
    if fold is not None:
        fold.require_filled("but other pairs have a fold")
        order = [plain_label(value).zfill(20) for value in fold.distinct]
        folds = np.unique(order, return_inverse=True)[1].astype(np.int32)[fold.codes]
    find = template_rows if are_templates else image_rows
    return PairList(table.location, names, first, second, genuine, folds, find)


def _by_name(table: Table) -> tuple[list[Cells], Cells | None, Cells | None]:
    columns = table.named(list(map(column_key, table.header)))

    def take(names: Sequence[str], what: str) -> Cells | None:
        if len(found := [name for name in columns if name in names]) > 1:
            raise DistlbpError(
                f"{table.location}: any of {some_of(found)} may be the {what}. Rename all but one."
            )
        return columns.pop(found[0]) if found else None

    fold = take(_FOLD_NAMES, "fold")
    is_side = "target" in columns and not all(map(is_flag, columns["target"].distinct))
    label = take([name for name in LABEL_NAMES if not (is_side and name == "target")], "label")
    for sides in (
        [cells for cells in columns.values() if _are_images(cells)],
        [cells for name, cells in columns.items() if _SIDE_NAME.fullmatch(name)],
        list(columns.values()),
    ):
        if len(sides) == 2:
            is_reversed = sides[0].name[:-1] + "1" == sides[1].name
            return sides[:: -1 if is_reversed else 1], label, fold
    raise DistlbpError(
        f"{table.location} does not show which two of the columns {some_of(table.header, 20)} "
        "name a pair. Call them image1 and image2, or template1 and template2."
    )


def _by_position(table: Table) -> tuple[list[Cells], Cells | None, Cells | None]:
    sides = [cells for cells in table.columns if _are_images(cells)]
    sides = sides if len(sides) == 2 else table.columns[:2]
    rest = [cells for cells in table.columns if cells not in sides]
    labels = [c for c in rest if len(rest) == 1 or all(map(is_flag, c.distinct))]
    if len(sides) != 2 or len(rest) > 2 or len(labels) != bool(rest):
        raise DistlbpError(
            f"{table.location} starts with {' '.join(table.row(0))[:80]!r} and has no header that "
            "says what its columns are. Put one above them, such as image1,image2,label,fold, "
            "and quotes around names that hold the separator."
        )
    return sides, next(iter(labels), None), next((c for c in rest if c not in labels), None)


def _is_two_lines(names: Cells, labels: Cells) -> bool:
    return _are_images(names) and all(is_flag(v) or _WHOLE.fullmatch(v) for v in labels.distinct)


def _two_lines(table: Table) -> PairList:
    """CPLFW's form. CALFW's has a genuine pair's fold in place of 1."""
    names, (codes,) = _coded(table.columns[0])
    labels = table.columns[1].renamed("the label")
    is_odd = np.arange(len(table)) % 2 == 1
    if (is_faulty := is_odd & (labels.codes != np.roll(labels.codes, 1))).any():
        raise labels.error_at(is_faulty, "unlike the line above, though the two lines form a pair")
    if len(table) % 2:
        raise DistlbpError(f"{table.location} has two lines for each pair, but one is left over.")
    genuine = labels.floats() > 0 if _is_whole(labels) else labels.flags()
    return PairList(table.location, names, codes[::2], codes[1::2], genuine[::2], None)


def _counts(table: Table) -> list[int]:
    """The numbers on LFW's first line, if there is such a line."""
    words = " ".join(table.row(0)).split()
    is_counts = len(words) <= 2 < len(table.columns) and all(map(_WHOLE.fullmatch, words))
    return list(map(int, words)) if is_counts else []


def _is_lfw(table: Table) -> bool:
    if _counts(table):
        return True
    if len(table.columns) < 3 or _are_images(table.columns[0]):
        return False
    is_ragged = len(table.columns) == 4 and "" in table.columns[3].distinct
    return _is_whole(table.columns[1]) and (is_ragged or not _is_whole(table.columns[0]))


def _lfw(table: Table) -> PairList:
    location, counts = table.location, _counts(table)
    images = [image for row in range(bool(counts), len(table)) for image in _lfw_pair(table, row)]
    codes, names = pd.factorize(np.array([f"{name} {number}" for name, number in images]))
    genuine = np.array([a[0] == b[0] for a, b in zip(images[::2], images[1::2], strict=True)])
    # Without the first line, the folds show as equal runs of each kind in turn.
    run = int(np.argmax(genuine != genuine[0]))
    per_kind = counts[-1] if counts else run
    fold = np.arange(len(genuine), dtype=np.int32) // max(1, 2 * per_kind)
    shares = np.bincount(fold, genuine), np.bincount(fold, ~genuine)
    if counts:
        folds = counts[0] if len(counts) == 2 else 1
        if len(genuine) != folds * 2 * per_kind:
            raise DistlbpError(
                f"{location} lists {len(genuine):,} pairs, but its first line promises {folds} × "
                f"({per_kind:,} genuine + {per_kind:,} impostor). Copy it again, or mend that line."
            )
        if (is_off := shares[0] != per_kind).any():
            raise DistlbpError(
                f"Fold {is_off.argmax() + 1} of {location} has {shares[0][is_off][0]:,.0f} genuine "
                f"pairs, but the first line promises {per_kind:,}. The lines must stay in the "
                "order of their folds."
            )
    elif run == 1 or not np.equal(shares, run).all():
        fold = _folds(genuine)
    return PairList(location, names.tolist(), codes[::2], codes[1::2], genuine, fold, numbered_rows)


def _lfw_pair(table: Table, row: int) -> list[tuple[str, int]]:
    fields, place = list(map(plain_text, table.row(row))), table.columns[0].place
    full = [*fields[:2], *fields[::2]] if len(fields) == 3 else fields
    if len(full) != 4 or not all(map(_WHOLE.fullmatch, full[1::2])):
        raise DistlbpError(
            f"{place(row)}: {' '.join(fields)[:80]!r} is not a pair "
            "such as 'Ann_Lee 1 3' or 'Ann_Lee 1 Bo_Kim 2'."
        )
    first, second = (full[0], int(full[1])), (full[2], int(full[3]))
    if first == second:
        raise DistlbpError(f"{place(row)}: an image is paired with itself.")
    return [first, second]


def _indexed(folder: Location) -> PairList:
    """CFP's form: a folder for each fold, whose lists give the numbers of images."""
    folds = [folder / name for name in sorted(folder.names(), key=lambda name: name.zfill(20))]
    folds = [each for each in [folder, *folds] if (each / "same.txt").exists()]
    home = next((up for up in [folder, *folder.parents] if (up / "Pair_list_F.txt").exists()), None)
    if not folds or home is None:
        raise DistlbpError(
            f"{folder} is a folder, but not CFP's Split/FF or Split/FP, which hold same.txt and "
            "diff.txt for each fold and have Pair_list_F.txt above them."
        )
    kinds = "FP" if folds[0].parent.name.upper() == "FP" else "FF"
    indexes = [home / f"Pair_list_{kind}.txt" for kind in kinds]
    paths = [dict(zip(*(c.text() for c in _two_columns(each)), strict=True)) for each in indexes]
    names: list[str] = []
    labels: list[tuple[int, bool]] = []
    for number, fold in enumerate(folds):
        for file in ("same.txt", "diff.txt"):
            sides = []
            for cells, known, index in zip(_two_columns(fold / file), paths, indexes, strict=True):
                if unknown := [value for value in cells.distinct if value not in known]:
                    raise cells.error(unknown[0], f"which is not a number in {index.name}")
                sides.append(cells.text(known.__getitem__))
            names += [name for pair in zip(*sides, strict=True) for name in pair]
            labels += [(number, file == "same.txt")] * len(sides[0])
    codes, distinct = pd.factorize(np.array(names, object))
    numbers, genuine = np.array(labels, np.int32).T
    return PairList(folder, distinct.tolist(), codes[::2], codes[1::2], genuine == 1, numbers)


def _two_columns(location: Location) -> list[Cells]:
    table = read_table(location, lambda cells: 0, lambda cells: is_number(cells[0]))
    if len(table.columns) != 2:
        raise DistlbpError(f"{location} must have two columns, not {len(table.columns)}.")
    return table.columns
