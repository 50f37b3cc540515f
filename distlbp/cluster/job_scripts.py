"""Job scripts and the queue system's commands.

dask-jobqueue writes the workers' scripts, for SLURM, PBS, SGE and LSF. The driver can be a job too,
on SLURM.
"""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_bytes, parse_timedelta

from distlbp.cluster.cluster_file import LOOPBACK_HTTP, ClusterFile, read_cluster_file
from distlbp.cluster.dask_internals import import_jobqueue
from distlbp.cluster.queue import (
    SlurmJob,
    cancel_job,
    find_refusal,
    look_up_job,
    read_submission,
    refusal_kind,
)
from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log

#: The last line of a job's log, however the script ended.
JOB_ENDED = "The job ended with status"
FIND_DRIVER = "find_driver.py"

# A job opens its own log, for its owner only; the queue system's copy would be open to all.
_DIRECTIVES = {
    "slurm": ["-o /dev/null"],
    "pbs": ["-o /dev/null", "-j oe"],
    "sge": ["-o /dev/null", "-S /bin/bash"],
    "lsf": ["-o /dev/null"],
}
#: Keys of the workers' table that distlbp handles itself, and does not pass to dask-jobqueue.
_OWN_KEYS = ("name", "log_directory", "shared_temp_directory", "scheduler_options")

_DRIVER_DEFAULTS: dict[str, Any] = {
    "name": "distlbp",
    "cores": 1,
    "memory": "4GB",
    "log_directory": ".",
}
#: The driver's job takes these from the workers' table, unless its own has them.
_INHERITED_KEYS = ("queue", "account", "log_directory", "job_script_prologue")
_SBATCH_OPTIONS = {
    "name": "--job-name",
    "cores": "--cpus-per-task",
    "queue": "--partition",
    "account": "--account",
    "walltime": "--time",
}
_CLUSTER_FLAGS = {"--cluster", "--scheduler", "--workers", "--memory"}


def job_class(cluster: ClusterFile) -> Any:
    """dask-jobqueue's class for a job of this queue system."""
    if cluster.system is None:
        raise DistlbpError(
            f"The cluster file {cluster.location} describes no workers. "
            f"Add one table out of {', '.join(_DIRECTIVES)}."
        )
    return getattr(import_jobqueue(), f"{cluster.system.upper()}Cluster").job_cls


def worker_option(cluster: ClusterFile, key: str) -> Any:
    """A value of the workers' table or, failing that, of the user's Dask configuration."""
    return cluster.options.get(key) or dask.config.get(f"jobqueue.{cluster.system}.{key}", None)


def make_worker_job(
    cluster: ClusterFile, name: str, addresses: Sequence[str], settings: Path, log_file: Path
) -> Any:
    """One job, not yet submitted, for the scheduler that has these addresses.

    Its workers read `settings`, a Dask configuration file with `FIND_DRIVER` beside it.
    """
    make_job = job_class(cluster)
    python = _quote_keeping_variables(
        os.path.expanduser(worker_option(cluster, "python") or sys.executable)
    )
    address = shlex.quote(addresses[0])
    if len(addresses) > 1:
        script = settings.with_name(FIND_DRIVER)
        seconds = parse_timedelta(worker_option(cluster, "death_timeout") or 60)
        address = f"$({python} {shlex.join([str(script), str(seconds), *addresses])}) || exit"
    arguments = ["--no-dashboard", "--dashboard-address", LOOPBACK_HTTP]
    for argument in worker_option(cluster, "worker_extra_args"):
        # Dask users write both ["--lifetime", "55m"] and ["--lifetime 55m"].
        arguments += argument.split(maxsplit=1) if argument.startswith("-") else [argument]
    options = {key: value for key, value in cluster.options.items() if key not in _OWN_KEYS}
    options |= {
        "job_name": cluster.options.get("name", "distlbp-worker"),
        "python": python,
        "worker_extra_args": [_quote_keeping_variables(argument) for argument in arguments],
        "job_extra_directives": [
            *_DIRECTIVES[str(cluster.system)],
            *worker_option(cluster, "job_extra_directives"),
        ],
        "job_script_prologue": [
            "umask 077",
            f"exec >>{shlex.quote(str(log_file))} 2>&1",
            f"trap 'echo \"{JOB_ENDED} $?\"' EXIT",
            *worker_option(cluster, "job_script_prologue"),
            f"export DASK_CONFIG={shlex.quote(str(settings))}",
            f"distlbp_driver={address}",
        ],
    }
    spill_folder = worker_option(cluster, "local_directory")
    if spill_folder:
        options["local_directory"] = _quote_keeping_variables(os.path.expanduser(spill_folder))
    return make_job('"$distlbp_driver"', name=name, **options)


