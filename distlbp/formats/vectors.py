"""Files of embeddings, with the paths and labels that they may carry."""

import io
import re
import threading
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from distlbp.formats.files import counted, file_version, log_reading, reading
from distlbp.formats.manifest import PathIndex, describe_columns, listed_faces, same_image
from distlbp.formats.tables import Table, drop_units_and_total, read_table
from distlbp.locations import Location

MAX_LENGTH = 65_536

_LOCK = threading.Lock()
_DAMAGED_ARRAYS = (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error)
#: In the name of an array, these mark the embeddings of the mirror images.
_MIRROR_WORDS = ("f", "flip", "flips", "flipped", "mirror", "mirrored")


@dataclass(frozen=True, eq=False)
class Vectors:
    """A file of embeddings.

    Attributes
    ----------
    array : (images, length), in the file's order
    labels : the file's other columns, under their standard names
    details, left_out : what was taken from the file and what was not, in words
    possible_label : whole numbers beside the embeddings, which no header explains. They are
        accepted as a label only if they agree with a manifest's subjects.
    """

    location: Location
    array: Any
    labels: dict[str, Cells] = field(default_factory=dict)
    details: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    possible_label: Cells | None = None

    def table(self, require_subject: bool = False) -> pd.DataFrame:
        """The face table of a file that is its own manifest."""
        if self.possible_label is not None:
            raise _label_or_dimension(self.location, self.possible_label.name)
        if not self.labels.keys() & {"path", "subject"}:
            found = f" Its other columns are {some_of(self.labels)}." if self.labels else ""
            raise DistlbpError(
                f"{self.location} has nothing named path or subject to say whose its rows are."
                f"{found} Give a manifest that lists the images in the order of the rows."
            )
        return listed_faces(self.location, self.labels, require_subject)

    def check_count(self, images: int) -> None:
        """Refuse a file that does not fit a source of so many images, and log what was read."""
        rows, length = self.array.shape
        if rows != images:
            raise DistlbpError(
                f"{self.location} has {rows:,} rows, but {images:,} images are listed. It needs "
                "one row for each, in the manifest's order unless the rows are named by path."
            )
        what = f"{counted(rows, 'embedding')} of {counted(length, 'number')}"
        log_reading(self.location, what, self.details, self.left_out)

    def match_rows(self, rows: Array, table: pd.DataFrame) -> Array:
        """The row of `array` for each of some images of a source.

        Rows are matched by path if the file names its images, and otherwise by position. Any
        labels in the file must then agree with the subjects.

        Parameters
        ----------
        rows : the images' positions in the whole source
        table : their `path` and `subject`
        """
        rows = np.asarray(rows, np.int64)
        paths = table["path"]
        has_paths = not (len(rows) and paths.iloc[0] == f"row-{rows[0]}")
        if has_paths and "path" in self.labels:
            rows = self._find_paths(self.labels["path"], rows, paths)
        elif has_paths:
            rows = self._find_paths_in_other_columns(rows, paths)
        self._check_subjects(rows, table)
        return rows

    def _find_paths(self, column: Cells, rows: Array, paths: "pd.Series[str]") -> Array:
        names = column.paths()
        if _are_in_place(names, rows, paths):
            return rows
        index = PathIndex(names.tolist())
        found = [index.find(path) for path in paths.tolist()]
        missing = paths[[not candidates for candidates in found]]
        if len(missing):
            raise DistlbpError(
                f"{self.location} has no row for {some_of(missing)}. Its rows are named like "
                f"{names.iloc[0]}. Give the manifest that it goes with, or if the rows are in the "
                "manifest's order, take their names out of the file."
            )
        for path, candidates in zip(paths.tolist(), found, strict=True):
            if len(candidates) > 1:
                raise DistlbpError(
                    f"{self.location} has several rows that may be {path}: "
                    f"{some_of(row + 1 for row in candidates)}. Give each row its whole path, "
                    "once, or list the images in the order of the rows."
                )
        matched = np.array([candidates[0] for candidates in found], np.int64)
        distinct = pd.DataFrame({"row": matched, "path": paths.array}).drop_duplicates()
        shared = distinct[distinct["row"].duplicated(keep=False)].sort_values("row")
        if len(shared):
            raise DistlbpError(
                f"The row {names.iloc[shared['row'].iloc[0]]} of {self.location} may be any of "
                f"{some_of(shared['path'], 2)}. Give each row its whole path."
            )
        return matched

    def _find_paths_in_other_columns(self, rows: Array, paths: "pd.Series[str]") -> Array:
        """A column of another title names the images if its names are those of the source."""
        for name, column in self.labels.items():
            is_unique = len(column.distinct) == len(column)
            # Row numbers would be mistaken for images named 0.jpg, 1.jpg and so on.
            if name != "subject" and is_unique and not column.are_numbers:
                index = PathIndex(column.distinct)
                if all(index.find(path) for path in paths.tolist()):
                    return self._find_paths(column, rows, paths)
        return rows

    def _check_subjects(self, rows: Array, table: pd.DataFrame) -> None:
        """Refuse labels that group the rows otherwise than the source's subjects do.

        The labels may be numbers where the source has names.
        """
        subjects = table["subject"]
        is_known = bool((subjects != "").all())
        if self.possible_label is not None:
            numbers = self.possible_label.floats()[rows]
            if not is_known or (pd.factorize(numbers)[0] != pd.factorize(subjects)[0]).any():
                raise _label_or_dimension(self.location, self.possible_label.name)
        if not is_known:
            return
        for name, column in self.labels.items():
            # A column of another title holds labels if it has the subjects' very names.
            if name == "subject" or _has_names_of(column, rows, subjects):
                self._check_labels(column.text().iloc[rows], rows, table)

    def _check_labels(self, labels: "pd.Series[str]", rows: Array, table: pd.DataFrame) -> None:
        subjects = table["subject"]
        if set(labels.unique()) == set(subjects.unique()):
            is_wrong = labels.to_numpy() != subjects.to_numpy()
        else:
            is_wrong = pd.factorize(labels)[0] != pd.factorize(subjects)[0]
        if is_wrong.any():
            first = int(is_wrong.argmax())
            listed = f"{table['path'].iloc[first]} of {subjects.iloc[first]}"
            raise self._mismatch(rows[first], f"labelled {labels.iloc[first]}", listed)

    def _mismatch(self, row: int, in_file: str, in_source: str) -> DistlbpError:
        return DistlbpError(
            f"Row {row + 1:,} of {self.location} is {in_file}, but the source has {in_source} "
            "there. List the images in the order of the rows, or give the file as its own manifest."
        )


