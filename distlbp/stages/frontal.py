"""Meshes for stored faces: placed once on the workers, and kept for every method and fold."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from distlbp.fingerprints import fingerprint
from distlbp.frontal import MEAN_MESH, has_mesh
from distlbp.learning.shares import BLOCK_ROWS, row_blocks
from distlbp.locations import Location, PathLike
from distlbp.stages.mesh import REVISION, Mesher
from distlbp.stages.mesh_weights import mesh_weights
from distlbp.stores.building import building
from distlbp.stores.chunks import Layout, even_chunk
from distlbp.stores.faces import content_fingerprint
from distlbp.stores.samples import Meshes, Samples

_UNTRUSTED = "too dark, turned too far or cropped too tightly for the mesh"
_WITH_EYES = "aligned as usual"
_WITHOUT_EYES = "given the set's median mesh, or left as it is if most faces have none"


def with_meshes(faces: Samples, place: Location, weights: PathLike | None) -> Samples:
    """The same samples, carrying meshes that are stored at `place` and computed only once."""
    mesher = Mesher(mesh_weights(weights))
    shape = len(faces), *MEAN_MESH.shape
    chunks = even_chunk(len(faces), BLOCK_ROWS), *shape[1:]
    layout = Layout(("sample", "point", "axis"), shape, chunks, "float32")
    stamp = fingerprint(REVISION, content_fingerprint(faces))
    with building(place, "mesh", stamp, layout) as build:
        crops = faces.array.lazy_rows(faces.rows, build.writer.array.layout.chunks[0])
        build.fill_from("mesh", mesher.lazy(crops))
        store = build.publish(xr.Dataset(attrs={"revision": REVISION}))
    return replace(faces, meshes=Meshes(store.bulk, np.arange(len(faces)), mesher.weights))


def unmeshed(faces: Samples) -> list[dict[str, Any]]:
    """The audit's entries for the faces that keep their plain alignment."""
    if faces.meshes is None:
        return []
    parts = (faces.meshes.take(block).read() for block in row_blocks(len(faces), 2**16))
    paths = faces.table["path"][~np.concatenate([has_mesh(part) for part in parts])]
    fate = _WITHOUT_EYES if faces.attrs["alignment"] == "none" else _WITH_EYES
    return [{"paths": [path], "reason": f"{_UNTRUSTED}; {fate}"} for path in paths]
