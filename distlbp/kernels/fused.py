# SHIM
from distlbp.kernels.comparator import Fused
from distlbp.kernels.comparator import join_rows as joined

__all__ = ["Fused", "joined"]
