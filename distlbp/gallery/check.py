"""Reads everything that a gallery stores, to find damage while a backup can still mend it."""

from collections.abc import Callable
from functools import partial

from distlbp.errors import DamagedStoreError, some_of
from distlbp.gallery.shards import Shard
from distlbp.gallery.state import DETECTOR, State, fault_of
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import map_tasks
from distlbp.stores.chunks import read_checked
from distlbp.stores.read import CONTENTS, PLAN

_MOST_FAULTS_NAMED = 50


def check_gallery(state: State) -> dict[str, int]:
    """Raise an error that names the damaged objects, or else count the images and the shards."""
    records = [state.location / PLAN, state.location / CONTENTS]
    if (state.location / DETECTOR).exists():
        records.append(state.location / DETECTOR)
    # A copy of the state, since this one may have opened the model before the damage.
    reads: list[Callable[[], object]] = [lambda: State.read(state.location).model]
    faults = _faults(reads + [partial(read_checked, record) for record in records])
    for of_shard in map_tasks("check", _shard_faults, state.shards):
        faults += of_shard
    if faults:
        raise DamagedStoreError(f"{some_of(faults, _MOST_FAULTS_NAMED)}. It is damaged.")

    folders = [state.calibrations / name for name in sorted({state.version, state.lineage})]
    calibrations = [folder / name for folder in folders for name in folder.names()]
    for fault in _faults([partial(read_checked, each) for each in calibrations]):
        log.warning("%s. Nothing is lost: a search that needs it calibrates again.", fault)
    return {"images": len(state), "shards": len(state.shards)}


def _shard_faults(shard: Shard) -> list[str]:
    chunks = [partial(shard.features.read, index) for index in shard.layout.row_chunks()]
    return _faults([shard.store, shard.keys, *chunks])


def _faults(reads: list[Callable[[], object]]) -> list[str]:
    faults = []
    for read in reads:
        try:
            read()
        except DamagedStoreError as error:
            faults.append(fault_of(error))
    return faults
