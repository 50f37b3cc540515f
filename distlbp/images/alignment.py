"""From one picture to its aligned crop, and the reasons why a picture cannot be used."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import BOX_COLUMNS, LANDMARK_COLUMNS, crop_face, crop_shape
from distlbp.fingerprints import digest
from distlbp.formats.images import UnreadableImageError
from distlbp.images.detection import NO_FACE, Detector, Face
from distlbp.images.pictures import Content, grey_pixels
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stores.samples import source_boxes
from distlbp.variables import FACE_COUNT_COLUMNS, FINDING_COLUMNS

#: Of the crops. Raising it makes every faces store stale.
REVISION = 2
#: Enlarging anything smaller gives a smooth patch that matches every other such patch.
LEAST_SIDE = 12
#: So few photos are handled sooner than a task could carry them to a worker.
FEW_PHOTOS = 4
_LEAST_EYE_DISTANCE = 4
_DETECTION_COLUMNS = [*LANDMARK_COLUMNS, *BOX_COLUMNS, *FACE_COUNT_COLUMNS]

#: What was found out about one picture: its `FINDING_COLUMNS`, and then any `_DETECTION_COLUMNS`.
#: It is a plain list, since a store records it as JSON beside the picture's chunk.
Findings: TypeAlias = list[Any]


@dataclass(frozen=True)
class Aligner:
    """How pictures become crops.

    Attributes
    ----------
    alignment : ``eyes`` (given ones), ``detected`` or ``none``
    noise, seed : the deviation of the noise that `add_noise` adds, and its seed
    one_face : a photo with several comparable faces and no box cannot be used
    is_cropped : the pictures are crops with this alignment already
    """

    alignment: str
    detector: Detector | None = None
    noise: float = 0.0
    seed: int = 0
    one_face: bool = False
    is_cropped: bool = False

    @property
    def crop_shape(self) -> tuple[int, int]:
        return crop_shape(self.alignment != "none")

    @property
    def attrs(self) -> dict[str, Any]:
        """What a faces Dataset records of how its crops were made."""
        noise = {"deviation": float(self.noise), "seed": int(self.seed) if self.noise else 0}
        attrs = {"revision": REVISION, "alignment": self.alignment, "noise": noise}
        if self.detector:
            attrs["detector"] = self.detector.fingerprint
        return attrs

    def align(self, content: Content, place: Array) -> tuple[Array, Findings]:
        """A picture's crop without noise, which is blank if it cannot be made, and its findings.

        `place` is the picture's row of `source_places`: its given eyes and box.
        """
        try:
            image = grey_pixels(content)
            place, detection = self._locate(image, place)
        except UnreadableImageError as error:
            findings: Findings = ["", str(error), 0, 0, 0.0]
            if self.detector:
                findings += [np.nan] * (len(LANDMARK_COLUMNS) + len(BOX_COLUMNS))
                findings += [0] * len(FACE_COUNT_COLUMNS)
            return np.zeros(self.crop_shape, np.uint8), findings
        crop = self.cut(image, place)
        grey_deviation = round(float(crop[::4, ::4].std()), 3)
        return crop, [pixel_digest(image), "", *image.shape, grey_deviation, *detection]

    def cut(self, image: Array, place: Array) -> Array:
        """The crop of a grey image in which the face's place is known."""
        if self.is_cropped:
            return image
        if self.alignment == "none":
            return crop_face(image, None, _box_of(place))
        return crop_face(image, place[:4].reshape(2, 2))

    def add_noise(self, crops: Array, digests: Sequence[str]) -> Array:
        """Each picture's digest seeds its noise, so that it does not depend on order or chunks."""
        if not self.noise:
            return crops
        noisy = crops.copy()
        for row, picture_digest in enumerate(digests):
            if picture_digest:
                rng = np.random.default_rng([self.seed, int(picture_digest, 16)])
                noisy[row] = np.rint(np.clip(rng.normal(crops[row], self.noise), 0, 255))
        return noisy

    def findings_table(self, findings: Sequence[Findings]) -> pa.Table:
        names = FINDING_COLUMNS + _DETECTION_COLUMNS if self.detector else FINDING_COLUMNS
        return pa.table(list(zip(*findings, strict=True)), names=names)

    def _locate(self, image: Array, place: Array) -> tuple[Array, list[Any]]:
        """Check the given place, or detect one. Also returns the `_DETECTION_COLUMNS`, if any."""
        if self.is_cropped:
            return place, []
        height, width = image.shape
        if min(height, width) < LEAST_SIDE:
            raise UnreadableImageError(
                f"only {width}×{height} pixels; a face needs {LEAST_SIDE} a side"
            )
        box = _box_of(place)
        if self.alignment == "eyes":
            _check_eyes(place[:4], width, height)
        elif box is not None:
            _check_box(box, width, height)
        if self.detector is None:
            return place, []

        faces = self.detector.faces(image, box)
        main = faces[0]
        rivals = _rivals(faces) if box is None else []
        if rivals and self.one_face:
            raise UnreadableImageError(_ask_who_is_meant([main, *rivals]))
        detection = [*main.landmarks.ravel().tolist(), *main.box, len(faces), len(rivals)]
        return np.concatenate([main.landmarks[:2].ravel(), main.box]), detection


