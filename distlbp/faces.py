"""The frame that faces are aligned to, and the views that methods cut from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.filters import equalize, tan_triggs
from distlbp.kernels.warp import compose, invert, resize_transform, similarity_transform, warp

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
#: Where most neural face models expect the landmarks, in a square of `TEMPLATE_SIDE` pixels.
ARCFACE_TEMPLATE = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)
TEMPLATE_SIDE = 112
#: A colour crop holds a network's input of this side, so that no usual network gets a face that was
#: enlarged twice.
COLOUR_SIDE = 160
#: The x and y at which that square begins in the colour crop of an aligned face. A frontal face
#: then lies as in its grey crop.
_COLOUR_CORNER = (8, 10)
_COLOUR_TEMPLATE = ARCFACE_TEMPLATE * COLOUR_SIDE / TEMPLATE_SIDE + _COLOUR_CORNER
#: In a profile, the mouth lies many eye distances away. Any further out is a wrong number.
_FURTHEST_LANDMARK = 512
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


def colour_crop_shape(aligned: bool) -> tuple[int, int, int]:
    """The height, width and channels of a stored colour crop."""
    height, width = crop_shape(aligned) if aligned else (COLOUR_SIDE, COLOUR_SIDE)
    return height, width, 3


def by_channel(function: Callable[[Array], Array], images: Array) -> Array:
    """Apply a function of grey images (n, height, width) to them, or to each channel of RGB."""
    if images.ndim == 3:
        return function(images)
    channels = np.ascontiguousarray(np.moveaxis(images, -1, 0))
    return np.stack([function(channel) for channel in channels], axis=-1)


def as_rgb(images: Array) -> Array:
    """(n, height, width, 3), from RGB images or from grey ones, which get three equal channels."""
    return images if images.ndim == 4 else np.repeat(images[..., None], 3, axis=-1)


def crop_face(image: Array, eyes: Array | None, box: Array | None = None) -> Array:
    """Align an image by its eyes (2, 2), or else stretch it or its `box` to fit."""
    if eyes is None:
        return stretch(image, FACE_BOX, box)
    return _warp_one(image, _from_crop(eyes), crop_shape(aligned=True))


def stretch(image: Array, shape: tuple[int, int], box: Array | None = None) -> Array:
    """Resize a grey or RGB image, or a `box` of it, to this height and width."""
    if box is None and image.shape[:2] == shape:
        return image
    x, y, width, height = (0, 0, image.shape[1], image.shape[0]) if box is None else box
    to_source = resize_transform((height, width), shape)
    to_source[:, 2] += x, y
    return _warp_one(image, to_source, shape)


def _template_box(shape: tuple[int, int]) -> Array | None:
    """The part of a colour crop's square that is the template at this shape; None for all of it."""
    if shape == (COLOUR_SIDE, COLOUR_SIDE):
        return None
    step = COLOUR_SIDE / shape[0]
    width = shape[1] * step
    # The template is scaled about the first pixel's centre, and a box counts from its corner.
    corner = (1 - step) / 2
    return np.array([corner + (COLOUR_SIDE - width) / 2, corner, width, COLOUR_SIDE])


def _stretch_all(
    pictures: Array | Sequence[Array], shape: tuple[int, int], box: Array | None = None
) -> Array:
    stretched = np.empty((len(pictures), *shape, 3), np.uint8)
    for row, picture in enumerate(pictures):
        stretched[row] = stretch(picture, shape, box)
    return stretched


def _warp_one(image: Array, to_source: Array, shape: tuple[int, int]) -> Array:
    warped: Array = by_channel(lambda grey: warp(grey, to_source, shape), image[None])[0]
    return warped


def colour_transforms(landmarks: Array) -> Array:
    """Transforms (faces, 2, 3) from colour crops to photos with these landmarks (faces, 5, 2).

    A colour crop is the ArcFace template and a margin. The grey crop would not do for a network,
    since the eyes of a turned face lie close together, and aligning by them cuts off the chin.
    """
    to_source = similarity_transform(BOX_EYES, landmarks[:, :2])
    from_colour = invert(_box_to_colour(box_landmarks(landmarks)))
    return compose(to_source, from_colour)


def aligned_colour_crop(image: Array, to_source: Array) -> Array:
    """What is stored in colour of a face with landmarks, given its row of `colour_transforms`."""
    return _warp_one(image, to_source, crop_shape(aligned=True))


def _box_to_colour(landmarks: Array) -> Array:
    """Transforms (faces, 2, 3) from the face box, in which the landmarks are, to colour crops."""
    points = _filled(landmarks).clip(-_FURTHEST_LANDMARK, _FURTHEST_LANDMARK)
    return similarity_transform(points, _COLOUR_TEMPLATE)


def plain_colour_crop(image: Array, box: Array | None) -> Array:
    """The square that is stored of a face without landmarks.

    A whole picture that fits is enlarged by repeating rows and columns, so that `resize_nearest`
    can give it back exactly. `kept_shapes` says to what size.
    """
    square = (COLOUR_SIDE, COLOUR_SIDE)
    if box is None and max(image.shape[:2]) <= COLOUR_SIDE:
        return resize_nearest(image, square)
    return stretch(image, square, box)


def kept_shapes(source_shapes: Array, boxes: Array) -> Array:
    """(faces, 2): the height and width of the picture that each `plain_colour_crop` holds."""
    has_box = ~np.isnan(boxes).any(axis=1)
    fits = (source_shapes > 0).all(axis=1) & (source_shapes <= COLOUR_SIDE).all(axis=1)
    is_kept = np.reshape(fits & ~has_box, (-1, 1))
    return np.where(is_kept, source_shapes, COLOUR_SIDE)


