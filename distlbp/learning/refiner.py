"""Moving a detector's rough landmarks to the same spots on every face, learnt without labels.

The detector's points are right on average. So a linear map that tells, from the gradients around
a shaken point, how far it was shaken, also leads a misplaced point to where most faces have it.
Each round learns such maps around the points that the round before gave.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import LANDMARKS, MEAN_LANDMARKS, FaceBlock, complete_landmarks
from distlbp.kernels.gradients import gradient_histograms
from distlbp.kernels.warp import compose, similarity_transform
from distlbp.learning.projection import Projection

REVISION = 1
#: Maps learnt from ten faces do harm on new ones, and beyond a few hundred they gain little.
LEAST_FACES, MOST_FACES = 32, 1024

_ROUNDS = 4
#: Each round learns from this many shaken faces, with this deviation in pixels of the box.
_EXAMPLES, _SHAKE = 12_000, 3.0
_RIDGE = 0.05
#: A patch covers 48 pixels of the box with 4×4 cells of 5×5 samples.
_CELLS, _CELL_SIDE, _SPACING = 4, 5, 2.4
_PATCH_SIDE = _CELLS * _CELL_SIDE + 2
#: Added to a patch's gradients before they are normalised, so that a blank one stays near zero.
_FAINT = 60_000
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
        sides, rounds = [faces, faces.mirrored()], []
        copies = -(-_EXAMPLES // (2 * len(faces)))
        for _ in range(_ROUNDS):
            examples = [_shaken_example(side, rng) for side in sides * copies]
            gradients, moves = map(np.hstack, zip(*examples, strict=True))
            rounds.append(list(map(_ridge_regression, gradients, moves)))
            sides = [_moved(side, rounds[-1]) for side in sides]
        return cls(rounds)

    @classmethod
    def from_dataset(cls, learnt: xr.Dataset) -> "Refiner | None":
        """The refiner of a model, if it has one."""
        if "refiner_mean" not in learnt:
            return None
        arrays = (learnt[f"refiner_{part}"].to_numpy() for part in _DIMS)
        return cls([list(map(Projection, *each)) for each in zip(*arrays, strict=True)])

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset(
            {
                f"refiner_{part}": (dims, [[getattr(m, part) for m in ms] for ms in self.rounds])
                for part, dims in _DIMS.items()
            }
        )

    def landmarks(self, faces: FaceBlock) -> Array:
        """Refined landmarks in the box, float64 (faces, 5, 2). Unknown ones start at the mean."""
        faces = FaceBlock(faces.images, complete_landmarks(faces.landmarks))
        for maps in self.rounds:
            faces = _moved(faces, maps)
        return faces.landmarks


def _moved(faces: FaceBlock, maps: list[Projection]) -> FaceBlock:
    gradients, turn = _gradients(faces)
    moves = np.stack([each(rows) for each, rows in zip(maps, gradients, strict=True)], axis=1)
    return FaceBlock(faces.images, faces.landmarks + _turned(moves, turn))


def _shaken_example(faces: FaceBlock, rng: np.random.Generator) -> tuple[Array, Array]:
    """Gradients around shaken landmarks, and the moves back (5, faces, 2) as patches see them."""
    shake = rng.normal(0, _SHAKE, faces.landmarks.shape)
    gradients, turn = _gradients(FaceBlock(faces.images, faces.landmarks + shake))
    return gradients, _turned(-shake, np.linalg.inv(turn)).swapaxes(0, 1)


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
        described.append(np.sqrt(sums / (sums.sum(axis=1, keepdims=True) + _FAINT)))
    return np.array(described, np.float32), to_box[:, :, :2]


def _turned(moves: Array, turn: Array) -> Array:
    """No matrix product, whose rounding would depend on the batch."""
    turned: Array = moves[..., :1] * turn[:, None, :, 0] + moves[..., 1:] * turn[:, None, :, 1]
    return turned


def _ridge_regression(rows: Array, targets: Array) -> Projection:
    mean = rows.mean(axis=0, dtype=np.float64)
    centred = rows - mean
    scatter = centred.T @ centred
    # The constant keeps a set of blank faces solvable.
    scatter += (_RIDGE * scatter.diagonal().mean() + 1e-9) * np.eye(len(scatter))
    return Projection.from_matrix(mean, np.linalg.solve(scatter, centred.T @ targets))
