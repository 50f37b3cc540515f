"""One way in to every kind of cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from distributed import Client

from distlbp.cluster.local import plan_workers, start_local
from distlbp.cluster.settings import dask_settings, quiet_logs
from distlbp.cluster.signals import uninterrupted
from distlbp.runtime.progress import log


@contextmanager
def connect(*, workers: int | None = None, memory: str | None = None) -> Iterator[Client]:
    """Start local workers, and make their client the current one."""
    count, limit = plan_workers(workers, memory)
    stack = ExitStack()

    def start() -> Client:
        stack.enter_context(quiet_logs())
        stack.enter_context(dask_settings())
        client = Client(start_local(stack, count, limit))
        stack.callback(client.close)
        return client

    try:
        client = uninterrupted(start)
        log.info("Dashboard: %s", client.dashboard_link)
        yield client
    finally:
        uninterrupted(stack.close)
