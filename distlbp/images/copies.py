"""Finding the faces that are resized or recompressed copies of one another.

1. A k-d tree gives each face the few others whose thumbnails have the nearest low frequencies.
2. The thumbnails of those pairs are compared, which leaves few.
3. Tasks compare the crops of the pairs that are left, which decides.

Two faces are compared where they show the same part of their photos, so it does not matter that
the eyes of a copy were marked a little differently.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd

from distlbp.arrays import Array, sorted_distinct
from distlbp.faces import BOX_EYES, FACE_BOX, MARGIN
from distlbp.fingerprints import fingerprint
from distlbp.images.hashes import (
    CELL,
    NEIGHBOURS,
    THUMBNAIL_BOX,
    central_box,
    dct_coefficients,
    dct_matrix,
    nearest_neighbours,
)
from distlbp.images.pictures import BLOCK_PICTURES, lazy_column
from distlbp.kernels.warp import (
    compose,
    determinants,
    invert,
    resize_transform,
    similarity_transform,
    warp,
)
from distlbp.runtime.tasks import compute_blocks, map_rows, thread_count
from distlbp.stores.samples import source_boxes, source_landmarks
from distlbp.variables import ONE_OF_SEVERAL

if TYPE_CHECKING:
    import dask.array as da

#: Gives the lazy crops of some rows of a table, in blocks of so many rows.
CropReader: TypeAlias = Callable[[Array, int], "da.Array"]

STAGE = "check for copies"

#: The tree is built on this many of a thumbnail's lowest DCT coefficients.
_KEY_LENGTH = 24
#: The keys of copies are at most so many grey levels apart, even if their eyes are marked badly.
_KEY_RADIUS = 20.0
#: The thumbnails of copies differ by at most so many grey levels, and this share of their contrast.
_THUMBNAIL_LEVELS = 2
_THUMBNAIL_SHARE = 0.1
_THUMBNAILS_AT_ONCE = 512

#: The low frequencies of copies differ by at most the sum of: so many grey levels; so many for each
#: time that the smaller picture was enlarged (JPEG at quality 30); and this share of the detail
#: (interpolation).
_LEVELS = 0.3
_LEVELS_PER_ZOOM = 1.5
_DETAIL_SHARE = 0.015
#: Dark and flat images are all alike in grey levels, so they may differ by only this much detail.
_MOST_DETAIL_SHARE = 0.1
_IS_DETAIL = np.array([max(down, across) >= 4 for down, across in np.ndindex(THUMBNAIL_BOX)])
#: Resizing by nearest neighbours moves an image by about a quarter of the smaller one's pixels.
_MOST_SHIFT = 0.3
#: Two exposures of a still scene differ by more grey levels than this, as JPEG does at quality 75.
_LEAST_SENSOR_NOISE = 0.32
#: `_grain_imbalance` stays below this for two exposures.
_CHANCE_IMBALANCE = 0.075
_GRAIN_TILE = 16
_FEWEST_PAIRS_IN_A_TASK = 4

#: Two rows show one face if their centres lie within this share of the smaller one's size.
_SAME_PLACE = 0.4


def find_originals(table: pd.DataFrame, thumbnails: Array, read_crops: CropReader) -> Array:
    """Each row's `original`: equal for the rows that show one face in one picture or its copies.

    It is the digest of the largest copy. If the table has several faces of that picture, each gets
    a name of its own. A failed row gets a blank. The order of the rows does not matter.
    """
    originals = table["digest"].to_numpy(object, copy=True)
    rows, frames = _in_content_order(table, thumbnails, (table["failure"] == "").to_numpy())
    if not len(rows):
        return originals

    # Rows that repeat a face exactly lie next to each other, and count as one.
    digests = originals[rows]
    is_first = np.ones(len(rows), bool)
    is_moved = (frames.to_photo[1:] != frames.to_photo[:-1]).any(axis=(1, 2))
    is_first[1:] = (digests[1:] != digests[:-1]) | is_moved
    digests = digests[is_first]
    frames = frames.take(is_first)

    copies = _find_copies(rows[is_first], frames, thumbnails, read_crops)
    groups = _first_of_groups(len(digests), np.vstack([copies, _same_faces(digests, frames)]))
    originals[rows] = _group_names(groups, digests, frames)[is_first.cumsum() - 1]
    return originals


def merge_originals(
    table: pd.DataFrame, thumbnails: Array, read_crops: CropReader, is_searched: Array
) -> Array:
    """The table's `original`, made equal where the searched rows turn out to hold further copies.

    This is for faces that were ingested apart and then joined. All other names stay as they are.
    """
    originals = table["original"].to_numpy(object)
    rows, frames = _in_content_order(table, thumbnails, is_searched)
    is_first = ~pd.Series(originals[rows]).duplicated().to_numpy()
    names = originals[rows[is_first]]
    copies = _find_copies(rows[is_first], frames.take(is_first), thumbnails, read_crops)
    merged = dict(zip(names, names[_first_of_groups(len(names), copies)], strict=True))
    return np.array([merged.get(name, name) for name in originals], object)


@dataclass(frozen=True)
class _Frames:
    """Where some crops lie in their photos.

    Attributes
    ----------
    to_photo : (faces, 2, 3), from a crop's x and y to shares of its photo's width and height
    sizes : (faces, 2), that width and height in pixels
    margin : of the crops, around the face box
    """

    to_photo: Array
    sizes: Array
    margin: int

    @classmethod
    def of(cls, table: pd.DataFrame, margin: int) -> "_Frames":
        sizes = table[["source_width", "source_height"]].to_numpy(float)
        if margin:
            to_pixels = similarity_transform(BOX_EYES + MARGIN, source_landmarks(table)[:, :2])
        else:
            boxes = source_boxes(table)
            whole_photos = np.hstack([np.zeros_like(sizes), sizes])
            boxes = np.where(np.isnan(boxes), whole_photos, boxes)
            # As `resize_transform` gives it for one box.
            steps = boxes[:, 2:] / FACE_BOX[::-1]
            to_pixels = np.dstack([steps[..., None] * np.eye(2), (steps - 1) / 2 + boxes[:, :2]])
        to_pixels[..., 2] += 0.5  # Shares count from the photo's edge, not from a pixel's centre.
        return cls(to_pixels / sizes[..., None], sizes, margin)

    def take(self, faces: Array) -> "_Frames":
        return _Frames(self.to_photo[faces], self.sizes[faces], self.margin)

    @property
    def centres(self) -> Array:
        """(faces, 2): the centre of each face, in shares of its photo."""
        centre = np.array([FACE_BOX[1] / 2 + self.margin, FACE_BOX[0] / 2 + self.margin, 1])
        return np.asarray((self.to_photo * centre).sum(axis=2))

    @property
    def pixel_areas(self) -> Array:
        """The share of its photo that one pixel of each crop covers."""
        return np.asarray(abs(determinants(self.to_photo)))

    def are_in_same_place(self, pairs: Array) -> Array:
        """Whether the two faces of each pair lie in the same part of their photos."""
        first = self.take(pairs[:, 0])
        second = self.take(pairs[:, 1])
        smaller_width = np.sqrt(np.minimum(first.pixel_areas, second.pixel_areas)) * FACE_BOX[1]
        aspect = np.sqrt(first.sizes / first.sizes[:, ::-1])
        distances = np.linalg.norm((first.centres - second.centres) * aspect, axis=1)
        return np.asarray(distances < _SAME_PLACE * smaller_width)

    def view_as(self, others: "_Frames", images: Array, cell: int = 1) -> Array:
        """From each of these faces' images, the part of the photo that is the other's face box.

        The images are the crops, or thumbnails whose pixels are cells of this side.
        """
        image_to_crop = resize_transform((cell, cell), (1, 1))
        box_to_crop = image_to_crop + np.array([0, 0, others.margin])
        image_to_photo = compose(self.to_photo, image_to_crop)
        box_to_image = compose(invert(image_to_photo), compose(others.to_photo, box_to_crop))
        return warp(images, box_to_image, (FACE_BOX[0] // cell, FACE_BOX[1] // cell))


def _in_content_order(
    table: pd.DataFrame, thumbnails: Array, is_chosen: Array
) -> tuple[Array, _Frames]:
    """The chosen rows and their frames: by the photo's area, largest first, and then by content."""
    rows = np.flatnonzero(is_chosen)
    margin = 0 if thumbnails.shape[1:] == THUMBNAIL_BOX else MARGIN
    frames = _Frames.of(table.iloc[rows], margin)
    digest_ranks = table["digest"].iloc[rows].rank(method="dense").to_numpy()
    centres = frames.centres
    order = np.lexsort([frames.pixel_areas, *centres.T, digest_ranks, -frames.sizes.prod(axis=1)])
    return rows[order], frames.take(order)


