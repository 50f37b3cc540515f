"""From photos to rows of features, each block in one task, so that no crop leaves its worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.faces import (
    LANDMARK_COLUMNS,
    FaceBlock,
    box_landmarks,
    kept_shapes,
    unknown_landmarks,
)
from distlbp.frontal import has_mesh
from distlbp.gallery.shards import GEOMETRY_COLUMNS
from distlbp.images.alignment import FEW_PHOTOS, Aligner, alignment_of
from distlbp.images.colour import cut_in_colour
from distlbp.images.crops import CropSummary, crop_block
from distlbp.images.detection import Detector
from distlbp.images.mesh import Mesher
from distlbp.images.pictures import Picture, Pictures
from distlbp.images.quality_range import are_blank
from distlbp.locations import Location
from distlbp.methods.training import in_parts
from distlbp.runtime.tasks import compute_blocks
from distlbp.stages.model import Model
from distlbp.stores.chunks import ChunkedArray, Layout
from distlbp.stores.claims import LockToken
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
    columns : what ingest finds out about each, with `failure`, its hashes and its quality
    features : a row for each usable one, or none if they were staged; None if none is usable
    """

    columns: dict[str, Array]
    features: Array | None


@dataclass(frozen=True)
class PhotoEncoder:
    """Crops, measures and encodes photos for one model. With `staging`, the features go there."""

    aligner: Aligner
    encode: Callable[[FaceBlock], Array]
    mesher: Mesher | None
    colour: bool
    staging: Staging | None = None

    @classmethod
    def of(
        cls, model: Model, photos: pd.DataFrame, detector: Detector | None, one_face: bool
    ) -> "PhotoEncoder":
        aligner = Aligner(alignment_of(photos, detector), detector, one_face=one_face)
        return cls(aligner, model.encode, model.mesher, model.colour)

    def encode_photos(self, photos: pd.DataFrame, block_rows: int, start: int) -> EncodedPhotos:
        """Encode a table of photos with `location`, so many in a task.

        `start` is the position of the first in its source, and a multiple of `block_rows`.
        """
        geometry = _geometry(photos, len(photos))
        positions = start + np.arange(len(photos))
        if len(photos) <= min(FEW_PHOTOS, block_rows):
            return self(photos["location"].tolist(), geometry, positions)
        rows = np.arange(len(photos))
        example = np.empty(0, object)
        stage = "encode photos"
        lazy = Pictures(photos).map_blocks(
            stage, self, example, rows, block_rows, geometry, positions
        )
        blocks = compute_blocks(stage, lazy)
        columns = {n: np.concatenate([b.columns[n] for b in blocks]) for n in blocks[0].columns}
        features = [block.features for block in blocks if block.features is not None]
        return EncodedPhotos(columns, np.concatenate(features) if features else None)

    def __call__(
        self, pictures: Sequence[Picture], geometry: Array, positions: Array
    ) -> EncodedPhotos:
        """One task's work. `geometry` has the pictures' given landmarks and boxes."""
        block = crop_block(self.aligner, pictures, _places(geometry))
        tables = (self.aligner.findings_table(block.findings), CropSummary.of(block.crops).hashes)
        columns = {name: table[name].to_numpy() for table in tables for name in table.column_names}
        is_blank = (columns["failure"] == "") & are_blank(columns)
        columns["failure"] = np.where(is_blank, BLANK, columns["failure"])
        if self.mesher:
            columns[HAS_MESH] = np.zeros(len(geometry), bool)
        usable = np.flatnonzero(columns["failure"] == "")
        if not len(usable):
            return EncodedPhotos(columns, None)

        if self.aligner.detector:
            geometry = _geometry(columns, len(geometry))
        geometry = geometry[usable]
        landmarks = unknown_landmarks(len(usable))
        if self.aligner.alignment != "none":
            landmarks = box_landmarks(geometry[:, : len(LANDMARK_COLUMNS)].reshape(landmarks.shape))
        crops = block.crops if len(usable) == len(block.crops) else block.crops[usable]
        faces = FaceBlock(crops, landmarks)
        if self.mesher:
            meshes = self.mesher.meshes(crops)
            faces = replace(faces, mesh=meshes)
            columns[HAS_MESH][usable] = has_mesh(meshes)
        if self.colour:
            files = [pictures[row] for row in usable.tolist()]
            digests = [block.source_digests[row] for row in usable]
            rgb = cut_in_colour(self.aligner, files, geometry, columns["digest"][usable], digests)
            shapes = np.column_stack([columns["source_height"], columns["source_width"]])
            faces = faces.with_colour(rgb, kept_shapes(shapes[usable], _places(geometry)[:, 4:]))

        features = in_parts(self.encode, faces)
        if self.staging is None:
            return EncodedPhotos(columns, features)
        self.staging.write(int(positions[0]) // self.staging.chunk_rows, features)
        return EncodedPhotos(columns, features[:0].copy())


def _geometry(columns: "pd.DataFrame | dict[str, Array]", count: int) -> Array:
    """float64 (photos, `GEOMETRY_COLUMNS`), NaN where unknown. `reindex` would take longer."""
    geometry = np.full((count, len(GEOMETRY_COLUMNS)), np.nan)
    for position, name in enumerate(GEOMETRY_COLUMNS):
        if name in columns:
            geometry[:, position] = columns[name]
    return geometry


def _places(geometry: Array) -> Array:
    """The eyes and the box, as `source_places` gives them."""
    return np.hstack([geometry[:, :4], geometry[:, len(LANDMARK_COLUMNS) :]])
