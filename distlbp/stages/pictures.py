"""Moved."""  # SHIM

from distlbp.images.pictures import BLOCK_PICTURES as BLOCK_PICTURES  # SHIM
from distlbp.images.pictures import Pictures as Pictures  # SHIM
from distlbp.images.pictures import Source as Source  # SHIM
from distlbp.images.pictures import is_zarr_group as is_zarr_group  # SHIM
