"""What the readers of FRGC, FERET and CAS-PEAL share: finding files, eyes, and joining lists."""

import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.columns import EYES
from distlbp.formats.files import counted, log_reading, word_lines
from distlbp.formats.folders import list_files
from distlbp.formats.manifest import locate, order_landmarks
from distlbp.locations import Location, PathLike

#: x and y of one eye, then of the other; NaN where unknown.
Eyes = Sequence[float]
NO_EYES = (math.nan,) * 4


@dataclass(frozen=True, eq=False)
class Distribution:
    """A data set with its official protocol.

    Attributes
    ----------
    table
        As `read_source` gives, with eyes and `split`. An image has a row for each of its roles.
    train, query, target
        int64 row positions, in the order of the official lists. Where there are templates,
        their order of first appearance is that of the masks' rows and columns.
    masks
        For each name, a rule or the path of a BEE mask.
    overlap_is_defined
        Whether the protocol lets training share subjects, and even images, with the test.
    notes
        Sentences that belong beside any result.
    """

    table: pd.DataFrame
    train: Array
    query: Array
    target: Array
    masks: dict[str, str]
    overlap_is_defined: bool
    notes: tuple[str, ...]


class DataSetFolder:
    """The files under a distribution's root. Copies from discs differ in letter case."""

    def __init__(self, root: PathLike, title: str) -> None:
        self.root = Location.of(root)
        self.title = title
        if not self.root.is_folder():
            raise DistlbpError(f"{self.root} is not a folder. Give the root folder of {title}.")
        self.files = list_files(self.root)
        self._by_lower_case = {path.lower(): path for path in self.files}

    def path_on_disk(self, path: str) -> str:
        """A relative path as it is on disk; unchanged if there is no such file."""
        return self._by_lower_case.get(posixpath.normpath(path).lower(), path)

    def find(self, *endings: str) -> Location | None:
        """The least deep file whose path ends in the first of `endings` that any has."""
        for ending in endings:
            tail = f"/{ending.lower()}"
            found = [path for path in self.files if f"/{path.lower()}".endswith(tail)]
            if found:
                return self.root / min(found, key=lambda path: path.count("/"))
        return None

    def require(self, *endings: str) -> Location:
        """As `find`, but a missing file is an error."""
        if location := self.find(*endings):
            return location
        raise DistlbpError(
            f"There is no {' or '.join(endings)} under {self.root}. "
            f"Give the root folder of {self.title}."
        )


def parse_eyes(words: Sequence[str], place: str) -> Eyes:
    """Four finite numbers. `place` names their line for an error message."""
    try:
        eyes = [float(word) for word in words]
    except ValueError:
        eyes = []
    if len(eyes) != 4 or not all(map(math.isfinite, eyes)):
        raise DistlbpError(f"{place}: {' '.join(words)[:60]!r} is not x and y of two eyes.")
    return eyes


def read_eye_file(location: Location) -> dict[str, Eyes]:
    """Lines of a name and the two eyes, perhaps with more after them; by lower-case `file_stem`."""
    return {
        file_stem(words[0]).lower(): parse_eyes(words[1:5], f"{location}, line {number}")
        for number, words in word_lines(location)
    }


def file_stem(path: str) -> str:
    """A file's name without folders and extensions."""
    return posixpath.basename(path.replace("\\", "/")).partition(".")[0]


def with_eyes(table: pd.DataFrame, eyes: Iterable[Eyes]) -> pd.DataFrame:
    """The table with the four columns of the eyes."""
    points = np.array(list(eyes), np.float64).reshape(-1, 4)
    return table.assign(**dict(zip(EYES, points.T, strict=True)))


def merge_probe_sets(sets: Mapping[str, pd.DataFrame]) -> tuple[pd.DataFrame, dict[str, str]]:
    """One table of all probes with a 0/1 column for each set, and the rule for each set."""
    probes = pd.concat(sets.values()).drop_duplicates("path")
    flags = {name: probes["path"].isin(table["path"]).to_numpy() for name, table in sets.items()}
    return probes.assign(**flags), {name: f"query.{name} == 1" for name in sets}


def join_lists(
    folder: DataSetFolder,
    *,
    train: pd.DataFrame,
    query: pd.DataFrame,
    target: pd.DataFrame,
    masks: dict[str, str],
    eye_source: str,
    notes: Sequence[str] = (),
) -> Distribution:
    """Join the lists, each with `path`, `subject` and eyes. `query` may be `target` itself.

    A training image without eyes is left out. A test image cannot be: masks are positional.
    """
    tests = {"test": target} if query is target else {"gallery": target, "probe": query}
    tested = pd.concat(tests.values())
    eyeless = tested.loc[tested[EYES[0]].isna(), "path"]
    if len(eyeless):
        raise DistlbpError(
            f"{eye_source} gives no eyes for {some_of(eyeless.unique())}. The protocol of "
            f"{folder.title} needs every test image, so add their eyes there."
        )
    notes = list(notes)
    left_out = train.loc[train[EYES[0]].isna(), "path"].tolist()
    if left_out:
        notes.append(f"Training leaves out the images that have no eyes: {some_of(left_out)}.")
    train = train.dropna(subset=EYES[0])
    if train.empty:
        raise DistlbpError(f"{eye_source} gives eyes for no training image of {folder.title}.")

    parts = {"train": train, **tests}
    table = pd.concat([rows.assign(split=s) for s, rows in parts.items()], ignore_index=True)
    for flag in query.select_dtypes(bool):
        table[flag] = table[flag].eq(True).astype(np.int64)
    table["location"] = locate(folder.root, table["path"].tolist())
    order_landmarks(table)
    first = ["path", "location", "subject", "split"]
    table = table[first + [name for name in table if name not in first]]

    subjects = len(set(train["subject"]) & set(tested["subject"]))
    if subjects:
        images = len(set(train["path"]) & set(tested["path"]))
        notes.append(
            f"In this protocol, {subjects:,} subjects and {images:,} images "
            "are in both the training set and the test lists."
        )
    rows = {split: np.flatnonzero(table["split"] == split) for split in parts}
    sizes = ", ".join(f"{len(rows[split]):,} {split}" for split in parts)
    log_reading(folder.root, f"{counted(len(table), 'listed image')} of {folder.title}", [sizes])
    return Distribution(
        table,
        train=rows["train"],
        query=rows["test" if query is target else "probe"],
        target=rows["test" if query is target else "gallery"],
        masks=masks,
        overlap_is_defined=True,
        notes=tuple(notes),
    )
