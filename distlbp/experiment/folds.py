"""A contender on one fold, and its figures over all folds."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.evaluation import (
    Calibration,
    Evaluation,
    Request,
    ScoreMatrix,
    best_threshold,
    evaluate_matrix,
)
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.masks import names_a_file
from distlbp.experiment.averages import (
    accuracy_of_folds,
    add_decisions,
    mean_of_folds,
    mean_of_searches,
)
from distlbp.experiment.contenders import Contender
from distlbp.experiment.preparation import Prepared
from distlbp.experiment.protocols import Fold
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location
from distlbp.runtime.progress import as_part
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.calibrate import calibrate_by_default, calibration_of, keep_calibration
from distlbp.stages.evaluate import PairScores, evaluate_listed
from distlbp.stages.match import REVISION, match_store
from distlbp.stages.match_pairs import SIDES, match_pairs, score_pairs
from distlbp.stages.model import Model
from distlbp.stages.pooling import has_pooled_rows, pooled
from distlbp.stages.templates import Templates, renumbered
from distlbp.stages.tiles import computed_matrix, stored_matrix
from distlbp.stores.building import retire
from distlbp.stores.faces import landmarks_in_box
from distlbp.stores.features import Features
from distlbp.stores.runs import CHECKPOINTS, DEV, FEATURES, MODEL, SCORES, STARTED
from distlbp.stores.samples import Samples
from distlbp.stores.scratch import Scratch

_TIMED_PROBES, _TIMED_GALLERY_BYTES = 16, 2**26


@dataclass(eq=False)
class Job:
    """A contender on one fold. `score` makes the stores, and `evaluate` counts the errors."""

    contender: Contender
    prepared: Prepared
    fold: Fold
    folder: Location
    #: What tells it from the other jobs of its method, beside its progress.
    title: str
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The model's path and fingerprint.
    model: tuple[str, str] | None = None
    #: Those within `folder` that hold its stores too.
    folders: list[Location] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    #: Of all the scores that `evaluate` will count.
    fingerprints: list[str] = field(default_factory=list)
    calibration: Calibration | None = None
    evaluation: Evaluation = field(init=False)
    listed: PairScores = field(init=False)
    searches: list[Evaluation] = field(default_factory=list)
    seconds_per_probe: float | None = None
    _waiting: list[Callable[[], None]] = field(default_factory=list)

    def score(self, like: Model | None) -> Model | None:
        faces, fold, protocol = self.prepared.faces, self.fold, self.prepared.protocol
        (self.folder / CHECKPOINTS / STARTED).write(b"")
        with as_part(self.title):
            with self.timed("train"):
                model = self.train(like)
            with self.timed("encode"):
                samples = self._sampler(self.encode(model, fold, ""), fold)
            query, target = samples(fold.query), samples(fold.target)
            self.fingerprints.append(query.samples.attrs["fingerprint"])
            if fold.pairs is None:
                self._match_all(query, target)
            else:
                with self.timed("match"):
                    self._match(computed_matrix(query, target), fold.pairs, query.samples.attrs)
            self._waiting += [partial(self._search, *map(samples, s)) for s in fold.searches]
            self._calibrate(model)
            if model and protocol.searches_training and fold is protocol.folds[-1]:
                probes, gallery = faces.take(fold.query), target.samples
                self.seconds_per_probe = _seconds_per_probe(model, probes, gallery)
        if model:
            path = self.contender.model_path(self.folder / MODEL)
            self.model = path.url, model.dataset.attrs["fingerprint"]
        return model

    def evaluate(self) -> None:
        with as_part(self.title), self.timed("evaluate"):
            while self._waiting:
                self._waiting.pop(0)()

    def train(self, like: Model | None) -> Model | None:
        training = self.prepared.faces.take(self.fold.train)
        return self.contender.model(training, self.folder / MODEL, self.prepared.seed, like)

    def encode(self, model: Model | None, fold: Fold, part: str) -> Features:
        faces, pooling = self.prepared.faces, self.prepared.pooling(self.contender)
        return Features.open(self.contender.features(model, faces, fold, self.place(part), pooling))

    def place(self, part: str) -> Location:
        """Where the features of the test go, or those of this part."""
        return self.folder / part / FEATURES if part else self.folder / FEATURES

    @property
    def request(self) -> Request:
        return replace(self.prepared.request, calibration=self.calibration)

    def _calibrate(self, model: Model | None) -> None:
        """Only a model that this run wrote keeps a calibration, and that is of single images."""
        faces, fold, protocol = self.prepared.faces, self.fold, self.prepared.protocol
        place = self.folder / MODEL
        own = model if self.contender.model_path(place) == place else None
        if len(fold.dev):
            self.folders.append(self.folder / DEV)
            with self.timed("calibrate"):
                features = self.encode(model, fold.development, DEV)
                dev = self._sampler(features, fold.development)(fold.dev)
                stamp = fingerprint(dev.samples.attrs["fingerprint"], dev.samples.table)
                self.fingerprints.append(stamp)
                if own and "template" not in faces.table:
                    self.calibration = keep_calibration(own, stamp, partial(calibration_of, dev))
                    return
                self._waiting.insert(0, partial(self._learn, dev))
        if own and len(protocol.folds) == 1 and (len(fold.dev) or not own.has_learnt):
            with self.timed("calibrate"):
                spare = fold.train[: 0 if protocol.shares_subjects else None]
                calibrate_by_default(own, faces.take(fold.dev), faces.take(spare))

    def _learn(self, dev: Features) -> None:
        self.calibration = calibration_of(dev)

    def _sampler(self, features: Features, fold: Fold) -> Callable[[Array], Features]:
        """From some of the fold's faces to their features. Templates are pooled only once."""
        pooling = self.prepared.pooling(self.contender)
        place, templates = fold.tested.searchsorted, Templates.of(features.samples.table)
        is_plain = templates.are_single_images and pooling == "scores"
        if is_plain or not has_pooled_rows(features.comparator, pooling):
            return lambda rows: features.take(place(rows))
        samples = pooled(features, templates, pooling)
        return lambda rows: samples.take(pd.unique(templates.owners[place(rows)]))

    def _match(self, matrix: ScoreMatrix, pairs: pd.DataFrame, attrs: dict[str, Any]) -> None:
        if self.prepared.experiment.store_scores:
            retire(self.folder / SCORES, keep_kind="pair scores")
            scores = match_pairs(matrix, pairs, self.folder / SCORES, attrs)["score"].to_numpy()
        else:
            retire(self.folder / SCORES)
            scores = score_pairs(matrix, pairs, attrs["method"])
        assert matrix.query is not None
        assert matrix.target is not None
        rows = pairs["query"].to_numpy(), pairs["target"].to_numpy()
        self.fingerprints.append(fingerprint(*rows, pairs["genuine"]))
        self.listed = PairScores(
            scores, matrix.query, matrix.target, rows, pairs["genuine"].to_numpy()
        )

    def _match_all(self, query: Features, target: Features) -> None:
        place = self.folder / SCORES
        if self.prepared.experiment.store_scores:
            retire(place, keep_kind="scores")
            with self.timed("match"):
                matrix = stored_matrix(match_store(query, target, place))
        else:
            retire(place)  # Or an earlier run's scores would pass for this one's.
            matrix = computed_matrix(query, target)
        rows, attrs = (query.samples.rows, target.samples.rows), query.samples.attrs
        scores = fingerprint(REVISION, attrs["fingerprint"], rows)
        self._waiting.append(partial(self._count, matrix, attrs["method"], scores))

    def _count(self, matrix: ScoreMatrix, method: str, scores: str) -> None:
        prepared = self.prepared
        self.evaluation = evaluate_matrix(
            matrix,
            prepared.masks,
            self.request,
            intervals=prepared.experiment.intervals and len(prepared.protocol.folds) == 1,
            gallery_sizes=prepared.experiment.gallery_sizes and not self.fold.searches,
            stage=f"evaluate {method}",
            checkpoints=Checkpoints(Scratch(self.folder / CHECKPOINTS), scores),
        )

    def _search(self, probes: Features, gallery: Features) -> None:
        # A mask file has the shape of the verification scores.
        rules = {name: rule for name, rule in self.prepared.masks.items() if not names_a_file(rule)}
        sizes, stage = self.request.gallery_sizes, f"search {probes.samples.attrs['method']}"
        request = Request(seed=self.prepared.seed, gallery_sizes=sizes, suspects=False)
        matrix = computed_matrix(probes, gallery)
        self.searches.append(evaluate_matrix(matrix, rules, request, stage=stage))

    def with_searches(self, figures: dict[str, Any]) -> dict[str, Any]:
        searched = [each.to_json()["masks"] for each in self.searches]
        for name in searched[0] if searched else ():
            found = [masks[name]["identification"] for masks in searched]
            figures["masks"][name]["identification"] = (
                mean_of_searches(found, sum, "In a gallery: ") if len(found) > 1 else found[0]
            )
            if "gallery_sizes" in searched[0][name]:  # Of several galleries, the first.
                figures["masks"][name]["gallery_sizes"] = searched[0][name]["gallery_sizes"]
        return figures

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start


