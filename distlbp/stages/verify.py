"""Verify: score two photos, and say what that score means."""

import shlex
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, without_passwords
from distlbp.faces import BOX_COLUMNS, FaceBlock
from distlbp.images.in_memory import (
    InMemory,
    as_feature_rows,
    as_vectors,
    photos_table,
)
from distlbp.images.quality_range import QualityRange, are_blank
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.stages.arguments import PhotoOptions, check_types
from distlbp.stages.calibrate import (
    LOOSEST_FAR,
    ModelCalibration,
    people_needed,
    stored_calibration,
    with_model_meshes,
)
from distlbp.stages.encode import encode_in_memory
from distlbp.stages.ingest import load_faces
from distlbp.stages.model import Model
from distlbp.stores.samples import PathOrDataset, table_of

_USUAL_FARS = (0.001, 0.01, LOOSEST_FAR)
#: A likelihood ratio within this factor of 1 is weak support, which misleads nobody.
_WEAK_RATIO = 10
_UNCALIBRATED = (
    "This model has no calibration, so its scores have no scale. Give it one with `distlbp "
    "calibrate MODEL FACES`, on people it was not trained on, or train with `calibrate`."
)


class Verdict(float):
    """The score of two photos, as a float. An attribute that cannot be backed is None.

    Attributes
    ----------
    likelihood_ratio : how much likelier the score is for one person than for two
    is_bounded : the ratio is the furthest from 1 that the calibration's pairs can vouch for
    accepted, threshold, far : the decision, the least score that it takes, and the FAR there
    reason : why there is no decision, in which case those three are None
    calibrated_on : the photos on which that FAR was measured, in words
    calibrate_command : the command that measures it on the user's own
    """

    likelihood_ratio: float | None = None
    is_bounded: bool | None = None
    accepted: bool | None = None
    threshold: float | None = None
    far: float | None = None
    reason: str | None = None
    calibrated_on: str | None = None
    calibrate_command: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"score": float(self), **vars(self)}

    def sentences(self) -> list[str]:
        """The likelihood ratio and the decision, in words."""
        ratio = self.likelihood_ratio
        if ratio is None:
            return [self._decision_sentence()]
        if ratio >= 1:
            bound, times, likelier = "at least ", ratio, "one person than for two"
        else:
            bound, times, likelier = "at most ", 1 / ratio, "two people than for one"
        ratio_text = _three_digits(ratio)
        times_text = _three_digits(times)
        if self.is_bounded:
            ratio_text = bound + ratio_text
            times_text = "at least " + times_text
        meaning = f"Such a score is {times_text} times as likely for {likelier}."
        return [f"Likelihood ratio: {ratio_text}. {meaning}", self._decision_sentence()]

    def _decision_sentence(self) -> str:
        if self.far is None:
            return f"No decision. {self.reason}"
        return (
            f"Decision: {'accept' if self.accepted else 'reject'} at FAR {100 * self.far:g}%, "
            f"which takes a score of {self.threshold:.7g}. That rate was measured on "
            f"{self.calibrated_on}, and may be many times higher for another camera or other "
            f"people. To measure it on your own photos: {self.calibrate_command}"
        )


def verify(
    model: PathOrDataset | Model,
    first: InMemory,
    second: InMemory,
    *,
    far: float | str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    assume_aligned: bool = False,
) -> Verdict:
    """Score two photos as `match` would, without storing anything. Higher means more alike.

    Parameters
    ----------
    model : a model store
    first, second : each an image file's path or bytes, a PIL image, an array of pixels, or one row
        of this model's features, whose quality is taken on trust. A blank photo is refused.
    far : the false accept rate to decide at, which takes a calibrated model; by default 0.001,
        or 0.01 or 0.1 if the calibration had too few people
    detect : find the faces. A model that was trained on detected faces does so anyway.
    detector : a file of YuNet's weights to detect with, instead of the model hub's
    assume_aligned : accept faces that are aligned otherwise than the model's

    Returns
    -------
    The score, as a float with the attributes `likelihood_ratio`, `accepted`, `threshold` and `far`.
    The threshold follows the quality of both photos. Where one is unlike all that the calibration
    met, or its people cannot back the FAR, `accepted` is None, with a `reason`.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=18, images=2)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2")
    >>> ann = tmp_path / "photos" / faces["path"].values[0]
    >>> verdict = verify(model, ann, ann, far=0.1, assume_aligned=True)
    >>> verdict.accepted, verdict.likelihood_ratio > 1
    (True, True)
    """
    check_types(model=model, first=first, second=second)
    options = PhotoOptions(detect, detector, assume_aligned)
    model = Model.open(model)
    calibration = stored_calibration(model)
    fars = _USUAL_FARS if far is None else (_checked_far(far, calibration),)
    first_row, first_face = _encode(model, "first", first, options)
    second_row, second_face = _encode(model, "second", second, options)
    pair = pd.concat([first_face, second_face], ignore_index=True)
    verdict = Verdict(model.comparator.pairs(first_row, second_row)[0])
    if calibration is None:
        faults = _describe_faults(pair, QualityRange.ordinary(model.alignment).reasons(pair))
        verdict.accepted = None
        verdict.reason = f"{faults} {_UNCALIBRATED}".lstrip()
        return verdict

    # All are assigned, so that the JSON has them, if only as null.
    verdict.likelihood_ratio = verdict.is_bounded = None
    verdict.far = verdict.threshold = verdict.accepted = None
    verdict.calibrated_on = calibration.photos or "photos that the model does not record"
    verdict.calibrate_command = _calibrate_command(model, options)
    faults = _describe_faults(pair, calibration.reasons(pair))
    if faults:
        _withhold(verdict, calibration, faults)
    else:
        verdict.likelihood_ratio, verdict.is_bounded = calibration.likelihood_ratio(verdict, pair)
        _decide(verdict, calibration, pair, fars)
    return verdict


