"""The bank of sub-windows, and its division into shards."""

from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array

#: The columns of an array of candidates. Positions are those of the coded image.
SCALE, TOP, LEFT, HEIGHT, WIDTH, BIN = range(6)
CANDIDATE_FIELDS = ("scale", "top", "left", "height", "width", "bin")
_SHARD_BYTES = 2**28
_MOST_BANDS = 16


@dataclass(frozen=True)
class Band:
    """The windows of one scale whose middles lie in one band of rows.

    Attributes
    ----------
    scale : the side of the operator, in pixels
    strips : integers (strips, 2), top and height; every strip holds every span
    spans : integers (spans, 2), left and width
    """

    scale: int
    strips: Array
    spans: Array
    stride: int

    @property
    def rows(self) -> range:
        """The coded rows that the band's windows cover."""
        return range(self.strips[:, 0].min(), self.strips.sum(axis=1).max())

    @property
    def edges(self) -> Array:
        """Each span's left and right edge, in strides."""
        return self.spans.cumsum(axis=1) // self.stride

    def candidates(self, strip: int, spans: Array, bins: Array | int) -> Array:
        top, height = self.strips[strip]
        left, width = self.spans[spans].T
        return np.stack(np.broadcast_arrays(self.scale, top, left, height, width, bins), axis=1)

    def in_shard(self, candidates: Array) -> Array:
        """Windows as top, left, height, width and bin, counted from the band's first row."""
        return candidates[:, TOP:] - np.array([self.rows.start, 0, 0, 0, 0])


def window_bands(
    shape: tuple[int, int],
    scales: tuple[int, ...],
    sides: tuple[int, ...],
    stride: int,
    bands: int,
    images: int,
) -> list[Band]:
    """Every window with both sides among `sides`, at each multiple of `stride` where it fits.

    There are `bands` for each scale, or more where `images` would make shards large. The number
    of workers plays no part.
    """
    bands = max(bands, min(_MOST_BANDS, -(-images * shape[0] * shape[1] // _SHARD_BYTES)))
    found = []
    for scale in scales:
        rows, columns = (length - scale + 1 for length in shape)
        strips, spans = (_placements(length, sides, stride) for length in (rows, columns))
        if len(strips) and len(spans):
            homes = (2 * strips[:, 0] + strips[:, 1]) * bands // (2 * rows)
            found += [
                Band(scale, strips[homes == home], spans, stride) for home in np.unique(homes)
            ]
    return found


def _placements(length: int, sides: tuple[int, ...], stride: int) -> Array:
    placed = [(start, side) for side in sides for start in range(0, length - side + 1, stride)]
    return np.array(placed, np.int64).reshape(-1, 2)
