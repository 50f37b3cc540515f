"""Scores of any kind, made ready to evaluate: stores, labelled arrays, BEE files and tables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_type, some_of
from distlbp.evaluation import (
    ArrayTiles,
    BeeTiles,
    Checkpoints,
    Evaluation,
    Failures,
    Request,
    ScoreMatrix,
    Tiles,
    evaluate_matrix,
    evaluate_pairs,
)
from distlbp.evaluation.distinct_pairs import PairCodes
from distlbp.evaluation.labels import Subjects
from distlbp.evaluation.masks import ALL
from distlbp.evaluation.shared_samples import find_shared_samples
from distlbp.evaluation.tiles import CELLS_PER_TILE
from distlbp.fingerprints import text_digests
from distlbp.formats.bee import BeeMatrix
from distlbp.formats.rules import Rule
from distlbp.formats.score_files import ScoredPairs, read_scores
from distlbp.formats.signature_sets import read_signature_set
from distlbp.locations import Location, PathLike
from distlbp.results import Findings
from distlbp.stages.identity import AMBIGUOUS, with_given_names
from distlbp.stages.match import PAIR_FAILURES, SEEN, SIDES
from distlbp.stages.templates import Templates
from distlbp.stores.coordinates import from_coordinates
from distlbp.stores.read import Store, stored_kind
from distlbp.stores.rows import recorded_origin
from distlbp.stores.samples import as_dataset, failed_samples, stored_at
from distlbp.stores.scratch import Scratch

#: A file or a store of scores, the result of `similarity` or `match`, or a user's labelled array.
ScoresLike: TypeAlias = PathLike | xr.Dataset | xr.DataArray


_BEE_STARTS = (b"S2", b"D2", b"M2")
_CORNER = slice(0, 64)
_NO_SUBJECTS = (
    "These scores name no subjects, so each pair stands for one in the groups' `subjects`."
)


@dataclass(frozen=True, eq=False)
class OpenedScores:
    """Scores of any kind, with what else is known about them.

    Attributes
    ----------
    label
        What the results call them.
    location
        Their file or store, if they are just what it holds.
    model
        The identity of the model that gave them, if it is known.
    fingerprint
        Of their values, if it is known without reading them.
    failures, findings
        The samples that gave no score; and their numbers and any notes, for the results.
    has_hidden_overlap
        Some are of a model that was trained on their samples, though the tables do not say which.
    """

    scores: ScoreMatrix | ScoredPairs
    label: str
    location: Location | None = None
    model: str | None = None
    fingerprint: str | None = None
    failures: Failures | None = None
    findings: Findings = field(default_factory=Findings)
    has_hidden_overlap: bool = False

    @property
    def tables(self) -> list[pd.DataFrame]:
        """The queries and the targets, where they are known."""
        return [table for table in (self.scores.query, self.scores.target) if table is not None]

    def check_unseen(self) -> None:
        """Refuse scores of people or pictures that the model was trained on: they are too good."""
        marks = [("seen_subject", "subject", "subjects"), ("seen_image", "path", "images")]
        for mark, column, kind in marks:
            seen: set[str] = set()
            for table in self.tables:
                if mark in table:
                    seen.update(table.loc[table[mark].astype(bool), column])
            if seen:
                raise DistlbpError(
                    f"The model was trained on {len(seen):,} of these {kind} "
                    f"({some_of(sorted(seen))}), so the figures would be too good. Encode the test "
                    "faces alone (see `where`), or pass `allow_overlap`."
                )
        if self.has_hidden_overlap:
            raise DistlbpError(
                "Some of these scores come from a model that was trained on their subjects or "
                "images, so the figures would be too good. Use test faces alone, or pass "
                "`allow_overlap`."
            )

    def evaluate(
        self, masks: Mapping[str, str], request: Request, scratch: Scratch | None = None
    ) -> Evaluation:
        """Count errors under each mask. The counts of a matrix are checkpointed in `scratch`."""
        scores = self.scores
        findings = self.findings
        request = replace(request, failures=self.failures)
        if isinstance(scores, ScoreMatrix):
            checkpoints = None
            if scratch is not None:
                key = self.fingerprint or scores.tiles.fingerprint("evaluate fingerprint")
                checkpoints = Checkpoints(scratch, key)
            evaluation = evaluate_matrix(scores, masks, request, checkpoints=checkpoints)
        else:
            evaluation = evaluate_listed(scores, masks, request)
            if request.by and not any("subject" in table for table in self.tables):
                findings = {**findings, "notes": [_NO_SUBJECTS]}
        return replace(evaluation, details={**evaluation.details, **findings})


def open_scores(
    scores: ScoresLike,
    query_list: PathLike | None = None,
    target_list: PathLike | None = None,
    with_metadata: bool = False,
    **layout: Any,
) -> OpenedScores:
    """Open whatever `evaluate` takes. `layout` and `with_metadata` are options of `read_scores`."""
    kinds = (str, os.PathLike, Location, xr.Dataset, xr.DataArray)
    expected = (
        "a path, or an xarray array with the coordinates query_subject and target_subject "
        "(for plain arrays, see distlbp.evaluation.evaluate_pairs)"
    )
    check_type("scores", scores, kinds, expected)
    table_options = [name for name, value in layout.items() if value]
    file = None
    if not isinstance(scores, xr.Dataset | xr.DataArray):
        location = Location.of(scores)
        if not location.exists() and table_options:
            raise DistlbpError(f"There is no file {location}.")
        if location.exists() and not location.is_folder():
            file = location
    is_bee = file is not None and _is_bee_file(file)
    if table_options and (is_bee or file is None):
        raise DistlbpError(
            f"`{table_options[0]}` goes with a table of scores, not a matrix or a store."
        )
    if (query_list or target_list) and not is_bee:
        raise DistlbpError("Signature sets go with a BEE matrix; other scores name their samples.")

    if file is not None and is_bee:
        matrix = _bee_matrix(BeeMatrix.open(file), query_list, target_list)
        return OpenedScores(matrix, file.name, file)
    if file is not None:
        return _open_score_file(file, read_scores(file, with_metadata=with_metadata, **layout))
    if isinstance(scores, xr.Dataset | xr.DataArray):
        return _open_labelled(scores)
    kind = "pair scores" if stored_kind(Location.of(scores)) == "pair scores" else "scores"
    return _open_labelled(Store.open(scores, kind).to_dataset())


def evaluate_listed(pairs: ScoredPairs, masks: Mapping[str, str], request: Request) -> Evaluation:
    """Evaluate pairs under masks that are rules. Presentation attacks are counted apart."""
    if pairs.is_attack is not None:
        attacks = pairs.select(pairs.is_attack)
        by_mask = {name: attacks.scores[kept] for name, kept in _apply(masks, attacks).items()}
        request = replace(request, attacks={ALL: attacks.scores, **by_mask})
        pairs = pairs.select(~pairs.is_attack)
    matrix = _as_matrix(pairs)
    if matrix is not None:
        return evaluate_matrix(matrix, masks, request)
    return evaluate_pairs(
        pairs.scores,
        pairs.genuine,
        _apply(masks, pairs),
        request,
        query=pairs.query,
        target=pairs.target,
        rows=pairs.rows,
        pairs=pairs.pairs,
        # The tables of a file are ours, so its user knows a pair only by its position.
        index_by_pair=pairs.pairs is not None,
    )


def _apply(masks: Mapping[str, str], pairs: ScoredPairs) -> dict[str, Array]:
    """Which pairs each rule keeps."""
    if not masks:
        return {}
    if pairs.query is None or pairs.target is None or pairs.rows is None:
        raise DistlbpError("These scores name no samples, so no mask can choose among them.")
    return {
        name: Rule.parse(rule).bind(pairs.query, pairs.target).pairs(*pairs.rows)
        for name, rule in masks.items()
    }


# Datasets and labelled arrays


def score_matrix(scores: xr.Dataset) -> ScoreMatrix:
    """The matrix of a Dataset that `match` gave, lazy or stored, with its values unchanged."""
    _refuse_ambiguous(scores)
    query, target = _sample_tables(scores)
    origin = recorded_origin(scores["score"])
    is_symmetric = origin is not None and origin.symmetric
    are_equal = query.equals(target)
    is_one_set = scores.attrs.get("one_set", is_symmetric or are_equal)
    tiles = Tiles(scores["score"].data, is_symmetric and are_equal)
    return ScoreMatrix(tiles, query, target, identification=not is_one_set)


def scored_pairs(scores: xr.Dataset) -> ScoredPairs:
    """The pairs of a Dataset that `match` gave for a list. Without labels, subjects decide."""
    _refuse_ambiguous(scores)
    query, target = _sample_tables(scores)
    rows = (scores["query_row"].to_numpy(), scores["target_row"].to_numpy())
    if "genuine" in scores:
        genuine = scores["genuine"].to_numpy()
    else:
        subjects = Subjects.of(query, target)
        genuine = subjects.query[rows[0]] == subjects.target[rows[1]]
    return ScoredPairs(scores["score"].to_numpy(), query, target, rows, genuine)


def _sample_tables(scores: xr.Dataset) -> list[pd.DataFrame]:
    return [from_coordinates(scores, side, f"{side}_") for side in SIDES]


def _refuse_ambiguous(scores: xr.Dataset | xr.DataArray) -> None:
    if AMBIGUOUS in scores.attrs:
        raise DistlbpError(scores.attrs[AMBIGUOUS])


def _open_labelled(scores: xr.Dataset | xr.DataArray) -> OpenedScores:
    _refuse_ambiguous(scores)
    label = scores.attrs.get("method", "scores")
    findings = Findings()
    location = None
    fingerprint = None
    found: ScoreMatrix | ScoredPairs
    if isinstance(scores, xr.Dataset) and {*SIDES, "pair"} <= set(scores.dims):
        found = scored_pairs(scores)
        location = stored_at(scores)
    else:
        array = scores if isinstance(scores, xr.DataArray) else _score_variable(scores)
        if isinstance(scores, xr.DataArray) and scores.name not in (None, "score"):
            label = str(scores.name)
        origin = recorded_origin(array)
        has_our_form = array.dims == SIDES and all(f"{side}_path" in array.coords for side in SIDES)
        if origin is not None and has_our_form:
            dataset = array.to_dataset(name="score").assign_attrs(scores.attrs)
            if isinstance(scores, xr.Dataset) and "score" in scores:
                as_dataset(scores, "scores")  # This refuses a store that has been recomputed.
            found = score_matrix(dataset)
            location = stored_at(scores)
            fingerprint = origin.fingerprint
        else:
            found, findings = _read_array(array)

    failures = None
    if isinstance(found, ScoreMatrix):
        query_failed = _failed_flags(found.query, failed_samples(scores, "query"))
        target_failed = _failed_flags(found.target, failed_samples(scores, "target"))
        if query_failed.any() or target_failed.any():
            failures = Failures.of(query_failed, target_failed)
            findings["failures_to_acquire"] = int(query_failed.sum())
            findings["failures_to_enrol"] = int(target_failed.sum())
    elif PAIR_FAILURES in scores.attrs:
        recorded = scores.attrs[PAIR_FAILURES]
        if recorded["pairs"] == len(found.scores):  # Nothing says which belong to a selection.
            failures = Failures(**recorded["shares"])
    # A sum of scores drops the coordinates on which its terms disagree, but keeps these marks.
    is_hidden = any(f"any_{name}" in scores.coords and name not in scores.coords for name in SEEN)
    model = scores.attrs.get("model")
    return OpenedScores(found, label, location, model, fingerprint, failures, findings, is_hidden)


def _failed_flags(scored: pd.DataFrame | None, failed_images: pd.DataFrame) -> Array:
    """For each sample that was meant for one side, whether it has no score.

    A template has failed only if all its images have.
    """
    assert scored is not None
    if failed_images.empty:
        return np.zeros(len(scored), bool)
    both = pd.concat([scored, failed_images], ignore_index=True)
    if "template" not in scored:
        both = both.drop(columns="template", errors="ignore")
    templates = Templates.of(both)
    has_failed = np.ones(len(templates), bool)
    has_failed[templates.owners[: len(scored)]] = False
    return has_failed


def _score_variable(scores: xr.Dataset) -> xr.DataArray:
    metadata = [name for name in scores if str(name).startswith(("query_", "target_"))]
    labelled = scores.set_coords(metadata)
    names = ["score"] if "score" in labelled else list(labelled)
    if len(names) != 1:
        raise DistlbpError(f"Pick the variable that holds the scores: {some_of(names)}.")
    return labelled[names[0]]


def _read_array(scores: xr.DataArray) -> tuple[ScoreMatrix | ScoredPairs, Findings]:
    """A user's array. Its dimensions are those of the subjects, whatever their names and order."""
    sides = list(SIDES)
    has_usual_names = any(f"{side}_subject" in scores.coords for side in SIDES)
    if scores.ndim == 2 and not has_usual_names and set(scores.dims) != set(SIDES):
        sides = [str(dimension) for dimension in scores.dims]
    labels = [scores.coords.get(f"{side}_subject") for side in sides]
    dims = [str(each.dims[0]) for each in labels if each is not None and each.ndim == 1]
    if len(dims) != 2 or set(dims) != set(scores.dims) or scores.dtype.kind not in "fiub":
        raise DistlbpError(
            "Scores are numbers (query, target) with the coordinates query_subject and "
            f"target_subject; got {scores.dtype} {scores.dims} with {some_of(scores.coords, 30)}. "
            "Select samples with a list. Arithmetic drops the coordinates on which two arrays "
            "disagree, so give both the same samples in the same order."
        )
    query = _side_table(scores, dims[0], sides[0], sides[1])
    target = _side_table(scores, dims[1], sides[1], sides[0])
    subjects = Subjects.of(query, target)
    if scores.ndim == 1:
        rows = np.arange(len(scores))
        genuine = subjects.query == subjects.target
        return ScoredPairs(scores.to_numpy(), query, target, (rows, rows), genuine), Findings()

    tiles = _tiles_of(scores, dims)
    query = with_given_names(query)
    target = with_given_names(target)
    if not any(name in query and name in target for name in ("path", "digest")):
        return _identify_by_values(tiles, query, target, subjects)
    shared = query.columns.intersection(target.columns)
    is_one_set = query[shared].equals(target[shared])
    query, target = (
        table if "path" in table else table.assign(path=table["digest"])
        for table in (query, target)
    )
    return ScoreMatrix(tiles, query, target, identification=not is_one_set), Findings()


