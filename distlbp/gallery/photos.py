"""From photos to rows of features, each block in one task, so that no crop leaves its worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import FaceBlock
from distlbp.frontal import has_mesh
from distlbp.gallery.shards import GEOMETRY_COLUMNS
from distlbp.images.alignment import FEW_PHOTOS
from distlbp.images.detection import Detector
from distlbp.images.mesh import Mesher
from distlbp.images.pictures import Picture, Pictures
from distlbp.images.quality_range import are_blank
from distlbp.locations import Location
from distlbp.methods.training import in_parts
from distlbp.runtime.tasks import compute_blocks
from distlbp.stages.ingest import load_faces
from distlbp.stages.model import Model
from distlbp.stores.chunks import ChunkedArray, Layout
from distlbp.stores.claims import LockToken
from distlbp.stores.samples import face_block, select, table_of
from distlbp.variables import HAS_MESH

#: The failure of a face that is nearly one grey level. Any two of them would look alike.
BLANK = "it is blank"


@dataclass(frozen=True)
class Staging:
    """Where an enrolment's features wait for their shards, in chunks of `chunk_rows`."""

    location: Location
    token: LockToken
    chunk_rows: int

    def array(self, chunks: int, example: Array) -> ChunkedArray:
        """So many chunks of rows like the example's."""
        length = example.shape[1]
        shape = (chunks * self.chunk_rows, length)
        layout = Layout(("sample", "element"), shape, (self.chunk_rows, length), str(example.dtype))
        return ChunkedArray(self.location, layout)

    def write(self, number: int, rows: Array) -> None:
        """Write rows to the start of a chunk."""
        missing = self.chunk_rows - len(rows)
        chunk = np.pad(rows, [(0, missing), (0, 0)]) if missing else rows
        array = self.array(number + 1, rows)
        self.token.confirm()
        array.write(array.layout.row_chunk(number), chunk)


class EncodedPhotos(NamedTuple):
    """What became of some photos.

    Attributes
    ----------
    table : what ingest finds out about each, with `failure`, its hashes and its quality
    features : a row for each usable one, or none if they were staged; None if none is usable
    """

    table: pd.DataFrame
    features: Array | None


@dataclass(frozen=True)
class PhotoEncoder:
    """Loads and encodes photos for one model. With `staging`, the features go there.

    It holds only what tasks need of the model.
    """

    encode: Callable[[FaceBlock], Array]
    mesher: Mesher | None
    colour: bool
    detector: Detector | None
    one_face: bool
    staging: Staging | None

    @classmethod
    def of(
        cls, model: Model, detector: Detector | None, one_face: bool, staging: Staging | None
    ) -> "PhotoEncoder":
        return cls(model.encode, model.mesher, model.colour, detector, one_face, staging)

    def encode_photos(self, photos: pd.DataFrame, block_rows: int, start: int) -> EncodedPhotos:
        """Encode a table of photos with `location`, so many in a task.

        `start` is the position of the first in its source, and a multiple of `block_rows`.
        """
        names = [name for name in GEOMETRY_COLUMNS if name in photos]
        encode = partial(self._encode_block, names)
        rows = np.arange(len(photos))
        columns = photos[names].to_numpy(float), start + rows
        if len(photos) <= min(FEW_PHOTOS, block_rows):
            return encode(photos["location"].tolist(), *columns)
        stage = "encode photos"
        example = np.empty(0, object)
        lazy = Pictures(photos).map_blocks(stage, encode, example, rows, block_rows, *columns)
        blocks = compute_blocks(stage, lazy)
        table = pd.concat([block.table for block in blocks], ignore_index=True)
        features = [block.features for block in blocks if block.features is not None]
        return EncodedPhotos(table, np.concatenate(features) if features else None)

    def _encode_block(
        self, names: list[str], pictures: Sequence[Picture], geometry: Array, positions: Array
    ) -> EncodedPhotos:
        """One task's work. `geometry` has the given landmarks and boxes, in the columns `names`."""
        photos = pd.DataFrame(geometry, columns=names)
        photos["location"] = pd.Series(np.fromiter(pictures, object), dtype=object)
        faces = load_faces(
            photos, detector=self.detector, one_face=self.one_face, colour=self.colour
        )
        table = table_of(faces)
        mark_blanks(table)
        is_usable = (table["failure"] == "").to_numpy()
        if self.mesher:
            table[HAS_MESH] = False
        if not is_usable.any():
            return EncodedPhotos(table, None)

        usable = faces if is_usable.all() else select(faces, is_usable)
        block = face_block(usable, colour=self.colour)
        if self.mesher:
            meshes = self.mesher.meshes(block.images)
            block = replace(block, mesh=meshes)
            table.loc[is_usable, HAS_MESH] = has_mesh(meshes)
        features = in_parts(self.encode, block)
        if self.staging is None:
            return EncodedPhotos(table, features)
        self.staging.write(int(positions[0]) // self.staging.chunk_rows, features)
        return EncodedPhotos(table, features[:0].copy())


def mark_blanks(table: pd.DataFrame) -> None:
    """Give the failure `BLANK` to those measured faces of a table that show nothing."""
    is_blank = (table["failure"] == "") & are_blank(table)
    table["failure"] = table["failure"].mask(is_blank, BLANK)
