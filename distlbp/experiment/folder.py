"""The output folder of `run` and `evaluate`: its one writer, what was written, and `clean`.

Nothing here moves or deletes what distlbp did not write. ``results.json`` and ``report.html`` are
known by their contents. A store looks the same whether a run or its user wrote it, so a run
records each store in `STORES_RECORD` before it writes it.
"""

import json
import os
import platform
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from typing import Any

from distlbp.errors import DistlbpError, some_of, without_passwords
from distlbp.experiment.settings import require_path
from distlbp.fingerprints import digest, fingerprint
from distlbp.locations import Location, PathLike
from distlbp.outputs import CONTENTS, PLAN, ROOT_METADATA, is_store
from distlbp.report import write_report
from distlbp.runtime.progress import log
from distlbp.runtime.tasks import thread_count
from distlbp.stores.chunks import intact_json, write_json
from distlbp.stores.claims import claiming
from distlbp.stores.read import stored_kind
from distlbp.stores.runs import (
    CHECKPOINTS,
    FACES,
    FOLD_STORES,
    MESH,
    REPORT,
    RESULTS,
    fold_folders,
    read_results,
)
from distlbp.stores.write import previous_place

STORES_RECORD = ".distlbp-stores"
#: Holds a fingerprint of the last run's inputs and outputs.
_FINISHED = "tables/.finished"
_EXPORT_FOLDERS = ("plots", "tables")
_REPORT_TITLE = b"<title>distlbp report"
_LIBRARIES = ("distlbp", "dask", "zarr", "xarray", "numpy", "numba", "pillow")
#: A method's keys that differ between two runs with the same outcome.
_TIMES = ("seconds", "seconds_per_probe")
_DATED_NAME = re.compile(r"[0-9]{8}T[0-9]{6}\.[0-9]{6}Z-(.+)")


def check_run_folder(out: Location) -> None:
    """Refuse a place that is no folder, or that holds a user's own results or report."""
    if is_store(out) or (out.exists() and not out.is_folder()):
        raise DistlbpError(f"{out} is a file or a store. Give `out` a folder.")
    for file in (out / RESULTS, out / REPORT):
        if file.exists() and not (_is_own_file(file, file.name) or _is_damaged_own_file(file)):
            raise DistlbpError(
                f"{file} was not written by distlbp, so it is left alone. Choose another `out`."
            )


@contextmanager
def claimed_folder(out: Location, *, for_run: bool = False) -> Iterator[None]:
    """Be the only writer of a folder's results. Unless `for_run`, a run's folder is refused."""
    check_run_folder(out)
    with claiming(out / RESULTS):
        if not for_run and (
            StoreRecord(out).fingerprints or _is_of_run(_own_results(out / RESULTS))
        ):
            raise DistlbpError(f"{out} holds the results of a run. Choose another `out`.")
        for name in (REPORT, STORES_RECORD, *_EXPORT_FOLDERS):
            (out / name).remove_unfinished()
        yield


