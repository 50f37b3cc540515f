"""Run: every stage for every method, from one source into one folder."""

import json
import platform
import time
from importlib.metadata import version
from itertools import combinations
from typing import Any

from distlbp.errors import DistlbpError
from distlbp.evaluation import compare
from distlbp.evaluation.summary import Results
from distlbp.experiment.cleaning import mention_superseded
from distlbp.experiment.folds import MethodRun
from distlbp.experiment.preparation import Prepared, prepare
from distlbp.experiment.settings import Experiment
from distlbp.locations import Location, PathLike
from distlbp.report import write_report
from distlbp.runtime.tasks import thread_count
from distlbp.stages.match import SCORE_BYTES, check_disk
from distlbp.stores.building import previous_place
from distlbp.stores.claims import claiming
from distlbp.stores.runs import CHECKPOINTS, FACES, REPORT, RESULTS, SCORES, fold_folders
from distlbp.stores.store import is_store

_LIBRARIES = ("distlbp", "dask", "zarr", "xarray", "numpy", "numba", "pillow")
#: A method's keys that differ between two runs with the same outcome.
_TIMES = ("seconds", "seconds_per_probe")


def run(source: PathLike, out: PathLike, **options: Any) -> dict[str, Any]:
    """Ingest, audit, train, encode, match and evaluate; then write the results and the report.

    The same call again resumes, and recomputes only what its changes affect.

    Parameters
    ----------
    source : a folder of faces, a CSV manifest, a faces store, or a data set's root folder
    out : the folder for ``results.json``, ``report.html`` and the stores
    **options : the fields of `Experiment`, such as ``methods=["lbp-chi2"]``

    Returns
    -------
    The contents of ``results.json``.
    """
    experiment, source, out = Experiment(**options), Location.of(source), Location.of(out)
    _check_out(out)
    with claiming(out / RESULTS):
        for name in (REPORT, "plots", "tables"):
            (out / name).remove_unfinished()
        start = time.perf_counter()
        prepared = prepare(source, out, experiment)
        seconds = {"ingest": round(time.perf_counter() - start, 2)}
        _check_room(prepared, experiment, out)
        outcomes = {
            method.name: MethodRun(method, prepared, experiment, out).results()
            for method in experiment.contenders()
        }
        seconds["total"] = round(time.perf_counter() - start, 2)
        resampled = {name: e for name, (_, e) in outcomes.items() if e and e.resampling}
        results = {
            "methods": {name: described for name, (described, _) in outcomes.items()},
            "comparisons": [
                {"methods": [a, b], **compare(resampled[a], resampled[b])}
                for a, b in combinations(resampled, 2)
            ],
            "protocol": _describe_protocol(prepared),
            "skipped": prepared.skipped,
            "failures_to_enrol": len(prepared.skipped),
            "audit": prepared.findings,
            "run": {
                "command": experiment.command(source, out),
                "faces": str(prepared.faces.location),
                "seed": experiment.seed,
                "threads": thread_count(),
                "seconds": seconds,
                "versions": {"python": platform.python_version()}
                | {name: version(name) for name in _LIBRARIES},
            },
        }
        saved = _save(results, out)
        write_report(out, show_faces=experiment.show_faces)
        for method in outcomes:
            for folder in fold_folders(out, method, len(prepared.protocol.folds)):
                (folder / CHECKPOINTS).remove()
        mention_superseded(out, saved)
    return Results(saved)


def _check_out(out: Location) -> None:
    if is_store(out) or (out.exists() and not out.is_folder()):
        raise DistlbpError(f"{out} is a file or a store. Give --out a folder.")
    present = [name for name in (RESULTS, REPORT) if (out / name).exists()]
    if present and _earlier_results(out) is None and not is_store(out / FACES):
        raise DistlbpError(
            f"{out / present[0]} was not written by distlbp, so it is left alone. "
            "Choose another --out."
        )


def _earlier_results(out: Location) -> dict[str, Any] | None:
    try:
        results = json.loads((out / RESULTS).read())
        is_ours = "distlbp" in results["run"]["versions"] and "methods" in results
        return dict(results) if is_ours else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _check_room(prepared: Prepared, experiment: Experiment, out: Location) -> None:
    """Refuse now, not after training. `match` checks again, counting what it has written."""
    folds, needed = prepared.protocol.folds, 0
    if not experiment.store_scores or prepared.protocol.name == "pairs":
        return
    for number, fold in enumerate(folds):
        query, target = prepared.tables(fold)
        for method in experiment.contenders():
            if not is_store(fold_folders(out, method.name, len(folds))[number] / SCORES):
                needed += len(query) * len(target) * SCORE_BYTES
    check_disk(out, needed)


def _describe_protocol(prepared: Prepared) -> dict[str, Any]:
    protocol, subjects = prepared.protocol, prepared.faces.table["subject"]
    folds = [
        {
            role: {"images": len(rows), "subjects": subjects.iloc[rows].nunique()}
            for role, rows in (
                ("train", fold.train),
                ("query", fold.query),
                ("target", fold.target),
            )
        }
        for fold in protocol.folds
    ]
    notes = list(protocol.notes)
    if set(prepared.faces.table.get("synthetic", ())) == {"yes"}:
        notes.insert(0, "These faces are synthetic: the figures say nothing about real people.")
    return {
        "name": protocol.name,
        "images": len(subjects),
        "subjects": subjects.nunique(),
        "folds": folds,
        "masks": {name: str(mask) for name, mask in prepared.masks.items()},
        "notes": notes,
    }


def _save(results: dict[str, Any], out: Location) -> dict[str, Any]:
    """Write ``results.json``. Earlier results that differ move to ``previous/``."""
    text = json.dumps(results, allow_nan=False, ensure_ascii=False)
    saved: dict[str, Any] = json.loads(text)
    earlier = _earlier_results(out)
    if earlier is None or _outcome(earlier) != _outcome(saved):
        for name in (REPORT, RESULTS):
            if (out / name).exists():
                (out / name).move(previous_place(out / name))
    # The bytes of a folder's name that are not UTF-8 become JSON escapes.
    (out / RESULTS).write(text.encode(errors="backslashreplace"))
    return saved


def _outcome(results: dict[str, Any]) -> dict[str, Any]:
    """The results without what changes from one repeat to the next."""
    methods = {
        name: {key: value for key, value in method.items() if key not in _TIMES}
        for name, method in results["methods"].items()
    }
    return results | {"methods": methods, "run": None}
