"""The frontal view: each face is warped until its mesh lies on the mean mesh."""

from functools import cache, partial

import numpy as np

from distlbp.arrays import Array
from distlbp.faces import (
    MARGIN,
    MEAN_LANDMARKS,
    FaceBlock,
    by_channel,
    complete_landmarks,
    crop_shape,
)
from distlbp.kernels.warp import GRID_STEP, PIXEL, displace

#: A point's number in MediaPipe's mesh, its mirror image's, its distance from the midline, and
#: its y in the box. Means over training faces of LFW, made symmetric.
# fmt: off
_HALF_MESH = (
    (10, 10, 0.0, 12.0), (9, 9, 0.0, 37.3), (168, 168, 0.0, 49.8),
    (195, 195, 0.0, 67.5), (4, 4, 0.0, 80.5), (2, 2, 0.0, 90.3),
    (0, 0, 0.0, 101.5), (13, 13, 0.0, 106.2), (14, 14, 0.0, 111.1),
    (17, 17, 0.0, 118.6), (199, 199, 0.0, 133.2), (152, 152, 0.0, 142.0),
    (67, 297, 28.4, 14.4), (54, 284, 48.2, 25.7), (21, 251, 53.1, 34.4),
    (105, 334, 33.1, 34.8), (107, 336, 11.7, 36.3), (70, 300, 45.9, 41.5),
    (55, 285, 10.1, 42.9), (159, 386, 26.6, 49.0), (193, 417, 6.2, 50.5),
    (33, 263, 36.5, 52.6), (133, 362, 14.0, 53.8), (127, 356, 56.5, 55.4),
    (145, 374, 25.1, 55.8), (143, 372, 50.4, 56.5), (117, 346, 42.4, 66.0),
    (234, 454, 55.8, 66.7), (101, 330, 27.7, 72.9), (198, 420, 11.4, 73.6),
    (123, 352, 50.6, 76.4), (45, 275, 4.8, 80.5), (129, 358, 17.3, 82.5),
    (205, 425, 32.4, 85.5), (98, 327, 14.5, 88.2), (192, 416, 43.6, 101.9),
    (39, 269, 13.2, 102.0), (58, 288, 50.0, 103.6), (212, 432, 31.3, 106.9),
    (61, 291, 21.8, 107.0), (181, 405, 12.3, 115.7), (136, 365, 39.1, 122.1),
    (149, 378, 25.4, 133.7),
)
# fmt: on
_POSITIONS = {
    number: (55.5 + side * distance, y)
    for left, right, distance, y in _HALF_MESH
    for number, side in ((left, -1), (right, 1))
}
MESH_POINTS = list(_POSITIONS)
MEAN_MESH = np.array(list(_POSITIONS.values()))
_TWINS = {a: b for left, right, *_ in _HALF_MESH for a, b in ((left, right), (right, left))}
#: Which point each becomes in the mirror image.
MIRRORED_MESH = [MESH_POINTS.index(_TWINS[number]) for number in MESH_POINTS]
_NOSE_RIDGE = MESH_POINTS.index(195)
_LEFT_CHEEK = MESH_POINTS.index(123)
_RIGHT_CHEEK = MESH_POINTS.index(352)

_SMOOTHING = 20.0
#: The spline's weights are rounded to multiples of 1 / this.
_WEIGHT_SCALE = 4096


def frontalized(faces: FaceBlock) -> FaceBlock:
    """Frontal crops with a margin and the mean landmarks. A face without a mesh is not warped."""
    assert faces.mesh is not None
    moves = np.rint(np.nan_to_num(faces.mesh - MEAN_MESH) * PIXEL)
    # Products of whole numbers are exact, so neither the batch nor the CPU changes them.
    grid_moves = np.rint(_spline_weights() @ moves[:, None] / _WEIGHT_SCALE)
    to_frontal = partial(displace, grid_moves=grid_moves, offset=faces.margin - MARGIN)
    images = by_channel(to_frontal, faces.images)
    colour = None if faces.colour is None else by_channel(to_frontal, faces.colour)
    return FaceBlock(images, frontal_landmarks(faces.landmarks, faces.mesh), faces.mesh, colour)


def frontal_landmarks(landmarks: Array, mesh: Array) -> Array:
    """The landmarks after frontalising.

    Unknown ones are filled in, so that no view depends on which faces share a block.
    """
    return np.where(has_mesh(mesh)[:, None, None], MEAN_LANDMARKS, complete_landmarks(landmarks))


def usual_mesh(meshes: Array) -> Array:
    """The median of a set's meshes, or NaN if most of its faces have none."""
    trusted = meshes[has_mesh(meshes)]
    is_usual = 2 * len(trusted) > len(meshes)
    return np.median(trusted, axis=0) if is_usual else np.full_like(meshes[0], np.nan)


def framed_alike(meshes: Array, usual: Array) -> Array:
    """Give the `usual` mesh to plain crops that have none, or to all of them if it is NaN.

    So all crops of a set are warped, or none is: the two kinds would hardly match.
    """
    return np.where((has_mesh(meshes) & has_mesh(usual[None]))[:, None, None], meshes, usual)


def has_mesh(mesh: Array) -> Array:
    """Whether each mesh of (faces, points, 2) was trusted. The others are NaN."""
    trusted: Array = ~np.isnan(mesh[:, 0, 0])
    return trusted


def half_weights(mesh: Array) -> Array:
    """float32 (2, faces): how wide the left and the right half look, with a mean of 1."""
    spans = mesh[:, [_LEFT_CHEEK, _RIGHT_CHEEK]] - mesh[:, [_NOSE_RIDGE]]
    widths = np.sqrt(np.square(spans).sum(axis=2)).T
    weights: Array = np.nan_to_num(widths / widths.mean(axis=0), nan=1)
    return weights


@cache
def _spline_weights() -> Array:
    """(grid rows, grid columns, points): each point's share in a thin-plate spline, rounded."""
    from scipy.interpolate import RBFInterpolator

    y, x = (np.arange(0, side + 1, GRID_STEP) - MARGIN for side in crop_shape(aligned=True))
    grid = np.dstack(np.meshgrid(x, y)).reshape(-1, 2)
    spline = RBFInterpolator(MEAN_MESH, np.eye(len(MEAN_MESH)), smoothing=_SMOOTHING)
    weights: Array = np.rint(spline(grid) * _WEIGHT_SCALE).reshape(len(y), len(x), -1)
    return weights
