"""Ranks, open-set rates and the effect of a gallery's size. Each row of a matrix is a probe."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import finite, just_above
from distlbp.evaluation.labels import Subjects
from distlbp.kernels.counting import NAN_KEY, NO_KEY, best_by_class, best_by_row_class, keep_rivals
from distlbp.results import Searches

MOST_RANKS = 100
FPIRS = {"0.1": 10, "0.01": 100, "0.001": 1000}

_CURVE_POINTS = 200
_SMALLEST_GALLERY = 4
_MOST_GALLERY_SIZES = 12


@dataclass(frozen=True)
class BestScores(Collector):
    """Collects each probe's highest impostor and genuine key, as int32 (2, probes)."""

    probes: int

    def start(self) -> Array:
        return np.full((2, self.probes), NO_KEY, np.int32)

    def add(self, state: Array, block: Block) -> None:
        state[:, block.rows] = np.maximum(state[:, block.rows], block.best_keys)

    @staticmethod
    def merge(results: list[Array]) -> Array:
        return np.asarray(np.maximum.reduce(results))


@dataclass
class _RivalSearch:
    """A task's state: the best mates so far, and the rivals in this band of rows and in others."""

    mates: Array
    band: slice
    subjects: Array
    keys: Array
    earlier: list[list[Array]]


@dataclass(frozen=True, eq=False)
class Rivals(Collector):
    """Collects the subjects that outrank each probe's mate: its best `MOST_RANKS` at most.

    The result is int64 ``probe << 32 | subject``, the best key of each, and each probe's best
    genuine key. A task may not meet the best mate, so merging drops further subjects.
    """

    subjects: Subjects

    @cached_property
    def _is_enrolled(self) -> Array:
        return np.isin(self.subjects.query, self.subjects.target)

    def start(self) -> _RivalSearch:
        mates = np.full(len(self.subjects.query), NO_KEY, np.int32)
        none = np.empty((0, MOST_RANKS), np.int32)
        return _RivalSearch(mates, slice(0, 0), none, none, [])

    def add(self, state: _RivalSearch, block: Block) -> None:
        if block.rows != state.band:
            self._close_band(state)
            state.band = block.rows
            state.subjects = np.full((len(block.bits), MOST_RANKS), -1, np.int32)
            state.keys = np.full_like(state.subjects, NO_KEY)
        mates = state.mates[block.rows]
        np.maximum(mates, block.best_keys[1], out=mates)
        floors = np.where(self._is_enrolled[block.rows], mates, NAN_KEY)
        subjects = self.subjects.target[block.columns].copy()
        keep_rivals(block.bits, block.labels, floors, subjects, state.subjects, state.keys)

    @staticmethod
    def _close_band(state: _RivalSearch) -> None:
        is_rival = (state.subjects >= 0) & (state.keys >= state.mates[state.band, None])
        probes = np.nonzero(is_rival)[0] + state.band.start
        pairs = probes << 32 | state.subjects[is_rival]
        state.earlier.append([pairs, state.keys[is_rival]])

    def finish(self, state: _RivalSearch) -> list[Array]:
        self._close_band(state)
        pairs, keys = (np.concatenate(parts) for parts in zip(*state.earlier, strict=True))
        return [pairs, keys, state.mates]

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        all_pairs, all_keys, all_mates = zip(*results, strict=True)
        mates = np.maximum.reduce(all_mates)
        pairs = np.concatenate(all_pairs)
        keys = np.concatenate(all_keys)
        outranks = keys >= mates[pairs >> 32]
        pairs, places = np.unique(pairs[outranks], return_inverse=True)
        best = np.full(len(pairs), NO_KEY, np.int32)
        np.maximum.at(best, places, keys[outranks])
        probes = pairs >> 32
        order = np.argsort((probes << 32) - best, kind="stable")
        # The probes are sorted, so each one's rivals keep their places, now with the best first.
        is_among_best = np.arange(len(pairs)) - probes.searchsorted(probes) < MOST_RANKS
        return [pairs[order[is_among_best]], best[order[is_among_best]], mates]


