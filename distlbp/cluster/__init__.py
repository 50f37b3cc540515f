"""Starting, joining and checking Dask clusters."""

import lazy_loader

# The stub lists the names. Most need `distributed`, which a small job never imports.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
