"""Scores of any kind, made ready to evaluate: stores, labelled arrays, BEE and bob files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
    Request,
    ScoreMatrix,
    evaluate_matrix,
    evaluate_pairs,
)
from distlbp.evaluation.labels import PairCodes as Pairs
from distlbp.evaluation.labels import Subjects
from distlbp.evaluation.request import Failures
from distlbp.evaluation.tiles import Tiles
from distlbp.fingerprints import text_digests
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.rules import Rule
from distlbp.formats.score_files import BareScores, ScoreList, read_scores
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike
from distlbp.stages.match import SEEN
from distlbp.stages.templates import Templates
from distlbp.stages.tiles import named_samples, stored_matrix
from distlbp.stores.samples import Stored, open_store
from distlbp.stores.store import Store, open_dataset, stored_kind
from distlbp.stores.tables import from_coordinates

_BEE_STARTS = (b"S2", b"D2", b"M2")
_CORNER = slice(0, 64)


@dataclass(frozen=True, eq=False)
class PairScores:
    """Listed pairs, with each one's row in both tables. Without `genuine`, subjects decide."""

    scores: Array
    query: pd.DataFrame
    target: pd.DataFrame
    rows: tuple[Array, Array]
    genuine: Array | None = None


def evaluate_listed(listed: PairScores, masks: Mapping[str, str], request: Request) -> Evaluation:
    """Evaluate pairs under masks that are rules."""
    query, target, rows, genuine = listed.query, listed.target, listed.rows, listed.genuine
    if genuine is None:
        subjects = Subjects.of(query, target)
        genuine = subjects.query[rows[0]] == subjects.target[rows[1]]
    kept = {name: Rule.parse(rule).bind(query, target).pairs(*rows) for name, rule in masks.items()}
    return evaluate_pairs(
        listed.scores, genuine, kept, request, query=query, target=target, rows=rows
    )


def check_unseen(matrix: ScoreMatrix | PairScores, scores: "Stored | xr.DataArray") -> None:
    """Refuse scores of people or pictures that the model was trained on: they are too good."""
    for column, named, kind in (
        ("seen_subject", "subject", "subjects"),
        ("seen_image", "path", "images"),
    ):
        tables = [t for t in (matrix.query, matrix.target) if t is not None and column in t]
        if seen := sorted({name for t in tables for name in t.loc[t[column].astype(bool), named]}):
            raise DistlbpError(
                f"The model was trained on {len(seen):,} of these {kind} ({some_of(seen)}), so the "
                "figures would be too good. Encode the test faces alone (see `where`), "
                "or pass `allow_overlap`."
            )
    names = scores.coords if isinstance(scores, xr.Dataset | xr.DataArray) else ()
    if any(f"any_{name}" in names and name not in names for name in SEEN):
        raise DistlbpError(
            "Some of these scores come from a model that was trained on their subjects or images, "
            "so the figures would be too good. Use test faces alone, or pass `allow_overlap`."
        )


def open_scores(
    scores: "Stored | xr.DataArray",
    query_list: PathLike | None,
    target_list: PathLike | None,
    **layout: Any,
) -> ScoreMatrix | ScoreList | BareScores | PairScores:
    """`layout` holds the options of `read_scores`."""
    is_file = is_matrix = False
    scores = scores.location if isinstance(scores, Store) else scores
    if not isinstance(scores, xr.Dataset | xr.DataArray):
        location = Location.of(scores)
        if is_file := location.exists() and not location.is_folder():
            with location.open() as stream:
                is_matrix = stream.readline(8).strip() in _BEE_STARTS
    if (given := [name for name in layout if layout[name]]) and (is_matrix or not is_file):
        if not isinstance(scores, xr.Dataset | xr.DataArray) and not location.exists():
            raise DistlbpError(f"There is no file {location}.")
        raise DistlbpError(f"`{given[0]}` goes with a table of scores, not a matrix or a store.")
    if is_matrix:
        return _bee_matrix(BeeMatrix.open(location), query_list, target_list)
    if query_list or target_list:
        raise DistlbpError("Signature sets go with a BEE matrix; other scores name their samples.")
    if isinstance(scores, xr.DataArray):
        return _labelled(scores)
    if not (isinstance(scores, xr.Dataset) or is_file) and stored_kind(location) == "pair scores":
        scores = open_dataset(location)
    if isinstance(scores, xr.Dataset) and {"query", "target", "pair"} <= set(scores.dims):
        query, target = (from_coordinates(scores, s, f"{s}_") for s in ("query", "target"))
        rows = scores["query_row"].to_numpy(), scores["target_row"].to_numpy()
        genuine = scores["genuine"].to_numpy() if "genuine" in scores else None
        return PairScores(scores["score"].to_numpy(), query, target, rows, genuine)
    if isinstance(scores, xr.Dataset) and not _is_whole_store(scores):
        labelled = scores.set_coords(
            [n for n in scores if str(n).startswith(("query_", "target_"))]
        )
        names = ["score"] if "score" in labelled else list(labelled)
        if len(names) != 1:
            raise DistlbpError(f"Pick the variable that holds the scores: {some_of(names)}.")
        return _labelled(labelled[names[0]])
    return read_scores(location, **layout) if is_file else stored_matrix(scores)


def _is_whole_store(scores: xr.Dataset) -> bool:
    is_lazy = "score" in scores and scores["score"].chunks is not None
    name = scores["score"].data.name if is_lazy else ""
    is_ours = name.startswith("read-") and "source" in scores.encoding
    return is_ours and name == open_store(scores, "scores").dask_name


