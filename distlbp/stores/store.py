"""A finished store: small arrays in memory, at most one large array on disk, all checked.

`record/contents` lists the checksum of every small object, and is written last.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import xarray as xr
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import BytesCodec, Crc32cCodec
from zarr.storage import MemoryStore

from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location, PathLike
from distlbp.outputs import CONTENTS as CONTENTS
from distlbp.outputs import PLAN as PLAN
from distlbp.outputs import is_store as is_store
from distlbp.stores.checked import (
    checksum,
    damaged,
    intact_json,
    read_json,
    read_object,
    write_json,
)
from distlbp.stores.chunks import ChunkedArray, Layout
from distlbp.stores.columns import column_objects, plain_columns, stored_column
from distlbp.variables import BULK_NAMES as BULK_NAMES

FORMAT_VERSION = 1
ROOT_METADATA = "zarr.json"


def stored_kind(store: Location) -> str | None:
    record = intact_json(store / PLAN) or intact_json(store / CONTENTS)
    return record["kind"] if record else None


@dataclass(frozen=True)
class Store:
    location: Location
    small: xr.Dataset
    layout: Layout | None

    @classmethod
    def open(cls, path: PathLike, kind: str | None = None) -> "Store":
        location = Location.of(path)
        if not is_store(location):
            found = "is not one" if location.exists() else "does not exist"
            raise DistlbpError(f"Expected a {kind or 'distlbp'} store, but {location} {found}.")
        if not (location / CONTENTS).exists():
            raise damaged(location, "is unfinished")
        contents = read_json(location / CONTENTS)
        if contents["format_version"] > FORMAT_VERSION:
            raise DistlbpError(
                f"{location} has format version {contents['format_version']}, and this distlbp "
                f"reads up to {FORMAT_VERSION}. Upgrade distlbp."
            )
        if kind not in (None, contents["kind"]):
            raise DistlbpError(f"Expected a {kind} store, but {location} holds {contents['kind']}.")
        if contents["kind"] == "gallery":
            raise DistlbpError(f"{location} is a gallery. Open it with `distlbp.Gallery`.")
        objects: dict[str, bytes] = {}
        for key, crc in contents["checksums"].items():
            data = read_object(location / key)
            if checksum(data) != crc:
                raise damaged(location / key, "fails its checksum")
            objects[key] = data
        small = _loaded(objects, contents["kind"], {})
        return cls(location, small, contents["layout"] and Layout.from_json(contents["layout"]))

    @property
    def attrs(self) -> dict[Any, Any]:
        return self.small.attrs

    @property
    def fingerprint(self) -> str:
        return str(self.attrs["fingerprint"])

    @property
    def bulk(self) -> ChunkedArray:
        assert self.layout is not None
        return ChunkedArray(self.location / BULK_NAMES[self.attrs["kind"]], self.layout)

    def to_xarray(self) -> xr.Dataset:
        """As `xarray.open_zarr` gives it, except that damaged chunks raise."""
        dataset = self.small.copy()
        if self.layout is not None:
            lazy = self.bulk.lazy(self.dask_name)
            dataset[self.bulk.location.name] = (self.layout.dims, lazy)
        dataset.encoding["source"] = self.location.url
        return dataset

    @property
    def dask_name(self) -> str:
        return f"read-{fingerprint(self.location.url, self.fingerprint, str(self.layout))}"


def open_dataset(path: PathLike) -> xr.Dataset:
    """Open any store as `xarray.open_zarr` does, but refuse missing and damaged chunks."""
    return Store.open(path).to_xarray()


def write_contents(
    location: Location, kind: str, small: xr.Dataset, layout: Layout | None
) -> Store:
    """Write the small arrays and the Zarr metadata, which makes the store a finished one.

    Returns it as `Store.open` would.
    """
    objects = _zarr_objects(
        kind, small.assign_attrs(kind=kind, format_version=FORMAT_VERSION), layout
    )
    # Without the root's metadata no Zarr reader opens the store, so it goes last.
    for key in sorted(objects, key=lambda key: key == ROOT_METADATA):
        if not _holds(location / key, objects[key]):
            (location / key).write(objects[key])
    earlier = intact_json(location / CONTENTS) or {"checksums": {}}
    for name in {key.split("/")[0] for key in earlier["checksums"]}.difference(
        key.split("/")[0] for key in objects
    ):
        (location / name).remove()
    contents = {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "layout": layout and asdict(layout),
        "checksums": {key: checksum(data) for key, data in objects.items()},
    }
    write_json(location / CONTENTS, contents)
    texts = {name: each for name, each in plain_columns(small).items() if each.dtype.kind == "T"}
    return Store(location, _loaded(objects, kind, texts), layout)


def _holds(location: Location, data: bytes) -> bool:
    try:
        return location.read() == data
    except FileNotFoundError:
        return False


def _loaded(objects: dict[str, bytes], kind: str, known: Mapping[str, xr.Variable]) -> xr.Dataset:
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


def _zarr_objects(kind: str, small: xr.Dataset, layout: Layout | None) -> dict[str, bytes]:
    objects: dict[str, Any] = {}
    memory, columns = MemoryStore(objects), plain_columns(small)
    small = small.drop_vars(columns)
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
    files = {key: buffer.to_bytes() for key, buffer in objects.items()} | column_objects(columns)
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
