"""Other models' embeddings as features, for the same matching, evaluation and search."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, check_contender_label, some_of
from distlbp.fingerprints import fingerprint, text_digests
from distlbp.formats.archives import is_archive
from distlbp.formats.sources import read_frame, read_source
from distlbp.formats.vectors import read_vectors
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import RealRows
from distlbp.locations import Location, PathLike
from distlbp.runtime.tasks import consume_blocks, light_task_count, task_name
from distlbp.stores.chunks import Index, Layout
from distlbp.stores.coordinates import from_coordinates
from distlbp.stores.features import (
    COMPARATORS,
    FULL_PRECISION,
    METRICS,
    feature_layout,
    row_digests,
    with_comparator,
)
from distlbp.stores.read import DESCRIPTION, ROW_FORMAT
from distlbp.stores.rows import Origin, lazy_variable, origin_of
from distlbp.stores.samples import (
    PathOrDataset,
    as_dataset,
    for_user,
    sample_dataset,
    with_array,
)
from distlbp.stores.write import write_store

REVISION = 2
_DIMS = ("sample", "element")
#: So many values stay in the processor's cache while they are checked and hashed.
_VALUES_AT_ONCE = 2**18


def import_embeddings(
    embeddings: PathLike | Array | xr.DataArray,
    manifest: PathLike | pd.DataFrame | None = None,
    features: PathLike | None = None,
    *,
    name: str | None = None,
    metric: str = "cosine",
    largest_norm: float | None = None,
) -> xr.Dataset:
    r"""Turn another model's embeddings into features, lazy or stored. The images need not exist.

    Parameters
    ----------
    embeddings : an array (images, length): in memory, or as ``.npy``, ``.npz``, ``.mat``, Zarr or
        a table
    manifest : a manifest or a DataFrame that lists the images in the same order; probes need no
        subject. None if the file carries its labels or paths, or the array has them as coordinates.
    features : where to write the store. Without it the features are lazy, and nothing is written.
    name : the model's name. Only imports with one name can be compared with each other.
    metric : ``cosine``, ``euclidean`` (scored as minus half the squared distance),
        ``inner-product`` or the name of a function in `distlbp.comparators`
    largest_norm : refuse rows that are longer than this

    Returns
    -------
    The rows as `feature` (sample, element), with the manifest's columns as coordinates.

    Examples
    --------
    >>> np.save(tmp_path / "rows.npy", np.eye(2, 3))
    >>> _ = (tmp_path / "list.csv").write_text("path,subject\na.jpg,Ann\nb.jpg,Bob")
    >>> files = (tmp_path / name for name in ("rows.npy", "list.csv", "features.zarr"))
    >>> import_embeddings(*files, name="net")["feature"].shape
    (2, 3)
    """
    source = Embeddings.of(embeddings, name or "", metric, largest_norm)
    table = _listed_images(source, manifest)
    pa.default_memory_pool().release_unused()  # Arrow would keep what reading took.
    source.check_count(len(table))
    is_blank = table["subject"] == ""
    if is_blank.any() and not is_blank.all():  # They would be taken for one person.
        raise DistlbpError(
            f"There is no subject for {some_of(table['path'][is_blank])}. "
            "Give one on every row, or for probes on none."
        )
    return for_user(source.features(np.arange(len(table)), table, features))


def _listed_images(embeddings: "Embeddings", manifest: Any) -> pd.DataFrame:
    """The table of the images that the embeddings stand for."""
    source = embeddings.source
    if isinstance(source, xr.DataArray) and manifest is None:
        manifest = _coordinates_table(source)
        if manifest.columns.empty:
            raise DistlbpError("The array has no `subject` or `path`, so give a `manifest` for it.")
    if isinstance(manifest, pd.DataFrame):
        table = read_frame(manifest, has_files=False, require_subject=False)
    elif manifest is None or (isinstance(source, Location) and Location.of(manifest) == source):
        assert isinstance(source, Location)
        table = read_vectors(source).table()
    else:
        require_listed_order(Location.of(manifest))
        table = read_source(manifest, require_subject=False, needs_images=False)
    return table.drop(columns="location", errors="ignore")


def require_listed_order(source: Location) -> None:
    if source.is_folder() or is_archive(source):
        raise DistlbpError(
            f"{source} is a folder or an archive, which does not say which image each embedding "
            "belongs to. Give a manifest that lists the images in the order of the rows."
        )


@dataclass(frozen=True, eq=False)
class Embeddings:
    """An array (images, length) in a file or in memory, and how to compare its rows.

    Its methods take `rows`, which are positions in the list of all images, and a `table` that
    describes just those images.
    """

    source: Location | xr.DataArray
    name: str = ""
    metric: str = "cosine"
    largest_norm: float | None = None

    @classmethod
    def of(
        cls, given: Any, name: str = "", metric: str = "cosine", largest_norm: float | None = None
    ) -> "Embeddings":
        """From a path, or from a NumPy, Dask or labelled array."""
        is_array = hasattr(given, "ndim")
        source = _as_rows(given) if is_array else Location.of(given)
        return cls(source, name, metric, largest_norm)

    def __post_init__(self) -> None:
        if self.name:
            check_contender_label(self.name)
            _check_not_a_method(self.name)
        _comparator_of(self.metric)
        if self.largest_norm is not None and not 0 < self.largest_norm < np.inf:
            raise DistlbpError(f"The largest norm must be above 0; got {self.largest_norm}.")

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Location) else "The array"

    @property
    def comparator(self) -> Comparator:
        return _comparator_of(self.metric)

    @property
    def parameters(self) -> dict[str, Any]:
        """What a run's results say of them."""
        if isinstance(self.source, Location):
            return {"file": str(self.source), "metric": self.metric}
        return {"metric": self.metric}

    def check_count(self, images: int) -> None:
        """Refuse an array that does not have a row for each of so many listed images."""
        if isinstance(self.source, Location):
            read_vectors(self.source).check_count(images)
        elif len(self.source) != images:
            raise DistlbpError(
                f"The array has {len(self.source):,} rows, but {images:,} images are listed. It "
                "needs one row for each, in the manifest's order."
            )

    def check_order(self, table: pd.DataFrame) -> None:
        """Refuse an array whose coordinates list the images of `table` in another order."""
        if isinstance(self.source, Location):
            return
        labels = _coordinates_table(self.source)
        for name in labels.columns.intersection(["path", "subject"]):
            given = labels[name].astype(str).tolist()
            listed = table[name].tolist()
            if given != listed and sorted(given) == sorted(listed):
                raise DistlbpError(
                    f"The coordinate {name} of {self.name} shows that its rows are not in the "
                    "order of the source. Sort them alike."
                )

    def check_rows(self, rows: Array, table: pd.DataFrame) -> None:
        """Refuse rows that cannot be compared, or that the file gives to other images."""
        self._inspect(self._origin(rows, table), table["path"], with_digests=False)

    def features(
        self, rows: Array, table: pd.DataFrame, path: PathLike | None = None
    ) -> xr.Dataset:
        """The rows as features: lazy, or written to a store at `path`. They are checked first."""
        origin = self._origin(rows, table)
        digests = self._inspect(origin, table["path"], with_digests=True)
        if "digest" not in table:
            # Two images may well share an embedding, and two folders a path.
            named = map(str.__add__, table["path"].tolist(), digests)
            table = table.assign(digest=pd.array(text_digests(named), dtype="str"))
        content = fingerprint(digests)
        # Nothing in the numbers says which model made them, so only a name can join two files.
        dataset = self._metadata(table, self.name or content, origin.layout.shape[1])
        layout = feature_layout(len(rows), origin.layout.shape[1], origin.layout.dtype)
        identity = fingerprint(dataset.attrs["model"], content)
        dataset = with_array(dataset, "feature", _DIMS, origin.lazy(layout.chunks[0]), identity)
        if path is None:
            return dataset
        return write_store(dataset, path, "import", light_task_count()).to_dataset()

    def features_in_place(self, rows: Array, table: pd.DataFrame) -> xr.Dataset:
        """Lazy features for pooling, whose rows are checked only as the tasks read them."""
        if not isinstance(self.source, Location):
            return self.features(rows, table)
        origin = self._origin(rows, table, checks_rows=True)
        dataset = self._metadata(table, self.name, origin.layout.shape[1])
        return dataset.assign(feature=lazy_variable(origin))

    def _given_array(self) -> Any:
        """Of a local ``.npy`` file or of Zarr, nothing is read yet."""
        return read_vectors(self.source).array if isinstance(self.source, Location) else self.source

    def _origin(self, rows: Array, table: pd.DataFrame, checks_rows: bool = False) -> Origin:
        array = self._given_array()
        dtype = _working_dtype(array.dtype)
        if isinstance(self.source, xr.DataArray):
            return origin_of(self.source.variable.astype(dtype, copy=False)).select(rows)
        layout = feature_layout(array.shape[0], array.shape[1], dtype)
        whole = Origin.of(_EmbeddingsFile(self.source, layout, checks_rows), _DIMS)
        return whole.select(read_vectors(self.source).match_rows(rows, table))

    def _metadata(self, table: pd.DataFrame, origin: str, length: int) -> xr.Dataset:
        dataset = sample_dataset(
            table,
            kind="features",
            method=self.name or "embeddings",
            model=fingerprint(REVISION, origin, length, self.metric),
            origin=origin,
            given_dtype=self._given_array().dtype.name,
        )
        return with_comparator(dataset, self.comparator)

    def _inspect(self, origin: Origin, paths: "pd.Series[str]", with_digests: bool) -> list[str]:
        """Check every row on the workers, and return their digests if asked."""
        lazy = origin.lazy()
        inspect = partial(_norms_and_digests, with_digests=with_digests)
        indices = np.ndindex(lazy.numblocks)
        found = consume_blocks("check embeddings", lazy, inspect, indices, light_task_count())
        norms = np.concatenate([block_norms for block_norms, _ in found])
        most = (self.largest_norm or np.inf) * (1 + 1e-12)
        for is_bad, fault in (
            (np.isnan(norms), "hold NaN or infinity. Leave those images out"),
            (norms == 0, "are all zeros, as missing ones are. Leave those images out"),
            (norms > most, f"have norms up to {norms.max():g}, above `largest_norm`"),
        ):
            if is_bad.any():
                raise DistlbpError(f"{self}: the rows of {some_of(paths[is_bad])} {fault}.")
        return [digest for _, digests in found for digest in digests]


