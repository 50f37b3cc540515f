# SHIM
from distlbp.evaluation.passes import REVISION, Checkpoints, file_digest

__all__ = ["REVISION", "Checkpoints", "file_digest"]
