"""Templates: samples that consist of several images, and pooling their features into one row."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array, index_dtype, mark_positions, take_narrow
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct, cosine
from distlbp.kernels.real_rows import COSINE, EUCLIDEAN, INNER_PRODUCT, RealRows, directions
from distlbp.kernels.reductions import weighted_sums
from distlbp.runtime.tasks import consume_blocks, one_per_block, shared_value, task_name
from distlbp.stores.features import (
    PooledInnerProduct,
    feature_layout,
    stored_comparator,
    with_comparator,
)
from distlbp.stores.rows import Origin, RowReader, lazy_variable, load_rows, origin_of
from distlbp.stores.samples import failed_attrs, sample_dataset, table_of
from distlbp.variables import SEEN_COLUMNS

#: Two templates score the mean of their images' scores, or as the means of their features do.
Pooling = Literal["scores", "features"]

#: Joins the paths of a template's images.
PATH_JOINER = " + "
#: Pooled rows up to this size are kept in memory. Larger ones are pooled again for each pass.
_MOST_LOADED_BYTES = 2**28
_VALUES_AT_ONCE = 2**20
_TEMPLATES_PER_BLOCK = 2048


@dataclass(frozen=True)
class Templates:
    """Which images form each sample: sample `i` has ``members[starts[i]:starts[i + 1]]``."""

    members: Array
    starts: Array

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Templates":
        """Images with one split, subject and template are one sample; a blank is one image.

        Samples are in the order of their first images.
        """
        if "template" not in table:
            return cls.of_single_images(len(table))
        keys = table[[name for name in ("split", "subject", "template") if name in table]]
        keys = keys.assign(alone=np.where(table["template"] == "", np.arange(len(table)), -1))
        samples = keys.groupby(list(keys.columns), sort=False, dropna=False).ngroup().to_numpy()
        return cls(np.argsort(samples, kind="stable"), np.r_[0, np.bincount(samples).cumsum()])

    @classmethod
    def of_single_images(cls, count: int) -> "Templates":
        return cls(np.arange(count), np.arange(count + 1))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def are_single_images(self) -> bool:
        return len(self) == len(self.members)

    @property
    def sizes(self) -> Array:
        """The number of images in each sample."""
        return np.diff(self.starts)

    @property
    def member_samples(self) -> Array:
        """The sample that each entry of `members` belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def owners(self) -> Array:
        """The sample of each image, if the members are all rows of a table."""
        owners = np.empty(len(self.members), np.int64)
        owners[self.members] = self.member_samples
        return owners

    def take(self, samples: Array) -> "Templates":
        sizes = self.starts[samples + 1] - self.starts[samples]
        starts = np.r_[0, sizes.cumsum()]
        places = np.arange(starts[-1]) + np.repeat(self.starts[samples] - starts[:-1], sizes)
        return Templates(self.members[places], starts)

    def split(self, length: int) -> list["Templates"]:
        """Runs of so many samples. Each numbers its members from 0, in the order of `members`."""
        runs = []
        for first in range(0, len(self), length):
            starts = self.starts[first : first + length + 1]
            runs.append(Templates(np.arange(starts[-1] - starts[0]), starts - starts[0]))
        return runs

    def containing(self, rows: Array) -> tuple[Array, Array]:
        """All images of the samples that hold these rows, and each row's place among those."""
        is_kept = np.bincount(self.owners, mark_positions(rows, len(self.members))) > 0
        places = (is_kept.cumsum() - 1).astype(index_dtype(int(is_kept.sum())))
        return np.flatnonzero(is_kept[self.owners]), take_narrow(places[self.owners], rows)

    def sample_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """One row for each sample. Metadata on which its images disagree is left blank."""
        if self.are_single_images:
            return table
        merged = {name: self._merge_column(column) for name, column in table.items()}
        return pd.DataFrame(merged)

    def _merge_column(self, column: "pd.Series[Any]") -> "pd.Series[Any]":
        starts = self.starts[:-1]
        if column.name in ("path", "digest", "original"):
            joiner = PATH_JOINER if column.name == "path" else " "
            texts = column.iloc[self.members].tolist()
            joined = [joiner.join(texts[a:b]) for a, b in pairwise(self.starts.tolist())]
            return pd.Series(joined, dtype="str")
        if column.name in SEEN_COLUMNS:  # One image that training met spoils the whole template.
            return pd.Series(np.logical_or.reduceat(column.to_numpy()[self.members], starts))

        codes = pd.factorize(column)[0][self.members]
        is_mixed = np.minimum.reduceat(codes, starts) < np.maximum.reduceat(codes, starts)
        first = column.iloc[self.members[starts]].reset_index(drop=True)
        if first.dtype.kind == "b" and is_mixed.any():
            first = first.astype(float)  # Rules read booleans as 0 and 1, and NaN as blank.
        return first.mask(is_mixed) if first.dtype.kind in "biufM" else first.mask(is_mixed, "")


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


