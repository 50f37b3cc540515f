"""How much of a run its folder holds already, by the fingerprints that a run itself goes by.

Nothing here writes. Chunks are counted and not read, so a damaged one shows only in the run.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import xarray as xr

from distlbp.errors import DistlbpError
from distlbp.experiment.contenders import (
    EmbeddingsContender,
    FeaturesContender,
    MethodContender,
    ModelContender,
)
from distlbp.experiment.jobs import FusionJob, Job
from distlbp.experiment.preparation import Trial, ingest_options
from distlbp.experiment.run import RunPlan
from distlbp.fingerprints import fingerprint
from distlbp.images import mesh
from distlbp.locations import Location
from distlbp.methods.demands import trained_share
from distlbp.outputs import CONTENTS, PLAN
from distlbp.stages.calibrate import stored_calibration
from distlbp.stages.encode import encode_faces
from distlbp.stages.ingest import ingest_fingerprint, ingested_faces
from distlbp.stages.match import match_features
from distlbp.stages.model import Model
from distlbp.stages.train import model_fingerprint
from distlbp.stores.chunks import Layout, intact_json
from distlbp.stores.read import Store
from distlbp.stores.rows import values_fingerprint
from distlbp.stores.runs import FACES, FEATURES, MESH, MODEL, REPORT, SCORES, read_results
from distlbp.stores.samples import content_fingerprint, select, stored_at, table_of
from distlbp.stores.scratch import Scratch


@dataclass
class JobProgress:
    """The shares, from 0 to 1, of a job's stages that are done; and its model, if that exists."""

    model: Model | None = None
    train: float = 0.0
    encode: float = 0.0
    match: float = 0.0
    calibrate: float = 0.0
    degrade: dict[str, float] = field(default_factory=dict)


class FinishedWork:
    """What the folder `out` holds of a planned run.

    Attributes
    ----------
    faces : all the run's faces, if they are stored: in the folder, or as its source
    ingest_share : 1 if so, and otherwise the share that an interrupted ingest wrote
    """

    def __init__(self, plan: RunPlan, out: Location) -> None:
        self._plan = plan
        self._out = out
        self.faces: xr.Dataset | None = None
        self.ingest_share = 0.0
        if plan.inputs.images is not None:
            self._find_faces()

    def _find_faces(self) -> None:
        inputs = self._plan.inputs
        assert inputs.images is not None
        given = ingested_faces(inputs.images)
        place = self._out / FACES
        if given is not None and stored_at(given) is not None:
            self.faces = given
        elif (place / CONTENTS).exists():
            if (
                stored_share(place, ingest_fingerprint(inputs.images, **ingest_options(inputs)))
                == 1
            ):
                self.faces = ingested_faces(place)
        else:  # A first ingest learns its fingerprint only at its end.
            plan = intact_json(place / PLAN)
            if plan and plan["layout"]["shape"][0] == len(inputs.listed):
                self.ingest_share = stored_share(place, plan["fingerprint"])
        if self.faces is not None:
            self.ingest_share = 1.0

    def mesh_share(self, trial: Trial) -> float:
        if self.faces is None:
            return 0.0
        identity = fingerprint(mesh.REVISION, content_fingerprint(trial.faces))
        return stored_share(self._out / MESH, identity)

    def of_jobs(self, jobs: list[Job]) -> dict[Job, JobProgress]:
        """Fusions come after their members."""
        progress: dict[Job, JobProgress] = {}
        for job in jobs:
            done = JobProgress(degrade={folder.name: 0.0 for folder in job.degraded_folders()})
            if isinstance(job.contender, ModelContender):
                done.model = job.contender.model
            if self.faces is not None or self._plan.inputs.images is None:
                self._inspect(job, done, progress)
            progress[job] = done
        return progress

    def has_results(self, progress: dict[Job, JobProgress]) -> bool:
        """Whether this very command finished here, and its stores are as it would write them."""
        stores_scores = self._plan.inputs.options.store_scores
        are_stored = all(
            done.encode == 1 and (done.match == 1 or not stores_scores)
            for done in progress.values()
        )
        return are_stored and self._is_saved_command and (self._out / REPORT).exists()

    @cached_property
    def _is_saved_command(self) -> bool:
        source = self._plan.source or (None if self.faces is None else stored_at(self.faces))
        with suppress(DistlbpError):
            saved = read_results(self._out)["run"]["command"]
            return bool(saved == self._plan.inputs.options.command(source, self._out))
        return False

    def _inspect(self, job: Job, done: JobProgress, earlier: dict[Job, JobProgress]) -> None:
        contender = job.contender
        fold = job.fold
        if isinstance(contender, MethodContender):
            _inspect_model(job, contender, done)
        features = None
        if done.model:
            features = encode_faces(done.model, select(job.trial.faces, fold.tested))
        elif isinstance(contender, FeaturesContender):
            features = job.encode(None, fold.tested, job.folder)
        elif isinstance(contender, EmbeddingsContender) and (job.folder / FEATURES).exists():
            tested = select(job.trial.faces, fold.tested)
            features = contender.embeddings.features(tested["row"].to_numpy(), table_of(tested))
        if isinstance(contender, FeaturesContender):
            done.encode = 1.0
        elif features is not None:
            identity = values_fingerprint(features["feature"])
            done.encode = stored_share(job.folder / FEATURES, identity)
        # For fusions, pooled and listed scores and degraded probes, finding the fingerprint would
        # be most of the work. They count as done if the same command has finished before.
        if isinstance(job, FusionJob) and self._is_saved_command:
            members_done = all(earlier[member].encode == 1 for member in job.members)
            done.encode = _finished_share(job.folder / FEATURES) if members_done else 0.0
            done.train = done.encode
        if done.encode < 1:
            return
        with suppress(DistlbpError):  # A damaged record is made again.
            done.calibrate = 1.0 if done.model and stored_calibration(done.model) else 0.0
        if self._is_saved_command:
            done.match = _finished_share(job.folder / SCORES)
            for folder in job.degraded_folders():
                done.degrade[folder.name] = _finished_share(folder / FEATURES)
        if features is not None and fold.pairs is None and "template" not in features.coords:
            done.match = _matrix_share(job, features)


