"""Match: score queries against targets, as a lazy matrix, a stored one, or listed pairs."""

import os
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array, index_dtype, renumbered, take_narrow
from distlbp.errors import DistlbpError
from distlbp.evaluation.request import Failures
from distlbp.fingerprints import fingerprint
from distlbp.formats.pairs import PairList
from distlbp.locations import Location, PathLike
from distlbp.plugins import source_fingerprints
from distlbp.runtime.progress import log
from distlbp.stages.embeddings import as_features
from distlbp.stages.identity import AMBIGUOUS
from distlbp.stages.matcher import Matcher
from distlbp.stages.templates import Pooling, Templates
from distlbp.stores.coordinates import as_coordinates
from distlbp.stores.features import FULL_PRECISION, with_fingerprint
from distlbp.stores.rows import Origin, lazy_variable
from distlbp.stores.samples import (
    PathOrDataset,
    failed_attrs,
    failed_samples,
    for_user,
    select,
    table_of,
    with_table,
)
from distlbp.stores.write import building, planned_layout, write_store
from distlbp.variables import SEEN_COLUMNS

REVISION = 1
SCORE_BYTES = 4
SIDES = ("query", "target")
#: The attribute of pair scores that holds the `Failures` of their list, and the pairs scored.
PAIR_FAILURES = "pair_failures"
#: The coordinates of scores that say whether the model was trained on a sample.
SEEN = tuple(f"{side}_{column}" for side in SIDES for column in SEEN_COLUMNS)

#: Features from `encode` or `import_embeddings`, lazy or stored, or an array of embeddings.
FeaturesLike: TypeAlias = PathOrDataset | xr.DataArray


def similarity(
    query: FeaturesLike,
    target: FeaturesLike,
    *,
    metric: str | None = None,
    pooling: Pooling = "scores",
    tile: int | None = None,
) -> xr.DataArray:
    """The scores of `match` as a lazy array. Nothing is scored or stored until it is computed.

    Parameters
    ----------
    query, target : features of one model, lazy or stored, or arrays of embeddings (sample,
        element) with coordinates such as `subject`. Each row of an array is one sample. A sample
        that is in both arrays is known by its `path`, or without one by its values.
    metric : for arrays: ``cosine``, which is the default, ``euclidean`` (minus half the squared
        distance), ``inner-product`` or the name of a function in `distlbp.comparators`
    pooling : for features with templates, as for `match`
    tile : the longest side of a chunk

    Returns
    -------
    float32 (query, target), with coordinates such as `query_path` and `target_subject`.

    Examples
    --------
    >>> rows = xr.DataArray([[3, 4], [0, 2]], {"subject": ("sample", ["Ann", "Bob"])},
    ...                     ("sample", "element"))
    >>> similarity(rows, rows).values
    array([[1. , 0.8],
           [0.8, 1. ]], dtype=float32)
    """
    queries, targets = _open_both(query, target, metric, pooling)
    scores = for_user(match_features(queries, targets, pooling=pooling, tile=tile))
    array = scores["score"]
    # Attributes outlive a change to the scores, which may end their symmetry.
    array.attrs = {key: value for key, value in scores.attrs.items() if key != "symmetric"}
    return array


def match(
    query: FeaturesLike,
    target: FeaturesLike,
    scores: PathLike | None = None,
    *,
    pairs: "PathLike | PairList | None" = None,
    metric: str | None = None,
    pooling: Pooling = "scores",
    tile: int | None = None,
) -> xr.Dataset:
    """Score every query against every target, or listed pairs alone.

    Images that share a split, subject and template are one sample.

    Parameters
    ----------
    query, target : as for `similarity`. A set against itself takes half the time.
    scores : where to write the store. Without it nothing is written, and a matrix is lazy.
    pairs : a list of pairs, each of a query and a target: images, or templates
    metric : for arrays of embeddings, as for `similarity`
    pooling : two templates score the mean of their images' ``scores``, or as the means of their
        ``features`` do, in which `weight` counts and each `media` counts once
    tile : the longest side of a tile; by default set by worker memory and the length of a row

    Returns
    -------
    float32 `score` (query, target), higher meaning more alike, with each side's metadata as
    coordinates such as `query_path` and `target_subject`. With `pairs` it is `score` (pair), and
    `query_row` and `target_row` say whose it is. A pair with a face that could not be used is left
    out, and `evaluate` counts it as a failure.
    """
    listed = pairs if pairs is None or isinstance(pairs, PairList) else PairList.read(pairs)
    queries, targets = _open_both(query, target, metric, pooling)
    if listed is None:
        return for_user(match_features(queries, targets, scores, pooling=pooling, tile=tile))
    queries, targets, positions, failures = _listed_samples(listed, queries, targets)
    return for_user(
        match_pairs(
            queries, targets, positions, scores, pooling=pooling, tile=tile, failures=failures
        )
    )


