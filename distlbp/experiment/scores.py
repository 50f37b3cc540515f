"""Evaluate scores of any kind, and write their results and report as a run does."""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import pandas as pd

from distlbp.errors import DistlbpError, check_type, some_of
from distlbp.evaluation import Calibration, Request
from distlbp.evaluation.masks import ALL, mask_texts
from distlbp.experiment.folder import claimed_folder, publish
from distlbp.locations import Location, PathLike
from distlbp.results import Figures, Outcome, ProtocolRecord, Record, Results, Run
from distlbp.runtime.progress import as_step
from distlbp.stages.evaluate import OpenedScores, ScoresLike, open_scores
from distlbp.stores.runs import CHECKPOINTS
from distlbp.stores.scratch import Scratch


def evaluate(
    scores: ScoresLike,
    masks: Mapping[str, str] | None = None,
    *,
    out: PathLike | None = None,
    by: Sequence[str] = (),
    intervals: bool = False,
    dev: ScoresLike | None = None,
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
    key: PathLike | None = None,
    dev_key: PathLike | None = None,
    score_column: str | int | None = None,
    label_column: str | int | None = None,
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
    key, dev_key : a list of trials that says which pairs of `scores`, or of `dev`, are genuine
    score_column, label_column : a table's columns of scores and of labels, by name or by number
        from 1. With `impostors`, the score column ``all`` takes every number on a line.
    distances : a table's values are distances. They are negated, and so are the thresholds.

    Returns
    -------
    One method's object of ``results.json``. ``failures_to_acquire`` and ``failures_to_enrol``
    count the probes and the models whose faces could not be used, or whose scores are ``nan``.

    Examples
    --------
    >>> import xarray as xr
    >>> subjects = {"query_subject": ("query", [1, 2]), "target_subject": ("target", [1, 2, 3])}
    >>> scores = xr.DataArray([[9, 2, 1], [3, 8, 4]], subjects, ("query", "target"))
    >>> evaluate(scores)["masks"]["all"]["identification"]["rank_1"]
    1.0
    """
    start = time.perf_counter()
    masks = mask_texts({} if masks is None else masks)
    request = Request(
        by, intervals, seed, far, threshold, llr=llr, quality=quality, gallery_sizes=gallery_sizes
    )
    files = {
        "out": out,
        "query_list": query_list,
        "target_list": target_list,
        "impostors": impostors,
        "key": key,
        "dev_impostors": dev_impostors,
        "dev_key": dev_key,
    }
    for name, file in files.items():
        check_type(name, file, str | os.PathLike | Location | None, "a path")
    if dev_impostors and dev is None:
        raise DistlbpError("`dev_impostors` goes with `dev`, which then holds genuine scores.")
    if dev_key and dev is None:
        raise DistlbpError("`dev_key` goes with `dev`, whose pairs it labels.")
    layout: dict[str, Any] = {
        "score_column": score_column,
        "label_column": label_column,
        "distances": distances,
    }
    with_metadata = bool(masks or request.by or request.quality or intervals)
    test = open_scores(
        scores, query_list, target_list, with_metadata, impostors=impostors, key=key, **layout
    )
    if not allow_overlap:
        test.check_unseen()

    folder = None if out is None else Location.of(out)
    with nullcontext() if folder is None else claimed_folder(folder), as_step("evaluate"):
        development = None
        if dev is not None:
            development = open_scores(dev, impostors=dev_impostors, key=dev_key, **layout)
            request = replace(request, calibration=_calibrate(development, test, allow_overlap))
        scratch = None if folder is None else Scratch(folder / CHECKPOINTS)
        evaluation = test.evaluate(masks, request, scratch)
        figures = evaluation.to_json()
        if folder is not None:
            options: dict[str, Any] = {
                **{name: file and Location.of(file) for name, file in files.items()},
                "mask": [f"{name}={mask}" for name, mask in masks.items()],
                "by": request.by,
                "quality": request.quality,
                "threshold": request.threshold,
                "far": request.far,
                "seed": request.seed or None,
                "dev": None if development is None else _argument(development),
                "intervals": bool(intervals),
                "allow_overlap": bool(allow_overlap),
                "llr": bool(llr),
                "gallery_sizes": bool(gallery_sizes),
                **layout,
            }
            seconds = {"evaluate": time.perf_counter() - start}
            run = Run(command=_command(test, options), seed=request.seed, seconds=seconds)
            publish(_record(test, figures, masks, run), folder)
            (folder / CHECKPOINTS).remove()
    results = Results(figures)
    results.evaluation = evaluation
    return results


def _calibrate(dev: OpenedScores, test: OpenedScores, allow_overlap: bool) -> Calibration:
    """Learn thresholds from development scores, which are of the same model and other people."""
    if dev.model and test.model and dev.model != test.model:
        raise DistlbpError("`dev` holds scores of another model, which have another scale.")
    if not allow_overlap:
        shared = sorted(_subjects(dev) & _subjects(test))
        if shared:
            raise DistlbpError(
                f"{len(shared):,} subjects are in both `dev` and the test ({some_of(shared)}), so "
                "the figures would be too good. If they are other people, or are meant to recur, "
                "pass `allow_overlap`."
            )
        dev.check_unseen()
    return Calibration.of(dev.evaluate({}, Request(suspects=False)).masks[ALL].curve)


def _subjects(scores: OpenedScores) -> set[str]:
    columns = [table["subject"] for table in scores.tables if "subject" in table]
    return {name for column in columns for name in column.astype(str).unique()}


def _argument(scores: OpenedScores) -> str:
    """What stands for the scores in a command."""
    return "SCORES" if scores.location is None else str(scores.location)


def _command(scores: OpenedScores, options: dict[str, Any]) -> str:
    """The command line that repeats an evaluation."""
    words = ["distlbp", "evaluate", _argument(scores)]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, list | tuple):
            for item in value:
                words += [flag, item]
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return shlex.join(words)


def _record(scores: OpenedScores, figures: Figures, masks: dict[str, str], run: Run) -> Record:
    """The whole of ``results.json``."""
    protocol = ProtocolRecord(name="scores", folds=[], masks=masks, notes=[])
    labelled = [table for table in scores.tables if "subject" in table]
    if labelled:
        samples = pd.concat(labelled)
        protocol["images"] = samples["path"].nunique() if "path" in samples else len(samples)
        protocol["subjects"] = samples["subject"].nunique()
    return Record(
        methods={scores.label: cast(Outcome, figures)},
        comparisons=[],
        protocol=protocol,
        skipped=[],
        failures_to_enrol=figures.get("failures_to_enrol", 0),
        audit={},
        run=run,
    )
