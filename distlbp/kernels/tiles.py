# SHIM
from distlbp.kernels.buffers import transposed
from distlbp.kernels.reductions import add_by_owner

__all__ = ["add_by_owner", "transposed"]
