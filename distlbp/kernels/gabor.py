# SHIM
from distlbp.kernels.filters import MAX_GABOR_ORIENTATIONS as MOST_ORIENTATIONS
from distlbp.kernels.filters import MAX_GABOR_SCALES as MOST_SCALES
from distlbp.kernels.filters import gabor_magnitudes

__all__ = ["MOST_ORIENTATIONS", "MOST_SCALES", "gabor_magnitudes"]