def _same_faces(digests: Array, frames: _Frames) -> Array:
    """The pairs (pairs, 2) that come from one photo and lie in the same part of it."""
    faces = pd.DataFrame({"digest": digests, "face": np.arange(len(digests))})
    faces = faces[faces["digest"].duplicated(keep=False)]
    pairs = faces.merge(faces, on="digest")[["face_x", "face_y"]].to_numpy()
    return np.asarray(pairs[frames.are_in_same_place(pairs)])


def _first_of_groups(count: int, pairs: Array) -> Array:
    """For each face, the first of the faces that the pairs connect it to."""
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, labels = connected_components(links, directed=False)
    _, firsts = np.unique(labels, return_index=True)
    return np.asarray(firsts[labels])


def _group_names(groups: Array, digests: Array, frames: _Frames) -> Array:
    """Each face's group, named by its first face. Groups that share a photo need new names."""
    photos = pd.factorize(digests)[0]
    shares_photo = pd.Series(groups).groupby(photos).transform("nunique").to_numpy() > 1
    names = digests.copy()
    firsts = np.unique(groups[shares_photo])
    for face, centre in zip(firsts, frames.take(firsts).centres.round(4), strict=True):
        name = fingerprint(digests[face], centre.tolist())
        names[face] = ONE_OF_SEVERAL + name[len(ONE_OF_SEVERAL) :]
    return np.asarray(names[groups])


