"""Checkpoints and working arrays, deleted when the result that they serve is finished."""

import io
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError
from distlbp.locations import Location
from distlbp.runtime.tasks import consume_blocks
from distlbp.stores.checked import read_checked, write_checked
from distlbp.stores.chunks import ChunkedArray, Index, Layout
from distlbp.stores.claims import LockToken

if TYPE_CHECKING:
    import dask.array as da


@dataclass(frozen=True)
class Scratch:
    """A folder of checksummed working files. With a `permit`, only its run can write there."""

    location: Location
    permit: LockToken | None = None

    def save(self, name: str, arrays: dict[str, Array]) -> None:
        stream = io.BytesIO()
        np.savez(stream, allow_pickle=False, **arrays)
        payload = np.frombuffer(stream.getbuffer(), np.uint8)
        write_checked(self._permitted(self.location / name), payload)

    def load(self, name: str) -> dict[str, Array] | None:
        """What was saved, or None if it is missing or damaged."""
        try:
            payload, _ = read_checked(self.location / name)
        except DamagedStoreError:
            return None
        return dict(np.load(io.BytesIO(payload.data), allow_pickle=False))

    def spill(self, name: str, array: "da.Array") -> ChunkedArray:
        """Write a Dask array with regular chunks, so that any task can read any part of it.

        Blocks that an interrupted run wrote are kept.
        """
        dims = tuple(f"axis_{axis}" for axis in range(array.ndim))
        layout = Layout(dims, array.shape, tuple(map(int, array.chunksize)), str(array.dtype))
        spilled = ChunkedArray(self.location / name, layout)
        missing = [index for index in np.ndindex(layout.grid) if not _is_intact(spilled, index)]
        consume_blocks(name, array, partial(self._write, spilled), missing)
        return spilled

    def _write(self, spilled: ChunkedArray, index: Index, block: Array) -> None:
        replace(spilled, location=self._permitted(spilled.location)).write(index, block)

    def _permitted(self, location: Location) -> Location:
        if self.permit is None:
            return location
        self.permit.confirm()
        return self.permit.guard(location)


def _is_intact(array: ChunkedArray, index: Index) -> bool:
    try:
        array.read(index)
    except DamagedStoreError:
        return False
    return True
