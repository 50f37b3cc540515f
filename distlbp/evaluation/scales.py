"""Scores as the int32 keys that are counted, with no loss of order."""

from dataclasses import dataclass, replace

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation.tiles import ArrayTiles, TileSource
from distlbp.kernels.counting import INFINITE_KEY, NAN_KEY, keys_of, scores_of

_CELLS_PER_BAND = 1 << 22


@dataclass(frozen=True, eq=False)
class Scale:
    """What the keys of a matrix stand for.

    Attributes
    ----------
    values
        Ascending float64: the distinct scores, whose positions are the keys. None for float32
        scores, whose bits are the keys.
    """

    values: Array | None = None

    def scores(self, keys: Array) -> Array:
        return scores_of(keys) if self.values is None else self.values.take(keys, mode="clip")

    def keys(self, thresholds: Array) -> Array:
        """The lowest key that each float64 threshold accepts; NaN accepts nothing."""
        if self.values is None:
            keys = keys_of(thresholds.astype(np.float32))
        else:
            keys = np.searchsorted(self.values, thresholds).astype(np.int32)
        return np.where(np.isnan(thresholds), NAN_KEY, keys)


def keyed(tiles: TileSource) -> tuple[TileSource, Scale]:
    """Tiles to count, and their scale. An array that float32 would round is counted by ranks."""
    if not isinstance(tiles, ArrayTiles) or _fits_float32(tiles.scores):
        return tiles, Scale()
    scores = np.asarray(tiles.scores, np.float64)
    values = np.unique(scores)
    if len(values) > INFINITE_KEY:
        raise DistlbpError(f"More than {INFINITE_KEY:,} distinct scores must be given as float32.")
    scale = Scale(values[~np.isnan(values)] + 0)  # Adding 0 turns -0.0 into 0.0.
    ranks = np.empty(scores.shape, np.int32)
    height = max(1, _CELLS_PER_BAND // scores.shape[1])
    for top in range(0, len(scores), height):
        band = scores[top : top + height].ravel()
        order = np.argsort(band)  # Searching in order keeps to the cache.
        ranks[top : top + height].ravel()[order] = scale.keys(band[order])
    return replace(tiles, scores=ranks.view(np.float32)), scale


def _fits_float32(scores: Array) -> bool:
    if np.can_cast(scores.dtype, np.float32):
        return True
    with np.errstate(over="ignore"):
        return all(np.array_equal(row, row.astype(np.float32), equal_nan=True) for row in scores)
