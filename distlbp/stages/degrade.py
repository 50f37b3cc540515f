"""Degrade: the same faces, as if their photos had been poor."""

from functools import partial
from numbers import Integral

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.degradation import Damage, checked_damage, degrade_crops
from distlbp.errors import DistlbpError, check_seed, check_type
from distlbp.images.pictures import BLOCK_PICTURES, lazy_column
from distlbp.images.quality import photo_scales
from distlbp.runtime.tasks import map_rows
from distlbp.stages.ingest import Source, as_faces
from distlbp.stores.chunks import even_chunk
from distlbp.stores.samples import count_samples, for_user, lazy_rows, table_of
from distlbp.variables import IMAGE


def degrade(
    faces: Source,
    *,
    blur: float | None = None,
    noise: float | None = None,
    dark: float | None = None,
    small: float | None = None,
    jpeg: float | None = None,
    cover: float | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Give lazy copies of some faces, with one or several kinds of damage.

    A copy keeps its face's identity, so the two are never compared with each other. It gets a new
    `digest` and new measures of quality, for which the pixels are computed once now.

    Parameters
    ----------
    faces : faces from `ingest`, lazy or stored, or anything that `ingest` takes
    blur : a Gaussian's deviation, in pixels of the face box
    noise : the deviation of Gaussian noise in the photo, in grey levels
    dark : a factor of brightness, from 0 to 1
    small : a divisor of the photo's resolution
    jpeg : the JPEG quality at which the photo is saved, from 1 to 100
    cover : the share of the face that is hidden, from below
    seed : of the noise, and of where the photo's pixels lie on an aligned face

    Examples
    --------
    >>> faces = distlbp.ingest(distlbp.write_drawn_faces(tmp_path, subjects=2, images=1))
    >>> dim = degrade(faces, dark=0.2, noise=2)
    >>> bool((dim["original"] == faces["original"]).all()), int(dim["image"].max()) < 70
    (True, True)
    """
    given = {
        "blur": blur,
        "noise": noise,
        "dark": dark,
        "small": small,
        "jpeg": jpeg,
        "cover": cover,
    }
    damage = checked_damage({name: level for name, level in given.items() if level is not None})
    if not damage:
        raise DistlbpError(f"Name a kind of damage, as in blur=2; there are {', '.join(given)}.")
    check_type("seed", seed, Integral, "a whole number")
    check_seed(seed)
    return for_user(degrade_faces(as_faces(faces), damage, seed))


def degrade_faces(faces: xr.Dataset, damage: Damage | None, seed: int = 0) -> xr.Dataset:
    """Lazy degraded copies of ingested faces. Without `damage`, each gets a random one.

    The copies have no mesh, so a frontal model places one on the degraded pixels.
    """
    table = table_of(faces)
    block_rows = even_chunk(count_samples(faces), BLOCK_PICTURES)
    crops = lazy_rows(faces, IMAGE, block_rows)
    degraded = map_rows(
        "degrade",
        partial(_degrade_block, damage, seed),
        np.empty((0, *crops.shape[1:]), np.uint8),
        crops,
        lazy_column(table["digest"].to_numpy(object), block_rows),
        lazy_column(photo_scales(table, faces.attrs["alignment"]), block_rows),
    )
    changed = faces.drop_vars(["mesh", "mesh_weights"], errors="ignore")
    changed = changed.assign({IMAGE: (faces[IMAGE].dims, degraded)})
    changed.encoding = {}
    failed = {key: value for key, value in faces.attrs.items() if key == "sample_failed"}
    # Ingest gives changed crops their new digests and measures, and keeps their identity.
    return as_faces(changed).assign_attrs(failed)


def _degrade_block(
    damage: Damage | None, seed: int, crops: Array, digests: Array, scales: Array
) -> Array:
    """A face without a digest has failed, and stays blank."""
    rows = np.flatnonzero(digests != "")
    degraded = np.zeros_like(crops)
    degraded[rows] = degrade_crops(
        crops[rows], digests[rows], damage, scales=scales[rows], seed=seed
    )
    return degraded
