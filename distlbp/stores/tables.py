"""Tables of samples, kept as the coordinates of a store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.stores import texts

#: xarray reads dates as 64-bit nanoseconds, both from 1970 and from the first of their array.
_FIRST_YEAR, _LAST_YEAR, _MOST_YEARS = 1678, 2261, 292
#: A float64 holds every integer below this.
_EXACT = 2**53


def as_coordinates(table: pd.DataFrame, dimension: str, prefix: str = "") -> dict[str, Any]:
    """For a store. What goes straight to a user passes through `texts.with_numpy_texts`."""
    columns = {prefix + name: _storable(table[name]) for name in table.columns}
    if dimension in columns and not isinstance(columns[dimension], np.ndarray):
        columns[dimension] = texts.as_numpy(columns[dimension])  # It becomes an index.
    return {name: (dimension, values) for name, values in columns.items()}


def from_coordinates(dataset: xr.Dataset, dimension: str, prefix: str = "") -> pd.DataFrame:
    """The coordinates along a dimension: `path` and `subject` first, the others by name."""
    columns = {
        str(name).removeprefix(prefix): _column(variable)
        for name, variable in dataset.coords.variables.items()
        if variable.dims == (dimension,)
    }
    order = sorted(columns, key=lambda name: (name != "path", name != "subject", name))
    return pd.DataFrame({name: columns[name] for name in order})


def joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Tables whose columns may differ. One that no type holds exactly becomes text."""
    starts = np.cumsum([0, *map(len, tables)])
    tables = [
        t.set_axis(start + np.arange(len(t))) for t, start in zip(tables, starts, strict=False)
    ]
    names = dict.fromkeys(name for table in tables for name in table)
    return pd.DataFrame(
        {name: _joined([t[name] for t in tables if name in t], starts[-1]) for name in names}
    )


def with_integers(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Integers beside blanks are stored as floats, since only those have NaN. This undoes that."""
    if column.dtype.kind == "f" and column.hasnans and _is_integer(column.dropna()).all():
        return column.dropna().astype(np.int64).astype(object).reindex(column.index)
    return column


def _joined(parts: list["pd.Series[Any]"], length: int) -> "pd.Series[Any]":
    if len(parts[0]) == length and parts[0].dtype in ("str", "int64") and not parts[0].hasnans:
        return parts[0]
    # A column that is blank throughout says nothing about its type.
    parts = [part for part in parts if (part.notna() & (part != "")).any()] or parts[:1]
    kinds = {part.dtype.kind for part in parts}
    is_complete = len({part.dtype for part in parts}) == 1 and sum(map(len, parts)) == length
    fit_floats = kinds <= set("iuf") and all(
        part.dtype.kind == "f" or _is_integer(part).all() for part in parts
    )
    if kinds == {"M"} or fit_floats or (is_complete and kinds <= set("biu")):
        numbers: pd.Series[Any] = pd.concat(parts)
        return numbers.reindex(range(length))
    return pd.concat(map(_text, parts)).reindex(range(length)).fillna("")


def _is_integer(numbers: "pd.Series[Any]") -> "pd.Series[bool]":
    floats = numbers.astype(float)
    return (floats.abs() < _EXACT) & (floats == floats.round())


def _text(column: "pd.Series[Any]") -> "pd.Series[str]":
    """Each value as a manifest spells it, whatever else its column holds."""
    kind = column.dtype.kind
    if kind == "M":
        return column.map(str, na_action="ignore").astype(str).str.removesuffix(" 00:00:00")
    text = column.astype(str)
    return text.str.lower() if kind == "b" else text.str.removesuffix(".0") if kind == "f" else text


def _storable(column: "pd.Series[Any]") -> Any:
    if column.dtype.kind == "M" and column.notna().any():
        _check_dates(column)
    # Zarr 3 has no stable fixed-width string type.
    if column.dtype.kind in "biufM":
        return column.to_numpy()
    is_text = column.dtype == "str" and not column.hasnans
    return texts.held(texts.in_one_piece(column.array if is_text else texts.as_numpy(column.array)))


def _check_dates(dates: "pd.Series[Any]") -> None:
    first, last = dates.min(), dates.max()
    if first.year < _FIRST_YEAR or last.year > _LAST_YEAR or last.year - first.year >= _MOST_YEARS:
        raise DistlbpError(
            f"The dates of {dates.name} run from {first.date()} to {last.date()}, but a store "
            f"holds at most {_MOST_YEARS} years between {_FIRST_YEAR} and {_LAST_YEAR}. "
            "Write a blank for an unknown date."
        )


def _column(variable: xr.Variable) -> Any:
    if texts.is_held(variable) or variable.dtype.kind == "T":
        return pd.array(texts.in_one_piece(variable.compute().data), dtype="str")
    if (values := variable.to_numpy()).dtype.kind == "M":
        return values.astype("datetime64[us]")
    return values if values.dtype.kind in "biuf" else pd.array(values.astype(object), dtype="str")
