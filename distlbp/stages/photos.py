"""From a picture to an aligned crop: what one task does with one photo."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import (
    BOX_COLUMNS,
    LANDMARK_COLUMNS,
    FaceBlock,
    box_landmarks,
    crop_face,
    crop_shape,
)
from distlbp.fingerprints import digest
from distlbp.formats.images import UnreadableImageError
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.detection import NO_FACE, Detector, Face
from distlbp.stages.reading import Content, Picture, grey_pixels
from distlbp.stores.faces import source_boxes, source_landmarks, source_places
from distlbp.variables import FACE_COUNT_COLUMNS, FINDING_COLUMNS

REVISION = 2
#: Enlarging anything smaller gives a smooth patch that matches every other such patch.
LEAST_SIDE = 12
_LEAST_EYE_DISTANCE = 4
_DETECTIONS = [*LANDMARK_COLUMNS, *BOX_COLUMNS, *FACE_COUNT_COLUMNS]
#: So few photos are not worth a trip to the workers.
_FEW_PHOTOS = 4


@dataclass(frozen=True)
class Preparation:
    """How images become crops. `alignment` is ``eyes``, ``detected`` or ``none``.

    With `one_face`, a photo with several comparable faces and no box cannot be used.
    With `is_cropped`, the pictures are crops with this alignment already.
    """

    alignment: str
    detector: Detector | None = None
    noise: float = 0.0
    seed: int = 0
    one_face: bool = False
    is_cropped: bool = False

    @classmethod
    def of(
        cls, table: pd.DataFrame, detector: Detector | None, noise: float = 0.0, seed: int = 0
    ) -> "Preparation":
        alignment = "detected" if detector else "eyes" if "eye1_x" in table else "none"
        return cls(alignment, detector, noise, seed if noise else 0)

    @property
    def crop_shape(self) -> tuple[int, int]:
        return crop_shape(self.alignment != "none")

    @property
    def attrs(self) -> dict[str, Any]:
        """What a faces store records of how its crops were made."""
        noise = {"deviation": float(self.noise), "seed": self.seed}
        attrs = {"revision": REVISION, "alignment": self.alignment, "noise": noise}
        return attrs | ({"detector": self.detector.fingerprint} if self.detector else {})

    def every_face(self, table: pd.DataFrame) -> pd.DataFrame:
        """A row, with its box, for each face. A photo with a box or no face keeps its one row."""
        if self.detector is None:
            raise DistlbpError("To take every face of a photo, pass `detect`.")
        photos = list(zip(table["location"], source_boxes(table), strict=True))
        if len(photos) <= _FEW_PHOTOS:
            parts = [_find_boxes(photos, self.detector)]
        else:
            parts = map_tasks("find faces", _find_boxes, batches(photos), self.detector)
        boxes = [each for part in parts for each in part]
        rows = table.iloc[np.repeat(np.arange(len(table)), [len(each) for each in boxes])]
        columns = dict(zip(BOX_COLUMNS, np.concatenate(boxes).T, strict=True))
        return rows.reset_index(drop=True).assign(**columns)

    def crop(self, picture: Picture | Content, place: Array) -> tuple[Array, list[Any]]:
        """The crop without noise, blank if it cannot be made, and a note for `findings`.

        `place` is a row of `source_places`.
        """
        try:
            return self._crop(grey_pixels(picture), place[:4].reshape(2, 2), place[4:])
        except UnreadableImageError as error:
            unknown = [np.nan] * (len(_DETECTIONS) - 2) + [0, 0] if self.detector else []
            return np.zeros(self.crop_shape, np.uint8), ["", str(error), 0, 0, 0.0, *unknown]

    def with_noise(self, crop: Array, note: list[Any]) -> Array:
        """Seeded by the image's content, so that it does not depend on order or chunks."""
        if not (self.noise and note[0]):
            return crop
        rng = np.random.default_rng([self.seed, int(note[0], 16)])
        noisy: Array = np.rint(np.clip(rng.normal(crop, self.noise), 0, 255)).astype(np.uint8)
        return noisy

    def faces(self, table: pd.DataFrame) -> tuple[FaceBlock, list[Any]]:
        """Faces that go straight to a model, with their notes."""
        crops, notes = zip(*map(self.crop, table["location"], source_places(table)), strict=True)
        landmarks = source_landmarks(table)
        if self.detector:
            found = np.array([note[len(FINDING_COLUMNS) :] for note in notes])
            landmarks = found[:, : len(LANDMARK_COLUMNS)].reshape(landmarks.shape)
        in_box = box_landmarks(landmarks)
        # A failed image's landmarks may be anything, and a method must not stumble on them.
        in_box[[not note[0] for note in notes]] = np.nan
        return FaceBlock(np.stack(list(map(self.with_noise, crops, notes))), in_box), list(notes)

    def findings(self, notes: Sequence[list[Any]]) -> pa.Table:
        """Each image's `FINDING_COLUMNS` and what a detector found."""
        columns = [*FINDING_COLUMNS, *(_DETECTIONS if self.detector else ())]
        return pa.table(dict(zip(columns, zip(*notes, strict=True), strict=True)))

    @staticmethod
    def with_findings(table: pd.DataFrame, parts: Iterable[pa.Table]) -> pd.DataFrame:
        found = pa.concat_tables(parts, promote_options="permissive").combine_chunks().to_pandas()
        kept = {name: column.array for name, column in table.items() if name != "location"}
        return pd.DataFrame(kept | dict(found.items()), copy=False)

    def _crop(self, image: Array, eyes: Array, place: Array) -> tuple[Array, list[Any]]:
        # Pixels, not bytes: one picture saved in two lossless formats is the same image.
        content = digest("{}x{}".format(*image.shape).encode(), np.ascontiguousarray(image).data)
        crop, detected = (image, []) if self.is_cropped else self._cut(image, eyes, place)
        return crop, [content, "", *image.shape, _deviation(crop), *detected]

    def _cut(self, image: Array, eyes: Array, place: Array) -> tuple[Array, list[Any]]:
        """The crop, and what a detector found."""
        height, width = image.shape
        if min(height, width) < LEAST_SIDE:
            raise UnreadableImageError(
                f"only {width}×{height} pixels; a face needs {LEAST_SIDE} a side"
            )
        detected, box = [], None if any(map(math.isnan, place.tolist())) else place
        if self.alignment == "eyes":
            _check_eyes(eyes, width, height)
        elif box is not None:
            _check_box(box, width, height)
        if self.detector:
            faces = self.detector.faces(image, box)
            taken, rivals = faces[0], _rivals(faces) if box is None else []
            if rivals and self.one_face:
                raise UnreadableImageError(_ask_who_is_meant([taken, *rivals]))
            eyes = taken.landmarks[:2]
            detected = [*taken.landmarks.ravel().tolist(), *taken.box, len(faces), len(rivals)]
        return crop_face(image, None if self.alignment == "none" else eyes, box), detected


