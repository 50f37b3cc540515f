"""Features stores carry their comparator, so that matching needs no model."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import InnerProduct
from distlbp.kernels.real_rows import RealRows
from distlbp.kernels.stump_sum import StumpSum
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.plugins import Registry, revision_of
from distlbp.stores.chunks import Layout, even_chunk
from distlbp.stores.samples import Samples, Stored, open_store

COMPARATORS: Registry[Comparator] = Registry(
    "comparator", ChiSquare, InnerProduct, RealRows, StumpSum, WindowStumpSum
)
#: In the order in which `RealRows` numbers them.
METRICS = ("cosine", "euclidean", "inner-product")
_CHUNK_BYTES = 2**24
_MOST_CHUNK_ROWS = 1024


def feature_layout(rows: int, length: int, dtype: Any, most_rows: int = _MOST_CHUNK_ROWS) -> Layout:
    fitting = _CHUNK_BYTES // (length * np.dtype(dtype).itemsize)
    chunk = even_chunk(rows, max(1, min(most_rows, fitting, _MOST_CHUNK_ROWS)))
    return Layout(("sample", "element"), (rows, length), (chunk, length), str(np.dtype(dtype)))


def with_comparator(dataset: xr.Dataset, comparator: Any) -> xr.Dataset:
    variables, attrs = {}, {"comparator": comparator.name}
    for field in fields(comparator):
        name, value = f"comparator_{field.name}", np.asarray(getattr(comparator, field.name))
        variables[name] = ([f"{name}_index"] * value.ndim, value)
    if (revision := revision_of(type(comparator))) != 1:
        attrs["comparator_revision"] = revision
    return dataset.assign(variables).assign_attrs(attrs)


def stored_comparator(dataset: xr.Dataset) -> Comparator:
    kind: Any = COMPARATORS[dataset.attrs["comparator"]]
    if dataset.attrs.get("comparator_revision", 1) != revision_of(kind):
        raise DistlbpError(
            f"The comparator {kind.name} has changed since these features were made. "
            "Go back to that version, or train and encode again."
        )
    values = [dataset[f"comparator_{field.name}"].to_numpy() for field in fields(kind)]
    comparator: Comparator = kind(*(value if value.ndim else value.item() for value in values))
    return comparator


@dataclass(frozen=True)
class Features:
    samples: Samples
    comparator: Comparator

    @classmethod
    def open(cls, stored: "Stored | Features") -> "Features":
        if isinstance(stored, Features):
            return stored
        store = open_store(stored, "features")
        return cls(Samples.selected(stored, store), stored_comparator(store.small))

    def take(self, positions: Any) -> "Features":
        return Features(self.samples.take(positions), self.comparator)
