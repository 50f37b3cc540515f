# SHIM
from distlbp.kernels.stump_sum import STAGE_STUMPS

__all__ = ["STAGE_STUMPS"]
