"""Train: fit a method to the training faces and store the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from distlbp.errors import check_seed
from distlbp.faces import FaceBlock
from distlbp.learning import refiner
from distlbp.locations import PathLike
from distlbp.methods import make_method
from distlbp.methods.base import Method
from distlbp.methods.parameters import configure
from distlbp.methods.training import BLOCK_FACES, Training
from distlbp.runtime.tasks import compute_blocks
from distlbp.stages.copies import open_with_originals
from distlbp.stages.model import PROVENANCE
from distlbp.stores.building import building
from distlbp.stores.faces import content_fingerprint, landmarks_in_box, usable
from distlbp.stores.fingerprints import fingerprint, text_digests
from distlbp.stores.samples import Samples, Stored


def train(
    faces: "Stored | Samples",
    model: PathLike,
    method: str | Method = "mblbp-boost",
    settings: Mapping[str, Any] | None = None,
    *,
    where: str | None = None,
    seed: int = 0,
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

    Returns
    -------
    The model: what was learnt as arrays, and the parameters as attributes.
    """
    if isinstance(method, str):
        method = make_method(method, settings)
    elif settings:
        method = configure(type(method), settings, method.parameters)
    check_seed(seed)
    chosen = faces if isinstance(faces, Samples) else _training_faces(faces, method, where)
    if not method.learns:
        chosen, seed = chosen.take(np.arange(0)), 0
    subjects = pd.factorize(chosen.table["subject"])[0]
    attrs = {
        "method": method.name,
        "revision": method.revision,
        "parameters": method.parameters,
        "seed": seed,
        "alignment": chosen.attrs["alignment"],
    }
    refines = attrs["alignment"] == "detected" and len(chosen) >= refiner.LEAST_FACES
    if refines:
        attrs["refiner_revision"] = refiner.REVISION
    stamp = fingerprint(attrs, content_fingerprint(chosen), subjects)

    with building(model, "model", stamp) as build:
        if earlier := build.finished():
            learnt = earlier.small.drop_vars(PROVENANCE)
        else:
            images = chosen.array.lazy_rows(chosen.rows, BLOCK_FACES)
            stage = f"train {method.name}"
            training = Training(
                images, landmarks_in_box(chosen), subjects, seed, build.scratch, stage
            )
            learnt = _fit_refined(method, training) if refines else fit(method, training)
        # A group of copies goes by its original, so that a copy of a training image counts as seen.
        pictures = chosen.table.get("original", chosen.table["digest"])
        hashes = text_digests(chosen.table["subject"]), [*chosen.table["digest"], *pictures]
        provenance = {
            name: (f"{name}_index", np.array(sorted(set(values)), "T"))
            for name, values in zip(PROVENANCE, hashes, strict=True)
        }
        return build.publish(learnt.assign(provenance).assign_attrs(attrs)).to_xarray()


def fit(method: Method, training: Training) -> xr.Dataset:
    # Threaded BLAS adds in another order, and workers have one thread each.
    with threadpool_limits(1, "blas"):
        return method.fit(training)


def _fit_refined(method: Method, training: Training) -> xr.Dataset:
    """Learn to refine the detector's landmarks, and fit the method to the refined ones."""
    stage = f"{training.stage} landmarks"
    images, detected = training.sample(refiner.MOST_FACES)
    sample = FaceBlock(np.concatenate(compute_blocks(f"{stage} sample", images)), detected)
    with threadpool_limits(1, "blas"):
        learnt = refiner.Refiner.fit(sample, training.seed)
    landmarks = np.concatenate(compute_blocks(stage, training.map_blocks(learnt.landmarks)))
    return fit(method, replace(training, landmarks=landmarks)).merge(learnt.to_dataset())


def _training_faces(stored: Stored, method: Method, where: str | None) -> Samples:
    faces = usable(open_with_originals(stored))
    if where is None and method.learns and "split" in faces.table:
        where = "split == 'train'"
    return faces.where(where)