class StoreRecord:
    """The stores that runs have written in a folder.

    Attributes
    ----------
    fingerprints : by each store's path within the folder, its fingerprint. That is None from when
        a run starts on the store until the run ends. It tells a store that the user has since
        written to the same path.
    """

    def __init__(self, out: Location) -> None:
        self.out = out
        recorded = intact_json(out / STORES_RECORD)
        if recorded is None:
            recorded = dict.fromkeys(_stores_of_saved_results(out))
        # The folder may come from anyone, and a path must not lead out of it.
        self.fingerprints: dict[str, str | None] = {
            path: known for path, known in recorded.items() if ".." not in re.split(r"[/\\]", path)
        }

    def owns(self, store: Location) -> bool:
        path = relative_path(store, self.out)
        if path not in self.fingerprints:
            return False
        recorded = self.fingerprints[path]
        found = _stored_fingerprint(store)
        return recorded is None or found is None or recorded == found

    def is_users_store(self, store: Location) -> bool:
        """Whether a finished store lies here that no run wrote."""
        if not (is_store(store) and (store / CONTENTS).exists()) or self.owns(store):
            return False
        # A run that kept no record and was interrupted left checkpoints beside its stores.
        is_recorded = relative_path(store, self.out) in self.fingerprints
        return is_recorded or not self._has_checkpoints(store)

    def check_replaceable(self, stores: Iterable[Location]) -> None:
        """Refuse any of these places that holds a user's own store."""
        for store in stores:
            if self.is_users_store(store):
                raise DistlbpError(
                    f"{store} was not written by a run, so it is left alone. "
                    "Move it, or choose another `out`."
                )

    def reserve(self, stores: Sequence[Location]) -> None:
        """Record the stores that the run is about to write. Refuses to replace a user's."""
        self.check_replaceable(stores)
        for store in stores:
            self.fingerprints[relative_path(store, self.out)] = None
        self.save()

    def record_fingerprints(self) -> None:
        """Note which stores the reserved paths hold, once the run has written them."""
        for path, known in self.fingerprints.items():
            # Where the run wrote nothing, the blank matches no store that is put there later.
            if known is None:
                self.fingerprints[path] = _stored_fingerprint(self.out / path) or ""
        self.save()

    def save(self) -> None:
        write_json(self.out / STORES_RECORD, self.fingerprints)

    def _has_checkpoints(self, store: Location) -> bool:
        folders = [each for each in store.parents if self.out in each.parents]
        return any((folder / CHECKPOINTS).is_folder() for folder in folders)


def relative_path(place: Location, out: Location) -> str:
    """A path within the folder; or the whole path, if the place lies elsewhere."""
    return place.url.removeprefix(f"{out.url.rstrip('/')}/")


def publish(results: Any, out: Location, show_faces: bool = False, inputs: str = "") -> Any:
    """Write ``results.json`` and the report, and return what was saved.

    Earlier results that differ move to ``previous/``. `inputs` is a fingerprint of all that the
    results follow from, by which `unchanged_results` finds them again.
    """
    earlier = _own_results(out / RESULTS)
    results["run"] |= {"threads": thread_count(), "versions": _versions()}
    text = without_passwords(json.dumps(results, allow_nan=False, ensure_ascii=False))
    saved = json.loads(text)
    if earlier is None or _without_times(earlier) != _without_times(saved):
        for name in (REPORT, RESULTS):
            if (out / name).exists():
                (out / name).move(previous_place(out / name))
    # The bytes of a folder's name that are not UTF-8 become JSON escapes.
    (out / RESULTS).write(text.encode(errors="backslashreplace"))
    write_report(out, show_faces=show_faces)
    if inputs and (out / _FINISHED).parent.is_folder():
        (out / _FINISHED).write(_fingerprint_outputs(out, inputs))
    return saved


def unchanged_results(out: Location, inputs: str) -> dict[str, Any] | None:
    """The saved results, if they followed from these inputs and every output is as it was."""
    with suppress(OSError):
        if (out / _FINISHED).read() == _fingerprint_outputs(out, inputs):
            return _own_results(out / RESULTS)
    return None


def _fingerprint_outputs(out: Location, inputs: str) -> bytes:
    files = [out / RESULTS, out / REPORT]
    for folder in _EXPORT_FOLDERS:
        files += [out / folder / name for name in (out / folder).names() if name[0] != "."]
    digests = [[file.name, digest(file.read())] for file in files if not file.is_folder()]
    return fingerprint(inputs, _versions(), digests).encode()


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def _without_times(results: dict[str, Any]) -> dict[str, Any]:
    methods = {
        label: {key: value for key, value in method.items() if key not in _TIMES}
        for label, method in results["methods"].items()
    }
    return results | {"methods": methods, "run": None}


def _own_results(file: Location) -> dict[str, Any] | None:
    """The contents of a results file, if distlbp wrote it."""
    try:
        results = json.loads(file.read())
        is_own = "distlbp" in results["run"]["versions"] and "methods" in results
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        return None
    return dict(results) if is_own else None


