"""A model's calibration: a record inside its store, which changes neither it nor its scores."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from distlbp.errors import DistlbpError
from distlbp.evaluation import Calibration, evaluate_matrix
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint
from distlbp.runtime.progress import log
from distlbp.stages.copies import open_with_originals
from distlbp.stages.held_out import (
    FEWEST_SUBJECTS,
    held_features,
    is_unseen,
    mated_subjects,
    spread_sample,
)
from distlbp.stages.model import Model
from distlbp.stages.tiles import computed_matrix
from distlbp.stores.checked import intact_json, read_json, write_json
from distlbp.stores.faces import content_fingerprint, usable
from distlbp.stores.features import Features
from distlbp.stores.samples import Samples, Stored

_RECORD = "record/calibration"
_MOST_BYTES = 2**28
#: A model that learns nothing is calibrated unasked, so on no more than take a moment.
_UNASKED_FACES, _UNASKED_EACH = 400, 10
_MOST_EACH = 20


def calibrate(
    model: "Stored | Model",
    faces: "Stored | Samples",
    *,
    where: str | None = None,
    assume_aligned: bool = False,
) -> dict[str, Any]:
    """Teach a model what its scores mean, so that `verify` gives a likelihood ratio and decides.

    The model's scores, and the features and galleries made with it, stay as they are.

    Parameters
    ----------
    model : a model store, which keeps the calibration
    faces : a faces store. Those whose subject or picture the model was trained on are left out.
    where : a rule that selects the faces; by default those of the split ``dev``, or else ``train``,
        or without a `split` column all
    assume_aligned : accept faces that were aligned otherwise than the model's

    Returns
    -------
    `slope` and `offset` of the log likelihood ratio, the counts of scores, and the `thresholds`.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=6, images=3)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": "2x2"})
    >>> calibrate(model, faces, where="session > -1")["genuine"]
    36
    """
    model = Model.open(model)
    chosen = unseen_faces([model], faces, where, assume_aligned)
    found = calibrate_on(model, chosen, is_chosen=True)
    return found.summary() | {"thresholds": found.thresholds}


def unseen_faces(
    models: list[Model], faces: "Stored | Samples", where: str | None, assume_aligned: bool
) -> Samples:
    """The faces that a user offers, without those that any of the models was trained on."""
    chosen = usable(open_with_originals(faces))
    if where is None and "split" in chosen.table:
        where = "split == 'dev'" if (chosen.table["split"] == "dev").any() else "split == 'train'"
    chosen = chosen.where(where)
    for model in () if assume_aligned else models:
        model.check_alignment(chosen.attrs["alignment"])
    unseen = chosen.take(np.all([is_unseen(model, chosen.table) for model in models], axis=0))
    if (count := mated_subjects(unseen.table)) < FEWEST_SUBJECTS:
        raise DistlbpError(
            f"This takes at least {FEWEST_SUBJECTS} subjects with two or more images who took no "
            f"part in training; the faces{f' with {where}' * bool(where)} have {count}. "
            "Give other people's faces, or choose others with `where`."
        )
    if left_out := len(chosen) - len(unseen):
        log.info("%d faces are left out, as they are unnamed or took part in training.", left_out)
    return unseen


def calibrate_by_default(model: Model, dev: Samples, training: Samples) -> None:
    """On development faces, or else on training faces if the model learnt nothing from them."""
    unseen = dev.take(is_unseen(model, dev.table)) if len(dev) else dev
    if mated_subjects(unseen.table) < FEWEST_SUBJECTS and len(training) and not model.has_learnt:
        named = training.take((training.table["subject"] != "").to_numpy())
        unseen = named.take(spread_sample(named.table["subject"], _UNASKED_FACES, _UNASKED_EACH))
    if mated_subjects(unseen.table) >= FEWEST_SUBJECTS:
        calibrate_on(model, unseen)


def calibrate_on(model: Model, faces: Samples, is_chosen: bool = False) -> Calibration:
    def learn() -> Calibration:
        most, some = _MOST_BYTES // model.encode(FaceBlock.blank()).nbytes, faces
        if len(faces) > most:
            some = faces.take(spread_sample(faces.table["subject"], most, _MOST_EACH))
        return calibration_of(held_features(model, some))

    stamp = fingerprint(content_fingerprint(faces), faces.table["subject"])
    return keep_calibration(model, stamp, learn, is_chosen)


def calibration_of(features: Features) -> Calibration:
    """From all pairs of these samples."""
    stage = f"calibrate {features.samples.attrs['method']}"
    found = evaluate_matrix(computed_matrix(features, features), stage=stage, suspects=False)
    return Calibration.of(found.masks["all"].curve)


def keep_calibration(
    model: Model, stamp: str, learn: Callable[[], Calibration], is_chosen: bool = False
) -> Calibration:
    """What `learn` gives, or gave for this stamp. One that a user chose is not replaced."""
    assert model.location is not None
    kept = intact_json(model.location / _RECORD)
    kept = kept if kept and kept["model"] == model.identity else {"stamp": None, "is_chosen": False}
    found = Calibration(**kept["calibration"]) if kept["stamp"] == stamp else learn()
    if is_chosen or (kept["stamp"] != stamp and not kept["is_chosen"]):
        record = {"model": model.identity, "stamp": stamp, "is_chosen": is_chosen}
        write_json(model.location / _RECORD, record | {"calibration": asdict(found)})
    return found


def stored_calibration(model: Model) -> Calibration | None:
    if model.location is None or not (model.location / _RECORD).exists():
        return None
    kept = read_json(model.location / _RECORD)
    return Calibration(**kept["calibration"]) if kept["model"] == model.identity else None