def _side_table(scores: xr.DataArray, dimension: str, side: str, other_side: str) -> pd.DataFrame:
    others = [name for name in scores.coords if str(name).startswith(f"{other_side}_")]
    table = from_coordinates(scores.coords.to_dataset().drop_vars(others), dimension, f"{side}_")
    return table if "sample" in table else table.rename(columns={dimension: "sample"})


def _tiles_of(scores: xr.DataArray, dims: list[str]) -> Tiles:
    if scores.chunks is None and "preferred_chunks" in scores.encoding:  # It is still on disk.
        scores = scores.chunk(scores.encoding["preferred_chunks"])
    scores = scores.transpose(*dims)
    if scores.chunks is None:
        return ArrayTiles(scores.to_numpy())
    lazy = scores.data
    if np.prod(lazy.chunksize) > 2 * CELLS_PER_TILE:
        lazy = lazy.rechunk("auto", block_size_limit=lazy.itemsize * CELLS_PER_TILE)
    return Tiles(lazy)


def _identify_by_values(
    tiles: Tiles, query: pd.DataFrame, target: pd.DataFrame, subjects: Subjects
) -> tuple[ScoreMatrix, Findings]:
    """Name the samples of a matrix that does not, alike where its values show them to be one."""
    rows, columns = find_shared_samples(tiles, subjects, "evaluate")
    has_shared = len(rows) > 0
    query_paths = _own_paths(query, "sample" if has_shared else "query")
    target_paths = _own_paths(target, "target")
    # Copies of one image match each other's cells, so all take the name of the first.
    if "path" in target:
        query_paths[rows[::-1]] = target_paths[columns[::-1]]
        target_paths[columns] = query_paths[rows]
    else:
        target_paths[columns[::-1]] = query_paths[rows[::-1]]
        query_paths[rows] = target_paths[columns]
    shared_queries = len(np.unique(rows))
    is_one_set = shared_queries == len(query) and len(np.unique(columns)) == len(target)
    if has_shared:
        note = (
            f"The scores name no images, but their symmetry shows that {shared_queries:,} of the "
            f"{len(query):,} queries are also targets. None is compared with itself."
        )
    else:
        note = (
            "The scores name no images and show no symmetry, so every cell counts. If an image is "
            "on both sides, name the images with the coordinates query_path and target_path."
        )
    query = query.assign(path=query_paths)
    target = target.assign(path=target_paths)
    return ScoreMatrix(tiles, query, target, not is_one_set), Findings(notes=[note])


