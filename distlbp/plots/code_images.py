"""The papers' pictures of faces beside their codes. The report uses none of them."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import FACE_BOX, FaceBlock, unknown_landmarks
from distlbp.kernels import patterns
from distlbp.plots.canvas import Plot, image_panels

#: Grey uint8 images (faces, height, width) or (height, width), or a selection of a faces store.
Faces: TypeAlias = Array | Sequence[Array] | xr.Dataset

_PAPER_SCALES = (3, 9, 15)
_MAX_FACES = 16


def coded_faces(faces: Faces, *, scales: Sequence[int] = _PAPER_SCALES) -> Plot:
    """Each face beside its MB-LBP codes at these scales (Liao et al., figure 2).

    Parameters
    ----------
    faces : uint8 images (faces, height, width) or (height, width), drawn as they are; or a
        selection such as ``faces.isel(sample=[0, 9])`` of a faces store, cut to the face box

    Examples
    --------
    >>> from distlbp.datasets import draw_face
    >>> len(coded_faces(draw_face(0, 0).image).axes)
    4
    """
    images = as_images(faces)
    coded = patterns.mblbp_codes(images, scales)
    titles = ["Face", *(f"{scale}×{scale}" for scale in scales)]
    rows = list(zip(images, *coded, strict=True))
    return _draw_grid([titles] * len(rows), rows, white_levels=[255] * len(titles))


def difference_images(
    face: Faces, same: Faces, other: Faces, *, scales: Sequence[int] = _PAPER_SCALES
) -> Plot:
    """Intra- and extra-personal differences of MB-LBP codes (Liao et al., figure 3).

    A pixel is brighter the more of its code's eight bits differ, and each title gives the mean.

    Parameters
    ----------
    face, same, other : one face each, as for `coded_faces`: two of one person, and another's
    """
    images = as_images([one_image(each) for each in (face, same, other)])
    coded = patterns.mblbp_codes(images, scales)
    titles = []
    rows = []
    for row, whose in ((1, "Same person"), (2, "Other person")):
        bits = [np.bitwise_count(codes[0] ^ codes[row]) for codes in coded]
        means = [f"{s}×{s}: {b.mean():.1f} bits" for s, b in zip(scales, bits, strict=True)]
        titles.append(["Face", whose, *means])
        rows.append([images[0], images[row], *bits])
    return _draw_grid(titles, rows, white_levels=[255, 255] + [8] * len(scales))


def cbp_codes(
    faces: Faces,
    *,
    radii: Sequence[int] = (1, 2, 3),
    threshold: int = 4,
    signed: bool = False,
) -> Plot:
    """Each face beside its CBP(8, radius) codes (Fu and Wei, equation 3).

    Parameters
    ----------
    faces : as for `coded_faces`. Those of a faces store are resized to 64×64, as in the paper.
    radii, threshold, signed : as the parameters of ``cbp-lpp``
    """
    images = as_images(faces, (64, 64))
    coded = [patterns.cbp_codes(images, r, threshold=threshold, signed=signed) for r in radii]
    titles = ["Face", *(f"CBP(8, {radius})" for radius in radii)]
    white_levels = [255] + [patterns.cbp_bins(8) - 1] * len(radii)
    rows = list(zip(images, *coded, strict=True))
    return _draw_grid([titles] * len(rows), rows, white_levels)


def as_images(faces: Faces, size: tuple[int, int] = FACE_BOX) -> Array:
    """Check a user's faces, and return them as uint8 (faces, height, width).

    The faces of a store are cut to the face box and resized to `size`. Arrays keep their size.
    """
    if isinstance(faces, xr.Dataset):
        if "image" not in faces:
            raise DistlbpError("This dataset holds no images. Select faces from a faces store.")
        _check_count(faces.sizes.get("sample", 1))
        return face_boxes(as_images(faces["image"].to_numpy()), size)
    try:
        images = np.asarray(faces)
    except ValueError:
        raise DistlbpError("The faces differ in size. Give images of one size.") from None
    if images.dtype != np.uint8 or images.ndim not in (2, 3) or images.shape[-1] <= 4:
        raise DistlbpError(
            "Faces are grey uint8 images, (faces, height, width) or (height, width); "
            f"got {images.dtype} of shape {images.shape}."
        )
    images = images.reshape(-1, *images.shape[-2:])
    _check_count(len(images))
    return images


def face_boxes(crops: Array, size: tuple[int, int] = FACE_BOX) -> Array:
    """Cut the face box out of a faces store's images, which have a margin, and resize it."""
    return FaceBlock(crops, unknown_landmarks(len(crops))).view(size, "none")


def one_image(face: Faces) -> Array:
    """As `as_images`, for exactly one face: uint8 (height, width)."""
    images = as_images(face)
    if len(images) != 1:
        raise DistlbpError(f"This plot takes one face here; got {len(images)}.")
    image: Array = images[0]
    return image


def _check_count(faces: int) -> None:
    if not 1 <= faces <= _MAX_FACES:
        raise DistlbpError(
            f"A plot takes 1 to {_MAX_FACES} faces; got {faces:,}. "
            "Select some, as in `faces.isel(sample=[0, 9])`."
        )


def _draw_grid(
    titles: list[list[str]], rows: Sequence[Sequence[Array]], white_levels: list[int]
) -> Plot:
    """Draw rows of grey images. `white_levels` has the value that is white in each column."""
    shape = rows[0][0].shape
    figure, panels = image_panels(titles, shape)
    for row_panels, images in zip(panels, rows, strict=True):
        for axes, image, white in zip(row_panels, images, white_levels, strict=True):
            _show_centred(axes, image, shape, white)
    return figure


def _show_centred(axes: Axes, image: Array, shape: tuple[int, ...], white: int) -> None:
    """Centre an image on a face of this shape. Codes exist only where the operator fits."""
    top, left = np.subtract(shape, image.shape) / 2
    extent = left, shape[1] - left, shape[0] - top, top
    axes.imshow(image, cmap="gray", vmin=0, vmax=white, extent=extent, interpolation="none")
