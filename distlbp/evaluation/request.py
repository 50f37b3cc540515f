"""What an evaluation is asked, beyond the curve of each mask."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type, some_of
from distlbp.evaluation.calibration import Calibration
from distlbp.evaluation.curve import FARS


@dataclass(frozen=True)
class Failures:
    """The samples that gave no score, and the comparisons that were lost with them.

    Attributes
    ----------
    enrol, acquire
        The shares of the targets that failed to enrol, and of the queries that failed to be
        acquired.
    genuine_scored, impostor_scored
        For a list of pairs, the shares of its genuine and impostor pairs that have a score.
        None for a matrix.
    """

    enrol: float
    acquire: float
    genuine_scored: float | None = None
    impostor_scored: float | None = None

    @classmethod
    def of(
        cls,
        query_failed: Array,
        target_failed: Array,
        pairs: tuple[Array, Array, Array] | None = None,
    ) -> "Failures":
        """Count failures among the samples that were meant for a test.

        Parameters
        ----------
        query_failed, target_failed
            bool (samples,). A template has failed only if all its images have.
        pairs
            For a list: each pair's query, its target, and whether it is genuine. The pairs of
            failed samples are among them. Only the samples that the list names count.
        """
        query_failed = np.asarray(query_failed, bool)
        target_failed = np.asarray(target_failed, bool)
        if pairs is None:
            return cls(_share(target_failed), _share(query_failed))
        queries, targets, genuine = pairs
        genuine = np.asarray(genuine, bool)
        is_listed_query = np.bincount(queries, minlength=len(query_failed)) > 0
        is_listed_target = np.bincount(targets, minlength=len(target_failed)) > 0
        is_lost = query_failed[queries] | target_failed[targets]
        return cls(
            enrol=_share(target_failed[is_listed_target]),
            acquire=_share(query_failed[is_listed_query]),
            genuine_scored=1 - _share(is_lost[genuine]),
            impostor_scored=1 - _share(is_lost[~genuine]),
        )

    @property
    def has_any(self) -> bool:
        return bool(self.enrol or self.acquire)

    def generalised(self, far: float, frr: float) -> dict[str, float]:
        """ISO/IEC 19795-1, for a technology evaluation: a pair with a failure is rejected."""
        of_matrix = (1 - self.enrol) * (1 - self.acquire)
        genuine = of_matrix if self.genuine_scored is None else self.genuine_scored
        impostor = of_matrix if self.impostor_scored is None else self.impostor_scored
        return {"gfar": far * impostor, "gfrr": 1 - genuine * (1 - frr)}

    def to_json(self) -> dict[str, float]:
        return {"enrol": self.enrol, "acquire": self.acquire}


def _share(flags: Array) -> float:
    return float(flags.mean()) if len(flags) else 0.0


@dataclass(frozen=True)
class Request:
    """The figures that an evaluation should give, beyond the curve of each mask.

    Attributes
    ----------
    by : metadata columns for whose groups errors are counted. ``"a,b"`` adds their intersection.
    intervals, seed : add 95% confidence intervals, from resampling subjects
    far : the operating point that groups, discards and worst errors share: a FAR, or ``"eer"``
    threshold : also count errors here. Without `far`, it is the shared operating point.
    calibration : the thresholds and the likelihood ratios of development scores
    llr : the scores are natural log likelihood ratios already, so give their Cllr
    quality : numeric columns for error against discard. With a leading minus, lower is better.
    gallery_sizes : give FNIR against the size of the gallery
    failures : for the generalised rates
    suspects : look for wrong labels
    attacks : by mask, the scores of presentation attacks, which are counted apart
    """

    by: Sequence[str] = ()
    intervals: bool = False
    seed: int = 0
    far: str | float | None = None
    threshold: float | None = None
    calibration: Calibration | None = None
    llr: bool = False
    quality: Sequence[str] = ()
    gallery_sizes: bool = False
    failures: Failures | None = None
    suspects: bool = True
    attacks: Mapping[str, Array] | None = None

    def __post_init__(self) -> None:
        seed: object = self.seed
        if not isinstance(seed, Integral):
            raise DistlbpError(f"`seed` must be a whole number; got {seed!r}.")
        if self.seed < 0:
            raise DistlbpError(f"The seed must not be negative; got {self.seed}.")
        threshold: object = self.threshold
        if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise DistlbpError(f"`threshold` must be a finite number; got {threshold!r}.")
        check_type("calibration", self.calibration, Calibration | None, "a Calibration")
        if self.llr and self.calibration:
            raise DistlbpError("Give `llr` for scores that are calibrated, or else `dev`.")
        plain_values = {
            "by": _column_names("by", self.by),
            "quality": _column_names("quality", self.quality),
            "far": None if self.far is None else point_key(self.far),
            "seed": int(self.seed),
            "threshold": None if self.threshold is None else float(self.threshold),
        }
        for name, value in plain_values.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, request: "Request | None", changes: dict[str, Any]) -> "Request":
        """A request, or the default one, with some fields changed by name."""
        check_type("request", request, Request | None, "a Request")
        names = [field.name for field in fields(cls)]
        unknown = [name for name in changes if name not in names]
        if unknown:
            raise DistlbpError(
                f"There is no option {unknown[0]}. Choose from {some_of(names, 20)}."
            )
        return replace(request or cls(), **changes)

    @property
    def fixed_thresholds(self) -> dict[str, float]:
        """Those that were set beforehand: a figure's, or the one named ``threshold``."""
        thresholds = dict(self.calibration.thresholds) if self.calibration else {}
        if self.threshold is not None:
            thresholds["threshold"] = self.threshold
        return thresholds

    @property
    def wants_costs(self) -> bool:
        """Whether there are likelihood ratios, whose Cllr can be given."""
        return self.llr or self.calibration is not None


def _column_names(option: str, given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = tuple(given) if is_several else (given,)  # type: ignore[arg-type]
    for name in names:
        check_type(option, name, str, "the name of a column, or a list of names")
    return tuple(str(name) for name in names)


def point_key(far: str | float) -> str:
    """The key of an operating point in the results."""
    try:
        key = "eer" if str(far).strip().lower() == "eer" else str(float(far))
    except (TypeError, ValueError):
        key = ""
    if key not in ("eer", *FARS):
        raise DistlbpError(f"`far` must be eer or one of {', '.join(FARS)}; got {far!r}.")
    return key
