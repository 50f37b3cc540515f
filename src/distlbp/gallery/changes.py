"""Enrolment and removal: write new shards, commit, and delete what is no longer used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.gallery.inputs import Encoder, Source
from distlbp.gallery.shards import Shard, ShardWriter, keys_of, shard_rows, subject_keys
from distlbp.gallery.state import State, is_unborn
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.model import Model
from distlbp.stages.photos import check_failures, require_a_face
from distlbp.stages.verify import Photos
from distlbp.stores.claims import Permit, claiming
from distlbp.stores.faces import INSPECTION_COLUMNS, failures
from distlbp.stores.features import Features
from distlbp.stores.samples import Samples

#: Rewriting a shard this small costs less than searching it apart.
_TINY_SHARD = 256


def enroll(
    location: Location, source: Source, given: Model | None, photos: Photos, skip_unreadable: bool
) -> dict[str, Any]:
    is_unborn(location)  # Refuse somebody's folder before putting a claim beside it.
    with _writing(location) as permit:
        state, model = _gallery_for(location, source, given)
        encoder = Encoder.of(source, state.model, model, photos, state.detector())
        if not state.version:
            state = state.found(model)
        state.sweep()
        enrolled = state.keys()
        table, new = _new_samples(source, encoder, state, permit, enrolled, skip_unreadable)
        if new is not None:
            new = replace(new, table=new.table.drop(columns=INSPECTION_COLUMNS, errors="ignore"))
            if model:
                new = replace(new, table=model.mark_seen(new.table))
            if encoder.preparation and encoder.preparation.detector:
                state.keep_detector(encoder.preparation.detector)
            comparator = model.comparator if model else source.comparator
            assert comparator is not None
            shards = _with_added(
                state, new, ShardWriter(permit, state.method, state.model, comparator)
            )
            permit.confirm()
            state = state.commit(shards)
            _note_conflicts(new.table, enrolled)
    added, failed = 0 if new is None else len(new), failures(table)
    return {
        "added": added,
        "already_enrolled": len(table) - added - len(failed),
        "skipped": failed,
        "images": len(state),
    }


def remove(location: Location, subjects: Sequence[str]) -> int:
    State.read(location)
    with _writing(location) as permit:
        state, keys = State.read(location), subject_keys(subjects)
        was_interrupted = state.sweep()
        held = [np.isin(keys, shard.keys()["subject"]) for shard in state.shards]
        if unknown := [s for k, s in enumerate(subjects) if not any(each[k] for each in held)]:
            absent = f"{location} has no subject {some_of(map(repr, unknown))}"
            if not was_interrupted:
                raise DistlbpError(f"{absent}, so nothing was removed.")
            log.info("%s. What an interrupted change left behind has been deleted.", absent)
        affected = [shard for shard, found in zip(state.shards, held, strict=True) if found.any()]
        if not affected:
            return 0
        rewritten = map_tasks("remove", _without, affected, state, subjects, permit)
        kept = [shard for shard in state.shards if shard not in affected]
        permit.confirm()
        return len(state) - len(state.commit([*kept, *(new for new in rewritten if new)]))


@contextmanager
def _writing(location: Location) -> Iterator[Permit]:
    """Be the only writer, and leave nothing behind but the gallery, changed or not."""

    def sweep() -> None:
        claim.confirm()
        State.read(location).sweep()

    with claiming(location) as claim:
        try:
            yield claim.permit
        except BaseException:
            with suppress(DistlbpError):  # The first error is the one that says what went wrong.
                sweep()
            raise
        sweep()


def _gallery_for(
    location: Location, source: Source, given: Model | None
) -> tuple[State, Model | None]:
    """The gallery and its model. A gallery that is still to be founded has no version."""
    state = None if is_unborn(location) else State.read(location)
    attrs = source.stored.attrs if source.stored is not None and source.comparator else None
    if state is not None and state.shards:
        if given is None:
            return state, state.open_model() if state.has_model else None
        if given.identity != state.model or _alignment(given) != _alignment(state.open_model()):
            raise DistlbpError(
                f"{location} was made with another model. Leave out --model to use the "
                "gallery's own, or enrol into a new gallery."
            )
        return state, given
    if given is not None:
        return State(location, given.method.name, given.identity), given
    if attrs and not (imported := State(location, attrs["method"], attrs["model"])).has_model:
        return imported, None
    if state is not None and state.has_model:
        return state, state.open_model()
    raise DistlbpError("A new gallery needs a model, which it then carries. Pass --model.")


def _alignment(model: Model) -> str:
    return str(model.dataset.attrs["alignment"])


def _new_samples(
    source: Source,
    encoder: Encoder,
    state: State,
    permit: Permit,
    enrolled: Array,
    skip_unreadable: bool,
) -> tuple[pd.DataFrame, Samples | None]:
    """The whole source's table, and the features of the images that the gallery lacks."""
    if source.stored is not None:
        new = source.take(_new_rows(source.table, enrolled))
        return source.table, encoder.stage(new, state.staging, permit) if len(new) else None
    staged = encoder.stage(source, state.staging, permit)
    check_failures(staged.table, skip_unreadable)
    require_a_face(staged.table)
    rows = _new_rows(staged.table, enrolled)
    return staged.table, staged.take(rows) if len(rows) else None


