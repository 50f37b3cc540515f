"""Other people's embeddings as features, for the same tiles, metrics and search."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import add
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import digest, fingerprint, text_digests
from distlbp.formats.archives import is_archive
from distlbp.formats.sources import read_source
from distlbp.formats.vectors import read_vectors
from distlbp.kernels.real_rows import RealRows
from distlbp.locations import Location, PathLike
from distlbp.methods import METHODS
from distlbp.runtime.tasks import batches, map_tasks, task_name, thread_count
from distlbp.stores.building import building
from distlbp.stores.features import METRICS, feature_layout, with_comparator
from distlbp.stores.samples import sample_dataset

REVISION = 2
_BLOCK_VALUES = 2**18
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
        """The array. Of a local ``.npy`` file or of Zarr, nothing is read yet."""
        return read_vectors(self.location).array

    def check_count(self, images: int) -> None:
        if (rows := self.open().shape[0]) != images:
            raise DistlbpError(
                f"{self.location} has {rows:,} rows, but {images:,} images are listed. It needs "
                "one row for each, in the manifest's order."
            )

    def read(self, rows: Array, dtype: Any = np.float64) -> Array:
        array = self.open()
        is_run = (np.diff(rows) == 1).all()
        return np.asarray(array[rows[0] : rows[-1] + 1] if is_run else array[rows], dtype)

    def survey(self, rows: Array, paths: "pd.Series[str]") -> None:
        """Refuse rows that cannot be compared, or that the file gives to other images."""
        self._inspect(rows, paths, with_digests=False)

    def _inspect(self, rows: Array, paths: "pd.Series[str]", with_digests: bool) -> list[str]:
        read_vectors(self.location).check_paths(rows, paths)
        step = max(1, _BLOCK_VALUES // self.open().shape[1])
        work = batches(np.split(rows, range(step, len(rows), step)), 8 * thread_count())
        found = list(chain(*map_tasks("check embeddings", _survey, work, self, with_digests)))
        norms = np.concatenate([part for _, part in found])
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
        return [each for part, _ in found for each in part]

    def store(self, rows: Array, table: pd.DataFrame, features: PathLike) -> xr.Dataset:
        """Write the given rows, which `table` describes, as a features store."""
        array, digests = self.open(), self._inspect(rows, table["path"], with_digests=True)
        read_vectors(self.location).check_subjects(rows, table)
        length, content = array.shape[1], fingerprint(digests)
        # Nothing in the numbers says which model made them, so only a name can join two files.
        origin = self.name or content
        model = fingerprint(REVISION, origin, length, self.metric)
        if "digest" not in table:
            # Two images may well share an embedding, and two folders a path.
            table = table.assign(digest=text_digests(map(add, table["path"].tolist(), digests)))
        is_narrow = np.can_cast(array.dtype, np.float32)
        layout = feature_layout(len(rows), length, np.float32 if is_narrow else np.float64)

        with building(features, "features", fingerprint(model, content), layout) as build:
            chunks = da.core.normalize_chunks(build.writer.array.layout.chunks, layout.shape)
            lazy = da.from_array(rows, chunks[:1], task_name("rows")).map_blocks(
                partial(self.read, dtype=layout.dtype),
                new_axis=1,
                chunks=chunks,
                meta=np.empty((0, 0), layout.dtype),
            )
            build.fill_from("import", lazy)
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
    source.check_count(len(table))
    is_blank = table["subject"] == ""
    if is_blank.any() and not is_blank.all():  # They would be taken for one person.
        raise DistlbpError(
            f"{listing} has no subject for {some_of(table['path'][is_blank])}. "
            "Give one on every row, or for probes on none."
        )
    return source.store(np.arange(len(table)), table, features)


def require_listed_order(source: Location) -> None:
    if source.is_folder() or is_archive(source):
        raise DistlbpError(
            f"{source} is a folder or an archive, which does not say which image each embedding "
            "belongs to. Give a manifest that lists the images in the order of the rows."
        )


def _survey(
    blocks: Sequence[Array], embeddings: Embeddings, with_digests: bool
) -> list[tuple[list[str], Array]]:
    found = []
    for rows in blocks:
        # Galleries know their images by the digests of float64 rows.
        vectors = np.ascontiguousarray(embeddings.read(rows))
        found.append(
            ([digest(row.data) for row in vectors] if with_digests else [], _norms(vectors))
        )
    return found


def _norms(vectors: Array) -> Array:
    """NaN for a row that is not finite."""
    with np.errstate(all="ignore"):
        norms: Array = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        is_extreme = ~((norms > 1e-140) & (norms < 1e140))  # Its squares may overflow or vanish.
        largest = abs(vectors[is_extreme]).max(axis=1)
        scaled = np.linalg.norm(vectors[is_extreme] / largest[:, None], axis=1)
        norms[is_extreme] = np.where(largest == 0, 0, largest * scaled)
    return norms
