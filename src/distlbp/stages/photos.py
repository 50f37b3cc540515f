"""From an image file to an aligned crop: what one task does with one photo."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import LANDMARK_COLUMNS, FaceBlock, box_landmarks, crop_face, crop_shape
from distlbp.formats.images import MAX_IMAGE_BYTES, UnreadableImageError, decode_image
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stages.detection import NO_FACE, Detector
from distlbp.stores.faces import INSPECTION_COLUMNS, source_landmarks
from distlbp.stores.fingerprints import digest

REVISION = 1
#: Enlarging anything smaller gives a smooth patch that matches every other such patch.
LEAST_SIDE = 12
_LEAST_EYE_DISTANCE = 4
_FINDINGS = ["digest", *INSPECTION_COLUMNS]


@dataclass(frozen=True)
class Preparation:
    """How images become crops. `alignment` is ``eyes``, ``detected`` or ``none``."""

    alignment: str
    detector: Detector | None = None
    noise: float = 0.0
    seed: int = 0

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

    def places(self, table: pd.DataFrame) -> Array:
        """For each row, what `crop` needs to know of where its face is."""
        return source_landmarks(table)[:, :2]

    def crop(self, file: str, eyes: Array, expected: str | None = None) -> tuple[Array, list[Any]]:
        """The crop, blank if the image cannot be used, and a note for `with_findings`.

        `expected` is the file's digest, where one was taken earlier.
        """
        try:
            data = _read_image_file(file) if expected is None else _read_unchanged(file, expected)
            return self._crop(decode_image(data), eyes)
        except UnreadableImageError as error:
            unknown = [np.nan] * len(LANDMARK_COLUMNS) if self.detector else []
            return np.zeros(self.crop_shape, np.uint8), ["", str(error), 0, 0, 0.0, *unknown]

    def faces(self, table: pd.DataFrame) -> tuple[FaceBlock, list[Any]]:
        """Faces that go straight to a model, with their notes."""
        crops, notes = zip(*map(self.crop, table["location"], self.places(table)), strict=True)
        landmarks = source_landmarks(table)
        if self.detector:
            landmarks = np.reshape([note[len(_FINDINGS) :] for note in notes], landmarks.shape)
        in_box = box_landmarks(landmarks)
        # A failed image's landmarks may be anything, and a method must not stumble on them.
        in_box[[not note[0] for note in notes]] = np.nan
        return FaceBlock(np.stack(crops), in_box), list(notes)

    def with_findings(self, table: pd.DataFrame, parts: Iterable[list[Any]]) -> pd.DataFrame:
        """Add each image's digest, its `INSPECTION_COLUMNS` and any detected landmarks."""
        columns = [*_FINDINGS, *(LANDMARK_COLUMNS if self.detector else ())]
        found = zip(*(note for part in parts for note in part), strict=True)
        kept = {name: column.array for name, column in table.items() if name != "location"}
        return pd.DataFrame(kept | dict(zip(columns, found, strict=True)))

    def _crop(self, image: Array, eyes: Array) -> tuple[Array, list[Any]]:
        height, width = image.shape
        if min(height, width) < LEAST_SIDE:
            raise UnreadableImageError(
                f"only {width}×{height} pixels; a face needs {LEAST_SIDE} a side"
            )
        detected = []
        if self.detector:
            landmarks = self.detector.landmarks(image)
            eyes, detected = landmarks[:2], landmarks.ravel().tolist()
        elif self.alignment == "eyes":
            _check_eyes(eyes, width, height)
        # Pixels, not bytes: one picture saved in two lossless formats is the same image.
        content = digest(f"{height}x{width}".encode(), np.ascontiguousarray(image).data)
        crop = crop_face(image, None if self.alignment == "none" else eyes)
        note = [content, "", height, width, round(float(crop[::4, ::4].std()), 3), *detected]
        if self.noise:
            rng = np.random.default_rng([self.seed, int(content, 16)])
            crop = np.rint(np.clip(rng.normal(crop, self.noise), 0, 255)).astype(np.uint8)
        return crop, note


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
            raise DistlbpError(f"{summary}\nMend them, or pass --skip-unreadable to go on without.")
        log.info("%s\nGoing on without them.", summary)
    if faceless.any():
        listing = "".join("\n  " + failed["path"][faceless])
        log.info("No face was found in %d of %d photos:%s", faceless.sum(), len(table), listing)


def require_a_face(table: pd.DataFrame) -> None:
    if (table["failure"] != "").all():
        raise DistlbpError(
            f"No face was found in any photo ({some_of(table['path'])}). Faces must be upright, "
            "and at least a fiftieth of the photo's longer side."
        )


def digest_files(files: Sequence[str]) -> list[str]:
    """By content, since a replaced file may keep its size and its time."""
    digests = []
    for file in files:
        try:
            digests.append(digest(_read_image_file(file)))
        except UnreadableImageError as error:
            digests.append(str(error))
    return digests


def _check_eyes(eyes: Array, width: int, height: int) -> None:
    if not ((eyes >= -1) & (eyes <= [width, height])).all():
        raise UnreadableImageError(f"an eye lies outside the {width}×{height} image")
    if np.hypot(*(eyes[1] - eyes[0])) < _LEAST_EYE_DISTANCE:
        raise UnreadableImageError(f"the eyes are under {_LEAST_EYE_DISTANCE} pixels apart")


def _read_image_file(file: str) -> bytes:
    try:
        location = Location(file)
        if location.size() > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"larger than {MAX_IMAGE_BYTES // 2**20} MiB")
        return location.read()
    except FileNotFoundError:
        raise UnreadableImageError("no such file") from None
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from None


def _read_unchanged(file: str, expected: str) -> bytes:
    """A file that differs from its digest would be stored under the wrong fingerprint."""
    try:
        data = _read_image_file(file)
        if digest(data) == expected:
            return data
    except UnreadableImageError as error:
        if str(error) == expected:
            raise
    raise DistlbpError(f"{file} changed while it was being read. Run the same command again.")
