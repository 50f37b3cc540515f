"""Moved."""  # SHIM

from distlbp.images.mesh import REVISION as REVISION  # SHIM
from distlbp.images.mesh import Mesher as Mesher  # SHIM
