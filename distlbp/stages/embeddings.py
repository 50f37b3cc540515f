"""Other people's embeddings as features, for the same tiles, metrics and search."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import add
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.formats.archives import is_archive
from distlbp.formats.sources import read_source
from distlbp.formats.vectors import read_vectors
from distlbp.kernels.real_rows import RealRows
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import batches, map_tasks, thread_count
from distlbp.stores.building import ChunkWriter, building
from distlbp.stores.chunks import Index
from distlbp.stores.features import METRICS, feature_layout, row_digests, with_comparator
from distlbp.stores.samples import sample_dataset

REVISION = 2
_BLOCK_VALUES = 2**18
_TASKS_PER_THREAD = 4
# A name becomes a folder of a run.
_NAME = re.compile(r"[^\W_][\w+-]{0,63}")


@dataclass(frozen=True)
class Embeddings:
    """An array (images, length) in a file or in Zarr, and how to compare its rows."""

    location: Location
    name: str = ""
    metric: str = "cosine"
    largest_norm: float | None = None

    def __post_init__(self) -> None:
        if self.name and (not _NAME.fullmatch(self.name) or _is_reserved(self.name)):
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
        """The array. Of a local ``.npy`` file or of Zarr, nothing is read yet."""
        return read_vectors(self.location).array

    def check_count(self, images: int) -> None:
        if (rows := self.open().shape[0]) != images:
            raise DistlbpError(
                f"{self.location} has {rows:,} rows, but {images:,} images are listed. It needs "
                "one row for each, in the manifest's order."
            )

    def read(self, rows: Array, dtype: Any = np.float64) -> Array:
        return _taken(self.open(), rows, dtype)

    def survey(self, rows: Array, paths: "pd.Series[str]") -> None:
        """Refuse rows that cannot be compared, or that the file gives to other images."""
        self._inspect(rows, paths, with_digests=False)

    def _inspect(self, rows: Array, paths: "pd.Series[str]", with_digests: bool) -> list[Any]:
        """For each block, the digests of its rows, and those of its paths with them."""
        read_vectors(self.location).check_paths(rows, paths)
        step = max(1, _BLOCK_VALUES // self.open().shape[1])
        starts = batches(range(0, len(rows), step), _TASKS_PER_THREAD * thread_count())
        parts = [slice(each[0], each[-1] + step) for each in starts]
        work = [(rows[part], paths.iloc[part] if with_digests else None) for part in parts]
        found = list(chain(*map_tasks("check embeddings", _survey, work, self, step)))
        norms = np.concatenate([part for part, _ in found])
        for is_bad, fault in (
            (np.isnan(norms), "hold NaN or infinity. Leave those images out"),
            (norms == 0, "are all zeros, as missing ones are. Leave those images out"),
            (
                norms > (self.largest_norm or np.inf) * (1 + 1e-12),
                f"have norms up to {norms.max():g}, above `largest_norm`",
            ),
        ):
            if is_bad.any():
                raise DistlbpError(
                    f"{self.location}: the rows of {some_of(paths[is_bad])} {fault}."
                )
        return [part for _, part in found]

    def _identified(self, rows: Array, table: pd.DataFrame) -> tuple[str, pd.DataFrame]:
        """A fingerprint of the rows, and the table with a digest of each image."""
        of_rows, of_images = zip(*self._inspect(rows, table["path"], True), strict=True)
        if "digest" not in table:
            table = table.assign(digest=pd.array(pa.chunked_array(of_images), dtype="str"))
        return fingerprint(pa.chunked_array(of_rows).to_pylist()), table

    def store(self, rows: Array, table: pd.DataFrame, features: PathLike) -> xr.Dataset:
        """Write the given rows, which `table` describes, as a features store."""
        array, (content, table) = self.open(), self._identified(rows, table)
        read_vectors(self.location).check_subjects(rows, table)
        # Nothing in the numbers says which model made them, so only a name can join two files.
        origin, length = self.name or content, array.shape[1]
        model = fingerprint(REVISION, origin, length, self.metric)
        is_narrow = np.can_cast(array.dtype, np.float32)
        layout = feature_layout(len(rows), length, np.float32 if is_narrow else np.float64)

        with building(features, "features", fingerprint(model, content), layout) as build:
            planned = build.writer.array.layout
            units = build.unfinished("import", planned.row_chunks())
            chunks = [(unit, rows[planned.region(unit)[0]]) for unit in units]
            work = batches(chunks, _TASKS_PER_THREAD * thread_count())
            map_tasks("import", _copy, work, self, build.writer)
            small = sample_dataset(
                table, method=self.name or "embeddings", model=model, origin=origin
            )
            comparator = RealRows(METRICS.index(self.metric))
            return build.publish(with_comparator(small, comparator)).to_xarray()


def import_embeddings(
    embeddings: PathLike,
    manifest: PathLike | None,
    features: PathLike,
    *,
    name: str | None = None,
    metric: str = "cosine",
    largest_norm: float | None = None,
) -> xr.Dataset:
    r"""Turn another model's embeddings into a features store. The images need not exist.

    Parameters
    ----------
    embeddings : an array (images, length), as ``.npy``, ``.npz``, ``.mat``, Zarr or a table
    manifest : a manifest that lists the images in the same order; probes need no subject.
        None, or the file itself, if that carries its labels or paths.
    features : where to write the store
    name : the model's name. Only imports with one name can be compared with each other.
    metric : ``cosine``, ``euclidean`` (scored as minus half the squared distance) or
        ``inner-product``
    largest_norm : refuse rows that are longer than this

    Returns
    -------
    The store: the rows as `feature` (sample, element), with the manifest's columns as coordinates.

    Examples
    --------
    >>> np.save(tmp_path / "rows.npy", np.eye(2, 3))
    >>> _ = (tmp_path / "list.csv").write_text("path,subject\na.jpg,Ann\nb.jpg,Bob")
    >>> files = (tmp_path / name for name in ("rows.npy", "list.csv", "features.zarr"))
    >>> import_embeddings(*files, name="net")["feature"].shape
    (2, 3)
    """
    source = Embeddings(Location.of(embeddings), name or "", metric, largest_norm)
    listing = Location.of(embeddings if manifest is None else manifest)
    if listing == source.location:
        table = read_vectors(listing).table()
    else:
        require_listed_order(listing)
        table = read_source(listing, require_subject=False, needs_images=False)
    table = table.drop(columns="location")
    pa.default_memory_pool().release_unused()  # Arrow would keep what reading took.
    source.check_count(len(table))
    is_blank = table["subject"] == ""
    if is_blank.any() and not is_blank.all():  # They would be taken for one person.
        raise DistlbpError(
            f"{listing} has no subject for {some_of(table['path'][is_blank])}. "
            "Give one on every row, or for probes on none."
        )
    return source.store(np.arange(len(table)), table, features)


def _is_reserved(name: str) -> bool:
    from distlbp.methods import METHODS

    return name.lower() in (*METHODS.built_in, "previous")


def require_listed_order(source: Location) -> None:
    if source.is_folder() or is_archive(source):
        raise DistlbpError(
            f"{source} is a folder or an archive, which does not say which image each embedding "
            "belongs to. Give a manifest that lists the images in the order of the rows."
        )


def _survey(
    work: tuple[Array, "pd.Series[str] | None"], embeddings: Embeddings, step: int
) -> list[tuple[Array, Any]]:
    (rows, paths), found = work, []
    for start in range(0, len(rows), step):
        vectors = np.ascontiguousarray(embeddings.read(rows[start : start + step]))
        named = None if paths is None else _digests(vectors, paths.iloc[start : start + step])
        found.append((_norms(vectors), named))
    return found


def _digests(vectors: Array, paths: "pd.Series[str]") -> tuple[Any, Any]:
    """Galleries know their images by the digests of float64 rows, and of their paths.

    Two images may well share an embedding, and two folders a path.
    """
    of_rows = row_digests(vectors)
    of_images = text_digests(map(add, paths.tolist(), of_rows))
    return pa.array(of_rows, pa.large_string()), pa.array(of_images, pa.large_string())


def _copy(
    chunks: Sequence[tuple[Index, Array]], embeddings: Embeddings, writer: ChunkWriter
) -> None:
    array = embeddings.open()
    for index, rows in chunks:
        writer.write_one(index, _taken(array, rows, writer.array.layout.dtype))


def _taken(array: Any, rows: Array, dtype: Any) -> Array:
    is_run = (np.diff(rows) == 1).all()
    return np.asarray(array[rows[0] : rows[-1] + 1] if is_run else array[rows], dtype)


def _norms(vectors: Array) -> Array:
    """NaN for a row that is not finite."""
    with np.errstate(all="ignore"):
        norms: Array = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        is_extreme = ~((norms > 1e-140) & (norms < 1e140))  # Its squares may overflow or vanish.
        largest = abs(vectors[is_extreme]).max(axis=1)
        scaled = np.linalg.norm(vectors[is_extreme] / largest[:, None], axis=1)
        norms[is_extreme] = np.where(largest == 0, 0, largest * scaled)
    return norms
