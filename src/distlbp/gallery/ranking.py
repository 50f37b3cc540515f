"""The exact best subjects: each shard is reduced where it lies, and the driver merges lists."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from distlbp.arrays import Array
from distlbp.gallery.results import Hit
from distlbp.gallery.shards import Shard
from distlbp.gallery.state import State
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.leaders import no_leaders, update_leaders
from distlbp.runtime.resident import Resident
from distlbp.runtime.tasks import current_client, memory_per_task, thread_count
from distlbp.stores.checked import damaged
from distlbp.stores.features import stored_comparator
from distlbp.stores.store import Store, is_store

#: Dask starts to spill at this share of a worker's memory, of which libraries take some too.
_KEPT_SHARE, _LIBRARY_BYTES = 0.6, 3 * 10**8
_NAME_BYTES = 128
_MOST_PROBES, _PROBE_BYTES, _MOST_CANDIDATES = 2048, 2**23, 2**21
_TILE_PROBES = 512
_LEAST_TASK_PROBES = 64


@dataclass(frozen=True)
class _Loaded:
    """A shard as a worker holds it. `blocks` is empty if the features are read for each search."""

    shard: Shard
    comparator: Comparator
    subjects: Array
    subject_numbers: Array
    paths: Array
    blocks: list[Any]

    def __sizeof__(self) -> int:
        """What Dask counts against the worker's memory."""
        return int(sum(map(sizeof, self.blocks))) + _NAME_BYTES * len(self.shard)

    def prepared(self) -> Iterator[Any]:
        return iter(self.blocks) if self.blocks else _prepare(self.shard, self.comparator)


class Ranker:
    """Keeps one version of a gallery in the workers' memory, as far as it fits.

    The rest is read from the gallery for each batch of probes. Spilling it would be slower, and
    would leave copies of the features on the workers' disks.
    """

    def __init__(self, state: State) -> None:
        self.state, self._client, self._threads = state, current_client(), thread_count()
        # Small shards come first: enrolment may delete those while a search is under way.
        shards = sorted(state.shards, key=len)
        sizes = [len(shard) * shard.row_bytes for shard in shards]
        per_thread = _KEPT_SHARE * memory_per_task() - _LIBRARY_BYTES
        room = per_thread * self._threads - _NAME_BYTES * len(state)
        descriptions = list(zip(shards, (np.cumsum(sizes) <= room).tolist(), strict=True))
        self._resident = Resident("load gallery", _load, descriptions, sizes)

    def serves(self, state: State) -> bool:
        return state.version == self.state.version and current_client() is self._client

    def close(self) -> None:
        self._resident.close()

    def batch_size(self, top: int) -> int:
        """How many probes to rank at a time."""
        shards = self.state.shards
        candidates = sum(min(top, len(shard)) for shard in shards)
        fitting = _PROBE_BYTES // max((shard.row_bytes for shard in shards), default=1)
        return max(1, min(_MOST_PROBES, max(fitting, 256), _MOST_CANDIDATES // max(1, candidates)))

    def rank(self, probes: Array, top: int) -> list[list[Hit]]:
        """Each probe's best subjects. Ties go to the first subject by name, then the first path."""
        shards = len(self.state.shards)
        if not shards or not len(probes):
            return [[] for _ in probes]
        # Few shards cannot keep every worker busy, so the probes are shared out too.
        wanted = -(-2 * self._threads // shards)
        parts = np.array_split(probes, max(1, min(wanted, len(probes) // _LEAST_TASK_PROBES)))
        work = [(number, (part, top)) for part, number in product(parts, range(shards))]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            leaders = self._resident.map("search", _rank_shard, work)
        return [
            _best([zip(*(column[k] for column in each), strict=True) for each in lists], top)
            for first, part in zip(range(0, len(work), shards), parts, strict=True)
            for lists in [leaders[first : first + shards]]
            for k in range(len(part))
        ]


def _best(lists: Iterable[Iterable[tuple[float, str, str]]], top: int) -> list[Hit]:
    hits: dict[str, Hit] = {}
    for negated, subject, path in heapq.merge(*lists):
        if subject not in hits:
            hits[subject] = Hit(subject, path, -float(negated))
            if len(hits) == top:
                break
    return list(hits.values())


def _load(description: tuple[Shard, bool]) -> _Loaded:
    shard, is_kept = description
    if not is_store(shard.location):
        raise damaged(shard.location, "is missing")
    small = Store.open(shard.location, "features").small
    comparator, subjects = stored_comparator(small), small["subject"].to_numpy()
    numbers = np.r_[0, np.cumsum(subjects[1:] != subjects[:-1])].astype(np.int32)
    blocks = list(_prepare(shard, comparator)) if is_kept else []
    return _Loaded(shard, comparator, subjects, numbers, small["path"].to_numpy(), blocks)


def _prepare(shard: Shard, comparator: Comparator) -> Iterator[Any]:
    for position in range(shard.layout.grid[0]):
        yield comparator.prepare(shard.features.read(shard.layout.row_chunk(position)))


def _rank_shard(loaded: _Loaded, work: tuple[Array, int]) -> tuple[Array, Array, Array]:
    """Negated scores, subjects and paths, each (probes, places), so that rows sort as tuples."""
    probes, top = work
    numbers, chunk = loaded.subject_numbers, loaded.shard.layout.chunks[0]
    scores, rows = no_leaders(len(probes), min(top, numbers[-1] + 1))
    for position, prepared in enumerate(loaded.prepared()):
        for start in range(0, len(probes), _TILE_PROBES):
            part = slice(start, start + _TILE_PROBES)
            tile = loaded.comparator.compare(probes[part], prepared)
            update_leaders(tile, position * chunk, numbers, scores[part], rows[part])
    return -scores, loaded.subjects[rows].astype(object), loaded.paths[rows].astype(object)
