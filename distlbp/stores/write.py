"""The one writer of stores: it claims the place, resumes or starts afresh, fills and publishes.

Most stages call `write_store`. Those with no large array, or with more to record, use `building`.
"""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError, DistlbpError
from distlbp.kernels.buffers import transposed
from distlbp.locations import Location, PathLike
from distlbp.outputs import check_outside_stores
from distlbp.runtime.tasks import (
    MOST_TASKS,
    Blocks,
    batches,
    light_task_count,
    map_block_groups,
    map_tasks,
)
from distlbp.stores.chunks import (
    ChunkedArray,
    Index,
    Layout,
    checksum,
    intact_json,
    read_checked,
    read_json,
    write_json,
)
from distlbp.stores.claims import CLAIM_PREFIX, Claim, LockToken, claiming
from distlbp.stores.coordinates import is_arrow_string
from distlbp.stores.read import (
    BULK_NAMES,
    COLOUR_FORMAT_VERSION,
    CONTENTS,
    FORMAT_VERSION,
    PLAN,
    ROOT_METADATA,
    Store,
    is_store,
    stored_kind,
)
from distlbp.stores.rows import origin_of, recorded_origin, values_fingerprint
from distlbp.stores.scratch import Scratch

if TYPE_CHECKING:
    import dask.array as da

_NEXT = ".next"


@dataclass(frozen=True)
class ChunkWriter:
    """What a task needs to write its chunks and to record them as finished.

    A unit is a chunk, or a tile with its mirror image. It is named by its first chunk's index.
    """

    array: ChunkedArray
    fingerprint: str
    token: LockToken

    def write(self, unit: Index, blocks: Mapping[Index, Array], notes: Any = None) -> None:
        """Write a unit's chunks, and then the entry that records them with any JSON `notes`."""
        self.token.confirm()
        array = replace(self.array, location=self.token.guard(self.array.location))
        chunks = [[index, array.write(index, block)] for index, block in blocks.items()]
        entry = {"fingerprint": self.fingerprint, "chunks": chunks, "notes": notes}
        write_json(self.token.guard(self.entry(unit)), entry)

    def write_one(self, index: Index, block: Array, notes: Any = None) -> None:
        self.write(index, {index: block}, notes)

    def is_finished(self, unit: Index) -> bool:
        """Whether the unit was written for this fingerprint, and its chunks are still intact."""
        entry = intact_json(self.entry(unit))
        try:
            return (
                entry is not None
                and entry["fingerprint"] == self.fingerprint
                and all(
                    read_checked(self.array.chunk_location(index))[1] == crc
                    for index, crc in entry["chunks"]
                )
            )
        except DamagedStoreError:
            return False

    @property
    def record(self) -> Location:
        return self.array.location.parent / "record/chunks"

    def entry(self, unit: Index) -> Location:
        return self.record / _entry_name(unit)


