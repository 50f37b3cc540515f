"""The exact best subjects: each shard is reduced where it lies, and the driver merges lists."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from distlbp.arrays import Array
from distlbp.gallery.results import Hit
from distlbp.gallery.shards import Shard
from distlbp.gallery.state import State
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.leaders import no_leaders, update_leaders
from distlbp.methods import stored_method
from distlbp.runtime.resident import Resident
from distlbp.runtime.tasks import current_client, memory_per_task, thread_count
from distlbp.stages.precision import suited
from distlbp.stores.features import stored_comparator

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


class Ranker:
    """Keeps one version of a gallery in the workers' memory, as far as it fits.

    The rest is read from the gallery for each batch of probes. Spilling it would be slower, and
    would leave copies of the features on the workers' disks.
    """

    def __init__(self, state: State) -> None:
        self.state, self._client, self._threads = state, current_client(), thread_count()
        # Small shards come first: enrolment may delete those while a search is under way.
        shards = sorted(state.shards, key=lambda shard: (len(shard), shard.location.name))
        sizes, memory = [shard.nbytes for shard in shards], memory_per_task()
        room = (_KEPT_SHARE * memory - _LIBRARY_BYTES) * self._threads - _NAME_BYTES * len(state)
        if state.model:
            stored_method(state.model.dataset.attrs)  # Refuse at once if a plug-in is missing.
        # Here, since a plug-in's comparator may exist in this process alone.
        comparator = shards and suited(stored_comparator(shards[0].store().small), shards)
        described = list(zip(shards, np.cumsum(sizes) <= room, strict=True))
        self._resident = Resident("load gallery", partial(_load, comparator), described, sizes)

    def serves(self, state: State) -> bool:
        return state.version == self.state.version and current_client() is self._client

    def close(self) -> None:
        self._resident.close()

    def batch_size(self, top: int) -> int:
        """How many probes to rank at a time."""
        shards = self.state.shards
        candidates = sum(min(top, len(shard)) for shard in shards)
        fitting = _PROBE_BYTES // max((shard.layout.row_bytes for shard in shards), default=1)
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
        try:
            results = iter(self._resident.map("search", _rank_shard, work))
        except BaseException:
            self.close()  # Or a failed load would outlast its cause.
            raise
        ranked = []
        for part in parts:
            leaders = list(islice(results, shards))
            for k in range(len(part)):
                lists = [zip(*(column[k] for column in each), strict=True) for each in leaders]
                ranked.append(_best(lists, top))
        return ranked


def _best(lists: Iterable[Iterable[tuple[float, str, str]]], top: int) -> list[Hit]:
    hits: dict[str, Hit] = {}
    for negated, subject, path in heapq.merge(*lists):
        if subject not in hits:
            hits[subject] = Hit(subject, path, -float(negated))
            if len(hits) == top:
                break
    return list(hits.values())


def _load(comparator: Any, description: tuple[Shard, bool]) -> _Loaded:
    shard, is_kept = description
    small = shard.store().small
    subjects = small["subject"].to_numpy()
    numbers = np.r_[0, np.cumsum(subjects[1:] != subjects[:-1])].astype(np.int32)
    blocks = list(map(comparator.prepare, shard.chunks())) if is_kept else []
    return _Loaded(shard, comparator, subjects, numbers, small["path"].to_numpy(), blocks)


def _rank_shard(loaded: _Loaded, work: tuple[Array, int]) -> tuple[Array, Array, Array]:
    """Negated scores, subjects and paths, each (probes, places), so that rows sort as tuples."""
    probes, top = work
    numbers, chunk = loaded.subject_numbers, loaded.shard.layout.chunks[0]
    scores, rows = no_leaders(len(probes), min(top, numbers[-1] + 1))
    blocks = loaded.blocks or map(loaded.comparator.prepare, loaded.shard.chunks())
    for position, prepared in enumerate(blocks):
        for start in range(0, len(probes), _TILE_PROBES):
            part = slice(start, start + _TILE_PROBES)
            tile = loaded.comparator.compare(probes[part], prepared)
            update_leaders(tile, position * chunk, numbers, scores[part], rows[part])
    return -scores, loaded.subjects[rows].astype(object), loaded.paths[rows].astype(object)
