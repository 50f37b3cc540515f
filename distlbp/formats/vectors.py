"""Files of embeddings, with the labels that they may carry."""

import io
import re
import threading
import zipfile
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.formats.cells import Cells, is_number
from distlbp.formats.columns import (
    IMAGE_EXTENSION,
    VECTOR_NAME,
    column_key,
    manifest_names,
    numbered_columns,
)
from distlbp.formats.files import reading, version
from distlbp.formats.manifest import listed_faces
from distlbp.formats.margins import without_margins
from distlbp.formats.pair_names import plain_path
from distlbp.formats.tables import Table, read_table
from distlbp.locations import Location

MOST_LENGTH = 65_536

_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class Vectors:
    """An array (images, length), and the file's other columns under their standard names."""

    location: Location
    array: Any
    labels: dict[str, Cells] = field(default_factory=dict)

    def table(self, require_subject: bool = False) -> pd.DataFrame:
        if not self.labels.keys() & {"path", "subject"}:
            found = f" Its other columns are {some_of(self.labels)}." if self.labels else ""
            raise DistlbpError(
                f"{self.location} has nothing named path or subject to say whose its rows are."
                f"{found} Give a manifest that lists the images in the order of the rows."
            )
        return listed_faces(self.location, self.labels, require_subject)

    def check_paths(self, rows: Array, paths: "pd.Series[str]") -> None:
        """The file's path and the source's may differ in their folders above and extensions."""
        if "path" not in self.labels:
            return
        own = self.labels["path"].text().iloc[rows]
        at = np.flatnonzero(own.array != paths.array)
        listed = rows[at], own.iloc[at].tolist(), paths.iloc[at].tolist()
        for row, ours, theirs in zip(*listed, strict=True):
            if theirs != f"row-{row}":
                one, other = (f"/{plain_path(path)}" for path in (ours, theirs))
                if not (one.endswith(other) or other.endswith(one)):
                    raise self._mismatch(row, ours, theirs)

    def check_subjects(self, rows: Array, table: pd.DataFrame) -> None:
        """Labels may be numbers where the source has names, but must group the rows alike."""
        if "subject" not in self.labels or (table["subject"] == "").any():
            return
        ours, theirs = self.labels["subject"].text().iloc[rows], table["subject"]
        is_other = pd.factorize(ours)[0] != pd.factorize(theirs)[0]
        if set(ours.unique()) == set(theirs.unique()):
            is_other = ours.to_numpy() != theirs.to_numpy()
        if is_other.any():
            at = int(is_other.argmax())
            listed = f"{table['path'].iloc[at]} of {theirs.iloc[at]}"
            raise self._mismatch(rows[at], f"labelled {ours.iloc[at]}", listed)

    def _mismatch(self, row: int, ours: str, theirs: str) -> DistlbpError:
        return DistlbpError(
            f"Row {row + 1:,} of {self.location} is {ours}, but the source has {theirs} there. "
            "List the images in the order of the rows, or give the file as its own manifest."
        )


def holds_arrays(location: Location) -> bool:
    return location.name.lower().endswith((".npy", ".npz", ".mat"))


def read_vectors(location: Location) -> Vectors:
    """Zarr and a local ``.npy`` file are only opened. Others are read whole, once in a process."""
    if not location.exists():
        raise DistlbpError(f"There is no folder or file {location}.")
    if not location.is_folder() and not (location.is_local and _is_npy(location)):
        with _LOCK:
            return _loaded(location, version(location))
    try:
        if location.is_folder():
            import zarr

            return _checked(location, zarr.open_array(location.url, mode="r"))
        return _checked(location, np.lib.format.open_memmap(location.url, mode="r"))
    except (ValueError, OSError, EOFError) as error:
        raise DistlbpError(
            f"{location} is neither a local .npy file of numbers nor a Zarr array ({error}). "
            "Save one array with numpy.save, or name an array inside a Zarr group."
        ) from None


def _is_npy(location: Location) -> bool:
    with open(location.url, "rb") as stream:
        return stream.read(6) == np.lib.format.MAGIC_PREFIX


def _checked(location: Location, array: Any, labels: dict[str, Cells] | None = None) -> Vectors:
    if (
        isinstance(array, np.ndarray)
        and array.ndim > 2
        and max(array.shape[1:]) == np.prod(array.shape[1:])
    ):
        array = array.reshape(len(array), -1)  # Stacked batches of one.
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 0 < array.shape[1] <= MOST_LENGTH:
        raise DistlbpError(
            f"{location} holds {array.dtype} of shape {array.shape}. Embeddings are numbers "
            f"of shape (images, length), with a length of at most {MOST_LENGTH:,}."
        )
    return Vectors(location, array, labels or {})


@lru_cache(maxsize=2)
def _loaded(location: Location, version: str) -> Vectors:
    if not holds_arrays(location):
        return _of_table(read_table(location, _as_header, _as_row, is_wide=True))
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with reading(location, seeks=False) as stream:
        data = io.BytesIO(stream.read())
    try:
        if location.name.lower().endswith(".mat"):
            found = loadmat(data, simplify_cells=True)
        else:
            found = np.load(data, allow_pickle=False)
        found = {"array": found} if isinstance(found, np.ndarray) else found
        arrays = {name: np.asarray(found[name]) for name in found if not name.startswith("__")}
    except NotImplementedError:
        raise DistlbpError(f"{location} is in MATLAB's format 7.3. Save it with '-v7'.") from None
    except (
        ValueError,
        TypeError,
        OSError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        MatReadError,
    ) as error:
        raise DistlbpError(
            f"{location} is damaged, or holds Python objects, which are never loaded. Save arrays "
            "of numbers and of text."
        ) from error
    return _of_arrays(location, arrays)


