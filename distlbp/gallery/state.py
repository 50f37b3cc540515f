"""The state of a gallery: its model, and the shards that make it up.

The root's ``zarr.json`` lists the shards, so one write of one object commits a change on any
storage.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError, DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.gallery.shards import KEY, SHARDS, Shard, flush, stored_keys
from distlbp.images.detection import Detector
from distlbp.locations import Location
from distlbp.runtime.progress import hide_progress
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.model import Model
from distlbp.stores.chunks import (
    Layout,
    damaged,
    read_checked,
    read_object,
    write_checked,
    write_json,
)
from distlbp.stores.read import CONTENTS, PLAN, ROOT_METADATA, is_store
from distlbp.stores.write import check_replaceable, write_contents

FORMAT_VERSION = 1
KIND = "gallery"
#: A column that the features of distlbp's models have, and imported embeddings lack.
SEEN = "seen_subject"
_MODEL, _DETECTOR = "model.zarr", "record/detector"


@dataclass(frozen=True)
class State:
    """One version of a gallery.

    Attributes
    ----------
    identity : that of the model whose features the gallery holds
    version : a random name, which every commit changes; empty until the gallery is created
    """

    location: Location
    method: str
    identity: str
    shards: tuple[Shard, ...] = ()
    version: str = ""

    @classmethod
    def read(cls, location: Location) -> "State":
        """The gallery's current version."""
        root = location / ROOT_METADATA
        try:
            attrs = dict(json.loads(read_object(root))["attributes"])
            if attrs["kind"] == KIND and attrs["format_version"] > FORMAT_VERSION:
                raise DistlbpError(
                    f"{location} has format version {attrs['format_version']}, and this distlbp "
                    f"reads up to {FORMAT_VERSION}. Upgrade distlbp."
                )
            if attrs.pop("checksum") != fingerprint(attrs):
                raise ValueError
        except (DamagedStoreError, NotADirectoryError, ValueError, KeyError, TypeError):
            if not has_gallery(location):
                raise DistlbpError(f"There is no gallery {location}. Enrol some faces.") from None
            raise damaged(root, "fails its checksum" if root.exists() else "is missing") from None
        shards = tuple(
            Shard(location / name, Layout.from_json(layout))
            for name, layout in attrs["shards"].items()
        )
        return cls(location, attrs["method"], attrs["model"], shards, attrs["version"])

    def __len__(self) -> int:
        return sum(len(shard) for shard in self.shards)

    @property
    def calibrations(self) -> Location:
        return self.location / "record/calibrations"

    @property
    def staging(self) -> Location:
        return self.location / "record/staging"

    @cached_property
    def model(self) -> Model | None:
        """The gallery's model, or None for imported embeddings. This loads no plug-in."""
        place = self.location / _MODEL
        if not place.exists():
            if self.shards and (self.shards[0].location / SEEN).exists():
                raise damaged(place, "is missing")
            return None
        model = Model.open(place)
        if model.identity != self.identity:
            raise damaged(place, "is not the gallery's model")
        return model

    @cached_property
    def detector(self) -> Detector | None:
        """The weights that found the first detected faces, so that probes need no others."""
        place = self.location / _DETECTOR
        return Detector(read_checked(place)[0].tobytes()) if place.exists() else None

    def store_detector(self, detector: Detector) -> None:
        """Store the detector's weights, unless the gallery has some."""
        if not (self.location / _DETECTOR).exists():
            write_checked(self.location / _DETECTOR, detector.weights)

    def keys(self) -> Array:
        """The key of every entry, shard after shard."""
        return np.concatenate([np.empty(0, KEY), *(shard.keys() for shard in self.shards)])

    def by_shard(self, entries: Array) -> list[tuple[Shard, Array]]:
        """From sorted positions in `keys` to the shards that hold them, with their rows."""
        starts = np.cumsum([0, *map(len, self.shards)])
        split = np.split(entries, entries.searchsorted(starts[1:-1]))
        parts = zip(self.shards, split, starts, strict=False)
        return [(shard, rows - start) for shard, rows, start in parts if len(rows)]

    def read_features(self, entries: Array) -> Array:
        """The features of the entries at these positions in `keys`, read by the workers."""
        order = np.argsort(entries)
        with hide_progress():
            parts = map_tasks("read entries", _take, self.by_shard(entries[order]))
        return np.asarray(np.concatenate(parts)[np.argsort(order)])

    def with_shards_in_memory(self, most_bytes: int) -> "State":
        """A copy with the smallest shards in memory, since enrolments merge those away soonest."""
        shards = sorted(self.shards, key=len)
        fits = np.cumsum([shard.nbytes for shard in shards]) <= most_bytes
        count = np.count_nonzero(fits)
        copies = [shard.in_memory() for shard in shards[:count]]
        return replace(self, shards=(*copies, *shards[count:]))

    def is_current(self) -> bool:
        return State.read(self.location).version == self.version

    def create_empty(self, model: Model | None) -> "State":
        """Make the folder an empty gallery of this model."""
        write_json(self.location / PLAN, {"kind": KIND})
        write_json(self.location / CONTENTS, {"kind": KIND, "format_version": FORMAT_VERSION})
        (self.location / _MODEL).remove()
        if model:
            write_contents(self.location / _MODEL, "model", model.dataset, None)
        return self.commit(())

    def commit(self, shards: Sequence[Shard]) -> "State":
        """Make these shards the gallery's next version, in one write."""
        state = replace(self, shards=tuple(shards), version=uuid.uuid4().hex)
        attrs: dict[str, Any] = {
            "kind": KIND,
            "format_version": FORMAT_VERSION,
            "method": state.method,
            "model": state.identity,
            "version": state.version,
            "images": len(state),
            "shards": {f"{SHARDS}/{each.location.name}": asdict(each.layout) for each in shards},
        }
        root = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": attrs | {"checksum": fingerprint(attrs)},
            # Without it `xarray.open_zarr` warns.
            "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": {}},
        }
        (self.location / ROOT_METADATA).write(json.dumps(root).encode())
        flush(self.location / ROOT_METADATA, self.location)
        return state

    def abandoned_keys(self) -> Array:
        """The readable keys of the shards that an interrupted change left behind."""
        keys = [np.empty(0, KEY)]
        for shard in self._abandoned_shards():
            with suppress(DamagedStoreError, NotADirectoryError):
                keys.append(stored_keys(shard))
        return np.concatenate(keys)

    def delete_unused(self) -> bool:
        """Delete what this version does not use, and say whether there was any. For writers."""
        versions = self.calibrations.names()
        unused = [self.calibrations / name for name in versions if name != self.version]
        if self.staging.exists():
            unused.append(self.staging)
        # Shards go last: they show the rerun of a killed removal that its names were right.
        unused += self._abandoned_shards()
        for place in unused:
            place.remove()
        return bool(unused)

    def _abandoned_shards(self) -> list[Location]:
        folder = self.location / SHARDS
        used = {shard.location.name for shard in self.shards}
        return [folder / name for name in folder.names() if name not in used]


def _take(work: tuple[Shard, Array]) -> Array:
    shard, rows = work
    return shard.take(rows)


def has_gallery(location: Location) -> bool:
    """Whether there is a gallery at this location. Refuses one that holds anything else."""
    check_replaceable(location, KIND)
    has_data = (location / ROOT_METADATA).exists() or (location / SHARDS).names()
    return is_store(location) and bool(has_data)


@contextmanager
def with_restore_advice(gallery: Location) -> Iterator[None]:
    """Have errors about damage in this gallery advise a backup.

    Other stores are repaired by running their command again, which is no help here.
    """
    try:
        yield
    except DamagedStoreError as error:
        if not str(error).startswith(f"{gallery}/"):
            raise
        fault = str(error).rpartition(". ")[0]
        raise DamagedStoreError(
            f"{fault}. Restore the gallery from a backup, or enrol into a new one."
        ) from None