def _labelled(scores: xr.DataArray) -> ScoreMatrix | PairScores:
    """The dimensions are those of the subjects, whatever their names and order."""
    sides = ["query", "target"]
    if not any(f"{side}_subject" in scores.coords for side in sides) and scores.ndim == 2:
        sides = sides if set(sides) == set(scores.dims) else list(map(str, scores.dims))
    subjects = [scores.coords.get(f"{side}_subject") for side in sides]
    dims = [str(each.dims[0]) for each in subjects if each is not None and each.ndim == 1]
    if len(dims) != 2 or set(dims) != set(scores.dims) or scores.dtype.kind not in "fiub":
        raise DistlbpError(
            "Scores are numbers (query, target) with the coordinates query_subject and "
            f"target_subject; got {scores.dtype} {scores.dims} with {some_of(scores.coords, 30)}. "
            "Select samples with a list. Arithmetic drops the coordinates on which two arrays "
            "disagree, so give both the same samples in the same order."
        )
    query, target = map(_table, [scores] * 2, dims, sides, reversed(sides))
    if scores.ndim == 1:
        return PairScores(scores.to_numpy(), query, target, (np.arange(len(scores)),) * 2)
    if scores.chunks is None and "preferred_chunks" in scores.encoding:  # It is still on disk.
        scores = scores.chunk(scores.encoding["preferred_chunks"])
    scores = scores.transpose(*dims)
    shared = query.columns.intersection(target.columns)
    is_one_set = query[shared].equals(target[shared])
    if is_one_set and not {"path", "digest"} & set(shared) and query["subject"].is_unique:
        # One probe and one gallery image of each subject have the same labels too.
        corner = scores[_CORNER, _CORNER].to_numpy()
        is_one_set = np.array_equal(corner, corner.T, equal_nan=True)
    if is_one_set and ("path" in query) != ("path" in target):
        query, target = (
            t.assign(path=query.get("path", target.get("path"))) for t in (query, target)
        )
    tiles = Tiles(scores.data) if scores.chunks else ArrayTiles(scores.to_numpy())
    return ScoreMatrix(tiles, *named_samples(query, target, is_one_set), not is_one_set)


def _table(scores: xr.DataArray, dimension: str, side: str, other_side: str) -> pd.DataFrame:
    others = [name for name in scores.coords if str(name).startswith(f"{other_side}_")]
    table = from_coordinates(scores.coords.to_dataset().drop_vars(others), dimension, f"{side}_")
    return table if "sample" in table else table.rename(columns={dimension: "sample"})


def _bee_matrix(
    matrix: BeeMatrix, query_list: PathLike | None, target_list: PathLike | None
) -> ScoreMatrix:
    tiles = BeeTiles(matrix)
    if not query_list and not target_list:
        return ScoreMatrix(tiles, None, None, pairs=_pairs_if_against_itself(matrix))
    if not query_list or not target_list:
        raise DistlbpError("Give both `query_list` and `target_list`, even if they are the same.")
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


def without_failures(listed: ScoreList) -> tuple[ScoreList, dict[str, int], Failures | None]:
    """Leave out the probes and the models that have no score but NaN, and count them."""
    scored = ~np.isnan(listed.scores)
    if scored.all():  # Millions of lines are then not copied.
        return listed, {"failures_to_acquire": 0, "failures_to_enrol": 0}, None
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
    rates = Failures(float(np.mean(~models[tried])), float(np.mean(~probes)))
    return rest, failures, rates if rates.has_any else None


def evaluate_bare(bare: BareScores, masks: Mapping[str, str], request: Request) -> Evaluation:
    if masks:
        raise DistlbpError("These scores name no samples, so no mask can choose among them.")
    return evaluate_pairs(bare.scores, bare.genuine, request=request)


def _by_line(found: Evaluation, listed: ScoreList) -> Evaluation:
    """In a list, the `index` of a worst error is the position of its pair."""
    worst = [
        e
        for m in found.masks.values()
        for side in (m.details["worst"] or {}).values()
        for e in side
    ]
    is_named = np.zeros(len(listed.query), bool)
    is_named[[error["query"]["index"] for error in worst]] = True
    lines = np.flatnonzero(is_named[listed.query_rows])
    rows, columns = listed.query_rows[lines], listed.target_rows[lines]
    for query, target in ((error["query"], error["target"]) for error in worst):
        (line,) = lines[(rows == query["index"]) & (columns == target["index"])]
        query["index"] = target["index"] = int(line)
    return found


def evaluate_file(listed: ScoreList, masks: Mapping[str, str], request: Request) -> Evaluation:
    """Every probe against every model is a matrix, which gives ranks too."""
    shape = len(listed.query), len(listed.target)
    if not listed.identifies_probes or len(listed.scores) != shape[0] * shape[1]:
        query, target, rows = listed.query, listed.target, (listed.query_rows, listed.target_rows)
        kept = {n: Rule.parse(rule).bind(query, target).pairs(*rows) for n, rule in masks.items()}
        named: dict[str, Any] = {"query": query, "target": target, "rows": rows}
        return _by_line(
            evaluate_pairs(
                listed.scores, listed.genuine, kept, request, pairs=listed.pairs, **named
            ),
            listed,
        )
    scores, pairs = listed.as_matrices()
    # A probe and a model may share a label without being one image.
    query = listed.query.assign(digest=[f"q{row}" for row in range(shape[0])])
    target = listed.target.assign(digest=[f"t{row}" for row in range(shape[1])])
    matrix = ScoreMatrix(ArrayTiles(scores), query, target, True, Pairs.of_cells(pairs))
    return evaluate_matrix(matrix, masks, request)
