"""Shards: features stores that are written once, and never changed.

A shard's rows are in the order of subject and path, which is also how ties are broken. Beside
them it has a key for each entry, so that a change need not read the other entries' metadata.
"""

import os
import re
import uuid
from binascii import unhexlify
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import BOX_COLUMNS, LANDMARK_COLUMNS
from distlbp.fingerprints import digest, text_digests
from distlbp.locations import Location
from distlbp.runtime.tasks import memory_per_task
from distlbp.stores.chunks import ChunkedArray, Layout, damaged, read_checked, write_checked
from distlbp.stores.claims import LockToken
from distlbp.stores.coordinates import joined
from distlbp.stores.features import feature_layout
from distlbp.stores.read import BULK_NAMES, Store, is_store
from distlbp.stores.rows import RowReader
from distlbp.stores.samples import sample_dataset, table_of
from distlbp.stores.write import write_contents
from distlbp.variables import QUALITY_COLUMNS, RESERVED_NAMES

SHARDS = "shards"
#: Hashes of an entry's pixels and subject, and whether the model was trained on either.
KEY = np.dtype([("image", "<u8"), ("subject", "<u8"), ("is_seen", "?")])
#: The names of the columns that distlbp fills, and of those that say where the face is.
INTERNAL_COLUMN = re.compile("|".join([*RESERVED_NAMES, *QUALITY_COLUMNS]))
GEOMETRY_COLUMNS = (*LANDMARK_COLUMNS, *BOX_COLUMNS)

_SHARD_BYTES, _MOST_SHARD_ROWS = 2**27, 2**15
_MOST_CHUNK_ROWS = 2**11
#: Comparators take targets in panels. With AVX2, their widths all divide this.
PANEL_ROWS = 256
_KEYS = "record/keys"
_HEX_DIGITS = 16
#: An entry's id is the start of a hash of its shard's name, and then so many bits for its row.
_ROW_BITS = 20


@dataclass(frozen=True)
class Entries:
    """Entries for a task to write: their metadata, their keys, and their `rows` of `features`."""

    table: pd.DataFrame
    keys: Array
    features: RowReader
    rows: Array

    def select(self, positions: Array) -> "Entries":
        table = self.table.iloc[positions]
        return Entries(table, self.keys[positions], self.features, self.rows[positions])


@dataclass(frozen=True)
class Shard:
    """Where a shard lies, and the shape and chunks of its features."""

    location: Location
    layout: Layout

    def __len__(self) -> int:
        return self.layout.shape[0]

    @property
    def features(self) -> ChunkedArray:
        return ChunkedArray(self.location / BULK_NAMES["features"], self.layout)

    @property
    def nbytes(self) -> int:
        return len(self) * self.layout.row_bytes

    @cached_property
    def first_id(self) -> int:
        """The id of row 0. The entry in row `r` has this id plus `r`, while the shard lasts."""
        hashed = int(digest(self.location.name.encode())[:_HEX_DIGITS], 16)
        return (hashed >> _ROW_BITS + 1) << _ROW_BITS

    def keys(self) -> Array:
        return stored_keys(self.location)

    def store(self) -> Store:
        try:
            return Store.open(self.location, "features")
        except DistlbpError:
            if is_store(self.location):
                raise
            raise damaged(self.location, "is missing") from None

    def table(self) -> pd.DataFrame:
        """The entries' metadata."""
        return table_of(self.store().small)

    def entries(self) -> "Entries":
        return Entries(self.table(), self.keys(), self.features, np.arange(len(self)))

    def chunks(self) -> Iterator[Array]:
        return map(self.features.read, self.layout.row_chunks())

    def take(self, rows: Array) -> Array:
        """The features of these rows."""
        return self.features.take(rows)

    def in_memory(self) -> "Shard":
        """A copy in memory, which outlasts a writer's deleting the shard."""
        chunks = list(self.chunks())
        return _ShardInMemory(self.location, self.layout, self.keys(), chunks, self.store())


@dataclass(frozen=True, eq=False)
class _ShardInMemory(Shard):
    _keys: Array
    _chunks: list[Array]
    _store: Store

    def keys(self) -> Array:
        return self._keys

    def store(self) -> Store:
        return self._store

    def chunks(self) -> Iterator[Array]:
        return iter(self._chunks)

    def take(self, rows: Array) -> Array:
        return np.concatenate(self._chunks).take(rows, axis=0)


