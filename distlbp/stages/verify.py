"""Verify: score two photos, and say what that score means."""

from typing import Any

import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import BOX_COLUMNS
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.stages.arguments import PhotoOptions, check_types
from distlbp.stages.calibrate import ModelCalibration, people_needed, stored_calibration
from distlbp.stages.encode import encode_in_memory
from distlbp.stages.ingest import load_faces
from distlbp.stages.model import Model
from distlbp.stores.samples import PathOrDataset, table_of

_USUAL_FARS = (0.001, 0.01, 0.1)
_UNCALIBRATED = (
    "This model has no calibration, so its scores have no scale. Give it one with `distlbp "
    "calibrate MODEL FACES`, on people it was not trained on, or train with `calibrate`."
)


class Verdict(float):
    """The score of two photos, as a float. Without a calibration, its attributes are None.

    Attributes
    ----------
    likelihood_ratio : how much likelier the score is for one person than for two
    is_bounded : the ratio is the furthest from 1 that the calibration's pairs can vouch for
    accepted, threshold, far : the decision, the least score that it takes, and the FAR there
    reason : why a calibrated model gives no decision, in which case those three are None
    """

    likelihood_ratio: float | None = None
    is_bounded: bool | None = None
    accepted: bool | None = None
    threshold: float | None = None
    far: float | None = None
    reason: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"score": float(self), **vars(self)}

    def sentences(self) -> list[str]:
        """The likelihood ratio and the decision, in words."""
        ratio = self.likelihood_ratio
        if ratio is None:
            return [_UNCALIBRATED]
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
            f"which takes a score of {self.threshold:.7g}."
        )


def verify(
    model: PathOrDataset | Model,
    first: PathLike,
    second: PathLike,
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
    first, second : image files
    far : the false accept rate to decide at, which takes a calibrated model; by default 0.001,
        or 0.01 or 0.1 if the calibration had too few people
    detect : find the faces. A model that was trained on detected faces does so anyway.
    detector : a file of YuNet's weights to detect with, instead of the model hub's
    assume_aligned : accept faces that are aligned otherwise than the model's

    Returns
    -------
    The score, as a float with the attributes `likelihood_ratio`, `accepted`, `threshold` and `far`.
    Where the calibration's people cannot back the FAR, `accepted` is None, with a `reason`.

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
    features = _encode_photos(model, [first, second], options)
    verdict = Verdict(model.comparator.pairs(features[:1], features[1:])[0])
    if calibration:
        verdict.likelihood_ratio, verdict.is_bounded = calibration.scale.likelihood_ratio(verdict)
        _decide(verdict, calibration, fars)
    return verdict


def _encode_photos(model: Model, paths: list[PathLike], options: PhotoOptions) -> Array:
    """The features of each photo's main face. Refuses a photo that has none."""
    files = [Location.of(path).url for path in paths]
    photos = pd.DataFrame({"location": files, "path": files, "subject": ""})
    faces = load_faces(photos, detector=options.detector_for(model, photos))
    for face in table_of(faces).to_dict("records"):
        if face["failure"]:
            raise DistlbpError(f"{face['path']} cannot be used: {face['failure']}.")
        if face.get("found_faces", 1) > 1:
            log.warning(
                "%s shows %d faces. The one in the box (%.0f, %.0f, %.0f, %.0f) is compared; "
                "crop the photo if another is meant.",
                face["path"],
                face["found_faces"],
                *(face[name] for name in BOX_COLUMNS),
            )
    return encode_in_memory(model, faces)["feature"].to_numpy()


def _decide(verdict: Verdict, calibration: ModelCalibration, fars: tuple[float, ...]) -> None:
    """Decide at the first of these FARs that the calibration backs, or say why it backs none."""
    for far in fars:
        threshold = calibration.scale.threshold_at(far)
        if threshold is not None and calibration.people >= people_needed(far):
            verdict.far = far
            verdict.threshold = threshold
            verdict.accepted = verdict >= threshold
            return
    # Assigned, so that the JSON has them as null.
    verdict.far = verdict.threshold = verdict.accepted = None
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
