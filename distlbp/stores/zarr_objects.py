"""A store's small arrays and metadata, to and from the objects of a Zarr group."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import BytesCodec, Crc32cCodec
from zarr.storage import MemoryStore

from distlbp.outputs import ROOT_METADATA
from distlbp.stores.chunks import Layout
from distlbp.stores.columns import column_objects, plain_columns, stored_column
from distlbp.stores.texts import with_numpy_texts
from distlbp.variables import BULK_NAMES


def decoded(objects: dict[str, bytes], kind: str, known: Mapping[str, xr.Variable]) -> xr.Dataset:
    """The small arrays. xarray gets a root without the large array and the plain columns."""
    root, columns = json.loads(objects[ROOT_METADATA]), dict(known)
    members = root["consolidated_metadata"]["metadata"]
    listed = root["attributes"].pop("coordinates", "").split()
    for name in listed:
        if name not in known:
            column = stored_column(members[name], objects.get(f"{name}/c/0"))
            columns |= {} if column is None else {name: column}
    for name in (*columns, BULK_NAMES.get(kind)):
        members.pop(name, None)
    if others := [name for name in listed if name not in columns]:
        root["attributes"]["coordinates"] = " ".join(others)
    objects = objects | {ROOT_METADATA: json.dumps(root).encode()}
    memory = MemoryStore({key: Buffer.from_bytes(data) for key, data in objects.items()})
    dataset: xr.Dataset = xr.open_zarr(memory, chunks=None, zarr_format=3)
    return dataset.load().drop_encoding().assign_coords(dict(sorted(columns.items())))


def encoded(kind: str, small: xr.Dataset, layout: Layout | None) -> dict[str, bytes]:
    objects: dict[str, Any] = {}
    memory, columns = MemoryStore(objects), plain_columns(small)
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
        root.create_array(
            BULK_NAMES[kind],
            shape=layout.shape,
            chunks=layout.chunks,
            dtype=layout.dtype,
            fill_value=layout.fill_value,
            serializer=BytesCodec(endian="little"),
            compressors=[Crc32cCodec()],
            dimension_names=layout.dims,
        )
    files = {key: buffer.to_bytes() for key, buffer in objects.items()}
    files |= column_objects(columns)
    return files | {ROOT_METADATA: _consolidated(files, columns)}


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
    if listed := sorted([*root["attributes"].get("coordinates", "").split(), *columns]):
        root["attributes"]["coordinates"] = " ".join(listed)
    return json.dumps(root, indent=2).encode()
