# SHIM
from distlbp.datasets.drawing import write_drawn_faces

__all__ = ["write_drawn_faces"]
