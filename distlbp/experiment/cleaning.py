"""What earlier runs left in a run's folder, which may be other people's faces and features."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from distlbp.errors import DistlbpError, some_of
from distlbp.experiment.folder import run_labels
from distlbp.locations import Location, PathLike
from distlbp.runtime.progress import log
from distlbp.stores.claims import claiming
from distlbp.stores.runs import (
    CHECKPOINTS,
    DEV,
    FACES,
    FEATURES,
    IMPORTED,
    MESH,
    MODEL,
    REPORT,
    RESULTS,
    SCORES,
    fold_folders,
    read_results,
)
from distlbp.stores.store import CONTENTS, ROOT_METADATA, is_store, stored_kind

_FOLD = re.compile(rf"(fold|seed|member)-[0-9]+|{DEV}")
_PREVIOUS = re.compile(r"[0-9]{8}T[0-9]{6}\.[0-9]{6}Z-(.+)")
_FOLD_STORES = (MODEL, IMPORTED, FEATURES, SCORES)


def clean(folder: PathLike, *, dry_run: bool = False) -> list[str]:
    """Delete what earlier runs left in a run's folder and its ``results.json`` does not use.

    That is the stores of other methods and folds, unfinished stores, checkpoints, ``previous/``,
    and a ``faces.zarr`` that is not the source. Galleries, your own files and folders, and
    whatever lies behind a link stay.

    Parameters
    ----------
    folder : the output folder of a run
    dry_run : only list

    Returns
    -------
    The paths of what is superseded.
    """
    out = Location.of(folder)
    results = read_results(out)  # Refuse somebody's folder before putting a claim in it.
    if dry_run:
        return [place.url for place in _superseded(out, results)]
    with ExitStack() as claims:
        claims.enter_context(claiming(out / RESULTS))
        places = _superseded(out, read_results(out))
        # A single step, such as `encode`, claims only its store.
        for store in {place.url.removesuffix(".next") for place in places}:
            if Location(store).name in (FACES, MESH, *_FOLD_STORES):
                claims.enter_context(claiming(Location(store)))
        (out / REPORT).remove_unfinished()
        for place in places:
            _delete(place)
    for place in places if out.is_local else ():
        with suppress(OSError):  # Up to the first folder that holds something, `out` at the latest.
            os.removedirs(place.parent.url)
    return [place.url for place in places]


def mention_superseded(out: Location, results: dict[str, Any]) -> None:
    if places := _superseded(out, results):
        log.warning(
            "The folder still holds what earlier runs left, which may be other people's faces, "
            "features or names: %s. To delete it: distlbp clean %s",
            some_of([place.url.removeprefix(f"{out}/") for place in places]),
            shlex.quote(out.url),
        )


def _superseded(out: Location, results: dict[str, Any]) -> list[Location]:
    names = {name for place in _used(out, results) for name in (place, place.resolved())}
    used = {_identity(each) for name in names for each in (name, *name.parents)}
    unused = [place for place in _made_by_runs(out, results) if _identity(place) not in used]
    linked = [place for place in unused if _is_behind_link(place, out)]
    if linked:
        log.warning(
            "Superseded, but behind a link and so for you to delete: %s.", some_of(map(str, linked))
        )
    return [place for place in unused if place not in linked]


def _used(out: Location, results: dict[str, Any]) -> Iterator[Location]:
    """The run's stores, and every input that its command names. The folder may have moved since."""
    for label, method in results["methods"].items():
        listed = [
            out / name for name in (*method.get("folders", ()), *method.get("inner_folders", ()))
        ]
        for folder in listed or fold_folders(out, label, len(results["protocol"]["folds"])):
            yield from (folder / name for name in _FOLD_STORES)
    words = shlex.split(results["run"]["command"])
    yield from [out / MESH] * bool({"--frontalize", "--mesh"} & set(words))
    written_to = words[words.index("--out") + 1] + "/"
    for path in (
        results["run"].get("faces", ""),
        *words,
        *(word.partition("=")[2] for word in words),
    ):
        if path.startswith(written_to):
            yield out / path.removeprefix(written_to)
        if os.path.isabs(path) or not Location(path).is_local:
            yield Location(path)


def _made_by_runs(out: Location, results: dict[str, Any]) -> Iterator[Location]:
    yield from _made_in(out, (FACES, MESH))
    known = run_labels(results) | set(results["methods"])
    for top in filter(_is_for_folds, (out / name for name in out.names())):
        folders = [top]
        for folder in folders:
            inner = (folder / name for name in folder.names() if _FOLD.fullmatch(name))
            folders += filter(_is_for_folds, inner)
        unfinished = [each / CHECKPOINTS for each in folders if (each / CHECKPOINTS).is_folder()]
        is_a_runs = top.name in known or unfinished or top.name in _earlier_labels(out)
        if is_a_runs or _is_behind_link(top, out):  # What is behind a link is only mentioned.
            yield from (place for each in folders for place in _made_in(each, _FOLD_STORES))
            yield from unfinished


def _earlier_labels(out: Location) -> Iterator[str]:
    """Those of the results in ``previous/``. Any other folder holds a user's own stores."""
    for name in (out / "previous").names():
        if (dated := _PREVIOUS.fullmatch(name)) and dated[1] == RESULTS:
            with suppress(OSError, ValueError, KeyError, TypeError):
                yield from json.loads((out / "previous" / name).read())["methods"]


def _is_for_folds(folder: Location) -> bool:
    """Not a file, a store, a gallery or another run's folder."""
    try:
        names = folder.names()
    except DistlbpError:  # Somebody else's, such as lost+found, must not fail a finished run.
        log.warning("%s cannot be read, so it is passed over.", folder)
        return False
    return bool(names) and not {RESULTS, FACES} & set(names) and not is_store(folder)


def _made_in(folder: Location, stores: tuple[str, ...]) -> Iterator[Location]:
    for name in folder.names():
        if name.removesuffix(".next") in stores and _is_stage_store(folder / name):
            yield folder / name
    for place in (folder / "previous" / name for name in (folder / "previous").names()):
        if (dated := _PREVIOUS.fullmatch(place.name)) and (
            _is_stage_store(place) if place.is_folder() else dated[1] in (RESULTS, REPORT)
        ):
            yield place


def _is_stage_store(place: Location) -> bool:
    return is_store(place) and stored_kind(place) != "gallery" and not (place / "shards").exists()


def _delete(place: Location) -> None:
    """A store loses only its own parts, and its plan last, so that a kill leaves it known."""
    if not is_store(place):
        place.remove()
        return
    arrays = [
        place / name
        for name in place.names()
        if {"c", ROOT_METADATA} & set((place / name).names()) and name != "record"
    ]
    records = [place / "record" / name for name in (place / "record").names() if name != "plan"]
    for part in (place / CONTENTS, place / ROOT_METADATA, *arrays, *records, place / "record"):
        if not (_is_behind_link(part, place) or is_store(part)):
            part.remove()
    if not place.names():
        place.remove()


def _is_behind_link(place: Location, out: Location) -> bool:
    return out.is_local and place.resolved() != out.resolved() / place.url.removeprefix(f"{out}/")


def _identity(place: Location) -> object:
    """The same for every name of a place, also where the disk ignores case."""
    with suppress(OSError):
        if place.is_local:
            status = os.stat(place.url)
            return status.st_dev, status.st_ino
    return place.url
