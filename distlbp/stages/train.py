"""Train: fit a method to the training faces and store the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.errors import check_seed
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.frontal import framed_alike, frontal_landmarks, frontalized, usual_mesh
from distlbp.learning import refiner
from distlbp.learning.shares import BLOCK_ROWS
from distlbp.locations import PathLike
from distlbp.methods import make_method
from distlbp.methods.base import Method
from distlbp.methods.training import Training
from distlbp.runtime.progress import as_stage
from distlbp.stages.calibrate import calibrate_by_default
from distlbp.stages.copies import open_with_originals
from distlbp.stages.held_out import CALIBRATION_ONE_IN, FEWEST_SUBJECTS, held_out, mated_subjects
from distlbp.stages.mesh import REVISION as MESH_REVISION
from distlbp.stages.mesh import Mesher
from distlbp.stages.mesh_weights import mesh_weights
from distlbp.stages.model import PROVENANCE, Model
from distlbp.stores.building import building
from distlbp.stores.faces import content_fingerprint, landmarks_in_box, usable
from distlbp.stores.samples import Samples, Stored

#: So many plain crops tell how their set is framed.
_FRAMING_SAMPLE = 256


def train(
    faces: "Stored | Samples",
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
    faces : a faces store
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
    chosen = usable(open_with_originals(faces))
    dev = _of_split(chosen, "dev")
    if where is None and method.learns and "split" in chosen.table:
        where = "split == 'train'"
    chosen = chosen.where(where)
    if calibrate and method.learns and mated_subjects(dev.table) < FEWEST_SUBJECTS:
        is_held = held_out(chosen.table["subject"], CALIBRATION_ONE_IN, seed)
        chosen, dev = chosen.take(~is_held), chosen.take(is_held)
    weights = mesh_weights(mesh) if frontalize or mesh is not None else None
    trained = trained_model(chosen, model, method, seed, weights=weights)
    calibrate_by_default(trained, dev, _of_split(chosen, "train"))
    return trained.dataset


def _of_split(faces: Samples, name: str) -> Samples:
    """Without a split column, every face is a training face."""
    splits = faces.table.get("split", pd.Series("train", faces.table.index))
    return faces.take((splits == name).to_numpy())


def trained_model(
    faces: Samples,
    place: PathLike,
    method: Method,
    seed: int,
    like: Model | None = None,
    *,
    weights: bytes | None = None,
) -> Model:
    """`like` was trained on the same faces with the same seed, and differs at most in scoring.

    The model is frontal if the faces carry meshes, or if the mesh's `weights` are given.
    """
    weights = faces.meshes.weights if faces.meshes else weights
    framing = _framing_sample(faces) if weights else None
    if not method.learns:
        faces, seed = faces.take(np.arange(0)), 0
    subjects = pd.factorize(faces.table["subject"])[0]
    attrs = method.spec | {"seed": seed, "alignment": faces.attrs["alignment"]}
    if weights:
        attrs["mesh_revision"] = MESH_REVISION
    elif attrs["alignment"] == "detected" and len(faces) >= refiner.LEAST_FACES:
        attrs["refiner_revision"] = refiner.REVISION
    seen = [content_fingerprint(framing)] if framing else []
    stamp = fingerprint(attrs, content_fingerprint(faces), subjects, *seen)

    with building(place, "model", stamp) as build, as_stage(f"train {method.name}"):
        if earlier := build.finished():
            learnt = earlier.small.drop_vars(PROVENANCE)
        elif like and like.dataset.attrs["fingerprint"] == stamp:
            learnt = like.learnt
        else:
            images = faces.array.lazy_rows(faces.rows, BLOCK_ROWS)
            training = Training(images, landmarks_in_box(faces), subjects, seed, build.scratch)
            view = xr.Dataset()
            if weights:
                training, view = _frontal(training, faces, framing, Mesher(weights))
            learnt = _fit(method, training, "refiner_revision" in attrs, like).assign(view)
        # A group of copies goes by its original, so that a copy of a training image counts as seen.
        pictures = faces.table.filter(["digest", "original"]).to_numpy().ravel().tolist()
        hashes = text_digests(faces.table["subject"]), pictures
        provenance = {
            name: (f"{name}_index", np.array(sorted(set(values)), "T"))
            for name, values in zip(PROVENANCE, hashes, strict=True)
        }
        return Model.of(build.publish(learnt.assign(provenance).assign_attrs(attrs)))


def _framing_sample(faces: Samples) -> Samples | None:
    if faces.attrs["alignment"] != "none" or not len(faces):
        return None
    return faces.take(np.arange(0, len(faces), -(-len(faces) // _FRAMING_SAMPLE)))


def _frontal(
    training: Training, faces: Samples, framing: Samples | None, mesher: Mesher
) -> tuple[Training, xr.Dataset]:
    """The frontal training faces, and what a model needs to frontalise others alike."""

    def meshes(name: str, of: Samples) -> Array:
        crops = of.array.lazy_rows(of.rows, BLOCK_ROWS)
        return of.meshes.read() if of.meshes else training.store(name, mesher.lazy(crops))[:]

    view = xr.Dataset({"mesh_weights": ("mesh_byte", np.frombuffer(mesher.weights, np.uint8))})
    if framing:
        view["mesh_usual"] = ("mesh_point", "mesh_axis"), usual_mesh(meshes("framing", framing))
    if not len(faces):
        return training, view
    mesh = meshes("mesh", faces)
    if framing:
        mesh = framed_alike(mesh, view["mesh_usual"].to_numpy())
    images = replace(training, mesh=mesh).map_blocks(_frontal_images)
    landmarks = frontal_landmarks(training.landmarks, mesh)
    return replace(training, images=images, landmarks=landmarks, mesh=mesh), view


def _frontal_images(faces: FaceBlock) -> Array:
    return frontalized(faces).images


def _fit(method: Method, training: Training, refines: bool, like: Model | None) -> xr.Dataset:
    shared = like.without_scoring() if like else None
    if not refines:
        return method.fit(training, shared)
    refining = shared and refiner.Refiner.from_dataset(shared)
    if not refining:
        sample = training.sample(refiner.MOST_FACES)
        faces = FaceBlock(sample.compute("landmarks sample", sample.images), sample.landmarks)
        with threadpool_limits(1, "blas"):
            refining = refiner.Refiner.fit(faces, training.seed)
    landmarks = training.compute("landmarks", training.map_blocks(refining.landmarks))
    return method.fit(replace(training, landmarks=landmarks), shared).assign(refining.to_dataset())