def check_failures(table: pd.DataFrame, skip_unreadable: bool) -> None:
    """Refuse images that cannot be read, unless told to skip them. Only list faceless ones."""
    failed = table[table["failure"] != ""]
    faceless = failed["failure"] == NO_FACE
    unreadable = failed[~faceless]
    if len(unreadable):
        listing = "".join("\n  " + unreadable["path"] + ": " + unreadable["failure"])
        summary = f"{len(unreadable):,} of {len(table):,} images cannot be used:{listing}"
        if len(unreadable) == len(table):
            raise DistlbpError(summary)
        if not skip_unreadable:
            raise DistlbpError(f"{summary}\nMend them, or pass `skip_unreadable` to go on without.")
        log.info("%s\nGoing on without them.", summary)
    if faceless.any():
        listing = "".join("\n  " + failed["path"][faceless])
        log.info("No face was found in %d of %d photos:%s", faceless.sum(), len(table), listing)


def require_a_face(table: pd.DataFrame) -> None:
    if (table["failure"] != "").all():
        raise DistlbpError(
            f"No face was found in any photo ({some_of(table['path'])}). A face must be at "
            "least 30 pixels wide and a hundredth of the photo's longer side, and lie in its "
            "box if one is given."
        )


def _find_boxes(photos: Sequence[tuple[str, Array]], detector: Detector) -> list[Array]:
    found = []
    for file, given in photos:
        boxes = [given]
        if np.isnan(given).any():
            with suppress(UnreadableImageError):  # `crop` will give the reason.
                boxes = [face.box for face in detector.faces(grey_pixels(file))]
        found.append(np.array(boxes))
    return found


def _rivals(faces: list[Face]) -> list[Face]:
    """The other faces that have at least half the area of the first."""
    return [face for face in faces[1:] if face.box[2:].prod() >= faces[0].box[2:].prod() / 2]


def _ask_who_is_meant(faces: list[Face]) -> str:
    boxes = some_of("({:.0f}, {:.0f}, {:.0f}, {:.0f})".format(*face.box) for face in faces)
    return (
        f"it shows {len(faces)} faces of comparable size, in the boxes {boxes}; say who is meant "
        f"in a manifest with the columns path, subject, {', '.join(BOX_COLUMNS)}"
    )


def _check_box(box: Array, width: int, height: int) -> None:
    inside = np.minimum(box[:2] + box[2:], [width, height]) - np.maximum(box[:2], 0)
    if inside.min() < LEAST_SIDE:
        raise UnreadableImageError(
            f"under {LEAST_SIDE} pixels a side of the box lie in the {width}×{height} image"
        )
    if (box[2:] > 2 * max(width, height)).any():
        raise UnreadableImageError(f"the box is far larger than the {width}×{height} image")


def _check_eyes(eyes: Array, width: int, height: int) -> None:
    (x1, y1), (x2, y2) = eyes.tolist()
    if any(map(math.isnan, (x1, y1, x2, y2))):
        raise UnreadableImageError("the manifest lacks an eye; give both, or pass `detect`")
    if min(x1, y1, x2, y2) < -1 or max(x1, x2) > width or max(y1, y2) > height:
        raise UnreadableImageError(f"an eye lies outside the {width}×{height} image")
    if math.hypot(x2 - x1, y2 - y1) < _LEAST_EYE_DISTANCE:
        raise UnreadableImageError(f"the eyes are under {_LEAST_EYE_DISTANCE} pixels apart")


def _deviation(crop: Array) -> float:
    """Of a sample of the pixels, as `numpy.std` gives it in three times as long."""
    levels = crop[::4, ::4].astype(float).ravel()
    levels -= levels.sum() / len(levels)
    return round(math.sqrt((levels * levels).sum() / len(levels)), 3)
