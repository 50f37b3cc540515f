"""Batch face recognition with local binary patterns, on Dask, Zarr and xarray.

Every function uses the current Dask client, or Dask's threads when there is none.
"""

import lazy_loader

# The stub lists the public names. Each is imported on first use, so that `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