def _check_not_a_method(name: str) -> None:
    """Results would pass for that method's. The name onnx says only how a network was run."""
    from distlbp.methods import METHODS

    if name.lower() in set(METHODS.built_in) - {"onnx"}:
        raise DistlbpError(
            f"Embeddings need a name that is not one of distlbp's own; got {name!r}."
        )


def _comparator_of(metric: str) -> Comparator:
    """The comparator of a built-in metric, or of a function that a plug-in has registered."""
    if metric in METRICS:
        return RealRows(METRICS.index(metric))
    choices = f"Choose from {', '.join(METRICS)}"
    if metric in COMPARATORS.built_in:
        raise DistlbpError(f"{metric} needs a model. {choices}.")
    try:
        kind = COMPARATORS[metric]
    except DistlbpError as error:
        raise DistlbpError(
            f"There is no metric {metric!r}. {choices}, or name the plug-in that adds it with "
            "`plugins`."
        ) from error
    return kind()


def _working_dtype(dtype: Any) -> type:
    """float32 if that holds every value, and otherwise float64."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


@dataclass(frozen=True)
class _EmbeddingsFile:
    """Reads rows of a file of embeddings in a task."""

    location: Location
    layout: Layout
    checks_rows: bool

    def take(self, rows: Array) -> Array:
        array = read_vectors(self.location).array
        is_run = len(rows) > 0 and (np.diff(rows) == 1).all()
        taken = array[rows[0] : rows[-1] + 1] if is_run else array[rows]
        vectors = np.asarray(taken, self.layout.dtype)
        is_bad = _are_unusable(vectors) if self.checks_rows else np.zeros(0, bool)
        if is_bad.any():
            raise DistlbpError(
                f"{self.location}: the rows {some_of(rows[is_bad])} (counted from 0) hold NaN or "
                "infinity, or are all zeros, as missing ones are. Compute them again."
            )
        return vectors


def _are_unusable(vectors: Array) -> Array:
    """Whether each row holds NaN or infinity, or nothing but zeros."""
    with np.errstate(all="ignore"):  # One fast pass clears all usual rows.
        squares = np.vecdot(vectors, vectors)
    is_doubtful: Array = ~((squares > 0) & (squares < np.inf))
    largest = abs(vectors[is_doubtful]).max(axis=1)
    is_doubtful[is_doubtful] = ~np.isfinite(largest) | (largest == 0)
    return is_doubtful


def _norms_and_digests(_: Index, block: Array, with_digests: bool) -> tuple[Array, list[str]]:
    norms = []
    digests = []
    step = max(1, _VALUES_AT_ONCE // block.shape[1])
    for start in range(0, len(block), step):
        vectors = np.ascontiguousarray(block[start : start + step], np.float64)
        norms.append(_norms(vectors))
        if with_digests:
            digests += row_digests(vectors)
    return np.concatenate(norms), digests


def _norms(vectors: Array) -> Array:
    """NaN for a row that is not finite."""
    with np.errstate(all="ignore"):
        norms: Array = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        is_extreme = ~((norms > 1e-140) & (norms < 1e140))  # Its squares may overflow or vanish.
        largest = abs(vectors[is_extreme]).max(axis=1)
        scaled = np.linalg.norm(vectors[is_extreme] / largest[:, None], axis=1)
        norms[is_extreme] = np.where(largest == 0, 0, largest * scaled)
    return norms


def as_features(given: PathOrDataset | xr.DataArray, metric: str | None = None) -> xr.Dataset:
    """Features from a store, a stage's result, its variable `feature`, or a user's array.

    `metric` is for arrays, and is the cosine by default. An array that was taken from features
    keeps their comparator instead.
    """
    if isinstance(given, xr.DataArray):
        if metric is None and DESCRIPTION in given.encoding:
            return _check_row_format(_restore_features(given))
        return _array_features(given, metric or _default_metric(given))
    if hasattr(given, "ndim"):
        raise DistlbpError(
            f"Embeddings need labels, which a {type(given).__name__} lacks. Give "
            'xr.DataArray(rows, dims=("sample", "element"), coords={"subject": ("sample", names)}).'
        )
    features = as_dataset(given, "features")
    if "comparator" not in features.attrs:
        raise DistlbpError(
            "This Dataset does not say how its features are compared. Give what `encode` or "
            "`import_embeddings` returned, or its `feature` as an array with a `metric`."
        )
    if metric is not None:
        raise DistlbpError("`metric` goes with arrays of embeddings. Features carry their own.")
    return _check_row_format(features)


def _restore_features(feature: xr.DataArray) -> xr.Dataset:
    """The features that a user took this variable out of, with the samples that it still has."""
    description: xr.Dataset = feature.encoding[DESCRIPTION]
    if "sample" not in feature.dims:
        raise DistlbpError("Select samples with a list, as in `features.isel(sample=[3])`.")
    return description.assign(feature=feature)


def _check_row_format(features: xr.Dataset) -> xr.Dataset:
    """Refuse rows that a method's comparator was not made for. Embeddings may be any numbers."""
    feature = features["feature"].transpose("sample", ...)
    expected = features.encoding.get(ROW_FORMAT)
    found = (feature.shape[-1], str(feature.dtype))
    if feature.ndim == 2 and expected in (None, found):
        return (
            features
            if feature.dims == features["feature"].dims
            else features.transpose(*feature.dims, ...)
        )
    if feature.ndim == 2 and "origin" in features.attrs and feature.dtype.kind == "f":
        changed = feature.astype(_working_dtype(feature.dtype))
        return features.assign(feature=changed).assign_attrs(given_dtype=feature.dtype.name)
    raise DistlbpError(
        f"These features of {features.attrs['method']} are {feature.dtype} {dict(feature.sizes)}, "
        "which is not the form that they were made in, so their comparator does not apply. Give "
        "their `feature` as an array, with a `metric`."
    )


