"""Locality preserving projections as a transformer of any table of numbers."""

from numbers import Integral, Real
from typing import Any, Self, get_args

import dask.array as da
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.estimators.common import EstimatorError, seed_from, temporary_scratch, value_errors
from distlbp.learning.lpp import Graph, fit_lpp
from distlbp.methods.cbp_lpp import CbpLpp
from distlbp.methods.training import BLOCK_FACES
from distlbp.runtime.tasks import task_name


class LocalityPreservingProjection(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """PCA, then the axes along which linked samples stay closest (He et al. 2005).

    Parameters
    ----------
    n_components : the most axes to keep; by default one fewer than the classes, or as many as
        PCA keeps for the graph of neighbours
    graph : "supervised" links the samples of each class; "neighbours" links each sample to its
        `n_neighbors` nearest, and needs no `y`
    pca_components : the most dimensions that PCA passes on
    ridge : regularises the fit; 0 gives the published method
    random_state : seeds the PCA of long rows

    Attributes
    ----------
    mean_ : float64 (features,)
    components_ : float64 (components, features); scaled as the method `cbp-lpp` scales them
    eigenvalues_ : float64 (components,), rising
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        graph: Graph = "supervised",
        n_neighbors: int = CbpLpp.neighbours,
        pca_components: int = CbpLpp.pca_components,
        ridge: float = CbpLpp.ridge,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.graph = graph
        self.n_neighbors = n_neighbors
        self.pca_components = pca_components
        self.ridge = ridge
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.graph == "supervised"
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the axes from numbers (samples, features) and, if supervised, their classes."""
        self._check_parameters()
        if self.graph == "supervised":
            X, y = validate_data(self, X, y, ensure_min_samples=2)
            check_classification_targets(y)
        else:
            X, y = validate_data(self, X, ensure_min_samples=2), None
        with value_errors(), temporary_scratch() as scratch, threadpool_limits(1, "blas"):
            lpp = fit_lpp(
                "fit",
                da.from_array(X, (BLOCK_FACES, -1), task_name("rows")),
                y,
                components=self.n_components or 0,
                pca_components=self.pca_components,
                neighbours=self.n_neighbors,
                ridge=self.ridge,
                seed=seed_from(self.random_state),
                scratch=scratch,
            )
        self.mean_, self.components_, self.eigenvalues_ = lpp.mean, lpp.axes.T, lpp.eigenvalues
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> Array:
        """Return float64 (samples, components)."""
        check_is_fitted(self)
        projected: Array = (validate_data(self, X, reset=False) - self.mean_) @ self.components_.T
        return projected

    def _check_parameters(self) -> None:
        if self.graph not in get_args(Graph):
            raise EstimatorError(f"graph must be one of {get_args(Graph)}; got {self.graph!r}.")
        if self.n_components is not None:
            check_scalar(self.n_components, "n_components", Integral, min_val=1)
        check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        check_scalar(self.pca_components, "pca_components", Integral, min_val=1)
        check_scalar(self.ridge, "ridge", Real, min_val=0, max_val=np.finfo(np.float32).max)
