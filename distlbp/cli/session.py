"""What surrounds every computing command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from distlbp.cli.console import showing_progress
from distlbp.errors import DistlbpError


@dataclass(frozen=True)
class Cluster:
    #: The arguments of `connect`.
    options: dict[str, Any]

    @contextmanager
    def session(
        self, reads: Sequence[str | None], writes: Sequence[str] = (), is_light: bool = False
    ) -> Iterator[None]:
        """Connect, check that the workers see these places, and show progress.

        Light work runs on threads, unless a cluster was asked for.
        """
        from distlbp.cluster import Interrupted, check_workers, connect, stop_on_signals
        from distlbp.locations import Location
        from distlbp.outputs import check_outside_stores

        readable = [Location.of(path) for path in reads if path is not None]
        for place in readable:
            if not place.exists():
                raise DistlbpError(f"There is no folder or file {place}.")
        writable = [Location.of(path) for path in writes]
        for place in writable:
            check_outside_stores(place)
        try:
            with stop_on_signals(), showing_progress(), ExitStack() as stack:
                if self.options or not is_light:
                    check_workers(stack.enter_context(connect(**self.options)), readable, writable)
                yield
        except Interrupted as interruption:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
            raise typer.Exit(interruption.exit_status) from None
