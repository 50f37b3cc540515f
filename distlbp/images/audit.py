"""The audit: what in a set of faces would make its results untrustworthy."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import BOX_EYES, MARGIN, box_landmarks, crop_face
from distlbp.images.hashes import match_hashes
from distlbp.images.quality_range import BLANK_CONTRAST, QualityRange
from distlbp.runtime.tasks import compute_blocks, map_rows
from distlbp.stores.samples import failures, lazy_rows, select, source_landmarks, table_of
from distlbp.variables import IMAGE

#: What each finding's entries are, as in "3 blank images".
FINDINGS = {
    "unreadable": "images that cannot be used",
    "duplicates": "images that one subject has more than once",
    "conflicts": "images that appear under several subjects",
    "near_duplicates": "images with resized or recompressed copies",
    "uncropped": "photos that are not cropped to a face",
    "several_faces": "photos with several faces of comparable size",
    "odd_sizes": "faces of an odd size or shape",
    "blank": "blank images",
    "poor": "faces of poor quality",
    "odd_landmarks": "faces with implausible landmarks",
    "not_frontalized": "faces that could not be frontalised",
    "shared_subjects": "subjects in both training and test",
    "shared_images": "training images that are also test images",
}
#: A face is odd if its size, or its ratio of height to width, is this far from the median.
_SIZE_FACTOR = 2.5
_SHAPE_FACTOR = 1.4
_MOST_TILT_DEGREES = 45
_UNCROPPED = "no face fills the frame of the average photo; pass --detect"

_FRAMING_STAGE = "check framing"
#: So many photos tell whether a set is cropped, and so many drawn faces make the template.
_SAMPLE_PHOTOS = 48
_TEMPLATE_FACES = 16
#: A smaller image has no room for both a usable face and a scene.
_LEAST_SCENE_SIDE = 100
#: Widths and heights at which the template is a face that fills a frame, tightly or loosely.
_FRAMES = [(width, round(width * shape)) for width in (26, 30, 35, 41) for shape in (1.05, 1.3)]
#: Sets of cropped faces reach 0.64 to 0.95, and sets of scenes 0.2 to 0.4.
_LEAST_LIKENESS = 0.5


def audit_faces(faces: xr.Dataset) -> dict[str, list[dict[str, Any]]]:
    """The findings for a faces Dataset with all its rows, by the keys of `FINDINGS`.

    `not_frontalized` is left to `mesh.unmeshed`. Overlap is judged by the `split` column, if any.
    """
    every = table_of(faces)
    table = every[every["failure"] == ""]
    is_training = (table["split"] == "train") if "split" in table else np.zeros(len(table), bool)
    duplicates, conflicts = _repeats(table)
    is_blank = table["grey_deviation"] < BLANK_CONTRAST
    return {
        "unreadable": [_entry([each["path"]], each["reason"]) for each in failures(every)],
        "duplicates": duplicates,
        "conflicts": conflicts,
        "near_duplicates": _near_duplicates(table),
        "uncropped": _flagged(every, {_UNCROPPED: _are_uncropped(every, faces)}),
        "several_faces": _several_faces(table),
        "odd_sizes": _odd_sizes(table) if len(table) else [],
        "blank": _flagged(table, {"nearly one grey level": is_blank}),
        "poor": _poor(table[~is_blank]),
        "odd_landmarks": _odd_landmarks(table),
        **overlap(table[is_training], table[~is_training]),
    }


def overlap(training: pd.DataFrame, test: pd.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """The findings on the subjects and the images that two tables of faces share."""
    subjects = training[training["subject"].isin(test["subject"])].drop_duplicates("subject")
    matches = _match_test_images(training, test)
    paths = training["path"][matches >= 0]
    test_paths = test["path"].iloc[matches[matches >= 0]]
    return {
        "shared_subjects": [
            _entry([path], f"subject {subject}")
            for path, subject in zip(subjects["path"], subjects["subject"], strict=True)
        ],
        "shared_images": [
            _entry([path], f"the same as the test image {test_path}")
            for path, test_path in zip(paths, test_paths, strict=True)
        ],
    }


def are_test_images(training: pd.DataFrame, test: pd.DataFrame) -> Array:
    """Whether each training face is a test face, or a copy of one."""
    return np.asarray(_match_test_images(training, test) >= 0)


def _match_test_images(training: pd.DataFrame, test: pd.DataFrame) -> Array:
    """For each training face, the position of a test face that it is a copy of, or -1."""
    firsts = np.flatnonzero(~test["original"].duplicated())
    found = pd.Index(test["original"].iloc[firsts]).get_indexer(pd.Index(training["original"]))
    matches: Array = np.append(firsts, -1)[found]  # `get_indexer` gives -1 too.
    if "perceptual_hash" in training and "perceptual_hash" in test:
        # A model goes by the hashes, which also find one photo that was cut in two ways. They may
        # take two shots of one sitting for copies, so they do not judge a subject on both sides.
        rows = np.flatnonzero((matches < 0) & ~training["subject"].isin(test["subject"]))
        matches[rows] = match_hashes(
            training["perceptual_hash"].iloc[rows], test["perceptual_hash"]
        )
    return matches


def _entry(paths: list[str], reason: str) -> dict[str, Any]:
    return {"paths": paths, "reason": reason}


def _flagged(table: pd.DataFrame, faults: dict[str, Any]) -> list[dict[str, Any]]:
    """An entry for each row that has any of the faults, which are a boolean for each row."""
    found = np.stack([np.asarray(rows) for rows in faults.values()], axis=1)
    reasons = np.array(list(faults))
    paths = table["path"].to_numpy()
    rows = np.flatnonzero(found.any(axis=1))
    return [_entry([paths[row]], "; ".join(reasons[found[row]])) for row in rows]


def _repeats(table: pd.DataFrame) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The entries for identical images: those of one subject, and those of several."""
    # One file may well have two roles, such as gallery and probe, but not one role twice.
    roles = [name for name in ("split", "template") if name in table]
    is_first = ~table.duplicated(["path", "subject"])
    files = table[is_first | table.duplicated(["path", "subject", *roles])]
    duplicates = []
    conflicts = []
    image = ["digest", "original"]  # Two faces in one photo differ in the second.
    for _, copies in files[files.duplicated(image, keep=False)].groupby(image, sort=False):
        subjects = copies["subject"].unique()
        if len(subjects) == 1:
            duplicates.append(_entry(copies["path"].tolist(), "identical pixels"))
        else:
            conflicts.append(_entry(copies["path"].tolist(), f"under {' and '.join(subjects)}"))
    return duplicates, conflicts