@dataclass(frozen=True, eq=False)
class Identification:
    """The searches of one mask.

    Attributes
    ----------
    ranks
        int64 (enrolled,): each mate's rank, or ``MOST_RANKS + 1`` beyond the last.
    mated_subjects
        int32 (enrolled,): the code of each of those probes' subjects.
    found
        Ascending: the scores of the mates at rank 1.
    strangers
        Ascending (unenrolled,): the top scores of the probes without a mate.
    """

    ranks: Array
    mated_subjects: Array
    found: Array
    strangers: Array
    gallery_subjects: int

    @classmethod
    def of(
        cls, best: Array, rivals: list[Array], subjects: Subjects, scale: Scale
    ) -> "Identification":
        """From the results of `BestScores` and `Rivals`."""
        impostor, genuine = best
        pairs, _, _ = Rivals.merge([rivals])
        enrolled = genuine != NO_KEY
        ranks = 1 + np.bincount(pairs >> 32, minlength=len(genuine))
        return cls(
            ranks[enrolled],
            subjects.query[enrolled],
            np.sort(scale.scores(genuine[enrolled & (ranks == 1)])),
            np.sort(scale.scores(impostor[~enrolled & (impostor != NO_KEY)])),
            len(np.unique(subjects.target)),
        )

    def fpir(self, threshold: Any) -> Any:
        """The share of unenrolled probes whose top score reaches the threshold."""
        count = len(self.strangers)
        return (count - np.searchsorted(self.strangers, threshold)) / count

    def fnir(self, threshold: Any) -> Any:
        """The share of enrolled probes whose mate is below the threshold or not at rank 1."""
        hits = len(self.found) - np.searchsorted(self.found, threshold)
        return (len(self.ranks) - hits) / len(self.ranks)

    def to_json(self) -> Searches:
        enrolled = len(self.ranks)
        unenrolled = len(self.strangers)
        reasons = {}
        cmc = []
        if enrolled:
            within_rank = np.cumsum(np.bincount(self.ranks, minlength=MOST_RANKS + 1))
            cmc = (within_rank[1 : 1 + min(MOST_RANKS, self.gallery_subjects)] / enrolled).tolist()
        else:
            reasons["rank_1"] = "No probe has a mate in the gallery."
        thresholds = {}
        for name, one_in in FPIRS.items():
            if not enrolled:
                reasons[name] = reasons["rank_1"]
            elif unenrolled < one_in:
                reasons[name] = (
                    f"FPIR {name} needs at least {one_in:,} unenrolled probes; "
                    f"there are {unenrolled:,}."
                )
            else:
                thresholds[name] = just_above(self.strangers[-1 - unenrolled // one_in])
        return {
            "enrolled": enrolled,
            "unenrolled": unenrolled,
            "rank_1": cmc[0] if cmc else None,
            "cmc": cmc,
            "fnir_at_fpir": {
                name: float(self.fnir(thresholds[name])) if name in thresholds else None
                for name in FPIRS
            },
            "thresholds": {name: finite(thresholds.get(name, np.nan)) for name in FPIRS},
            "open_set": self._open_set_curve() if enrolled and unenrolled else None,
            "reasons": reasons,
        }

    def _open_set_curve(self) -> dict[str, Any]:
        places = np.geomspace(1, len(self.strangers), _CURVE_POINTS).round().astype(np.int64)
        rejected = np.unique(self.strangers[-places])[::-1]
        thresholds = np.array([just_above(score) for score in rejected] + [-np.inf])
        return {
            "threshold": [finite(value) for value in thresholds],
            "fpir": self.fpir(thresholds).tolist(),
            "fnir": self.fnir(thresholds).tolist(),
        }


@dataclass(frozen=True, eq=False)
class GallerySizes(Collector):
    """Collects what gives FNIR against the size of the gallery, from nested random galleries.

    That is int32 (probes, sizes + 1): the best impostor key among the subjects that each gallery
    adds to the one before, and then the best genuine key.

    Attributes
    ----------
    sizes
        Subjects in each gallery, ascending. Each has half of the next one's.
    first_gallery
        int32 (targets,): the smallest gallery that holds each target.
    """

    sizes: list[int]
    first_gallery: Array
    probes: int

    @classmethod
    def of(cls, subjects: Subjects, seed: int) -> "GallerySizes":
        enrolled, subject_of_target = np.unique(subjects.target, return_inverse=True)
        halved = [len(enrolled) >> times for times in range(_MOST_GALLERY_SIZES)]
        sizes = sorted({len(enrolled), *(size for size in halved if size >= _SMALLEST_GALLERY)})
        order = np.random.default_rng([seed, 2]).permutation(len(enrolled))
        first_gallery = np.searchsorted(sizes, order[subject_of_target], "right")
        return cls(sizes, first_gallery.astype(np.int32), len(subjects.query))

    def start(self) -> list[Array]:
        return [np.full((self.probes, len(self.sizes) + 1), NO_KEY, np.int32)]

    def add(self, state: list[Array], block: Block) -> None:
        best = state[0]
        of_columns = self.first_gallery[block.columns].copy()
        best_by_class(block.bits, block.labels, of_columns, best[block.rows])
        if block.mirrored:
            of_rows = self.first_gallery[block.rows].copy()
            by_column = best[block.columns].T.copy()
            best_by_row_class(block.bits, block.labels, of_rows, by_column)
            best[block.columns] = by_column.T

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        return [np.maximum.reduce([best for (best,) in results])]

    def describe(self, result: list[Array]) -> dict[str, Any] | None:
        """The rates at each size. A mate is in every gallery, so the same searches always count."""
        (best,) = result
        top_impostors = np.maximum.accumulate(best[:, :-1], axis=1)
        is_mated = best[:, -1] != NO_KEY
        is_searched = top_impostors[:, -1] != NO_KEY
        if not is_mated.any():
            return None
        non_mated = top_impostors[is_searched & ~is_mated]
        mates_removed = len(non_mated) < min(FPIRS.values())
        if mates_removed:  # Too few probes lack a mate, so all are searched without theirs.
            non_mated = top_impostors[is_searched]
        non_mated = np.sort(non_mated, axis=0)
        rivals = top_impostors[is_mated]
        mates = best[is_mated, -1:]

        def fnir(one_in: int) -> list[float] | None:
            if len(non_mated) < one_in:
                return None
            highest_rejected = non_mated[-1 - len(non_mated) // one_in]
            is_missed = mates <= np.maximum(rivals, highest_rejected)
            return [float(rate) for rate in is_missed.mean(axis=0)]

        return {
            "subjects": self.sizes,
            "mated": len(mates),
            "non_mated": len(non_mated),
            "mates_removed": mates_removed,
            "rank_1": np.mean(mates > rivals, axis=0).tolist(),
            "fnir_at_fpir": {name: fnir(one_in) for name, one_in in FPIRS.items()},
        }
