"""What an evaluation found, and its JSON form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.calibration import costs
from distlbp.evaluation.curve import FARS, Curve, finite
from distlbp.evaluation.fairness import describe_groups
from distlbp.evaluation.groups import Groups, GroupTally, Quality, groupings
from distlbp.evaluation.identification import Identification
from distlbp.evaluation.intervals import FEWEST_SUBJECTS, LEVEL, REPLICATES, Estimate, Resampling
from distlbp.evaluation.request import Request
from distlbp.evaluation.tallies import Partition, Tally, error_rates
from distlbp.evaluation.worst import Cell, describe_worst

#: Unless another is asked for, the shared operating point is the first of these that exists.
_SHARED_POINTS = ("0.001", "0.01", "0.1", "eer")
#: What a method repeats of its mask ``all``.
_OF_WHOLE = ("at_dev_threshold", "at_threshold")


@dataclass(frozen=True, eq=False)
class MaskResult:
    """The figures of one mask. `estimates` is None unless intervals were asked for.

    `details` holds the JSON of all that is not read off the curve.
    """

    curve: Curve
    details: dict[str, Any]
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
            **self.details,
        }
        if (estimates := self.estimates) is not None:
            described["intervals"] = _by_figure(estimates, lambda name: estimates[name].interval())
        if self.identification:
            described["identification"] = self.identification.to_json()
        return described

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
    """The results of one method, by mask. `details` holds the JSON of what is about all masks."""

    masks: dict[str, MaskResult]
    resampling: Resampling | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, with neither NaN nor infinities. docs/metrics.md lists the keys."""
        described: dict[str, Any] = {
            "masks": {name: mask.to_json() for name, mask in self.masks.items()}
        }
        if self.resampling:
            seed = int(self.resampling.seed)
            described["resampling"] = {"level": LEVEL, "replicates": REPLICATES, "seed": seed}
        whole = described["masks"]["all"]
        return described | {key: whole[key] for key in _OF_WHOLE if key in whole} | self.details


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

    request: Request
    query: DataFrame | None
    target: DataFrame | None
    resampling: Resampling | None
    #: What errors at fixed thresholds are summed by.
    parts: Partition | None
    groups: dict[str, Groups]
    qualities: dict[str, Quality]

    @classmethod
    def of(
        cls,
        request: Request,
        query: DataFrame | None,
        target: DataFrame | None,
        shape: tuple[int, int],
    ) -> "Analysis":
        resampling, groups, qualities = None, {}, {}
        if query is not None and target is not None:
            if request.intervals and len(query):
                resampling = Resampling.of(query, target, request.seed)
            groups = groupings(request.by, query, target)
            qualities = {name: Quality.of(name, query, target) for name in request.quality}
        elif columns := [*request.by, *request.quality]:
            raise DistlbpError(
                f"Cannot group by '{columns[0]}': these scores come without metadata."
            )
        parts = resampling.lots if resampling else None
        if request.fixed and parts is None:
            parts = Partition(np.zeros(shape[0], np.int32), np.zeros(shape[1], np.int32), 1)
        return cls(request, query, target, resampling, parts, groups, qualities)

    def tallies(self, curve: Curve) -> dict[str, Tally | GroupTally]:
        if not curve.points:
            return {}
        tallies: dict[str, Tally | GroupTally] = {}
        if self.resampling:
            tallies["subjects"] = self.resampling.tally(curve)
        if self.parts and (fixed := self.request.fixed):
            tallies["fixed"] = Tally(list(fixed.values()), self.parts)
        _, shared = self._shared_point(curve)
        tallies |= {f"by {name}": each.tally(shared) for name, each in self.groups.items()}
        return tallies | {f"quality {n}": each.tally(shared) for n, each in self.qualities.items()}

    def result(
        self,
        curve: Curve,
        counts: dict[str, Any],
        worst_cells: list[list[Cell]],
        finer: Curve | None = None,
        identification: Identification | None = None,
    ) -> MaskResult:
        """`counts` holds the result of each of `tallies`, and `finer` is the curve for Cllr."""
        request = self.request
        estimates: dict[str, Estimate] | None = {} if request.intervals else None
        details: dict[str, Any] = {"operating_point": None, "worst": None}
        details |= {"groups": {name: [] for name in self.groups}} if self.groups else {}
        if not curve.points:
            return MaskResult(curve, details, estimates, identification)
        if self.resampling:
            estimates = self.resampling.estimates(curve, np.asarray(counts["subjects"]))
        fixed = (
            self._at_fixed(np.asarray(counts["fixed"]), bool(estimates)) if request.fixed else {}
        )
        name, threshold = self._shared_point(curve)
        errors = fixed[name] if name == "threshold" else _errors_at(curve, name)
        details["operating_point"] = {"at": name, "threshold": finite(threshold), **errors}
        details["worst"] = describe_worst(worst_cells, threshold, self.query, self.target)
        if request.threshold is not None:
            details["at_threshold"] = fixed["threshold"]
        if request.calibration:
            details["at_dev_threshold"] = {name: fixed.get(name) for name in ("eer", *FARS)}
        if finer:
            details |= costs(finer, request.calibration)
        if failures := request.failures:
            rates = {name: _errors_at(curve, name) for name in curve.points}
            found = {n: failures.generalised(r["far"], r["frr"]) for n, r in rates.items()}
            details["generalised"] = {name: found.get(name) for name in ("eer", *FARS)}
        for name, groups in self.groups.items():
            entries, measures = describe_groups(groups, counts[f"by {name}"], self.resampling)
            details["groups"][name] = entries
            details.setdefault("fairness", {})[name] = measures
        for name, quality in self.qualities.items():
            details.setdefault("discard", {})[name] = quality.describe(counts[f"quality {name}"])
        return MaskResult(curve, details, estimates, identification)

    def evaluation(self, masks: dict[str, MaskResult], suspects: dict[str, Any]) -> Evaluation:
        details, request = dict(suspects), self.request
        if request.calibration:
            details["calibration"] = request.calibration.summary()
        if request.failures:
            details["failure_rates"] = request.failures._asdict()
        return Evaluation(masks, self.resampling, details)

    def _shared_point(self, curve: Curve) -> tuple[str, float]:
        """The name and the threshold of what groups, discards and worst errors use."""
        request = self.request
        if request.far is None and request.threshold is not None:
            return "threshold", request.threshold
        name = next(n for n in (str(request.far), *_SHARED_POINTS) if n in curve.points)
        return name, curve.threshold(curve.points[name])

    def _at_fixed(self, counts: Array, has_intervals: bool) -> dict[str, dict[str, Any]]:
        (impostor, genuine), both_sides = counts[0], counts[:, 0].sum(axis=0)
        described = {}
        for level, (name, threshold) in enumerate(self.request.fixed.items(), 1):
            rejects = genuine[0] - genuine[level]
            totals = genuine[0], impostor[0], impostor[level], rejects
            rates = error_rates(*(int(each.sum()) for each in totals))
            rates["hter"] = (rates["far"] + rates["frr"]) / 2
            if failures := self.request.failures:
                rates |= failures.generalised(rates["far"], rates["frr"])
            if self.resampling and has_intervals:
                far = self.resampling.far(both_sides[level], both_sides[0])
                frr = self.resampling.frr(rejects, genuine[0])
                ends = far.interval(), frr.interval(), far.mean_interval(frr)
                rates["intervals"] = dict(zip(("far", "frr", "hter"), ends, strict=True))
            described[name] = {"threshold": threshold, **rates}
        return described


def _errors_at(curve: Curve, name: str) -> dict[str, Any]:
    index = curve.points[name].index
    errors = int(curve.false_accepts[index]), int(curve.false_rejects[index])
    return error_rates(curve.genuine_total, curve.impostor_total, *errors)


def _by_figure(present: dict[str, Any], value_of: Callable[[str], Any]) -> dict[str, Any]:
    """The layout that figures, thresholds, intervals and differences share."""
    values = {name: value_of(name) for name in present}
    return {"eer": values.get("eer"), "vr_at_far": {name: values.get(name) for name in FARS}}
