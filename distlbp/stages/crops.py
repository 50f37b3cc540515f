"""Ways for tasks to get at crops: from a faces store, or by cutting them from their pictures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.locations import PathLike
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.detection import chosen_detector
from distlbp.stages.photos import Preparation
from distlbp.stages.pictures import Pictures, map_rows
from distlbp.stages.reading import Picture, read_decoded
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.faces import source_places
from distlbp.stores.shelf import NO_SHELF, Shelf
from distlbp.stores.shipping import Packed

if TYPE_CHECKING:
    import dask.array as da


class Crops(Protocol):
    """The crops of a table's rows."""

    def __call__(self, groups: Sequence[Array]) -> "da.Array":
        """A lazy block for each group of rows."""

    def map(
        self,
        stage: str,
        function: Callable[..., Any],
        groups: Sequence[Array],
        items: Sequence[Any],
    ) -> list[Any]:
        """``function(item, crops)`` for each group of rows and its item; one task each."""


@dataclass(frozen=True)
class StoredCrops:
    array: ChunkedArray
    rows: Array

    def __call__(self, groups: Sequence[Array]) -> "da.Array":
        return self.array.lazy_rows(self.rows[np.concatenate(groups)], tuple(map(len, groups)))

    def map(
        self,
        stage: str,
        function: Callable[..., Any],
        groups: Sequence[Array],
        items: Sequence[Any],
    ) -> list[Any]:
        work = [_Wanted(item, self.rows[rows]) for item, rows in zip(items, groups, strict=True)]
        return map_tasks(stage, _with_stored, work, self.array, function)


@dataclass(frozen=True)
class _Wanted:
    item: Any
    rows: Array

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"rows": Packed(self.rows)}


def _with_stored(wanted: _Wanted, array: ChunkedArray, function: Callable[..., Any]) -> Any:
    return function(wanted.item, array.take(wanted.rows))


@dataclass(frozen=True)
class Cropper:
    """The crops of a source, without noise. `keeps_digests`: they are a store's, unchanged."""

    pictures: Pictures
    preparation: Preparation
    places: Array
    keeps_digests: bool = False

    @classmethod
    def of(
        cls, pictures: Pictures, detect: bool, detector: PathLike | None, noise: float, seed: int
    ) -> "Cropper":
        table, cropped = pictures.table, pictures.crop_attrs
        if cropped and (detect or detector) and cropped["alignment"] != "detected":
            raise DistlbpError(
                "These faces were ingested without `detect`. Give the photos instead."
            )
        finder = None if cropped else chosen_detector(detect, detector)
        preparation = Preparation.of(table, finder, noise, seed)
        if cropped:
            preparation = replace(preparation, alignment=cropped["alignment"], is_cropped=True)
        return cls(pictures, preparation, np.ascontiguousarray(source_places(table)))

    def __call__(self, groups: Sequence[Array]) -> "da.Array":
        cut = partial(_cut, self.preparation)
        return map_rows("crop", stack_of, self.pictures.lazy("crop", cut, groups, self._columns()))

    def map(
        self,
        stage: str,
        function: Callable[..., Any],
        groups: Sequence[Array],
        items: Sequence[Any],
    ) -> list[Any]:
        return self.map_cuts(stage, partial(_with_stack, function), groups, items)

    def map_cuts(
        self,
        stage: str,
        function: Callable[..., Any],
        groups: Sequence[Array],
        items: Sequence[Any],
        shelf: Shelf = NO_SHELF,
        expected: list[str] | None = None,
    ) -> list[Any]:
        """As `map`, with each row's crop, note and picture's digest, which may be `expected`."""
        cut, columns = partial(_cut, self.preparation), self._columns(expected)
        return self.pictures.map(stage, cut, function, groups, items, columns, shelf)

    @property
    def attrs(self) -> dict[str, Any]:
        ours, earlier = self.preparation.attrs, self.pictures.crop_attrs or {}
        return earlier | ours if self.preparation.noise else ours | earlier

    def fingerprint(self, digests: list[str]) -> str:
        inputs: list[Any] = [self.attrs, digests, self.places]
        if self.preparation.is_cropped:
            inputs += [self.pictures.table.filter(["digest", "original"]), self.keeps_digests]
        return fingerprint(*inputs)

    def table(self, findings: Iterable[pa.Table]) -> pd.DataFrame:
        given = self.pictures.table
        table = self.preparation.with_findings(given, findings)
        if self.preparation.is_cropped:
            failure = given["failure"].where(given["failure"] != "", table["failure"])
            digest = (given if self.keeps_digests else table)["digest"].where(failure == "", "")
            return given.assign(
                failure=failure, digest=digest, grey_deviation=table["grey_deviation"]
            )
        if (table["path"] == "").all():
            table["path"] = _names(table)
        return table

    def _columns(self, expected: list[str] | None = None) -> dict[str, Any]:
        places = pa.FixedSizeListArray.from_arrays(self.places.ravel(), self.places.shape[1])
        return {"place": places, "expected": expected or pa.nulls(len(places))}


def stack_of(cuts: Array) -> Array:
    """The crops. Those that were cut together lie in one array already."""
    crops = [crop for crop, _, _ in cuts]
    block = crops[0].base
    if getattr(block, "shape", ()) == (len(crops), *crops[0].shape) and crops[-1].base is block:
        return np.asarray(block)
    return np.stack(crops)


def _with_stack(function: Callable[..., Any], item: Any, cuts: Array) -> Any:
    return function(item, stack_of(cuts))


def _cut(preparation: Preparation, pictures: Iterable[Picture], columns: pa.Table) -> Array:
    places = columns["place"].combine_chunks().flatten().to_numpy().reshape(len(columns), -1)
    # Each crop in memory of its own would take nine page faults.
    crops = np.empty((len(places), *preparation.crop_shape), np.uint8)
    cuts = np.empty(len(places), object)
    for row, (content, digest) in enumerate(
        read_decoded(pictures, columns["expected"].to_pylist())
    ):
        crops[row], note = preparation.crop(content, places[row])
        cuts[row] = crops[row], note, digest
    return cuts


def _names(table: pd.DataFrame) -> "pd.Series[str]":
    """Paths for a stack that has none, which stay the same in any order or selection."""
    positions = "sample-" + table.index.to_series().astype(str)
    names = (
        table["subject"] + "/" + table["digest"].str[:12].where(table["digest"] != "", positions)
    )
    repeats = names.groupby(names).cumcount()
    return names.where(repeats == 0, names + "-" + (repeats + 1).astype(str))
