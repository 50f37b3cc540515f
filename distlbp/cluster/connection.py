"""One way in to every kind of cluster."""

import atexit
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import dask
from distributed import Client, Security
from distributed.scheduler import NoValidWorkerError, NoWorkerError

from distlbp.cluster.cluster_file import memory_bytes, read_cluster_file
from distlbp.cluster.jobs import start_queued
from distlbp.cluster.local import plan_workers, start_local
from distlbp.cluster.signals import uninterrupted
from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log, report

_DEFAULT_WAIT = 300
_DEFAULT_WAIT_IN_A_QUEUE = 24 * 3600
#: Jobs that the queue starts together connect a little apart.
_SECONDS_FOR_STRAGGLERS = 5
_MOST_SECONDS_TO_ANSWER = 30
#: Dask would allow twice the time to answer, which a short `wait` makes too little.
_SECONDS_TO_CLOSE = 60
#: A worker's libraries, compiled kernels and working arrays, in bytes.
_BESIDES_RESULTS = 500 * 10**6
#: For the clusters that distlbp starts.
_SETTINGS = {
    # Dask's self-observation costs each idle process several percent of a core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.diagnostics.nvml": False,
    # A single-threaded worker that pauses for memory may never go on. Failing is plainer.
    "distributed.worker.memory.pause": False,
    # Dask gives up a local worker for good if it is restarting 15 seconds after any of its deaths.
    "distributed.deploy.lost-worker-timeout": "3650d",
    # This would drop the copies of a stage's shared inputs, only for them to be sent again.
    "distributed.scheduler.active-memory-manager.start": False,
    # The dashboard asks for no credentials, so it must not show errors and logs: they name files.
    "distributed.scheduler.http.routes": ["distributed.http.health", "distributed.http.statics"],
    "distributed.diagnostics.erred-tasks.max-history": 0,
    # Setting this makes glibc map and zero fresh pages for every array over 128 kB.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


class _Connection(Client):
    """A Dask client that, when it closes or Python ends, stops all that is on `started`."""

    _to_stop: ExitStack | None = None

    def __init__(self, address: Any, started: ExitStack, **options: Any) -> None:
        try:
            super().__init__(address, **options)  # type: ignore[no-untyped-call]
        except Exception:
            # Left to the garbage collector, the client may stop its event loop while another is
            # starting, which deadlocks.
            super().close(_SECONDS_TO_CLOSE)  # type: ignore[no-untyped-call]
            raise
        self._to_stop = started
        started.callback(super().close, _SECONDS_TO_CLOSE)
        started.callback(setattr, self, "_to_stop", None)
        started.callback(atexit.unregister, atexit.register(started.close))

    def close(self, timeout: Any = None) -> None:
        if self._to_stop:
            uninterrupted(self._to_stop.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if isinstance(error, NoWorkerError | NoValidWorkerError):
            raise DistlbpError(
                f"The workers were lost, and none came within {error.timeout:g} seconds. "
                "Run the same command again; finished work is kept."
            ) from error


def connect(
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster_file: PathLike | None = None,
    memory: str | None = None,
    wait: float | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> Client:
    """Start or join a cluster, and make its client the current one.

    With nothing named, single-threaded worker processes start on this machine. They import the
    main script, which therefore needs an ``if __name__ == "__main__":`` guard. What was started
    uses temporary TLS credentials, and is stopped when the client is closed: by ``close()``,
    at the end of a ``with`` block, or when Python ends.

    Parameters
    ----------
    workers
        Local workers. By default one per usable core, as far as memory allows.
    scheduler
        The address of a running scheduler, such as ``tls://head:8786``.
    cluster_file
        A TOML or YAML description of worker jobs for SLURM, PBS, SGE or LSF.
    memory
        The limit of each local worker, such as ``"4GB"``. By default an equal share.
    wait
        The most seconds to go without any worker: by default 300, or a day in a queue.
    tls_ca_file, tls_cert, tls_key
        Credentials for `scheduler`. By default those of Dask's configuration.

    Examples
    --------
    >>> with connect(workers=2) as client:
    ...     len(client.nthreads())
    2
    """
    is_local = workers is not None or memory is not None
    if is_local + (scheduler is not None) + (cluster_file is not None) > 1:
        raise DistlbpError(
            "Choose one of local workers (`workers`, `memory`), a running scheduler (`scheduler`) "
            "and a cluster file (`cluster_file`). The last two set their own workers and memory."
        )
    if scheduler is None and (tls_ca_file or tls_cert or tls_key):
        raise DistlbpError("TLS files are for `scheduler`. Other clusters make their own.")
    if wait is None:
        wait = _DEFAULT_WAIT if cluster_file is None else _DEFAULT_WAIT_IN_A_QUEUE
    if not 0 < wait < math.inf:
        raise DistlbpError(f"The wait for workers must be a positive number of seconds: {wait:g}.")

    stack = ExitStack()
    try:
        for logger in map(logging.getLogger, ("distributed", "tornado", "bokeh")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)  # What matters arrives as an exception.
        if scheduler is not None:
            client = _join(stack, scheduler, wait, tls_ca_file, tls_cert, tls_key)
            _wait_for_workers(client, 1, wait, f"Start some for the scheduler {scheduler}")
        else:
            stack.enter_context(dask.config.set(_SETTINGS))
            stack.enter_context(dask.config.set({"distributed.scheduler.no-workers-timeout": wait}))
            if cluster_file is None:
                client = _connect_local(stack, workers, memory)
            else:
                client = _connect_queued(stack, cluster_file, wait)
    except BaseException:
        uninterrupted(stack.close)
        raise
    return client


def _join(
    stack: ExitStack,
    address: str,
    wait: float,
    ca_file: PathLike | None,
    cert: PathLike | None,
    key: PathLike | None,
) -> Client:
    """Connect to `address`. TLS files that are not given come from Dask's configuration."""
    given = {"tls_ca_file": ca_file, "tls_client_cert": cert, "tls_client_key": key}
    files = {name: Location.of(path).url for name, path in given.items() if path is not None}
    for path in files.values():
        if not os.path.isfile(path):
            raise DistlbpError(f"The TLS file {path} does not exist.")
    security: Any = Security(**files)
    has_credentials = bool(security.tls_ca_file and security.tls_client_cert)
    if "://" not in address:
        address = f"{'tls' if has_credentials or files else 'tcp'}://{address}"
    if address.startswith("tls://") and not has_credentials:
        raise DistlbpError(
            f"The scheduler {address} needs TLS credentials: a CA file, a certificate and its "
            "key. Give `tls_ca_file`, `tls_cert` and `tls_key`, or set distributed.comm.tls in "
            "Dask's configuration."
        )
    try:
        timeout = min(wait, _MOST_SECONDS_TO_ANSWER)
        return _Connection(address, stack, security=security, timeout=timeout)
    except (OSError, RuntimeError, ValueError) as error:
        raise DistlbpError(
            f"Cannot join the scheduler {address}: {str(error).rstrip('.')}. Check that it runs, "
            "its address (such as tls://head:8786) and the TLS credentials."
        ) from error


def _spilling_in_time(limit: int) -> dask.config.set:
    """Dask spills by the size of results alone, which is too late for a small worker."""
    share = min(0.6, max(0.1, 0.85 - _BESIDES_RESULTS / limit))
    return dask.config.set({"distributed.worker.memory.target": share})


def _connect_local(stack: ExitStack, workers: int | None, memory: str | None) -> Client:
    count, limit = plan_workers(workers, memory)
    stack.enter_context(_spilling_in_time(limit))
    client = uninterrupted(lambda: _Connection(start_local(stack, count, limit), stack))
    log.info("Dashboard: %s", client.dashboard_link)
    return client


def _connect_queued(stack: ExitStack, cluster_file: PathLike, wait: float) -> Client:
    description = read_cluster_file(cluster_file)
    limit = memory_bytes(description.options["memory"]) // description.options["processes"]
    stack.enter_context(_spilling_in_time(limit))
    cluster, keeper = uninterrupted(lambda: start_queued(stack, description))
    client = _Connection(cluster, stack)
    _wait_for_workers(
        client,
        description.minimum_jobs * description.options["processes"],
        wait,
        "See whether the queue is busy or the jobs ask for too much, and whether the nodes can "
        "reach this machine and the cluster file's shared_temp_directory",
        lambda: keeper.fault,
    )
    return client


def _wait_for_workers(
    client: Client,
    expected: int,
    wait: float,
    advice: str,
    fault: Callable[[], str | None] = lambda: None,
) -> None:
    """Return once work can begin. Workers that are still missing then join midway."""
    limit = deadline = time.monotonic() + wait
    reported = None
    while True:
        present = min(len(client.nthreads()), expected)
        if present != reported:
            report("waiting for workers", reported := present, expected)
            deadline = min(limit, time.monotonic() + _SECONDS_FOR_STRAGGLERS) if present else limit
        if present == expected:
            return
        if message := fault():
            raise DistlbpError(message)
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if not present:
        raise DistlbpError(f"No worker came within {wait:g} seconds. {advice}, or raise `wait`.")
    report("waiting for workers", present, present)
    log.info("Starting with %d of %d workers; the others join as they come.", present, expected)
