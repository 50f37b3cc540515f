"""Encode: turn faces into rows of features with `map_blocks`."""

import dask.array as da
import numpy as np
import xarray as xr

from distlbp.locations import PathLike
from distlbp.methods.training import map_faces
from distlbp.runtime.tasks import thread_count
from distlbp.stages.copies import open_with_originals
from distlbp.stages.model import Model
from distlbp.stores.building import building
from distlbp.stores.faces import (
    INSPECTION_COLUMNS,
    content_fingerprint,
    landmarks_in_box,
    usable,
)
from distlbp.stores.features import feature_layout, with_comparator
from distlbp.stores.fingerprints import fingerprint
from distlbp.stores.samples import Samples, Stored, sample_dataset

_LEAST_CHUNK_FACES = 256


def encode(
    model: "Stored | Model",
    faces: "Stored | Samples",
    features: PathLike,
    *,
    where: str | None = None,
    assume_aligned: bool = False,
    chunk_rows: int | None = None,
) -> xr.Dataset:
    """Write the features of some faces.

    Parameters
    ----------
    model, faces : the stores to read
    features : where to write the store
    where : a rule that selects the faces; by default all
    assume_aligned : accept faces that were aligned otherwise than the model's
    chunk_rows : the most rows in a chunk; by default set by the length of a row

    Returns
    -------
    The store: `feature` (sample, element), with the faces' metadata as coordinates.
    """
    model, chosen = Model.open(model), usable(open_with_originals(faces)).where(where)
    if not assume_aligned:
        model.check_alignment(chosen.attrs["alignment"])
    stage = f"encode {model.method.name}"
    example = lazy_features(stage, model, chosen.take(np.arange(1)), 1)
    # Enough chunks to keep every worker busy, but none so small that reading dominates.
    spread = max(_LEAST_CHUNK_FACES, len(chosen) // (4 * thread_count()))
    layout = feature_layout(len(chosen), example.shape[1], example.dtype, chunk_rows or spread)
    stamp = fingerprint(model.identity, content_fingerprint(chosen))

    with building(features, "features", stamp, layout) as build:
        block_rows = build.writer.array.layout.chunks[0]
        build.fill_from(stage, lazy_features(stage, model, chosen, block_rows))
        table = model.mark_seen(chosen.table.drop(columns=INSPECTION_COLUMNS))
        small = sample_dataset(table, method=model.method.name, model=model.identity)
        return build.publish(with_comparator(small, model.comparator)).to_xarray()


def lazy_features(stage: str, model: Model, faces: Samples, block_rows: int) -> da.Array:
    images = faces.array.lazy_rows(faces.rows, block_rows)
    return map_faces(stage, model.encode, images, landmarks_in_box(faces))
