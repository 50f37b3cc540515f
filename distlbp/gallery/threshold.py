"""The threshold below which a probe is "unknown", from the best scores of people not enrolled."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError, some_of
from distlbp.gallery.duplicates import Duplicate, find_duplicates
from distlbp.gallery.encoding import GalleryInput
from distlbp.gallery.ranking import Ranker
from distlbp.gallery.shards import keys_of, subject_keys
from distlbp.runtime.progress import report
from distlbp.stages.calibrate import FEWEST_FALSE_ACCEPTS
from distlbp.stores.chunks import intact_json, write_json

MOST_ENROLLED_PROBES = 5000
#: More images of one person say little more about other people.
_MOST_PROBES_PER_SUBJECT = 16
_MOST_GENUINE_PAIRS = 200
#: A probe's own subject, the nearest other, and the next in case that one is a duplicate.
_NEIGHBOURS = 3


@dataclass(frozen=True)
class StrangerScores:
    """The best scores that images of people who are not enrolled reach in one gallery.

    Attributes
    ----------
    scores : float32, descending
    weights : of each score. A person's scores share a weight of 1.
    are_enrolled : enrolled subjects stood in for strangers, each without their own entries
    duplicates : the pairs of those subjects that were left out, as they are probably one person
    """

    scores: Array
    weights: Array
    are_enrolled: bool
    duplicates: list[Duplicate]

    @classmethod
    def of(
        cls, people: Array, scores: Array, are_enrolled: bool, duplicates: list[Duplicate]
    ) -> "StrangerScores":
        """`people` has a key for the person of each score."""
        _, person, counts = np.unique(people, return_inverse=True, return_counts=True)
        weights = 1 / counts[person]
        order = np.lexsort((-weights, -scores))
        return cls(scores[order].astype(np.float32), weights[order], are_enrolled, duplicates)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "StrangerScores":
        return cls(
            np.array(record["scores"], np.float32),
            np.array(record["weights"], np.float64),
            record["are_enrolled"],
            [Duplicate(tuple(subjects), score) for subjects, score in record["duplicates"]],
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"scores": self.scores.tolist(), "weights": self.weights.tolist()}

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
                f"people, or a higher `fpir`.{self._duplicates_note()}"
            )
        # Of n + 1 people, the next stranger is as likely as any to be among the highest. Enrolled
        # subjects are scored with each other, so their highest scores come in twos.
        allowed_weight = fpir * (people + 1) - (2 if self.are_enrolled else 1)
        accepted = np.count_nonzero(self.weights.cumsum()[:-1] <= allowed_weight + 1e-6)
        threshold = float(np.nextafter(self.scores[accepted], np.float32(np.inf)))
        return threshold, (
            f"An identity takes a score of {threshold:.7g}, calibrated to an FPIR of {fpir:g} "
            f"on {len(self.scores):,} images of {people:,} {kind}.{self._duplicates_note()}"
        )

    def _duplicates_note(self) -> str:
        if not self.duplicates:
            return ""
        pairs = some_of(" = ".join(each.subjects) for each in self.duplicates)
        return (
            f" These are probably one person under two names, and do not count as strangers to "
            f"each other: {pairs}."
        )


def stranger_scores(
    ranker: Ranker,
    cache: dict[str, StrangerScores],
    strangers: GalleryInput | None,
    skip_unreadable: bool,
) -> StrangerScores:
    """Score the strangers, or without any the enrolled subjects, once for a gallery's version.

    The scores are kept in `cache`, and in the gallery if that can be written.
    """
    name = "enrolled" if strangers is None else strangers.fingerprint()
    if name in cache:
        return cache[name]
    state = ranker.state
    location = state.calibrations / state.version / f"scores-{name}"
    record = intact_json(location)
    if record is not None:
        scores = StrangerScores.from_json(record)
    else:
        if strangers is None:
            scores = score_enrolled(ranker)
        else:
            scores = _score_strangers(ranker, strangers, skip_unreadable)
        with suppress(DistlbpError):
            write_json(location, scores.to_json())
            if not state.is_current():  # The writer may have cleaned up already.
                location.parent.remove()
    cache[name] = scores
    return scores


def score_enrolled(ranker: Ranker) -> StrangerScores:
    """Search for a sample of the enrolled images, each without its own subject and duplicate."""
    entries = _unseen_entries(ranker.state.keys())
    # Every subject gives one image before any gives a second.
    sample = entries[entries["turn"] < _MOST_PROBES_PER_SUBJECT].sort_values(["turn", "subject"])
    sample = sample[:MOST_ENROLLED_PROBES].sort_index()
    neighbours = _nearest_subjects(ranker, sample.index.to_numpy(), sample["subject"].to_numpy())
    duplicates, is_duplicate = find_duplicates(neighbours, _genuine_scores(ranker, entries))
    scores = np.where(is_duplicate, neighbours["next_score"], neighbours["score"])
    return StrangerScores.of(neighbours["key"].to_numpy(), scores, True, duplicates)


def _unseen_entries(keys: Array) -> pd.DataFrame:
    """The keys that training did not meet, by position, with each one's `turn` in its subject."""
    # Digests are as good as a random order, and do not depend on the sharding.
    entries = pd.DataFrame(keys)[~keys["is_seen"]].sort_values("image")
    return entries.assign(turn=entries.groupby("subject").cumcount())