def _own_paths(table: pd.DataFrame, word: str) -> Array:
    paths = table["path"] if "path" in table else f"{word} " + table.index.astype(str)
    return np.array(paths, object)


# BEE matrices


def _is_bee_file(location: Location) -> bool:
    with location.open() as stream:
        return stream.readline(8).strip() in _BEE_STARTS


def _bee_matrix(
    matrix: BeeMatrix, query_list: PathLike | None, target_list: PathLike | None
) -> ScoreMatrix:
    tiles = BeeTiles(matrix)
    if not query_list and not target_list:
        return ScoreMatrix(tiles, None, None, pairs=_pairs_if_against_itself(matrix))
    if not query_list or not target_list:
        raise DistlbpError("Give both `query_list` and `target_list`, even if they are the same.")
    query = _read_signatures(query_list, matrix.shape[0])
    target = _read_signatures(target_list, matrix.shape[1])
    return ScoreMatrix(tiles, query, target, identification=not query.equals(target))


def _pairs_if_against_itself(matrix: BeeMatrix) -> PairCodes | None:
    """Some tools name no real lists in the header, but then the symmetry shows."""
    rows, columns = matrix.shape
    if rows != columns or not rows:
        return None
    corner = matrix.read(_CORNER, _CORNER)
    if matrix.query_list == matrix.target_list or np.array_equal(corner, corner.T, equal_nan=True):
        return PairCodes.of_samples(np.arange(rows), np.arange(columns))
    return None


