# SHIM
from distlbp.kernels.counting import best_by_class, best_by_row_class, count_by_class
from distlbp.kernels.counting import nearest_neighbours as nearest

__all__ = ["best_by_class", "best_by_row_class", "count_by_class", "nearest"]
