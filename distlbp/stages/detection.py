"""Moved."""  # SHIM

from distlbp.images.detection import NO_FACE as NO_FACE  # SHIM
from distlbp.images.detection import Detector as Detector  # SHIM
from distlbp.images.detection import chosen_detector as chosen_detector  # SHIM
