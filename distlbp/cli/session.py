"""The cluster, the progress display and the handling of signals of a computing command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import typer

from distlbp.cli.console import showing_progress
from distlbp.errors import DistlbpError
from distlbp.runtime.deferred import deferred_cluster
from distlbp.runtime.progress import set_context

_only_checking = ContextVar("distlbp_only_checking", default=False)


class _ChecksPassed(Exception):
    """Ends a command that is only being checked, where its work would begin."""

    def __init__(self, run_folder: str | None) -> None:
        self.run_folder = run_folder


def check_command(root: Any, arguments: Sequence[str]) -> str | None:
    """Raise any error that a command line would meet before its work begins.

    `root` is the program's group of commands. Returns the output folder, if the command is a run.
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
        with set_context(_only_checking, True), context:
            command.invoke(context)
    except _ChecksPassed as passed:
        return passed.run_folder
    return None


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
        if _only_checking.get():
            raise _ChecksPassed(run_folder)

        def start() -> None:
            client = stack.enter_context(cluster.connect(**self.options))
            readable = [Location.of(path) for path in reads if path is not None]
            cluster.check_workers(client, readable, [Location.of(path) for path in writes])

        try:
            with cluster.stop_on_signals(), showing_progress(), ExitStack() as stack:
                if run_folder and "cluster_file" in self.options:
                    from distlbp.experiment.status import recording

                    stack.enter_context(recording(Location.of(run_folder)))
                if self.options:
                    start()
                may_start_later = not (self.options or is_light)
                with deferred_cluster(start) if may_start_later else nullcontext():
                    yield
        except cluster.Interrupted as interruption:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
            raise typer.Exit(interruption.exit_status) from None
