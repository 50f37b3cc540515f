"""The colour crops of some pictures, cut in a pass of their own once the grey ones are known.

A grey crop is resampled from the photo's luma, which a JPEG holds as it is. The luma of a colour
crop would differ from that, so colour faces keep both. `distlbp.faces` defines their frames.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import (
    BOX_COLUMNS,
    LANDMARK_COLUMNS,
    LANDMARKS,
    aligned_colour_crop,
    as_rgb,
    colour_crop_shape,
    colour_transforms,
    grey_levels,
    plain_colour_crop,
)
from distlbp.fingerprints import fingerprint
from distlbp.images.alignment import Aligner
from distlbp.images.crops import Cropper
from distlbp.images.pictures import Picture, colour_pixels, lazy_column
from distlbp.runtime.tasks import map_rows
from distlbp.stores.chunks import checksum
from distlbp.stores.rows import origin_of, values_fingerprint
from distlbp.variables import COLOUR_CHECKSUM, COLOUR_IMAGE, IMAGE

if TYPE_CHECKING:
    import dask.array as da
    import xarray as xr

STAGE = "ingest colour"


@dataclass(frozen=True)
class ColourCropper:
    """Cuts in colour the faces that a `Cropper` has cut in grey."""

    grey: Cropper

    def __post_init__(self) -> None:
        if self.grey.aligner.is_cropped and self._earlier is None:
            raise DistlbpError(
                "Colour is needed, and these faces were ingested without it. Ingest the photos "
                "with `colour`, or give the photos instead."
            )
        if self._earlier is not None and self._earlier.shape[1:] != self.shape:
            raise DistlbpError(
                f"The colour crops of these faces are {self.shape}, but now they are "
                f"{self._earlier.shape[1:]}. Keep their size, and the order of their axes."
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        return colour_crop_shape(self._is_aligned)

    @property
    def dims(self) -> tuple[str, ...]:
        """Only the crops of aligned faces have the rows and columns of the grey ones."""
        plane = ("y", "x") if self._is_aligned else ("colour_y", "colour_x")
        return ("sample", *plane, "rgb")

    def fingerprint(self, source_digests: list[str]) -> str:
        """Covers all that both the grey and the colour crops are made from."""
        geometry = source_geometry(self.grey.pictures.table)
        return fingerprint(self.grey.fingerprint(source_digests), geometry, self._earlier_values)

    def crops(self, table: pd.DataFrame, source_digests: list[str], block_rows: int) -> "da.Array":
        """The lazy crops, with any noise. `table` is the result of `Cropper.table`."""
        aligner = self.grey.aligner
        example = np.empty((0, *self.shape), np.uint8)
        digests = table["digest"].to_numpy(object)
        if self._earlier is not None:
            earlier = origin_of(self._earlier).lazy(block_rows)
            keep = partial(_keep_crops, aligner)
            return map_rows(STAGE, keep, example, earlier, lazy_column(digests, block_rows))
        pictures = self.grey.pictures
        rows = np.arange(len(table))
        length = min(block_rows, pictures.most_in_a_block)
        columns = source_geometry(table), digests, np.array(source_digests, object)
        cut = partial(cut_in_colour, aligner)
        crops = pictures.map_blocks(STAGE, cut, example, rows, length, *columns)
        regrouped: da.Array = crops.rechunk({0: block_rows})
        return regrouped

    def with_checksums(self, table: pd.DataFrame, checksums: Iterable[int]) -> pd.DataFrame:
        """The finished table with the crops' checksums. Refuses colour that is out of date."""
        table = table.assign(**{COLOUR_CHECKSUM: np.fromiter(checksums, np.int64)})
        if self._earlier is None:
            return table
        given = self.grey.pictures.table
        # The checksum of a grey crop is taken before noise is added, so noisy ones cannot tell.
        is_noisy = self.grey.attrs["noise"]["deviation"] > 0
        is_stale = (
            (table["failure"] == "")
            & (table["crop_checksum"] != given.get("crop_checksum", table["crop_checksum"]))
            & (table[COLOUR_CHECKSUM] == given.get(COLOUR_CHECKSUM))
        )
        if is_stale.any() and not is_noisy:
            raise DistlbpError(
                f"`{IMAGE}` was changed and `{COLOUR_IMAGE}` was not, for "
                f"{some_of(table['path'][is_stale])}. A colour method would not see the change. "
                "Change both alike."
            )
        return table

    @property
    def _is_aligned(self) -> bool:
        return self.grey.aligner.alignment != "none"

    @property
    def _earlier(self) -> "xr.Variable | None":
        return self.grey.pictures.colour_crops

    @cached_property
    def _earlier_values(self) -> str | None:
        return None if self._earlier is None else values_fingerprint(self._earlier)


def source_geometry(table: pd.DataFrame) -> Array:
    """float64 (faces, 14): the `LANDMARK_COLUMNS` and then the `BOX_COLUMNS`; NaN where unknown."""
    return table.reindex(columns=[*LANDMARK_COLUMNS, *BOX_COLUMNS]).to_numpy(float)


def cut_in_colour(
    aligner: Aligner,
    pictures: Iterable[Picture],
    geometry: Array,
    digests: Iterable[str],
    source_digests: Iterable[str],
) -> Array:
    """uint8 (pictures, height, width, 3), from the first pass's `source_geometry` and digests.

    A picture without a digest has failed, and stays blank.
    """
    digests = list(digests)
    sources = list(zip(pictures, source_digests, strict=True))
    usable = np.flatnonzero([digest != "" for digest in digests])
    landmarks, boxes = np.hsplit(geometry[usable], [len(LANDMARK_COLUMNS)])
    is_aligned = aligner.alignment != "none"
    if is_aligned:
        cut: Callable[[Array, Any], Array] = aligned_colour_crop
        # For all at once, since one alone takes longer than its warp.
        places: list[Any] = list(colour_transforms(landmarks.reshape(-1, len(LANDMARKS), 2)))
    else:
        cut = plain_colour_crop
        places = [None if np.isnan(box).any() else box for box in boxes]
    crops = np.zeros((len(geometry), *colour_crop_shape(is_aligned)), np.uint8)
    for row, place in zip(usable, places, strict=True):
        crop = cut(colour_pixels(*sources[row]), place)
        crops[row] = as_rgb(crop[None])[0]
    return aligner.add_noise(crops, digests)


def crop_checksums(crops: Array) -> list[int]:
    return [checksum(crop) for crop in np.ascontiguousarray(crops)]


def _keep_crops(aligner: Aligner, crops: Array, digests: Array) -> Array:
    """The colour crops of an earlier ingest as uint8, and blank for faces that have failed."""
    kept = np.zeros(crops.shape, np.uint8)
    is_usable = digests != ""
    kept[is_usable] = grey_levels(crops[is_usable])
    return aligner.add_noise(kept, digests.tolist())
