"""Evaluate a score matrix in two streaming passes, or three with intervals or groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

from distlbp.errors import DistlbpError
from distlbp.evaluation.binning import CoarseBins, FineBins
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.collectors import Collectors, Results
from distlbp.evaluation.distinct import DistinctImpostors, Pairs
from distlbp.evaluation.identification import BestScores, Identification, Rivals
from distlbp.evaluation.masks import Masks
from distlbp.evaluation.results import Analysis, Evaluation, MaskResult
from distlbp.evaluation.samples import Subjects
from distlbp.evaluation.scales import Scale, keyed
from distlbp.evaluation.sweep import Sweep
from distlbp.evaluation.tiles import ScoreMatrix
from distlbp.evaluation.worst import WorstCells
from distlbp.runtime.tasks import memory_per_task

#: A mask's counters and labels take up to a third of this in every task.
_MEMORY_PER_MASK = 128 << 20
_MOST_MASKS_AT_ONCE = 8


def evaluate_matrix(
    matrix: ScoreMatrix,
    masks: Mapping[str, str] = MappingProxyType({}),
    *,
    by: Sequence[str] = (),
    intervals: bool = False,
    seed: int = 0,
    stage: str = "evaluate",
    checkpoints: Checkpoints | None = None,
) -> Evaluation:
    """Exact metrics under each mask, on the current Dask client or on threads.

    Parameters
    ----------
    masks
        By name: a rule, or the path of a BEE mask file. The mask ``all`` is added.
    by
        Metadata columns for whose groups errors are counted.
    intervals
        Add 95% confidence intervals, from resampling subjects with `seed`.
    stage
        The start of the passes' names in progress reports.
    checkpoints
        Where to save counts as they are finished, and to find those of an interrupted call.
    """
    _check(matrix)
    bound = Masks.of(masks, matrix.tiles.shape, matrix.query, matrix.target)
    analysis = Analysis.of(matrix.query, matrix.target, by, intervals, seed)
    if checkpoints:
        checkpoints = checkpoints.for_evaluation(matrix, masks, bound, by, intervals, int(seed))
    tiles, scale = keyed(matrix.tiles)
    sweep = Sweep(tiles, bound, not matrix.identification, checkpoints)
    searched = bound.samples.subjects if matrix.identification and bound.samples else None
    pairs = matrix.pairs
    if pairs is None and matrix.query is not None and matrix.target is not None:
        pairs = Pairs.of_tables(matrix.query, matrix.target)
    passes = _Passes(stage, sweep, scale, analysis, searched, pairs)
    at_once = min(max(1, memory_per_task() // _MEMORY_PER_MASK), _MOST_MASKS_AT_ONCE)
    results: dict[str, MaskResult] = {}
    for start in range(0, len(bound.names), at_once):
        results |= passes.run(bound.names[start : start + at_once])
    return Evaluation(results, analysis.resampling)


@dataclass(frozen=True, eq=False)
class _Passes:
    stage: str
    sweep: Sweep
    scale: Scale
    analysis: Analysis
    searched: Subjects | None
    pairs: Pairs | None

    def run(self, masks: list[str]) -> dict[str, MaskResult]:
        scale, searched = self.scale, self.searched
        counting: Collectors = {mask: {"bins": CoarseBins()} for mask in masks}
        if searched:
            for collectors in counting.values():
                collectors["best"] = BestScores(len(searched.query))
        first = self.sweep.run(self.stage, "count", counting)

        bins = {mask: FineBins.refining(first[mask]["bins"]) for mask in masks}
        refining: Collectors = {mask: {"bins": bins[mask], "worst": WorstCells()} for mask in masks}
        for mask, collectors in refining.items():
            if searched:
                collectors["rivals"] = Rivals(first[mask]["best"], searched)
            if self.pairs and self.pairs.need_counting(int(first[mask]["bins"].counts[0].sum())):
                collectors["pairs"] = DistinctImpostors(self.pairs)
        second = self.sweep.run(self.stage, "refine", refining)

        curves = {}
        tallies: Collectors = {}
        for mask, found in second.items():
            curve = bins[mask].curve(found["bins"], first[mask]["bins"], scale)
            curve = replace(curve, distinct=len(found["pairs"]) if "pairs" in found else None)
            curves[mask] = curve
            tallies[mask] = {key: t.on(scale) for key, t in self.analysis.tallies(curve).items()}
        third: Results = {}
        if any(tallies.values()):
            third = self.sweep.run(self.stage, "tally", tallies)

        results = {}
        for mask, found in second.items():
            searches = None
            if searched:
                searches = Identification.of(first[mask]["best"], found["rivals"], searched, scale)
            worst = WorstCells.cells(found["worst"], scale)
            results[mask] = self.analysis.result(curves[mask], third.get(mask, {}), worst, searches)
        return results


def _check(matrix: ScoreMatrix) -> None:
    rows, columns = matrix.tiles.shape
    height, width = matrix.tiles.tile_shape
    if not rows or not columns:
        raise DistlbpError(f"There is nothing to evaluate: {rows:,} queries × {columns:,} targets.")
    if matrix.tiles.symmetric and (rows != columns or min(height, rows) != min(width, rows)):
        raise ValueError("A symmetric matrix and its tiles are square.")
    if matrix.query is None or matrix.target is None:
        if matrix.identification:
            raise DistlbpError("Ranks need the subjects of the probes and of the gallery.")
    elif (len(matrix.query), len(matrix.target)) != (rows, columns):
        raise DistlbpError(
            f"The scores have {rows:,} queries × {columns:,} targets, but their lists have "
            f"{len(matrix.query):,} and {len(matrix.target):,}. Give the lists of these scores."
        )
