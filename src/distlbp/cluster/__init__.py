"""Starting and joining Dask clusters."""

from distlbp.cluster.connection import connect

__all__ = ["connect"]
