"""Moved."""  # SHIM

from distlbp.images.mesh import unmeshed as unmeshed  # SHIM
from distlbp.images.mesh import with_meshes as with_meshes  # SHIM