def _are_in_place(names: "pd.Series[str]", rows: Array, paths: "pd.Series[str]") -> bool:
    """Whether a file's `names` at these rows are the images `paths`."""
    if (rows >= len(names)).any():
        return False
    in_place = names.iloc[rows]
    differs = np.asarray(in_place.array != paths.array, bool)
    pairs = zip(in_place[differs].tolist(), paths[differs].tolist(), strict=True)
    return all(same_image(name, path) for name, path in pairs)


def _has_names_of(column: Cells, rows: Array, subjects: "pd.Series[str]") -> bool:
    if column.are_numbers:
        return False
    names = column.text().iloc[rows]
    return bool(names.iloc[:1].isin(subjects).all()) and set(names) == set(subjects)


def _label_or_dimension(location: Location, column: str) -> DistlbpError:
    return DistlbpError(
        f"In {location}, {column} has only whole numbers, so it may be a label or a part of the "
        "embedding. Say which with a header: subject,f0,f1 or id,f0,f1 for a label, and f0,f1,f2 "
        "for a part."
    )


def holds_arrays(location: Location) -> bool:
    """Whether the name is that of a file of NumPy's or MATLAB's arrays."""
    return location.name.lower().endswith((".npy", ".npz", ".mat"))


def read_vectors(location: Location) -> Vectors:
    """Open a file of embeddings.

    Zarr and a local ``.npy`` file are read on demand. Others are read whole, once in a process.
    """
    if not location.exists():
        raise DistlbpError(f"There is no folder or file {location}.")
    is_folder = location.is_folder()
    if not is_folder and not (location.is_local and _is_npy(location)):
        with _LOCK:
            return _read_whole(location, file_version(location))
    array: Any
    try:
        if is_folder:
            import zarr

            array = zarr.open_array(location.url, mode="r")
        else:
            array = np.lib.format.open_memmap(location.url, mode="r")
    except (ValueError, OSError, EOFError) as error:
        raise DistlbpError(
            f"{location} is neither a local .npy file of numbers nor a Zarr array ({error}). "
            "Save one array with numpy.save, or name an array inside a Zarr group."
        ) from None
    return Vectors(location, _as_matrix(location, array))


