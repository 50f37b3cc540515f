"""High-dimensional LBP (after Chen, Cao, Wen and Sun 2013): patches that follow the landmarks.

Histograms at several scales make 166,144 numbers a face, and PCA of each patch a few thousand.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from pydantic import Field

from distlbp.arrays import Array
from distlbp.codes import Code, Lbp
from distlbp.errors import DistlbpError
from distlbp.faces import (
    MEAN_LANDMARKS,
    MIRRORED_LANDMARKS,
    FaceBlock,
    complete_landmarks,
    eye_alignment,
    moved_landmarks,
)
from distlbp.frontal import half_weights
from distlbp.kernels.histograms import patch_histograms
from distlbp.kernels.warp import similarity_transform
from distlbp.learning.pca import principal_axes
from distlbp.learning.projection import (
    Projection,
    row_norms,
    stack_projections,
    unstack_projections,
)
from distlbp.learning.row_blocks import ReadableRows, row_blocks
from distlbp.methods.base import CodeMethod, Scales, Scoring
from distlbp.methods.scorings import JointBayes
from distlbp.methods.training import Training
from distlbp.runtime.tasks import map_tasks

#: The height and width of the image that is coded, and the x and y of its middle in the face box.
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
    "outer brow": (1, 0, 0, 0, 0, -20, -10),
    "inner brow": (1, 0, 0, 0, 0, 14, -15),
    "outer eye": (1, 0, 0, 0, 0, -11, 2),
    "inner eye": (1, 0, 0, 0, 0, 12, 3),
    "nose ridge": (0.25, 0.25, 0.5, 0, 0, 0, 0),
    "cheekbone": (0.75, 0, 0, 0.25, 0, -17, 0),
    "upper lip": (0, 0, 0.3, 0.35, 0.35, 0, 0),
    "jaw": (0, 0, 0, 1, 0, -2, 14),
    "hairline": (0.5, 0.5, 0, 0, 0, 0, -52),
    "temple": (1, 0, 0, 0, 0, -16, -38),
    "ear": (0.75, 0, 0, 0.25, 0, -36, 0),
    "jawline": (0, 0, 0, 1, 0, -28, -4),
}
#: A patch has this many cells down and across, each with its own histogram.
CELLS = 4
_KEPT_CODES = 63
#: The few components of a patch are learnt from a sample of at most this many faces.
PATCH_SAMPLE = 4096
#: A small training set is repeated until it has this many faces, or this many of each.
_ENOUGH_FACES = 2000
_MOST_COPIES = 8
_PATCH_DIMS = {
    "mean": ("scale", "patch", "patch_input"),
    "weights": ("scale", "patch", "patch_input", "patch_output"),
    "steps": ("scale", "patch", "patch_output"),
}
CellSide = Annotated[int, Field(ge=2, le=min(VIEW) // CELLS)]


class HighdimLbp(CodeMethod):
    """Chen et al. (2013): LBP histograms of patches around the landmarks, reduced by PCA.

    A row holds float32 (scales, patches, patch components).
    """

    name = "highdim-lbp"
    revision = 2
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {1: {"patches": 10}}
    unfit_scorings = ("stumps", "chi-square")

    code: Code = Lbp()
    scoring: Scoring = JointBayes()
    radii: Scales = (1, 3, 2, 1, 4, 2, 6, 1)
    cell_sides: tuple[CellSide, ...] = (6, 6, 8, 10, 11, 14, 18, 16)
    landmarks: bool = True
    mirror: bool = True
    jitter: Annotated[float, Field(ge=0, le=16)] = 2.0
    patches: Annotated[int, Field(ge=1, le=len(PATCHES))] = len(PATCHES)
    patch_components: Annotated[int, Field(ge=2, le=256)] = 32

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        paired = len(self.cell_sides) == len(self.radii)
        self.require("cell_sides", paired, f"one number for each of the {len(self.radii)} radii")

    @property
    def code_scales(self) -> tuple[int, ...]:
        return self.radii

    @property
    def view_size(self) -> tuple[int, int]:
        return VIEW

    def training_size(self, faces: int) -> int:
        if not self.jitter:
            return faces
        return faces * min(math.ceil(_ENOUGH_FACES / faces), _MOST_COPIES)

    def training_set(self, training: Training) -> Training:
        """Complete the landmarks, and add any jittered copies.

        A few hundred faces span too little of the descriptors' space to tell new people apart.
        """
        count = len(training.subjects)
        copies = self.training_size(count) // count
        repeated = training.take(np.tile(np.arange(count), copies))
        landmarks = self._complete(repeated.landmarks)
        rng = np.random.default_rng(training.seed)
        landmarks[count:] += rng.normal(0, self.jitter, landmarks[count:].shape)
        return replace(repeated, landmarks=landmarks)

    def learn(self, training: Training) -> xr.Dataset:
        sample = training.sample(PATCH_SAMPLE)
        labels = self.learn_labels(sample, self.view, _KEPT_CODES)

        def fit_patches() -> dict[str, Array]:
            views = sample.store("align", sample.map_blocks(self.view))
            # Otherwise jitter alone would tell them apart, where a patch reaches beyond the view.
            if all((views[block] == views[:1]).all() for block in row_blocks(len(views))):
                raise DistlbpError("Nothing can be learnt: all training images look the same.")
            centres = _patch_centres(sample.landmarks)
            tables = self.label_tables(labels)
            scales = range(len(self.radii))
            fitted = map_tasks("", self._fit_scale, scales, views, centres, sample.mesh, tables)
            return stack_projections(fitted)

        arrays = training.remember("patches", fit_patches)
        return labels.assign(
            {f"patch_{part}": (dims, arrays[part]) for part, dims in _PATCH_DIMS.items()}
        )

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        return super().encode(learnt, replace(faces, landmarks=self._complete(faces.landmarks)))

    def extract(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """The components of every patch, each patch at unit length, as float32."""
        views = self.view(faces)
        centres = _patch_centres(faces.landmarks)
        arrays = [learnt[f"patch_{part}"].to_numpy() for part in _PATCH_DIMS]
        projections = unstack_projections(*arrays)
        described = np.empty((len(faces), *learnt["patch_steps"].shape), np.float32)
        codes = {radius: self._codes(views, radius) for radius in set(self.radii)}
        for scale, table in enumerate(self.label_tables(learnt)):
            patches = self._patches(codes[self.radii[scale]], centres, faces.mesh, scale, table)
            for patch, rows in enumerate(patches):
                reduced = projections[scale][patch](rows)
                norms = row_norms(reduced)[:, None]
                described[:, scale, patch] = reduced / np.where(norms > 0, norms, 1)
        return described.reshape(len(faces), -1)

    def row_length(self, learnt: xr.Dataset) -> int:
        return learnt["patch_steps"].size

    def view(self, faces: FaceBlock) -> Array:
        """uint8 (faces, *VIEW), with complete landmarks as near as they come to their means.

        The eyes alone would enlarge a face that is turned aside.
        """
        in_view = MEAN_LANDMARKS - _VIEW_CENTRE + (np.array(VIEW[::-1]) - 1) / 2
        return faces.warped(similarity_transform(in_view, faces.landmarks), VIEW, self.preprocess)

    def _complete(self, given: Array) -> Array:
        """All five landmarks: the given ones, or without `landmarks` those that the eyes imply."""
        if self.landmarks:
            return complete_landmarks(given)
        return moved_landmarks(MEAN_LANDMARKS, eye_alignment(given))

    def _codes(self, views: Array, radius: int) -> list[Array]:
        """The codes of the views, and of their mirror images."""
        return [self.code(side, radius) for side in (views, views[:, :, ::-1])]

    def _patches(
        self, codes: list[Array], centres: Array, mesh: Array | None, scale: int, table: Array
    ) -> Iterator[Array]:
        """Each patch's root histograms, as float32 (faces, cells² × bins).

        With `mirror` a patch is added to its counterpart in the mirror image, and a mesh gives the
        half that faces the camera more weight. Otherwise they come one after the other.
        """

        def root_histograms(side: int, patch: int) -> Array:
            centre = centres[side][:, [patch]]
            counts = patch_histograms(codes[side], centre, CELLS, self.cell_sides[scale], table)
            roots: Array = np.sqrt(counts.reshape(len(counts), -1), dtype=np.float32)
            return roots

        weights = half_weights(mesh)[..., None] if self.mirror and mesh is not None else None
        for patch in range(self.patches):
            left = root_histograms(side=0, patch=patch)
            right = root_histograms(side=1, patch=patch)
            if weights is not None:
                left *= weights[0]
                right *= weights[1]
            if self.mirror:
                yield left + right
            else:
                yield left
                yield right

    def _fit_scale(
        self,
        scale: int,
        views: ReadableRows,
        centres: Array,
        mesh: Array | None,
        tables: list[Array],
    ) -> list[Projection]:
        """The projections of one scale's patches. The sample's rows take 340 MB."""
        blocks = []
        for block in row_blocks(len(views)):
            codes = self._codes(views[block], self.radii[scale])
            points = None if mesh is None else mesh[block]
            patches = self._patches(codes, centres[:, block], points, scale, tables[scale])
            blocks.append(list(patches))
        return [self._fit_patch(np.concatenate(rows)) for rows in zip(*blocks, strict=True)]

    def _fit_patch(self, rows: Array) -> Projection:
        """The PCA of one patch. Zero columns stand in for any components that the rows lack."""
        mean = rows.mean(axis=0, dtype=np.float64)
        found = principal_axes(rows - mean.astype(np.float32), self.patch_components)
        missing = self.patch_components - found.shape[1]
        return Projection.from_matrix(mean, np.pad(found, [(0, 0), (0, missing)]))


def _patch_centres(landmarks: Array) -> Array:
    """(2, faces, patches, 2): x and y from the middle of the view, then of its mirror image."""
    to_mean = similarity_transform(landmarks, MEAN_LANDMARKS)
    moved = moved_landmarks(landmarks, to_mean) - _VIEW_CENTRE
    sides = np.stack([moved, moved[:, MIRRORED_LANDMARKS] * [-1, 1]])
    table = np.array(list(PATCHES.values()))
    # No matrix product, whose rounding would depend on the batch.
    centres: Array = table[:, 5:] + sum(table[:, [k]] * sides[:, :, [k]] for k in range(5))
    return centres
