"""The spot check: whether a plug-in still gives the features and scores that a model expects.

A model made with an unnumbered plug-in stores a few synthetic faces and what the method made of
them. The model is refused only if the plug-in, as it is now, makes something else of them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FACE_BOX, MEAN_LANDMARKS, FaceBlock, crop_face
from distlbp.kernels.comparator import Comparator

#: The names of a model's variables for the check start with this.
PREFIX = "spot_check_"
IMAGES = f"{PREFIX}images"
_DRAWN_FACES = 3
#: Floats may differ by this share of the largest, since other processors round differently.
_TOLERANCE = 1e-3


def draw_images(shape: tuple[int, ...]) -> Array:
    """uint8 (4, *shape): three drawn faces, and noise, in which rare codes occur too."""
    from distlbp.datasets import draw_face

    is_aligned = shape != FACE_BOX
    crops = []
    for number in range(_DRAWN_FACES):
        face = draw_face(number, number)
        crops.append(crop_face(face.image, face.landmarks[:2] if is_aligned else None))
    crops.append(np.random.default_rng(0).integers(0, 256, crops[0].shape, np.uint8))
    return np.stack(crops)


def as_faces(images: Array) -> FaceBlock:
    """The images with mean landmarks, and with three different channels as their colour.

    They are copied, since a plug-in may write into them.
    """
    landmarks = np.tile(MEAN_LANDMARKS, (len(images), 1, 1))
    colour = np.stack([images, images[..., ::-1], 255 - images], axis=-1)
    return FaceBlock(images.copy(), landmarks, colour=colour)


def to_dataset(images: Array, results: Mapping[str, Array]) -> xr.Dataset:
    """Variables for a model. Each of the named `results` has one row for each face."""
    face = f"{PREFIX}face"
    variables = xr.Dataset({IMAGES: ((face, f"{PREFIX}y", f"{PREFIX}x"), images)})
    for name, rows in results.items():
        variables[PREFIX + name] = ((face, f"{PREFIX}{name}_column"), rows)
    return variables


def changed_results(model: xr.Dataset, results: Mapping[str, Array]) -> list[str]:
    """The names of the `results` that are not as the model stores them."""
    stored = {name: model[PREFIX + name] for name in results if PREFIX + name in model}
    return [name for name in stored if not agree(stored[name].to_numpy(), results[name])]


def agree(stored: Array, fresh: Array) -> bool:
    """Whether two arrays are of one shape and type, and equal; floats up to rounding."""
    if stored.shape != fresh.shape or stored.dtype != fresh.dtype:
        return False
    if stored.dtype.kind != "f":
        return np.array_equal(stored, fresh)
    return bool(np.abs(stored - fresh).max() <= _TOLERANCE * np.abs(stored).max())


@dataclass(frozen=True, eq=False)
class SpotCheckedComparator(Comparator):
    """A plug-in comparator that carries a spot check, for stores of features, which have no model.

    It cannot be made from stored fields whose scores it does not reproduce.

    Attributes
    ----------
    check_rows, check_scores : float32, a few faces' features and their scores with each other,
        both flattened as stores need them; or both empty, for no check
    """

    check_rows: Array = field(default_factory=lambda: np.empty(0, np.float32))
    check_scores: Array = field(default_factory=lambda: np.empty(0, np.float32))

    def __post_init__(self) -> None:
        if not self.check_scores.size:
            return
        rows = self.check_rows.reshape(math.isqrt(self.check_scores.size), -1)
        if not agree(self.check_scores, self.compare(rows, self.prepare(rows)).ravel()):
            raise DistlbpError(
                f"The comparator {self.name} has changed since these features were made: it gives "
                "other scores for drawn faces. Go back to that version, or train and encode again."
            )


def attach(comparator: Comparator, model: xr.Dataset) -> Comparator:
    """An unnumbered plug-in comparator with the model's spot check, and any other as it is."""
    if not isinstance(comparator, SpotCheckedComparator):
        return comparator
    if comparator.revision or f"{PREFIX}features" not in model:
        return comparator
    rows = model[f"{PREFIX}features"].to_numpy().astype(np.float32).ravel()
    scores = model[f"{PREFIX}scores"].to_numpy().ravel()
    return replace(comparator, check_rows=rows, check_scores=scores)
