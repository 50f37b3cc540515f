"""Encode: turn each face into a row of features with a trained model."""

import math
from functools import partial

import numpy as np
import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.faces import FaceBlock, unknown_landmarks
from distlbp.fingerprints import fingerprint
from distlbp.locations import PathLike
from distlbp.methods.training import in_parts
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import thread_count
from distlbp.stages.ingest import Source, as_faces
from distlbp.stages.model import Model
from distlbp.stores.chunks import Layout
from distlbp.stores.features import MOST_CHUNK_ROWS, feature_layout, with_comparator
from distlbp.stores.samples import (
    PathOrDataset,
    content_fingerprint,
    count_samples,
    face_block,
    failed_attrs,
    for_user,
    map_faces,
    sample_dataset,
    select_where,
    table_of,
    usable,
    with_array,
)
from distlbp.stores.write import planned_layout, write_store
from distlbp.variables import HASH_COLUMNS, INSPECTION_COLUMNS

#: The usual length of a chunk of faces.
_FACES_PER_CHUNK = 256
_TASKS_PER_THREAD = 4


def encode(
    model: "PathOrDataset | Model",
    faces: Source,
    features: PathLike | None = None,
    *,
    where: str | None = None,
    assume_aligned: bool = False,
    chunk_rows: int | None = None,
) -> xr.Dataset:
    """Give the features of some faces, lazily or as a store.

    Parameters
    ----------
    model : a model store
    faces : faces from `ingest`, lazy or stored, or anything that `ingest` takes. That is read once
        now, for the images' digests, and again for the features, so that no crop is stored.
    features : where to write the store. Without it the features are lazy, and nothing is written.
    where : a rule that selects the faces; by default all
    assume_aligned : accept faces that were aligned otherwise than the model's
    chunk_rows : the most rows in a chunk; by default set by the length of a row

    Returns
    -------
    `feature` (sample, element), with the faces' metadata as coordinates. Faces whose image could
    not be used have no row, but stay known, so that `evaluate` counts them as failures.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=2, images=2)
    >>> faces = distlbp.ingest(photos)
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": "2x2"})
    >>> encode(model, faces)["feature"].data.chunks
    ((4,), (236,))
    """
    if chunk_rows is not None and not (isinstance(chunk_rows, int) and chunk_rows > 0):
        raise DistlbpError(f"`chunk_rows` is a whole number above 0; got {chunk_rows!r}.")
    model = Model.open(model)
    detects = model.alignment == "detected" and not assume_aligned
    every_face = as_faces(faces, detect=detects, colour=model.colour, hashes_colour=False)
    listed = select_where(every_face, where)
    chosen = select_where(usable(listed), None)
    if not assume_aligned:
        model.check_alignment(chosen.attrs["alignment"])
    failed = count_samples(listed) - count_samples(chosen)
    if failed:
        log.info("%d of the faces could not be used, and count as failures.", failed)
    return for_user(encode_faces(model, chosen, features, chunk_rows))


def encode_faces(
    model: Model, faces: xr.Dataset, path: PathLike | None = None, chunk_rows: int | None = None
) -> xr.Dataset:
    """The features of usable faces: lazy, or written to a store at `path`."""
    stage = f"encode {model.method.name}"
    content = content_fingerprint(faces, colour=model.colour)
    identity = fingerprint(model.identity, content, *model.source_fingerprints)
    # An earlier attempt's plan spares loading the model's kernels, just to see a row's length.
    layout = planned_layout(path, identity) or _layout(model, faces, chunk_rows)
    rows = map_faces(
        stage,
        partial(in_parts, model.encode),
        np.empty((0, layout.shape[1]), layout.dtype),
        faces,
        layout.chunks[0],
        colour=model.colour,
        mesh=model.is_frontal,
    )

    features = with_array(_metadata(model, faces), "feature", layout.dims, rows, identity)
    return features if path is None else write_store(features, path, stage).to_dataset()


def encode_in_memory(model: Model, faces: xr.Dataset) -> xr.Dataset:
    """The `feature` of `encode_faces` alone, made in this process: sooner for a few faces."""
    rows = in_parts(model.encode, face_block(faces, colour=model.colour))
    return xr.Dataset({"feature": (("sample", "element"), rows)})


def _layout(model: Model, faces: xr.Dataset, chunk_rows: int | None) -> Layout:
    """The features' shape and dtype, found by encoding a blank face, and their chunks."""
    count = count_samples(faces)
    blank = np.zeros((1, *faces["image"].shape[1:]), np.uint8)
    example = model.encode(FaceBlock(blank, unknown_landmarks(1)))
    if chunk_rows is None and model.colour:
        # Networks take seconds for a chunk, so every thread gets the same number of chunks.
        rounds = math.ceil(count / (thread_count() * _FACES_PER_CHUNK))
        chunk_rows = math.ceil(count / (thread_count() * rounds))
    elif chunk_rows is None:
        # Enough chunks to keep every worker busy, each as long as some whole chunks of faces,
        # so that few of those are read twice.
        face_chunks = count // (_TASKS_PER_THREAD * thread_count() * _FACES_PER_CHUNK)
        chunk_rows = max(1, face_chunks) * _FACES_PER_CHUNK
    return feature_layout(count, example.shape[1], example.dtype, min(chunk_rows, MOST_CHUNK_ROWS))


def _metadata(model: Model, faces: xr.Dataset) -> xr.Dataset:
    """All of the features but their rows: the samples' table, the model's name, the comparator."""
    table = model.mark_seen(table_of(faces))
    table = table.drop(columns=[*INSPECTION_COLUMNS, *HASH_COLUMNS], errors="ignore")
    dataset = sample_dataset(
        table,
        kind="features",
        method=model.method.name,
        model=model.identity,
        **failed_attrs(faces),
    )
    return with_comparator(dataset, model.comparator)
