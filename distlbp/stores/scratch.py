"""Working files: a stage's checkpoints, and temporary folders that outlast no later run."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError
from distlbp.locations import Location
from distlbp.runtime.tasks import consume_blocks
from distlbp.stores.chunks import ChunkedArray, Index, Layout, read_checked, write_checked
from distlbp.stores.claims import LockToken, has_ended, job_attempt, process_tag, was_requeued

if TYPE_CHECKING:
    import dask.array as da


@dataclass(frozen=True)
class Scratch:
    """A folder of checksummed working files. With a `token`, only its run can write there."""

    location: Location
    token: LockToken | None = None

    def save(self, name: str, arrays: dict[str, Array]) -> None:
        stream = io.BytesIO()
        np.savez(stream, allow_pickle=False, **arrays)
        payload = np.frombuffer(stream.getbuffer(), np.uint8)
        write_checked(self._guarded(self.location / name), payload)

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
        replace(spilled, location=self._guarded(spilled.location)).write(index, block)

    def _guarded(self, location: Location) -> Location:
        if self.token is None:
            return location
        self.token.confirm()
        return self.token.guard(location)


def _is_intact(array: ChunkedArray, index: Index) -> bool:
    try:
        array.read(index)
    except DamagedStoreError:
        return False
    return True


_NAME = re.compile(r"distlbp-([0-9a-f]{12}-[0-9]+)-(?:([0-9a-f]{12}_[0-9]+)-)?\w+")


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """An owner-only folder, named after this process. Those of ended processes are removed."""
    owner = "-".join(filter(None, [process_tag(), job_attempt()]))
    folder = Path(tempfile.mkdtemp(prefix=f"distlbp-{owner}-", dir=parent))
    try:
        for other in folder.parent.glob("distlbp-*"):
            named = _NAME.fullmatch(other.name)
            if named and (has_ended(named[1]) or was_requeued(named[2] or "")):
                shutil.rmtree(other, ignore_errors=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
