"""How a run is doing: each attempt keeps a record in the run's folder, and `status` reads them.

An attempt writes only a file of its own, so two that overlap lose nothing.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, TypedDict

from pydantic import BaseModel

from distlbp.cluster.queue import SlurmJob, look_up_job
from distlbp.errors import DistlbpError, without_passwords
from distlbp.experiment.settings import require_path
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import StepTracker, listening, log, set_context
from distlbp.stores import claims
from distlbp.stores.runs import RESULTS, read_results

if TYPE_CHECKING:
    from distlbp.experiment.estimate import Estimate
    from distlbp.experiment.time_left import TimeLeft

#: The folder, within a run's, of the attempts' records.
STATUS = ".distlbp-status"
#: A record that is older than this is a dead attempt's, however the machines' clocks differ.
_MOST_CLOCK_ERROR = 600

State = Literal["waiting", "running", "finished", "failed", "dead"]


class Status(TypedDict):
    """What `status` says of a run. A value that is not known, or does not apply, is None.

    Attributes
    ----------
    state : ``waiting`` in a queue, ``running``, ``finished``, ``failed`` with an error or by a
        signal, or ``dead`` without a word, as after SIGKILL or the loss of its node
    reason : why it waits, or why it ended
    stage, done, total : the step that it is or was in, and how far that has come
    stage_seconds_left : of that step, at its pace so far
    seconds_left : of the whole run, roughly
    machine, job : where the latest attempt ran, and its SLURM job
    cost : the number of `attempts`, and the sums of their `seconds` and `core_seconds`
    """

    state: State
    reason: str | None
    stage: str | None
    done: int | None
    total: int | None
    stage_seconds_left: float | None
    seconds_left: float | None
    machine: str | None
    job: str | None
    cost: dict[str, float]


class _Record(BaseModel, defer_build=True):
    """The file of one attempt, or of a job that was queued and may not have begun."""

    state: Literal["waiting", "running", "finished", "failed"]
    updated: float
    owner: claims.Owner | None = None
    job: str | None = None
    #: The SLURM cluster of the job, whose number means nothing in another.
    cluster: str = ""
    reason: str | None = None
    stage: str | None = None
    done: int | None = None
    total: int | None = None
    stage_seconds_left: float | None = None
    seconds_left: float | None = None
    #: Of a queued job: the estimated seconds, by a stage's name and its contender's label.
    planned: dict[str, float] = {}
    seconds: float = 0.0
    core_seconds: float = 0.0


class Attempt:
    """One process's go at a run. It renews its record at every heartbeat."""

    def __init__(self, out: Location) -> None:
        from distlbp.runtime.tasks import thread_count

        self.out = out
        self.steps = StepTracker()
        #: Set when the work begins, which may be after a wait for workers.
        self.time_left: TimeLeft | None = None
        self._file = _new_record_file(out)
        self._count_threads = thread_count
        self._threads = thread_count()
        self._counted_at = time.monotonic()
        self._record = _Record(
            state="running",
            updated=time.time(),
            job=claims.slurm_job(),
            cluster=os.environ.get("SLURM_CLUSTER_NAME", ""),
        )
        self._lock = threading.Lock()
        self._ended = threading.Event()

    def cost(self) -> dict[str, float]:
        """Of this attempt so far, and of all earlier ones."""
        self.save()
        return _total_cost(list(_read_records(self.out).values()))

    def planned_seconds(self) -> dict[str, float]:
        """What `submit` estimated for each stage, if it queued this job."""
        job = self._record.job
        records = _read_records(self.out).values() if job else ()
        return next((each.planned for each in records if each.job == job and each.planned), {})

    def save(self) -> None:
        with self._lock:
            if not self._ended.is_set():
                self._write()

    def keep_alive(self) -> None:
        while not self._ended.wait(claims.HEARTBEAT_SECONDS):
            with suppress(Exception):  # The cluster may be closing.
                self._threads = self._count_threads()
            self.save()

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            self._ended.set()
            self._record.state = "finished" if error is None else "failed"
            self._record.reason = None if error is None else _describe_error(error)
            self._write()

    def _write(self) -> None:
        record = self._record
        now = time.monotonic()
        record.seconds += now - self._counted_at
        record.core_seconds += (now - self._counted_at) * self._threads
        self._counted_at = now
        record.updated = time.time()
        record.owner = claims.this_process()
        step = self.steps.current()
        if step:
            record.stage = step.event.title
            record.done = step.event.done
            record.total = step.event.total
            record.stage_seconds_left = step.seconds_left
        if self.time_left:
            record.seconds_left = self.time_left.seconds(step, self._threads)
        with suppress(DistlbpError):  # A full disk or an outage is for the real writes to report.
            self._file.write(json.dumps(record.model_dump()).encode())


_attempt: ContextVar[Attempt | None] = ContextVar("distlbp_attempt", default=None)


@contextmanager
def recording(out: Location) -> Iterator[Attempt]:
    """Record the enclosed code as an attempt at the run in `out`, unless it is part of one."""
    outer = _attempt.get()
    if outer and outer.out == out:
        yield outer
        return
    (out / STATUS).remove_unfinished()
    attempt = Attempt(out)
    attempt.save()
    threading.Thread(target=attempt.keep_alive, daemon=True).start()
    try:
        with set_context(_attempt, attempt), listening(attempt.steps):
            yield attempt
    except BaseException as error:
        attempt.end(error)
        raise
    attempt.end(None)