@dataclass(frozen=True)
class Build:
    """A store under way at `folder`, which is `destination` unless a finished store is there."""

    destination: Location
    folder: Location
    kind: str
    fingerprint: str
    layout: Layout | None
    claim: Claim

    @property
    def writer(self) -> ChunkWriter:
        assert self.layout is not None
        array = ChunkedArray(self.folder / BULK_NAMES[self.kind], self.layout)
        return ChunkWriter(array, self.fingerprint, self.claim.token)

    @property
    def scratch(self) -> Scratch:
        """A folder for checkpoints, which is deleted when the store is published."""
        return Scratch(self.folder / "record/scratch", self.claim.token)

    def finished(self) -> Store | None:
        """The store that an earlier run finished here, if its small arrays are intact."""
        try:
            return Store.open(self.folder, self.kind)
        except DamagedStoreError:
            return None

    def unfinished(self, stage: str, units: Sequence[Index]) -> list[Index]:
        """The units that are still to do. Recorded chunks are read back, to repair any damage."""
        writer = self.writer
        names = set(writer.record.names())
        recorded = [unit for unit in units if _entry_name(unit) in names]
        work = batches(recorded, light_task_count()) if recorded else []
        intact = set().union(*map_tasks(f"check {stage}", _finished_among, work, writer))
        return [unit for unit in units if unit not in intact]

    def fill(
        self, stage: str, array: "da.Array", symmetric: bool = False, most_tasks: int = MOST_TASKS
    ) -> None:
        """Compute and write the unfinished chunks of the store's large array.

        Of a `symmetric` matrix only the upper triangle is computed, and each tile written twice.
        """
        layout = self.writer.array.layout
        units = [unit for unit in np.ndindex(layout.grid) if not symmetric or unit[0] <= unit[1]]
        units = self.unfinished(stage, units)
        chunks = sum(2 if symmetric and unit[0] != unit[1] else 1 for unit in units)
        chunk_bytes = math.prod(layout.chunks) * np.dtype(layout.dtype).itemsize
        check_disk(self.folder, chunks * chunk_bytes, self.kind)
        blocks = array.rechunk(layout.chunks)
        groups = batches(units, most_tasks)
        map_block_groups(stage, blocks, groups, _write_blocks, self.writer, symmetric)

    def with_fingerprint(self, fingerprint: str) -> "Build":
        """Give a build its final fingerprint, which it learnt only by doing its work."""
        if fingerprint != self.fingerprint:
            self.claim.confirm()
            plan = self.folder / PLAN
            write_json(plan, read_json(plan) | {"fingerprint": fingerprint})
        return replace(self, fingerprint=fingerprint)

    def publish(self, small: xr.Dataset, colour_layout: Layout | None = None) -> Store:
        """Finish the store and put it in its predecessor's place."""
        self.claim.confirm()
        small = small.assign_attrs(fingerprint=self.fingerprint)
        store = write_contents(self.folder, self.kind, small, self.layout, colour_layout)
        self.scratch.location.remove()
        self.folder.remove_unfinished()
        if self.folder != self.destination:
            if self.kind == "model" and (self.destination / CONTENTS).exists():
                _move_store(self.destination, previous_place(self.destination))
            _remove_store(self.destination)
            _move_store(self.folder, self.destination)
        return replace(store, location=self.destination)


def write_store(
    dataset: xr.Dataset, path: PathLike, stage: str, most_tasks: int = MOST_TASKS
) -> Store:
    """Compute a stage's lazy result into a store. `stage` names the work in progress reports.

    Intact chunks of an earlier attempt at the same values are kept, and metadata is brought up to
    date. The result's `to_dataset` holds what `dataset` holds, read from the store.
    """
    kind = dataset.attrs["kind"]
    variable = dataset[BULK_NAMES[kind]].variable
    origin = recorded_origin(variable)
    array = origin_of(variable).lazy() if variable.chunks is None else variable.data
    dims = tuple(map(str, variable.dims))
    layout = Layout(dims, array.shape, tuple(map(int, array.chunksize)), str(array.dtype))
    small = dataset.drop_vars(BULK_NAMES[kind]).drop_encoding()
    if "row" in small.coords:
        small = small.assign_coords(row=("sample", np.arange(len(array))))
    with building(path, kind, values_fingerprint(variable), layout) as build:
        symmetric = origin is not None and origin.symmetric
        build.fill(stage, array, symmetric, most_tasks)
        return build.publish(small)


def _write_blocks(_: int, blocks: Blocks, writer: ChunkWriter, symmetric: bool) -> None:
    for index, block in blocks:
        chunks = {index: np.ascontiguousarray(block)}
        if symmetric and index[0] != index[1]:
            chunks[index[::-1]] = transposed(chunks[index])
        writer.write(index, chunks)


def latest_plan(path: PathLike) -> dict[str, Any]:
    """The plan of the store at `path`, or of its unfinished successor. Empty if there is none."""
    store = Location.of(path).followed()
    for folder in (_successor(store), store):
        plan = intact_json(folder / PLAN) if is_store(folder) else None
        if plan:
            return dict(plan)
    return {}


