"""Cropping a source's pictures block by block, and the columns that give each face its identity.

The first pass over the pictures finds the faces, and gives their table. Later passes cut the same
crops again from the places in that table, so nothing is detected twice.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.formats.images import UnreadableImageError
from distlbp.images.alignment import Aligner, Findings, alignment_of, pixel_digest
from distlbp.images.copies import STAGE as COPIES_STAGE
from distlbp.images.copies import CropReader, find_originals, merge_originals
from distlbp.images.detection import chosen_detector
from distlbp.images.hashes import HASH_PATTERN, make_thumbnails, perceptual_hashes
from distlbp.images.pictures import (
    BLOCK_PICTURES,
    Picture,
    Pictures,
    changed_picture,
    grey_pixels,
    read_pictures,
)
from distlbp.images.quality import measure_crops, with_resolution
from distlbp.locations import PathLike
from distlbp.runtime.tasks import consume_blocks
from distlbp.stores.chunks import checksum
from distlbp.stores.samples import source_places
from distlbp.variables import COLOUR_CHECKSUM, HAS_MESH, PIXEL_QUALITY_COLUMNS

if TYPE_CHECKING:
    import dask.array as da

#: The columns by which a face is recognised again.
IDENTITY_COLUMNS = ["original", "perceptual_hash", "crop_checksum"]
#: What ingest's own values look like. A store that lacks a column may have a user's of its name.
_PATTERNS = {"original": "([0-9a-f]{32})?", "perceptual_hash": HASH_PATTERN}
#: The `crop_checksum` of a crop that is known only with noise added.
_UNKNOWN_CHECKSUM = -1


class CroppedBlock(NamedTuple):
    """What the first pass makes of some pictures."""

    #: uint8 (pictures, height, width), without noise.
    crops: Array
    findings: list[Findings]
    #: Of each file's bytes, or of each picture of a stack.
    source_digests: list[str]


class CropSummary(NamedTuple):
    """The little that the driver needs to know of some crops."""

    thumbnails: Array
    #: Their `perceptual_hash`, `crop_checksum` and `PIXEL_QUALITY_COLUMNS`.
    hashes: pa.Table

    @classmethod
    def of(cls, crops: Array) -> "CropSummary":
        crops = np.ascontiguousarray(crops)
        thumbnails = make_thumbnails(crops)
        columns: dict[str, Any] = {
            "perceptual_hash": perceptual_hashes(thumbnails),
            "crop_checksum": [checksum(crop) for crop in crops],
        }
        return cls(thumbnails, pa.table(columns | measure_crops(crops)))

    @classmethod
    def join(cls, parts: Sequence["CropSummary"]) -> "CropSummary":
        thumbnails = np.concatenate([part.thumbnails for part in parts])
        return cls(thumbnails, pa.concat_tables(part.hashes for part in parts))

    @classmethod
    def read(cls, read_crops: CropReader, count: int) -> "CropSummary":
        """Of all the crops of a table, from a pass over them."""
        crops = read_crops(np.arange(count), BLOCK_PICTURES)
        return cls.join(consume_blocks(COPIES_STAGE, crops, _summary, np.ndindex(crops.numblocks)))


@dataclass(frozen=True)
class Cropper:
    """Some pictures, and how they are to be cropped."""

    pictures: Pictures
    aligner: Aligner

    @classmethod
    def of(
        cls, pictures: Pictures, detect: bool, weights: PathLike | None, noise: float, seed: int
    ) -> "Cropper":
        """For `ingest`'s options. The crops of an earlier ingest are not aligned again."""
        if pictures.crop_attrs is None:
            detector = chosen_detector(detect, weights)
            alignment = alignment_of(pictures.table, detector)
            return cls(pictures, Aligner(alignment, detector, noise, seed))
        alignment = pictures.crop_attrs["alignment"]
        if (detect or weights) and alignment != "detected":
            raise DistlbpError(
                "These faces were ingested without `detect`. Give the photos instead."
            )
        pictures = replace(pictures, table=without_foreign_identity(pictures.table))
        return cls(pictures, Aligner(alignment, None, noise, seed, is_cropped=True))

    @property
    def attrs(self) -> dict[str, Any]:
        """How the crops are made. Earlier crops keep their record, unless noise is added."""
        earlier = self.pictures.crop_attrs or {}
        return earlier | self.aligner.attrs if self.aligner.noise else self.aligner.attrs | earlier

    def fingerprint(self, source_digests: list[str]) -> str:
        """Covers all that the crops and their identities are made from."""
        inputs: list[Any] = [self.attrs, source_digests, source_places(self.pictures.table)]
        if self.aligner.is_cropped:
            inputs.append(self.pictures.table.filter(["digest", *IDENTITY_COLUMNS]))
        return fingerprint(*inputs)

    def first_pass(
        self, stage: str, block_rows: int, expected_digests: list[str] | None = None
    ) -> "da.Array":
        """A lazy array whose blocks are the `CroppedBlock` of so many pictures each.

        A picture whose source digest is not the expected one raises an error.
        """
        columns = [source_places(self.pictures.table)]
        if expected_digests is not None:
            columns.append(np.array(expected_digests, object))
        crop = partial(crop_block, self.aligner)
        rows = np.arange(len(self.pictures))
        return self.pictures.map_blocks(
            stage, crop, np.empty(0, object), rows, block_rows, *columns
        )

    def table(self, findings: Iterable[pa.Table]) -> pd.DataFrame:
        """The source's table, with the findings of the first pass as further columns."""
        given = self.pictures.table
        joined = pa.concat_tables(findings, promote_options="permissive")
        found = joined.combine_chunks().to_pandas()
        if self.aligner.is_cropped:
            # The sizes of the photos stay, and so do their failures.
            failure = given["failure"].where(given["failure"] != "", found["failure"])
            digest = found["digest"].where(failure == "", "")
            return given.drop(columns=[COLOUR_CHECKSUM, HAS_MESH], errors="ignore").assign(
                failure=failure, digest=digest, grey_deviation=found["grey_deviation"]
            )
        columns = {name: column.array for name, column in given.items() if name != "location"}
        table = pd.DataFrame(columns | dict(found.items()), copy=False)
        if "path" in table and (table["path"] == "").all():
            table["path"] = _made_up_paths(table)
        return table

    def crop_reader(self, table: pd.DataFrame, *, with_noise: bool) -> CropReader:
        """A way to cut the crops of any rows again, given the result of `table`."""
        aligner = replace(self.aligner, detector=None)
        if not with_noise:
            aligner = replace(aligner, noise=0.0)
        example = np.empty((0, *aligner.crop_shape), np.uint8)

        def read_crops(rows: Array, block_rows: int) -> "da.Array":
            length = min(block_rows, self.pictures.most_in_a_block)
            chosen = table.iloc[rows]
            columns = source_places(chosen), chosen["digest"].to_numpy(object)
            crop = partial(_crop_again, aligner)
            crops = self.pictures.map_blocks("crop", crop, example, rows, length, *columns)
            regrouped: da.Array = crops.rechunk({0: block_rows})
            return regrouped

        return read_crops

    def with_identity(
        self, table: pd.DataFrame, summary: CropSummary, read_crops: CropReader
    ) -> pd.DataFrame:
        """The result of `table` with its `IDENTITY_COLUMNS`, for which copies are searched."""
        table = with_hashes(table, summary)
        if self.aligner.noise:  # The summary is of the crops before it is added.
            table = table.drop(columns=PIXEL_QUALITY_COLUMNS)
        if not self.aligner.is_cropped:
            originals = find_originals(table, summary.thumbnails, read_crops)
            return table.assign(original=pd.array(originals, dtype="str"))

        # Earlier crops keep their identity, whatever became of their pixels. Only the digest
        # follows the pixels, so that nothing that was computed from the old ones is used again.
        given = self.pictures.table
        is_usable = table["failure"] == ""
        is_unchanged = is_usable & (table["crop_checksum"] == given.get("crop_checksum"))
        if not self.aligner.noise:
            table["digest"] = given["digest"].where(is_unchanged, table["digest"])
        if "perceptual_hash" in given:
            table["perceptual_hash"] = given["perceptual_hash"].where(is_usable, "")
        table["original"] = given.get("original", given["digest"]).where(is_usable, "")
        # Blurred or masked crops could pass for copies of each other.
        originals = merge_originals(table, summary.thumbnails, read_crops, is_unchanged.to_numpy())
        return table.assign(original=pd.array(originals, dtype="str"))


