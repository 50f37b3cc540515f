"""The exact best subjects: each shard is reduced where it lies, and the driver merges lists."""

from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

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
from distlbp.stores.texts import in_one_piece

#: Dask starts to spill at this share of a worker's memory, of which libraries take some too.
_KEPT_SHARE, _LIBRARY_BYTES = 0.6, 3 * 10**8
_NAME_BYTES = 128
_MOST_PROBES, _PROBE_BYTES, _MOST_CANDIDATES = 2048, 2**23, 2**21
_TILE_PROBES = 1024
_LEAST_TASK_PROBES = 64
_ROUND_GROWTH = 4

#: A subject, a path and a score.
_Entry = tuple[str, str, float]


class _Candidates(NamedTuple):
    """A shard's best subjects for some probes, in one list."""

    probes: Array
    scores: Array
    subjects: Array
    paths: Array


@dataclass(frozen=True)
class _Loaded:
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
        memory = memory_per_task()
        room = (_KEPT_SHARE * memory - _LIBRARY_BYTES) * self._threads - _NAME_BYTES * len(state)
        if state.model:
            stored_method(state.model.dataset.attrs)  # Refuse at once if a plug-in is missing.
        # Here, since a plug-in's comparator may exist in this process alone.
        comparator: Any = shards and suited(stored_comparator(shards[0].store().small), shards)
        sizes = [
            len(shard) * comparator.prepared_bytes(shard.layout.shape[1], shard.layout.row_bytes)
            for shard in shards
        ]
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
        # In rounds: the best so far set floors, below which later shards neither score nor report.
        floors, found, done = np.full(len(probes), -np.inf, np.float32), list[_Candidates](), 0
        while True:
            stop = done * _ROUND_GROWTH or self._threads
            if 2 * stop > shards or len(probes) < _LEAST_TASK_PROBES:
                stop = shards
            found += self._candidates(range(done, stop), probes, floors, top)
            ranked, done = _best(found, len(probes), top), stop
            if done == shards:
                return [[Hit(*entry) for entry in entries] for entries in ranked]
            last = [entries[-1][2] if len(entries) == top else -np.inf for entries in ranked]
            # An equal score may still win by its name.
            floors = np.nextafter(np.array(last, np.float32), -np.inf)

    def _candidates(
        self, shards: range, probes: Array, floors: Array, top: int
    ) -> list[_Candidates]:
        # Few shards cannot keep every worker busy, so the probes are shared out too.
        wanted = -(-2 * self._threads // len(self.state.shards))
        count = max(1, min(wanted, len(probes) // _LEAST_TASK_PROBES))
        parts = [np.array_split(each, count) for each in (np.arange(len(probes)), probes, floors)]
        work = [(shard, (*part, top)) for part in zip(*parts, strict=True) for shard in shards]
        try:
            return self._resident.map("search", _rank_shard, work)
        except BaseException:
            self.close()  # Or a failed load would outlast its cause.
            raise


def _best(found: list[_Candidates], count: int, top: int) -> list[list[_Entry]]:
    probes, scores, subjects, paths = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((-scores, probes))
    ranked, starts = [], probes[order].searchsorted(np.arange(count + 1)).tolist()
    columns = subjects[order], paths[order], scores[order].tolist()
    for start, stop in pairwise(starts):
        entries = zip(*(column[start:stop] for column in columns), strict=True)
        best: dict[str, _Entry] = {}
        for entry in chain.from_iterable(
            sorted(tied) for _, tied in groupby(entries, itemgetter(2))
        ):
            best.setdefault(entry[0], entry)
            if len(best) == top:
                break
        ranked.append(list(best.values()))
    return ranked


def _load(comparator: Any, description: tuple[Shard, bool]) -> _Loaded:
    shard, is_kept = description
    small = shard.store().small
    subjects, paths = (in_one_piece(small[name].data) for name in ("subject", "path"))
    numbers = subjects.dictionary_encode().indices.to_numpy()
    blocks = list(map(comparator.prepare, shard.chunks())) if is_kept else []
    return _Loaded(shard, comparator, subjects, numbers, paths, blocks)


def _rank_shard(loaded: _Loaded, work: tuple[Array, Array, Array, int]) -> _Candidates:
    numbers, probes, floors, top = work
    subjects, chunk = loaded.subject_numbers, loaded.shard.layout.chunks[0]
    scores, rows = no_leaders(floors, min(top, subjects[-1] + 1))
    parts = [slice(start, start + _TILE_PROBES) for start in range(0, len(probes), _TILE_PROBES)]
    searchers = [loaded.comparator.searcher(probes[part]) for part in parts]
    blocks = loaded.blocks or map(loaded.comparator.prepare, loaded.shard.chunks())
    for position, prepared in enumerate(blocks):
        for part, search in zip(parts, searchers, strict=True):
            strips = search(prepared, scores[part, -1])
            update_leaders(strips, position * chunk, subjects, scores[part], rows[part])
    is_taken = rows >= 0
    names = (
        np.asarray(each.take(rows[is_taken]), object) for each in (loaded.subjects, loaded.paths)
    )
    return _Candidates(numbers.repeat(is_taken.sum(axis=1)), scores[is_taken], *names)
