"""The options that choose a cluster, and what surrounds every computing command."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from typing import Annotated, Any

import typer

from distlbp.cli.console import showing_progress
from distlbp.cli.options import Plugins, load_plugins, option
from distlbp.errors import DistlbpError


@dataclass(frozen=True)
class Cluster:
    workers: Annotated[
        int | None, option("--workers", "N", "Local worker processes; by default one per core.")
    ] = None
    memory: Annotated[
        str | None, option("--memory", "SIZE", "The limit of each local worker, such as 2GB.")
    ] = None
    scheduler: Annotated[
        str | None, option("--scheduler", "ADDRESS", "Join a running Dask scheduler.")
    ] = None
    cluster_file: Annotated[
        str | None, option("--cluster", "FILE", "Queue workers as this file says.")
    ] = None
    wait: Annotated[float | None, option("--wait", "SECONDS", "The longest wait for workers.")] = (
        None
    )
    tls_ca_file: Annotated[
        str | None, option("--tls-ca-file", "FILE", "For --scheduler: the certificate authority.")
    ] = None
    tls_cert: Annotated[
        str | None, option("--tls-cert", "FILE", "For --scheduler: the client's certificate.")
    ] = None
    tls_key: Annotated[
        str | None, option("--tls-key", "FILE", "For --scheduler: the client's key.")
    ] = None
    plugins: Plugins = None

    @contextmanager
    def session(self, reads: Sequence[str | None], writes: Sequence[str] = ()) -> Iterator[None]:
        """Connect, check that the workers see these places, and show progress."""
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
        options = {name: value for name, value in vars(self).items() if name != "plugins"}
        try:
            with stop_on_signals(), showing_progress(), connect(**options) as client:
                check_workers(client, readable, writable)
                yield
        except Interrupted as interruption:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
            raise typer.Exit(interruption.exit_status) from None


def with_cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `cluster: Cluster` parameter to Typer as the options that make one."""
    signature = inspect.signature(command)
    if getattr(signature.parameters.get("cluster"), "annotation", None) is not Cluster:
        return command

    @wraps(command)
    def gather(**arguments: Any) -> None:
        cluster = Cluster(**{field.name: arguments.pop(field.name) for field in fields(Cluster)})
        load_plugins(cluster.plugins)
        command(cluster=cluster, **arguments)

    own = [parameter for parameter in signature.parameters.values() if parameter.name != "cluster"]
    every = [*own, *inspect.signature(Cluster).parameters.values()]
    vars(gather)["__signature__"] = signature.replace(parameters=every)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
    return gather
