# SHIM
from distlbp.runtime.deferred import deferred_cluster as workers_in_reserve
from distlbp.runtime.deferred import is_on_threads, on_threads
from distlbp.runtime.deferred import start_cluster_if_worthwhile as before_tasks
from distlbp.runtime.deferred import start_deferred_cluster as call_up_workers

__all__ = ["before_tasks", "call_up_workers", "is_on_threads", "on_threads", "workers_in_reserve"]