def over_folds(jobs: Sequence[Job]) -> tuple[dict[str, Any], Evaluation | None]:
    """The figures of one contender and seed, and what a paired comparison needs."""
    if jobs[0].fold.pairs is not None:
        return _of_pairs(jobs)
    folds: list[Any] = [job.with_searches(job.evaluation.to_json()) for job in jobs]
    if len(jobs) == 1:
        return folds[0], jobs[0].evaluation
    figures: dict[str, Any] = {
        "masks": mean_of_folds([fold["masks"] for fold in folds]),
        "folds": folds,
    }
    add_decisions(figures, folds)
    if jobs[0].prepared.protocol.searches_training:
        ranks = [fold["masks"]["all"]["identification"]["rank_1"] for fold in folds]
        figures |= accuracy_of_folds([rank for rank in ranks if rank is not None])
        figures["seconds_per_probe"] = jobs[-1].seconds_per_probe
    return figures, None


def _of_pairs(jobs: Sequence[Job]) -> tuple[dict[str, Any], Evaluation]:
    first, prepared = jobs[0], jobs[0].prepared
    assert first.fold.pairs is not None
    accuracy, listed = _at_thresholds(jobs) if "is_test" in first.fold.pairs else ({}, first.listed)
    with first.timed("evaluate"):
        request = replace(first.request, gallery_sizes=False)
        # Pooled scores are on no fold's own scale, so each fold's decisions are counted apart.
        pooled = replace(request, calibration=None, threshold=None) if accuracy else request
        evaluation = evaluate_listed(listed, prepared.masks, pooled)
        figures = accuracy | first.with_searches(evaluation.to_json())
        if accuracy and request.fixed:
            folds: list[Any] = [_decisions(job, len(jobs) == 1) for job in jobs]
            add_decisions(figures, folds)
    return figures, evaluation


