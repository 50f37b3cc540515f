"""The scorings that suit any method's rows."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import xarray as xr
from pydantic import Field

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.inner_product import OFFSET_COLUMNS, InnerProduct, cosine, unit_rows
from distlbp.learning.joint_bayes import joint_axes, joint_gain, joint_rows
from distlbp.learning.lpp import check_supervision, fit_lpp
from distlbp.learning.pca import Pca, fit_pca, fixed_signs
from distlbp.learning.projection import Projection
from distlbp.learning.restoration import Restoration
from distlbp.learning.row_blocks import ReadableRows
from distlbp.learning.subject_statistics import check_subjects, subject_covariances
from distlbp.methods.base import Method, Scoring
from distlbp.methods.training import ON_DASK, Training

#: Two training subjects alone would leave one axis, and every cosine at 1 or -1.
_LEAST_DEFAULT_COMPONENTS = 16
#: The dimensions that Fu and Wei (2009) keep.
_PAPER_COMPONENTS = 298
#: Fewer training faces give too few degraded copies to tell how damage moves a face.
_LEAST_FACES_TO_RESTORE = 1000
_MOST_FACES_TO_RESTORE = 7168
#: The Wiener filters have half their strength at the first number of subjects, and all at the last.
_FILTER_SUBJECTS = (500, 3000)


class ChiSquareScoring(Scoring):
    """Minus Σ w (a − b)² / (a + b) over two rows of counts, with the method's weights w."""

    name = "chi-square"

    def comparator(self, method: Method, learnt: xr.Dataset) -> ChiSquare:
        weights = method.row_weights(learnt)
        if len(weights) == 1:
            weights = weights.repeat(method.row_length(learnt))
        return ChiSquare(weights)


class Lpp(Scoring):
    """PCA, then locality preserving projections as in `learning.lpp`, then the cosine."""

    name = "lpp"
    revision = 2
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {1: {}}  # Only training changed.
    learns = True

    graph: Literal["supervised", "neighbours"] = "supervised"
    neighbours: Annotated[int, Field(ge=1, le=256)] = 5
    pca_components: Annotated[int, Field(ge=1, le=4096)] = 500
    components: Annotated[int, Field(ge=0)] = 0
    ridge: Annotated[float, Field(ge=0, le=1000)] = 0.03

    def model_post_init(self, _: Any) -> None:
        self.require("components", self.components <= self.pca_components, "at most pca_components")

    def check(self, method: Method, subjects: Array) -> None:
        if self.graph == "supervised":
            check_supervision(subjects)

    def fit(self, method: Method, learnt: xr.Dataset, training: Training) -> xr.Dataset:
        subjects = None
        usual = _PAPER_COMPONENTS
        if self.graph == "supervised":
            subjects = training.subjects
            usual = max(int(subjects.max()), _LEAST_DEFAULT_COMPONENTS)
        pca, reduced = _principal_components(method, learnt, training, self.pca_components)
        axes, eigenvalues = fit_lpp(
            reduced, subjects, self.components or usual, self.neighbours, self.ridge, ON_DASK
        )
        projection = Projection.from_matrix(pca.mean, fixed_signs(pca.axes @ axes))
        return projection.to_dataset("lpp").assign(lpp_eigenvalue=("lpp_output", eigenvalues))

    def encode(self, method: Method, learnt: xr.Dataset, rows: Array) -> Array:
        return unit_rows(Projection.from_dataset(learnt, "lpp")(method.vector_rows(learnt, rows)))

    def comparator(self, method: Method, learnt: xr.Dataset) -> InnerProduct:
        return cosine(learnt.sizes["lpp_output"])

    def describe(self, model: xr.Dataset) -> Iterator[str]:
        yield f"LPP keeps {model.sizes['lpp_output']:,} dimensions."


