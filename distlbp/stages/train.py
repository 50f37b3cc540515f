"""Train: fit a method to the training faces and store the model."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError, check_seed
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.frontal import framed_alike, usual_mesh
from distlbp.images.mesh import REVISION as MESH_REVISION
from distlbp.images.mesh import Mesher, mesh_weights
from distlbp.learning import refiner
from distlbp.learning.row_blocks import BLOCK_ROWS
from distlbp.locations import Location, PathLike
from distlbp.methods import make_method
from distlbp.methods.base import Method
from distlbp.methods.training import Training
from distlbp.plugins import source_fingerprints
from distlbp.runtime.progress import as_stage
from distlbp.stages.calibrate import (
    CALIBRATION_ONE_IN,
    FEWEST_SUBJECTS,
    calibrate_by_default,
    held_out,
    mated_subjects,
)
from distlbp.stages.ingest import Source, as_faces
from distlbp.stages.model import PROVENANCE, Model, provenance_arrays
from distlbp.stores.read import Store
from distlbp.stores.samples import (
    content_fingerprint,
    count_samples,
    landmarks_in_box,
    lazy_crops,
    read_rows,
    select,
    select_where,
    table_of,
    usable,
)
from distlbp.stores.write import building, latest_plan, retire

#: So many plain crops tell how their set is framed.
_FRAMING_SAMPLE = 256


def train(
    faces: Source,
    model: PathLike,
    method: str | Method = "mblbp-boost",
    settings: Mapping[str, Any] | None = None,
    *,
    where: str | None = None,
    seed: int = 0,
    frontalize: bool = False,
    mesh: PathLike | None = None,
    calibrate: bool = False,
) -> xr.Dataset:
    """Fit a method and write its model store. An unchanged model is not trained again.

    Parameters
    ----------
    faces : faces from `ingest`, lazy or stored, or anything that `ingest` takes
    model : where to write the model
    method, settings : the method or its name, and any of its parameters
    where : a rule that selects the training faces; by default ``split == 'train'`` if there is
        such a column, and otherwise all faces
    seed : fixes every random choice
    frontalize : warp every face to a frontal view first, here and wherever the model is used
    mesh : the face mesh's weights or their wheel, instead of fetching them; implies `frontalize`
    calibrate : without faces of the split ``dev``, hold out a fifth of the subjects to calibrate
        on. With such faces, or if the method learns nothing, the model is calibrated anyway.

    Returns
    -------
    The model: what was learnt as arrays, and the parameters as attributes.
    """
    method = make_method(method, settings)
    check_seed(seed)
    every_face = usable(as_faces(faces, colour=method.colour))
    dev = _of_split(every_face, "dev")
    if where is None and method.learns and "split" in every_face.coords:
        where = "split == 'train'"
    chosen = select_where(every_face, where)
    if calibrate and method.learns and mated_subjects(table_of(dev)) < FEWEST_SUBJECTS:
        is_held_out = held_out(table_of(chosen)["subject"], CALIBRATION_ONE_IN, seed)
        dev = select(chosen, is_held_out)
        chosen = select(chosen, ~is_held_out)
    is_frontal = method.frontalizes and (frontalize or mesh is not None)
    weights = mesh_weights(mesh) if is_frontal else None
    trained = train_model(chosen, model, method, seed, weights=weights)
    calibrate_by_default(trained, dev, _of_split(chosen, "train"))
    return trained.dataset


def _of_split(faces: xr.Dataset, name: str) -> xr.Dataset:
    """Without a split column, every face is a training face."""
    table = table_of(faces)
    splits = table.get("split", pd.Series("train", table.index))
    return select(faces, (splits == name).to_numpy())


def train_model(
    faces: xr.Dataset,
    path: PathLike,
    method: Method,
    seed: int,
    like: Model | None = None,
    *,
    weights: bytes | None = None,
) -> Model:
    """Fit a method to all these faces, unless the store at `path` holds that model already.

    Parameters
    ----------
    like : a model of the same faces and seed, which differs at most in its scoring. What it has
        learnt is taken over.
    weights : of the face mesh. The model is frontal if they are given, or if the faces have them.
    """
    if "mesh_weights" in faces:
        weights = faces["mesh_weights"].to_numpy().tobytes()
    faces, framing, subjects, attrs, identity = _plan_model(faces, method, seed, bool(weights))
    seed = attrs["seed"]

    _retire_if_outdated(path, identity, method)
    with building(path, "model", identity) as build, as_stage(f"train {method.name}"):
        earlier = build.finished()
        if earlier is not None:
            learnt = earlier.small.drop_vars(PROVENANCE, errors="ignore")
        elif like is not None and like.dataset.attrs["fingerprint"] == identity:
            learnt = like.learnt
        else:
            images = lazy_crops(faces, BLOCK_ROWS, colour=method.colour)
            training = Training(images, landmarks_in_box(faces), subjects, seed, build.scratch)
            alignment_arrays = xr.Dataset()
            if weights and "mesh_revision" in attrs:
                training, alignment_arrays = _frontalize(training, faces, framing, Mesher(weights))
            shared = like.without_scoring() if like else None
            if "refiner_revision" in attrs:
                training, alignment_arrays = _refine_landmarks(training, faces, shared)
            learnt = method.fit(training, shared).assign(alignment_arrays)
        learnt = learnt.assign(_provenance(table_of(faces)))
        return Model.of(build.publish(learnt.assign_attrs(attrs)))


def model_fingerprint(faces: xr.Dataset, method: Method, seed: int) -> str:
    """The fingerprint of the store that `train_model` would write. It writes nothing."""
    return _plan_model(faces, method, seed, "mesh_weights" in faces).fingerprint


class _ModelPlan(NamedTuple):
    """What decides a model: the faces that it learns from, its attributes, and a hash of those."""

    faces: xr.Dataset
    framing: xr.Dataset | None
    subjects: Array
    attrs: dict[str, Any]
    fingerprint: str


def _plan_model(faces: xr.Dataset, method: Method, seed: int, has_mesh: bool) -> _ModelPlan:
    is_frontal = has_mesh and method.frontalizes
    framing = _framing_sample(faces) if is_frontal else None
    if not method.learns:
        faces = select(faces, np.arange(0))
        seed = 0
    subjects = pd.factorize(table_of(faces)["subject"])[0]
    attrs = method.spec | {"seed": seed, "alignment": faces.attrs["alignment"]}
    if is_frontal:
        attrs["mesh_revision"] = MESH_REVISION
    elif attrs["alignment"] == "detected" and len(subjects) >= refiner.LEAST_FACES:
        attrs["refiner_revision"] = refiner.REVISION
    inputs = [attrs, content_fingerprint(faces, colour=method.colour), subjects]
    if framing is not None:
        inputs.append(content_fingerprint(framing))
    return _ModelPlan(faces, framing, subjects, attrs, fingerprint(*inputs))


def _retire_if_outdated(path: PathLike, identity: str, method: Method) -> None:
    """Set aside a model that its plug-in no longer reproduces, though no source has changed.

    That happens when a file or a library that the plug-in uses has changed.
    """
    if not source_fingerprints(method) or latest_plan(path).get("fingerprint") != identity:
        return
    with suppress(DamagedStoreError):  # An unfinished model is trained anyway.
        if not method.reproduces(Store.open(path, "model").small):
            retire(Location.of(path))


def _provenance(table: pd.DataFrame) -> dict[str, Any]:
    """Hashes by which a model recognises its training subjects and images, and copies of those."""
    return provenance_arrays(
        {
            "training_subject": text_digests(table["subject"]),
            "training_image": table.filter(["digest", "original"]).to_numpy().ravel().tolist(),
            "training_picture": table["perceptual_hash"].tolist(),
        }
    )


def _framing_sample(faces: xr.Dataset) -> xr.Dataset | None:
    """Some faces that show where a face lies in this set's crops, if those were not aligned."""
    count = count_samples(faces)
    if faces.attrs["alignment"] != "none" or not count:
        return None
    return select(faces, np.arange(0, count, math.ceil(count / _FRAMING_SAMPLE)))


