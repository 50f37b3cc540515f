# SHIM
from distlbp.kernels.stump_sum import weighted_sum_circuit as weighing_circuit

__all__ = ["weighing_circuit"]
