"""The threshold below which a probe is "unknown", from the best scores of people not enrolled."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.fingerprints import fingerprint
from distlbp.gallery.duplicates import pairs_with_others, scores_without_duplicates
from distlbp.gallery.encoding import GalleryInput
from distlbp.gallery.hits import Duplicate
from distlbp.gallery.index import Selection
from distlbp.gallery.ranking import Part, keys_and_ids
from distlbp.gallery.shards import Shard, keys_of, quality_of, subject_keys
from distlbp.gallery.stand_ins import EntryCache, Nearest, Sample
from distlbp.gallery.state import State
from distlbp.images.quality_range import QualityRange
from distlbp.kernels.comparator import Comparator
from distlbp.locations import Location, cache_folder
from distlbp.stages.calibrate import FEWEST_FALSE_ACCEPTS
from distlbp.stores.chunks import intact_json, read_checked, write_checked, write_json
from distlbp.variables import QUALITY_COLUMNS

#: What is known of so many calibrations stays in memory.
_MOST_CALIBRATIONS = 256


class Operating(NamedTuple):
    """When a probe gets an identity, and a note that says so.

    It takes a score of at least `threshold`, if there is one, and a face within `quality`.
    """

    threshold: float | None
    quality: QualityRange | None
    note: str
    duplicates: list[Duplicate]


@dataclass(frozen=True)
class StrangerScores:
    """The best scores that images of people who are not enrolled reach among some entries.

    Attributes
    ----------
    scores : float32, descending
    weights : of each score. A person's scores share a weight of 1.
    are_enrolled : enrolled subjects stood in for strangers, each without their own entries
    duplicates : for each two of those subjects that were left out as probably one person, the id
        of an entry of each, and their score. Names would outlast a removal in a reader's cache.
    quality : the range of those images, or None for imported embeddings
    """

    scores: Array
    weights: Array
    are_enrolled: bool
    duplicates: list[tuple[int, int, float]] = field(default_factory=list)
    quality: QualityRange | None = None

    @classmethod
    def of(cls, people: Array, scores: Array, **fields: Any) -> "StrangerScores":
        """`people` has a key for the person of each score."""
        _, person, counts = np.unique(people, return_inverse=True, return_counts=True)
        weights = 1 / counts[person]
        order = np.lexsort((-weights, -scores))
        return cls(scores[order].astype(np.float32), weights[order], **fields)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "StrangerScores":
        return cls(
            np.array(record["scores"], np.float32),
            np.array(record["weights"], np.float64),
            record["are_enrolled"],
            record["duplicates"],
            record["quality"] and QualityRange(**record["quality"]),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"scores": self.scores.tolist(), "weights": self.weights.tolist()}

    @cached_property
    def _running_weights(self) -> Array:
        return self.weights.cumsum()

    def threshold(self, fpir: float) -> tuple[float | None, str]:
        """The threshold that keeps this FPIR, or None with too few people, and a note about it."""
        people = round(self.weights.sum())
        needed = math.ceil(round(FEWEST_FALSE_ACCEPTS / fpir, 6))
        kind = "enrolled subjects" if self.are_enrolled else "strangers"
        if people < needed:
            return None, (
                f"No identities are given: calibrating an FPIR of {fpir:g} takes {needed:,} "
                f"people, however many images each has, and there are {people:,} {kind} that can "
                "serve (the model's training subjects cannot). Pass `strangers` with more "
                "people, a higher `fpir`, or a `threshold`."
            )
        # Of n + 1 people, the next stranger is as likely as any to be among the highest. Enrolled
        # subjects are scored with each other, so their highest scores come in twos.
        allowed_weight = fpir * (people + 1) - (2 if self.are_enrolled else 1)
        accepted = self._running_weights[:-1].searchsorted(allowed_weight + 1e-6, "right")
        threshold = float(np.nextafter(self.scores[accepted], np.float32(np.inf)))
        return threshold, (
            f"A probe is named if its best score is at least {threshold:.7g}. That threshold is "
            f"calibrated to an FPIR of {fpir:g} on {len(self.scores):,} images of {people:,} "
            f"{kind}."
        )


class Calibrator:
    """Calibrates the selections of one gallery, and keeps what serves its next versions too.

    Scores are also stored: in the gallery, or if that cannot be written, in the user's cache.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._features = EntryCache(_read_features)
        self._quality = EntryCache(_read_quality)
        self._subjects = EntryCache(_read_subjects)
        #: By their names: those of this version, and the latest of any version.
        self._scores: dict[str, tuple[StrangerScores, list[Duplicate]]] = {}
        self._ranges: dict[str, QualityRange | None] = {}
        self._nearest: dict[str, Nearest] = {}

    def follow(self, state: State) -> None:
        """Go on to this version, and forget the features and names that it lacks."""
        if state.version != self._state.version:
            self._scores = {}
            self._ranges = {}
            for cache in (self._features, self._quality, self._subjects):
                cache.follow(state)
        self._state = state

    def at_threshold(self, selection: Selection, threshold: float) -> Operating:
        """For a threshold that the user gives. Nothing is searched."""
        if selection.name not in self._ranges:
            parts = selection.ranker.parts if self._state.has_model else []
            self._ranges[selection.name] = self._range_of(Sample.of(parts))
        note = f"A probe is named if its best score is at least {threshold:.7g}, as given."
        return Operating(threshold, self._ranges[selection.name], note, [])

    def on_enrolled(self, selection: Selection, fpir: float) -> Operating:
        """The selection's own subjects stand in, or if they are too few, the whole gallery's."""
        name = f"enrolled-{selection.name}"
        parts = selection.ranker.parts
        operating = self._operating(name, fpir, lambda: self._score_sample(name, selection, parts))
        if operating.threshold is not None or selection.rule is None or not parts:
            return operating
        name = f"everyone-{selection.name}"
        parts = [Part(shard) for shard in self._state.shards]
        return self._operating(name, fpir, lambda: self._score_sample(name, selection, parts))

    def on_strangers(
        self, selection: Selection, fpir: float, strangers: GalleryInput, skip_unreadable: bool
    ) -> Operating:
        name = f"strangers-{fingerprint(selection.name, strangers.fingerprint())}"
        return self._operating(
            name, fpir, lambda: self._score_strangers(selection, strangers, skip_unreadable)
        )

    def genuine_scores(self, sample: Sample, comparator: Comparator) -> Array:
        """The scores of the sample's genuine pairs."""
        if not len(sample.genuine_pairs):
            return np.empty(0, np.float32)
        rows = self._features.get(self._state, sample.genuine_pairs.T.ravel())
        return comparator.pairs(*np.split(rows, 2))

    def named(self, pairs: list[tuple[int, int, float]]) -> list[Duplicate]:
        """From two ids and a score to the two subjects, by descending score and then by name."""
        if not pairs:
            return []
        ids = np.array([pair[:2] for pair in pairs], np.int64)
        names = self._subjects.get(self._state, ids.ravel()).reshape(-1, 2).tolist()
        duplicates = [
            Duplicate((min(two), max(two)), pair[2]) for two, pair in zip(names, pairs, strict=True)
        ]
        return sorted(duplicates, key=lambda each: (-each.score, each.subjects))

    def _operating(self, name: str, fpir: float, score: Callable[[], StrangerScores]) -> Operating:
        if name not in self._scores:
            found = self._stored_or(name, score)
            _remember(self._scores, name, (found, self.named(found.duplicates)))
        scores, duplicates = self._scores[name]
        threshold, note = scores.threshold(fpir)
        if duplicates:
            pairs = some_of(" = ".join(each.subjects) for each in duplicates)
            note += (
                " These are probably one person under two names, and do not count as strangers to "
                f"each other: {pairs}."
            )
        return Operating(threshold, scores.quality, note, list(duplicates))

    def _stored_or(self, name: str, score: Callable[[], StrangerScores]) -> StrangerScores:
        state = self._state
        cache = _user_cache(state.location)
        for folder in (state.calibrations, cache):
            with suppress(DistlbpError):  # Another user may have stored it, for themselves alone.
                record = intact_json(folder / state.version / name)
                if record is not None:
                    return StrangerScores.from_json(record)
        scores = score()
        try:
            write_json(state.calibrations / state.version / name, scores.to_json())
        except DistlbpError:
            with suppress(DistlbpError):
                for version in set(cache.names()) - {state.version}:
                    (cache / version).remove()
                write_json(cache / state.version / name, scores.to_json())
        self._delete_if_outdated()
        return scores

    def _delete_if_outdated(self) -> None:
        """Delete what was just stored, if a writer's cleaning up may have come before it."""
        state = self._state
        latest = State.read(state.location, state)
        with suppress(DistlbpError):
            for name in {state.version, state.lineage} - {latest.version, latest.lineage}:
                (state.calibrations / name).remove()

    def _score_sample(self, name: str, selection: Selection, parts: list[Part]) -> StrangerScores:
        """Search for a sample of these parts, each image without its own subject and duplicate."""
        sample = Sample.of(parts)
        quality = self._range_of(sample)
        if not len(sample.ids):
            return StrangerScores(np.empty(0, np.float32), np.empty(0), True, quality=quality)
        nearest = self._updated_nearest(name, selection, sample)
        pairs = pairs_with_others(nearest.candidates, sample.ids, sample.subjects)
        genuine = self.genuine_scores(sample, selection.ranker.comparator)
        scores, duplicates = scores_without_duplicates(pairs, genuine)
        return StrangerScores.of(
            sample.subjects[scores.index],
            scores.to_numpy(),
            are_enrolled=True,
            duplicates=id_pairs(duplicates),
            quality=quality,
        )

    def _updated_nearest(self, name: str, selection: Selection, sample: Sample) -> Nearest:
        """Those of the whole gallery are stored too, for the first search after an enrolment."""
        state = self._state
        location = state.calibrations / state.lineage / f"nearest-{name}"
        earlier = self._nearest.get(name)
        if earlier is None:
            try:
                earlier = Nearest.from_bytes(read_checked(location)[0])
            except DistlbpError:
                earlier = Nearest.nothing()
        # In one pass over the shards, the genuine pairs too.
        ids = np.concatenate([sample.ids, sample.genuine_pairs.ravel()])
        features = self._features.get(state, ids)[: len(sample.ids)]
        nearest = earlier.updated(state, selection.ranker, sample.ids, features)
        _remember(self._nearest, name, nearest)
        if selection.rule is None:
            with suppress(DistlbpError):
                write_checked(location, nearest.to_bytes())
        return nearest

    def _score_strangers(
        self, selection: Selection, strangers: GalleryInput, skip_unreadable: bool
    ) -> StrangerScores:
        """Search for those of the strangers that are neither selected nor known from training."""
        ranker = selection.ranker
        enrolled, _ = keys_and_ids(ranker.parts)
        model = self._state.model
        # By person and image, so that an image that is given twice counts once.
        best: dict[tuple[int, int], float] = {}
        measures = []
        batches = strangers.in_batches("calibrate", ranker.batch_size(1), skip_unreadable)
        for columns, features in batches:
            table = pd.DataFrame(columns)
            usable = table[table["failure"] == ""]
            keys = keys_of(model.mark_seen(usable) if model else usable)
            is_new = ~keys["is_seen"]
            for name in ("image", "subject"):
                is_new &= ~np.isin(keys[name], enrolled[name])
            # Without a name, each picture stands for a person.
            pictures = usable.get("original", usable["digest"])
            names = usable["subject"].where(usable["subject"] != "", pictures)
            people = subject_keys(names.tolist())[is_new]
            images = keys["image"][is_new]
            for probe, score, _, _ in ranker.candidates(features[is_new], 1).tolist():
                best[people[probe], images[probe]] = score
            measures.append(quality_of(usable[is_new]))
        people = np.array([person for person, _ in best], np.uint64)
        quality = QualityRange.of(pd.concat(measures), model.alignment) if model else None
        scores = np.array(list(best.values()))
        return StrangerScores.of(people, scores, are_enrolled=False, quality=quality)

    def _range_of(self, sample: Sample) -> QualityRange | None:
        model = self._state.model
        if model is None:
            return None
        if not len(sample.ids):
            return QualityRange.ordinary(model.alignment)
        measures = self._quality.get(self._state, sample.ids)
        return QualityRange.of(dict(zip(QUALITY_COLUMNS, measures.T, strict=True)), model.alignment)


def id_pairs(pairs: pd.DataFrame) -> list[tuple[int, int, float]]:
    """The rows of `pairs_with_others` as `Calibrator.named` takes them."""
    columns = (pairs[name].tolist() for name in ("id", "other_id", "score"))
    return list(zip(*columns, strict=True))


def _remember(cache: dict[str, Any], name: str, value: Any) -> None:
    cache[name] = value
    if len(cache) > _MOST_CALIBRATIONS:
        del cache[next(iter(cache))]


def _user_cache(gallery: Location) -> Location:
    return Location.of(cache_folder()) / "calibrations" / fingerprint(gallery.url)


def _read_features(shard: Shard, rows: Array) -> Array:
    return shard.take(rows)


def _read_quality(shard: Shard, rows: Array) -> Array:
    """float64 (rows, `QUALITY_COLUMNS`), NaN where an entry was not measured."""
    return quality_of(shard.table().iloc[rows]).to_numpy()


def _read_subjects(shard: Shard, rows: Array) -> Array:
    return shard.table()["subject"].iloc[rows].to_numpy(object)
