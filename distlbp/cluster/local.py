"""Worker processes on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import dask
from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed import LocalCluster, Scheduler, Security
from distributed.system import MEMORY_LIMIT

from distlbp.cluster.cluster_file import LEAST_MEMORY, memory_bytes
from distlbp.cluster.dask_internals import DrainConnections
from distlbp.errors import DistlbpError
from distlbp.stores.temporary import temporary_folder

#: Dask's default, ":8787", listens on every interface whatever the scheduler's host is.
LOOPBACK_HTTP = "127.0.0.1:0"

#: By default no more workers start than can have this much each.
_COMFORTABLE_MEMORY = 2**30
_MOST_WORKERS_PER_CORE = 8


def plan_workers(workers: int | None, memory: str | None) -> tuple[int, int]:
    """How many workers to start, and the bytes that each may use."""
    try:
        limit = None if memory is None else min(memory_bytes(memory), MEMORY_LIMIT)
    except ValueError as error:
        raise DistlbpError(f"The memory per worker {error}, but is {memory!r}.") from error
    if workers is None:
        workers = max(1, min(CPU_COUNT, MEMORY_LIMIT // (limit or _COMFORTABLE_MEMORY)))
    most = max(1, min(_MOST_WORKERS_PER_CORE * CPU_COUNT, MEMORY_LIMIT // LEAST_MEMORY))
    if not 1 <= workers <= most:
        raise DistlbpError(
            f"Cannot start {workers} workers: this machine ({CPU_COUNT} cores, "
            f"{format_bytes(MEMORY_LIMIT)}) can run from 1 to {most}."
        )
    return workers, limit or MEMORY_LIMIT // workers


def start_local(stack: ExitStack, workers: int, memory_limit: int) -> LocalCluster:
    """Start single-threaded workers on loopback, with TLS. `stack` stops them."""
    spill = str(stack.enter_context(temporary_folder(dask.config.get("temporary-directory", None))))
    stack.enter_context(dask.config.set({"temporary-directory": spill}))
    stack.enter_context(_environment_kept())  # A nanny sets it again on restarting its worker.
    try:
        with _environment_kept():
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                memory_limit=memory_limit,
                host="127.0.0.1",
                dashboard_address=LOOPBACK_HTTP,
                security=Security.temporary(),
                silence_logs=logging.CRITICAL + 1,
            )
    except RuntimeError as error:
        raise DistlbpError(
            f"The local workers did not start: {error} A script must call connect() under "
            "`if __name__ == '__main__':`, because each worker imports it."
        ) from error
    stack.callback(cluster.close)
    scheduler = cast(Scheduler, cluster.scheduler)
    scheduler.add_plugin(DrainConnections(scheduler))
    return cluster


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Undo what Dask's nannies put into this process's environment for their workers."""
    leaked = ["PYTHONHASHSEED", "__DASK_PARENT_PID"]
    leaked += dask.config.get("distributed.nanny.pre-spawn-environ")
    before = {name: os.environ.get(name) for name in leaked}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