class JointBayes(Scoring):
    """PCA, then the log likelihood ratio of one subject to two, as in `learning.joint_bayes`.

    With `restore`, it learns from degraded copies of the training faces what poor photos do to a
    face's coordinates, and undoes that as in `learning.restoration`.
    """

    name = "joint-bayes"
    revision = 2
    earlier_revisions: ClassVar[dict[int, dict[str, Any]]] = {1: {"restore": False}}
    learns = True
    normalizes_from = 500  # With a smaller cohort it did harm on held-out subjects.

    components: Annotated[int, Field(ge=2, le=1024 - OFFSET_COLUMNS)] = 900
    ridge: Annotated[float, Field(ge=0.001, le=100)] = 0.15
    between_scale: Annotated[float, Field(ge=0.01, le=100)] = 0.4
    prior_subjects: Annotated[int, Field(ge=0, le=1000)] = 8
    restore: bool = True

    def check(self, method: Method, subjects: Array) -> None:
        check_subjects(subjects, method.name, "use lbp-chi2, which needs no training")

    def degraded_copies(self, faces: int) -> int:
        if not self.restore or faces < _LEAST_FACES_TO_RESTORE:
            return 0
        return min(faces, _MOST_FACES_TO_RESTORE)

    def fit(self, method: Method, learnt: xr.Dataset, training: Training) -> xr.Dataset:
        pca, reduced = _principal_components(method, learnt, training, self.components)
        covariances = subject_covariances(reduced, training.subjects, ON_DASK)
        axes, variances = joint_axes(covariances, self.ridge)
        # A few real subjects span only a few of the axes along which new people differ.
        prior = variances.mean() * self.prior_subjects / (training.subjects.max() + 1)
        variances = self.between_scale * (variances + prior)
        joint = Projection.from_matrix(pca.mean + pca.axes @ covariances.mean, pca.axes @ axes)
        added = joint.to_dataset("joint").assign(between_variance=("joint_output", variances))
        if not self.degraded_copies(len(training.subjects)):
            return added

        positions, rows = method.degraded_rows(learnt, training)
        clean = (reduced[positions] - covariances.mean) @ axes
        project = partial(_coordinates, method, learnt, joint)
        degraded = training.compute("restore", training.map_rows(project, rows))
        strength = _filter_strength(method, training.subjects)
        restoration = Restoration.fit(clean, degraded, training.seed, strength)
        return added.merge(restoration.to_dataset()) if restoration else added

    def encode(self, method: Method, learnt: xr.Dataset, rows: Array) -> Array:
        coordinates = _coordinates(method, learnt, Projection.from_dataset(learnt, "joint"), rows)
        restoration = Restoration.from_dataset(learnt)
        if restoration:
            coordinates = restoration(coordinates)
        return joint_rows(coordinates, learnt["between_variance"].to_numpy())

    def comparator(self, method: Method, learnt: xr.Dataset) -> InnerProduct:
        return InnerProduct(joint_gain(learnt["between_variance"].to_numpy()))

    def describe(self, model: xr.Dataset) -> Iterator[str]:
        yield f"The joint Bayesian score has {model.sizes['joint_output']:,} dimensions."
        restoration = Restoration.from_dataset(model)
        if restoration:
            yield (
                f"From degraded copies of its training faces, it learnt to correct for "
                f"{len(restoration.filters)} kind(s) of poor photo."
            )


def _filter_strength(method: Method, subjects: Array) -> float:
    """How far the Wiener filters can be trusted, from 0 to 1.

    With few subjects, and so without adaptive S-norm, a plain shift recognised more held-out faces.
    """
    if method.normalize not in ("auto", "adaptive-s"):
        return 0
    return float(np.interp(len(np.unique(subjects)), _FILTER_SUBJECTS, (0.5, 1), left=0))


def _coordinates(method: Method, learnt: xr.Dataset, projection: Projection, rows: Array) -> Array:
    return projection(method.vector_rows(learnt, rows))


def _face_vectors(method: Method, learnt: xr.Dataset, faces: FaceBlock) -> Array:
    return method.vector_rows(learnt, method.rows(learnt, faces))


def _principal_components(
    method: Method, learnt: xr.Dataset, training: Training, components: int
) -> tuple[Pca, ReadableRows]:
    """PCA of the training faces' vectors, and their stored components (faces, components)."""
    rows = training.store("describe", training.map_blocks(partial(_face_vectors, method, learnt)))

    def fit() -> dict[str, Array]:
        return vars(fit_pca(rows, components, training.seed, ON_DASK))

    pca = Pca(**training.remember("PCA", fit))
    return pca, training.store("reduce", training.map_rows(pca.reduce, rows))
