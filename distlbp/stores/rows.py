"""A Dataset's large array, and the record of where its rows come from.

The array is a plain Dask array. Its variable's encoding also holds an `Origin`, with which tasks
read just the rows that they need, and a stage knows the fingerprint of the values without reading
them. Selecting or changing the array with xarray makes the record void, never wrong: it holds for
one Dask array only.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.fingerprints import fingerprint
from distlbp.runtime.tasks import compute_blocks, task_name
from distlbp.stores.chunks import Layout

if TYPE_CHECKING:
    import dask.array as da

_ORIGIN = "distlbp_origin"
_FINGERPRINT_ROWS = 1024

#: Rows in each block, as Dask takes them: one length for all blocks, or each block's own.
BlockRows: TypeAlias = int | tuple[int, ...]


class RowReader(Protocol):
    """An array on disk from which any task can read any rows. It is small when pickled."""

    @property
    def layout(self) -> Layout: ...

    def take(self, rows: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class Origin:
    """Says that an array consists of the given `rows` of `base`.

    Attributes
    ----------
    base : an array on disk, in memory, or still to be computed by Dask
    layout : the shape and chunks of `base`
    fingerprint : of the values of `base`; None if only reading them can tell
    symmetric : `base` is a matrix of scores that equals its transpose
    dask_name : the name of the Dask array of which all this is true
    """

    base: "RowReader | Array | da.Array"
    layout: Layout
    rows: Array
    fingerprint: str | None = None
    symmetric: bool = False
    dask_name: str = ""

    @classmethod
    def of(cls, base: Any, dims: Sequence[Any], fingerprint: str | None = None) -> "Origin":
        """For all rows of a reader, a NumPy array or a Dask array."""
        if hasattr(base, "layout"):
            layout = base.layout
        else:
            chunks = getattr(base, "chunksize", (min(len(base), 1024) or 1, *base.shape[1:]))
            layout = Layout(tuple(dims), base.shape, tuple(map(int, chunks)), str(base.dtype))
        return cls(base, layout, np.arange(layout.shape[0]), fingerprint)

    @property
    def reader(self) -> RowReader | None:
        """`base`, if it lies on disk."""
        base: Any = self.base
        return base if hasattr(base, "layout") else None

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.base, np.ndarray)

    def has_base_of(self, other: "Origin") -> bool:
        """Whether the row numbers of both are known to refer to the same values."""
        if self.fingerprint is not None:
            return self.fingerprint == other.fingerprint
        if self.reader is None and not self.is_in_memory:
            return getattr(self.base, "name", None) == getattr(other.base, "name", "")
        return self.base is other.base

    def select(self, positions: Array) -> "Origin":
        return replace(self, rows=self.rows[positions], symmetric=False)

    def take(self, rows: Array) -> Array:
        """Bring these rows of `base` to this process."""
        if self.reader is not None:
            return self.reader.take(rows)
        base: Any = self.base
        if self.is_in_memory:
            return np.asarray(base[rows])
        if not len(rows):
            return np.empty((0, *self.layout.shape[1:]), self.layout.dtype)
        return np.concatenate(compute_blocks("read rows", replace(self, rows=rows).lazy()))

    def lazy(self, block_rows: BlockRows | None = None) -> "da.Array":
        """The rows as a Dask array that is chunked by rows alone."""
        import dask.array as da

        row_shape = self.layout.shape[1:]
        chunks = (block_rows or self.layout.chunks[0], *row_shape)
        base: Any = self.base
        lazy: da.Array
        if self.reader is not None:
            numbers = da.from_array(self.rows, chunks[:1], name=task_name("rows"))
            lazy = numbers.map_blocks(
                self.reader.take,
                new_axis=range(1, len(chunks)),
                chunks=(numbers.chunks[0], *row_shape),
                meta=np.empty([0] * len(chunks), self.layout.dtype),
                name=task_name("read"),
            )
        elif self.is_in_memory:
            lazy = da.from_array(base[self._index], chunks, name=task_name("rows"))
        else:
            lazy = base[self._index].rechunk(chunks)
        return lazy

    def row_groups(self, sizes: tuple[int, ...]) -> "da.Array":
        """Consecutive groups of rows as blocks, for tasks that get their rows with `load_rows`.

        For an array on disk the blocks hold only row numbers. So no rows travel between workers,
        or wait in memory for the other tasks that need them.
        """
        import dask.array as da

        groups: da.Array
        if self.reader is not None:
            groups = da.from_array(self.rows[:, None], (sizes, 1), name=task_name("rows"))
        else:
            # Without `blocks`, Dask would fuse the work that makes a block into every task that
            # uses it, and so encode each face once for each tile.
            groups = self.lazy(sizes).blocks[:]
        return groups

    @property
    def _index(self) -> Array | slice:
        """The rows as a slice if they form one, since that copies and shuffles nothing."""
        if len(self.rows) and (np.diff(self.rows) == 1).all():
            return slice(int(self.rows[0]), int(self.rows[-1]) + 1)
        return self.rows


def load_rows(group: Array, reader: RowReader | None, part: Array | slice = slice(None)) -> Array:
    """Some rows of a block of `Origin.row_groups`, given that origin's `reader`."""
    return np.asarray(group[part]) if reader is None else reader.take(group[part, 0])


def lazy_variable(origin: Origin, array: "da.Array | None" = None) -> xr.Variable:
    """A variable that remembers its origin. `array` holds the origin's rows, if it exists."""
    array = origin.lazy() if array is None else array
    encoding = {_ORIGIN: replace(origin, dask_name=array.name)}
    return xr.Variable(origin.layout.dims, array, encoding=encoding)


def recorded_origin(variable: xr.Variable | xr.DataArray) -> Origin | None:
    """The variable's origin, unless it has none or its values may have changed."""
    origin: Origin | None = variable.encoding.get(_ORIGIN)
    if origin is None or variable.chunks is None or variable.data.name != origin.dask_name:
        return None
    return origin


def origin_of(variable: xr.Variable | xr.DataArray) -> Origin:
    """The recorded origin, or else one whose base is the variable's own array."""
    origin = recorded_origin(variable)
    if origin is not None:
        return origin
    if variable.chunks is None:
        return Origin.of(variable.to_numpy(), variable.dims)
    whole_rows = dict.fromkeys(range(1, variable.ndim), -1)
    return Origin.of(variable.data.rechunk(whole_rows), variable.dims)


def base_fingerprint(origin: Origin) -> str:
    """The fingerprint of the values that the origin's row numbers refer to.

    If none is recorded, the origin's rows are read to find one.
    """
    if origin.fingerprint is not None:
        return origin.fingerprint
    if origin.is_in_memory:
        starts = range(0, len(origin.rows), _FINGERPRINT_ROWS)
        blocks = (origin.take(origin.rows[start : start + _FINGERPRINT_ROWS]) for start in starts)
        return fingerprint([fingerprint(block) for block in blocks])
    rows = origin.lazy(_FINGERPRINT_ROWS)
    digests = rows.map_blocks(fingerprint, dtype=object, name=task_name("fingerprint"))
    return fingerprint(compute_blocks("fingerprint", digests))


def values_fingerprint(variable: xr.Variable | xr.DataArray) -> str:
    """A fingerprint of the variable's values. For all of a stored array, it is the store's."""
    origin = origin_of(variable)
    base = base_fingerprint(origin)
    is_whole = np.array_equal(origin.rows, np.arange(origin.layout.shape[0]))
    return base if is_whole else fingerprint(base, origin.rows)
