"""Calibrate: learn what a model's scores mean, on people that it was not trained on.

The calibration is a record inside the model's store, and changes neither the model nor its scores.
"""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation import Calibration, evaluate_matrix
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint
from distlbp.images.mesh import with_meshes_in_memory
from distlbp.images.quality_range import Columns, QualityRange
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.stages.arguments import check_types
from distlbp.stages.conditions import UNDAMAGED, UNKNOWN, Conditions
from distlbp.stages.encode import encode_faces
from distlbp.stages.ingest import Source, as_faces
from distlbp.stages.model import FusedModel, Model
from distlbp.stores.chunks import intact_json, read_json, write_json
from distlbp.stores.samples import (
    PathOrDataset,
    content_fingerprint,
    count_samples,
    load,
    select,
    select_where,
    table_of,
    usable,
)
from distlbp.variables import SEEN_COLUMNS

#: With fewer subjects who have a genuine pair, a calibration says more of them than of the model.
FEWEST_SUBJECTS = 3
#: `calibrate=True` holds out one in so many training subjects.
CALIBRATION_ONE_IN = 5
#: A stated error rate must rest on at least this many errors of different people.
FEWEST_FALSE_ACCEPTS = 3

_RECORD = "record/calibration"
#: Of how a calibration is learnt. A record of another revision is used, but never taken for done.
_REVISION = 2
#: If the faces' features exceed this, a sample with so many faces of each subject is taken.
_MOST_FEATURE_BYTES, _MOST_FACES_PER_SUBJECT = 2**28, 20
#: A model that learns nothing is calibrated unasked, so on a sample that takes only a moment.
DEFAULT_FACES, _DEFAULT_FACES_PER_SUBJECT = 400, 10
#: So many faces, two of each subject, are degraded in every way. With too few, none is.
MOST_DEGRADED = 64
_FEWEST_DEGRADED = 16
#: An unasked calibration degrades one training face in so many, at a few percent of a run's time.
DEFAULT_DEGRADED_ONE_IN = 400
#: The highest FAR at which `verify` decides by default.
LOOSEST_FAR = 0.1
_DEV_SOURCE = "that were held out from the model's own training set"


@dataclass(frozen=True)
class ModelCalibration:
    """The calibration that a model's store keeps.

    Attributes
    ----------
    scale : the likelihood ratios and thresholds of photos like those that it was learnt on
    people : how many people it was learnt on; fewer than their number if a few have most images
    quality : the range of those photos, or of ordinary ones if it is not recorded
    conditions : how the scores of poorer photos differ, if degraded copies were scored too
    photos : which photos those were, in words; None if that is not recorded
    """

    scale: Calibration
    people: int
    quality: QualityRange
    conditions: Conditions | None = None
    photos: str | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any], alignment: str) -> "ModelCalibration":
        scale = Calibration(**record["calibration"])
        people = record["people"] if "people" in record else _least_people(scale)
        if "quality" not in record:
            return cls(scale, people, QualityRange.ordinary(alignment))
        conditions = record["conditions"] and Conditions.from_record(record["conditions"])
        return cls(scale, people, QualityRange(**record["quality"]), conditions, record["photos"])

    def to_record(self) -> dict[str, Any]:
        record = asdict(self)
        record["calibration"] = record.pop("scale")
        return record

    def reasons(self, faces: Columns) -> list[str]:
        """For each face that is unlike all that the calibration met, its main fault. Else ""."""
        is_unknown = self._place(faces)[:, 0] == UNKNOWN
        faults = zip(self.quality.reasons(faces), is_unknown, strict=True)
        return [fault if unknown else "" for fault, unknown in faults]

    def thresholds(self, first: Columns, second: Columns, far: float) -> Array:
        """(first, second): each pair's threshold at this FAR, or NaN where none can be backed.

        A face that lies between two conditions gets the higher of their thresholds.
        """
        rows = self._place(first)
        columns = self._place(second)
        thresholds = np.full((len(rows), len(columns)), np.nan)
        undamaged = self.scale.threshold_at(far)
        if undamaged is None or self.people < people_needed(far):
            return thresholds
        table = (
            self.conditions.thresholds(undamaged) if self.conditions else np.array([[undamaged]])
        )
        highest = table[rows].max(axis=1)[:, columns].max(axis=2)
        is_known = np.outer(rows[:, 0] != UNKNOWN, columns[:, 0] != UNKNOWN)
        return np.where(is_known, highest, thresholds)

    def likelihood_ratio(self, score: float, pair: Columns) -> tuple[float, bool]:
        """As the scale's, for two faces. Of their conditions' ratios it is the nearest to 1."""
        first, second = self._place(pair)
        if self.conditions is None:
            return self.scale.likelihood_ratio(score)
        ratios = [
            self.conditions.scale(self.scale, row, column).likelihood_ratio(score)
            for row, column in itertools.product(first, second)
        ]
        return min(ratios, key=lambda found: abs(math.log(found[0])))

    def _place(self, faces: Columns) -> Array:
        if self.conditions:
            return self.conditions.place(faces)
        places = np.where(self.quality.contains(faces), UNDAMAGED, UNKNOWN)
        return np.column_stack([places, places])


