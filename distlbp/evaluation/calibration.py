"""Scores as log likelihood ratios: fitting them on development scores, and what they cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.curve import Curve, finite

_NEWTON_STEPS, _CONVERGED = 100, 1e-11


@dataclass(frozen=True)
class Calibration:
    """What development scores say of a contender's scale. Its fields are plain JSON.

    Attributes
    ----------
    slope, offset : the natural log of the likelihood ratio is ``slope * score + offset``
    thresholds : under ``eer`` and each FAR that the scores support
    steps : further thresholds, each with its FAR, by rising FAR
    genuine, impostor : how many scores there were
    impostor_pairs : how many different pairs the impostor scores are of
    """

    slope: float
    offset: float
    thresholds: dict[str, float]
    steps: list[list[float]]
    genuine: int
    impostor: int
    impostor_pairs: int

    @classmethod
    def of(cls, curve: Curve) -> "Calibration":
        if not curve.points:
            raise DistlbpError(
                "Thresholds need genuine and impostor development scores; there are "
                f"{curve.genuine_total:,} and {curve.impostor_total:,}."
            )
        scores = _middles(curve)
        kept = np.abs(scores) < np.finfo(np.float32).max
        counts = curve.genuine[kept], curve.impostor[kept]
        if not (counts[0].any() and counts[1].any()):
            raise DistlbpError("Calibration needs finite genuine and impostor development scores.")
        # Rounded, since the last bits of an exponential depend on the processor.
        slope, offset = (float(f"{each:.7g}") for each in fit_logistic(scores[kept, None], *counts))
        thresholds = {name: curve.threshold(point) for name, point in curve.points.items()}
        roc = curve.roc()
        return cls(
            slope,
            offset,
            {name: value for name, value in thresholds.items() if np.isfinite(value)},
            [
                [t, far]
                for t, far in zip(roc["threshold"], roc["far"], strict=True)
                if t is not None
            ],
            curve.genuine_total,
            curve.impostor_total,
            curve.impostor_pairs,
        )

    def threshold_at(self, far: float) -> float | None:
        """The lowest known threshold that keeps this FAR, or None with too few impostors."""
        if str(far) in self.thresholds:
            return self.thresholds[str(far)]
        within = [threshold for threshold, rate in self.steps if rate <= far]
        return min(within) if within and far * self.impostor_pairs >= 1 else None

    def likelihood_ratio(self, score: float) -> tuple[float, bool]:
        """The ratio, and whether it was cut to the most that so many pairs can vouch for."""
        pairs = self.genuine * self.impostor_pairs / self.impostor
        llr = self.slope * score + self.offset
        cut = min(max(llr, -np.log1p(pairs)), np.log1p(self.impostor_pairs))
        return float(np.exp(cut)), bool(cut != llr)

    def summary(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("slope", "offset", "genuine", "impostor")}


def fit_logistic(scores: Array, genuine: Array, impostor: Array, prior: float = 0.5) -> Array:
    """Logistic regression: a weight for each column of scores, and the offset, that give an LLR.

    `genuine` and `impostor` count the pairs of each row, and weigh `prior` and the rest in all.
    The targets are Platt's, one pair short of certain, so separated scores give finite weights.
    """
    same, other = genuine.sum(), impostor.sum()
    of_same, of_other = prior * genuine / same, (1 - prior) * impostor / other
    mass = of_same + of_other
    wanted = of_same * (same + 1) / (same + 2) + of_other / (other + 2)
    mean = mass @ scores
    spread = np.sqrt(mass @ np.square(scores - mean))
    spread[spread == 0] = 1
    terms = np.c_[(scores - mean) / spread, np.ones(len(scores))]

    def loss(weights: Array) -> float:
        odds = terms @ weights
        return float(mass @ np.logaddexp(0, odds) - wanted @ odds)

    weights = np.zeros(terms.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = np.exp(-np.logaddexp(0, -(terms @ weights)))
        curvature = terms.T * (mass * chance * (1 - chance)) @ terms
        step = np.linalg.lstsq(curvature, (mass * chance - wanted) @ terms)[0]
        before = loss(weights)
        while loss(weights - step) > before + _CONVERGED:
            step /= 2
        weights = weights - step
        if np.abs(step).max() < _CONVERGED**0.75:
            break
    slopes = weights[:-1] / spread
    return np.append(slopes, weights[-1] - slopes @ mean - np.log(prior / (1 - prior)))


def costs(curve: Curve, calibration: Calibration | None) -> dict[str, float | None]:
    """Brümmer and du Preez's Cllr in bits, and its least under any rising map of the scores."""
    from scipy.optimize import isotonic_regression

    same, other = curve.genuine / curve.genuine_total, curve.impostor / curve.impostor_total

    def cllr(llr: Array) -> float:
        sides = (same, -llr), (other, llr)
        nats = sum(share[share > 0] @ np.logaddexp(0, x[share > 0]) for share, x in sides)
        return round(float(nats / np.log(4)), 12)

    chance = isotonic_regression(same / (same + other), weights=same + other).x.clip(0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        llr = _middles(curve)
        llr = calibration.slope * llr + calibration.offset if calibration else llr
        return {"cllr": finite(cllr(llr)), "min_cllr": cllr(np.log(chance) - np.log1p(-chance))}


def _middles(curve: Curve) -> Array:
    return np.asarray(curve.lowest.astype(np.float64) / 2 + curve.highest.astype(np.float64) / 2)
