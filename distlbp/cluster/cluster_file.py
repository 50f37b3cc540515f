"""The cluster file: which queue system, and what to ask of it. Keys are dask-jobqueue's."""

import datetime
import difflib
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Self

import yaml
from dask.utils import parse_bytes
from pydantic import BaseModel, BeforeValidator, PositiveInt, model_validator

from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike
from distlbp.parts import validated

#: A worker's libraries alone take about this much.
MIN_WORKER_MEMORY = 250 * 10**6

#: For dashboards. Dask's default, ":8787", listens on every interface, whatever the host is.
LOOPBACK_HTTP = "127.0.0.1:0"

_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class ClusterFile:
    """The validated contents of a cluster file."""

    location: Location
    #: "slurm", "pbs", "sge" or "lsf"; None if the file describes only the driver's job.
    system: str | None
    #: The workers' table, without the counts of jobs.
    options: dict[str, Any]
    minimum_jobs: int
    maximum_jobs: int
    #: The table that describes the driver's own job.
    driver: dict[str, Any]


def parse_worker_memory(size: object) -> int:
    """The bytes in a size such as "4GB". Raises ValueError unless that is enough for a worker."""
    with suppress(ValueError):
        count = parse_bytes(_line(size))
        if count >= MIN_WORKER_MEMORY:
            return int(count)
    raise ValueError("must be a size of at least 250MB with its unit, such as '4GB'")


def _line(value: Any) -> str:
    # TOML reads an unquoted 04:00:00 as a time of day.
    if type(value) not in (str, int, datetime.time) or not str(value).isprintable():
        raise ValueError("must be one line of text")
    return str(value)


def _word(value: Any) -> str:
    """Text that can stand unquoted in the header of any queue system's job script."""
    word = _line(value)
    if not re.fullmatch(r"[\w.,:=@+*/\[\]-]+", word):
        raise ValueError("must be one word, without spaces, quotes or shell characters")
    return word


def _size(value: Any) -> str:
    parse_worker_memory(value)
    return str(value)


def _lines(value: Any) -> Any:
    """A list of lines may also be written as one text."""
    return value.splitlines() if isinstance(value, str) else value


_Line = Annotated[str, BeforeValidator(_line)]
_Word = Annotated[str, BeforeValidator(_word)]
_Size = Annotated[str, BeforeValidator(_size)]
_Lines = Annotated[list[_Line], BeforeValidator(_lines)]


class _Section(BaseModel, defer_build=True):
    """A table of the file. Keys may have capitals and hyphens; empty ones are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: Any) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise ValueError("must be a table of keys and values")
        entries = {}
        known = sorted(cls.model_fields)
        for written, value in table.items():
            key = written.lower().replace("-", "_")
            if value in ("", "~", "null"):
                continue
            if key in entries:
                raise ValueError(f"has {key} twice")
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                advice = f"The nearest is {close[0]}" if close else f"Known: {', '.join(known)}"
                raise ValueError(f"has the unknown key {written!r}. {advice}")
            entries[key] = value
        return entries


class _SchedulerOptions(_Section):
    host: _Word | None = None
    port: PositiveInt | None = None
    interface: _Word | None = None
    contact_address: _Word | None = None
    dashboard_address: _Word | None = None


class _JobOptions(_Section):
    queue: _Word | None = None
    walltime: _Word | None = None
    name: _Word | None = None
    log_directory: _Line | None = None
    job_extra_directives: _Lines | None = None
    job_script_prologue: _Lines | None = None


class _Driver(_JobOptions):
    cores: PositiveInt | None = None
    memory: _Size | None = None
    account: _Word | None = None


class _Workers(_JobOptions):
    cores: PositiveInt
    memory: _Size
    processes: PositiveInt | None = None
    jobs: PositiveInt | None = None
    minimum_jobs: PositiveInt | None = None
    maximum_jobs: PositiveInt | None = None
    death_timeout: PositiveInt | None = None
    python: _Line | None = None
    shebang: _Line | None = None
    local_directory: _Line | None = None
    shared_temp_directory: _Line | None = None
    interface: _Word | None = None
    worker_command: _Word | None = None
    worker_extra_args: _Lines | None = None
    job_directives_skip: _Lines | None = None
    scheduler_options: _SchedulerOptions | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        self.processes = self.processes or self.cores
        if self.cores % self.processes:
            raise ValueError(f"has {self.cores} cores, which do not divide among its processes")
        if parse_worker_memory(self.memory) < self.processes * MIN_WORKER_MEMORY:
            raise ValueError(
                f"has {self.memory} of memory for the whole job, which leaves each of its "
                f"{self.processes} processes less than the 250MB that one needs"
            )
        has_bad_range = (self.minimum_jobs or 0) > (self.maximum_jobs or 0)
        if has_bad_range or (self.jobs and self.maximum_jobs):
            raise ValueError(
                "should give either jobs, for a fixed cluster, or maximum_jobs and perhaps a "
                "smaller minimum_jobs, for an adaptive one"
            )
        return self


class _Slurm(_Workers):
    account: _Word | None = None
    job_cpu: PositiveInt | None = None
    job_mem: _Word | None = None


class _Pbs(_Workers):
    account: _Word | None = None
    resource_spec: _Word | None = None


class _Sge(_Workers):
    project: _Word | None = None
    resource_spec: _Word | None = None


class _Lsf(_Workers):
    project: _Word | None = None
    ncpus: PositiveInt | None = None
    mem: PositiveInt | None = None
    lsf_units: _Word | None = None
    use_stdin: bool | None = None


class _Document(_Section):
    slurm: _Slurm | None = None
    pbs: _Pbs | None = None
    sge: _Sge | None = None
    lsf: _Lsf | None = None
    driver: _Driver | None = None
    #: Dask's own files have their tables under this key.
    jobqueue: "_Document | None" = None


def read_cluster_file(path: PathLike) -> ClusterFile:
    """Read and check a cluster file: YAML if it is named ``.yaml`` or ``.yml``, else TOML."""
    location = Location.of(path)
    source = f"the cluster file {location}"
    try:
        if location.size() > _MAX_FILE_BYTES:
            raise ValueError("it is over 1 MB, which no description of a cluster needs.")
        text = location.read().decode("utf-8-sig")
        is_yaml = location.name.lower().endswith((".yaml", ".yml"))
        # Every value stays text: YAML's own types would turn 12:00:00 into 43200.
        document = yaml.load(text, yaml.BaseLoader) if is_yaml else tomllib.loads(text)
        tables = validated(_Document, document, f"In {source}: ").model_dump(exclude_unset=True)
    except OSError as error:
        raise DistlbpError(f"Cannot read {source}: {error.strerror or error}.") from error
    except (ValueError, yaml.YAMLError) as error:
        raise DistlbpError(f"In {source}: {error}") from error
    tables |= tables.pop("jobqueue", {})
    systems = [name for name in tables if name not in ("driver", "jobqueue")]
    if len(systems) > 1 or not tables:
        raise DistlbpError(
            f"In {source}: it needs one table out of slurm, pbs, sge, lsf, "
            f"but has {' and '.join(systems) or 'none'}."
        )
    driver = tables.get("driver", {})
    if not systems:
        return ClusterFile(location, None, {}, 0, 0, driver)
    options = tables[systems[0]]
    jobs = options.pop("jobs", 1)
    minimum_jobs = options.pop("minimum_jobs", jobs)
    maximum_jobs = options.pop("maximum_jobs", jobs)
    return ClusterFile(location, systems[0], options, minimum_jobs, maximum_jobs, driver)
