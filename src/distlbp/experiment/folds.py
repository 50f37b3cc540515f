"""One method through every fold of a protocol."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.evaluation import Evaluation, best_threshold, evaluate_matrix
from distlbp.evaluation.checkpoints import Checkpoints
from distlbp.experiment.averages import accuracy_of_folds, mean_of_folds
from distlbp.experiment.preparation import Prepared
from distlbp.experiment.probe_time import seconds_per_probe
from distlbp.experiment.protocols import Fold
from distlbp.experiment.settings import Experiment
from distlbp.locations import Location
from distlbp.methods.base import Method
from distlbp.runtime.progress import as_part
from distlbp.stages.embeddings import Embeddings
from distlbp.stages.encode import encode
from distlbp.stages.evaluate import evaluate_listed
from distlbp.stages.match import REVISION, match
from distlbp.stages.match_pairs import match_pairs
from distlbp.stages.model import Model
from distlbp.stages.tiles import computed_matrix, stored_matrix
from distlbp.stages.train import train
from distlbp.stores.building import retire
from distlbp.stores.faces import INSPECTION_COLUMNS
from distlbp.stores.features import Features
from distlbp.stores.fingerprints import fingerprint
from distlbp.stores.runs import CHECKPOINTS, FEATURES, MODEL, SCORES, fold_folders
from distlbp.stores.scratch import Scratch


@dataclass
class MethodRun:
    method: Method | Embeddings
    prepared: Prepared
    experiment: Experiment
    out: Location
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The fingerprint of each fold's model, by which the report knows it again.
    models: list[str] = field(default_factory=list)

    def results(self) -> tuple[dict[str, Any], Evaluation | None]:
        """The method's object of ``results.json``, and what a paired comparison needs."""
        protocol = self.prepared.protocol
        if protocol.name == "pairs":
            described, evaluation = self._listed_pairs()
        elif protocol.name == "kfold":
            described, evaluation = self._cross_validation(), None
        else:
            ((fold, folder, _),) = self._folds()
            _, features = self._features(fold, folder)
            evaluation = self._matrix(fold, features, folder, self.experiment.intervals)
            described = evaluation.to_json()
        seconds = {stage: round(spent, 2) for stage, spent in self.seconds.items()}
        facts = {"parameters": self.method.parameters, "models": self.models, "seconds": seconds}
        return described | facts, evaluation

    def _folds(self) -> Iterator[tuple[Fold, Location, str]]:
        folds = self.prepared.protocol.folds
        folders = fold_folders(self.out, self.method.name, len(folds))
        for number, (fold, folder) in enumerate(zip(folds, folders, strict=True), 1):
            yield fold, folder, f"fold {number}/{len(folds)}"

    def _features(self, fold: Fold, folder: Location) -> tuple[Model | None, Features]:
        """Train, and encode the faces of `fold.tested`."""
        faces, seed = self.prepared.faces, self.experiment.seed
        if isinstance(self.method, Embeddings):
            tested = faces.take(fold.tested)
            table = tested.table.drop(columns=INSPECTION_COLUMNS)
            with self._timed("encode"):
                stored = self.method.store(tested.rows, table, folder / FEATURES)
                return None, Features.open(stored)
        with self._timed("train"):
            trained = train(faces.take(fold.train), folder / MODEL, self.method, seed=seed)
            model = Model.open(trained)
        self.models.append(trained.attrs["fingerprint"])
        with self._timed("encode"):
            return model, Features.open(encode(model, faces.take(fold.tested), folder / FEATURES))

    def _matrix(
        self, fold: Fold, features: Features, folder: Location, intervals: bool
    ) -> Evaluation:
        query, target = (
            features.take(fold.tested.searchsorted(r)) for r in (fold.query, fold.target)
        )
        if self.experiment.store_scores:
            retire(folder / SCORES, keep_kind="scores")
            with self._timed("match"):
                matrix = stored_matrix(match(query, target, folder / SCORES))
        else:
            retire(folder / SCORES)  # Or an earlier run's scores would pass for this one's.
            matrix = computed_matrix(query, target)
        rows = query.samples.rows, target.samples.rows
        scores = fingerprint(REVISION, features.samples.attrs["fingerprint"], rows)
        with self._timed("evaluate"):
            return evaluate_matrix(
                matrix,
                self.prepared.masks,
                by=self.experiment.by,
                intervals=intervals,
                seed=self.experiment.seed,
                stage=f"evaluate {self.method.name}",
                checkpoints=Checkpoints(Scratch(folder / CHECKPOINTS), scores),
            )

    def _cross_validation(self) -> dict[str, Any]:
        evaluations = []
        for fold, folder, part in self._folds():
            with as_part(part):
                model, features = self._features(fold, folder)
                evaluations.append(self._matrix(fold, features, folder, intervals=False).to_json())
        gallery = features.take(fold.tested.searchsorted(fold.target))
        probe_time = model and seconds_per_probe(
            model, self.prepared.faces.take(fold.query), gallery
        )
        ranks = [each["masks"]["all"]["identification"]["rank_1"] for each in evaluations]
        return {
            **accuracy_of_folds([rank for rank in ranks if rank is not None]),
            "seconds_per_probe": probe_time,
            "masks": mean_of_folds([each["masks"] for each in evaluations]),
            "folds": evaluations,
        }

    def _listed_pairs(self) -> tuple[dict[str, Any], Evaluation]:
        table = self.prepared.faces.table.drop(columns=INSPECTION_COLUMNS)
        accuracies, pooled, tested = [], [], []
        for fold, folder, part in self._folds():
            assert fold.pairs is not None
            with as_part(part):
                scores = self._pair_scores(fold, fold.pairs, folder)
            query, target = table.iloc[fold.query], table.iloc[fold.target]
            genuine = query["subject"].to_numpy() == target["subject"].to_numpy()
            test = fold.pairs["is_test"].to_numpy()
            calibration = ~test
            threshold = best_threshold(scores[calibration], genuine[calibration])
            accuracies.append(float(np.mean((scores[test] >= threshold) == genuine[test])))
            # Each fold's model has its own scale, so scores are pooled relative to the threshold.
            pooled.append((scores[test] - threshold) / (scores[calibration].std() or 1))
            tested.append(fold.pairs[test])
        pairs = pd.concat(tested)
        with self._timed("evaluate"):
            evaluation = evaluate_listed(
                np.concatenate(pooled),
                table.iloc[pairs["query"]].reset_index(drop=True),
                table.iloc[pairs["target"]].reset_index(drop=True),
                self.prepared.masks,
                by=self.experiment.by,
                intervals=self.experiment.intervals,
                seed=self.experiment.seed,
            )
        return accuracy_of_folds(accuracies) | evaluation.to_json(), evaluation

    def _pair_scores(self, fold: Fold, pairs: pd.DataFrame, folder: Location) -> Array:
        _, features = self._features(fold, folder)
        positions = {side: fold.tested.searchsorted(pairs[side]) for side in ("query", "target")}
        retire(folder / SCORES, keep_kind="pair scores")
        with self._timed("match"):
            return match_pairs(features, pairs.assign(**positions), folder / SCORES)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start