def _is_npy(location: Location) -> bool:
    with open(location.url, "rb") as stream:
        return stream.read(6) == np.lib.format.MAGIC_PREFIX


def _as_matrix(location: Location, array: Any) -> Any:
    """Check that an array is (images, length). Axes of size 1, as of batches, are dropped."""
    has_more_axes = isinstance(array, np.ndarray) and array.ndim > 2
    if has_more_axes and max(array.shape[1:]) == np.prod(array.shape[1:]):
        array = array.reshape(len(array), -1)
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not 0 < array.shape[1] <= MAX_LENGTH:
        raise DistlbpError(
            f"{location} holds {array.dtype} of shape {array.shape}. Embeddings are numbers "
            f"of shape (images, length), with a length of at most {MAX_LENGTH:,}."
        )
    return array


@lru_cache(maxsize=2)
def _read_whole(location: Location, version: str) -> Vectors:
    """`version` only keys the cache, so that a changed file is read again."""
    if holds_arrays(location):
        return _from_arrays(location, _load_arrays(location))
    return _from_table(read_table(location, _rate_header, _rate_row, is_wide=True))


def _load_arrays(location: Location) -> dict[str, Array]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with reading(location, seeks=False) as stream:
        data = io.BytesIO(stream.read())
    try:
        if location.name.lower().endswith(".mat"):
            found = loadmat(data, simplify_cells=True)
        else:
            found = np.load(data, allow_pickle=False)
        if isinstance(found, np.ndarray):
            return {"array": found}
        return {name: np.asarray(found[name]) for name in found if not name.startswith("__")}
    except NotImplementedError:
        raise DistlbpError(f"{location} is in MATLAB's format 7.3. Save it with '-v7'.") from None
    except (*_DAMAGED_ARRAYS, MatReadError) as error:
        raise DistlbpError(
            f"{location} is damaged, or holds Python objects, which are never loaded. Save arrays "
            "of numbers and of text."
        ) from error


def _from_arrays(location: Location, arrays: dict[str, Array]) -> Vectors:
    def as_cells(name: str, values: Any) -> Cells:
        texts = [str(value).removesuffix(".0") for value in np.ravel(values).astype(str)]
        return Cells(name, texts, lambda row: f"{location}, row {row + 1}")

    shapes = {array.shape for array in arrays.values()}
    if all(IMAGE_EXTENSION.search(name) for name in arrays) and len(shapes) == 1:
        matrix = _as_matrix(location, np.stack(list(arrays.values())))
        labels = {"path": as_cells("path", list(arrays))}
        return Vectors(location, matrix, labels, ("one array under each path",))

    taken = _embedding_arrays(location, arrays)
    matrix = _as_matrix(location, arrays[taken[0]])
    details = [f"the array {taken[0]}"]
    if len(taken) == 2:
        dtype = np.promote_types(matrix.dtype, np.float32)
        matrix = np.add(matrix, _as_matrix(location, arrays[taken[1]]), dtype=dtype)
        details = [f"the sum of {taken[0]} and its mirror images {taken[1]}"]
    others = [name for name in arrays if name not in taken]
    per_row = [name for name in others if arrays[name].size == len(matrix)]
    columns = [as_cells(name, arrays[name]) for name in per_row]
    names = manifest_names([_array_title(column) for column in columns])
    labels = Table(location, per_row, columns, "").named(names)
    details += describe_columns(per_row, names)
    left_out = tuple(f"the array {name}" for name in others if name not in per_row)
    return Vectors(location, matrix, labels, tuple(details), left_out)


