"""`run`: every stage for every contender, from one source into one folder."""

import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from threadpoolctl import threadpool_limits

from distlbp.evaluation import names_a_file
from distlbp.evaluation.passes import REVISION, file_digest
from distlbp.experiment.contenders import Contender, FusionContender
from distlbp.experiment.figures import (
    compare_contenders,
    headline_differences,
    summarise_degraded,
    summarise_jobs,
    summarise_seeds,
)
from distlbp.experiment.folder import (
    StoreRecord,
    claimed_folder,
    mention_superseded,
    publish,
    relative_path,
    unchanged_results,
)
from distlbp.experiment.jobs import FusionJob, Job
from distlbp.experiment.preparation import (
    Inputs,
    Trial,
    prepare_trials,
    read_inputs,
    validate_before_ingest,
)
from distlbp.experiment.settings import RunOptions, path_of, require_path, with_run_options
from distlbp.experiment.status import recording
from distlbp.experiment.time_left import TimeLeft
from distlbp.fingerprints import fingerprint
from distlbp.formats.bee import BeeMatrix
from distlbp.locations import Location, PathLike
from distlbp.results import Results
from distlbp.runtime.progress import run_concurrently
from distlbp.runtime.tasks import thread_count
from distlbp.stages.ingest import Source
from distlbp.stages.match import SCORE_BYTES
from distlbp.stores.read import is_store
from distlbp.stores.runs import CHECKPOINTS, SCORES, degraded_mesh, fold_folders
from distlbp.stores.samples import stored_at
from distlbp.stores.write import check_disk

#: A job keeps about one worker thread busy for each so many faces. Spare threads take more jobs.
_FACES_PER_THREAD = 1024
_MOST_JOBS_AT_ONCE = 8

#: For each seed, a contender's job for each fold.
JobsBySeed: TypeAlias = dict[int, list[Job]]


@with_run_options
def run(source: Source, out: PathLike, **options: Any) -> Results:
    """Ingest, audit, train, encode, match and evaluate; then write the results and the report.

    The same call again resumes, and recomputes only what its changes affect. An option that the
    command line can repeat takes one value or a list.

    Parameters
    ----------
    source : anything that `ingest` takes, faces, features, or a data set's root folder
    out : the folder for ``results.json``, ``report.html`` and the stores
    {options}

    Returns
    -------
    The contents of ``results.json``.
    """
    folder = require_path(out, "out")
    return execute_plan(plan_run(source, RunOptions.of(options)), folder)


@dataclass(frozen=True)
class RunPlan:
    """A run whose options and lists have been validated. Nothing has been written for it.

    Attributes
    ----------
    source : None if the source is not a path
    trials : those that `validate_before_ingest` could build
    seconds : the time that planning took
    """

    source: Location | None
    inputs: Inputs
    trials: list[Trial]
    seconds: float

    @property
    def is_light(self) -> bool:
        """Listed pairs of features that exist take less time than worker processes do to start."""
        return self.inputs.images is None and self.inputs.lists is not None


def plan_run(source: Source, options: RunOptions) -> RunPlan:
    """Find every mistake that shows without reading an image or starting a worker."""
    start = time.perf_counter()
    inputs = read_inputs(source, options)
    trials = validate_before_ingest(inputs)
    return RunPlan(path_of(source), inputs, trials, time.perf_counter() - start)


