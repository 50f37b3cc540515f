"""The plain columns of a store's tables, coded to the byte as xarray and Zarr code them.

Those spend milliseconds on each array, and copy it several times on its way.
"""

import json
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from distlbp.stores import texts
from distlbp.stores.checked import checksum

_TEXT, _TRAILER = "string", 4
#: By Zarr's name for a type.
_FILL_VALUES = {_TEXT: "", "bool": False, "float32": "NaN", "float64": "NaN"} | {
    f"{kind}{bits}": 0 for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_NAN_IN_BASE64 = "AAAAAAAA+H8="


def plain_columns(dataset: xr.Dataset) -> dict[str, xr.Variable]:
    """The coordinates that the root alone lists, and that xarray would store as they are."""
    shared_dims = {dim for each in dataset.data_vars.values() for dim in each.dims}
    return {
        name: column
        for name, column in dataset.variables.items()
        if isinstance(name, str) and name.isidentifier() and name in dataset.coords
        if column.ndim == 1 and column.dims[0] not in shared_dims and name not in dataset.xindexes
        if column.size and not column.attrs and _type_name(column) in _FILL_VALUES
    }


def column_objects(columns: Mapping[str, xr.Variable]) -> dict[str, bytes]:
    """Each column's Zarr metadata and its one chunk, by their keys in the store."""
    objects = {}
    chunks: dict[int, bytes] = {}
    for name, column in columns.items():
        # Both sides of a matrix may have the same arrays.
        if (key := id(column.data)) not in chunks:
            chunks[key] = _encoded(column)
        metadata = _metadata(_type_name(column), column.size, column.dims[0])
        objects[f"{name}/zarr.json"] = json.dumps(metadata, indent=2).encode()
        objects[f"{name}/c/0"] = chunks[key]
    return objects


def stored_column(metadata: dict[str, Any], chunk: bytes | None) -> xr.Variable | None:
    """The column, if it is a plain one."""
    kind, shape, dims = (metadata.get(key) for key in ("data_type", "shape", "dimension_names"))
    if not (chunk and shape and dims and isinstance(kind, str) and kind in _FILL_VALUES):
        return None
    if metadata != _metadata(kind, shape[0], dims[0]):
        return None
    if kind == _TEXT:
        return xr.Variable(dims, texts.decoded(np.frombuffer(chunk, np.uint8)[:-_TRAILER]))
    return xr.Variable(dims, np.frombuffer(chunk, _little(kind), shape[0]).astype(kind))


def _type_name(column: xr.Variable) -> str:
    return _TEXT if texts.is_held(column) or column.dtype.kind == "T" else str(column.dtype)


def _little(dtype: Any) -> Any:
    return np.dtype(dtype).newbyteorder("<")


def _encoded(column: xr.Variable) -> bytes:
    if _type_name(column) == _TEXT:
        return texts.encoded(column.data)
    payload = np.ascontiguousarray(column.data, _little(column.dtype))
    return b"".join([payload.data, checksum(payload).to_bytes(_TRAILER, "little")])


def _metadata(kind: str, length: int, dim: Hashable) -> dict[str, Any]:
    codec: dict[str, Any] = {"name": "bytes"}
    if kind == _TEXT:
        codec = {"name": "vlen-utf8", "configuration": {}}
    elif np.dtype(kind).itemsize > 1:
        codec["configuration"] = {"endian": "little"}
    return {
        "shape": [length],
        "data_type": kind,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [length]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": _FILL_VALUES[kind],
        "codecs": [codec, {"name": "crc32c"}],
        "attributes": {"_FillValue": _NAN_IN_BASE64} if kind.startswith("float") else {},
        "dimension_names": [dim],
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }
