"""Faces and features as xarray Datasets: opening them, their metadata, and selecting samples.

Both have the dimension `sample`, a large variable (`image` or `feature`), and a coordinate for each
column of metadata. Colour faces also have `colour_image`. Between stages, columns of text are Arrow
arrays; `for_user` turns them into NumPy's.
"""

import io
import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.faces import (
    BOX_COLUMNS,
    LANDMARK_COLUMNS,
    FaceBlock,
    box_landmarks,
    kept_shapes,
    unknown_landmarks,
)
from distlbp.fingerprints import fingerprint
from distlbp.formats.rules import Rule
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import compute_blocks, map_rows, task_name
from distlbp.stores.coordinates import as_coordinates, from_coordinates
from distlbp.stores.read import Store, check_unchanged, is_store
from distlbp.stores.read import for_user as for_user
from distlbp.stores.rows import BlockRows, Origin, lazy_variable, origin_of, recorded_origin
from distlbp.variables import BULK_NAMES, COLOUR_CHECKSUM, COLOUR_IMAGE, IMAGE
from distlbp.variables import INSPECTION_COLUMNS as INSPECTION_COLUMNS

if TYPE_CHECKING:
    import dask.array as da


#: What a stage takes: the path of a store, or the result of an earlier stage, lazy or stored.
PathOrDataset: TypeAlias = PathLike | xr.Dataset


def as_dataset(given: PathOrDataset, kind: str) -> xr.Dataset:
    """Open a store of this kind, or check a Dataset.

    A selection that a user made of a store's samples is tied to that store again, so that tasks
    read it directly. Other arrays are left as they are, and get computed like any Dask array.
    """
    if isinstance(given, str | os.PathLike | Location):
        return Store.open(given, kind).to_dataset()
    if not isinstance(given, xr.Dataset):
        raise DistlbpError(
            f"Expected {kind}, as the path of a store or as a Dataset; got {type(given).__name__}."
        )
    name = BULK_NAMES[kind]
    if name not in given:
        found = given.attrs.get("kind", f"no `{name}`")
        raise DistlbpError(f"Expected {kind}, but this Dataset holds {found}.")
    if kind != "scores" and "sample" not in given[name].dims:
        raise DistlbpError("Select samples with a list, as in `faces.isel(sample=[3])`.")
    location = stored_at(given)
    if location is None:
        return given
    check_unchanged(location, given.attrs["fingerprint"])
    if kind == "scores":
        return given
    untied = [
        n
        for n in (name, COLOUR_IMAGE)
        if n in given.data_vars and recorded_origin(given[n]) is None
    ]
    if untied:
        stored = Store.open(location, kind).to_dataset()
        for each in stored.data_vars.keys() & untied:
            given = _tied_to_store(given, origin_of(stored[each]), str(each))
    return given


def _tied_to_store(dataset: xr.Dataset, whole: Origin, name: str) -> xr.Dataset:
    """The dataset with a stored array as a variable's origin, if it holds unchanged rows of it."""
    import dask.array as da

    if "row" not in dataset.coords or dataset["row"].dims != ("sample",):
        return dataset
    given = dataset[name].variable
    rows = dataset["row"].to_numpy()
    layout = whole.layout
    has_same_form = (given.dims, given.shape[1:], given.dtype) == (
        layout.dims,
        layout.shape[1:],
        layout.dtype,
    )
    if not (has_same_form and len(rows) and np.isin(rows, whole.rows).all()):
        return dataset
    origin = whole.select(rows.astype(np.int64))
    ours = origin_of(given).lazy()
    theirs = origin.lazy(ours.chunks[0])
    are_equal = da.map_blocks(np.array_equal, ours, theirs, dtype=bool, meta=ours)
    if not all(compute_blocks("compare with the store", are_equal)):
        return dataset
    return dataset.assign({name: lazy_variable(origin)})


def stored_at(dataset: xr.Dataset | xr.DataArray) -> Location | None:
    """The store that a dataset was opened from, if any."""
    if "source" not in dataset.encoding or "fingerprint" not in dataset.attrs:
        return None
    location = Location.of(dataset.encoding["source"])
    return location if is_store(location) else None


def describe(dataset: xr.Dataset) -> str:
    """What a message calls the dataset: its store, or else its kind."""
    if "source" in dataset.encoding:
        return str(Location.of(dataset.encoding["source"]))
    return f"the set of {dataset.attrs.get('kind', 'samples')}"


def sample_dataset(table: pd.DataFrame, **attrs: Any) -> xr.Dataset:
    """A dataset with the table's columns as coordinates, and as yet no large array.

    The coordinate `row` numbers the samples, and survives a selection.
    """
    numbered = table.assign(row=np.arange(len(table)))
    return xr.Dataset(coords=as_coordinates(numbered, "sample"), attrs=attrs)


def with_array(
    dataset: xr.Dataset,
    name: str,
    dims: tuple[str, ...],
    array: "da.Array",
    fingerprint: str | None = None,
) -> xr.Dataset:
    """Add a lazy array that a stage has made. `fingerprint` covers all that decides its values."""
    return dataset.assign({name: lazy_variable(Origin.of(array, dims, fingerprint), array)})


def table_of(dataset: xr.Dataset) -> pd.DataFrame:
    """The samples' metadata, with one row for each."""
    return from_coordinates(dataset, "sample").drop(columns="row", errors="ignore")


def with_table(dataset: xr.Dataset, table: pd.DataFrame) -> xr.Dataset:
    """The same samples, with this table as all their metadata."""
    columns = [name for name in _along_samples(dataset.coords.variables) if name != "row"]
    return dataset.drop_vars(columns).assign_coords(as_coordinates(table, "sample"))


def count_samples(dataset: xr.Dataset) -> int:
    return dataset.sizes["sample"]


def select(dataset: xr.Dataset, positions: Array) -> xr.Dataset:
    """The samples at these positions, or those for which these booleans are true."""
    positions = np.asarray(positions)
    if positions.dtype == bool:
        positions = np.flatnonzero(positions)
    large = _along_samples(dataset.data_vars.variables)
    selected = dataset.drop_vars(large).isel(sample=positions, missing_dims="ignore")
    for name in large:
        variable = dataset[name].variable
        if variable.chunks is None:
            selected[name] = variable[positions]
        else:
            selected[name] = lazy_variable(origin_of(variable).select(positions))
    # Nothing says which of the failed samples belong to a selection.
    selected.attrs = {key: value for key, value in dataset.attrs.items() if key != "sample_failed"}
    return selected


def select_where(dataset: xr.Dataset, rule: str | None) -> xr.Dataset:
    """The samples whose metadata satisfies a rule, or all of them. There must be some."""
    if rule is not None:
        dataset = select(dataset, Rule.parse(rule).select(table_of(dataset)))
    if not count_samples(dataset):
        matching = "" if rule is None else f" with {rule}"
        raise DistlbpError(f"There is no usable sample{matching} in {describe(dataset)}.")
    return dataset


def _along_samples(variables: Any) -> list[Hashable]:
    return [name for name, variable in variables.items() if variable.dims[:1] == ("sample",)]


def lazy_rows(dataset: xr.Dataset, name: str, block_rows: BlockRows) -> "da.Array":
    """A large variable in blocks of so many samples, however it is stored."""
    return origin_of(dataset[name].variable).lazy(block_rows)


def read_rows(dataset: xr.Dataset, name: str, positions: Array | slice = slice(None)) -> Array:
    """Bring a large variable, or its rows at some positions, to this process."""
    origin = origin_of(dataset[name].variable)
    return origin.take(origin.rows[positions])


def load(dataset: xr.Dataset, name: str) -> xr.Dataset:
    """The same dataset with a large variable computed once, and kept in this process's memory."""
    variable = dataset[name].variable
    if variable.chunks is None:
        return dataset
    return dataset.assign({name: (variable.dims, read_rows(dataset, name))})


def usable(faces: xr.Dataset) -> xr.Dataset:
    """The faces whose image could be used. The others stay known: see `failed_samples`."""
    table = table_of(faces)
    has_failed = (table["failure"] != "").to_numpy()
    if not has_failed.any():
        return faces
    kept = select(faces, ~has_failed)
    record = {
        "usable": count_samples(kept),
        "table": table[has_failed].to_json(orient="table", index=False, double_precision=15),
    }
    return kept.assign_attrs(sample_failed=record)


def failed_samples(dataset: xr.Dataset | xr.DataArray, dimension: str = "sample") -> pd.DataFrame:
    """The metadata, with the reason in `failure`, of the images that a dimension lacks.

    `dimension` is ``sample`` for faces and features, and ``query`` or ``target`` for scores.
    The table is empty if every image could be used.
    """
    none = pd.DataFrame({"path": [], "subject": [], "failure": []}, dtype="str")
    record = dataset.attrs.get(f"{dimension}_failed")
    if record is None:
        return none
    table = pd.read_json(io.StringIO(record["table"]), orient="table")
    if record["usable"] != dataset.sizes.get(dimension):
        log.warning(
            "%d images of the whole set could not be used. They are not counted, since nothing "
            "says which belong to this selection. To count them, select with `where` instead.",
            len(table),
        )
        return none
    return table


def failed_attrs(
    dataset: xr.Dataset, dimension: str = "sample", length: int | None = None
) -> dict[str, Any]:
    """The attribute that hands a dataset's failed samples on to a result's dimension.

    `length` is that of the dimension, if templates make it shorter than the dataset.
    """
    if failed_samples(dataset).empty:
        return {}
    record = dataset.attrs["sample_failed"]
    return {f"{dimension}_failed": record | {"usable": length or record["usable"]}}


def failures(table: pd.DataFrame) -> list[dict[str, Any]]:
    failed = table[table["failure"] != ""]
    return [
        {"path": path, "reason": reason}
        for path, reason in zip(failed["path"], failed["failure"], strict=True)
    ]


def source_landmarks(table: pd.DataFrame) -> Array:
    """float64 (faces, 5, 2) in pixels of the source images; NaN where unknown."""
    return table.reindex(columns=list(LANDMARK_COLUMNS)).to_numpy(float).reshape(-1, 5, 2)


def source_boxes(table: pd.DataFrame) -> Array:
    """float64 (faces, 4), as `BOX_COLUMNS`; NaN where unknown."""
    return table.reindex(columns=list(BOX_COLUMNS)).to_numpy(float)


def source_places(table: pd.DataFrame) -> Array:
    """float64 (faces, 8): all that says where a face is cut out, its eyes and then its box."""
    return np.hstack([source_landmarks(table)[:, :2].reshape(-1, 4), source_boxes(table)])


def landmarks_in_box(faces: xr.Dataset) -> Array:
    """float64 (faces, 5, 2) in pixels of the face box; NaN where unknown."""
    if faces.attrs["alignment"] == "none":
        return unknown_landmarks(faces.sizes["sample"])
    return box_landmarks(source_landmarks(table_of(faces)))


def has_colour(faces: xr.Dataset) -> bool:
    return COLOUR_IMAGE in faces.data_vars and COLOUR_CHECKSUM in faces.coords


def require_colour(faces: xr.Dataset) -> None:
    """Refuse faces that were ingested without their colour, for a method that needs it."""
    if not has_colour(faces):
        raise DistlbpError(
            f"Colour is needed, and {describe(faces)} was ingested without it. Ingest the photos "
            "with `colour`, or give the photos instead."
        )


def face_block(faces: xr.Dataset, *, colour: bool = False) -> FaceBlock:
    """Bring a few faces to this process, with any mesh, and with their colour if asked."""
    arrays = {name: read_rows(faces, name) for name in _block_variables(faces, colour, mesh=True)}
    return _as_block(arrays | _block_columns(faces, colour))


def map_faces(
    stage: str,
    function: Callable[[FaceBlock], Array],
    example: Array,
    faces: xr.Dataset,
    block_rows: int,
    *,
    colour: bool = False,
    mesh: bool = False,
) -> "da.Array":
    """Lazily apply `function` to blocks of faces. It gives a row like `example`'s for each face.

    The blocks have the faces' colour, and any mesh, only if asked.
    """
    import dask.array as da

    arrays = {n: lazy_rows(faces, n, block_rows) for n in _block_variables(faces, colour, mesh)}
    for name, column in _block_columns(faces, colour).items():
        chunks = (block_rows, *column.shape[1:])
        arrays[name] = da.from_array(column, chunks, name=task_name(name))
    on_arrays = partial(_call_on_block, function, list(arrays))
    return map_rows(stage, on_arrays, example, *arrays.values())


def lazy_crops(faces: xr.Dataset, block_rows: int, *, colour: bool = False) -> "da.Array":
    """The `images` of the faces' blocks: grey, or with `colour` the same crops in RGB."""
    if not colour:
        return lazy_rows(faces, IMAGE, block_rows)
    example = np.empty((0, *faces[IMAGE].shape[1:], 3), np.uint8)
    return map_faces("colour", _colour_images, example, faces, block_rows, colour=True)


def _colour_images(block: FaceBlock) -> Array:
    return block.in_colour().images


def _block_variables(faces: xr.Dataset, colour: bool, mesh: bool) -> list[str]:
    names = [IMAGE]
    if colour:
        require_colour(faces)
        names.append(COLOUR_IMAGE)
    if mesh and "mesh" in faces:
        names.append("mesh")
    return names


def _block_columns(faces: xr.Dataset, colour: bool) -> dict[str, Array]:
    columns = {"landmarks": landmarks_in_box(faces)}
    if colour:
        columns["shapes"] = colour_shapes(faces)
    return columns


def colour_shapes(faces: xr.Dataset) -> Array:
    """The `kept_shapes` of the faces' colour crops."""
    table = table_of(faces)
    source_shapes = table[["source_height", "source_width"]].to_numpy(np.int64)
    return kept_shapes(source_shapes, source_boxes(table))


def _as_block(arrays: dict[str, Array]) -> FaceBlock:
    block = FaceBlock(arrays[IMAGE], arrays["landmarks"], arrays.get("mesh"))
    if COLOUR_IMAGE not in arrays:
        return block
    return block.with_colour(arrays[COLOUR_IMAGE], arrays["shapes"])


def _call_on_block(
    function: Callable[[FaceBlock], Array], names: list[str], *arrays: Array
) -> Array:
    return function(_as_block(dict(zip(names, arrays, strict=True))))


def content_fingerprint(faces: xr.Dataset, *, colour: bool = False) -> str:
    """Covers these faces' pixels and landmarks, and neither their labels nor other faces.

    Their colour counts only if asked, so a grey method's results are the same from either store.
    """
    table = table_of(faces)
    preparation = [faces.attrs[key] for key in ("revision", "alignment", "noise")]
    if faces.attrs["alignment"] == "none":  # Boxes, if any, are then what was cut out.
        preparation += [table[name] for name in BOX_COLUMNS if name in table]
    if colour:
        require_colour(faces)
        preparation.append(table[COLOUR_CHECKSUM])
    return fingerprint(preparation, table["digest"], source_landmarks(table))
