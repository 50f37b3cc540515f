"""A scheduler in this process, and the right number of worker jobs in a queue.

Dask's own scaling does not replace a lost job of several processes, and leaves a refused
submission in a log where nobody sees it.
"""

import asyncio
import itertools
import logging
import math
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import dask
import psutil
import yaml
from distributed import Scheduler, Security, SpecCluster

from distlbp.cluster import find_driver
from distlbp.cluster.cluster_file import LOOPBACK_HTTP, ClusterFile
from distlbp.cluster.dask_internals import CountDeathsOnce, DrainConnections
from distlbp.cluster.job_scripts import (
    FIND_DRIVER,
    JOB_ENDED,
    job_class,
    make_worker_job,
    worker_option,
)
from distlbp.cluster.queue import QueuedJob, look_up_own_jobs, refusal_kind
from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stores.scratch import temporary_folder

_POLL_SECONDS = 0.5
#: The queue is asked about jobs that have not connected: soon after a submission, then seldom.
_SECONDS_UNTIL_FIRST_QUERY = 5
_SECONDS_BETWEEN_QUERIES = 60
#: A nanny restarts a killed worker well within this time.
_SECONDS_UNTIL_LOST = 30
#: Stages pause for the driver, and a job that is cancelled means another wait in the queue.
_SECONDS_UNTIL_SURPLUS = 60
#: A job whose workers lasted this long resets the delay before the next submission.
_SECONDS_UNTIL_STABLE = 60
_MAX_RETRY_SECONDS = 300
_FAILURES_BEFORE_GIVING_UP = 3


@dataclass
class _SubmittedJob:
    """A job of dask-jobqueue's, its log, and when its workers were first and last connected."""

    handle: Any
    log: Path
    first_seen: float | None = None
    last_seen: float = math.inf

    def log_tail(self) -> str:
        """The end of the job's log, if it has started."""
        try:
            with self.log.open("rb") as stream:
                stream.seek(max(0, self.log.stat().st_size - 2000))
                return "\n".join(stream.read().decode(errors="replace").splitlines()[-6:])
        except OSError:
            return ""


