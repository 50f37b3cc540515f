"""Scores as log likelihood ratios: fitting them on development scores, and what they cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.curve import Curve, finite

_NEWTON_STEPS = 100
_TOLERANCE = 1e-11


@dataclass(frozen=True)
class Calibration:
    """Thresholds and likelihood ratios, learnt from development scores. Its fields are plain JSON.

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
        scores = _bin_centres(curve)
        kept = np.abs(scores) < np.finfo(np.float32).max
        genuine = curve.genuine[kept]
        impostor = curve.impostor[kept]
        if not (genuine.any() and impostor.any()):
            raise DistlbpError("Calibration needs finite genuine and impostor development scores.")
        slope, offset = fit_logistic(scores[kept, None], genuine, impostor)
        thresholds = {name: curve.threshold(point) for name, point in curve.points.items()}
        roc = curve.roc()
        steps = zip(roc["threshold"], roc["far"], strict=True)
        return cls(
            # Rounded, since the last bits of an exponential depend on the processor.
            float(f"{slope:.7g}"),
            float(f"{offset:.7g}"),
            {name: value for name, value in thresholds.items() if np.isfinite(value)},
            [[threshold, far] for threshold, far in steps if threshold is not None],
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
        """The ratio, and whether it was clipped to the range that so many pairs can support."""
        genuine_pairs = self.genuine * self.impostor_pairs / self.impostor
        llr = self.slope * score + self.offset
        clipped = min(max(llr, -np.log1p(genuine_pairs)), np.log1p(self.impostor_pairs))
        return float(np.exp(clipped)), bool(clipped != llr)

    def summary(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("slope", "offset", "genuine", "impostor")}


def fit_logistic(scores: Array, genuine: Array, impostor: Array, prior: float = 0.5) -> Array:
    """Logistic regression: a weight for each column of scores, and the offset, that give an LLR.

    `genuine` and `impostor` count the pairs of each row, and weigh `prior` and the rest in all.
    The targets are Platt's, one pair short of certain, so separated scores give finite weights.
    """
    genuine_total = genuine.sum()
    impostor_total = impostor.sum()
    genuine_mass = prior * genuine / genuine_total
    impostor_mass = (1 - prior) * impostor / impostor_total
    mass = genuine_mass + impostor_mass
    targets = genuine_mass * (genuine_total + 1) / (genuine_total + 2)
    targets += impostor_mass / (impostor_total + 2)
    mean = mass @ scores
    spread = np.sqrt(mass @ np.square(scores - mean))
    spread[spread == 0] = 1
    design = np.c_[(scores - mean) / spread, np.ones(len(scores))]

    def loss(weights: Array) -> float:
        log_odds = design @ weights
        return float(mass @ np.logaddexp(0, log_odds) - targets @ log_odds)

    weights = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        probability = np.exp(-np.logaddexp(0, -(design @ weights)))
        hessian = design.T * (mass * probability * (1 - probability)) @ design
        gradient = (mass * probability - targets) @ design
        step = np.linalg.lstsq(hessian, gradient)[0]
        before = loss(weights)
        while loss(weights - step) > before + _TOLERANCE:
            step /= 2
        weights = weights - step
        if np.abs(step).max() < _TOLERANCE**0.75:
            break
    slopes = weights[:-1] / spread
    return np.append(slopes, weights[-1] - slopes @ mean - np.log(prior / (1 - prior)))


def llr_costs(curve: Curve, calibration: Calibration | None) -> tuple[float | None, float]:
    """Brümmer and du Preez's Cllr in bits, and its least under any rising map of the scores."""
    from scipy.optimize import isotonic_regression

    genuine = curve.genuine / curve.genuine_total
    impostor = curve.impostor / curve.impostor_total

    def cllr(llr: Array) -> float:
        of_genuine = genuine[genuine > 0] @ np.logaddexp(0, -llr[genuine > 0])
        of_impostor = impostor[impostor > 0] @ np.logaddexp(0, llr[impostor > 0])
        return round(float((of_genuine + of_impostor) / np.log(4)), 12)

    mass = genuine + impostor
    posterior = isotonic_regression(genuine / mass, weights=mass).x.clip(0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        llr = _bin_centres(curve)
        if calibration:
            llr = calibration.slope * llr + calibration.offset
        best_llr = np.log(posterior) - np.log1p(-posterior)
        return finite(cllr(llr)), cllr(best_llr)


def _bin_centres(curve: Curve) -> Array:
    return np.asarray(curve.lowest.astype(np.float64) / 2 + curve.highest.astype(np.float64) / 2)
