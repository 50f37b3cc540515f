"""Finds each probe's best subjects, exactly.

The worker that holds a shard reduces it to its best subjects, and the driver merges those lists.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.gallery.hits import Hit, hits_of, listed_columns
from distlbp.gallery.shards import KEY, PANEL_ROWS, Shard
from distlbp.kernels.buffers import round_up
from distlbp.kernels.comparator import Comparator, Searcher
from distlbp.kernels.inner_product import InnerProduct
from distlbp.kernels.real_rows import RoundedRows
from distlbp.kernels.reductions import empty_top_k, update_top_k
from distlbp.runtime.resident import ResidentShards
from distlbp.runtime.tasks import thread_count

#: An entry that may be among a probe's hits: the probe's position in its batch, their score, the
#: key of the entry's subject, and the entry's id.
CANDIDATE = np.dtype([("probe", "<i4"), ("score", "<f4"), ("subject", "<u8"), ("entry", "<i8")])

#: About what an entry's subject, path and metadata take.
_METADATA_BYTES = 128
#: Limits on a batch of probes: its size, its features' bytes, and the hits that all shards return.
_MOST_PROBES = 2048
_MOST_PROBE_BYTES = 2**23
_MOST_CANDIDATES = 2**21
#: However long their rows, this many probes share one pass over the gallery.
_FEWEST_BATCH_PROBES = 256
_TILE_PROBES = 1024
_FEWEST_TASK_PROBES = 64
#: Up to so many probes take a shard in one piece, since a call costs as much as scoring a block.
_MOST_UNBLOCKED_PROBES = 8
#: Each round of a search multiplies the number of shards that have been searched by this.
_ROUND_GROWTH = 4


@dataclass(frozen=True, eq=False)
class Part:
    """The entries of one shard that a search covers: its ascending `rows`, or None for all."""

    shard: Shard
    rows: Array | None = None

    def __len__(self) -> int:
        return len(self.shard) if self.rows is None else len(self.rows)

    def keys(self) -> Array:
        keys = self.shard.keys()
        return keys if self.rows is None else keys[self.rows]

    def ids(self) -> Array:
        return self.shard.first_id + (np.arange(len(self)) if self.rows is None else self.rows)

    def blocks(self) -> Iterator[Array]:
        """The entries' features, in blocks no longer than the shard's chunks."""
        if self.rows is None:
            return self.shard.chunks()
        length = self.shard.layout.chunks[0]
        return iter(np.split(self.shard.take(self.rows), range(length, len(self), length)))


def keys_and_ids(parts: Sequence[Part]) -> tuple[Array, Array]:
    """The `KEY` and the id of every entry of these parts."""
    # As plain bytes, which NumPy joins several times faster than records.
    keys = b"".join(part.keys().view(np.uint8).data for part in parts)
    ids = np.concatenate([np.empty(0, np.int64), *(part.ids() for part in parts)])
    return np.frombuffer(keys, KEY), ids


class _Load(NamedTuple):
    """What a worker is to load. Unless a part `fits`, its features are read for each search."""

    part: Part
    comparator: Comparator
    fits: bool


class _Query(NamedTuple):
    """Some of a batch's probes: their positions in it, their features and their floors.

    A score that does not exceed a probe's floor cannot be among its `top` best. `shared` is a
    place for the searcher of a few probes, so that a worker makes only one for all its parts.
    """

    probes: Array
    features: Array
    floors: Array
    top: int
    wants_metadata: bool
    shared: list[Searcher]


class _Found(NamedTuple):
    """A part's candidates for a query, and if asked a row of `listed_columns` for each."""

    candidates: Array
    entries: pa.RecordBatch | None


@dataclass(frozen=True)
class _LoadedPart:
    """A part as a worker holds it.

    Attributes
    ----------
    blocks : the first row and the prepared features of each block; empty if they do not fit
    unblocked : the same in one block, if the comparator can have both in the same memory
    """

    part: Part
    comparator: Comparator
    ids: Array
    subject_keys: Array
    subject_numbers: Array
    entries: pa.RecordBatch
    blocks: list[tuple[int, Any]]
    unblocked: list[tuple[int, Any]]

    def __sizeof__(self) -> int:
        """What Dask counts against the worker's memory."""
        from dask.sizeof import sizeof

        features = sum(sizeof(block) for _, block in self.unblocked or self.blocks)
        return int(features + self.entries.nbytes + self.ids.nbytes + self.subject_keys.nbytes)


