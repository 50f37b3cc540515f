# SHIM
from distlbp.kernels.patterns import UNIFORM_BINS, lbp_codes, uniform_table

__all__ = ["UNIFORM_BINS", "lbp_codes", "uniform_table"]
