"""scikit-learn's own checks.

They feed small tables of any numbers, which are no images. So for the estimators that take
images, the one step that turns a validated table into pixels is replaced by one that paints it.
"""

import numpy as np
from sklearn.utils.estimator_checks import parametrize_with_checks

from distlbp.estimators import (
    CbpHistograms,
    FaceClassifier,
    GaborMagnitudes,
    LbpHistograms,
    LocalityPreservingProjection,
    MbLbpHistograms,
)

SIDE = 16


def paint(rows, shape):
    """Nearby rows give similar images."""
    patterns = np.random.default_rng(0).normal(size=(rows.shape[1] + 1, SIDE * SIDE))
    mixed = rows.astype(float) @ patterns[1:] + patterns[0]
    return np.rint(127 + 127 * np.sin(mixed / 2)).astype(np.uint8).reshape(-1, SIDE, SIDE)


@parametrize_with_checks(
    [LocalityPreservingProjection(), LocalityPreservingProjection(graph="neighbours")]
)
def test_lpp(estimator, check):
    check(estimator)


@parametrize_with_checks(
    [
        LbpHistograms(grid=(2, 2)),
        MbLbpHistograms(scales=(3, 6), grid=(2, 2)),
        CbpHistograms(grid=(2, 2)),
        GaborMagnitudes(scales=1, orientations=2),
        FaceClassifier("lbp-chi2", {"size": SIDE, "grid": 4, "radius": 1}),
    ]
)
def test_estimators_of_images(estimator, check, monkeypatch):
    monkeypatch.setattr("distlbp.estimators._as_images", paint)
    check(estimator)
