# SHIM
from distlbp.kernels.warp import GRID_STEP, PIXEL, displace

__all__ = ["GRID_STEP", "PIXEL", "displace"]
