"""Turning counts into the results of an evaluation, and comparing two evaluations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.calibration import llr_costs
from distlbp.evaluation.curve import FARS, USUAL_FARS, Curve, error_rates, finite
from distlbp.evaluation.groups import Groups, GroupTally, Quality, describe_groups, make_groups
from distlbp.evaluation.identification import Identification
from distlbp.evaluation.intervals import (
    FEWEST_SUBJECTS,
    LEVEL,
    REPLICATES,
    Estimate,
    Partition,
    Resampling,
    Tally,
)
from distlbp.evaluation.request import Request
from distlbp.evaluation.worst import Cell, describe_worst
from distlbp.results import (
    Attacks,
    Comparison,
    Decisions,
    Figures,
    Findings,
    Mask,
    Results,
    SuspectLists,
)

#: Unless another is asked for, the shared operating point is the first of these that exists.
_SHARED_POINTS = ("0.001", "0.01", "0.1", "eer")
_FIGURES = ("eer", *USUAL_FARS)


@dataclass(frozen=True, eq=False)
class MaskResult:
    """The figures of one mask.

    Attributes
    ----------
    details
        All that is not read off the curve.
    estimates
        By figure, or None unless intervals were asked for.
    """

    curve: Curve
    details: Decisions
    estimates: dict[str, Estimate] | None
    identification: Identification | None

    def to_json(self) -> Mask:
        curve = self.curve
        figures = _by_figure({name: curve.figure(name) for name in curve.points})
        thresholds = {name: finite(curve.threshold(point)) for name, point in curve.points.items()}
        described: Mask = {
            "genuine": curve.genuine_total,
            "impostor": curve.impostor_total,
            "eer": figures["eer"],
            "vr_at_far": figures["vr_at_far"],
            "thresholds": _by_figure(thresholds),
            "reasons": self._reasons(),
            "roc": curve.roc() if curve.points else None,
            "histogram": curve.histogram(),
        }
        described.update(cast(Mask, self.details))
        if self.estimates is not None:
            intervals = {name: estimate.interval() for name, estimate in self.estimates.items()}
            described["intervals"] = _by_figure(intervals)
        if self.identification:
            described["identification"] = self.identification.to_json()
        return described

    def _reasons(self) -> dict[str, str]:
        """Why each missing figure is missing."""
        curve = self.curve
        if not curve.points:
            totals = {"genuine": curve.genuine_total, "impostor": curve.impostor_total}
            missing = " and no ".join(kind for kind, total in totals.items() if not total)
            return dict.fromkeys(_FIGURES, f"The mask keeps no {missing} scores.")
        reasons = {
            name: f"FAR {name} needs at least {FARS[name]:,} distinct impostor pairs; "
            f"there are {curve.impostor_pairs:,}."
            for name in USUAL_FARS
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
    """The results of one method, by mask. `details` holds what concerns all masks."""

    masks: dict[str, MaskResult]
    resampling: Resampling | None = None
    details: Findings = field(default_factory=Findings)

    def to_json(self) -> Figures:
        """Plain JSON values, with neither NaN nor infinities. docs/metrics.md lists the keys."""
        masks = {name: mask.to_json() for name, mask in self.masks.items()}
        figures = Figures(masks=masks)
        figures.update(cast(Figures, self.details))
        if self.resampling:
            seed = int(self.resampling.seed)
            figures["resampling"] = {"level": LEVEL, "replicates": REPLICATES, "seed": seed}
        if "at_dev_threshold" in masks["all"]:
            figures["at_dev_threshold"] = masks["all"]["at_dev_threshold"]
        if "at_threshold" in masks["all"]:
            figures["at_threshold"] = masks["all"]["at_threshold"]
        return figures


def compare(a: Evaluation | Results, b: Evaluation | Results) -> Comparison:
    """The paired differences ``a - b`` of two methods evaluated on the same pairs.

    Parameters
    ----------
    a, b
        What `distlbp.evaluate`, `evaluate_matrix` or `evaluate_pairs` returned, with intervals.

    Returns
    -------
    dict
        ``{"masks": {name: {"eer": D, "vr_at_far": {far: D}}}}`` for the masks of both, where D is
        ``{"difference": d, "interval": [low, high]}``, or None where either has no interval.
    """
    first = _as_evaluation(a)
    second = _as_evaluation(b)
    if first.resampling is None or second.resampling is None:
        raise DistlbpError("A comparison needs two evaluations with subjects and intervals=True.")
    if first.resampling.identity != second.resampling.identity:
        raise DistlbpError(
            "A paired comparison needs two evaluations of the same subjects with the same seed."
        )
    masks = {}
    for mask in first.masks:
        if mask in second.masks:
            ours = first.masks[mask].estimates or {}
            theirs = second.masks[mask].estimates or {}
            differences = {name: ours[name].minus(theirs[name]) for name in ours if name in theirs}
            masks[mask] = _by_figure(differences)
    return {"masks": masks}


def _as_evaluation(given: object) -> Evaluation:
    evaluation = given.evaluation if isinstance(given, Results) else given
    if not isinstance(evaluation, Evaluation):
        raise DistlbpError(
            "A comparison takes two results just as evaluate, evaluate_matrix or evaluate_pairs "
            f"returned them; got {type(given).__name__}. Saved results lack the replicates, "
            "and those of a run hold their comparisons already."
        )
    return evaluation


@dataclass(frozen=True, eq=False)
class Analysis:
    """A request bound to the samples: which counts it needs, and how they become a result.

    Attributes
    ----------
    parts
        What the errors at fixed thresholds are summed by.
    """

    request: Request
    query: DataFrame | None
    target: DataFrame | None
    resampling: Resampling | None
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
        """`shape` gives the numbers of queries and targets, which may have no tables."""
        resampling = None
        groups = {}
        qualities = {}
        if query is not None and target is not None:
            if request.intervals and len(query) and "subject" in query:
                resampling = Resampling.of(query, target, request.seed)
            groups = make_groups(request.by, query, target)
            qualities = {name: Quality.of(name, query, target) for name in request.quality}
        elif request.by or request.quality:
            column = [*request.by, *request.quality][0]
            raise DistlbpError(f"Cannot group by '{column}': these scores come without metadata.")
        parts = resampling.lots if resampling else None
        if request.fixed_thresholds and parts is None:
            parts = Partition(np.zeros(shape[0], np.int32), np.zeros(shape[1], np.int32), 1)
        return cls(request, query, target, resampling, parts, groups, qualities)

    def fixed_tallies(self) -> dict[str, Tally]:
        """The counts that `result` needs at the thresholds that were set beforehand."""
        if self.parts and self.request.fixed_thresholds:
            return {"fixed": Tally(list(self.request.fixed_thresholds.values()), self.parts)}
        return {}

    def group_tallies(self, curve: Curve) -> dict[str, GroupTally]:
        """The counts that `result` needs at the shared operating point, once the curve is known."""
        if not curve.points:
            return {}
        _, threshold = self._shared_point(curve)
        tallies = {f"by {name}": groups.tally(threshold) for name, groups in self.groups.items()}
        for name, quality in self.qualities.items():
            tallies[f"quality {name}"] = quality.tally(threshold)
        return tallies

    def result(
        self,
        mask: str,
        curve: Curve,
        counts: dict[str, Any],
        worst_cells: list[list[Cell]],
        *,
        identification: Identification | None = None,
        gallery_sizes: dict[str, Any] | None = None,
    ) -> MaskResult:
        """The result of one mask.

        Parameters
        ----------
        counts : the results of `fixed_tallies` and `group_tallies`, and under ``subjects`` the
            counts that `Resampling.estimates` takes
        """
        estimates: dict[str, Estimate] | None = {} if self.request.intervals else None
        details = Decisions(operating_point=None, worst=None)
        if curve.points:
            if self.resampling:
                estimates = self.resampling.estimates(curve, counts["subjects"])
                if estimates and identification and len(identification.ranks):
                    estimates["rank_1"] = _estimate_rank_1(identification, self.resampling)
            details = self._decisions(curve, counts, worst_cells, has_intervals=bool(estimates))
            if self.request.wants_costs:
                costs = llr_costs(curve, self.request.calibration)
                details["cllr"], details["min_cllr"] = costs
        elif self.groups:
            details["groups"] = {name: [] for name in self.groups}
        if self.request.gallery_sizes:
            details["gallery_sizes"] = gallery_sizes
        if self.request.attacks:
            details["attacks"] = self._attacks(curve, self.request.attacks[mask])
        return MaskResult(curve, details, estimates, identification)

    def evaluation(self, masks: dict[str, MaskResult], suspects: SuspectLists) -> Evaluation:
        details = cast(Findings, suspects.copy())
        if self.request.calibration:
            details["calibration"] = self.request.calibration.summary()
        if self.request.failures:
            details["failure_rates"] = self.request.failures.to_json()
        return Evaluation(masks, self.resampling, details)

    def _shared_point(self, curve: Curve) -> tuple[str, float]:
        """The name and the threshold of the point that groups, discards and worst errors use."""
        request = self.request
        if request.far is None and request.threshold is not None:
            return "threshold", request.threshold
        name = next(name for name in (str(request.far), *_SHARED_POINTS) if name in curve.points)
        return name, curve.threshold(curve.points[name])

    def _decisions(
        self,
        curve: Curve,
        counts: dict[str, Any],
        worst_cells: list[list[Cell]],
        has_intervals: bool,
    ) -> Decisions:
        """The errors at the shared operating point and at the fixed thresholds."""
        request = self.request
        at_fixed = {}
        if request.fixed_thresholds:
            at_fixed = self._errors_at_fixed(np.asarray(counts["fixed"]), has_intervals)
        point, threshold = self._shared_point(curve)
        errors = at_fixed[point] if point == "threshold" else curve.errors(point)
        details = Decisions(
            operating_point={"at": point, "threshold": finite(threshold), **errors},
            worst=describe_worst(worst_cells, threshold, self.query, self.target),
        )
        if request.threshold is not None:
            details["at_threshold"] = at_fixed["threshold"]
        if request.calibration:
            details["at_dev_threshold"] = {
                name: at_fixed.get(name) for name in ("eer", *_far_keys(at_fixed))
            }
        if request.failures:
            generalised: dict[str, dict[str, float] | None] = dict.fromkeys(_FIGURES)
            for name in curve.points:
                rates = curve.errors(name)
                generalised[name] = request.failures.generalised(rates["far"], rates["frr"])
            details["generalised"] = generalised
        for name, groups in self.groups.items():
            entries, measures = describe_groups(groups, counts[f"by {name}"], self.resampling)
            details.setdefault("groups", {})[name] = entries
            details.setdefault("fairness", {})[name] = measures
        for name, quality in self.qualities.items():
            details.setdefault("discard", {})[name] = quality.describe(counts[f"quality {name}"])
        return details

    def _errors_at_fixed(self, counts: Array, has_intervals: bool) -> dict[str, dict[str, Any]]:
        """By the name of each fixed threshold, from the result of its `Tally`."""
        impostor, genuine = counts[0]  # By the queries' parts.
        impostor_of_both_sides = counts[:, 0].sum(axis=0)
        described = {}
        for level, (name, threshold) in enumerate(self.request.fixed_thresholds.items(), 1):
            rejects = genuine[0] - genuine[level]
            rates = error_rates(
                genuine=int(genuine[0].sum()),
                impostor=int(impostor[0].sum()),
                false_accepts=int(impostor[level].sum()),
                false_rejects=int(rejects.sum()),
            )
            rates["hter"] = (rates["far"] + rates["frr"]) / 2
            if self.request.failures:
                rates |= self.request.failures.generalised(rates["far"], rates["frr"])
            if self.resampling and has_intervals:
                far = self.resampling.far(impostor_of_both_sides[level], impostor_of_both_sides[0])
                frr = self.resampling.frr(rejects, genuine[0])
                rates["intervals"] = {
                    "far": far.interval(),
                    "frr": frr.interval(),
                    "hter": far.mean_interval(frr),
                }
            described[name] = {"threshold": threshold, **rates}
        return described

    def _attacks(self, curve: Curve, scores: Array) -> Attacks:
        """An attack that gave no score counts as rejected."""
        if not (curve.points and len(scores)):
            return Attacks(count=len(scores), accepted=None)
        _, threshold = self._shared_point(curve)
        return Attacks(count=len(scores), accepted=float(np.mean(scores >= np.float64(threshold))))


def _estimate_rank_1(identification: Identification, resampling: Resampling) -> Estimate:
    """Rank 1 is a rate of genuine trials, as the FRR is, with one trial for each enrolled probe."""
    subjects = identification.mated_subjects
    hits = resampling.by_lot(subjects, identification.ranks == 1)
    return resampling.frr(hits, resampling.by_lot(subjects, np.ones(len(subjects))))


def _far_keys(values: Mapping[str, Any]) -> list[str]:
    """The usual FARs, and the lower ones that have a value."""
    return [name for name in FARS if name in USUAL_FARS or name in values]


def _by_figure(values: Mapping[str, Any]) -> dict[str, Any]:
    """The layout that figures, thresholds, intervals and differences share."""
    at_fars = {name: values.get(name) for name in _far_keys(values)}
    laid_out = {"eer": values.get("eer"), "vr_at_far": at_fars}
    if "rank_1" in values:
        laid_out["rank_1"] = values["rank_1"]
    return laid_out
