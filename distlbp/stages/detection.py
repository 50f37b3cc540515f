"""Finding the faces and their five landmarks in a plain photo, with OpenCV's YuNet."""

import hashlib
import itertools
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import BOX_EYES, MIRRORED_LANDMARKS
from distlbp.fingerprints import fingerprint
from distlbp.formats.files import reading
from distlbp.formats.images import UnreadableImageError
from distlbp.kernels.warp import compose, resize_transform, similarity_transform, warp
from distlbp.locations import Location, PathLike

REVISION = 2
NO_FACE = "no face found"
HUB_MODEL, HUB_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
HUB_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"

_MOST_WEIGHT_BYTES = 2**26
#: A photo is shrunk to each of these longer sides in turn, until a face is found.
_SEARCH_SIDES = (320, 800, 128, 2000, 4000)
#: The network's memory grows with its input, so it sees tiles. A small face lies whole in one.
_TILE_SIDE, _TILE_OVERLAP = 800, 128
#: Where a face is narrower than this in the shrunk photo, others may be too small to be seen.
_SMALL_FACE = 48
_LEAST_CONFIDENCE = 0.7
#: Mean confidences over the further looks. In LFW's training split no face that lay the wrong way
#: up reached the first, and nearly every upright face reached the second.
_SURE, _PLAUSIBLE = 0.88, 0.7
#: By how much a later find must be more confident than an earlier one to replace it.
_LEAD = 0.02
#: Where YuNet puts the landmarks of an average face whose true eyes are at `BOX_EYES`.
_MEAN_SHAPE = np.array([[27.8, 54.4], [83.2, 54.4], [55.5, 83.7], [32.1, 107.5], [78.9, 107.5]])
_FACE_CENTRE = np.array([55.5, 77.0])
#: Eyes count three times in the alignment, and the nose, which moves as the head turns, not at all.
_STEADY = [0, 0, 0, 1, 1, 1, 3, 4]
#: Further looks are at a square of this side, with the box at each scale and shift in turn.
_LOOK_SIDE, _LOOKS = 64, ((0.40, 0), (0.48, 3), (0.56, 0), (0.64, 0), (0.60, 4))

_per_thread = threading.local()


