"""Reading a store: its small arrays at once, and its one large array lazily, all checked.

`record/contents` lists the checksum of every small object, and is written last. Zarr is imported
only once a store is opened or written.
"""

from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location, PathLike
from distlbp.outputs import CONTENTS as CONTENTS
from distlbp.outputs import PLAN as PLAN
from distlbp.outputs import ROOT_METADATA as ROOT_METADATA
from distlbp.outputs import is_store as is_store
from distlbp.stores.chunks import (
    ChunkedArray,
    Layout,
    checksum,
    damaged,
    intact_json,
    read_json,
    read_object,
)
from distlbp.stores.coordinates import with_numpy_texts
from distlbp.stores.rows import Origin, lazy_variable
from distlbp.variables import BULK_NAMES as BULK_NAMES
from distlbp.variables import COLOUR_IMAGE, METRICS

FORMAT_VERSION = 1
#: Of colour faces alone, whose second large array a reader of version 1 would take for blank.
COLOUR_FORMAT_VERSION = 2
#: In the encoding of a user's `feature`: the rest of its dataset, without the samples.
DESCRIPTION = "distlbp_description"
#: In the encoding of a user's features: the length and dtype that their comparator expects.
ROW_FORMAT = "distlbp_row_format"


def stored_kind(store: Location) -> str | None:
    record = intact_json(store / PLAN) or intact_json(store / CONTENTS)
    return record["kind"] if record else None


@dataclass(frozen=True)
class Store:
    """An opened store: its small arrays, with text in Arrow, and the layout of its large one.

    Colour faces have a second large array, with `colour_layout`.
    """

    location: Location
    small: xr.Dataset
    layout: Layout | None
    colour_layout: Layout | None = None

    @classmethod
    def open(cls, path: PathLike, kind: str | None = None) -> "Store":
        location = Location.of(path)
        if not is_store(location):
            found = "is not one" if location.exists() else "does not exist"
            raise DistlbpError(f"Expected a {kind or 'distlbp'} store, but {location} {found}.")
        if not (location / CONTENTS).exists():
            raise damaged(location, "is unfinished")
        contents = read_json(location / CONTENTS)
        if contents["format_version"] > COLOUR_FORMAT_VERSION:
            raise DistlbpError(
                f"{location} has format version {contents['format_version']}, and this distlbp "
                f"reads up to {COLOUR_FORMAT_VERSION}. Upgrade distlbp."
            )
        if kind not in (None, contents["kind"]):
            raise DistlbpError(f"Expected a {kind} store, but {location} holds {contents['kind']}.")
        if contents["kind"] == "gallery":
            raise DistlbpError(f"{location} is a gallery. Open it with `distlbp.Gallery`.")
        from distlbp.stores.zarr_objects import decode_group

        def read(key: str) -> bytes:
            data = read_object(location / key)
            if checksum(data) != contents["checksums"][key]:
                raise damaged(location / key, "fails its checksum")
            return data

        keys = list(contents["checksums"])
        objects = dict(zip(keys, location.for_each(read, keys), strict=True))
        small = decode_group(objects, contents["kind"], {})
        layout = contents["layout"] and Layout.from_json(contents["layout"])
        colour = contents.get("colour_layout")
        return cls(location, small, layout, colour and Layout.from_json(colour))

    @property
    def attrs(self) -> dict[Any, Any]:
        return self.small.attrs

    @property
    def fingerprint(self) -> str:
        return str(self.attrs["fingerprint"])

    @property
    def bulk(self) -> ChunkedArray:
        assert self.layout is not None
        return ChunkedArray(self.location / BULK_NAMES[self.attrs["kind"]], self.layout)

    def to_dataset(self) -> xr.Dataset:
        """The whole store, with its large array lazy. Reading a damaged chunk raises an error."""
        dataset = self.small.copy()
        if self.layout is not None:
            dataset[self.bulk.location.name] = self._lazy_variable(self.bulk)
        if self.colour_layout is not None:
            colour = ChunkedArray(self.location / COLOUR_IMAGE, self.colour_layout)
            dataset[COLOUR_IMAGE] = self._lazy_variable(colour)
        dataset.encoding["source"] = self.location.url
        return dataset

    def _lazy_variable(self, array: ChunkedArray) -> xr.Variable:
        name = f"read-{fingerprint(self.location.url, self.fingerprint, str(array.layout))}"
        origin = Origin.of(array, array.layout.dims, self.fingerprint)
        origin = replace(origin, symmetric=bool(self.attrs.get("symmetric")))
        return lazy_variable(origin, array.lazy(name))


def open_dataset(path: PathLike) -> xr.Dataset:
    """Open any store as `xarray.open_zarr` does, but refuse missing and damaged chunks."""
    return for_user(Store.open(path).to_dataset())


def for_user(dataset: xr.Dataset) -> xr.Dataset:
    """A stage's result as the public functions return it.

    Its text is NumPy's, as xarray would read it. A `feature` that the user takes out of the
    dataset still says how it is compared: by name in its attributes, and in full in its encoding,
    which xarray drops when values change.
    """
    dataset = with_numpy_texts(dataset).copy()
    if "feature" in dataset and "comparator" in dataset.attrs:
        feature = dataset.variables["feature"]
        dataset.encoding[ROW_FORMAT] = (feature.shape[1], str(feature.dtype))
        description = dataset.drop_dims("sample")
        feature.attrs = {key: dataset.attrs[key] for key in ("method", "model", "comparator")}
        if "comparator_metric" in dataset:
            feature.attrs["metric"] = METRICS[int(dataset["comparator_metric"])]
        feature.encoding[DESCRIPTION] = description
    return dataset


def check_unchanged(location: Location, expected_fingerprint: str) -> None:
    """Refuse a store that has been replaced since a dataset was opened from it."""
    plan = intact_json(location / PLAN)
    found = plan["fingerprint"] if plan else Store.open(location).fingerprint
    if found != expected_fingerprint:
        raise DistlbpError(f"{location} has been recomputed since it was opened. Reopen it.")
