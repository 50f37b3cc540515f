"""The cluster file: which queue system, and what to ask of it. Keys are dask-jobqueue's."""

import datetime
import difflib
import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import yaml
from dask.utils import parse_bytes

from distlbp.cluster.settings import LEAST_MEMORY
from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike

Table = dict[str, Any]
#: Each returns the value in its proper type, or raises ValueError saying what it should be.
Readers = dict[str, Callable[[Any], Any]]

_MOST_BYTES = 2**20


@dataclass(frozen=True)
class ClusterFile:
    location: Location
    #: "slurm", "pbs", "sge" or "lsf"; None if the file describes only the driver's job.
    system: str | None
    #: The workers' table, without the counts of jobs.
    options: Table
    minimum_jobs: int
    maximum_jobs: int
    driver: Table


def _line(value: Any) -> str:
    # TOML reads an unquoted 04:00:00 as a time of day.
    if type(value) not in (str, int, datetime.time) or not str(value).isprintable():
        raise ValueError("one line of text")
    return str(value)


def _word(value: Any) -> str:
    """Text that can stand unquoted in the header of any queue system's job script."""
    if not re.fullmatch(r"[\w.,:=@+*/\[\]-]+", word := _line(value)):
        raise ValueError("one word, without spaces, quotes or shell characters")
    return word


def _count(value: Any) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", str(value)):
        raise ValueError("a whole number from 1")
    return int(value)


def _size(value: Any) -> str:
    try:
        enough = parse_bytes(_line(value)) >= LEAST_MEMORY
    except ValueError:
        enough = False
    if not enough:
        raise ValueError("a size of at least 250MB with its unit, such as '16GB'")
    return str(value)


def _flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def _lines(value: Any) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value
    if not isinstance(lines, list):
        raise ValueError("a list of lines")
    return [_line(line) for line in lines]


def _scheduler_options(value: Any) -> Table:
    addresses = dict.fromkeys(("host", "interface", "contact_address", "dashboard_address"), _word)
    return _read_table("scheduler_options", value, {**addresses, "port": _count})


_JOB: Readers = {
    "cores": _count,
    "memory": _size,
    "queue": _word,
    "walltime": _word,
    "name": _word,
    "log_directory": _line,
    "job_extra_directives": _lines,
    "job_script_prologue": _lines,
}
_WORKER_JOB: Readers = {
    **_JOB,
    **dict.fromkeys(("jobs", "minimum_jobs", "maximum_jobs", "processes", "death_timeout"), _count),
    **dict.fromkeys(("python", "shebang", "local_directory", "shared_temp_directory"), _line),
    **dict.fromkeys(("worker_extra_args", "job_directives_skip"), _lines),
    "interface": _word,
    "worker_command": _word,
    "scheduler_options": _scheduler_options,
}
_SYSTEMS: dict[str, Readers] = {
    "slurm": {**_WORKER_JOB, "account": _word, "job_cpu": _count, "job_mem": _word},
    "pbs": {**_WORKER_JOB, "account": _word, "resource_spec": _word},
    "sge": {**_WORKER_JOB, "project": _word, "resource_spec": _word},
    "lsf": {
        **_WORKER_JOB,
        "project": _word,
        "ncpus": _count,
        "mem": _count,
        "lsf_units": _word,
        "use_stdin": _flag,
    },
}
_DRIVER: Readers = {**_JOB, "account": _word}


def read_cluster_file(path: PathLike) -> ClusterFile:
    """Read and check a cluster file: YAML if it is named ``.yaml`` or ``.yml``, else TOML."""
    location = Location.of(path)
    try:
        return _describe(location, _parse(location))
    except OSError as error:
        raise DistlbpError(
            f"Cannot read the cluster file {location}: {error.strerror or error}."
        ) from error
    except (DistlbpError, ValueError, yaml.YAMLError) as error:
        raise DistlbpError(f"In the cluster file {location}: {error}") from error


def _parse(location: Location) -> Any:
    if location.size() > _MOST_BYTES:
        raise DistlbpError("it is over 1 MB, which no description of a cluster needs.")
    text = location.read().decode("utf-8-sig")
    if location.name.lower().endswith((".yaml", ".yml")):
        # Every value stays text: YAML's own types would turn 12:00:00 into 43200.
        return yaml.load(text, yaml.BaseLoader)
    return tomllib.loads(text)


def _describe(location: Location, document: Any) -> ClusterFile:
    tables = _entries("the file", document, [*_SYSTEMS, "driver", "jobqueue"])
    tables |= _entries("jobqueue", tables.pop("jobqueue", {}), [*_SYSTEMS, "driver"])
    systems = [name for name in tables if name in _SYSTEMS]
    if len(systems) > 1 or not tables:
        raise DistlbpError(
            f"it needs one table out of {', '.join(_SYSTEMS)}, "
            f"but has {' and '.join(systems) or 'none'}."
        )
    driver = _read_table("driver", tables.get("driver", {}), _DRIVER)
    if not systems:
        return ClusterFile(location, None, {}, 0, 0, driver)
    (system,) = systems
    options = _read_table(system, tables[system], _SYSTEMS[system])
    _check_resources(system, options)
    return ClusterFile(location, system, options, *_take_job_counts(options), driver)


def _entries(name: str, table: Any, known: Collection[str]) -> Table:
    """The entries that have a value, under their usual spelling."""
    if not isinstance(table, dict):
        raise DistlbpError(f"{name} must be a table of keys and values.")
    entries = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if value in ("", "~", "null"):
            continue
        if key in entries:
            raise DistlbpError(f"{name} has {key} twice.")
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Known: {', '.join(sorted(known))}."
            raise DistlbpError(f"{name} has the unknown key {written!r}. {advice}")
        entries[key] = value
    return entries


def _read_table(name: str, table: Any, readers: Readers) -> Table:
    entries = _entries(name, table, readers)
    for key, value in entries.items():
        try:
            entries[key] = readers[key](value)
        except ValueError as error:
            shown = repr(value) if isinstance(value, str | int | float) else "something else"
            raise DistlbpError(f"{name}.{key} must be {error}, but is {shown}.") from error
    return entries


def _check_resources(system: str, options: Table) -> None:
    if missing := [key for key in ("cores", "memory") if key not in options]:
        raise DistlbpError(f"{system} must give the {' and '.join(missing)} of one job.")
    processes = options["processes"] = options.get("processes") or options["cores"]
    if options["cores"] % processes:
        raise DistlbpError(f"{options['cores']} cores do not divide among {processes} processes.")
    if parse_bytes(options["memory"]) < processes * LEAST_MEMORY:
        raise DistlbpError(
            f"memory is for the whole job, and {options['memory']} leaves each of its "
            f"{processes} processes less than the 250MB that one needs."
        )


def _take_job_counts(options: Table) -> tuple[int, int]:
    fixed, least, most = (options.pop(key, 0) for key in ("jobs", "minimum_jobs", "maximum_jobs"))
    if not least and not most:
        return fixed or 1, fixed or 1
    if fixed or least > most:
        raise DistlbpError(
            "give either jobs, for a fixed cluster, or maximum_jobs and perhaps a smaller "
            "minimum_jobs, for an adaptive one."
        )
    return least or 1, most