def crop_block(
    aligner: Aligner,
    pictures: Iterable[Picture],
    places: Array,
    expected_digests: Iterable[str] | None = None,
) -> CroppedBlock:
    """Read, decode and align some pictures. `places` holds their rows of `source_places`."""
    # In memory of its own, each crop would take nine page faults.
    block = CroppedBlock(np.empty((len(places), *aligner.crop_shape), np.uint8), [], [])
    expected = [None] * len(places) if expected_digests is None else expected_digests
    for row, (content, source_digest) in enumerate(read_pictures(pictures, expected)):
        block.crops[row], findings = aligner.align(content, places[row])
        block.findings.append(findings)
        block.source_digests.append(source_digest)
    return block


def with_hashes(table: pd.DataFrame, summary: CropSummary) -> pd.DataFrame:
    """The table with its crops' hashes and quality. A failed row has no perceptual hash."""
    hashes = summary.hashes.combine_chunks().to_pandas()
    hashes["perceptual_hash"] = hashes["perceptual_hash"].where(table["failure"] == "", "")
    return with_resolution(table.assign(**dict(hashes.items())))


def has_identity(table: pd.DataFrame) -> bool:
    """Whether a table of faces has all `IDENTITY_COLUMNS`. Those of early stores do not."""
    return set(IDENTITY_COLUMNS) <= set(without_foreign_identity(table))


