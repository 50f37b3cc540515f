"""Images that a user leaves out of a run: by their paths, by a list, or by an audit's finding."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.files import text_lines
from distlbp.locations import Location
from distlbp.stages.audit import FINDINGS

#: Of these findings the first image stays, since the others only repeat it.
_REPEATS = ("duplicates", "near_duplicates")
#: These are found only once the faces are chosen, or name one image for many.
_UNFIT = ("unreadable", "not_frontalized", "shared_subjects")


def excluded_paths(
    names: Sequence[str], table: pd.DataFrame, findings: Mapping[str, list[dict[str, Any]]]
) -> set[str]:
    """Each name is a finding, the path of an image in `table`, or a .txt file of such paths."""
    known, paths = set(table["path"]) if names else set(), set[str]()
    kinds = [kind for kind in FINDINGS if kind not in _UNFIT]
    for name in names:
        if name in known:
            paths.add(name)
        elif name in kinds:
            for entry in findings.get(name, ()):
                paths.update(entry["paths"][name in _REPEATS :])
        elif name.lower().endswith(".txt"):
            file = Location.of(name)
            listed = {line.strip() for line in text_lines(file)} - {""}
            if unknown := sorted(listed - known):
                raise DistlbpError(
                    f"{file} names {len(unknown):,} images that the source lacks: "
                    f"{some_of(unknown)}. Give one path a line, as in {table['path'].iloc[0]}."
                )
            paths |= listed
        else:
            raise DistlbpError(
                f"`exclude` takes an image's path as the source has it, such as "
                f"{table['path'].iloc[0]}; a .txt file of such paths; or one of the findings "
                f"{', '.join(kinds)}. Got {name!r}."
            )
    return paths