def _find_copies(rows: Array, frames: _Frames, thumbnails: Array, read_crops: CropReader) -> Array:
    """Pairs (pairs, 2) of positions in `rows` that are copies, enough to connect each group."""
    copies = np.empty((0, 2), np.int64)
    if len(rows) < 2:
        return copies
    keys = _keys(thumbnails, rows)
    targets = queries = np.arange(len(rows))
    while len(queries):
        candidates = _candidates(queries, targets, keys, rows, frames, thumbnails)
        found = _confirm(candidates, rows, frames, read_crops)
        copies = np.vstack([copies, found])
        # A large group fills its members' lists of neighbours, and so may hide further copies.
        # It is searched again, with one face standing for each group.
        groups = _first_of_groups(len(rows), copies)
        targets = sorted_distinct(groups)
        grown = sorted_distinct(groups[found[:, 0]])
        queries = grown[np.bincount(groups)[grown] >= NEIGHBOURS]
    return copies


def _keys(thumbnails: Array, rows: Array) -> Array:
    """float64 (rows, `_KEY_LENGTH`): the points of the tree."""
    keys = np.empty((len(rows), _KEY_LENGTH))
    for start in range(0, len(rows), _THUMBNAILS_AT_ONCE):
        part = slice(start, start + _THUMBNAILS_AT_ONCE)
        keys[part] = dct_coefficients(thumbnails[rows[part]])[:, :_KEY_LENGTH]
    # A tree cannot split equal points, so many flat images would make it quadratic.
    keys[:, 0] += np.linspace(0, 1e-3, len(rows))
    return keys


def _candidates(
    queries: Array, targets: Array, keys: Array, rows: Array, frames: _Frames, thumbnails: Array
) -> Array:
    """The distinct pairs of a query and one of its neighbours whose thumbnails agree."""
    target_keys = keys[targets]
    query_keys = target_keys if queries is targets else keys[queries]
    found = []
    for near in nearest_neighbours(query_keys, target_keys, _KEY_RADIUS):
        pairs = np.sort(np.column_stack([queries[near[:, 0]], targets[near[:, 1]]]), axis=1)
        distances = np.linalg.norm(keys[pairs[:, 0]] - keys[pairs[:, 1]], axis=1)
        pairs = pairs[(pairs[:, 0] != pairs[:, 1]) & (distances < _KEY_RADIUS)]
        pairs = pairs[frames.are_in_same_place(pairs)]
        found.append(pairs[_thumbnails_agree(pairs, rows, frames, thumbnails)])
    return np.unique(np.vstack(found), axis=0)


def _thumbnails_agree(pairs: Array, rows: Array, frames: _Frames, thumbnails: Array) -> Array:
    first, second = pairs.T
    boxes = central_box(thumbnails[rows[first]], THUMBNAIL_BOX)
    views = frames.take(second).view_as(frames.take(first), thumbnails[rows[second]], CELL)
    # Resampling blurs a thumbnail, which matters little to the means of 2 × 2 pixels.
    coarse = _halved(boxes)
    gaps = _root_mean_square(coarse - _halved(views))
    return np.asarray(gaps < _THUMBNAIL_LEVELS + _THUMBNAIL_SHARE * coarse.std(axis=1))


