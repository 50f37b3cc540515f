# SHIM
from distlbp.kernels.reductions import weighted_sums

__all__ = ["weighted_sums"]
