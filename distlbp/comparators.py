"""Comparators turn two faces' rows of features into a score. Use one, or register your own."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type
from distlbp.kernels.chi_square import ChiSquare
from distlbp.kernels.comparator import Comparator
from distlbp.methods import SCORINGS, Method, Scoring
from distlbp.methods.spot_check import SpotCheckedComparator
from distlbp.plugins import check_registration
from distlbp.stores.features import COMPARATORS

__all__ = ["ChiSquare", "Comparator", "named", "register"]

Function = TypeVar("Function", bound=Callable[..., Any])

#: Queries × targets × row length in one call. A function that broadcasts then needs about 100 MB.
_MOST_TERMS = 2**23


class _FunctionComparator(SpotCheckedComparator):
    """A user's function as a comparator. Its scores are checked before anything counts them."""

    function: ClassVar[Any]

    def prepare(self, targets: Array) -> Array:
        return targets.astype(np.float32)  # Differences of unsigned counts would wrap.

    def compare(self, queries: Array, prepared: Array) -> Array:
        step = max(1, _MOST_TERMS // prepared.size)
        blocks = np.split(self.prepare(queries), range(step, len(queries), step))
        scores = np.concatenate([self._checked_scores(block, prepared) for block in blocks])
        # Symmetry matters, since only half of a set's matrix with itself is computed.
        swapped = self._checked_scores(prepared[-1:], blocks[0][:1])[0, 0]
        if abs(swapped - scores[0, -1]) > 1e-3 * abs(scores).max():
            raise DistlbpError(
                f"The comparator {self.name} scores two rows {scores[0, -1]:g} one way round and "
                f"{swapped:g} the other. It must be symmetric."
            )
        return scores

    def _checked_scores(self, queries: Array, targets: Array) -> Array:
        scores = np.asarray(self.function(queries, targets), np.float32)
        if scores.shape != (len(queries), len(targets)) or not np.isfinite(scores).all():
            raise DistlbpError(
                f"The comparator {self.name} must give a finite score for each query and target, "
                f"of shape {len(queries), len(targets)}; got the shape {scores.shape}, with "
                f"{np.count_nonzero(~np.isfinite(scores)):,} that are not finite."
            )
        return scores


class _FunctionScoring(Scoring):
    """The scoring that hands a method's rows, as they are, to a user's function."""

    comparator_class: ClassVar[type[_FunctionComparator]]

    def comparator(self, method: Method, learnt: xr.Dataset) -> Comparator:
        return self.comparator_class()


def named(name: str) -> Comparator:
    """The comparator that was registered under `name`, for use in a `Scoring` of your own."""
    return COMPARATORS[name]()


def register(name: str, *, revision: int | None = None) -> Callable[[Function], Function]:
    """Make ``function(queries, targets)`` a way to score any method's rows, as ``scoring=name``.

    It takes float32 (q, length) and (t, length), and gives similarities (q, t). A score must
    depend on its two rows alone, in either order. `revision` is as for `codes.register`.

    Examples
    --------
    >>> @register("intersection")
    ... def intersection(queries, targets):
    ...     return np.minimum(queries[:, None], targets).sum(axis=-1)
    >>> from distlbp.methods import make_method
    >>> make_method("lbp-chi2", {"scoring": "intersection"}).scoring.name
    'intersection'
    """
    check_registration(name, revision)

    def add(function: Function) -> Function:
        check_type("function", function, Callable, "callable")
        module = {"__module__": function.__module__}
        members = module | {"function": staticmethod(function)}
        comparator = type(name, (_FunctionComparator,), members)
        scoring = type(name, (_FunctionScoring,), module | {"comparator_class": comparator})
        COMPARATORS.add(name, comparator, revision)
        SCORINGS.add(name, scoring, revision)
        return function

    return add
