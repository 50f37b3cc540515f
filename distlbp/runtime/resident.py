"""Shards of data that stay in the workers' memory from one round of tasks to the next.

Boosting and gallery search both run many short rounds over the same large data.
"""

import concurrent.futures
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from distlbp.runtime.deferred import on_threads
from distlbp.runtime.progress import hide_progress
from distlbp.runtime.tasks import (
    current_client,
    large_graph,
    task_name,
    thread_count,
    usable_memory,
    workers_died,
)
from distlbp.runtime.workers import active_workers, checked_workers, worker_descriptions

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")
#: The calls of one round: for each, a shard's number and an argument.
Work = Sequence[tuple[int, Any]]

#: The share of a worker's memory that shards can fill without being spilled, which starts at 0.6.
SAFE_MEMORY_SHARE = 0.4
#: The share that one task's shards may fill otherwise. Dask cannot spill them while it runs.
_TASK_MEMORY_SHARE = 1 / 7
#: As often as Dask tries a task whose workers die.
_ATTEMPTS = 4
_POLL_SECONDS = 1


class _WorkersReplaced(Exception):
    """Other workers have replaced every one that the shards were assigned to.

    After a moment without any worker, Dask waits for a task's own worker for good, in spite of
    `allow_other_workers`. The shards must then be assigned again.
    """


@dataclass(frozen=True)
class _Round:
    """The submitted tasks of one round.

    Attributes
    ----------
    futures : each gives a list of results
    positions : the position in the work of each of those results
    workers : the threads of each worker at the time of submission, by address
    """

    futures: list[Any]
    positions: list[int]
    workers: dict[str, int]

    def gather(self, client: "Client") -> list[Any]:
        """Wait for the results, and return them in the order of the work."""
        import asyncio

        async def gather() -> list[Any]:
            results = await client.gather(self.futures, asynchronous=True)
            by_position = dict(zip(self.positions, chain(*results), strict=True))
            return [by_position[position] for position in range(len(self.positions))]

        loop: Any = client.loop
        gathering = asyncio.run_coroutine_threadsafe(gather(), loop.asyncio_loop)
        while not concurrent.futures.wait([gathering], _POLL_SECONDS).done:
            _raise_if_replaced(client, self.workers)
        return gathering.result()


