"""A job is one contender on one fold: it trains, encodes, matches and counts errors."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.evaluation import (
    Calibration,
    Checkpoints,
    Evaluation,
    Request,
    evaluate_matrix,
    names_a_file,
)
from distlbp.evaluation.labels import sample_codes
from distlbp.experiment.contenders import Contender
from distlbp.experiment.preparation import Trial
from distlbp.experiment.protocols import Fold
from distlbp.fingerprints import fingerprint
from distlbp.formats.score_files import ScoredPairs
from distlbp.locations import Location
from distlbp.plugins import source_fingerprints
from distlbp.runtime.progress import as_part, as_step, hide_progress
from distlbp.stages.calibrate import (
    FEWEST_SUBJECTS,
    calibrate_by_default,
    calibrate_on_features,
    calibration_of,
    held_out,
    mated_subjects,
    spread_sample,
)
from distlbp.stages.encode import encode_faces
from distlbp.stages.evaluate import score_matrix, scored_pairs
from distlbp.stages.fusion import MOST_EACH, MOST_FACES, Weights, fused_features, fused_model
from distlbp.stages.match import REVISION, SIDES, match_features, match_pairs
from distlbp.stages.model import Model
from distlbp.stages.templates import Templates, has_pooled_rows, pool_templates
from distlbp.stores.features import stored_comparator
from distlbp.stores.rows import values_fingerprint
from distlbp.stores.runs import CHECKPOINTS, DEGRADED, DEV, FEATURES, MODEL, SCORES
from distlbp.stores.samples import count_samples, face_block, read_rows, select, table_of
from distlbp.stores.scratch import Scratch
from distlbp.stores.write import retire

_TIMED_PROBES = 16
_TIMED_GALLERY_BYTES = 2**26
#: Without dev faces, one training subject in so many is held out to set a fusion's weights.
_FUSION_ONE_IN = 3
#: The training faces on which two models' scales are compared: in all, and of one subject.
_SCALE_FACES = 300
_SCALE_FACES_EACH = 8

#: Gives the features of the samples that some rows of the protocol's table form.
_SampleSelector: TypeAlias = Callable[[Array], xr.Dataset]


@dataclass(eq=False)
class Job:
    """One contender on one fold. `score` writes the stores, and `evaluate` counts the errors.

    Attributes
    ----------
    folder : where its stores go
    title : what tells its progress from that of the contender's other jobs, such as its fold
    seconds : the time of each stage that has ended
    running : the stage that it is in, and since when by `time.monotonic`
    model_record : the model's path and fingerprint, if there is a model
    fingerprints : of all that decides the scores which `evaluate` will count
    evaluation : the result, if the fold scores a matrix
    scored_pairs : the scores, if the fold lists pairs. All folds' are evaluated together.
    searches : the results of the fold's searches
    degraded : for each degradation, a job that only matches and counts, with degraded probes
    is_degraded : whether it is such a job itself
    """

    contender: Contender
    trial: Trial
    fold: Fold
    folder: Location
    title: str
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    running: tuple[str, float] | None = None
    model_record: tuple[str, str] | None = None
    fingerprints: list[str] = field(default_factory=list)
    calibration: Calibration | None = None
    seconds_per_probe: float | None = None
    evaluation: Evaluation = field(init=False)
    scored_pairs: ScoredPairs = field(init=False)
    searches: list[Evaluation] = field(default_factory=list)
    degraded: dict[str, "Job"] = field(default_factory=dict, init=False)
    is_degraded: bool = False
    # What `score` leaves for `evaluate`.
    _scores: xr.Dataset | None = None
    _to_search: list[tuple[xr.Dataset, xr.Dataset]] = field(default_factory=list)
    _to_calibrate_on: xr.Dataset | None = None

    def inner_folders(self) -> list[Location]:
        """The folders within `folder` that hold stores too."""
        return [*self._held_out_folders(), *self.degraded_folders()]

    def degraded_folders(self) -> list[Location]:
        """For each degradation, the folder of the probes' features and scores."""
        if not self.contender.encodes_images:
            return []
        return [self.folder / DEGRADED / name for name in self.trial.options.degradations]

    def _held_out_folders(self) -> list[Location]:
        return [self.folder / DEV] if len(self.fold.dev) else []

    def stores(self) -> list[Location]:
        """Every place where the job may write or replace a store."""
        stores = [self.folder / SCORES]
        for folder in (self.folder, *self._held_out_folders()):
            stores += [folder / name for name in self.contender.written_stores]
        for folder in self.degraded_folders():
            stores += [folder / FEATURES, folder / SCORES]
        return stores

    @property
    def request(self) -> Request:
        request = self.trial.request(self.fold)
        return replace(request, calibration=self.calibration, suspects=not self.is_degraded)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        self.running = stage, start
        yield
        self.seconds[stage] += time.monotonic() - start
        self.running = None

    @contextmanager
    def step(self, stage: str) -> Iterator[None]:
        """Time a stage, and show it as one step under the contender's label."""
        name = f"{stage} {self.contender.label}"
        counted_by = f"{stage} {self.contender.method_name}"
        with self.timed(stage), as_part(self.title), as_step(name, counted_by):
            yield

    def score(self, similar_model: Model | None = None) -> Model | None:
        """Train, encode and match. `similar_model` may spare most of the training."""
        fold = self.fold
        protocol = self.trial.protocol
        with self.step("train"):
            model = self.train(similar_model)
        with self.step("encode"):
            features = self.encode(model, fold.tested, self.folder)
            samples_of = self._sample_selector(features, fold.tested)
        with self.step("match"):
            self._match(samples_of, samples_of)
        self._calibrate(model)
        if model and protocol.searches_training and fold is protocol.folds[-1]:
            probe_faces = select(self.trial.faces, fold.query)
            gallery = samples_of(fold.target)
            with hide_progress():
                self.seconds_per_probe = _time_one_probe(model, probe_faces, gallery)
        if self.contender.encodes_images:
            for name in self.trial.degraded:
                self.degraded[name] = self._score_degraded(name, model, samples_of)
        if model:
            path = self.contender.model_path(self.folder / MODEL)
            self.model_record = path.url, model.dataset.attrs["fingerprint"]
        return model

    def train(self, similar_model: Model | None) -> Model | None:
        faces = select(self.trial.faces, self.fold.train)
        return self.contender.train(faces, self.folder / MODEL, self.trial.seed, similar_model)

    def encode(self, model: Model | None, rows: Array, folder: Location) -> xr.Dataset:
        """The features of the faces in these rows, stored in `folder`."""
        pools_features = self.trial.pooling(self.contender) == "features"
        # Listed pairs then need only the templates' rows.
        is_transient = pools_features and self.fold.pairs is not None and folder == self.folder
        return self.contender.encode(
            model, self.trial.faces, rows, self.fold.train, folder / FEATURES, is_transient
        )

    def encode_degraded(self, model: Model | None, name: str) -> xr.Dataset:
        """The stored features of the fold's probes under one degradation."""
        assert model is not None
        faces = self.trial.degraded[name].select(self.fold.probes, self.trial.protocol.table)
        return encode_faces(model, faces, self.folder / DEGRADED / name / FEATURES)

    def _score_degraded(self, name: str, model: Model | None, clean: _SampleSelector) -> "Job":
        """Match the degraded probes against the clean targets, in a job of their own."""
        job = Job(
            self.contender,
            self.trial.without_breakdowns(),
            self._fold_without_listed_copies(),
            self.folder / DEGRADED / name,
            f"{self.title}, {name}" if self.title else name,
            is_degraded=True,
        )
        with self.timed("degrade"):
            with job.step("encode"):
                features = self.encode_degraded(model, name)
                probes_of = self._sample_selector(features, self.fold.probes)
            with job.step("match"):
                job._match(probes_of, clean)
        return job

    def _fold_without_listed_copies(self) -> Fold:
        """A list may pair a picture with itself. A matrix ignores such cells in any case."""
        pairs = self.fold.pairs
        if pairs is None:
            return self.fold
        query_pictures, target_pictures = sample_codes(*self.trial.sample_tables(self.fold))
        are_distinct = query_pictures[pairs["query"]] != target_pictures[pairs["target"]]
        return self.fold if are_distinct.all() else replace(self.fold, pairs=pairs[are_distinct])

    def _match(self, probes_of: _SampleSelector, targets_of: _SampleSelector) -> None:
        """Score the fold's matrix or pairs, and keep the two sides of each search for later."""
        fold = self.fold
        query = probes_of(fold.query)
        is_same = fold.is_one_set and targets_of is probes_of
        target = query if is_same else targets_of(fold.target)
        self.fingerprints += [_fingerprint_features(query), _fingerprint_features(target)]
        if fold.pairs is None:
            self._match_all(query, target)
        else:
            self._match_pairs(query, target, fold.pairs)
        for probes, gallery in fold.searches:
            search = probes_of(probes), targets_of(gallery)
            self.fingerprints += map(_fingerprint_features, search)
            self._to_search.append(search)

    def _sample_selector(self, features: xr.Dataset, rows: Array) -> _SampleSelector:
        """A function from some of these rows to their samples' features.

        If a template has a row of its own, it is pooled here, once for all selections.
        """
        pooling = self.trial.pooling(self.contender)
        templates = Templates.of(table_of(features))
        are_images = templates.are_single_images and pooling == "scores"
        if are_images or not has_pooled_rows(stored_comparator(features), pooling):
            return lambda some: select(features, rows.searchsorted(some))
        samples = pool_templates(features, templates, pooling)
        return lambda some: select(samples, pd.unique(templates.owners[rows.searchsorted(some)]))

    def _scores_place(self, kind: str) -> Location | None:
        """Where to store scores of this kind, if anywhere. Earlier ones in the way move aside."""
        place = self.folder / SCORES
        if self.trial.options.store_scores:
            retire(place, keep_kind=kind)
            return place
        retire(place)  # Or an earlier run's scores would pass for this one's.
        return None

    def _match_all(self, query: xr.Dataset, target: xr.Dataset) -> None:
        self._scores = match_features(query, target, self._scores_place("scores"))

    def _match_pairs(self, query: xr.Dataset, target: xr.Dataset, pairs: pd.DataFrame) -> None:
        place = self._scores_place("pair scores")
        scores = match_pairs(query, target, pairs, place, failures=self.fold.failures)
        self.fingerprints.append(fingerprint(pairs[[*SIDES, "genuine"]]))
        self.scored_pairs = scored_pairs(scores)

    def _calibrate(self, model: Model | None) -> None:
        """Learn thresholds from the dev faces, and bring the model's own calibration up to date.

        Only a model that this run wrote keeps a calibration, and that is of single images.
        """
        faces = self.trial.faces
        fold = self.fold
        protocol = self.trial.protocol
        own_model = model if MODEL in self.contender.written_stores else None
        is_for_use = len(protocol.folds) == 1  # Of several folds' models, none is.
        with self.step("calibrate"):
            if len(fold.dev):
                features = self.encode(model, fold.dev, self.folder / DEV)
                dev = self._sample_selector(features, fold.dev)(fold.dev)
                dev_fingerprint = fingerprint(_fingerprint_features(dev), table_of(dev))
                self.fingerprints.append(dev_fingerprint)
                if own_model and "template" not in protocol.table:
                    # A model for later use must also meet degraded copies of the dev faces.
                    dev_faces = select(faces, fold.dev) if is_for_use else None
                    self.calibration = calibrate_on_features(
                        own_model, dev, dev_fingerprint, dev_faces
                    )
                    return
                self._to_calibrate_on = dev
            if own_model:
                # Without faces, this only removes the calibration of an earlier run.
                dev_rows = fold.dev if is_for_use else fold.dev[:0]
                may_use_training = is_for_use and not protocol.shares_subjects
                training_rows = fold.train if may_use_training else fold.train[:0]
                calibrate_by_default(
                    own_model, select(faces, dev_rows), select(faces, training_rows)
                )

    def evaluate(self) -> None:
        """Count the errors of the matrix and of the searches."""
        with self.step("evaluate"):
            if self._to_calibrate_on is not None:
                self.calibration = calibration_of(self._to_calibrate_on)
            request = self.request
            if self._scores is not None:
                key = fingerprint(self.fingerprints)
                matrix = score_matrix(self._scores)
                if self.fold.is_one_set:  # Degraded copies of the targets are no probes to rank.
                    matrix = replace(matrix, identification=False)
                self.evaluation = evaluate_matrix(
                    matrix,
                    self.trial.masks,
                    replace(request, gallery_sizes=False) if self.fold.searches else request,
                    stage=f"evaluate {self._scores.attrs['method']}",
                    checkpoints=Checkpoints(Scratch(self.folder / CHECKPOINTS), key),
                )
            # A mask file has the shape of the verification scores.
            rules = {n: rule for n, rule in self.trial.masks.items() if not names_a_file(rule)}
            request = Request(
                seed=request.seed, gallery_sizes=request.gallery_sizes, suspects=False
            )
            for probes, gallery in self._to_search:
                matrix = score_matrix(match_features(probes, gallery))
                stage = f"search {probes.attrs['method']}"
                self.searches.append(evaluate_matrix(matrix, rules, request, stage=stage))
        for job in self.degraded.values():
            job.calibration = self.calibration
            with self.timed("degrade"):
                job.evaluate()
        self._scores = None
        self._to_calibrate_on = None
        self._to_search.clear()