def calibrate(
    model: PathOrDataset | Model,
    faces: Source,
    *,
    where: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    assume_aligned: bool = False,
) -> dict[str, Any]:
    """Teach a model what its scores mean, so that `verify` gives a likelihood ratio and decides.

    Degraded copies of some of the faces are scored too, which give poor photos their thresholds.
    The model's scores, and the features and galleries made with it, stay as they are.

    Parameters
    ----------
    model : a model store, which keeps the calibration
    faces : faces from `ingest`, lazy or stored, or anything that `ingest` takes. Those whose
        subject or picture the model was trained on are left out.
    where : a rule that selects the faces; by default those of the split ``dev``, or else ``train``,
        or without a `split` column all
    detect, detector : find the faces in photos, as for `verify`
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
    check_types(model=model, faces=faces, where=where)
    check_types(detect=detect, detector=detector, assume_aligned=assume_aligned)
    model = Model.open(model)
    chosen = unseen_faces([model], faces, where, assume_aligned, detect, detector)
    found = calibrate_on(model, chosen, _describe_source(faces, where), is_chosen=True)
    return found.scale.summary() | {"thresholds": found.scale.thresholds, "people": found.people}


def unseen_faces(
    models: list[Model],
    faces: Source,
    where: str | None,
    assume_aligned: bool,
    detect: bool = False,
    detector: PathLike | None = None,
) -> xr.Dataset:
    """The faces that a user offers, without those that any of the models was trained on."""
    detects = bool(detect) or (not assume_aligned and models[0].alignment == "detected")
    colour = any(model.colour for model in models)
    chosen = usable(as_faces(faces, detect=detects, detector=detector, colour=colour))
    if where is None and "split" in chosen.coords:
        has_dev = (table_of(chosen)["split"] == "dev").any()
        where = "split == 'dev'" if has_dev else "split == 'train'"
    chosen = select_where(chosen, where)
    if not assume_aligned:
        for model in models:
            model.check_alignment(chosen.attrs["alignment"])
    table = table_of(chosen)
    is_kept = np.all([is_unseen(model, table) for model in models], axis=0)
    count = mated_subjects(table[is_kept])
    if count < FEWEST_SUBJECTS:
        which = f"the faces with {where}" if where else "the faces"
        raise DistlbpError(
            f"This takes at least {FEWEST_SUBJECTS} subjects with two or more images who took no "
            f"part in training; {which} have {count}. "
            "Give other people's faces, or choose others with `where`."
        )
    if not is_kept.all():
        left_out = np.count_nonzero(~is_kept)
        log.info("%d faces are left out, as they are unnamed or took part in training.", left_out)
    return select(chosen, is_kept)


def calibrate_by_default(model: Model, dev: xr.Dataset, training: xr.Dataset) -> None:
    """Calibrate on development faces, or else on training faces if the model learnt nothing.

    If neither will do, an earlier calibration is deleted, unless the user chose its faces.
    """
    faces = select(dev, is_unseen(model, table_of(dev))) if count_samples(dev) else dev
    source = _DEV_SOURCE
    most_degraded = MOST_DEGRADED
    has_too_few = mated_subjects(table_of(faces)) < FEWEST_SUBJECTS
    if has_too_few and count_samples(training) and not model.has_learnt:
        subjects = table_of(training)["subject"]
        named = np.flatnonzero(subjects != "")
        sample = spread_sample(subjects.iloc[named], DEFAULT_FACES, _DEFAULT_FACES_PER_SUBJECT)
        faces = select(training, named[sample])
        source = "from the model's own training set"
        most_degraded = min(MOST_DEGRADED, len(subjects) // DEFAULT_DEGRADED_ONE_IN)
    if mated_subjects(table_of(faces)) >= FEWEST_SUBJECTS:
        calibrate_on(model, faces, source, most_degraded=most_degraded)
    elif not _intact_record(model).get("is_chosen"):
        _record_location(model).remove()


def calibrate_on(
    model: Model,
    faces: xr.Dataset,
    source: str = _DEV_SOURCE,
    *,
    is_chosen: bool = False,
    most_degraded: int = MOST_DEGRADED,
) -> ModelCalibration:
    """Calibrate the model on all pairs of these faces, or of as many as fit in memory.

    `source` ends the phrase "photos of 40 people". `is_chosen` says that the user chose them, so
    that no automatic calibration replaces this one.
    """
    subjects = table_of(faces)["subject"]

    def learn() -> ModelCalibration:
        most = _MOST_FEATURE_BYTES // model.encode(FaceBlock.blank()).nbytes
        sample = faces.drop_vars("template", errors="ignore")  # `verify` compares single images.
        if len(subjects) > most:
            sample = select(sample, spread_sample(subjects, most, _MOST_FACES_PER_SUBJECT))
        features = load(encode_faces(model, with_model_meshes(model, sample)), "feature")
        return _learn(model, features, source, sample, most_degraded)

    content = content_fingerprint(faces, colour=model.colour)
    stamp = fingerprint(content, subjects, source, most_degraded, *model.source_fingerprints)
    return _reuse_or_learn(model, stamp, learn, is_chosen)


def calibrate_on_features(
    model: Model, features: xr.Dataset, stamp: str, faces: xr.Dataset | None = None
) -> Calibration:
    """Calibrate the model on its own features of dev faces, whose fingerprint is `stamp`.

    Given those `faces`, the calibration meets degraded copies of them too.
    """
    learn = partial(_learn, model, features, _DEV_SOURCE, faces, MOST_DEGRADED)
    return _reuse_or_learn(model, stamp, learn, is_chosen=False).scale


def with_model_meshes(model: Model, faces: xr.Dataset) -> xr.Dataset:
    """The faces with the meshes that a frontal model would place, so that their trust is known."""
    while isinstance(model, FusedModel) and model.is_frontal:
        model = next(member for member in model.members if member.is_frontal)
    mesher = model.mesher
    return faces if mesher is None or "mesh" in faces else with_meshes_in_memory(faces, mesher)


def calibration_of(features: xr.Dataset) -> Calibration:
    """Fit a calibration to the scores of all pairs of these samples."""
    # Imported late, since `verify` and a gallery use this module without them.
    from distlbp.stages.evaluate import score_matrix
    from distlbp.stages.match import match_features

    matrix = score_matrix(match_features(features, features))
    found = evaluate_matrix(matrix, stage=f"calibrate {features.attrs['method']}", suspects=False)
    return Calibration.of(found.masks["all"].curve)


def stored_calibration(model: Model) -> ModelCalibration | None:
    """The calibration in the model's store, if it has one."""
    if model.location is None or not _record_location(model).exists():
        return None
    record = read_json(_record_location(model))
    if record["model"] != model.identity:
        return None
    return ModelCalibration.from_record(record, model.alignment)


