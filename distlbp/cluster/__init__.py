"""Starting, joining and checking Dask clusters."""

from distlbp.cluster.checks import check_workers
from distlbp.cluster.connection import connect
from distlbp.cluster.signals import Interrupted, stop_on_signals
from distlbp.cluster.submission import submit

__all__ = ["Interrupted", "check_workers", "connect", "stop_on_signals", "submit"]
