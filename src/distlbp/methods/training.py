"""The training faces as a method sees them, and mapping a function over faces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.runtime.tasks import task_name
from distlbp.stores.scratch import Scratch

#: Training always sees blocks of this many faces, so that no sum depends on a store's chunks.
BLOCK_FACES = 256


def map_faces(
    stage: str, function: Callable[[FaceBlock], Array], images: da.Array, landmarks: Array
) -> da.Array:
    """Apply `function`, which gives one row for each face, to every block of a lazy stack."""
    blank = FaceBlock(np.zeros((1, *images.shape[1:]), np.uint8), landmarks[:1])
    example = function(blank)

    lazy_landmarks = da.from_array(landmarks, (images.chunks[0], -1, -1), task_name("landmarks"))
    # As a node of its own, a large model travels to each worker once.
    shared = delayed(function, name=task_name(f"{stage} inputs"), traverse=False)
    rows: da.Array = da.map_blocks(
        _apply,
        images,
        lazy_landmarks,
        shared,
        drop_axis=(1, 2),
        new_axis=range(1, example.ndim),
        chunks=(images.chunks[0], *example.shape[1:]),
        meta=example[:0],
        name=task_name(stage),
    )
    return rows


def _apply(images: Array, landmarks: Array, function: Any) -> Array:
    """A few faces at a time, since a method's working arrays may be far larger than its rows."""
    parts = [slice(start, start + BLOCK_FACES) for start in range(0, len(images), BLOCK_FACES)]
    return np.concatenate([function(FaceBlock(images[part], landmarks[part])) for part in parts])


@dataclass(frozen=True)
class Training:
    """
    Attributes
    ----------
    images : lazy uint8 (faces, height, width), in blocks of `BLOCK_FACES`
    landmarks : float64 (faces, 5, 2), as in `FaceBlock`
    subjects : integers (faces,), numbered from 0 in order of first appearance
    stage : the name to give to tasks and progress
    """

    images: da.Array
    landmarks: Array
    subjects: Array
    seed: int
    scratch: Scratch
    stage: str

    def map_blocks(self, function: Callable[[FaceBlock], Array]) -> da.Array:
        """A lazy array with the row that `function` gives for each face."""
        return map_faces(self.stage, function, self.images, self.landmarks)

    def sample(self, most: int) -> tuple[da.Array, Array]:
        """The images and landmarks of at most so many faces, drawn by the seed, in their order."""
        order = np.random.default_rng(self.seed).permutation(len(self.subjects))
        rows = np.sort(order[:most])
        return self.images[rows], self.landmarks[rows]
