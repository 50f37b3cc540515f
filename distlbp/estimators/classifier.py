"""Any method as a nearest-neighbour classifier."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    assert_all_finite,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
)

from distlbp.arrays import Array
from distlbp.estimators.common import (
    EstimatorError,
    ImageEstimator,
    on_all_cores,
    seed_from,
    value_errors,
)
from distlbp.faces import FACE_BOX, FaceBlock, crop_face, unknown_landmarks
from distlbp.learning.shares import BLOCK_ROWS
from distlbp.locations import Location
from distlbp.methods import make_method
from distlbp.methods.training import Training
from distlbp.runtime.progress import as_stage
from distlbp.runtime.tasks import task_name
from distlbp.stores.scratch import Scratch
from distlbp.stores.temporary import temporary_folder

_SETTING = "settings__"


class FaceClassifier(ClassifierMixin, ImageEstimator):  # type: ignore[misc]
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
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(images, y)
        check_classification_targets(y)
        classes, owners = np.unique(y, return_inverse=True)
        stack = da.from_array(images, (BLOCK_ROWS, -1, -1), task_name("images"))
        boxes = stack.map_blocks(
            _boxes, chunks=(stack.chunks[0], *FACE_BOX), meta=images[:0], name=task_name("boxes")
        )
        with value_errors(), temporary_folder() as folder, as_stage("train"):
            method, seed = make_method(self.method, self.settings), seed_from(self.random_state)
            subjects, scratch = pd.factorize(owners)[0], Scratch(Location.of(folder))
            training = Training(boxes, unknown_landmarks(len(images)), subjects, seed, scratch)
            self.method_, self.learnt_ = method, method.fit(training)
        order = np.argsort(owners, kind="stable")
        self.gallery_ = np.concatenate(on_all_cores(lambda part: self._encode(images[part]), order))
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

    def _from_class_scores(self, X: Any, keep: Callable[[Array], Array]) -> Array:
        check_is_fitted(self, "classes_")
        images = self._read_images(X, reset=False)
        comparator = self.method_.comparator(self.learnt_)
        gallery = comparator.prepare(self.gallery_)

        def of_block(block: Array) -> Array:
            scores = comparator.compare(self._encode(block), gallery)
            return keep(np.maximum.reduceat(scores, self._class_starts, axis=1))

        return np.concatenate(on_all_cores(of_block, images))

    def _encode(self, images: Array) -> Array:
        faces = FaceBlock(_boxes(images), unknown_landmarks(len(images)))
        return self.method_.encode(self.learnt_, faces)


def _boxes(images: Array) -> Array:
    return np.stack([crop_face(image, None) for image in images])
