"""Moved."""  # SHIM

from distlbp.images.mesh import mesh_weights as mesh_weights  # SHIM
