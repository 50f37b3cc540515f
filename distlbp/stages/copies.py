"""Finding the images that are resized or recompressed copies of one another.

Thumbnails propose a few partners for each face, and the crops decide. Two crops are compared
where they show the same part of their photos, however their eyes were marked.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distlbp.arrays import Array
from distlbp.faces import FACE_BOX
from distlbp.fingerprints import fingerprint
from distlbp.runtime.tasks import thread_count
from distlbp.stages.crops import Crops as Crops
from distlbp.stages.crops import StoredCrops
from distlbp.stages.frames import FRAME_COLUMNS, Frames
from distlbp.stages.pictures import BLOCK_PICTURES, row_groups
from distlbp.stages.thumbnails import CELLS, STAGE, is_aligned, proposed, thumbnails
from distlbp.stores.faces import source_places
from distlbp.stores.samples import Samples, Stored
from distlbp.stores.shelf import NO_SHELF, Parcel, Shelf, stacked
from distlbp.variables import ONE_OF_SEVERAL

#: The most by which the coarse waves of copies differ: grey levels, more for each time that the
#: smaller image was enlarged (JPEG at quality 30), and a share of the detail (interpolation).
_LEVELS, _LEVELS_PER_ZOOM, _SHARE = 0.3, 1.5, 0.015
#: Dark and flat images are all alike in grey levels, so their detail must agree too.
_MOST_SHARE = 0.1
_IS_DETAIL = np.array([max(y, x) >= 4 for y, x in np.ndindex(CELLS)])
#: Resizing by nearest neighbours moves an image by a quarter of the smaller one's pixels.
_MOST_SHIFT = 0.3
#: Two exposures of a still scene differ by more than JPEG does at quality 75, and by chance alone.
_LEAST_NOISE, _CHANCE = 0.32, 0.075
_FEWEST_PAIRS = 4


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
    return StoredCrops(faces.array, faces.rows)


def read_thumbnails(crops: Crops, groups: Sequence[Array], shelf: Shelf) -> list[Parcel]:
    return crops.map(STAGE, _put_thumbnails, groups, [shelf] * len(groups))


def _put_thumbnails(shelf: Shelf, crops: Array) -> Parcel:
    return shelf.put(thumbnails(crops))


def with_originals(
    table: pd.DataFrame,
    crops: Crops,
    small: Sequence[Parcel] | None = None,
    shelf: Shelf = NO_SHELF,
) -> pd.DataFrame:
    """Add `original`, which is equal for the rows that show one face in one picture or its copies.

    It is the digest of the largest copy, unless the table has several faces of that picture.
    Rows that share an `original` already stay together. `small` holds the `thumbnails` of all
    rows, if they are at hand.
    """
    if small is None:
        small = read_thumbnails(crops, row_groups(np.arange(len(table))), shelf)
    every = table.filter(["digest", "original", "failure", *FRAME_COLUMNS]).reset_index(drop=True)
    order, is_new, is_repeated = _by_content(every, small)
    # Positions in `names` stand for the texts, which are slow to move. Most keep their digest.
    rows, names = order[is_new], every["digest"].astype(str)
    name_of_face, name_of_row = rows.copy(), np.arange(len(every))
    if len(rows) > 1:
        pairs = proposed(small, every.filter(FRAME_COLUMNS), rows, shelf)
        is_linked = is_repeated[is_new]
        is_linked[pairs] = True
        if "original" in every:
            is_linked |= every["original"].iloc[rows].duplicated(keep=False).to_numpy()
        if len(linked := np.flatnonzero(is_linked)):
            faces, pairs = every.iloc[rows[linked]], np.searchsorted(linked, pairs)
            frames = Frames.of(faces, is_aligned(small))
            pairs = _confirmed(frames.same_place(pairs), rows[linked], frames, crops)
            names = pd.concat([names, pd.Series(_originals(faces, frames, pairs), dtype=str)])
            name_of_face[linked] = len(every) + np.arange(len(linked))
    name_of_row[order] = name_of_face[is_new.cumsum() - 1]
    return table.assign(original=names.array.take(name_of_row))


def _by_content(table: pd.DataFrame, small: Sequence[Parcel]) -> tuple[Array, Array, Array]:
    """The usable rows in the order of their content, so that the order of the rows does not matter.

    Also whether each is the first of its kind, and whether another has its digest.
    """
    usable = np.flatnonzero(table["failure"] == "")
    keys = table.assign(area=-table["source_width"] * table["source_height"])[["area", "digest"]]
    ascending = [(name, "ascending") for name in keys]
    by_area = pc.sort_indices(pa.table(dict(keys.iloc[usable])), ascending).to_numpy()
    order, is_new = usable[by_area], np.ones(len(usable), bool)
    is_repeated = keys["digest"].iloc[usable].duplicated(keep=False).to_numpy()[by_area]
    if len(rows := order[is_repeated]):
        ties = table.iloc[rows].assign(
            area=keys["area"].to_numpy()[rows],
            thumbnail=[each.tobytes() for each in stacked(small, rows)],
            place=[each.tobytes().hex() for each in source_places(table.iloc[rows])],
        )
        kind = ["digest", "thumbnail", "place", *table.filter(["original"])]
        ties = ties.sort_values(["area", *kind])
        order[is_repeated], is_new[is_repeated] = ties.index, ~ties.duplicated(kind)
    return order, is_new, is_repeated


def _originals(faces: pd.DataFrame, frames: Frames, copies: Array) -> Array:
    numbered = pd.DataFrame({"digest": faces["digest"].to_numpy(), "face": range(len(faces))})
    in_one_photo = numbered.merge(numbered, on="digest")[["face_x", "face_y"]].to_numpy()
    pairs = [copies, frames.same_place(in_one_photo)]
    if "original" in faces:
        firsts = numbered["face"].groupby(faces["original"].to_numpy()).transform("first")
        pairs.append(np.column_stack([numbered["face"], firsts]))
    groups = pd.Series(_components(len(faces), np.vstack(pairs)))
    has_company = groups.groupby(numbered["digest"]).transform("nunique") > 1
    names, centres = numbered["digest"].to_numpy(object, copy=True), frames.centres.round(4)
    for face in np.flatnonzero(has_company.groupby(groups).transform("any")):
        name = fingerprint(names[face], centres[face].tolist())
        names[face] = ONE_OF_SEVERAL + name[len(ONE_OF_SEVERAL) :]
    return np.asarray(names[numbered["face"].groupby(groups).transform("first")])


def _components(count: int, pairs: Array) -> Array:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1])


def _confirmed(pairs: Array, rows: Array, frames: Frames, crops: Crops) -> Array:
    if not len(pairs):
        return pairs
    # Neighbouring rows are read together.
    pairs = pairs[np.lexsort(np.sort(rows[pairs] // BLOCK_PICTURES).T)]
    # Two rows may take two whole chunks to read, so even a few pairs are shared out.
    length = np.clip(-(-len(pairs) // thread_count()), _FEWEST_PAIRS, BLOCK_PICTURES)
    parts = [part.ravel() for part in row_groups(pairs, int(length))]
    distinct, places = zip(*(np.unique(rows[p], return_inverse=True) for p in parts), strict=True)
    items = list(zip(places, map(frames.take, parts), strict=True))
    return np.asarray(pairs[np.concatenate(crops.map(STAGE, _confirm, distinct, items))])


def _confirm(item: tuple[Array, Frames], crops: Array) -> Array:
    """Whether each two rows are copies: their coarse waves, which copying keeps, must agree."""
    places, frames = item
    images, pairs = crops[places], np.arange(len(places)).reshape(-1, 2)
    first = (views := frames.views()).boxes(images[::2]).astype(float)
    second = views.counterparts(images, pairs[:, 1], views.to_photo[::2]).astype(float)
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
    if noisy.any():
        agree[noisy] = _one_sidedness(first[noisy], second[noisy]) > _CHANCE * zoom[noisy].clip(1)
    return agree


def _one_sidedness(first: Array, second: Array) -> Array:
    """How far, tile by tile, one of two boxes has finer grain than the other.

    Compression wipes grain out here and adds ripples there. Each exposure has as much of its own.
    """
    from scipy.ndimage import gaussian_filter

    gap, both = (x - gaussian_filter(x, 1, axes=(1, 2)) for x in (first - second, first + second))
    shared, gaps, boths = (
        x.reshape(-1, FACE_BOX[0] // 16, 16, FACE_BOX[1] // 16, 16).sum(axis=(2, 4))
        for x in (gap * both, gap**2, both**2)
    )
    return np.asarray(np.sqrt((shared**2 / (gaps * boths + 1e-6)).mean(axis=(1, 2))))


def _waves(boxes: Array) -> Array:
    """The cosine waves that a thumbnail could hold, in grey levels."""
    down, across = map(_cosines, CELLS, FACE_BOX)
    return np.asarray((down @ boxes @ across.T).reshape(len(boxes), -1))


@cache
def _cosines(count: int, length: int) -> Array:
    """The first rows of the orthonormal DCT-II, scaled as if the length were `count`."""
    phases = np.outer(np.arange(count), np.arange(length) + 0.5) * np.pi / length
    scales = np.sqrt(np.where(np.arange(count), 2, 1) * count) / length
    return np.asarray(np.cos(phases) * scales[:, None])


def _size(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.square(rows).mean(axis=1)))
