"""Shards that stay in worker memory from one round of tasks to the next."""

import concurrent.futures
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from distlbp.runtime.progress import unreported
from distlbp.runtime.reserve import on_threads
from distlbp.runtime.tasks import (
    current_client,
    large_graph,
    map_tasks,
    task_name,
    usable_memory,
    worker_descriptions,
    workers_died,
)

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")
Work = Sequence[tuple[int, Any]]

#: As often as Dask tries a task whose workers die.
_ATTEMPTS = 4
_SECONDS_BETWEEN_LOOKS = 1
#: Shares of a worker's memory. Dask starts to spill at 0.6, and a task pins all its shards.
SAFE_SHARE, _PINNED_SHARE = 0.4, 1 / 7


class _Stranded(Exception):
    """Other workers have replaced every one that the shards were meant for.

    After a moment without any worker, Dask waits for a task's own worker for good, in spite of
    `allow_other_workers`.
    """


@dataclass(frozen=True)
class _Submitted:
    """Tasks, the place in the work of each of their results, and the workers at that time."""

    futures: list[Any]
    order: list[int]
    homes: dict[str, int]

    def gather(self, client: "Client") -> list[Any]:
        import asyncio

        async def gather() -> list[Any]:
            results = await client.gather(self.futures, asynchronous=True)
            by_index = dict(zip(self.order, chain(*results), strict=True))
            return [by_index[index] for index in range(len(self.order))]

        loop: Any = client.loop
        gathering = asyncio.run_coroutine_threadsafe(gather(), loop.asyncio_loop)
        while not concurrent.futures.wait([gathering], _SECONDS_BETWEEN_LOOKS).done:
            _check_homes(client, self.homes)
        return gathering.result()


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
        self._background: concurrent.futures.ThreadPoolExecutor | None = None

    def map(self, stage: str, function: Callable[..., Result], work: Work) -> list[Result]:
        """Return ``function(shard, argument)`` for each (shard number, argument), in order."""
        if self._client is None:
            return self._map_here(stage, function, work)
        with self.started(stage, function, work) as results:
            return results()

    def started(
        self, stage: str, function: Callable[..., Result], work: Work
    ) -> AbstractContextManager[Callable[[], list[Result]]]:
        """Begin `map`, and give a function that waits for its results. Leaving drops the work."""
        if self._client is None:
            return self._started_here(stage, function, work)
        return self._started_on(self._client, stage, function, work)

    def close(self) -> None:
        """Drop the shards from every worker's memory and spill folder."""
        if self._background:
            self._background.shutdown()
        if self._client:
            for shard in self._shards.values():
                shard.release()
        self._shards, self._homes, self._threads, self._background = {}, {}, {}, None

    def _map_here(self, stage: str, function: Callable[..., Result], work: Work) -> list[Result]:
        with unreported(), on_threads():
            missing = sorted({number for number, _ in work} - set(self._shards))
            descriptions = [self._descriptions[number] for number in missing]
            loaded = map_tasks(self._stage, self._load, descriptions)
            self._shards.update(zip(missing, loaded, strict=True))
            items = [(self._shards[number], argument) for number, argument in work]
            return map_tasks(stage, lambda item: function(*item), items)

    @contextmanager
    def _started_here(
        self, stage: str, function: Callable[..., Result], work: Work
    ) -> Iterator[Callable[[], list[Result]]]:
        self._background = self._background or concurrent.futures.ThreadPoolExecutor(1)
        future = self._background.submit(copy_context().run, self._map_here, stage, function, work)
        try:
            yield future.result
        finally:
            future.cancel()

    @contextmanager
    def _started_on(
        self, client: "Client", stage: str, function: Callable[..., Result], work: Work
    ) -> Iterator[Callable[[], list[Result]]]:
        from distributed import KilledWorker

        def submit() -> _Submitted:
            for _ in range(_ATTEMPTS):
                try:
                    self._place(client)
                    return stack.enter_context(self._submitted(client, stage, function, work))
                except _Stranded:
                    self.close()
            raise workers_died(stage)

        def results() -> list[Result]:
            submitted = first
            for _ in range(_ATTEMPTS):
                try:
                    return submitted.gather(client)
                except KilledWorker as error:
                    raise workers_died(stage) from error
                except _Stranded:
                    stack.close()
                    if submitted.homes is self._threads:  # Or other work has noticed it already.
                        self.close()
                    submitted = submit()
            raise workers_died(stage)

        with ExitStack() as stack:
            first = submit()
            yield results

    @contextmanager
    def _submitted(
        self, client: "Client", stage: str, function: Callable[..., Any], work: Work
    ) -> Iterator[_Submitted]:
        name, groups = task_name(stage), self._groups([number for number, _ in work])
        with large_graph():
            futures = client.map(
                _call_each,
                [[self._shards[work[index][0]] for index in group] for group in groups],
                [_Call(function, [work[index][1] for index in group]) for group in groups],
                key=[(name, index) for index in range(len(groups))],
            )
        try:
            yield _Submitted(futures, list(chain(*groups)), self._threads)
        finally:
            # This also ends any gathering, which would log errors if it were cancelled.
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

    def _place(self, client: "Client") -> None:
        """Share the shards out evenly, and again whenever a worker comes or goes."""
        from distributed import wait

        threads = _admitted_threads(client)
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
                _check_homes(client, threads)
                continue
            for future in loaded:
                if queues[home := self._homes[future.key[1]]]:
                    submit_next(home)
        self._tasks = self._task_counts(client)

    def _task_counts(self, client: "Client") -> dict[str, float]:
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
            share = held[home] / (worker["memory_limit"] or usable_memory())
            counts[home] = worker["nthreads"] * (share / _PINNED_SHARE if share > SAFE_SHARE else 1)
        return counts


def _check_homes(client: "Client", homes: dict[str, int]) -> None:
    admitted = _admitted_threads(client)
    if homes and admitted and admitted.keys().isdisjoint(homes):
        raise _Stranded


def _admitted_threads(client: "Client") -> dict[str, int]:
    """Without newcomers that are still being checked, whose shards would go to the others.

    A worker that spills often pauses for a moment, which is no reason to load all shards anew.
    """
    return {
        address: worker["nthreads"]
        for address, worker in worker_descriptions(client).items()
        if worker["status"] in ("running", "paused")
    }


class _Call:
    """A function with its last argument, which Dask does not search for keys."""

    def __init__(self, function: Callable[..., Any], argument: Any) -> None:
        self.function, self.argument = function, argument

    def __call__(self) -> Any:
        return self.function(self.argument)


def _call_each(shards: list[Any], call: _Call) -> list[Any]:
    return list(map(call.function, shards, call.argument))
