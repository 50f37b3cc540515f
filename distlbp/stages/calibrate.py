"""A model's calibration: a record inside its store, which changes neither it nor its scores."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from distlbp.errors import DistlbpError
from distlbp.evaluation import Calibration, evaluate_matrix
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stages.arguments import check_types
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
#: A stated error rate must rest on at least this many errors of different people.
FEWEST_FALSE_ACCEPTS = 3


@dataclass(frozen=True)
class ModelCalibration:
    """The calibration that a model's store keeps.

    Attributes
    ----------
    scale : the likelihood ratios and thresholds
    people : how many people it was learnt on; fewer than their number if a few have most images
    """

    scale: Calibration
    people: int

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "ModelCalibration":
        scale = Calibration(**record["calibration"])
        if "people" in record:
            return cls(scale, record["people"])
        # The numbers of pairs tell the number of images, and the sum of each subject's squared.
        genuine_pairs = scale.genuine * scale.impostor_pairs / scale.impostor
        images = _members(genuine_pairs + scale.impostor_pairs)
        return cls(scale, round(images**2 / (images + 2 * genuine_pairs)))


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
    `slope` and `offset` of the log likelihood ratio, the counts of scores, the `thresholds`, and
    how many `people` back them.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=6, images=3)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2", {"grid": "2x2"})
    >>> calibrate(model, faces, where="session > -1")["genuine"]
    36
    """
    check_types(model=model, faces=faces, where=where, assume_aligned=assume_aligned)
    model = Model.open(model)
    chosen = unseen_faces([model], faces, where, assume_aligned)
    found = calibrate_on(model, chosen, is_chosen=True)
    return found.scale.summary() | {"thresholds": found.scale.thresholds, "people": found.people}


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
    """Calibrate on development faces, or else on training faces if the model learnt nothing.

    If neither will do, an earlier calibration is deleted, unless the user chose its faces.
    """
    unseen = dev.take(is_unseen(model, dev.table)) if len(dev) else dev
    if mated_subjects(unseen.table) < FEWEST_SUBJECTS and len(training) and not model.has_learnt:
        named = training.take((training.table["subject"] != "").to_numpy())
        unseen = named.take(spread_sample(named.table["subject"], _UNASKED_FACES, _UNASKED_EACH))
    if mated_subjects(unseen.table) >= FEWEST_SUBJECTS:
        calibrate_on(model, unseen)
    elif not _intact_record(model).get("is_chosen"):
        _record_location(model).remove()


def calibrate_on(model: Model, faces: Samples, is_chosen: bool = False) -> ModelCalibration:
    """Calibrate the model on all pairs of these faces, or of as many as fit in memory."""
    stamp = fingerprint(content_fingerprint(faces), faces.table["subject"])

    def learn() -> ModelCalibration:
        most = _MOST_BYTES // model.encode(FaceBlock.blank()).nbytes
        sample = faces
        if len(faces) > most:
            sample = faces.take(spread_sample(faces.table["subject"], most, _MOST_EACH))
        return _learn(held_features(model, sample))

    return _reuse_or_learn(model, stamp, learn, is_chosen)


def calibrate_on_features(model: Model, features: Features, stamp: str) -> Calibration:
    """Calibrate the model on its own features of dev faces, whose fingerprint is `stamp`."""
    return _reuse_or_learn(model, stamp, lambda: _learn(features), is_chosen=False).scale


def calibration_of(features: Features) -> Calibration:
    """Fit a calibration to the scores of all pairs of these samples."""
    stage = f"calibrate {features.samples.attrs['method']}"
    found = evaluate_matrix(computed_matrix(features, features), stage=stage, suspects=False)
    return Calibration.of(found.masks["all"].curve)


def keep_calibration(model: Model, stamp: str, learn: Any) -> Calibration:  # SHIM
    return calibrate_on_features(model, learn.args[0], stamp)


def stored_calibration(model: Model) -> ModelCalibration | None:
    """The calibration in the model's store, if it has one."""
    if model.location is None or not _record_location(model).exists():
        return None
    record = read_json(_record_location(model))
    return ModelCalibration.from_record(record) if record["model"] == model.identity else None


def people_needed(far: float) -> int:
    """The fewest people among whose pairs this FAR would give three false accepts."""
    pairs = round(FEWEST_FALSE_ACCEPTS / far, 6)
    return math.ceil(_members(pairs))


def _members(pairs: float) -> float:
    """The size of the set that has this many pairs."""
    return (1 + math.sqrt(1 + 8 * pairs)) / 2


def _learn(features: Features) -> ModelCalibration:
    subjects = features.samples.table["subject"]
    shares = subjects[subjects != ""].value_counts(normalize=True).to_numpy()
    # The perplexity of the subjects, which is their number if all have equally many images.
    people = round(math.exp(-shares @ np.log(shares)))
    return ModelCalibration(calibration_of(features), people)


def _reuse_or_learn(
    model: Model, stamp: str, learn: Callable[[], ModelCalibration], is_chosen: bool
) -> ModelCalibration:
    """The calibration of the faces whose fingerprint is `stamp`, learnt only if it is not stored.

    The model keeps it, unless the user chose the faces of the one that it has and not of this one.
    """
    record = _intact_record(model)
    is_stored = record.get("stamp") == stamp and "people" in record
    calibration = ModelCalibration.from_record(record) if is_stored else learn()
    if is_chosen or not (is_stored or record.get("is_chosen")):
        record = {
            "model": model.identity,
            "stamp": stamp,
            "is_chosen": is_chosen,
            "people": calibration.people,
            "calibration": asdict(calibration.scale),
        }
        write_json(_record_location(model), record)
    return calibration


def _intact_record(model: Model) -> dict[str, Any]:
    """The stored record, or an empty one if it is missing, damaged or another model's."""
    record = intact_json(_record_location(model))
    return record if record and record["model"] == model.identity else {}


def _record_location(model: Model) -> Location:
    assert model.location is not None
    return model.location / _RECORD
