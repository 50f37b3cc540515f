"""High-dimensional LBP (after Chen, Cao, Wen and Sun 2013) with a joint Bayesian score.

Histograms at several scales around the landmarks make 75,520 numbers a face. PCA of each patch,
then of all patches together, brings them down to a few hundred.
"""

from dataclasses import dataclass, replace
from functools import partial

import dask.array as da
import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.faces import (
    MEAN_LANDMARKS,
    FaceBlock,
    complete_landmarks,
    eye_alignment,
    moved_landmarks,
)
from distlbp.kernels.circular import MOST_RADIUS
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct
from distlbp.learning.joint_bayes import joint_axes, joint_gain, joint_rows, subject_covariances
from distlbp.learning.pca import fit_pca, principal_axes
from distlbp.learning.projection import Projection, row_norms
from distlbp.learning.shares import check_subjects
from distlbp.methods.base import Method
from distlbp.methods.landmark_patches import (
    CELLS,
    VIEW,
    aligned_view,
    patch_centres,
    patch_descriptors,
)
from distlbp.methods.training import BLOCK_FACES, Training, map_faces
from distlbp.runtime.tasks import map_tasks
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.scratch import Scratch

MOST_ROW_LENGTH = 1024
MOST_SCALES = 16
#: The few components of a patch are learnt from a sample of at most this many faces.
_PATCH_SAMPLE = 4096
#: A small training set is repeated until it has this many faces, or this many of each.
_ENOUGH_FACES, _MOST_COPIES = 2000, 8
_PATCH_DIMS = {
    "mean": ("scale", "patch", "patch_input"),
    "weights": ("scale", "patch", "patch_input", "patch_output"),
    "steps": ("scale", "patch", "patch_output"),
}