def _is_own_file(file: Location, name: str) -> bool:
    """Whether distlbp wrote this file as its ``results.json`` or ``report.html``, by `name`."""
    if file.is_folder():
        return False
    if name == RESULTS:
        return _own_results(file) is not None
    return name == REPORT and _REPORT_TITLE in file.read()


def _is_damaged_own_file(file: Location) -> bool:
    """Whether it is what a crash or a full disk leaves of an output, beside one that is intact."""
    if file.is_folder():
        return False
    out = file.parent
    if file.name == REPORT:
        return not file.read().strip(b"\0") and _is_own_file(out / RESULTS, RESULTS)
    with suppress(ValueError):
        json.loads(file.read())
        return False
    return (out / REPORT).exists() and _is_own_file(out / REPORT, REPORT)


def _is_of_run(results: dict[str, Any] | None) -> bool:
    return results is not None and results["run"].get("command", "").startswith("distlbp run ")


def _stored_fingerprint(store: Location) -> str | None:
    plan = intact_json(store / PLAN) if is_store(store) else None
    return plan.get("fingerprint") if plan else None


def _stores_of_saved_results(out: Location) -> Iterator[str]:
    """For a folder without a record: the stores of its present and earlier results."""
    for file in [out / RESULTS, *_previous_versions(out / RESULTS)]:
        results = _own_results(file)
        if results and _is_of_run(results):
            inputs = set(_input_paths(out, results))
            stores = [store for store in _stores_of_run(out, results) if store not in inputs]
            yield from (relative_path(store, out) for store in stores)


def _stores_of_run(out: Location, results: dict[str, Any]) -> Iterator[Location]:
    """The places in the folder where the run with these results keeps its stores."""
    for label, method in results["methods"].items():
        listed = [*method.get("folders", ()), *method.get("inner_folders", ())]
        folders = [out / name for name in listed]
        for folder in folders or fold_folders(out, label, len(results["protocol"]["folds"])):
            yield from (folder / name for name in FOLD_STORES)
    words = shlex.split(results["run"]["command"])
    if "--frontalize" in words or "--mesh" in words:
        yield out / MESH
    yield from (out / path for path in results["run"].get("degraded_meshes", ()))
    if results["run"].get("faces") == f"{_out_of_command(words)}/{FACES}":
        yield out / FACES


def _input_paths(out: Location, results: dict[str, Any]) -> Iterator[Location]:
    """Every path that the run's command names. The folder may have moved since."""
    words = shlex.split(results["run"]["command"])
    old_folder = f"{_out_of_command(words)}/"
    for path in [*words, *(word.partition("=")[2] for word in words)]:
        if path.startswith(old_folder):
            yield out / path.removeprefix(old_folder)
        if os.path.isabs(path) or not Location(path).is_local:
            yield Location(path)


def _out_of_command(words: list[str]) -> str:
    return words[words.index("--out") + 1].rstrip("/")


def _previous_versions(place: Location) -> Iterator[Location]:
    """What lay at this place earlier and was moved to ``previous/``."""
    folder = place.parent / "previous"
    for name in folder.names():
        dated = _DATED_NAME.fullmatch(name)
        if dated and dated[1] == place.name:
            yield folder / name