def _default_metric(array: xr.DataArray) -> str:
    """The cosine, unless the array comes from features that were compared in another way."""
    if "metric" in array.attrs:
        return str(array.attrs["metric"])
    if "comparator" in array.attrs or "seen_subject" in array.coords:
        raise DistlbpError(
            "This array comes from a method's features, and has lost their comparator. Give the "
            "whole Dataset to score them as the method does, or choose a `metric`."
        )
    return "cosine"


def _array_features(array: xr.DataArray, metric: str) -> xr.Dataset:
    """A user's array as lazy features, which are scored in full precision."""
    comparator = _comparator_of(metric)
    array = _as_rows(array)
    dataset = sample_dataset(
        _coordinates_table(array),
        kind="features",
        method=metric,
        model=fingerprint("array", metric, array.shape[1]),
        given_dtype=array.dtype.name,
        **{FULL_PRECISION: True},
    )
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    block_rows = feature_layout(len(array), array.shape[1], dtype).chunks[0]
    rows = origin_of(array.variable).lazy(block_rows)
    checked = rows.map_blocks(
        _checked, dtype, meta=np.empty((0, 0), dtype), name=task_name("check")
    )
    return with_array(with_comparator(dataset, comparator), "feature", _DIMS, checked)


def _checked(rows: Array, dtype: Any) -> Array:
    rows = rows.astype(dtype, copy=False)
    if _are_unusable(rows).any():
        raise DistlbpError(
            "An embedding holds NaN or infinity, or is all zeros, as missing ones are. "
            "Leave those samples out."
        )
    return rows


def _as_rows(given: Any) -> xr.DataArray:
    """A labelled array with its samples first."""
    array = given if isinstance(given, xr.DataArray) else xr.DataArray(given)
    if array.ndim != 2 or array.dtype.kind not in "fiu" or not array.size:
        raise DistlbpError(
            "Embeddings are numbers of shape (sample, element); got "
            f"{array.dtype} {dict(array.sizes)}."
        )
    return array.transpose("sample", ...) if "sample" in array.dims else array


def _coordinates_table(array: xr.DataArray) -> pd.DataFrame:
    """The coordinates along an array's first dimension, with a row for each sample."""
    table = from_coordinates(array.coords.to_dataset(), str(array.dims[0]))
    return table.drop(columns="row", errors="ignore").reindex(range(len(array)))
