"""Evaluate a score matrix in two streaming passes, or three with intervals or groups."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from pandas import DataFrame

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type
from distlbp.evaluation.analysis import Analysis, Evaluation, MaskResult
from distlbp.evaluation.collectors import (
    BINS_FOR_COSTS,
    CoarseBins,
    Collected,
    Collectors,
    Counts,
    FineBins,
    Scale,
)
from distlbp.evaluation.curve import Curve
from distlbp.evaluation.identification import BestScores, GallerySizes, Identification, Rivals
from distlbp.evaluation.labels import DistinctImpostors, PairCodes, Subjects, sample_codes
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.passes import CELLS_PER_TASK, Checkpoints, Passes
from distlbp.evaluation.request import Request
from distlbp.evaluation.scales import choose_scale, refine_scale
from distlbp.evaluation.suspects import EvidenceCells, NearestScores, find_suspects
from distlbp.evaluation.tiles import ScoreMatrix, Tiles
from distlbp.evaluation.worst import WorstCells
from distlbp.kernels.counting import NO_KEY
from distlbp.results import SuspectLists
from distlbp.runtime.tasks import memory_per_task

#: A mask's counters and labels take up to a third of this in every task.
_MEMORY_PER_MASK = 128 << 20
_MOST_MASKS_AT_ONCE = 8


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
        found, collectors = self._count_and_refine(with_details=False)
        scores = []
        for mask in self.masks:
            curve = self._curve(mask, "fine", found, collectors)
            scores += [curve.lowest[point.deciding_bin] for point in curve.points.values()]
            for cells in WorstCells.cells(found[mask, "worst"], self.scale):
                scores += [cell.score for cell in cells]
            if self.wants_ranks:
                impostor, genuine = found[mask, "best"]
                scores.extend(self.scale.scores(np.where(genuine == NO_KEY, impostor, genuine)))
        return np.array(scores)

    def _evaluate_exactly(self) -> tuple[dict[str, MaskResult], SuspectLists]:
        analysis = self.analysis
        found, collectors = self._count_and_refine(with_details=True)
        curves = {mask: self._curve(mask, "fine", found, collectors) for mask in self.masks}
        tallies: Collectors = {
            (mask, name): tally.with_scale(self.scale)
            for mask in self.masks
            for name, tally in analysis.tallies(curves[mask]).items()
        }
        tallied = self.passes.run("tally", tallies) if tallies else {}

        results = {}
        for mask in self.masks:
            counts = {name: tally for (owner, name), tally in tallied.items() if owner == mask}
            sizes = collectors.get((mask, "sizes"))
            has_costs = (mask, "costs") in found
            results[mask] = analysis.result(
                mask,
                curves[mask],
                counts,
                WorstCells.cells(found[mask, "worst"], self.scale),
                cost_curve=self._curve(mask, "costs", found, collectors) if has_costs else None,
                identification=self._identification(mask, found),
                gallery_sizes=(
                    sizes.describe(found[mask, "sizes"])
                    if isinstance(sizes, GallerySizes)
                    else None
                ),
            )

        cells = collectors.get((ALL, "evidence"))
        if not isinstance(cells, EvidenceCells):
            return results, SuspectLists()
        assert self.subjects is not None
        assert analysis.query is not None
        assert analysis.target is not None
        evidence = cells.evidence(found[ALL, "evidence"], self.scale)
        tables = (analysis.query, analysis.target)
        return results, find_suspects(evidence, curves[ALL], self.subjects, *tables)

    def _count_and_refine(self, with_details: bool) -> tuple[Collected, Collectors]:
        """The results of the first two passes, and the collectors of the second.

        Ranks, costs, gallery sizes and the evidence of wrong labels come only `with_details`.
        """
        request = self.analysis.request
        subjects = self.subjects
        counting: Collectors = {(mask, "coarse"): CoarseBins() for mask in self.masks}
        if subjects and self.wants_ranks:
            counting |= {(mask, "best"): BestScores(len(subjects.query)) for mask in self.masks}
        if subjects and with_details and request.suspects and ALL in self.masks:
            counting[ALL, "nearest"] = NearestScores(len(subjects.query))
        found = self.passes.run("count", counting)

        refining: Collectors = {}
        for mask in self.masks:
            coarse = Counts(*found[mask, "coarse"])
            refining[mask, "fine"] = FineBins.refining(coarse)
            refining[mask, "worst"] = WorstCells()
            impostors = int(coarse.counts[0].sum())
            if self.pairs and self.pairs.need_counting(impostors):
                refining[mask, "pairs"] = DistinctImpostors(self.pairs)
            if with_details and request.wants_costs:
                refining[mask, "costs"] = FineBins.refining(coarse, BINS_FOR_COSTS)
            if with_details and subjects and self.wants_ranks:
                refining[mask, "rivals"] = Rivals(found[mask, "best"][1], subjects)
        if subjects and with_details and request.gallery_sizes:
            sizes = GallerySizes.of(subjects, request.seed)
            refining |= {(mask, "sizes"): sizes for mask in self.masks}
        if subjects and (ALL, "nearest") in found:
            refining[ALL, "evidence"] = EvidenceCells.of_most_doubtful(
                found[ALL, "nearest"], subjects, self.scale, self.passes.tiles.symmetric
            )
        return found | self.passes.run("refine", refining), refining

    def _curve(self, mask: str, name: str, found: Collected, collectors: Collectors) -> Curve:
        """The curve that the fine bins of this name have counted."""
        bins = collectors[mask, name]
        assert isinstance(bins, FineBins)
        curve = bins.curve(Counts(*found[mask, name]), Counts(*found[mask, "coarse"]), self.scale)
        if (mask, "pairs") in found:
            return replace(curve, distinct=len(found[mask, "pairs"][0]))
        return curve

    def _identification(self, mask: str, found: Collected) -> Identification | None:
        if not (self.wants_ranks and self.subjects):
            return None
        best = found[mask, "best"]
        return Identification.of(best, found[mask, "rivals"], self.subjects, self.scale)
