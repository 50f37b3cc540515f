# SHIM
from distlbp.kernels.comparator import Normalization, Normalized, with_statistics

__all__ = ["Normalization", "Normalized", "with_statistics"]