class Ranker:
    """Searches some entries of a gallery, which it keeps in the workers' memory as far as they fit.

    The rest are read from the gallery for each batch of probes. Spilling them would be slower, and
    would leave copies of the features on the workers' disks.

    Attributes
    ----------
    parts : the entries, smallest part first: enrolment may delete those during a search
    nbytes : about how much of the workers' memory it takes
    """

    comparator: Comparator

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.nbytes = 0
        self._loads: list[_Load] = []
        self._threads = 1
        self._resident = ResidentShards("load gallery", _load, [], [])

    def update(self, parts: Sequence[Part], comparator: Comparator, room: float) -> None:
        """Search these parts from now on, in `room` bytes. Those that it holds already stay."""
        self.comparator = comparator
        self._threads = thread_count()
        parts = sorted(parts, key=lambda part: (len(part), part.shard.location.name))
        held = {load.part: load for load in self._loads if load.comparator is comparator}
        self.nbytes = _METADATA_BYTES * sum(map(len, parts))
        loads = []
        for part in parts:
            size = self._size(part)
            fits = self.nbytes + size <= room
            if fits:
                self.nbytes += size
            load = held.get(part)
            loads.append(load if load and load.fits == fits else _Load(part, comparator, fits))
        self._set_loads(loads)

    def drop_others(self, shards: Collection[Shard]) -> None:
        """Free the parts of all but these shards."""
        self._set_loads([load for load in self._loads if load.part.shard in shards])

    def close(self) -> None:
        """Free the workers' memory."""
        self._resident.close()

    def batch_size(self, top: int) -> int:
        """How many probes to rank at a time."""
        if not self.parts:
            return _MOST_PROBES
        row_bytes = max(part.shard.layout.row_bytes for part in self.parts)
        by_bytes = max(_MOST_PROBE_BYTES // row_bytes, _FEWEST_BATCH_PROBES)
        by_candidates = _MOST_CANDIDATES // sum(min(top, len(part)) for part in self.parts)
        return max(1, min(_MOST_PROBES, by_bytes, by_candidates))

    def rank(self, probes: Array, top: int) -> list[list[Hit]]:
        """Each probe's best subjects. Ties go to the first subject by name, then the first path."""
        floors = np.full(len(probes), -np.inf, np.float32)
        found, best = self._search(probes, top, floors, range(len(self.parts)), True)
        hits: list[list[Hit]] = [[] for _ in probes]
        start = 0
        for candidates, entries in found:
            assert entries is not None
            first, last = best.searchsorted([start, start + len(candidates)])
            if first < last:
                rows = best[first:last] - start
                chosen = candidates[rows]
                described = hits_of(entries.take(rows), chosen["score"])
                for probe, hit in zip(chosen["probe"].tolist(), described, strict=True):
                    hits[probe].append(hit)
            start += len(candidates)
        return [_best_subjects(each, top) for each in hits]

    def candidates(
        self,
        probes: Array,
        top: int,
        floors: Array | None = None,
        parts: Collection[Part] | None = None,
    ) -> Array:
        """The `best_candidates` of any number of probes.

        Only scores above the float32 `floors`, and entries of `parts`, count if those are given.
        """
        if floors is None:
            floors = np.full(len(probes), -np.inf, np.float32)
        numbers = [n for n, part in enumerate(self.parts) if parts is None or part in parts]
        batches = [np.empty(0, CANDIDATE)]
        size = self.batch_size(top)
        for start in range(0, len(probes), size):
            batch = slice(start, start + size)
            found, best = self._search(probes[batch], top, floors[batch], numbers, False)
            candidates = _joined(found)[best]
            candidates["probe"] += start
            batches.append(candidates)
        return np.concatenate(batches)

    def _size(self, part: Part) -> int:
        layout = part.shard.layout
        return len(part) * self.comparator.prepared_bytes(layout.shape[1], layout.row_bytes)

    def _set_loads(self, loads: list[_Load]) -> None:
        self._loads = loads
        self.parts = [load.part for load in loads]
        self._resident.replace(loads, [self._size(part) for part in self.parts])

    def _search(
        self, probes: Array, top: int, floors: Array, numbers: Sequence[int], wants_metadata: bool
    ) -> tuple[list[_Found], Array]:
        """What the numbered parts find, and the ascending positions of the best in all of that."""
        found: list[_Found] = []
        best = np.empty(0, np.int64)
        if not len(numbers) or not len(probes):
            return found, best
        for in_round in self._rounds(numbers, len(probes)):
            queries = [
                _Query(positions, probes[positions], floors[positions], top, wants_metadata, [])
                for positions in self._split_probes(len(probes), len(numbers))
            ]
            earlier_count = sum(len(each.candidates) for each in found)
            found += self._map([(number, query) for query in queries for number in in_round])
            candidates = _joined(found)
            contenders = np.concatenate([best, np.arange(earlier_count, len(candidates))])
            # The best so far set floors, below which later shards neither score nor report.
            kept, raised = best_candidates(candidates[contenders], len(probes), top)
            best = np.sort(contenders[kept])
            floors = np.maximum(floors, raised)
        return found, best

    def _rounds(self, numbers: Sequence[int], probes: int) -> list[Sequence[int]]:
        """The parts that each round searches. A few probes gain nothing from several rounds."""
        ends = []
        end = self._threads
        while 2 * end <= len(numbers) and probes >= _FEWEST_TASK_PROBES:
            ends.append(end)
            end *= _ROUND_GROWTH
        return [numbers[start:stop] for start, stop in pairwise([0, *ends, len(numbers)])]

    def _split_probes(self, probes: int, parts: int) -> list[Array]:
        """The probes' positions in groups, since a few parts cannot keep every worker busy."""
        wanted = math.ceil(2 * self._threads / parts)
        count = min(wanted, probes // _FEWEST_TASK_PROBES)
        positions = np.arange(probes)
        return np.array_split(positions, count) if count > 1 else [positions]

    def _map(self, work: list[tuple[int, _Query]]) -> list[_Found]:
        try:
            return self._resident.map("search", _rank_part, work)
        except BaseException:
            self.close()  # Or a failed load would outlast its cause.
            raise


def best_candidates(candidates: Array, probe_count: int, top: int) -> tuple[Array, Array]:
    """Choose the best entry of each of a probe's `top` best subjects, and any that ties with one.

    Returns their positions, by probe and descending score, and a float32 floor for each probe: a
    further candidate would be chosen only if its score exceeded that.
    """
    probes = candidates["probe"]
    scores = candidates["score"]
    subjects = candidates["subject"]
    order = np.lexsort((-scores, subjects, probes))
    starts_subject = _differs_from_previous(probes[order]) | _differs_from_previous(subjects[order])
    leaders = order[starts_subject]
    is_subjects_best = scores[order] == scores[leaders][starts_subject.cumsum() - 1]

    leaders = leaders[np.lexsort((-scores[leaders], probes[leaders]))]
    ranks = np.arange(len(leaders)) - probes[leaders].searchsorted(probes[leaders])
    last = leaders[ranks == top - 1]
    lowest = np.full(probe_count, -np.inf, np.float32)
    lowest[probes[last]] = scores[last]

    kept = order[is_subjects_best & (scores[order] >= lowest[probes[order]])]
    # An equal score may still win by its name.
    return kept[np.lexsort((-scores[kept], probes[kept]))], np.nextafter(lowest, -np.inf)


def _differs_from_previous(values: Array) -> Array:
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _joined(found: list[_Found]) -> Array:
    """All the candidates in one array. NumPy would compare the fields of each record array."""
    return np.frombuffer(b"".join(each.candidates.tobytes() for each in found), CANDIDATE)


def _best_subjects(hits: list[Hit], top: int) -> list[Hit]:
    """The best hit of each of the `top` best subjects."""
    best: dict[str, Hit] = {}
    for hit in sorted(hits, key=lambda hit: (-hit.score, hit.subject, hit.path)):
        best.setdefault(hit.subject, hit)
    return list(best.values())[:top]


def _load(load: _Load) -> _LoadedPart:
    part, comparator, fits = load
    entries = listed_columns(part.shard.table())
    if part.rows is not None:
        entries = entries.take(part.rows)
    subject_keys = np.ascontiguousarray(part.keys()["subject"])
    # A shard's rows are in the order of their subjects.
    numbers = _differs_from_previous(subject_keys).cumsum(dtype=np.int32) - 1

    blocks = []
    unblocked = []
    if fits and isinstance(comparator, InnerProduct | RoundedRows):
        whole = comparator.prepare(np.concatenate(list(part.blocks())))
        length = round_up(part.shard.layout.chunks[0], PANEL_ROWS)
        blocks = list(
            zip(range(0, len(part), length), comparator.split(whole, length), strict=True)
        )
        unblocked = [(0, whole)]
    elif fits:
        blocks = list(_prepared_blocks(part, comparator))
    return _LoadedPart(
        part, comparator, part.ids(), subject_keys, numbers, entries, blocks, unblocked
    )


def _prepared_blocks(part: Part, comparator: Comparator) -> Iterator[tuple[int, Any]]:
    first_row = 0
    for block in part.blocks():
        yield first_row, comparator.prepare(block)
        first_row += len(block)


def _rank_part(loaded: _LoadedPart, query: _Query) -> _Found:
    """The part's best subjects for each of the query's probes, each with its best image."""
    comparator = loaded.comparator
    subject_count = loaded.subject_numbers[-1] + 1
    scores, rows = empty_top_k(query.floors, min(query.top, subject_count))
    starts = range(0, len(query.probes), _TILE_PROBES)
    tiles = [slice(start, start + _TILE_PROBES) for start in starts]
    blocks: Iterable[tuple[int, Any]]
    if loaded.unblocked and len(query.probes) <= _MOST_UNBLOCKED_PROBES:
        if not query.shared:  # For so few probes it keeps no state, so threads can share it.
            query.shared.append(comparator.searcher(query.features))
        searchers = query.shared[:1]
        blocks = loaded.unblocked
    else:
        searchers = [comparator.searcher(query.features[tile]) for tile in tiles]
        blocks = loaded.blocks or _prepared_blocks(loaded.part, comparator)
    for first_row, block in blocks:
        for tile, search in zip(tiles, searchers, strict=True):
            strips = search(block, scores[tile, -1])
            update_top_k(strips, first_row, loaded.subject_numbers, scores[tile], rows[tile])

    probes, places = np.nonzero(rows >= 0)
    found_rows = rows[probes, places]
    candidates = np.empty(len(probes), CANDIDATE)
    candidates["probe"] = query.probes[probes]
    candidates["score"] = scores[probes, places]
    candidates["subject"] = loaded.subject_keys[found_rows]
    candidates["entry"] = loaded.ids[found_rows]
    return _Found(candidates, loaded.entries.take(found_rows) if query.wants_metadata else None)