def planned_layout(path: PathLike | None, fingerprint: str) -> Layout | None:
    """The layout of an earlier attempt at these values. Blocks in its chunks need no rechunking."""
    plan = {} if path is None else latest_plan(path)
    return Layout.from_json(plan["layout"]) if plan.get("fingerprint") == fingerprint else None


def check_disk(folder: Location, needed: int, kind: str) -> None:
    """Refuse a store of `needed` bytes that a local disk cannot hold."""
    if not folder.is_local:
        return
    existing = next(path for path in Path(folder.url, "x").parents if path.exists())
    free = shutil.disk_usage(existing).free
    if needed <= free:
        return
    advice = "Make room."
    if kind == "scores":
        advice = (
            "Make room, or run without `store_scores`, which gives the same figures straight "
            "from the features."
        )
    raise DistlbpError(
        f"The {kind} need {format_bytes(needed)}, and the disk of {folder} has "
        f"{format_bytes(free)} free. {advice}"
    )


def format_bytes(count: int) -> str:
    power = min(max(1, (len(str(count)) - 1) // 3), 4)
    return f"{count / 1000**power:,.2f} {'kMGT'[power - 1]}B"


@contextmanager
def building(
    path: PathLike, kind: str, fingerprint: str, layout: Layout | None = None
) -> Iterator[Build]:
    """Claim `path` for a store. An earlier attempt with this fingerprint keeps its chunks."""
    check_outside_stores(Location.of(path))
    destination = Location.of(path).followed()
    successor = _successor(destination)
    _check_room_beside(destination, kind)
    for folder in (destination, successor):
        check_replaceable(folder, kind)
    with claiming(destination) as claim:
        folder, plan = _find_earlier_attempt(destination, fingerprint)
        if plan is not None:
            layout = plan["layout"] and Layout.from_json(plan["layout"])
        else:
            _check_holds_no_store(destination)
            _remove_store(folder)
            plan = {"kind": kind, "fingerprint": fingerprint, "layout": layout and asdict(layout)}
            write_json(folder / PLAN, plan)
        yield Build(destination, folder, kind, fingerprint, layout, claim)


def _find_earlier_attempt(destination: Location, fingerprint: str) -> tuple[Location, Any]:
    """The folder to build in, and the plan of an attempt there with this fingerprint, or None.

    An unfinished successor with another fingerprint is deleted.
    """
    successor = _successor(destination)
    plan = intact_json(successor / PLAN)
    if plan and plan["fingerprint"] == fingerprint:
        return successor, plan
    _remove_store(successor)
    plan = intact_json(destination / PLAN)
    if plan and plan["fingerprint"] == fingerprint:
        return destination, plan
    # A finished store stands until its successor is complete.
    return (successor if (destination / CONTENTS).exists() else destination), None


def retire(store: Location, keep_kind: str | None = None) -> None:
    """Clear a place of stores of any other kind. A finished one moves to ``previous/``."""
    store = store.followed()
    stale = [
        folder
        for folder in (store, _successor(store))
        if is_store(folder) and stored_kind(folder) not in (None, "gallery", keep_kind)
    ]
    if not stale:
        return
    with claiming(store):
        for folder in stale:
            if (folder / CONTENTS).exists():
                _move_store(folder, previous_place(store))
            _remove_store(folder)


def previous_place(location: Location) -> Location:
    """Where a superseded model or result is kept."""
    moment = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
    return location.parent / "previous" / f"{moment}-{location.name}"


def check_replaceable(folder: Location, kind: str) -> None:
    """Refuse a place that holds anything but a store of this kind."""
    if is_store(folder):
        found = stored_kind(folder)
        if found not in (None, kind):
            raise DistlbpError(f"{folder} is a {found} store. Choose another place for the {kind}.")
    elif folder.exists() and not _is_bare(folder):
        raise DistlbpError(
            f"{folder} exists and is not a distlbp store, so it is left alone. "
            f"Choose another place for the {kind}."
        )


def _check_room_beside(store: Location, kind: str) -> None:
    if store.parent == store:
        raise DistlbpError(
            f"{store} is a root, and a store needs room beside it for its successor. "
            f"Choose a place such as {store / f'{kind}.zarr'}."
        )
    if store.name.endswith(_NEXT) or _successor(store).followed() != _successor(store):
        raise DistlbpError(
            f"The name {store.name.removesuffix(_NEXT)}{_NEXT} in {store.parent} is kept for a "
            f"store's successor. Choose another place for the {kind}."
        )


def _check_holds_no_store(store: Location) -> None:
    for name in store.names():
        if is_store(store / name):
            raise DistlbpError(f"Replacing {store} would delete {store / name}. Move that out.")


def _entry_name(unit: Index) -> str:
    return ".".join(map(str, unit))


def _successor(store: Location) -> Location:
    """Where a store's replacement is built."""
    return store.parent / f"{store.name}{_NEXT}"


def _is_bare(folder: Location) -> bool:
    """Empty, or left by a run that was killed before it could write its plan."""
    return (
        folder.is_folder()
        and set(folder.names()) <= {"record"}
        and all(name.startswith(CLAIM_PREFIX) for name in (folder / "record").names())
    )


def _remove_store(folder: Location) -> None:
    """Delete in such an order that what a kill leaves is an unfinished store of ours."""
    if not folder.exists():
        return
    write_json(folder / PLAN, {})
    for name in (CONTENTS, ROOT_METADATA, *folder.names()):
        if name != "record":
            (folder / name).remove()
    for name in (folder / "record").names():
        if name != "plan":
            (folder / "record" / name).remove()
    folder.remove()


def _move_store(source: Location, destination: Location) -> None:
    if source.has_folders:
        source.move(destination)
        return
    # Object stores cannot rename. The source stays whole until the copy is a finished store.
    keys = set(source.files())
    for step in ({PLAN}, keys - {PLAN, ROOT_METADATA, CONTENTS}, {ROOT_METADATA}, {CONTENTS}):
        source.copy_objects(destination, step & keys)
    _remove_store(source)


def _finished_among(units: Sequence[Index], writer: ChunkWriter) -> set[Index]:
    return set(filter(writer.is_finished, units))


def write_contents(
    location: Location,
    kind: str,
    small: xr.Dataset,
    layout: Layout | None,
    colour_layout: Layout | None = None,
) -> Store:
    """Write the small arrays and the Zarr metadata, which makes the store a finished one.

    Returns it as `Store.open` would.
    """
    from distlbp.stores.zarr_objects import decode_group, encode_group, plain_columns

    version = FORMAT_VERSION if colour_layout is None else COLOUR_FORMAT_VERSION
    small = small.assign_attrs(kind=kind, format_version=version)
    objects = encode_group(kind, small, layout, colour_layout)

    def write(key: str) -> None:
        if not _has_content(location / key, objects[key]):
            (location / key).write(objects[key])

    # Without the root's metadata no Zarr reader opens the store, so it goes last.
    location.for_each(write, [key for key in objects if key != ROOT_METADATA])
    write(ROOT_METADATA)
    earlier = intact_json(location / CONTENTS) or {"checksums": {}}
    for name in {key.split("/")[0] for key in earlier["checksums"]}.difference(
        key.split("/")[0] for key in objects
    ):
        (location / name).remove()
    contents = {
        "kind": kind,
        "format_version": version,
        "layout": layout and asdict(layout),
        "checksums": {key: checksum(data) for key, data in objects.items()},
    }
    if colour_layout is not None:
        contents["colour_layout"] = asdict(colour_layout)
    write_json(location / CONTENTS, contents)
    texts = {name: each for name, each in plain_columns(small).items() if is_arrow_string(each)}
    return Store(location, decode_group(objects, kind, texts), layout, colour_layout)


def _has_content(location: Location, data: bytes) -> bool:
    try:
        return location.read() == data
    except FileNotFoundError:
        return False
