"""The degraded copies of a run's probes, which all its contenders, folds and seeds share."""

from dataclasses import dataclass

import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.experiment.folder import StoreRecord
from distlbp.images.mesh import with_meshes
from distlbp.results import split_degradation
from distlbp.runtime.progress import as_part, as_step
from distlbp.stages.degrade import degrade_faces
from distlbp.stores.runs import degraded_mesh
from distlbp.stores.samples import select, table_of, with_table
from distlbp.variables import HASH_COLUMNS, QUALITY_COLUMNS

#: A copy has its own values of these. It keeps all others, and with `original` its identity.
_COLUMNS_OF_PIXELS = ["digest", *HASH_COLUMNS, *QUALITY_COLUMNS]


@dataclass(frozen=True)
class DegradedProbes:
    """Every probe of a run under one kind and level of damage.

    Attributes
    ----------
    rows : the probes' rows in the protocol's table, ascending
    faces : their copies, whose pixels are lazy
    """

    rows: Array
    faces: xr.Dataset

    @classmethod
    def of(cls, faces: xr.Dataset, rows: Array, name: str, seed: int) -> "DegradedProbes":
        """Degrade these rows of `faces` as `name` says, such as ``blur=2``."""
        kind, level = split_degradation(name)
        with as_part(name), as_step("degrade", counted_by="ingest"):  # Ingest measures the copies.
            return cls(rows, degrade_faces(select(faces, rows), {kind: level}, seed))

    def with_meshes(self, name: str, weights: bytes, record: StoreRecord) -> "DegradedProbes":
        """The same probes, with meshes that are placed on their degraded pixels and stored."""
        place = degraded_mesh(record.out, name)
        record.reserve([place])
        with as_part(name), as_step("mesh"):
            return DegradedProbes(self.rows, with_meshes(self.faces, place, weights))

    def select(self, rows: Array, table: pd.DataFrame) -> xr.Dataset:
        """The copies of some rows of a protocol's `table`, with its splits and templates."""
        faces = select(self.faces, self.rows.searchsorted(rows))
        of_pixels = table_of(faces).filter(_COLUMNS_OF_PIXELS)
        return with_table(faces, table.iloc[rows].reset_index(drop=True).assign(**of_pixels))
