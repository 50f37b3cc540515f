"""Finding a face and its five landmarks in a plain photo, with OpenCV's YuNet."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import BOX_EYES, MIRRORED_LANDMARKS
from distlbp.formats.files import reading
from distlbp.formats.images import UnreadableImageError
from distlbp.kernels.warp import resize_transform, similarity_transform, warp
from distlbp.locations import Location, PathLike
from distlbp.stores.fingerprints import fingerprint

REVISION = 1
NO_FACE = "no face found"
HUB_MODEL, HUB_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"

_MOST_WEIGHT_BYTES = 2**26
#: A photo is shrunk to each of these longer sides in turn, until a face is found.
_SEARCH_SIDES = (320, 800, 128)
_LEAST_CONFIDENCE = 0.7
#: Where YuNet puts the landmarks of an average face whose true eyes are at `BOX_EYES`.
_MEAN_SHAPE = np.array([[27.8, 54.4], [83.2, 54.4], [55.5, 83.7], [32.1, 107.5], [78.9, 107.5]])
_FACE_CENTRE = np.array([55.5, 77.0])
#: Eyes count three times in the alignment, and the nose, which moves as the head turns, not at all.
_STEADY = [0, 0, 0, 1, 1, 1, 3, 4]
#: Further looks are at a square of this side, with the box at each scale and shift in turn.
_LOOK_SIDE, _LOOKS = 64, ((0.40, 0), (0.48, 3), (0.56, 0), (0.64, 0), (0.60, 4))

_per_thread = threading.local()


@dataclass(frozen=True, repr=False)
class Detector:
    """YuNet's weights, which travel to the workers with their tasks."""

    weights: bytes

    @classmethod
    def load(cls, file: PathLike | None = None) -> "Detector":
        """Read an ONNX file, or by default fetch it from the model hub."""
        import cv2

        location = Location.of(_download() if file is None else file)
        with reading(location) as stream:
            detector = cls(stream.read(_MOST_WEIGHT_BYTES))
        try:
            detector._candidates(np.zeros((64, 64), np.uint8))
        except cv2.error:
            raise DistlbpError(
                f"OpenCV cannot run {location} as a YuNet face detector. Name a copy of {HUB_FILE}."
            ) from None
        return detector

    @property
    def fingerprint(self) -> str:
        return fingerprint(REVISION, np.frombuffer(self.weights, np.uint8))

    def landmarks(self, image: Array) -> Array:
        """Eyes, nose and mouth corners of the main face of a grey image, as float64 (5, 2).

        YuNet's landmarks wander by a tenth of the eye distance. So it looks again at the face
        upright, at several sizes and mirrored, and the eyes are then placed by the whole shape.
        """
        found, looks = self._first_look(image), []
        for scale, shift in _LOOKS:
            upright = (_MEAN_SHAPE - _FACE_CENTRE) * scale + (_LOOK_SIDE - 1) / 2 + shift
            to_image = similarity_transform(upright, found)
            patch = warp(image[None], to_image, (_LOOK_SIDE, _LOOK_SIDE))[0]
            for is_mirrored in (False, True):
                if (points := self._central_face(patch, is_mirrored)) is not None:
                    looks.append(_moved(points, to_image))
            found = np.mean(looks, axis=0) if looks else found
        to_image = similarity_transform(_MEAN_SHAPE[_STEADY], found[_STEADY])
        return np.round(np.concatenate([_moved(BOX_EYES, to_image), found[2:]]), 2)

    def _first_look(self, image: Array) -> Array:
        longer = max(image.shape)
        for side in dict.fromkeys(min(side, longer) for side in _SEARCH_SIDES):
            height, width = (max(1, round(length * side / longer)) for length in image.shape)
            to_image = resize_transform(image.shape, (height, width))
            shrunk = image if side == longer else warp(image[None], to_image, (height, width))[0]
            boxes, points = self._candidates(shrunk)
            if len(boxes):
                return _moved(points[main_face(boxes, shrunk.shape)], to_image)
        raise UnreadableImageError(NO_FACE)

    def _central_face(self, patch: Array, is_mirrored: bool) -> Array | None:
        side = len(patch)
        boxes, points = self._candidates(patch[:, ::-1] if is_mirrored else patch)
        distances = _off_centre(boxes, patch.shape)
        if not (distances < side / 6).any():
            return None
        found: Array = points[distances.argmin()]
        return found[MIRRORED_LANDMARKS] * [-1, 1] + [side - 1, 0] if is_mirrored else found

    def _candidates(self, image: Array) -> tuple[Array, Array]:
        """Each face's box (faces, 4) and landmarks (faces, 5, 2)."""
        network = _network(self.weights)
        network.setInputSize(image.shape[::-1])
        _, rows = network.detect(np.repeat(image[..., None], 3, axis=2))
        rows = np.empty((0, 15)) if rows is None else rows.astype(np.float64)
        return rows[:, :4], rows[:, 4:14].reshape(-1, 5, 2)


def chosen_detector(detect: bool, weights: PathLike | None) -> Detector | None:
    """Naming the weights asks for detection too."""
    return Detector.load(weights) if detect or weights is not None else None


def main_face(boxes: Array, shape: tuple[int, ...]) -> int:
    """Which of the boxes (x, y, width, height) shows the main face of an image.

    Of the faces with at least half the area of the largest, that is the nearest to the centre.
    """
    areas = boxes[:, 2] * boxes[:, 3]
    return int(np.argmin(np.where(areas >= areas.max() / 2, _off_centre(boxes, shape), np.inf)))


def _off_centre(boxes: Array, shape: tuple[int, ...]) -> Array:
    distances: Array = np.hypot(*(boxes[:, :2] + (boxes[:, 2:] - shape[::-1]) / 2).T)
    return distances


def _moved(points: Array, matrix: Array) -> Array:
    moved: Array = points @ matrix[:, :2].T + matrix[:, 2]
    return moved


def _network(weights: bytes) -> Any:
    """A network keeps state between calls, so each thread has its own."""
    import cv2

    if getattr(_per_thread, "weights", None) != weights:
        cv2.setNumThreads(1)  # Dask owns the parallelism.
        # OpenCV warns, with every network, of an option that it sets itself.
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        model, no_config = np.frombuffer(weights, np.uint8), np.empty(0, np.uint8)
        _per_thread.network = cv2.FaceDetectorYN.create(
            "onnx", model, no_config, (32, 32), _LEAST_CONFIDENCE
        )
        _per_thread.weights = weights
    return _per_thread.network


def _download() -> str:
    otherwise = f"Or get {HUB_FILE} of {HUB_MODEL} yourself, and pass --detector FILE."
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise DistlbpError(
            f"To fetch the face detector, install distlbp's extra `detect`. {otherwise}"
        ) from None
    try:
        return str(hf_hub_download(HUB_MODEL, HUB_FILE))
    except Exception as error:  # The hub's client passes on the errors of several libraries.
        reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise DistlbpError(
            f"Cannot fetch the face detector from the model hub ({reason}). Try again. {otherwise}"
        ) from error
