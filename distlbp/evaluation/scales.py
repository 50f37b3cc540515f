"""Choosing a `Scale` for scores that float32 would round, so that none of their order is lost.

Scores in memory are replaced by their ranks. A lazy matrix is ranked among a sample of its scores,
to which those around each figure are added until the figures are exact.
"""

from functools import partial

import numpy as np

from distlbp.arrays import Array, sorted_distinct
from distlbp.errors import DistlbpError
from distlbp.evaluation.collectors import Scale
from distlbp.evaluation.tiles import ArrayTiles, Tile, Tiles
from distlbp.kernels.counting import INFINITE_KEY

_CELLS_PER_BAND = 1 << 20
_SAMPLE_SIZE = 1 << 18
_SAMPLES_PER_KEY = 64
#: Multiplying by an odd factor shuffles 64-bit integers, and its inverse restores them.
_SHUFFLE = 0x9E3779B97F4A7C15
_RESTORE = pow(_SHUFFLE, -1, 2**64)


def choose_scale(tiles: Tiles, stage: str) -> tuple[Tiles, Scale, Scale]:
    """The tiles to count, the scale that turns them into keys, and the scale of the results.

    The two scales differ where the tiles hold ranks already.
    """
    as_float32 = Scale()
    if np.can_cast(tiles.scores.dtype, np.float32):
        return tiles, as_float32, as_float32
    if isinstance(tiles, ArrayTiles):
        if _fits_float32(tiles.array):
            return tiles, as_float32, as_float32
        ranks, scale = rank_scores(np.ma.filled(tiles.array.astype(float, copy=False), np.nan))
        height, width = tiles.scores.chunksize
        ranked = ArrayTiles(ranks.view(np.float32), (int(height), int(width)), tiles.symmetric)
        return ranked, as_float32, scale
    values = _sample_scores(tiles, stage, _SAMPLE_SIZE)
    if _fits_float32(values[None]) and tiles.reduce(stage, _tile_fits_float32, all):
        return tiles, as_float32, as_float32
    if len(values) < _SAMPLE_SIZE:
        scale = Scale(values)
    else:
        scale = Scale(np.union1d(values, [-np.inf]), is_sample=True)
    return tiles, scale, scale


def rank_scores(scores: Array) -> tuple[Array, Scale]:
    """int32 keys for float64 scores of any shape, and their scale."""
    values = np.unique(scores)
    if len(values) > INFINITE_KEY:
        raise DistlbpError(f"More than {INFINITE_KEY:,} distinct scores must be given as float32.")
    values += 0  # This turns -0.0 into 0.0.
    scale = Scale(values[: values.searchsorted(np.nan)])
    ranks = np.empty(scores.shape, np.int32)
    height = max(1, _CELLS_PER_BAND * len(scores) // scores.size)
    for top in range(0, len(scores), height):
        ranks[top : top + height] = scale.bits(scores[top : top + height])
    return ranks, scale


def refine_scale(tiles: Tiles, stage: str, scale: Scale, scores: Array) -> tuple[Scale, bool]:
    """A scale with more values within the keys of these scores, and whether it has them all."""
    assert scale.values is not None
    is_wanted = np.zeros(len(scale.values), bool)
    is_wanted[[0, -1]] = True
    is_wanted[scale.bits(scores)] = True
    size = max(_SAMPLE_SIZE, _SAMPLES_PER_KEY * int(is_wanted.sum()))
    values = _sample_scores(tiles, stage, size, (scale, is_wanted))
    return Scale(np.union1d(scale.values, values), is_sample=True), len(values) < size


def _fits_float32(scores: Array) -> bool:
    with np.errstate(over="ignore"):
        return all(np.array_equal(row, row.astype(np.float32), equal_nan=True) for row in scores)


def _tile_fits_float32(tile: Tile) -> bool:
    return _fits_float32(tile.scores)


def _sample_scores(
    tiles: Tiles, stage: str, size: int, within: tuple[Scale, Array] | None = None
) -> Array:
    """The `size` distinct scores that come first once shuffled, so that chunks do not matter.

    `within` is a scale and a flag for each of its keys, to sample only the flagged ones.
    """

    def shuffle(tile: Tile) -> Array:
        scores = tile.scores[~np.isnan(tile.scores)].astype(np.float64) + 0
        if within:
            scale, is_wanted = within
            scores = scores[is_wanted[scale.bits(scores)]]
        return _lowest_distinct(size, [scores.view(np.uint64) * np.uint64(_SHUFFLE)])

    shuffled = tiles.reduce(f"{stage} sample", shuffle, partial(_lowest_distinct, size))
    return np.sort((shuffled * np.uint64(_RESTORE)).view(np.float64))


def _lowest_distinct(count: int, parts: list[Array]) -> Array:
    return sorted_distinct(np.concatenate(parts))[:count].copy()
