"""Everything that relies on Dask's private interfaces, where it has no public one.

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
_SECONDS_IN_A_BURST = 30


class CountDeathsOnce(SchedulerPlugin):
    """Counts workers that die within 30 seconds as one death against the tasks that they ran.

    Dask gives up on a task once four workers have died while it was theirs. When jobs end
    together, as at their walltime, it hands a task from one dying worker to the next.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._burst_ends_at = -math.inf
        self._counted_tasks: set[Any] = set()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != "all" or msg.get("action") != "remove-worker" or msg["expected"]:
            return
        if time.monotonic() > self._burst_ends_at:
            self._burst_ends_at = time.monotonic() + _SECONDS_IN_A_BURST
            self._counted_tasks = set()
        for key in msg["processing-tasks"] & self._counted_tasks & self._scheduler.tasks.keys():
            self._scheduler.tasks[key].suspicious -= 1
        self._counted_tasks |= msg["processing-tasks"]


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


def hold_new_workers(client: Client, present: list[str], on_arrival: Callable[[str], None]) -> None:
    """Give no task to a worker that is not in `present` until `admit_worker` is called for it.

    `on_arrival` is called with each such worker's address, and must not block.
    """
    client_id = client.id
    name = _gate_name(client)

    # Nested classes are pickled with their code, so they also run where distlbp is missing.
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

    class GateLifetime(SchedulerPlugin):
        async def start(self, scheduler: Any) -> None:
            # The client's own subscription is batched, and would miss an early arrival.
            scheduler.subscribe_topic(name, client_id)

        def remove_client(self, scheduler: Any, client: str) -> None:
            # The cluster may outlive the driver, even one that is killed.
            if client == client_id:
                scheduler.remove_plugin(name)
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)

    client.subscribe_topic(name, lambda event: on_arrival(event[1]))
    client.register_plugin(GateLifetime(), name=name)
    client.register_plugin(Gate(), name=name)


def admit_worker(client: Client, address: str) -> None:
    """Let a worker that `hold_new_workers` holds take tasks."""

    async def open_gate(name: str, dask_worker: Any) -> None:
        await dask_worker.plugin_remove(name)

    client.run(open_gate, _gate_name(client), workers=[address])


def _gate_name(client: Client) -> str:
    return f"distlbp-gate-{client.id}"


@functools.cache
def import_jobqueue() -> Any:
    """Import dask-jobqueue without letting it replace the handler of Ctrl-C."""
    try:
        # Its import makes Ctrl-C exit with status 0, and fails outside the main thread.
        with mock.patch("signal.signal"):
            import dask_jobqueue
    except ImportError as error:
        raise DistlbpError(
            "A cluster file needs dask-jobqueue: pip install dask-jobqueue."
        ) from error
    return dask_jobqueue
