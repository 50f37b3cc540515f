"""Shards: features stores that are written once, and never changed.

A shard's rows are in the order of subject and path, which is also how ties are broken.
"""

import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import text_digests
from distlbp.locations import Location
from distlbp.runtime.tasks import memory_per_task
from distlbp.stores.checked import damaged, read_checked, write_checked
from distlbp.stores.chunks import ChunkedArray, Layout
from distlbp.stores.claims import Permit
from distlbp.stores.features import feature_layout
from distlbp.stores.samples import Samples, sample_dataset
from distlbp.stores.store import BULK_NAMES, Store, is_store, write_contents
from distlbp.stores.tables import joined

SHARDS = "shards"
#: What enrolment, removal and calibration need of an entry, without reading its metadata.
KEY = np.dtype([("image", "<u8"), ("subject", "<u8"), ("is_seen", "?")])

_SHARD_BYTES, _MOST_SHARD_ROWS = 2**27, 2**15
_MOST_CHUNK_ROWS = 2**11
#: Comparators take targets in panels, whose widths all divide this.
_PANEL_ROWS = 128
_KEYS = "record/keys"


@dataclass(frozen=True)
class Shard:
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

    def keys(self) -> Array:
        return stored_keys(self.location)

    def store(self) -> Store:
        try:
            return Store.open(self.location, "features")
        except DistlbpError:
            if is_store(self.location):
                raise
            raise damaged(self.location, "is missing") from None

    def samples(self) -> Samples:
        store = self.store()
        return Samples.of(store, store.small)

    def chunks(self) -> Iterator[Array]:
        return map(self.features.read, self.layout.row_chunks())

    def take(self, rows: Array) -> Array:
        return self.features.take(rows)

    def held(self) -> "Shard":
        """A copy in memory, which outlasts a writer's deleting the shard."""
        return _Held(self.location, self.layout, self.keys(), list(self.chunks()), self.store())


@dataclass(frozen=True, eq=False)
class _Held(Shard):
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


def write_shard(parts: Sequence[Samples], like: xr.Dataset, permit: Permit) -> Shard:
    """A shard with the model and the comparator of `like`. It is not in use until a commit."""
    table = joined([part.table for part in parts])
    names = list(zip(table["subject"], table["path"], table["digest"], strict=True))
    order = np.array(sorted(range(len(names)), key=names.__getitem__))
    table = table.iloc[order].reset_index(drop=True)
    features = np.concatenate([part.array.take(part.rows) for part in parts])
    permit.confirm()  # A task that outlives its run must not bring back the removed.
    name, (rows, length) = uuid.uuid4().hex, features.shape
    layout = feature_layout(rows, length, features.dtype, _MOST_CHUNK_ROWS, _PANEL_ROWS)
    shard = Shard(permit.output / SHARDS / name, layout)
    for index in layout.row_chunks():
        shard.features.write(index, features[order[layout.region(index)[0]]])
    write_checked(shard.location / _KEYS, keys_of(table))
    small = sample_dataset(table, **like.attrs | {"fingerprint": name}).assign(like.data_vars)
    write_contents(shard.location, "features", small, layout)
    if shard.location.is_local:
        for folder, _, files in os.walk(shard.location.url):
            flush(*(Location(folder) / file for file in files), Location(folder))
    flush(shard.location.parent)
    return shard


def shard_rows(layout: Layout) -> int:
    """How many rows of this kind fill a shard."""
    most_bytes = min(_SHARD_BYTES, memory_per_task() // 8)
    return max(1, min(_MOST_SHARD_ROWS, most_bytes // layout.row_bytes))


def stored_keys(shard: Location) -> Array:
    return read_checked(shard / _KEYS)[0].view(KEY)


def keys_of(table: pd.DataFrame) -> Array:
    keys = np.zeros(len(table), KEY)
    keys["image"] = _numbers(table["digest"].tolist())
    keys["subject"] = subject_keys(table["subject"].tolist())
    if "seen_subject" in table:
        keys["is_seen"] = table["seen_subject"] | table["seen_image"]
    return keys


def subject_keys(subjects: Sequence[str]) -> Array:
    return _numbers(text_digests(subjects))


def flush(*places: Location) -> None:
    """Nothing can recompute a gallery, so old data goes only once the new is on the disk."""
    for place in places:
        if place.is_local and os.name == "posix":
            descriptor = os.open(place.url, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _numbers(digests: Sequence[str]) -> Array:
    return np.frombuffer(bytes.fromhex("".join(each[:16] for each in digests)), "<u8")