def _inspect_model(job: Job, contender: MethodContender, done: JobProgress) -> None:
    faces = select(job.trial.faces, job.fold.train)
    folder = _folder_of(
        job.folder / MODEL, model_fingerprint(faces, contender.method, job.trial.seed)
    )
    if folder is None:
        return
    done.train = trained_share(contender.method, Scratch(folder / "record/scratch"))
    with suppress(DistlbpError):
        done.model = Model.of(Store.open(folder, "model"))
        done.train = 1.0


def _matrix_share(job: Job, features: xr.Dataset) -> float:
    fold = job.fold
    if not job.trial.options.store_scores or not (job.folder / SCORES).exists():
        return 0.0
    if (job.folder / FEATURES / CONTENTS).exists():
        features = Store.open(job.folder / FEATURES, "features").to_dataset()
    query = select(features, fold.tested.searchsorted(fold.query))
    target = query if fold.is_one_set else select(features, fold.tested.searchsorted(fold.target))
    scores = match_features(query, target)
    identity = values_fingerprint(scores["score"])
    return stored_share(job.folder / SCORES, identity, scores.attrs["symmetric"])


def _finished_share(store: Location) -> float:
    return 1.0 if (store / CONTENTS).exists() else 0.0


def _folder_of(store: Location, identity: str) -> Location | None:
    """The store or its unfinished successor, whichever has this fingerprint."""
    for folder in (store.parent / f"{store.name}.next", store):
        plan = intact_json(folder / PLAN)
        if plan and plan["fingerprint"] == identity:
            return folder
    return None


def stored_share(store: Location, identity: str, is_symmetric: bool = False) -> float:
    """The share of a store's chunks that has been written for this fingerprint."""
    folder = _folder_of(store, identity)
    if folder is None:
        return 0.0
    if (folder / CONTENTS).exists():
        return 1.0
    grid = Layout.from_json(intact_json(folder / PLAN)["layout"]).grid
    units = math.comb(grid[0] + 1, 2) if is_symmetric else math.prod(grid)
    return min(len((folder / "record/chunks").names()) / units, 0.999)
