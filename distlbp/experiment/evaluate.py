"""Evaluate scores of any kind, and write their results and report as a run does."""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import pandas as pd
import xarray as xr

from distlbp.errors import DistlbpError, some_of
from distlbp.evaluation import (
    ArrayTiles,
    Calibration,
    Evaluation,
    Request,
    ScoreMatrix,
    evaluate_matrix,
)
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.tiles import Tiles
from distlbp.experiment.folder import claimed_folder, publish
from distlbp.fingerprints import fingerprint
from distlbp.formats.score_files import BareScores, ScoreList
from distlbp.locations import Location, PathLike
from distlbp.results import Results
from distlbp.stages.evaluate import (
    PairScores,
    check_unseen,
    evaluate_bare,
    evaluate_file,
    evaluate_listed,
    open_scores,
    without_failures,
)
from distlbp.stages.tiles import StoredTiles
from distlbp.stores.runs import CHECKPOINTS, FACES
from distlbp.stores.samples import Stored
from distlbp.stores.scratch import Scratch
from distlbp.stores.store import Store, is_store

Opened = ScoreMatrix | ScoreList | BareScores | PairScores


def evaluate(
    scores: "Stored | xr.DataArray",
    masks: Mapping[str, str] | None = None,
    *,
    out: PathLike | None = None,
    by: Sequence[str] = (),
    intervals: bool = False,
    dev: "Stored | xr.DataArray | None" = None,
    dev_impostors: PathLike | None = None,
    threshold: float | None = None,
    far: float | str | None = None,
    llr: bool = False,
    quality: Sequence[str] = (),
    gallery_sizes: bool = False,
    allow_overlap: bool = False,
    query_list: PathLike | None = None,
    target_list: PathLike | None = None,
    impostors: PathLike | None = None,
    score_column: str | None = None,
    distances: bool = False,
    seed: int = 0,
) -> Results:
    """Count errors under each mask, without ever holding the matrix.

    Parameters
    ----------
    scores : a scores store, a BEE matrix, a table of scores, or any array or dataset with the
        coordinates `query_subject` and `target_subject`, lazy or not
    masks : by name, a rule or the path of a BEE mask file. The mask ``all`` is added.
    out : a folder for ``results.json`` and the report. An interrupted call resumes from it.
    by : metadata columns for whose groups errors are counted. ``"a,b"`` adds their intersection.
    intervals, seed : add confidence intervals, from resampling subjects
    dev, dev_impostors : scores of other people, of the same kind, that set thresholds and the
        calibration; and their impostor scores, if those are a file of their own
    threshold : also count the errors at this score. With `distances`, give it negated.
    far : the operating point that groups, discards and worst errors share: a FAR, or ``"eer"``
    llr : the scores are natural log likelihood ratios, so give their Cllr
    quality : numeric columns for error against discard; with a leading minus, lower is better
    gallery_sizes : give FNIR against the size of the gallery
    allow_overlap : accept subjects and images that the model was trained on, or that are in `dev`
    query_list, target_list : a BEE matrix's signature sets, which give it subjects
    impostors : a file of impostor scores; `scores` is then a file of genuine ones
    score_column : the name of a table's column of scores, or its number from 1
    distances : a table's values are distances. They are negated, and so are the thresholds.

    Returns
    -------
    One method's object of ``results.json``. That of a score file also has ``failures_to_acquire``
    and ``failures_to_enrol``: the probes and the models that have only ``nan`` for scores.

    Examples
    --------
    >>> subjects = {"query_subject": ("query", [1, 2]), "target_subject": ("target", [1, 2, 3])}
    >>> scores = xr.DataArray([[9, 2, 1], [3, 8, 4]], subjects, ("query", "target"))
    >>> evaluate(scores)["masks"]["all"]["identification"]["rank_1"]
    1.0
    """
    start, masks = time.perf_counter(), {n: os.fspath(mask) for n, mask in (masks or {}).items()}
    folder = None if out is None else Location.of(out)
    if folder is not None and is_store(folder / FACES):
        raise DistlbpError(f"{folder} holds the results of a run. Choose another `out`.")
    request = Request(
        by, intervals, seed, far, threshold, llr=llr, quality=quality, gallery_sizes=gallery_sizes
    )
    if dev_impostors and dev is None:
        raise DistlbpError("`dev_impostors` goes with `dev`, which then holds genuine scores.")
    layout = {"impostors": impostors, "score_column": score_column, "distances": distances}
    opened = open_scores(scores, query_list, target_list, **layout)
    if not allow_overlap and not isinstance(opened, ScoreList | BareScores):
        check_unseen(opened, scores)
    with nullcontext() if folder is None else claimed_folder(folder):
        if dev is not None:
            held = open_scores(dev, None, None, **layout | {"impostors": dev_impostors})
            if len({_model_of(dev), _model_of(scores)} - {None}) > 1:
                raise DistlbpError("`dev` holds scores of another model, which have another scale.")
            if not allow_overlap:
                _check_apart(held, opened)
                if not isinstance(held, ScoreList | BareScores):
                    check_unseen(held, dev)
            curve = _evaluated(held, {}, Request(suspects=False)).masks["all"].curve
            request = replace(request, calibration=Calibration.of(curve))
        figures = _evaluated(opened, masks, request, folder).to_json()
        if folder is None:
            return Results(figures)

        label, source = _names(scores, opened)
        flags = [("--mask", f"{name}={mask}") for name, mask in masks.items()]
        flags += [("--by", column) for column in request.by]
        flags += [("--quality", column) for column in request.quality]
        flags += [("--threshold", repr(request.threshold))] * (threshold is not None)
        given = {"--query-list": query_list, "--target-list": target_list, "--seed": seed}
        given |= {
            "--impostors": impostors and Location.of(impostors),
            "--score-column": score_column,
            "--dev": None if dev is None else _names(dev, None)[1],
            "--dev-impostors": dev_impostors and Location.of(dev_impostors),
            "--far": str(request.far or ""),
        }
        flags += [(flag, str(value)) for flag, value in given.items() if value]
        words = ["distlbp", "evaluate", source, "--out", str(folder), *chain(*flags)]
        words += ["--intervals"] * intervals + ["--allow-overlap"] * allow_overlap
        words += ["--distances"] * distances + ["--llr"] * llr + ["--gallery-sizes"] * gallery_sizes
        tables = [] if isinstance(opened, BareScores) else [opened.query, opened.target]
        seconds = {"evaluate": time.perf_counter() - start}
        results: dict[str, Any] = {
            "methods": {label: figures},
            "comparisons": [],
            "protocol": _protocol(tables, masks),
            "skipped": [],
            "failures_to_enrol": figures.get("failures_to_enrol", 0),
            "audit": {},
            "run": {"command": shlex.join(words), "seed": int(seed), "seconds": seconds},
        }
        publish(results, folder)
        (folder / CHECKPOINTS).remove()
    return Results(figures)


