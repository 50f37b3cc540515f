"""The output folder of an experiment: one writer, and earlier results kept."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from typing import Any

from distlbp.errors import DistlbpError, without_passwords
from distlbp.fingerprints import digest, fingerprint
from distlbp.locations import Location
from distlbp.report import write_report
from distlbp.runtime.tasks import thread_count
from distlbp.stores.building import previous_place
from distlbp.stores.claims import claiming
from distlbp.stores.runs import FACES, REPORT, RESULTS
from distlbp.stores.store import is_store

_LIBRARIES = ("distlbp", "dask", "zarr", "xarray", "numpy", "numba", "pillow")
_EXPORTS = ("plots", "tables")
#: A fingerprint of the last run and of its outputs.
_RECORD = "tables/.finished"
#: A method's keys that differ between two runs with the same outcome.
_TIMES = ("seconds", "seconds_per_probe")


@contextmanager
def claimed_folder(out: Location) -> Iterator[None]:
    """Be the folder's only writer. Refuses one whose results somebody else wrote."""
    if is_store(out) or (out.exists() and not out.is_folder()):
        raise DistlbpError(f"{out} is a file or a store. Give `out` a folder.")
    present = [name for name in (RESULTS, REPORT) if (out / name).exists()]
    if present and _earlier_results(out) is None and not is_store(out / FACES):
        raise DistlbpError(
            f"{out / present[0]} was not written by distlbp, so it is left alone. "
            "Choose another `out`."
        )
    with claiming(out / RESULTS):
        for name in (REPORT, *_EXPORTS):
            (out / name).remove_unfinished()
        yield


def publish(results: Any, out: Location, show_faces: bool = False, stamp: str = "") -> Any:
    """Write ``results.json`` and the report, and return what was saved.

    Earlier results that differ move to ``previous/``. `stamp` is for `published`.
    """
    earlier = _earlier_results(out)
    results["run"] |= {"threads": thread_count(), "versions": _versions()}
    if left := sorted(
        n for n in run_labels(earlier) - set(results["methods"]) if (out / n).exists()
    ):
        results["run"]["earlier_labels"] = left
    text = without_passwords(json.dumps(results, allow_nan=False, ensure_ascii=False))
    saved = json.loads(text)
    if earlier is None or _outcome(earlier) != _outcome(saved):
        for name in (REPORT, RESULTS):
            if (out / name).exists():
                (out / name).move(previous_place(out / name))
    # The bytes of a folder's name that are not UTF-8 become JSON escapes.
    (out / RESULTS).write(text.encode(errors="backslashreplace"))
    write_report(out, show_faces=show_faces)
    if stamp and (out / _RECORD).parent.is_folder():
        (out / _RECORD).write(_outputs(out, stamp).encode())
    return saved


def published(out: Location, stamp: str) -> dict[str, Any] | None:
    """The results, if they were published with this stamp and every output is still as it was."""
    with suppress(OSError):
        if (out / _RECORD).read() == _outputs(out, stamp).encode():
            return _earlier_results(out)
    return None


def run_labels(results: Any) -> set[str]:
    """The contenders' folders that this run, or one before it, has written to."""
    if not results:
        return set()
    own = {label for label, method in results["methods"].items() if "seconds" in method}
    return own | set(results["run"].get("earlier_labels", ()))


def _outputs(out: Location, stamp: str) -> str:
    files = [out / RESULTS, out / REPORT]
    files += [out / kind / name for kind in _EXPORTS for name in sorted((out / kind).names())]
    kept = [file for file in files if file.name[0] != "." and not file.is_folder()]
    return fingerprint(stamp, _versions(), [[file.name, digest(file.read())] for file in kept])


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def _earlier_results(out: Location) -> dict[str, Any] | None:
    try:
        results = json.loads((out / RESULTS).read())
        is_ours = "distlbp" in results["run"]["versions"] and "methods" in results
        return dict(results) if is_ours else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _outcome(results: dict[str, Any]) -> dict[str, Any]:
    """The results without what changes from one repeat to the next."""
    methods = {
        name: {key: value for key, value in method.items() if key not in _TIMES}
        for name, method in results["methods"].items()
    }
    return results | {"methods": methods, "run": None}
