"""Evaluate a score matrix in two streaming passes, or three with intervals or groups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from distlbp.errors import DistlbpError
from distlbp.evaluation.analysis import Analysis, Evaluation, MaskResult
from distlbp.evaluation.binning import CoarseBins, Counts, FineBins
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.collectors import Collectors
from distlbp.evaluation.identification import BestScores, Identification, Rivals
from distlbp.evaluation.masks import Masks
from distlbp.evaluation.samples import DistinctImpostors, Pairs, Subjects, sample_codes
from distlbp.evaluation.scales import keyed, refined
from distlbp.evaluation.sweep import CELLS_PER_TASK, Sweep
from distlbp.evaluation.tiles import LazyTiles, ScoreMatrix
from distlbp.evaluation.worst import WorstCells
from distlbp.kernels.counting import NO_KEY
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
    cells_per_task: int = CELLS_PER_TASK,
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
    cells_per_task
        About the most scores that a task counts, and so that an interruption loses.
    """
    _check(matrix)
    bound = Masks.of(masks, matrix.tiles.shape, matrix.query, matrix.target)
    analysis = Analysis.of(matrix.query, matrix.target, by, intervals, seed)
    if checkpoints:
        checkpoints = checkpoints.for_evaluation(matrix, masks, bound, by, intervals, int(seed))
    tiles, scale = keyed(matrix.tiles, stage)
    may_mirror = not matrix.identification
    sweep = Sweep(stage, tiles, scale, bound, may_mirror, checkpoints, cells_per_task)
    searched = bound.samples.subjects if matrix.identification and bound.samples else None
    pairs = matrix.pairs
    if pairs is None and matrix.query is not None and matrix.target is not None:
        pairs = Pairs.of_samples(*sample_codes(matrix.query, matrix.target))
    at_once = min(max(1, memory_per_task() // _MEMORY_PER_MASK), _MOST_MASKS_AT_ONCE)
    results: dict[str, MaskResult] = {}
    for start in range(0, len(bound.names), at_once):
        masks_now = bound.names[start : start + at_once]
        results |= _passes(sweep, masks_now, analysis, searched, pairs, not scale.is_sample)
    return Evaluation(results, analysis.resampling)


def _passes(
    sweep: Sweep,
    masks: list[str],
    analysis: Analysis,
    searched: Subjects | None,
    pairs: Pairs | None,
    is_exact: bool,
) -> dict[str, MaskResult]:
    """Unless `is_exact`, a key that decides a figure may yet stand for several scores."""
    scale = sweep.scale
    counting: Collectors = {(mask, "coarse"): CoarseBins() for mask in masks}
    if searched:
        counting |= {(mask, "best"): BestScores(len(searched.query)) for mask in masks}
    found = sweep.run("count", counting)

    coarse = {mask: Counts(*found[mask, "coarse"]) for mask in masks}
    bins = {mask: FineBins.refining(coarse[mask]) for mask in masks}
    refining: Collectors = {}
    for mask in masks:
        refining |= {(mask, "fine"): bins[mask], (mask, "worst"): WorstCells()}
        if searched and is_exact:
            refining[mask, "rivals"] = Rivals(found[mask, "best"][1], searched)
        if pairs and pairs.need_counting(int(coarse[mask].counts[0].sum())):
            refining[mask, "pairs"] = DistinctImpostors(pairs)
    found |= sweep.run("refine", refining)

    curves, worst = {}, {}
    for mask in masks:
        curve = bins[mask].curve(Counts(*found[mask, "fine"]), coarse[mask], scale)
        distinct = len(found[mask, "pairs"][0]) if (mask, "pairs") in found else None
        curves[mask] = replace(curve, distinct=distinct)
        worst[mask] = WorstCells.cells(found[mask, "worst"], scale)

    if not is_exact:
        assert isinstance(sweep.tiles, LazyTiles)
        deciding = [c.lowest[p.deciding_bin] for c in curves.values() for p in c.points.values()]
        deciding += [cell[0] for sides in worst.values() for side in sides for cell in side]
        for impostor, genuine in (found[mask, "best"] for mask in masks if searched):
            deciding.extend(scale.scores(np.where(genuine == NO_KEY, impostor, genuine)))
        finer, is_exact = refined(sweep.tiles, sweep.stage, scale, np.array(deciding))
        return _passes(replace(sweep, scale=finer), masks, analysis, searched, pairs, is_exact)

    tallies: Collectors = {
        (mask, name): tally.on(scale)
        for mask in masks
        for name, tally in analysis.tallies(curves[mask]).items()
    }
    tallied = sweep.run("tally", tallies) if tallies else {}

    results = {}
    for mask in masks:
        searches = None
        if searched:
            best, rivals = found[mask, "best"], found[mask, "rivals"]
            searches = Identification.of(best, rivals, searched, scale)
        counts = {name: np.asarray(tally) for (of, name), tally in tallied.items() if of == mask}
        results[mask] = analysis.result(curves[mask], counts, worst[mask], searches)
    return results


def _check(matrix: ScoreMatrix) -> None:
    tiles, (rows, columns) = matrix.tiles, matrix.tiles.shape
    if not rows or not columns:
        raise DistlbpError(f"There is nothing to evaluate: {rows:,} queries × {columns:,} targets.")
    if not isinstance(tiles, LazyTiles) and tiles.symmetric:
        height, width = tiles.tile_shape
        if rows != columns or min(height, rows) != min(width, rows):
            raise ValueError("A symmetric matrix and its tiles are square.")
    if matrix.query is None or matrix.target is None:
        if matrix.identification:
            raise DistlbpError("Ranks need the subjects of the probes and of the gallery.")
    elif (len(matrix.query), len(matrix.target)) != (rows, columns):
        raise DistlbpError(
            f"The scores have {rows:,} queries × {columns:,} targets, but their lists have "
            f"{len(matrix.query):,} and {len(matrix.target):,}. Give the lists of these scores."
        )
