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
HUB_MODEL = "opencv/face_detection_yunet"
HUB_FILE = "face_detection_yunet_2023mar.onnx"
HUB_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"

_MOST_WEIGHT_BYTES = 2**26
#: A photo is shrunk to each of these longer sides in turn, until a face is found.
_SEARCH_SIDES = (320, 800, 128, 2000, 4000)
#: The network's memory grows with its input, so it sees tiles. A small face lies whole in one.
_TILE_SIDE = 800
_TILE_OVERLAP = 128
#: Where a face is narrower than this in the shrunk photo, others may be too small to be seen.
_SMALL_FACE = 48
_LEAST_CONFIDENCE = 0.7
#: In LFW's training split, no face that lay the wrong way up reached this refined confidence.
_SURELY_UPRIGHT = 0.88
#: Nearly every upright face there reached this one.
_PLAUSIBLE = 0.7
#: A later detection replaces an earlier one only if its confidence is higher by this much.
_CONFIDENCE_MARGIN = 0.02
#: Where YuNet puts the landmarks of an average face whose true eyes are at `BOX_EYES`.
_MEAN_SHAPE = np.array([[27.8, 54.4], [83.2, 54.4], [55.5, 83.7], [32.1, 107.5], [78.9, 107.5]])
_FACE_CENTRE = np.array([55.5, 77.0])
#: Eyes count three times in the alignment, and the nose, which moves as the head turns, not at all.
_ALIGNING_LANDMARKS = [0, 0, 0, 1, 1, 1, 3, 4]
#: To refine its landmarks, a face is detected again in square patches of this side.
_PATCH_SIDE = 64
#: The scale of the face box in each of those patches, and its shift in pixels.
_PATCH_VIEWS = ((0.40, 0), (0.48, 3), (0.56, 0), (0.64, 0), (0.60, 4))
#: The columns of the network's output.
_BOX = slice(0, 4)
_LANDMARKS = slice(4, 14)
_CONFIDENCE = 14

_per_thread = threading.local()


class Face(NamedTuple):
    """A face, in pixels of its image."""

    #: x, y, width and height.
    box: Array
    #: Eyes, nose and mouth corners, (5, 2).
    landmarks: Array
    confidence: float


