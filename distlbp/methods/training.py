"""The training faces as a method sees them, and the ways to run its work on the workers.

Large arrays are lazy Dask arrays, or lie in the scratch folder for tasks to read. Anything else
that tasks need goes into their graph once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from distlbp.arrays import Array
from distlbp.degradation import degrade_crop, random_damage
from distlbp.faces import FaceBlock
from distlbp.learning.row_blocks import BLOCK_ROWS, TaskRunner, add_all, row_blocks
from distlbp.runtime.progress import as_stage
from distlbp.runtime.tasks import compute_blocks, map_rows, map_tasks, reduce_tasks, task_name
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.scratch import Scratch

if TYPE_CHECKING:
    import dask.array as da

Result = TypeVar("Result")

#: A degraded copy comes from a photo with at least this many pixels to one of the face box.
_COARSEST_PHOTO = 0.65


class DaskRunner(TaskRunner):
    """Runs the passes of `learning` on the current Dask client, or on threads without one."""

    def map(
        self, name: str, function: Callable[..., Result], items: Sequence[Any], *shared: Any
    ) -> list[Result]:
        return map_tasks(name, function, items, *shared)

    def sum(
        self, name: str, function: Callable[..., Array], items: Sequence[Any], *shared: Any
    ) -> Array:
        return reduce_tasks(name, function, add_all, items, *shared)


ON_DASK = DaskRunner()


@dataclass(frozen=True)
class Training:
    """The training faces, and a place for work that a killed run should not lose.

    Attributes
    ----------
    images : uint8 (faces, height, width), or RGB (faces, height, width, 3) for a method with
        `colour`. Any Dask array is rechunked to blocks of 256 whole images, so that what is learnt
        does not depend on the chunks that it came in.
    landmarks : float64 (faces, 5, 2), as in `FaceBlock`
    subjects : integers (faces,), numbered from 0 in order of first appearance
    seed : fixes every random choice
    scratch : the folder of `store` and `remember`
    mesh : as in `FaceBlock`
    """

    images: "da.Array"
    landmarks: Array
    subjects: Array
    seed: int
    scratch: Scratch
    mesh: Array | None = None

    def __post_init__(self) -> None:
        chunks = (BLOCK_ROWS, *self.images.shape[1:])
        object.__setattr__(self, "images", self.images.rechunk(chunks))

    def map_blocks(self, function: Callable[[FaceBlock], Array]) -> "da.Array":
        """A lazy array with the row that `function` gives for each face."""
        import dask.array as da

        points = [self.landmarks] if self.mesh is None else [self.landmarks, self.mesh]
        blank = np.zeros((1, *self.images.shape[1:]), np.uint8)
        example = _call_on_faces(function, blank, *(each[:1] for each in points))
        chunks = (self.images.chunks[0], -1, -1)
        lazy = [da.from_array(each, chunks, task_name("landmarks")) for each in points]
        return map_rows("faces", partial(_call_on_faces, function), example, self.images, *lazy)

    def map_rows(
        self, function: Callable[[Array], Array], rows: ChunkedArray, chosen: Array | None = None
    ) -> "da.Array":
        """A lazy array with the row that `function` gives for each row that `store` wrote.

        With `chosen`, only the rows at those positions are taken.
        """
        lazy = rows.lazy(task_name("read"))
        if chosen is not None:
            lazy = lazy[chosen]
        return map_rows("rows", function, function(rows[:1]), lazy)

    def compute(self, name: str, lazy: "da.Array") -> Array:
        """Compute lazy rows and bring them to this process. Progress is shown under `name`."""
        return np.concatenate(compute_blocks(name, lazy))

    def store(self, name: str, lazy: "da.Array") -> ChunkedArray:
        """Compute lazy rows once, into files from which any task can read any of them."""
        return self.scratch.spill(name, lazy)

    def remember(self, name: str, learn: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """What `learn` returns, or what it returned to a run that was then interrupted."""
        arrays = self.scratch.load(name)
        if arrays is None:
            with as_stage(name):
                arrays = learn()
                self.scratch.save(name, arrays)
        return arrays

    def take(self, rows: Array) -> "Training":
        """The faces at these positions. Their subjects keep their numbers."""
        return replace(
            self,
            images=self.images[rows],
            landmarks=self.landmarks[rows],
            subjects=self.subjects[rows],
            mesh=None if self.mesh is None else self.mesh[rows],
        )

    def sample(self, most: int) -> "Training":
        """At most this many faces, drawn by the seed, in their order."""
        return self.take(self.sample_rows(most))

    def sample_rows(self, most: int) -> Array:
        """The positions of the faces that `sample` gives."""
        order = np.random.default_rng(self.seed).permutation(len(self.subjects))
        return np.sort(order[:most])

    def degraded(self) -> "Training":
        """A copy of each face with random damage, which follows from the seed and its position."""
        import dask.array as da

        positions = da.arange(len(self.subjects), chunks=BLOCK_ROWS)
        example = np.empty((0, *self.images.shape[1:]), np.uint8)
        images = map_rows("degrade", partial(_degrade, self.seed), example, self.images, positions)
        return replace(self, images=images)


def in_parts(function: Callable[[FaceBlock], Array], faces: FaceBlock) -> Array:
    """`function` of 256 faces at a time, since its working arrays may far exceed its rows."""
    return np.concatenate([function(faces[block]) for block in row_blocks(len(faces))])


def _degrade(seed: int, images: Array, positions: Array) -> Array:
    degraded = np.empty_like(images)
    for row, position in enumerate(positions):
        rng = np.random.default_rng([seed, position])
        photo_scale = rng.uniform(_COARSEST_PHOTO, 1)
        degraded[row] = degrade_crop(images[row], random_damage(rng), rng, photo_scale)
    return degraded


def _call_on_faces(
    function: Callable[[FaceBlock], Array],
    images: Array,
    landmarks: Array,
    mesh: Array | None = None,
) -> Array:
    return function(FaceBlock(images, landmarks, mesh))
