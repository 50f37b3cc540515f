"""Encode: from blocks of faces to lazy rows of features, for stores, galleries and `verify`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import LANDMARK_COLUMNS, FaceBlock, unknown_landmarks
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location, PathLike
from distlbp.methods.training import in_parts
from distlbp.runtime.tasks import map_tasks, meanwhile, task_name, thread_count
from distlbp.stages.copies import Crops, open_with_originals
from distlbp.stages.detection import Detector, chosen_detector
from distlbp.stages.ingest import inspect, stored_faces
from distlbp.stages.model import Model
from distlbp.stages.photos import Preparation, check_failures, require_a_face
from distlbp.stages.pictures import BLOCK_PICTURES, Source
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import ChunkedArray, Index, Layout
from distlbp.stores.columns import Coded, coded_ahead
from distlbp.stores.faces import INSPECTION_COLUMNS, content_fingerprint, landmarks_in_box, usable
from distlbp.stores.features import MOST_CHUNK_ROWS, feature_layout, with_comparator
from distlbp.stores.plans import latest_plan
from distlbp.stores.samples import Meshes, Samples, Stored, sample_dataset
from distlbp.stores.shipping import StoredTable
from distlbp.stores.store import Store
from distlbp.stores.texts import with_numpy_texts

if TYPE_CHECKING:
    import dask.array as da

#: Stored faces, or a table of photos. Both have a length, and `take` selects from either.
Faces: TypeAlias = Samples | pd.DataFrame
#: One row of features for each face, and the preparation's note on each photo.
Encoded: TypeAlias = tuple[Array, list[Any]]


@dataclass(frozen=True)
class _StoredFaces:
    """Samples as tasks share them, in a few kB however many they are."""

    array: ChunkedArray
    landmarks: StoredTable
    attrs: dict[str, Any]
    meshes: Meshes | None

    @classmethod
    def of(cls, faces: Samples) -> "_StoredFaces":
        meshes = faces.meshes and replace(faces.meshes, weights=b"")
        return cls(faces.array, faces.shipped(LANDMARK_COLUMNS), faces.attrs, meshes)

    def take(self, part: slice) -> Samples:
        rows, table = self.landmarks.rows[part], self.landmarks.table.iloc[part]
        meshes = self.meshes and self.meshes.take(part)
        return Samples(self.array, rows, table, self.attrs, meshes=meshes)


@dataclass(frozen=True)
class _BlockEncoder:
    """What travels to the workers. Here, and nowhere else, faces of any source become a block."""

    encode: Callable[[FaceBlock], Array]
    preparation: Preparation | None
    stored: _StoredFaces | None = None

    def __call__(self, faces: Faces | slice, crops: Array | None = None) -> Encoded:
        notes: list[Any] = []
        if isinstance(faces, slice):
            assert self.stored is not None
            faces = self.stored.take(faces)
        if isinstance(faces, Samples):
            crops = faces.array.take(faces.rows) if crops is None else crops
            mesh = faces.meshes.read() if faces.meshes else None
            block = FaceBlock(crops, landmarks_in_box(faces), mesh)
        else:
            assert self.preparation is not None
            block, notes = self.preparation.faces(faces)
        return in_parts(self.encode, block), notes

    def __dask_tokenize__(self) -> int:
        """Dask would pickle the model until two results agree, which a plug-in's never do."""
        return id(self)


