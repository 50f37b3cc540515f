"""Moved."""  # SHIM

from distlbp.images.alignment import check_failures as check_failures  # SHIM
from distlbp.images.alignment import require_a_face as require_a_face  # SHIM
