"""What an evaluation is asked, beyond the curve of each mask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distlbp.errors import DistlbpError
from distlbp.evaluation.calibration import Calibration
from distlbp.evaluation.curve import FARS


class Failures(NamedTuple):
    """The shares of targets that failed to enrol, and of queries that failed to be acquired."""

    enrol: float
    acquire: float

    def generalised(self, far: float, frr: float) -> dict[str, float]:
        """ISO/IEC 19795-1, for a technology evaluation: a pair with a failure is rejected."""
        scored = (1 - self.enrol) * (1 - self.acquire)
        return {"gfar": far * scored, "gfrr": 1 - scored * (1 - frr)}


@dataclass(frozen=True)
class Request:
    """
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

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise DistlbpError(f"The seed must not be negative; got {self.seed}.")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise DistlbpError(f"`threshold` must be a finite number; got {self.threshold}.")
        if self.llr and self.calibration:
            raise DistlbpError("Give `llr` for scores that are calibrated, or else `dev`.")
        for name in ("by", "quality"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        object.__setattr__(self, "far", None if self.far is None else point_key(self.far))
        object.__setattr__(self, "seed", int(self.seed))
        if self.threshold is not None:
            object.__setattr__(self, "threshold", float(self.threshold))

    @property
    def fixed(self) -> dict[str, float]:
        """The thresholds that were set beforehand: a figure's, or the one named ``threshold``."""
        given = {} if self.threshold is None else {"threshold": self.threshold}
        return (self.calibration.thresholds if self.calibration else {}) | given

    @property
    def wants_costs(self) -> bool:
        return self.llr or self.calibration is not None


def point_key(far: str | float) -> str:
    """The key of an operating point in the results."""
    try:
        key = "eer" if str(far).strip().lower() == "eer" else str(float(far))
    except ValueError:
        key = ""
    if key not in ("eer", *FARS):
        raise DistlbpError(f"`far` must be eer or one of {', '.join(FARS)}; got {far!r}.")
    return key
