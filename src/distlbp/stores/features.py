"""Features stores carry their comparator, so that matching needs no model."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import xarray as xr

from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import InnerProduct
from distlbp.kernels.real_rows import RealRows
from distlbp.kernels.stump_sum import StumpSum
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.stores.chunks import Layout, even_chunk
from distlbp.stores.samples import Samples, Stored, open_store

COMPARATORS: dict[str, Any] = {
    "chi-square": ChiSquare,
    "inner-product": InnerProduct,
    "real-rows": RealRows,
    "stump-sum": StumpSum,
    "window-stump-sum": WindowStumpSum,
}
#: In the order in which `RealRows` numbers them.
METRICS = ("cosine", "euclidean", "inner-product")
_CHUNK_BYTES = 2**24
_MOST_CHUNK_ROWS = 1024


def feature_layout(rows: int, length: int, dtype: Any, most_rows: int = _MOST_CHUNK_ROWS) -> Layout:
    fitting = _CHUNK_BYTES // (length * np.dtype(dtype).itemsize)
    chunk = even_chunk(rows, max(1, min(most_rows, fitting, _MOST_CHUNK_ROWS)))
    return Layout(("sample", "element"), (rows, length), (chunk, length), str(np.dtype(dtype)))


def with_comparator(dataset: xr.Dataset, comparator: Any) -> xr.Dataset:
    kind = next(name for name, known in COMPARATORS.items() if type(comparator) is known)
    variables = {}
    for field in fields(comparator):
        name, value = f"comparator_{field.name}", np.asarray(getattr(comparator, field.name))
        variables[name] = ([f"{name}_index"] * value.ndim, value)
    return dataset.assign(variables).assign_attrs(comparator=kind)


def stored_comparator(dataset: xr.Dataset) -> Comparator:
    kind = COMPARATORS[dataset.attrs["comparator"]]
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
