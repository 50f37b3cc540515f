"""What an evaluation found, and its JSON form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.curve import FARS, Curve, Point, finite
from distlbp.evaluation.identification import Identification
from distlbp.evaluation.intervals import FEWEST_SUBJECTS, LEVEL, REPLICATES, Estimate, Resampling
from distlbp.evaluation.tallies import Groups, Tally, error_rates
from distlbp.evaluation.worst import Cell, describe_worst

#: Groups and worst errors use the threshold of the first of these figures that exists.
_SHARED_POINTS = ("0.001", "0.01", "0.1", "eer")


@dataclass(frozen=True, eq=False)
class MaskResult:
    """The figures of one mask. `estimates` is None unless intervals were asked for."""

    curve: Curve
    worst: dict[str, Any] | None
    groups: dict[str, list[dict[str, Any]]]
    estimates: dict[str, Estimate] | None
    identification: Identification | None

    def to_json(self) -> dict[str, Any]:
        curve, points = self.curve, self.curve.points
        described = {
            "genuine": curve.genuine_total,
            "impostor": curve.impostor_total,
            **_by_figure(points, curve.figure),
            "thresholds": _by_figure(points, lambda name: finite(curve.threshold(points[name]))),
            "reasons": self._reasons(),
            "roc": curve.roc() if points else None,
            "histogram": curve.histogram(),
            "operating_point": self._operating_point(),
            "worst": self.worst,
        }
        if (estimates := self.estimates) is not None:
            described["intervals"] = _by_figure(estimates, lambda name: estimates[name].interval())
        if self.groups:
            described["groups"] = self.groups
        if self.identification:
            described["identification"] = self.identification.to_json()
        return described

    def _operating_point(self) -> dict[str, Any] | None:
        curve = self.curve
        if not curve.points:
            return None
        name, point = _shared_point(curve)
        errors = int(curve.false_accepts[point.index]), int(curve.false_rejects[point.index])
        rates = error_rates(curve.genuine_total, curve.impostor_total, *errors)
        return {"at": name, "threshold": finite(curve.threshold(point)), **rates}

    def _reasons(self) -> dict[str, str]:
        curve = self.curve
        if not curve.points:
            totals = {"genuine": curve.genuine_total, "impostor": curve.impostor_total}
            missing = " and no ".join(kind for kind, total in totals.items() if not total)
            return dict.fromkeys(["eer", *FARS], f"The mask keeps no {missing} scores.")
        reasons = {
            name: f"FAR {name} needs at least {one_in:,} distinct impostor pairs; "
            f"there are {curve.impostor_pairs:,}."
            for name, one_in in FARS.items()
            if name not in curve.points
        }
        if self.estimates == {}:
            reasons["intervals"] = (
                f"Intervals need genuine and impostor pairs of at least {FEWEST_SUBJECTS} "
                "named subjects."
            )
        return reasons


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The results of one method, by mask."""

    masks: dict[str, MaskResult]
    resampling: Resampling | None = None

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, with neither NaN nor infinities. docs/metrics.md lists the keys."""
        described: dict[str, Any] = {
            "masks": {name: mask.to_json() for name, mask in self.masks.items()}
        }
        if self.resampling:
            seed = int(self.resampling.seed)
            described["resampling"] = {"level": LEVEL, "replicates": REPLICATES, "seed": seed}
        return described


def compare(a: Evaluation, b: Evaluation) -> dict[str, Any]:
    """The paired differences ``a - b`` of two methods evaluated on the same pairs.

    Returns
    -------
    dict
        ``{"masks": {name: {"eer": D, "vr_at_far": {far: D}}}}`` for the masks of both, where D is
        ``{"difference": d, "interval": [low, high]}``, or None where either has no interval.
    """
    if a.resampling is None or b.resampling is None:
        raise DistlbpError("A comparison needs two evaluations with subjects and intervals=True.")
    if a.resampling.identity != b.resampling.identity:
        raise DistlbpError(
            "A paired comparison needs two evaluations of the same subjects with the same seed."
        )
    masks = {}
    for mask in a.masks:
        if mask in b.masks:
            ours, theirs = a.masks[mask].estimates or {}, b.masks[mask].estimates or {}
            differences = {name: ours[name].minus(theirs[name]) for name in ours if name in theirs}
            masks[mask] = _by_figure(differences, differences.get)
    return {"masks": masks}


@dataclass(frozen=True, eq=False)
class Analysis:
    """What is asked beyond the curve: which counts that needs, and how they become a result."""

    query: DataFrame | None
    target: DataFrame | None
    intervals: bool
    resampling: Resampling | None
    groups: dict[str, Groups]

    @classmethod
    def of(
        cls,
        query: DataFrame | None,
        target: DataFrame | None,
        by: Sequence[str],
        intervals: bool,
        seed: int,
    ) -> "Analysis":
        if seed < 0:
            raise DistlbpError(f"The seed must not be negative; got {seed}.")
        resampling = None
        if intervals and query is not None and target is not None and len(query):
            resampling = Resampling.of(query, target, seed)
        groups = {column: Groups.of(column, query, target) for column in by}
        return cls(query, target, intervals, resampling, groups)

    def tallies(self, curve: Curve) -> dict[str, Tally]:
        if not curve.points:
            return {}
        tallies = {"subjects": self.resampling.tally(curve)} if self.resampling else {}
        shared = [curve.threshold(_shared_point(curve)[1])]
        for column, groups in self.groups.items():
            tallies[f"by {column}"] = Tally(shared, groups.parts)
            tallies[f"within {column}"] = Tally(shared, groups.parts, within=True)
        return tallies

    def result(
        self,
        curve: Curve,
        counts: dict[str, Array],
        worst_cells: list[list[Cell]],
        identification: Identification | None = None,
    ) -> MaskResult:
        """`counts` holds the result of each of `tallies`."""
        estimates: dict[str, Estimate] | None = {} if self.intervals else None
        if not curve.points:
            empty: dict[str, list[dict[str, Any]]] = {column: [] for column in self.groups}
            return MaskResult(curve, None, empty, estimates, identification)
        if self.resampling:
            estimates = self.resampling.estimates(curve, counts["subjects"])
        threshold = curve.threshold(_shared_point(curve)[1])
        worst = describe_worst(worst_cells, threshold, self.query, self.target)
        groups = {
            column: groups.describe(counts[f"by {column}"], counts[f"within {column}"])
            for column, groups in self.groups.items()
        }
        return MaskResult(curve, worst, groups, estimates, identification)


def _shared_point(curve: Curve) -> tuple[str, Point]:
    return next((name, curve.points[name]) for name in _SHARED_POINTS if name in curve.points)


def _by_figure(present: dict[str, Any], value_of: Callable[[str], Any]) -> dict[str, Any]:
    """The layout that figures, thresholds, intervals and differences share."""
    values = {name: value_of(name) for name in present}
    return {"eer": values.get("eer"), "vr_at_far": {name: values.get(name) for name in FARS}}
