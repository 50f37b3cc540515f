"""Enrolment and removal: write new shards, commit, and delete what is no longer used."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.faces import BOX_COLUMNS, LANDMARK_COLUMNS
from distlbp.formats.columns import plain_text
from distlbp.gallery.encoding import GalleryInput
from distlbp.gallery.shards import (
    Entries,
    Shard,
    image_keys,
    keys_of,
    shard_rows,
    subject_keys,
    write_shard,
)
from distlbp.gallery.state import SEEN, State, has_gallery
from distlbp.images.alignment import check_failures, require_a_face
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.arguments import PhotoOptions
from distlbp.stages.model import Model
from distlbp.stores.claims import LockToken, claiming
from distlbp.stores.coordinates import joined
from distlbp.stores.features import row_digests, stored_comparator, with_comparator
from distlbp.stores.rows import Origin, RowReader
from distlbp.stores.samples import failures, table_of
from distlbp.variables import HASH_COLUMNS, INSPECTION_COLUMNS, RESERVED_NAMES

#: Rewriting a shard this small costs less than searching it apart.
_TINY_SHARD = 256
#: Rows are widened for hashing, so only this many values at a time.
_DIGESTED_VALUES = 2**20
#: Columns that say which image an entry is and how it was prepared. The others can be updated.
_NOT_METADATA = re.compile("|".join(["path", *LANDMARK_COLUMNS, *BOX_COLUMNS, *RESERVED_NAMES]))
_RIVALS = (
    "it shows several faces of comparable size; say who is meant in a manifest with the columns "
    f"path, subject, {', '.join(BOX_COLUMNS)}"
)


@dataclass(frozen=True)
class _Changes:
    """What an enrolment has to do.

    Attributes
    ----------
    rows : the rows of the source to write
    table : their metadata
    outdated : the ascending positions of the entries whose place some of those rows take
    updated : how many of those entries keep their features, and get other metadata
    """

    rows: Array
    table: pd.DataFrame
    outdated: Array
    updated: int


def enroll(
    location: Location,
    source: GalleryInput,
    given: Model | None,
    options: PhotoOptions,
    skip_unreadable: bool,
) -> dict[str, Any]:
    """Add the source's images in one commit, and return the counts that `Gallery.enroll` gives."""
    has_gallery(location)  # Refuse somebody's folder before putting a claim beside it.
    with _writing(location) as token:
        state, model = _gallery_for(location, source, given)
        source = source.for_gallery(state, model, options)
        like = _shard_description(state, model, source)
        if not state.version:
            state = state.create_empty(model)
        state.delete_unused()
        table, features = _encode(source, state, token, skip_unreadable)
        offered = table[table["failure"] == ""].reset_index(drop=True)
        if model:
            offered = model.mark_seen(offered)
        offered = offered.drop(columns=INSPECTION_COLUMNS + HASH_COLUMNS, errors="ignore")
        enrolled = state.keys()
        changes = _plan_changes(offered, features, state, enrolled)
        if len(changes.rows):
            if source.detector:
                state.store_detector(source.detector)
            keys = keys_of(changes.table)
            new = Entries(changes.table, keys, _reader(features), features.rows[changes.rows])
            shards = _with_added(_without(state, changes.outdated, token), new, like, token)
            token.confirm()
            state = state.commit(shards)
            _note_conflicts(new.table["path"], keys["image"], np.delete(enrolled, changes.outdated))
    return {
        "added": len(changes.rows) - len(changes.outdated),
        "replaced": len(changes.outdated) - changes.updated,
        "updated": changes.updated,
        "already_enrolled": len(offered) - len(changes.rows),
        "skipped": failures(table) + failures(source.failed_earlier()),
        "images": len(state),
    }


def remove(location: Location, subjects: Sequence[str]) -> int:
    """Erase these subjects in one commit, and count their images."""
    State.read(location)  # Refuse a missing gallery before putting a claim beside it.
    with _writing(location) as token:
        state = State.read(location)
        enrolled = state.keys()["subject"]
        # The rerun of a killed removal finds its names only in the shards that it left behind.
        known_keys = np.r_[enrolled, state.abandoned_keys()["subject"]]
        is_known = np.isin(subject_keys(subjects), known_keys)
        if state.delete_unused():
            log.info("What an interrupted change left behind has been deleted.")
        others = [name for name, known in zip(subjects, is_known, strict=True) if not known]
        keys = subject_keys([*subjects, *_enrolled_spellings(state, others)])
        entries = np.flatnonzero(np.isin(enrolled, keys))
        if len(entries):
            shards = _without(state, entries, token)
            token.confirm()
            state.commit(shards)
        return len(entries)


def plain_subject(subject: str) -> str:
    """The name as it would be spelt when read from a manifest."""
    return plain_text(subject).strip()


