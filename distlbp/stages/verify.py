"""Verify: score two photos, and say what that score means."""

from typing import Any

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.evaluation.calibration import Calibration
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.stages.calibrate import stored_calibration
from distlbp.stages.encode import PhotoOptions
from distlbp.stages.model import Model
from distlbp.stores.samples import Stored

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
    """

    likelihood_ratio: float | None = None
    is_bounded: bool | None = None
    accepted: bool | None = None
    threshold: float | None = None
    far: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {"score": float(self), **vars(self)}

    def sentences(self) -> list[str]:
        if (ratio := self.likelihood_ratio) is None:
            return [_UNCALIBRATED]
        bound = ("at least " if ratio > 1 else "at most ") * bool(self.is_bounded)
        likelier = "one person than for two" if ratio >= 1 else "two people than for one"
        times = f"{float(f'{max(ratio, 1 / ratio):.3g}'):,.10g}"
        lines = [
            f"Likelihood ratio: {bound}{float(f'{ratio:.3g}'):,.10g}. "
            f"Such a score is {'at least ' * bool(bound)}{times} times as likely for {likelier}."
        ]
        if self.far is not None:
            lines.append(
                f"Decision: {'accept' if self.accepted else 'reject'} at FAR {100 * self.far:g}%, "
                f"which takes a score of {self.threshold:.7g}."
            )
        return lines


def verify(
    model: "Stored | Model",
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
        or 0.01 or 0.1 if the calibration had too few pairs
    detect : find the faces. A model that was trained on detected faces does so anyway.
    detector : a file of YuNet's weights to detect with, instead of the model hub's
    assume_aligned : accept faces that are aligned otherwise than the model's

    Returns
    -------
    The score, as a float with the attributes `likelihood_ratio`, `accepted`, `threshold` and `far`.

    Examples
    --------
    >>> photos = distlbp.write_drawn_faces(tmp_path / "photos", subjects=6, images=2)
    >>> faces = distlbp.ingest(photos, tmp_path / "faces.zarr")
    >>> model = distlbp.train(faces, tmp_path / "model.zarr", "lbp-chi2")
    >>> ann = tmp_path / "photos" / faces["path"].values[0]
    >>> verdict = verify(model, ann, ann, far=0.1, assume_aligned=True)
    >>> verdict.accepted, verdict.likelihood_ratio > 1
    (True, True)
    """
    model = Model.open(model)
    calibration = stored_calibration(model)
    point = _operating_point(calibration, far)
    table = pd.DataFrame({"location": [Location.of(photo).url for photo in (first, second)]})
    options = PhotoOptions(detect=detect, detector=detector, assume_aligned=assume_aligned)
    encoder = options.encoder(model, table)
    features, notes = encoder.block(table)
    found = encoder.table(table, [notes]).to_dict("records")
    for file, photo in zip(table["location"], found, strict=True):
        if photo["failure"]:
            raise DistlbpError(f"{file} cannot be used: {photo['failure']}.")
        if photo.get("found_faces", 1) > 1:
            log.warning(
                "%s shows %d faces. The one in the box (%.0f, %.0f, %.0f, %.0f) is compared; "
                "crop the photo if another is meant.",
                file,
                photo["found_faces"],
                *(photo[f"face_{key}"] for key in ("x", "y", "width", "height")),
            )
    verdict = Verdict(model.comparator.pairs(features[:1], features[1:])[0])
    if calibration:
        verdict.likelihood_ratio, verdict.is_bounded = calibration.likelihood_ratio(verdict)
    if point:
        verdict.far, verdict.threshold = point
        verdict.accepted = verdict >= verdict.threshold
    return verdict


def _operating_point(
    calibration: Calibration | None, far: float | str | None
) -> tuple[float, float] | None:
    """The FAR and its threshold."""
    if far is None:
        points = [(r, calibration.threshold_at(r)) for r in _USUAL_FARS] if calibration else []
        return next(((rate, found) for rate, found in points if found is not None), None)
    try:
        rate = float(far)
    except ValueError:
        rate = 0
    if not 0 < rate < 1:
        raise DistlbpError(f"`far` must be a rate between 0 and 1, such as 0.001; got {far!r}.")
    if calibration is None:
        raise DistlbpError(_UNCALIBRATED)
    if (threshold := calibration.threshold_at(rate)) is None:
        raise DistlbpError(
            f"A FAR of {rate:g} takes {1 / rate:,.0f} impostor pairs, and the model was calibrated "
            f"on {calibration.impostor_pairs:,}. Choose a higher `far`, or calibrate on more faces."
        )
    return rate, threshold
