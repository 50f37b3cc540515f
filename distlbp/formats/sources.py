"""Whatever a user gives as SOURCE, read to one face table with a row for each image."""

import os
from typing import Any

import numpy as np
import pandas as pd

from distlbp.errors import DistlbpError, some_of
from distlbp.formats.archives import as_folder, is_archive
from distlbp.formats.cells import Cells
from distlbp.formats.columns import BOX, FOLD_COLUMN, LANDMARKS, manifest_names, standard_names
from distlbp.formats.files import counted, log_reading
from distlbp.formats.folders import is_image, read_folder, top_folder
from distlbp.formats.manifest import (
    add_extensions,
    face_table,
    locate,
    read_manifest,
    write_manifest,
)
from distlbp.formats.pairs import verification_set_subjects
from distlbp.formats.vectors import holds_arrays, read_vectors
from distlbp.formats.verification_sets import VerificationSet, is_verification_set
from distlbp.locations import Location, PathLike

__all__ = ["read_source", "write_manifest"]

#: These columns get the types that they have in a manifest, whatever a DataFrame gave them.
_STANDARD_COLUMNS = ["path", "subject", "split", "template", "media", "weight", *LANDMARKS, *BOX]


def read_source(
    source: PathLike,
    *,
    pattern: str | None = None,
    require_subject: bool = True,
    needs_images: bool = True,
) -> pd.DataFrame:
    """List the images of a folder, an archive or a manifest, without checking that they exist.

    Parameters
    ----------
    pattern
        For a folder: where its names hold the columns, such as ``{subject}/{session}/*``.
    require_subject
        If false, a folder of any layout, a single image and a manifest without subjects
        are accepted too, and an unknown subject is ``""``.
    needs_images
        If false, the rows may lack paths, and are then named ``row-0`` and so on. A file of
        embeddings that carries its labels or paths is accepted too.

    Returns
    -------
    pandas.DataFrame
        One row per listed image, with a RangeIndex and these columns:

        - `path`: as the manifest has it, with forward slashes, or relative to the folder;
        - `location`: the absolute path or URL;
        - `subject`, and where given `split` and `template`: text;
        - where given, landmarks: float64, the eye and mouth corner with the smaller x first,
          and NaN for a blank;
        - other metadata: int64, float64, datetime64 or text. A blank is NaN, NaT or ``""``.

    Examples
    --------
    >>> manifest = distlbp.write_drawn_faces(tmp_path, subjects=2, images=1)
    >>> read_source(manifest)["path"].tolist()
    ['images/s0000/00.png', 'images/s0001/00.png']
    """
    location = Location.of(source)
    if location.is_folder():
        return read_folder(location, pattern=pattern, require_subject=require_subject)
    if not location.exists():
        raise DistlbpError(f"There is no folder or file {location}.")
    if is_archive(location):
        folder = top_folder(as_folder(location), keeps_subfolders=pattern is None)
        return read_folder(folder, pattern=pattern, require_subject=require_subject)
    if pattern is not None:
        raise DistlbpError(f"`pattern` describes a folder, but {location} is a file.")
    if is_verification_set(location):
        packed = VerificationSet.read(location)
        paths = list(packed.images)
        locations = [f"{as_folder(location)}/{path}" for path in paths]
        subjects = verification_set_subjects(packed)
        log_reading(location, counted(len(paths), "image"), ["subjects from its genuine pairs"])
        return pd.DataFrame({"path": paths, "location": locations, "subject": subjects})
    if not needs_images and holds_arrays(location):
        return read_vectors(location).table(require_subject)
    if not is_image(location):
        return read_manifest(location, require_subject=require_subject, needs_images=needs_images)
    if require_subject:
        raise DistlbpError(
            f"{location} is one image, without a subject. Give a folder with one subfolder "
            "for each subject, or a manifest with the columns path and subject."
        )
    return pd.DataFrame({"path": [location.name], "location": [location.url], "subject": [""]})


def read_frame(
    frame: pd.DataFrame, *, has_files: bool = True, require_subject: bool = True
) -> pd.DataFrame:
    """Check a table's columns as a manifest's are. Relative paths start at the working folder.

    Without `has_files` the table labels a stack: it needs no `path` and gets no `location`.
    Without `require_subject`, an unknown subject is ``""``.
    """
    what = "The table" if has_files else "The stack"
    frame = frame.reset_index(drop=True)
    # A table from `read_source` knows where its files are. Any other `location` is metadata.
    is_from_source = (
        has_files and "location" in frame and all(_is_absolute(each) for each in frame["location"])
    )
    locations = frame.pop("location") if is_from_source else None
    titles = [str(title) for title in frame.columns]
    names = manifest_names(titles) if has_files else standard_names(titles)
    needed = ["path"] if has_files else []
    if require_subject:
        needed.append("subject")
    if frame.empty or not set(needed) <= set(names) or "" in names or len(set(names)) < len(names):
        columns_needed = f", {' and '.join(needed)}," if needed else ""
        raise DistlbpError(
            f"{what} needs some rows{columns_needed} and one name for each column. It has "
            f"{len(frame):,} rows of {some_of(titles, 20)}."
        )
    frame = frame.set_axis(names, axis=1)
    columns = {
        name: Cells(name, _as_cells(frame[name]), lambda row: f"{what}, row {row}")
        for name in names
    }
    paths = pd.Series("", frame.index, str)
    if "path" in columns:
        columns["path"].refuse([""], "but every row needs a path")
        paths = columns["path"].paths()
    if locations is None:
        locations = locate(Location.of(os.curdir), paths) if has_files else paths
    table = face_table(Location(what), paths, locations, columns, require_subject=require_subject)
    if has_files and not is_from_source:
        add_extensions(table)
    for name in table.columns.intersection(names).difference(_STANDARD_COLUMNS):
        # Only text has a type to be found, and `read_source` has found it already.
        is_typed = isinstance(frame[name].dtype, np.dtype) and frame[name].dtype.kind in "biufM"
        if (is_typed or is_from_source) and not FOLD_COLUMN.fullmatch(name):
            table[name] = frame[name]
    return table if has_files else table.drop(columns="location")


def _is_absolute(location: object) -> bool:
    return isinstance(location, str) and (location.startswith("/") or ":/" in location)


def _as_cells(column: "pd.Series[Any]") -> list[str]:
    """Each value as a manifest would spell it."""

    def spell(value: object) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()

    return [spell(value) for value in column.astype(object).where(column.notna(), "")]
