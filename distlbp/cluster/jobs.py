"""Keeps the right number of worker jobs in the queue.

Dask's own scaling does not replace a lost job of several processes, and leaves a refused
submission in a log where nobody sees it.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Scheduler

from distlbp.cluster.cluster_file import ClusterFile
from distlbp.cluster.job_scripts import JOB_ENDED, left_the_queue
from distlbp.runtime.progress import log

_SECONDS_BETWEEN_LOOKS = 0.5
#: The queue is asked about jobs that have not connected: soon after a submission, then seldom.
_SECONDS_UNTIL_ASKING, _SECONDS_BETWEEN_ASKING = 5, 60
#: A nanny restarts a killed worker well within this time.
_SECONDS_UNTIL_LOST = 30
#: Stages pause for the driver, and a job given back means another wait in the queue.
_SECONDS_UNTIL_SURPLUS = 60
_SECONDS_UNTIL_PROVEN = 60
_LONGEST_RETRY_DELAY = 300
_FAILURES_BEFORE_GIVING_UP = 3


@dataclass
class _Job:
    handle: Any
    log: Path
    first_seen: float | None = None
    last_seen: float = math.inf

    def last_words(self) -> str:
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
        self.fault: str | None = None
        self._cluster, self._scheduler = cluster, scheduler
        self._logs, self._make_job = logs, make_job
        self._jobs: dict[str, _Job] = {}
        self._names = (f"job{number}" for number in itertools.count(1))
        self._any_connected = False
        self._failures = 0
        self._retry_at = self._ask_at = self._all_needed_at = time.monotonic()
        self._stopping = asyncio.Event()

    async def start(self) -> None:
        self._task = asyncio.create_task(self._keep())

    async def stop(self) -> None:
        # Not cancelled: a submission that is cut short leaves a job whose id nobody knows.
        self._stopping.set()
        try:
            await self._task
        finally:
            await asyncio.gather(*map(self._cancel, list(self._jobs)))

    async def _keep(self) -> None:
        while not self._stopping.is_set() and not self.fault:
            try:
                await self._drop_lost_jobs()
                wanted = self._jobs_wanted()
                await self._submit_up_to(wanted)
                await self._give_back_beyond(wanted)
            except Exception as error:  # Nobody awaits this task until the run is over.
                self._note_failure(f"Cannot manage the jobs: {error!r}", hopeless=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _SECONDS_BETWEEN_LOOKS)

    def _workers_by_job(self) -> dict[str, list[Any]]:
        workers: dict[str, list[Any]] = {}
        for worker in self._scheduler.workers.values():
            workers.setdefault(str(worker.name).partition("-")[0], []).append(worker)
        return workers

    def _jobs_wanted(self) -> int:
        needed = math.ceil(self._scheduler.adaptive_target() / self._cluster.options["processes"])
        return min(max(needed, self._cluster.minimum_jobs), self._cluster.maximum_jobs)

    async def _drop_lost_jobs(self) -> None:
        ended = []
        awaited = [job.handle for job in self._jobs.values() if job.first_seen is None]
        if awaited and time.monotonic() > self._ask_at:
            ended = await asyncio.to_thread(left_the_queue, self._cluster, awaited)
            self._ask_at = time.monotonic() + _SECONDS_BETWEEN_ASKING
        now, connected = time.monotonic(), self._workers_by_job()
        for name, job in list(self._jobs.items()):
            if name in connected:
                self._any_connected = True
                job.first_seen, job.last_seen = job.first_seen or now, now
            elif (
                job.handle in ended
                or now - job.last_seen > _SECONDS_UNTIL_LOST
                or JOB_ENDED in job.last_words()
            ):
                await self._cancel(name)
                if job.first_seen is None:
                    cause = (
                        f"Its log ends:\n{words}"
                        if (words := job.last_words())
                        else f"It wrote no log. Check that the nodes can write to {self._logs}, "
                        "and ask the queue system why the job ended."
                    )
                    self._note_failure(
                        f"Job {job.handle.job_id} ended before its workers connected. {cause}"
                    )
                    continue
                log.warning("Job %s has lost its workers.", job.handle.job_id)
                if job.last_seen - job.first_seen < _SECONDS_UNTIL_PROVEN:
                    self._back_off()
                else:
                    self._failures = 0

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + min(2**self._failures, _LONGEST_RETRY_DELAY)
        self._failures += 1

    def _note_failure(self, message: str, *, hopeless: bool = False) -> None:
        self._back_off()
        if self._any_connected:
            log.warning("%s", message)
        elif hopeless or self._failures >= _FAILURES_BEFORE_GIVING_UP * self._cluster.minimum_jobs:
            self.fault = message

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
                    self._retry_at = time.monotonic() + _LONGEST_RETRY_DELAY
                else:
                    self._note_failure(f"The queue refused the job: {reason}", hopeless=True)
                return
            self._jobs[name] = _Job(handle, path)
            self._ask_at = time.monotonic() + _SECONDS_UNTIL_ASKING

    async def _give_back_beyond(self, wanted: int) -> None:
        if len(self._jobs) <= wanted:
            self._all_needed_at = time.monotonic()
        elif time.monotonic() - self._all_needed_at > _SECONDS_UNTIL_SURPLUS:
            workers = self._workers_by_job()
            idle = [
                name
                for name in self._jobs
                if not any(worker.processing for worker in workers.get(name, ()))
            ]
            queued_first = sorted(idle, key=workers.__contains__)
            for name in queued_first[: len(self._jobs) - wanted]:
                if name in workers:
                    await self._scheduler.retire_workers([w.address for w in workers[name]])
                await self._cancel(name)

    async def _cancel(self, name: str) -> None:
        await self._jobs.pop(name).handle.close()
