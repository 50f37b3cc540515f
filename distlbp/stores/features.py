"""Features stores carry their comparator, so that matching needs no model."""

from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import digests
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.fused import Fused
from distlbp.kernels.inner_product import InnerProduct
from distlbp.kernels.normalized import Normalized
from distlbp.kernels.real_rows import (
    RealRows,
    RoundedRows,
)
from distlbp.kernels.stump_sum import StumpSum
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.plugins import Registry, revision_of
from distlbp.stores.chunks import Layout, even_chunk

COMPARATORS: Registry[Comparator] = Registry(
    "comparator",
    ChiSquare,
    Fused,
    InnerProduct,
    Normalized,
    RealRows,
    RoundedRows,
    StumpSum,
    WindowStumpSum,
)
#: In the order in which `RealRows` numbers them.
METRICS = ("cosine", "euclidean", "inner-product")
_CHUNK_BYTES = 2**24
MOST_CHUNK_ROWS = 1024


def feature_layout(
    rows: int, length: int, dtype: Any, most_rows: int = MOST_CHUNK_ROWS, multiple: int = 1
) -> Layout:
    """Chunks of whole rows. If there are several, their length is rounded up to a `multiple`."""
    fitting = _CHUNK_BYTES // (length * np.dtype(dtype).itemsize)
    chunk = even_chunk(rows, max(1, min(most_rows, fitting)))
    if multiple < chunk < rows:
        chunk += -chunk % multiple
    return Layout(("sample", "element"), (rows, length), (chunk, length), str(np.dtype(dtype)))


def row_digests(rows: Array) -> list[str]:
    """Of the rows as float64, so that widening one changes nothing."""
    wide = np.ascontiguousarray(rows, np.float64)
    return digests(wide.view(f"V{wide.shape[1] * wide.itemsize}").ravel().tolist())


def with_comparator(dataset: xr.Dataset, comparator: Any, key: str = "comparator") -> xr.Dataset:
    """Its name as the attribute `key`, and its fields as variables, or as comparators in turn."""
    dataset = dataset.assign_attrs({key: comparator.name})
    if (revision := revision_of(type(comparator))) != 1:
        dataset.attrs[f"{key}_revision"] = revision
    for field in fields(comparator):
        name, value = f"{key}_{field.name}", getattr(comparator, field.name)
        if isinstance(value, Comparator):
            dataset = with_comparator(dataset, value, name)
        else:
            dataset[name] = ([f"{name}_index"] * np.ndim(value), value)
    return dataset


def stored_comparator(dataset: xr.Dataset, key: str = "comparator") -> Comparator:
    kind: Any = COMPARATORS[dataset.attrs[key]]
    if dataset.attrs.get(f"{key}_revision", 1) != revision_of(kind):
        raise DistlbpError(
            f"The comparator {kind.name} has changed since these features were made. "
            "Go back to that version, or train and encode again."
        )

    def value(name: str) -> Any:
        if name in dataset.attrs:
            return stored_comparator(dataset, name)
        return dataset[name].to_numpy() if dataset[name].ndim else dataset[name].item()

    comparator: Comparator = kind(*(value(f"{key}_{field.name}") for field in fields(kind)))
    return comparator