def _quote_keeping_variables(text: str) -> str:
    """Quote for the shell, leaving only variables such as $TMPDIR for the node to fill in."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", text)
    words = []
    for index, part in enumerate(parts):
        is_variable = index % 2 == 1
        if is_variable:
            words.append(f'"{part}"')
        elif part:
            words.append(shlex.quote(part))
    return "".join(words)


def submit(arguments: Sequence[str], cluster_file: PathLike) -> str:
    """Queue ``distlbp ARGUMENTS`` as a SLURM job, and return its id.

    The job runs in the current folder with this Python, and SLURM may requeue it. Its log,
    ``distlbp-ID.log``, is readable by its owner only.

    Parameters
    ----------
    arguments
        A command line, such as ``["run", "faces", "--out", "results"]``. ``--cluster`` and the
        cluster file are added, unless the file describes no workers or `arguments` chooses them.
    cluster_file
        Its ``driver`` table gives the job's resources.
    """
    return queue_driver(arguments, read_cluster_file(cluster_file)).number


def queue_driver(arguments: Sequence[str], description: ClusterFile) -> SlurmJob:
    """Queue the driver's job for a command line, as `submit` describes."""
    if not arguments:
        raise DistlbpError("Nothing to submit. Name a command, such as: run SOURCE --out DIR")
    if description.system not in ("slurm", None):
        raise DistlbpError(
            f"Only SLURM can queue the driver, but {description.location} describes "
            f"{description.system}. Put the distlbp command in a job script of your own."
        )
    if not shutil.which("sbatch"):
        raise DistlbpError("This machine has no sbatch command. Submit from a SLURM login node.")
    inherited = {key: value for key, value in description.options.items() if key in _INHERITED_KEYS}
    driver = _DRIVER_DEFAULTS | inherited | description.driver
    logs = _make_log_folder(driver["log_directory"])
    completed = add_cluster_flag(arguments, description)
    sbatch = _sbatch_command(driver, logs)
    script = _driver_script(driver, completed)
    # A site may accept a job that it can never start, and leave it in the queue.
    refusal = find_refusal(sbatch, script)
    if refusal:
        raise DistlbpError(f"The queue refused the driver's job: {refusal}")
    if completed != list(arguments):
        check_worker_jobs(description)
    queued = subprocess.run(
        sbatch,
        input=os.fsencode(script),
        capture_output=True,
        umask=0o077,  # SLURM creates the log with the submitter's mask.
    )
    if queued.returncode:
        reason = queued.stderr.decode(errors="replace").strip()
        raise refusal_kind(reason)(f"The queue refused the driver's job: {reason}")
    job = read_submission(queued.stdout.decode())
    found = look_up_job(job)
    if found and found.can_never_start:  # A test does not hold a job to all the site's limits.
        cancel_job(job)
        raise DistlbpError(
            f"The driver's job can never start, and was cancelled. The queue's reason: "
            f"{found.reason}. Change what the table driver of {description.location} asks for."
        )
    log.info("Log: %s", logs / f"distlbp-{job.number}.log")
    return job


def check_worker_jobs(description: ClusterFile) -> None:
    """Refuse workers' jobs that could never start. Only SLURM is asked, and nothing is queued."""
    unused = Path(os.devnull)
    job = make_worker_job(description, "job1", ["tls://127.0.0.1:1"], unused, unused)
    refusal = description.system == "slurm" and find_refusal(["sbatch"], job.job_script())
    if refusal:
        raise DistlbpError(f"The queue would refuse the workers' jobs: {refusal}")


def _make_log_folder(path: str) -> Location:
    """SLURM fails a job without a word if it cannot open the log, so make sure that it can."""
    folder = Location.of(os.path.expandvars(path))
    try:
        folder.make_folder()
        usable = os.access(folder.url, os.W_OK) and "\\" not in folder.url
    except OSError:
        usable = False
    if not usable:
        raise DistlbpError(
            f"SLURM cannot write the log in {folder}. In the cluster file, set log_directory to "
            "a writable folder without a backslash in its name."
        )
    return folder


def add_cluster_flag(arguments: Sequence[str], description: ClusterFile) -> list[str]:
    """Add ``--cluster``, unless the file describes no workers or the arguments choose others."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = {argument.partition("=")[0] for argument in arguments[:end]}
    if description.system is None or options & _CLUSTER_FLAGS:
        return list(arguments)
    return [*arguments[:end], "--cluster", description.location.url, *arguments[end:]]


def _sbatch_command(driver: dict[str, Any], logs: Location) -> list[str]:
    """Resources go on the command line, where no value can be taken for anything else."""
    return [
        "sbatch",
        "--parsable",
        "--requeue",
        "--open-mode=append",
        "--ntasks=1",
        f"--output={logs.url.replace('%', '%%')}/distlbp-%j.log",
        f"--mem={math.ceil(parse_bytes(driver['memory']) / 2**20)}M",
        *(f"{flag}={driver[key]}" for key, flag in _SBATCH_OPTIONS.items() if key in driver),
    ]


def _driver_script(driver: dict[str, Any], arguments: Sequence[str]) -> str:
    lines = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH {directive}" for directive in driver.get("job_extra_directives", ())),
        *driver.get("job_script_prologue", ()),
        # With exec, SLURM's SIGTERM finds no shell that would end the job before its clean-up.
        f"exec {shlex.join([sys.executable, '-m', 'distlbp', *arguments])}",
    ]
    return "\n".join(lines) + "\n"
