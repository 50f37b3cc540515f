"""The training faces as a method sees them, and mapping a function over faces."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.learning.shares import BLOCK_ROWS, row_blocks
from distlbp.runtime.progress import as_stage
from distlbp.runtime.tasks import compute_blocks, task_name
from distlbp.stores.checked import checksum, damaged
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.scratch import Scratch

if TYPE_CHECKING:
    import dask.array as da

#: Landmarks and meshes beyond this size reach the tasks through files of about this size.
_GRAPH_BYTES = 2**19


def map_rows(
    stage: str, function: Callable[..., Array], example: Array, *arrays: "da.Array"
) -> "da.Array":
    """Apply `function`, which gives rows like those of `example`, to the arrays' blocks of rows."""
    import dask.array as da
    from dask.delayed import delayed

    # As a node of its own, a large model travels to each worker once.
    shared = delayed(function, name=task_name(f"{stage} inputs"), traverse=False)
    rows: da.Array = da.map_blocks(
        operator.call,
        shared,
        *arrays,
        drop_axis=range(1, arrays[0].ndim),
        new_axis=range(1, example.ndim),
        chunks=(arrays[0].chunks[0], *example.shape[1:]),
        meta=example[:0],
        name=task_name(stage),
    )
    return rows


def in_parts(function: Callable[[FaceBlock], Array], faces: FaceBlock) -> Array:
    """A few faces at a time, since a method's working arrays may be far larger than its rows."""
    return np.concatenate([function(faces[part]) for part in row_blocks(len(faces))])


def _apply(function: Callable[[FaceBlock], Array], *arrays: Array) -> Array:
    return in_parts(function, FaceBlock(*arrays))


class _SavedRows:
    """Rows that this process saves, for tasks to read by slices."""

    def __init__(self, scratch: Scratch, rows: Array) -> None:
        self.shape, self.dtype, self.ndim = rows.shape, rows.dtype, rows.ndim
        self._scratch, self._name = scratch, f"points-{checksum(np.ascontiguousarray(rows)):08x}"
        self._step = BLOCK_ROWS * -(-_GRAPH_BYTES // rows[:BLOCK_ROWS].nbytes)
        for part in row_blocks(len(rows), self._step):
            scratch.save(f"{self._name}-{part.start}", {"rows": rows[part]})

    def __getitem__(self, index: tuple[Any, ...]) -> Array:
        start, stop, _ = index[0].indices(self.shape[0])
        first, parts = start - start % self._step, []
        for name in (f"{self._name}-{at}" for at in range(first, stop, self._step)):
            if (saved := self._scratch.load(name)) is None:
                raise damaged(self._scratch.location / name, "is missing or damaged")
            parts.append(saved["rows"])
        return np.concatenate(parts)[start - first : stop - first, *index[1:]]


@dataclass(frozen=True)
class Training:
    """The training faces, and a place for work that a killed run should not lose.

    Attributes
    ----------
    images : lazy uint8 (faces, height, width), in blocks of `BLOCK_ROWS` whatever their store's
    landmarks : float64 (faces, 5, 2), as in `FaceBlock`
    subjects : integers (faces,), numbered from 0 in order of first appearance
    mesh : as in `FaceBlock`
    """

    images: "da.Array"
    landmarks: Array
    subjects: Array
    seed: int
    scratch: Scratch
    mesh: Array | None = None

    def map_blocks(self, function: Callable[[FaceBlock], Array]) -> "da.Array":
        """A lazy array with the row that `function` gives for each face."""
        points = [self.landmarks] if self.mesh is None else [self.landmarks, self.mesh]
        blank = np.zeros((1, *self.images.shape[1:]), np.uint8)
        example = function(FaceBlock(blank, *(each[:1] for each in points)))
        lazy = map(self._lazy_points, points)
        return map_rows("faces", partial(_apply, function), example, self.images, *lazy)

    def map_rows(self, function: Callable[[Array], Array], rows: ChunkedArray) -> "da.Array":
        """The same for rows that were stored."""
        lazy = rows.lazy(task_name("read"))
        return map_rows("rows", function, function(rows[:1]), lazy)

    def compute(self, name: str, lazy: "da.Array") -> Array:
        """Bring lazy rows to this process."""
        return np.concatenate(compute_blocks(name, lazy))

    def store(self, name: str, lazy: "da.Array") -> ChunkedArray:
        """Compute lazy rows once, into a file from which any task can read any of them."""
        return self.scratch.spill(name, lazy)

    def remember(self, name: str, learn: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """What `learn` returns, or returned to a run that was then interrupted."""
        if (arrays := self.scratch.load(name)) is None:
            with as_stage(name):
                self.scratch.save(name, arrays := learn())
        return arrays

    def _lazy_points(self, points: Array) -> "da.Array":
        import dask.array as da

        source = _SavedRows(self.scratch, points) if points.nbytes > _GRAPH_BYTES else points
        chunks, name = (self.images.chunks[0], -1, -1), task_name("landmarks")
        lazy: da.Array = da.from_array(source, chunks, name, meta=points[:0])
        return lazy

    def take(self, rows: Array) -> "Training":
        images = self.images[rows].rechunk({0: BLOCK_ROWS})
        landmarks, subjects = self.landmarks[rows], self.subjects[rows]
        mesh = None if self.mesh is None else self.mesh[rows]
        return replace(self, images=images, landmarks=landmarks, subjects=subjects, mesh=mesh)

    def sample(self, most: int) -> "Training":
        """At most so many faces, drawn by the seed, in their order."""
        order = np.random.default_rng(self.seed).permutation(len(self.subjects))
        return self.take(np.sort(order[:most]))
