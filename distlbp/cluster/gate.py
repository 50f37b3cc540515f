"""Keeps a worker that joins midway from running tasks until the driver admits it.

What runs on the scheduler and workers is defined inside functions, so that it travels as code
and needs no distlbp there.
"""

from collections.abc import Callable
from typing import Any

from distributed import Client, SchedulerPlugin, WorkerPlugin
from distributed.core import Status


def hold_newcomers(client: Client, present: list[str], on_arrival: Callable[[str], None]) -> None:
    """Hold every worker not in `present`, and call `on_arrival`, which must not block."""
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

    class RemoveGate(SchedulerPlugin):
        """The cluster may outlive the driver, even one that is killed."""

        def remove_client(self, scheduler: Any, client: str) -> None:
            if client == client_id:
                scheduler.remove_plugin(name)
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)

    client.subscribe_topic(name, lambda event: on_arrival(event[1]))
    client.register_plugin(RemoveGate(), name=name)
    client.register_plugin(Gate(), name=name)


def admit(client: Client, address: str) -> None:
    async def open_gate(name: str, dask_worker: Any) -> None:
        await dask_worker.plugin_remove(name)

    client.run(open_gate, f"distlbp-gate-{client.id}", workers=[address])
