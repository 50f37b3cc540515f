"""The training faces as a method sees them, and the ways to run its work on the workers.

Large arrays are lazy Dask arrays, or lie in the scratch folder for tasks to read. Anything else
that tasks need goes into their graph once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from distlbp.arrays import Array
from distlbp.degradation import Damage, degrade_crop, random_damage
from distlbp.faces import FaceBlock
from distlbp.frontal import frontal_landmarks, frontalized, has_mesh
from distlbp.learning.row_blocks import BLOCK_ROWS, TaskRunner, add_all, row_blocks
from distlbp.runtime.progress import as_stage
from distlbp.runtime.tasks import compute_blocks, map_rows, map_tasks, reduce_tasks, task_name
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.scratch import Scratch

if TYPE_CHECKING:
    import dask.array as da

Result = TypeVar("Result")
#: Gives the lazy meshes of lazy crops.
PlaceMeshes: TypeAlias = Callable[["da.Array"], "da.Array"]

#: A degraded copy comes from a photo with at least this many pixels to one of the face box.
_COARSEST_PHOTO = 0.65
#: From these levels of damage on, the mesh's errors cost enough accuracy to be worth its time.
_REMESHED_FROM = {"blur": 2.5, "small": 5.5}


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
    unwarped, place_meshes : the faces before they were frontalised, and what meshed them. Only
        `degraded` needs these.
    """

    images: "da.Array"
    landmarks: Array
    subjects: Array
    seed: int
    scratch: Scratch
    mesh: Array | None = None
    unwarped: "Training | None" = None
    place_meshes: PlaceMeshes | None = None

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
            unwarped=None if self.unwarped is None else self.unwarped.take(rows),
        )

    def sample(self, most: int) -> "Training":
        """At most this many faces, drawn by the seed, in their order."""
        return self.take(self.sample_rows(most))

    def sample_rows(self, most: int) -> Array:
        """The positions of the faces that `sample` gives."""
        order = np.random.default_rng(self.seed).permutation(len(self.subjects))
        return np.sort(order[:most])

    def frontalized(self, mesh: Array, place_meshes: PlaceMeshes | None = None) -> "Training":
        """The faces, warped until these meshes lie on the mean one."""
        unwarped = replace(self, mesh=mesh)
        return replace(
            unwarped,
            images=unwarped.map_blocks(_frontal_images),
            landmarks=frontal_landmarks(self.landmarks, mesh),
            unwarped=unwarped if place_meshes else None,
            place_meshes=place_meshes,
        )

    def degraded(self) -> "Training":
        """A copy of each face with random damage, which follows from the seed and its position.

        With `place_meshes`, a face is damaged before it is frontalised, and meshed again if it
        lost much detail. So the copies show the errors that the mesh makes on poor photos.
        """
        positions = np.arange(len(self.subjects))
        if self.unwarped is None:
            return self._damaged(positions)
        assert self.mesh is not None
        assert self.place_meshes is not None
        loses_detail = np.array([_loses_detail(self.seed, row) for row in positions.tolist()])
        remeshed = np.flatnonzero(loses_detail & has_mesh(self.mesh))
        mesh = self.mesh.copy()
        if len(remeshed):
            crops = self.unwarped.take(remeshed)._damaged(remeshed).images
            mesh[remeshed] = self.store("mesh copies", self.place_meshes(crops))[:]
        copies = self.unwarped._damaged(positions).frontalized(mesh)
        # A method may have moved the landmarks. A copy shares that, unless it lost its mesh.
        is_lost = has_mesh(self.mesh) & ~has_mesh(mesh)
        landmarks = np.where(is_lost[:, None, None], copies.landmarks, self.landmarks)
        return replace(copies, landmarks=landmarks)

    def _damaged(self, positions: Array) -> "Training":
        """Each face with the damage that its entry of `positions` draws."""
        import dask.array as da

        lazy = da.from_array(positions, BLOCK_ROWS, task_name("positions"))
        example = np.empty((0, *self.images.shape[1:]), np.uint8)
        images = map_rows("degrade", partial(_degrade, self.seed), example, self.images, lazy)
        return replace(self, images=images)


def in_parts(function: Callable[[FaceBlock], Array], faces: FaceBlock) -> Array:
    """`function` of 256 faces at a time, since its working arrays may far exceed its rows."""
    return np.concatenate([function(faces[block]) for block in row_blocks(len(faces))])


def _degrade(seed: int, images: Array, positions: Array) -> Array:
    degraded = np.empty_like(images)
    for row, position in enumerate(positions):
        rng = np.random.default_rng([seed, position])
        photo_scale, damage = _draw_photo(rng)
        degraded[row] = degrade_crop(images[row], damage, rng, photo_scale)
    return degraded


def _draw_photo(rng: np.random.Generator) -> tuple[float, Damage]:
    """The scale and the damage of the photo that a degraded copy comes from."""
    photo_scale = rng.uniform(_COARSEST_PHOTO, 1)
    return photo_scale, random_damage(rng)


def _loses_detail(seed: int, position: int) -> bool:
    _, damage = _draw_photo(np.random.default_rng([seed, position]))
    return any(damage.get(kind, 0) >= level for kind, level in _REMESHED_FROM.items())


def _frontal_images(faces: FaceBlock) -> Array:
    return frontalized(faces).images


def _call_on_faces(
    function: Callable[[FaceBlock], Array],
    images: Array,
    landmarks: Array,
    mesh: Array | None = None,
) -> Array:
    return function(FaceBlock(images, landmarks, mesh))
