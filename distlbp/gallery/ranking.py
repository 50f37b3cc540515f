"""Finds each probe's best subjects, exactly.

The worker that holds a shard reduces it to its best subjects, and the driver merges those lists.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.gallery.hits import Hit
from distlbp.gallery.shards import Shard
from distlbp.gallery.state import State
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.reductions import empty_top_k, update_top_k
from distlbp.runtime.progress import hide_progress
from distlbp.runtime.resident import ResidentShards
from distlbp.runtime.tasks import current_client, memory_per_task, thread_count
from distlbp.stages.precision import choose_precision
from distlbp.stores.coordinates import to_arrow
from distlbp.stores.features import stored_comparator

#: Dask starts to spill at this share of a worker's memory.
_MEMORY_SHARE = 0.6
#: What a worker's libraries take of that share.
_LIBRARY_BYTES = 3 * 10**8
#: About what an entry's subject and path take.
_NAME_BYTES = 128
#: Limits on a batch of probes: its size, its features' bytes, and the hits that all shards return.
_MOST_PROBES, _MOST_PROBE_BYTES, _MOST_CANDIDATES = 2048, 2**23, 2**21
#: However long their rows, this many probes share one pass over the gallery.
_FEWEST_BATCH_PROBES = 256
_TILE_PROBES = 1024
_FEWEST_TASK_PROBES = 64
#: Each round of a search multiplies the number of shards that have been searched by this.
_ROUND_GROWTH = 4


class _Query(NamedTuple):
    """Some of a batch's probes: their positions in it, their features and their floors.

    A score that does not exceed a probe's floor cannot be among its `top` best.
    """

    probes: Array
    features: Array
    floors: Array
    top: int


class _Candidates(NamedTuple):
    """A shard's best subjects for some probes, as the columns of one table."""

    probes: Array
    scores: Array
    subjects: Array
    paths: Array


@dataclass(frozen=True)
class _LoadedShard:
    """A shard as a worker holds it. `blocks` is empty if the features are read for each search."""

    shard: Shard
    comparator: Comparator
    subjects: pa.Array
    subject_numbers: Array
    paths: pa.Array
    blocks: list[Any]

    def __sizeof__(self) -> int:
        """What Dask counts against the worker's memory."""
        from dask.sizeof import sizeof

        return int(sum(sizeof(block) for block in self.blocks)) + _NAME_BYTES * len(self.shard)


