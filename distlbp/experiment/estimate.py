"""The dry run: every check of a run, what its folder holds already, and what the rest will need."""

import math
import os
import shutil
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import sorted_distinct
from distlbp.errors import DistlbpError, some_of
from distlbp.experiment.finished import FinishedWork, JobProgress
from distlbp.experiment.folder import StoreRecord, check_run_folder
from distlbp.experiment.jobs import FusionJob, Job
from distlbp.experiment.pilot import Pilot, Profile, Rate, piloting, scored_cells
from distlbp.experiment.preparation import Inputs, Trial, trials_of_faces, validate_before_ingest
from distlbp.experiment.run import RunPlan, all_jobs, jobs_at_once, make_jobs, plan_run
from distlbp.experiment.settings import RunOptions, require_path, with_run_options
from distlbp.images.mesh import mesh_weights
from distlbp.images.pictures import BLOCK_PICTURES, Pictures, Source
from distlbp.locations import Location, PathLike
from distlbp.methods import demands
from distlbp.methods.base import MOST_COHORT
from distlbp.outputs import check_outside_stores
from distlbp.runtime.progress import log
from distlbp.runtime.resident import SAFE_MEMORY_SHARE
from distlbp.runtime.tasks import current_client, memory_per_task, thread_count
from distlbp.stages.calibrate import DEFAULT_DEGRADED_ONE_IN, DEFAULT_FACES, MOST_DEGRADED
from distlbp.stages.conditions import CONDITIONS
from distlbp.stages.fusion import MOST_FACES
from distlbp.stages.match import SCORE_BYTES
from distlbp.stages.matcher import MOST_TILE
from distlbp.stores.features import feature_layout
from distlbp.stores.runs import MODEL
from distlbp.stores.samples import select
from distlbp.stores.write import check_disk, format_bytes

#: Python's start and the libraries' imports; the report's plots, and those of each contender.
_START_SECONDS = 2.0
_REPORT_SECONDS = 1.0
_REPORT_SECONDS_EACH = 0.4
_WORKER_START_SECONDS = 4.0
#: The audit, the search for copies and the protocol, as a share of a small pilot's ingest.
_AUDIT_SHARE = 0.1
#: A calibration's degraded copies take about as long to make as those of this damage.
_TYPICAL_DAMAGE = "blur=2"
#: The faces in each of a calibration's tasks.
_CALIBRATION_BLOCK = 64
#: One listed pair scored alone costs as much as so many cells of a tile.
_COMPARED_CELLS_PER_PAIR = 64
#: A matrix is not cut into tiles with shorter sides than this just to spread its work.
_LEAST_TILE = 512

#: Memory: what the pilot has not loaded, such as Dask's worker and the plots; the allocator's
#: waste; an evaluation's task; the tables of each face and listed pair.
_UNLOADED_BYTES = 200e6
_MEMORY_MARGIN = 1.2
_EVALUATION_BYTES = 200e6
_LEAST_EVALUATION_BYTES = 50e6
_MEMORY_PER_CELL = 40
_MEMORY_PER_FACE = 4000
_MEMORY_PER_PAIR = 100
#: Shards do not divide evenly among workers.
_UNEVEN_SHARE = 1.4

#: Disk: a store's small files; the hashes and measures beside each face's own metadata; a face's
#: mesh, and the mesh's weights in a model; a listed pair; an evaluation's checkpoints; the report.
_STORE_BYTES = 600e3
_FINDINGS_BYTES = 600
_MESH_BYTES = 4000
_MESH_WEIGHTS_BYTES = 3e6
_PAIR_BYTES = 32
_CHECKPOINT_BYTES = 4e6
_REPORT_BYTES = 2e6
_DISK_MARGIN = 1.05


class StageEstimate(TypedDict):
    """One stage of one contender, over all its folds and seeds.

    Attributes
    ----------
    stage : ingest, mesh, train, encode, match, calibrate, degrade, evaluate or report
    label : the contender; empty for a stage that all share
    done : the share of it that the folder holds already, from 0 to 1
    seconds, core_seconds, memory_bytes, disk_bytes : for the rest, as in `Estimate`
    """

    stage: str
    label: str
    done: float
    seconds: float
    core_seconds: float
    memory_bytes: int
    disk_bytes: int