def _read_signatures(path: PathLike, length: int) -> pd.DataFrame:
    """NIST's matrices have a row for each signature, and OpenBR's one for each image."""
    images = read_signature_set(path)
    images["digest"] = text_digests(images["path"])
    return images if len(images) == length else Templates.of(images).sample_table(images)


# Score files


def _open_score_file(location: Location, pairs: ScoredPairs) -> OpenedScores:
    """Leave out the pairs whose score is NaN, and count them as failures."""
    is_bona_fide = np.ones(1, bool) if pairs.is_attack is None else ~pairs.is_attack
    if not (pairs.genuine & is_bona_fide).any():
        raise DistlbpError(
            f"No pair of {location} is genuine, so there are no rates. Check that both sides "
            "spell the subjects alike, or say which column has the labels with `label_column`."
        )
    is_lost = np.isnan(pairs.scores) & is_bona_fide
    if not is_lost.any():  # Millions of lines are then not copied.
        findings = Findings(failures_to_acquire=0, failures_to_enrol=0)
        return OpenedScores(pairs, location.name, location, findings=findings)
    if not (is_bona_fide & ~is_lost).any():
        raise DistlbpError("Every score in the file is nan, so there is nothing to evaluate.")
    bona_fide = pairs if pairs.is_attack is None else pairs.select(is_bona_fide)
    failures, findings = _count_failures(bona_fide)
    scored = pairs.select(~is_lost)
    return OpenedScores(scored, location.name, location, failures=failures, findings=findings)


