"""Damage that poor photos have, applied to aligned crops.

Noise, JPEG and a low resolution belong to a photo's own pixels. So a crop is resampled to those,
damaged there, and cut out again. Each face has its own random numbers, so that no result depends
on which faces share a block.
"""

import io
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageFilter

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FACE_BOX, MARGIN, crop_shape
from distlbp.kernels.warp import resize_transform, warp

#: The level of each kind of damage that a face gets, such as ``{"blur": 2, "jpeg": 30}``.
Damage: TypeAlias = Mapping[str, float]


class Kind(NamedTuple):
    """What the level of one kind of damage means, and the levels that are allowed."""

    meaning: str
    lowest: float
    highest: float


#: In the order in which they are applied.
KINDS = {
    "cover": Kind("the hidden share of the face, from below", 0, 1),
    "blur": Kind("a Gaussian's deviation in pixels of the face box", 0, 50),
    "dark": Kind("a factor of brightness", 0, 1),
    "small": Kind("a divisor of the resolution", 1, 50),
    "noise": Kind("a deviation in grey levels", 0, 255),
    "jpeg": Kind("a JPEG quality", 1, 100),
}
#: The mildest and the worst level that `random_damage` draws.
RANDOM_LEVELS = {
    "blur": (0.8, 5.0),
    "dark": (0.5, 0.07),
    "small": (1.5, 8.0),
    "noise": (2.0, 40.0),
    "jpeg": (50.0, 8.0),
}
#: The chance of each further kind, beside the one that every random damage has.
_FURTHER_KIND_CHANCE = 0.15
_COVER_GREY = 128
#: The deviation of a head's tilt in its photo, in radians.
_TILT = 0.06
_JPEG_BLOCK = 8


def checked_damage(levels: Mapping[str, Any]) -> dict[str, float]:
    """The levels as floats. Refuses an unknown kind, and a level outside its kind's range."""
    for name, level in levels.items():
        if name not in KINDS:
            raise DistlbpError(f"The kinds of damage are {', '.join(KINDS)}; got {name!r}.")
        kind = KINDS[name]
        is_number = isinstance(level, Real) and not isinstance(level, bool)
        if not (is_number and kind.lowest <= level <= kind.highest):
            raise DistlbpError(
                f"The level of {name} is {kind.meaning}, from {kind.lowest} to {kind.highest}; "
                f"got {level!r}."
            )
    return {name: float(levels[name]) for name in KINDS if name in levels}


def random_damage(rng: np.random.Generator) -> dict[str, float]:
    """One kind of `RANDOM_LEVELS`, or in about half of the draws several, at log-uniform levels."""
    is_chosen = rng.random(len(RANDOM_LEVELS)) < _FURTHER_KIND_CHANCE
    is_chosen[rng.integers(len(RANDOM_LEVELS))] = True
    damage = {}
    for name, chosen in zip(RANDOM_LEVELS, is_chosen, strict=True):
        if chosen:
            mildest, worst = RANDOM_LEVELS[name]
            damage[name] = round(mildest * (worst / mildest) ** rng.random(), 2)
    return damage


def degrade_crops(
    crops: Array,
    identities: Sequence[str] | Array,
    damage: Damage | None = None,
    *,
    scales: Array | None = None,
    seed: int = 0,
) -> Array:
    """Degraded copies of some crops. The faces stay in place, so their landmarks still hold.

    Parameters
    ----------
    crops : uint8 array (faces, height, width), or with a last axis of red, green and blue
    identities : a hexadecimal text for each face, such as its `digest`, which seeds its damage
    damage : what all faces get. Without it, each gets its own `random_damage`.
    scales : for each face, its photo's pixels to one pixel of the box; by default 1

    Examples
    --------
    >>> crops = np.full((1, 144, 112), 200, np.uint8)
    >>> np.unique(degrade_crops(crops, ["0a"], {"dark": 0.5}))
    array([100], dtype=uint8)
    """
    degraded = np.empty_like(crops)
    for row, identity in enumerate(identities):
        rng = np.random.default_rng([seed, int(identity or "0", 16)])
        levels = random_damage(rng) if damage is None else damage
        scale = 1.0 if scales is None else float(scales[row])
        degraded[row] = degrade_crop(crops[row], levels, rng, scale)
    return degraded


