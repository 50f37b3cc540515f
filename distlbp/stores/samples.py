"""Rows of a faces or features store, with their metadata."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.formats.rules import Rule
from distlbp.locations import Location, PathLike
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.shipping import Packed, StoredTable
from distlbp.stores.store import Store
from distlbp.stores.tables import as_coordinates, from_coordinates

#: A store, its path, or the dataset that a stage returned for it.
Stored: TypeAlias = "PathLike | xr.Dataset | Store"


def open_store(stored: Stored, kind: str) -> Store:
    if isinstance(stored, Store):
        return stored
    if not isinstance(stored, xr.Dataset):
        return Store.open(stored, kind)
    if "source" not in stored.encoding:
        raise DistlbpError(
            f"This dataset is not tied to a {kind} store. Pass the store's path, or the dataset "
            "that a stage returned, with samples selected or metadata added if you like."
        )
    store = Store.open(stored.encoding["source"], kind)
    if stored.attrs.get("fingerprint") != store.fingerprint:
        raise DistlbpError(f"{store.location} has been recomputed since it was opened. Reopen it.")
    return store


def sample_dataset(table: pd.DataFrame, **attrs: Any) -> xr.Dataset:
    """The small arrays of a store with one row for each sample. `row` survives a selection."""
    numbered = table.assign(row=np.arange(len(table)))
    return xr.Dataset(coords=as_coordinates(numbered, "sample"), attrs=attrs)


@dataclass(frozen=True, repr=False)
class Meshes:
    """Rows of a mesh store, and the weights of the network that filled it."""

    array: ChunkedArray
    rows: Array
    weights: bytes

    def take(self, positions: Array | slice) -> Self:
        return replace(self, rows=self.rows[positions])

    def read(self) -> Array:
        return self.array.take(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"rows": Packed(self.rows)}


@dataclass(frozen=True)
class Samples:
    """Row `i` of `table` describes row `rows[i]` of `array`."""

    array: ChunkedArray
    rows: Array
    table: pd.DataFrame
    attrs: dict[str, Any]
    meshes: Meshes | None = field(default=None, kw_only=True)

    @classmethod
    def open(cls, stored: "Stored | Samples", kind: str) -> "Samples":
        if isinstance(stored, Samples):
            return stored
        return cls.selected(stored, open_store(stored, kind))

    @classmethod
    def selected(cls, stored: Stored, store: Store) -> "Samples":
        """The samples that a dataset has kept of its store, or all of them for a path."""
        if not isinstance(stored, xr.Dataset):
            return cls.of(store, store.small)
        if "sample" not in stored.dims:
            raise DistlbpError("Select samples with a list, as in `faces.isel(sample=[3])`.")
        if not is_selection(stored, store):
            raise DistlbpError(
                f"The dataset's `{store.bulk.location.name}` differs from {store.location}. This "
                "stage takes a selection of samples and new metadata, but not changed values. "
                "`ingest` and `run` take changed images."
            )
        return cls.of(store, stored)

    @classmethod
    def of(cls, store: Store, dataset: xr.Dataset) -> "Samples":
        table = from_coordinates(dataset, "sample")
        return cls(store.bulk, table.pop("row").to_numpy(), table, store.attrs)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def location(self) -> Location:
        return self.array.location.parent

    def shipped(self, columns: Iterable[str]) -> StoredTable:
        """The rows, and those of the columns that the table has, for tasks to share."""
        return StoredTable(self.table.filter(list(columns)), self.location, self.rows)

    def take(self, positions: Array) -> Self:
        """Select by position or by a boolean for each sample."""
        table = self.table.iloc[positions].reset_index(drop=True)
        meshes = self.meshes and self.meshes.take(positions)
        return replace(self, rows=self.rows[positions], table=table, meshes=meshes)

    def where(self, rule: str | None) -> Self:
        selected = self if rule is None else self.take(Rule.parse(rule).select(self.table))
        if not len(selected):
            matching = "" if rule is None else f" with {rule}"
            raise DistlbpError(f"{self.location} holds no usable sample{matching}.")
        return selected


def is_selection(dataset: xr.Dataset, store: Store) -> bool:
    """Workers read the store itself, so values changed in the dataset would be ignored."""
    name = store.bulk.location.name
    if name not in dataset or "row" not in dataset.coords or dataset["row"].dims != ("sample",):
        return False
    given, rows = xr.DataArray(dataset[name].variable), dataset["row"].to_numpy()
    return getattr(given.data, "name", None) == store.dask_name or (
        np.isin(rows, np.arange(len(store.bulk))).all().item()
        and given.equals(xr.DataArray(store.to_xarray()[name].variable[rows]))
    )
