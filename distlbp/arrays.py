"""The array type used in annotations, and what NumPy lacks. Docstrings give shapes and dtypes."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_INDICES_AT_ONCE = 2**15


def sorted_distinct(values: Array) -> Array:
    """As `numpy.unique`, which is many times slower for integers."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def is_among(texts: Collection[Any], others: Collection[Any]) -> Array:
    """As pandas' `isin`, which on a column of text takes microseconds for each of the others."""
    import pandas as pd

    return np.asarray(pd.Index(texts, dtype=object).isin(pd.Index(others, dtype=object)))


def index_dtype(count: int) -> type:
    """A narrow type for positions below `count`. Lists have millions of pairs, and few samples."""
    return np.int16 if count < 2**15 else np.int32


def index_runs(count: int) -> Iterator[slice]:
    """Cut indices into runs. NumPy widens them to 64 bits, which is far faster within the cache."""
    return (slice(start, start + _INDICES_AT_ONCE) for start in range(0, count, _INDICES_AT_ONCE))


def mark_positions(positions: Array, count: int) -> Array:
    """bool (count,): true at each of these positions."""
    is_marked = np.zeros(count, bool)
    for run in index_runs(len(positions)):
        is_marked[positions[run].astype(np.intp)] = True
    return is_marked


def take_narrow(values: Array, positions: Array) -> Array:
    """``values[positions]``, faster for millions of positions of a narrow type."""
    taken = np.empty(len(positions), values.dtype)
    for run in index_runs(len(positions)):
        taken[run] = values.take(positions[run])
    return taken


def renumbered(positions: Array) -> tuple[Array, Array]:
    """The distinct positions, and each one's place among them: `numpy.unique` in linear time."""
    is_used = mark_positions(positions, int(positions.max()) + 1)
    distinct = np.flatnonzero(is_used)
    places = (is_used.cumsum() - 1).astype(index_dtype(len(distinct)))
    return distinct, take_narrow(places, positions)
