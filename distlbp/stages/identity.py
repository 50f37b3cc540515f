"""Recognising the samples that two sets of embeddings have in common.

A sample must never be compared with itself. Faces get an identity from their pixels at ingest, but
embeddings may come without names, or as copies that a cast has rounded. Their values then tell.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array, is_among
from distlbp.kernels.real_rows import COSINE, RealRows, directions
from distlbp.runtime.tasks import compute_blocks, map_rows
from distlbp.stores.features import FULL_PRECISION, stored_comparator
from distlbp.stores.rows import origin_of
from distlbp.stores.samples import read_rows, table_of, with_table

#: An attribute of scores that says why nothing can tell whether a sample is on both sides.
AMBIGUOUS = "ambiguous_identity"

#: Rows are projected on so many random directions, in which a k-d tree finds equal ones.
_SKETCH_LENGTH = 8
#: The share of a row's length by which a cast moves it at most, in steps of the narrower dtype.
_ROUNDING_STEPS = 2
_LEAST_TOLERANCE = 1e-14
#: Rows with fewer bits than these, or with so few distinct values, can be equal by chance.
_FEWEST_BITS = 64
_FEWEST_VALUES = 5
_SAMPLED_ROWS = 64


def with_shared_identities(query: xr.Dataset, target: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    """Both sets, with equal names or digests for the samples that they have in common."""
    if FULL_PRECISION in query.attrs:
        return _name_array_rows(query, target)
    if target is query or "origin" not in query.attrs or "origin" not in target.attrs:
        return query, target
    return _adopt_digests(query, target), target


def _name_array_rows(query: xr.Dataset, target: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    """Give the rows of users' arrays a `path`, by which evaluation knows them."""
    query_table = with_given_names(table_of(query))
    if target is query:
        if "path" not in query_table:
            query_table["path"] = _numbered("sample", len(query_table))
        named = with_table(query, query_table)
        return named, named
    target_table = with_given_names(table_of(target))
    if "path" in query_table and "path" in target_table:
        return with_table(query, query_table), with_table(target, target_table)

    partners = _equal_rows(query, target)
    is_shared = partners >= 0
    if _is_one_set(query, target, query_table, target_table, partners):
        partners = np.arange(len(partners))
    elif is_shared.any() and _may_be_equal_by_chance(target):
        partners = np.full(len(partners), -1)
        query = query.assign_attrs(
            {
                AMBIGUOUS: f"{is_shared.sum():,} of the queries equal a target, and such short "
                "codes may be of one picture or of two. Name the rows of both arrays with a "
                "coordinate `path`."
            }
        )
    is_shared = partners >= 0

    if "path" not in target_table:
        word = "sample" if is_shared.any() else "target"
        target_table["path"] = _numbered(word, len(target_table))
        if "path" in query_table:
            target_table.loc[partners[is_shared], "path"] = query_table["path"][is_shared].array
    if "path" not in query_table:
        query_table["path"] = _numbered("query", len(query_table))
        query_table.loc[is_shared, "path"] = target_table["path"].array[partners[is_shared]]
    return with_table(query, query_table), with_table(target, target_table)


def with_given_names(table: pd.DataFrame) -> pd.DataFrame:
    """Texts that index the dimension `sample` name its rows, unless they are the subjects."""
    if "path" in table or "sample" not in table or table["sample"].dtype != "str":
        return table
    are_subjects = "subject" in table and table["sample"].equals(table["subject"])
    if are_subjects or not table["sample"].is_unique:
        return table
    return table.assign(path=table["sample"])


def _numbered(word: str, count: int) -> "pd.Index[str]":
    return f"{word} " + pd.RangeIndex(count).astype(str)


def _is_one_set(
    query: xr.Dataset,
    target: xr.Dataset,
    query_table: pd.DataFrame,
    target_table: pd.DataFrame,
    partners: Array,
) -> bool:
    """Whether each query equals the target in its place, and has the same metadata."""
    shared = query_table.columns.intersection(target_table.columns)
    if (partners < 0).any() or not query_table[shared].equals(target_table[shared]):
        return False
    # A query may have been matched with a duplicate of its own target.
    moved = np.flatnonzero(partners != np.arange(len(partners)))
    own = read_rows(target, "feature", moved)
    return len(partners) == target.sizes["sample"] and np.array_equal(
        own, read_rows(target, "feature", partners[moved])
    )