def _nearest_subjects(ranker: Ranker, positions: Array, subjects: Array) -> pd.DataFrame:
    """The table that `find_duplicates` takes, for these entries and the keys of their subjects."""
    rows = []
    if len(positions):
        probes = ranker.state.read_features(positions)
        names = ranker.subjects_at(positions)
        batch = ranker.batch_size(_NEIGHBOURS)
        for start in range(0, len(probes), batch):
            report("calibrate", start, len(probes))
            ranked = ranker.rank(probes[start : start + batch], _NEIGHBOURS)
            for row, hits in enumerate(ranked, start):
                others = [hit for hit in hits if hit.subject != names[row]]
                if others:
                    nearest = others[0]
                    next_score = others[1].score if len(others) > 1 else nearest.score
                    rows.append(
                        (subjects[row], names[row], nearest.subject, nearest.score, next_score)
                    )
        report("calibrate", len(probes), len(probes))
    table = pd.DataFrame(rows, columns=["key", "subject", "nearest", "score", "next_score"])
    return table.astype({"key": np.uint64, "score": float, "next_score": float})


def _genuine_scores(ranker: Ranker, entries: pd.DataFrame) -> Array:
    """The score between two images of each of some subjects that have several."""
    seconds = entries[entries["turn"] == 1].sort_values("subject")[:_MOST_GENUINE_PAIRS]
    if seconds.empty:
        return np.empty(0, np.float32)
    firsts = entries[(entries["turn"] == 0) & entries["subject"].isin(seconds["subject"])]
    positions = np.r_[firsts.sort_values("subject").index, seconds.index]
    first_rows, second_rows = np.split(ranker.state.read_features(positions), 2)
    return ranker.comparator.pairs(first_rows, second_rows)


def _score_strangers(
    ranker: Ranker, strangers: GalleryInput, skip_unreadable: bool
) -> StrangerScores:
    """Search for those of the strangers that are neither enrolled nor known from training."""
    enrolled = ranker.state.keys()
    model = ranker.state.model
    # By person and image, so that an image that is given twice counts once.
    best: dict[tuple[int, int], float] = {}
    batches = strangers.in_batches("calibrate", ranker.batch_size(1), skip_unreadable)
    for table, features in batches:
        usable = table[table["failure"] == ""]
        keys = keys_of(model.mark_seen(usable) if model else usable)
        is_new = ~keys["is_seen"]
        for name in ("image", "subject"):
            is_new &= ~np.isin(keys[name], enrolled[name])
        # Without a name, each picture stands for a person.
        pictures = usable.get("original", usable["digest"])
        people = subject_keys(usable["subject"].where(usable["subject"] != "", pictures).tolist())
        ranked = ranker.rank(features[is_new], 1)
        for person, image, hits in zip(people[is_new], keys["image"][is_new], ranked, strict=True):
            if hits:
                best[person, image] = hits[0].score
    people = np.array([person for person, _ in best], np.uint64)
    return StrangerScores.of(people, np.array(list(best.values())), False, [])
