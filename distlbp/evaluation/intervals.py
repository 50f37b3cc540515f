"""Confidence intervals from resampling subjects.

A replicate draws subjects with replacement. Counts per subject at a figure's threshold say how
the error rates would change there, and the curve says where the threshold would then move to.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.evaluation.curve import FARS, Curve
from distlbp.evaluation.samples import Subjects
from distlbp.evaluation.tallies import Partition, Tally
from distlbp.fingerprints import fingerprint

LEVEL = 0.95
REPLICATES = 1000
#: More subjects are dealt at random into this many lots, which are drawn whole. That estimates
#: the same variance in constant memory.
MOST_LOTS = 2048
FEWEST_SUBJECTS = 5

#: Equal replicates show a variance of rounding errors, which is below this.
_NO_VARIANCE = 1e-28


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
    steady_trials
        What it is worth if no replicate differs, where that is not `subjects`.
    """

    value: float
    replicates: Array
    subjects: float
    pairs: float
    steady_trials: float | None = None

    def interval(self) -> list[float]:
        """Korn and Graubard: a binomial interval, for trials that vary as the replicates do."""
        rate, variance = self.value, float(np.var(self.replicates, ddof=1))
        steady = self.steady_trials or self.subjects
        varies = 0 < rate < 1 and variance > _NO_VARIANCE
        trials = min(self.pairs, rate * (1 - rate) / variance) if varies else steady
        trials /= _caution(self.subjects) ** 2
        hits, misses = trials * rate, trials * (1 - rate)
        return [_lower_limit(hits, misses), 1 - _lower_limit(misses, hits)]

    def plausible(self, seed: int) -> Array:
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
        (ours, shared), (_, theirs) = np.cov(self.replicates, other.replicates)
        correlation = shared / np.sqrt(ours * theirs) if min(ours, theirs) > _NO_VARIANCE else 0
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
        """An estimate for each of the curve's points; none if too few subjects take part."""
        impostor, genuine = counts.sum(axis=0).astype(np.float64)
        if min(np.count_nonzero(genuine[0]), np.count_nonzero(impostor[0])) < FEWEST_SUBJECTS:
            return {}
        subjects = _weighed(genuine[0])
        # An impostor pair is drawn with either of its subjects, which doubles the change.
        far_changes = 2 * (self._change(impostor[1:], impostor[0]) - 1)
        # When a few subjects supply the false accepts, their spread is itself uncertain.
        caution = [[_caution(_effective(hits, impostor[0]))] for hits in impostor[1:]]
        far_factors = np.exp(far_changes * caution)
        vr_factors = self._change(genuine[1:], genuine[0])
        frr_factors = self._change(genuine[0] - genuine[1:], genuine[0])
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
        return np.bincount(self.lot_of[subjects], counts, self.lots.count)

    def far(self, hits: Array, trials: Array) -> Estimate:
        """At a fixed threshold, from each lot's false accepts and impostors on either side."""
        hits, trials = hits.astype(np.float64), trials.astype(np.float64)
        value, subjects = float(hits.sum() / trials.sum()), _weighed(trials)
        replicates = value * (2 * self._change(hits[None], trials)[0] - 1)
        steady = min(subjects * (subjects - 1) / 2, trials.sum() / 4)
        effective = min(subjects, _effective(hits, trials))
        return Estimate(value, replicates, effective, trials.sum() / 2, steady)

    def frr(self, hits: Array, trials: Array) -> Estimate:
        """Likewise, from false rejects and genuine pairs that each count once."""
        hits, trials = hits.astype(np.float64), trials.astype(np.float64)
        value = float(hits.sum() / trials.sum())
        replicates = value * self._change(hits[None], trials)[0]
        return Estimate(value, replicates, _weighed(trials), trials.sum())

    def _change(self, hits: Array, trials: Array) -> Array:
        """(levels, REPLICATES): each replicate's rate over the observed one, or 1 if undefined."""
        drawn = (hits @ self._weights.T) * trials.sum()
        observed = hits.sum(axis=1, keepdims=True) * (self._weights @ trials)
        return np.asarray(np.divide(drawn, observed, out=np.ones_like(drawn), where=observed > 0))


def _equal_errors(curve: Curve, far_factor: Array, frr_factor: Array) -> Array:
    """The EER of the curve with its FAR and its FRR multiplied by each pair of factors."""
    far, frr = curve.far(slice(None)), curve.frr(slice(None))
    if not (far + frr).all():
        return np.zeros_like(far_factor)
    balance, wanted = frr / (far + frr), far_factor / (far_factor + frr_factor)
    far, frr = np.interp(wanted, balance, far), np.interp(wanted, balance, frr)
    return np.asarray((far * far_factor + frr * frr_factor) / 2)


def _weighed(trials: Array) -> float:
    """The effective number of subjects, which is small if a few have most of the trials."""
    return float(trials.sum() ** 2 / np.square(trials).sum())


def _effective(hits: Array, trials: Array) -> float:
    """How many equally influential subjects would give the rate's variance as precisely."""
    squares = np.square(hits - trials * (hits.sum() / trials.sum()))
    return float(3 * squares.sum() ** 2 / np.square(squares).sum()) if squares.any() else np.inf


def _caution(subjects: float) -> float:
    """How much wider an interval must be for a variance that so few subjects estimate."""
    from scipy.special import ndtri, stdtrit

    # Student's quantile; and resampling n subjects understates a variance by (n - 1) / n.
    freedom, quantile = max(subjects - 1, 1.0), (1 + LEVEL) / 2
    return float(stdtrit(freedom, quantile) / ndtri(quantile) * np.sqrt(1 + 1 / freedom))


def _lower_limit(hits: float, misses: float) -> float:
    from scipy.special import betaincinv

    return float(betaincinv(hits, misses + 1, (1 - LEVEL) / 2)) if hits else 0.0