def people_needed(far: float) -> int:
    """The fewest people among whose pairs this FAR would give three false accepts."""
    pairs = round(FEWEST_FALSE_ACCEPTS / far, 6)
    return math.ceil(_set_size(pairs))


def held_out(subjects: "pd.Series[str]", one_in: int, seed: int) -> Array:
    """For each face, whether its subject is among the one in so many that are held out.

    Subjects with one image and with several are drawn apart, so both sides get genuine pairs.
    """
    codes = pd.factorize(subjects, sort=True)[0]
    has_mate = np.bincount(codes) > 1
    order = np.random.default_rng([seed, 3]).permutation(len(has_mate))
    mated = order[has_mate[order]]
    single = order[~has_mate[order]]
    if len(mated) < 2 * FEWEST_SUBJECTS:
        raise DistlbpError(
            f"Holding subjects out takes {2 * FEWEST_SUBJECTS} training subjects with two or more "
            f"images; there are {len(mated)}. Give other people's faces the split dev."
        )
    held_mated = mated[: max(FEWEST_SUBJECTS, len(mated) // one_in)]
    held_single = single[: len(single) // one_in]
    return np.isin(codes, np.r_[held_mated, held_single])


def spread_sample(subjects: "pd.Series[str]", most: int, most_each: int) -> Array:
    """The ascending positions of up to `most` faces, with at most `most_each` of one subject.

    Subjects are taken in a fixed random order, and those with several images first.
    """
    codes = pd.factorize(subjects, sort=True)[0]
    sizes = np.bincount(codes)
    rng = np.random.default_rng(0)
    rank_in_subject = pd.Series(rng.random(len(codes))).groupby(codes).rank().to_numpy()
    subject_rank = rng.permutation(len(sizes))[codes]
    is_single = sizes[codes] < 2
    order = np.lexsort((rank_in_subject, subject_rank, is_single))
    return np.sort(order[rank_in_subject[order] <= most_each][:most])


def mated_subjects(table: pd.DataFrame) -> int:
    """How many subjects have two pictures that are not copies of each other."""
    pictures = table[next(name for name in ("original", "digest", "path") if name in table)]
    return int((pictures.groupby(table["subject"]).nunique() > 1).sum())


def is_unseen(model: Model, table: pd.DataFrame) -> Array:
    """For each face, whether it has a subject, and training met neither that nor its picture."""
    is_seen = model.mark_seen(table)[SEEN_COLUMNS].any(axis=1)
    return (~is_seen & (table["subject"] != "")).to_numpy()


def _set_size(pairs: float) -> float:
    """The size of the set that has this many pairs."""
    return (1 + math.sqrt(1 + 8 * pairs)) / 2


def _least_people(scale: Calibration) -> int:
    """For a record that lacks the count: (sum of k)² / (sum of k²), if subjects have k images.

    That is never more than their perplexity.
    """
    genuine_pairs = scale.genuine * scale.impostor_pairs / scale.impostor
    images = _set_size(genuine_pairs + scale.impostor_pairs)
    return round(images**2 / (images + 2 * genuine_pairs))


def _describe_source(faces: Source, where: str | None) -> str:
    """Where a user's faces came from. A model gets passed on, so it keeps no whole path."""
    source = "that were given to calibrate"
    if isinstance(faces, str | os.PathLike | Location):
        location = Location.of(faces)
        source = f"in {location.name}"
        if location.is_local:
            source = f"in {location.parent.name}/{location.name}"
    return source if where is None else f"{source} with {where}"


def _learn(
    model: Model, features: xr.Dataset, source: str, faces: xr.Dataset | None, most_degraded: int
) -> ModelCalibration:
    table = table_of(features)
    shares = table["subject"][table["subject"] != ""].value_counts(normalize=True).to_numpy()
    # The perplexity of the subjects, which is their number if all have equally many images.
    people = round(math.exp(-shares @ np.log(shares)))
    scale = calibration_of(features)
    quality = QualityRange.of_pairs(table, model.alignment)
    conditions = None
    if faces is not None and quality.medians and people >= people_needed(LOOSEST_FAR):
        conditions = _learn_conditions(model, faces, quality, most_degraded)
    photos = f"{len(table):,} photos of {len(shares):,} people {source}"
    return ModelCalibration(scale, people, quality, conditions, photos)


def _learn_conditions(
    model: Model, faces: xr.Dataset, quality: QualityRange, most: int
) -> Conditions | None:
    """From a sample of the faces, or None if it would be too small."""
    table = table_of(faces)
    rows = np.flatnonzero((table["subject"] != "") & ~table["original"].duplicated())
    rows = rows[spread_sample(table["subject"].iloc[rows], most, most_each=2)]
    if len(rows) < _FEWEST_DEGRADED or mated_subjects(table.iloc[rows]) < FEWEST_SUBJECTS:
        return None
    return Conditions.learn(model, select(faces, rows), quality)


def _reuse_or_learn(
    model: Model, stamp: str, learn: Callable[[], ModelCalibration], is_chosen: bool
) -> ModelCalibration:
    """The calibration of the faces whose fingerprint is `stamp`, learnt only if it is not stored.

    The model keeps it, unless the user chose the faces of the one that it has and not of this one.
    """
    record = _intact_record(model)
    is_stored = record.get("stamp") == stamp and record.get("revision") == _REVISION
    calibration = ModelCalibration.from_record(record, model.alignment) if is_stored else learn()
    if is_chosen or not (is_stored or record.get("is_chosen")):
        record = {
            "model": model.identity,
            "revision": _REVISION,
            "stamp": stamp,
            "is_chosen": is_chosen,
        }
        write_json(_record_location(model), record | calibration.to_record())
    return calibration


def _intact_record(model: Model) -> dict[str, Any]:
    """The stored record, or an empty one if it is missing, damaged or another model's."""
    record = intact_json(_record_location(model))
    return record if record and record["model"] == model.identity else {}


def _record_location(model: Model) -> Location:
    assert model.location is not None
    return model.location / _RECORD
