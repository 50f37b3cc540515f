"""Descriptors, LPP and every method as scikit-learn estimators."""

import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self, TypeVar

import cloudpickle
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    assert_all_finite,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)
from threadpoolctl import threadpool_limits

from distlbp.arrays import Array
from distlbp.codes import Cbp, Lbp, Mblbp
from distlbp.errors import DistlbpError, check_type
from distlbp.faces import FACE_BOX, FaceBlock, crop_face, grey_levels, unknown_landmarks
from distlbp.kernels.filters import gabor_magnitudes
from distlbp.kernels.histograms import region_histograms
from distlbp.kernels.patterns import semb_table
from distlbp.learning.lpp import check_supervision, fit_lpp
from distlbp.learning.pca import fit_pca, fixed_signs
from distlbp.learning.row_blocks import BLOCK_ROWS, row_blocks
from distlbp.locations import Location
from distlbp.methods import make_method
from distlbp.methods.grids import CbpLpp, Gabor, LbpChi2
from distlbp.methods.scorings import Lpp
from distlbp.methods.training import ON_DASK, Training
from distlbp.parts import defaults, validated
from distlbp.plugins import pack_plugins, receive_plugins
from distlbp.runtime.deferred import on_threads
from distlbp.runtime.progress import as_stage, hide_progress
from distlbp.runtime.tasks import map_tasks, task_name, thread_count
from distlbp.stores.scratch import Scratch, temporary_folder

__all__ = [
    "CbpHistograms",
    "FaceClassifier",
    "GaborMagnitudes",
    "LbpHistograms",
    "LocalityPreservingProjection",
    "MbLbpHistograms",
]

Result = TypeVar("Result")

#: Fewer images take less time than handing them to a thread does.
_FEWEST_IMAGES = 32
#: How `FaceClassifier.set_params` tells a parameter of the method.
_SETTING = "settings__"
#: The defaults are those of the methods.
_LBP = defaults(LbpChi2)
_CBP = defaults(CbpLpp) | defaults(Cbp)
_GABOR = defaults(Gabor)
_LPP = defaults(Lpp)


class EstimatorError(DistlbpError, ValueError):
    """Bad input or parameters, which scikit-learn expects to be a ValueError."""


@contextmanager
def _value_errors() -> Iterator[None]:
    """Raise any `DistlbpError` of the enclosed code as an `EstimatorError`."""
    try:
        yield
    except DistlbpError as error:
        raise EstimatorError(str(error)) from error


def _seed_from(random_state: Any) -> int:
    """A whole number is the seed itself, as on the command line."""
    generator = check_random_state(random_state)
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(generator.randint(2**31))


def _in_memory(argument: str, values: Any, variable: str) -> Any:
    """xarray and Dask arrays as NumPy's, with samples first. Anything else is left as it is.

    A Dataset stands for its `variable`.
    """
    if isinstance(values, xr.Dataset):
        if variable not in values.variables:
            raise EstimatorError(
                f"`{argument}` is a Dataset without the variable {variable!r}. Pass one that has "
                "it, or an array."
            )
        failed = np.count_nonzero(values["failure"] != "") if "failure" in values.variables else 0
        if failed:
            raise EstimatorError(
                f"`{argument}` has {failed:,} face(s) that could not be read. Leave them out with "
                '.isel(sample=faces["failure"].values == "").'
            )
        values = values[variable]
    if isinstance(values, xr.DataArray):
        if {"y", "x"} <= set(values.dims):
            values = values.transpose(..., "y", "x")
        if "sample" in values.dims:
            values = values.transpose("sample", ...)
    elif not isinstance(values, da.Array):
        return values
    array = np.asarray(values)
    # scikit-learn does not know NumPy's strings of variable length, in which stores hold text.
    return array.astype(object) if array.dtype.kind == "T" else array


def _labels(y: Any) -> Any:
    return _in_memory("y", y, "subject")


