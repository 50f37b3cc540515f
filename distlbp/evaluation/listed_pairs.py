"""Evaluate a list of scored pairs that fits in memory."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pandas import DataFrame

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError, check_type
from distlbp.evaluation.analysis import Analysis, Evaluation
from distlbp.evaluation.collectors import Block, Scale
from distlbp.evaluation.counts import MaskCounts, Plan
from distlbp.evaluation.curve import Curve, just_above
from distlbp.evaluation.distinct_pairs import count_distinct_listed
from distlbp.evaluation.labels import sample_codes
from distlbp.evaluation.masks import ALL, check_mask_names
from distlbp.evaluation.request import Request
from distlbp.evaluation.scales import rank_scores
from distlbp.evaluation.suspects import find_listed_suspects
from distlbp.evaluation.worst import worst_pairs
from distlbp.kernels.buffers import frozen
from distlbp.kernels.counting import IMPOSTOR, NAN_KEY
from distlbp.results import SuspectLists

#: More float32 scores than this are counted in bins, as those of a matrix are.
_MOST_SORTED_FLOAT32 = 1 << 18
#: So are more float64 scores than this, by rank: a bin for each would take 100 bytes.
_MOST_SORTED_FLOAT64 = 1 << 22


def evaluate_pairs(
    scores: ArrayLike,
    genuine: ArrayLike,
    masks: Mapping[str, ArrayLike] = MappingProxyType({}),
    request: Request | None = None,
    *,
    query: DataFrame | None = None,
    target: DataFrame | None = None,
    rows: tuple[Array, Array] | None = None,
    pairs: Array | None = None,
    index_by_pair: bool = False,
    **asked: Any,
) -> Evaluation:
    """The metrics of `evaluate_matrix` for the listed pairs.

    Parameters
    ----------
    scores
        (pairs,) similarities. float32 stays float32; anything else is read as float64.
    genuine
        bool (pairs,).
    masks
        By name, bool (pairs,): the pairs to keep. The mask ``all`` is added.
    query, target
        One row per pair, with ``subject``, ``path`` and metadata. Intervals, groups and the names
        of the worst errors come from them. Every pair counts, even one of two copies.
    rows
        Each pair's row in `query` and its row in `target`, which then list each sample once.
    pairs
        Integers (pairs,), equal where the same two samples are compared again. By default the
        tables say so.
    index_by_pair
        The `index` of a worst error's samples is the position of their pair, and not their row.
    """
    scores, genuine = _checked_scores(scores, genuine)
    check_mask_names(masks)
    for side, table in (("query", query), ("target", target)):
        check_type(side, table, DataFrame | None, "a DataFrame")
        if rows is None and table is not None and len(table) != len(scores):
            raise DistlbpError(f"There are {len(scores):,} scores, but {len(table):,} samples.")
    if rows is None:
        positions = np.arange(len(scores))
        rows = (positions, positions)
    kept_by_mask: dict[str, Array | slice] = {ALL: slice(None)}
    for name, flags in masks.items():
        kept_by_mask[name] = _checked_flags(flags, f"The mask '{name}'", len(scores))
    request = Request.of(request, asked)
    if request.gallery_sizes:
        raise DistlbpError("`gallery_sizes` needs a matrix of scores, and not a list of pairs.")
    query_count = len(scores) if query is None else len(query)
    target_count = len(scores) if target is None else len(target)
    analysis = Analysis.of(request, query, target, (query_count, target_count))
    codes = None
    if pairs is None and query is not None and target is not None:
        codes = sample_codes(query, target) if "path" in query and "path" in target else None

    results = {}
    for name, kept in kept_by_mask.items():
        kept_scores = scores[kept]
        kept_genuine = genuine[kept]
        kept_rows = (rows[0][kept], rows[1][kept])
        distinct = None
        if pairs is not None:
            distinct = len(sorted_distinct(pairs[kept][~kept_genuine]))
        elif codes:
            distinct = count_distinct_listed(*codes, kept_rows, kept_genuine)
        curve = replace(_count_curve(kept_scores, kept_genuine), distinct=distinct)
        pair_columns = (kept_scores, kept_genuine, *kept_rows)
        counts: dict[str, Any] = {}
        if curve.points:
            tallies = analysis.fixed_tallies() | analysis.group_tallies(curve)
            counts = {key: tally.count_pairs(*pair_columns) for key, tally in tallies.items()}
            if analysis.resampling:
                by_side = analysis.resampling.tally(curve).count_pairs(*pair_columns)
                counts["subjects"] = by_side.sum(axis=0)
        worst = worst_pairs(kept_scores, kept_genuine, kept_rows, kept if index_by_pair else None)
        results[name] = analysis.result(name, curve, counts, worst)

    suspects = SuspectLists()
    if request.suspects and query is not None and target is not None:
        suspects = find_listed_suspects(scores, genuine, rows, results[ALL].curve, query, target)
    return analysis.evaluation(results, suspects)


def _count_curve(scores: Array, genuine: Array) -> Curve:
    is_float32 = scores.dtype == np.float32
    if len(scores) <= (_MOST_SORTED_FLOAT32 if is_float32 else _MOST_SORTED_FLOAT64):
        return Curve.of_scores(scores, genuine)
    scale = Scale()
    if not is_float32:
        scores, scale = rank_scores(scores)
    bits = frozen(scores.view(np.int32)[None], np.int32)
    labels = genuine[None] + np.uint8(IMPOSTOR)  # GENUINE follows IMPOSTOR.
    block = Block(ALL, slice(0, 1), slice(0, len(scores)), bits, labels, mirrored=False)

    def count(plan: Plan) -> MaskCounts:
        results = {name: each.collect(block) for name, each in plan.collectors().items()}
        return MaskCounts(plan, results, scale)

    # The first plan lists no impostors. It only shows what the second must collect.
    counts = count(Plan(lowest_impostor=NAN_KEY))
    plan = counts.better_plan()
    return (count(plan) if plan else counts).curve()


def best_threshold(scores: ArrayLike, genuine: ArrayLike) -> float:
    """The threshold at which ``scores >= threshold`` is most often right; the lowest of equals.

    It lies midway between the scores on its two sides, which suits unseen pairs best, and it is
    a value of the scores' own precision.
    """
    curve = Curve.of_scores(*_checked_scores(scores, genuine))
    values = curve.lowest
    if not len(values):
        raise DistlbpError("A threshold cannot be chosen from no scores.")
    errors = curve.false_accepts + curve.false_rejects
    if values[-1] == np.inf:  # No threshold rejects it.
        errors = errors[:-1]
    index = int(np.argmin(errors))
    if index == 0:
        return float(values[0])
    if index == len(values):
        return just_above(values[-1])
    below, above = values[index - 1 : index + 1]
    middle = below / 2 + above / 2 if np.isfinite(below) else above
    return float(middle if middle > below else above)


def _checked_scores(scores: ArrayLike, genuine: ArrayLike) -> tuple[Array, Array]:
    try:
        values = np.asarray(scores)
        if values.dtype != np.float32:
            values = values.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise DistlbpError(f"Pairs need one number each for a score: {error}") from error
    if values.ndim != 1:
        raise DistlbpError(f"Pairs need one score each, but the scores have shape {values.shape}.")
    missing = np.flatnonzero(np.isnan(values))
    if len(missing):
        raise DistlbpError(
            f"The score of pair {missing[0]:,} (counted from 0) is NaN; {len(missing):,} in all. "
            "Compute those scores again, or leave the pairs out."
        )
    return values, _checked_flags(genuine, "The list of genuine pairs", len(values))


def _checked_flags(flags: ArrayLike, what: str, count: int) -> Array:
    values = np.asarray(flags)
    if values.shape != (count,) or not (values.dtype == bool or np.isin(values, (0, 1)).all()):
        raise DistlbpError(
            f"{what} needs true or false for each of {count:,} scores; "
            f"got {values.dtype} values of shape {values.shape}."
        )
    return values.astype(bool, copy=False)