def clean(folder: PathLike, *, dry_run: bool = False) -> list[str]:
    """Delete what earlier runs wrote in a run's folder and its ``results.json`` does not use.

    That is the stores of other methods and folds, unfinished stores, checkpoints, ``previous/``,
    and a ``faces.zarr`` that is not the source. Whatever no run wrote stays, and so does whatever
    lies behind a link.

    Parameters
    ----------
    folder : the output folder of a run
    dry_run : only list

    Returns
    -------
    The paths of what is superseded.
    """
    out = require_path(folder, "folder")
    if dry_run not in (True, False):
        raise DistlbpError(f"`dry_run` must be True or False; got {dry_run!r}.")
    results = read_results(out)  # Refuse somebody's folder before putting a claim in it.
    if dry_run:
        return [place.url for place in _find_superseded(StoreRecord(out), results)]
    with ExitStack() as claims:
        claims.enter_context(claiming(out / RESULTS))
        record = StoreRecord(out)
        places = _find_superseded(record, read_results(out))
        # A single step, such as `encode`, claims only its store.
        for store in {place.url.removesuffix(".next") for place in places}:
            if Location(store).name in (FACES, MESH, *FOLD_STORES):
                claims.enter_context(claiming(Location(store)))
        (out / REPORT).remove_unfinished()
        changes_record = bool(places and record.fingerprints)
        if changes_record:
            record.save()  # It may have been read from results that are about to be deleted.
        for place in places:
            _delete(place)
        if changes_record:
            record.record_fingerprints()
    if out.is_local:
        for place in places:
            with suppress(OSError):  # It stops at the first folder that holds something.
                os.removedirs(place.parent.url)
    return [place.url for place in places]


def mention_superseded(record: StoreRecord, results: dict[str, Any]) -> None:
    """Tell the user what `clean` would delete."""
    places = _find_superseded(record, results)
    if not places:
        return
    command = f"distlbp clean {shlex.quote(record.out.url)}"
    if set(places) <= set(_earlier_results(record.out)):
        log.info("Earlier results and reports are kept in previous/. To delete them: %s", command)
        return
    log.warning(
        "The folder still holds what earlier runs left, which may be other people's faces, "
        "features or names: %s. To delete it: %s",
        some_of(relative_path(place, record.out) for place in places),
        command,
    )


def _earlier_results(out: Location) -> list[Location]:
    """The results and reports that were moved to ``previous/``."""
    return [
        file
        for name in (RESULTS, REPORT)
        for file in _previous_versions(out / name)
        if _is_own_file(file, name)
    ]


def _find_superseded(record: StoreRecord, results: dict[str, Any]) -> list[Location]:
    out = record.out
    written = _earlier_results(out)
    if _is_of_run(results):
        written += _written_stores(record)
    elif record.fingerprints:
        return []  # The results of an evaluation do not say which of a run's stores are wanted.
    used: set[object] = set()
    for place in [*_stores_of_run(out, results), *_input_paths(out, results)]:
        for name in (place, place.resolved()):
            used.update(map(_file_identity, [name, *name.parents]))
    unused = [place for place in dict.fromkeys(written) if _file_identity(place) not in used]
    linked = [place for place in unused if _is_behind_link(place, out)]
    if linked:
        log.warning("Superseded, but behind a link and so for you to delete: %s.", some_of(linked))
    return [place for place in unused if place not in linked]


def _written_stores(record: StoreRecord) -> Iterator[Location]:
    """The recorded stores that exist, with their successors, predecessors and checkpoints."""
    for path in record.fingerprints:
        store = record.out / path
        if record.owns(store):
            successor = store.parent / f"{store.name}.next"
            versions = [store, successor, *_previous_versions(store)]
            yield from filter(_is_stage_store, versions)
        if (store.parent / CHECKPOINTS).is_folder():
            yield store.parent / CHECKPOINTS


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
        if name != "record" and {"c", ROOT_METADATA} & set((place / name).names())
    ]
    records = [place / "record" / name for name in (place / "record").names() if name != "plan"]
    for part in (place / CONTENTS, place / ROOT_METADATA, *arrays, *records, place / "record"):
        if not (_is_behind_link(part, place) or is_store(part)):
            part.remove()
    if not place.names():
        place.remove()


def _is_behind_link(place: Location, folder: Location) -> bool:
    return folder.is_local and place.resolved() != folder.resolved() / relative_path(place, folder)


def _file_identity(place: Location) -> object:
    """The same for every name of a place, also where the disk ignores letter case."""
    with suppress(OSError):
        if place.is_local:
            status = os.stat(place.url)
            return status.st_dev, status.st_ino
    return place.url
