"""Finding the images that are resized or recompressed copies of one another.

Thumbnails propose a few partners for each face, and the crops decide. Two crops are compared
where they show the same part of their photos, however their eyes were marked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from distlbp.arrays import Array
from distlbp.faces import BOX_EYES, FACE_BOX, MARGIN
from distlbp.kernels.warp import compose, resize_transform, similarity_transform, warp
from distlbp.runtime.tasks import MOST_TASKS, batches, map_tasks
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.faces import source_boxes, source_landmarks
from distlbp.stores.samples import Samples, Stored

#: Gives the crops of some rows of a table.
Crops = Callable[[Array], Array]

_STAGE = "check for copies"
_BLOCK = 256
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
    return partial(_take, faces.array, faces.rows)


def _take(array: ChunkedArray, rows: Array, positions: Array) -> Array:
    return array.take(rows[positions])


def thumbnails(crops: Array) -> Array:
    cells = crops.reshape(len(crops), -1, _CELL, crops.shape[2] // _CELL, _CELL)
    sums = cells.sum(axis=2, dtype=np.uint16).sum(axis=3)
    return np.asarray((sums + _CELL**2 // 2) // _CELL**2, np.uint8)


def with_originals(table: pd.DataFrame, crops: Crops, small: Array | None = None) -> pd.DataFrame:
    """Add `original`: the digest of the largest among each image's copies.

    `small` holds the `thumbnails` of all rows, if they are at hand.
    """
    if small is None:
        blocks = batches(range(len(table)), min(-(-len(table) // _BLOCK), MOST_TASKS))
        small = np.concatenate(map_tasks(_STAGE, _read_thumbnails, blocks, crops))
    # In the order of their content, so that the order of the rows does not matter.
    faces = table.reset_index(drop=True).assign(
        area=(table["source_width"] * table["source_height"]).to_numpy(),
        thumbnail=[each.tobytes() for each in small],
    )
    faces = faces[faces["failure"] == ""].drop_duplicates(["digest", "thumbnail"])
    faces = faces.sort_values(["area", "digest", "thumbnail"], ascending=[False, True, True])
    if len(faces) < 2:
        return table.assign(original=table["digest"])
    rows = faces.index.to_numpy()
    frames = _Frames.of(faces, aligned=small.shape[1:] != _CELLS)
    pairs = _proposed(small[rows], frames)
    # Neighbouring rows are read together.
    pairs = pairs[np.lexsort(np.sort(rows[pairs] // _BLOCK).T)]
    work = [(rows[part.ravel()], frames.take(part.ravel())) for part in _blocks(pairs)]
    pairs = pairs[np.concatenate([np.zeros(0, bool), *map_tasks(_STAGE, _confirm, work, crops)])]
    images, digests = pd.factorize(faces["digest"])
    links = coo_array((np.ones(len(pairs)), tuple(images[pairs].T)), shape=(len(digests),) * 2)
    groups = connected_components(links, directed=False)[1]
    originals = pd.Series(digests, digests).groupby(groups).transform("first")
    return table.assign(original=table["digest"].map(originals).fillna(""))


def _blocks(items: Array) -> list[Array]:
    return [items[start : start + _BLOCK] for start in range(0, len(items), _BLOCK)]


def _read_thumbnails(rows: Sequence[int], crops: Crops) -> Array:
    return np.concatenate([thumbnails(crops(block)) for block in _blocks(np.array(rows))])


def _proposed(small: Array, frames: _Frames) -> Array:
    """Pairs (pairs, 2) whose thumbnails agree; a few for each face, however many are alike."""
    count, edge = len(small), frames.margin // _CELL
    boxes = small[:, edge : edge + _CELLS[0], edge : edge + _CELLS[1]]
    keys = np.concatenate([_pooled(block).astype(np.int16) for block in _blocks(boxes)])
    found = map_tasks(_STAGE, _nearest_in_tree, range(_TREES), keys)
    pairs = np.stack(np.divmod(np.unique(np.concatenate(found)), count), axis=1)
    gaps = np.concatenate([_rough_gaps(*frames.boxes(small, p, _CELL)) for p in _blocks(pairs)])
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
        along = keys @ rng.choice(np.int32([-1, 1]), keys.shape[1])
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


def _confirm(work: tuple[Array, _Frames], crops: Crops) -> Array:
    """Whether each two rows are copies: their coarse waves, which copying keeps, must agree."""
    rows, frames = work
    distinct, places = np.unique(rows, return_inverse=True)
    images, pairs = crops(distinct)[places], np.arange(len(rows)).reshape(-1, 2)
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
