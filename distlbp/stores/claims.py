"""One writer to an output at a time, on any file system, whatever became of the last one.

A writer puts down a claim and then looks for others. Of two writers, at least one therefore sees
the other, without locks, which object stores lack.
"""

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import IO, Any

import psutil

from distlbp.errors import DistlbpError, TemporaryError
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location
from distlbp.outputs import check_outside_stores, is_store
from distlbp.runtime.progress import log
from distlbp.stores.read import stored_kind

CLAIM_PREFIX = ".claim-"
HEARTBEAT_SECONDS = 5.0
#: A claim from another machine that misses this many heartbeats was left by a dead run.
_MISSED_HEARTBEATS = 6


@dataclass(frozen=True)
class Owner:
    """Names a process among those of all machines. `started` tells a reused process id."""

    machine: list[str]
    pid: int
    started: float | None


@dataclass(frozen=True)
class LockToken:
    """Lets a task check that its run still holds the claim, since a task may outlive its run."""

    output: Location
    #: A file that is written once, and that a later writer deletes. The claim's own file would not
    #: do: a delayed renewal could bring that back.
    file: Location

    def confirm(self) -> None:
        """Raise an error if another run has taken over the output."""
        if not self.file.exists():
            raise TemporaryError(f"Another run took over {self.output} while this one stood still.")
        _stop_on_a_lost_worker()

    def guard(self, location: Location) -> Location:
        """The same place, where a file appears only if the claim outlasts its writing."""
        return _Guarded(location.url, self)


@dataclass(frozen=True)
class _Guarded(Location):
    """A place whose files check the token before they get their names.

    A later writer removes the token and then all unfinished files, so no write slips in between.
    """

    token: LockToken

    def __truediv__(self, name: str) -> Location:
        return self.token.guard(super().__truediv__(name))

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with super().create() as stream:
            yield stream
            self.token.confirm()


def _stop_on_a_lost_worker() -> None:
    """A worker that loses its scheduler closes, but its task runs on while another redoes it."""
    if "distributed" not in sys.modules:
        return
    from distributed import Reschedule, Status, get_worker

    try:
        status = get_worker().status
    except ValueError:  # This is no task.
        return
    if status in (Status.closing, Status.closed):
        raise Reschedule


class Claim:
    """A file beside an output that names the process which is writing it."""

    def __init__(self, output: Location) -> None:
        place = output.followed()
        inside = place / "record"
        beside = place.parent
        #: The folders where claims on this output may lie, and how their names begin.
        self.prefixes = {inside: CLAIM_PREFIX, beside: f".{place.name}{CLAIM_PREFIX}"}
        # A store is replaced whole. A gallery stays, so every name for it leads to a claim inside.
        stays = beside == place or (is_store(place) and stored_kind(place) == "gallery")
        folder = inside if stays else beside
        self.location = folder / f"{self.prefixes[folder]}{uuid.uuid4().hex}"
        self.token = LockToken(output, folder / f"{self.location.name}_token")
        self.released = threading.Event()

    def confirm(self) -> None:
        """Refuse to go on if another writer took over while this process was suspended."""
        self.token.confirm()

    def write(self) -> None:
        renewal = {**asdict(this_process()), "attempt": job_attempt(), "heartbeat": time.time()}
        self.location.write(json.dumps(renewal).encode())

    def keep_alive(self) -> None:
        """Renew the claim until it is released, so that other machines see that it is in use."""
        while not self.released.wait(HEARTBEAT_SECONDS):
            # A full disk is for the real writes to report.
            with suppress(DistlbpError):
                self.confirm()
                self.write()


@contextmanager
def claiming(output: Location) -> Iterator[Claim]:
    """Hold the only claim on an output. Refuses one that a running process is writing."""
    check_outside_stores(output)
    claim = Claim(output)
    claim.write()
    heartbeat = threading.Thread(target=claim.keep_alive, daemon=True)
    try:
        claim.token.file.write()
        heartbeat.start()
        for folder, prefix in claim.prefixes.items():
            # Sorted, so a living rival's claim refuses this writer before its token comes up.
            for name in folder.names():
                if name.startswith(prefix) and not name.startswith(claim.location.name):
                    _displace(folder / name, output)
        output.followed().remove_unfinished()
        yield claim
    finally:
        claim.released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        claim.token.file.remove()
        claim.location.remove()


def _displace(rival: Location, output: Location) -> None:
    """Remove another writer's claim or token, unless that writer is still running."""
    owner = _read_owner(rival)
    if owner is not None and _is_running(owner, rival):
        raise TemporaryError(
            f"Process {owner['pid']} on {owner['machine'][0]} is writing {output}. "
            "Wait for it, stop it, or choose another output."
        )
    rival.remove_unfinished()
    rival.remove()


def _is_running(claim: dict[str, Any], rival: Location) -> bool:
    if was_requeued(claim.get("attempt", "")):
        return False
    owner = Owner(claim["machine"], claim["pid"], claim["started"])
    on_this_machine = is_running_here(owner)
    return is_renewed(rival, owner) if on_this_machine is None else on_this_machine


def this_process() -> Owner:
    return Owner(machine=_machine(), pid=os.getpid(), started=_start_time(os.getpid()))


def is_running_here(owner: Owner) -> bool | None:
    """Whether the process runs on this machine, or None if this machine cannot tell."""
    if owner.machine != _machine():
        return None
    started = _start_time(owner.pid)
    if started is None:
        return False
    # Another start time means a reused process id, or a clock that has been set.
    return True if started == owner.started else None


def is_renewed(file: Location, owner: Owner) -> bool:
    """Whether a process still rewrites its JSON file at each heartbeat.

    Clocks differ between machines, so this watches for a change instead of reading the time.
    """
    log.info("Checking whether the run on %s is still alive.", owner.machine[0])
    first = _read_owner(file)
    for _ in range(_MISSED_HEARTBEATS * 5):
        time.sleep(HEARTBEAT_SECONDS / 5)
        latest = _read_owner(file)
        if latest is None or latest != first:
            return latest is not None
    return False


def _read_owner(location: Location) -> dict[str, Any] | None:
    try:
        return dict(json.loads(location.read()))
    except (FileNotFoundError, ValueError):  # A power cut can leave an empty file.
        return None


def process_tag() -> str:
    """Names this process among those of all machines."""
    return f"{fingerprint(_machine())[:12]}-{os.getpid()}"


def has_ended(tag: str) -> bool:
    """Whether the process with this tag is known to be gone. Only its own machine knows."""
    machine, _, pid = tag.partition("-")
    return process_tag().startswith(machine) and _start_time(int(pid)) is None


def slurm_job() -> str | None:
    """The id of the SLURM job that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def job_attempt() -> str:
    """Names the SLURM job that this process is in, and counts its restarts. Blank outside one."""
    if slurm_job() is None:
        return ""
    job = fingerprint([os.environ.get("SLURM_CLUSTER_NAME", ""), slurm_job()])
    return f"{job[:12]}_{os.environ.get('SLURM_RESTART_COUNT', 0)}"


def was_requeued(attempt: str) -> bool:
    """Whether this process is in a later attempt at the same job, on whichever node."""
    job, _, restarts = attempt.partition("_")
    own_job, _, own_restarts = job_attempt().partition("_")
    return bool(job) and job == own_job and int(restarts) < int(own_restarts)


def _machine() -> list[str]:
    """Containers may share a host name without sharing process ids."""
    return [socket.gethostname(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]]


def _start_time(pid: int) -> float | None:
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except psutil.NoSuchProcess:
        return None
