"""Confidence intervals from resampling subjects.

A replicate draws subjects with replacement. Counts per subject at a figure's threshold say how
the error rates would change there, and the curve says where the threshold would then move to.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.evaluation.collectors import Block, Collector, Scale
from distlbp.evaluation.curve import FARS, Curve
from distlbp.evaluation.labels import Subjects
from distlbp.fingerprints import fingerprint
from distlbp.kernels.counting import count_accepted

LEVEL = 0.95
REPLICATES = 1000
#: More subjects are dealt at random into this many lots, which are drawn whole. That estimates
#: the same variance in constant memory.
MOST_LOTS = 2048
FEWEST_SUBJECTS = 5

#: Equal replicates show a variance of rounding errors, which is below this.
_NO_VARIANCE = 1e-28


@dataclass(frozen=True, eq=False)
class Partition:
    """The part, from 0 to ``count - 1``, of each query and each target; int32."""

    query: Array
    target: Array
    count: int


@dataclass(frozen=True, eq=False)
class Tally(Collector):
    """Collects the scores that a few thresholds accept, summed by the parts of the samples.

    The result is int64 (by query or by target, impostor or genuine, 1 + thresholds, parts). Its
    first level counts every score.
    """

    thresholds: Sequence[float]
    parts: Partition
    keys: tuple[int, ...] = ()

    def with_scale(self, scale: Scale) -> "Tally":
        """The collector for a matrix of this scale, with the levels as `keys`."""
        return replace(self, keys=tuple(scale.keys(self._levels).tolist()))

    @property
    def _levels(self) -> Array:
        return np.array([-np.inf, *self.thresholds])

    def start(self) -> Array:
        return np.zeros((2, 2, len(self._levels), self.parts.count), np.int64)

    def add(self, state: Array, block: Block) -> None:
        ascending, place = np.unique(np.array(self.keys, np.int32), return_inverse=True)
        height, width = block.bits.shape
        by_row = np.zeros((2, len(ascending), height), np.int32)
        by_column = np.zeros((2, len(ascending), width), np.int32)
        count_accepted(block.bits, block.labels, ascending, by_row, by_column)
        by_query = self._sum_by_part(by_row, self.parts.query[block.rows])
        by_target = self._sum_by_part(by_column, self.parts.target[block.columns])
        sums = np.stack([by_query, by_target])[:, :, place]
        state += sums
        if block.mirrored:
            state += sums[::-1]

    @staticmethod
    def merge(results: list[Array]) -> Array:
        return np.asarray(np.sum(results, axis=0))

    def count_pairs(self, scores: Array, genuine: Array, query: Array, target: Array) -> Array:
        """The same counts for a list of pairs, with the rows of their queries and targets."""
        counts = self.start()
        for level in np.argsort(self._levels):  # Each threshold leaves fewer pairs for the next.
            is_accepted = scores >= self._levels[level]
            if not is_accepted.all():
                kept = np.flatnonzero(is_accepted)
                scores, genuine, query, target = (
                    column[kept] for column in (scores, genuine, query, target)
                )
            sides = [(query, self.parts.query), (target, self.parts.target)]
            for side, (rows, part_of_row) in enumerate(sides):
                all_pairs = np.bincount(rows, minlength=len(part_of_row))
                genuine_pairs = np.bincount(rows[genuine], minlength=len(part_of_row))
                by_row = np.array([[all_pairs - genuine_pairs], [genuine_pairs]])
                counts[side, :, level] = self._sum_by_part(by_row, part_of_row)[:, 0]
        return counts

    def _sum_by_part(self, counts: Array, parts: Array) -> Array:
        """From (impostor or genuine, levels, samples) to (impostor or genuine, levels, parts)."""
        sums = [[np.bincount(parts, level, self.parts.count) for level in kind] for kind in counts]
        return np.array(sums, np.int64)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A rate with its replicates.

    Attributes
    ----------
    replicates
        float64 (REPLICATES,).
    subjects
        The effective number of subjects behind the rate, which is small if a few dominate.
    pairs
        The most independent trials that the rate may be worth.
    trials_without_variance
        The trials that it is worth if no replicate differs, where that is not `subjects`.
    """

    value: float
    replicates: Array
    subjects: float
    pairs: float
    trials_without_variance: float | None = None

    def interval(self) -> list[float]:
        """Korn and Graubard: a binomial interval, for trials that vary as the replicates do."""
        rate = self.value
        variance = float(np.var(self.replicates, ddof=1))
        if 0 < rate < 1 and variance > _NO_VARIANCE:
            trials = min(self.pairs, rate * (1 - rate) / variance)
        else:
            trials = self.trials_without_variance or self.subjects
        trials /= _student_t_inflation(self.subjects) ** 2
        hits = trials * rate
        misses = trials * (1 - rate)
        return [_lower_limit(hits, misses), 1 - _lower_limit(misses, hits)]

    def plausible_rates(self, seed: int) -> Array:
        """(REPLICATES,): true rates, spread as the interval says and ordered as the replicates."""
        from scipy.special import ndtri

        order = self.replicates
        if np.var(order) <= _NO_VARIANCE:
            order = np.random.default_rng(seed).random(REPLICATES)
        ranks = np.argsort(np.argsort(-order, kind="stable"))
        reach = ndtri((ranks + 0.5) / REPLICATES) / ndtri((1 + LEVEL) / 2)
        low, high = self.interval()
        lower = self.value * (low / self.value) ** np.abs(reach) if self.value else 0
        return np.where(reach < 0, lower, np.minimum(self.value + reach * (high - self.value), 1))

    def mean_interval(self, other: "Estimate") -> list[float]:
        """The interval of the mean of two rates, such as the HTER."""
        complement = replace(other, value=1 - other.value, replicates=1 - other.replicates)
        return [(1 + end) / 2 for end in self.minus(complement)["interval"]]

    def minus(self, other: "Estimate") -> dict[str, Any]:
        """The paired difference from an estimate with the same resampling.

        The two intervals are combined by the correlation of the replicates (Newcombe's method),
        which leaves room for doubt even where neither method made an error.
        """
        covariance = np.cov(self.replicates, other.replicates)
        variances = covariance.diagonal()
        correlation = 0
        if variances.min() > _NO_VARIANCE:
            correlation = covariance[0, 1] / np.sqrt(variances.prod())
        reach = np.abs(np.subtract(self.interval(), self.value))
        opposed = np.abs(np.subtract(other.interval(), other.value))[::-1]
        down, up = np.sqrt(np.maximum(reach**2 + opposed**2 - 2 * correlation * reach * opposed, 0))
        difference = self.value - other.value
        interval = [max(-1.0, float(difference - down)), min(1.0, float(difference + up))]
        return {"difference": difference, "interval": interval}