def _frontalize(
    training: Training, faces: xr.Dataset, framing: xr.Dataset | None, mesher: Mesher
) -> tuple[Training, xr.Dataset]:
    """The frontal training faces, and what a model needs to frontalise others alike."""

    def meshes(name: str, of: xr.Dataset) -> Array:
        if "mesh" in of:
            return read_rows(of, "mesh")
        return training.store(name, mesher.lazy(lazy_crops(of, BLOCK_ROWS)))[:]

    arrays = xr.Dataset({"mesh_weights": ("mesh_byte", np.frombuffer(mesher.weights, np.uint8))})
    if framing is not None:
        arrays["mesh_usual"] = ("mesh_point", "mesh_axis"), usual_mesh(meshes("framing", framing))
    if not count_samples(faces):
        return training, arrays
    mesh = meshes("mesh", faces)
    if framing is not None:
        mesh = framed_alike(mesh, arrays["mesh_usual"].to_numpy())
    # Only grey crops can be meshed again, and plain ones must keep their set's framing.
    can_remesh = framing is None and training.images.ndim == 3
    return training.frontalized(mesh, mesher.lazy if can_remesh else None), arrays


def _refine_landmarks(
    training: Training, faces: xr.Dataset, shared: xr.Dataset | None
) -> tuple[Training, xr.Dataset]:
    """The training faces with refined landmarks, and the refiner, which `shared` may have."""
    grey = replace(training, images=lazy_crops(faces, BLOCK_ROWS))
    refining = refiner.Refiner.from_dataset(shared) if shared else None
    if not refining:
        sample = grey.sample(refiner.MOST_FACES)
        block = FaceBlock(sample.compute("landmarks sample", sample.images), sample.landmarks)
        with threadpool_limits(1, "blas"):
            refining = refiner.Refiner.fit(block, training.seed)
    landmarks = grey.compute("landmarks", grey.map_blocks(refining.landmarks))
    return replace(training, landmarks=landmarks), refining.to_dataset()