def record_submission(out: Location, job: SlurmJob, estimate: "Estimate") -> None:
    """Note that a SLURM job has been queued for the run in `out`, and how long it should take."""
    planned = {f"{each['stage']} {each['label']}": each["seconds"] for each in estimate["stages"]}
    record = _Record(state="waiting", updated=time.time(), job=job.number, cluster=job.cluster)
    record.planned = planned
    record.seconds_left = estimate["seconds"]
    _new_record_file(out).write(record.model_dump_json().encode())


def status(folder: PathLike) -> Status:
    """Say whether a run is waiting, running, finished, failed or dead, how far it is, and its cost.

    It works on any machine that sees the folder, and writes nothing. To call a run on another
    machine dead, it first watches for half a minute.

    Parameters
    ----------
    folder : the output folder of a run
    """
    out = require_path(folder, "folder")
    records = _read_records(out)
    if not records:
        return _status_without_records(out)
    newest_first = sorted(records, key=lambda file: records[file].updated, reverse=True)
    # A second attempt that the first one refused is newer, but says less.
    living = next((file for file in newest_first if _is_alive(records[file], file)), None)
    if living:
        return _as_status(records[living], "running", None, list(records.values()))
    records = _read_records(out)  # An attempt may have ended while it was watched.
    attempts = [record for record in records.values() if record.state != "waiting"]
    begun_jobs = {attempt.job for attempt in attempts}
    queued = [record for record in records.values() if record.job not in begun_jobs]
    latest = max([*attempts, *queued], key=lambda record: record.updated)
    return _as_status(latest, *_state_without_process(latest), attempts)


def _new_record_file(out: Location) -> Location:
    return out / STATUS / f"{uuid.uuid4().hex}.json"


def _describe_error(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return f"Stopped by {str(error) or 'Ctrl-C'}."
    if isinstance(error, DistlbpError):
        return str(error)
    return without_passwords(f"{type(error).__name__}: {error}")


def _read_records(out: Location) -> dict[Location, _Record]:
    records = {}
    for name in (out / STATUS).names():
        file = out / STATUS / name
        try:
            records[file] = _Record.model_validate(json.loads(file.read()))
        except (OSError, ValueError):  # A power cut can leave an empty file.
            log.info("%s is damaged, so that attempt is not counted.", file)
    return records


def _is_alive(record: _Record, file: Location) -> bool:
    if record.state != "running" or record.owner is None:
        return False
    on_this_machine = claims.is_running_here(record.owner)
    if on_this_machine is not None:
        return on_this_machine
    age = abs(time.time() - record.updated)
    if age < 3 * claims.HEARTBEAT_SECONDS:
        return True
    if age > _MOST_CLOCK_ERROR:
        return False
    return claims.is_renewed(file, record.owner) and json.loads(file.read())["state"] == "running"


def _state_without_process(record: _Record) -> tuple[State, str | None]:
    """The state of a run that no process is working on, and the reason for it."""
    if record.state == "finished":
        return "finished", None
    job = look_up_job(SlurmJob(record.job, record.cluster)) if record.job else None
    if job and job.state == "waiting":  # For the first time, or after a requeue.
        return "waiting", f"The queue's reason: {job.reason}."
    if record.state == "failed":
        return "failed", record.reason
    if record.state == "running":
        return "dead", "It ended without a word, as after a kill or the loss of its machine."
    if job is None:
        return "waiting", "This machine cannot ask the job's queue, so it may also have ended."
    if job.state == "running":
        return "running", None
    return "dead", f"The job ended before the run began. See its log, distlbp-{record.job}.log."


def _status_without_records(out: Location) -> Status:
    """Saved results say that their run finished, and how long its last attempt took."""
    if not (out / RESULTS).exists():
        raise DistlbpError(f"No run is recorded in {out}. Give the folder of `distlbp run --out`.")
    run = read_results(out)["run"]
    seconds = max(run.get("seconds", {}).values(), default=0.0)
    core_seconds = seconds * run.get("threads", 1)
    record = _Record(state="finished", updated=0, seconds=seconds, core_seconds=core_seconds)
    return _as_status(record, "finished", None, [record])


def _as_status(record: _Record, state: State, reason: str | None, every: list[_Record]) -> Status:
    is_running = state == "running"
    has_stage = state != "finished"
    return Status(
        state=state,
        reason=reason,
        stage=record.stage if has_stage else None,
        done=record.done if has_stage else None,
        total=record.total if has_stage else None,
        stage_seconds_left=record.stage_seconds_left if is_running else None,
        seconds_left=record.seconds_left if is_running or state == "waiting" else None,
        machine=record.owner.machine[0] if record.owner else None,
        job=record.job,
        cost=_total_cost(every),
    )


def _total_cost(records: list[_Record]) -> dict[str, float]:
    attempts = [record for record in records if record.state != "waiting"]
    return {
        "attempts": len(attempts),
        "seconds": round(sum(attempt.seconds for attempt in attempts), 2),
        "core_seconds": round(sum(attempt.core_seconds for attempt in attempts), 2),
    }
