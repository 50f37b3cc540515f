from distlbp.learning.row_blocks import BLOCK_ROWS as BLOCK_ROWS  # SHIM
from distlbp.learning.row_blocks import row_blocks as row_blocks  # SHIM