class Estimate(TypedDict):
    """What is left of a run.

    Attributes
    ----------
    seconds : by the clock, without any wait in a queue
    core_seconds : the processor time of all cores together
    memory_bytes : the most that one worker needs; without workers, the one process
    disk_bytes : the most that the output folder grows by, working files included
    cores, workers : what these figures are for; 0 workers means threads of one process
    stages : the same for each stage
    """

    seconds: float
    core_seconds: float
    memory_bytes: int
    disk_bytes: int
    cores: int
    workers: int
    stages: list[StageEstimate]


@dataclass(frozen=True)
class Resources:
    """Where tasks will run: on so many threads, in so many workers or else in the driver."""

    threads: int
    workers: int
    memory_per_task: int

    @classmethod
    def current(cls) -> "Resources":
        client = current_client()
        return cls(thread_count(), len(client.nthreads()) if client else 0, memory_per_task())


@dataclass(frozen=True)
class _Work:
    """One job's part of a stage, if none of it were done.

    Attributes
    ----------
    serial, parallel : processor seconds of the driver alone, and of up to `tasks` tasks at once
    task_memory, shared_memory, driver_memory : of each task, all workers together, and the driver
    disk, scratch : bytes that stay, and bytes that go when the job ends
    """

    stage: str
    label: str
    done: float
    serial: float = 0.0
    parallel: float = 0.0
    tasks: float = math.inf
    task_memory: float = 0.0
    shared_memory: float = 0.0
    driver_memory: float = 0.0
    disk: float = 0.0
    scratch: float = 0.0


@with_run_options
def estimate(source: Source, out: PathLike, **options: Any) -> Estimate:
    """Check a run, and say what is done already and what the rest will need. It is ``--dry-run``.

    Nothing is written in `out`. Each stage is timed on a few faces in a temporary folder, which
    takes some seconds for each contender. The figures are for the current cluster, or else for this
    machine's cores.

    Parameters
    ----------
    source, out : as for `run`
    {options}

    Returns
    -------
    `seconds`, `core_seconds`, a worker's `memory_bytes`, `disk_bytes`, and the same for each of the
    `stages`, with the share that is `done`.
    """
    folder = require_path(out, "out")
    return estimate_plan(plan_run(source, RunOptions.of(options)), folder, Resources.current())


def estimate_plan(plan: RunPlan, out: Location, resources: Resources) -> Estimate:
    """The estimate for a run that has been planned."""
    check_run_folder(out)
    check_outside_stores(out)
    out.check_writable()
    inputs = plan.inputs
    finished = FinishedWork(plan, out)
    trials = _trials(plan, finished.faces)
    jobs = all_jobs(make_jobs(inputs.contenders, trials, out))
    StoreRecord(out).check_replaceable(store for job in jobs for store in job.stores())
    progress = finished.of_jobs(jobs)
    with piloting(inputs, trials[0]) as pilot:
        work = _Planner(pilot, inputs, resources).all_work(trials, progress, finished)
    own_bytes = pilot.resident_bytes + _UNLOADED_BYTES + _MEMORY_PER_FACE * len(inputs.listed)
    found = _add_up(work, resources, own_bytes, max(1, jobs_at_once(jobs, resources.threads)))
    _check_room(found, out)
    limit = resources.memory_per_task * resources.threads // max(1, resources.workers)
    if found["memory_bytes"] > limit:
        holder = "A worker" if resources.workers else "This process"
        log.warning("%s may use only %s, which may be too little.", holder, format_bytes(limit))
    return found


def _trials(plan: RunPlan, ingested: xr.Dataset | None) -> list[Trial]:
    """The run's own trials if its faces are stored, and otherwise those of the faces as listed."""
    inputs = plan.inputs
    options = inputs.options

    def add_weights(faces: xr.Dataset) -> xr.Dataset:
        weights = np.frombuffer(mesh_weights(options.mesh), np.uint8)
        return faces.assign(mesh_weights=("mesh_byte", weights))

    trials = plan.trials
    if ingested is not None:
        trials = trials_of_faces(inputs, ingested, add_weights)
    elif inputs.images is not None:
        _check_files_exist(inputs)
        trials = trials or _trials_without_rules(inputs)
    if ingested is not None or inputs.images is None:
        folds = [fold for trial in trials for fold in trial.protocol.folds]
        rows = sorted_distinct(np.concatenate([np.r_[fold.tested, fold.dev] for fold in folds]))
        for contender in inputs.contenders:
            contender.check_test_faces(select(trials[0].faces, rows), options)
    return trials


