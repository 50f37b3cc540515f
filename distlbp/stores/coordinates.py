"""Tables of samples as the coordinates of a Dataset, and their columns of text.

Text stays in Arrow between stores and tables, and becomes NumPy's only for users. Its chunks are
exactly what Zarr's `vlen-utf8` and `crc32c` codecs write. xarray and Zarr would copy an array
several times on its way, and for text each copy is as slow as all of this.
"""

from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numcodecs import VLenBytes
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

#: xarray keeps an array of this type as it is.
_IN_ARROW = pd.ArrowDtype(pa.large_string())
_WORD = 4
#: Bounds the copies on the way, of which Python's strings are several times as large as Arrow's.
_AT_ONCE = 2**15


def encode_texts(texts: Any) -> bytes:
    """A chunk of text: the number of texts, each one's length and bytes, and the checksum."""
    parts = [len(texts).to_bytes(_WORD, "little")]
    parts += [
        _with_lengths(texts[start : start + _AT_ONCE]) for start in range(0, len(texts), _AT_ONCE)
    ]
    crc: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    for part in parts:
        crc.update(part)
    return b"".join([*parts, crc.digest()[::-1]])


def _with_lengths(texts: Any) -> bytes:
    """The texts one after another, each behind its length in four bytes."""
    kind = pa.large_binary()
    values = to_arrow(texts).cast(kind)
    lengths = pc.binary_length(values).cast(pa.int32()).view(pa.binary(_WORD)).cast(kind)
    joined = pc.binary_join_element_wise(lengths, values, pa.scalar(b"", kind))
    return bytes(joined.buffers()[2][: pc.sum(pc.binary_length(joined)).as_py()])


def to_arrow(texts: Any) -> Any:
    """NumPy's or pandas' texts as one Arrow array."""
    values = pa.array(texts, pa.large_string())
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def decode_texts(payload: Array) -> Any:
    """The texts of a chunk, given as uint8 without its checksum."""
    count, length = payload[: 2 * _WORD].view("<u4").tolist()
    if len(payload) == _WORD + count * (_WORD + length):
        # Digests are all equally long, and are most of a table's text.
        rows = payload[_WORD:].reshape(count, -1)
        if (rows[:, :_WORD].view("<u4") == length).all():
            buffers = np.arange(count + 1) * length, np.ascontiguousarray(rows[:, _WORD:]).ravel()
            return arrow_strings(
                pa.LargeStringArray.from_buffers(count, *map(pa.py_buffer, buffers))
            )
    return arrow_strings(
        pa.array(VLenBytes().decode(payload), pa.large_binary()).cast(pa.large_string())
    )


def arrow_strings(texts: Any) -> Any:
    """An Arrow array of texts, as a coordinate's data."""
    return pd.arrays.ArrowExtensionArray(texts)


def is_arrow_string(variable: xr.Variable | xr.DataArray) -> bool:
    return isinstance(variable.dtype, pd.ArrowDtype) and variable.dtype == _IN_ARROW


def numpy_strings(texts: Any) -> Array:
    """Any pandas array, as text."""
    converted = np.empty(len(texts), np.dtypes.StringDType())
    for start in range(0, len(texts), _AT_ONCE):
        converted[start : start + _AT_ONCE] = texts[start : start + _AT_ONCE].to_numpy(object)
    return converted


def with_numpy_texts(dataset: xr.Dataset) -> xr.Dataset:
    """The texts as xarray would read them. Long columns are converted when they are first used."""
    columns = {name: each for name, each in dataset.variables.items() if is_arrow_string(each)}
    if not columns:
        return dataset
    lazy = xr.open_dataset(columns, engine=_Converter)  # type: ignore[arg-type]
    return dataset.assign_coords(
        {
            name: each if each.size > _AT_ONCE else each.load()
            for name, each in lazy.variables.items()
        }
    )


class _Converter(BackendEntrypoint):
    """xarray caches what a backend gives, and lets users change it."""

    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xr.Dataset:
        return xr.Dataset(
            coords={
                name: xr.Variable(each.dims, indexing.LazilyIndexedArray(_Unconverted(each.data)))
                for name, each in filename_or_obj.items()
            }
        )


class _Unconverted(BackendArray):
    """Arrow's texts, which become NumPy's as xarray indexes them."""

    def __init__(self, texts: Any) -> None:
        self.texts = texts
        self.shape = texts.shape
        self.dtype = np.dtypes.StringDType()

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._converted)

    def _converted(self, key: tuple[Any, ...]) -> Array:
        if isinstance(key[0], slice | np.ndarray):
            return numpy_strings(self.texts[key[0]])
        return np.array(self.texts[key[0]], self.dtype)


