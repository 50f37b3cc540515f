"""The threshold below which a probe is "unknown", from the top scores of people not enrolled."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.gallery.inputs import Encoder, Source
from distlbp.gallery.ranking import Ranker
from distlbp.gallery.shards import Shard, keys_of, subject_keys
from distlbp.gallery.state import State
from distlbp.runtime.progress import report, unreported
from distlbp.runtime.tasks import map_tasks
from distlbp.stages.model import Model
from distlbp.stores.checked import intact_json, write_json

MOST_ENROLLED_PROBES = 5000
#: A threshold must rest on at least this many false positives.
_LEAST_ERRORS = 3


@dataclass(frozen=True)
class Calibration:
    """`scores` holds each calibration probe's best score with another person, highest first."""

    scores: Array
    is_from_strangers: bool

    def threshold(self, fpir: float) -> tuple[float | None, str]:
        """The threshold, or None, and a sentence about it."""
        count, needed = len(self.scores), math.ceil(round(_LEAST_ERRORS / fpir, 6))
        kind = "images of strangers" if self.is_from_strangers else "enrolled images"
        if count < needed:
            return None, (
                f"No identities are given: calibrating an FPIR of {fpir:g} takes {needed:,} "
                f"probes, and there are {count:,} {kind} that can serve (the model's training "
                "subjects cannot). Pass more --strangers, or a higher --fpir."
            )
        # A new stranger beats the k-th highest of n scores with a chance of k / (n + 1).
        beaten = self.scores[min(count, math.floor(round(fpir * (count + 1), 6))) - 1]
        threshold = float(np.nextafter(beaten, np.float32(np.inf)))
        return threshold, (
            f"An identity takes a score of {threshold:.7g}, calibrated to an FPIR of {fpir:g} "
            f"on {count:,} {kind}."
        )


def stored_scores(state: State, name: str, compute: Callable[[], list[float]]) -> Array:
    """Calibration scores, which are kept in the gallery until it changes, if it can be written."""
    place = state.calibrations / state.version / name
    scores = intact_json(place)
    if scores is None:
        scores = sorted(compute(), reverse=True)
        with suppress(DistlbpError):
            write_json(place, scores)
            if not state.is_current():  # The writer's sweep may have passed already.
                place.parent.remove()
    return np.array(scores, np.float32)


def enrolled_scores(ranker: Ranker) -> list[float]:
    """Search for enrolled images, each with its own subject left out."""
    shards, keys = ranker.state.shards, ranker.state.keys()
    eligible = np.flatnonzero(~keys["is_seen"])
    # Digests are as good as a random order, and do not depend on the sharding.
    order = np.lexsort((keys["subject"][eligible], keys["image"][eligible]))
    chosen = np.sort(eligible[order[:MOST_ENROLLED_PROBES]])
    if not len(chosen):
        return []
    starts = np.cumsum([0, *map(len, shards)])
    by_shard = np.split(chosen, chosen.searchsorted(starts[1:-1]))
    work = [(s, rows - start) for s, rows, start in zip(shards, by_shard, starts, strict=False)]
    with unreported():
        probes = np.concatenate(map_tasks("read calibration probes", _take, work))
    scores, step = [], ranker.batch_size(2)
    for start in range(0, len(probes), step):
        report("calibrate", start, len(probes))
        own = keys["subject"][chosen[start : start + step]]
        for subject, hits in zip(own, ranker.rank(probes[start : start + step], 2), strict=True):
            others = hits[1:] if subject_keys([hits[0].subject])[0] == subject else hits
            scores += [hit.score for hit in others[:1]]
    report("calibrate", len(probes), len(probes))
    return scores


def stranger_scores(
    ranker: Ranker, strangers: Source, encoder: Encoder, model: Model | None, skip_unreadable: bool
) -> list[float]:
    """Search for the strangers who really are: neither enrolled nor known from training."""
    enrolled, size = ranker.state.keys(), ranker.batch_size(1)
    scores: dict[int, float] = {}
    for table, features in encoder.in_batches("calibrate", strangers, size, skip_unreadable):
        usable = table[table["failure"] == ""]
        keys = keys_of(model.mark_seen(usable) if model else usable)
        is_known = keys["is_seen"].copy()
        for name in ("image", "subject"):
            is_known |= np.isin(keys[name], enrolled[name])
        ranked = ranker.rank(features[~is_known], 1)
        for image, hits in zip(keys["image"][~is_known], ranked, strict=True):
            if hits:
                scores[image] = hits[0].score
    return list(scores.values())


def _take(work: tuple[Shard, Array]) -> Array:
    shard, rows = work
    return shard.features.take(rows)
