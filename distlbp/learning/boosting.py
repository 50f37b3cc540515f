"""Gentle AdaBoost over pairs of faces (Friedman, Hastie and Tibshirani 2000).

A pair has the label y = 1 if it is genuine and −1 if not. Each round fits a stump f to y by least
squares with the weights exp(−yF), and adds it to the strong classifier F.

Searching every candidate in every round would take too long. So a *screen* picks a pool of
candidates, and many rounds run on that pool while the next screen is under way. A screen always
sees the weights from before the previous pool's rounds, so no timing changes the result.
"""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.stump_search import run_rounds
from distlbp.learning.training_pairs import WeightedPairs
from distlbp.learning.weak_classifiers import Distance, Pool

#: Early stumps change the weights most, so a pool serves this many rounds at first, and then
#: this share of the stumps so far, up to `Schedule.rounds`.
_FIRST_ROUNDS = 16
_ROUNDS_SHARE = 1 / 3
#: A round refits at most this many candidates, plus twice its share of the pool.
_LEAST_REFITS = 4
#: A quantile of F is estimated from about this many pairs.
_QUANTILE_PAIRS = 2**18
#: With a focus, a rejected genuine pair weighs exp(F × this).
_REJECTED_SLOPE = 0.5


class CandidateSearch(Protocol):
    """Finds candidates in the training views, wherever those are held."""

    distance: Distance

    def screen(
        self, drawn: WeightedPairs, strips: int, pool: int, number: int, seed: int
    ) -> AbstractContextManager[Callable[[], Pool]]:
        """Start screen `number`, for about `pool` candidates from `strips` strips.

        The context gives a function that waits for them. Leaving it drops the work.
        """

    def search_all(self, pairs: WeightedPairs) -> Pool:
        """The very best candidate on all the pairs; of equals, the first."""


@dataclass(frozen=True)
class Schedule:
    """The parameters of the boosted methods that steer the rounds.

    Attributes
    ----------
    stumps : how many to choose
    shrinkage : the share of each stump's answers that is added to F
    focus : the false accept rate around which pairs weigh most; 0 for plain Gentle AdaBoost
    rounds, round_pairs : the most rounds on one pool, and the pairs drawn for them; 0 takes all
    screen_pairs : the pairs drawn for a screen; 0 searches everything in every round instead
    strips, pool : the strips that a screen looks at, and the candidates that it keeps
    """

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
    sums : float32 (pairs,), F of each pair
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
        """No stumps yet, for this many training pairs."""
        return cls(
            candidates=np.empty((0, 6), np.int64),
            thresholds=np.empty(0, np.int64),
            answers=np.empty((0, 2)),
            curve=np.empty((0, 3)),
            sums=np.zeros(pairs, np.float32),
            next_pairs=np.empty((0, 2), np.int32),
            next_weights=np.empty(0, np.float32),
        )

    def __len__(self) -> int:
        return len(self.thresholds)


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
        while len(ensemble) < schedule.stumps:
            done = len(ensemble)
            weighted = WeightedPairs(pairs, len(genuine), weigh(ensemble.sums, len(genuine)))
            if schedule.screen_pairs:
                left = schedule.stumps - done
                rounds = min(schedule.rounds, max(_FIRST_ROUNDS, int(done * _ROUNDS_SHARE)), left)
                working, drawn = _draw(weighted, schedule, np.random.default_rng([seed, done]))
                pool = screens.next_pool(ensemble, drawn, is_last=rounds == left)
            else:
                rounds = 1
                working = weighted
                pool = search.search_all(weighted)
            _add_stumps(ensemble, search.distance, pool, working, rounds, schedule.shrinkage, pairs)
            if schedule.focus:
                _shift_to_far(ensemble, len(genuine), schedule.focus)
            _record_errors(ensemble, len(genuine))
            yield len(ensemble)


class _Screens:
    """Keeps one screen ahead of the rounds."""

    def __init__(self, search: CandidateSearch, schedule: Schedule, seed: int) -> None:
        self._search = search
        self._schedule = schedule
        self._seed = seed
        #: Waits for the screen that is under way.
        self._ahead: Callable[[], Pool] | None = None
        self._started = ExitStack()

    def close(self) -> None:
        self._started.close()

    def next_pool(self, ensemble: Ensemble, drawn: WeightedPairs, is_last: bool) -> Pool:
        """Start the screen after this one on `drawn`, and wait for this one."""
        number = len(ensemble.curve)
        if self._ahead:
            wait = self._ahead
        elif number == 0:
            wait = self._start(drawn, number)
        else:  # After a checkpoint, the screen that was under way starts again.
            pairs = ensemble.next_pairs
            wait = self._start(WeightedPairs(pairs, len(pairs) // 2, ensemble.next_weights), number)
        with self._started.pop_all():
            self._ahead = None if is_last else self._start(drawn, number + 1)
            ensemble.next_pairs = drawn.pairs
            ensemble.next_weights = drawn.weights
            return wait()

    def _start(self, drawn: WeightedPairs, number: int) -> Callable[[], Pool]:
        schedule = self._schedule
        screen = self._search.screen(drawn, schedule.strips, schedule.pool, number, self._seed)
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
    """exp(−yF) up to a factor, from a start where the classes weigh the same."""
    exponents = sums.copy()
    exponents[:genuine] = np.float32(np.log((len(sums) - genuine) / genuine)) - sums[:genuine]
    return _relative_exp(exponents)


def _focused_weights(sums: Array, genuine: int) -> Array:
    """Weights for a decision at a low false accept rate; the classes weigh the same.

    A pair on the right side of zero weighs exp(−yF). An accepted impostor weighs 1, and a rejected
    genuine pair exp(F/2), since most of those with a very low F will never pass at such a rate.
    """
    weights = np.minimum(sums, 0)
    weights[:genuine] = np.minimum(-sums[:genuine], _REJECTED_SLOPE * sums[:genuine])
    for members in (weights[:genuine], weights[genuine:]):
        _relative_exp(members)
        members /= members.sum()
    return weights


def _relative_exp(exponents: Array) -> Array:
    """exp(x − max x), in place, and at least exp(−60), since denormal numbers are slow."""
    exponents -= exponents.max()
    np.exp(np.maximum(exponents, -60, out=exponents), out=exponents)
    return exponents


def _shift_to_far(ensemble: Ensemble, genuine: int, far: float) -> None:
    """Add a constant, so that a share `far` of the impostor pairs has a positive sum."""
    step = -(-len(ensemble.sums) // _QUANTILE_PAIRS)
    impostors = ensemble.sums[genuine::step]
    border = np.nextafter(np.quantile(impostors, 1 - far, method="higher"), np.float32(np.inf))
    ensemble.sums -= border
    ensemble.answers[-1] -= border


def _record_errors(ensemble: Ensemble, genuine: int) -> None:
    """Add a point to the training curve."""
    accepted = ensemble.sums >= 0
    impostors = accepted[genuine:]
    false_rejects = np.mean(~accepted[:genuine])
    false_accepts = np.count_nonzero(impostors) / len(impostors)
    ensemble.curve = np.vstack([ensemble.curve, [len(ensemble), false_rejects, false_accepts]])


def _add_stumps(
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
    refits = _LEAST_REFITS + 2 * len(distances) // rounds
    rows, thresholds, answers = run_rounds(
        distances, working.weights, working.genuine, rounds, shrinkage, refits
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
