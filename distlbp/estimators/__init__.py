"""Descriptors, LPP and every method as scikit-learn estimators."""

from distlbp.estimators.classifier import FaceClassifier
from distlbp.estimators.descriptors import (
    CbpHistograms,
    GaborMagnitudes,
    LbpHistograms,
    MbLbpHistograms,
)
from distlbp.estimators.lpp import LocalityPreservingProjection

__all__ = [
    "CbpHistograms",
    "FaceClassifier",
    "GaborMagnitudes",
    "LbpHistograms",
    "LocalityPreservingProjection",
    "MbLbpHistograms",
]
