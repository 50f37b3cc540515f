"""Per-sample data on its way to the workers, without weighing the graph down."""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.stores import texts
from distlbp.stores.checked import read_checked

#: So few rows are quicker to send than to pick out of a store's columns.
_FEW_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Packed:
    """Integers (n,) that are pickled as compressed steps, and unpickled as the plain array.

    A million row numbers in order take a few kB, and a random half of them 200 kB.
    """

    values: Array

    def __reduce__(self) -> tuple[Callable[..., Array], tuple[Any, ...]]:
        steps = np.diff(self.values.astype(np.int64, copy=False), prepend=0)
        narrow = np.min_scalar_type(min(int(steps.min(initial=0)), -1 - int(steps.max(initial=0))))
        return _unpack, (zlib.compress(steps.astype(narrow).data, 1), narrow, self.values.dtype)


def _unpack(data: bytes, narrow: Any, dtype: Any) -> Array:
    steps = np.frombuffer(zlib.decompress(data), narrow)
    return steps.cumsum(dtype=np.int64).astype(dtype, copy=False)


@dataclass(frozen=True)
class _StoredColumn:
    chunk: Location
    dtype: Any
    checksum: int | None = None

    def read(self, rows: Array) -> tuple[Any, int]:
        payload, checksum = read_checked(self.chunk)
        if self.checksum not in (None, checksum):
            raise DistlbpError(f"{self.chunk} changed while it was being read. Run again.")
        if isinstance(self.dtype, pd.StringDtype):
            return texts.decoded(payload)[rows].astype(self.dtype), checksum
        return payload.view(self.dtype)[rows], checksum


class StoredTable:
    """Some rows and columns of a store's table, which each worker reads there for itself.

    Row `i` of `table` describes row `rows[i]` of the store, whose coordinates are named `prefix`
    and the column. A column that the store does not hold as it is, such as one that the user
    added or changed, travels in the graph. So `table` is the same everywhere.
    """

    def __init__(self, table: pd.DataFrame, store: Location, rows: Array, prefix: str = "") -> None:
        self.table, self.rows = table.reset_index(drop=True), rows
        self._store, self._prefix = store, prefix

    @cached_property
    def table(self) -> pd.DataFrame:
        columns = {
            name: column.read(self.rows)[0] if isinstance(column, _StoredColumn) else column
            for name, column in self._columns.items()
        }
        return pd.DataFrame(columns, pd.RangeIndex(len(self.rows)), copy=False)

    @cached_property
    def _columns(self) -> dict[Any, Any]:
        if len(self.rows) <= _FEW_ROWS:
            return dict(self.table.items())
        return {name: self._reference(str(name), column) for name, column in self.table.items()}

    def _reference(self, name: str, column: "pd.Series[Any]") -> Any:
        array = self._store / f"{self._prefix}{name}"
        stored_type = "string" if isinstance(column.dtype, pd.StringDtype) else column.dtype.name
        with suppress(FileNotFoundError, NotADirectoryError):
            metadata = json.loads((array / "zarr.json").read())
            is_long_enough = metadata["shape"] > [int(self.rows.max(initial=0))]
            if metadata["data_type"] == stored_type and is_long_enough:
                values, checksum = _StoredColumn(array / "c/0", column.dtype).read(self.rows)
                if column.equals(pd.Series(values, copy=False)):
                    return _StoredColumn(array / "c/0", column.dtype, checksum)
        return column

    def __getstate__(self) -> dict[str, Any]:
        return {"rows": Packed(self.rows), "_columns": self._columns}