def _count_failures(pairs: ScoredPairs) -> tuple[Failures, Findings]:
    """The probes and the models that have no score but NaN. Unnamed, each line is a probe."""
    is_scored = ~np.isnan(pairs.scores)
    lines = np.arange(len(is_scored))
    queries, targets = pairs.rows or (lines, lines)
    probe_failed = np.bincount(queries, is_scored) == 0
    # A model that met only failed probes has not failed itself.
    model_was_tried = np.bincount(targets, ~probe_failed[queries]) > 0
    model_failed = model_was_tried & (np.bincount(targets, is_scored) == 0)
    stray = np.flatnonzero(~is_scored & ~probe_failed[queries] & ~model_failed[targets])
    if len(stray) and pairs.query is not None and pairs.target is not None:
        if "subject" in pairs.query:
            probe = pairs.query["path"][queries[stray[0]]]
            model = pairs.target["path"][targets[stray[0]]]
            raise DistlbpError(
                f"The score of the probe {probe!r} and the model {model!r} is NaN, though both "
                f"have other scores; {len(stray):,} in all. Compute those again, or remove their "
                "lines."
            )
        # In a list of trials, each line is an attempt of its own.
        return _count_failures(ScoredPairs.unnamed(pairs.scores, pairs.genuine))
    if _is_complete(pairs):
        failures = Failures.of(probe_failed, model_failed)
    else:
        failures = Failures.of(probe_failed, model_failed, (queries, targets, pairs.genuine))
    return failures, Findings(
        failures_to_acquire=int(probe_failed.sum()), failures_to_enrol=int(model_failed.sum())
    )