def _enrolled_spellings(state: State, names: list[str]) -> list[str]:
    """For each name, the one subject that looks the same. Folders and stores keep any spelling."""
    if not names:
        return []
    subjects: set[str] = set()
    for shard in state.shards:
        subjects.update(shard.store().small["subject"].values)
    spellings = defaultdict(list)
    for subject in subjects:
        spellings[plain_subject(subject)].append(subject)
    found = {name: spellings[plain_subject(name)] for name in names}
    unknown = [name for name, alike in found.items() if len(alike) != 1]
    if unknown:
        alike = sorted(ascii(each) for name in unknown for each in found[name])
        names_text = some_of(repr(name) for name in unknown)
        advice = f" Spell it as one of {some_of(alike)}." if alike else ""
        raise DistlbpError(
            f"{state.location} has no subject {names_text}, so nothing was removed.{advice}"
        )
    return [subject for (subject,) in found.values()]


@contextmanager
def _writing(location: Location) -> Iterator[LockToken]:
    """Be the only writer, and leave nothing behind but the gallery, changed or not."""

    def clean_up() -> None:
        claim.confirm()
        State.read(location).delete_unused()

    with claiming(location) as claim:
        try:
            yield claim.token
        except BaseException:
            with suppress(DistlbpError):  # The first error is the one that says what went wrong.
                clean_up()
            raise
        clean_up()


def _gallery_for(
    location: Location, source: GalleryInput, given: Model | None
) -> tuple[State, Model | None]:
    """The gallery and its model. A gallery that is still to be created has no version."""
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
    features = source.features
    if features is not None and SEEN not in source.table:  # Imported embeddings need no model.
        return State(location, features.attrs["method"], features.attrs["model"]), None
    if state is not None and state.model:
        return state, state.model
    raise DistlbpError("A new gallery needs a model, which it then carries. Pass `model`.")


def _shard_description(state: State, model: Model | None, source: GalleryInput) -> xr.Dataset:
    """What each shard holds beside its entries: the model's name and identity, the comparator."""
    if model is not None:
        comparator = model.comparator
    else:
        assert source.features is not None
        comparator = stored_comparator(source.features)
    description = xr.Dataset(attrs={"method": state.method, "model": state.identity})
    return with_comparator(description, comparator)


def _encode(
    source: GalleryInput, state: State, token: LockToken, skip_unreadable: bool
) -> tuple[pd.DataFrame, Origin]:
    """The whole source's table, with `failure`, and the features of its usable images.

    A photo with several comparable faces is not usable, since nothing says who is meant.
    """
    table = source.table
    if "rival_faces" in table:
        has_rivals = table["rival_faces"] > 0
        check_failures(table.assign(failure=np.where(has_rivals, _RIVALS, "")), skip_unreadable)
        table = table.assign(failure=table["failure"].mask(has_rivals, _RIVALS))
    source = replace(source, table=table, one_face=True)
    table, features = source.on_disk(state.staging, token, skip_unreadable)
    if features is None:
        if source.dataset is None:
            require_a_face(table)
        raise DistlbpError(f"None of the images can be used ({some_of(table['path'])}).")
    return table, features


def _reader(features: Origin) -> RowReader:
    assert features.reader is not None
    return features.reader


def _plan_changes(
    offered: pd.DataFrame, features: Origin, state: State, enrolled: Array
) -> _Changes:
    """Compare the offered images with the entries, whose keys are `enrolled`.

    A subject has an image once, with the features and the metadata that were given last. Only the
    features tell of every change to landmarks, boxes and preparation, whatever the source.
    """
    rows, entries = _match_entries(offered, enrolled)
    table = offered if len(rows) == len(offered) else offered.iloc[rows]
    # In the order of the entries, so that each shard is read once.
    matched = np.flatnonzero(entries >= 0)
    matched = matched[entries[matched].argsort()]
    same = matched[_have_same_features(features, rows[matched], state, entries[matched])]
    written = np.delete(np.arange(len(rows)), same)
    updated = same[:0]
    if len(same):
        stored = joined(map_tasks("compare", _read_metadata, state.by_shard(entries[same])))
        merged, is_changed = _updated_metadata(stored, table.iloc[same])
        updated = same[is_changed]
        table = joined([table.iloc[written], merged[is_changed]])
        written = np.r_[written, updated]
    outdated = np.sort(entries[written])
    outdated = outdated[outdated >= 0]
    return _Changes(rows[written], table.reset_index(drop=True), outdated, len(updated))


def _match_entries(table: pd.DataFrame, enrolled: Array) -> tuple[Array, Array]:
    """The table's last row for each image of a subject, and that one's entry or else -1."""
    images = image_keys(table)
    candidates = np.flatnonzero(pd.Index(enrolled["image"]).isin(images))
    # Hashing subjects takes time, and only the images that recur need it.
    recurring = np.flatnonzero(_recurs(images, enrolled["image"][candidates]))
    offered = _image_and_subject(keys_of(table.iloc[recurring]))
    matches = _image_and_subject(enrolled[candidates]).get_indexer_for(offered)
    entries = np.full(len(table), -1)
    entries[recurring[matches >= 0]] = candidates[matches[matches >= 0]]
    rows = np.delete(np.arange(len(table)), recurring[offered.duplicated(keep="last")])
    return rows, entries[rows]


