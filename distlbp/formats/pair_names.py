"""From the names in a list of pairs to the rows of a face table."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import IMAGE_EXTENSION, plain_label, plain_text
from distlbp.locations import Location

_NUMBERED_FILE = re.compile(r"(?<![0-9])([0-9]{1,9})(?:\.[A-Za-z]\w*)?\Z")


def image_rows(location: Location, names: Sequence[str], table: pd.DataFrame) -> Array:
    """A name fits a path if one ends in the other, with or else without their extensions."""
    paths, subjects = table["path"].tolist(), table["subject"].tolist()
    by_stem: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for row, path in enumerate(map(plain_path, paths)):
        by_stem[path].append((row, paths[row]))
    by_end: dict[str, list[str]] = defaultdict(list)
    for stem in by_stem:
        for end in _ends(stem):
            by_end[end].append(stem)

    def find(name: str) -> dict[str, int]:
        ends = _ends(plain_path(name))
        stems = ends[:1] if ends[0] in by_stem else by_end.get(ends[0])
        stems = stems or [end for end in ends if end in by_stem][:1]
        found = [each for stem in stems for each in by_stem[stem]]
        exact = [each for each in found if each[1].endswith(posixpath.splitext(name)[1])]
        return {f"{path} of {subjects[row]}": row for row, path in reversed(exact or found)}

    advice = f"Its paths are like {paths[0]}; a name must be the end of one, or end in one"
    return _only_rows(location, {name: find(name) for name in names}, "images", advice)


def numbered_rows(location: Location, names: Sequence[str], table: pd.DataFrame) -> Array:
    """LFW's names: a subject, a space and the number in which a file's name ends."""
    found: dict[str, dict[str, int]] = {name: {} for name in names}
    paths, subjects = table["path"].tolist(), table["subject"].tolist()
    for row, (path, subject) in enumerate(zip(paths, subjects, strict=True)):
        if (match := _NUMBERED_FILE.search(path)) and (n := f"{subject} {int(match[1])}") in found:
            found[n].setdefault(path, row)
    advice = (
        "'Ann_Lee 3' is the image of the subject Ann_Lee whose name ends in 3, "
        "such as Ann_Lee_0003.jpg"
    )
    return _only_rows(location, found, "images", advice)


def template_rows(location: Location, names: Sequence[str], table: pd.DataFrame) -> Array:
    if "template" not in table:
        raise DistlbpError(
            f"{location} names templates, such as {names[0]}, but the source has no column "
            "template. Add one, or list the images by their file names."
        )
    keys = table.filter(["template", "subject", "split"]).reset_index(drop=True).drop_duplicates()
    found: dict[str, dict[str, int]] = {name: {} for name in names}
    for row, (template, *owner) in zip(keys.index, keys.to_numpy().tolist(), strict=True):
        found.get(plain_label(str(template)), {})[f"that of {' in '.join(map(str, owner))}"] = row
    return _only_rows(location, found, "templates", "Give the manifest that the list goes with")


def plain_path(path: str) -> str:
    """Without an image's extension, and without leading dots and slashes."""
    path = posixpath.normpath("/" + plain_text(path).replace("\\", "/")).lstrip("/")
    return IMAGE_EXTENSION.sub("", path)


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _only_rows(
    location: Location, found: dict[str, dict[str, int]], kind: str, advice: str
) -> Array:
    if missing := [name for name, rows in found.items() if not rows]:
        raise DistlbpError(
            f"{location} names {kind} that the source lacks: {some_of(missing)}. {advice}."
        )
    for name, rows in found.items():
        if len(rows) > 1:
            raise DistlbpError(
                f"In {location}, '{name}' may be any of {some_of(rows)}. "
                "Give a source that has only one of them."
            )
    return np.array([row for rows in found.values() for row in rows.values()], np.int32)
