"""Ranks and open-set rates: each row is a probe, searched against the columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array, sorted_distinct
from distlbp.evaluation.collectors import Block, Collector
from distlbp.evaluation.curve import finite, just_above
from distlbp.evaluation.samples import Subjects
from distlbp.evaluation.scales import Scale
from distlbp.kernels.counting import NAN_KEY, NO_KEY, list_rivals

MOST_RANKS = 100
FPIRS = {"0.1": 10, "0.01": 100, "0.001": 1000}

_CURVE_POINTS = 200


@dataclass(frozen=True)
class BestScores(Collector):
    """Collects each probe's highest impostor and genuine key, as int32 (2, probes)."""

    probes: int

    def start(self) -> Array:
        return np.full((2, self.probes), NO_KEY, np.int32)

    def add(self, state: Array, block: Block) -> None:
        state[:, block.rows] = np.maximum(state[:, block.rows], block.extremes[:2])

    @staticmethod
    def merge(results: list[Array]) -> Array:
        return np.asarray(np.maximum.reduce(results))


@dataclass(frozen=True, eq=False)
class Rivals(Collector):
    """Collects the subjects that outrank each probe's mate, whose key is in `mates`.

    They are sorted int64, ``probe << 32 | subject``. A second array, bool (probes,), marks the
    hopeless probes: those beyond the last rank, whose rivals are no longer kept.
    """

    mates: Array
    subjects: Subjects

    def start(self) -> list[Array]:
        return [np.empty(0, np.int64), np.zeros(len(self.mates), bool)]

    def add(self, state: list[Array], block: Block) -> None:
        mate, hopeless = self.mates[block.rows], state[1]
        open_rows = (mate != NO_KEY) & ~hopeless[block.rows]
        rivals = np.full((len(mate), MOST_RANKS), -1, np.int32)
        list_rivals(
            block.bits,
            block.labels,
            np.where(open_rows, mate, NAN_KEY),
            self.subjects.target[block.columns],
            np.full(self.subjects.count, -1, np.int32),
            rivals,
        )
        rows, places = np.nonzero(rivals >= 0)
        pairs = (rows + block.rows.start) << 32 | rivals[rows, places]
        state[:] = self.merge([state, [pairs, hopeless]])

    @staticmethod
    def merge(results: list[list[Array]]) -> list[Array]:
        listed, marked = zip(*results, strict=True)
        pairs, hopeless = sorted_distinct(np.concatenate(listed)), np.any(marked, axis=0)
        probes = pairs >> 32
        earlier, later = probes[: 1 - MOST_RANKS], probes[MOST_RANKS - 1 :]
        hopeless[later[earlier == later]] = True
        return [pairs[~hopeless[probes]], hopeless]


@dataclass(frozen=True, eq=False)
class Identification:
    """The searches of one mask.

    Attributes
    ----------
    ranks
        int64 (enrolled,): each mate's rank, or ``MOST_RANKS + 1`` beyond the last.
    found
        Ascending: the scores of the mates at rank 1.
    strangers
        Ascending (unenrolled,): the top scores of the probes without a mate.
    """

    ranks: Array
    found: Array
    strangers: Array
    gallery_subjects: int

    @classmethod
    def of(
        cls, best: Array, rivals: list[Array], subjects: Subjects, scale: Scale
    ) -> "Identification":
        (impostor, genuine), (pairs, hopeless) = best, rivals
        enrolled = genuine != NO_KEY
        ranks = 1 + np.where(hopeless, MOST_RANKS, np.bincount(pairs >> 32, minlength=len(genuine)))
        return cls(
            ranks[enrolled],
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

    def to_json(self) -> dict[str, Any]:
        enrolled, unenrolled = len(self.ranks), len(self.strangers)
        reasons, cmc = {}, []
        if enrolled:
            upto = np.cumsum(np.bincount(self.ranks, minlength=MOST_RANKS + 1))
            cmc = (upto[1 : 1 + min(MOST_RANKS, self.gallery_subjects)] / enrolled).tolist()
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
        thresholds = np.array([*map(just_above, rejected), -np.inf])
        return {
            "threshold": [finite(value) for value in thresholds],
            "fpir": self.fpir(thresholds).tolist(),
            "fnir": self.fnir(thresholds).tolist(),
        }