def _trials_without_rules(inputs: Inputs) -> list[Trial]:
    """For a run whose rules need what ingest finds, or whose pictures get their paths there."""
    listed = inputs.listed
    if (listed["path"] == "").any():
        listed = listed.assign(path=pd.array(np.arange(len(listed)).astype(str), dtype="str"))
        trials = validate_before_ingest(replace(inputs, listed=listed))
        if trials:
            return trials
    log.info("Rules on what ingest finds are not checked yet, and all faces are taken to pass.")
    dropped = {"where": None, "by": (), "quality": (), "masks": None}
    options = inputs.options.model_copy(update=dropped)
    return validate_before_ingest(replace(inputs, listed=listed, options=options))


def _check_files_exist(inputs: Inputs) -> None:
    """Those on a disk. Of others, the pilot tries a few."""
    options = inputs.options
    assert inputs.images is not None
    table = Pictures.of(inputs.images, options.pattern).table
    if options.skip_unreadable or "location" not in table:
        return
    is_missing = [
        Location(place).is_local and not os.path.exists(place) for place in table["location"]
    ]
    missing = table["path"][is_missing]
    if len(missing):
        raise DistlbpError(
            f"{len(missing):,} of the images do not exist: {some_of(missing)}. "
            "Mend their paths, or pass `skip_unreadable`."
        )


def _check_room(found: Estimate, out: Location) -> None:
    """The scores' size is certain, so a run refuses them. The whole is an upper estimate."""
    scores = sum(stage["disk_bytes"] for stage in found["stages"] if stage["stage"] == "match")
    check_disk(out, int(scores / _DISK_MARGIN), "scores")
    if out.is_local:
        free = shutil.disk_usage(out.nearest_folder().url).free
        if free < found["disk_bytes"]:
            log.warning("The disk has only %s free, which may be too little.", format_bytes(free))


