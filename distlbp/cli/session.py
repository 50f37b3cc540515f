"""The cluster, the progress display and the handling of signals of a computing command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import typer

from distlbp.cli.console import showing_progress
from distlbp.errors import DistlbpError
from distlbp.runtime.deferred import deferred_cluster
from distlbp.runtime.progress import set_context

if TYPE_CHECKING:
    from distlbp.experiment.estimate import Estimate, Resources

#: Within `check_command`, the cores of the job that is to run the command.
_job_cores: ContextVar[int | None] = ContextVar("distlbp_job_cores", default=None)


class ChecksPassed(Exception):
    """Ends a command that is only being checked, where its work would begin.

    That of a run carries its output folder and its estimate.
    """

    def __init__(self, run: "tuple[str, Estimate] | None" = None) -> None:
        self.run = run


def is_only_checking() -> bool:
    """Whether the command is within `check_command`."""
    return _job_cores.get() is not None


def check_command(root: Any, arguments: Sequence[str], cores: int) -> "tuple[str, Estimate] | None":
    """Raise any error that a command line would meet before its work begins.

    `root` is the program's group of commands, and `cores` are those of the command's job. Of a run,
    returns the folder and the estimate.
    """
    command = root
    context = None
    name = "distlbp"
    rest = list(arguments)
    while hasattr(command, "commands"):
        context = command.make_context(name, list(rest), context)
        found, command, rest = command.resolve_command(context, rest)
        name = str(found)
    context = command.make_context(name, rest, context)
    if "cluster_file" not in context.params:  # It has no session, and would do its work.
        return None
    try:
        with set_context(_job_cores, cores), context:
            command.invoke(context)
    except ChecksPassed as passed:
        return passed.run
    return None


@contextmanager
def stopping_in_order() -> Iterator[None]:
    """On a signal, let the enclosed code clean up, and exit with the status that shells expect."""
    from distlbp import cluster

    try:
        with cluster.stop_on_signals():
            yield
    except cluster.Interrupted as interruption:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(interruption.exit_status) from None


@dataclass(frozen=True)
class Cluster:
    """The cluster that a command's options ask for; `options` are arguments of `connect`."""

    options: dict[str, Any]

    def check(self, reads: Sequence[str | None], writes: Sequence[str] = ()) -> None:
        """Refuse inputs that are missing, and outputs that lie in a store or cannot be written."""
        from distlbp.locations import Location
        from distlbp.outputs import check_outside_stores

        for path in filter(None, reads):
            if not Location.of(path).exists():
                raise DistlbpError(f"There is no folder or file {Location.of(path)}.")
        for path in writes:
            check_outside_stores(Location.of(path))
            Location.of(path).check_writable()
        if self.options:
            from distlbp import cluster

            cluster.check_choice(**self.options)

    def resources(self) -> "Resources":
        """What a session would compute on. Nothing is started, but a scheduler is asked."""
        from distlbp import cluster
        from distlbp.cluster.cluster_file import parse_worker_memory, read_cluster_file
        from distlbp.experiment.estimate import Resources

        options = self.options
        if "scheduler" in options and not is_only_checking():  # A job's may not be running yet.
            with cluster.connect(**options):
                return Resources.current()
        if "cluster_file" in options:
            file = read_cluster_file(options["cluster_file"])
            cluster.check_worker_jobs(file)
            job = file.options
            memory = parse_worker_memory(job["memory"]) // job["cores"]
            count = file.maximum_jobs
            return Resources(count * job["cores"], count * job["processes"], memory)
        here = Resources.current()
        cores = _job_cores.get()
        if cores:  # This machine's limits say nothing of the job's.
            workers = options.get("workers", 0)
            return Resources(workers or cores, workers, here.memory_per_task)
        if options.keys() & {"workers", "memory"}:
            count, limit = cluster.plan_local_workers(options.get("workers"), options.get("memory"))
            return Resources(count, count, limit)
        return here

    @contextmanager
    def session(
        self,
        reads: Sequence[str | None],
        writes: Sequence[str] = (),
        is_light: bool = False,
        run_folder: str | None = None,
    ) -> Iterator[None]:
        """Connect, check that the workers see these places, and show progress.

        Unless a cluster was asked for, work runs on threads until it pays for local workers. With
        `is_light` it stays on threads. In a `run_folder`, the wait in a queue is on record too.
        """
        from distlbp import cluster
        from distlbp.locations import Location

        self.check(reads, writes)
        if is_only_checking():
            raise ChecksPassed

        def start() -> None:
            client = stack.enter_context(cluster.connect(**self.options))
            readable = [Location.of(path) for path in reads if path is not None]
            cluster.check_workers(client, readable, [Location.of(path) for path in writes])

        with stopping_in_order(), showing_progress(), ExitStack() as stack:
            if run_folder and "cluster_file" in self.options:
                from distlbp.experiment.status import recording

                stack.enter_context(recording(Location.of(run_folder)))
            if self.options:
                start()
            may_start_later = not (self.options or is_light)
            with deferred_cluster(start) if may_start_later else nullcontext():
                yield
