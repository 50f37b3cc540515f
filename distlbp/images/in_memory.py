"""Photos and vectors that a program holds in memory, as `verify` and a gallery take them."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.locations import Location, PathLike

#: The path of an image file, its encoded bytes, a PIL image, or pixels (y, x[, colour]).
Photo: TypeAlias = PathLike | bytes | bytearray | memoryview | Image.Image | Array
#: One photo or vector, an array of several, or a list of them.
InMemory: TypeAlias = Photo | Sequence[Photo] | Sequence[float] | Sequence[Sequence[float]]

_ENCODED = (bytes, bytearray, memoryview)
_PATHS = (str, os.PathLike, Location)
_COLOUR_COUNTS = (1, 3, 4)
#: NumPy gives the pixels of these PIL modes as they are. The others are converted to RGB.
_PLAIN_MODES = ("L", "RGB", "RGBA", "I", "I;16", "I;16L", "I;16B", "F")


def is_in_memory(given: object) -> bool:
    """Whether this is an `InMemory` other than one path."""
    return isinstance(given, (*_ENCODED, Image.Image, np.ndarray, list, tuple))


def as_vectors(given: object, *, matrices: bool) -> Array | None:
    """One vector or a list of them as an array (vectors, length), or None if it is anything else.

    An array of two dimensions could be a grey picture, so it counts only with `matrices`.
    """
    if isinstance(given, list | tuple) and given and not _is_photo(given[0]):
        try:
            given = np.asarray(given)
        except ValueError:
            raise DistlbpError("The vectors of a list must all have one length.") from None
        matrices = True
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "fiu":
        return None
    if given.ndim == 1:
        return given[None]
    return given if given.ndim == 2 and matrices else None


def as_feature_rows(vectors: Array, length: int, dtype: Any) -> Array:
    """Vectors as the rows of a model whose features have this length and dtype.

    Refuses any that the model cannot have made, since a comparator does not check its rows.
    """
    with np.errstate(all="ignore"):
        rows = np.ascontiguousarray(vectors, dtype)
    is_kept = rows.dtype.kind == "f" or np.array_equal(rows, vectors)
    if vectors.shape[1] != length or not is_kept or not np.isfinite(rows).all():
        raise DistlbpError(
            f"This model's features are rows of {length:,} finite {rows.dtype} values, as `encode` "
            f"gives them; got {vectors.dtype} of shape {vectors.shape}."
        )
    return rows


def photos_table(given: InMemory) -> pd.DataFrame:
    """A row for each photo, as `read_source` gives for files, with a blank `subject`.

    `location` is a file's absolute path or URL, or else the photo itself, as bytes or pixels.
    `path` is a file's path as given, or else ``image-0`` and so on.
    """
    photos = _split_photos(given)
    pictures = np.empty(len(photos), object)
    paths = []
    for number, photo in enumerate(photos):
        name = f"image-{number}"
        if isinstance(photo, _PATHS):
            name = photo.url if isinstance(photo, Location) else os.fspath(photo)
            pictures[number] = Location.of(photo).url
        elif isinstance(photo, _ENCODED):
            pictures[number] = bytes(photo)
        elif isinstance(photo, Image.Image):
            pictures[number] = _upright_pixels(photo, name)
        else:
            pictures[number] = _checked_pixels(photo, name)
        paths.append(name)
    columns = {"path": paths, "location": pd.Series(pictures, dtype=object), "subject": ""}
    return pd.DataFrame(columns)


def _is_photo(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim > 1
    return isinstance(item, (*_PATHS, *_ENCODED, Image.Image))


def _split_photos(given: Any) -> list[Any]:
    """The photos of a list or of a stack, or else the one photo."""
    if isinstance(given, list | tuple):
        return list(given)
    if not isinstance(given, np.ndarray):
        return [given]
    if given.dtype.kind in "OUT":  # Paths, or pictures of different sizes.
        return list(given.ravel())
    is_stack = given.ndim == 4 or (given.ndim == 3 and given.shape[2] not in _COLOUR_COUNTS)
    return list(given) if is_stack else [given]


def _checked_pixels(pixels: object, name: str) -> Array:
    if not isinstance(pixels, np.ndarray):
        raise DistlbpError(
            f"A photo is a path, the bytes of an image file, a PIL image or an array of pixels; "
            f"{name} is {type(pixels).__name__}."
        )
    is_picture = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _COLOUR_COUNTS)
    if not is_picture or pixels.dtype.kind not in "biuf" or not pixels.size:
        raise DistlbpError(
            f"Pixels are numbers of shape (y, x), or (y, x, colour) with "
            f"{some_of(_COLOUR_COUNTS)} colours last; {name} is {pixels.dtype} {pixels.shape}."
        )
    return pixels


def _upright_pixels(image: Image.Image, name: str) -> Array:
    """The pixels, turned as the image's EXIF data says, as they are for a file."""
    try:
        upright = ImageOps.exif_transpose(image)
        upright.info.pop("transparency", None)
        return np.asarray(upright if upright.mode in _PLAIN_MODES else upright.convert("RGB"))
    except (OSError, ValueError) as error:  # PIL reads a file only when its pixels are needed.
        raise DistlbpError(f"{name} cannot be used: {error}.") from error
