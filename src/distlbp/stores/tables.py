"""Tables of samples, kept as the coordinates of a store."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError

#: xarray reads dates as 64-bit nanoseconds, both from 1970 and from the first of their array.
_FIRST_YEAR, _LAST_YEAR, _MOST_YEARS = 1678, 2261, 292


def as_coordinates(table: pd.DataFrame, dimension: str, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: (dimension, _storable(table[name])) for name in table.columns}


def from_coordinates(dataset: xr.Dataset, dimension: str, prefix: str = "") -> pd.DataFrame:
    """The coordinates along a dimension: `path` and `subject` first, the others by name."""
    columns = {
        str(name).removeprefix(prefix): _column(coordinate.to_numpy())
        for name, coordinate in dataset.coords.items()
        if coordinate.dims == (dimension,)
    }
    order = sorted(columns, key=lambda name: (name != "path", name != "subject", name))
    return pd.DataFrame({name: columns[name] for name in order})


def _storable(column: "pd.Series[Any]") -> Array:
    if column.dtype.kind == "M" and column.notna().any():
        _check_dates(column)
    # Zarr 3 has no stable fixed-width string type.
    is_text = column.dtype.kind not in "biufM"
    return column.to_numpy(object).astype(np.dtypes.StringDType()) if is_text else column.to_numpy()


def _check_dates(dates: "pd.Series[Any]") -> None:
    first, last = dates.min(), dates.max()
    if first.year < _FIRST_YEAR or last.year > _LAST_YEAR or last.year - first.year >= _MOST_YEARS:
        raise DistlbpError(
            f"The dates of {dates.name} run from {first.date()} to {last.date()}, but a store "
            f"holds at most {_MOST_YEARS} years between {_FIRST_YEAR} and {_LAST_YEAR}. "
            "Write a blank for an unknown date."
        )


def _column(values: Array) -> Any:
    if values.dtype.kind == "M":
        return values.astype("datetime64[us]")
    return values if values.dtype.kind in "biuf" else pd.array(values.astype(object), dtype="str")
