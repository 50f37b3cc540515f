"""Finding the images that are resized or recompressed copies of one another.

Thumbnails propose a few partners for each face, and the crops decide. Two crops are compared
where they show the same part of their photos, however their eyes were marked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from distlbp.arrays import Array
from distlbp.faces import BOX_EYES, FACE_BOX, MARGIN
from distlbp.fingerprints import fingerprint
from distlbp.kernels.warp import compose, resize_transform, similarity_transform, warp
from distlbp.runtime.tasks import compute_blocks, map_tasks
from distlbp.stages.pictures import BLOCK_PICTURES, map_rows, row_groups
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.faces import source_boxes, source_landmarks, source_places
from distlbp.stores.samples import Samples, Stored
from distlbp.variables import ONE_OF_SEVERAL

#: Gives a lazy block of crops for each group of a table's rows.
Crops = Callable[[Sequence[Array]], da.Array]

_STAGE = "check for copies"
#: Two rows show one face if their centres lie within this share of the smaller one's size.
_SAME_PLACE = 0.4
#: The side of a thumbnail's pixel, in pixels of the crop.
_CELL = 8
_CELLS = FACE_BOX[0] // _CELL, FACE_BOX[1] // _CELL
_TREES, _WINDOW, _PARTNERS = 12, 6, 4
#: The most by which the thumbnails of copies differ: grey levels, and a share of their deviation.
_ROUGH_LEVELS, _ROUGH_SHARE = 2, 0.1
#: The same for their crops' coarse waves: grey levels, more for each time that the smaller image
#: was enlarged (JPEG's error at quality 30), and a share of the detail (interpolation's error).
_LEVELS, _LEVELS_PER_ZOOM, _SHARE = 0.3, 1.5, 0.015
#: Dark and flat images are all alike in grey levels, so their detail must agree too.
_MOST_SHARE = 0.1
_IS_DETAIL = np.array([max(y, x) >= 4 for y, x in np.ndindex(_CELLS)])
#: Resizing by nearest neighbours moves an image by a quarter of the smaller one's pixels.
_MOST_SHIFT = 0.3
#: Two exposures of a still scene differ by more than JPEG does at quality 75, and by chance alone.
_LEAST_NOISE, _CHANCE = 0.32, 0.075


@dataclass(frozen=True)
class _Frames:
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
    def of(cls, table: pd.DataFrame, aligned: bool) -> "_Frames":
        sizes = table[["source_width", "source_height"]].to_numpy(float)
        if aligned:
            to_pixels = similarity_transform(BOX_EYES + MARGIN, source_landmarks(table)[:, :2])
        else:
            boxes = source_boxes(table)
            boxes = np.where(np.isnan(boxes), np.hstack([0 * sizes, sizes]), boxes)
            to_pixels = np.array([resize_transform((h, w), FACE_BOX) for w, h in boxes[:, 2:]])
            to_pixels[..., 2] += boxes[:, :2]
        return cls((to_pixels + np.array([0, 0, 0.5])) / sizes[..., None], sizes, MARGIN * aligned)

    def take(self, faces: Array) -> "_Frames":
        return _Frames(self.to_photo[faces], self.sizes[faces], self.margin)

    @property
    def centres(self) -> Array:
        """Of the faces, in shares of their photos."""
        centre = np.array([*(np.array(FACE_BOX[::-1]) / 2 + self.margin), 1])
        return np.asarray((self.to_photo * centre).sum(axis=2))

    def same_place(self, pairs: Array) -> Array:
        """Those pairs whose faces lie in the same part of their photos."""
        widths = np.sqrt(abs(np.linalg.det(self.to_photo[..., :2]))) * FACE_BOX[1]
        sizes = self.sizes[pairs[:, 0]]
        apart = np.subtract(*self.centres[pairs.T]) * np.sqrt(sizes / sizes[:, ::-1])
        return np.asarray(pairs[np.hypot(*apart.T) < _SAME_PLACE * widths[pairs].min(axis=1)])

    def boxes(self, images: Array, pairs: Array, cell: int = 1) -> tuple[Array, Array]:
        """The box of each pair's first face, and that part of the second's photo.

        `images` are the crops, reduced by `cell`.
        """
        ours, theirs = self.to_photo[pairs.T]
        inverse = np.linalg.inv(theirs[..., :2])
        across = compose(np.concatenate([inverse, -inverse @ theirs[..., 2:]], axis=2), ours)
        enlarge, reduce = (resize_transform((a, a), (b, b)) for a, b in ((cell, 1), (1, cell)))
        box = enlarge + np.array([0, 0, self.margin])
        shape = FACE_BOX[0] // cell, FACE_BOX[1] // cell
        first, second = (
            warp(images[faces], compose(reduce, to_crop), shape).astype(float)
            for faces, to_crop in zip(pairs.T, (box, compose(across, box)), strict=True)
        )
        return first, second


def open_with_originals(stored: "Stored | Samples") -> Samples:
    """Every row of a faces store. In one that records no copies, they are looked for now."""
    faces = Samples.open(stored, "faces")
    table = faces.table
    if "original" in table:
        if table["original"].astype(str).str.fullmatch("([0-9a-f]{32})?").all():
            return faces
        table = table.rename(columns={"original": "user_original"})
    return replace(faces, table=with_originals(table, stored_crops(faces)))


def stored_crops(faces: Samples) -> Crops:
    return partial(crops_of, faces.array, faces.rows)


def crops_of(array: ChunkedArray, rows: Array, groups: Sequence[Array]) -> da.Array:
    return array.lazy_rows(rows[np.concatenate(groups)], tuple(map(len, groups)))


def thumbnails(crops: Array) -> Array:
    cells = crops.reshape(len(crops), -1, _CELL, crops.shape[2] // _CELL, _CELL)
    sums = cells.sum(axis=2, dtype=np.uint16).sum(axis=3)
    return np.asarray((sums + _CELL**2 // 2) // _CELL**2, np.uint8)


def read_thumbnails(crops: Crops, groups: Sequence[Array]) -> list[Array]:
    return compute_blocks(_STAGE, map_rows(_STAGE, thumbnails, crops(groups))) if groups else []


def with_originals(table: pd.DataFrame, crops: Crops, small: Array | None = None) -> pd.DataFrame:
    """Add `original`, which is equal for the rows that show one face in one picture or its copies.

    It is the digest of the largest copy, unless the table has several faces of that picture.
    Rows that share an `original` already stay together. `small` holds the `thumbnails` of all
    rows, if they are at hand.
    """
    if small is None:
        small = np.concatenate(read_thumbnails(crops, row_groups(np.arange(len(table)))))
    # In the order of their content, so that the order of the rows does not matter.
    every = table.reset_index(drop=True).assign(
        area=(table["source_width"] * table["source_height"]).to_numpy(),
        thumbnail=[each.tobytes() for each in small],
        place=[each.tobytes().hex() for each in source_places(table)],
    )
    keys = ["digest", "thumbnail", "place", *table.filter(["original"])]
    every = every[every["failure"] == ""]
    every = every.sort_values(["area", *keys], ascending=[False] + [True] * len(keys))
    is_new = ~every.duplicated(keys)
    faces, originals = every[is_new], table["digest"].to_numpy(object, copy=True)
    if len(faces) > 1:
        rows = faces.index.to_numpy()
        frames = _Frames.of(faces, aligned=small.shape[1:] != _CELLS)
        pairs = _confirmed(frames.same_place(_proposed(small[rows], frames)), rows, frames, crops)
        originals[every.index] = _originals(faces, frames, pairs)[is_new.cumsum() - 1]
    return table.assign(original=pd.array(originals, "str"))


def _originals(faces: pd.DataFrame, frames: _Frames, copies: Array) -> Array:
    numbered = pd.DataFrame({"digest": faces["digest"].to_numpy(), "face": range(len(faces))})
    in_one_photo = numbered.merge(numbered, on="digest")[["face_x", "face_y"]].to_numpy()
    pairs = [copies, frames.same_place(in_one_photo)]
    if "original" in faces:
        firsts = numbered["face"].groupby(faces["original"].to_numpy()).transform("first")
        pairs.append(np.column_stack([numbered["face"], firsts]))
    ends = np.vstack(pairs).T
    links = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(faces),) * 2)
    groups = pd.Series(connected_components(links, directed=False)[1])
    has_company = groups.groupby(numbered["digest"]).transform("nunique") > 1
    names, centres = numbered["digest"].to_numpy(object, copy=True), frames.centres.round(4)
    for face in np.flatnonzero(has_company.groupby(groups).transform("any")):
        name = fingerprint(names[face], centres[face].tolist())
        names[face] = ONE_OF_SEVERAL + name[len(ONE_OF_SEVERAL) :]
    return np.asarray(names[numbered["face"].groupby(groups).transform("first")])


def _confirmed(pairs: Array, rows: Array, frames: _Frames, crops: Crops) -> Array:
    if not len(pairs):
        return pairs
    # Neighbouring rows are read together.
    pairs = pairs[np.lexsort(np.sort(rows[pairs] // BLOCK_PICTURES).T)]
    parts = [part.ravel() for part in row_groups(pairs)]
    distinct, places = zip(*(np.unique(rows[p], return_inverse=True) for p in parts), strict=True)
    verdicts = map_rows(_STAGE, _confirm, crops(distinct), places, [frames.take(p) for p in parts])
    return np.asarray(pairs[np.concatenate(compute_blocks(_STAGE, verdicts))])


def _proposed(small: Array, frames: _Frames) -> Array:
    """Pairs (pairs, 2) whose thumbnails agree; a few for each face, however many are alike."""
    count, edge = len(small), frames.margin // _CELL
    boxes = small[:, edge : edge + _CELLS[0], edge : edge + _CELLS[1]]
    keys = np.concatenate([_pooled(block).astype(np.int16) for block in row_groups(boxes)])
    found = map_tasks(_STAGE, _nearest_in_tree, range(_TREES), keys)
    pairs = np.stack(np.divmod(np.unique(np.concatenate(found)), count), axis=1)
    gaps = np.concatenate([_rough_gaps(*frames.boxes(small, p, _CELL)) for p in row_groups(pairs)])
    pairs, gaps = pairs[gaps < 1], gaps[gaps < 1]
    ranks = pd.Series(gaps.repeat(2)).groupby(pairs.ravel()).rank("first").to_numpy()
    closest = pairs[(ranks.reshape(-1, 2) <= _PARTNERS).any(axis=1)]
    # The closest alone could split many copies of one image into several groups.
    spanning = minimum_spanning_tree(coo_array((1 + gaps, tuple(pairs.T)), shape=(count, count)))
    return np.unique(np.sort(np.vstack([closest, np.transpose(spanning.nonzero())])), axis=0)


def _pooled(boxes: Array) -> Array:
    sums: Array = boxes.reshape(len(boxes), -1, 2, _CELLS[1] // 2, 2).sum(axis=(2, 4))
    return sums.reshape(len(boxes), -1)


def _nearest_in_tree(seed: int, keys: Array) -> Array:
    """Halve the faces again and again along random directions, and pair those that end up close.

    Each face gets its nearest on either side. A pair is ``lower * faces + higher``.
    """
    rng, count = np.random.default_rng(seed), len(keys)
    order = places = np.arange(count)
    for level in range((count // _WINDOW).bit_length() + 1):
        along = keys @ rng.choice(np.array([-1, 1], np.int32), keys.shape[1])
        order = order[np.lexsort((along[order], (places << level) // count))]
    found, keys = [], keys[order].astype(np.int32)
    for steps in (np.arange(1, _WINDOW + 1), -np.arange(1, _WINDOW + 1)):
        steps = steps[: count - 1]
        gaps = [np.square(keys - np.roll(keys, -step, axis=0)).sum(axis=1) for step in steps]
        others = order[(places + steps[np.argmin(gaps, axis=0)]) % count]
        found.append(np.minimum(order, others) * count + np.maximum(order, others))
    return np.unique(found)


def _rough_gaps(first: Array, second: Array) -> Array:
    """Under 1 where two thumbnails may be of copies."""
    first, second = _pooled(first) / 4, _pooled(second) / 4
    return np.asarray(_size(first - second) / (_ROUGH_LEVELS + _ROUGH_SHARE * first.std(axis=1)))


def _confirm(crops: Array, places: Array, frames: _Frames) -> Array:
    """Whether each two rows are copies: their coarse waves, which copying keeps, must agree."""
    images, pairs = crops[places], np.arange(len(places)).reshape(-1, 2)
    first, second = frames.boxes(images, pairs)
    areas = abs(np.linalg.det(frames.to_photo[..., :2])) * frames.sizes.prod(axis=1)
    zoom = areas[pairs].min(axis=1) ** -0.5
    is_resized = np.ptp(frames.sizes[pairs], axis=1).any(axis=1)
    gaps, most_shift = _waves(first - second), _MOST_SHIFT * zoom * is_resized
    for slopes in map(_waves, np.gradient(first + second, 2, axis=(1, 2))):
        shift = (gaps * slopes).sum(axis=1) / (np.square(slopes).sum(axis=1) + 1e-9)
        gaps -= shift.clip(-most_shift, most_shift)[:, None] * slopes
    gap, detail = _size(gaps), _size(_waves(first)[:, _IS_DETAIL])
    allowed = _LEVELS + _LEVELS_PER_ZOOM * zoom + _SHARE * detail
    agree: Array = (gap < allowed) & (gap + 0.01 < _MOST_SHARE * detail)
    noisy = agree & ~is_resized & (gap > _LEAST_NOISE * zoom)
    agree[noisy] = _one_sidedness(first[noisy], second[noisy]) > _CHANCE * zoom[noisy].clip(1)
    return agree


def _one_sidedness(first: Array, second: Array) -> Array:
    """How far, tile by tile, one of two boxes has finer grain than the other.

    Compression wipes grain out here and adds ripples there. Each exposure has as much of its own.
    """
    gap, both = (x - gaussian_filter(x, 1, axes=(1, 2)) for x in (first - second, first + second))
    shared, gaps, boths = (
        x.reshape(-1, FACE_BOX[0] // 16, 16, FACE_BOX[1] // 16, 16).sum(axis=(2, 4))
        for x in (gap * both, gap**2, both**2)
    )
    return np.asarray(np.sqrt((shared**2 / (gaps * boths + 1e-6)).mean(axis=(1, 2))))


def _waves(boxes: Array) -> Array:
    """The cosine waves that a thumbnail could hold, in grey levels."""
    waves = dctn(boxes, axes=(1, 2), norm="ortho")[:, : _CELLS[0], : _CELLS[1]]
    return np.asarray(waves.reshape(len(boxes), -1) / _CELL)


def _size(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.square(rows).mean(axis=1)))