@dataclass(frozen=True, eq=False)
class Resampling:
    """Replicates that depend on the seed and the subjects' names alone.

    Attributes
    ----------
    lot_of
        Each subject's lot.
    identity
        Equal for two resamplings that draw the same subjects.
    """

    seed: int
    lots: Partition
    lot_of: Array
    identity: str

    @classmethod
    def of(cls, query: DataFrame, target: DataFrame, seed: int) -> "Resampling":
        subjects = Subjects.of(query, target)
        count = min(subjects.count, MOST_LOTS)
        lot = (np.random.default_rng([seed, 0]).permutation(subjects.count) % count).astype("i4")
        identity = fingerprint(int(seed), sorted(Subjects.names(query, target).unique()))
        return cls(seed, Partition(lot[subjects.query], lot[subjects.target], count), lot, identity)

    @cached_property
    def _weights(self) -> Array:
        """(REPLICATES, lots): how often each lot is drawn. Whole, so that sums are exact."""
        count = self.lots.count
        draws = np.random.default_rng([self.seed, 1]).integers(count, size=(REPLICATES, count))
        return np.array([np.bincount(drawn, minlength=count) for drawn in draws], np.float64)

    def tally(self, curve: Curve) -> Tally:
        """The counts that `estimates` needs. Accepting the deciding score ensures some."""
        thresholds = [float(curve.lowest[point.deciding_bin]) for point in curve.points.values()]
        return Tally(thresholds, self.lots)

    def estimates(self, curve: Curve, counts: Array) -> dict[str, Estimate]:
        """An estimate for each of the curve's points; none if too few subjects take part.

        `counts` is the result of `tally`, summed over both sides.
        """
        impostor, genuine = counts.astype(np.float64)
        if min(np.count_nonzero(genuine[0]), np.count_nonzero(impostor[0])) < FEWEST_SUBJECTS:
            return {}
        subjects = _effective_subjects(genuine[0])
        # An impostor pair is drawn with either of its subjects, which doubles the change.
        far_changes = 2 * (self._relative_rates(impostor[1:], impostor[0]) - 1)
        # When a few subjects supply the false accepts, their spread is itself uncertain.
        inflation = [
            [_student_t_inflation(_influential_subjects(hits, impostor[0]))]
            for hits in impostor[1:]
        ]
        far_factors = np.exp(far_changes * inflation)
        vr_factors = self._relative_rates(genuine[1:], genuine[0])
        frr_factors = self._relative_rates(genuine[0] - genuine[1:], genuine[0])
        estimates = {}
        for level, name in enumerate(curve.points):
            value = curve.figure(name)
            if name == "eer":
                replicates = _equal_errors(curve, far_factors[level], frr_factors[level])
                pairs = 4 / (1 / curve.genuine_total + 1 / curve.impostor_total)
            else:
                pairs = curve.genuine_total
                allowed = curve.impostor_total / FARS[name] / far_factors[level]
                moved = curve.vr(curve.first_within(allowed))
                replicates = np.clip(moved + value * (vr_factors[level] - 1), 0, 1)
            estimates[name] = Estimate(value, replicates, subjects, pairs)
        return estimates

    def by_lot(self, subjects: Array, counts: Array) -> Array:
        """Sum counts that belong to these subjects by their lots."""
        return np.bincount(self.lot_of[subjects], counts, self.lots.count)

    def far(self, hits: Array, trials: Array) -> Estimate:
        """The FAR at a fixed threshold, from each lot's false accepts and impostor pairs."""
        hits = hits.astype(np.float64)
        trials = trials.astype(np.float64)
        value = float(hits.sum() / trials.sum())
        subjects = _effective_subjects(trials)
        replicates = value * (2 * self._relative_rates(hits[None], trials)[0] - 1)
        subject_pairs = min(subjects * (subjects - 1) / 2, trials.sum() / 4)
        effective = min(subjects, _influential_subjects(hits, trials))
        return Estimate(value, replicates, effective, trials.sum() / 2, subject_pairs)

    def frr(self, hits: Array, trials: Array) -> Estimate:
        """The FRR at a fixed threshold, from each lot's false rejects and genuine pairs."""
        hits = hits.astype(np.float64)
        trials = trials.astype(np.float64)
        value = float(hits.sum() / trials.sum())
        replicates = value * self._relative_rates(hits[None], trials)[0]
        return Estimate(value, replicates, _effective_subjects(trials), trials.sum())

    def _relative_rates(self, hits: Array, trials: Array) -> Array:
        """(levels, REPLICATES): each replicate's rate over the observed one, or 1 if undefined."""
        drawn = (hits @ self._weights.T) * trials.sum()
        observed = hits.sum(axis=1, keepdims=True) * (self._weights @ trials)
        return np.asarray(np.divide(drawn, observed, out=np.ones_like(drawn), where=observed > 0))


