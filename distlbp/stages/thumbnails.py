"""Where crops lie in their photos, and the pairs of faces whose thumbnails suggest copies."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import BOX_EYES, FACE_BOX, MARGIN
from distlbp.kernels.warp import compose, resize_transform, similarity_transform, warp
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.pictures import row_groups
from distlbp.stores.faces import source_boxes, source_landmarks
from distlbp.stores.shelf import Parcel, Shelf, stacked

STAGE = "check for copies"
#: The side of a thumbnail's pixel, in pixels of the crop.
_CELL = 8
CELLS = FACE_BOX[0] // _CELL, FACE_BOX[1] // _CELL
#: Two rows show one face if their centres lie within this share of the smaller one's size.
_SAME_PLACE = 0.4
_TREES, _WINDOW, _PARTNERS = 12, 6, 4
#: The most by which the thumbnails of copies differ: grey levels, and a share of their deviation.
_ROUGH_LEVELS, _ROUGH_SHARE = 2, 0.1
#: Most thumbnails differ too much in so many of their rows alone.
_FIRST_ROWS = 4
#: A key's projection lies within half of 2 to this power from 0.
_PROJECTION_BITS = 17
#: So many rows stay in the cache.
_AT_ONCE = 2048


@dataclass(frozen=True)
class Frames:
    """Where crops lie in their photos.

    Attributes
    ----------
    to_photo : (faces, 2, 3), from a crop's x, y to shares of its photo's width and height
    sizes : (faces, 2), that width and height
    """

    to_photo: Array
    sizes: Array
    margin: int

    @classmethod
    def of(cls, table: pd.DataFrame, aligned: bool) -> "Frames":
        sizes = table[["source_width", "source_height"]].to_numpy(float)
        if aligned:
            to_pixels = similarity_transform(BOX_EYES + MARGIN, source_landmarks(table)[:, :2])
        else:
            boxes = source_boxes(table)
            boxes = np.where(np.isnan(boxes), np.hstack([0 * sizes, sizes]), boxes)
            distinct, which = np.unique(boxes[:, 2] + 1j * boxes[:, 3], return_inverse=True)
            to_pixels = np.array([resize_transform((z.imag, z.real), FACE_BOX) for z in distinct])
            to_pixels = to_pixels[which]
            to_pixels[..., 2] += boxes[:, :2]
        return cls((to_pixels + np.array([0, 0, 0.5])) / sizes[..., None], sizes, MARGIN * aligned)

    def take(self, faces: Array) -> "Frames":
        return Frames(self.to_photo[faces], self.sizes[faces], self.margin)

    @property
    def centres(self) -> Array:
        """Of the faces, in shares of their photos."""
        centre = np.array([*(np.array(FACE_BOX[::-1]) / 2 + self.margin), 1])
        return np.asarray((self.to_photo * centre).sum(axis=2))

    def same_place(self, pairs: Array) -> Array:
        """Those pairs whose faces lie in the same part of their photos."""
        first, second = map(self.take, pairs.T)
        areas = np.minimum(
            *(abs(np.linalg.det(each.to_photo[..., :2])) for each in (first, second))
        )
        apart = (first.centres - second.centres) * np.sqrt(first.sizes / first.sizes[:, ::-1])
        return np.asarray(pairs[np.hypot(*apart.T) < _SAME_PLACE * (np.sqrt(areas) * FACE_BOX[1])])

    @cached_property
    def _from_photo(self) -> Array:
        inverse = np.linalg.inv(self.to_photo[..., :2])
        return np.concatenate([inverse, -inverse @ self.to_photo[..., 2:]], axis=2)

    def boxes(self, images: Array, cell: int = 1) -> Array:
        """The face boxes in crops that are reduced by `cell`."""
        edge = self.margin // cell
        return images[:, edge : edge + FACE_BOX[0] // cell, edge : edge + FACE_BOX[1] // cell]

    def counterparts(
        self, images: Array, pairs: Array, cell: int = 1, rows: int | None = None
    ) -> Array:
        """The part of each second face's photo that is the first's box, or its top `rows`."""
        across = compose(self._from_photo[pairs[:, 1]], self.to_photo[pairs[:, 0]])
        enlarge, reduce = (resize_transform((a, a), (b, b)) for a, b in ((cell, 1), (1, cell)))
        to_crop = compose(reduce, compose(across, enlarge + np.array([0, 0, self.margin])))
        return warp(
            images[pairs[:, 1]], to_crop, (rows or FACE_BOX[0] // cell, FACE_BOX[1] // cell)
        )


def thumbnails(crops: Array) -> Array:
    """The means of cells. A cell's row is one 64-bit word, in which four sums grow side by side."""
    words, bytes_apart = np.ascontiguousarray(crops).view(np.uint64), 0x00FF00FF00FF00FF
    rows, small = words.reshape(-1, _CELL, words.shape[2]), []
    for block in row_groups(rows):
        lanes = np.einsum("ijk->ik", (block & bytes_apart) + (block >> 8 & bytes_apart))
        small.append(((lanes * 0x0001000100010001 >> 48) + _CELL**2 // 2) // _CELL**2)
    return np.concatenate(small).astype(np.uint8).reshape(len(crops), -1, words.shape[2])


def proposed(small: Sequence[Parcel], rows: Array, frames: Frames, shelf: Shelf) -> Array:
    """Pairs (pairs, 2) whose thumbnails agree; a few for each face, however many are alike.

    Face `i` has the thumbnail `rows[i]` of `small`.
    """
    count, arrays = len(rows), map(shelf.put, (rows, frames.to_photo, frames.sizes))
    faces = _Faces(small, next(arrays), next(arrays), next(arrays), frames.margin)
    found = map_tasks(STAGE, _agreeing_in_tree, range(_TREES), faces)
    codes, gaps = map(np.concatenate, zip(*found, strict=True))
    codes, firsts = np.unique(codes, return_index=True)
    pairs, gaps = np.stack(np.divmod(codes, count), axis=1), gaps[firsts]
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
class _Faces:
    """What the trees share. Each worker opens it once."""

    parcels: Sequence[Parcel]
    rows: Parcel
    to_photo: Parcel
    sizes: Parcel
    margin: int

    def __getstate__(self) -> dict[str, Any]:
        """Without what was opened, since one worker may pass this on to another."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def frames(self) -> Frames:
        return Frames(self.to_photo.open(), self.sizes.open(), self.margin)

    @cached_property
    def small(self) -> Array:
        return stacked(self.parcels, self.rows.open())

    @cached_property
    def keys(self) -> Array:
        boxes = self.frames.boxes(self.small, _CELL)
        return np.concatenate([_pooled(block) for block in row_groups(boxes, _AT_ONCE)])

    @cached_property
    def allowed(self) -> Array:
        deviations = [(block / 4).std(axis=1) for block in row_groups(self.keys, _AT_ONCE)]
        return np.asarray(_ROUGH_LEVELS + _ROUGH_SHARE * np.concatenate(deviations))

    def gaps(self, pairs: Array, rows: int | None = None) -> Array:
        """Under 1 where two thumbnails may be of copies. Their top `rows` give no more than all."""
        seconds = _pooled(self.frames.counterparts(self.small, pairs, _CELL, rows))
        squares = _squares(self.keys[pairs[:, 0], : seconds.shape[1]] - seconds)
        return np.asarray(np.sqrt(squares / 16 / self.keys.shape[1]) / self.allowed[pairs[:, 0]])


def _agreeing_in_tree(seed: int, faces: _Faces) -> tuple[Array, Array]:
    """Pairs, as ``lower * faces + higher``, and their gaps."""
    codes, gaps = [], [np.empty(0)]
    for block in row_groups(_nearest_in_tree(seed, faces.keys), _AT_ONCE):
        pairs = np.stack(np.divmod(block, len(faces.keys)), axis=1)
        codes.append(block[may_agree := faces.gaps(pairs, _FIRST_ROWS) < 1])
        gaps += [faces.gaps(pairs[may_agree])] if may_agree.any() else []
    found = np.concatenate(gaps)
    return np.concatenate(codes)[found < 1], found[found < 1]


def _nearest_in_tree(seed: int, keys: Array) -> Array:
    """Halve the faces again and again along random directions, and pair those that end up close.

    Each face gets its nearest on either side.
    """
    count, order = len(keys), _tree_order(seed, keys)
    places, steps = np.arange(count), np.arange(1, _WINDOW + 1)[: count - 1]
    ahead = np.empty((len(steps), count), np.int32)
    for block in row_groups(places, _AT_ONCE):
        near = keys[order.take(np.arange(block[0], block[-1] + 1 + _WINDOW), mode="wrap")]
        for step in steps:
            ahead[step - 1, block] = _squares(near[: len(block)] - near[step : step + len(block)])
    behind = np.array([np.roll(ahead[step - 1], step) for step in steps])
    nearest = np.array([steps[ahead.argmin(axis=0)], -steps[behind.argmin(axis=0)]])
    others = order.take(places + nearest, mode="wrap")
    codes = np.sort(np.minimum(order, others) * count + np.maximum(order, others), axis=None)
    return codes[np.diff(codes, prepend=-1) > 0]


def _tree_order(seed: int, keys: Array) -> Array:
    rng, count = np.random.default_rng(seed), len(keys)
    levels, signs = range((count // _WINDOW).bit_length() + 1), np.array([-1, 1], np.int32)
    directions = np.array([rng.choice(signs, keys.shape[1]) for _ in levels])
    blocks = (block.astype(np.int32) for block in row_groups(keys, _AT_ONCE))
    projections = np.hstack([np.einsum("lk,fk->lf", directions, block) for block in blocks])
    order = places = np.arange(count)
    for level, along in zip(levels, projections + (1 << _PROJECTION_BITS - 1), strict=True):
        # Integers that end in their place in the node sort stably, far faster than by `lexsort`.
        nodes = (places << level) // count
        starts, bits = -(-nodes * count >> level), ((count >> level) + 1).bit_length()
        ranked = np.sort((nodes << _PROJECTION_BITS | along[order]) << bits | places - starts)
        order = order[starts + (ranked & (1 << bits) - 1)]
    return order


def _pooled(boxes: Array) -> Array:
    """int16 (faces, values): the sums of two by two pixels."""
    rows = np.add(boxes[:, ::2], boxes[:, 1::2], dtype=np.int16).reshape(len(boxes), -1)
    return np.asarray(rows[:, ::2] + rows[:, 1::2])


def _squares(rows: Array) -> Array:
    wide = rows.astype(np.int32)
    return np.asarray(np.einsum("ij,ij->i", wide, wide))