class _Scan(NamedTuple):
    """What the network finds in an image at one size and rotation, in pixels of the image."""

    #: (faces, 4) and (faces, 5, 2), the most confident face first.
    boxes: Array
    landmarks: Array
    #: The image was shrunk to this longer side, and then given so many quarter turns.
    side: int
    turns: int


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
        """The faces of a grey image. The first is the one in `box`, or else the main one."""
        faces = self._search(image)
        if box is None:
            if not faces:
                raise UnreadableImageError(NO_FACE)
            return faces
        meant = _face_in(box, faces)
        if meant is None or _overlap(meant.box, box) < 1 / 3:
            meant = _face_in(box, self._search_around(image, box))
        if meant is None:
            raise UnreadableImageError(NO_FACE)
        return [meant, *(face for face in faces if _is_new(face.box, [meant]))]

    def _search_around(self, image: Array, box: Array) -> list[Face]:
        """The faces in the box and a quarter of its size around it."""
        left, top = (box[:2] - box[2:] / 4).clip(0).astype(int)
        right, bottom = (box[:2] + box[2:] * 5 / 4).clip(0).astype(int)
        return [
            Face(np.add(found, [left, top, 0, 0]), np.add(landmarks, [left, top]), confidence)
            for found, landmarks, confidence in self._search(image[top:bottom, left:right])
        ]

    def _search(self, image: Array) -> list[Face]:
        """Every face, the main one first."""
        image = np.ascontiguousarray(image)
        longer = max(image.shape)
        sides = list(dict.fromkeys(min(side, longer) for side in _SEARCH_SIDES))
        found = self._find_main_face(image, sides)
        if found is None:
            return []
        main, scan = found
        faces = self._add_new_faces(image, [main], scan)
        for side in sorted(side for side in sides if side > scan.side):
            smallest = min(face.box[2:].min() for face in faces)
            if smallest * scan.side / longer >= _SMALL_FACE:
                break
            scan = self._scan(_shrink(image, side), scan.turns, image.shape)
            faces = self._add_new_faces(image, faces, scan)
        return faces

    def _find_main_face(self, image: Array, sides: list[int]) -> tuple[Face, _Scan] | None:
        """The main face, and the scan that shows it.

        YuNet also fires on a face that lies on its side or upside down, with the landmarks of an
        upright one. So unless it is very confident, the photo is turned to see which way is best.
        """
        best: tuple[Face, _Scan] | None = None
        for side in sides:
            shrunk = _shrink(image, side)
            for turns in range(4):
                scan = self._scan(shrunk, turns, image.shape)
                if not len(scan.boxes):
                    continue
                main = main_face(scan.boxes, image.shape)
                face = self._refine(image, scan.boxes[main], scan.landmarks[main])
                if _is_better(face, scan, best):
                    best = face, scan
                    if face.confidence >= _SURELY_UPRIGHT and turns == 0:
                        break
            if best and best[0].confidence >= _PLAUSIBLE:
                break
        return best

    def _add_new_faces(self, image: Array, faces: list[Face], scan: _Scan) -> list[Face]:
        faces = list(faces)
        for box, landmarks in zip(scan.boxes, scan.landmarks, strict=True):
            if _is_new(box, faces):
                face = self._refine(image, box, landmarks)
                if face.confidence >= _PLAUSIBLE:
                    faces.append(face)
        return faces

    def _scan(self, shrunk: Array, turns: int, shape: tuple[int, ...]) -> _Scan:
        """Run the network over a shrunk image, turned and tile by tile. `shape` is the image's."""
        view = shrunk
        to_image = resize_transform((shape[0], shape[1]), shrunk.shape)
        for _ in range(turns):
            to_image = compose(to_image, np.array([[0, -1, view.shape[1] - 1], [1, 0, 0]]))
            view = np.rot90(view)

        step = _TILE_SIDE - _TILE_OVERLAP
        starts = [range(0, max(1, length - _TILE_OVERLAP), step) for length in view.shape]
        found = []
        for top, left in itertools.product(*starts):
            rows = self._candidates(view[top : top + _TILE_SIDE, left : left + _TILE_SIDE])
            rows[:, :2] += [left, top]
            rows[:, _LANDMARKS] += [left, top] * 5
            found.append(rows)
        rows = np.concatenate(found)
        # A face that a tile cuts is less confident than the whole one, and so comes after it.
        rows = rows[np.argsort(-rows[:, _CONFIDENCE], kind="stable")]

        # Boxes count from a pixel's corner, and transforms from its centre.
        corners = np.stack([rows[:, :2], rows[:, :2] + rows[:, 2:4]], axis=1)
        corners = _moved(corners - 0.5, to_image)
        boxes = np.hstack([corners.min(axis=1) + 0.5, np.ptp(corners, axis=1)])
        landmarks = _moved(rows[:, _LANDMARKS].reshape(-1, 5, 2), to_image)
        return _Scan(boxes, landmarks, max(shrunk.shape), turns)

    def _refine(self, image: Array, box: Array, landmarks: Array) -> Face:
        """Steady a face's landmarks, which in one detection wander by a tenth of the eye distance.

        The face is detected again upright, at several sizes and mirrored. The eyes are then placed
        by the mean of all those landmarks, and the confidence is the mean too.
        """
        estimates = []
        confidence = 0.0
        for scale, shift in _PATCH_VIEWS:
            upright = (_MEAN_SHAPE - _FACE_CENTRE) * scale + (_PATCH_SIDE - 1) / 2 + shift
            to_image = similarity_transform(upright, landmarks)
            patch = warp(image[None], to_image, (_PATCH_SIDE, _PATCH_SIDE))[0]
            for is_mirrored in (False, True):
                found = self._central_face(patch, is_mirrored)
                if found is not None:
                    in_patch, patch_confidence = found
                    estimates.append(_moved(in_patch, to_image))
                    confidence += patch_confidence / (2 * len(_PATCH_VIEWS))
            if estimates:
                landmarks = np.mean(estimates, axis=0)
        to_image = similarity_transform(
            _MEAN_SHAPE[_ALIGNING_LANDMARKS], landmarks[_ALIGNING_LANDMARKS]
        )
        landmarks = np.concatenate([_moved(BOX_EYES, to_image), landmarks[2:]])
        return Face(np.round(box), np.round(landmarks, 2), confidence)

    def _central_face(self, patch: Array, is_mirrored: bool) -> tuple[Array, float] | None:
        """The landmarks and confidence of the face in the middle of a patch, if there is one."""
        side = len(patch)
        rows = self._candidates(patch[:, ::-1] if is_mirrored else patch)
        distances = _off_centre(rows[:, _BOX], patch.shape)
        if not (distances < side / 6).any():
            return None
        row = rows[distances.argmin()]
        landmarks = row[_LANDMARKS].reshape(5, 2)
        if is_mirrored:
            landmarks = landmarks[MIRRORED_LANDMARKS] * [-1, 1] + [side - 1, 0]
        return landmarks, row[_CONFIDENCE]

    def _candidates(self, image: Array) -> Array:
        """A row of 15 for each face: its box, its landmarks and the confidence."""
        network = _network(self.weights)
        network.setInputSize(image.shape[::-1])
        _, rows = network.detect(np.repeat(image[..., None], 3, axis=2))
        return np.empty((0, 15)) if rows is None else np.asarray(rows, np.float64)


def chosen_detector(detect: bool, weights: PathLike | None) -> Detector | None:
    """The detector that the options ask for, if any. Naming its weights implies `detect`."""
    return Detector.load(weights) if detect or weights is not None else None


def main_face(boxes: Array, shape: tuple[int, ...]) -> int:
    """Which of the boxes (x, y, width, height) shows the main face of an image.

    Of the faces with at least half the area of the largest, that is the nearest to the centre.
    """
    areas = boxes[:, 2] * boxes[:, 3]
    return int(np.argmin(np.where(areas >= areas.max() / 2, _off_centre(boxes, shape), np.inf)))


def _is_better(face: Face, scan: _Scan, best: tuple[Face, _Scan] | None) -> bool:
    """Whether a scan's main face should replace the best one so far."""
    # In a turned or a large image, something is bound to look a little like a face.
    is_chance_likely = scan.turns > 0 or scan.side > _TILE_SIDE
    if is_chance_likely and face.confidence < _PLAUSIBLE:
        return False
    if best is None:
        return True
    best_face, best_scan = best
    if scan.turns == best_scan.turns and not _is_new(face.box, [best_face]):
        return False  # It is the same face, at another size.
    return face.confidence > best_face.confidence + _CONFIDENCE_MARGIN


def _shrink(image: Array, side: int) -> Array:
    """The image with this longer side."""
    longer = max(image.shape)
    if side == longer:
        return image
    height, width = (max(1, round(length * side / longer)) for length in image.shape)
    to_image = resize_transform(image.shape, (height, width))
    return np.asarray(warp(image[None], to_image, (height, width))[0])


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
        model = np.frombuffer(weights, np.uint8)
        no_config = np.empty(0, np.uint8)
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
