"""Columns of text. They stay in Arrow between stores and tables, and become NumPy's for users.

Chunks are exactly what Zarr's `vlen-utf8` and `crc32c` codecs write. xarray and Zarr copy an array
several times on its way, and for text each copy is as slow as all of this.
"""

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

#: xarray keeps an array of this type as it is.
_IN_ARROW = pd.ArrowDtype(pa.large_string())
_WORD = 4
#: Bounds the copies on the way, of which Python's strings are several times as large as Arrow's.
_AT_ONCE = 2**15


def encoded(texts: Any) -> bytes:
    """The number of texts, each one's length and bytes, and the checksum."""
    parts = [len(texts).to_bytes(_WORD, "little")]
    parts += [_joined(texts[start : start + _AT_ONCE]) for start in range(0, len(texts), _AT_ONCE)]
    crc: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    for part in parts:
        crc.update(part)
    return b"".join([*parts, crc.digest()[::-1]])


def _joined(texts: Any) -> bytes:
    values = in_one_piece(texts).cast(kind := pa.large_binary())
    lengths = pc.binary_length(values).cast(pa.int32()).view(pa.binary(_WORD)).cast(kind)
    joined = pc.binary_join_element_wise(lengths, values, pa.scalar(b"", kind))
    return bytes(joined.buffers()[2][: pc.sum(pc.binary_length(joined)).as_py()])


def in_one_piece(texts: Any) -> Any:
    """NumPy's or pandas' texts as one Arrow array."""
    values = pa.array(texts, pa.large_string())
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def decoded(payload: Array) -> Any:
    """The texts of a chunk, given as uint8 without its checksum."""
    count, length = payload[: 2 * _WORD].view("<u4").tolist()
    if len(payload) == _WORD + count * (_WORD + length):
        # Digests are all equally long, and are most of a table's text.
        rows = payload[_WORD:].reshape(count, -1)
        if (rows[:, :_WORD].view("<u4") == length).all():
            buffers = np.arange(count + 1) * length, np.ascontiguousarray(rows[:, _WORD:]).ravel()
            return held(pa.LargeStringArray.from_buffers(count, *map(pa.py_buffer, buffers)))
    return held(pa.array(VLenBytes().decode(payload), pa.large_binary()).cast(pa.large_string()))


def held(texts: Any) -> Any:
    """An Arrow array of texts, as a coordinate's data."""
    return pd.arrays.ArrowExtensionArray(texts)


def is_held(variable: xr.Variable | xr.DataArray) -> bool:
    return isinstance(variable.dtype, pd.ArrowDtype) and variable.dtype == _IN_ARROW


def as_numpy(texts: Any) -> Array:
    """Any pandas array, as text."""
    converted = np.empty(len(texts), np.dtypes.StringDType())
    for start in range(0, len(texts), _AT_ONCE):
        converted[start : start + _AT_ONCE] = texts[start : start + _AT_ONCE].to_numpy(object)
    return converted


def with_numpy_texts(dataset: xr.Dataset) -> xr.Dataset:
    """The texts as xarray would read them. Long columns are converted when they are first used."""
    columns = {name: each for name, each in dataset.variables.items() if is_held(each)}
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
    def __init__(self, texts: Any) -> None:
        self.texts, self.shape, self.dtype = texts, texts.shape, np.dtypes.StringDType()

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._converted)

    def _converted(self, key: tuple[Any, ...]) -> Array:
        if isinstance(key[0], slice | np.ndarray):
            return as_numpy(self.texts[key[0]])
        return np.array(self.texts[key[0]], self.dtype)
