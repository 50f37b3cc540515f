"""What `cluster.dask_internals` assumes of Dask. `tests/faults` covers `CountDeathsOnce`."""

import asyncio
import queue
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import distributed.core
from distributed import Client, LocalCluster
from servers import needs_jobqueue, wait_until

from distlbp.cluster import connect
from distlbp.cluster.dask_internals import admit_worker, hold_new_workers


def test_a_held_worker_gets_no_task_until_it_is_admitted():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    arrivals = queue.Queue()
    with LocalCluster(n_workers=0, processes=False, **options) as cluster:
        with Client(cluster) as client:
            # As when the worker arrives before the client's next batch of messages has left.
            with mock.patch.object(client.scheduler_comm, "send"):
                hold_new_workers(client, [], arrivals.put)
                client.sync(asyncio.sleep, 0)
            cluster.scale(1)
            address = arrivals.get(timeout=60)
            wait_until(lambda: address in cluster.scheduler.workers)
            future = client.submit(abs, -1)
            task = wait_until(lambda: cluster.scheduler.tasks.get(future.key))
            assert wait_until(lambda: task.state in ("no-worker", "queued"), 10)
            admit_worker(client, address)
            assert future.result(60) == 1
        wait_until(lambda: not any("distlbp" in name for name in cluster.scheduler.worker_plugins))


@needs_jobqueue
def test_importing_dask_jobqueue_leaves_ctrl_c_alone():
    script = (
        "import signal; from distlbp.cluster.dask_internals import import_jobqueue\n"
        "before = signal.getsignal(signal.SIGINT); import_jobqueue()\n"
        "assert signal.getsignal(signal.SIGINT) is before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_cluster_closes_while_it_gives_up_reaching_a_lost_worker(monkeypatch):
    lost, real_connect = "tls://127.0.0.1:1", distributed.core.connect

    async def slow_to_cancel(address, *arguments, **options):
        if address != lost:
            return await real_connect(address, *arguments, **options)
        try:
            await asyncio.Event().wait()
        finally:
            while scheduler.status.name == "running":
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)

    async def reach():
        with suppress(OSError):
            await scheduler.rpc.connect(lost)

    async def lose_a_worker():
        attempts.append(asyncio.ensure_future(reach()))
        await asyncio.sleep(0)
        scheduler.rpc.remove(lost)

    monkeypatch.setattr(distributed.core, "connect", slow_to_cancel)
    with connect(workers=1) as client:
        cluster, scheduler, attempts = client.cluster, client.cluster.scheduler, []
        cluster.sync(lose_a_worker)
    assert cluster.status.name == scheduler.status.name == "closed"