class JobKeeper:
    """Submits, replaces and cancels jobs. Its coroutines run on the scheduler's event loop."""

    def __init__(
        self,
        cluster: ClusterFile,
        scheduler: Scheduler,
        logs: Path,
        make_job: Callable[[str, Path], Any],
    ) -> None:
        #: Why no worker will ever come, once that is clear.
        self.fault: DistlbpError | None = None
        #: The queue's reasons for the jobs that wait, as last given.
        self.reasons = ""
        self._cluster = cluster
        self._scheduler = scheduler
        self._logs = logs
        self._make_job = make_job
        self._jobs: dict[str, _SubmittedJob] = {}
        self._names = (f"job{number}" for number in itertools.count(1))
        self._any_connected = False
        self._failures = 0
        self._wanted = cluster.minimum_jobs
        now = time.monotonic()
        self._retry_at = now
        self._query_at = now
        self._all_needed_at = now
        self._stopping = asyncio.Event()

    async def start(self) -> None:
        self._task = asyncio.create_task(self._manage_jobs())

    async def stop(self) -> None:
        # Not cancelled: a submission that is cut short leaves a job whose id nobody knows.
        self._stopping.set()
        try:
            await self._task
        finally:
            await asyncio.gather(*[self._cancel(name) for name in self._jobs])

    async def _manage_jobs(self) -> None:
        while not self._stopping.is_set() and not self.fault:
            try:
                await self._drop_lost_jobs()
                self._wanted = self._jobs_wanted()
                await self._submit_up_to(self._wanted)
                await self._cancel_surplus(self._wanted)
            except Exception as error:  # Nobody awaits this task until the run is over.
                self._record_failure(f"Cannot manage the jobs: {error!r}", is_fatal=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _POLL_SECONDS)

    def _workers_by_job(self) -> dict[str, list[Any]]:
        workers: dict[str, list[Any]] = {}
        for worker in self._scheduler.workers.values():
            job_name = str(worker.name).partition("-")[0]  # Its processes are job1-0, job1-1, ...
            workers.setdefault(job_name, []).append(worker)
        return workers

    def _jobs_wanted(self) -> int:
        needed = math.ceil(self._scheduler.adaptive_target() / self._cluster.options["processes"])
        return min(max(needed, self._cluster.minimum_jobs), self._cluster.maximum_jobs)

    async def _drop_lost_jobs(self) -> None:
        answers = {}
        awaited = [job.handle for job in self._jobs.values() if job.first_seen is None]
        if awaited and time.monotonic() > self._query_at:
            answers = await asyncio.to_thread(look_up_own_jobs, str(self._cluster.system), awaited)
            self._query_at = time.monotonic() + _SECONDS_BETWEEN_QUERIES
            self._log_reasons(answers)
        now = time.monotonic()
        connected = self._workers_by_job()
        for name, job in list(self._jobs.items()):
            answer = answers.get(job.handle.job_id, QueuedJob("running"))
            if name in connected:
                self._any_connected = True
                job.first_seen = job.first_seen or now
                job.last_seen = now
            elif answer.can_never_start:
                await self._cancel(name)
                self._record_failure(
                    f"Job {job.handle.job_id} can never start. The queue's reason: "
                    f"{answer.reason}. Change what {self._cluster.location} asks for.",
                    is_fatal=True,
                )
            elif (
                answer.state == "ended"
                or now - job.last_seen > _SECONDS_UNTIL_LOST
                or JOB_ENDED in job.log_tail()
            ):
                await self._cancel(name)
                self._record_lost_job(job)

    def _log_reasons(self, answers: dict[str, QueuedJob]) -> None:
        # SLURM's reason is None until it has looked at a job.
        reasons = ", ".join(sorted({job.reason for job in answers.values()} - {"", "None"}))
        if reasons and reasons != self.reasons:
            log.info("Workers' jobs wait in the queue. Its reason: %s.", reasons)
        self.reasons = reasons

    def _record_lost_job(self, job: _SubmittedJob) -> None:
        job_id = job.handle.job_id
        if job.first_seen is not None:
            log.warning("Job %s has lost its workers.", job_id)
            if job.last_seen - job.first_seen < _SECONDS_UNTIL_STABLE:
                self._back_off()
            else:
                self._failures = 0
            return
        tail = job.log_tail()
        if tail:
            cause = f"Its log ends:\n{tail}"
        else:
            cause = (
                f"It wrote no log. Check that the nodes can write to {self._logs}, "
                "and ask the queue system why the job ended."
            )
        self._record_failure(f"Job {job_id} ended before its workers connected. {cause}")

    def _back_off(self) -> None:
        # Jobs end together, as on preemption. The delay doubles once for all of them.
        delay = 2 ** (self._failures // self._wanted)
        self._retry_at = time.monotonic() + min(delay, _MAX_RETRY_SECONDS)
        self._failures += 1

    def _record_failure(self, message: str, *, is_fatal: bool = False) -> None:
        """Warn if the cluster has ever worked. Otherwise give up, now or after a few failures."""
        self._back_off()
        if self._any_connected:
            log.warning("%s", message)
        elif is_fatal or self._failures >= _FAILURES_BEFORE_GIVING_UP * self._cluster.minimum_jobs:
            self.fault = refusal_kind(message)(message) if is_fatal else DistlbpError(message)

    async def _submit_up_to(self, wanted: int) -> None:
        while len(self._jobs) < wanted and time.monotonic() >= self._retry_at:
            if self._stopping.is_set():
                return
            name = next(self._names)
            path = self._logs / f"{name}.log"
            try:
                handle = self._make_job(name, path)
                await handle.start()
            except (OSError, RuntimeError, ValueError) as error:
                reason = str(error).rpartition("stderr:\n")[2].strip() or str(error)
                if self._jobs:  # Probably a limit on jobs per user; those queued can do the work.
                    log.warning("The queue refused a further job: %s", reason)
                    self._retry_at = time.monotonic() + _MAX_RETRY_SECONDS
                else:
                    self._record_failure(f"The queue refused the job: {reason}", is_fatal=True)
                return
            self._jobs[name] = _SubmittedJob(handle, path)
            self._query_at = time.monotonic() + _SECONDS_UNTIL_FIRST_QUERY

    async def _cancel_surplus(self, wanted: int) -> None:
        if len(self._jobs) <= wanted:
            self._all_needed_at = time.monotonic()
        elif time.monotonic() - self._all_needed_at > _SECONDS_UNTIL_SURPLUS:
            workers = self._workers_by_job()
            idle = [
                name
                for name in self._jobs
                if not any(worker.processing for worker in workers.get(name, ()))
            ]
            queued_first = sorted(idle, key=lambda name: name in workers)
            for name in queued_first[: len(self._jobs) - wanted]:
                if name in workers:
                    await self._scheduler.retire_workers([w.address for w in workers[name]])
                await self._cancel(name)

    async def _cancel(self, name: str) -> None:
        await self._jobs.pop(name).handle.close()


def start_queued_cluster(
    stack: ExitStack, description: ClusterFile
) -> tuple[SpecCluster, JobKeeper]:
    """Start a scheduler with TLS and begin to submit jobs. `stack` cancels and removes all."""
    command = job_class(description).submit_command
    if not shutil.which(command):
        raise DistlbpError(
            f"{description.location} describes a {str(description.system).upper()} cluster, but "
            f"this machine has no {command} command. Run distlbp on the cluster's login node."
        )
    # Not `cache_folder`: many sites point XDG_CACHE_HOME at a disk that only one node sees.
    shared_parent = worker_option(description, "shared_temp_directory") or "~/.cache/distlbp"
    with _folder_for_jobs(shared_parent) as parent:
        shared = stack.enter_context(temporary_folder(parent))
    logs = shared
    log_parent = worker_option(description, "log_directory")
    if log_parent:
        with _folder_for_jobs(log_parent) as parent:
            logs = Path(tempfile.mkdtemp(prefix="distlbp-", dir=parent))
        log.info("Workers' logs: %s", logs)
    security = Security.temporary()
    settings = _write_worker_settings(shared, security)
    Location.of(shared / FIND_DRIVER).write(Path(find_driver.__file__).read_bytes())

    cluster = _start_scheduler(description, security)
    stack.callback(cluster.close)
    scheduler = cast(Scheduler, cluster.scheduler)
    scheduler.add_plugin(CountDeathsOnce(scheduler))
    scheduler.add_plugin(DrainConnections(scheduler))
    addresses = _addresses_for_workers(scheduler)
    keeper = JobKeeper(
        description,
        scheduler,
        logs,
        lambda name, path: make_worker_job(description, name, addresses, settings, path),
    )
    cluster.sync(keeper.start)
    stack.callback(cluster.sync, keeper.stop)
    port = scheduler.service_ports["dashboard"]
    log.info("Dashboard: http://127.0.0.1:%d/status on %s", port, socket.gethostname())
    return cluster, keeper


def _addresses_for_workers(scheduler: Scheduler) -> list[str]:
    if scheduler.contact_address:
        return [scheduler.contact_address]
    # Of several, the first is loopback, for the driver's own client. No other machine can use it.
    first, *others = (listener.contact_address for listener in scheduler.listeners)
    return others or [first]


@contextmanager
def _folder_for_jobs(parent: str) -> Iterator[str]:
    """Make the folder, and explain any failure to write in it."""
    location = Location.of(os.path.expandvars(parent))
    try:
        location.make_folder()
        yield location.url
    except OSError as error:
        raise DistlbpError(
            f"Cannot make a folder in {location}: {error.strerror}. The cluster file's "
            "shared_temp_directory and log_directory must be folders that every node can write."
        ) from error


def _write_worker_settings(folder: Path, security: Security) -> Path:
    """Write this process's Dask configuration, with the credentials, for workers to read."""
    certificate = folder / find_driver.CERTIFICATE
    key = folder / find_driver.KEY
    settings = folder / "dask.yaml"
    credentials = security.get_tls_config_for_role("worker")
    Location.of(certificate).write(credentials["cert"].encode())
    Location.of(key).write(credentials["key"].encode())
    pair = {"cert": str(certificate), "key": str(key)}
    tls = {"ca-file": str(certificate), "worker": pair, "client": pair}
    merged = dask.config.merge(
        dask.config.get("distributed"), {"comm": {"require-encryption": True, "tls": tls}}
    )
    Location.of(settings).write(yaml.safe_dump({"distributed": merged}).encode())
    return settings


def _own_addresses() -> list[str]:
    """This machine's IPv4 addresses, loopback first.

    Dask would offer only the one that leads to the internet, which nodes may not reach.
    """
    working = [name for name, state in psutil.net_if_stats().items() if state.isup]
    found = psutil.net_if_addrs()
    addresses = dict.fromkeys(
        each.address
        for name in working
        for each in found.get(name, ())
        if each.family == socket.AF_INET and not each.address.startswith("127.")
    )
    return ["127.0.0.1", *addresses]


def _start_scheduler(description: ClusterFile, security: Security) -> SpecCluster:
    options: dict[str, Any] = {"protocol": "tls://", "port": 0, "dashboard_address": LOOPBACK_HTTP}
    options |= description.options.get("scheduler_options", {})
    if "host" not in options:
        options.setdefault("interface", worker_option(description, "interface"))
        if not options["interface"]:
            options["host"] = _own_addresses()
    try:
        return SpecCluster(
            scheduler={
                "cls": Scheduler,
                "options": {**options, "security": security, "dashboard": True},
            },
            security=security,
            silence_logs=logging.CRITICAL + 1,
        )
    except RuntimeError as error:
        raise DistlbpError(
            f"The scheduler did not start: {error.__cause__ or error}. "
            f"Check interface and scheduler_options in {description.location}."
        ) from error
