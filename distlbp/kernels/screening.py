# SHIM
from distlbp.kernels.stump_search import BINS, count_near, running_histograms
from distlbp.kernels.stump_search import choose_thresholds as choose_rungs

__all__ = ["BINS", "choose_rungs", "count_near", "running_histograms"]
