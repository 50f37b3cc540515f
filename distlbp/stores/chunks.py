"""Checksummed files, and a store's large array, read and written a whole chunk at a time.

Each file ends in its own CRC-32C, exactly as Zarr's `crc32c` codec writes it. So the chunks are
plain Zarr 3, and any Zarr reader opens them. Zarr's own reader is not used: it fills in for a
missing chunk without a word, and copies each chunk on its way.
"""

import json
import math
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

import google_crc32c
import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError
from distlbp.locations import Location, unreadable
from distlbp.runtime.tasks import Index as Index

if TYPE_CHECKING:
    import dask.array as da

_TRAILER = 4


def checksum(data: bytes | Array) -> int:
    payload = np.frombuffer(data, np.uint8)
    return int(google_crc32c.value(payload))


def write_checked(location: Location, data: bytes | Array) -> int:
    """Write bytes or a contiguous array, and return the checksum."""
    crc = checksum(data)
    location.write(np.frombuffer(data, np.uint8).data, crc.to_bytes(_TRAILER, "little"))
    return crc


def read_object(location: Location) -> bytes:
    try:
        return location.read()
    except FileNotFoundError:
        raise damaged(location, "is missing") from None
    except PermissionError as error:
        raise unreadable(location, error) from error


def read_checked(location: Location) -> tuple[Array, int]:
    """Return the payload, as read-only uint8, and its checksum."""
    data = read_object(location)
    payload = np.frombuffer(data, np.uint8)[:-_TRAILER]
    crc = checksum(payload)
    if not payload.size or crc != int.from_bytes(data[-_TRAILER:], "little"):
        raise damaged(location, "fails its checksum")
    return payload, crc


def write_json(location: Location, value: Any) -> None:
    write_checked(location, json.dumps(value).encode())


def read_json(location: Location) -> Any:
    return json.loads(read_checked(location)[0].tobytes())


def intact_json(location: Location) -> Any:
    """The value, or None if the object is missing or damaged."""
    try:
        return read_json(location)
    except DamagedStoreError:
        return None


def damaged(location: Location, fault: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{location} {fault}. Run the command that made this store again to repair it."
    )


def even_chunk(length: int, most: int) -> int:
    """The chunk length up to `most` that wastes least on the last, padded chunk."""
    chunks = max(1, math.ceil(length / most))
    return max(1, math.ceil(length / chunks))


@dataclass(frozen=True)
class Layout:
    """The dimensions, shape, chunk shape and dtype of a large array."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Layout":
        return cls(
            dims=tuple(value["dims"]),
            shape=tuple(value["shape"]),
            chunks=tuple(value["chunks"]),
            dtype=value["dtype"],
        )

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(math.ceil(n / chunk) for n, chunk in zip(self.shape, self.chunks, strict=True))

    @property
    def fill_value(self) -> float:
        return math.nan if np.dtype(self.dtype).kind == "f" else 0

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    def region(self, index: Index) -> tuple[slice, ...]:
        """The part of the array that a chunk holds."""
        return tuple(
            slice(position * chunk, min((position + 1) * chunk, length))
            for position, chunk, length in zip(index, self.chunks, self.shape, strict=True)
        )

    def row_chunk(self, position: int) -> Index:
        """The index of a chunk in an array that is chunked by rows alone."""
        return (position, *[0] * (len(self.shape) - 1))

    def row_chunks(self) -> list[Index]:
        return [self.row_chunk(position) for position in range(self.grid[0])]


@dataclass(frozen=True)
class ChunkedArray:
    """A large array on disk. It is small when pickled, so any task can be given it to read."""

    location: Location
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def __len__(self) -> int:
        return self.layout.shape[0]

    def __getitem__(self, rows: slice | Array) -> Array:
        return self.take(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)

    def chunk_location(self, index: Index) -> Location:
        return self.location / "/".join(["c", *map(str, index)])

    def write(self, index: Index, block: Array) -> int:
        """Write a chunk and return its checksum."""
        filled = self._filled_part(index)
        if block.shape != tuple(part.stop for part in filled) or block.dtype != self.layout.dtype:
            raise ValueError(f"{block.dtype} {block.shape} is not chunk {index} of {self.layout}")
        if block.shape != self.layout.chunks:
            padded = np.full(self.layout.chunks, self.layout.fill_value, block.dtype)
            padded[filled] = block
            block = padded
        return write_checked(self.chunk_location(index), np.ascontiguousarray(block))

    def read(self, index: Index) -> Array:
        """A read-only chunk, without its padding. Refuses one that is missing or damaged."""
        location = self.chunk_location(index)
        payload, _ = read_checked(location)
        if payload.size != math.prod(self.layout.chunks) * np.dtype(self.layout.dtype).itemsize:
            raise damaged(location, "has the wrong size")
        return payload.view(self.layout.dtype).reshape(self.layout.chunks)[self._filled_part(index)]

    def take(self, rows: Array) -> Array:
        """The given rows of an array that is chunked by rows alone."""
        positions, offsets = np.divmod(rows, self.layout.chunks[0])
        taken = np.empty((len(rows), *self.layout.shape[1:]), self.layout.dtype)
        # Rows that follow each other in a chunk are copied as one run, and each chunk is read once.
        breaks = np.flatnonzero((np.diff(positions) != 0) | (np.diff(offsets) != 1)) + 1
        runs = pairwise([0, *breaks, len(rows)]) if len(rows) else ()
        by_chunk = sorted(runs, key=lambda run: positions[run[0]])
        for position, chunk_runs in groupby(by_chunk, key=lambda run: positions[run[0]]):
            chunk = self.read(self.layout.row_chunk(int(position)))
            for start, stop in chunk_runs:
                taken[start:stop] = chunk[offsets[start] : offsets[start] + stop - start]
        return taken

    def lazy(self, name: str) -> "da.Array":
        """The whole array, with every read checked."""
        import dask.array as da

        chunks = da.core.normalize_chunks(self.layout.chunks, self.layout.shape)
        lazy: da.Array = da.map_blocks(self._read_block, chunks=chunks, meta=self._meta, name=name)
        return lazy

    @property
    def _meta(self) -> Array:
        return np.empty([0] * len(self.layout.shape), self.layout.dtype)

    def _read_block(self, block_id: Index) -> Array:
        return self.read(block_id)

    def _filled_part(self, index: Index) -> tuple[slice, ...]:
        return tuple(slice(part.stop - part.start) for part in self.layout.region(index))
