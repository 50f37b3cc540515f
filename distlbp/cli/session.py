"""The cluster, the progress display and the handling of signals of a computing command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import typer

from distlbp.cli.console import showing_progress
from distlbp.errors import DistlbpError
from distlbp.runtime.deferred import deferred_cluster


@dataclass(frozen=True)
class Cluster:
    """The cluster that a command's options ask for; `options` are arguments of `connect`."""

    options: dict[str, Any]

    @contextmanager
    def session(
        self, reads: Sequence[str | None], writes: Sequence[str] = (), is_light: bool = False
    ) -> Iterator[None]:
        """Connect, check that the workers see these places, and show progress.

        Unless a cluster was asked for, work runs on threads until it pays for local workers. With
        `is_light` it stays on threads.
        """
        from distlbp import cluster
        from distlbp.locations import Location
        from distlbp.outputs import check_outside_stores

        readable = [Location.of(path) for path in reads if path is not None]
        for place in readable:
            if not place.exists():
                raise DistlbpError(f"There is no folder or file {place}.")
        writable = [Location.of(path) for path in writes]
        for place in writable:
            check_outside_stores(place)

        def start() -> None:
            client = stack.enter_context(cluster.connect(**self.options))
            cluster.check_workers(client, readable, writable)

        try:
            with cluster.stop_on_signals(), showing_progress(), ExitStack() as stack:
                if self.options:
                    start()
                may_start_later = not (self.options or is_light)
                with deferred_cluster(start) if may_start_later else nullcontext():
                    yield
        except cluster.Interrupted as interruption:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
            raise typer.Exit(interruption.exit_status) from None