def _may_be_equal_by_chance(features: xr.Dataset) -> bool:
    rows = read_rows(features, "feature", slice(_SAMPLED_ROWS))
    values = len(np.unique(rows))
    are_whole = bool((rows == np.rint(rows)).all())
    is_short = are_whole and rows.shape[1] * np.log2(values) < _FEWEST_BITS
    return bool(values < _FEWEST_VALUES or is_short)


def _adopt_digests(query: xr.Dataset, target: xr.Dataset) -> xr.Dataset:
    """The imported queries, with a target's digest where they have its path and its values.

    A digest covers a row's exact values, so it differs between float32 and float64 copies.
    """
    query_table = table_of(query)
    target_table = table_of(target)
    if "digest" not in query_table or "digest" not in target_table:
        return query
    is_unknown = ~is_among(query_table["digest"], target_table["digest"])
    rows = np.flatnonzero(is_unknown & is_among(query_table["path"], target_table["path"]))
    if not len(rows):
        return query
    namesakes = np.flatnonzero(is_among(target_table["path"], query_table["path"].iloc[rows]))
    found = _equal_rows(query, target, rows, namesakes)
    rows = rows[found >= 0]
    partners = namesakes[found[found >= 0]]
    has_path = query_table["path"].array[rows] == target_table["path"].array[partners]
    rows = rows[has_path]
    query_table.loc[rows, "digest"] = target_table["digest"].array[partners[has_path]]
    return with_table(query, query_table)


def _equal_rows(
    query: xr.Dataset,
    target: xr.Dataset,
    query_rows: Array | None = None,
    target_rows: Array | None = None,
) -> Array:
    """For each of the queries' rows, which of the targets' rows it equals but for rounding, or -1.

    Under the cosine, a row also equals its multiples.
    """
    from scipy.spatial import KDTree

    comparator = stored_comparator(query)
    is_cosine = isinstance(comparator, RealRows) and comparator.metric == COSINE
    is_scaled = is_cosine and query["feature"].shape[1] >= _SKETCH_LENGTH
    queries = _sketches(query, query_rows, is_scaled)
    targets = _sketches(target, target_rows, is_scaled)

    step = max(_rounding_step(query), _rounding_step(target))
    tolerances = max(_ROUNDING_STEPS * step, _LEAST_TOLERANCE) * queries[:, -1]
    distances, nearest = KDTree(targets[:, :-1]).query(
        queries[:, :-1], distance_upper_bound=np.nextafter(tolerances.max(), np.inf)
    )
    return np.where(distances <= tolerances, nearest, -1)


def _rounding_step(features: xr.Dataset) -> float:
    """The relative spacing of the values in the dtype that the embeddings came in."""
    dtype = np.dtype(features.attrs.get("given_dtype", features["feature"].dtype))
    return float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0


def _sketches(features: xr.Dataset, rows: Array | None, is_scaled: bool) -> Array:
    """float64 (rows, 9): each row's random projections, and then its largest magnitude."""
    origin = origin_of(features["feature"])
    if rows is not None:
        origin = origin.select(rows)
    length = origin.layout.shape[1]
    # Scaled so that errors of one size in every element move a sketch by about as much.
    axes = np.random.default_rng(0).normal(size=(length, _SKETCH_LENGTH))
    axes /= np.sqrt(length * _SKETCH_LENGTH)

    def sketch(block: Any) -> Array:
        block = directions(block) if is_scaled else block.astype(np.float64)
        return np.column_stack([block @ axes, abs(block).max(axis=1)])

    example = np.empty((0, _SKETCH_LENGTH + 1))
    lazy = map_rows("sketch", sketch, example, origin.lazy())
    return np.concatenate(compute_blocks("identify samples", lazy))
