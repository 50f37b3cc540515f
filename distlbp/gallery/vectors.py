"""Bare vectors as rows of a gallery. They carry no model's name, so they are taken as its own."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock
from distlbp.gallery.state import State
from distlbp.images.in_memory import as_feature_rows, as_vectors
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.inner_product import InnerProduct
from distlbp.kernels.real_rows import RealRows
from distlbp.stages.embeddings import as_features, import_embeddings
from distlbp.stages.model import Model
from distlbp.stores.features import in_form_of, stored_comparator
from distlbp.variables import METRICS

_DIMS = ("sample", "element")


def given_vectors(source: object, state: State | None, model: Model | None) -> Array | None:
    """The source as an array (vectors, length), or None if it is something else.

    An array of two dimensions is a grey picture, unless it can be rows of the gallery's features.
    """
    if model is None or not (isinstance(source, np.ndarray) and source.ndim == 2):
        return as_vectors(source, matrices=True)
    length, dtype = _row_format(state, model)
    are_rows = source.shape[1] == length and source.dtype.kind == dtype.kind
    if are_rows and source.dtype == dtype == np.uint8:
        raise DistlbpError(
            f"An array of uint8 {source.shape} could be a picture or rows of this model's "
            "features. Pass [array] for the picture, or list(array) for the rows."
        )
    return as_vectors(source, matrices=are_rows)


def gallery_rows(vectors: Array, state: State, comparator: Comparator) -> Array:
    """The vectors in the form of a gallery's shards. Refuses any that cannot be compared."""
    layout = state.shards[0].layout
    length = layout.shape[1]
    if isinstance(comparator, InnerProduct) and not state.has_model and vectors.shape[1] != length:
        imported = _imported(vectors, state)  # The first revision of the import stored integers.
        if imported is not None:
            return imported["feature"].to_numpy()
    if not isinstance(comparator, RealRows):
        return as_feature_rows(vectors, length, layout.dtype)
    dtype = np.float32 if np.can_cast(vectors.dtype, np.float32) else np.float64
    rows = np.ascontiguousarray(vectors, layout.dtype if state.has_model else dtype)
    if rows.shape[1] != length:
        raise DistlbpError(
            f"This gallery holds vectors of length {length:,}; got {rows.shape[1]:,}."
            + ("" if state.has_model else " It has no model, so it takes no images.")
        )
    if not (np.isfinite(rows).all() and rows.any(axis=1).all()):
        raise DistlbpError(
            "A vector holds NaN or infinity, or is all zeros, as missing ones are. Leave it out."
        )
    return rows


def vector_features(vectors: Array, state: State | None, model: Model | None) -> xr.Dataset:
    """The vectors as features of this gallery or model. Without either, cosines compare them."""
    if state is not None and state.shards:
        description = min(state.shards, key=len).store().small.drop_dims("sample")
        rows = gallery_rows(vectors, state, stored_comparator(description))
        return description.assign(feature=(_DIMS, rows))
    if model is not None:
        rows = as_feature_rows(vectors, *_row_format(None, model))
        return xr.Dataset({"feature": (_DIMS, rows)}, attrs={"model": model.identity})
    # A gallery from which everybody was removed keeps its metric.
    imported = None if state is None else _imported(vectors, state)
    return as_features(xr.DataArray(vectors, dims=_DIMS)) if imported is None else imported


def _row_format(state: State | None, model: Model) -> tuple[int, "np.dtype[Any]"]:
    if state is not None and state.shards:
        layout = state.shards[0].layout
        return layout.shape[1], np.dtype(layout.dtype)
    example = model.encode(FaceBlock.blank())
    return example.shape[1], example.dtype


def _imported(vectors: Array, state: State) -> xr.Dataset | None:
    """The vectors imported under the gallery's name, in the metric that its identity stands for."""
    listing = pd.DataFrame({"path": range(len(vectors))})
    for metric in METRICS if not state.has_model else ():
        features = import_embeddings(vectors, listing, name=state.method, metric=metric)
        if state.shards:
            features = in_form_of(features, min(state.shards, key=len).store().to_dataset())
        if features.attrs["model"] == state.identity:
            return features.reset_coords(drop=True)
    return None