def degrade_crop(crop: Array, damage: Damage, rng: np.random.Generator, scale: float) -> Array:
    """One degraded crop. A photo that is finer than the box counts as one of the box's size."""
    shape = (crop.shape[0], crop.shape[1])
    margin = MARGIN if shape == crop_shape(aligned=True) else 0
    # A plain crop in colour is the box at another size.
    box_height, box_width = (side - 2 * margin for side in shape)
    hidden_rows = round(damage.get("cover", 0) * box_height)
    if hidden_rows:
        crop = crop.copy()
        crop[margin + box_height - hidden_rows :] = _COVER_GREY
    if damage.get("blur"):
        across = damage["blur"] * (box_width / FACE_BOX[1])
        down = damage["blur"] * (box_height / FACE_BOX[0])
        crop = np.asarray(Image.fromarray(crop).filter(ImageFilter.GaussianBlur((across, down))))
    if "dark" in damage:
        crop = np.rint(np.arange(256) * damage["dark"]).astype(np.uint8)[crop]
    divisor = damage.get("small", 1)
    if divisor == 1 and not damage.get("noise") and "jpeg" not in damage:
        return crop

    photo_scale = min(scale, 1) / divisor
    if margin:
        to_photo, photo_shape = _tilted(shape, photo_scale, rng)
    else:
        to_photo, photo_shape = _upright(shape, photo_scale)
    photo = _photo_of(crop, to_photo, photo_shape)
    if damage.get("noise"):
        noise = rng.standard_normal(photo.shape, np.float32) * np.float32(damage["noise"])
        photo = _as_pixels(np.rint(photo + noise))
    if "jpeg" in damage:
        file = io.BytesIO()
        Image.fromarray(photo).save(file, "JPEG", quality=round(damage["jpeg"]))
        photo = np.asarray(Image.open(file))
    return _resample(photo, to_photo, shape)


def _upright(shape: tuple[int, int], scale: float) -> tuple[Array, tuple[int, int]]:
    """The transform from a plain crop to its photo, which it fills, and that photo's shape."""
    height, width = (max(2, round(side * scale)) for side in FACE_BOX)
    return resize_transform((height, width), shape), (height, width)


def _tilted(
    shape: tuple[int, int], scale: float, rng: np.random.Generator
) -> tuple[Array, tuple[int, int]]:
    """The transform from an aligned crop to a photo in which it lies anyhow, and that one's shape.

    Otherwise the JPEG blocks of all faces would lie at the same places of the face.
    """
    slope = _TILT * rng.standard_normal()
    linear = np.array([[1, -slope], [slope, 1]]) * (scale / math.hypot(1, slope))
    height, width = shape
    corners = np.array([0, width, 0, width]) * linear[:, :1]
    corners += np.array([0, 0, height, height]) * linear[:, 1:]
    shift = _JPEG_BLOCK * rng.random(2) - corners.min(axis=1)
    photo_width, photo_height = np.ceil(corners.max(axis=1) + shift).astype(int)
    return np.column_stack([linear, shift]), (photo_height, photo_width)


def _photo_of(crop: Array, to_photo: Array, shape: tuple[int, int]) -> Array:
    """The photo that the crop may have been cut from.

    Resampling there and back blurs. One step of back-projection makes up for most of that.
    """
    (a, b, x), (c, d, y) = to_photo.tolist()
    to_crop = np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]]) / (a * d - b * c)
    first_guess = _resample(crop, to_crop, shape)
    blurred = _resample(first_guess, to_photo, (crop.shape[0], crop.shape[1]))
    return _resample(_as_pixels(2 * crop.astype(np.int16) - blurred), to_crop, shape)


def _resample(image: Array, to_source: Array, shape: tuple[int, int]) -> Array:
    """`warp` for one image, grey or in colour."""
    planes = np.moveaxis(np.atleast_3d(image), 2, 0)
    resampled = np.moveaxis(warp(planes, to_source, shape), 0, 2)
    return resampled.reshape(*shape, *image.shape[2:])


def _as_pixels(values: Array) -> Array:
    return np.asarray(values.clip(0, 255), np.uint8)
