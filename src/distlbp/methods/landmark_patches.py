"""Where `highdim-lbp` looks: a view aligned on five landmarks, and patches that follow them."""

from collections.abc import Iterator

import numpy as np

from distlbp.arrays import Array
from distlbp.faces import (
    MEAN_LANDMARKS,
    MIRRORED_LANDMARKS,
    FaceBlock,
    Preprocessing,
    moved_landmarks,
)
from distlbp.kernels.circular import lbp_codes, uniform_table
from distlbp.kernels.patches import patch_histograms
from distlbp.kernels.warp import similarity_transform

VIEW = (192, 152)
_VIEW_CENTRE = np.array([55.5, 76])

#: A patch's centre is a weighted mean of eye1, eye2, nose, mouth1 and mouth2, moved by x and y.
#: These cover the left half of the face; the mirrored image gives the right half.
PATCHES = {
    "forehead": (0.5, 0.5, 0, 0, 0, 0, -28),
    "brow": (1, 0, 0, 0, 0, 0, -18),
    "eye": (1, 0, 0, 0, 0, 0, 0),
    "bridge": (0.5, 0.5, 0, 0, 0, 0, 0),
    "cheek": (0.5, 0, 0, 0.5, 0, -6, 0),
    "nostril": (0.15, 0, 0.7, 0.15, 0, -8, 0),
    "nose": (0, 0, 1, 0, 0, 0, 0),
    "mouth corner": (0, 0, 0, 1, 0, 0, 0),
    "lips": (0, 0, 0, 0.5, 0.5, 0, 0),
    "chin": (0, 0, 0, 0.5, 0.5, 0, 22),
}
CELLS = 4


def aligned_view(faces: FaceBlock, preprocess: Preprocessing) -> Array:
    """uint8 (faces, *VIEW), with complete landmarks as near as they come to their means.

    The eyes alone would enlarge a face that is turned aside.
    """
    in_view = MEAN_LANDMARKS - _VIEW_CENTRE + (np.array(VIEW[::-1]) - 1) / 2
    return faces.warped(similarity_transform(in_view, faces.landmarks), VIEW, preprocess)


def patch_centres(landmarks: Array) -> Array:
    """(2, faces, patches, 2): x and y from the middle of the view, then of its mirror image."""
    to_mean = similarity_transform(landmarks, MEAN_LANDMARKS)
    moved = moved_landmarks(landmarks, to_mean) - _VIEW_CENTRE
    sides = np.stack([moved, moved[:, MIRRORED_LANDMARKS] * [-1, 1]])
    table = np.array(list(PATCHES.values()))
    # No matrix product, whose rounding would depend on the batch.
    centres: Array = table[:, 5:] + sum(table[:, [k]] * sides[:, :, [k]] for k in range(5))
    return centres


def patch_descriptors(
    views: Array, centres: Array, radius: int, cell_side: int, mirror: bool
) -> Iterator[Array]:
    """Each patch's root histograms of uniform LBP, as float32 (faces, cells² × 59).

    With `mirror` a patch is added to its counterpart in the mirror image; otherwise they come
    one after the other.
    """
    codes = lbp_codes(views, radius), lbp_codes(views[:, :, ::-1], radius)
    for patch in range(len(PATCHES)):
        counts = (
            patch_histograms(side, at[:, [patch]], CELLS, cell_side, uniform_table())
            for side, at in zip(codes, centres, strict=True)
        )
        left, right = (np.sqrt(side.reshape(len(views), -1), dtype=np.float32) for side in counts)
        yield from [left + right] if mirror else [left, right]