#: xarray reads dates as 64-bit nanoseconds, both from 1970 and from the first of their array.
_FIRST_YEAR = 1678
_LAST_YEAR = 2261
_MOST_YEARS = 292
#: A float64 holds every integer below this.
_EXACT = 2**53


def as_coordinates(table: pd.DataFrame, dimension: str, prefix: str = "") -> dict[str, Any]:
    """A table's columns as coordinates along a dimension, with their text in Arrow."""
    columns = {prefix + name: _storable(table[name]) for name in table.columns}
    if dimension in columns and not isinstance(columns[dimension], np.ndarray):
        columns[dimension] = numpy_strings(columns[dimension])  # It becomes an index.
    return {name: (dimension, values) for name, values in columns.items()}


def from_coordinates(dataset: xr.Dataset, dimension: str, prefix: str = "") -> pd.DataFrame:
    """The coordinates along a dimension: `path` and `subject` first, the others by name."""
    columns = {
        str(name).removeprefix(prefix): _column(variable)
        for name, variable in dataset.coords.variables.items()
        if variable.dims == (dimension,)
    }
    order = sorted(columns, key=lambda name: (name != "path", name != "subject", name))
    return pd.DataFrame({name: columns[name] for name in order})


def joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate tables whose columns may differ. A column of mixed types becomes text."""
    starts = np.cumsum([0, *map(len, tables)])
    tables = [
        t.set_axis(start + np.arange(len(t))) for t, start in zip(tables, starts, strict=False)
    ]
    names = dict.fromkeys(name for table in tables for name in table)
    return pd.DataFrame(
        {name: _joined([t[name] for t in tables if name in t], starts[-1]) for name in names}
    )


def with_integers(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Integers beside blanks are stored as floats, since only those have NaN. This undoes that."""
    if column.dtype.kind == "f" and column.hasnans and _is_integer(column.dropna()).all():
        return column.dropna().astype(np.int64).astype(object).reindex(column.index)
    return column


def _joined(parts: list["pd.Series[Any]"], length: int) -> "pd.Series[Any]":
    if len(parts[0]) == length and parts[0].dtype in ("str", "int64") and not parts[0].hasnans:
        return parts[0]
    # A column that is blank throughout says nothing about its type.
    parts = [part for part in parts if (part.notna() & (part != "")).any()] or parts[:1]
    kinds = {part.dtype.kind for part in parts}
    is_complete = len({part.dtype for part in parts}) == 1 and sum(map(len, parts)) == length
    fit_floats = kinds <= set("iuf") and all(
        part.dtype.kind == "f" or _is_integer(part).all() for part in parts
    )
    if kinds == {"M"} or fit_floats or (is_complete and kinds <= set("biu")):
        numbers: pd.Series[Any] = pd.concat(parts)
        return numbers.reindex(range(length))
    return pd.concat(map(_text, parts)).reindex(range(length)).fillna("")


def _is_integer(numbers: "pd.Series[Any]") -> "pd.Series[bool]":
    floats = numbers.astype(float)
    return (floats.abs() < _EXACT) & (floats == floats.round())


def _text(column: "pd.Series[Any]") -> "pd.Series[str]":
    """Each value as a manifest spells it, whatever else its column holds."""
    kind = column.dtype.kind
    if kind == "M":
        return column.map(str, na_action="ignore").astype(str).str.removesuffix(" 00:00:00")
    text = column.astype(str)
    if kind == "b":
        return text.str.lower()
    return text.str.removesuffix(".0") if kind == "f" else text


def _storable(column: "pd.Series[Any]") -> Any:
    """Numbers and dates as NumPy arrays, and anything else as text."""
    if column.dtype.kind == "M" and column.notna().any():
        _check_dates(column)
    # Zarr 3 has no stable fixed-width string type.
    if column.dtype.kind in "biufM":
        return column.to_numpy()
    is_text = column.dtype == "str" and not column.hasnans
    return arrow_strings(to_arrow(column.array if is_text else numpy_strings(column.array)))


def _check_dates(dates: "pd.Series[Any]") -> None:
    first = dates.min()
    last = dates.max()
    if first.year < _FIRST_YEAR or last.year > _LAST_YEAR or last.year - first.year >= _MOST_YEARS:
        raise DistlbpError(
            f"The dates of {dates.name} run from {first.date()} to {last.date()}, but a store "
            f"holds at most {_MOST_YEARS} years between {_FIRST_YEAR} and {_LAST_YEAR}. "
            "Write a blank for an unknown date."
        )


def _column(variable: xr.Variable) -> Any:
    if is_arrow_string(variable) or variable.dtype.kind == "T":
        return pd.array(to_arrow(variable.compute().data), dtype="str")
    values = variable.to_numpy()
    if values.dtype.kind == "M":
        return values.astype("datetime64[us]")
    return values if values.dtype.kind in "biuf" else pd.array(values.astype(object), dtype="str")