def _encode(
    model: Model, name: str, given: InMemory, options: PhotoOptions
) -> tuple[Array, pd.DataFrame]:
    """One argument's row of features, and a row of metadata with its `path` and any quality."""
    vectors = as_vectors(given, matrices=False)
    if vectors is not None:
        _require_one(name, len(vectors))
        example = model.encode(FaceBlock.blank())
        row = as_feature_rows(vectors, example.shape[1], example.dtype)
        return row, pd.DataFrame({"path": [f"The {name} row"]})
    photos = photos_table(given)
    _require_one(name, len(photos))
    if not isinstance(photos["location"].iloc[0], str):
        photos["path"] = f"The {name} photo"
    return _encode_photo(model, photos, options)


def _require_one(name: str, count: int) -> None:
    if count != 1:
        raise DistlbpError(f"`{name}` is one photo or one row of features; got {count}.")


def _encode_photo(
    model: Model, photos: pd.DataFrame, options: PhotoOptions
) -> tuple[Array, pd.DataFrame]:
    """The features and the metadata of a photo's main face. Refuses a photo that has none."""
    faces = load_faces(photos, detector=options.detector_for(model, photos), colour=model.colour)
    table = table_of(faces)
    (face,) = table.to_dict("records")
    if face["failure"]:
        raise DistlbpError(f"{face['path']} cannot be used: {face['failure']}.")
    if are_blank(table)[0]:
        raise DistlbpError(f"{face['path']} cannot be used: it is blank, nearly one grey level.")
    if face.get("found_faces", 1) > 1:
        log.warning(
            "%s shows %d faces. The one in the box (%.0f, %.0f, %.0f, %.0f) is compared; "
            "crop the photo if another is meant.",
            face["path"],
            face["found_faces"],
            *(face[name] for name in BOX_COLUMNS),
        )
    faces = with_model_meshes(model, faces)
    return encode_in_memory(model, faces)["feature"].to_numpy(), table_of(faces)


def _describe_faults(pair: pd.DataFrame, reasons: list[str]) -> str:
    """A sentence for each photo that has a reason."""
    photos = zip(pair["path"], reasons, strict=True)
    return " ".join(f"{path} is {reason}." for path, reason in photos if reason)


def _calibrate_command(model: Model, options: PhotoOptions) -> str:
    """It prepares the user's photos as this call did."""
    words = ["distlbp", "calibrate", str(model.location), "YOUR_PHOTOS"]
    if options.detector is not None:
        words += ["--detector", str(Location.of(options.detector))]
    elif options.detect:
        words.append("--detect")
    if options.assume_aligned:
        words.append("--assume-aligned")
    return without_passwords(shlex.join(words))


def _withhold(verdict: Verdict, calibration: ModelCalibration, faults: str) -> None:
    """Say why a pair that is unlike the calibration's gets no decision."""
    known = "The calibration met no such photos"
    if calibration.photos is None:
        known = "The calibration does not record having met such photos"
        # It may well have met them, so the ratio stays where it claims little.
        ratio, is_bounded = calibration.scale.likelihood_ratio(verdict)
        if 1 / _WEAK_RATIO < ratio < _WEAK_RATIO and not is_bounded:
            verdict.likelihood_ratio = ratio
            verdict.is_bounded = False
    verdict.reason = (
        f"{faults} {known}, and strangers can look alike in them. Use a better photo, or calibrate "
        f"on photos like these: {verdict.calibrate_command}"
    )


def _decide(
    verdict: Verdict, calibration: ModelCalibration, pair: pd.DataFrame, fars: tuple[float, ...]
) -> None:
    """Decide at the first of these FARs that the calibration backs, or say why it backs none."""
    for far in fars:
        threshold = calibration.thresholds(pair[:1], pair[1:], far).item()
        if not np.isnan(threshold):
            verdict.far = far
            verdict.threshold = threshold
            verdict.accepted = verdict >= threshold
            return
    verdict.reason = (
        f"A FAR of {fars[-1]:g} takes a calibration on {people_needed(fars[-1]):,} people, however "
        f"many images each has, and this one's images count as {calibration.people:,} people. "
        "Calibrate on more people with `distlbp calibrate MODEL FACES`, or choose a higher `far`."
    )


def _checked_far(far: float | str, calibration: ModelCalibration | None) -> float:
    """The FAR as a number. Refuses one for which the model has no threshold at all."""
    try:
        rate = float(far)
    except (TypeError, ValueError):
        rate = 0
    if not 0 < rate < 1:
        raise DistlbpError(f"`far` must be a rate between 0 and 1, such as 0.001; got {far!r}.")
    if calibration is None:
        raise DistlbpError(_UNCALIBRATED)
    if calibration.scale.threshold_at(rate) is None:
        raise DistlbpError(
            f"A FAR of {rate:g} takes {1 / rate:,.0f} impostor pairs, and the model was calibrated "
            f"on {calibration.scale.impostor_pairs:,}. Choose a higher `far`, or calibrate on more "
            "people."
        )
    return rate


def _three_digits(number: float) -> str:
    """Rounded to three significant digits, and written without an exponent."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.10g}"
