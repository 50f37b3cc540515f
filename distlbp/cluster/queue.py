"""Questions to the queue system: which jobs wait and why, and whether one could ever start."""

import getpass
import math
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
_PLACING_OPTION = re.compile(
    r"(?<!\S)(--time-min|--time|--partition|--clusters?|-[tpM])[= ]*['\"]?([^\s'\"]+)"
)
_LONG_NAMES = {"-t": "--time", "-p": "--partition", "-M": "--clusters", "--cluster": "--clusters"}


@dataclass(frozen=True)
class SlurmJob:
    """A job's number, and the name of its cluster if that is known."""

    number: str
    cluster: str = ""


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


def read_submission(printed: str) -> SlurmJob:
    """The job that ``sbatch --parsable`` has queued. It names only a cluster that was asked for."""
    number, _, cluster = printed.split()[-1].partition(";")
    return SlurmJob(number, cluster or _own_cluster())


def look_up_job(job: SlurmJob) -> QueuedJob | None:
    """Any user's SLURM job. None if its queue does not say, as when it is another site's."""
    listing = _ask([*_SQUEUE, *_cluster_option(job), f"--jobs={job.number}"])
    if listing is None or (listing.returncode and "Invalid job id" not in listing.stderr):
        return None
    return _parse_jobs(listing.stdout).get(job.number, QueuedJob("ended"))


def cancel_job(job: SlurmJob) -> None:
    _ask(["scancel", *_cluster_option(job), job.number])


def _cluster_option(job: SlurmJob) -> list[str]:
    """Only for another cluster: the option needs SLURM's database, which many sites lack."""
    if not job.cluster or job.cluster == _own_cluster():
        return []
    return [f"--clusters={job.cluster}"]


def _own_cluster() -> str:
    """The name of the cluster that SLURM's commands address here; empty if they do not say."""
    found = re.search(r"(?m)^ClusterName *= *(\S+)", _output(["scontrol", "show", "config"]))
    return found[1] if found else ""


def find_refusal(sbatch: Sequence[str], script: str) -> str | None:
    """Why SLURM could never start the job of this command and script, if so. Nothing is queued."""
    answer = _ask([*sbatch, "--test-only"], script)
    if answer is None:
        return None
    if answer.returncode:
        is_hopeless = _HOPELESS_REFUSAL.search(answer.stderr)
        return " ".join(answer.stderr.split()) if is_hopeless else None
    partition = re.search(r" in partition (\S+)", answer.stderr)
    return _find_excess_time(_sbatch_options(sbatch, script), partition[1]) if partition else None


def _find_excess_time(options: dict[str, str], partition: str) -> str | None:
    """SLURM's test passes a job whose walltime is beyond its partition's limit."""
    walltime = options.get("--time-min") or options.get("--time", "")
    if "," in options.get("--partition", ""):  # Another of them may allow it.
        return None
    cluster = [f"--clusters={options['--clusters']}"] if "--clusters" in options else []
    listing = _output(["sinfo", *cluster, "--all", "--noheader", "--format=%R|%l"])
    limits = dict(re.findall(r"(?m)^(\S+)\|(\S+)", listing))
    limit = limits.get(partition, "")
    asked = _minutes(walltime)
    allowed = _minutes(limit)
    if asked is None or allowed is None or asked <= allowed:
        return None
    # A quality of service with this flag lifts the limit, and this job may get it.
    if "PartitionTimeLimit" in _output(["sacctmgr", "-nP", "show", "qos", "format=flags"]):
        return None
    return f"The walltime {walltime} is beyond the limit of the partition {partition}, {limit}."


def _sbatch_options(sbatch: Sequence[str], script: str) -> dict[str, str]:
    """The values that a job gets for the options of its time and place, by their long names."""
    header = " ".join(re.findall(r"(?m)^#SBATCH +([^#\n]*)", script))
    options = {}
    for name, value in _PLACING_OPTION.findall(" ".join([header, *sbatch])):  # The last counts.
        options[_LONG_NAMES.get(name, name)] = value
    return options


def _minutes(walltime: str) -> int | None:
    """A time in any of SLURM's forms, rounded up as SLURM does. None for any other text.

    >>> [_minutes(text) for text in ("90", "5:30", "04:00:00", "2-12", "1-00:30", "infinite")]
    [90, 6, 240, 3600, 1470, None]
    """
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", walltime):
        return None
    days, _, clock = walltime.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    begins_with_hours = bool(days) or len(numbers) == 3
    units = (3600, 60, 1) if begins_with_hours else (60, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(days or 0) * 1440 + math.ceil(seconds / 60)


def refusal_kind(message: str) -> type[DistlbpError]:
    """The error to raise for a submission that the queue refused with this message."""
    return TemporaryError if _PASSING_REFUSAL.search(message) else DistlbpError


def _output(command: list[str]) -> str:
    """What a command prints; nothing if it fails."""
    answer = _ask(command)
    return answer.stdout if answer and not answer.returncode else ""


def _ask(command: list[str], text: str = "") -> "subprocess.CompletedProcess[str] | None":
    # These variables would hide jobs and partitions.
    hiding = ("SQUEUE_", "SINFO_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(hiding)}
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