def _embedding_arrays(location: Location, arrays: dict[str, Array]) -> list[str]:
    """The name of the array of embeddings, and then that of their mirror images' if it is there."""
    matrices = [name for name, a in arrays.items() if a.ndim > 1 and a.size > len(a)]
    mirrors = {
        name: other
        for name in matrices
        for other in matrices
        if _is_mirror_name(other, name) and arrays[other].shape == arrays[name].shape
    }
    candidates = [name for name in matrices or arrays if name not in mirrors.values()]
    named = [name for name in candidates if VECTOR_NAME.fullmatch(column_key(name))]
    candidates = named or candidates
    if len(candidates) != 1:
        raise DistlbpError(
            f"{location} is a file of several arrays, and does not show which of "
            f"{some_of(candidates) or 'them'} holds the embeddings. Save that one under the name "
            "embeddings. Of several sets, such as train and test, save each as an .npz of its "
            "own, or join them with numpy.concatenate."
        )
    name = candidates[0]
    return [name, mirrors[name]] if name in mirrors else [name]


def _is_mirror_name(other: str, name: str) -> bool:
    key = column_key(name)
    return any(column_key(other) in (key + word, word + key) for word in _MIRROR_WORDS)


def _array_title(column: Cells) -> str:
    """Arrays are named in the plural, as scikit-learn's y, or not at all."""
    title = re.sub("ies$", "y", column.name)
    title = re.sub("(?<!s)s$", "", title)
    return _title_by_content(column) if re.fullmatch(r"arr_\d+|y|name", title) else title


def _title_by_content(column: Cells) -> str:
    if IMAGE_EXTENSION.search(column.at(0)):
        return "image"
    return "name" if column.name.startswith("name") else "label"


