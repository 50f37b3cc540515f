"""A contender on one fold, and its figures over all folds."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.evaluation import Evaluation, ScoreMatrix, best_threshold, evaluate_matrix
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.evaluation.masks import names_a_file
from distlbp.experiment.averages import accuracy_of_folds, mean_of_folds, mean_of_searches
from distlbp.experiment.contenders import Contender
from distlbp.experiment.preparation import Prepared
from distlbp.experiment.protocols import Fold
from distlbp.faces import FaceBlock
from distlbp.fingerprints import fingerprint
from distlbp.locations import Location
from distlbp.runtime.progress import as_part
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.evaluate import PairScores, evaluate_listed
from distlbp.stages.match import REVISION, match
from distlbp.stages.match_pairs import SIDES, match_pairs, score_pairs
from distlbp.stages.model import Model
from distlbp.stages.pooling import has_pooled_rows, pooled
from distlbp.stages.templates import Templates, renumbered
from distlbp.stages.tiles import computed_matrix, stored_matrix
from distlbp.stores.building import retire
from distlbp.stores.faces import landmarks_in_box
from distlbp.stores.features import Features
from distlbp.stores.runs import CHECKPOINTS, FEATURES, MODEL, SCORES
from distlbp.stores.samples import Samples
from distlbp.stores.scratch import Scratch

_TIMED_PROBES, _TIMED_GALLERY_BYTES = 16, 2**26


@dataclass(eq=False)
class Job:
    """`run` leaves the model's path and fingerprint, and an evaluation or listed pairs' scores."""

    contender: Contender
    prepared: Prepared
    fold: Fold
    folder: Location
    #: What tells it from the other jobs of its method, beside its progress.
    title: str
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    model: tuple[str, str] | None = None
    evaluation: Evaluation = field(init=False)
    listed: PairScores = field(init=False)
    searches: list[Evaluation] = field(default_factory=list)
    seconds_per_probe: float | None = None

    def run(self, like: Model | None) -> Model | None:
        faces, fold, protocol = self.prepared.faces, self.fold, self.prepared.protocol
        with as_part(self.title):
            with self.timed("train"):
                training = faces.take(fold.train)
                model = self.contender.model(
                    training, self.folder / MODEL, self.prepared.seed, like
                )
            with self.timed("encode"):
                pooling, place = self.prepared.pooling(self.contender), self.folder / FEATURES
                stored = self.contender.features(model, faces, fold, place, pooling)
                samples = self._sampler(Features.open(stored), pooling)
            query, target = samples(fold.query), samples(fold.target)
            if fold.pairs is None:
                self._evaluate(query, target)
            else:
                with self.timed("match"):
                    self._match(computed_matrix(query, target), fold.pairs, query.samples.attrs)
            for sides in fold.searches:
                self._search(*map(samples, sides))
            if model and protocol.searches_training and fold is protocol.folds[-1]:
                probes, gallery = faces.take(fold.query), target.samples
                self.seconds_per_probe = _seconds_per_probe(model, probes, gallery)
        if model:
            path = self.contender.model_path(self.folder / MODEL)
            self.model = path.url, model.dataset.attrs["fingerprint"]
        return model

    def _sampler(self, features: Features, pooling: str) -> Callable[[Array], Features]:
        """From some of the fold's faces to their features. Templates are pooled only once."""
        place, templates = self.fold.tested.searchsorted, Templates.of(features.samples.table)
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
        self.listed = PairScores(
            scores, matrix.query, matrix.target, rows, pairs["genuine"].to_numpy()
        )

    def _evaluate(self, query: Features, target: Features) -> None:
        prepared, place = self.prepared, self.folder / SCORES
        if prepared.experiment.store_scores:
            retire(place, keep_kind="scores")
            with self.timed("match"):
                matrix = stored_matrix(match(query, target, place))
        else:
            retire(place)  # Or an earlier run's scores would pass for this one's.
            matrix = computed_matrix(query, target)
        rows = query.samples.rows, target.samples.rows
        scores = fingerprint(REVISION, query.samples.attrs["fingerprint"], rows)
        with self.timed("evaluate"):
            self.evaluation = evaluate_matrix(
                matrix,
                prepared.masks,
                by=prepared.experiment.by,
                intervals=prepared.experiment.intervals and len(prepared.protocol.folds) == 1,
                seed=prepared.seed,
                stage=f"evaluate {query.samples.attrs['method']}",
                checkpoints=Checkpoints(Scratch(self.folder / CHECKPOINTS), scores),
            )

    def _search(self, probes: Features, gallery: Features) -> None:
        # A mask file has the shape of the verification scores.
        rules = {name: rule for name, rule in self.prepared.masks.items() if not names_a_file(rule)}
        with self.timed("evaluate"):
            stage = f"search {probes.samples.attrs['method']}"
            self.searches.append(
                evaluate_matrix(computed_matrix(probes, gallery), rules, stage=stage)
            )

    def with_searches(self, figures: dict[str, Any]) -> dict[str, Any]:
        searched = [each.to_json()["masks"] for each in self.searches]
        for name in searched[0] if searched else ():
            found = [masks[name]["identification"] for masks in searched]
            figures["masks"][name]["identification"] = (
                mean_of_searches(found, sum, "In a gallery: ") if len(found) > 1 else found[0]
            )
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
        evaluation = evaluate_listed(
            listed,
            prepared.masks,
            by=prepared.experiment.by,
            intervals=prepared.experiment.intervals,
            seed=prepared.seed,
        )
    return accuracy | first.with_searches(evaluation.to_json()), evaluation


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