def _evaluated(
    opened: Opened, masks: Mapping[str, str], request: Request, folder: Location | None = None
) -> Evaluation:
    if isinstance(opened, ScoreList):
        scored, counts, rates = without_failures(opened)
        found = evaluate_file(scored, masks, replace(request, failures=rates))
        return replace(found, details=found.details | counts)
    if isinstance(opened, BareScores):
        return evaluate_bare(opened, masks, request)
    if isinstance(opened, PairScores):
        return evaluate_listed(opened, masks, request)
    kept = None if folder is None else Checkpoints(Scratch(folder / CHECKPOINTS), _content(opened))
    return evaluate_matrix(opened, masks, request, checkpoints=kept)


def _check_apart(dev: Opened, test: Opened) -> None:
    """Refuse development scores that are of people in the test."""
    names = []
    for opened in (dev, test):
        tables = () if isinstance(opened, BareScores) else (opened.query, opened.target)
        known = (t["subject"].astype(str) for t in tables if t is not None and "subject" in t)
        names.append(set().union(*(each.unique() for each in known)))
    if shared := sorted(names[0] & names[1]):
        raise DistlbpError(
            f"{len(shared):,} subjects are in both `dev` and the test ({some_of(shared)}), so the "
            "figures would be too good. If they are other people, or are meant to recur, pass "
            "`allow_overlap`."
        )


def _model_of(scores: "Stored | xr.DataArray") -> str | None:
    if isinstance(scores, xr.Dataset | xr.DataArray | Store):
        return scores.attrs.get("model")
    return Store.open(scores).attrs.get("model") if is_store(Location.of(scores)) else None


def _content(matrix: ScoreMatrix) -> str:
    """A fingerprint of the scores. Dask's names do not follow files, so a lazy array is read."""
    tiles = matrix.tiles
    if isinstance(tiles, Tiles):
        digests = tiles.reduce(
            "evaluate fingerprint",
            lambda tile: [fingerprint(str(tile[:2]), tile[2])],
            lambda parts: sorted(chain(*parts)),
        )
        return fingerprint(digests)
    if isinstance(tiles, ArrayTiles):
        return fingerprint(list(tiles.scores))  # By rows, which copies no more than one.
    assert isinstance(tiles, StoredTiles)
    return Store.open(tiles.scores.location.parent).fingerprint


def _names(scores: "Stored | xr.DataArray", opened: Any) -> tuple[str, str]:
    """The scores' label, and what stands for them in a command."""
    scores = scores.location if isinstance(scores, Store) else scores
    if isinstance(opened, ScoreMatrix) and isinstance(opened.tiles, StoredTiles):
        store = Store.open(opened.tiles.scores.location.parent)
        return store.attrs["method"], str(store.location)
    if not isinstance(scores, xr.Dataset | xr.DataArray):
        return Location.of(scores).name, str(Location.of(scores))
    name = scores.name if isinstance(scores, xr.DataArray) and scores.name != "score" else None
    return str(name or scores.attrs.get("method", "scores")), "SCORES"


def _protocol(tables: list[pd.DataFrame | None], masks: Mapping[str, str]) -> dict[str, Any]:
    protocol = {"name": "scores", "folds": [], "masks": masks, "notes": []}
    if not (known := [table for table in tables if table is not None and "subject" in table]):
        return protocol
    samples = pd.concat(known)
    images = samples["path"].nunique() if "path" in samples else len(samples)
    return protocol | {"images": images, "subjects": samples["subject"].nunique()}
