# SHIM
from distlbp.kernels.filters import gradient_histograms

__all__ = ["gradient_histograms"]