def _open_both(
    query: FeaturesLike, target: FeaturesLike, metric: str | None, pooling: str
) -> tuple[xr.Dataset, xr.Dataset]:
    """Both sides as features: one object, if they were given as one."""
    queries = as_features(query, metric)
    are_paths = all(isinstance(side, str | os.PathLike | Location) for side in (query, target))
    is_same = target is query or (are_paths and target == query)
    targets = queries if is_same else as_features(target, metric)
    are_arrays = [FULL_PRECISION in side.attrs for side in (queries, targets)]
    if are_arrays[0] != are_arrays[1]:
        raise DistlbpError(
            "Give two arrays of embeddings, or two sets of features. `import_embeddings` turns an "
            "array into features, under the `name` of the model that made it."
        )
    if are_arrays[0] and pooling != "scores":
        raise DistlbpError("Each row of an array is one sample. For `pooling`, import them.")
    return queries, targets


def match_features(
    query: xr.Dataset,
    target: xr.Dataset,
    path: PathLike | None = None,
    *,
    pooling: str = "scores",
    tile: int | None = None,
) -> xr.Dataset:
    """The scores of all queries against all targets: lazy, or written to a store at `path`."""
    matcher = _matcher(query, target, tile, pooling, is_stored=path is not None)
    queries, targets = matcher.query, matcher.target
    is_one_set = queries is targets or queries.table.equals(targets.table)
    symmetric = is_one_set and queries.has_rows_of(targets) and matcher.comparator.is_symmetric
    identity = _scores_fingerprint(matcher, symmetric)
    planned = planned_layout(path, identity) if identity else None
    if planned is not None:  # An earlier attempt may have had other workers, and so other tiles.
        matcher = replace(matcher, tile_shape=(planned.chunks[0], planned.chunks[1]))

    matrix = matcher.matrix()
    origin = replace(Origin.of(matrix, SIDES, identity), symmetric=symmetric)
    scores = _sample_coordinates(matcher).assign(score=lazy_variable(origin, matrix))
    scores.attrs |= {"kind": "scores", "symmetric": symmetric}
    if is_one_set and not symmetric:
        scores.attrs["one_set"] = True  # Under Z-norm or T-norm.
    # A sum of scores drops the coordinates on which its terms disagree. These marks then remain.
    leaks = {f"any_{name}": True for name in SEEN if name in scores and scores[name].any()}
    scores = scores.assign_coords(leaks)
    return scores if path is None else write_store(scores, path, matcher.stage).to_dataset()


def match_pairs(
    query: xr.Dataset,
    target: xr.Dataset,
    pairs: pd.DataFrame,
    path: PathLike | None = None,
    *,
    pooling: str = "scores",
    tile: int | None = None,
    failures: Failures | None = None,
) -> xr.Dataset:
    """The scores of listed pairs, in memory, and also in a store if there is a `path`.

    The columns `query` and `target` of `pairs` are positions among each side's samples. Further
    columns, such as `genuine`, become coordinates. `failures` tells of any pairs left out.
    """
    matcher = _matcher(query, target, tile, pooling, is_stored=path is not None)
    positions = pairs["query"].to_numpy(), pairs["target"].to_numpy()
    named = pairs.rename(columns={side: f"{side}_row" for side in SIDES})
    scores = _sample_coordinates(matcher).assign_coords(as_coordinates(named, "pair"))
    scores.attrs["kind"] = "pair scores"
    if failures is not None:
        scores.attrs[PAIR_FAILURES] = {"pairs": len(pairs), "shares": asdict(failures)}
    if path is None:
        return scores.assign(score=("pair", matcher.score_pairs(*positions)))

    identity = fingerprint(
        matcher.query.fingerprint,
        matcher.target.fingerprint,
        pairs[list(SIDES)],
        *source_fingerprints(matcher.comparator),
    )
    with building(path, "pair scores", identity) as build:
        earlier = build.finished()
        values = earlier.small["score"].data if earlier else matcher.score_pairs(*positions)
        return build.publish(scores.assign(score=("pair", values))).to_dataset()


def _matcher(
    query: xr.Dataset, target: xr.Dataset, tile: int | None, pooling: str, is_stored: bool
) -> Matcher:
    """Scores that are to be stored need a fingerprint, so their features do too."""
    if is_stored:
        is_same = target is query
        query = with_fingerprint(query)
        target = query if is_same else with_fingerprint(target)
    return Matcher.of(query, target, tile, pooling)


