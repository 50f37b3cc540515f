"""What tells of a wrong label: a sample's scores with its own subject and its nearest other."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.samples import Subjects
from distlbp.evaluation.scales import Scale
from distlbp.kernels.counting import IGNORED, NO_KEY, keys_of
from distlbp.kernels.grouping import nearest

#: A sample is compared with at most so many images of a subject.
_MOST_IMAGES = 16
#: So many samples are looked into, or this share of them if that is more.
_EXAMINED, _EXAMINED_SHARE = 8192, 0.04
_PAIRS_AT_ONCE = 1 << 16
_LAST = 2**31 - 1
_NOBODY = NO_KEY << 32


class Evidence(NamedTuple):
    """Scores of some queries, by their rows, with targets of the given subjects' codes."""

    samples: Array
    subjects: Array
    scores: Array


@dataclass(frozen=True)
class Nearest(Collector):
    """Collects the rows that have any cell, and for those int64 (2, rows).

    These are the best impostor, as ``key << 32 | 2**31 - 1 - column``, and the best genuine key.
    """

    queries: int

    def start(self) -> Array:
        return np.full((2, self.queries), [[_NOBODY], [NO_KEY]], np.int64)

    def add(self, state: Array, block: Block) -> None:
        height, width = block.bits.shape
        sides = [np.full((3, n), NO_KEY, np.int32) for n in (height, width * block.mirrored)]
        nearest(block.bits, block.labels, *sides)
        spans = (block.rows, block.columns), (block.columns, block.rows)
        for found, (own, others) in zip(sides[: block.weight], spans, strict=False):
            key, place, mate = found.astype(np.int64)
            packed = np.where(key == NO_KEY, _NOBODY, key << 32 | _LAST - others.start - place)
            state[:, own] = np.maximum(state[:, own], [packed, mate])

    def finish(self, state: Array) -> list[Array]:
        rows = np.flatnonzero((state[0] != _NOBODY) | (state[1] != NO_KEY))
        return [rows.astype(np.int32), state[:, rows]]

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        whole = Nearest(1 + max(int(rows.max(initial=0)) for rows, _ in results))
        state = whole.start()
        for rows, best in results:
            state[:, rows] = np.maximum(state[:, rows], best)
        return whole.finish(state)


