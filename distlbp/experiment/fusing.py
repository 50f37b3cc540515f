"""A fusion on one fold: its weights, its model and its features, from its members' jobs."""

from dataclasses import dataclass, field

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.experiment.folds import Job
from distlbp.experiment.protocols import Fold
from distlbp.locations import Location
from distlbp.stages.fusion import MOST_EACH, MOST_FACES, Weights, fused_features, fused_model
from distlbp.stages.held_out import FEWEST_SUBJECTS, held_out, mated_subjects, spread_sample
from distlbp.stages.model import Model
from distlbp.stores.features import Features
from distlbp.stores.runs import DEV, FEATURES, MODEL

_ONE_IN = 3
#: The training faces on which two models' scales are compared: in all, and of one subject.
_SCALE_FACES, _SCALE_EACH = 300, 8


@dataclass(eq=False)
class FusionJob(Job):
    """It scores once its members have. Their own models and figures stay as they are."""

    members: list[Job] = field(default_factory=list)
    weights: Weights = field(init=False)
    _models: list[Model | None] = field(init=False)

    def train(self, like: Model | None) -> Model | None:
        self._models = [job.model and Model.open(job.model[0]) for job in self.members]
        self.weights = self._on_dev() if len(self.fold.dev) else self._on_training()
        self.facts["weights"] = dict(
            zip((job.contender.label for job in self.members), self.weights.shares, strict=True)
        )
        if len(models := [each for each in self._models if each]) < len(self.members):
            return None
        names, alignment = list(self.facts["weights"]), self.prepared.faces.attrs["alignment"]
        return fused_model(models, self.weights, names, alignment, self.folder / MODEL)

    def encode(self, model: Model | None, fold: Fold, part: str) -> Features:
        return fused_features(self._of_members(fold, part), self.weights, self.place(part))

    def _of_members(self, fold: Fold, part: str) -> list[Features]:
        return [
            self._encode(job, model, fold, job.place(part))
            for job, model in zip(self.members, self._models, strict=True)
        ]

    def _encode(self, job: Job, model: Model | None, fold: Fold, place: Location) -> Features:
        faces = self.prepared.faces
        return Features.open(job.contender.features(model, faces, fold, place, "scores"))

    def _on_dev(self) -> Weights:
        chosen = self.fold.dev.searchsorted(self._some(self.fold.dev, MOST_FACES, MOST_EACH))
        held = [each.take(chosen) for each in self._of_members(self.fold.development, DEV)]
        return Weights.of(held, held)

    def _on_training(self) -> Weights:
        """A member that learns is trained once more, without the subjects that set the weights."""
        faces, train = self.prepared.faces, self.fold.train
        table, seed = faces.table.iloc[train], self.prepared.seed
        is_held = np.all([job.contender.is_unseen(table) for job in self.members], axis=0)
        if mated_subjects(table[is_held]) < FEWEST_SUBJECTS:
            raise DistlbpError(
                f"The weights of {self.contender.label} take at least {FEWEST_SUBJECTS} subjects "
                "with two or more images, who are not tested and whom no given model was trained "
                "on. Give some the split dev."
            )
        if learns := any(job.contender.learns for job in self.members):
            is_held[is_held] = held_out(table["subject"][is_held], _ONE_IN, seed)
        kept, rows = train[~is_held], self._some(train[is_held], MOST_FACES, MOST_EACH)
        scale = self._some(kept, _SCALE_FACES, _SCALE_EACH) if learns else rows
        both = np.union1d(rows, scale)
        held, used, stand_ins = [], [], []
        for number, (job, model) in enumerate(zip(self.members, self._models, strict=True), 1):
            folder, stand_in = self.folder / f"member-{number}", model
            self.folders.append(folder)
            if job.contender.learns:
                stand_in = job.contender.model(faces.take(kept), folder / MODEL, seed, None)
            features = self._encode(job, stand_in, Fold(kept, both, both), folder / FEATURES)
            held.append(features.take(both.searchsorted(rows)))
            stand_ins.append(features.take(both.searchsorted(scale)))
            used.append(stand_ins[-1])
            if job.contender.learns:
                self.folders.append(folder / DEV)
                place = folder / DEV / FEATURES
                used[-1] = self._encode(job, model, Fold(train, scale, scale), place)
        return Weights.of(held, used, stand_ins if learns else None)

    def _some(self, rows: Array, most: int, most_each: int) -> Array:
        return rows[spread_sample(self.prepared.faces.table["subject"].iloc[rows], most, most_each)]