def _scores_fingerprint(matcher: Matcher, symmetric: bool) -> str | None:
    sides = [matcher.query.fingerprint, matcher.target.fingerprint]
    if None in sides:
        return None
    return fingerprint(REVISION, *sides, symmetric, *source_fingerprints(matcher.comparator))


def _sample_coordinates(matcher: Matcher) -> xr.Dataset:
    """All of the scores but their values: both sides' metadata, and the model's name."""
    queries, targets = matcher.query, matcher.target
    query_columns = as_coordinates(queries.table, "query")
    target_columns = (
        query_columns if targets is queries else as_coordinates(targets.table, "target")
    )
    coordinates = {
        f"{side}_{name}": (side, values)
        for side, columns in (("query", query_columns), ("target", target_columns))
        for name, (_, values) in columns.items()
    }
    given = queries.features.attrs
    attrs: dict[str, Any] = {
        key: given[key] for key in ("method", "model", AMBIGUOUS) if key in given
    }
    attrs |= failed_attrs(queries.features, "query", len(queries))
    attrs |= failed_attrs(targets.features, "target", len(targets))
    return xr.Dataset(coords=coordinates, attrs=attrs)


def _listed_samples(
    listed: PairList, query: xr.Dataset, target: xr.Dataset
) -> tuple[xr.Dataset, xr.Dataset, pd.DataFrame, Failures | None]:
    """The queries and the targets that a list names, and its pairs as positions among those.

    The pairs with a sample that has no features are left out, and described as failures.
    """
    queries = _ListedSide.of(listed, listed.first, query)
    targets = _ListedSide.of(listed, listed.second, target)
    failures = None
    kept: Array | slice = slice(None)
    if queries.has_failed.any() or targets.has_failed.any():
        is_lost = queries.has_failed[queries.samples] | targets.has_failed[targets.samples]
        if is_lost.all():
            raise DistlbpError("Every listed pair has an image that cannot be used.")
        if is_lost.any():
            log.warning(
                "%d pairs are left out, as an image of theirs cannot be used.", is_lost.sum()
            )
            genuine = listed.genuine
            if genuine is None:
                genuine = queries.subjects[queries.samples] == targets.subjects[targets.samples]
            pairs = (queries.samples, targets.samples, genuine)
            failures = Failures.of(queries.has_failed, targets.has_failed, pairs)
            kept = ~is_lost

    query, query_positions = queries.select(kept)
    target, target_positions = targets.select(kept)
    columns = {"query": query_positions, "target": target_positions}
    if listed.genuine is not None:
        columns["genuine"] = np.asarray(listed.genuine)[kept]
    return query, target, pd.DataFrame(columns, copy=False), failures


@dataclass(frozen=True, eq=False)
class _ListedSide:
    """One side of a list of pairs, among all the samples that were meant to have features.

    Attributes
    ----------
    samples : (pairs,), the sample of each pair
    rows : (samples,), a row of `features` for each sample, or -1 if all its images have failed
    subjects : (samples,)
    """

    features: xr.Dataset
    samples: Array
    rows: Array
    subjects: Array

    @classmethod
    def of(cls, listed: PairList, codes: Array, features: xr.Dataset) -> "_ListedSide":
        table = table_of(features)
        failed = failed_samples(features)
        both = pd.concat([table, failed], ignore_index=True) if len(failed) else table
        if not listed.of_templates:
            table = table.drop(columns="template", errors="ignore")
            both = both.drop(columns="template", errors="ignore")
        used, places = renumbered(codes)
        found = listed.find([listed.names[code] for code in used], both)
        templates = Templates.of(both)
        rows = np.full(len(templates), -1)
        rows[templates.owners[: len(table)]] = np.arange(len(table))
        subjects = np.empty(len(templates), object)
        subjects[templates.owners] = both.get("subject", "")
        samples: Array = templates.owners[found].astype(index_dtype(len(templates)))
        return cls(with_table(features, table), take_narrow(samples, places), rows, subjects)

    @property
    def has_failed(self) -> Array:
        return self.rows < 0

    def select(self, pairs: Array | slice) -> tuple[xr.Dataset, Array]:
        """The features of these pairs' samples, and each pair's position among them."""
        used, places = renumbered(self.samples[pairs])
        rows, positions = Templates.of(table_of(self.features)).containing(self.rows[used])
        return select(self.features, rows), positions[places]
