"""Shards: features stores that are written once, and never changed.

A shard's rows are in the order of subject and path, which is also how ties are broken.
"""

import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.gallery.keys import KEY, entry_order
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

_SHARD_BYTES, _MOST_SHARD_ROWS = 2**27, 2**15
_MOST_CHUNK_ROWS = 2**11
#: Comparators take targets in panels. With AVX2, their widths all divide this.
_PANEL_ROWS = 256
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


def write_shard(parts: Sequence[Samples], keys: Array, like: xr.Dataset, permit: Permit) -> Shard:
    """A shard with the model and the comparator of `like`. It is not in use until a commit.

    `keys` are those of the parts' rows, in their order.
    """
    table = joined([part.table for part in parts])
    order = entry_order(table)
    table = table.iloc[order].reset_index(drop=True)
    features = np.concatenate([part.array.take(part.rows) for part in parts])
    permit.confirm()  # A task that outlives its run must not bring back the removed.
    name, (rows, length) = uuid.uuid4().hex, features.shape
    layout = feature_layout(rows, length, features.dtype, _MOST_CHUNK_ROWS, _PANEL_ROWS)
    shard = Shard(permit.output / SHARDS / name, layout)
    for index in layout.row_chunks():
        shard.features.write(index, features[order[layout.region(index)[0]]])
    write_checked(shard.location / _KEYS, keys[order])
    small = sample_dataset(table, **like.attrs | {"fingerprint": name}).assign(like.data_vars)
    write_contents(shard.location, "features", small, layout)
    if shard.location.is_local:
        places = [
            os.path.join(folder, name)
            for folder, _, files in os.walk(shard.location.url)
            for name in (*files, "")
        ]
        with ThreadPoolExecutor(16) as pool:  # A disk commits them together.
            list(pool.map(flush, map(Location, places)))
    flush(shard.location.parent)
    return shard


def shard_rows(layout: Layout) -> int:
    """How many rows of this kind fill a shard."""
    most_bytes = min(_SHARD_BYTES, memory_per_task() // 8)
    return max(1, min(_MOST_SHARD_ROWS, most_bytes // layout.row_bytes))


def stored_keys(shard: Location) -> Array:
    return read_checked(shard / _KEYS)[0].view(KEY)


def flush(*places: Location) -> None:
    """Nothing can recompute a gallery, so old data goes only once the new is on the disk."""
    for place in places:
        if place.is_local and os.name == "posix":
            descriptor = os.open(place.url, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
