"""Run tasks on the current Dask client, or on Dask's threads when there is none.

Every task is named after its stage, which is what the dashboard shows. Dask is imported on first
use, since a command that only checks its arguments must not wait for it.
"""

import operator
import sys
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from itertools import chain, product
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.runtime.deferred import is_on_threads, on_threads, start_cluster_if_worthwhile
from distlbp.runtime.progress import full_stage_name, report
from distlbp.runtime.workers import checked_workers, worker_descriptions

if TYPE_CHECKING:
    import dask.array as da
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")
Key = tuple[Any, ...]
#: The position of a block in a Dask array, or of a chunk in a store.
Index = tuple[int, ...]
Blocks = Iterator[tuple[Index, Any]]

#: The scheduler spends about a millisecond on a task, so larger jobs get larger tasks.
MOST_TASKS = 2048
_FAN_IN = 4
_SECONDS_TO_GATHER = 0.5
_warning_filters = threading.Lock()
_caller = threading.local()


def current_client() -> "Client | None":
    if "distributed" not in sys.modules or is_on_threads():
        return None
    from distributed import default_client

    try:
        client: Client = default_client()
    except ValueError:
        return None
    return client


def thread_count() -> int:
    """How many tasks can run at once just now."""
    client = current_client()
    return max(1, sum(client.nthreads().values())) if client else _cores()


def light_task_count() -> int:
    """The number of tasks for work that only copies, checks or hashes chunks.

    A few for each thread keep them all busy. One for each chunk would start a deferred cluster.
    """
    return 4 * thread_count()


