"""The threshold below which a probe is "unknown", from the top scores of people not enrolled."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.gallery.inputs import Source
from distlbp.gallery.keys import keys_of, subject_keys
from distlbp.gallery.ranking import Ranker
from distlbp.gallery.shards import Shard
from distlbp.runtime.progress import report, unreported
from distlbp.runtime.tasks import map_tasks
from distlbp.stores.checked import intact_json, write_json

MOST_ENROLLED_PROBES = 5000
#: More images of one person say little more about other people.
_MOST_SUBJECT_PROBES = 16
#: A threshold must rest on at least this many people's false positives.
_LEAST_ERRORS = 3

#: For each calibration probe, a number for its person, and its best score with somebody else.
Scores = list[tuple[int, float]]


@dataclass(frozen=True)
class Calibration:
    """Each person counts once, and their probes share that weight. The highest score is first."""

    scores: Array
    weights: Array
    is_from_strangers: bool

    def threshold(self, fpir: float) -> tuple[float | None, str]:
        """The threshold, or None, and a sentence about it."""
        people, needed = round(self.weights.sum()), math.ceil(round(_LEAST_ERRORS / fpir, 6))
        kind = "strangers" if self.is_from_strangers else "enrolled subjects"
        if people < needed:
            return None, (
                f"No identities are given: calibrating an FPIR of {fpir:g} takes {needed:,} "
                f"people, however many images each has, and there are {people:,} {kind} that can "
                "serve (the model's training subjects cannot). Pass `strangers` with more "
                "people, or a higher `fpir`."
            )
        # Of n + 1 people, the next stranger is as likely as any to be among the highest. Enrolled
        # subjects are scored with each other, so their highest scores come in twos.
        allowed = fpir * (people + 1) - (1 if self.is_from_strangers else 2)
        beaten = self.scores[np.count_nonzero(self.weights.cumsum()[:-1] <= allowed + 1e-6)]
        threshold = float(np.nextafter(beaten, np.float32(np.inf)))
        return threshold, (
            f"An identity takes a score of {threshold:.7g}, calibrated to an FPIR of {fpir:g} "
            f"on {len(self.scores):,} images of {people:,} {kind}."
        )


def calibrated(
    ranker: Ranker, known: dict[str, Calibration], strangers: Source | None, skip_unreadable: bool
) -> Calibration:
    """It is kept among the `known`, and in this version of the gallery if that can be written."""
    state, name = ranker.state, strangers.fingerprint() if strangers else "enrolled"
    if name in known:
        return known[name]
    place = state.calibrations / state.version / f"weighted-{name}"
    kept = intact_json(place)
    if kept is None:
        scores = (
            stranger_scores(ranker, strangers, skip_unreadable)
            if strangers
            else enrolled_scores(ranker)
        )
        counts = Counter(person for person, _ in scores)
        kept = sorted(((score, 1 / counts[person]) for person, score in scores), reverse=True)
        with suppress(DistlbpError):
            write_json(place, kept)
            if not state.is_current():  # The writer's sweep may have passed already.
                place.parent.remove()
    best, weights = np.reshape(kept, (-1, 2)).T
    calibration = Calibration(best.astype(np.float32), weights, strangers is not None)
    return known.setdefault(name, calibration)


def enrolled_scores(ranker: Ranker) -> Scores:
    """Search for enrolled images, each with its own subject left out."""
    keys = ranker.state.keys()
    # Digests are as good as a random order, and do not depend on the sharding.
    eligible = pd.DataFrame(keys)[~keys["is_seen"]].sort_values("image")
    # Every subject gives one image before any gives a second.
    turns = eligible.assign(turn=eligible.groupby("subject").cumcount())
    turns = turns[turns["turn"] < _MOST_SUBJECT_PROBES].sort_values(["turn", "subject"])
    chosen = np.sort(turns.index[:MOST_ENROLLED_PROBES])
    if not len(chosen):
        return []
    with unreported():
        work = ranker.state.by_shard(chosen)
        probes = np.concatenate(map_tasks("read calibration probes", _take, work))
    scores, step = [], ranker.batch_size(2)
    for start in range(0, len(probes), step):
        report("calibrate", start, len(probes))
        own = keys["subject"][chosen[start : start + step]]
        for subject, hits in zip(own, ranker.rank(probes[start : start + step], 2), strict=True):
            others = hits[1:] if subject_keys([hits[0].subject])[0] == subject else hits
            scores += [(subject, hit.score) for hit in others[:1]]
    report("calibrate", len(probes), len(probes))
    return scores


def stranger_scores(ranker: Ranker, strangers: Source, skip_unreadable: bool) -> Scores:
    """Search for the strangers who really are: neither enrolled nor known from training."""
    enrolled, model, size = ranker.state.keys(), ranker.state.model, ranker.batch_size(1)
    scores: dict[tuple[int, int], float] = {}
    for table, features in strangers.in_batches("calibrate", size, skip_unreadable):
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
                scores[person, image] = hits[0].score
    return [(person, score) for (person, _), score in scores.items()]


def _take(work: tuple[Shard, Array]) -> Array:
    shard, rows = work
    return shard.take(rows)