def _new_rows(table: pd.DataFrame, enrolled: Array) -> Array:
    usable = np.flatnonzero(table["failure"] == "")
    keys = keys_of(table.iloc[usable])
    known = _sharing_images(enrolled, keys)
    is_repeat = _pairs(np.concatenate([known, keys])).duplicated().to_numpy()
    return usable[~is_repeat[len(known) :]]


def _note_conflicts(table: pd.DataFrame, enrolled: Array) -> None:
    keys = keys_of(table)
    images = _pairs(np.concatenate([keys, _sharing_images(enrolled, keys)]))["image"]
    if paths := table["path"][images.duplicated(keep=False).to_numpy()[: len(keys)]].tolist():
        log.info("These images are now enrolled under several subjects: %s.", some_of(paths))


def _sharing_images(enrolled: Array, keys: Array) -> Array:
    sharing: Array = enrolled[pd.Index(enrolled["image"]).isin(keys["image"])]
    return sharing


def _pairs(keys: Array) -> pd.DataFrame:
    return pd.DataFrame({name: keys[name] for name in ("image", "subject")})


def _with_added(state: State, new: Samples, writer: ShardWriter) -> list[Shard]:
    """The gallery's shards once `new` is written.

    A small addition absorbs the shards that are at most twice as large as it has grown. An entry
    is so rewritten only a few times in its life, and only a few shards are ever small.
    """
    full, size = shard_rows(new.array.layout), len(new)
    absorbed: list[Shard] = []
    for shard in sorted(state.shards, key=len):
        if len(shard) > max(2 * size, _TINY_SHARD) or size + len(shard) > full:
            break
        absorbed.append(shard)
        size += len(shard)
    ranges = batches(range(len(new)), -(-len(new) // full))
    written = map_tasks(
        "enroll", _write, [new.take(np.asarray(r)) for r in ranges], absorbed, writer
    )
    return [*(shard for shard in state.shards if shard not in absorbed), *written]


def _write(new: Samples, absorbed: list[Shard], writer: ShardWriter) -> Shard:
    return writer.write([new, *(shard.samples() for shard in absorbed)])


def _without(shard: Shard, state: State, subjects: Sequence[str], permit: Permit) -> Shard | None:
    features = Features.open(shard.location)
    kept = features.samples.take(~features.samples.table["subject"].isin(subjects).to_numpy())
    writer = ShardWriter(permit, state.method, state.model, features.comparator)
    return writer.write([kept]) if len(kept) else None