def _of_arrays(location: Location, arrays: dict[str, Array]) -> Vectors:
    def cells(name: str, values: Any) -> Cells:
        texts = [str(value).removesuffix(".0") for value in np.ravel(values).astype(str)]
        return Cells(name, texts, lambda row: f"{location}, row {row + 1}")

    if all(map(IMAGE_EXTENSION.search, arrays)) and len({a.shape for a in arrays.values()}) == 1:
        return _checked(location, np.stack([*arrays.values()]), {"path": cells("path", [*arrays])})
    matrices = [name for name, a in arrays.items() if a.ndim > 1 and a.size > len(a)] or [*arrays]
    matrices = [name for name in matrices if VECTOR_NAME.fullmatch(column_key(name))] or matrices
    if len(matrices) != 1:
        raise DistlbpError(
            f"{location} does not show which of {some_of(matrices) or 'its arrays'} holds the "
            "embeddings. Save that one under the name embeddings."
        )
    array = arrays.pop(matrices[0])
    columns = [cells(n, a) for n, a in arrays.items() if array.ndim and a.size == len(array)]
    # Arrays are named in the plural, as scikit-learn's y, or not at all.
    titles = [re.sub(r"(?<!s)s$", "", re.sub("ies$", "y", each.name)) for each in columns]
    titles = [
        _by_content(each) if re.fullmatch(r"arr_\d+|y|name", title) else title
        for title, each in zip(titles, columns, strict=True)
    ]
    return _checked(
        location, array, Table(location, titles, columns, "").named(manifest_names(titles))
    )


def _by_content(cells: Cells) -> str:
    if IMAGE_EXTENSION.search(cells.at(0)):
        return "image"
    return "name" if cells.name.startswith("name") else "label"


def _as_header(cells: list[str]) -> float:
    if is_number(cells[len(cells) // 2]) and not cells[len(cells) // 2].isdigit():
        return 0
    series = set(numbered_columns(cells))
    if any(is_number(cell) for position, cell in enumerate(cells) if position not in series):
        return 0
    return len(series) or any(VECTOR_NAME.fullmatch(column_key(cell)) for cell in cells)


def _as_row(cells: list[str]) -> float:
    """A comma between numbers must not count as their decimal mark, nor that as a delimiter."""
    return sum(is_number(cell) and cell.count(",") < 2 for cell in cells[:8]) / min(len(cells), 8)


def _of_table(table: Table) -> Vectors:
    location, header, columns = table.location, table.header, table.columns
    if not len(table):
        raise DistlbpError(f"{location} holds no embeddings.")
    whole = [n for n, title in enumerate(header) if VECTOR_NAME.fullmatch(column_key(title))]
    whole = whole or [
        n for n, cells in enumerate(columns) if hasattr(cells.values.type, "value_field")
    ]
    chosen = whole or (
        numbered_columns(header) if header else [n for n, c in enumerate(columns) if c.are_numbers]
    )
    if not chosen or len(whole) > 1:
        raise DistlbpError(
            f"{location} does not show which columns hold the embeddings. Number them, as f0, f1 "
            "and so on, or give one column of lists named embedding."
        )
    if not whole:
        columns = without_margins(table, chosen).columns
    array = (
        _lists(columns[whole[0]])
        if whole
        else np.column_stack([columns[n].floats() for n in chosen])
    )
    is_whole = (array == np.round(array)).all(axis=0)
    if not header and len(array) > 1 and is_whole[[0, -1]].any() and is_whole.mean() < 0.5:
        raise DistlbpError(
            f"The {'first' if is_whole[0] else 'last'} column of numbers in {location} has only "
            "whole ones, so it may be a label. Put a header above the columns, such as "
            "subject,f0,f1 or f0,f1,f2."
        )
    rest = sorted(set(range(len(columns))) - set(chosen))
    rest = [n for n in rest if columns[n].is_scalar]
    titles = [header[n] if header else _by_content(columns[n]) for n in rest]
    labels = Table(location, titles, [columns[n] for n in rest], "").named(manifest_names(titles))
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    is_narrow = np.array_equal(narrow, array, equal_nan=True)
    return _checked(location, narrow if is_narrow else array, labels)


def _lists(cells: Cells) -> Array:
    """A column of lists, or of text such as ``[0.1, 0.2]``."""
    lists = cells.values
    if cells.is_scalar:
        text = pc.replace_substring(lists.cast(pa.large_string()), ",", " ")
        lists = pc.ascii_split_whitespace(pc.utf8_trim(text, "[]() \n"))
    try:
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        values = pc.list_flatten(lists).cast(pa.float64()).to_numpy()
    except pa.ArrowException as error:
        raise DistlbpError(
            f"{cells.place(0)} or below: the embeddings are not lists of numbers."
        ) from error
    if (is_other := lengths != lengths[0]).any():
        raise DistlbpError(
            f"{cells.place(int(is_other.argmax()))}: the embedding has {lengths[is_other][0]} "
            f"numbers, but the first has {lengths[0]}."
        )
    return np.asarray(values).reshape(len(lengths), lengths[0])