def _near_duplicates(table: pd.DataFrame) -> list[dict[str, Any]]:
    originals = table.drop_duplicates(["digest", "original"])["original"]
    copied = originals[originals.duplicated()]
    entries = []
    for _, copies in table[table["original"].isin(copied)].groupby("original", sort=False):
        subjects = copies["subject"].unique()
        where = f", under {' and '.join(subjects)}" if len(subjects) > 1 else ""
        entries.append(_entry(copies["path"].unique().tolist(), f"copies of one picture{where}"))
    return entries


def _several_faces(table: pd.DataFrame) -> list[dict[str, Any]]:
    # Only detection adds the column.
    rivals = pd.to_numeric(table.reindex(columns=["rival_faces"])["rival_faces"], errors="coerce")
    return _flagged(table, {"another face may be meant; give a box": rivals > 0})


def _poor(table: pd.DataFrame) -> list[dict[str, Any]]:
    reasons = QualityRange.lenient().reasons(table)
    faces = zip(table["path"], reasons, strict=True)
    return [_entry([path], reason) for path, reason in faces if reason]


def _odd_sizes(table: pd.DataFrame) -> list[dict[str, Any]]:
    if "eye1_x" in table:
        size = np.hypot(*_between_eyes(table))
        shape = np.ones(len(table))
    else:
        height, width = table[["source_height", "source_width"]].to_numpy(float).T
        size = np.sqrt(height * width)
        shape = height / width
    size = size / np.median(size)
    shape = shape / np.median(shape)
    faults = {
        f"under 1/{_SIZE_FACTOR} of the usual size": size < 1 / _SIZE_FACTOR,
        f"over {_SIZE_FACTOR} times the usual size": size > _SIZE_FACTOR,
        "another shape than most": np.maximum(shape, 1 / shape) > _SHAPE_FACTOR,
    }
    return _flagged(table, faults)