@dataclass(frozen=True)
class Encoder:
    """A model at work on blocks of faces. Crops of photos exist only in a task's memory.

    `preparation` is for photos, and `crops` for samples whose crops are made when they are needed.
    """

    model: Model
    preparation: Preparation | None = None
    crops: Crops | None = None

    @property
    def block(self) -> _BlockEncoder:
        """A function that encodes in its own process."""
        return _BlockEncoder(self.model.encode, self.preparation)

    def blocks(self, stage: str, faces: Faces, block_rows: int) -> "da.Array":
        """A lazy array in which each block is the `Encoded` of so many faces."""
        import dask.array as da
        from dask.delayed import delayed

        block = self.block
        if isinstance(faces, Samples):
            block = replace(block, stored=_StoredFaces.of(faces))
            starts = range(0, len(faces), block_rows)
            parts = np.fromiter((slice(start, start + block_rows) for start in starts), object)
        else:
            parts = np.fromiter(pieces(faces, block_rows), object)
        # As a node of its own, a large model travels to each worker once.
        shared = delayed(block, name=task_name(f"{stage} inputs"), traverse=False)
        lazy = [da.from_array(parts, 1, task_name("faces"))]
        if self.crops and isinstance(faces, Samples):
            lazy.append(self.crops([faces.rows[part] for part in parts]))
        blocks: da.Array = da.map_blocks(
            _call, shared, *lazy, meta=parts[:0], name=task_name(stage)
        )
        return blocks

    def layout(self, faces: Faces, most_rows: int) -> Layout:
        preparation = self.preparation or Preparation(faces.attrs["alignment"])
        blank = np.zeros((1, *preparation.crop_shape), np.uint8)
        example = self.model.encode(FaceBlock(blank, unknown_landmarks(1)))
        return feature_layout(len(faces), example.shape[1], example.dtype, most_rows)

    def lazy(self, faces: Faces, layout: Layout) -> "da.Array":
        """The features (sample, element), in the chunks of the layout."""
        import dask.array as da

        blocks = self.blocks(self.stage, faces, layout.chunks[0])
        chunks = da.core.normalize_chunks(layout.chunks, layout.shape)
        meta, name = np.empty((0, 0), layout.dtype), task_name(self.stage)
        rows: da.Array = blocks.map_blocks(
            itemgetter(0), new_axis=1, chunks=chunks, meta=meta, name=name
        )
        return rows

    def write(self, faces: Samples, writer: ChunkWriter, units: list[Index]) -> None:
        write = partial(_write, writer, replace(self.block, stored=_StoredFaces.of(faces)))
        if self.crops:
            groups = [faces.rows[writer.array.layout.region(unit)[0]] for unit in units]
            self.crops.map(self.stage, write, groups, units)
        else:
            map_tasks(self.stage, write, units)

    def table(self, faces: Faces, notes: Iterable[list[Any]]) -> pd.DataFrame:
        """The faces' metadata, with each image's `digest` and `failure`."""
        table = table_of(faces)
        if self.preparation is None:
            return table
        return self.preparation.with_findings(table, map(self.preparation.findings, notes))

    @property
    def stage(self) -> str:
        return f"encode {self.model.method.name}"


@dataclass(frozen=True, kw_only=True)
class PhotoOptions:
    """How faces are to be prepared for a model that exists already.

    `one_face` refuses a photo with several comparable faces, unless a box says who is meant.
    """

    detect: bool = False
    detector: PathLike | None = None
    assume_aligned: bool = False
    one_face: bool = False

    def encoder(self, model: Model, faces: Faces, usual: Detector | None = None) -> Encoder:
        """A model of detected faces detects by itself, with `usual` unless weights are named."""
        if isinstance(faces, Samples):
            if not self.assume_aligned:
                model.check_alignment(faces.attrs["alignment"])
            return Encoder(model)
        detect = self.detect or (model.alignment == "detected" and not self.assume_aligned)
        if not self.assume_aligned:
            if detect or self.detector is not None:
                model.check_alignment("detected")
            elif model.alignment == "eyes" and "eye1_x" not in faces:
                raise DistlbpError(
                    "The model's faces were aligned by given eyes, and these photos come without. "
                    "Give their eyes in a manifest, or pass `detect` and `assume_aligned`."
                )
            else:
                model.check_alignment(Preparation.of(faces, None).alignment)
        keeps_usual = detect and usual and self.detector is None
        detector = usual if keeps_usual else chosen_detector(detect, self.detector)
        return Encoder(model, replace(Preparation.of(faces, detector), one_face=self.one_face))