def _is_complete(pairs: ScoredPairs) -> bool:
    """Whether every probe meets every model."""
    if not pairs.identifies_probes or pairs.query is None or pairs.target is None:
        return False
    return len(pairs.scores) == len(pairs.query) * len(pairs.target)


def _as_matrix(pairs: ScoredPairs) -> ScoreMatrix | None:
    """A complete list as a matrix, which gives ranks too."""
    if not _is_complete(pairs):
        return None
    assert pairs.query is not None
    assert pairs.target is not None
    assert pairs.rows is not None
    assert pairs.pairs is not None
    shape = (len(pairs.query), len(pairs.target))
    rows, columns = (each.reshape(shape) for each in pairs.rows)
    is_in_order = (rows == np.arange(shape[0])[:, None]).all()
    is_in_order &= (columns == np.arange(shape[1])).all()

    def arrange(values: Array) -> Array:
        if is_in_order:
            return values.reshape(shape)
        matrix = np.empty(shape, values.dtype)
        matrix[rows, columns] = values.reshape(shape)
        return matrix

    # A probe and a model may share a label without being one image.
    query = pairs.query.assign(digest=[f"q{row}" for row in range(shape[0])])
    target = pairs.target.assign(digest=[f"t{row}" for row in range(shape[1])])
    codes = PairCodes.of_cells(arrange(pairs.pairs))
    return ScoreMatrix(ArrayTiles(arrange(pairs.scores)), query, target, True, codes)