@dataclass(frozen=True, eq=False)
class Cells(Collector):
    """Collects the keys of the cells of query ``samples[k]`` with the images of ``subjects[k]``.

    The result is the positions of the counted cells among all of those, and their keys.

    Attributes
    ----------
    owners
        The subject of each target.
    """

    samples: Array
    subjects: Array
    owners: Array
    symmetric: bool

    @classmethod
    def around(
        cls, found: list[Array], subjects: Subjects, scale: Scale, symmetric: bool
    ) -> "Cells":
        """For the samples whose best impostor does best against their best mate."""
        rows, (other, mate) = (each[..., found[1][0] != _NOBODY] for each in found)
        scores = [scale.scores(keys).astype(np.float64) for keys in (other >> 32, mate)]
        scores[1][mate == NO_KEY] = np.nan
        chosen = _most_doubtful(*scores)
        rivals = subjects.target[_LAST - (other[chosen] & _LAST)]
        wanted = np.r_[subjects.query[rows[chosen]], rivals]
        return cls(np.tile(rows[chosen], 2), wanted, subjects.target, symmetric)

    @cached_property
    def _cells(self) -> tuple[Array, Array, Array]:
        """Each cell's `k`, and its int32 row and column, by ascending row.

        In a symmetric matrix they are in the upper triangle.
        """
        order = np.argsort(self.owners, kind="stable").astype(np.int32)
        sizes = np.bincount(self.owners, minlength=1 + self.subjects.max(initial=0))
        edges = np.r_[0, sizes.cumsum()]
        starts, stops = edges[self.subjects], edges[self.subjects + 1]
        which, turn = np.nonzero(np.arange(_MOST_IMAGES) < (stops - starts)[:, None])
        cells = np.array([self.samples[which], order[starts[which] + turn]])
        rows, columns = np.sort(cells, axis=0) if self.symmetric else cells
        by_row = np.argsort(rows, kind="stable")
        return which[by_row], rows[by_row], columns[by_row]

    def __getstate__(self) -> dict[str, Any]:
        """Each worker lists the cells for itself, since they are many times as large."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def start(self) -> list[list[Array]]:
        return [[np.empty(0, np.int32)] * 2]

    def add(self, state: list[list[Array]], block: Block) -> None:
        _, rows, columns = self._cells
        start, stop = rows.searchsorted(np.array([block.rows.start, block.rows.stop], np.int32))
        columns = columns[start:stop] - block.columns.start
        inside = np.flatnonzero((columns >= 0) & (columns < block.bits.shape[1]))
        cells = rows[start + inside] - block.rows.start, columns[inside]
        counted = block.labels[cells] != IGNORED
        keys = keys_of(block.bits[cells][counted].view(np.float32))
        state.append([(start + inside[counted]).astype(np.int32), keys])

    def finish(self, state: list[list[Array]]) -> list[Array]:
        return self.merge(state)

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def evidence(self, result: list[Array], scale: Scale) -> Evidence:
        order = np.argsort(result[0])
        places, keys = (each[order] for each in result)
        which = self._cells[0][places]
        return Evidence(self.samples[which], self.subjects[which], scale.scores(keys))


def listed_evidence(
    scores: Array,
    genuine: Array,
    rows: Sequence[Array],
    codes: Sequence[Array],
    subjects: Subjects,
    floor: float,
) -> Evidence:
    """The same from a list of pairs, in either order. Impostors below `floor` are nobody's nearest.

    `codes` are equal for a query and a target that are one sample. A sample that is only a target
    has its row counted on from the last query.
    """
    _, first, inverse = np.unique(np.concatenate(codes), return_index=True, return_inverse=True)
    owners = np.r_[subjects.query, subjects.target]
    samples = np.split(first[inverse], [len(codes[0])])

    def both_ways(kept: Array) -> list[Array]:
        query, target = (of[side[kept]] for of, side in zip(samples, rows, strict=True))
        return [np.r_[query, target], owners[np.r_[target, query]], np.tile(scores[kept], 2)]

    sample, subject, score = both_ways(np.flatnonzero((scores >= floor) & ~genuine))
    order = np.lexsort((subject, -score, sample))
    best = order[np.diff(sample[order], prepend=-1) != 0]
    rivals = np.full(len(owners), -1, np.int32)
    rivals[sample[best]] = subject[best]
    mated, _, mates = both_ways(genuines := np.flatnonzero(genuine))
    worst_mate = np.full(len(owners), np.inf)
    np.minimum.at(worst_mate, mated, mates.astype(np.float64))
    beaten = sample[best][np.isfinite(worst_mate[sample[best]])]
    # A sample that scores better with every mate than with any impostor is in no doubt.
    best_other = np.full(len(owners), -np.inf)
    best_other[sample[best]] = score[best]
    rivals[beaten[best_other[beaten] < worst_mate[beaten]]] = -1
    doubted, found = [rivals[of] >= 0 for of in samples], [genuines]
    for start in range(0, len(scores) if (rivals >= 0).any() else 0, _PAIRS_AT_ONCE):
        query, target = (side[start : start + _PAIRS_AT_ONCE].astype(np.intp) for side in rows)
        near = np.flatnonzero(doubted[0][query] | doubted[1][target])
        query, target = query[near], target[near]
        meets = rivals[samples[0][query]] == subjects.target[target]
        meets |= rivals[samples[1][target]] == subjects.query[query]
        found.append(start + near[meets])
    sample, subject, score = both_ways(np.unique(np.concatenate(found)))
    kept = (rivals[sample] >= 0) & ((subject == rivals[sample]) | (subject == owners[sample]))
    return Evidence(sample[kept], subject[kept], score[kept])


def _most_doubtful(others: Array, mates: Array) -> Array:
    """Positions, by how far the best impostor is above the best mate, or a usual one."""
    known = mates[np.isfinite(mates)]
    with np.errstate(invalid="ignore"):
        lead = others - np.where(np.isnan(mates), np.median(known) if len(known) else 0, mates)
    return np.argsort(-lead, kind="stable")[: max(_EXAMINED, int(_EXAMINED_SHARE * len(lead)))]
