"""Evaluate a score matrix in two streaming passes, or three with intervals or groups."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from distlbp.errors import DistlbpError
from distlbp.evaluation.analysis import Analysis, Evaluation, MaskResult
from distlbp.evaluation.binning import BINS_FOR_COSTS, CoarseBins, Counts, FineBins
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.collectors import Collectors
from distlbp.evaluation.gallery_sizes import GallerySizes
from distlbp.evaluation.identification import BestScores, Identification, Rivals
from distlbp.evaluation.masks import ALL, Masks
from distlbp.evaluation.neighbours import Cells, Nearest
from distlbp.evaluation.request import Request
from distlbp.evaluation.samples import DistinctImpostors, Pairs, Subjects, sample_codes
from distlbp.evaluation.scales import keyed, refined
from distlbp.evaluation.suspects import suspects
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
    _check(matrix)
    bound = Masks.of(masks, matrix.tiles.shape, matrix.query, matrix.target)
    request = replace(request or Request(), **asked)
    analysis = Analysis.of(request, matrix.query, matrix.target, matrix.tiles.shape)
    if request.gallery_sizes and not bound.samples:
        raise DistlbpError("`gallery_sizes` needs the subjects of the probes and of the gallery.")
    if checkpoints:
        checkpoints = checkpoints.for_evaluation(matrix, masks, bound, asdict(request))
    tiles, scale = keyed(matrix.tiles, stage)
    if scale.values is not None and scale.is_sample:  # A fixed threshold must start a key.
        scale = replace(scale, values=np.union1d(scale.values, list(request.fixed.values())))
    may_mirror = not matrix.identification
    sweep = Sweep(stage, tiles, scale, bound, may_mirror, checkpoints, cells_per_task)
    searched = bound.samples.subjects if matrix.identification and bound.samples else None
    pairs = matrix.pairs
    if pairs is None and matrix.query is not None and matrix.target is not None:
        pairs = Pairs.of_samples(*sample_codes(matrix.query, matrix.target))
    at_once = min(max(1, memory_per_task() // _MEMORY_PER_MASK), _MOST_MASKS_AT_ONCE)
    results: dict[str, MaskResult] = {}
    doubts: dict[str, Any] = {}
    for start in range(0, len(bound.names), at_once):
        masks_now = bound.names[start : start + at_once]
        found = _passes(sweep, masks_now, analysis, searched, pairs, not scale.is_sample)
        results, doubts = results | found[0], doubts | found[1]
    return analysis.evaluation(results, doubts)


def _passes(
    sweep: Sweep,
    masks: list[str],
    analysis: Analysis,
    searched: Subjects | None,
    pairs: Pairs | None,
    is_exact: bool,
) -> tuple[dict[str, MaskResult], dict[str, Any]]:
    """The masks' results, and the doubtful labels if ``all`` is among them.

    Unless `is_exact`, a key that decides a figure may yet stand for several scores.
    """
    scale, request = sweep.scale, analysis.request
    subjects = sweep.masks.samples.subjects if sweep.masks.samples else None
    counting: Collectors = {(mask, "coarse"): CoarseBins() for mask in masks}
    if searched:
        counting |= {(mask, "best"): BestScores(len(searched.query)) for mask in masks}
    if subjects and request.suspects and ALL in masks and is_exact:
        counting[ALL, "nearest"] = Nearest(len(subjects.query))
    found = sweep.run("count", counting)

    coarse = {mask: Counts(*found[mask, "coarse"]) for mask in masks}
    bins = {mask: FineBins.refining(coarse[mask]) for mask in masks}
    finer_bins = {
        mask: FineBins.refining(coarse[mask], BINS_FOR_COSTS)
        for mask in masks
        if request.wants_costs and is_exact
    }
    refining: Collectors = {(mask, "finer"): each for mask, each in finer_bins.items()}
    cells = sizes = None
    if subjects and (ALL, "nearest") in found:
        symmetric = getattr(sweep.tiles, "symmetric", False)
        cells = refining[ALL, "cells"] = Cells.around(
            found[ALL, "nearest"], subjects, scale, symmetric
        )
    if subjects and request.gallery_sizes and is_exact:
        sizes = GallerySizes.of(subjects, request.seed)
        refining |= {(mask, "sizes"): sizes for mask in masks}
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
        counts = {name: tally for (of, name), tally in tallied.items() if of == mask}
        detailed = None
        if mask in finer_bins:
            detailed = finer_bins[mask].curve(Counts(*found[mask, "finer"]), coarse[mask], scale)
        results[mask] = analysis.result(curves[mask], counts, worst[mask], detailed, searches)
        if sizes:
            results[mask].details["gallery_sizes"] = sizes.describe(found[mask, "sizes"])
    if cells is None or analysis.query is None or analysis.target is None:
        return results, {}
    assert subjects is not None
    evidence = cells.evidence(found[ALL, "cells"], scale)
    return results, suspects(evidence, curves[ALL], subjects, analysis.query, analysis.target)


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
