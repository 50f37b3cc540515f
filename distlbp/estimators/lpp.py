"""Locality preserving projections as a transformer of any table of numbers."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.estimators.common import seed_from, value_errors
from distlbp.learning.lpp import check_supervision, fit_lpp
from distlbp.learning.pca import fit_pca, fixed_signs
from distlbp.methods.scorings import Lpp
from distlbp.parts import validated

_USUAL = Lpp()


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
        graph: str = "supervised",
        n_neighbors: int = _USUAL.neighbours,
        pca_components: int = _USUAL.pca_components,
        ridge: float = _USUAL.ridge,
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
        if self.n_components is not None:
            check_scalar(self.n_components, "n_components", Integral, min_val=1)
        given = {name: getattr(self, name) for name in ("graph", "pca_components", "ridge")}
        with value_errors(), threadpool_limits(1, "blas"):
            lpp = validated(Lpp, given | {"neighbours": self.n_neighbors})
            if lpp.graph == "supervised":
                X, y = validate_data(self, X, y, ensure_min_samples=2)
                check_classification_targets(y)
                check_supervision(y)
                usual = len(np.unique(y)) - 1
            else:
                X, y, usual = validate_data(self, X, ensure_min_samples=2), None, lpp.pca_components
            pca, most = (
                fit_pca(X, lpp.pca_components, seed_from(self.random_state)),
                self.n_components or usual,
            )
            axes, self.eigenvalues_ = fit_lpp(pca.reduce(X), y, most, lpp.neighbours, lpp.ridge)
        self.mean_, self.components_ = pca.mean, fixed_signs(pca.axes @ axes).T
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> Array:
        """Return float64 (samples, components)."""
        check_is_fitted(self)
        projected: Array = (validate_data(self, X, reset=False) - self.mean_) @ self.components_.T
        return projected
