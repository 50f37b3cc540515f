"""Placing a mesh on a face with MediaPipe's network, and judging whether to trust it."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from distlbp.arrays import Array
from distlbp.faces import FACE_BOX, moved_landmarks
from distlbp.frontal import MEAN_MESH, MESH_POINTS, MIRRORED_MESH
from distlbp.kernels.warp import compose, similarity_transform, warp
from distlbp.methods.training import map_rows

if TYPE_CHECKING:
    import dask.array as da

#: Of the mesh and of the frontal view that follows from it.
REVISION = 1

_INPUT_SIDE = 192
#: From the network's input to the box: a square of 172 pixels, then a mirrored one of 189.
_FIRST_LOOK = np.array([[0.896, 0, -30.07], [0, 0.896, -11.57]])
_SECOND_LOOK = np.array([[-0.983, 0, 149.38], [0, 0.983, -18.1]])
#: The network's logit that it sees a face. It is lower for nearly dark faces and for profiles.
#: A plain crop needs more, since no eyes vouch for it and its frame may be far from the mean's.
_LEAST_CONFIDENCE, _LEAST_PLAIN_CONFIDENCE = 0.0, 8.0
#: The network only guesses at an outline that the crop cuts off.
_MOST_POINTS_OUTSIDE = 2

_per_thread = threading.local()


@dataclass(frozen=True, repr=False)
class Mesher:
    """The network's weights, which travel to the workers with their tasks."""

    weights: bytes

    def meshes(self, crops: Array) -> Array:
        """float32 (crops, points, 2): x and y in the box, or NaN where they cannot be trusted."""
        return np.stack([self._mesh(crop) for crop in crops])

    def lazy(self, crops: "da.Array") -> "da.Array":
        return map_rows("mesh", self.meshes, np.zeros((1, *MEAN_MESH.shape), np.float32), crops)

    def _mesh(self, crop: Array) -> Array:
        """The network is steadiest on an upright face of its usual size.

        So the first look places a second, at the mirror image, and the two are averaged.
        """
        margin = (len(crop) - FACE_BOX[0]) // 2
        to_crop = np.array([0, 0, margin])
        first, first_confidence = self._look(crop, _FIRST_LOOK + to_crop)
        upright = compose(similarity_transform(MEAN_MESH, first), _SECOND_LOOK)
        second, second_confidence = self._look(crop, upright)
        points = (first + second[MIRRORED_MESH]) / 2
        is_outside = ((points < 0) | (points > np.array(crop.shape[::-1]) - 1)).any(axis=1)
        least = _LEAST_CONFIDENCE if margin else _LEAST_PLAIN_CONFIDENCE
        is_trusted = (
            min(first_confidence, second_confidence) >= least
            and is_outside.sum() <= _MOST_POINTS_OUTSIDE
        )
        return np.where(is_trusted, points - margin, np.nan).astype(np.float32)

    def _look(self, crop: Array, to_crop: Array) -> tuple[Array, float]:
        """The points (points, 2) in the crop, and the confidence."""
        square = warp(crop[None], to_crop, (_INPUT_SIDE, _INPUT_SIDE))
        network = _network(self.weights)
        network.setInput(np.repeat(square[None] / np.float32(255), 3, axis=1))
        points, confidence = network.forward(["conv2d_21", "conv2d_31"])
        # The network counts from a pixel's corner, and the package from its centre.
        in_square = points.reshape(1, -1, 3)[:, MESH_POINTS, :2] - 0.5
        return moved_landmarks(in_square, to_crop[None])[0], confidence.item()


def _network(weights: bytes) -> Any:
    """A network keeps state between calls, so each thread has its own."""
    import cv2

    if not hasattr(_per_thread, "network"):
        cv2.setNumThreads(1)  # Dask owns the parallelism.
        _per_thread.network = cv2.dnn.readNetFromTFLite(np.frombuffer(weights, np.uint8))
    return _per_thread.network
