"""Running tasks on Dask, and reporting their progress."""
