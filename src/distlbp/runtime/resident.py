"""Shards that stay in worker memory from one round of tasks to the next."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker

from distlbp.runtime.progress import unreported
from distlbp.runtime.tasks import (
    current_client,
    map_tasks,
    task_name,
    worker_descriptions,
    workers_died,
)

Result = TypeVar("Result")


class Resident:
    """Each shard is the result of a task, so Dask can spill it, or rebuild it if it is lost.

    Parameters
    ----------
    load : called as ``load(description)`` to make a shard
    descriptions : a small picklable value for each shard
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
        self._place(self._client)
        name = task_name(stage)
        futures = self._client.map(
            _call,
            [self._shards[number] for number, _ in work],
            [_Call(function, argument) for _, argument in work],
            key=[(name, index) for index in range(len(work))],
        )
        try:
            return list(self._client.gather(futures))
        except KilledWorker as error:
            raise workers_died(stage) from error
        finally:
            for future in futures:
                future.release()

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

    def _place(self, client: Client) -> None:
        """Share the shards out evenly, and again whenever a worker comes or goes."""
        # A newcomer that is still being checked would pass its shards on to the others for good.
        threads = {
            address: worker["nthreads"]
            for address, worker in worker_descriptions(client).items()
            if worker["status"] == "running"
        }
        if self._shards and threads == self._threads:
            return
        self._threads = threads
        loads = dict.fromkeys(sorted(threads), 0.0)
        name = task_name(self._stage)
        for number in sorted(range(len(self._sizes)), key=lambda number: -self._sizes[number]):
            home = min(loads, key=lambda worker: loads[worker] / threads[worker], default="")
            if home:
                loads[home] += self._sizes[number]
            if self._homes.get(number) != home:
                self._homes[number] = home
                self._shards[number] = client.submit(
                    _call,
                    _Call(self._load, self._descriptions[number]),
                    key=(name, number),
                    **({"workers": [home], "allow_other_workers": True} if home else {}),
                )


class _Call:
    """A function with its last argument, which Dask does not search for keys."""

    def __init__(self, function: Callable[..., Any], argument: Any) -> None:
        self.function, self.argument = function, argument


def _call(*values: Any) -> Any:
    *shard, call = values
    return call.function(*shard, call.argument)
