"""Scores as the int32 keys that are counted, with no loss of order."""

from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.counting import NAN_KEY, keys_of, scores_of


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
            keys = keys_of(thresholds.astype(np.float32))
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


def fits_float32(scores: Array) -> bool:
    if np.can_cast(scores.dtype, np.float32):
        return True
    with np.errstate(over="ignore"):
        return all(np.array_equal(row, row.astype(np.float32), equal_nan=True) for row in scores)