def _rate_header(cells: list[str]) -> float:
    """A header numbers its columns, or names one as the embeddings, and has no other numbers."""
    middle = cells[len(cells) // 2]
    if is_number(middle) and not middle.isdigit():  # Spares the work below on most rows.
        return 0
    numbered = set(numbered_columns(cells))
    if any(is_number(cell) for position, cell in enumerate(cells) if position not in numbered):
        return 0
    return len(numbered) or any(VECTOR_NAME.fullmatch(column_key(cell)) for cell in cells)


def _rate_row(cells: list[str]) -> float:
    """The share of numbers. A cell with several commas is a row under the wrong delimiter."""
    first_cells = cells[:8]
    return sum(is_number(cell) and cell.count(",") < 2 for cell in first_cells) / len(first_cells)


def _from_table(table: Table) -> Vectors:
    if not len(table):
        raise DistlbpError(f"{table.location} holds no embeddings.")
    possible_label = None
    positions = _list_columns(table)
    if len(positions) == 1:
        array = _parse_lists(table.columns[positions[0]])
        details = [f"the lists in {table.title(positions[0])}"]
    else:
        positions = [] if positions else _number_columns(table)
        if not positions:
            raise DistlbpError(
                f"{table.location} does not show which columns hold the embeddings. Number them, "
                "as f0, f1 and so on, or give one column of lists named embedding."
            )
        table = drop_units_and_total(table, positions)
        array = np.column_stack([table.columns[n].floats() for n in positions])
        details = []
        # pandas' default titles 0, 1, 2 say no more of a column than no title does.
        is_titled = bool(table.header) and not table.header[positions[0]].isdigit()
        edge = None if is_titled else _find_label_at_edge(table, positions, array)
        if edge is not None:
            position = positions.pop(edge)
            array = np.delete(array, edge, axis=1)
            possible_label = table.columns[position]
            details.append(f"column {position + 1} as a label, to be checked against the subjects")
        details.insert(0, f"columns {min(positions) + 1} to {max(positions) + 1}")

    others = sorted(set(range(len(table.columns))) - set(positions))
    others = [n for n in others if table.columns[n] is not possible_label]
    left_out = [table.title(n) for n in others if not table.columns[n].is_scalar]
    others = [n for n in others if table.columns[n].is_scalar]
    titles = [_label_title(table, n) for n in others]
    names = manifest_names(titles)
    labels = replace(table, header=titles, columns=[table.columns[n] for n in others]).named(names)
    details += describe_columns([table.title(n) for n in others], names)
    return Vectors(
        table.location,
        _as_matrix(table.location, _narrow_if_exact(array)),
        labels,
        tuple(details),
        (*table.left_out, *left_out),
        possible_label,
    )


def _list_columns(table: Table) -> list[int]:
    """The positions of the columns that may hold a whole embedding in each cell."""
    named = [n for n, title in enumerate(table.header) if VECTOR_NAME.fullmatch(column_key(title))]
    lists = [n for n, each in enumerate(table.columns) if hasattr(each.values.type, "value_field")]
    return named or lists


def _number_columns(table: Table) -> list[int]:
    """The positions of the columns that hold the embeddings' elements, in their order."""
    if table.header:
        return numbered_columns(table.header)
    # An embedding's numbers stand side by side, so a number that text sets apart is an ID.
    runs: list[list[int]] = [[]]
    for position, column in enumerate(table.columns):
        if column.are_numbers:
            runs[-1].append(position)
        else:
            runs.append([])
    longest = max(runs, key=len)
    for run in runs:
        if run is not longest and not all(_are_whole(table.columns[n].floats()) for n in run):
            raise DistlbpError(
                f"{table.location} has fractions in column {run[0] + 1} and, after a gap, in "
                f"column {longest[0] + 1}, so it does not show which are the embedding. Put a "
                "header above the columns, such as quality,subject,f0,f1."
            )
    return longest


def _are_whole(numbers: Array) -> bool:
    return bool((numbers == np.round(numbers)).all())


def _find_label_at_edge(table: Table, positions: Sequence[int], array: Array) -> int | None:
    """0 or -1 if the first or the last column has whole numbers where most have fractions."""
    array = array[~np.isnan(array).any(axis=1)]
    is_whole = (array == np.round(array)).all(axis=0)
    # A column of zeros, such as a dead unit gives, changes no score whatever it means.
    matters = array.any(axis=0)
    is_suspect = is_whole & matters
    if is_suspect.sum() >= (~is_whole).sum():
        return None
    edges = [edge for edge in (0, -1) if is_suspect[edge]]
    if not edges:
        return None
    edge = edges[0]
    neighbour = 1 if edge == 0 else -2
    # A manifest can confirm a label only if it both joins some rows and separates some.
    is_checkable = 1 < len(np.unique(array[:, edge])) < len(array)
    if len(edges) > 1 or is_suspect[neighbour] or not is_checkable:
        raise _label_or_dimension(table.location, f"column {positions[edge] + 1}")
    return edge


def _label_title(table: Table, position: int) -> str:
    """The title of a column beside the embeddings. Without one, its content may give it one."""
    column = table.columns[position]
    if table.header and table.header[position]:
        return table.header[position]
    if IMAGE_EXTENSION.search(column.at(0)):
        return "image"
    is_label = not table.header and not column.are_numbers and not column.is_blank
    return "label" if is_label else ""


def _narrow_if_exact(array: Array) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    return narrow if np.array_equal(narrow, array, equal_nan=True) else array


def _parse_lists(column: Cells) -> Array:
    """A column of lists, or of text such as ``[0.1, 0.2]``, as an array (rows, length)."""
    lists = column.values
    if column.is_scalar:
        text = pc.replace_substring(lists.cast(pa.large_string()), ",", " ")
        lists = pc.ascii_split_whitespace(pc.utf8_trim(text, "[]() \n"))
    try:
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        values = pc.list_flatten(lists).cast(pa.float64()).to_numpy()
    except pa.ArrowException as error:
        raise DistlbpError(
            f"{column.place(0)} or below: the embeddings are not lists of numbers."
        ) from error
    differs = lengths != lengths[0]
    if differs.any():
        row = int(differs.argmax())
        raise DistlbpError(
            f"{column.place(row)}: the embedding has {lengths[row]} numbers, but the first has "
            f"{lengths[0]}."
        )
    return np.asarray(values).reshape(len(lengths), lengths[0])
