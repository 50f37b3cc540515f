"""Enrolment and removal: write new shards, commit, and delete what is no longer used."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, TemporaryError, some_of
from distlbp.faces import BOX_COLUMNS
from distlbp.gallery.encoding import GalleryInput, plain_subject
from distlbp.gallery.photos import BLANK
from distlbp.gallery.shards import (
    Entries,
    Shard,
    image_keys,
    keys_of,
    metadata_columns,
    quality_of,
    shard_rows,
    subject_keys,
    write_shard,
)
from distlbp.gallery.state import SEEN, State, has_gallery
from distlbp.images.alignment import check_failures, require_a_face
from distlbp.images.quality import has_quality
from distlbp.images.quality_range import QualityRange
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.arguments import PhotoOptions
from distlbp.stages.model import Model
from distlbp.stores.claims import Claim, LockToken, claiming
from distlbp.stores.coordinates import joined
from distlbp.stores.features import row_digests, stored_comparator, with_comparator
from distlbp.stores.read import Store
from distlbp.stores.rows import Origin, RowReader
from distlbp.stores.samples import failures, table_of
from distlbp.variables import HAS_MESH, HASH_COLUMNS, INSPECTION_COLUMNS, QUALITY_COLUMNS

#: Rewriting a shard this small costs less than searching it apart.
_TINY_SHARD = 256
#: Rows are widened for hashing, so only this many values at a time.
_DIGESTED_VALUES = 2**20
#: An entry that is enrolled again gains these if it lacks them, and otherwise keeps its own.
_FILLED_COLUMNS = ["location", *QUALITY_COLUMNS]
#: A writer that waits looks again after about so many seconds.
_RETRY_SECONDS = 0.2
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
    known: State | None,
    source: GalleryInput,
    given: Model | None,
    options: PhotoOptions,
    skip_unreadable: bool,
    timeout: float,
) -> dict[str, Any]:
    """Add the source's images in one commit, and return what `Gallery.enroll` does.

    `known` is a version of the gallery that has been read already, if there is a gallery.
    """
    with _writing(location, timeout) as token:
        state = State.read(location, known) if has_gallery(location) else None
        state, model = _gallery_for(location, state, source, given)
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
        if HAS_MESH in offered:  # Beside entries that lack it, booleans would become text.
            offered[HAS_MESH] = offered[HAS_MESH].astype(float)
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
        poor = _poor_faces(offered, state, model)
    return {
        "added": len(changes.rows) - len(changes.outdated),
        "replaced": len(changes.outdated) - changes.updated,
        "updated": changes.updated,
        "already_enrolled": len(offered) - len(changes.rows),
        "skipped": failures(table) + failures(source.failed_earlier()),
        "poor": poor,
        "images": len(state),
    }


def remove(
    location: Location,
    subjects: Sequence[str],
    paths: Sequence[str],
    missing_ok: bool,
    timeout: float,
) -> int:
    """Erase entries in one commit, and count them.

    They are all images of the `subjects`, or the images at `paths`, or with both, those of both.
    """
    State.read(location)  # Refuse a missing gallery before putting a claim beside it.
    with _writing(location, timeout) as token:
        state = State.read(location)
        enrolled = state.keys()["subject"]
        # The rerun of a killed removal finds its names only in the shards that it left behind.
        known_keys = np.r_[enrolled, state.abandoned_keys()["subject"]]
        is_known = np.isin(subject_keys(subjects), known_keys)
        erased_paths = _abandoned_paths(state, paths)
        if state.delete_unused():
            log.info("What an interrupted change left behind has been deleted.")
        others = [name for name, known in zip(subjects, is_known, strict=True) if not known]
        keys = subject_keys([*subjects, *_enrolled_spellings(state, others, missing_ok)])
        entries = np.flatnonzero(np.isin(enrolled, keys)) if subjects else np.arange(len(state))
        if paths:
            optional = set(paths) if missing_ok else erased_paths
            entries = _entries_at(state, entries, paths, optional)
        elif not subjects:
            return 0
        if len(entries):
            shards = _without(state, entries, token)
            token.confirm()
            state.commit(shards, is_removal=True)
        return len(entries)


def _entries_at(state: State, entries: Array, paths: Sequence[str], optional: set[str]) -> Array:
    """Those of the entries that the paths name. Each must name one image, or be `optional`."""
    work = state.by_shard(entries)
    found = map_tasks("find entries", _matching_rows, work, paths)
    firsts = np.cumsum([0, *(len(rows) for _, rows in work)])
    images: dict[str, set[str]] = defaultdict(set)
    positions = []
    for first, matches in zip(firsts, found, strict=False):
        for path, row, image in matches:
            images[path].add(image)
            positions.append(first + row)
    missing = [repr(path) for path in paths if path not in images and path not in optional]
    if missing:
        raise DistlbpError(
            f"{state.location} has no such image as {some_of(missing)}, so nothing was removed. "
            "With `missing_ok` the others are removed all the same."
        )
    for path, places in images.items():
        if len(places) > 1:
            raise DistlbpError(
                f"{len(places):,} images have the path {path!r}, so nothing was removed. Name one "
                f"by its location or its digest: {some_of(sorted(places))}."
            )
    return np.asarray(entries[np.unique(np.array(positions, int))])


def _matching_rows(work: tuple[Shard, Array], paths: Sequence[str]) -> list[tuple[str, int, str]]:
    return _matches(_read_metadata(work), paths)


def _matches(table: pd.DataFrame, paths: Sequence[str]) -> list[tuple[str, int, str]]:
    """For each row that a path names: that path, the row, and its location or else its digest."""
    as_given = {path: path for path in paths}
    spellings = {"path": as_given, "digest": as_given}
    images = table["digest"]
    if "location" in table:
        spellings["location"] = {Location.of(path).url: path for path in paths}
        images = table["location"].where(table["location"] != "", images)
    return [
        (named[table[column].iloc[row]], row, images.iloc[row])
        for column, named in spellings.items()
        for row in np.flatnonzero(table[column].isin(list(named))).tolist()
    ]


def _abandoned_paths(state: State, paths: Sequence[str]) -> set[str]:
    """Those of the paths that name an entry of a shard that an interrupted change left behind."""
    found: set[str] = set()
    for place in state.abandoned_shards() if paths else ():
        with suppress(DistlbpError):
            found.update(path for path, _, _ in _matches(table_of(Store.open(place).small), paths))
    return found


def _enrolled_spellings(state: State, names: list[str], missing_ok: bool) -> list[str]:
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
    if missing_ok:
        found = {name: alike for name, alike in found.items() if alike}
    unknown = [name for name, alike in found.items() if len(alike) != 1]
    if unknown:
        alike = sorted(ascii(each) for name in unknown for each in found[name])
        names_text = some_of(repr(name) for name in unknown)
        advice = " With `missing_ok` the others are removed all the same."
        if alike:
            advice = f" Spell it as one of {some_of(alike)}."
        raise DistlbpError(
            f"{state.location} has no subject {names_text}, so nothing was removed.{advice}"
        )
    return [subject for (subject,) in found.values()]


@contextmanager
def _writing(location: Location, timeout: float) -> Iterator[LockToken]:
    """Be the only writer, and leave nothing behind but the gallery, changed or not."""

    def clean_up() -> None:
        claim.confirm()
        State.read(location).delete_unused()

    with _claiming_in_turn(location, timeout) as claim:
        try:
            yield claim.token
        except BaseException:
            with suppress(DistlbpError):  # The first error is the one that says what went wrong.
                clean_up()
            raise
        clean_up()


@contextmanager
def _claiming_in_turn(location: Location, timeout: float) -> Iterator[Claim]:
    """Hold the claim on a gallery, once other writers have finished or within so many seconds."""
    deadline = time.monotonic() + timeout
    has_said = False
    with ExitStack() as stack:
        while True:
            try:
                claim = stack.enter_context(claiming(location))
                break
            except TemporaryError as error:
                if time.monotonic() >= deadline:
                    raise
                if not has_said:
                    log.info("%s. Waiting for it, up to `timeout`.", str(error).partition(". ")[0])
                    has_said = True
            # Two that come at once both step back, and must not come at once again.
            time.sleep(random.uniform(0, 2 * _RETRY_SECONDS))
        yield claim


def _gallery_for(
    location: Location, state: State | None, source: GalleryInput, given: Model | None
) -> tuple[State, Model | None]:
    """The gallery and its model. A gallery that is still to be created has no version."""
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
        if source.dataset is None and not (table["failure"] == BLANK).any():
            require_a_face(table)
        reasons = some_of(table["path"] + ": " + table["failure"])
        raise DistlbpError(f"None of the images can be used ({reasons}).")
    return table, features


def _poor_faces(offered: pd.DataFrame, state: State, model: Model | None) -> list[dict[str, str]]:
    """Name the offered faces that lie outside the range of the gallery's, with the reason."""
    if model is None or not has_quality(offered):
        return []
    if QualityRange.ordinary(model.alignment).contains(offered).all():
        return []
    # The largest shard stands for the gallery, since an enrolment does not read all entries.
    entries = quality_of(max(state.shards, key=len).table())
    reasons = QualityRange.of(entries, model.alignment).reasons(offered)
    poor = [
        {"path": path, "reason": reason}
        for path, reason in zip(offered["path"], reasons, strict=True)
        if reason
    ]
    if poor:
        listing = some_of(f"{each['path']} is {each['reason']}" for each in poor)
        log.warning(
            "Some faces are poor, and better photos would find them more often: %s.", listing
        )
    return poor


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
    filled = [name for name in _FILLED_COLUMNS if name in given]
    columns = metadata_columns(given) + filled
    if not columns:
        return stored, np.zeros(len(stored), bool)
    # In one table, so that a value has one type on both sides.
    both = joined([stored.filter(columns), given[columns]])
    old = both[: len(stored)]
    new = both[len(stored) :].reset_index(drop=True)
    for name in filled:
        new[name] = new[name].where(old[name].isna() | (old[name] == ""), old[name])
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