@dataclass(eq=False)
class FusionJob(Job):
    """A fusion on one fold. It is scored after its members, whose models and figures it leaves."""

    members: list[Job] = field(default_factory=list)
    _weights: Weights = field(init=False)
    _member_models: list[Model | None] = field(init=False)

    @property
    def shares(self) -> dict[str, Any]:
        """Each member's share of the sum, by its label."""
        labels = [job.contender.label for job in self.members]
        return dict(zip(labels, self._weights.shares, strict=True))

    def _held_out_folders(self) -> list[Location]:
        if len(self.fold.dev):
            return super()._held_out_folders()
        folders = []
        for number, job in enumerate(self.members):
            folders.append(self._member_folder(number))
            if job.contender.learns:
                folders.append(self._member_folder(number) / DEV)
        return folders

    def train(self, similar_model: Model | None) -> Model | None:
        """Learn the weights. The fusion is a model only if all its members are."""
        self._member_models = [
            Model.open(job.model_record[0]) if job.model_record else None for job in self.members
        ]
        self._weights = self._weigh_on_dev() if len(self.fold.dev) else self._weigh_on_training()
        models = [model for model in self._member_models if model]
        if len(models) < len(self.members):
            return None
        alignment = self.trial.faces.attrs["alignment"]
        return fused_model(models, self._weights, list(self.shares), alignment, self.folder / MODEL)

    def encode(self, model: Model | None, rows: Array, folder: Location) -> xr.Dataset:
        members = self._encode_members(rows, is_dev=folder != self.folder)
        return fused_features(members, self._weights, folder / FEATURES)

    def encode_degraded(self, model: Model | None, name: str) -> xr.Dataset:
        members = [
            job.encode_degraded(member_model, name)
            for job, member_model in zip(self.members, self._member_models, strict=True)
        ]
        return fused_features(members, self._weights, self.folder / DEGRADED / name / FEATURES)

    def _member_folder(self, number: int) -> Location:
        return self.folder / f"member-{number + 1}"

    def _encode_members(self, rows: Array, is_dev: bool) -> list[xr.Dataset]:
        """The members' features, from the stores that their own jobs have written."""
        features = []
        for job, model in zip(self.members, self._member_models, strict=True):
            folder = job.folder / DEV if is_dev else job.folder
            features.append(self._encode_member(job, model, rows, self.fold.train, folder))
        return features

    def _encode_member(
        self, job: Job, model: Model | None, rows: Array, training_rows: Array, folder: Location
    ) -> xr.Dataset:
        return job.contender.encode(model, self.trial.faces, rows, training_rows, folder / FEATURES)

    def _weigh_on_dev(self) -> Weights:
        dev = self.fold.dev
        chosen = dev.searchsorted(self._sample_rows(dev, MOST_FACES, MOST_EACH))
        features = [select(each, chosen) for each in self._encode_members(dev, is_dev=True)]
        return Weights.of(features, features)

    def _weigh_on_training(self) -> Weights:
        """Learn the weights on training subjects whom no member was trained on.

        A member that learns is trained once more without those subjects, as a stand-in. The
        weights are then carried over to its real model by comparing the scales of the two.
        """
        train = self.fold.train
        table = self.trial.protocol.table.iloc[train]
        is_held_out = np.all([job.contender.is_unseen(table) for job in self.members], axis=0)
        if mated_subjects(table[is_held_out]) < FEWEST_SUBJECTS:
            raise DistlbpError(
                f"The weights of {self.contender.label} take at least {FEWEST_SUBJECTS} subjects "
                "with two or more images, who are not tested and whom no given model was trained "
                "on. Give some the split dev."
            )
        any_learns = any(job.contender.learns for job in self.members)
        if any_learns:
            unseen_subjects = table["subject"][is_held_out]
            is_held_out[is_held_out] = held_out(unseen_subjects, _FUSION_ONE_IN, self.trial.seed)
        kept_rows = train[~is_held_out]
        weight_rows = self._sample_rows(train[is_held_out], MOST_FACES, MOST_EACH)
        scale_rows = weight_rows
        if any_learns:
            scale_rows = self._sample_rows(kept_rows, _SCALE_FACES, _SCALE_FACES_EACH)
        rows = np.union1d(weight_rows, scale_rows)
        for_weights = []
        real_scales = []
        stand_in_scales = []
        for number, job in enumerate(self.members):
            folder = self._member_folder(number)
            model = stand_in = self._member_models[number]
            if job.contender.learns:
                faces = select(self.trial.faces, kept_rows)
                stand_in = job.contender.train(faces, folder / MODEL, self.trial.seed, None)
            features = self._encode_member(job, stand_in, rows, kept_rows, folder)
            for_weights.append(select(features, rows.searchsorted(weight_rows)))
            for_scale = select(features, rows.searchsorted(scale_rows))
            stand_in_scales.append(for_scale)
            if job.contender.learns:
                for_scale = self._encode_member(job, model, scale_rows, train, folder / DEV)
            real_scales.append(for_scale)
        return Weights.of(for_weights, real_scales, stand_in_scales if any_learns else None)

    def _sample_rows(self, rows: Array, most: int, most_each: int) -> Array:
        subjects = self.trial.protocol.table["subject"].iloc[rows]
        return rows[spread_sample(subjects, most, most_each)]