def pool_templates(features: xr.Dataset, templates: Templates, pooling: str) -> xr.Dataset:
    """Features with one row for each template, so that two templates score as fast as two images.

    The features' comparator must be one that `has_pooled_rows`.
    """
    import dask.array as da

    table = table_of(features)
    origin = origin_of(features["feature"]).select(templates.members)
    pooler = _Pooler(stored_comparator(features), pooling == "features", origin.reader)
    comparator, length = pooler.result_form(origin.layout.shape[1])
    keeps_float32 = pooler.by_features and origin.layout.dtype == "float32"
    dtype = np.float32 if keeps_float32 else np.float64
    layout = feature_layout(len(templates), length, dtype, _TEMPLATES_PER_BLOCK)
    if pooler.by_features:
        shares = _image_shares(table, templates)
    else:
        shares = np.repeat(1 / templates.sizes, templates.sizes)

    runs = templates.split(layout.chunks[0])
    images = tuple(len(run.members) for run in runs)
    cuts = np.cumsum(images)[:-1]
    work = list(zip(runs, np.split(shares, cuts), np.split(origin.rows, cuts), strict=True))
    stage = f"pool {features.attrs['method']}"
    lazy = da.blockwise(
        _Pooler.pool,
        "te",
        *(shared_value(stage, pooler), None),
        *(one_per_block("templates", work), "t"),
        *(origin.row_groups(images), "ti"),
        *(length, None),
        *(layout.dtype, None),
        new_axes={"e": length},
        adjust_chunks={"t": tuple(map(len, runs))},
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0, 0), dtype),
        name=task_name(stage),
    )

    fits_memory = len(templates) * layout.row_bytes <= _MOST_LOADED_BYTES
    inspect = _fingerprint_and_rows if fits_memory else _fingerprint_alone
    digests, blocks = zip(*consume_blocks(stage, lazy, inspect, layout.row_chunks()), strict=True)
    base = np.concatenate(blocks) if fits_memory else lazy
    pooled = Origin(base, layout, np.arange(len(templates)), fingerprint(digests, repr(comparator)))
    dataset = sample_dataset(
        templates.sample_table(table),
        kind="features",
        method=features.attrs["method"],
        model=features.attrs["model"],
        **failed_attrs(features, length=len(templates)),
    )
    return with_comparator(dataset, comparator).assign(feature=lazy_variable(pooled))


def _fingerprint_and_rows(_: Any, rows: Array) -> tuple[str, Array]:
    return fingerprint(rows), rows


def _fingerprint_alone(_: Any, rows: Array) -> tuple[str, None]:
    return fingerprint(rows), None


def _image_shares(table: pd.DataFrame, templates: Templates) -> Array:
    """Each member's share in its template's mean.

    As IJB defines it: weighted rows are averaged within each media, and the media are added.
    """
    owners = templates.owners
    shares = table["weight"].to_numpy(float) if "weight" in table else np.ones(len(table))
    if "media" in table:
        media, names = pd.factorize(table["media"].mask(table["media"] == ""))
        groups = pd.factorize(owners * (len(names) + 1) + media + 1)[0]
        shares = shares / np.where(media < 0, 1, np.bincount(groups)[groups])
    totals = np.bincount(owners, shares)[owners]
    is_faulty = ~(np.isfinite(totals) & (totals > 0) & (shares >= 0))
    if is_faulty.any():
        raise DistlbpError(
            "A template needs weights of 0 or more, and one above 0. Mend those of "
            f"{some_of(table['path'][is_faulty])}."
        )
    return np.asarray(shares / totals)[templates.members]


@dataclass(frozen=True)
class _Pooler:
    """What a task needs to average the rows of templates. `comparator` is that of the images."""

    comparator: Comparator
    by_features: bool
    reader: RowReader | None

    def result_form(self, length: int) -> tuple[Comparator, int]:
        """The comparator of the pooled rows, and their length, given that of an image's row."""
        if not isinstance(self.comparator, InnerProduct):
            return (self.comparator if self.by_features else RealRows(INNER_PRODUCT)), length
        length -= OFFSET_COLUMNS
        if self.by_features and self.comparator == cosine(length):
            return RealRows(COSINE), length
        return PooledInnerProduct(), length + 1

    def pool(self, work: Array, group: Array, length: int, dtype: str) -> Array:
        """The weighted means for one run of templates, whose images are the rows of `group`."""
        templates, shares, stored_rows = work.item()
        owners = templates.member_samples
        sums = np.zeros((len(templates), length))
        order = np.argsort(stored_rows, kind="stable")  # Each stored chunk is then read once.
        step = max(1, _VALUES_AT_ONCE // length)
        for start in range(0, len(order), step):
            part = order[start : start + step]
            present, places = np.unique(owners[part], return_inverse=True)
            terms = self._terms(load_rows(group, self.reader, part))[:, :length]
            sums[present] += weighted_sums(terms, shares[part], places)
        return sums.astype(dtype)

    def _terms(self, rows: Array) -> Array:
        """The images' rows as floats whose mean stands for the template."""
        comparator = self.comparator
        if isinstance(comparator, InnerProduct):
            offsets = np.ascontiguousarray(rows[:, -OFFSET_COLUMNS:]).view("<i4") / comparator.gain
            return np.asarray(np.hstack([rows[:, :-OFFSET_COLUMNS], offsets]) / comparator.gain)
        is_cosine = isinstance(comparator, RealRows) and comparator.metric == COSINE
        return directions(rows) if is_cosine and not self.by_features else rows
