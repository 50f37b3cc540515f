"""Faces stores: aligned crops, and what ingest found out about each image."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import BOX_COLUMNS, LANDMARK_COLUMNS, box_landmarks, unknown_landmarks
from distlbp.fingerprints import fingerprint
from distlbp.stores.samples import table_of
from distlbp.variables import INSPECTION_COLUMNS as INSPECTION_COLUMNS


def failures(table: pd.DataFrame) -> list[dict[str, Any]]:
    failed = table[table["failure"] != ""]
    return [
        {"path": path, "reason": reason}
        for path, reason in zip(failed["path"], failed["failure"], strict=True)
    ]


def source_landmarks(table: pd.DataFrame) -> Array:
    """float64 (faces, 5, 2) in pixels of the source images; NaN where unknown."""
    return table.reindex(columns=list(LANDMARK_COLUMNS)).to_numpy(float).reshape(-1, 5, 2)


def source_boxes(table: pd.DataFrame) -> Array:
    """float64 (faces, 4), as `BOX_COLUMNS`; NaN where unknown."""
    return table.reindex(columns=list(BOX_COLUMNS)).to_numpy(float)


def source_places(table: pd.DataFrame) -> Array:
    """float64 (faces, 8): all that says where a face is cut out, its eyes and then its box."""
    return np.hstack([source_landmarks(table)[:, :2].reshape(-1, 4), source_boxes(table)])


def landmarks_in_box(faces: xr.Dataset) -> Array:
    """float64 (faces, 5, 2) in pixels of the face box; NaN where unknown."""
    if faces.attrs["alignment"] == "none":
        return unknown_landmarks(faces.sizes["sample"])
    return box_landmarks(source_landmarks(table_of(faces)))


def content_fingerprint(faces: xr.Dataset) -> str:
    """Covers these faces' pixels and landmarks, and neither their labels nor other faces."""
    table = table_of(faces)
    preparation = [faces.attrs[key] for key in ("revision", "alignment", "noise")]
    if faces.attrs["alignment"] == "none":  # Boxes, if any, are then what was cut out.
        preparation += [table[name] for name in BOX_COLUMNS if name in table]
    return fingerprint(preparation, table["digest"], source_landmarks(table))