def _decisions(job: Job, is_alone: bool) -> dict[str, Any]:
    """The figures of a fold's test pairs at the fixed thresholds."""
    assert job.fold.pairs is not None
    test, listed = job.fold.pairs["is_test"].to_numpy(), job.listed
    rows = listed.rows[0][test], listed.rows[1][test]
    genuine = job.fold.pairs["genuine"].to_numpy()[test]
    tested = replace(listed, scores=listed.scores[test], rows=rows, genuine=genuine)
    request = replace(job.request, by=(), quality=(), gallery_sizes=False, suspects=False)
    request = replace(request, intervals=request.intervals and is_alone)
    return evaluate_listed(tested, job.prepared.masks, request).to_json()


def _at_thresholds(jobs: Sequence[Job]) -> tuple[dict[str, Any], PairScores]:
    """Each fold's model has its own scale, so scores are joined relative to its threshold."""
    accuracies, joined, labels = [], [], []
    tables: dict[str, list[pd.DataFrame]] = {side: [] for side in SIDES}
    rows: dict[str, list[Array]] = {side: [] for side in SIDES}
    for job in jobs:
        pairs, scores = job.fold.pairs, job.listed.scores
        assert pairs is not None
        test, genuine = pairs["is_test"].to_numpy(), pairs["genuine"].to_numpy()
        threshold = best_threshold(scores[~test], genuine[~test])
        accuracies.append(float(np.mean((scores[test] >= threshold) == genuine[test])))
        joined.append((scores[test] - threshold) / (scores[~test].std() or 1))
        labels.append(genuine[test])
        for side, table in zip(SIDES, (job.listed.query, job.listed.target), strict=True):
            used, places = renumbered(pairs[side].to_numpy()[test])
            rows[side].append(places.astype(np.int32) + sum(map(len, tables[side])))
            tables[side].append(table.iloc[used])
    query, target = (pd.concat(tables[side], ignore_index=True) for side in SIDES)
    both = np.concatenate(rows["query"]), np.concatenate(rows["target"])
    listed = PairScores(np.concatenate(joined), query, target, both, np.concatenate(labels))
    return accuracy_of_folds(accuracies), listed


def _seconds_per_probe(model: Model, probes: Samples, gallery: Samples) -> float:
    """Median processor time to encode one aligned face and search a gallery held in memory.

    Of a very large gallery a part is searched, and the time scaled up.
    """
    held = gallery.take(
        np.arange(len(gallery))[: _TIMED_GALLERY_BYTES // gallery.array.layout.row_bytes]
    )
    few = probes.take(np.arange(len(probes))[:_TIMED_PROBES])
    ((encoding, searching),) = map_tasks(f"time {model.method.name}", _time, [few], model, held)
    return float(encoding + searching * len(gallery) / len(held))


def _time(probes: Samples, model: Model, gallery: Samples) -> Array:
    prepared, times = model.comparator.prepare(gallery.array[gallery.rows]), []
    for image, landmarks in zip(probes.array[probes.rows], landmarks_in_box(probes), strict=True):
        start = time.thread_time()
        features = model.encode(FaceBlock(image[None], landmarks[None]))
        encoded = time.thread_time()
        model.comparator.compare(features, prepared).argmax()
        times.append((encoded - start, time.thread_time() - encoded))
    return np.asarray(np.median(times, axis=0))