def _fingerprint_features(features: xr.Dataset) -> str:
    """Covers the rows, and the code that scores them."""
    plug_ins = source_fingerprints(stored_comparator(features))
    values = values_fingerprint(features["feature"])
    return fingerprint(REVISION, features.attrs["model"], values, *plug_ins)


def _time_one_probe(model: Model, probes: xr.Dataset, gallery: xr.Dataset) -> float:
    """Median processor time to encode one aligned face and search a gallery held in memory.

    Of a very large gallery a part is searched, and the time scaled up.
    """
    feature = gallery["feature"]
    most_rows = _TIMED_GALLERY_BYTES // (feature.shape[1] * feature.dtype.itemsize)
    rows = read_rows(gallery, "feature", slice(most_rows))
    prepared = model.comparator.prepare(rows)
    few = select(probes, np.arange(count_samples(probes))[:_TIMED_PROBES])
    times = []
    # Placing a mesh is part of a probe's time.
    faces = face_block(few.drop_vars("mesh", errors="ignore"), colour=model.colour)
    for row in range(count_samples(few)):
        start = time.thread_time()
        encoded = model.encode(faces[row : row + 1])
        middle = time.thread_time()
        model.comparator.compare(encoded, prepared).argmax()
        times.append((middle - start, time.thread_time() - middle))
    encoding, searching = np.median(times, axis=0)
    return float(encoding + searching * count_samples(gallery) / len(rows))
