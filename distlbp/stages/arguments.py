"""The arguments that `verify`, `calibrate` and a gallery share: their types, and photo options."""

import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image

from distlbp.errors import DistlbpError, check_type
from distlbp.images.alignment import alignment_of
from distlbp.images.detection import Detector, chosen_detector
from distlbp.locations import Location, PathLike
from distlbp.stages.model import Model

_NONE = type(None)
_PATH = (str, os.PathLike, Location)
_SOURCE = (*_PATH, pd.DataFrame, xr.Dataset, xr.DataArray)
_IMAGES = "a path, a table of paths, or a Dataset of faces or features"
_PHOTO = (
    (*_PATH, bytes, bytearray, memoryview, Image.Image, np.ndarray, list, tuple),
    "the path or the bytes of a photo, a PIL image, pixels or a row of features",
)
_FLAG = (Integral, np.bool_, _NONE), "True or False"

#: For each argument, its types and how a message describes them.
_EXPECTED: dict[str, tuple[tuple[type, ...], str]] = {
    "path": (_PATH, "a path or a URL"),
    "first": _PHOTO,
    "second": _PHOTO,
    "model": ((*_PATH, xr.Dataset, Model), "a model's path, or the Dataset that `train` returned"),
    "faces": (_SOURCE, "a path, a table of paths, or a Dataset of faces"),
    "source": (_SOURCE, _IMAGES),
    "strangers": ((*_SOURCE, _NONE), _IMAGES),
    "detector": ((*_PATH, _NONE), "the path of a detector's weights"),
    "subject": ((str, _NONE), "a name, as text"),
    "pattern": ((str, _NONE), "text, such as '{subject}/*'"),
    "where": ((str, _NONE), "a rule, as text, such as \"split == 'test'\""),
    "top": ((Integral,), "a whole number"),
    "fpir": ((Real,), "a number, such as 0.01"),
    "detect": _FLAG,
    "assume_aligned": _FLAG,
    "skip_unreadable": _FLAG,
    "all_faces": _FLAG,
}


def check_types(**arguments: Any) -> None:
    """Apply `check_type` to arguments that mean the same in several functions, by their names."""
    for name, value in arguments.items():
        check_type(name, value, *_EXPECTED[name])


@dataclass(frozen=True)
class PhotoOptions:
    """How the user wants photos prepared for a model that exists already. See `verify`."""

    detect: bool = False
    detector: PathLike | None = None
    assume_aligned: bool = False

    def __post_init__(self) -> None:
        check_types(**vars(self))

    def detector_for(
        self, model: Model, photos: pd.DataFrame, default: Detector | None = None
    ) -> Detector | None:
        """The detector that finds the faces in these photos, if they need one.

        A model of detected faces detects unasked, with `default` unless the user names weights.
        Photos that would be aligned otherwise than the model's faces are refused.
        """
        detects = self.detect or self.detector is not None
        if not self.assume_aligned:
            detects = detects or model.alignment == "detected"
            alignment = "detected" if detects else alignment_of(photos, None)
            if (model.alignment, alignment) == ("eyes", "none"):
                raise DistlbpError(
                    "The model's faces were aligned by given eyes, and these photos come without. "
                    "Give their eyes in a manifest, or pass `detect` and `assume_aligned`."
                )
            model.check_alignment(alignment)
        if detects and default is not None and self.detector is None:
            return default
        return chosen_detector(detects, self.detector)