class ResidentShards:
    """Shards that are loaded at their first use and kept, on the workers or else in this process.

    Each shard is the result of a task, so Dask can spill it, or load it again if it is lost.

    Parameters
    ----------
    stage : names the tasks that load
    load : called as ``load(description)`` to make a shard
    descriptions : a small picklable value for each shard, in the order in which to load them
    sizes : what each shard costs, by which they are shared out among the workers
    """

    def __init__(
        self,
        stage: str,
        load: Callable[[Any], Any],
        descriptions: Sequence[Any],
        sizes: Sequence[float],
    ) -> None:
        self._stage = stage
        self._load = load
        self._descriptions = descriptions
        self._sizes = sizes
        self._client = current_client()
        #: By number, each shard itself or, with a client, its future.
        self._shards: dict[int, Any] = {}
        #: The address of the worker that each shard is assigned to; blank if there was none.
        self._owners: dict[int, str] = {}
        #: The threads of each worker when the shards were assigned.
        self._workers: dict[str, int] = {}
        self._tasks_per_worker: dict[str, float] = {}
        self._background: concurrent.futures.ThreadPoolExecutor | None = None

    def map(self, stage: str, function: Callable[..., Result], work: Work) -> list[Result]:
        """Return ``function(shard, argument)`` for each (shard number, argument), in order."""
        if self._client is None:
            return self._map_on_threads(function, work)
        with self.start_map(stage, function, work) as get_results:
            return get_results()

    def start_map(
        self, stage: str, function: Callable[..., Result], work: Work
    ) -> AbstractContextManager[Callable[[], list[Result]]]:
        """Begin `map` in the background, and yield a function that waits for its results.

        Leaving the block cancels what is unfinished.
        """
        if self._client is None:
            return self._start_on_threads(function, work)
        return self._start_on_workers(self._client, stage, function, work)

    def replace(self, descriptions: Sequence[Any], sizes: Sequence[float]) -> None:
        """Go on with other shards. One whose description is the same object stays where it is."""
        numbers = {id(description): number for number, description in enumerate(descriptions)}
        shards = {}
        owners = {}
        for old_number, shard in self._shards.items():
            number = numbers.get(id(self._descriptions[old_number]))
            if number is not None:
                shards[number] = shard
                owners[number] = self._owners.get(old_number, "")
            elif self._client:
                shard.release()
        self._descriptions = descriptions
        self._sizes = sizes
        self._shards = shards
        self._owners = owners

    def close(self) -> None:
        """Drop the shards from every worker's memory and spill folder."""
        if self._background:
            self._background.shutdown()
            self._background = None
        if self._client:
            for future in self._shards.values():
                future.release()
        self._shards = {}
        self._owners = {}
        self._workers = {}

    def _map_on_threads(self, function: Callable[..., Result], work: Work) -> list[Result]:
        with hide_progress(), on_threads():
            missing = sorted({number for number, _ in work} - set(self._shards))
            loaded = _call_on_threads(self._load, [(self._descriptions[n],) for n in missing])
            self._shards.update(zip(missing, loaded, strict=True))
            calls = [(self._shards[number], argument) for number, argument in work]
            return _call_on_threads(function, calls)

    @contextmanager
    def _start_on_threads(
        self, function: Callable[..., Result], work: Work
    ) -> Iterator[Callable[[], list[Result]]]:
        if self._background is None:
            self._background = concurrent.futures.ThreadPoolExecutor(1)
        context = copy_context()
        future = self._background.submit(context.run, self._map_on_threads, function, work)
        try:
            yield future.result
        finally:
            future.cancel()

    @contextmanager
    def _start_on_workers(
        self, client: "Client", stage: str, function: Callable[..., Result], work: Work
    ) -> Iterator[Callable[[], list[Result]]]:
        from distributed import KilledWorker

        def submit() -> _Round:
            for _ in range(_ATTEMPTS):
                try:
                    self._distribute(client)
                    return rounds.enter_context(self._submit_round(client, stage, function, work))
                except _WorkersReplaced:
                    self.close()
            raise workers_died(stage)

        def get_results() -> list[Result]:
            current = first
            for _ in range(_ATTEMPTS):
                try:
                    return current.gather(client)
                except KilledWorker as error:
                    raise workers_died(stage) from error
                except _WorkersReplaced:
                    rounds.close()
                    # Otherwise another round has assigned the shards again already.
                    if current.workers is self._workers:
                        self.close()
                    current = submit()
            raise workers_died(stage)

        # The shards are of one kind and in one store, so the first stands for all.
        sent = (self._load, self._descriptions[:1], function)
        with checked_workers(client, sent), ExitStack() as rounds:
            first = submit()
            yield get_results

    @contextmanager
    def _submit_round(
        self, client: "Client", stage: str, function: Callable[..., Any], work: Work
    ) -> Iterator[_Round]:
        name = task_name(stage)
        groups = self._group_into_tasks([number for number, _ in work])
        shards = []
        calls = []
        for positions in groups:
            group = [work[position] for position in positions]
            shards.append([self._shards[number] for number, _ in group])
            calls.append(_Call(function, [argument for _, argument in group]))
        keys = [(name, index) for index in range(len(groups))]
        with large_graph():
            futures = client.map(_call_on_each_shard, shards, calls, key=keys)
        try:
            yield _Round(futures, list(chain(*groups)), self._workers)
        finally:
            # This also ends any gathering, which would log errors if it were cancelled.
            for future in futures:
                future.release()

    def _group_into_tasks(self, numbers: list[int]) -> list[list[int]]:
        """The positions in `numbers` that share a task, since Dask spends milliseconds on each."""
        by_owner = defaultdict(list)
        for position, number in enumerate(numbers):
            by_owner[self._owners[number]].append(position)
        groups = []
        for owner, positions in by_owner.items():
            count = math.ceil(min(self._tasks_per_worker.get(owner, math.inf), len(positions)))
            groups += [positions[start::count] for start in range(count)]
        return groups

    def _distribute(self, client: "Client") -> None:
        """Share out and load the new shards, or all of them if a worker has come or gone."""
        workers = {address: each["nthreads"] for address, each in active_workers(client).items()}
        if workers != self._workers:
            self._workers = workers
            owners = _assign_shards(self._sizes, workers, {})
        elif len(self._shards) < len(self._sizes):
            owners = _assign_shards(self._sizes, workers, self._owners)
        else:
            return
        to_load: dict[str, deque[int]] = defaultdict(deque)
        for number, owner in sorted(owners.items()):
            if number not in self._shards or self._owners[number] != owner:
                to_load[owner].append(number)
        self._owners = owners
        self._load_shards(client, to_load)
        self._tasks_per_worker = self._count_tasks(client)

    def _load_shards(self, client: "Client", to_load: dict[str, deque[int]]) -> None:
        """Load each worker's shards in order, with no more submitted than it has threads.

        An idle worker would steal a load that waits in a queue, and keep that shard for good.
        """
        from distributed import wait

        name = task_name(self._stage)

        def submit_next(owner: str) -> Any:
            number = to_load[owner].popleft()
            placement = {"workers": [owner], "allow_other_workers": True} if owner else {}
            load = _Call(self._load, self._descriptions[number])
            self._shards[number] = client.submit(load, key=(name, number), **placement)
            return self._shards[number]

        loading = set()
        for owner, numbers in to_load.items():
            threads = self._workers.get(owner, len(numbers))
            for _ in range(min(len(numbers), threads)):
                loading.add(submit_next(owner))
        while loading:
            try:
                loaded, loading = wait(loading, _POLL_SECONDS, "FIRST_COMPLETED")
            except TimeoutError:
                _raise_if_replaced(client, self._workers)
                continue
            for future in loaded:
                _, number = future.key
                owner = self._owners[number]
                if to_load[owner]:
                    loading.add(submit_next(owner))

    def _count_tasks(self, client: "Client") -> dict[str, float]:
        """A worker's tasks in a round: one a thread, or more if it may spill or lacks a shard."""
        futures = list(self._shards.values())
        sizes = client.nbytes([future.key for future in futures], summary=False)
        holders = client.who_has(futures)
        owned_bytes: dict[str, float] = defaultdict(float)
        for number, future in self._shards.items():
            owner = self._owners[number]
            owned_bytes[owner] += sizes[future.key] if owner in holders[future.key] else math.inf
        counts = {}
        for address, worker in worker_descriptions(client).items():
            share = owned_bytes[address] / (worker["memory_limit"] or usable_memory())
            tasks_per_thread = share / _TASK_MEMORY_SHARE if share > SAFE_MEMORY_SHARE else 1
            counts[address] = worker["nthreads"] * tasks_per_thread
        return counts