class _Planner:
    """Scales the pilot's measurements up to the work of each stage."""

    def __init__(self, pilot: Pilot, inputs: Inputs, resources: Resources) -> None:
        self._pilot = pilot
        self._inputs = inputs
        self._resources = resources
        listed = inputs.listed
        own_bytes = int(listed.memory_usage(deep=True).sum())
        #: Of a sample's metadata, in each store that names it.
        self._table_bytes = 2 * own_bytes / len(listed) + _FINDINGS_BYTES
        self._is_frontal = bool(inputs.options.frontalize or inputs.options.mesh)

    def all_work(
        self, trials: list[Trial], progress: dict[Job, JobProgress], finished: FinishedWork
    ) -> list[_Work]:
        work = []
        if self._inputs.images is not None:
            work.append(self._ingest(finished.ingest_share))
        if self._is_frontal:
            work.append(self._mesh(finished.mesh_share(trials[0]), len(trials[0].protocol.table)))
        is_finished = finished.has_results(progress)
        for job, done in progress.items():
            if is_finished:
                work += [_Work(stage, job.contender.label, 1.0) for stage in _stages_of(job)]
            else:
                work += self._job_work(job, done, progress)
        if is_finished:
            return [*work, _Work("report", "", 1.0)]
        contenders = len(self._inputs.contenders)
        seconds = _REPORT_SECONDS + _REPORT_SECONDS_EACH * contenders
        disk = _REPORT_BYTES * (1 + contenders) + _FINDINGS_BYTES * len(self._inputs.listed)
        return [*work, _Work("report", "", 0.0, seconds, disk=disk)]

    @property
    def _crop_bytes(self) -> int:
        """Of one face, in grey and in any colour."""
        return sum(array.nbytes // len(array) for array in self._pilot.faces.data_vars.values())

    def _by_rows(self, stage: str, label: str, done: float, rate: Rate, rows: int) -> _Work:
        tasks = math.ceil(rows / BLOCK_PICTURES)
        return _Work(stage, label, done, rate.fixed, rate.each * rows, tasks)

    def _ingest(self, done: float) -> _Work:
        if done == 1:
            return _Work("ingest", "", done)
        count = len(self._inputs.listed)
        work = self._by_rows("ingest", "", done, self._pilot.ingest, count)
        faces = self._pilot.faces
        photo_bytes = float((faces["source_height"] * faces["source_width"]).max()) * 16
        audit_seconds = min(_AUDIT_SHARE * work.parallel, count * 1e-4)
        return replace(
            work,
            serial=work.serial + audit_seconds,
            task_memory=8 * BLOCK_PICTURES * self._crop_bytes + photo_bytes,
            disk=self._store_bytes(count, self._crop_bytes),
        )

    def _mesh(self, done: float, count: int) -> _Work:
        if done == 1:
            return _Work("mesh", "", done)
        work = self._by_rows("mesh", "", done, self._pilot.mesh, count)
        return replace(work, disk=_STORE_BYTES + count * _MESH_BYTES)

    def _store_bytes(self, rows: int, row_bytes: float) -> float:
        """Chunks are even, so each is padded by a row at most."""
        padding = math.ceil(rows / 32)
        return _STORE_BYTES + (rows + padding) * row_bytes + rows * self._table_bytes

    def _profile(self, job: Job, progress: dict[Job, JobProgress]) -> Profile:
        if not isinstance(job, FusionJob):
            return self._pilot.profile(job, progress[job].model)
        # Without dev faces, each member that learns is trained once more, and a sample encoded.
        members = [self._profile(member, progress) for member in job.members]
        again = members
        if len(job.fold.dev):
            again = []
        elif any(progress[member].model for member in job.members) and not progress[job].train:
            again = [
                self._pilot.profile(member, None) if member.contender.learns else profile
                for member, profile in zip(job.members, members, strict=True)
            ]
        sample = min(len(job.fold.train), MOST_FACES)
        row_bytes = sum(each.row_bytes for each in members)
        return Profile(
            encode=Rate(members[0].encode.fixed, row_bytes * 2e-9),
            cell_seconds=sum(each.cell_seconds for each in members),
            compare_growth=1 + max(each.compare_growth for each in members),
            feature_length=row_bytes,
            feature_dtype="uint8",
            train_seconds=sum(each.train_seconds + sample * each.encode.each for each in again),
            model_bytes=sum(2 * each.model_bytes for each in [*members, *again])
            + (2 * self._store_bytes(sample, row_bytes) + 2 * _STORE_BYTES * len(again)),
            scratch_bytes=max((each.scratch_bytes for each in again), default=0),
            train_memory=demands.TrainingMemory(
                max((each.train_memory.shared for each in again), default=0),
                max((each.train_memory.task for each in again), default=0),
            ),
        )

    def _job_work(
        self, job: Job, done: JobProgress, progress: dict[Job, JobProgress]
    ) -> list[_Work]:
        profile = self._profile(job, progress)
        label = job.contender.label
        fold = job.fold
        work = []
        if "train" in _stages_of(job):
            work.append(self._train(job, done.train, profile))
        encoded = len(fold.tested) + len(fold.dev)
        encode = self._encode("encode", label, done.encode, profile, encoded)
        if not job.contender.needs_images and job.contender.learns:
            # The features are stored before normalising too.
            encode = replace(encode, disk=2 * encode.disk + MOST_COHORT * profile.row_bytes)
        match, evaluate = self._score(job, profile, done.match, is_degraded=False)
        work += [encode, match]
        if _calibrates(job):
            members = job.members if isinstance(job, FusionJob) else [job]
            seconds = sum(self._profile(member, progress).encode.each for member in members)
            from_images = replace(profile, encode=replace(profile.encode, each=seconds))
            work.append(self._calibrate(job, done.calibrate, from_images))
        work.append(evaluate)

        for name, share in done.degrade.items():
            probes = len(fold.probes)
            parts = [
                self._encode("degrade", label, 0, profile, probes),
                self._by_rows("degrade", label, 0, self._pilot.degrade(name), probes),
                *self._score(job, profile, 0, is_degraded=True),
            ]
            if self._is_frontal and job.contender is self._inputs.contenders[0]:
                parts.append(self._mesh(0, probes))
            work += [replace(part, stage="degrade", label=label, done=share) for part in parts]
        return work

    def _train(self, job: Job, done: float, profile: Profile) -> _Work:
        method = getattr(job.contender, "method", None)
        serial = profile.train_seconds * (demands.serial_share(method) if method else 0.2)
        shards = profile.train_memory.shared
        room = SAFE_MEMORY_SHARE * self._resources.memory_per_task * self._resources.threads
        stored_shards = shards if shards > room else 0
        return _Work(
            "train",
            job.contender.label,
            done,
            serial,
            profile.train_seconds - serial,
            task_memory=max(profile.train_memory.task, profile.encode_memory),
            shared_memory=min(shards, room),
            disk=_STORE_BYTES
            + profile.model_bytes
            + (_MESH_WEIGHTS_BYTES if self._is_frontal else 0),
            scratch=profile.scratch_bytes + stored_shards,
        )

    def _calibrate(self, job: Job, done: float, profile: Profile) -> _Work:
        """Some faces are degraded in every way, and all those copies encoded and compared."""
        fold = job.fold
        clean = 0  # Dev faces are part of encoding and evaluating.
        degraded = len(fold.dev)
        if not len(fold.dev):
            clean = min(len(fold.train), DEFAULT_FACES)
            degraded = len(fold.train) // DEFAULT_DEGRADED_ONE_IN
        copies = len(CONDITIONS) * min(degraded, MOST_DEGRADED)
        copying_seconds = self._pilot.degrade(_TYPICAL_DAMAGE).each if copies else 0.0
        if self._is_frontal:
            copying_seconds += self._pilot.mesh.each
        rows = max(clean, copies)
        row_memory = profile.row_bytes * (2 + profile.compare_growth) + 2 * self._crop_bytes
        return _Work(
            "calibrate",
            job.contender.label,
            done,
            serial=profile.encode.fixed + (clean**2 / 2 + copies**2) * profile.cell_seconds,
            parallel=(clean + copies) * profile.encode.each + copies * copying_seconds,
            tasks=math.ceil(rows / _CALIBRATION_BLOCK),
            task_memory=profile.encode_memory,
            driver_memory=rows * row_memory + rows**2 * _MEMORY_PER_CELL,
        )

    def _encode(self, stage: str, label: str, done: float, profile: Profile, rows: int) -> _Work:
        layout = feature_layout(rows, profile.feature_length, profile.feature_dtype)
        return replace(
            self._by_rows(stage, label, done, profile.encode, rows),
            task_memory=profile.encode_memory + 4 * layout.chunks[0] * profile.row_bytes,
            disk=self._store_bytes(rows, profile.row_bytes) + _STORE_BYTES,
        )

    def _score(self, job: Job, profile: Profile, done: float, is_degraded: bool) -> list[_Work]:
        """The work of matching, and that of evaluating, which a later attempt does again."""
        fold = job.fold
        options = job.trial.options
        storing, evaluating = self._pilot.scores
        cells = scored_cells(job.trial, fold)
        compared: float = len(fold.query) * len(fold.target)
        if job.trial.pooling(job.contender) == "features":
            compared = math.prod(map(len, job.trial.sample_tables(fold)))
        counted: float = cells
        if fold.pairs is not None:
            compared = min(compared, _COMPARED_CELLS_PER_PAIR * len(fold.pairs))
        elif fold.is_one_set and is_degraded:  # The pilot's matrix was symmetric.
            counted *= 2
        elif fold.is_one_set:
            compared /= 2
        # Searches and the dev faces' scores are never stored.
        others = [len(probes) * len(gallery) for probes, gallery in fold.searches]
        if len(fold.dev) and not is_degraded:
            others.append(len(fold.dev) ** 2 // 2)

        # Each thread gets several tiles, unless that would make them small.
        spread = math.isqrt(len(fold.query) * len(fold.target) // (4 * self._resources.threads))
        side = min(MOST_TILE, max(len(fold.query), len(fold.target)), max(spread, _LEAST_TILE))
        # Both sides' rows are held, and one side's chunks while they are read.
        rows_memory = side * profile.row_bytes * (3 + profile.compare_growth)
        tile_memory = rows_memory + side**2 * _MEMORY_PER_CELL
        tile_memory = min(tile_memory, self._resources.memory_per_task / 2)
        pairs = 0 if fold.pairs is None else len(fold.pairs)
        match = _Work(
            "match",
            job.contender.label,
            done,
            serial=storing.fixed,
            parallel=compared * profile.cell_seconds + counted * storing.each,
            tasks=math.ceil(compared / _LEAST_TILE**2),
            task_memory=tile_memory + pairs * _MEMORY_PER_PAIR,
        )
        if options.store_scores:
            scores = pairs * _PAIR_BYTES if pairs else cells * SCORE_BYTES
            tables = (len(fold.query) + len(fold.target)) * self._table_bytes
            match = replace(match, disk=2 * _STORE_BYTES + scores + tables)
        elif not pairs and (options.by or options.quality):  # They take a second pass.
            match = replace(match, parallel=2 * match.parallel)
        evaluate = _Work(
            "evaluate",
            job.contender.label,
            0.0,
            serial=evaluating.fixed * (1 + len(others)),
            parallel=counted * evaluating.each
            + sum(others) * (evaluating.each + profile.cell_seconds),
            tasks=math.ceil((counted + sum(others)) / MOST_TILE**2),
            task_memory=min(_EVALUATION_BYTES, _LEAST_EVALUATION_BYTES + _MEMORY_PER_CELL * cells)
            + match.task_memory,
            scratch=_CHECKPOINT_BYTES * (1 + len(job.trial.masks) + len(options.by)),
        )
        return [match, evaluate]


def _stages_of(job: Job) -> list[str]:
    stages = ["encode", "match"]
    if MODEL in job.contender.written_stores:
        stages.insert(0, "train")
    if _calibrates(job):
        stages.append("calibrate")
    stages.append("evaluate")
    return [*stages, "degrade"] if job.degraded_folders() else stages


def _calibrates(job: Job) -> bool:
    """Whether it gives its model a calibration: on dev faces, or on faces it did not learn from."""
    protocol = job.trial.protocol
    contender = job.contender
    has_own_model = MODEL in contender.written_stores and contender.encodes_images
    if not has_own_model or len(protocol.folds) > 1:
        return False
    can_use_training = not contender.learns and not protocol.shares_subjects
    return bool(len(job.fold.dev) or (can_use_training and len(job.fold.train)))


def _add_up(work: list[_Work], resources: Resources, own_bytes: float, at_once: int) -> Estimate:
    """`own_bytes` are those of an idle process, and `at_once` jobs may run side by side."""
    processes = max(1, resources.workers)
    threads_each = math.ceil(resources.threads / processes)
    shared_share = min(1.0, _UNEVEN_SHARE / processes)
    left = [part for part in work if part.done < 1]
    # The jobs of small sets run side by side, and each has its own shards and working files.
    other_shards = sum(sorted((part.shared_memory for part in left), reverse=True)[1:at_once])
    training = sorted((part.scratch for part in left if part.stage == "train"), reverse=True)
    checkpoints = sum(part.scratch for part in left if part.stage != "train")

    def seconds(part: _Work) -> float:
        threads = min(resources.threads, max(1, part.tasks) * at_once)
        return (1 - part.done) * (part.serial + part.parallel / threads)

    def memory(part: _Work) -> float:
        shards = part.shared_memory + other_shards if part.shared_memory else 0
        needed = threads_each * part.task_memory + shared_share * shards
        if not resources.workers:
            needed += part.driver_memory
        return own_bytes + _MEMORY_MARGIN * needed

    def kept_bytes(part: _Work) -> float:
        # An unfinished model has not been written at all.
        return _DISK_MARGIN * part.disk * (1 if part.stage == "train" else 1 - part.done)

    groups: dict[tuple[str, str], list[_Work]] = {}
    for part in work:
        groups.setdefault((part.stage, part.label), []).append(part)
    stages = []
    for (stage, label), parts in groups.items():
        rest = [part for part in parts if part.done < 1]
        scratch = max((part.scratch for part in rest), default=0)
        core_seconds = sum((1 - part.done) * (part.serial + part.parallel) for part in rest)
        stages.append(
            StageEstimate(
                stage=stage,
                label=label,
                done=round(sum(part.done for part in parts) / len(parts), 3),
                seconds=round(sum(map(seconds, rest)), 2),
                core_seconds=round(core_seconds, 2),
                memory_bytes=math.ceil(max(map(memory, rest), default=0)),
                disk_bytes=math.ceil(sum(map(kept_bytes, rest)) + scratch),
            )
        )
    start = _START_SECONDS + (_WORKER_START_SECONDS if resources.workers else 0)
    core_start = _START_SECONDS * (1 + resources.workers)
    return Estimate(
        seconds=round(start + sum(stage["seconds"] for stage in stages), 2),
        core_seconds=round(core_start + sum(stage["core_seconds"] for stage in stages), 2),
        memory_bytes=max(math.ceil(own_bytes), *(stage["memory_bytes"] for stage in stages)),
        disk_bytes=math.ceil(sum(map(kept_bytes, left)) + sum(training[:at_once]) + checkpoints),
        cores=resources.threads,
        workers=resources.workers,
        stages=stages,
    )
