"""The sub-windows of a face in which boosting counts codes.

A *label image* holds the histogram bin of each pixel's code, at one scale. A *candidate* for a weak
classifier is a window of a label image, with one bin if single bins are compared. A window is a
*strip* of rows cut to a *span* of columns. The *bank* holds every window. It is divided into
*bands* of neighbouring strips, so that a task needs only some rows of the label images.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.kernels.buffers import padded_empty
from distlbp.kernels.histograms import relabel

#: The columns of an array of candidates. Positions are those of the coded image.
SCALE, TOP, LEFT, HEIGHT, WIDTH, BIN = range(6)
CANDIDATE_FIELDS = ("scale", "top", "left", "height", "width", "bin")


def window_areas(candidates: Array) -> Array:
    """The pixels in the window of each of the candidates (candidates, 6)."""
    areas: Array = candidates[:, HEIGHT] * candidates[:, WIDTH]
    return areas


def stump_candidates(learnt: xr.Dataset) -> Array:
    """A boosted model's stumps as integers (stumps, 6)."""
    columns = [learnt[f"stump_{name}"].to_numpy() for name in CANDIDATE_FIELDS]
    return np.stack(columns, axis=1).astype(np.int64)


@dataclass(frozen=True)
class Labelling:
    """Turns images into the label images of one scale, whose windows are counted.

    Attributes
    ----------
    code, table : from uint8 images to codes, and the label of each code, under 64
    scale : the number that a model records for this scale
    side : how many pixels the code spans
    stride : windows start and end at multiples of this
    folded : count each window in the image and in its mirror image together. Their rows then
        alternate in the label image, and the left half of the columns says everything.
    is_local : the code of a part of an image is that part of the image's code
    """

    code: Callable[[Array], Array]
    table: Array
    scale: int
    side: int
    stride: int
    folded: bool
    is_local: bool

    @property
    def layers(self) -> int:
        """The rows of a label image for each coded row."""
        return 2 if self.folded else 1

    def columns(self, width: int) -> int:
        """The width of the label image of an image of this width."""
        coded = width - self.side + 1
        half = -(-coded // (2 * self.stride)) * self.stride
        return min(coded, half) if self.folded else coded

    def __call__(self, images: Array, rows: range | None = None) -> Array:
        """uint8 (images, coded rows × layers, columns), in memory that vector loads may overrun."""
        count, height, width = images.shape[:3]
        reach = self.side - 1
        rows = rows or range(height - reach)
        columns = self.columns(width)
        labels = padded_empty((count, len(rows), self.layers, columns), np.uint8)
        layers = [images, images[:, :, ::-1]] if self.folded else [images]
        for layer, pixels in enumerate(layers):
            if self.is_local:
                codes = self.code(pixels[:, rows.start : rows.stop + reach, : columns + reach])
            else:
                codes = self.code(pixels)[:, rows.start : rows.stop, :columns]
            labels[:, :, layer] = relabel(codes, self.table)
        return labels.reshape(count, -1, columns)

    def windows(self, candidates: Array, first_row: int = 0) -> Array:
        """Top, left, height, width and bin in label images that start at a coded row."""
        windows = candidates[:, TOP:].copy()
        windows[:, 0] -= first_row
        windows[:, [0, 2]] *= self.layers
        return windows


@dataclass(frozen=True)
class Band:
    """The windows of one scale whose middles lie in one band of rows.

    Attributes
    ----------
    strips : integers (strips, 2), top and height, by rising middle; each holds every span
    spans : integers (spans, 2), left and width
    """

    strips: Array
    spans: Array
    labelling: Labelling

    @property
    def rows(self) -> range:
        """The coded rows that the band's windows cover."""
        return range(self.strips[:, 0].min(), self.strips.sum(axis=1).max())

    @property
    def edges(self) -> Array:
        """Each span's left and right edge, in strides."""
        return np.asarray(self.spans.cumsum(axis=1) // self.labelling.stride)

    def shape(self, width: int) -> tuple[int, int]:
        """Of the band's label image, for a view of this width."""
        return len(self.rows) * self.labelling.layers, self.labelling.columns(width)

    def split(self, count: int) -> list["Band"]:
        """At most `count` bands, with the strips in the same order."""
        parts = np.array_split(self.strips, min(count, len(self.strips)))
        return [replace(self, strips=strips) for strips in parts]

    def candidates(self, strip: int, spans: Array, bins: Array | int) -> Array:
        """Integers (candidates, 6): the given spans and bins of one strip."""
        top, height = self.strips[strip]
        left, width = self.spans[spans].T
        return np.stack(
            np.broadcast_arrays(self.labelling.scale, top, left, height, width, bins), axis=1
        )

    def in_band(self, candidates: Array) -> Array:
        """The candidates' top, left, height, width and bin in the band's own label images."""
        return self.labelling.windows(candidates, self.rows.start)

    def strip_in_band(self, strip: int) -> tuple[int, int, int]:
        """The strip's top and height in the band's own label images, and the stride."""
        top, height = (self.strips[strip] - [self.rows.start, 0]) * self.labelling.layers
        return int(top), int(height), self.labelling.stride


def window_bank(
    shape: tuple[int, int], labellings: list[Labelling], sides: tuple[int, ...]
) -> list[Band]:
    """Every window with both sides among `sides`, at each multiple of the stride where it fits.

    There is one band for each scale that has any.
    """
    bank = []
    for labelling in labellings:
        strips = _placements(shape[0] - labelling.side + 1, sides, labelling.stride)
        spans = _placements(labelling.columns(shape[1]), sides, labelling.stride)
        if len(strips) and len(spans):
            order = np.argsort(2 * strips[:, 0] + strips[:, 1], kind="stable")
            bank.append(Band(strips[order], spans, labelling))
    return bank


def _placements(length: int, sides: tuple[int, ...], stride: int) -> Array:
    """Integers (placements, 2): each start and side that fit into `length`."""
    placed = [(start, side) for side in sides for start in range(0, length - side + 1, stride)]
    return np.array(placed, np.int64).reshape(-1, 2)
