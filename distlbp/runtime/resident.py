"""Shards that stay in worker memory from one round of tasks to the next."""

import asyncio
import concurrent.futures
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker, wait
from distributed.system import MEMORY_LIMIT

from distlbp.runtime.progress import unreported
from distlbp.runtime.tasks import (
    current_client,
    large_graph,
    map_tasks,
    task_name,
    worker_descriptions,
    workers_died,
)

Result = TypeVar("Result")

#: As often as Dask tries a task whose workers die.
_ATTEMPTS = 4
_SECONDS_BETWEEN_LOOKS = 1
#: Shares of a worker's memory. Dask starts to spill at 0.6, and a task pins all its shards.
_SAFE_SHARE, _PINNED_SHARE = 0.4, 1 / 7


class _Stranded(Exception):
    """Other workers have replaced every one that the shards were meant for.

    After a moment without any worker, Dask waits for a task's own worker for good, in spite of
    `allow_other_workers`.
    """


class Resident:
    """Each shard is the result of a task, so Dask can spill it, or rebuild it if it is lost.

    Parameters
    ----------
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
        self._stage, self._load, self._descriptions, self._sizes = stage, load, descriptions, sizes
        self._client = current_client()
        self._threads: dict[str, int] = {}
        self._homes: dict[int, str] = {}
        self._tasks: dict[str, float] = {}
        self._shards: dict[int, Any] = {}

    def map(
        self, stage: str, function: Callable[..., Result], work: Sequence[tuple[int, Any]]
    ) -> list[Result]:
        """Return ``function(shard, argument)`` for each (shard number, argument), in order."""
        if self._client is None:
            with unreported():
                self._load_here([number for number, _ in work])
                items = [(self._shards[number], argument) for number, argument in work]
                return map_tasks(stage, lambda item: function(*item), items)
        for _ in range(_ATTEMPTS):
            try:
                self._place(self._client)
                return self._gather(self._client, stage, function, work)
            except KilledWorker as error:
                raise workers_died(stage) from error
            except _Stranded:
                self.close()
        raise workers_died(stage)

    def close(self) -> None:
        """Drop the shards from every worker's memory and spill folder."""
        for shard in self._shards.values():
            if isinstance(shard, Future):
                shard.release()
        self._shards, self._homes, self._threads = {}, {}, {}

    def _load_here(self, numbers: list[int]) -> None:
        missing = sorted(set(numbers) - set(self._shards))
        descriptions = [self._descriptions[number] for number in missing]
        loaded = map_tasks(self._stage, self._load, descriptions)
        self._shards.update(zip(missing, loaded, strict=True))

    def _gather(
        self,
        client: Client,
        stage: str,
        function: Callable[..., Result],
        work: Sequence[tuple[int, Any]],
    ) -> list[Result]:
        name, groups = task_name(stage), self._groups([number for number, _ in work])
        with large_graph():
            futures = client.map(
                _call_each,
                [[self._shards[work[index][0]] for index in group] for group in groups],
                [_Call(function, [work[index][1] for index in group]) for group in groups],
                key=[(name, index) for index in range(len(groups))],
            )

        async def gather() -> list[Result]:
            results = await client.gather(futures, asynchronous=True)
            by_index = dict(zip(chain(*groups), chain(*results), strict=True))
            return [by_index[index] for index in range(len(work))]

        loop: Any = client.loop
        gathering = asyncio.run_coroutine_threadsafe(gather(), loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([gathering], _SECONDS_BETWEEN_LOOKS).done:
                self._check_homes(client)
            return gathering.result()
        finally:
            # This also ends the gathering, which would log errors if it were cancelled.
            for future in futures:
                future.release()

    def _groups(self, numbers: list[int]) -> list[list[int]]:
        """Positions in `numbers` that share a task, since Dask spends milliseconds on each."""
        by_home = defaultdict(list)
        for index, number in enumerate(numbers):
            by_home[self._homes[number]].append(index)
        groups = []
        for home, indices in by_home.items():
            count = math.ceil(min(self._tasks.get(home, math.inf), len(indices)))
            groups += [indices[start::count] for start in range(count)]
        return groups

    def _check_homes(self, client: Client) -> None:
        running = _running_threads(client)
        if self._threads and running and running.keys().isdisjoint(self._threads):
            raise _Stranded

    def _place(self, client: Client) -> None:
        """Share the shards out evenly, and again whenever a worker comes or goes."""
        threads = _running_threads(client)
        if self._shards and threads == self._threads:
            return
        self._threads = threads
        loads = dict.fromkeys(sorted(threads), 0.0)
        name = task_name(self._stage)
        queues: dict[str, list[int]] = defaultdict(list)
        for number in sorted(range(len(self._sizes)), key=lambda number: -self._sizes[number]):
            home = min(loads, key=lambda worker: loads[worker] / threads[worker], default="")
            if home:
                loads[home] += self._sizes[number]
            if self._homes.get(number) != home:
                self._homes[number] = home
                queues[home].append(number)

        def submit_next(home: str) -> None:
            queues[home].remove(number := min(queues[home]))
            self._shards[number] = client.submit(
                _Call(self._load, self._descriptions[number]),
                key=(name, number),
                **({"workers": [home], "allow_other_workers": True} if home else {}),
            )
            loading.add(self._shards[number])

        # An idle worker would steal a load that waits in a queue, and keep that shard for good.
        loading: set[Any] = set()
        for home, queue in queues.items():
            for _ in range(min(len(queue), threads.get(home, len(queue)))):
                submit_next(home)
        while loading:
            try:
                loaded, loading = wait(loading, _SECONDS_BETWEEN_LOOKS, "FIRST_COMPLETED")
            except TimeoutError:
                self._check_homes(client)
                continue
            for future in loaded:
                if queues[home := self._homes[future.key[1]]]:
                    submit_next(home)
        self._tasks = self._task_counts(client)

    def _task_counts(self, client: Client) -> dict[str, float]:
        """For each worker, a task for each thread; or more, if it may spill or lacks a shard."""
        shards = list(self._shards.values())
        sizes = client.nbytes([shard.key for shard in shards], summary=False)
        holders = client.who_has(shards)
        held: dict[str, float] = defaultdict(float)
        for number, shard in self._shards.items():
            home = self._homes[number]
            held[home] += sizes[shard.key] if home in holders[shard.key] else math.inf
        counts = {}
        for home, worker in worker_descriptions(client).items():
            share = held[home] / (worker["memory_limit"] or MEMORY_LIMIT)
            counts[home] = worker["nthreads"] * (
                share / _PINNED_SHARE if share > _SAFE_SHARE else 1
            )
        return counts


def _running_threads(client: Client) -> dict[str, int]:
    """Without newcomers that are still being checked, whose shards would go to the others."""
    return {
        address: worker["nthreads"]
        for address, worker in worker_descriptions(client).items()
        if worker["status"] == "running"
    }


class _Call:
    """A function with its last argument, which Dask does not search for keys."""

    def __init__(self, function: Callable[..., Any], argument: Any) -> None:
        self.function, self.argument = function, argument

    def __call__(self) -> Any:
        return self.function(self.argument)


def _call_each(shards: list[Any], call: _Call) -> list[Any]:
    return list(map(call.function, shards, call.argument))
