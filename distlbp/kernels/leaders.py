# SHIM
from distlbp.kernels.reductions import empty_top_k as no_leaders
from distlbp.kernels.reductions import update_top_k as update_leaders

__all__ = ["no_leaders", "update_leaders"]
