"""Scores as the int32 keys that are counted, with no loss of order.

Scores that float32 would round are ranked. A lazy matrix is ranked among a sample of its scores,
to which those around each figure are added until the figures are exact.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError
from distlbp.evaluation.tiles import ArrayTiles, LazyTiles, Tile, TileSource
from distlbp.kernels.counting import INFINITE_KEY, NAN_KEY, keys_of, scores_of

_CELLS_PER_BAND = 1 << 20
_SAMPLE, _SAMPLE_PER_KEY = 1 << 18, 64
#: An odd factor shuffles 64-bit integers, and its inverse restores them.
_SHUFFLE = 0x9E3779B97F4A7C15
_RESTORE = pow(_SHUFFLE, -1, 2**64)


@dataclass(frozen=True, eq=False)
class Scale:
    """What the keys of a matrix stand for.

    Attributes
    ----------
    values
        Ascending float64 scores, whose positions are the keys. None for float32 scores, whose
        bits are the keys.
    is_sample
        `values` are only some of the scores, so a key stands for all those up to the next.
    """

    values: Array | None = None
    is_sample: bool = False

    def scores(self, keys: Array) -> Array:
        """The lowest score of each key."""
        return scores_of(keys) if self.values is None else self.values.take(keys, mode="clip")

    def highest(self, keys: Array) -> Array:
        """No score of each key is above this."""
        if not self.is_sample:
            return self.scores(keys)
        return np.asarray(
            np.maximum(np.nextafter(self.scores(keys + 1), -np.inf), self.scores(keys))
        )

    def keys(self, thresholds: Array) -> Array:
        """The lowest key that each float64 threshold accepts; NaN accepts nothing."""
        if self.values is None:
            with np.errstate(over="ignore"):
                rounded = thresholds.astype(np.float32)
            keys = keys_of(rounded) + (rounded < thresholds)
        else:
            keys = np.searchsorted(self.values, thresholds).astype(np.int32)
        return np.where(np.isnan(thresholds), NAN_KEY, keys)

    def bits(self, scores: Array) -> Array:
        """The scores as int32, which the counting kernels take."""
        if self.values is None:
            return np.asarray(scores, np.float32).view(np.int32)
        flat, bits = scores.ravel(), np.empty(scores.size, np.int32)
        order = np.argsort(flat)  # Searching in order keeps to the cache.
        bits[order] = np.searchsorted(self.values, flat[order], "right") - 1
        bits[np.isnan(flat)] = NAN_KEY
        return bits.reshape(scores.shape)


def _fits_float32(scores: Array) -> bool:
    if np.can_cast(scores.dtype, np.float32):
        return True
    with np.errstate(over="ignore"):
        return all(np.array_equal(row, row.astype(np.float32), equal_nan=True) for row in scores)


def keyed(tiles: TileSource | LazyTiles, stage: str) -> tuple[TileSource | LazyTiles, Scale]:
    """Tiles to count, and their scale."""
    if isinstance(tiles, LazyTiles) and not np.can_cast(tiles.scores.dtype, np.float32):
        values = _sample(tiles, stage, _SAMPLE)
        if _fits_float32(values[None]) and tiles.reduce(stage, lambda t: _fits_float32(t[2]), all):
            return tiles, Scale()
        is_sample = len(values) == _SAMPLE
        return tiles, Scale(np.union1d(values, [-np.inf]) if is_sample else values, is_sample)
    if not isinstance(tiles, ArrayTiles) or _fits_float32(tiles.scores):
        return tiles, Scale()
    ranks, scale = ranked(np.asarray(tiles.scores, np.float64))
    return replace(tiles, scores=ranks.view(np.float32)), scale


def ranked(scores: Array) -> tuple[Array, Scale]:
    """int32 keys for float64 scores of any shape, and their scale."""
    values = np.unique(scores)
    if len(values) > INFINITE_KEY:
        raise DistlbpError(f"More than {INFINITE_KEY:,} distinct scores must be given as float32.")
    values += 0  # This turns -0.0 into 0.0.
    scale, ranks = Scale(values[: values.searchsorted(np.nan)]), np.empty(scores.shape, np.int32)
    height = max(1, _CELLS_PER_BAND * len(scores) // scores.size)
    for top in range(0, len(scores), height):
        ranks[top : top + height] = scale.bits(scores[top : top + height])
    return ranks, scale


def refined(tiles: LazyTiles, stage: str, scale: Scale, scores: Array) -> tuple[Scale, bool]:
    """A scale with more values in the keys of these scores, and whether it has them all."""
    assert scale.values is not None
    wanted = np.zeros(len(scale.values), bool)
    wanted[[0, -1]] = wanted[scale.bits(scores)] = True
    most = max(_SAMPLE, _SAMPLE_PER_KEY * int(wanted.sum()))
    values = _sample(tiles, stage, most, (scale, wanted))
    return Scale(np.union1d(scale.values, values), True), len(values) < most


def _sample(
    tiles: LazyTiles, stage: str, most: int, within: tuple[Scale, Array] | None = None
) -> Array:
    """The `most` distinct scores that come first once shuffled, so that chunks do not matter."""

    def shuffled(tile: Tile) -> Array:
        scores = tile[2][~np.isnan(tile[2])].astype(np.float64) + 0
        if within:
            scale, wanted = within
            scores = scores[wanted[scale.bits(scores)]]
        return _first(most, [scores.view(np.uint64) * np.uint64(_SHUFFLE)])

    first = tiles.reduce(f"{stage} sample", shuffled, partial(_first, most))
    return np.sort((first * np.uint64(_RESTORE)).view(np.float64))


def _first(most: int, parts: list[Array]) -> Array:
    return sorted_distinct(np.concatenate(parts))[:most].copy()
