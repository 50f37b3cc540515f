"""Evaluate: exact error rates of a scores store, a BEE matrix or a bob score file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import (
    ArrayTiles,
    BeeTiles,
    Evaluation,
    ScoreMatrix,
    evaluate_matrix,
    evaluate_pairs,
)
from distlbp.evaluation.distinct import Pairs
from distlbp.evaluation.summary import Results
from distlbp.fingerprints import text_digests
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.rules import Rule
from distlbp.formats.score_files import ScoreList, read_scores
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike
from distlbp.stages.templates import Templates
from distlbp.stages.tiles import stored_matrix
from distlbp.stores.samples import Stored

_BEE_STARTS = (b"S2", b"D2", b"M2")
_PAIRS_PER_BLOCK = 256
_CORNER = slice(0, 64)


def evaluate(
    scores: Stored,
    masks: Mapping[str, str] | None = None,
    *,
    by: Sequence[str] = (),
    intervals: bool = False,
    allow_overlap: bool = False,
    query_list: PathLike | None = None,
    target_list: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Count errors under each mask, without ever holding the matrix.

    Parameters
    ----------
    scores : a scores store, a BEE matrix or a bob score file
    masks : by name, a rule or the path of a BEE mask file. The mask ``all`` is added.
    by : metadata columns for whose groups errors are counted
    intervals, seed : add confidence intervals, from resampling subjects
    allow_overlap : accept subjects and images that the model was trained on
    query_list, target_list : a BEE matrix's signature sets, which give it subjects

    Returns
    -------
    One method's object of ``results.json``. That of a score file also has ``failures_to_acquire``
    and ``failures_to_enrol``: the probes and the models that have only ``nan`` for scores.
    """
    options: dict[str, Any] = {"by": by, "intervals": intervals, "seed": seed}
    opened = _open_scores(scores, query_list, target_list)
    if isinstance(opened, ScoreList):
        scored, failures = _without_failures(opened)
        return Results(_evaluate_file(scored, masks or {}, **options).to_json() | failures)
    if not allow_overlap:
        check_unseen(opened)
    return Results(evaluate_matrix(opened, masks or {}, **options).to_json())


def evaluate_listed(
    scores: Array,
    query: pd.DataFrame,
    target: pd.DataFrame,
    masks: Mapping[str, str],
    **options: Any,
) -> Evaluation:
    """Evaluate pairs, each with a row in both tables, under masks that are rules."""
    genuine = query["subject"].to_numpy() == target["subject"].to_numpy()
    kept = {name: select_pairs(rule, query, target) for name, rule in masks.items()}
    return evaluate_pairs(scores, genuine, kept, query=query, target=target, **options)


def select_pairs(rule: str, query: pd.DataFrame, target: pd.DataFrame) -> Array:
    bound = Rule.parse(rule).bind(query, target)
    blocks = [
        slice(start, min(start + _PAIRS_PER_BLOCK, len(query)))
        for start in range(0, len(query), _PAIRS_PER_BLOCK)
    ]
    return np.concatenate([bound.tile(block, block).diagonal().copy() for block in blocks])


def check_unseen(matrix: ScoreMatrix) -> None:
    """Refuse scores of people or pictures that the model was trained on: they are too good."""
    for column, named, kind in (
        ("seen_subject", "subject", "subjects"),
        ("seen_image", "path", "images"),
    ):
        tables = [t for t in (matrix.query, matrix.target) if t is not None and column in t]
        if seen := sorted({name for table in tables for name in table.loc[table[column], named]}):
            raise DistlbpError(
                f"The model was trained on {len(seen):,} of these {kind} ({some_of(seen)}), so the "
                'figures would be too good. Encode the test faces alone (--where "split == '
                "'test'\"), or pass --allow-overlap."
            )


def _open_scores(
    scores: Stored, query_list: PathLike | None, target_list: PathLike | None
) -> ScoreMatrix | ScoreList:
    is_file = False
    if not isinstance(scores, xr.Dataset):
        location = Location.of(scores)
        if is_file := location.exists() and not location.is_folder():
            with location.open() as stream:
                if stream.readline(8).strip() in _BEE_STARTS:
                    return _bee_matrix(BeeMatrix.open(location), query_list, target_list)
    if query_list or target_list:
        raise DistlbpError("Signature sets go with a BEE matrix; other scores name their samples.")
    return read_scores(location) if is_file else stored_matrix(scores)