class Face(NamedTuple):
    """A face, in pixels of its image."""

    #: x, y, width and height.
    box: Array
    #: Eyes, nose and mouth corners, (5, 2).
    landmarks: Array
    confidence: float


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
        if file is None and hashlib.sha256(detector.weights).hexdigest() != HUB_SHA256:
            raise DistlbpError(
                f"{location} is not the published {HUB_FILE}, whose SHA-256 is {HUB_SHA256}. "
                "Delete it and try again, or name weights that you trust with `detector`."
            )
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

    def faces(self, image: Array, box: Array | None = None) -> list[Face]:
        """The faces of a grey image, with the main one first, or else the one in `box`."""
        faces = self._search(image)
        if box is not None:
            meant = _face_in(box, faces)
            if meant is None or _overlap(meant.box, box) < 1 / 3:
                meant = _face_in(box, self._search_around(image, box))
            faces = [meant, *(f for f in faces if _is_new(f.box, [meant]))] if meant else []
        if not faces:
            raise UnreadableImageError(NO_FACE)
        return faces

    def _search_around(self, image: Array, box: Array) -> list[Face]:
        corners = np.array([box[:2] - box[2:] / 4, box[:2] + box[2:] * 5 / 4])
        (left, top), (right, bottom) = corners.clip(0).astype(int)
        return [
            Face(np.add(found, [left, top, 0, 0]), np.add(landmarks, [left, top]), confidence)
            for found, landmarks, confidence in self._search(image[top:bottom, left:right])
        ]

    def _search(self, image: Array) -> list[Face]:
        image, longer = np.ascontiguousarray(image), max(image.shape)
        sides = list(dict.fromkeys(min(side, longer) for side in _SEARCH_SIDES))
        if (first := self._first_find(image, sides)) is None:
            return []
        main, side, turns, others = first
        faces = self._with_others(image, [main], others)
        for finer in sorted(each for each in sides if each > side):
            if min(face.box[2:].min() for face in faces) * side / longer >= _SMALL_FACE:
                break
            side = finer
            others = self._scan(_shrunk(image, side), turns, image.shape)
            faces = self._with_others(image, faces, others)
        return faces

    def _first_find(
        self, image: Array, sides: list[int]
    ) -> tuple[Face, int, int, tuple[Array, Array]] | None:
        """The main face, the side and the quarter turns that show it, and all seen there.

        YuNet also fires on a face that lies on its side or upside down, with the landmarks of an
        upright one. So unless it is sure, the photo is turned to see which way is best.
        """
        best, to_beat = None, -1.0
        for side in sides:
            shrunk = _shrunk(image, side)
            for turns in range(4):
                boxes, points = self._scan(shrunk, turns, image.shape)
                if not len(boxes):
                    continue
                main = main_face(boxes, image.shape)
                face = self._look_again(image, boxes[main], points[main])
                # Among so many more places, something is bound to look a little like a face.
                is_doubtful = (turns or side > _TILE_SIDE) and face.confidence < _PLAUSIBLE
                is_known = best and best[2] == turns and not _is_new(face.box, [best[0]])
                if face.confidence > to_beat and not is_doubtful and not is_known:
                    best, to_beat = (face, side, turns, (boxes, points)), face.confidence + _LEAD
                    if face.confidence >= _SURE and not turns:
                        break
            if best and best[0].confidence >= _PLAUSIBLE:
                break
        return best

    def _with_others(
        self, image: Array, faces: list[Face], others: tuple[Array, Array]
    ) -> list[Face]:
        for box, points in zip(*others, strict=True):
            if _is_new(box, faces):
                face = self._look_again(image, box, points)
                faces = [*faces, face] if face.confidence >= _PLAUSIBLE else faces
        return faces

    def _scan(self, shrunk: Array, turns: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Boxes and rough landmarks, in the image of `shape` that was shrunk and is now turned."""
        view, to_image = shrunk, resize_transform((shape[0], shape[1]), shrunk.shape)
        for _ in range(turns):
            to_image = compose(to_image, np.array([[0, -1, view.shape[1] - 1], [1, 0, 0]]))
            view = np.rot90(view)
        step, found = _TILE_SIDE - _TILE_OVERLAP, []
        starts = (range(0, max(1, length - _TILE_OVERLAP), step) for length in view.shape)
        for top, left in itertools.product(*starts):
            rows = self._candidates(view[top : top + _TILE_SIDE, left : left + _TILE_SIDE])
            found.append(np.add(rows, [left, top, 0, 0, *[left, top] * 5, 0]))
        rows = np.concatenate(found)
        rows = rows[np.argsort(-rows[:, 14], kind="stable")]  # A face cut by a tile comes last.
        corners = _moved(np.stack([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1) - 0.5, to_image)
        boxes = np.hstack([corners.min(axis=1) + 0.5, np.ptp(corners, axis=1)])
        return boxes, _moved(rows[:, 4:14].reshape(-1, 5, 2), to_image)

    def _look_again(self, image: Array, box: Array, found: Array) -> Face:
        """YuNet's landmarks wander by a tenth of the eye distance.

        So it looks again at the face upright, at several sizes and mirrored, and the eyes are
        then placed by the whole shape.
        """
        looks, confidence = [], 0.0
        for scale, shift in _LOOKS:
            upright = (_MEAN_SHAPE - _FACE_CENTRE) * scale + (_LOOK_SIDE - 1) / 2 + shift
            to_image = similarity_transform(upright, found)
            patch = warp(image[None], to_image, (_LOOK_SIDE, _LOOK_SIDE))[0]
            for is_mirrored in (False, True):
                if look := self._central_face(patch, is_mirrored):
                    looks.append(_moved(look[0], to_image))
                    confidence += look[1] / (2 * len(_LOOKS))
            found = np.mean(looks, axis=0) if looks else found
        to_image = similarity_transform(_MEAN_SHAPE[_STEADY], found[_STEADY])
        landmarks = np.concatenate([_moved(BOX_EYES, to_image), found[2:]])
        return Face(np.round(box), np.round(landmarks, 2), confidence)

    def _central_face(self, patch: Array, is_mirrored: bool) -> tuple[Array, float] | None:
        side = len(patch)
        rows = self._candidates(patch[:, ::-1] if is_mirrored else patch)
        distances = _off_centre(rows[:, :4], patch.shape)
        if not (distances < side / 6).any():
            return None
        row = rows[distances.argmin()]
        found = row[4:14].reshape(5, 2)
        return found[MIRRORED_LANDMARKS] * [-1, 1] + [side - 1, 0] if is_mirrored else found, row[
            14
        ]

    def _candidates(self, image: Array) -> Array:
        """A row of 15 for each face: its box, its landmarks and the confidence."""
        network = _network(self.weights)
        network.setInputSize(image.shape[::-1])
        _, rows = network.detect(np.repeat(image[..., None], 3, axis=2))
        return np.empty((0, 15)) if rows is None else np.asarray(rows, np.float64)


def chosen_detector(detect: bool, weights: PathLike | None) -> Detector | None:
    """Naming the weights asks for detection too."""
    return Detector.load(weights) if detect or weights is not None else None


def main_face(boxes: Array, shape: tuple[int, ...]) -> int:
    """Which of the boxes (x, y, width, height) shows the main face of an image.

    Of the faces with at least half the area of the largest, that is the nearest to the centre.
    """
    areas = boxes[:, 2] * boxes[:, 3]
    return int(np.argmin(np.where(areas >= areas.max() / 2, _off_centre(boxes, shape), np.inf)))


def _shrunk(image: Array, side: int) -> Array:
    longer = max(image.shape)
    height, width = (max(1, round(length * side / longer)) for length in image.shape)
    to_image = resize_transform(image.shape, (height, width))
    return image if side == longer else warp(image[None], to_image, (height, width))[0]


def _face_in(box: Array, faces: list[Face]) -> Face | None:
    """Of the faces whose centre is in the box, the one that fits it best."""
    inside = [face for face in faces if _holds_centre(box, face.box)]
    return max(inside, key=lambda face: _overlap(face.box, box), default=None)


def _is_new(box: Array, faces: list[Face]) -> bool:
    return not any(_holds_centre(face.box, box) for face in faces)


def _holds_centre(box: Array, other: Array) -> bool:
    offset = other[:2] + other[2:] / 2 - box[:2]
    return bool(((offset >= 0) & (offset <= box[2:])).all())


def _overlap(box: Array, other: Array) -> float:
    """Intersection over union."""
    ends = np.minimum(box[:2] + box[2:], other[:2] + other[2:])
    shared = (ends - np.maximum(box[:2], other[:2])).clip(0).prod()
    return float(shared / (box[2:].prod() + other[2:].prod() - shared))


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
    otherwise = f"Or get {HUB_FILE} of {HUB_MODEL} yourself, and pass it as `detector`."
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise DistlbpError(
            f"To fetch the face detector, install distlbp's extra 'detect'. {otherwise}"
        ) from None
    try:
        return str(hf_hub_download(HUB_MODEL, HUB_FILE))
    except Exception as error:  # The hub's client passes on the errors of several libraries.
        reason = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise DistlbpError(
            f"Cannot fetch the face detector from the model hub ({reason}). Try again. {otherwise}"
        ) from error