def _between_eyes(table: pd.DataFrame) -> Array:
    """(2, faces): how far the second eye lies across and down from the first."""
    points = source_landmarks(table)
    return np.asarray(points[:, 1] - points[:, 0]).T


def _odd_landmarks(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Unknown landmarks are NaN, which fails every comparison and so raises no fault."""
    across, down = _between_eyes(table)
    tilt = np.degrees(np.arctan2(abs(down), across))
    # In eye distances, from the point between the eyes.
    eye_distance = np.ptp(BOX_EYES[:, 0])
    points = (box_landmarks(source_landmarks(table)) - BOX_EYES.mean(axis=0)) / eye_distance
    nose = points[:, 2]
    mouth = points[:, 3:].mean(axis=1)
    mouth_width = np.hypot(*(points[:, 4] - points[:, 3]).T)
    faults = {
        "the eyes are steeply tilted": tilt > _MOST_TILT_DEGREES,
        "the nose is not between eyes and mouth": (nose[:, 1] < 0.05) | (nose[:, 1] > mouth[:, 1]),
        "the nose is far to one side": abs(nose[:, 0]) > 1,
        "the mouth is too near the eyes or too far": (mouth[:, 1] < 0.6) | (mouth[:, 1] > 2),
        "the mouth is too narrow or too wide": (mouth_width < 0.3) | (mouth_width > 1.5),
    }
    return _flagged(table, faults)


def _are_uncropped(table: pd.DataFrame, faces: xr.Dataset) -> Array:
    """Which photos are scenes and not faces. They are judged together, as one may be dark."""
    sides = table[["source_height", "source_width"]].min(axis=1).to_numpy()
    rows = np.flatnonzero(sides >= _LEAST_SCENE_SIDE)
    found = np.zeros(len(table), bool)
    if len(rows) and "eye1_x" not in table:
        sample = rows[np.argsort(table["digest"].to_numpy()[rows])[:_SAMPLE_PHOTOS]]
        crops = lazy_rows(select(faces, sample), IMAGE, len(sample))
        likeness = map_rows(_FRAMING_STAGE, _face_likeness, np.empty(0), crops)
        found[rows] = compute_blocks(_FRAMING_STAGE, likeness)[0][0] < _LEAST_LIKENESS
    return found


def _face_likeness(images: Array) -> Array:
    """How well the images' average edges correlate with a face's, at the best place and size.

    Every image gets the same value.
    """
    import cv2

    best = max(
        cv2.matchTemplate(_edges(images, frame), _template(), cv2.TM_CCOEFF_NORMED).max()
        for frame in _FRAMES
    )
    return np.full(len(images), best, float)


@cache
def _template() -> Array:
    """The edges of drawn faces, from the brows to the mouth."""
    from distlbp.datasets.drawing import draw_face

    faces = (draw_face(subject, 0) for subject in range(_TEMPLATE_FACES))
    crops = np.stack([crop_face(face.image, face.landmarks[:2]) for face in faces])
    boxes = crops[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    return _edges(np.concatenate([boxes, boxes[..., ::-1]]), (28, 36))[7:-4, 2:-2]


def _edges(images: Array, size: tuple[int, int]) -> Array:
    """The mean direction of edges (height, width, 2), as doubled angles: light may be any side."""
    import cv2

    fields = []
    for image in images.astype(np.float32):
        small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        down, across = np.gradient(np.log(small + 10))
        parts = np.dstack([across**2 - down**2, 2 * across * down, across**2 + down**2])
        parts = cv2.GaussianBlur(parts, (0, 0), 1)
        fields.append(parts[..., :2] / (parts[..., 2:] + 1e-4))
    return np.asarray(np.mean(fields, axis=0), np.float32)
