"""The frame that faces are aligned to, and the views that methods cut from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.filters import equalize, tan_triggs
from distlbp.kernels.warp import compose, resize_transform, similarity_transform, warp

#: Height and width of the face box, as in the MB-LBP paper.
FACE_BOX = (144, 112)
#: Context kept on each side of the box of an aligned face. Faces that came cropped have none.
MARGIN = 32
#: Where the eyes lie in the box: 0.36 of the height down, and 0.46 of the width apart.
BOX_EYES = np.array([[55.5 - 25.76, 51.34], [55.5 + 25.76, 51.34]])
LANDMARKS = ("eye1", "eye2", "nose", "mouth1", "mouth2")
#: The means over LFW's training split, in the face box, rounded and made symmetric.
MEAN_LANDMARKS = np.array([*BOX_EYES, [55.5, 82], [32.5, 109], [78.5, 109]])
#: Which landmark each becomes in the mirror image.
MIRRORED_LANDMARKS = [1, 0, 2, 4, 3]
LANDMARK_COLUMNS = tuple(f"{name}_{axis}" for name in LANDMARKS for axis in "xy")
#: Where a face is in its source image: the left and top edges, and the size, in pixels.
BOX_COLUMNS = ("face_x", "face_y", "face_width", "face_height")
_IDENTITY = np.eye(2, 3)

Preprocessing = Literal["none", "equalize", "tan-triggs"]
PREPROCESSORS: dict[Preprocessing, Callable[[Array], Array]] = {
    "none": lambda images: images,
    "equalize": equalize,
    "tan-triggs": tan_triggs,
}


def grey_levels(pixels: Array) -> Array:
    """uint8, from integers or from floats up to 1. The dtype sets the scale, never the values."""
    if pixels.dtype == np.uint8:
        return pixels
    scale = 255 if pixels.dtype.kind in "fb" else 1
    darkest = float(pixels.min(initial=1))
    brightest = float(pixels.max(initial=0))
    if not (darkest * scale >= -0.5 and brightest * scale < 255.5):
        raise DistlbpError(
            f"Pixels must be integers from 0 to 255 or floats from 0 to 1; got {pixels.dtype} from "
            f"{darkest:g} to {brightest:g}. Rescale them, or convert grey levels to uint8."
        )
    return np.asarray(np.rint(pixels * 255.0) if scale > 1 else pixels, np.uint8)


def crop_shape(aligned: bool) -> tuple[int, int]:
    """The height and width of a crop. Only aligned faces have a margin."""
    margins = 2 * MARGIN if aligned else 0
    return FACE_BOX[0] + margins, FACE_BOX[1] + margins


def crop_face(image: Array, eyes: Array | None, box: Array | None = None) -> Array:
    """Align a grey image by its eyes (2, 2), or else stretch it, or a `box` of it, to fit."""
    if eyes is None:
        x, y, width, height = (0, 0, *image.shape[::-1]) if box is None else box
        to_source = resize_transform((height, width), FACE_BOX)
        to_source[:, 2] += x, y
    else:
        to_source = _from_crop(eyes)
    crop: Array = warp(image[None], to_source, crop_shape(eyes is not None))[0]
    return crop


def _from_crop(eyes: Array) -> Array:
    """``similarity_transform(BOX_EYES + MARGIN, eyes)`` to the bit, in a twentieth of its time."""
    (x1, y1), (x2, y2) = eyes.tolist()
    (left, level), (right, _) = (BOX_EYES + MARGIN).tolist()
    # The midpoints of the eyes: (middle, level) in the crop, and (x, y) in the image.
    middle = (left + right) / 2
    x = (x1 + x2) / 2
    y = (y1 + y2) / 2
    left -= middle
    right -= middle
    spread = left * left + right * right
    cosine = (left * (x1 - x) + right * (x2 - x)) / spread
    sine = (left * (y1 - y) + right * (y2 - y)) / spread
    shift_x = x - (cosine * middle - sine * level)
    shift_y = y - (sine * middle + cosine * level)
    return np.array([[cosine, -sine, shift_x], [sine, cosine, shift_y]])


def box_landmarks(landmarks: Array) -> Array:
    """Move landmarks (faces, 5, 2) from their source images into the box. NaN stays NaN."""
    return moved_landmarks(landmarks, similarity_transform(landmarks[:, :2], BOX_EYES))


def moved_landmarks(landmarks: Array, transforms: Array) -> Array:
    """Apply (faces, 2, 3) without a matrix product, whose rounding would depend on the batch."""
    x = landmarks[..., :1]
    y = landmarks[..., 1:]
    each = transforms[:, None]
    moved: Array = each[..., 0] * x + each[..., 1] * y + each[..., 2]
    return moved


def eye_alignment(landmarks: Array) -> Array:
    """Transforms (faces, 2, 3) from `BOX_EYES` to eyes that were refined after cropping.

    Exactly the identity for all other faces.
    """
    eyes = landmarks[:, :2]
    is_moved = (np.abs(eyes - BOX_EYES) > 1e-6).any(axis=(1, 2))
    return np.where(is_moved[:, None, None], similarity_transform(BOX_EYES, eyes), _IDENTITY)


def unknown_landmarks(faces: int) -> Array:
    return np.full((faces, len(LANDMARKS), 2), np.nan)


def complete_landmarks(landmarks: Array) -> Array:
    """Landmarks (faces, 5, 2) within the crop, left before right; unknown ones at their means."""
    filled = np.where(np.isnan(landmarks), MEAN_LANDMARKS, landmarks)
    swapped = filled[:, 3, 0] > filled[:, 4, 0]
    filled[swapped, 3:] = filled[swapped, :2:-1]
    inside: Array = np.clip(filled, -MARGIN, np.array(FACE_BOX[::-1]) + MARGIN)
    return inside


@dataclass(frozen=True)
class FaceBlock:
    """Some faces in memory.

    Attributes
    ----------
    images : uint8 array (faces, height, width), the box with any margin around it
    landmarks : float64 array (faces, 5, 2), x and y in the box; NaN where unknown. The eyes lie
        at `BOX_EYES`, unless a model has refined them.
    mesh : float32 array (faces, points, 2) if the faces are frontalised: where each point of the
        mesh lay in the box before, which tells how the head was turned. NaN if it was not trusted.
    """

    images: Array
    landmarks: Array
    mesh: Array | None = None

    @classmethod
    def blank(cls) -> "FaceBlock":
        return cls(np.zeros((1, *FACE_BOX), np.uint8), unknown_landmarks(1))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "FaceBlock":
        mesh = None if self.mesh is None else self.mesh[rows]
        return FaceBlock(self.images[rows], self.landmarks[rows], mesh)

    @property
    def margin(self) -> int:
        return int(self.images.shape[1] - FACE_BOX[0]) // 2

    def mirrored(self) -> "FaceBlock":
        """The mirror images with their landmarks, and without a mesh."""
        landmarks = self.landmarks[:, MIRRORED_LANDMARKS] * [-1, 1] + [FACE_BOX[1] - 1, 0]
        return FaceBlock(np.ascontiguousarray(self.images[:, :, ::-1]), landmarks)

    def view(self, shape: tuple[int, int], preprocess: Preprocessing) -> Array:
        """The box around the eyes, resized to `shape`."""
        to_box = eye_alignment(self.landmarks)
        if shape != FACE_BOX or (to_box != _IDENTITY).any():
            to_box = compose(to_box, resize_transform(FACE_BOX, shape))
            return self.warped(to_box, shape, preprocess)
        top = left = self.margin
        box = self.images[:, top : top + shape[0], left : left + shape[1]]
        return PREPROCESSORS[preprocess](np.ascontiguousarray(box))

    def warped(self, to_box: Array, shape: tuple[int, int], preprocess: Preprocessing) -> Array:
        """Any affine view; `to_box` is (2, 3) or (faces, 2, 3), from its x, y to the box's."""
        to_crop = to_box + np.array([0, 0, self.margin])
        return PREPROCESSORS[preprocess](warp(self.images, to_crop, shape))
