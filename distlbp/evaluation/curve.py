"""Verification metrics from counts of genuine and impostor scores in ordered bins."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array

#: The false accept rates that are reported, by their key in the results, as "one in".
FARS: dict[str, int] = {str(float(f"1e-{digits}")): 10**digits for digits in range(1, 13)}
#: The results always have these keys. They have the others where enough pairs back them.
USUAL_FARS = tuple(FARS)[:6]

_ROC_POINTS = 400
_HISTOGRAM_BINS = 128
_HISTOGRAM_TAIL = 10**4


@dataclass(frozen=True)
class Point:
    """An operating point.

    Attributes
    ----------
    index
        The first accepted bin of its curve.
    deciding_bin
        The bin on whose one side or other the threshold lies; it must hold a single score.
    """

    index: int
    deciding_bin: int


@dataclass(frozen=True, eq=False)
class Curve:
    """Counts in ascending bins, none of them empty, which give exact operating points.

    Attributes
    ----------
    lowest, highest
        Float (bins,): the inclusive bounds of each bin.
    genuine, impostor
        int64 (bins,).
    distinct
        The different pairs among the impostor scores, if some may be scored more than once.
    """

    lowest: Array
    highest: Array
    genuine: Array
    impostor: Array
    distinct: int | None = None

    @classmethod
    def of_scores(cls, scores: Array, genuine: Array, distinct: int | None = None) -> "Curve":
        """One bin for each distinct score."""
        values, bins = np.unique(scores + 0, return_inverse=True)  # Adding 0 turns -0.0 into 0.0.
        genuine_counts = np.bincount(bins[genuine], minlength=len(values))
        impostor_counts = np.bincount(bins[~genuine], minlength=len(values))
        return cls(values, values, genuine_counts, impostor_counts, distinct)

    @cached_property
    def false_accepts(self) -> Array:
        """int64 (bins + 1,): the impostor scores in each bin and above."""
        return np.append(np.cumsum(self.impostor[::-1])[::-1], 0)

    @cached_property
    def false_rejects(self) -> Array:
        """int64 (bins + 1,): the genuine scores below each bin."""
        return np.append(0, np.cumsum(self.genuine))

    @property
    def genuine_total(self) -> int:
        return int(self.false_rejects[-1])

    @property
    def impostor_total(self) -> int:
        return int(self.false_accepts[0])

    @property
    def impostor_pairs(self) -> int:
        """How many different pairs the impostor scores are of."""
        return self.impostor_total if self.distinct is None else self.distinct

    def far(self, index: Any) -> Any:
        return self.false_accepts[index] / self.impostor_total

    def frr(self, index: Any) -> Any:
        return self.false_rejects[index] / self.genuine_total

    def vr(self, index: Any) -> Any:
        return (self.genuine_total - self.false_rejects[index]) / self.genuine_total

    def first_within(self, false_accepts: Any) -> Any:
        """The index of the lowest threshold with no more false accepts than these."""
        return np.searchsorted(-self.false_accepts, -false_accepts)

    @cached_property
    def points(self) -> dict[str, Point]:
        """The point of each figure that the counts support, under ``eer`` or its key in FARS."""
        if not (self.genuine_total and self.impostor_total):
            return {}
        points = {"eer": self._equal_error_point()}
        for name, one_in in FARS.items():
            if self.impostor_pairs >= one_in:
                index = int(self.first_within(self.impostor_total // one_in))
                points[name] = Point(index, index - 1)
        return points

    def _equal_error_point(self) -> Point:
        def imbalance(index: int) -> int:
            # FRR - FAR times both totals, in Python's integers: it can pass 2**63.
            rejects = int(self.false_rejects[index])
            accepts = int(self.false_accepts[index])
            return rejects * self.impostor_total - accepts * self.genuine_total

        above = bisect_left(range(len(self.lowest) + 1), 0, key=imbalance)
        below = above - 1
        closer = above if imbalance(above) <= -imbalance(below) else below
        return Point(closer, deciding_bin=below)

    def figure(self, name: str) -> float:
        """The EER, or the VR at a FAR."""
        index = self.points[name].index
        if name == "eer":
            return float((self.far(index) + self.frr(index)) / 2)
        return float(self.vr(index))

    def errors(self, name: str) -> dict[str, Any]:
        """The `error_rates` at the point of a figure."""
        index = self.points[name].index
        false_accepts = int(self.false_accepts[index])
        false_rejects = int(self.false_rejects[index])
        return error_rates(self.genuine_total, self.impostor_total, false_accepts, false_rejects)

    def threshold(self, point: Point) -> float:
        """A threshold that gives the point: its deciding score or the next float. May be NaN."""
        score = self.lowest[point.deciding_bin]
        return float(score) if point.index == point.deciding_bin else just_above(score)

    def distance_along(self) -> Array:
        """float64 (bins + 1,) from 0 to 1: arc length on a blend of linear and logit axes."""
        length = np.zeros(len(self.lowest) + 1)
        for counts in (self.genuine, self.impostor):
            below = np.append(0, np.cumsum(counts))
            total = below[-1]
            if total:
                length += np.log1p(below) - np.log1p(total - below) + 20 * below / total
        return np.asarray((length - length[0]) / (length[-1] - length[0]))

    def roc(self) -> dict[str, Any]:
        """A few hundred operating points, by rising FAR, with the reported ones among them."""
        if len(self.lowest) <= _ROC_POINTS:
            chosen = np.arange(len(self.lowest) + 1)
        else:
            steps = np.linspace(0, 1, _ROC_POINTS)[1:]
            after = np.searchsorted(self.distance_along(), steps)
            # A bin that several steps share holds tied scores: keep both ends of its segment.
            before = after[1:][after[1:] == after[:-1]] - 1
            reported = [point.index for point in self.points.values()]
            chosen = np.unique(np.concatenate([[0], after, before, reported]))
        chosen = chosen[::-1]
        thresholds = np.append(self.lowest.astype(np.float64), just_above(self.highest[-1]))
        return {
            "threshold": [finite(value) for value in thresholds[chosen]],
            "far": self.far(chosen).tolist(),
            "vr": self.vr(chosen).tolist(),
        }

    def histogram(self) -> dict[str, Any] | None:
        """Exact counts between evenly spaced edges, which leave out the furthest outliers."""
        limit = np.finfo(np.float32).max  # OpenBR marks missing scores with its negative.
        ordinary = (self.lowest > -limit) & (self.highest < limit)
        ends = []
        for counts in (self.genuine * ordinary, self.impostor * ordinary):
            total = counts.sum()
            if total:
                tail = total // _HISTOGRAM_TAIL
                ends += np.searchsorted(np.cumsum(counts), [tail + 1, total - tail]).tolist()
        if not ends:
            return None
        lowest = self.lowest.astype(np.float64)
        highest = self.highest.astype(np.float64)
        start = lowest[min(ends)]
        stop = highest[max(ends)]
        gaps = np.diff(lowest[min(ends) : max(ends) + 1])
        spacing = gaps.min() if len(gaps) else max(1.0, abs(start) / _HISTOGRAM_BINS)
        # Bins of floats end at multiples of powers of two, so such edges seldom cut one.
        width = 2.0 ** np.ceil(np.log2(max((stop - start) / _HISTOGRAM_BINS, spacing)))
        first = np.floor(start / width)
        edges = (first + np.arange(np.floor(stop / width) - first + 2)) * width
        cut = np.minimum(np.searchsorted(highest, edges), len(lowest) - 1)
        cuts_a_bin = (lowest[cut] < edges) & (edges <= highest[cut])
        edges = np.where(cuts_a_bin, lowest[cut], edges)
        edges[-1] = max(edges[-1], just_above(self.highest[max(ends)]))
        edges = np.unique(edges)
        at = np.searchsorted(lowest, edges)
        return {
            "edges": edges.tolist(),
            "genuine": np.diff(self.false_rejects[at]).tolist(),
            "impostor": (-np.diff(self.false_accepts[at])).tolist(),
        }


def error_rates(
    genuine: int, impostor: int, false_accepts: int, false_rejects: int
) -> dict[str, Any]:
    """The counts at one threshold with their FAR and FRR, as the results give them."""
    return {
        "genuine": genuine,
        "impostor": impostor,
        "false_accepts": false_accepts,
        "false_rejects": false_rejects,
        "far": false_accepts / impostor if impostor else None,
        "frr": false_rejects / genuine if genuine else None,
    }


def just_above(score: Any) -> float:
    """The lowest threshold that rejects a NumPy float; NaN, which accepts nothing, for infinity."""
    with np.errstate(over="ignore"):
        return float(np.nextafter(score, np.inf)) if score < np.inf else np.nan


def finite(value: float) -> float | None:
    """The value, or None for NaN and infinities, which JSON lacks."""
    return float(value) if np.isfinite(value) else None
