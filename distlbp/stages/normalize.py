"""Normalise features that exist already, such as imported embeddings, by a cohort."""

from functools import partial
from typing import get_args

import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.kernels.normalized import Normalization, Normalized, with_statistics
from distlbp.locations import PathLike
from distlbp.methods.base import cohort_rows
from distlbp.runtime.tasks import task_name
from distlbp.stages.precision import suited
from distlbp.stores.building import building
from distlbp.stores.features import Features, feature_layout, with_comparator
from distlbp.stores.samples import Stored, sample_dataset


def normalize(
    features: "Stored | Features",
    cohort: "Stored | Features",
    normalized: PathLike,
    kind: Normalization = "adaptive-s",
) -> xr.Dataset:
    """Write features whose scores are normalised. A method does so with its `normalize`.

    Parameters
    ----------
    features : a features store
    cohort : features of the same model and of other people. The first image of each counts.
    normalized : where to write the store. Stores of one cohort and kind can be compared.
    kind : ``z``, ``t``, ``s`` or ``adaptive-s``
    """
    if kind not in get_args(Normalization):
        raise DistlbpError(f"Normalise by {', '.join(get_args(Normalization))}; got {kind!r}.")
    given, others = Features.open(features), Features.open(cohort).samples
    samples = given.samples
    if samples.attrs["model"] != others.attrs["model"] or isinstance(given.comparator, Normalized):
        raise DistlbpError("The features and the cohort must be of one model, and not normalised.")
    chosen = cohort_rows(others.table["subject"].to_numpy(), others.array.layout.row_bytes)
    members = others.array[others.rows[chosen]]
    # Chosen by the cohort alone, so that all stores of this cohort score alike.
    inner = suited(given.comparator, [others.array])
    extend = partial(with_statistics, cohort=members, inner=inner, kind=kind)
    example = extend(members[:1])
    model = fingerprint(samples.attrs["model"], kind, members, repr(inner))
    stamp = fingerprint(model, samples.attrs["fingerprint"], samples.rows)
    layout = feature_layout(len(samples), example.shape[1], example.dtype)
    with building(normalized, "features", stamp, layout) as build:
        lazy = samples.array.lazy_rows(samples.rows, build.writer.array.layout.chunks[0])
        chunks = lazy.chunks[0], example.shape[1]
        rows = lazy.map_blocks(extend, chunks=chunks, meta=example[:0], name=task_name("cohort"))
        build.fill_from("normalize", rows)
        small = sample_dataset(samples.table, method=samples.attrs["method"], model=model)
        return build.publish(with_comparator(small, Normalized.of(inner, kind))).to_xarray()