class Ranker:
    """Searches one version of a gallery, which it keeps in the workers' memory as far as it fits.

    The rest is read from the gallery for each batch of probes. Spilling it would be slower, and
    would leave copies of the features on the workers' disks.
    """

    comparator: Comparator

    def __init__(self, state: State) -> None:
        self.state = state
        self._client = current_client()
        self._threads = thread_count()
        if state.model:
            _ = state.model.method  # Refuse at once if a plug-in is missing.
        # Small shards come first: enrolment may delete those while a search is under way.
        self._shards = sorted(state.shards, key=lambda shard: (len(shard), shard.location.name))
        self._resident = self._load_shards() if self._shards else None

    def _load_shards(self) -> ResidentShards:
        shards = self._shards
        # Looked up here, since a plug-in's comparator may exist in this process alone.
        self.comparator = choose_precision(stored_comparator(shards[0].store().small), shards)
        row_bytes = self.comparator.prepared_bytes
        sizes = [len(s) * row_bytes(s.layout.shape[1], s.layout.row_bytes) for s in shards]
        room_per_thread = _MEMORY_SHARE * memory_per_task() - _LIBRARY_BYTES
        room = room_per_thread * self._threads - _NAME_BYTES * len(self.state)
        work = list(zip(shards, np.cumsum(sizes) <= room, strict=True))
        return ResidentShards("load gallery", partial(_load, self.comparator), work, sizes)

    def can_search(self, state: State) -> bool:
        """Whether it holds this version of the gallery, on the current cluster."""
        return state.version == self.state.version and current_client() is self._client

    def close(self) -> None:
        """Free the workers' memory."""
        if self._resident is not None:
            self._resident.close()

    def batch_size(self, top: int) -> int:
        """How many probes to rank at a time."""
        if not self._shards:
            return _MOST_PROBES
        row_bytes = max(shard.layout.row_bytes for shard in self._shards)
        by_bytes = max(_MOST_PROBE_BYTES // row_bytes, _FEWEST_BATCH_PROBES)
        by_candidates = _MOST_CANDIDATES // sum(min(top, len(shard)) for shard in self._shards)
        return max(1, min(_MOST_PROBES, by_bytes, by_candidates))

    def subjects_at(self, positions: Array) -> list[str]:
        """The subjects of the entries at these ascending positions in the state's keys."""
        work = [(self._shards.index(shard), rows) for shard, rows in self.state.by_shard(positions)]
        with hide_progress():
            return [name for names in self._map(_subjects_at, work) for name in names]

    def rank(self, probes: Array, top: int) -> list[list[Hit]]:
        """Each probe's best subjects. Ties go to the first subject by name, then the first path."""
        if not self._shards or not len(probes):
            return [[] for _ in probes]
        candidates: list[_Candidates] = []
        ranked: list[list[Hit]] = [[] for _ in probes]
        for shards in self._rounds(len(probes)):
            # The best hits so far set floors, below which later shards neither score nor report.
            lowest = [hits[-1].score if len(hits) == top else -np.inf for hits in ranked]
            # An equal score may still win by its name.
            floors = np.nextafter(np.array(lowest, np.float32), -np.inf)
            queries = self._queries(probes, floors, top)
            work = [(shard, query) for query in queries for shard in shards]
            candidates += self._map(_rank_shard, work)
            ranked = _merge(candidates, len(probes), top)
        return ranked

    def _rounds(self, probes: int) -> list[range]:
        """The shards that each round searches. A few probes gain nothing from several rounds."""
        ends = []
        end = self._threads
        while 2 * end <= len(self._shards) and probes >= _FEWEST_TASK_PROBES:
            ends.append(end)
            end *= _ROUND_GROWTH
        return [range(*bounds) for bounds in pairwise([0, *ends, len(self._shards)])]

    def _queries(self, probes: Array, floors: Array, top: int) -> list[_Query]:
        """Split the probes, since a few shards cannot keep every worker busy."""
        wanted = math.ceil(2 * self._threads / len(self._shards))
        count = max(1, min(wanted, len(probes) // _FEWEST_TASK_PROBES))
        parts = np.array_split(np.arange(len(probes)), count)
        return [_Query(part, probes[part], floors[part], top) for part in parts]

    def _map(self, function: Any, work: list[tuple[int, Any]]) -> list[Any]:
        """Call `function` with each numbered shard and its argument, where the shard is held."""
        assert self._resident is not None
        try:
            return self._resident.map("search", function, work)
        except BaseException:
            self.close()  # Or a failed load would outlast its cause.
            raise


def _merge(candidates: list[_Candidates], probe_count: int, top: int) -> list[list[Hit]]:
    """Each probe's best subjects among the candidates of all shards."""
    merged = _Candidates(*(np.concatenate(column) for column in zip(*candidates, strict=True)))
    order = np.lexsort((-merged.scores, merged.probes))
    bounds = merged.probes[order].searchsorted(np.arange(probe_count + 1)).tolist()
    subjects = merged.subjects[order]
    paths = merged.paths[order]
    scores = merged.scores[order].tolist()
    ranked = []
    for start, stop in pairwise(bounds):
        hits = (Hit(subjects[row], paths[row], scores[row]) for row in range(start, stop))
        ranked.append(_best_subjects(hits, top))
    return ranked


def _best_subjects(hits: Iterable[Hit], top: int) -> list[Hit]:
    """The first hit of each of the first `top` subjects. `hits` come by descending score."""
    best: dict[str, Hit] = {}
    for _, tied in groupby(hits, attrgetter("score")):
        for hit in sorted(tied):
            best.setdefault(hit.subject, hit)
            if len(best) == top:
                return list(best.values())
    return list(best.values())


def _load(comparator: Comparator, work: tuple[Shard, bool]) -> _LoadedShard:
    shard, fits_in_memory = work
    labels = shard.store().small
    subjects = to_arrow(labels["subject"].data)
    paths = to_arrow(labels["path"].data)
    numbers = subjects.dictionary_encode().indices.to_numpy()
    blocks = [comparator.prepare(chunk) for chunk in shard.chunks()] if fits_in_memory else []
    return _LoadedShard(shard, comparator, subjects, numbers, paths, blocks)


def _subjects_at(loaded: _LoadedShard, rows: Array) -> list[str]:
    return list(loaded.subjects.take(rows).to_pylist())


def _rank_shard(loaded: _LoadedShard, query: _Query) -> _Candidates:
    """The shard's best subjects for each of the query's probes, each with its best image."""
    comparator = loaded.comparator
    subject_count = loaded.subject_numbers[-1] + 1
    scores, rows = empty_top_k(query.floors, min(query.top, subject_count))
    starts = range(0, len(query.probes), _TILE_PROBES)
    tiles = [slice(start, start + _TILE_PROBES) for start in starts]
    searchers = [comparator.searcher(query.features[tile]) for tile in tiles]
    blocks = loaded.blocks or (comparator.prepare(chunk) for chunk in loaded.shard.chunks())
    for number, block in enumerate(blocks):
        first_row = number * loaded.shard.layout.chunks[0]
        for tile, search in zip(tiles, searchers, strict=True):
            strips = search(block, scores[tile, -1])
            update_top_k(strips, first_row, loaded.subject_numbers, scores[tile], rows[tile])
    is_found = rows >= 0
    return _Candidates(
        probes=query.probes.repeat(is_found.sum(axis=1)),
        scores=scores[is_found],
        subjects=np.asarray(loaded.subjects.take(rows[is_found]), object),
        paths=np.asarray(loaded.paths.take(rows[is_found]), object),
    )