def execute_plan(plan: RunPlan, out: Location) -> Results:
    """Do the work of a run. All jobs are scored before any is evaluated."""
    start = time.perf_counter() - plan.seconds
    options = plan.inputs.options
    with claimed_folder(out, for_run=True), recording(out) as attempt:
        record = StoreRecord(out)
        time_left = TimeLeft(plan.inputs, attempt.planned_seconds())
        time_left.jobs = all_jobs(make_jobs(plan.inputs.contenders, plan.trials, out))
        attempt.time_left = time_left
        trials = prepare_trials(plan.inputs, plan.trials, record)
        seconds = {"ingest": round(time.perf_counter() - start, 2)}
        work = make_jobs(plan.inputs.contenders, trials, out)
        jobs = all_jobs(work)
        _check_disk_space(jobs, out)
        record.reserve([store for job in jobs for store in job.stores()])
        time_left.jobs = jobs
        time_left.is_ingested = True
        _score_all(jobs)
        record.record_fingerprints()

        first = trials[0]
        command = options.command(plan.source or stored_at(first.faces), out)
        inputs = _fingerprint_inputs(command, trials, jobs)
        saved = unchanged_results(out, inputs)
        if saved is None:
            run_concurrently([job.evaluate for job in jobs], jobs_at_once(jobs, thread_count()))
            results = _collect_results(work, first, plan.inputs.baseline, out)
            seconds["total"] = round(time.perf_counter() - start, 2)
            results["run"] = {
                "command": command,
                "seed": first.seed,
                "seeds": [trial.seed for trial in trials],
                "seconds": seconds,
                "cost": attempt.cost(),
            }
            if plan.inputs.images is not None:
                results["run"]["faces"] = str(stored_at(first.faces))
            meshed = [name for name, probes in first.degraded.items() if "mesh" in probes.faces]
            if meshed:
                results["run"]["degraded_meshes"] = [
                    relative_path(degraded_mesh(out, name), out) for name in meshed
                ]
            saved = publish(results, out, options.show_faces, inputs)
        for job in jobs:
            for folder in (job.folder, *job.degraded_folders()):
                (folder / CHECKPOINTS).remove()
        mention_superseded(record, saved)
    return Results(saved)


def make_jobs(
    contenders: list[Contender], trials: list[Trial], out: Location
) -> dict[Contender, JobsBySeed]:
    """A contender that learns nothing shares its jobs among the seeds that test the same faces."""
    work: dict[Contender, JobsBySeed] = {}
    for contender in contenders:
        distinct: dict[object, list[Job]] = {}
        work[contender] = {}
        for trial in trials:
            key = trial.seed if contender.learns else trial.protocol.fingerprint
            if key not in distinct:
                distinct[key] = _jobs_of_trial(contender, trial, len(trials) > 1, out, work)
            work[contender][trial.seed] = distinct[key]
    return work


def _jobs_of_trial(
    contender: Contender,
    trial: Trial,
    names_seed: bool,
    out: Location,
    earlier: dict[Contender, JobsBySeed],
) -> list[Job]:
    folds = trial.protocol.folds
    folders = fold_folders(out, contender.label, len(folds), trial.seed if names_seed else None)
    jobs: list[Job] = []
    for number, folder in enumerate(folders):
        titles = []
        if names_seed:
            titles.append(f"seed {trial.seed}")
        if len(folds) > 1:
            titles.append(f"fold {number + 1}/{len(folds)}")
        title = ", ".join(titles)
        if isinstance(contender, FusionContender):
            members = [earlier[member][trial.seed][number] for member in contender.members]
            jobs.append(FusionJob(contender, trial, folds[number], folder, title, members=members))
        else:
            jobs.append(Job(contender, trial, folds[number], folder, title))
    return jobs


def _distinct_jobs(by_seed: JobsBySeed) -> list[Job]:
    """A contender's jobs, each once, though several seeds may share it."""
    return list(dict.fromkeys(job for jobs in by_seed.values() for job in jobs))


def all_jobs(work: dict[Contender, JobsBySeed]) -> list[Job]:
    """Every contender's jobs, each once."""
    return [job for by_seed in work.values() for job in _distinct_jobs(by_seed)]


def _check_disk_space(jobs: list[Job], out: Location) -> None:
    """Refuse now, not after training. `match` checks again, counting what it has written."""
    scores = 0
    for job in jobs:
        if not job.trial.options.store_scores or job.fold.pairs is not None:
            continue
        folders = [job.folder, *job.degraded_folders()]
        missing = [folder for folder in folders if not is_store(folder / SCORES)]
        if missing:
            query, target = job.trial.sample_tables(job.fold)
            scores += len(missing) * len(query) * len(target)
    check_disk(out, scores * SCORE_BYTES, "scores")