def write_shard(parts: Sequence[Entries], like: xr.Dataset, token: LockToken) -> Shard:
    """Write a shard with the model and the comparator of `like`. It is unused until a commit."""
    table = joined([part.table for part in parts])
    order = entry_order(table)
    table = table.iloc[order].reset_index(drop=True)
    features = np.concatenate([part.features.take(part.rows) for part in parts])
    keys = np.concatenate([part.keys for part in parts])
    token.confirm()  # A task that outlives its run must not bring back the removed.
    name = uuid.uuid4().hex
    rows, length = features.shape
    layout = feature_layout(rows, length, features.dtype, _MOST_CHUNK_ROWS, PANEL_ROWS)
    shard = Shard(token.output / SHARDS / name, layout)
    for index in layout.row_chunks():
        shard.features.write(index, features[order[layout.region(index)[0]]])
    write_checked(shard.location / _KEYS, keys[order])
    small = sample_dataset(table, **like.attrs | {"fingerprint": name}).assign(like.data_vars)
    write_contents(shard.location, "features", small, layout)
    _flush_folder(shard.location)
    flush(shard.location.parent)
    return shard


def shard_rows(layout: Layout) -> int:
    """How many rows of this kind fill a shard."""
    most_bytes = min(_SHARD_BYTES, memory_per_task() // 8)
    return max(1, min(_MOST_SHARD_ROWS, most_bytes // layout.row_bytes))


def first_ids(ids: Array) -> Array:
    """For each entry's id, the `first_id` of its shard."""
    return ids >> _ROW_BITS << _ROW_BITS


def stored_keys(shard: Location) -> Array:
    return read_checked(shard / _KEYS)[0].view(KEY)


def flush(*places: Location) -> None:
    """Wait until local files or folders are on the disk.

    Nothing can recompute a gallery, so old data is deleted only once the new is safe.
    """
    for place in places:
        if place.is_local and os.name == "posix":
            descriptor = os.open(place.url, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _flush_folder(folder: Location) -> None:
    if not folder.is_local:
        return
    places = []
    for parent, _, files in os.walk(folder.url):
        places += [Location(os.path.join(parent, name)) for name in files]
        places.append(Location(parent))
    with ThreadPoolExecutor(16) as pool:  # A disk commits them together.
        list(pool.map(flush, places))


def metadata_columns(table: pd.DataFrame) -> list[str]:
    """The user's own columns of a table of entries, but for `path` and `subject`."""
    others = table.columns.drop(["path", "subject", *GEOMETRY_COLUMNS], errors="ignore")
    return [name for name in others if not INTERNAL_COLUMN.fullmatch(name)]


def quality_of(table: pd.DataFrame) -> pd.DataFrame:
    """The `QUALITY_COLUMNS` as floats, which are NaN where an entry was not measured."""
    columns = table.reindex(columns=QUALITY_COLUMNS)
    numbers: pd.DataFrame = columns.apply(pd.to_numeric, errors="coerce")
    return numbers.astype(float)


def keys_of(table: pd.DataFrame) -> Array:
    """The `KEY` of each row of a table of entries."""
    keys = np.zeros(len(table), KEY)
    codes, subjects = pd.factorize(table["subject"])
    keys["image"] = image_keys(table)
    keys["subject"] = subject_keys(subjects.tolist())[codes]
    if "seen_subject" in table:
        keys["is_seen"] = table["seen_subject"] | table["seen_image"]
    return keys


def image_keys(table: pd.DataFrame) -> Array:
    return _first_64_bits(table["digest"])


def subject_keys(subjects: Sequence[str]) -> Array:
    return _first_64_bits(text_digests(subjects))


def entry_order(table: pd.DataFrame) -> Array:
    """The positions of the rows in the order of subject, path and digest."""
    names = ["subject", "path", "digest"]
    columns = pa.table({name: pa.array(table[name], pa.large_string()) for name in names})
    order = pc.sort_indices(columns.combine_chunks(), [(name, "ascending") for name in names])
    return np.asarray(order, np.int64)


def _first_64_bits(digests: "Sequence[str] | pd.Series[str]") -> Array:
    """uint64: the start of each hexadecimal digest, without a loop in Python."""
    whole = pa.array(digests, pa.large_string()).cast(pa.large_binary())
    starts = pc.binary_slice(whole, 0, _HEX_DIGITS).cast(pa.binary(_HEX_DIGITS))
    if isinstance(starts, pa.ChunkedArray):
        starts = starts.combine_chunks()
    digits = starts.buffers()[1][: len(starts) * _HEX_DIGITS] if len(starts) else b""
    return np.frombuffer(unhexlify(digits), "<u8")
