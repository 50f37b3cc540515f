"""The quality of each face, measured from its pixels and landmarks.

The measures are columns of a faces table, and features and scores carry them on.
"""

import math

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import BOX_EYES, FACE_BOX
from distlbp.images.pictures import BLOCK_PICTURES
from distlbp.kernels.pixel_statistics import CELL_COLUMNS, CELL_ROWS, pixel_sums
from distlbp.runtime.tasks import consume_blocks
from distlbp.stores.samples import (
    count_samples,
    lazy_rows,
    source_boxes,
    source_landmarks,
    table_of,
    with_table,
)
from distlbp.variables import IMAGE, PIXEL_QUALITY_COLUMNS, RESOLUTION

_BOX_EYE_DISTANCE = float(np.ptp(BOX_EYES[:, 0]))
#: Gaussian noise gives Immerkær's mask a response with this many times its deviation.
_MASK_GAIN = 6
#: The same for the mean absolute response.
_MEAN_MASK_GAIN = _MASK_GAIN * math.sqrt(2 / math.pi)
#: Diagonal steps are longer, so an ordinary face looks this much sharper along them.
_DIRECTION_GAINS = np.array([1, 1, 1.25, 1.25])
_DECIMALS = 4


def measure_crops(crops: Array) -> dict[str, Array]:
    """The `PIXEL_QUALITY_COLUMNS` of uint8 crops (faces, height, width).

    docs/photos.md defines them.

    >>> noisy = np.random.default_rng(0).normal(100, 5, (1, 144, 112)).round().astype(np.uint8)
    >>> found = measure_crops(noisy)
    >>> round(found["crop_brightness"][0]), round(found["crop_noise"][0])
    (100, 5)
    """
    sums = pixel_sums(crops, FACE_BOX)
    pixels = sums.histogram.sum(axis=1)
    levels = np.arange(256)
    mean = sums.histogram @ levels / pixels
    variance = np.maximum(sums.histogram @ levels**2 / pixels - mean**2, 0)

    cells = np.sort(sums.residual.reshape(len(crops), math.prod(sums.residual.shape[1:])))
    # Eyes, hair and teeth respond like noise, so it is read where the face is smooth.
    noise = cells[:, cells.shape[1] // 4] / (CELL_ROWS * CELL_COLUMNS * _MEAN_MASK_GAIN)
    # The ones that are added keep a blank's measures finite.
    speckle = np.sqrt(sums.squared_residual * pixels) / (cells.sum(axis=1) + 1)
    sharpness = np.sqrt(sums.fine / (sums.coarse + 1)) / _DIRECTION_GAINS
    measures = {
        "crop_brightness": mean,
        "crop_contrast": np.sqrt(variance),
        "crop_levels": pixels**2 / np.square(sums.histogram).sum(axis=1),
        "crop_sharpness": sharpness.min(axis=1),
        "crop_isotropy": sharpness.min(axis=1) / np.maximum(sharpness.max(axis=1), 1e-9),
        "crop_noise": noise,
        "crop_speckle": speckle,
        "crop_blockiness": sums.flat / pixels,
    }
    return {name: measures[name].round(_DECIMALS) for name in PIXEL_QUALITY_COLUMNS}


def with_resolution(table: pd.DataFrame) -> pd.DataFrame:
    """The table of ingested faces with `RESOLUTION`, unless an earlier ingest gave it one."""
    if RESOLUTION in table:
        return table
    alignment = "eyes" if "eye1_x" in table else "none"
    eye_distances = np.nan_to_num(photo_scales(table, alignment)) * _BOX_EYE_DISTANCE
    return table.assign(**{RESOLUTION: eye_distances.round(1)})


def has_quality(table: pd.DataFrame | xr.Dataset) -> bool:
    """Whether some samples were measured. Imported embeddings and early stores were not."""
    return all(name in table for name in PIXEL_QUALITY_COLUMNS)


def with_quality(faces: xr.Dataset) -> xr.Dataset:
    """The faces with their measures, which takes a pass over the crops if they have none."""
    if has_quality(faces) or not count_samples(faces):
        return faces
    crops = lazy_rows(faces, IMAGE, BLOCK_PICTURES)
    parts = consume_blocks("measure quality", crops, _measure_block, np.ndindex(crops.numblocks))
    table = table_of(faces)
    # A store that was never measured may have a user's column under one of the names.
    table = table.rename(columns={name: f"user_{name}" for name in PIXEL_QUALITY_COLUMNS})
    measures = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return with_table(faces, with_resolution(table.assign(**measures)))


def _measure_block(_: object, crops: Array) -> dict[str, Array]:
    return measure_crops(crops)


def photo_scales(table: pd.DataFrame, alignment: str) -> Array:
    """For each face, its photo's pixels to one pixel of the face box."""
    if alignment == "none":
        whole = table[["source_width", "source_height"]].to_numpy(float)
        boxes = source_boxes(table)[:, 2:]
        areas = np.where(np.isnan(boxes), whole, boxes).prod(axis=1)
        return np.asarray(np.sqrt(areas / np.prod(FACE_BOX)))
    points = source_landmarks(table)
    return np.asarray(np.hypot(*(points[:, 1] - points[:, 0]).T) / _BOX_EYE_DISTANCE)
