"""The quality of each face, measured from its pixels and landmarks."""

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import BOX_EYES, FACE_BOX
from distlbp.stores.samples import source_boxes, source_landmarks

_BOX_EYE_DISTANCE = float(np.ptp(BOX_EYES[:, 0]))


def photo_scales(table: pd.DataFrame, alignment: str) -> Array:
    """For each face, its photo's pixels to one pixel of the face box."""
    if alignment == "none":
        whole = table[["source_width", "source_height"]].to_numpy(float)
        boxes = source_boxes(table)[:, 2:]
        areas = np.where(np.isnan(boxes), whole, boxes).prod(axis=1)
        return np.asarray(np.sqrt(areas / np.prod(FACE_BOX)))
    points = source_landmarks(table)
    return np.asarray(np.hypot(*(points[:, 1] - points[:, 0]).T) / _BOX_EYE_DISTANCE)
