"""LFW's lists of pairs: View 2's ``pairs.txt`` and the ``pairsDev`` files."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import plain_text
from distlbp.formats.files import text_lines
from distlbp.locations import Location, PathLike

#: A subject and an image number.
_Image = tuple[str, int]

_NUMBER = re.compile(r"[0-9]{1,9}")
_NUMBERED_FILE = re.compile(r"(?<![0-9])([0-9]{1,9})(?:\.[A-Za-z]\w*)?\Z")
_SEPARATOR = re.compile(r"[\t,;]")


def read_pairs(path: PathLike, table: pd.DataFrame) -> pd.DataFrame:
    """Read a list of pairs, and find its images in a face table.

    ``Ann_Lee 3`` is the row whose subject is Ann_Lee and whose file name ends in the number 3,
    such as ``Ann_Lee_0003.jpg``.

    Returns
    -------
    pandas.DataFrame
        `fold` (from 0), `query` and `target` (row positions in `table`), all int64,
        and `genuine`, bool; in the file's order.
    """
    location = Location.of(path)
    lines = _field_lines(location)
    folds, per_kind = _header(location, *next(lines, (1, [])))
    pairs = [_pair(location, number, fields) for number, fields in lines]
    if len(pairs) != folds * 2 * per_kind:
        raise DistlbpError(
            f"{location} lists {len(pairs):,} pairs, but its first line promises {folds} × "
            f"({per_kind:,} genuine + {per_kind:,} impostor). Copy it again, or mend that line."
        )
    fold = np.arange(len(pairs)) // (2 * per_kind)
    genuine = np.array([first[0] == second[0] for first, second in pairs])
    for index, count in enumerate(genuine.reshape(folds, -1).sum(axis=1)):
        if count != per_kind:
            raise DistlbpError(
                f"Fold {index + 1} of {location} has {count:,} genuine pairs, but the first line "
                f"promises {per_kind:,}. The lines must stay in the order of their folds."
            )
    rows = _find_rows(location, table, [image for pair in pairs for image in pair])
    return pd.DataFrame(
        {"fold": fold, "query": rows[::2], "target": rows[1::2], "genuine": genuine}
    )


def _field_lines(location: Location) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(text_lines(location), 1):
        line = plain_text(line.strip())
        cells = _SEPARATOR.split(line) if _SEPARATOR.search(line) else line.split()
        fields = [field for cell in cells if (field := cell.strip().strip('"'))]
        if fields and not fields[0].startswith("#"):
            yield number, fields


def _header(location: Location, number: int, fields: list[str]) -> tuple[int, int]:
    """The number of folds, and of pairs of each kind in a fold."""
    counts = [int(field) for field in fields if _NUMBER.fullmatch(field)]
    if len(fields) not in (1, 2) or len(counts) != len(fields) or not all(counts):
        raise DistlbpError(
            f"{location}, line {number}: a list of pairs starts with its number of folds and of "
            f"genuine pairs in each, such as '10 300', not {' '.join(fields)[:60]!r}."
        )
    return counts[0] if len(counts) == 2 else 1, counts[-1]


def _pair(location: Location, number: int, fields: list[str]) -> tuple[_Image, _Image]:
    full = [*fields[:2], *fields[::2]] if len(fields) == 3 else fields
    if len(full) != 4 or not all(map(_NUMBER.fullmatch, full[1::2])):
        raise DistlbpError(
            f"{location}, line {number}: {' '.join(fields)[:80]!r} is not a pair "
            "such as 'Ann_Lee 1 3' or 'Ann_Lee 1 Bo_Kim 2'."
        )
    first, second = (full[0], int(full[1])), (full[2], int(full[3]))
    if first == second:
        raise DistlbpError(f"{location}, line {number}: an image is paired with itself.")
    return first, second


def _find_rows(location: Location, table: pd.DataFrame, images: list[_Image]) -> list[int]:
    files: dict[_Image, dict[str, int]] = {image: {} for image in images}
    paths, subjects = table["path"].tolist(), table["subject"].tolist()
    for row, (path, subject) in enumerate(zip(paths, subjects, strict=True)):
        if (match := _NUMBERED_FILE.search(path)) and (image := (subject, int(match[1]))) in files:
            files[image].setdefault(path, row)
    if missing := [f"{name} {n}" for (name, n), found in files.items() if not found]:
        raise DistlbpError(
            f"{location} names images that the source lacks: {some_of(missing)}. 'Ann_Lee 3' "
            "is the image of the subject Ann_Lee whose name ends in 3, such as Ann_Lee_0003.jpg."
        )
    for (name, number), found in files.items():
        if len(found) > 1:
            raise DistlbpError(
                f"In {location}, '{name} {number}' may be any of {some_of(found)}. "
                "Give a source that has only one of them."
            )
    return [next(iter(files[image].values())) for image in images]
