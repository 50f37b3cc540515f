"""Verify: the score of two photos. They and their features stay in memory."""

from dataclasses import dataclass, replace

import pandas as pd

from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.stages.detection import Detector, chosen_detector
from distlbp.stages.model import Model
from distlbp.stages.photos import Preparation
from distlbp.stores.samples import Stored


@dataclass(frozen=True, kw_only=True)
class Photos:
    """How photos are to be prepared for a model that exists already.

    `one_face` refuses a photo with several comparable faces, unless a box says who is meant.
    """

    detect: bool = False
    detector: PathLike | None = None
    assume_aligned: bool = False
    one_face: bool = False

    def preparation(
        self, model: Model, table: pd.DataFrame, usual: Detector | None = None
    ) -> Preparation:
        """A model of detected faces detects by itself, with `usual` unless weights are named."""
        trained = model.dataset.attrs["alignment"]
        detect = self.detect or (trained == "detected" and not self.assume_aligned)
        if not self.assume_aligned:
            if detect or self.detector is not None:
                model.check_alignment("detected")
            elif trained == "eyes" and "eye1_x" not in table:
                raise DistlbpError(
                    "The model's faces were aligned by given eyes, and these photos come without. "
                    "Give their eyes in a manifest, or pass --detect --assume-aligned to find them."
                )
            else:
                model.check_alignment(Preparation.of(table, None).alignment)
        keeps_usual = detect and usual and self.detector is None
        detector = usual if keeps_usual else chosen_detector(detect, self.detector)
        return replace(Preparation.of(table, detector), one_face=self.one_face)


def verify(
    model: "Stored | Model",
    first: PathLike,
    second: PathLike,
    *,
    detect: bool = False,
    detector: PathLike | None = None,
    assume_aligned: bool = False,
) -> float:
    """Score two photos, exactly as `match` would. Higher means more alike.

    Parameters
    ----------
    model : a model store
    first, second : image files
    detect : find the faces. A model that was trained on detected faces does so anyway.
    detector : a file of YuNet's weights to detect with, instead of the model hub's
    assume_aligned : accept faces that are aligned otherwise than the model's
    """
    model = Model.open(model)
    table = pd.DataFrame({"location": [Location.of(photo).url for photo in (first, second)]})
    photos = Photos(detect=detect, detector=detector, assume_aligned=assume_aligned)
    preparation = photos.preparation(model, table)
    faces, notes = preparation.faces(table)
    failures = preparation.with_findings(table, [notes])["failure"]
    for file, failure in zip(table["location"], failures, strict=True):
        if failure:
            raise DistlbpError(f"{file} cannot be used: {failure}.")
    features, comparator = model.encode(faces), model.comparator
    return float(comparator.compare(features[:1], comparator.prepare(features[1:]))[0, 0])