def colour_pictures(crops: Array, shapes: Array) -> list[Array]:
    """`FaceBlock.pictures`, from stored colour crops and their `kept_shapes`."""
    if crops.shape[1:] == colour_crop_shape(aligned=True):
        left, top = _COLOUR_CORNER
        return list(crops[:, top : top + COLOUR_SIDE, left : left + COLOUR_SIDE])
    return [resize_nearest(crop, shape) for crop, shape in zip(crops, shapes, strict=True)]


def template_crops(
    pictures: Array | Sequence[Array], shape: tuple[int, int], aligned: bool
) -> Array:
    """`FaceBlock.crops` of some `colour_pictures`: uint8 (faces, height, width, 3)."""
    return _stretch_all(pictures, shape, _template_box(shape) if aligned else None)


def resize_nearest(image: Array, shape: Sequence[int]) -> Array:
    """Resize by taking the pixel under each new pixel's centre. Shrinking undoes enlarging."""
    for axis, length in enumerate(shape):
        centres = (2 * np.arange(length) + 1) * image.shape[axis] // (2 * length)
        image = image.take(centres, axis)
    return image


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
    inside: Array = np.clip(_filled(landmarks), -MARGIN, np.array(FACE_BOX[::-1]) + MARGIN)
    return inside


def _filled(landmarks: Array) -> Array:
    filled = np.where(np.isnan(landmarks), MEAN_LANDMARKS, landmarks)
    swapped = filled[:, 3, 0] > filled[:, 4, 0]
    filled[swapped, 3:] = filled[swapped, :2:-1]
    return filled


@dataclass(frozen=True)
class FaceBlock:
    """Some faces in memory.

    Attributes
    ----------
    images : uint8 array (faces, height, width), the box with any margin around it. A method that
        sets `colour` gets RGB, (faces, height, width, 3), and so do its views.
    landmarks : float64 array (faces, 5, 2), x and y in the box; NaN where unknown. The eyes lie
        at `BOX_EYES`, unless a model has refined them.
    mesh : float32 array (faces, points, 2) if the faces are frontalised: where each point of the
        mesh lay in the box before, which tells how the head was turned. NaN if it was not trusted.
    colour : the same crops in RGB, while `images` are grey. `in_colour` puts them in their place.
    pictures : what `crops` resizes, if the faces have colour: each face on the ArcFace template, or
        the picture at its own size if it came cropped. They are RGB, and at most 160 × 160.
    """

    images: Array
    landmarks: Array
    mesh: Array | None = None
    colour: Array | None = None
    pictures: Array | Sequence[Array] | None = None

    @classmethod
    def blank(cls) -> "FaceBlock":
        return cls(np.zeros((1, *FACE_BOX), np.uint8), unknown_landmarks(1))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice) -> "FaceBlock":
        present = {name: each for name, each in vars(self).items() if each is not None}
        return FaceBlock(**{name: each[rows] for name, each in present.items()})

    @property
    def margin(self) -> int:
        return int(self.images.shape[1] - FACE_BOX[0]) // 2

    def with_colour(self, crops: Array, shapes: Array) -> "FaceBlock":
        """The faces with their stored colour crops, and the `kept_shapes` of those."""
        pictures = colour_pictures(crops, shapes)
        if self.margin:
            from_grey = np.array([[1, 0, -MARGIN], [0, 1, -MARGIN]], float)
            to_colour = compose(_box_to_colour(self.landmarks), from_grey)
            colour = by_channel(lambda grey: warp(grey, to_colour, crop_shape(aligned=True)), crops)
        else:
            colour = _stretch_all(pictures, FACE_BOX)
        return replace(self, colour=colour, pictures=pictures)

    def in_colour(self) -> "FaceBlock":
        """The faces with RGB `images`. Without `colour`, grey ones get three equal channels."""
        images = self.images if self.colour is None else self.colour
        return replace(self, images=as_rgb(images), colour=None)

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
        return by_channel(PREPROCESSORS[preprocess], np.ascontiguousarray(box))

    def warped(self, to_box: Array, shape: tuple[int, int], preprocess: Preprocessing) -> Array:
        """Any affine view; `to_box` is (2, 3) or (faces, 2, 3), from its x, y to the box's."""
        to_crop = to_box + np.array([0, 0, self.margin])
        normalize = PREPROCESSORS[preprocess]
        return by_channel(lambda grey: normalize(warp(grey, to_crop, shape)), self.images)

    def crops(
        self, size: int | tuple[int, int] = TEMPLATE_SIDE, preprocess: Preprocessing = "none"
    ) -> Array:
        """The faces as a neural model takes them: on the ArcFace template, at this size.

        `size` is a side, or a height and a width. The template is scaled to the height, and
        centred across. Faces that came cropped are taken as aligned already, and only resized.
        """
        height, width = np.broadcast_to(size, 2).tolist()
        shape = (height, width)
        if self.pictures is not None and self.images.ndim == 4:
            resized = template_crops(self.pictures, shape, aligned=bool(self.margin))
            if preprocess == "none":
                return resized
            return by_channel(PREPROCESSORS[preprocess], resized)
        if not self.margin:
            return self.view(shape, preprocess)
        template = ARCFACE_TEMPLATE * height / TEMPLATE_SIDE + [(width - height) / 2, 0]
        to_template = similarity_transform(complete_landmarks(self.landmarks), template)
        return self.warped(invert(to_template), shape, preprocess)
