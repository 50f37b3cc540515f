# SHIM
from distlbp.evaluation.labels import CellLabels as Samples
from distlbp.evaluation.labels import Subjects

__all__ = ["Samples", "Subjects"]