def _bee_matrix(
    matrix: BeeMatrix, query_list: PathLike | None, target_list: PathLike | None
) -> ScoreMatrix:
    tiles = BeeTiles(matrix)
    if not query_list and not target_list:
        return ScoreMatrix(tiles, None, None, pairs=_pairs_if_against_itself(matrix))
    if not query_list or not target_list:
        raise DistlbpError("Give both --query-list and --target-list, even if they are the same.")
    query, target = map(_signatures, (query_list, target_list), matrix.shape)
    return ScoreMatrix(tiles, query, target, identification=not query.equals(target))


def _pairs_if_against_itself(matrix: BeeMatrix) -> Pairs | None:
    """Some tools name no real lists in the header, but then the symmetry shows."""
    if matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        return None
    corner, samples = matrix.read(_CORNER, _CORNER), np.arange(matrix.shape[0])
    if matrix.query_list == matrix.target_list or np.array_equal(corner, corner.T, equal_nan=True):
        return Pairs.of_samples(samples, samples)
    return None


def _signatures(path: PathLike, length: int) -> pd.DataFrame:
    """NIST's matrices have a row for each signature, and OpenBR's one for each image."""
    images = read_signature_set(path)
    images["digest"] = text_digests(images["path"])
    return images if len(images) == length else Templates.of(images).sample_table(images)


def _without_failures(listed: ScoreList) -> tuple[ScoreList, dict[str, int]]:
    """Leave out the probes and the models that have no score but NaN, and count them."""
    scored = ~np.isnan(listed.scores)
    probes = np.bincount(listed.query_rows, scored) > 0
    models = np.bincount(listed.target_rows, scored) > 0
    kept = probes[listed.query_rows] & models[listed.target_rows]
    if not kept.any():
        raise DistlbpError("Every score in the file is nan, so there is nothing to evaluate.")
    if len(stray := np.flatnonzero(kept & ~scored)):
        probe = listed.query["path"][listed.query_rows[stray[0]]]
        model = listed.target["path"][listed.target_rows[stray[0]]]
        raise DistlbpError(
            f"The score of the probe {probe!r} and the model {model!r} is NaN, though both have "
            f"other scores; {len(stray):,} in all. Compute those again, or remove their lines."
        )
    # A model that met only failed probes has not failed itself.
    tried = np.bincount(listed.target_rows, probes[listed.query_rows]) > 0
    failures = {
        "failures_to_acquire": int(np.sum(~probes)),
        "failures_to_enrol": int(np.sum(tried & ~models)),
    }
    rest = replace(
        listed,
        query=listed.query[probes].reset_index(drop=True),
        target=listed.target[models].reset_index(drop=True),
        query_rows=(np.cumsum(probes, dtype=np.int32) - 1)[listed.query_rows[kept]],
        target_rows=(np.cumsum(models, dtype=np.int32) - 1)[listed.target_rows[kept]],
        scores=listed.scores[kept],
        genuine=listed.genuine[kept],
        pairs=listed.pairs[kept],
    )
    return rest, failures


def _evaluate_file(listed: ScoreList, masks: Mapping[str, str], **options: Any) -> Evaluation:
    """Every probe against every model is a matrix, which gives ranks too."""
    shape = len(listed.query), len(listed.target)
    if not listed.identifies_probes or len(listed.scores) != shape[0] * shape[1]:
        query = listed.query.take(listed.query_rows).reset_index(drop=True)
        target = listed.target.take(listed.target_rows).reset_index(drop=True)
        kept = {name: select_pairs(rule, query, target) for name, rule in masks.items()}
        options |= {"query": query, "target": target, "pairs": listed.pairs}
        return evaluate_pairs(listed.scores, listed.genuine, kept, **options)
    scores, pairs = np.empty(shape), np.empty(shape, np.int32)
    cells = listed.query_rows, listed.target_rows
    scores[cells], pairs[cells] = listed.scores, listed.pairs
    # A probe and a model may share a label without being one image.
    query = listed.query.assign(digest=[f"q{row}" for row in range(shape[0])])
    target = listed.target.assign(digest=[f"t{row}" for row in range(shape[1])])
    matrix = ScoreMatrix(ArrayTiles(scores), query, target, True, Pairs.of_cells(pairs))
    return evaluate_matrix(matrix, masks, **options)
