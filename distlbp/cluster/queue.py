"""Questions to the queue system: which jobs wait and why, and whether one could ever start."""

import getpass
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from distlbp.errors import DistlbpError, TemporaryError

_SQUEUE = ["squeue", "--all", "--noheader", "--format=%i|%T|%r"]
_LIST_COMMANDS = {
    "slurm": [*_SQUEUE, "--user"],
    "pbs": ["qstat", "-u"],
    "sge": ["qstat", "-u"],
    "lsf": ["bjobs", "-u"],
}
_SECONDS_TO_ANSWER = 20
#: SLURM's reasons for a wait that no free node will end. They are in its manual of squeue.
_HOPELESS_REASON = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
    r"|QOSMin\w+"
)
#: What `sbatch` says of a job that asks for what the site does not have or allow.
_HOPELESS_REFUSAL = re.compile(
    r"invalid|unrecognized option|can not be satisfied|than permitted|configuration is not avail",
    re.IGNORECASE,
)
#: What `sbatch` says when its controller is away, or the user has too many jobs just now.
_PASSING_REFUSAL = re.compile(r"Unable to contact|timed out|temporarily|MaxSubmit|SubmitJobsLimit")
#: A job for another cluster or server is not in this one's list.
_FOR_ANOTHER_CLUSTER = re.compile(r"^#SBATCH +(-M|--cluster)|^#PBS +-q +\S*@", re.MULTILINE)


@dataclass(frozen=True)
class QueuedJob:
    """What the queue says of a job. Only SLURM's answers tell waiting from running."""

    state: Literal["waiting", "running", "ended"]
    reason: str = ""

    @property
    def can_never_start(self) -> bool:
        return self.state == "waiting" and bool(_HOPELESS_REASON.fullmatch(self.reason))


def look_up_own_jobs(system: str, jobs: Sequence[Any]) -> dict[str, QueuedJob]:
    """By id, those of these jobs of dask-jobqueue's about which the queue gives an answer."""
    listing = _ask([*_LIST_COMMANDS[system], getpass.getuser()])
    if listing is None:
        return {}
    if listing.returncode and "No unfinished job" not in listing.stderr:  # LSF's empty list.
        return {}
    listed = _parse_jobs(listing.stdout)
    return {
        job.job_id: listed.get(job.job_id, QueuedJob("ended"))
        for job in jobs
        if not _FOR_ANOTHER_CLUSTER.search(job.job_header)
    }


def look_up_job(job_id: str) -> QueuedJob | None:
    """Any user's SLURM job. None if the queue does not say."""
    listing = _ask([*_SQUEUE, f"--jobs={job_id}"])
    if listing is None or (listing.returncode and "Invalid job id" not in listing.stderr):
        return None
    return _parse_jobs(listing.stdout).get(job_id, QueuedJob("ended"))


def find_refusal(sbatch: Sequence[str], script: str) -> str | None:
    """Why SLURM could never start the job of this command and script, if so. Nothing is queued."""
    answer = _ask([*sbatch, "--test-only"], script)
    if answer and answer.returncode and _HOPELESS_REFUSAL.search(answer.stderr):
        return " ".join(answer.stderr.split())
    return None


def refusal_kind(message: str) -> type[DistlbpError]:
    """The error to raise for a submission that the queue refused with this message."""
    return TemporaryError if _PASSING_REFUSAL.search(message) else DistlbpError


def _ask(command: list[str], text: str = "") -> "subprocess.CompletedProcess[str] | None":
    # These variables would hide jobs.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    try:
        return subprocess.run(
            command,
            input=text,
            env=environment,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_SECONDS_TO_ANSWER,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None


def _parse_jobs(listing: str) -> dict[str, QueuedJob]:
    jobs = {}
    for line in listing.splitlines():
        job_id = re.match(r" *(\d+)\b", line)
        # SGE keeps a job that could not start, in the state Eqw.
        if job_id and " Eqw " not in line:
            _, is_waiting, reason = line.partition("|PENDING|")
            jobs[job_id[1]] = QueuedJob("waiting" if is_waiting else "running", reason.strip())
    return jobs
