"""Thumbnails and perceptual hashes of faces, which change little when a photo is saved again.

A hash has 28 bytes, taken from the DCT of the face box's thumbnail:

- 1 byte says whether the face was aligned by its eyes.
- 12 bytes hold the lowest coefficients, in grey levels. They show the lighting, but no features.
- 120 bits each say whether two of the other coefficients have the same sign. The signs themselves
  would give a blurred picture of the face, but these parities leave every sign unknown.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import FACE_BOX

#: The side of a thumbnail's pixel, in pixels of the crop.
CELL = 8
#: The height and width of the face box in a thumbnail.
THUMBNAIL_BOX = (FACE_BOX[0] // CELL, FACE_BOX[1] // CELL)
#: How many of its nearest neighbours a face is compared with, however many faces are alike.
NEIGHBOURS = 8

_LEVEL_COUNT = 12
_BIT_COUNT = 120
_HASH_BYTES = 1 + _LEVEL_COUNT + _BIT_COUNT // 8
_LEVELS = slice(1, 1 + _LEVEL_COUNT)
_BITS = slice(1 + _LEVEL_COUNT, None)
#: A regular expression for a hash, or for the blank of a face that has none.
HASH_PATTERN = f"([0-9a-f]{{{2 * _HASH_BYTES}}})?"

#: Cosines are rounded to multiples of 1 / this, so that the transform is exact on every CPU.
_COSINE_SCALE = 1024
#: `KDTree.query`'s `eps`. An exact search would be far from linear in so many dimensions.
_APPROXIMATION = 6.0
_QUERIES_AT_ONCE = 2048


class _Tolerance(NamedTuple):
    """The most by which the hashes of copies differ."""

    #: The Euclidean distance between their lowest coefficients, in grey levels.
    levels: float
    bits: int


#: By whether the faces are aligned. Those get more room, since a copy's eyes are marked or detected
#: anew, which moves its crop. Chosen on the training subjects of ORL, Yale B and LFW.
_TOLERANCES = {False: _Tolerance(levels=2.5, bits=15), True: _Tolerance(levels=4.0, bits=24)}


def make_thumbnails(crops: Array) -> Array:
    """The rounded means of cells of 8 × 8 pixels: uint8 (faces, height / 8, width / 8)."""
    count, height, width = crops.shape
    strips = crops.reshape(count, height // CELL, CELL, width).sum(axis=2, dtype=np.uint16)
    # For a short last axis, `einsum` takes half the time of `sum`.
    sums = np.einsum("frcx->frc", strips.reshape(count, height // CELL, width // CELL, CELL))
    return np.asarray((sums + CELL**2 // 2) // CELL**2, np.uint8)


def perceptual_hashes(thumbnails: Array) -> list[str]:
    """The hash of each thumbnail, in hexadecimal."""
    coefficients = dct_coefficients(central_box(thumbnails, THUMBNAIL_BOX))
    levels = np.rint(coefficients[:, :_LEVEL_COUNT])
    levels[:, 1:] += 128  # The first is the mean grey level. The others have a sign.
    is_positive = coefficients[:, _LEVEL_COUNT:] > 0
    parities = is_positive[:, :_BIT_COUNT] ^ is_positive[:, _BIT_COUNT:]

    hashes = np.empty((len(thumbnails), _HASH_BYTES), np.uint8)
    hashes[:, 0] = thumbnails.shape[1:] != THUMBNAIL_BOX  # Only aligned crops have a margin.
    hashes[:, _LEVELS] = levels.clip(0, 255)
    hashes[:, _BITS] = np.packbits(parities, axis=1)
    return [row.tobytes().hex() for row in hashes]


def is_copy_of_any(hashes: Iterable[str], training_hashes: Iterable[str]) -> Array:
    """Whether each face is a training face, or a resized or recompressed copy of one.

    A blank hash matches nothing. The time grows nearly linearly with the number of faces.
    """
    return np.asarray(match_hashes(hashes, training_hashes) >= 0)


def match_hashes(hashes: Iterable[str], others: Iterable[str]) -> Array:
    """For each hash, the position of another that it is a copy of, or -1."""
    query_texts = pd.Series(list(hashes), dtype=str)
    matches = np.full(len(query_texts), -1)
    query_texts = query_texts[query_texts != ""]
    target_texts = pd.Series(list(others), dtype=str).drop_duplicates().sort_values()
    target_texts = target_texts[target_texts != ""]

    for is_aligned, tolerance in _TOLERANCES.items():
        first_byte = f"{is_aligned:02x}"
        queries = query_texts[query_texts.str.startswith(first_byte)]
        targets = target_texts[target_texts.str.startswith(first_byte)]
        for pairs in _similar_pairs(_decode(queries), _decode(targets), tolerance):
            matches[queries.index[pairs[:, 0]]] = targets.index[pairs[:, 1]]
    return matches


def nearest_neighbours(queries: Array, targets: Array, radius: float) -> Iterator[Array]:
    """Batches of positions (pairs, 2): each query with about its nearest `NEIGHBOURS` targets.

    Both are floats (points, dimensions). Targets beyond the radius may be left out.
    """
    if not len(queries) or not len(targets):
        return
    from scipy.spatial import KDTree

    tree = KDTree(targets, balanced_tree=False)
    # Queries that are near each other walk the same branches, which then stay in the cache.
    order = (tree if queries is targets else KDTree(queries, balanced_tree=False)).indices
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        rows = order[start : start + _QUERIES_AT_ONCE]
        _, nearest = tree.query(
            queries[rows],
            k=NEIGHBOURS,
            eps=_APPROXIMATION,
            # The approximation shrinks the bound by this factor wherever it skips a branch.
            distance_upper_bound=radius * (1 + _APPROXIMATION),
        )
        is_found = nearest < len(targets)
        yield np.column_stack([rows[is_found.nonzero()[0]], nearest[is_found]])


def central_box(images: Array, shape: tuple[int, int]) -> Array:
    """Crops or thumbnails (faces, height, width) without the margin around a box of this shape."""
    margin = (images.shape[1] - shape[0]) // 2
    return images[:, margin : margin + shape[0], margin : margin + shape[1]]


def dct_matrix(count: int, length: int) -> Array:
    """The first `count` rows of the DCT-II of a length, scaled to give grey levels.

    The first coefficient is then the mean, and the squares of all others add up to the variance.
    """
    phases = np.outer(np.arange(count), np.arange(length) + 0.5) * np.pi / length
    matrix: Array = np.cos(phases) / length
    matrix[1:] *= np.sqrt(2)
    return matrix


def dct_coefficients(thumbnails: Array) -> Array:
    """float64 (faces, pixels): the DCT of each in grey levels, the lowest frequencies first."""
    count, height, width = thumbnails.shape
    # These are products and sums of whole numbers, so neither the batch nor the CPU changes them.
    transformed = _whole_cosines(height) @ thumbnails.astype(float) @ _whole_cosines(width).T
    ordered = transformed.reshape(count, height * width)[:, _frequency_order(height, width)]
    return np.asarray(ordered / (_COSINE_SCALE**2 * height * width))


@cache
def _whole_cosines(length: int) -> Array:
    return np.asarray(np.rint(dct_matrix(length, length) * length * _COSINE_SCALE))


@cache
def _frequency_order(height: int, width: int) -> Array:
    down, across = np.indices((height, width)).reshape(2, -1)
    return np.argsort((down * width) ** 2 + (across * height) ** 2, kind="stable")


def _decode(texts: "pd.Series[str]") -> Array:
    """uint8 (hashes, bytes)."""
    return np.frombuffer(bytes.fromhex("".join(texts.tolist())), np.uint8).reshape(-1, _HASH_BYTES)


def _similar_pairs(queries: Array, targets: Array, tolerance: _Tolerance) -> Iterator[Array]:
    """Batches of the pairs of decoded hashes that are within the tolerance. Targets are sorted."""
    query_points = _points(queries, targets)
    for pairs in nearest_neighbours(query_points, _points(targets, targets), tolerance.levels):
        first = queries[pairs[:, 0]]
        second = targets[pairs[:, 1]]
        levels = np.linalg.norm(first[:, _LEVELS].astype(float) - second[:, _LEVELS], axis=1)
        bits = np.bitwise_count(first[:, _BITS] ^ second[:, _BITS]).sum(axis=1)
        yield pairs[(levels <= tolerance.levels) & (bits <= tolerance.bits)]


def _points(hashes: Array, sorted_targets: Array) -> Array:
    """The hashes' levels, and their rank among the targets as a last coordinate from 0 to 1.

    A tree cannot split equal points, so many faces with equal levels would make it quadratic.
    """
    as_bytes = f"S{_HASH_BYTES}"
    ranks = np.searchsorted(sorted_targets.view(as_bytes)[:, 0], hashes.view(as_bytes)[:, 0])
    return np.column_stack([hashes[:, _LEVELS], ranks / max(1, len(sorted_targets))])
