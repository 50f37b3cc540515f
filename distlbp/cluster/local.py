"""Worker processes on this machine."""

import logging
from contextlib import ExitStack

import dask
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from distlbp.cluster.settings import LEAST_MEMORY, LOOPBACK_HTTP, environment_kept
from distlbp.errors import DistlbpError
from distlbp.stores.temporary import temporary_folder

#: By default no more workers start than can have this much each.
_COMFORTABLE_MEMORY = 2**30
_MOST_WORKERS_PER_CORE = 8


def plan_workers(workers: int | None, memory: str | None) -> tuple[int, int]:
    """How many workers to start, and the bytes that each may use."""
    limit = None if memory is None else _parse_memory(memory)
    if workers is None:
        workers = max(1, min(CPU_COUNT, MEMORY_LIMIT // (limit or _COMFORTABLE_MEMORY)))
    most = max(1, min(_MOST_WORKERS_PER_CORE * CPU_COUNT, MEMORY_LIMIT // LEAST_MEMORY))
    if not 1 <= workers <= most:
        raise DistlbpError(
            f"Cannot start {workers} workers: this machine ({CPU_COUNT} cores, "
            f"{format_bytes(MEMORY_LIMIT)}) can run from 1 to {most}."
        )
    return workers, limit or MEMORY_LIMIT // workers


def _parse_memory(memory: str) -> int:
    try:
        limit = int(parse_bytes(memory))
    except ValueError:
        limit = 0
    if limit < LEAST_MEMORY:
        raise DistlbpError(
            f"The memory per worker is {memory!r}, but must be a size of at least 250MB with "
            "its unit, such as 4GB."
        )
    return min(limit, int(MEMORY_LIMIT))


def start_local(stack: ExitStack, workers: int, memory_limit: int) -> LocalCluster:
    """Start single-threaded workers on loopback, with TLS. `stack` stops them."""
    spill = str(stack.enter_context(temporary_folder(dask.config.get("temporary-directory", None))))
    stack.enter_context(dask.config.set({"temporary-directory": spill}))
    stack.enter_context(environment_kept())  # A nanny sets it again on restarting its worker.
    try:
        with environment_kept():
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
    return cluster