def _score_all(jobs: list[Job]) -> None:
    """Jobs that can share their training run one after another. Others may run concurrently."""
    contenders = list(dict.fromkeys(job.contender for job in jobs))
    first_alike = {each: next(filter(each.learns_like, contenders)) for each in contenders}
    sequences: dict[object, list[Job]] = defaultdict(list)
    fusions = []
    for job in jobs:
        if isinstance(job, FusionJob):
            fusions.append(job)
        else:
            sequences[first_alike[job.contender], id(job.fold)].append(job)

    def score_in_turn(sequence: list[Job]) -> None:
        model = None
        for job in sequence:
            model = job.score(similar_model=model)

    # Training sets this limit too, and one thread would lift it while another relies on it.
    with threadpool_limits(1, "blas"):
        calls = [partial(score_in_turn, sequence) for sequence in sequences.values()]
        run_concurrently(calls, jobs_at_once(jobs, thread_count()))
        for job in fusions:  # One at a time, as two may share a member's stores.
            job.score()


def jobs_at_once(jobs: list[Job], threads: int) -> int:
    """How many of the jobs run side by side on so many worker threads."""
    fitting = threads * _FACES_PER_THREAD // len(jobs[0].trial.protocol.table)
    return min(fitting, threads, _MOST_JOBS_AT_ONCE)


def _fingerprint_inputs(command: str, trials: list[Trial], jobs: list[Job]) -> str:
    """A fingerprint of all that the results follow from."""
    first = trials[0]
    mask_files = filter(names_a_file, first.masks.values())
    return fingerprint(
        [REVISION, command, str(stored_at(first.faces)), first.protocol.table],
        [file_digest(BeeMatrix.open(file)) for file in mask_files],
        [[t.describe(), t.protocol.fingerprint, t.skipped, t.findings] for t in trials],
        [[job.model_record, job.fingerprints, job.contender.description] for job in jobs],
        [each.fingerprints for job in jobs for each in job.degraded.values()],
        [[job.fold.searches, repr(job.fold.failures)] for job in jobs],
    )


def _collect_results(
    work: dict[Contender, JobsBySeed], first: Trial, baseline: str | None, out: Location
) -> dict[str, Any]:
    methods = {}
    summaries = {}
    for contender, by_seed in work.items():
        seeds = summarise_jobs(by_seed)
        summaries[contender.label] = list(seeds.values())
        outputs = _describe_outputs(_distinct_jobs(by_seed), out)
        methods[contender.label] = summarise_seeds(seeds) | contender.description | outputs
        degraded = summarise_degraded(by_seed)
        if degraded:
            methods[contender.label]["degraded"] = degraded
    comparisons = compare_contenders(summaries, baseline)
    results = {
        "methods": methods,
        "comparisons": comparisons,
        "protocol": first.describe(),
        "skipped": first.skipped,
        "failures_to_enrol": len(first.skipped),
        "audit": first.findings,
    }
    if baseline is None:
        return results
    for comparison in comparisons:
        label = comparison["methods"][0]
        methods[label]["against_baseline"] = headline_differences(comparison, first.options.far)
    return results | {"baseline": baseline}


def _describe_outputs(jobs: list[Job], out: Location) -> dict[str, Any]:
    """What a contender's jobs wrote, and the time that each stage took."""
    models = dict(job.model_record for job in jobs if job.model_record)
    stages = dict.fromkeys(stage for job in jobs for stage in job.seconds)
    described: dict[str, Any] = {
        "models": list(models.values()),
        "model_paths": [relative_path(Location(path), out) for path in models],
        "folders": [relative_path(job.folder, out) for job in jobs],
        "seconds": {stage: round(sum(job.seconds[stage] for job in jobs), 2) for stage in stages},
    }
    inner = [relative_path(folder, out) for job in jobs for folder in job.inner_folders()]
    if inner:
        described["inner_folders"] = inner
    if isinstance(jobs[0], FusionJob):
        described["weights"] = jobs[0].shares
    return described