def alignment_of(table: pd.DataFrame, detector: Detector | None) -> str:
    """How the photos of a table get aligned."""
    if detector:
        return "detected"
    return "eyes" if "eye1_x" in table else "none"


def pixel_digest(image: Array) -> str:
    """Of the pixels, so that one picture saved in two lossless formats is the same image."""
    height, width = image.shape
    return digest(f"{height}x{width}".encode(), np.ascontiguousarray(image).data)


def every_face(photos: pd.DataFrame, detector: Detector | None) -> pd.DataFrame:
    """A row, with its box, for each face in a table of photos with `location`.

    A photo that has a box, or no face, keeps its one row.
    """
    if detector is None:
        raise DistlbpError("To take every face of a photo, pass `detect`.")
    work = list(zip(photos["location"], source_boxes(photos), strict=True))
    if len(work) <= FEW_PHOTOS:
        parts = [_find_boxes(work, detector)]
    else:
        parts = map_tasks("find faces", _find_boxes, batches(work), detector)
    boxes = [each for part in parts for each in part]
    rows = photos.iloc[np.repeat(np.arange(len(photos)), [len(each) for each in boxes])]
    columns = dict(zip(BOX_COLUMNS, np.concatenate(boxes).T, strict=True))
    return rows.reset_index(drop=True).assign(**columns)


def check_failures(table: pd.DataFrame, skip_unreadable: bool) -> None:
    """Refuse images that cannot be read, unless told to skip them. Only list faceless ones."""
    failed = table[table["failure"] != ""]
    is_faceless = failed["failure"] == NO_FACE
    unreadable = failed[~is_faceless]
    if len(unreadable):
        listing = "".join("\n  " + unreadable["path"] + ": " + unreadable["failure"])
        summary = f"{len(unreadable):,} of {len(table):,} images cannot be used:{listing}"
        if len(unreadable) == len(table):
            raise DistlbpError(summary)
        if not skip_unreadable:
            raise DistlbpError(f"{summary}\nMend them, or pass `skip_unreadable` to go on without.")
        log.info("%s\nGoing on without them.", summary)
    if is_faceless.any():
        listing = "".join("\n  " + failed["path"][is_faceless])
        log.info("No face was found in %d of %d photos:%s", is_faceless.sum(), len(table), listing)


def require_a_face(table: pd.DataFrame) -> None:
    if (table["failure"] != "").all():
        raise DistlbpError(
            f"No face was found in any photo ({some_of(table['path'])}). A face must be at "
            "least 30 pixels wide and a hundredth of the photo's longer side, and lie in its "
            "box if one is given."
        )


def _box_of(place: Array) -> Array | None:
    box = place[4:]
    # For four numbers, `math.isnan` is several times faster than NumPy's.
    return None if any(map(math.isnan, box.tolist())) else box


def _find_boxes(photos: Sequence[tuple[str, Array]], detector: Detector) -> list[Array]:
    found = []
    for file, given in photos:
        boxes = [given]
        if np.isnan(given).any():
            with suppress(UnreadableImageError):  # `Aligner.align` will give the reason.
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
    x1, y1, x2, y2 = eyes.tolist()
    if any(map(math.isnan, (x1, y1, x2, y2))):
        raise UnreadableImageError("the manifest lacks an eye; give both, or pass `detect`")
    if min(x1, y1, x2, y2) < -1 or max(x1, x2) > width or max(y1, y2) > height:
        raise UnreadableImageError(f"an eye lies outside the {width}×{height} image")
    if math.hypot(x2 - x1, y2 - y1) < _LEAST_EYE_DISTANCE:
        raise UnreadableImageError(f"the eyes are under {_LEAST_EYE_DISTANCE} pixels apart")
