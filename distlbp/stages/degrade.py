"""Degrade: the same faces, as if their photos had been poor."""

from collections.abc import Sequence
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
from distlbp.stores.samples import count_samples, for_user, has_colour, lazy_rows, table_of
from distlbp.variables import COLOUR_IMAGE, HAS_MESH, IMAGE, RESOLUTION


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
    faces : faces from `ingest`, lazy or stored, or anything that `ingest` takes. Faces that were
        ingested in colour keep it.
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


def degrade_faces(faces: xr.Dataset, damage: Damage, seed: int = 0) -> xr.Dataset:
    """Lazy degraded copies of ingested faces.

    The copies have no mesh, so a frontal model places one on the degraded pixels.
    """
    changed = with_degraded_pixels(faces, [damage] * count_samples(faces), seed)
    resolutions = faces[RESOLUTION].to_numpy() / damage.get("small", 1)
    changed.coords[RESOLUTION] = "sample", resolutions.round(1)
    failed = {key: value for key, value in faces.attrs.items() if key == "sample_failed"}
    # Ingest gives changed crops their new digests and measures, and keeps their identity.
    return as_faces(changed, colour=has_colour(faces)).assign_attrs(failed)


def with_degraded_pixels(faces: xr.Dataset, damages: Sequence[Damage], seed: int) -> xr.Dataset:
    """The faces without a mesh, each with its own damage. They keep the old pixels' metadata."""
    table = table_of(faces)
    block_rows = even_chunk(len(table), BLOCK_PICTURES)
    columns = [
        np.array(damages, object),
        table["digest"].to_numpy(object),
        photo_scales(table, faces.attrs["alignment"]),
    ]
    lazy_columns = [lazy_column(column, block_rows) for column in columns]
    changed = faces.drop_vars(["mesh", "mesh_weights", HAS_MESH], errors="ignore")
    changed.encoding = {}
    for name in (IMAGE, COLOUR_IMAGE) if has_colour(faces) else (IMAGE,):
        crops = lazy_rows(faces, name, block_rows)
        example = np.empty((0, *crops.shape[1:]), np.uint8)
        degraded = map_rows("degrade", partial(_degrade_block, seed), example, crops, *lazy_columns)
        changed[name] = faces[name].dims, degraded
    return changed


def _degrade_block(seed: int, crops: Array, damages: Array, digests: Array, scales: Array) -> Array:
    """A face without a digest has failed, and stays blank."""
    degraded = np.zeros_like(crops)
    for row in np.flatnonzero(digests != ""):
        one = slice(row, row + 1)
        degraded[one] = degrade_crops(
            crops[one], digests[one], damages[row], scales=scales[one], seed=seed
        )
    return degraded
