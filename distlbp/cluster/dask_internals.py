"""All that leans on Dask's private ways, for want of public ones.

Each part has a test against a running Dask, which fails if an upgrade changes them.
"""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from distributed import Client, Scheduler, SchedulerPlugin, WorkerPlugin
from distributed.core import Status

from distlbp.errors import DistlbpError

#: SLURM's default time from SIGTERM to SIGKILL.
_SECONDS_IN_A_WAVE = 30


class CountWaves(SchedulerPlugin):
    """Counts at most one death against a task in each wave of deaths.

    Dask gives up on a task once four workers have died while it was theirs. When jobs end
    together, as at their walltime, it hands a task from one dying worker to the next.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._wave_ends = -math.inf
        self._blamed: set[Any] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != "all" or msg.get("action") != "remove-worker" or msg["expected"]:
            return
        if time.monotonic() > self._wave_ends:
            self._wave_ends, self._blamed = time.monotonic() + _SECONDS_IN_A_WAVE, set()
        for key in msg["processing-tasks"] & self._blamed & self._scheduler.tasks.keys():
            self._scheduler.tasks[key].suspicious -= 1
        self._blamed |= msg["processing-tasks"]


class DrainConnections(SchedulerPlugin):
    """Ends the scheduler's attempts to reach workers before it closes.

    Dask cancels such an attempt when the worker leaves, and again on closing. If the first has not
    taken effect yet, the second raises, and the scheduler stays half open and listening.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    async def before_close(self) -> None:
        while True:
            try:
                return await self._scheduler.rpc.close()
            except RuntimeError:
                await asyncio.sleep(0.01)


def hold_newcomers(client: Client, present: list[str], on_arrival: Callable[[str], None]) -> None:
    """Keep tasks from every worker not in `present` until `admit`. `on_arrival` must not block.

    The plug-ins are defined here so that they travel as code, and need no distlbp there.
    """
    client_id, name = client.id, f"distlbp-gate-{client.id}"

    class Gate(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            if worker.address not in present:
                # Not Status.paused, which the worker's memory monitor would lift.
                worker.status = Status.closing_gracefully
                worker.distlbp_holds = {name, *getattr(worker, "distlbp_holds", ())}
                worker.log_event(name, worker.address)

        def teardown(self, worker: Any) -> None:
            holds: set[str] = getattr(worker, "distlbp_holds", set())
            if name in holds:
                holds.remove(name)
                if not holds and worker.status == Status.closing_gracefully:
                    worker.status = Status.running

    class GateKeeper(SchedulerPlugin):
        async def start(self, scheduler: Any) -> None:
            """The client's own request is batched, and an arrival before it would go unheard."""
            scheduler.subscribe_topic(name, client_id)

        def remove_client(self, scheduler: Any, client: str) -> None:
            """The cluster may outlive the driver, even one that is killed."""
            if client == client_id:
                scheduler.remove_plugin(name)
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)

    client.subscribe_topic(name, lambda event: on_arrival(event[1]))
    client.register_plugin(GateKeeper(), name=name)
    client.register_plugin(Gate(), name=name)


def admit(client: Client, address: str) -> None:
    async def open_gate(name: str, dask_worker: Any) -> None:
        await dask_worker.plugin_remove(name)

    client.run(open_gate, f"distlbp-gate-{client.id}", workers=[address])


@functools.cache
def import_jobqueue() -> Any:
    try:
        # Its import makes Ctrl-C exit with status 0, and fails outside the main thread.
        with mock.patch("signal.signal"):
            import dask_jobqueue
    except ImportError as error:
        raise DistlbpError(
            "A cluster file needs dask-jobqueue: pip install dask-jobqueue."
        ) from error
    return dask_jobqueue
