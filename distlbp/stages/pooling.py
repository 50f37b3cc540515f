"""One row for each template, so that scoring two templates costs no more than two images."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct, cosine
from distlbp.kernels.real_rows import COSINE, EUCLIDEAN, INNER_PRODUCT, RealRows, directions
from distlbp.kernels.weighted_sums import weighted_sums
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.templates import Templates
from distlbp.stores.chunks import ChunkedArray, Index
from distlbp.stores.features import Features, feature_layout
from distlbp.stores.samples import Samples

Pooling = Literal["scores", "features"]

#: Of more pooled rows than this, each tile pools its own again.
_MOST_HELD_BYTES = 2**28
_BLOCK_VALUES = 2**20
_PRODUCTS = RealRows(INNER_PRODUCT)


def has_pooled_rows(comparator: Comparator, pooling: str) -> bool:
    """Whether one row can stand for a template. The mean of products is the product of means."""
    if pooling not in get_args(Pooling):
        raise DistlbpError(f"`pooling` is scores or features; got {pooling!r}.")
    if isinstance(comparator, RealRows):
        return pooling == "features" or comparator.metric != EUCLIDEAN
    return isinstance(comparator, InnerProduct)


def cannot_pool(name: str) -> DistlbpError:
    return DistlbpError(
        f"The features of {name} cannot be averaged: stumps, chi-square, a plug-in's comparator "
        "and normalised scores hold for single images only. Give `pooling` as scores, or use "
        "the scoring cosine, lpp or joint-bayes with normalize=none."
    )


def pooled(features: Features, templates: Templates, pooling: str) -> Features:
    """The templates as samples of one row each, for a comparator that `has_pooled_rows`."""
    samples, given = features.samples, features.comparator
    stored, by_features = samples.array, pooling == "features"
    length, comparator = stored.shape[1], given
    if isinstance(given, InnerProduct):
        is_cosine = by_features and given == cosine(length - OFFSET_COLUMNS)
        comparator = RealRows(COSINE) if is_cosine else _WithOffsets()
        length -= OFFSET_COLUMNS - (not is_cosine)
    elif not by_features:
        comparator = _PRODUCTS
    dtype = np.float32 if by_features and stored.layout.dtype == "float32" else np.float64
    layout = feature_layout(len(templates), length, dtype, most_rows=2048)
    sizes = np.diff(templates.starts)
    shares = _shares(samples.table, templates) if by_features else np.repeat(1 / sizes, sizes)
    in_store = Templates(samples.rows[templates.members], templates.starts)
    array: ChunkedArray = _Pooled(
        stored.location, layout, stored, in_store, shares, given, by_features
    )
    is_held = len(templates) * layout.row_bytes <= _MOST_HELD_BYTES
    stage = f"pool {samples.attrs['method']}"
    digests, parts = zip(*map_tasks(stage, _pool, layout.row_chunks(), array, is_held), strict=True)
    stamp = fingerprint(digests, repr(comparator))
    # Arrays are told apart by their locations.
    array = replace(array, location=samples.location / f"pooled-{stamp}")
    if is_held:
        array = HeldRows(array.location, layout, np.concatenate(parts))
    table, attrs = templates.sample_table(samples.table), samples.attrs | {"fingerprint": stamp}
    return Features(Samples(array, np.arange(len(table)), table, attrs), comparator)


def _shares(table: pd.DataFrame, templates: Templates) -> Array:
    """As IJB defines it: weighted rows are averaged within each media, and the media added."""
    owners = templates.owners
    shares = table["weight"].to_numpy(float) if "weight" in table else np.ones(len(table))
    if "media" in table:
        media, names = pd.factorize(table["media"].mask(table["media"] == ""))
        groups = pd.factorize(owners * (len(names) + 1) + media + 1)[0]
        shares = shares / np.where(media < 0, 1, np.bincount(groups)[groups])
    totals = np.bincount(owners, shares)[owners]
    if (is_faulty := ~(np.isfinite(totals) & (totals > 0) & (shares >= 0))).any():
        raise DistlbpError(
            "A template needs weights of 0 or more, and one above 0. Mend those of "
            f"{some_of(table['path'][is_faulty])}."
        )
    return np.asarray(shares / totals)[templates.members]


def _pool(index: Index, array: ChunkedArray, is_held: bool) -> tuple[str, Array | None]:
    rows = array.read(index)
    return fingerprint(rows), rows if is_held else None


@dataclass(frozen=True, eq=False)
class HeldRows(ChunkedArray):
    values: Array

    def take(self, rows: Array) -> Array:
        return np.asarray(self.values[rows])


@dataclass(frozen=True, eq=False)
class _Pooled(ChunkedArray):
    stored: ChunkedArray
    templates: Templates
    shares: Array
    comparator: Comparator
    by_features: bool

    def read(self, index: Index) -> Array:
        region = self.layout.region(index)[0]
        starts = self.templates.starts[region.start : region.stop + 1]
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        rows, shares = (a[starts[0] : starts[-1]] for a in (self.templates.members, self.shares))
        sums = np.zeros((len(starts) - 1, self.shape[1]))
        order, step = np.argsort(rows, kind="stable"), max(1, _BLOCK_VALUES // self.shape[1])
        for block in np.split(order, range(step, len(order), step)):
            present, places = np.unique(owners[block], return_inverse=True)
            terms = self._terms(self.stored.take(rows[block]))
            sums[present] += weighted_sums(terms, shares[block], places)
        return sums.astype(self.layout.dtype)

    def _terms(self, rows: Array) -> Array:
        comparator = self.comparator
        if isinstance(comparator, InnerProduct):
            offsets = np.ascontiguousarray(rows[:, -OFFSET_COLUMNS:]).view("<i4") / comparator.gain
            terms = np.hstack([rows[:, :-OFFSET_COLUMNS], offsets]) / comparator.gain
            return np.asarray(terms[:, : self.shape[1]])
        is_cosine = isinstance(comparator, RealRows) and comparator.metric == COSINE
        return directions(rows) if is_cosine and not self.by_features else rows


@dataclass(frozen=True)
class _WithOffsets(Comparator):
    """`InnerProduct` over means of its rows, which are floats and end in their offset."""

    name = "pooled-inner-product"

    def compare(self, queries: Array, prepared: Any) -> Array:
        offsets: Array = (queries[:, -1:] + prepared[:, -1]).astype(np.float32)
        return _PRODUCTS.compare(queries[:, :-1], prepared[:, :-1]) + offsets

    def pairs(self, queries: Array, targets: Array) -> Array:
        offsets: Array = (queries[:, -1] + targets[:, -1]).astype(np.float32)
        return _PRODUCTS.pairs(queries[:, :-1], targets[:, :-1]) + offsets