def encode(
    model: "Stored | Model",
    faces: "Source | Samples",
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
    faces : a faces store, or anything that `ingest` takes. That is read once now, for the images'
        digests, and again for the features, so that no crop is stored.
    features : where to write the store. Without it the features are lazy, and nothing is written.
    where : a rule that selects the faces; by default all
    assume_aligned : accept faces that were aligned otherwise than the model's
    chunk_rows : the most rows in a chunk; by default set by the length of a row

    Returns
    -------
    `feature` (sample, element), with the faces' metadata as coordinates.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=2, images=2)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": "2x2"})
    >>> encode(model, faces)["feature"].data.chunks
    ((4,), (236,))
    """
    if features is not None:
        return encode_store(
            model,
            faces,
            features,
            where=where,
            assume_aligned=assume_aligned,
            chunk_rows=chunk_rows,
        ).to_xarray()
    encoder, chosen = _chosen(model, faces, where, assume_aligned)
    layout = _layout(encoder, chosen, chunk_rows)
    labels = with_numpy_texts(_labels(encoder.model, chosen))
    lazy = labels.assign(feature=(layout.dims, encoder.lazy(chosen, layout)))
    return lazy.assign_attrs(kind="features")


def encode_store(
    model: "Stored | Model",
    faces: "Source | Samples | Store",
    features: PathLike,
    *,
    where: str | None = None,
    assume_aligned: bool = False,
    chunk_rows: int | None = None,
) -> Store:
    """`encode`, for callers that need no Dask array of the features."""
    encoder, chosen = _chosen(model, faces, where, assume_aligned)

    def coded_labels() -> tuple[xr.Dataset, Coded]:
        return (small := _labels(encoder.model, chosen)), coded_ahead(small)

    stamp = fingerprint(encoder.model.identity, content_fingerprint(chosen))
    # To find the length of a row anew, the model's kernels would have to be loaded.
    if (plan := latest_plan(features)).get("fingerprint") == stamp:
        layout = Layout.from_json(plan["layout"])
    else:
        layout = _layout(encoder, chosen, chunk_rows)
    with building(features, "features", stamp, layout) as build, meanwhile(coded_labels) as labels:
        units = build.unfinished(encoder.stage, build.writer.array.layout.row_chunks())
        encoder.write(chosen, build.writer, units)
        return build.publish(*labels())


def _chosen(
    model: "Stored | Model",
    faces: "Source | Samples | Store",
    where: str | None,
    assume_aligned: bool,
) -> tuple[Encoder, Samples]:
    model = Model.open(model)
    samples, crops = _samples(faces, model.alignment == "detected" and not assume_aligned)
    chosen = usable(samples).where(where)
    encoder = PhotoOptions(assume_aligned=assume_aligned).encoder(model, chosen)
    return replace(encoder, crops=crops), chosen


def _layout(encoder: Encoder, faces: Samples, chunk_rows: int | None) -> Layout:
    # Enough chunks to keep every worker busy. Each is as long as some chunks of faces, so that
    # few of those are read twice.
    spread = max(1, len(faces) // (4 * thread_count() * BLOCK_PICTURES)) * BLOCK_PICTURES
    return encoder.layout(faces, min(chunk_rows or spread, MOST_CHUNK_ROWS))


def _labels(model: Model, faces: Samples) -> xr.Dataset:
    table = model.mark_seen(faces.table.drop(columns=INSPECTION_COLUMNS))
    small = sample_dataset(table, method=model.method.name, model=model.identity)
    return with_comparator(small, model.comparator)


def table_of(faces: Faces) -> pd.DataFrame:
    return faces.table if isinstance(faces, Samples) else faces


def pieces(faces: Faces, rows: int) -> list[Faces]:
    if len(faces) <= rows:
        return [faces]
    starts = range(rows, len(faces), rows)
    return [faces.take(part) for part in np.split(np.arange(len(faces)), starts)]


def _samples(faces: "Source | Samples | Store", detect: bool) -> tuple[Samples, Crops | None]:
    """The rows of a faces store, or those that `ingest` would store and a way to their crops."""
    if isinstance(faces, Samples | Store):
        return open_with_originals(faces), None
    if (stored := stored_faces(faces)) is not None:
        return stored, None
    table, crops = inspect(faces, None, detect, None)
    check_failures(table, skip_unreadable=False)
    require_a_face(table)
    aligned = "detected" if "found_faces" in table else Preparation.of(table, None).alignment
    nowhere = ChunkedArray(Location("The source/image"), Layout((), (), (), "uint8"))
    return Samples(nowhere, np.arange(len(table)), table, Preparation(aligned).attrs), crops


def _write(
    writer: ChunkWriter, block: _BlockEncoder, unit: Index, crops: Array | None = None
) -> None:
    writer.write_one(unit, block(writer.array.layout.region(unit)[0], crops)[0])


def _call(work: _BlockEncoder, faces: Array, *crops: Array) -> Encoded:
    return work(faces[0], *crops)