def _have_same_features(features: Origin, rows: Array, state: State, entries: Array) -> Array:
    """For each row of the source, whether its features are those of its entry."""
    if not len(rows):
        return np.empty(0, bool)
    work: list[tuple[RowReader, Array]] = list(state.by_shard(entries))
    # In the order of the source, so that each of its chunks is read once.
    order = rows.argsort()
    parts = math.ceil(len(rows) / shard_rows(features.layout))
    for part in np.array_split(features.rows[rows[order]], parts):
        work.append((_reader(features), part))
    digests = np.array(list(chain.from_iterable(map_tasks("compare", _row_digests, work))))
    of_entries, of_rows = np.split(digests, 2)
    return np.asarray(of_entries == of_rows[order.argsort()])


def _row_digests(work: tuple[RowReader, Array]) -> list[str]:
    """Digests that are equal for equal values, since merging shards may widen imported rows."""
    array, rows = work
    values = array.take(rows)
    blocks = np.array_split(values, 1 + values.size // _DIGESTED_VALUES)
    return [digest for block in blocks for digest in row_digests(block)]


def _read_metadata(work: tuple[Shard, Array]) -> pd.DataFrame:
    shard, rows = work
    return shard.table().iloc[rows]


def _updated_metadata(stored: pd.DataFrame, given: pd.DataFrame) -> tuple[pd.DataFrame, Array]:
    """The stored rows with the user's columns of the given rows, and which of them that changes."""
    columns = [name for name in given.columns if not _NOT_METADATA.fullmatch(name)]
    # In one table, so that a value has one type on both sides.
    both = joined([stored.filter(columns), given[columns]])
    old = both[: len(stored)]
    new = both[len(stored) :].reset_index(drop=True)
    is_equal = (old == new) | (old.isna() & new.isna())
    merged = stored.assign(**{name: new[name] for name in columns})
    return merged, ~is_equal.all(axis=1).to_numpy(bool)


def _note_conflicts(paths: "pd.Series[str]", images: Array, enrolled: Array) -> None:
    """Name the new images that another subject has too."""
    sharing = enrolled["image"][pd.Index(enrolled["image"]).isin(images)]
    shared = paths[_recurs(images, sharing)].tolist()
    if shared:
        log.info("These images are now enrolled under several subjects: %s.", some_of(shared))


def _recurs(keys: Array, others: Array) -> Array:
    """For each key, whether it occurs again among the keys or the others."""
    ordered = np.sort(np.r_[keys, others])
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return np.asarray(pd.Index(keys).isin(repeated))


def _image_and_subject(keys: Array) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([keys["image"], keys["subject"]])


def _with_added(
    shards: list[Shard], new: Entries, like: xr.Dataset, token: LockToken
) -> list[Shard]:
    """The gallery's shards once `new` is written.

    A small addition absorbs the shards that are at most twice as large as it has grown. An entry
    is so rewritten only a few times in its life, and only a few shards are ever small.
    """
    full = shard_rows(new.features.layout)
    size = len(new.rows)
    absorbed: list[Shard] = []
    for shard in sorted(shards, key=len):
        if len(shard) > max(2 * size, _TINY_SHARD) or size + len(shard) > full:
            break
        absorbed.append(shard)
        size += len(shard)
    split = np.array_split(np.arange(len(new.rows)), math.ceil(len(new.rows) / full))
    parts = [new.select(rows) for rows in split]
    written = map_tasks("enroll", _write, parts, absorbed, like, token)
    return [*(shard for shard in shards if shard not in absorbed), *written]


def _write(new: Entries, absorbed: list[Shard], like: xr.Dataset, token: LockToken) -> Shard:
    """Write new entries and those of the absorbed shards as one shard."""
    return write_shard([new, *(shard.entries() for shard in absorbed)], like, token)


def _without(state: State, entries: Array, token: LockToken) -> list[Shard]:
    """The gallery's shards once those that hold these entries are rewritten."""
    affected = dict(state.by_shard(entries))
    rewritten = map_tasks("remove", _rewrite, affected.items(), token)
    untouched = [shard for shard in state.shards if shard not in affected]
    return untouched + [shard for shard in rewritten if shard is not None]


def _rewrite(work: tuple[Shard, Array], token: LockToken) -> Shard | None:
    """Write a shard again without some rows, unless none remains.

    The comparator is copied as it is stored, so that erasing somebody needs no plug-in.
    """
    shard, dropped = work
    if len(dropped) == len(shard):
        return None
    labels = shard.store().small
    rows = np.arange(len(shard))
    entries = Entries(table_of(labels), shard.keys(), shard.features, rows)
    kept = entries.select(np.delete(rows, dropped))
    return write_shard([kept], labels.drop_dims("sample"), token)
