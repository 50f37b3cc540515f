# SHIM
from distlbp.kernels.filters import equalize, tan_triggs

__all__ = ["equalize", "tan_triggs"]
