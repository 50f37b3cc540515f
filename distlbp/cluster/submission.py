"""The driver itself as a SLURM job."""

import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from dask.utils import parse_bytes

from distlbp.cluster.cluster_file import ClusterFile, read_cluster_file
from distlbp.cluster.job_scripts import job_class
from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log

_DEFAULTS: dict[str, Any] = {"name": "distlbp", "cores": 1, "memory": "4GB", "log_directory": "."}
_FROM_WORKERS = ("queue", "account", "log_directory", "job_script_prologue")
_SBATCH_OPTIONS = {
    "name": "--job-name",
    "cores": "--cpus-per-task",
    "queue": "--partition",
    "account": "--account",
    "walltime": "--time",
}
_CHOICES_OF_CLUSTER = {"--cluster", "--scheduler", "--workers", "--memory"}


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
    description = read_cluster_file(cluster_file)
    if not arguments:
        raise DistlbpError("Nothing to submit. Name a command, such as: run SOURCE --out DIR")
    if description.system not in ("slurm", None):
        raise DistlbpError(
            f"Only SLURM can queue the driver, but {description.location} describes "
            f"{description.system}. Put the distlbp command in a job script of your own."
        )
    if not shutil.which("sbatch"):
        raise DistlbpError("This machine has no sbatch command. Submit from a SLURM login node.")
    inherited = {key: value for key, value in description.options.items() if key in _FROM_WORKERS}
    driver = _DEFAULTS | inherited | description.driver
    logs = _log_folder(driver["log_directory"])
    queued = subprocess.run(
        _sbatch_command(driver, logs),
        input=os.fsencode(_script(driver, _with_cluster(arguments, description))),
        capture_output=True,
        umask=0o077,  # SLURM creates the log with the submitter's mask.
    )
    if queued.returncode:
        reason = queued.stderr.decode(errors="replace").strip()
        raise DistlbpError(f"The queue refused the driver's job: {reason}")
    job_id = queued.stdout.decode().split()[-1].partition(";")[0]
    log.info("Log: %s", logs / f"distlbp-{job_id}.log")
    return job_id


def _log_folder(path: str) -> Location:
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


def _with_cluster(arguments: Sequence[str], description: ClusterFile) -> list[str]:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = {argument.partition("=")[0] for argument in arguments[:end]}
    if description.system is None or options & _CHOICES_OF_CLUSTER:
        return list(arguments)
    job_class(description)  # Without dask-jobqueue, fail now and not after hours in the queue.
    return [*arguments[:end], "--cluster", description.location.url, *arguments[end:]]


def _sbatch_command(driver: dict[str, Any], logs: Location) -> list[str]:
    """Resources go on the command line, where no value can be taken for anything else."""
    return [
        *("sbatch", "--parsable", "--requeue", "--open-mode=append", "--ntasks=1"),
        f"--output={logs.url.replace('%', '%%')}/distlbp-%j.log",
        f"--mem={math.ceil(parse_bytes(driver['memory']) / 2**20)}M",
        *(f"{flag}={driver[key]}" for key, flag in _SBATCH_OPTIONS.items() if key in driver),
    ]


def _script(driver: dict[str, Any], arguments: Sequence[str]) -> str:
    lines = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH {directive}" for directive in driver.get("job_extra_directives", ())),
        *driver.get("job_script_prologue", ()),
        # With exec, SLURM's SIGTERM finds no shell that would end the job before its clean-up.
        f"exec {shlex.join([sys.executable, '-m', 'distlbp', *arguments])}",
    ]
    return "\n".join(lines) + "\n"