def without_foreign_identity(table: pd.DataFrame) -> pd.DataFrame:
    """The table, in which a user's column that has the name of an identity column is renamed."""
    foreign = [
        name
        for name, pattern in _PATTERNS.items()
        if name in table and not table[name].astype(str).str.fullmatch(pattern).all()
    ]
    return table.rename(columns={name: f"user_{name}" for name in foreign})


def complete_identity(table: pd.DataFrame, read_crops: CropReader, is_noisy: bool) -> pd.DataFrame:
    """The table of a store that lacks some `IDENTITY_COLUMNS`, with them made from its crops."""
    table = without_foreign_identity(table)
    summary = CropSummary.read(read_crops, len(table))
    table = with_hashes(table, summary)
    if is_noisy:
        table["crop_checksum"] = _UNKNOWN_CHECKSUM
    if "original" not in table:
        originals = find_originals(table, summary.thumbnails, read_crops)
        table["original"] = pd.array(originals, dtype="str")
    return table


def _summary(_: object, crops: Array) -> CropSummary:
    return CropSummary.of(crops)


def _crop_again(aligner: Aligner, pictures: Array, places: Array, digests: Array) -> Array:
    """The crops that the first pass made. A picture without a digest failed, and stays blank."""
    crops = np.zeros((len(places), *aligner.crop_shape), np.uint8)
    for row in np.flatnonzero(digests != ""):
        picture = pictures[row]
        try:
            image = grey_pixels(picture)
        except UnreadableImageError as error:
            raise changed_picture(picture) from error
        if isinstance(picture, str) and pixel_digest(image) != digests[row]:
            raise changed_picture(picture)
        crops[row] = aligner.cut(image, places[row])
    return aligner.add_noise(crops, digests.tolist())


def _made_up_paths(table: pd.DataFrame) -> "pd.Series[str]":
    """Paths for a stack that has none, which stay the same in any order or selection."""
    positions = "sample-" + table.index.to_series().astype(str)
    stems = table["digest"].str[:12].where(table["digest"] != "", positions)
    names = table["subject"] + "/" + stems
    repeats = names.groupby(names).cumcount()
    return names.where(repeats == 0, names + "-" + (repeats + 1).astype(str))
