"""Whether tasks run on threads or on workers.

A command begins on threads, and starts its local cluster only once the work is worth the wait.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from distlbp.runtime.progress import set_context

#: Workers take some five seconds to start, and a task takes about a fifth of a second.
_MIN_TASKS_FOR_CLUSTER = 128
#: A job of many small stages is then slowed by under a tenth, and gains its dashboard.
_MAX_SECONDS_ON_THREADS = 60


class _DeferredCluster:
    """A cluster that any thread may start, once at most."""

    def __init__(self, start: Callable[[], object]) -> None:
        self._start = start
        self._can_start = True
        self._lock = threading.Lock()
        self.created_at = time.monotonic()

    def start(self) -> None:
        with self._lock:
            if self._can_start:
                self._can_start = False
                self._start()

    def cancel(self) -> None:
        with self._lock:
            self._can_start = False


_deferred: ContextVar[_DeferredCluster | None] = ContextVar("distlbp_deferred", default=None)
_on_threads: ContextVar[bool] = ContextVar("distlbp_on_threads", default=False)


@contextmanager
def deferred_cluster(start: Callable[[], object]) -> Iterator[None]:
    """Let the enclosed code start a cluster when it needs one.

    `start` makes a client the current one. It is called once at most, from any thread.
    """
    cluster = _DeferredCluster(start)
    try:
        with set_context(_deferred, cluster):
            yield
    finally:
        cluster.cancel()


def start_deferred_cluster() -> None:
    """Start the deferred cluster now, if there is one."""
    cluster = _deferred.get()
    if cluster and not is_on_threads():
        cluster.start()


def start_cluster_if_worthwhile(task_count: int) -> None:
    """Start the deferred cluster for a large graph, or if the command has run for long."""
    cluster = _deferred.get()
    if cluster is None:
        return
    seconds = time.monotonic() - cluster.created_at
    if task_count >= _MIN_TASKS_FOR_CLUSTER or seconds > _MAX_SECONDS_ON_THREADS:
        start_deferred_cluster()


def on_threads() -> AbstractContextManager[None]:
    """Keep the enclosed code's tasks in this process, even if there is a cluster."""
    return set_context(_on_threads, True)


def is_on_threads() -> bool:
    """Whether the caller is within `on_threads`."""
    return _on_threads.get()
