"""What is particular to features: their chunks, and the comparator that they carry.

With its comparator in the Dataset, a set of features can be matched without its model.
"""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import digests, fingerprint
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.comparator import Comparator, Fused, Normalized
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct
from distlbp.kernels.real_rows import (
    COSINE,
    EUCLIDEAN,
    INNER_PRODUCT,
    LONGEST_INTEGER_ROW,
    RealRows,
    RoundedRows,
    directions,
)
from distlbp.kernels.stump_sum import StumpSum
from distlbp.kernels.window_stumps import WindowStumpSum
from distlbp.plugins import Registry, accepts_revision, revision_of
from distlbp.runtime.tasks import map_rows
from distlbp.stores.chunks import Layout, even_chunk
from distlbp.stores.rows import base_fingerprint, lazy_variable, origin_of, values_fingerprint
from distlbp.stores.samples import describe, with_array
from distlbp.variables import METRICS as METRICS

#: An attribute that marks a user's array: its rows are scored as they are, each as one sample.
FULL_PRECISION = "full_precision"
MOST_CHUNK_ROWS = 1024
_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class PooledInnerProduct(Comparator):
    """`InnerProduct` for the means of its rows, which are floats and end in their offset."""

    name = "pooled-inner-product"

    def compare(self, queries: Array, prepared: Any) -> Array:
        offsets: Array = (queries[:, -1:] + prepared[:, -1]).astype(np.float32)
        return RealRows(INNER_PRODUCT).compare(queries[:, :-1], prepared[:, :-1]) + offsets

    def pairs(self, queries: Array, targets: Array) -> Array:
        offsets: Array = (queries[:, -1] + targets[:, -1]).astype(np.float32)
        return RealRows(INNER_PRODUCT).pairs(queries[:, :-1], targets[:, :-1]) + offsets


COMPARATORS: Registry[Comparator] = Registry(
    "comparator",
    ChiSquare,
    Fused,
    InnerProduct,
    Normalized,
    PooledInnerProduct,
    RealRows,
    RoundedRows,
    StumpSum,
    WindowStumpSum,
)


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
    """Add a comparator: its name as the attribute `key`, and its fields as variables.

    A field that is itself a comparator is added in the same way, under a longer key.
    """
    dataset = dataset.assign_attrs({key: comparator.name})
    revision = revision_of(type(comparator))
    if revision != 1:
        dataset.attrs[f"{key}_revision"] = revision
    for field in fields(comparator):
        name = f"{key}_{field.name}"
        value = getattr(comparator, field.name)
        if isinstance(value, Comparator):
            dataset = with_comparator(dataset, value, name)
        else:
            dataset[name] = ([f"{name}_index"] * np.ndim(value), value)
    return dataset


def stored_comparator(dataset: xr.Dataset, key: str = "comparator") -> Comparator:
    """The comparator that `with_comparator` added."""
    kind: Any = COMPARATORS[dataset.attrs[key]]
    if not accepts_revision(kind, dataset.attrs.get(f"{key}_revision", 1)):
        raise DistlbpError(
            f"The comparator {kind.name} has changed since these features were made. "
            "Go back to that version, or train and encode again."
        )

    values: dict[str, Any] = {}
    for field in fields(kind):
        name = f"{key}_{field.name}"
        if name in dataset.attrs:
            values[field.name] = stored_comparator(dataset, name)
        elif name in dataset.variables:
            array = dataset.variables[name].to_numpy()
            values[field.name] = array if array.ndim else array.item()
    comparator: Comparator = kind(**values)
    return comparator


def with_fingerprint(features: xr.Dataset) -> xr.Dataset:
    """The features with a known fingerprint. Those that a user made or changed are read for it."""
    origin = origin_of(features["feature"])
    if origin.fingerprint is not None:
        return features
    identity = fingerprint(features.attrs["model"], base_fingerprint(origin))
    return features.assign(feature=lazy_variable(replace(origin, fingerprint=identity)))


def in_form_of(features: xr.Dataset, other: xr.Dataset) -> xr.Dataset:
    """Imported `features` with rows like the other's, if both were imported under one name.

    The first revision of the import stored 16-bit integers, and the second stores floats. Any
    other features are returned as they are.
    """
    if features.attrs["model"] == other.attrs["model"]:
        return features
    own_comparator = stored_comparator(features)
    wants_floats = isinstance(own_comparator, InnerProduct)
    floats, integers = (other, features) if wants_floats else (features, other)
    real = stored_comparator(floats)
    integer = stored_comparator(integers)
    if not (isinstance(real, RealRows) and isinstance(integer, InnerProduct)):
        return features
    length = floats["feature"].shape[1]
    name = floats.attrs.get("origin", floats.attrs["method"])
    if fingerprint(1, name, length, METRICS[real.metric], integer.gain) != integers.attrs["model"]:
        return features

    if wants_floats:
        convert = partial(_integers_to_floats, gain=integer.gain)
        example = np.empty((0, length))
    else:
        source = describe(features)
        convert = partial(_floats_to_integers, gain=integer.gain, metric=real.metric, source=source)
        example = np.empty((0, length + OFFSET_COLUMNS), np.int16)
    rows = map_rows("convert", convert, example, origin_of(features["feature"]).lazy())
    converted = features.drop_vars(list(features.data_vars)).assign_attrs(
        model=other.attrs["model"]
    )
    converted = with_comparator(converted, real if wants_floats else integer)
    identity = fingerprint(other.attrs["model"], values_fingerprint(features["feature"]))
    return with_array(converted, "feature", ("sample", "element"), rows, identity)


def _integers_to_floats(rows: Array, gain: float) -> Array:
    return rows[:, :-OFFSET_COLUMNS] / gain


def _floats_to_integers(rows: Array, gain: float, metric: int, source: str) -> Array:
    scaled = (directions(rows) if metric == COSINE else rows.astype(float)) * gain
    with np.errstate(over="ignore"):
        squares = np.square(scaled).sum(axis=1, keepdims=True)
    if squares.max() > LONGEST_INTEGER_ROW**2:
        raise DistlbpError(
            f"There are rows longer than {LONGEST_INTEGER_ROW / gain:g} in {source}, the most that "
            "this gallery's integers hold. Import the gallery's embeddings again, and enrol them "
            "into a new gallery."
        )
    offsets = -squares / 2 if metric == EUCLIDEAN else np.zeros_like(squares)
    packed_offsets = np.rint(offsets).astype("<i4").view("<i2")
    return np.hstack([np.rint(scaled).astype(np.int16), packed_offsets])
