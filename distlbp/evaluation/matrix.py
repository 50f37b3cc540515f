"""Evaluate a score matrix in one streaming pass, and a second where that leaves a doubt."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type
from distlbp.evaluation.analysis import Analysis, Evaluation, MaskResult
from distlbp.evaluation.collectors import Collected, Collector, Collectors, Scale
from distlbp.evaluation.counts import (
    LISTED_IMPOSTORS,
    MOST_SPLIT_BINS,
    MaskCounts,
    Plan,
    SampleCounts,
)
from distlbp.evaluation.curve import Curve
from distlbp.evaluation.distinct_pairs import PairCodes, count_distinct_cells
from distlbp.evaluation.identification import BestScores, GallerySizes, Identification, Rivals
from distlbp.evaluation.intervals import Tally
from distlbp.evaluation.labels import Subjects, sample_codes
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.passes import CELLS_PER_TASK, Checkpoints, Passes
from distlbp.evaluation.request import Request
from distlbp.evaluation.scales import choose_scale, refine_scale
from distlbp.evaluation.suspects import find_suspects, impostors_to_list, matrix_evidence
from distlbp.evaluation.tiles import ScoreMatrix, Tiles
from distlbp.evaluation.worst import Cell
from distlbp.kernels.counting import GENUINE, IMPOSTOR, NO_KEY
from distlbp.results import SuspectLists
from distlbp.runtime.tasks import memory_per_task

#: A mask's counters and labels take up to half of this in every task.
_MEMORY_PER_MASK = 192 << 20
_MOST_MASKS_AT_ONCE = 8
#: The masks of one pass share so many listed genuine cells, of 12 bytes each, and split bins.
_LISTED_GENUINES_IN_ALL = 1 << 23
_SPLIT_BINS_IN_ALL = 4 * MOST_SPLIT_BINS


def evaluate_matrix(
    matrix: ScoreMatrix,
    masks: Mapping[str, str] = MappingProxyType({}),
    request: Request | None = None,
    *,
    stage: str = "evaluate",
    checkpoints: Checkpoints | None = None,
    cells_per_task: int = CELLS_PER_TASK,
    **asked: Any,
) -> Evaluation:
    """Exact metrics under each mask, on the current Dask client or on threads.

    Parameters
    ----------
    masks
        By name: a rule, or the path of a BEE mask file. The mask ``all`` is added.
    request, **asked
        What else to find, and changes to that by name, such as ``by`` and ``intervals``.
    stage
        The start of the passes' names in progress reports.
    checkpoints
        Where to save counts as they are finished, and to find those of an interrupted call.
    cells_per_task
        About the most scores that a task counts, and so that an interruption loses.
    """
    check_type("matrix", matrix, ScoreMatrix, "a ScoreMatrix")
    _check_matrix(matrix)
    bound_masks = Masks.of(masks, matrix.tiles.shape, matrix.query, matrix.target)
    request = Request.of(request, asked)
    analysis = Analysis.of(request, matrix.query, matrix.target, matrix.tiles.shape)
    if request.gallery_sizes and not bound_masks.cells:
        raise DistlbpError("`gallery_sizes` needs the subjects of the probes and of the gallery.")
    if checkpoints:
        checkpoints = checkpoints.for_evaluation(matrix, masks, bound_masks, asdict(request))

    tiles, tile_scale, scale = choose_scale(matrix.tiles, stage)
    if scale.values is not None and scale.is_sample:  # A fixed threshold must start a key.
        values = np.union1d(scale.values, list(request.fixed_thresholds.values()))
        tile_scale = scale = replace(scale, values=values)
    may_mirror = not matrix.identification
    passes = Passes(stage, tiles, tile_scale, bound_masks, may_mirror, checkpoints, cells_per_task)
    pairs = matrix.pairs
    if pairs is None and matrix.query is not None and matrix.target is not None:
        pairs = PairCodes.of_samples(*sample_codes(matrix.query, matrix.target))

    at_once = 1
    if bound_masks.named:
        at_once = min(max(1, memory_per_task() // _MEMORY_PER_MASK), _MOST_MASKS_AT_ONCE)
    results: dict[str, MaskResult] = {}
    suspects = SuspectLists()
    for start in range(0, len(bound_masks.names), at_once):
        names = bound_masks.names[start : start + at_once]
        batch = _MaskBatch(names, passes, scale, analysis, pairs, matrix.identification)
        batch_results, batch_suspects = batch.evaluate()
        results |= batch_results
        suspects |= batch_suspects
    return analysis.evaluation(results, suspects)


def _check_matrix(matrix: ScoreMatrix) -> None:
    check_type("tiles", matrix.tiles, Tiles, "Tiles, such as ArrayTiles(scores)")
    for side, table in (("query", matrix.query), ("target", matrix.target)):
        check_type(side, table, DataFrame | None, "a DataFrame with a row for each sample")
    rows, columns = matrix.tiles.shape
    if not rows or not columns:
        raise DistlbpError(f"There is nothing to evaluate: {rows:,} queries × {columns:,} targets.")
    if matrix.query is None or matrix.target is None:
        if matrix.identification:
            raise DistlbpError("Ranks need the subjects of the probes and of the gallery.")
    elif (len(matrix.query), len(matrix.target)) != (rows, columns):
        raise DistlbpError(
            f"The scores have {rows:,} queries × {columns:,} targets, but their lists have "
            f"{len(matrix.query):,} and {len(matrix.target):,}. Give the lists of these scores."
        )


@dataclass(frozen=True, eq=False)
class _MaskBatch:
    """The masks that share their passes. `scale` turns keys back into scores."""

    masks: list[str]
    passes: Passes
    scale: Scale
    analysis: Analysis
    pairs: PairCodes | None
    wants_ranks: bool

    @property
    def subjects(self) -> Subjects | None:
        cells = self.passes.masks.cells
        return cells.subjects if cells else None

    def evaluate(self) -> tuple[dict[str, MaskResult], SuspectLists]:
        """Each mask's result, and the suspect labels if ``all`` is among the masks."""
        batch = self
        is_exact = not self.scale.is_sample
        while not is_exact:
            passes = batch.passes
            deciding = batch._deciding_scores()
            scale, is_exact = refine_scale(passes.tiles, passes.stage, batch.scale, deciding)
            batch = replace(batch, passes=replace(passes, scale=scale), scale=scale)
        return batch._evaluate_exactly()

    def _deciding_scores(self) -> Array:
        """The lowest scores of the keys that decide a figure, and may yet stand for several."""
        counts, found = self._count(self._side_collectors())
        scores = []
        for mask in self.masks:
            curve = counts[mask].curve()
            scores += [curve.lowest[point.deciding_bin] for point in curve.points.values()]
            for cells in self._worst_cells(counts[mask]):
                scores += [cell.score for cell in cells]
            if self.wants_ranks:
                impostor, genuine = found[mask, "best"]
                scores.extend(self.scale.scores(np.where(genuine == NO_KEY, impostor, genuine)))
        return np.array(scores)

    def _evaluate_exactly(self) -> tuple[dict[str, MaskResult], SuspectLists]:
        analysis = self.analysis
        collectors = self._side_collectors()
        counts, found = self._count(collectors)
        curves = {mask: self._curve(mask, counts[mask]) for mask in self.masks}
        found |= self._tally(counts, curves)

        results = {}
        for mask in self.masks:
            own = {name: result for (owner, name), result in found.items() if owner == mask}
            identification = None
            if self.subjects and self.wants_ranks:
                identification = Identification.of(
                    own["best"], own["rivals"], self.subjects, self.scale
                )
            sizes = collectors.get((mask, "sizes"))
            results[mask] = analysis.result(
                mask,
                curves[mask],
                own,
                self._worst_cells(counts[mask]),
                identification=identification,
                gallery_sizes=(
                    sizes.describe(own["sizes"]) if isinstance(sizes, GallerySizes) else None
                ),
            )

        if not self._wants_suspects:
            return results, SuspectLists()
        assert self.subjects is not None
        assert analysis.query is not None
        assert analysis.target is not None
        listed = (counts[ALL].impostors, counts[ALL].genuines)
        evidence = matrix_evidence(*listed, curves[ALL], self.subjects, self.scale)
        tables = (analysis.query, analysis.target)
        return results, find_suspects(evidence, curves[ALL], self.subjects, *tables)

    @property
    def _wants_suspects(self) -> bool:
        return bool(self.subjects and self.analysis.request.suspects and ALL in self.masks)

    def _side_collectors(self) -> Collectors:
        """Those that need no plan: for ranks, gallery sizes and fixed thresholds."""
        request = self.analysis.request
        by_name: dict[str, Collector] = {
            name: tally.with_scale(self.scale)
            for name, tally in self.analysis.fixed_tallies().items()
        }
        if self.subjects and self.wants_ranks:
            by_name["best"] = BestScores(len(self.subjects.query))
            by_name["rivals"] = Rivals(self.subjects)
        if self.subjects and request.gallery_sizes:
            by_name["sizes"] = GallerySizes.of(self.subjects, request.seed)
        return {(mask, name): each for mask in self.masks for name, each in by_name.items()}

    def _count(self, others: Collectors) -> tuple[dict[str, MaskCounts], Collected]:
        """Counts that give each mask's curve, and the results of the `others`."""
        counts, found = self._run_plans("count", self._guess_plans(), others)
        plans = {mask: counts[mask].better_plan() for mask in self.masks}
        missed = {mask: plan for mask, plan in plans.items() if plan}
        if missed:
            for mask, recounted in self._run_plans("refine", missed, {})[0].items():
                recounted.check_same_scores(counts[mask])
                counts[mask] = recounted
        return counts, found

    def _run_plans(
        self, name: str, plans: dict[str, Plan], others: Collectors
    ) -> tuple[dict[str, MaskCounts], Collected]:
        lots = self.analysis.resampling.lots if self.analysis.resampling else None
        planned = {mask: plan.collectors(lots) for mask, plan in plans.items()}
        collectors = {(mask, part): each for mask in plans for part, each in planned[mask].items()}
        found = self.passes.run(name, collectors | others, [vars(plan) for plan in plans.values()])
        counts = {}
        for mask, plan in plans.items():
            results = {part: found.pop((mask, part)) for part in planned[mask]}
            counts[mask] = MaskCounts(plan, results, self.scale)
        return counts, found

    def _guess_plans(self) -> dict[str, Plan]:
        """A plan for each mask. Of a small matrix every cell is listed, so it needs no sample."""
        rows, columns = self.passes.tiles.shape
        plan = Plan(LISTED_IMPOSTORS, _LISTED_GENUINES_IN_ALL // len(self.masks))
        plans = dict.fromkeys(self.masks, plan)
        if self._wants_suspects:
            impostors = max(LISTED_IMPOSTORS, impostors_to_list(rows))
            plans[ALL] = Plan(impostors, _LISTED_GENUINES_IN_ALL)
        if rows * columns <= LISTED_IMPOSTORS:
            return plans
        samples = self.passes.sample({(mask, "sample"): SampleCounts() for mask in [ALL, *plans]})
        most_split = min(MOST_SPLIT_BINS, _SPLIT_BINS_IN_ALL // len(plans))
        return {
            mask: plan.guided_by(
                samples[mask, "sample"], samples[ALL, "sample"], rows * columns, most_split
            )
            for mask, plan in plans.items()
        }

    def _curve(self, mask: str, counts: MaskCounts) -> Curve:
        if self.pairs is None:
            return counts.curve()
        grid = self.passes.tiles.grid
        edges = (grid.row_edges, grid.column_edges)
        total = counts.impostor_total
        return counts.curve(count_distinct_cells(self.pairs, self.passes.masks, mask, edges, total))

    def _worst_cells(self, counts: MaskCounts) -> list[list[Cell]]:
        impostors = counts.impostors.describe(IMPOSTOR, self.scale)
        return [impostors, counts.genuines.describe(GENUINE, self.scale)]

    def _tally(self, counts: dict[str, MaskCounts], curves: dict[str, Curve]) -> Collected:
        """The errors by subject and by group. Groups take a further pass; subjects seldom do."""
        resampling = self.analysis.resampling
        found: Collected = {}
        collectors: Collectors = {}
        for mask, curve in curves.items():
            for name, tally in self.analysis.group_tallies(curve).items():
                collectors[mask, name] = tally.with_scale(self.scale)
            if resampling and curve.points:
                found[mask, "subjects"] = counts[mask].tally(curve, resampling.lots)
                if found[mask, "subjects"] is None:
                    thresholds = self.scale.scores(counts[mask].tally_keys(curve).ravel())
                    by_lot = Tally(thresholds.tolist(), resampling.lots)
                    collectors[mask, "subjects"] = by_lot.with_scale(self.scale)
        tallied = self.passes.run("tally", collectors) if collectors else {}
        for mask, curve in curves.items():
            if (mask, "subjects") in tallied:
                # Both kinds were counted at the keys of both, and each needs its own.
                impostor, genuine = np.sum(tallied[mask, "subjects"], axis=0)
                points = len(curve.points)
                own_levels = [impostor[: 1 + points], np.delete(genuine, np.s_[1 : 1 + points], 0)]
                tallied[mask, "subjects"] = np.array(own_levels)
        return found | tallied