def _equal_errors(curve: Curve, far_factor: Array, frr_factor: Array) -> Array:
    """The EER of the curve with its FAR and its FRR multiplied by each pair of factors."""
    far = curve.far(slice(None))
    frr = curve.frr(slice(None))
    if not (far + frr).all():
        return np.zeros_like(far_factor)
    balance = frr / (far + frr)
    wanted = far_factor / (far_factor + frr_factor)
    far = np.interp(wanted, balance, far)
    frr = np.interp(wanted, balance, frr)
    return np.asarray((far * far_factor + frr * frr_factor) / 2)


def _effective_subjects(trials: Array) -> float:
    """The effective number of subjects, which is small if a few have most of the trials."""
    return float(trials.sum() ** 2 / np.square(trials).sum())


def _influential_subjects(hits: Array, trials: Array) -> float:
    """How many equally influential subjects would give the rate's variance as precisely."""
    squares = np.square(hits - trials * (hits.sum() / trials.sum()))
    return float(3 * squares.sum() ** 2 / np.square(squares).sum()) if squares.any() else np.inf


def _student_t_inflation(subjects: float) -> float:
    """How much wider an interval must be for a variance that so few subjects estimate."""
    from scipy.special import ndtri, stdtrit

    # Student's quantile; and resampling n subjects understates a variance by (n - 1) / n.
    freedom = max(subjects - 1, 1.0)
    quantile = (1 + LEVEL) / 2
    return float(stdtrit(freedom, quantile) / ndtri(quantile) * np.sqrt(1 + 1 / freedom))


def _lower_limit(hits: float, misses: float) -> float:
    """The lower end of the Clopper-Pearson interval."""
    from scipy.special import betaincinv

    return float(betaincinv(hits, misses + 1, (1 - LEVEL) / 2)) if hits else 0.0
