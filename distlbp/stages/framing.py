"""Whether images that are taken as cropped faces are so, judged without a detector."""

from functools import cache

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import MARGIN, crop_face
from distlbp.runtime.tasks import compute_blocks
from distlbp.stages.copies import Crops
from distlbp.stages.pictures import map_rows

_STAGE = "check framing"
_SAMPLE, _DRAWN = 48, 16
#: A smaller image has no room for both a usable face and a scene.
_LEAST_SCENE_SIDE = 100
#: Widths and heights at which the template is a face that fills a frame, tightly or loosely.
_FRAMES = [(width, round(width * shape)) for width in (26, 30, 35, 41) for shape in (1.05, 1.3)]
#: Sets of cropped faces reach 0.64 to 0.95, and sets of scenes 0.2 to 0.4.
_LEAST_LIKENESS = 0.5


def uncropped(table: pd.DataFrame, crops: Crops) -> Array:
    """A boolean for each row. The photos are judged together, as one may be dark or turned."""
    sides = table[["source_height", "source_width"]].min(axis=1).to_numpy()
    rows = np.flatnonzero(sides >= _LEAST_SCENE_SIDE)
    found = np.zeros(len(table), bool)
    if len(rows) and "eye1_x" not in table:
        sample = rows[np.argsort(table["digest"].to_numpy()[rows])[:_SAMPLE]]
        (likeness,) = compute_blocks(_STAGE, map_rows(_STAGE, _likeness, crops([sample])))
        found[rows] = likeness < _LEAST_LIKENESS
    return found


def _likeness(images: Array) -> float:
    """How well the images' average edges correlate with a face's, at the best place and size."""
    import cv2

    return max(
        float(cv2.matchTemplate(_edges(images, frame), _template(), cv2.TM_CCOEFF_NORMED).max())
        for frame in _FRAMES
    )


@cache
def _template() -> Array:
    """The edges of drawn faces, from the brows to the mouth."""
    from distlbp.datasets.drawing import draw_face

    faces = (draw_face(subject, 0) for subject in range(_DRAWN))
    crops = np.stack([crop_face(face.image, face.landmarks[:2]) for face in faces])
    boxes = crops[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    return _edges(np.concatenate([boxes, boxes[..., ::-1]]), (28, 36))[7:-4, 2:-2]


def _edges(images: Array, size: tuple[int, int]) -> Array:
    """The mean direction of edges (height, width, 2), as doubled angles: light may be any side."""
    import cv2

    fields = []
    for image in images.astype(np.float32):
        down, across = np.gradient(
            np.log(cv2.resize(image, size, interpolation=cv2.INTER_AREA) + 10)
        )
        parts = np.dstack([across**2 - down**2, 2 * across * down, across**2 + down**2])
        parts = cv2.GaussianBlur(parts, (0, 0), 1)
        fields.append(parts[..., :2] / (parts[..., 2:] + 1e-4))
    return np.asarray(np.mean(fields, axis=0), np.float32)
