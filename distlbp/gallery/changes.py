"""Enrolment and removal: write new shards, commit, and delete what is no longer used."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import BOX_COLUMNS
from distlbp.formats.columns import plain_text
from distlbp.gallery.inputs import Source
from distlbp.gallery.keys import image_keys, keys_of, subject_keys
from distlbp.gallery.shards import Shard, shard_rows, write_shard
from distlbp.gallery.state import SEEN, State, has_gallery
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import batches, map_tasks
from distlbp.stages.encode import PhotoOptions
from distlbp.stages.model import Model
from distlbp.stages.photos import check_failures, require_a_face
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.claims import Permit, claiming
from distlbp.stores.faces import INSPECTION_COLUMNS, failures, usable
from distlbp.stores.features import row_digests, with_comparator
from distlbp.stores.samples import Samples

#: Rewriting a shard this small costs less than searching it apart.
_TINY_SHARD = 256
_DIGESTED_VALUES = 2**20
_RIVALS = (
    "it shows several faces of comparable size; say who is meant in a manifest with the columns "
    f"path, subject, {', '.join(BOX_COLUMNS)}"
)


def enroll(
    location: Location,
    source: Source,
    given: Model | None,
    options: PhotoOptions,
    skip_unreadable: bool,
) -> dict[str, Any]:
    has_gallery(location)  # Refuse somebody's folder before putting a claim beside it.
    with _writing(location) as permit:
        state, model = _gallery_for(location, source, given)
        source = source.fitted(state, model, options)
        comparator = model.comparator if model else source.comparator
        if not state.version:
            state = state.found(model)
        state.sweep()
        table, offered = _offered(source, state, permit, skip_unreadable)
        enrolled = state.keys()
        rows, outdated = _differences(offered, state, enrolled)
        if len(rows):
            new = offered if len(rows) == len(offered) else offered.take(rows)
            new = replace(new, table=new.table.drop(columns=INSPECTION_COLUMNS, errors="ignore"))
            if model:
                new = replace(new, table=model.mark_seen(new.table))
            if source.preparation and source.preparation.detector:
                state.keep_detector(source.preparation.detector)
            like = xr.Dataset(attrs={"method": state.method, "model": state.identity})
            kept = _without(state, outdated, permit)
            keys = keys_of(new.table)
            shards = _with_added(kept, new, keys, with_comparator(like, comparator), permit)
            permit.confirm()
            state = state.commit(shards)
            _note_conflicts(new.table["path"], keys["image"], np.delete(enrolled, outdated))
    failed = failures(table)
    return {
        "added": len(rows) - len(outdated),
        "replaced": len(outdated),
        "already_enrolled": len(table) - len(rows) - len(failed),
        "skipped": failed,
        "images": len(state),
    }


def remove(location: Location, subjects: Sequence[str]) -> int:
    State.read(location)
    with _writing(location) as permit:
        state = State.read(location)
        enrolled = state.keys()["subject"]
        is_known = np.isin(
            subject_keys(subjects), np.r_[enrolled, state.abandoned_keys()["subject"]]
        )
        if state.sweep():
            log.info("What an interrupted change left behind has been deleted.")
        others = [name for name, known in zip(subjects, is_known, strict=True) if not known]
        keys = subject_keys([*subjects, *_as_enrolled(state, others)])
        entries = np.flatnonzero(np.isin(enrolled, keys))
        if len(entries):
            shards = _without(state, entries, permit)
            permit.confirm()
            state.commit(shards)
        return len(entries)


def plain_subject(subject: str) -> str:
    """Spelt as it would be when read from a manifest."""
    return plain_text(subject).strip()


def _as_enrolled(state: State, names: list[str]) -> list[str]:
    """For each name, the one subject that looks the same. Folders and stores keep any spelling."""
    if not names:
        return []
    spellings = defaultdict(list)
    for subject in {each for s in state.shards for each in s.store().small["subject"].values}:
        spellings[plain_subject(subject)].append(subject)
    found = {name: spellings[plain_subject(name)] for name in names}
    if unknown := [name for name, alike in found.items() if len(alike) != 1]:
        alike = sorted(ascii(each) for name in unknown for each in found[name])
        raise DistlbpError(
            f"{state.location} has no subject {some_of(map(repr, unknown))}, so nothing was "
            "removed." + (f" Spell it as one of {some_of(alike)}." if alike else "")
        )
    return [subject for (subject,) in found.values()]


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
    state = State.read(location) if has_gallery(location) else None
    if state is not None and state.shards:
        own = state.model
        if given and (given.identity, given.alignment) != (state.identity, own and own.alignment):
            raise DistlbpError(
                f"{location} was made with another model. Leave out `model` to use the "
                "gallery's own, or enrol into a new gallery."
            )
        return state, own
    if given is not None:
        return State(location, given.method.name, given.identity), given
    if source.comparator and SEEN not in source.table:
        return State(location, source.stored.attrs["method"], source.stored.attrs["model"]), None
    if state is not None and state.model:
        return state, state.model
    raise DistlbpError("A new gallery needs a model, which it then carries. Pass `model`.")


def _offered(
    source: Source, state: State, permit: Permit, skip_unreadable: bool
) -> tuple[pd.DataFrame, Samples]:
    """The whole source's table, and the features of its usable images."""
    if source.preparation:
        staged = source.staged(state.staging, permit)
        check_failures(staged.table, skip_unreadable)
        require_a_face(staged.table)
        return staged.table, usable(staged)
    table = source.table
    if "rival_faces" in table:
        is_unclear = table["rival_faces"] > 0
        check_failures(table.assign(failure=np.where(is_unclear, _RIVALS, "")), skip_unreadable)
        table = table.assign(failure=table["failure"].mask(is_unclear, _RIVALS))
    if (table["failure"] != "").all():
        raise DistlbpError(f"None of the images can be used ({some_of(table['path'])}).")
    return table, source.take(table["failure"].eq("").to_numpy()).staged(state.staging, permit)


