"""Evaluate a list of scored pairs that fits in memory."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pandas import DataFrame, concat, factorize

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError
from distlbp.evaluation.analysis import Analysis, Evaluation
from distlbp.evaluation.binning import BINS_FOR_COSTS, CoarseBins, FineBins
from distlbp.evaluation.collectors import Block
from distlbp.evaluation.curve import Curve, just_above
from distlbp.evaluation.masks import ALL, refuse_reserved_name
from distlbp.evaluation.neighbours import listed_evidence
from distlbp.evaluation.request import Request
from distlbp.evaluation.samples import Subjects, distinct_impostors, sample_codes
from distlbp.evaluation.scales import Scale, ranked
from distlbp.evaluation.suspects import least_alike, suspects
from distlbp.evaluation.worst import worst_pairs
from distlbp.kernels.buffers import frozen
from distlbp.kernels.counting import IMPOSTOR

#: More float32 scores than this are counted in two passes, as those of a matrix are.
_MOST_SORTED = 1 << 18
#: So are more float64 scores than this, by rank: a bin for each would take 100 bytes.
_MOST_SORTED_WIDE = 1 << 22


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
    """
    scores, genuine = _checked(scores, genuine)
    refuse_reserved_name(masks)
    if rows is None:
        rows = (np.arange(len(scores)),) * 2
        for table in (query, target):
            if table is not None and len(table) != len(scores):
                raise DistlbpError(f"There are {len(scores):,} scores, but {len(table):,} samples.")
    kept_by_mask: dict[str, Array | slice] = {ALL: slice(None)}
    for name, flags in masks.items():
        kept_by_mask[name] = _flags(flags, f"The mask '{name}'", len(scores))
    request, codes = replace(request or Request(), **asked), None
    if request.gallery_sizes:
        raise DistlbpError("`gallery_sizes` needs a matrix of scores, and not a list of pairs.")
    shape = [len(scores) if table is None else len(table) for table in (query, target)]
    analysis = Analysis.of(request, query, target, (shape[0], shape[1]))
    if pairs is None and query is not None and target is not None:
        codes = sample_codes(query, target) if "path" in query and "path" in target else None
    results = {}
    for name, kept in kept_by_mask.items():
        values, same, *sides = (each[kept] for each in (scores, genuine, *rows))
        distinct = None if pairs is None else _distinct(pairs[kept], same)
        if codes:
            distinct = distinct_impostors(*codes, sides, same)
        curve = replace(_curve(values, same), distinct=distinct)
        tallies = analysis.tallies(curve).items()
        counts = {key: tally.of_pairs(values, same, *sides) for key, tally in tallies}
        finer = _curve(values, same, BINS_FOR_COSTS) if request.wants_costs else None
        results[name] = analysis.result(curve, counts, worst_pairs(values, same, sides), finer)
    doubts = {}
    if request.suspects and query is not None and target is not None:
        doubts = _suspects(scores, genuine, rows, results[ALL].curve, query, target)
    return analysis.evaluation(results, doubts)


def _suspects(
    scores: Array,
    genuine: Array,
    rows: tuple[Array, Array],
    curve: Curve,
    query: DataFrame,
    target: DataFrame,
) -> dict[str, Any]:
    if not all({"path", "subject"} <= set(table) for table in (query, target)) or not curve.points:
        return {}
    both = concat([table[["path", "subject"]] for table in (query, target)]).astype(str)
    if both.isna().to_numpy().any() or (both["subject"] == "").any():
        return {}
    subjects, paths = Subjects.of(query, target), factorize(both["path"])[0]
    codes = np.split(paths * subjects.count + np.r_[subjects.query, subjects.target], [len(query)])
    evidence = listed_evidence(scores, genuine, rows, codes, subjects, least_alike(curve))
    return suspects(evidence, curve, subjects, query, target)


def _distinct(pairs: Array, genuine: Array) -> int:
    return len(sorted_distinct(pairs[~genuine]))


def _curve(scores: Array, genuine: Array, *along_curve: int) -> Curve:
    is_wide = scores.dtype != np.float32
    if len(scores) <= (_MOST_SORTED_WIDE if is_wide else _MOST_SORTED):
        return Curve.of_scores(scores, genuine)
    scores, scale = ranked(scores) if is_wide else (scores, Scale())
    bits, labels = frozen(scores.view(np.int32)[None], np.int32), genuine[None] + np.uint8(IMPOSTOR)
    block = Block(ALL, slice(0, 1), slice(0, len(scores)), bits, labels, mirrored=False)
    coarse = CoarseBins().of_block(block)
    bins = FineBins.refining(coarse, *along_curve)
    return bins.curve(bins.of_block(block), coarse, scale)


def best_threshold(scores: ArrayLike, genuine: ArrayLike) -> float:
    """The threshold at which ``scores >= threshold`` is most often right; the lowest of equals.

    It lies midway between the scores on its two sides, which suits unseen pairs best, and it is
    a value of the scores' own precision.
    """
    curve = Curve.of_scores(*_checked(scores, genuine))
    values = curve.lowest
    if not len(values):
        raise DistlbpError("A threshold cannot be chosen from no scores.")
    errors = curve.false_accepts + curve.false_rejects
    index = int(np.argmin(errors[:-1] if values[-1] == np.inf else errors))
    if index == 0:
        return float(values[0])
    if index == len(values):
        return just_above(values[-1])
    below, above = values[index - 1], values[index]
    middle = below / 2 + above / 2 if np.isfinite(below) else above
    return float(middle if middle > below else above)


def _checked(scores: ArrayLike, genuine: ArrayLike) -> tuple[Array, Array]:
    values = np.asarray(scores)
    values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
    if values.ndim != 1:
        raise DistlbpError(f"Pairs need one score each, but the scores have shape {values.shape}.")
    if len(missing := np.flatnonzero(np.isnan(values))):
        raise DistlbpError(
            f"The score of pair {missing[0]:,} (counted from 0) is NaN; {len(missing):,} in all. "
            "Compute those scores again, or leave the pairs out."
        )
    return values, _flags(genuine, "The list of genuine pairs", len(values))


def _flags(flags: ArrayLike, what: str, count: int) -> Array:
    values = np.asarray(flags)
    if values.shape != (count,) or not (values.dtype == bool or np.isin(values, (0, 1)).all()):
        raise DistlbpError(
            f"{what} needs true or false for each of {count:,} scores; "
            f"got {values.dtype} values of shape {values.shape}."
        )
    return values.astype(bool, copy=False)
