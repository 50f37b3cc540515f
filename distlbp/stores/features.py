"""Features stores carry their comparator, so that matching needs no model."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import digests, fingerprint
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.fused import Fused
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct
from distlbp.kernels.normalized import Normalized
from distlbp.kernels.real_rows import (
    COSINE,
    EUCLIDEAN,
    LONGEST_INTEGER_ROW,
    RealRows,
    RoundedRows,
    directions,
)
from distlbp.kernels.stump_sum import StumpSum
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.plugins import Registry, revision_of
from distlbp.stores.chunks import ChunkedArray, Index, Layout, even_chunk
from distlbp.stores.samples import Samples, Stored, open_store
from distlbp.stores.store import Store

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

    @classmethod
    def of(cls, store: Store) -> "Features":
        return cls(Samples.of(store, store.small), stored_comparator(store.small))

    def take(self, positions: Any) -> "Features":
        return Features(self.samples.take(positions), self.comparator)


def in_form_of(features: Features, other: Features) -> Features:
    """`features` with rows like the other's, if they are two revisions of imports of one name.

    Revision 1 stored integers, and today's stores floats.
    """
    reals, integers = sorted((features, other), key=lambda f: type(f.comparator) is InnerProduct)
    real, integer = reals.comparator, integers.comparator
    if not (isinstance(real, RealRows) and isinstance(integer, InnerProduct)):
        return features
    attrs, length = reals.samples.attrs, reals.samples.array.layout.shape[1]
    origin = attrs.get("origin", attrs["method"])
    model = fingerprint(1, origin, length, METRICS[real.metric], integer.gain)
    if model != integers.samples.attrs["model"]:
        return features
    samples, stored = features.samples, features.samples.array
    width, dtype = (length + OFFSET_COLUMNS, "int16") if features is reals else (length, "float64")
    shape, chunks = ((rows, width) for rows, _ in (stored.layout.shape, stored.layout.chunks))
    layout = replace(stored.layout, shape=shape, chunks=chunks, dtype=dtype)
    array = _Converted(stored.location, layout, stored, real.metric, integer.gain)
    attrs = samples.attrs | {"model": other.samples.attrs["model"]}
    return Features(replace(samples, array=array, attrs=attrs), other.comparator)


@dataclass(frozen=True)
class _Converted(ChunkedArray):
    stored: ChunkedArray
    metric: int
    gain: float

    def read(self, index: Index) -> Array:
        rows = self.stored.read(index)
        if rows.dtype == np.int16:
            return rows[:, :-OFFSET_COLUMNS] / self.gain
        scaled = (directions(rows) if self.metric == COSINE else rows.astype(float)) * self.gain
        with np.errstate(over="ignore"):
            squares = np.square(scaled).sum(axis=1, keepdims=True)
        if squares.max() > LONGEST_INTEGER_ROW**2:
            raise DistlbpError(
                f"{self.location.parent} has rows longer than {LONGEST_INTEGER_ROW / self.gain:g}, "
                "the most that this gallery's integers hold. Import the gallery's embeddings "
                "again, and enrol them into a new gallery."
            )
        offsets = np.rint(-squares / 2 * (self.metric == EUCLIDEAN)).astype("<i4")
        return np.hstack([np.rint(scaled).astype(np.int16), offsets.view("<i2")])