def _on_all_cores(function: Callable[[Array], Result], images: Array) -> list[Result]:
    """`function` of consecutive blocks. The images are in memory, so they stay off any cluster."""
    with on_threads(), hide_progress():
        size = min(BLOCK_ROWS, max(_FEWEST_IMAGES, -(-len(images) // thread_count())))
        if len(images) <= size:
            return [function(images)]
        return map_tasks("estimate", function, np.split(images, range(size, len(images), size)))


class _ImageEstimator(BaseEstimator):  # type: ignore[misc]
    """Takes grey images (images, height, width), or one image in each row with `image_shape`."""

    image_shape: tuple[int, int] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _read_images(self, X: Any, *, reset: bool) -> Array:
        """Validate, and return uint8 (images, height, width). `reset` is true when fitting."""
        with _value_errors():
            check_type("image_shape", self.image_shape, Sized | None, "(height, width)")
        shape = self.image_shape if reset else self.image_shape_
        X = _in_memory("X", X, "image")
        if not hasattr(X, "shape"):
            given = type(X).__name__
            X = np.asarray(X)
            if X.ndim == 0:
                raise EstimatorError(f"`X` must be an array of images; got {given}.")
        if len(X.shape) > 3:
            raise EstimatorError(
                f"Images must be grey, of shape (images, height, width); got {X.shape}. "
                "Convert colour to grey first."
            )
        if len(X.shape) == 3:
            if shape is not None and tuple(shape) != X.shape[1:]:
                raise EstimatorError(f"Expected images of shape {shape}; got {X.shape[1:]}.")
            shape = X.shape[1:]
            X = np.reshape(X, (len(X), math.prod(shape)))
        images = _as_images(validate_data(self, X, reset=reset), shape)
        if reset:
            self.image_shape_: tuple[int, ...] = images.shape[1:]
        return images


def _as_images(rows: Array, shape: tuple[int, ...] | None) -> Array:
    """Turn rows of pixels into a uint8 stack. The dtype alone sets the scale, never the batch."""
    if shape is None or np.shape(shape) != (2,) or math.prod(shape) != rows.shape[1]:
        raise EstimatorError(
            f"Rows of {rows.shape[1]:,} pixels need a matching image_shape=(height, width); got "
            f"{shape}. Or pass an array of shape (images, height, width)."
        )
    with _value_errors():
        pixels = np.concatenate([grey_levels(rows[block]) for block in row_blocks(len(rows))])
    return pixels.reshape(-1, *shape)


class _Descriptor(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _ImageEstimator, ABC):  # type: ignore[misc]
    """A transformer from images of any one size to float32 rows."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the parameters against the images, and learn whatever there is to learn."""
        images = self._read_images(X, reset=True)
        with _value_errors():
            self._check_types()
            self._learn(images)
            self._n_features_out = self._describe(images[:1]).size
        return self

    def transform(self, X: Any) -> Array:
        """Return float32 (images, features)."""
        check_is_fitted(self)
        images = self._read_images(X, reset=False)
        rows = np.empty((len(images), self._n_features_out), np.float32)

        def fill(positions: Array) -> None:
            part = slice(positions[0], positions[-1] + 1)
            rows[part] = self._describe(images[part]).reshape(len(positions), -1)

        _on_all_cores(fill, np.arange(len(images)))
        return rows

    def _check_types(self) -> None:
        """Refuse a parameter that is no whole number, or no tuple of them, where its default is."""
        for name, default in type(self)().get_params().items():
            value = getattr(self, name)
            if isinstance(default, tuple):
                is_valid = np.ndim(value) == 1 and all(isinstance(n, Integral) for n in value)
                if not is_valid or (name == "grid" and len(value) != 2):
                    raise EstimatorError(
                        f"`{name}` must be whole numbers such as {default}; got {value!r}."
                    )
            elif type(default) is int and name != "kept_codes":
                check_type(name, value, Integral, "a whole number")

    def _learn(self, images: Array) -> None:
        """Most descriptors have nothing to learn."""

    @abstractmethod
    def _describe(self, images: Array) -> Array:
        """The features (images, ...) of uint8 images."""


class LbpHistograms(_Descriptor):
    """Counts of the 59 uniform LBP(8, radius) patterns: (grid rows, grid columns, 59), flattened.

    Parameters
    ----------
    radius : of the eight neighbours
    grid : regions down and across
    image_shape : height and width, needed when each image comes as one row
    """

    def __init__(
        self,
        *,
        radius: int = _LBP["radius"],
        grid: tuple[int, int] = _LBP["grid"],
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.radius = radius
        self.grid = grid
        self.image_shape = image_shape

    def _describe(self, images: Array) -> Array:
        return Lbp().histograms(images, self.radius, self.grid)


class MbLbpHistograms(_Descriptor):
    """Counts of MB-LBP codes: (scales, grid rows, grid columns, bins), flattened.

    Parameters
    ----------
    scales : sides of the whole filter, multiples of 3
    grid : regions down and across
    kept_codes : SEMB-LBP: at each scale, this many of the training images' commonest codes get a
        bin each, and the rest share one. None gives each of the 256 codes its bin.
    image_shape : height and width, needed when each image comes as one row

    Attributes
    ----------
    tables_ : uint8 (scales, 256), the bin of each code
    """

    def __init__(
        self,
        *,
        scales: tuple[int, ...] = (3, 9, 15),
        grid: tuple[int, int] = (4, 4),
        kept_codes: int | None = 63,
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.scales = scales
        self.grid = grid
        self.kept_codes = kept_codes
        self.image_shape = image_shape

    def _learn(self, images: Array) -> None:
        if self.kept_codes is None:
            self.tables_ = np.tile(np.arange(256, dtype=np.uint8), (len(self.scales), 1))
            return
        if self.kept_codes not in range(1, 256):
            raise EstimatorError(
                f"kept_codes must be from 1 to 255, or None; got {self.kept_codes}."
            )
        by_block = _on_all_cores(lambda block: Mblbp().counts(block, self.scales).sum(0), images)
        counts = np.sum(by_block, axis=0)
        self.tables_ = np.stack([semb_table(row, self.kept_codes) for row in counts])

    def _describe(self, images: Array) -> Array:
        histograms = [
            region_histograms(Mblbp()(images, scale), self.grid, table)
            for scale, table in zip(self.scales, self.tables_, strict=True)
        ]
        return np.stack(histograms, axis=1)


class CbpHistograms(_Descriptor):
    """Counts of CBP codes, summed over the radii: (grid rows, grid columns, bins), flattened.

    Parameters
    ----------
    radii, grid, points, threshold, signed, root : as for the method `cbp-lpp`
    image_shape : height and width, needed when each image comes as one row
    """

    def __init__(
        self,
        *,
        radii: tuple[int, ...] = _CBP["radii"],
        grid: tuple[int, int] = _CBP["grid"],
        points: int = _CBP["points"],
        threshold: int = _CBP["threshold"],
        signed: bool = _CBP["signed"],
        root: bool = _CBP["root"],
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.radii = radii
        self.grid = grid
        self.points = points
        self.threshold = threshold
        self.signed = signed
        self.root = root
        self.image_shape = image_shape

    def _describe(self, images: Array) -> Array:
        code = validated(Cbp, {name: getattr(self, name) for name in Cbp.model_fields})
        counts = code.summed_histograms(images, self.radii, self.grid)
        return np.sqrt(counts) if self.root else counts


class GaborMagnitudes(_Descriptor):
    """Magnitudes of Gabor wavelets: (scales, orientations, rows, columns), flattened.

    Parameters
    ----------
    step, scales, orientations : as for the method `gabor`
    image_shape : height and width, needed when each image comes as one row
    """

    def __init__(
        self,
        *,
        step: int = _GABOR["step"],
        scales: int = _GABOR["scales"],
        orientations: int = _GABOR["orientations"],
        image_shape: tuple[int, int] | None = None,
    ) -> None:
        self.step = step
        self.scales = scales
        self.orientations = orientations
        self.image_shape = image_shape

    def _describe(self, images: Array) -> Array:
        return gabor_magnitudes(
            images, self.step, scales=self.scales, orientations=self.orientations
        )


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
        n_neighbors: int = _LPP["neighbours"],
        pca_components: int = _LPP["pca_components"],
        ridge: float = _LPP["ridge"],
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
        X = _in_memory("X", X, "feature")
        given = {name: getattr(self, name) for name in ("graph", "pca_components", "ridge")}
        with _value_errors(), threadpool_limits(1, "blas"):
            lpp = validated(Lpp, given | {"neighbours": self.n_neighbors})
            if lpp.graph == "supervised":
                X, subjects = validate_data(self, X, _labels(y), ensure_min_samples=2)
                check_classification_targets(subjects)
                check_supervision(subjects)
                usual = len(np.unique(subjects)) - 1
            else:
                X = validate_data(self, X, ensure_min_samples=2)
                subjects = None
                usual = lpp.pca_components
            pca = fit_pca(X, lpp.pca_components, _seed_from(self.random_state), ON_DASK)
            components = self.n_components or usual
            axes, self.eigenvalues_ = fit_lpp(
                pca.reduce(X), subjects, components, lpp.neighbours, lpp.ridge, ON_DASK
            )
        self.mean_ = pca.mean
        self.components_ = fixed_signs(pca.axes @ axes).T
        self._n_features_out = len(self.components_)
        return self

    def transform(self, X: Any) -> Array:
        """Return float64 (samples, components)."""
        check_is_fitted(self)
        rows = validate_data(self, _in_memory("X", X, "feature"), reset=False)
        projected: Array = (rows - self.mean_) @ self.components_.T
        return projected


class FaceClassifier(ClassifierMixin, _ImageEstimator):  # type: ignore[misc]
    """Train a method on cropped faces, and name a face after the most similar of them.

    Images are stretched over the face box, as `distlbp ingest` does with faces without eyes.

    Parameters
    ----------
    method : its name, as on the command line
    settings : any of the method's parameters. `set_params`, and so a search, reaches each one as
        ``settings__NAME``.
    image_shape : height and width, needed when each image comes as one row
    random_state : fixes every random choice of training

    Attributes
    ----------
    classes_ : the subjects, sorted
    method_, learnt_ : the method with all its parameters, and what it learnt
    gallery_ : the training faces' features, in the order of their classes
    """

    def __init__(
        self,
        method: str = "cbp-lpp",
        settings: Mapping[str, Any] | None = None,
        *,
        image_shape: tuple[int, int] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.settings = settings
        self.image_shape = image_shape
        self.random_state = random_state

    def __getstate__(self) -> dict[str, Any]:
        """With its plug-ins, which the processes of a search with `n_jobs` could not look up.

        Before `fit` that is every plug-in, since a search sets the parameters after pickling.
        """
        state = dict(super().__getstate__())
        if "method_" in state:
            state["method_"] = cloudpickle.dumps(self.method_)
        else:
            state["plugins"] = pack_plugins()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        receive_plugins(state.pop("plugins", {}))
        if "method_" in state:
            state["method_"] = pickle.loads(state["method_"])
        super().__setstate__(state)

    def set_params(self, **params: Any) -> Self:
        """Set the estimator's parameters, and the method's as ``settings__NAME``."""
        keys = [key for key in params if key.startswith(_SETTING)]
        changed = {key.removeprefix(_SETTING): params.pop(key) for key in keys}
        super().set_params(**params)
        if changed:
            self.settings = {**(self.settings or {}), **changed}
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Train on images and their subjects, which also become the gallery."""
        images = self._read_images(X, reset=True)
        if y is None:
            raise EstimatorError(
                "FaceClassifier requires y to be passed, but the target y is None."
            )
        y = column_or_1d(_labels(y), warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(images, y)
        check_classification_targets(y)
        classes, owners = np.unique(y, return_inverse=True)
        stack = da.from_array(images, (BLOCK_ROWS, -1, -1), task_name("images"))
        boxes = stack.map_blocks(
            _boxes, chunks=(stack.chunks[0], *FACE_BOX), meta=images[:0], name=task_name("boxes")
        )
        with _value_errors(), temporary_folder() as folder, as_stage("train"):
            method = make_method(self.method, self.settings)
            training = Training(
                images=boxes,
                landmarks=unknown_landmarks(len(images)),
                subjects=pd.factorize(owners)[0],
                seed=_seed_from(self.random_state),
                scratch=Scratch(Location.of(folder)),
            )
            self.learnt_ = method.fit(training)
            self.method_ = method
        order = np.argsort(owners, kind="stable")
        self.gallery_ = np.concatenate(
            _on_all_cores(lambda part: self._encode(images[part]), order)
        )
        self.classes_ = classes
        self._class_starts = np.searchsorted(owners[order], np.arange(len(classes)))
        return self

    def decision_function(self, X: Any) -> Array:
        """Each class's best score, float32 (images, classes).

        With two classes, as scikit-learn has it, the second's minus the first's: (images,).
        """
        scores = self._from_class_scores(X, np.asarray)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Array:
        """The class of each image's nearest neighbour; the first class on a tie."""
        best = self._from_class_scores(X, lambda scores: scores.argmax(axis=1))
        predicted: Array = self.classes_[best]
        return predicted

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the images that `predict` names rightly."""
        return float(super().score(X, _labels(y), sample_weight))

    def _from_class_scores(self, X: Any, keep: Callable[[Array], Array]) -> Array:
        """What `keep` makes of each class's best score, one block of images at a time."""
        check_is_fitted(self, "classes_")
        images = self._read_images(X, reset=False)
        comparator = self.method_.comparator(self.learnt_)
        gallery = comparator.prepare(self.gallery_)

        def of_block(block: Array) -> Array:
            scores = comparator.compare(self._encode(block), gallery)
            return keep(np.maximum.reduceat(scores, self._class_starts, axis=1))

        return np.concatenate(_on_all_cores(of_block, images))

    def _encode(self, images: Array) -> Array:
        faces = FaceBlock(_boxes(images), unknown_landmarks(len(images)))
        return self.method_.encode(self.learnt_, faces)


def _boxes(images: Array) -> Array:
    """The images, stretched over the face box."""
    return np.stack([crop_face(image, None) for image in images])
