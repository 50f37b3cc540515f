"""Thumbnails of faces, and the pairs of faces whose thumbnails suggest copies.

Three rounds of tasks find them, so that none holds more than a share of the thumbnails: each
share's keys, each tree's pairs of near keys, and each share's verdict on the pairs that end in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array, sorted_distinct
from distlbp.faces import FACE_BOX
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.frames import Frames, Views
from distlbp.stages.pictures import row_groups
from distlbp.stages.trees import AT_ONCE, nearest_in_tree, squares
from distlbp.stores.shelf import Listing, Parcel, Shelf

STAGE = "check for copies"
#: The side of a thumbnail's pixel, in pixels of the crop.
_CELL = 8
CELLS = FACE_BOX[0] // _CELL, FACE_BOX[1] // _CELL
_TREES, _PARTNERS = 12, 4
_FEWEST_IN_A_SHARE, _MOST_SHARES = 2048, 64
#: The most by which the thumbnails of copies differ: grey levels, and a share of their deviation.
_ROUGH_LEVELS, _ROUGH_SHARE = 2, 0.1
#: Most thumbnails differ too much in so many of their rows alone.
_FIRST_ROWS = 4
#: All that tasks know of a face in another share. The key is its box, `_pooled`.
_SUMMARY = np.dtype(
    [
        ("face", np.int64),
        ("to_photo", np.float64, (2, 3)),
        ("allowed", np.float64),
        ("key", np.int16, CELLS[0] * CELLS[1] // 4),
        ("share", np.int16),
    ]
)


def thumbnails(crops: Array) -> Array:
    """The means of cells. A cell's row is one 64-bit word, in which four sums grow side by side."""
    words, bytes_apart = np.ascontiguousarray(crops).view(np.uint64), 0x00FF00FF00FF00FF
    rows, small = words.reshape(-1, _CELL, words.shape[2]), []
    for block in row_groups(rows):
        lanes = np.einsum("ijk->ik", (block & bytes_apart) + (block >> 8 & bytes_apart))
        small.append(((lanes * 0x0001000100010001 >> 48) + _CELL**2 // 2) // _CELL**2)
    return np.concatenate(small).astype(np.uint8).reshape(len(crops), -1, words.shape[2])


def is_aligned(small: Sequence[Parcel]) -> bool:
    """Only aligned crops have a margin around their box."""
    return small[0].shape[1:] != CELLS


def proposed(small: Sequence[Parcel], table: pd.DataFrame, rows: Array, shelf: Shelf) -> Array:
    """Pairs (pairs, 2) whose thumbnails agree; a few for each face, however many are alike.

    Face `i` is row `rows[i]` of `small` and of `table`, which holds the columns of `Frames`.
    """
    count, shares = len(rows), _shares(small, table, rows, shelf)
    faces = _Faces(map_tasks(STAGE, _summaries, shares, shelf))
    trees = map_tasks(STAGE, _near_pairs, range(_TREES), faces, shelf)
    found = map_tasks(STAGE, _agreeing, shares, faces, _Near(trees))
    codes, gaps = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(codes)
    pairs, gaps = np.stack(np.divmod(codes[order], count), axis=1), gaps[order]
    ranks = pd.Series(gaps.repeat(2)).groupby(pairs.ravel()).rank("first").to_numpy()
    closest = pairs[(ranks.reshape(-1, 2) <= _PARTNERS).any(axis=1)]
    if len(closest) == len(pairs):
        return pairs
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    # The closest alone could split many copies of one image into several groups.
    spanning = minimum_spanning_tree(coo_array((1 + gaps, tuple(pairs.T)), shape=(count, count)))
    return np.unique(np.sort(np.vstack([closest, np.transpose(spanning.nonzero())])), axis=0)


@dataclass(frozen=True)
class _Share:
    """Some consecutive rows. The listing gives each its `face`, or -1 if it takes no part."""

    number: int
    parcels: Sequence[Parcel]
    listing: Listing

    def open(self) -> tuple[pa.Table, Array]:
        """The rows that take part, and their thumbnails."""
        table = self.listing.open()
        takes_part = table["face"].to_numpy() >= 0
        small = np.concatenate([parcel.open() for parcel in self.parcels])
        return table.filter(takes_part), small[takes_part]


def _shares(
    small: Sequence[Parcel], table: pd.DataFrame, rows: Array, shelf: Shelf
) -> list[_Share]:
    faces = np.full(len(table), -1)
    faces[rows] = np.arange(len(rows))
    parts = batches(small, min(-(-len(table) // _FEWEST_IN_A_SHARE), _MOST_SHARES))
    ends = np.cumsum([sum(parcel.shape[0] for parcel in part) for part in parts])
    groups = np.split(np.arange(len(table)), ends[:-1])
    listings = shelf.listed(pa.table(dict(table.items()) | {"face": faces}), groups)
    shares = map(_Share, range(len(parts)), parts, listings)
    return [share for share, group in zip(shares, groups, strict=True) if faces[group].max() >= 0]


class _OpenedOnce:
    """Parcels that each worker opens once. It passes them on without what it opened."""

    def __init__(self, parcels: Sequence[Parcel]) -> None:
        self.parcels = parcels

    def __getstate__(self) -> dict[str, Any]:
        return {"parcels": self.parcels}


class _Faces(_OpenedOnce):
    @cached_property
    def summaries(self) -> Array:
        summaries = np.empty(sum(parcel.shape[0] for parcel in self.parcels), _SUMMARY)
        for parcel in self.parcels:
            part = parcel.open()  # Records as plain bytes, which move faster than by their fields.
            summaries.view(part.dtype)[part.view(_SUMMARY)["face"]] = part
        return summaries


class _Near(_OpenedOnce):
    @cached_property
    def _trees(self) -> list[Array]:
        return [parcel.open() for parcel in self.parcels]

    def ending_in(self, share: int, count: int) -> Array:
        """The trees' pairs whose higher face is in a share, coded as by `nearest_in_tree`."""
        span = np.array([share, share + 1]) * count**2
        parts = [tree[slice(*tree.searchsorted(span))] for tree in self._trees]
        return sorted_distinct(np.concatenate(parts) - span[0])


def _summaries(share: _Share, shelf: Shelf) -> Parcel:
    table, small = share.open()
    views = Frames.of(table.to_pandas(use_threads=False), is_aligned(share.parcels)).views(_CELL)
    summaries, keys = np.empty(len(table), _SUMMARY), _pooled(views.boxes(small))
    summaries["face"], summaries["to_photo"], summaries["key"] = table["face"], views.to_photo, keys
    summaries["allowed"] = _ROUGH_LEVELS + _ROUGH_SHARE * (keys / 4).std(axis=1)
    summaries["share"] = share.number
    return shelf.put(summaries.view(_SUMMARY.str))


def _near_pairs(seed: int, faces: _Faces, shelf: Shelf) -> Parcel:
    """A tree's pairs, ordered by the share of their higher face for `_Near.ending_in`."""
    count, shares = len(faces.summaries), faces.summaries["share"].astype(np.int64)
    codes = nearest_in_tree(seed, np.ascontiguousarray(faces.summaries["key"]))
    return shelf.put(np.sort(shares[codes % count] * count**2 + codes))


def _agreeing(share: _Share, faces: _Faces, near: _Near) -> tuple[Array, Array]:
    """The near pairs that end in a share and may be of copies, and their gaps."""
    (table, small), summaries = share.open(), faces.summaries
    own, places = table["face"].to_numpy(), np.empty(len(summaries), np.int32)
    places[own] = np.arange(len(own))
    views = Views(summaries["to_photo"][own], (small.shape[1] - CELLS[0]) // 2)

    def gaps(codes: Array, rows: int | None = None) -> Array:
        """Under 1 where two thumbnails may be of copies. Their top `rows` give no more than all."""
        lower, higher = np.divmod(codes, len(summaries))
        firsts = summaries.take(lower)
        seconds = _pooled(views.counterparts(small, places[higher], firsts["to_photo"], rows))
        squared = squares(firsts["key"][:, : seconds.shape[1]] - seconds)
        return np.asarray(np.sqrt(squared / 16 / firsts["key"].shape[1]) / firsts["allowed"])

    codes, found = [np.empty(0, np.int64)], [np.empty(0)]
    for block in row_groups(near.ending_in(share.number, len(summaries)), AT_ONCE):
        if len(kept := block[gaps(block, _FIRST_ROWS) < 1]):
            whole = gaps(kept)
            codes.append(kept[whole < 1])
            found.append(whole[whole < 1])
    return np.concatenate(codes), np.concatenate(found)


def _pooled(boxes: Array) -> Array:
    """int16 (faces, values): the sums of two by two pixels."""
    rows = np.add(boxes[:, ::2], boxes[:, 1::2], dtype=np.int16).reshape(len(boxes), -1)
    return np.asarray(rows[:, ::2] + rows[:, 1::2])