def memory_per_task() -> int:
    """Bytes for one task on the smallest worker."""
    client = current_client()
    workers = worker_descriptions(client).values() if client else ()
    shares = [w["memory_limit"] // w["nthreads"] for w in workers if w["memory_limit"]]
    return int(min(shares, default=usable_memory() // _cores()))


def usable_memory() -> int:
    """The bytes that this machine, container or job allows. The first call takes 0.2 seconds."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def batches(items: Sequence[Item], most: int = MOST_TASKS) -> list[Sequence[Item]]:
    """Cut `items` into at most `most` runs of nearly equal length."""
    count = min(len(items), most)
    return [items[len(items) * k // count : len(items) * (k + 1) // count] for k in range(count)]


def task_name(stage: str) -> str:
    return f"{'-'.join(full_stage_name(stage).split())}-{uuid.uuid4().hex}"


def map_tasks(
    stage: str, function: Callable[..., Result], items: Iterable[Any], *shared: Any
) -> list[Result]:
    """Return ``function(item, *shared)`` for each item, in order, from one task each.

    `shared` travels to each worker once, however many tasks use it.
    """
    graph, keys = task_graph(stage, function, items, shared)
    return _execute(stage, graph, keys, counted=keys)


def reduce_tasks(
    stage: str,
    function: Callable[..., Result],
    combine: Callable[[list[Result]], Result],
    items: Iterable[Any],
    *shared: Any,
) -> Result:
    """Like `map_tasks`, with the results merged on the workers. Needs at least one item.

    The tree depends on the number of items alone, so float sums do not depend on the cluster.
    `combine` must not change its arguments: after a worker's death they may be used again.
    """
    graph, keys = task_graph(stage, function, items, shared)
    return _reduce(stage, graph, keys, combine)


def map_block_groups(
    stage: str,
    array: "da.Array",
    groups: Iterable[Sequence[Index]],
    function: Callable[..., Result],
    *shared: Any,
) -> list[Result]:
    """Return ``function(group_number, blocks, *shared)`` for each group of a Dask array's blocks.

    Each group is one task. `blocks` yields ``(index, block)`` in the group's order, and computes a
    block only when it is reached, so a task holds one block at a time. Work that several blocks
    depend on is still done once, in tasks of its own.
    """
    graph, keys = group_graph(stage, array, groups, function, shared)
    return _execute(stage, graph, keys, counted=keys)


def reduce_blocks(
    stage: str,
    array: "da.Array",
    groups: Iterable[Sequence[Index]],
    function: Callable[..., Result],
    combine: Callable[[list[Result]], Result],
    *shared: Any,
) -> Result:
    """Like `map_block_groups`, with the results merged as by `reduce_tasks`."""
    graph, keys = group_graph(stage, array, groups, function, shared)
    return _reduce(stage, graph, keys, combine)


def compute_blocks(stage: str, array: Any, indices: Iterable[Index] | None = None) -> list[Any]:
    """Compute the given blocks of a Dask array, or all of them, and bring them to this process."""
    graph, keys = block_graph(array, indices)
    return _execute(stage, graph, keys, counted=keys)


def consume_blocks(
    stage: str,
    array: Any,
    consume: Callable[[Index, Any], Result],
    indices: Iterable[Index],
    most_tasks: int = MOST_TASKS,
) -> list[Result]:
    """Return ``consume(index, block)``, called on the workers, for these blocks of a Dask array."""
    parts = map_block_groups(stage, array, batches(list(indices), most_tasks), _consume, consume)
    return [result for part in parts for result in part]


def _consume(_: int, blocks: Blocks, consume: Callable[[Index, Any], Result]) -> list[Result]:
    return [consume(index, block) for index, block in blocks]


def shared_value(stage: str, value: Any) -> Any:
    """Wrap an argument of `map_blocks` or `blockwise`, so that it travels to each worker once."""
    from dask.delayed import Delayed
    from dask.task_spec import DataNode

    key = task_name(f"{stage} inputs")
    return Delayed(key, {key: DataNode(key, value)})


def one_per_block(name: str, items: Sequence[Any]) -> "da.Array":
    """An argument of `blockwise` whose block `i` is an array that holds just ``items[i]``."""
    import dask.array as da

    blocks: da.Array = da.from_array(np.fromiter(items, object, len(items)), 1, task_name(name))
    return blocks


def map_rows(
    stage: str, function: Callable[..., Array], example: Array, *arrays: "da.Array"
) -> "da.Array":
    """Lazily apply `function` to each block of rows of the arrays, which are chunked alike.

    The function gives one row for each, with the shape and dtype of the rows of `example`.
    """
    import dask.array as da

    arguments: list[Any] = []
    for number, array in enumerate(arrays):
        inner_axes = [f"input {number} axis {axis}" for axis in range(1, array.ndim)]
        arguments += [array, ("row", *inner_axes)]
    new_axes = {f"axis {axis}": example.shape[axis] for axis in range(1, example.ndim)}
    rows: da.Array = da.blockwise(
        operator.call,
        ("row", *new_axes),
        shared_value(stage, function),
        None,
        *arguments,
        new_axes=new_axes,
        align_arrays=False,
        concatenate=True,
        meta=example[:0],
        name=task_name(stage),
    )
    return rows


def block_graph(array: Any, indices: Iterable[Index] | None) -> tuple[Any, list[Key]]:
    """The graph that `compute_blocks` runs, and the keys of its results."""
    wanted = product(*map(range, array.numblocks)) if indices is None else indices
    keys = [(array.name, *index) for index in wanted]
    if not keys:
        return {}, keys
    return array.__dask_optimize__(array.__dask_graph__(), keys), keys


class _Opaque:
    """Keeps Dask from searching an argument for keys and collections."""

    def __init__(self, value: Any) -> None:
        self.value = value


def task_graph(
    stage: str, function: Callable[..., Any], items: Iterable[Any], shared: tuple[Any, ...]
) -> tuple[dict[Any, Any], list[Key]]:
    """The graph that `map_tasks` runs, and the keys of its results."""
    from dask.task_spec import DataNode, Task, TaskRef

    name = task_name(stage)
    shared_key = task_name(f"{stage} inputs")
    graph: dict[Any, Any] = {shared_key: DataNode(shared_key, _Opaque((function, shared)))}
    keys = []
    for number, item in enumerate(items):
        key = (name, number)
        keys.append(key)
        graph[key] = Task(key, _call, _Opaque(item), TaskRef(shared_key))
    return graph, keys


def _call(item: _Opaque, shared: _Opaque) -> Any:
    function, arguments = shared.value
    return function(item.value, *arguments)


def group_graph(
    stage: str,
    array: "da.Array",
    groups: Iterable[Sequence[Index]],
    function: Callable[..., Any],
    shared: tuple[Any, ...],
) -> tuple[dict[Any, Any], list[Key]]:
    """The graph that `map_block_groups` runs, and the keys of its results."""
    from dask.core import get_dependencies
    from dask.task_spec import DataNode, Task, TaskRef

    indices = [[tuple(map(int, index)) for index in group] for group in groups]
    optimized, block_keys = block_graph(array, chain(*indices))
    graph = dict(optimized)
    uses: Counter[Any] = Counter(block_keys)
    for key in graph:
        uses.update(get_dependencies(graph, key))

    name = task_name(stage)
    shared_key = task_name(f"{stage} inputs")
    graph[shared_key] = DataNode(shared_key, _Opaque((function, shared)))
    keys = []
    for number, group in enumerate(indices):
        nodes = [_detach(graph, (array.name, *index), uses) for index in group]
        inputs = list(dict.fromkeys(key for node in nodes for key in node.dependencies))
        work = _Opaque((number, group, nodes, inputs))
        key = (name, number)
        keys.append(key)
        graph[key] = Task(key, _call_with_blocks, work, TaskRef(shared_key), *map(TaskRef, inputs))
    return graph, keys


def _detach(graph: dict[Any, Any], key: Key, uses: Counter[Any]) -> Any:
    """Remove from the graph all tasks that serve this block alone, and return them as one node."""
    from dask.task_spec import Alias, GraphNode, Task

    nodes = []
    waiting = [key]
    while waiting:
        candidate = waiting.pop()
        node = graph.get(candidate)
        if uses[candidate] == 1 and isinstance(node, GraphNode):
            del graph[candidate]
            nodes.append(node if node.key == candidate else node.substitute({}, key=candidate))
            waiting += node.dependencies
    if not nodes:  # The block is on a worker already, or other blocks need it too.
        return Alias(key)
    return nodes[0] if len(nodes) == 1 else Task.fuse(*nodes, key=key)


def _call_with_blocks(work: _Opaque, shared: _Opaque, *values: Any) -> Any:
    number, indices, nodes, input_keys = work.value
    function, arguments = shared.value
    inputs = dict(zip(input_keys, values, strict=True))
    blocks = (
        (index, node({key: inputs[key] for key in node.dependencies}))
        for index, node in zip(indices, nodes, strict=True)
    )
    return function(number, blocks, *arguments)


def _reduce(
    stage: str, graph: dict[Any, Any], keys: list[Key], combine: Callable[[list[Result]], Result]
) -> Result:
    """Add a tree that merges the results of `keys`, and run the graph."""
    from dask.task_spec import Task, TaskRef

    level = keys
    while len(level) > 1:
        name = task_name(f"{stage} combine")
        groups = [level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN)]
        level = [(name, number) for number in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            graph[key] = Task(key, _combine, _Opaque(combine), *map(TaskRef, group))
    result: Result = _execute(stage, graph, level, counted=keys)[0]
    return result


def _combine(combine: _Opaque, *results: Any) -> Any:
    return combine.value(list(results))


def _execute(stage: str, graph: dict[Any, Any], keys: list[Key], counted: list[Key]) -> list[Any]:
    if not keys:
        return []
    waiting = set(counted)

    def finished(key: Key, *_: Any) -> None:
        if key in waiting:
            waiting.remove(key)
            report(stage, len(counted) - len(waiting), len(counted))

    start_cluster_if_worthwhile(len(counted))
    report(stage, 0, len(counted))
    client = current_client()
    if client is None:
        return _execute_here(graph, keys, finished)
    with checked_workers(client, graph):
        return _execute_on(client, stage, graph, keys, counted, finished)


class _Threads(ThreadPoolExecutor):
    def __init__(self, count: int) -> None:
        super().__init__(count, "distlbp")
        self.count = count
        self.running: set[Future[Any]] = set()

    def submit(
        self, function: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> Future[Result]:
        future = super().submit(copy_context().run, function, *args, **kwargs)
        self.running.add(future)
        future.add_done_callback(self.running.discard)
        return future


def _execute_here(graph: Any, keys: list[Key], finished: Callable[..., None]) -> list[Any]:
    import dask.threaded

    # A pool for each caller, so that a task can run tasks of its own.
    count = dask.config.get("num_workers", None) or _cores()
    if not hasattr(_caller, "pool") or _caller.pool.count != count:
        _caller.pool = _Threads(count)
    after_each_task = (None, None, None, finished, None)
    try:
        with on_threads():
            pool = _caller.pool
            return list(dask.threaded.get(graph, keys, pool=pool, callbacks=[after_each_task]))
    finally:
        # After a failure or Ctrl-C, no task may write once its stage has given up its claim.
        wait(_caller.pool.running.copy())


def _execute_on(
    client: "Client",
    stage: str,
    graph: Any,
    keys: list[Key],
    counted: list[Key],
    finished: Callable[[Key], None],
) -> list[Any]:
    from dask.highlevelgraph import HighLevelGraph
    from distributed import KilledWorker, as_completed

    watched = list(dict.fromkeys([*counted, *keys]))
    if isinstance(graph, dict):
        # Dask names a bare graph by pickles that agree, and a plug-in's never do.
        graph = HighLevelGraph.from_collections(task_name(stage), graph)
    with large_graph():
        futures = dict(zip(watched, client.get(graph, watched, sync=False), strict=True))
    kept = set(keys)
    results: dict[Key, Any] = {}
    try:
        for batch in as_completed(list(futures.values()), loop=client.loop).batches():
            for future in batch:
                if future.status != "finished":
                    future.result()
            # Fetched at once: if a worker were lost with them, Dask would redo the finished tasks.
            if wanted := {future.key: future for future in batch if future.key in kept}:
                results.update(zip(wanted, client.gather(list(wanted.values())), strict=True))
            for future in batch:
                futures.pop(future.key).release()
                finished(future.key)
            _let_results_gather(list(futures.values()))
        return [results[key] for key in keys]
    except KilledWorker as error:
        raise workers_died(stage) from error
    finally:
        # A traceback keeps this frame alive, and with it the tasks that are still queued.
        for future in futures.values():
            future.release()


def _let_results_gather(futures: list[Any]) -> None:
    """Many cost the driver little more than one. Waiting for one of them never delays the end."""
    import distributed

    if len(futures) > 1:
        with suppress(TimeoutError):
            distributed.wait(futures[len(futures) // 2], _SECONDS_TO_GATHER)


@contextmanager
def large_graph() -> Iterator[None]:
    """Hand inputs over in the graph without a warning. Scattered, they would die with their worker.

    One thread at a time, since threads share the warning filters and would undo each other's.
    """
    with _warning_filters, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def workers_died(stage: str) -> DistlbpError:
    return DistlbpError(
        f"Workers died again and again during {full_stage_name(stage)}, most likely for lack of "
        "memory. Give each worker more and run the same command again; finished work is kept."
    )