def _differences(offered: Samples, state: State, enrolled: Array) -> tuple[Array, Array]:
    """The rows to enrol, and the entries that they replace.

    A subject has an image once, with the features that were given last. Only the features tell
    of every change to landmarks, boxes and preparation, whatever the source.
    """
    images = image_keys(offered.table)
    entries = np.flatnonzero(pd.Index(enrolled["image"]).isin(images))
    # Only the images that recur need a closer look.
    recurring = np.flatnonzero(_recurs(np.r_[images, enrolled["image"][entries]])[: len(images)])
    both = _pairs(np.concatenate([enrolled[entries], keys_of(offered.table.iloc[recurring])]))
    is_repeated = both.duplicated(keep=False).to_numpy()
    in_gallery, in_source = np.split(is_repeated, [len(entries)])
    work = [(shard.features, rows) for shard, rows in state.by_shard(entries[in_gallery])]
    rows, step = offered.rows[recurring[in_source]], shard_rows(offered.array.layout)
    work += [(offered.array, rows[start : start + step]) for start in range(0, len(rows), step)]
    both["features"] = ""
    both.loc[is_repeated, "features"] = list(chain(*map_tasks("compare", _row_digests, work)))
    latest = both.groupby(["image", "subject"])["features"].transform("last")
    goes = ((both["features"] != latest) | both.duplicated()).to_numpy()
    new = np.delete(np.arange(len(images)), recurring[goes[len(entries) :]])
    return new, entries[goes[: len(entries)]]


def _row_digests(work: tuple[ChunkedArray, Array]) -> list[str]:
    array, rows = work
    # Merging shards may have widened imported rows.
    blocks = np.array_split(array.take(rows), 1 + len(rows) * array.shape[1] // _DIGESTED_VALUES)
    return list(chain(*map(row_digests, blocks)))


def _note_conflicts(paths: "pd.Series[str]", images: Array, enrolled: Array) -> None:
    sharing = enrolled["image"][pd.Index(enrolled["image"]).isin(images)]
    if shared := paths[_recurs(np.r_[images, sharing])[: len(images)]].tolist():
        log.info("These images are now enrolled under several subjects: %s.", some_of(shared))


def _recurs(keys: Array) -> Array:
    ordered = np.sort(keys)
    return np.asarray(pd.Index(keys).isin(ordered[1:][ordered[1:] == ordered[:-1]]))


def _pairs(keys: Array) -> pd.DataFrame:
    return pd.DataFrame({name: keys[name] for name in ("image", "subject")})


def _with_added(
    shards: list[Shard], new: Samples, keys: Array, like: xr.Dataset, permit: Permit
) -> list[Shard]:
    """The gallery's shards once `new` is written.

    A small addition absorbs the shards that are at most twice as large as it has grown. An entry
    is so rewritten only a few times in its life, and only a few shards are ever small.
    """
    full, size = shard_rows(new.array.layout), len(new)
    absorbed: list[Shard] = []
    for shard in sorted(shards, key=len):
        if len(shard) > max(2 * size, _TINY_SHARD) or size + len(shard) > full:
            break
        absorbed.append(shard)
        size += len(shard)
    ranges = batches(range(len(new)), -(-len(new) // full))
    parts = [(new.take(rows), keys[rows]) for rows in (np.arange(r[0], r[-1] + 1) for r in ranges)]
    written = map_tasks("enroll", _write, parts, absorbed, like, permit)
    return [*(shard for shard in shards if shard not in absorbed), *written]


def _write(
    work: tuple[Samples, Array], absorbed: list[Shard], like: xr.Dataset, permit: Permit
) -> Shard:
    parts, keys = zip(work, *((shard.samples(), shard.keys()) for shard in absorbed), strict=True)
    return write_shard(parts, np.concatenate(keys), like, permit)


def _without(state: State, entries: Array, permit: Permit) -> list[Shard]:
    """The gallery's shards once those that hold these entries are rewritten."""
    affected = dict(state.by_shard(entries))
    rewritten = map_tasks("remove", _rewrite, affected.items(), permit)
    return [*(shard for shard in state.shards if shard not in affected), *filter(None, rewritten)]


def _rewrite(work: tuple[Shard, Array], permit: Permit) -> Shard | None:
    """The comparator is copied as it is stored, so that erasing somebody needs no plug-in."""
    shard, dropped = work
    store = shard.store()
    kept = Samples.of(store, store.small.drop_isel(sample=dropped))
    keys = np.delete(shard.keys(), dropped)
    return write_shard([kept], keys, store.small.drop_dims("sample"), permit) if len(kept) else None
