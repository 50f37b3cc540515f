"""Moving a detector's rough landmarks to the same spots on every face, learnt without labels.

The detector's points are right on average. So a linear map that predicts a random displacement of
a point from the gradients around it also leads a misplaced point to where most faces have it.
Each round learns such maps by ridge regression, around the points that the round before gave.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import LANDMARKS, MEAN_LANDMARKS, FaceBlock, complete_landmarks
from distlbp.kernels.filters import gradient_histograms
from distlbp.kernels.warp import compose, similarity_transform
from distlbp.learning.projection import Projection, stack_projections, unstack_projections

REVISION = 1
#: Maps learnt from ten faces do harm on new ones, and beyond a few hundred they gain little.
LEAST_FACES = 32
MOST_FACES = 1024

_ROUNDS = 4
#: Each round learns from this many faces with displaced landmarks.
_EXAMPLES = 12_000
#: The standard deviation of a displacement, in pixels of the face box.
_DISPLACEMENT = 3.0
_RIDGE = 0.05
#: A patch covers 48 pixels of the box with 4×4 cells of 5×5 samples.
_CELLS = 4
_CELL_SIDE = 5
_SPACING = 2.4
_PATCH_SIDE = _CELLS * _CELL_SIDE + 2
#: Added to the sum that normalises a patch's gradients, so that a blank patch stays near zero.
_GRADIENT_FLOOR = 60_000
_DIMS = {
    "mean": ("refiner_round", "refiner_landmark", "refiner_input"),
    "weights": ("refiner_round", "refiner_landmark", "refiner_input", "refiner_axis"),
    "steps": ("refiner_round", "refiner_landmark", "refiner_axis"),
}


@dataclass(frozen=True)
class Refiner:
    """For each round and landmark, the map from a patch's gradients to a move."""

    rounds: list[list[Projection]]

    @classmethod
    def fit(cls, faces: FaceBlock, seed: int) -> "Refiner":
        """Learn from faces and their mirror images, whose landmarks are all known."""
        rng = np.random.default_rng(seed)
        sides = [faces, faces.mirrored()]
        copies = -(-_EXAMPLES // (2 * len(faces)))
        rounds = []
        for _ in range(_ROUNDS):
            examples = [_displaced_example(side, rng) for side in sides * copies]
            gradients = np.hstack([each for each, _ in examples])
            moves = np.hstack([each for _, each in examples])
            maps = [_ridge_regression(gradients[k], moves[k]) for k in range(len(LANDMARKS))]
            rounds.append(maps)
            sides = [_moved(side, maps) for side in sides]
        return cls(rounds)

    @classmethod
    def from_dataset(cls, learnt: xr.Dataset) -> "Refiner | None":
        """The refiner of a model, if it has one."""
        if "refiner_mean" not in learnt:
            return None
        return cls(unstack_projections(*(learnt[f"refiner_{part}"].to_numpy() for part in _DIMS)))

    def to_dataset(self) -> xr.Dataset:
        """Variables for a model, whose names all start with ``refiner_``."""
        arrays = stack_projections(self.rounds)
        return xr.Dataset({f"refiner_{part}": (dims, arrays[part]) for part, dims in _DIMS.items()})

    def landmarks(self, faces: FaceBlock) -> Array:
        """Refined landmarks in the box, float64 (faces, 5, 2). Unknown ones start at the mean."""
        faces = FaceBlock(faces.images, complete_landmarks(faces.landmarks))
        for maps in self.rounds:
            faces = _moved(faces, maps)
        return faces.landmarks


def _moved(faces: FaceBlock, maps: list[Projection]) -> FaceBlock:
    """The faces with each landmark moved by its map."""
    gradients, rotation = _gradients(faces)
    moves = np.stack([each(rows) for each, rows in zip(maps, gradients, strict=True)], axis=1)
    return FaceBlock(faces.images, faces.landmarks + _rotated(moves, rotation))


def _displaced_example(faces: FaceBlock, rng: np.random.Generator) -> tuple[Array, Array]:
    """Gradients around displaced landmarks, and the moves back (5, faces, 2) in patches' axes."""
    displacement = rng.normal(0, _DISPLACEMENT, faces.landmarks.shape)
    gradients, rotation = _gradients(FaceBlock(faces.images, faces.landmarks + displacement))
    return gradients, _rotated(-displacement, np.linalg.inv(rotation)).swapaxes(0, 1)


def _gradients(faces: FaceBlock) -> tuple[Array, Array]:
    """float32 (5, faces, inputs), and the rotation and scale (faces, 2, 2) of the patches."""
    to_box = similarity_transform(MEAN_LANDMARKS, faces.landmarks)
    corner = -_SPACING * (_PATCH_SIDE - 1) / 2
    to_upright = np.array([[_SPACING, 0, corner], [0, _SPACING, corner]])
    described = []
    for landmark in range(len(LANDMARKS)):
        to_box[:, :, 2] = faces.landmarks[:, landmark]
        patches = faces.warped(compose(to_box, to_upright), (_PATCH_SIDE, _PATCH_SIDE), "none")
        sums = gradient_histograms(patches, _CELL_SIDE).reshape(len(faces), -1)
        described.append(np.sqrt(sums / (sums.sum(axis=1, keepdims=True) + _GRADIENT_FLOOR)))
    return np.array(described, np.float32), to_box[:, :, :2]


def _rotated(moves: Array, rotation: Array) -> Array:
    """Apply (faces, 2, 2) without a matrix product, whose rounding would depend on the batch."""
    each = rotation[:, None]
    rotated: Array = moves[..., :1] * each[..., 0] + moves[..., 1:] * each[..., 1]
    return rotated


def _ridge_regression(rows: Array, targets: Array) -> Projection:
    """The map (XᵀX + rI)⁻¹ XᵀY from centred rows X to targets Y."""
    mean = rows.mean(axis=0, dtype=np.float64)
    centred = rows - mean
    scatter = centred.T @ centred
    # The constant keeps a set of blank faces solvable.
    scatter += (_RIDGE * scatter.diagonal().mean() + 1e-9) * np.eye(len(scatter))
    return Projection.from_matrix(mean, np.linalg.solve(scatter, centred.T @ targets))
