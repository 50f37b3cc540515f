import operator
import threading
import time
from contextlib import ExitStack

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, Status, get_worker
from distributed.system import MEMORY_LIMIT
from servers import wait_until

from distlbp import DistlbpError
from distlbp.runtime.deferred import deferred_cluster, on_threads
from distlbp.runtime.progress import listening
from distlbp.runtime.resident import ResidentShards
from distlbp.runtime.tasks import map_block_groups, map_rows, map_tasks, reduce_blocks, reduce_tasks
from distlbp.runtime.workers import worker_descriptions


def in_process_cluster(threads=1, **options):
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=threads, processes=False, silence_logs=100, **options
    )
    wait_until_running(cluster, 2)
    return cluster


def wait_until_running(cluster, workers):
    """A worker says that it runs only after it has joined, and gets no shard before.

    The cluster's own `wait_for_workers` races with the news that a worker has left.
    """
    wait_until(lambda: len(cluster.scheduler.running) == workers)


@pytest.fixture(params=["threads", "client"])
def anywhere(request):
    if request.param == "threads":
        yield
        return
    with in_process_cluster() as cluster, Client(cluster):
        yield


def refuse(_):
    raise DistlbpError("as planned")


def test_tasks_keep_their_order_report_progress_and_raise(anywhere):
    events = []
    with listening(events.append):
        assert map_tasks("add", operator.add, [(len, "a"), (2,)], (3,)) == [(len, "a", 3), (2, 3)]
    assert [(event.done, event.total) for event in events] == [(0, 2), (1, 2), (2, 2)]
    assert reduce_tasks("join", str, "".join, range(11)) == "012345678910"
    with pytest.raises(DistlbpError, match="as planned"):
        map_tasks("refuse", refuse, range(3))


def block_sums(number, blocks, offset):
    return [(number, index, float(block.sum()) + offset) for index, block in blocks]


def test_groups_of_blocks_are_right_for_any_dask_array(anywhere):
    values = np.arange(48.0).reshape(6, 8)
    plain = da.from_array(values, (2, 4))
    groups = [[(0, 0), (2, 1)], [(1, 1)]]
    for array in (
        plain,
        plain.persist(),
        plain - plain.mean(),
        da.from_array(values, (3, 3)).rechunk((2, 4)) + plain,
        map_rows("double", lambda rows: 2 * rows, values, plain.rechunk((2, 8))).rechunk((2, 4)),
    ):
        expected = [
            [(number, index, float(array.blocks[index].sum().compute()) + 1) for index in group]
            for number, group in enumerate(groups)
        ]
        assert map_block_groups("sum", array, groups, block_sums, 1) == expected
        assert reduce_blocks("sum", array, groups, block_sums, list, 1) == expected


def test_a_block_is_computed_when_it_is_reached_and_shared_work_only_once():
    events = []

    def note(block, name):
        events.append(name)
        return block

    def consume(_, blocks):
        for _ in blocks:
            events.append("consumed")

    ones = da.ones(3, chunks=1)
    total = ones.sum(keepdims=True).map_blocks(note, "shared", meta=ones).blocks[:]
    map_block_groups(
        "walk", (ones + total).map_blocks(note, "made", meta=ones), [[(0,), (2,)]], consume
    )
    assert events == ["shared", "made", "consumed", "made", "consumed"]


def test_a_failure_on_threads_waits_for_the_tasks_that_still_run():
    begun, ended = threading.Event(), []

    def work(fails):
        if fails:
            begun.wait(10)
            raise DistlbpError("as planned")
        begun.set()
        time.sleep(0.1)
        ended.append(True)

    with dask.config.set(num_workers=2), pytest.raises(DistlbpError):
        map_tasks("work", work, [True, False])
    assert ended


def is_on_a_worker(_):
    try:
        return bool(get_worker())
    except ValueError:
        return False


def test_workers_in_reserve_start_once_and_only_for_a_large_stage():
    def start():
        clients.append(stack.enter_context(Client(stack.enter_context(in_process_cluster()))))

    clients = []
    with ExitStack() as stack, deferred_cluster(start):
        assert not any(map_tasks("small", is_on_a_worker, range(20)))
        with on_threads():
            assert not any(map_tasks("pinned", is_on_a_worker, range(200)))
        assert not clients
        assert all(map_tasks("large", is_on_a_worker, range(200)))
        assert all(map_tasks("small", is_on_a_worker, range(2)))
        with on_threads():
            assert not any(map_tasks("pinned", is_on_a_worker, range(2)))
    assert len(clients) == 1


def test_resident_shards_are_loaded_once(anywhere):
    shards = ResidentShards("load", lambda _: np.random.default_rng().random(), range(3), [1] * 3)
    first = shards.map("add", operator.add, [(2, 0), (0, 0)])
    assert shards.map("add", operator.add, [(0, 1), (2, 1)]) == [first[1] + 1, first[0] + 1]
    shards.close()


def test_resident_shards_follow_workers_that_come_and_go():
    with in_process_cluster() as cluster, Client(cluster) as client:
        shards = ResidentShards("load", float, range(6), [1] * 6)
        for workers in (2, 1, 3):
            cluster.scale(workers)
            cluster.sync(cluster._correct_state)
            wait_until_running(cluster, workers)
            assert shards.map("add", operator.add, [(k, 1) for k in range(6)]) == [1, 2, 3, 4, 5, 6]
            held = [
                [key for key in keys if "load" in key[0]] for keys in client.has_what().values()
            ]
            assert len(held) == workers
            assert min(map(len, held)) >= 6 // workers


def test_a_worker_that_pauses_for_memory_keeps_its_shards():
    def pause(dask_worker):
        dask_worker.status = Status.paused

    with (
        dask.config.set({"distributed.worker.memory.pause": False}),
        in_process_cluster() as cluster,
        Client(cluster) as client,
    ):
        shards = ResidentShards(
            "load", lambda _: np.random.default_rng().random(), range(4), [1] * 4
        )
        work, address = [(number, 0) for number in range(4)], min(client.nthreads())
        before = shards.map("add", operator.add, work)
        client.run(pause, workers=[address])
        wait_until(lambda: worker_descriptions(client)[address]["status"] == "paused")
        assert shards.map("add", operator.add, work) == before


class Claims:
    """A shard that tells Dask this size."""

    def __init__(self, size):
        self.size = size

    def __sizeof__(self):
        return self.size


def with_task(_, argument):
    return argument, get_worker().get_current_task()


@pytest.mark.parametrize(("share", "tasks"), [(0.01, 4), (0.12, 8)])
def test_shards_share_a_task_for_each_thread_only_if_they_fit_in_memory(share, tasks):
    with in_process_cluster(2, memory_limit=MEMORY_LIMIT) as cluster, Client(cluster):
        shards = ResidentShards("load", Claims, [int(share * MEMORY_LIMIT)] * 8, [1] * 8)
        order = [5, 0, 7, 1, 2, 6, 3, 4]
        arguments, keys = zip(*shards.map("ask", with_task, [(k, k) for k in order]), strict=True)
    assert list(arguments) == order
    assert len(set(keys)) == tasks
