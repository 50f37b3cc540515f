"""Imports of revision 1, whose rows are integers, beside today's, whose rows are floats."""

from dataclasses import dataclass, replace

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct
from distlbp.kernels.real_rows import COSINE, EUCLIDEAN, LONGEST_INTEGER_ROW, RealRows, directions
from distlbp.stores.chunks import ChunkedArray, Index
from distlbp.stores.features import METRICS, Features


def in_form_of(features: Features, other: Features) -> Features:
    """`features` with rows like the other's, if they are two revisions of imports of one name."""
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
