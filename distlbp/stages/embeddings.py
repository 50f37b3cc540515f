"""Other people's embeddings as features, for the same tiles, metrics and search."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import digest, fingerprint, text_digests
from distlbp.formats.sources import read_source
from distlbp.kernels.real_rows import RealRows
from distlbp.locations import Location, PathLike
from distlbp.methods import METHODS
from distlbp.runtime.tasks import batches, map_tasks, thread_count
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index
from distlbp.stores.features import METRICS, feature_layout, with_comparator
from distlbp.stores.samples import sample_dataset

REVISION = 2
MOST_LENGTH = 65_536
_BLOCK_VALUES = 2**21
# A name becomes a folder of a run.
_NAME = re.compile(r"[^\W_][\w+-]{0,63}")


@dataclass(frozen=True)
class Embeddings:
    """An array (images, length) in a ``.npy`` file or in Zarr, and how to compare its rows."""

    location: Location
    name: str = ""
    metric: str = "cosine"
    largest_norm: float | None = None

    def __post_init__(self) -> None:
        if self.name and (
            not _NAME.fullmatch(self.name) or self.name.lower() in (*METHODS.built_in, "previous")
        ):
            raise DistlbpError(
                "Embeddings need a name of letters, digits, - and _ that is not one of distlbp's "
                f"own; got {self.name!r}."
            )
        if self.metric not in METRICS:
            raise DistlbpError(
                f"There is no metric {self.metric!r}. Choose from {some_of(METRICS)}."
            )
        if self.largest_norm is not None and not 0 < self.largest_norm < np.inf:
            raise DistlbpError(f"The largest norm must be above 0; got {self.largest_norm}.")

    @property
    def parameters(self) -> dict[str, Any]:
        return {"file": str(self.location), "metric": self.metric}

    def open(self) -> Any:
        """The array, of which nothing is read yet."""
        location = self.location
        if not location.exists():
            raise DistlbpError(f"There is no folder or file {location}.")
        try:
            if location.is_folder() or not location.is_local:
                array: Any = zarr.open_array(location.url, mode="r")
            else:
                array = np.lib.format.open_memmap(location.url, mode="r")
        except (ValueError, OSError, EOFError) as error:
            raise DistlbpError(
                f"{location} is neither a local .npy file of numbers nor a Zarr array ({error}). "
                "Save one array with numpy.save, or name an array inside a Zarr group."
            ) from None
        if (
            array.ndim != 2
            or array.dtype.kind not in "fiu"
            or not 0 < array.shape[1] <= MOST_LENGTH
        ):
            raise DistlbpError(
                f"{location} holds {array.dtype} of shape {array.shape}. Embeddings are numbers "
                f"of shape (images, length), with a length of at most {MOST_LENGTH:,}."
            )
        return array

    def check_count(self, images: int) -> None:
        if (rows := self.open().shape[0]) != images:
            raise DistlbpError(
                f"{self.location} has {rows:,} rows, but {images:,} images are listed. It needs "
                "one row for each, in the manifest's order."
            )

    def read(self, rows: Array) -> Array:
        array = self.open()
        is_run = (np.diff(rows) == 1).all()
        return np.asarray(array[rows[0] : rows[-1] + 1] if is_run else array[rows], np.float64)

    def survey(self, rows: Array, paths: "pd.Series[str]") -> list[str]:
        """Each row's digest. Refuses rows that cannot be compared."""
        step = max(1, _BLOCK_VALUES // self.open().shape[1])
        work = batches(np.split(rows, range(step, len(rows), step)), 8 * thread_count())
        parts = [
            part for task in map_tasks("check embeddings", _survey, work, self) for part in task
        ]
        norms = np.concatenate([norms for _, norms in parts])
        for is_bad, fault in (
            (np.isnan(norms), "hold NaN or infinity. Leave those images out"),
            (norms == 0, "are all zeros, as missing ones are. Leave those images out"),
            (
                norms > (self.largest_norm or np.inf) * (1 + 1e-12),
                f"have norms up to {norms.max():g}, above --largest-norm",
            ),
        ):
            if is_bad.any():
                raise DistlbpError(
                    f"{self.location}: the rows of {some_of(paths[is_bad])} {fault}."
                )
        return [each for digests, _ in parts for each in digests]

    def store(self, rows: Array, table: pd.DataFrame, features: PathLike) -> xr.Dataset:
        """Write the given rows, which `table` describes, as a features store."""
        array, digests = self.open(), self.survey(rows, table["path"])
        length, content = array.shape[1], fingerprint(digests)
        # Nothing in the numbers says which model made them, so only a name can join two files.
        origin = self.name or content
        model = fingerprint(REVISION, origin, length, self.metric)
        if "digest" not in table:
            # Two images may well share an embedding, and two folders a path.
            table = table.assign(digest=text_digests(table["path"] + digests))
        is_narrow = np.can_cast(array.dtype, np.float32)
        layout = feature_layout(len(rows), length, np.float32 if is_narrow else np.float64)

        with building(features, "features", fingerprint(model, content), layout) as build:
            layout = build.writer.array.layout
            units = build.unfinished("import", layout.row_chunks())
            work = [(unit, rows[layout.region(unit)[0]]) for unit in units]
            map_tasks("import", _import, batches(work), self, build.writer)
            small = sample_dataset(
                table, method=self.name or "embeddings", model=model, origin=origin
            )
            comparator = RealRows(METRICS.index(self.metric))
            return build.publish(with_comparator(small, comparator)).to_xarray()


def import_embeddings(
    embeddings: PathLike,
    manifest: PathLike,
    features: PathLike,
    *,
    name: str | None = None,
    metric: str = "cosine",
    largest_norm: float | None = None,
) -> xr.Dataset:
    """Turn another model's embeddings into a features store. The images need not exist.

    Parameters
    ----------
    embeddings : a ``.npy`` file or a Zarr array (images, length)
    manifest : a CSV manifest that lists the images in the same order; probes need no subject
    features : where to write the store
    name : the model's name. Only imports with one name can be compared with each other.
    metric : ``cosine``, ``euclidean`` (scored as minus half the squared distance) or
        ``inner-product``
    largest_norm : refuse rows that are longer than this

    Returns
    -------
    The store: the rows as `feature` (sample, element), with the manifest's columns as coordinates.
    """
    source = Embeddings(Location.of(embeddings), name or "", metric, largest_norm)
    require_listed_order(Location.of(manifest))
    table = read_source(manifest, require_subject=False).drop(columns="location")
    source.check_count(len(table))
    is_blank = table["subject"] == ""
    if is_blank.any() and not is_blank.all():  # They would be taken for one person.
        raise DistlbpError(
            f"{manifest} has no subject for {some_of(table['path'][is_blank])}. "
            "Give one on every row, or for probes on none."
        )
    return source.store(np.arange(len(table)), table, features)


def require_listed_order(source: Location) -> None:
    if source.is_folder():
        raise DistlbpError(
            f"{source} is a folder, which does not say which image each embedding belongs to. "
            "Give a manifest that lists the images in the order of the rows."
        )


def _survey(blocks: Sequence[Array], embeddings: Embeddings) -> list[tuple[list[str], Array]]:
    return [
        ([digest(row.tobytes()) for row in vectors], _norms(vectors))
        for vectors in map(embeddings.read, blocks)
    ]


def _norms(vectors: Array) -> Array:
    """NaN for a row that is not finite. Squares of the values themselves may overflow or vanish."""
    largest = abs(vectors).max(axis=1)
    with np.errstate(all="ignore"):
        norms = largest * np.linalg.norm(vectors / largest[:, None], axis=1)
    return np.where(largest == 0, 0, norms)


def _import(
    work: Sequence[tuple[Index, Array]], embeddings: Embeddings, writer: ChunkWriter
) -> None:
    for index, rows in work:
        writer.write_one(index, embeddings.read(rows).astype(writer.array.layout.dtype))