def _halved(boxes: Array) -> Array:
    """float32 (faces, values): the means of 2 × 2 pixels."""
    count, height, width = boxes.shape
    strips = np.add(boxes[:, ::2], boxes[:, 1::2], dtype=np.float32)
    strips = strips.reshape(count, height // 2 * width)
    return np.asarray((strips[:, ::2] + strips[:, 1::2]) / 4)


def _confirm(pairs: Array, rows: Array, frames: _Frames, read_crops: CropReader) -> Array:
    """Those pairs whose crops show them to be copies."""
    if not len(pairs):
        return pairs
    # Rows that are stored together are read together.
    pairs = pairs[np.lexsort((rows[pairs] // BLOCK_PICTURES).T)]
    # Two rows may take two whole chunks to read, so even a few pairs are shared out.
    length = min(max(len(pairs) // thread_count() + 1, _FEWEST_PAIRS_IN_A_TASK), BLOCK_PICTURES)
    are_copies = map_rows(
        STAGE,
        _are_copies,
        np.empty(0, bool),
        read_crops(rows[pairs[:, 0]], length),
        read_crops(rows[pairs[:, 1]], length),
        lazy_column(frames.to_photo[pairs], length),
        lazy_column(frames.sizes[pairs], length),
    )
    return np.asarray(pairs[np.concatenate(compute_blocks(STAGE, are_copies))])


def _are_copies(crops: Array, other_crops: Array, to_photo: Array, sizes: Array) -> Array:
    """Whether each crop and the other are copies, whose low frequencies agree.

    `to_photo` and `sizes` are those of `_Frames`, with a second axis for the crop and the other.
    """
    margin = (crops.shape[1] - FACE_BOX[0]) // 2
    frames = _Frames(to_photo[:, 0], sizes[:, 0], margin)
    others = _Frames(to_photo[:, 1], sizes[:, 1], margin)
    first = central_box(crops, FACE_BOX).astype(float)
    second = others.view_as(frames, other_crops).astype(float)
    # How many times the smaller of the two pictures was enlarged to make its crop.
    source_pixels = [each.pixel_areas * each.sizes.prod(axis=1) for each in (frames, others)]
    zoom = np.minimum(*source_pixels) ** -0.5
    is_resized = (frames.sizes != others.sizes).any(axis=1)

    gaps = _low_frequency_dct(first - second)
    # A slight shift adds a multiple of the gradient, which is fitted and taken away.
    most_shift = np.where(is_resized, _MOST_SHIFT * zoom, 0)
    for gradient in np.gradient((first + second) / 2, axis=(1, 2)):
        slopes = _low_frequency_dct(gradient)
        shift = (gaps * slopes).sum(axis=1) / (np.square(slopes).sum(axis=1) + 1e-9)
        gaps -= shift.clip(-most_shift, most_shift)[:, None] * slopes

    gap = _root_mean_square(gaps)
    detail = _root_mean_square(_low_frequency_dct(first)[:, _IS_DETAIL])
    allowed = _LEVELS + _LEVELS_PER_ZOOM * zoom + _DETAIL_SHARE * detail
    agree: Array = (gap < allowed) & (gap + 0.01 < _MOST_DETAIL_SHARE * detail)

    may_be_exposures = agree & ~is_resized & (gap > _LEAST_SENSOR_NOISE * zoom)
    if may_be_exposures.any():
        imbalance = _grain_imbalance(first[may_be_exposures], second[may_be_exposures])
        agree[may_be_exposures] = imbalance > _CHANCE_IMBALANCE * zoom[may_be_exposures].clip(1)
    return agree


def _grain_imbalance(first: Array, second: Array) -> Array:
    """How much more fine grain one of two boxes has than the other, tile by tile.

    Compression wipes out grain here and adds ripples there. Two exposures have equally much.
    """
    from scipy.ndimage import gaussian_filter

    def grain(boxes: Array) -> Array:
        return np.asarray(boxes - gaussian_filter(boxes, 1, axes=(1, 2)))

    def tile_sums(boxes: Array) -> Array:
        down, across = (side // _GRAIN_TILE for side in FACE_BOX)
        return np.asarray(boxes.reshape(-1, down, _GRAIN_TILE, across, _GRAIN_TILE).sum((2, 4)))

    # The difference correlates with the sum only as far as the two variances differ.
    difference = grain(first - second)
    total = grain(first + second)
    variances = tile_sums(difference**2) * tile_sums(total**2)
    squared_correlations = tile_sums(difference * total) ** 2 / (variances + 1e-6)
    return np.asarray(np.sqrt(squared_correlations.mean(axis=(1, 2))))


def _low_frequency_dct(boxes: Array) -> Array:
    """The frequencies that a thumbnail could hold, scaled as that thumbnail's orthonormal DCT."""
    down = dct_matrix(THUMBNAIL_BOX[0], FACE_BOX[0])
    across = dct_matrix(THUMBNAIL_BOX[1], FACE_BOX[1])
    coefficients = (down @ boxes @ across.T).reshape(len(boxes), -1)
    return np.asarray(coefficients * np.sqrt(coefficients.shape[1]))


def _root_mean_square(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.square(rows).mean(axis=1)))
