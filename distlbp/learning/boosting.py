"""Gentle AdaBoost over pairs of faces (Friedman, Hastie and Tibshirani 2000).

The driver holds the pairs and their weights. In turn, the workers screen their shards and
return a pool of candidates, and the driver runs several exact rounds on that pool.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.stump_search import add_answers, best_splits, reweight
from distlbp.learning.candidate_search import CandidateSearch, Pool
from distlbp.learning.distances import Distance
from distlbp.learning.pairs import WeightedPairs

_BLOCK_PAIRS = 2**14
_QUANTILE_PAIRS = 2**18
_HOPELESS_SLOPE = 0.5


@dataclass(frozen=True)
class Schedule:
    """The parameters of the boosted methods that steer the rounds."""

    stumps: int
    shrinkage: float
    focus: float
    rounds: int
    round_pairs: int
    screen_pairs: int
    strips: int
    pool: int


@dataclass
class Ensemble:
    """The stumps so far, and what they make of the training pairs.

    Attributes
    ----------
    candidates : integers (stumps, 6), as in `windows`
    thresholds : integers (stumps,)
    answers : floats (stumps, 2), for a distance up to the threshold and beyond it
    curve : floats (screens, 3): stumps, and the shares of genuine and impostor pairs misjudged
    sums : float32 (pairs,), the strong classifier's answer for each pair
    """

    candidates: Array
    thresholds: Array
    answers: Array
    curve: Array
    sums: Array

    @classmethod
    def empty(cls, pairs: int) -> "Ensemble":
        candidates, thresholds = np.empty((0, 6), np.int64), np.empty(0, np.int64)
        sums = np.zeros(pairs, np.float32)
        return cls(candidates, thresholds, np.empty((0, 2)), np.empty((0, 3)), sums)


def boost(
    ensemble: Ensemble,
    search: CandidateSearch,
    genuine: Array,
    impostor: Array,
    schedule: Schedule,
    seed: int,
) -> Iterator[int]:
    """Grow `ensemble` to `schedule.stumps` stumps, and yield its size after each screen."""
    pairs = np.concatenate([genuine, impostor])
    while (done := len(ensemble.thresholds)) < schedule.stumps:
        rng = np.random.default_rng([seed, done])
        weigh = _focused_weights if schedule.focus else _exponential_weights
        weighted = WeightedPairs(pairs, len(genuine), weigh(ensemble.sums, len(genuine)))
        pool, working, rounds = _next_pool(search, weighted, schedule, rng)
        rounds = min(rounds, schedule.stumps - done)
        columns, thresholds, answers = _run_rounds(search.distance, pool, working, rounds, schedule)
        _extend(ensemble, search.distance, pool.take(columns), thresholds, answers, pairs)
        if schedule.focus:
            _move_zero(ensemble, len(genuine), schedule.focus)
        _record_errors(ensemble, len(genuine))
        yield len(ensemble.thresholds)


def _exponential_weights(sums: Array, genuine: int) -> Array:
    """``exp(-label * sum)`` up to a factor, from a start where the classes weigh the same."""
    exponents = sums.copy()
    exponents[:genuine] = np.float32(np.log((len(sums) - genuine) / genuine)) - sums[:genuine]
    return _relative_exp(exponents)


def _focused_weights(sums: Array, genuine: int) -> Array:
    """Weights for a decision at a low false accept rate; the classes weigh the same.

    A pair on the right side weighs ``exp(-label * sum)``, as ever. On the wrong side an impostor
    weighs no more than one on the border, and a genuine pair less the more hopeless it is, since
    most of those will never be accepted at such a rate.
    """
    weights = np.minimum(sums, 0)
    weights[:genuine] = np.minimum(-sums[:genuine], _HOPELESS_SLOPE * sums[:genuine])
    for members in (weights[:genuine], weights[genuine:]):
        _relative_exp(members)
        members /= members.sum()
    return weights


def _relative_exp(exponents: Array) -> Array:
    """In place. Denormal numbers are slow, and a weight that small changes nothing."""
    exponents -= exponents.max()
    np.exp(np.maximum(exponents, -60, out=exponents), out=exponents)
    return exponents


def _move_zero(ensemble: Ensemble, genuine: int, far: float) -> None:
    """Add a constant, so that a share `far` of the impostor pairs has a positive sum."""
    impostors = ensemble.sums[genuine :: -(-len(ensemble.sums) // _QUANTILE_PAIRS)]
    border = np.nextafter(np.quantile(impostors, 1 - far, method="higher"), np.float32(np.inf))
    ensemble.sums -= border
    ensemble.answers[-1] -= border


def _record_errors(ensemble: Ensemble, genuine: int) -> None:
    accepted = ensemble.sums >= 0
    impostors = accepted[genuine:]
    errors = np.mean(~accepted[:genuine]), np.count_nonzero(impostors) / len(impostors)
    ensemble.curve = np.vstack([ensemble.curve, [len(ensemble.thresholds), *errors]])


def _next_pool(
    search: CandidateSearch, weighted: WeightedPairs, schedule: Schedule, rng: np.random.Generator
) -> tuple[Pool, WeightedPairs, int]:
    """The candidates and the pairs for the next rounds, and how many rounds they serve."""
    exhaustive = not schedule.screen_pairs
    if exhaustive or not 0 < schedule.round_pairs < len(weighted.pairs):
        working = WeightedPairs(weighted.pairs, weighted.genuine, weighted.weights.astype(float))
    else:
        working = weighted.draw(schedule.round_pairs, rng)
    if exhaustive:
        return search.search_all(working), working, 1
    drawn = weighted.draw(schedule.screen_pairs, rng)
    return search.screen(drawn, schedule.strips, schedule.pool, rng), working, schedule.rounds


def _run_rounds(
    distance: Distance, pool: Pool, working: WeightedPairs, rounds: int, schedule: Schedule
) -> tuple[Array, Array, Array]:
    distances = distance.between(pool.features, pool.candidates, working.pairs)
    levels = int(distances.max()) + 1
    weights = working.weights / working.weights.sum()
    columns, thresholds = np.empty((2, rounds), np.int64)
    answers = np.empty((rounds, 2))
    for turn in range(rounds):
        splits = best_splits(distances, weights, working.genuine, levels)
        best = columns[turn] = int(splits.gain.argmax())
        thresholds[turn] = splits.threshold[best]
        answers[turn] = (
            schedule.shrinkage * splits.near[best],
            schedule.shrinkage * splits.far[best],
        )
        reweight(weights, distances, best, working.genuine, thresholds[turn], answers[turn])
    return columns, thresholds, answers


def _extend(
    ensemble: Ensemble,
    distance: Distance,
    chosen: Pool,
    thresholds: Array,
    answers: Array,
    pairs: Array,
) -> None:
    sums = ensemble.sums
    for start in range(0, len(sums), _BLOCK_PAIRS):
        block = slice(start, start + _BLOCK_PAIRS)
        distances = distance.between(chosen.features, chosen.candidates, pairs[block])
        add_answers(sums[block], distances, thresholds, *answers.T)
    ensemble.candidates = np.concatenate([ensemble.candidates, chosen.candidates])
    ensemble.thresholds = np.concatenate([ensemble.thresholds, thresholds])
    ensemble.answers = np.concatenate([ensemble.answers, answers])


def integer_weights(answers: Array, most: int) -> tuple[Array, float, float]:
    """Round the stumps' steps to integers up to `most`.

    Returns signed weights, a scale and an offset. A score adds the weight of each stump that is
    near, or its magnitude for each negative one that is far; ``scale * score + offset`` is then
    the strong classifier's answer, positive for a genuine pair.
    """
    steps = answers[:, 0] - answers[:, 1]
    if not steps.any():
        raise DistlbpError("No feature tells the training subjects apart. Are the images blank?")
    scale = float(np.abs(steps).max() / most)
    weights = np.rint(steps / scale).astype(np.int16)
    # Centring each stump's rounding error keeps the errors from adding up in the offset.
    offset = float((answers.mean(axis=1) - scale * np.abs(weights) / 2).sum())
    return weights, scale, offset
