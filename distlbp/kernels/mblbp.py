# SHIM
from distlbp.kernels.patterns import mblbp_codes, semb_table

__all__ = ["mblbp_codes", "semb_table"]
