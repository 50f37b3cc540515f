"""Starting or joining a cluster, and checking the workers that it has and gains."""

import atexit
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, cast

import dask
from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed import Client, LocalCluster, Scheduler, Security
from distributed.client import FutureCancelledError
from distributed.comm.core import CommClosedError
from distributed.scheduler import NoValidWorkerError, NoWorkerError
from distributed.system import MEMORY_LIMIT

from distlbp.cluster.cluster_file import (
    LOOPBACK_HTTP,
    MIN_WORKER_MEMORY,
    parse_worker_memory,
    read_cluster_file,
)
from distlbp.cluster.dask_internals import DrainConnections, admit_worker, hold_new_workers
from distlbp.cluster.jobs import JobKeeper, start_queued_cluster
from distlbp.cluster.signals import call_uninterrupted
from distlbp.errors import DistlbpError, TemporaryError, check_type
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import WAITING_FOR_WORKERS, log, report
from distlbp.runtime.workers import (
    Requirements,
    check_cluster,
    check_versions,
    describe_faults,
    find_faults,
    worker_descriptions,
)
from distlbp.stores.scratch import temporary_folder

_DEFAULT_WAIT = 300
_DEFAULT_WAIT_IN_A_QUEUE = 24 * 3600
#: Jobs that the queue starts together connect a little apart.
_SECONDS_FOR_STRAGGLERS = 5
_MAX_SECONDS_TO_ANSWER = 30
#: Dask would allow twice the time to answer, which a short `wait` makes too little.
_SECONDS_TO_CLOSE = 60
#: A worker's libraries, compiled kernels and working arrays, in bytes.
_WORKER_OVERHEAD = 500 * 10**6
#: By default no more local workers start than can have this much memory each.
_DEFAULT_WORKER_MEMORY = 2**30
_MAX_WORKERS_PER_CORE = 8
_SECONDS_TO_FINISH_A_CHECK = 10
#: The warning of a lost worker waits this long. A queue's SIGTERM goes to the whole job, and may
#: end a worker before the driver knows that it is being stopped.
_SECONDS_TO_NOTICE_A_STOP = 1
#: For the clusters that distlbp starts.
_DASK_SETTINGS = {
    # Dask's monitoring costs each idle process several percent of a core.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.diagnostics.nvml": False,
    # A single-threaded worker that pauses for memory may never go on. An error is more useful.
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


class _OwningClient(Client):
    """A Dask client that, when it closes or Python ends, also stops what was started for it."""

    _cleanup: ExitStack | None = None
    _is_interrupted = False

    def __init__(self, address: Any, cleanup: ExitStack, **options: Any) -> None:
        try:
            super().__init__(address, **options)  # type: ignore[no-untyped-call]
        except Exception:
            # Left to the garbage collector, the client may stop its event loop while another is
            # starting, which deadlocks.
            super().close(_SECONDS_TO_CLOSE)  # type: ignore[no-untyped-call]
            raise
        self._cleanup = cleanup
        cleanup.callback(super().close, _SECONDS_TO_CLOSE)
        # Closing the cluster closes its clients, which must not start the clean-up again.
        cleanup.callback(setattr, self, "_cleanup", None)
        close_at_exit = atexit.register(cleanup.close)
        cleanup.callback(atexit.unregister, close_at_exit)
        self.subscribe_topic("all", self._notice_lost_worker)  # type: ignore[no-untyped-call]

    def close(self, timeout: Any = None) -> None:
        if self._cleanup:
            call_uninterrupted(self._cleanup.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_interrupted = isinstance(error, KeyboardInterrupt)
        self.close()
        if isinstance(error, NoWorkerError | NoValidWorkerError):
            raise TemporaryError(
                f"The workers were lost, and none came within {error.timeout:g} seconds. "
                "Run the same command again; finished work is kept."
            ) from error
        is_cut_off = isinstance(error, FutureCancelledError) and "connection-lost" in error.reason
        if is_cut_off or isinstance(error, CommClosedError):
            raise TemporaryError(
                "The connection to the scheduler was lost. "
                "Run the same command again; finished work is kept."
            ) from error

    def _notice_lost_worker(self, event: tuple[float, Any]) -> None:
        """Log a worker's unexpected end. Dask's own log would too, but it is silenced."""
        _, message = event
        if message.get("action") == "remove-worker" and not message["expected"]:
            threading.Timer(_SECONDS_TO_NOTICE_A_STOP, self._log_loss, [message["worker"]]).start()

    def _log_loss(self, worker: str) -> None:
        if not self._is_interrupted:
            log.warning("Worker %s was lost. Its unfinished tasks go to others.", worker)


def connect(
    scheduler: PathLike | Client | None = None,
    *,
    workers: int | None = None,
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
    scheduler
        A running scheduler: its address, such as ``tls://head:8786``; its scheduler file, which is
        waited for; or a Dask client of it, which stays open. It and its workers are checked.
    workers
        Local workers. By default one per usable core, as far as memory allows.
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
    check_choice(scheduler, workers, cluster_file, memory, wait, tls_ca_file, tls_cert, tls_key)
    if wait is None:
        wait = _DEFAULT_WAIT if cluster_file is None else _DEFAULT_WAIT_IN_A_QUEUE

    stack = ExitStack()
    try:
        for name in ("distributed", "tornado", "bokeh"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)  # What matters arrives as an exception.
        if scheduler is not None:
            if isinstance(scheduler, Client):
                address, security = _address_of_client(scheduler), scheduler.security
            else:
                address = _read_address(scheduler, wait)
                address, security = _with_security(address, tls_ca_file, tls_cert, tls_key)
            client = _join_scheduler(stack, address, security, wait)
            _wait_for_workers(client, 1, wait, f"Start some for the scheduler {address}")
            check_versions(client)
        else:
            stack.enter_context(dask.config.set(_DASK_SETTINGS))
            stack.enter_context(dask.config.set({"distributed.scheduler.no-workers-timeout": wait}))
            if cluster_file is None:
                client = _connect_local(stack, workers, memory)
            else:
                client = _connect_queued(stack, cluster_file, wait)
    except BaseException:
        call_uninterrupted(stack.close)
        raise
    return client


def check_choice(
    scheduler: PathLike | Client | None = None,
    workers: int | None = None,
    cluster_file: PathLike | None = None,
    memory: str | None = None,
    wait: float | None = None,
    tls_ca_file: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> None:
    """Refuse arguments of `connect` that are wrong on any machine."""
    kinds = (str, os.PathLike, Location, Client, type(None))
    check_type("scheduler", scheduler, kinds, "an address, a scheduler file or a Dask client")
    is_local = workers is not None or memory is not None
    chosen = [is_local, scheduler is not None, cluster_file is not None]
    if chosen.count(True) > 1:
        raise DistlbpError(
            "Choose one of local workers (`workers`, `memory`), a running scheduler (`scheduler`) "
            "and a cluster file (`cluster_file`). The last two set their own workers and memory."
        )
    if (scheduler is None or isinstance(scheduler, Client)) and (
        tls_ca_file or tls_cert or tls_key
    ):
        raise DistlbpError(
            "TLS files are for `scheduler`, as an address or a file. Other clusters have their own."
        )
    if wait is not None and not 0 < wait < math.inf:
        raise DistlbpError(f"The wait for workers must be a positive number of seconds: {wait:g}.")


def _address_of_client(client: Client) -> str:
    if client.status != "running" or client.scheduler is None:
        raise DistlbpError(f"The Dask client is {client.status}. Give one that is running.")
    return str(client.scheduler.address)


def _read_address(scheduler: PathLike, wait: float) -> str:
    """An address as it is, or the one in a scheduler file. A new scheduler has yet to write it."""
    if isinstance(scheduler, str):
        is_path = "/" in scheduler and "://" not in scheduler
        if not (is_path or scheduler.lower().endswith(".json") or os.path.isfile(scheduler)):
            return scheduler
    file = Location.of(scheduler)
    give_up_at = time.monotonic() + wait
    if not file.exists():
        log.info("Waiting for the scheduler file %s.", file)
    while not (file.exists() and file.size()):
        if time.monotonic() > give_up_at:
            raise TemporaryError(
                f"No scheduler wrote {file} within {wait:g} seconds. Start one with that "
                "--scheduler-file, or raise `wait`."
            )
        time.sleep(0.1)
    try:
        return str(json.loads(file.read())["address"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DistlbpError(
            f"{file} is not a scheduler file, as `dask scheduler --scheduler-file` writes."
        ) from error


def _with_security(
    address: str, ca_file: PathLike | None, cert: PathLike | None, key: PathLike | None
) -> tuple[str, Security]:
    """The address with its protocol, and credentials: those given, or else Dask's configured."""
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
    return address, security


def _join_scheduler(stack: ExitStack, address: str, security: Any, wait: float) -> Client:
    try:
        timeout = min(wait, _MAX_SECONDS_TO_ANSWER)
        return _OwningClient(address, stack, security=security, timeout=timeout)
    except (OSError, RuntimeError, ValueError) as error:
        # Dask tries a scheduler that is away until the time is up, but not one that refuses it.
        kind = TemporaryError if "Timed out" in str(error) else DistlbpError
        raise kind(
            f"Cannot join the scheduler {address}: {str(error).rstrip('.')}. Check that it runs, "
            "its address (such as tls://head:8786) and the TLS credentials."
        ) from error


def _spill_early(limit: int) -> dask.config.set:
    """Lower the share of a worker's `limit` bytes at which Dask spills results to disk.

    Dask counts the results alone, and so would spill too late on a small worker.
    """
    share = min(0.6, max(0.1, 0.85 - _WORKER_OVERHEAD / limit))
    return dask.config.set({"distributed.worker.memory.target": share})


def _connect_local(stack: ExitStack, workers: int | None, memory: str | None) -> Client:
    count, limit = plan_local_workers(workers, memory)
    stack.enter_context(_spill_early(limit))
    client = call_uninterrupted(
        lambda: _OwningClient(_start_local_cluster(stack, count, limit), stack)
    )
    log.info("Dashboard: %s", client.dashboard_link)
    return client


def plan_local_workers(workers: int | None, memory: str | None) -> tuple[int, int]:
    """How many workers to start, and the bytes that each may use."""
    try:
        limit = None if memory is None else min(parse_worker_memory(memory), MEMORY_LIMIT)
    except ValueError as error:
        raise DistlbpError(f"The memory per worker {error}, but is {memory!r}.") from error
    if workers is None:
        workers = max(1, min(CPU_COUNT, MEMORY_LIMIT // (limit or _DEFAULT_WORKER_MEMORY)))
    most = max(1, min(_MAX_WORKERS_PER_CORE * CPU_COUNT, MEMORY_LIMIT // MIN_WORKER_MEMORY))
    if not 1 <= workers <= most:
        raise DistlbpError(
            f"Cannot start {workers} workers: this machine ({CPU_COUNT} cores, "
            f"{format_bytes(MEMORY_LIMIT)}) can run from 1 to {most}."
        )
    return workers, limit or MEMORY_LIMIT // workers


def _start_local_cluster(stack: ExitStack, workers: int, memory_limit: int) -> LocalCluster:
    """Start single-threaded workers on loopback, with TLS. `stack` stops them."""
    spill_parent = dask.config.get("temporary-directory", None)
    spill_folder = stack.enter_context(temporary_folder(spill_parent))
    stack.enter_context(dask.config.set({"temporary-directory": str(spill_folder)}))
    stack.enter_context(_restore_environment())  # A nanny sets it again on restarting its worker.
    try:
        with _restore_environment():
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
def _restore_environment() -> Iterator[None]:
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


def _connect_queued(stack: ExitStack, cluster_file: PathLike, wait: float) -> Client:
    description = read_cluster_file(cluster_file)
    limit = parse_worker_memory(description.options["memory"]) // description.options["processes"]
    stack.enter_context(_spill_early(limit))
    cluster, keeper = call_uninterrupted(lambda: start_queued_cluster(stack, description))
    client = _OwningClient(cluster, stack)
    _wait_for_workers(
        client,
        description.minimum_jobs * description.options["processes"],
        wait,
        "See whether the queue is busy or the jobs ask for too much, and whether the nodes can "
        "reach this machine and the cluster file's shared_temp_directory",
        keeper,
    )
    return client


def _wait_for_workers(
    client: Client,
    expected: int,
    wait: float,
    advice: str,
    keeper: JobKeeper | None = None,
) -> None:
    """Return once work can begin. Workers that are still missing then join midway.

    `advice` is for the error if none comes. The `keeper` of queued jobs may know why.
    """
    give_up_at = time.monotonic() + wait
    deadline = give_up_at
    reported = None
    while True:
        present = min(len(client.nthreads()), expected)
        if present != reported:
            report(WAITING_FOR_WORKERS, present, expected)
            reported = present
            deadline = give_up_at
            if present:
                deadline = min(give_up_at, time.monotonic() + _SECONDS_FOR_STRAGGLERS)
        if present == expected:
            return
        if keeper and keeper.fault:
            raise keeper.fault
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if not present:
        reason = f" The queue's reason: {keeper.reasons}." if keeper and keeper.reasons else ""
        raise TemporaryError(
            f"No worker came within {wait:g} seconds.{reason} {advice}, or raise `wait`."
        )
    report(WAITING_FOR_WORKERS, present, present)
    log.info("Starting with %d of %d workers; the others join as they come.", present, expected)


def check_workers(
    client: Client, readable: Sequence[Location], writable: Sequence[Location]
) -> None:
    """Check that the cluster has this version of distlbp, and its workers the driver's files.

    For as long as `client` is open, a worker that joins later gets no task until it has passed
    the same check. If it fails, it is shut down with a warning and the work goes on.

    Parameters
    ----------
    readable
        Files and folders that tasks will read. Those that the driver cannot read are left
        for their reader to report.
    writable
        Folders that tasks will write. They need not exist, and are not created.

    Raises
    ------
    DistlbpError
        Naming the workers that fail, and why.
    """
    requirements = Requirements(readable=readable, writable=writable)
    present = check_cluster(client, requirements)

    def on_arrival(address: str) -> None:
        _run_in_background(lambda: _admit_or_retire(client, address, requirements))

    hold_new_workers(client, present, on_arrival)


def _admit_or_retire(client: Client, address: str, requirements: Requirements) -> None:
    try:
        faults = find_faults(client, [address], requirements)
        if not faults:
            admit_worker(client, address)
            return
    except Exception as error:
        faults = {address: f"could not be checked: {error!r}."}
    # The run may have ended meanwhile, and there is nobody to raise an error to.
    with suppress(Exception):
        if client.status == "running" and address in worker_descriptions(client):
            message = describe_faults(client, faults)
            log.warning("%s It was shut down, and the work goes on.", message)
            client.retire_workers([address], close_workers=True)


def _run_in_background(check: Callable[[], None]) -> None:
    def run() -> None:
        try:
            check()
        finally:
            atexit.unregister(thread.join)

    # A call never returns if its client closes meanwhile, and must not keep Python alive.
    thread = threading.Thread(target=run, daemon=True)
    # At exit, a check gets a little time to remove its test file from the output folder.
    atexit.register(thread.join, _SECONDS_TO_FINISH_A_CHECK)
    thread.start()
