"""Worker jobs for SLURM, PBS, SGE and LSF, written by dask-jobqueue."""

import getpass
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta

from distlbp.cluster.cluster_file import ClusterFile
from distlbp.cluster.dask_internals import import_jobqueue
from distlbp.cluster.local import LOOPBACK_HTTP
from distlbp.errors import DistlbpError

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
_LISTINGS = {
    "slurm": ["squeue", "--all", "--noheader", "--format=%i", "--user"],
    "pbs": ["qstat", "-u"],
    "sge": ["qstat", "-u"],
    "lsf": ["bjobs", "-u"],
}
#: A job for another cluster or server is not in this one's list.
_ELSEWHERE = re.compile(r"^#SBATCH +(-M|--cluster)|^#PBS +-q +\S*@", re.MULTILINE)
_NOT_FOR_JOBS = ("name", "log_directory", "shared_temp_directory", "scheduler_options")


def job_class(cluster: ClusterFile) -> Any:
    if cluster.system is None:
        raise DistlbpError(
            f"The cluster file {cluster.location} describes no workers. "
            f"Add one table out of {', '.join(_DIRECTIVES)}."
        )
    return getattr(import_jobqueue(), f"{cluster.system.upper()}Cluster").job_cls


def option(cluster: ClusterFile, key: str) -> Any:
    """A value of the workers' table or, failing that, of the user's Dask configuration."""
    return cluster.options.get(key) or dask.config.get(f"jobqueue.{cluster.system}.{key}", None)


def worker_job(
    cluster: ClusterFile, name: str, addresses: Sequence[str], settings: Path, log: Path
) -> Any:
    """One job, not yet submitted, for the scheduler that has these addresses.

    Its workers read `settings`, a Dask configuration file with `FIND_DRIVER` beside it.
    """
    make = job_class(cluster)
    python = _shell_word(os.path.expanduser(option(cluster, "python") or sys.executable))
    address = shlex.quote(addresses[0])
    if len(addresses) > 1:
        script, patience = settings.with_name(FIND_DRIVER), option(cluster, "death_timeout")
        seconds = parse_timedelta(patience or 60)
        address = f"$({python} {shlex.join([str(script), str(seconds), *addresses])}) || exit"
    arguments = ["--no-dashboard", "--dashboard-address", LOOPBACK_HTTP]
    for argument in option(cluster, "worker_extra_args"):
        # Dask users write both ["--lifetime", "55m"] and ["--lifetime 55m"].
        arguments += argument.split(maxsplit=1) if argument.startswith("-") else [argument]
    options = {key: value for key, value in cluster.options.items() if key not in _NOT_FOR_JOBS}
    options |= {
        "job_name": cluster.options.get("name", "distlbp-worker"),
        "python": python,
        "worker_extra_args": [_shell_word(argument) for argument in arguments],
        "job_extra_directives": [
            *_DIRECTIVES[str(cluster.system)],
            *option(cluster, "job_extra_directives"),
        ],
        "job_script_prologue": [
            "umask 077",
            f"exec >>{shlex.quote(str(log))} 2>&1",
            f"trap 'echo \"{JOB_ENDED} $?\"' EXIT",
            *option(cluster, "job_script_prologue"),
            f"export DASK_CONFIG={shlex.quote(str(settings))}",
            f"distlbp_driver={address}",
        ],
    }
    if spill := option(cluster, "local_directory"):
        options["local_directory"] = _shell_word(os.path.expanduser(spill))
    return make('"$distlbp_driver"', name=name, **options)


def left_the_queue(cluster: ClusterFile, jobs: list[Any]) -> list[Any]:
    """Those of the submitted jobs that no longer wait or run; none if the queue does not say."""
    try:
        listing = subprocess.run(
            [*_LISTINGS[str(cluster.system)], getpass.getuser()],
            # These variables would hide jobs.
            env={name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")},
            capture_output=True,
            text=True,
            timeout=20,
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    if listing.returncode and "No unfinished job" not in listing.stderr:  # LSF's empty list.
        return []
    # SGE keeps a job that could not start, in the state Eqw.
    alive = re.findall(r"^ *(\d+)\b(?!.* Eqw )", listing.stdout, re.MULTILINE)
    return [
        job for job in jobs if job.job_id not in alive and not _ELSEWHERE.search(job.job_header)
    ]


def _shell_word(text: str) -> str:
    """Quote for the shell, leaving only variables such as $TMPDIR for the node to fill in."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", text)
    return "".join(
        f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts) if part
    )
