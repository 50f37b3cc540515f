"""A store's small arrays and metadata, to and from the files of a Zarr group.

Plain columns of numbers and text are encoded here, to the same bytes as xarray and Zarr would
write, since those spend milliseconds on each array. Everything else goes through xarray.
"""

import json
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import BytesCodec, Crc32cCodec
from zarr.storage import MemoryStore

from distlbp.outputs import ROOT_METADATA
from distlbp.stores.chunks import Layout, checksum
from distlbp.stores.coordinates import decode_texts, encode_texts, is_arrow_string, with_numpy_texts
from distlbp.variables import BULK_NAMES, COLOUR_IMAGE

_TEXT = "string"
_TRAILER = 4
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
        key = id(column.data)
        if key not in chunks:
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
        return xr.Variable(dims, decode_texts(np.frombuffer(chunk, np.uint8)[:-_TRAILER]))
    return xr.Variable(dims, np.frombuffer(chunk, _little(kind), shape[0]).astype(kind))


def _type_name(column: xr.Variable) -> str:
    return _TEXT if is_arrow_string(column) or column.dtype.kind == "T" else str(column.dtype)


def _little(dtype: Any) -> Any:
    return np.dtype(dtype).newbyteorder("<")


def _encoded(column: xr.Variable) -> bytes:
    if _type_name(column) == _TEXT:
        return encode_texts(column.data)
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


def decode_group(
    objects: dict[str, bytes], kind: str, known: Mapping[str, xr.Variable]
) -> xr.Dataset:
    """The small arrays of a store, from its files by name. `known` columns are not decoded again.

    xarray is given the group without the large array and the plain columns.
    """
    root = json.loads(objects[ROOT_METADATA])
    columns = dict(known)
    members = root["consolidated_metadata"]["metadata"]
    listed = root["attributes"].pop("coordinates", "").split()
    for name in listed:
        if name not in known:
            column = stored_column(members[name], objects.get(f"{name}/c/0"))
            if column is not None:
                columns[name] = column
    # In a store that is not of colour faces, a user's column may have that array's name.
    colour = [COLOUR_IMAGE] if len(members.get(COLOUR_IMAGE, {}).get("shape", ())) > 1 else []
    for name in (*columns, BULK_NAMES.get(kind), *colour):
        members.pop(name, None)
    others = [name for name in listed if name not in columns]
    if others:
        root["attributes"]["coordinates"] = " ".join(others)
    objects = objects | {ROOT_METADATA: json.dumps(root).encode()}
    memory = MemoryStore({key: Buffer.from_bytes(data) for key, data in objects.items()})
    dataset: xr.Dataset = xr.open_zarr(memory, chunks=None, zarr_format=3)
    return dataset.load().drop_encoding().assign_coords(dict(sorted(columns.items())))


def encode_group(
    kind: str, small: xr.Dataset, layout: Layout | None, colour_layout: Layout | None = None
) -> dict[str, bytes]:
    """The files, by name, of a group with these small arrays and the large one's metadata."""
    objects: dict[str, Any] = {}
    memory = MemoryStore(objects)
    columns = plain_columns(small)
    small = with_numpy_texts(small.drop_vars(columns)).load()
    encoding = {
        name: {"chunks": tuple(max(1, n) for n in array.shape), "compressors": [Crc32cCodec()]}
        for name, array in small.variables.items()
    }
    small.to_zarr(
        memory, zarr_format=3, consolidated=False, encoding=encoding, write_empty_chunks=True
    )
    root = zarr.open_group(memory)
    root.create_group("record")
    if layout is not None:
        _declare_array(root, BULK_NAMES[kind], layout)
    if colour_layout is not None:
        _declare_array(root, COLOUR_IMAGE, colour_layout)
    files = {key: buffer.to_bytes() for key, buffer in objects.items()}
    files |= column_objects(columns)
    return files | {ROOT_METADATA: _consolidated(files, columns)}


def _declare_array(root: zarr.Group, name: str, layout: Layout) -> None:
    root.create_array(
        name,
        shape=layout.shape,
        chunks=layout.chunks,
        dtype=layout.dtype,
        fill_value=layout.fill_value,
        serializer=BytesCodec(endian="little"),
        compressors=[Crc32cCodec()],
        dimension_names=layout.dims,
    )


def _consolidated(files: dict[str, bytes], columns: Iterable[str]) -> bytes:
    """The root's metadata with its members' inside, without which `xarray.open_zarr` warns.

    Zarr's own function for this always warns, and threads cannot safely silence a warning.
    """
    members = {
        key.removesuffix(f"/{ROOT_METADATA}"): json.loads(files[key])
        for key in sorted(files)
        if key.endswith(f"/{ROOT_METADATA}")
    }
    inline = {"kind": "inline", "must_understand": False, "metadata": members}
    members["record"]["consolidated_metadata"] = inline | {"metadata": {}}
    root = json.loads(files[ROOT_METADATA]) | {"consolidated_metadata": inline}
    listed = sorted([*root["attributes"].get("coordinates", "").split(), *columns])
    if listed:
        root["attributes"]["coordinates"] = " ".join(listed)
    return json.dumps(root, indent=2).encode()
