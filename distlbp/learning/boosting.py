"""Gentle AdaBoost over pairs of faces (Friedman, Hastie and Tibshirani 2000).

The driver holds the pairs and their weights. The workers screen their shards and return a pool of
candidates, and the driver runs many rounds on that pool while they screen for the next one. So a
screen sees the weights from before the previous pool's rounds, however long anything takes.
"""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.stump_search import run_rounds
from distlbp.learning.candidate_search import CandidateSearch
from distlbp.learning.pair_distances import Distance
from distlbp.learning.pairs import WeightedPairs
from distlbp.learning.windows import Pool

#: Early stumps change the weights most, so a pool serves this many rounds at first, and then
#: this share of the stumps so far, up to `Schedule.rounds`.
_FIRST_ROUNDS, _ROUNDS_SHARE = 16, 1 / 3
#: A round refits at most this many candidates, and twice its share of the pool.
_LEAST_LOOKS = 4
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
    next_pairs, next_weights : what was drawn for the next screen, if anything
    """

    candidates: Array
    thresholds: Array
    answers: Array
    curve: Array
    sums: Array
    next_pairs: Array
    next_weights: Array

    @classmethod
    def empty(cls, pairs: int) -> "Ensemble":
        candidates, thresholds = np.empty((0, 6), np.int64), np.empty(0, np.int64)
        sums = np.zeros(pairs, np.float32)
        drawn = np.empty((0, 2), np.int32), np.empty(0, np.float32)
        return cls(candidates, thresholds, np.empty((0, 2)), np.empty((0, 3)), sums, *drawn)


def boost(
    ensemble: Ensemble,
    search: CandidateSearch,
    genuine: Array,
    impostor: Array,
    schedule: Schedule,
    seed: int,
) -> Generator[int, None, None]:
    """Grow `ensemble` to `schedule.stumps` stumps, and yield its size after each pool."""
    pairs = np.concatenate([genuine, impostor])
    weigh = _focused_weights if schedule.focus else _exponential_weights
    with closing(_Screens(search, schedule, seed)) as screens:
        while (done := len(ensemble.thresholds)) < schedule.stumps:
            rng, left = np.random.default_rng([seed, done]), schedule.stumps - done
            weighted = WeightedPairs(pairs, len(genuine), weigh(ensemble.sums, len(genuine)))
            if schedule.screen_pairs:
                rounds = min(schedule.rounds, max(_FIRST_ROUNDS, int(done * _ROUNDS_SHARE)), left)
                working, drawn = _draw(weighted, schedule, rng)
                pool = screens.next_pool(ensemble, drawn, is_last=rounds == left)
            else:
                rounds, working, pool = 1, weighted, search.search_all(weighted)
            _extend(ensemble, search.distance, pool, working, rounds, schedule.shrinkage, pairs)
            if schedule.focus:
                _move_zero(ensemble, len(genuine), schedule.focus)
            _record_errors(ensemble, len(genuine))
            yield len(ensemble.thresholds)


class _Screens:
    """Keeps one screen ahead of the rounds."""

    def __init__(self, search: CandidateSearch, schedule: Schedule, seed: int) -> None:
        self._search, self._schedule, self._seed = search, schedule, seed
        self._ahead: Callable[[], Pool] | None = None
        self._started = ExitStack()

    def close(self) -> None:
        self._started.close()

    def next_pool(self, ensemble: Ensemble, drawn: WeightedPairs, is_last: bool) -> Pool:
        """Start the screen after this one on `drawn`, and wait for this one."""
        number, pairs = len(ensemble.curve), ensemble.next_pairs
        earlier = WeightedPairs(pairs, len(pairs) // 2, ensemble.next_weights) if number else drawn
        wait = self._ahead or self._start(earlier, number)
        with self._started.pop_all():
            self._ahead = None if is_last else self._start(drawn, number + 1)
            ensemble.next_pairs, ensemble.next_weights = drawn.pairs, drawn.weights
            return wait()

    def _start(self, drawn: WeightedPairs, number: int) -> Callable[[], Pool]:
        strips, pool = self._schedule.strips, self._schedule.pool
        screen = self._search.screen(drawn, strips, pool, number, self._seed)
        return self._started.enter_context(screen)


def _draw(
    weighted: WeightedPairs, schedule: Schedule, rng: np.random.Generator
) -> tuple[WeightedPairs, WeightedPairs]:
    """The pairs for the next rounds, and those for a screen."""
    if not 0 < schedule.round_pairs < len(weighted.pairs):
        return weighted, weighted.draw(schedule.screen_pairs, rng)
    working = weighted.draw(schedule.round_pairs, rng)
    source = working if schedule.screen_pairs <= schedule.round_pairs else weighted
    return working, source.draw(schedule.screen_pairs, rng)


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


def _extend(
    ensemble: Ensemble,
    distance: Distance,
    pool: Pool,
    working: WeightedPairs,
    rounds: int,
    shrinkage: float,
    pairs: Array,
) -> None:
    """Run rounds on the `working` pairs, and add their stumps' answers for all `pairs`."""
    distances = distance.between(pool, working.pairs)
    looks = _LEAST_LOOKS + 2 * len(distances) // rounds
    rows, thresholds, answers = run_rounds(
        distances, working.weights, working.genuine, rounds, shrinkage, looks
    )
    chosen = pool.take(rows)
    distance.add_answers(ensemble.sums, chosen, pairs, thresholds, answers)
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
