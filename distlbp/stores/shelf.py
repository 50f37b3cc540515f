"""Where the driver and tasks leave per-image data for other tasks, so that no graph carries it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.stores.checked import read_checked, write_checked
from distlbp.stores.claims import Permit
from distlbp.stores.scratch import Scratch

#: A task reads this many groups' rows for its own, and the driver writes as many times fewer files.
_GROUPS_IN_A_FILE = 16


@dataclass(frozen=True, eq=False)
class Parcel:
    """An array, or the place where it lies."""

    content: Array | Location
    dtype: str
    shape: tuple[int, ...]

    def open(self) -> Array:
        if isinstance(self.content, Location):
            return read_checked(self.content)[0].view(self.dtype).reshape(self.shape)
        return self.content


@dataclass(frozen=True)
class Listing:
    """Some rows of a table."""

    parcel: Parcel
    start: int
    count: int

    def open(self) -> pa.Table:
        table = pa.ipc.open_stream(pa.py_buffer(self.parcel.open())).read_all()
        return table.slice(self.start, self.count)


@dataclass(frozen=True)
class Shelf:
    """A folder that all workers reach. A stage that stores nothing has none, and sends the data."""

    folder: Location | None = None
    permit: Permit | None = None

    def put(self, array: Array) -> Parcel:
        if self.folder is None or self.permit is None:
            return Parcel(array, array.dtype.str, array.shape)
        self.permit.confirm()
        write_checked(place := self.folder / uuid.uuid4().hex, np.ascontiguousarray(array))
        return Parcel(place, array.dtype.str, array.shape)

    def listed(self, table: pa.Table, groups: Sequence[Array]) -> list[Listing]:
        """Each group's rows of the table."""
        listings, step = [], _GROUPS_IN_A_FILE if self.folder else 1
        table = table.combine_chunks()
        for first in range(0, len(groups), step):
            together, sink = groups[first : first + step], pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table.take(np.concatenate(together)))
            parcel = self.put(np.frombuffer(sink.getvalue(), np.uint8))
            counts = list(map(len, together))
            starts = accumulate(counts, initial=0)
            listings += [Listing(parcel, *span) for span in zip(starts, counts, strict=False)]
        return listings


NO_SHELF = Shelf()


@contextmanager
def shelf_in(scratch: Scratch) -> Iterator[Shelf]:
    """A shelf that has the scratch folder to itself, and is cleared however its stage ends."""
    try:
        yield Shelf(scratch.location, scratch.permit)
    finally:
        # The stage's own error says more, and a run that took over has its own parcels here.
        with suppress(DistlbpError):
            if scratch.permit:
                scratch.permit.confirm()
            scratch.location.remove()


def stacked(parcels: Sequence[Parcel], rows: Array) -> Array:
    """These rows of the parcels' concatenation. Only the parcels that hold some are opened."""
    starts = np.cumsum([0, *(parcel.shape[0] for parcel in parcels)])
    order = np.argsort(rows)
    ends = np.searchsorted(rows[order], starts)
    taken = np.empty((len(rows), *parcels[0].shape[1:]), parcels[0].dtype)
    for number in np.flatnonzero(np.diff(ends)).tolist():
        places = order[ends[number] : ends[number + 1]]
        taken[places] = parcels[number].open()[rows[places] - starts[number]]
    return taken
