"""Where crops lie in their photos."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import BOX_COLUMNS, BOX_EYES, FACE_BOX, LANDMARK_COLUMNS, MARGIN
from distlbp.kernels.warp import compose, resize_transform, similarity_transform, warp
from distlbp.stores.faces import source_boxes, source_landmarks

#: What `Frames.of` reads, as far as a table has it.
FRAME_COLUMNS = ["source_width", "source_height", *LANDMARK_COLUMNS[:4], *BOX_COLUMNS]
#: Two rows show one face if their centres lie within this share of the smaller one's size.
_SAME_PLACE = 0.4


@dataclass(frozen=True)
class Frames:
    """The frames of some faces.

    Attributes
    ----------
    to_photo : (faces, 2, 3), from a crop's x, y to shares of its photo's width and height
    sizes : (faces, 2), that width and height
    """

    to_photo: Array
    sizes: Array
    margin: int

    @classmethod
    def of(cls, table: pd.DataFrame, aligned: bool) -> "Frames":
        sizes = table[["source_width", "source_height"]].to_numpy(float)
        if aligned:
            to_pixels = similarity_transform(BOX_EYES + MARGIN, source_landmarks(table)[:, :2])
        else:
            boxes = source_boxes(table)
            boxes = np.where(np.isnan(boxes), np.hstack([0 * sizes, sizes]), boxes)
            distinct, which = np.unique(boxes[:, 2] + 1j * boxes[:, 3], return_inverse=True)
            to_pixels = np.array([resize_transform((z.imag, z.real), FACE_BOX) for z in distinct])
            to_pixels = to_pixels[which]
            to_pixels[..., 2] += boxes[:, :2]
        return cls((to_pixels + np.array([0, 0, 0.5])) / sizes[..., None], sizes, MARGIN * aligned)

    def take(self, faces: Array) -> "Frames":
        return Frames(self.to_photo[faces], self.sizes[faces], self.margin)

    @property
    def centres(self) -> Array:
        """Of the faces, in shares of their photos."""
        centre = np.array([*(np.array(FACE_BOX[::-1]) / 2 + self.margin), 1])
        return np.asarray((self.to_photo * centre).sum(axis=2))

    def same_place(self, pairs: Array) -> Array:
        """Those pairs whose faces lie in the same part of their photos."""
        first, second = map(self.take, pairs.T)
        areas = np.minimum(
            *(abs(np.linalg.det(each.to_photo[..., :2])) for each in (first, second))
        )
        apart = (first.centres - second.centres) * np.sqrt(first.sizes / first.sizes[:, ::-1])
        return np.asarray(pairs[np.hypot(*apart.T) < _SAME_PLACE * (np.sqrt(areas) * FACE_BOX[1])])

    def views(self, cell: int = 1) -> "Views":
        """Of the crops, reduced by `cell`."""
        enlarge = resize_transform((cell, cell), (1, 1))
        return Views(compose(self.to_photo, enlarge), self.margin // cell)


@dataclass(frozen=True)
class Views:
    """What some images show of their photos. `to_photo` and `margin` are in their own pixels."""

    to_photo: Array
    margin: int

    def boxes(self, images: Array) -> Array:
        (height, width), edge = images.shape[1:], self.margin
        return images[:, edge : height - edge, edge : width - edge]

    def counterparts(
        self, images: Array, faces: Array, others: Array, rows: int | None = None
    ) -> Array:
        """The part of each face's photo that is another's box, or its top `rows`.

        `others` holds that other's `to_photo`.
        """
        height, width = self.boxes(images).shape[1:]
        across = compose(self._from_photo[faces], others)
        across[..., 2] += self.margin * (across[..., 0] + across[..., 1])
        return warp(images[faces], across, (rows or height, width))

    @cached_property
    def _from_photo(self) -> Array:
        inverse = np.linalg.inv(self.to_photo[..., :2])
        return np.concatenate([inverse, -inverse @ self.to_photo[..., 2:]], axis=2)
