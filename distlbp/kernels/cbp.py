# SHIM
from distlbp.kernels.patterns import MAX_CBP_THRESHOLD as MOST_THRESHOLD
from distlbp.kernels.patterns import cbp_bins, cbp_codes

__all__ = ["MOST_THRESHOLD", "cbp_bins", "cbp_codes"]
