"""Run: every stage for every contender, from one source into one folder."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

from threadpoolctl import threadpool_limits

from distlbp.evaluation import Evaluation, compare
from distlbp.evaluation.checkpoints import REVISION, file_digest
from distlbp.evaluation.masks import names_a_file
from distlbp.experiment.averages import mean_of_seeds
from distlbp.experiment.cleaning import mention_superseded
from distlbp.experiment.contenders import Contender, Fusion
from distlbp.experiment.folder import claimed_folder, publish, published
from distlbp.experiment.folds import Job, over_folds
from distlbp.experiment.fusing import FusionJob
from distlbp.experiment.inputs import Inputs, read_inputs
from distlbp.experiment.preparation import Prepared, prepare, rehearse
from distlbp.experiment.settings import Experiment, path_of
from distlbp.fingerprints import fingerprint
from distlbp.formats.bee import BeeMatrix
from distlbp.locations import Location, PathLike
from distlbp.parts import validated
from distlbp.results import Results
from distlbp.runtime.progress import side_by_side
from distlbp.runtime.tasks import thread_count
from distlbp.stages.ingest import Source
from distlbp.stages.match import SCORE_BYTES, check_disk
from distlbp.stages.pooling import Pooling
from distlbp.stores.runs import CHECKPOINTS, SCORES, fold_folders
from distlbp.stores.samples import Stored
from distlbp.stores.store import is_store

#: A job keeps about one worker thread busy for each so many faces; the other threads take more.
_FACES_FOR_A_THREAD, _MOST_JOBS_AT_ONCE = 1024, 8
#: Of more contenders than this, each is compared with the first alone.
_MOST_COMPARED = 12


def run(
    source: Source,
    out: PathLike,
    *,
    methods: Sequence[str] | None = None,
    models: Mapping[str, Stored] | None = None,
    embeddings: Mapping[str, PathLike] | None = None,
    fuse: Mapping[str, str | Sequence[str]] | None = None,
    settings: Mapping[str, Any] | None = None,
    sweeps: Mapping[str, Sequence[Any]] | None = None,
    seed: int | Sequence[int] = 0,
    plugins: Sequence[str | os.PathLike[str]] = (),
    masks: Mapping[str, str] | None = None,
    by: Sequence[str] = (),
    far: float | str | None = None,
    threshold: float | None = None,
    calibrate: bool = False,
    quality: Sequence[str] = (),
    gallery_sizes: bool = False,
    exclude: Sequence[str | os.PathLike[str]] = (),
    protocol: str | None = None,
    pairs: PathLike | None = None,
    pooling: Pooling | None = None,
    folds: int = 10,
    pattern: str | None = None,
    detect: bool = False,
    detector: PathLike | None = None,
    frontalize: bool = False,
    mesh: PathLike | None = None,
    where: str | None = None,
    min_images: int = 1,
    template_size: int = 1,
    noise: float = 0.0,
    skip_unreadable: bool = False,
    allow_overlap: bool = False,
    assume_aligned: bool = False,
    store_scores: bool = True,
    intervals: bool = True,
    show_faces: bool = False,
) -> Results:
    """Ingest, audit, train, encode, match and evaluate; then write the results and the report.

    The same call again resumes, and recomputes only what its changes affect.

    Parameters
    ----------
    source : anything that `ingest` takes, a faces or features store, or a data set's root folder
    out : the folder for ``results.json``, ``report.html`` and the stores
    methods : each ``METHOD`` or ``LABEL=METHOD``; without these and `models`, the two defaults,
        if there are images
    models : by label, a model that was trained elsewhere
    embeddings : by label, another model's rows, one for each image of the source
    fuse : by label, the contenders whose scores it sums, as ``"A+B"`` or a list
    settings : parameters by ``"LABEL.KEY"``; a bare ``"KEY"`` is for every method
    sweeps : likewise, lists of values, of which every combination is run
    seed : fixes the split, folds, noise, training and intervals. Several give means.
    plugins : files or modules that register parts
    masks, by : by name, a rule or a BEE mask file; columns for whose groups errors are counted
    far, threshold, quality, gallery_sizes : as for `evaluate`
    calibrate : without faces of the split ``dev``, hold out a fifth of the training subjects
    exclude : images to leave out: their paths, a .txt file of those, or findings of the audit
    protocol, pairs, folds : by default ``split``; a list of pairs; the folds of ``kfold``
    pooling : as for `match`; by default ``scores``, and for IJB ``features``
    pattern, detect, detector, noise, skip_unreadable : as for `ingest`
    frontalize, mesh : as for `train`
    where, min_images : use only the faces that a rule selects, or subjects with so many
    template_size : under ``split``, test on templates of so many images of a subject
    allow_overlap : let subjects be in both training and test
    assume_aligned : accept `models` whose faces were aligned otherwise
    store_scores : if false, evaluate straight from the features
    intervals : give confidence intervals, and compare the contenders
    show_faces : put pictures of the worst errors into the report

    Returns
    -------
    The contents of ``results.json``.
    """
    options = {name: value for name, value in locals().items() if name in Experiment.model_fields}
    return run_plan(Plan.of(source, validated(Experiment, options)), Location.of(out))


@dataclass(frozen=True)
class Plan:
    """A run, free of every slip that shows without images or workers."""

    source: Location | None
    inputs: Inputs
    rehearsed: list[Prepared]
    seconds: float

    @classmethod
    def of(cls, source: Source, experiment: Experiment) -> "Plan":
        start, inputs = time.perf_counter(), read_inputs(source, experiment)
        return cls(path_of(source), inputs, rehearse(inputs), time.perf_counter() - start)

    @property
    def is_light(self) -> bool:
        """Listed pairs of features that exist take less time than worker processes do to start."""
        return self.inputs.images is None and self.inputs.lists is not None


def run_plan(plan: Plan, out: Location) -> Results:
    inputs, start = plan.inputs, time.perf_counter() - plan.seconds
    experiment, contenders = inputs.experiment, inputs.contenders
    with claimed_folder(out):
        trials = prepare(inputs, plan.rehearsed, out)
        seconds = {"ingest": round(time.perf_counter() - start, 2)}
        work: dict[Contender, dict[int, list[Job]]] = {}
        for contender in contenders:
            work[contender] = _jobs(contender, trials, out, work)
        jobs = list(
            dict.fromkeys(job for seeds in work.values() for own in seeds.values() for job in own)
        )
        _check_room(jobs, out)
        command = experiment.command(plan.source or trials[0].faces.location, out)
        _score_all(jobs)
        stamp = _fingerprint(command, trials, jobs)
        if saved := published(out, stamp):
            return _finished(saved, jobs, out)
        side_by_side([job.evaluate for job in jobs], _jobs_at_once(jobs))
        outcomes = {each.label: _outcome(each, work[each], out) for each in contenders}
        seconds["total"] = round(time.perf_counter() - start, 2)
        first = trials[0]
        results = {
            "methods": {label: figures for label, (figures, _) in outcomes.items()},
            "comparisons": _comparisons({label: found for label, (_, found) in outcomes.items()}),
            "protocol": first.description(),
            "skipped": first.skipped,
            "failures_to_enrol": len(first.skipped),
            "audit": first.findings,
            "run": {
                "command": command,
                **({} if inputs.images is None else {"faces": str(first.faces.location)}),
                "seed": first.seed,
                "seeds": [trial.seed for trial in trials],
                "seconds": seconds,
            },
        }
        return _finished(publish(results, out, experiment.show_faces, stamp), jobs, out)


def _fingerprint(command: str, trials: list[Prepared], jobs: list[Job]) -> str:
    """Of all that the results follow from."""
    files = filter(names_a_file, trials[0].masks.values())
    return fingerprint(
        [REVISION, command, str(trials[0].faces.location), trials[0].faces.table],
        [file_digest(BeeMatrix.open(file)) for file in files],
        [
            [t.description(), t.protocol.fingerprint, t.skipped, t.findings, t.failures]
            for t in trials
        ],
        [[job.model, job.fingerprints, job.contender.facts, job.fold.searches] for job in jobs],
    )


def _finished(saved: dict[str, Any], jobs: list[Job], out: Location) -> Results:
    for job in jobs:
        (job.folder / CHECKPOINTS).remove()
    mention_superseded(out, saved)
    return Results(saved)


def _jobs(
    contender: Contender,
    trials: list[Prepared],
    out: Location,
    earlier: dict[Contender, dict[int, list[Job]]],
) -> dict[int, list[Job]]:
    """For each seed, a job for each fold. Seeds that would change nothing share their jobs."""
    made: dict[object, list[Job]] = {}
    by_seed = {}
    for trial in trials:
        folds, seed = trial.protocol.folds, f"seed-{trial.seed}" * (len(trials) > 1)
        folders = fold_folders(out, f"{contender.label}/{seed}".rstrip("/"), len(folds))
        own: list[Job] = []
        for number, (fold, folder) in enumerate(zip(folds, folders, strict=True), 1):
            is_named = contender.label == contender.facts["method"] or not contender.needs_images
            label = "" if is_named else contender.label
            titles = label, seed.replace("-", " "), f"fold {number}/{len(folds)}" * (len(folds) > 1)
            given = contender, trial, fold, folder, ", ".join(filter(None, titles))
            if isinstance(contender, Fusion):
                members = [earlier[each][trial.seed][number - 1] for each in contender.members]
                own.append(FusionJob(*given, members=members))
            else:
                own.append(Job(*given))
        key = trial.seed if contender.learns else trial.protocol.fingerprint
        by_seed[trial.seed] = made.setdefault(key, own)
    return by_seed


def _check_room(jobs: list[Job], out: Location) -> None:
    """Refuse now, not after training. `match` checks again, counting what it has written."""
    cells = [
        len(query) * len(target)
        for job in jobs
        if job.prepared.experiment.store_scores and job.fold.pairs is None
        if not is_store(job.folder / SCORES)
        for query, target in [job.prepared.tables(job.fold)]
    ]
    check_disk(out, sum(cells) * SCORE_BYTES)


def _score_all(jobs: list[Job]) -> None:
    """Jobs that learn alike follow each other and learn once. The others may run side by side."""
    chains: dict[object, list[Job]] = defaultdict(list)
    contenders = list(dict.fromkeys(job.contender for job in jobs))
    leaders = {each: next(filter(each.learns_like, contenders)) for each in contenders}
    fusions = [job for job in jobs if isinstance(job, FusionJob)]
    for job in (job for job in jobs if not isinstance(job, FusionJob)):
        chains[leaders[job.contender], id(job.fold)].append(job)

    def run_chain(chain: list[Job]) -> None:
        model = None
        for job in chain:
            model = job.score(like=model)

    # Training sets this limit too, and one thread would lift it while another relies on it.
    with threadpool_limits(1, "blas"):
        side_by_side([partial(run_chain, chain) for chain in chains.values()], _jobs_at_once(jobs))
        for job in fusions:  # One at a time, as two may share a member's stores.
            job.score(None)


def _jobs_at_once(jobs: list[Job]) -> int:
    threads = thread_count()
    busy = threads * _FACES_FOR_A_THREAD // len(jobs[0].prepared.faces)
    return min(busy, threads, _MOST_JOBS_AT_ONCE)


def _outcome(
    contender: Contender, by_seed: dict[int, list[Job]], out: Location
) -> tuple[dict[str, Any], Evaluation | None]:
    outcomes = {seed: over_folds(jobs) for seed, jobs in by_seed.items()}
    figures, evaluation = next(iter(outcomes.values()))
    if len(outcomes) > 1:
        seeds: list[Any] = [own | {"seed": seed} for seed, (own, _) in outcomes.items()]
        figures, evaluation = {**mean_of_seeds(seeds), "seeds": seeds}, None
    jobs = list(dict.fromkeys(job for own in by_seed.values() for job in own))
    models = dict(job.model for job in jobs if job.model)
    stages = dict.fromkeys(stage for job in jobs for stage in job.seconds)
    facts = {
        "models": list(models.values()),
        "model_paths": [path.removeprefix(f"{out}/") for path in models],
        "folders": [job.folder.url.removeprefix(f"{out}/") for job in jobs],
        "seconds": {stage: round(sum(job.seconds[stage] for job in jobs), 2) for stage in stages},
    }
    if inner := [each.url.removeprefix(f"{out}/") for job in jobs for each in job.folders]:
        facts["inner_folders"] = inner
    return figures | contender.facts | jobs[0].facts | facts, evaluation


def _comparisons(evaluations: dict[str, Evaluation | None]) -> list[dict[str, Any]]:
    resampled = {label: each for label, each in evaluations.items() if each and each.resampling}
    pairs = list(combinations(resampled, 2))
    return [
        {"methods": [a, b], **compare(resampled[a], resampled[b])}
        for a, b in (pairs if len(resampled) <= _MOST_COMPARED else pairs[: len(resampled) - 1])
    ]