@dataclass(frozen=True, kw_only=True)
class HighdimLbp(Method):
    """
    Parameters
    ----------
    radii, cell_sides : each scale's LBP radius, and the side of its patches' 4×4 cells, in pixels
    landmarks : use the nose and mouth corners where given; otherwise their mean positions
    mirror : add each patch to its counterpart in the mirror image
    jitter : standard deviation, in pixels, by which landmarks move in the copies that fill up a
        training set of under 2,000 faces; 0 makes no copies
    patch_components : kept of each patch
    components : kept of all patches together; fewer if the training faces span fewer
    ridge : share of its mean variance that is added to the covariance within subjects
    between_scale : factor on the covariance between subjects, which training overestimates
    prior_subjects : imagined subjects who differ alike along every axis. A few real ones span
        only a few of the axes along which new people differ.
    """

    name = "highdim-lbp"
    revision = 1

    radii: tuple[int, ...] = (1, 3, 2, 1, 4, 2, 6, 1)
    cell_sides: tuple[int, ...] = (6, 6, 8, 10, 11, 14, 18, 16)
    landmarks: bool = True
    mirror: bool = True
    jitter: float = 4.0
    patch_components: int = 64
    components: int = 900
    ridge: float = 0.15
    between_scale: float = 0.4
    prior_subjects: int = 8

    def __post_init__(self) -> None:
        self.require_range("radii", 1, MOST_RADIUS)
        self.require("radii", len(self.radii) <= MOST_SCALES, f"at most {MOST_SCALES} numbers")
        self.require_range("cell_sides", 2, min(VIEW) // CELLS)
        paired = len(self.cell_sides) == len(self.radii)
        self.require("cell_sides", paired, f"one number for each of the {len(self.radii)} radii")
        self.require_range("jitter", 0, 16)
        self.require_range("patch_components", 2, 256)
        self.require_range("components", 2, MOST_ROW_LENGTH - OFFSET_COLUMNS)
        self.require_range("ridge", 0.001, 100)
        self.require_range("between_scale", 0.01, 100)
        self.require_range("prior_subjects", 0, 1000)

    def fit(self, training: Training) -> xr.Dataset:
        check_subjects(training.subjects, self.name, "use lbp-chi2, which needs no training")
        training = self._with_copies(training)
        stage, scratch = training.stage, training.scratch
        patches = self._fit_patches(training)
        describing = replace(training, stage=f"{stage} describe")
        lazy_rows = describing.map_blocks(partial(self._describe, patches))
        rows = scratch.spill(describing.stage, "descriptors", lazy_rows)
        pca = fit_pca(f"{stage} PCA", rows, self.components, seed=training.seed, scratch=scratch)
        covariances = subject_covariances(f"{stage} subjects", rows, training.subjects, pca)
        axes, variances = joint_axes(covariances, self.ridge)
        prior = variances.mean() * self.prior_subjects / (training.subjects.max() + 1)
        variances = self.between_scale * (variances + prior)
        joint = Projection.from_matrix(pca.mean + pca.axes @ covariances.mean, pca.axes @ axes)
        return patches.merge(joint.to_dataset("joint")).assign(
            between_variance=("joint_output", variances)
        )

    def encode(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        described = self._describe(learnt, FaceBlock(faces.images, self._complete(faces.landmarks)))
        coordinates = Projection.from_dataset(learnt, "joint")(described)
        return joint_rows(coordinates, learnt["between_variance"].to_numpy())

    def comparator(self, learnt: xr.Dataset) -> InnerProduct:
        return InnerProduct(joint_gain(learnt["between_variance"].to_numpy()))

    def _complete(self, given: Array) -> Array:
        if self.landmarks:
            return complete_landmarks(given)
        return moved_landmarks(MEAN_LANDMARKS, eye_alignment(given))

    def _with_copies(self, training: Training) -> Training:
        """Complete the landmarks, and add any jittered copies.

        A few hundred faces span too little of the descriptors' space to tell new people apart.
        """
        count = len(training.subjects)
        copies = min(-(-_ENOUGH_FACES // count), _MOST_COPIES) if self.jitter else 1
        landmarks = np.tile(self._complete(training.landmarks), (copies, 1, 1))
        rng = np.random.default_rng(training.seed)
        landmarks[count:] += rng.normal(0, self.jitter, landmarks[count:].shape)
        return replace(
            training,
            images=da.concatenate([training.images] * copies).rechunk({0: BLOCK_FACES}),
            landmarks=landmarks,
            subjects=np.tile(training.subjects, copies),
        )

    def _describe(self, learnt: xr.Dataset, faces: FaceBlock) -> Array:
        """The components of every patch, each patch at unit length, as float32."""
        views, centres = aligned_view(faces, self.preprocess), patch_centres(faces.landmarks)
        arrays = [learnt[f"patch_{part}"].to_numpy() for part in _PATCH_DIMS]
        described = np.empty((len(faces), *arrays[-1].shape), np.float32)
        for scale, (radius, side) in enumerate(zip(self.radii, self.cell_sides, strict=True)):
            descriptors = patch_descriptors(views, centres, radius, side, self.mirror)
            for patch, rows in enumerate(descriptors):
                reduced = Projection(*(array[scale, patch] for array in arrays))(rows)
                norms = row_norms(reduced)[:, None]
                described[:, scale, patch] = reduced / np.where(norms > 0, norms, 1)
        return described.reshape(len(faces), -1)

    def _fit_patches(self, training: Training) -> xr.Dataset:
        images, landmarks = training.sample(_PATCH_SAMPLE)
        stage = f"{training.stage} align"
        align = partial(aligned_view, preprocess=self.preprocess)
        lazy_views = map_faces(stage, align, images.rechunk({0: BLOCK_FACES}), landmarks)
        scales = map_tasks(
            f"{training.stage} patches",
            self._fit_scale,
            range(len(self.radii)),
            training.scratch.spill(stage, "views", lazy_views),
            patch_centres(landmarks),
            training.scratch,
        )
        return xr.Dataset(
            {
                f"patch_{part}": (dims, np.stack([scale[part] for scale in scales]))
                for part, dims in _PATCH_DIMS.items()
            }
        )

    def _fit_scale(
        self, scale: int, views: ChunkedArray, centres: Array, scratch: Scratch
    ) -> dict[str, Array]:
        """The projections of one scale's patches, stacked. The sample's rows take 150 MB."""
        if saved := scratch.load(f"scale-{scale}"):
            return saved
        blocks = []
        for index in np.ndindex(views.layout.grid):
            at = centres[:, views.layout.region(index)[0]]
            radius, side = self.radii[scale], self.cell_sides[scale]
            blocks.append(list(patch_descriptors(views.read(index), at, radius, side, self.mirror)))
        projections = [self._fit_patch(np.concatenate(rows)) for rows in zip(*blocks, strict=True)]
        stacked = {
            part: np.stack([getattr(projection, part) for projection in projections])
            for part in _PATCH_DIMS
        }
        scratch.save(f"scale-{scale}", stacked)
        return stacked

    def _fit_patch(self, rows: Array) -> Projection:
        """Zero columns stand in for any components that the rows lack."""
        mean = rows.mean(axis=0, dtype=np.float64)
        found = principal_axes(rows - mean.astype(np.float32), self.patch_components)
        return Projection.from_matrix(
            mean, np.pad(found, [(0, 0), (0, self.patch_components - found.shape[1])])
        )
