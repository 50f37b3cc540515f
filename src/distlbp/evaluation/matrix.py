"""Evaluate a score matrix in two streaming passes, or three with intervals or groups."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from distlbp.errors import DistlbpError
from distlbp.evaluation.binning import CoarseBins, FineBins
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.collectors import Collectors, Results
from distlbp.evaluation.identification import BestScores, Identification, Rivals
from distlbp.evaluation.masks import Masks
from distlbp.evaluation.results import Analysis, Evaluation
from distlbp.evaluation.sweep import Sweep
from distlbp.evaluation.tiles import ScoreMatrix
from distlbp.evaluation.worst import WorstCells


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
    sweep = Sweep(matrix.tiles, bound, not matrix.identification, checkpoints)
    searched = bound.samples.subjects if matrix.identification and bound.samples else None

    counting: Collectors = {mask: {"bins": CoarseBins()} for mask in bound.names}
    if searched:
        for collectors in counting.values():
            collectors["best"] = BestScores(matrix.tiles.shape[0])
    first = sweep.run(stage, "count", counting)

    bins = {mask: FineBins.refining(first[mask]["bins"]) for mask in first}
    refining: Collectors = {mask: {"bins": bins[mask], "worst": WorstCells()} for mask in first}
    if searched:
        for mask, collectors in refining.items():
            collectors["rivals"] = Rivals(first[mask]["best"], searched)
    second = sweep.run(stage, "refine", refining)
    curves = {mask: bins[mask].curve(second[mask]["bins"], first[mask]["bins"]) for mask in first}

    tallies: Collectors = {mask: dict(analysis.tallies(curves[mask])) for mask in first}
    third: Results = sweep.run(stage, "tally", tallies) if any(tallies.values()) else {}

    results = {}
    for mask, curve in curves.items():
        searches = None
        if searched:
            searches = Identification.of(first[mask]["best"], second[mask]["rivals"], searched)
        worst = WorstCells.cells(second[mask]["worst"])
        results[mask] = analysis.result(curve, third.get(mask, {}), worst, searches)
    return Evaluation(results, analysis.resampling)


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
