"""The state of a gallery: its model, and the shards that make it up.

The root's ``zarr.json`` lists the shards, so one write of one object commits a change on any
storage.
"""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DamagedStoreError, DistlbpError
from distlbp.fingerprints import fingerprint
from distlbp.gallery.shards import KEY, SHARDS, Shard, first_ids, flush, stored_keys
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

Result = TypeVar("Result")

FORMAT_VERSION = 1
KIND = "gallery"
#: A column that the features of distlbp's models have, and imported embeddings lack.
SEEN = "seen_subject"
MODEL = "model.zarr"
DETECTOR = "record/detector"


@dataclass(frozen=True)
class State:
    """One version of a gallery.

    Attributes
    ----------
    identity : that of the model whose features the gallery holds
    version : a random name, which every commit changes; empty until the gallery is created
    lineage : the version that the last removal made. Later versions may build on its calibrations.
    root : the stored object that says all this
    """

    location: Location
    method: str
    identity: str
    shards: tuple[Shard, ...] = ()
    version: str = ""
    lineage: str = ""
    root: bytes = field(default=b"", repr=False, compare=False)

    @classmethod
    def read(cls, location: Location, known: "State | None" = None) -> "State":
        """The gallery's current version. That is `known` itself, unless the gallery has changed."""
        root = location / ROOT_METADATA
        try:
            stored = read_object(root)
            if known is not None and stored == known.root:
                return known
            attrs = dict(json.loads(stored)["attributes"])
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
        version = attrs["version"]
        lineage = attrs.get("lineage", version)
        return cls(location, attrs["method"], attrs["model"], shards, version, lineage, stored)

    def __len__(self) -> int:
        return sum(len(shard) for shard in self.shards)

    @property
    def calibrations(self) -> Location:
        return self.location / "record/calibrations"

    @property
    def staging(self) -> Location:
        return self.location / "record/staging"

    @cached_property
    def has_model(self) -> bool:
        """False for imported embeddings. Unlike `model`, it reads no weights."""
        place = self.location / MODEL
        if place.exists():
            return True
        if self.shards and (self.shards[0].location / SEEN).exists():
            raise damaged(place, "is missing")
        return False

    @cached_property
    def model(self) -> Model | None:
        """The gallery's model, or None for imported embeddings. This loads no plug-in."""
        if not self.has_model:
            return None
        place = self.location / MODEL
        model = Model.open(place)
        if model.identity != self.identity:
            raise damaged(place, "is not the gallery's model")
        return model

    @cached_property
    def detector(self) -> Detector | None:
        """The weights that found the first detected faces, so that probes need no others."""
        place = self.location / DETECTOR
        return Detector(read_checked(place)[0].tobytes()) if place.exists() else None

    def inherit_model(self, earlier: "State") -> None:
        """Take over the model and the detector that an earlier version has opened already."""
        for name in ("model", "detector"):
            opened = vars(earlier).get(name)
            if opened is not None and earlier.identity == self.identity:
                vars(self)[name] = opened

    def store_detector(self, detector: Detector) -> None:
        """Store the detector's weights, unless the gallery has some."""
        if not (self.location / DETECTOR).exists():
            write_checked(self.location / DETECTOR, detector.weights)

    def keys(self) -> Array:
        """The key of every entry, shard after shard."""
        return np.concatenate([np.empty(0, KEY), *(shard.keys() for shard in self.shards)])

    def by_shard(self, entries: Array) -> list[tuple[Shard, Array]]:
        """From sorted positions in `keys` to the shards that hold them, with their rows."""
        starts = np.cumsum([0, *map(len, self.shards)])
        split = np.split(entries, entries.searchsorted(starts[1:-1]))
        parts = zip(self.shards, split, starts, strict=False)
        return [(shard, rows - start) for shard, rows, start in parts if len(rows)]

    def has_ids(self, ids: Array) -> Array:
        """For each id, whether its shard is one of this version's."""
        return pd.Index(first_ids(ids)).isin([shard.first_id for shard in self.shards])

    def read_entries(self, read: Callable[[Shard, Array], Result], ids: Array) -> list[Result]:
        """Have the workers call ``read(shard, rows)`` for each shard of these ascending ids."""
        firsts = first_ids(ids)
        shards = {shard.first_id: shard for shard in self.shards}
        work = [(shards[first], ids[firsts == first] - first) for first in np.unique(firsts)]
        with hide_progress():
            return map_tasks("read entries", _read_rows, work, read)

    def with_shards_in_memory(self, most_bytes: int) -> "State":
        """A copy with the smallest shards in memory, since enrolments merge those away soonest."""
        shards = sorted(self.shards, key=len)
        fits = np.cumsum([shard.nbytes for shard in shards]) <= most_bytes
        count = np.count_nonzero(fits)
        copies = [shard.in_memory() for shard in shards[:count]]
        return replace(self, shards=(*copies, *shards[count:]))

    def is_current(self) -> bool:
        return State.read(self.location, self).version == self.version

    def create_empty(self, model: Model | None) -> "State":
        """Make the folder an empty gallery of this model."""
        write_json(self.location / PLAN, {"kind": KIND})
        write_json(self.location / CONTENTS, {"kind": KIND, "format_version": FORMAT_VERSION})
        (self.location / MODEL).remove()
        if model:
            write_contents(self.location / MODEL, "model", model.dataset, None)
        return self.commit(())

    def commit(self, shards: Sequence[Shard], is_removal: bool = False) -> "State":
        """Make these shards the gallery's next version, in one write."""
        version = uuid.uuid4().hex
        lineage = self.lineage if self.lineage and not is_removal else version
        state = replace(self, shards=tuple(shards), version=version, lineage=lineage, root=b"")
        attrs: dict[str, Any] = {
            "kind": KIND,
            "format_version": FORMAT_VERSION,
            "method": state.method,
            "model": state.identity,
            "version": state.version,
            "lineage": state.lineage,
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
        for shard in self.abandoned_shards():
            with suppress(DamagedStoreError, NotADirectoryError):
                keys.append(stored_keys(shard))
        return np.concatenate(keys)

    def delete_unused(self) -> bool:
        """Delete what this version does not use, and say whether there was any. For writers."""
        versions = set(self.calibrations.names()) - {self.version, self.lineage}
        unused = [self.calibrations / name for name in sorted(versions)]
        if self.staging.exists():
            unused.append(self.staging)
        # Shards go last: they show the rerun of a killed removal that its names were right.
        unused += self.abandoned_shards()
        for place in unused:
            place.remove()
        return bool(unused)

    def abandoned_shards(self) -> list[Location]:
        """What an interrupted change left behind in the folder of shards."""
        folder = self.location / SHARDS
        used = {shard.location.name for shard in self.shards}
        return [folder / name for name in folder.names() if name not in used]


def _read_rows(work: tuple[Shard, Array], read: Callable[[Shard, Array], Result]) -> Result:
    return read(*work)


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
        raise DamagedStoreError(
            f"{fault_of(error)}. Restore the gallery from a backup, or enrol into a new one."
        ) from None


def fault_of(error: DamagedStoreError) -> str:
    """The error's message without its last sentence, the advice."""
    return str(error).rpartition(". ")[0]
