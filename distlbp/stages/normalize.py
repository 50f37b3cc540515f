"""Normalise the scores of features that exist already, such as embeddings, by a cohort."""

from functools import partial
from typing import get_args

import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.kernels.comparator import Normalization, Normalized, with_statistics
from distlbp.locations import PathLike
from distlbp.methods.base import cohort_rows
from distlbp.plugins import source_fingerprints
from distlbp.runtime.tasks import map_rows
from distlbp.stages.embeddings import as_features
from distlbp.stages.precision import choose_precision
from distlbp.stores.features import (
    feature_layout,
    stored_comparator,
    with_comparator,
    with_fingerprint,
)
from distlbp.stores.rows import origin_of
from distlbp.stores.samples import (
    PathOrDataset,
    failed_attrs,
    for_user,
    read_rows,
    sample_dataset,
    table_of,
    with_array,
)
from distlbp.stores.write import write_store


def normalize(
    features: PathOrDataset,
    cohort: PathOrDataset,
    normalized: PathLike | None = None,
    kind: Normalization = "adaptive-s",
) -> xr.Dataset:
    """Give features whose scores are normalised. A method does so with its `normalize`.

    Parameters
    ----------
    features : features, lazy or stored
    cohort : features of the same model and of other people. The first image of each counts.
    normalized : where to write the store. Without it the result is lazy. Features of one cohort
        and kind can be compared.
    kind : ``z``, ``t``, ``s`` or ``adaptive-s``
    """
    if kind not in get_args(Normalization):
        raise DistlbpError(f"Normalise by {', '.join(get_args(Normalization))}; got {kind!r}.")
    return for_user(
        normalize_features(as_features(features), as_features(cohort), kind, normalized)
    )


def normalize_features(
    features: xr.Dataset, cohort: xr.Dataset, kind: Normalization, path: PathLike | None = None
) -> xr.Dataset:
    """Append to each row the mean and the deviation of its scores against the cohort."""
    comparator = stored_comparator(features)
    if features.attrs["model"] != cohort.attrs["model"] or isinstance(comparator, Normalized):
        raise DistlbpError("The features and the cohort must be of one model, and not normalised.")
    cohort_origin = origin_of(cohort["feature"])
    chosen = cohort_rows(table_of(cohort)["subject"].to_numpy(), cohort_origin.layout.row_bytes)
    members = read_rows(cohort, "feature", chosen)
    # The cohort alone decides the precision, so that all features of this cohort score alike.
    inner = choose_precision(comparator, [cohort_origin])
    extend = partial(with_statistics, cohort=members, inner=inner, kind=kind)
    example = extend(members[:1])

    origin = origin_of(with_fingerprint(features)["feature"])
    layout = feature_layout(len(origin.rows), example.shape[1], example.dtype)
    rows = map_rows("normalize", extend, example, origin.lazy(layout.chunks[0]))
    model = fingerprint(features.attrs["model"], kind, members, repr(inner))
    identity = fingerprint(model, origin.fingerprint, origin.rows, *source_fingerprints(inner))
    dataset = sample_dataset(
        table_of(features),
        kind="features",
        method=features.attrs["method"],
        model=model,
        **failed_attrs(features),
    )
    dataset = with_comparator(dataset, Normalized.of(inner, kind))
    dataset = with_array(dataset, "feature", layout.dims, rows, identity)
    return dataset if path is None else write_store(dataset, path, "normalize").to_dataset()
