"""NumPy and numba on plain arrays. Nothing here knows of Dask or storage."""