def _assign_shards(
    sizes: Sequence[float], threads: dict[str, int], assigned: dict[int, str]
) -> dict[int, str]:
    """Give each other shard, largest first, to the worker with the least load for each thread."""
    if not threads:
        return dict.fromkeys(range(len(sizes)), "")
    loads = dict.fromkeys(sorted(threads), 0.0)
    for number, owner in assigned.items():
        loads[owner] += sizes[number]
    owners = dict(assigned)
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        if number not in owners:
            owner = min(loads, key=lambda address: loads[address] / threads[address])
            loads[owner] += sizes[number]
            owners[number] = owner
    return owners


def _call_on_threads(
    function: Callable[..., Result], calls: Sequence[tuple[Any, ...]]
) -> list[Result]:
    """Call `function` with each tuple of arguments, on this thread and on one for each other core.

    A round may take a millisecond, which is less than Dask's scheduler would spend on it.
    """
    results: dict[int, Result] = {}
    waiting = deque(range(len(calls)))

    def take_calls() -> None:
        while True:
            try:
                position = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = function(*calls[position])
            except BaseException:
                waiting.clear()
                raise

    pool = _thread_pool(os.getpid())
    helper_count = min(thread_count(), len(calls)) - 1
    helpers = [pool.submit(copy_context().run, take_calls) for _ in range(helper_count)]
    try:
        take_calls()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        concurrent.futures.wait(started)
    for helper in started:
        helper.result()
    return [results[position] for position in range(len(calls))]


@cache
def _thread_pool(pid: int) -> concurrent.futures.ThreadPoolExecutor:
    """One for each process, since a forked one has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(thread_count(), "distlbp")


def _raise_if_replaced(client: "Client", earlier_workers: dict[str, int]) -> None:
    workers = active_workers(client)
    if earlier_workers and workers and workers.keys().isdisjoint(earlier_workers):
        raise _WorkersReplaced


class _Call:
    """A function with its last argument, wrapped so that Dask does not search that for keys."""

    def __init__(self, function: Callable[..., Any], argument: Any) -> None:
        self.function = function
        self.argument = argument

    def __call__(self) -> Any:
        return self.function(self.argument)


def _call_on_each_shard(shards: list[Any], call: _Call) -> list[Any]:
    """`call.argument` has one argument for each shard."""
    return [
        call.function(shard, argument)
        for shard, argument in zip(shards, call.argument, strict=True)
    ]
