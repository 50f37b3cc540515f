"""Enrolled images that stand in for strangers: which they are, and whom they resemble most.

A stand-in's best subjects in one shard hold for as long as that shard lasts. So after a change,
only new shards are searched, and the result is just that of searching all of them again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from distlbp.arrays import Array
from distlbp.gallery.ranking import CANDIDATE, Part, Ranker, best_candidates, keys_and_ids
from distlbp.gallery.shards import Shard
from distlbp.gallery.state import State
from distlbp.runtime.progress import report

MOST_STAND_INS = 5000
#: More images of one person say little more about other people.
_MOST_PER_SUBJECT = 16
_MOST_GENUINE_PAIRS = 200
#: A stand-in's own subject, the nearest other, and the next in case that one is a duplicate.
_NEIGHBOURS = 3
_MOST_CACHED_ENTRIES = 4 * MOST_STAND_INS


class Sample(NamedTuple):
    """Some entries that the model's training did not meet.

    Attributes
    ----------
    ids, subjects : the ascending ids of the stand-ins, and the keys of their subjects
    genuine_pairs : (pairs, 2), the ids of two images of each of some subjects
    """

    ids: Array
    subjects: Array
    genuine_pairs: Array

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Sample":
        """The choice depends on the entries alone, and not on their shards or their order."""
        entries = _first_subjects(*keys_and_ids(parts)).sort_values("image")
        entries["turn"] = entries.groupby("subject").cumcount()
        # Every subject gives one image before any gives a second.
        entries = entries[entries["turn"] < _MOST_PER_SUBJECT].sort_values(["turn", "subject"])
        chosen = entries[:MOST_STAND_INS].sort_values("id")

        seconds = entries[entries["turn"] == 1][:_MOST_GENUINE_PAIRS]
        firsts = entries[(entries["turn"] == 0) & entries["subject"].isin(seconds["subject"])]
        pairs = np.column_stack([firsts["id"], seconds["id"]])
        return cls(chosen["id"].to_numpy(), chosen["subject"].to_numpy(), pairs)


def _first_subjects(keys: Array, ids: Array) -> pd.DataFrame:
    """The unseen entries of the subjects that a sample can reach.

    Those are the first by their keys, which are as good as a random order.
    """
    is_unseen = ~keys["is_seen"]
    subjects = np.ascontiguousarray(keys["subject"])
    ordered = np.sort(subjects[is_unseen])
    is_repeat = np.zeros(len(ordered), bool)
    is_repeat[1:] = ordered[1:] == ordered[:-1]
    with_two = pd.unique(ordered[is_repeat])[:_MOST_GENUINE_PAIRS]
    wanted = np.concatenate([ordered[~is_repeat][:MOST_STAND_INS], with_two])
    rows = np.flatnonzero(is_unseen & pd.Index(subjects).isin(wanted))
    return pd.DataFrame({"id": ids[rows], "subject": subjects[rows], "image": keys["image"][rows]})


class EntryCache:
    """Values of entries, each read once. ``read(shard, rows)`` gives an array of them."""

    def __init__(self, read: Callable[[Shard, Array], Array]) -> None:
        self._read = read
        self._ids = np.empty(0, np.int64)
        self._values: Any = None

    def get(self, state: State, ids: Array) -> Array:
        """The values of some entries of this version. There must be at least one."""
        missing = np.setdiff1d(ids, self._ids)
        if len(missing):
            if len(self._ids) > _MOST_CACHED_ENTRIES:
                self._keep(np.isin(self._ids, ids))
            parts = state.read_entries(self._read, missing)
            self._values = np.concatenate([self._values, *parts] if len(self._ids) else parts)
            self._ids = np.concatenate([self._ids, missing])
        return np.asarray(self._values[pd.Index(self._ids).get_indexer_for(pd.Index(ids))])

    def follow(self, state: State) -> None:
        """Forget the entries of the shards that this version lacks."""
        self._keep(state.has_ids(self._ids))

    def _keep(self, is_kept: Array) -> None:
        if not is_kept.all():
            self._ids = self._ids[is_kept]
            self._values = self._values[is_kept]


@dataclass(frozen=True)
class Nearest:
    """The best subjects of some stand-ins, as `Ranker.candidates` gives them.

    Attributes
    ----------
    ids : of the stand-ins, in the order that the candidates' `probe` refers to
    shards : the `first_id` of each shard that was searched
    """

    ids: Array
    shards: Array
    candidates: Array

    @classmethod
    def nothing(cls) -> "Nearest":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, CANDIDATE))

    @classmethod
    def from_bytes(cls, payload: Array) -> "Nearest":
        """The inverse of `to_bytes`, from uint8."""
        numbers = payload.view("<i8")
        ids, shards, candidates = np.split(numbers[2:], numbers[:2].cumsum())
        return cls(ids, shards, candidates.view(CANDIDATE))

    def to_bytes(self) -> bytes:
        numbers = np.concatenate([[len(self.ids), len(self.shards)], self.ids, self.shards])
        return numbers.astype("<i8").tobytes() + self.candidates.tobytes()

    def updated(self, state: State, ranker: Ranker, ids: Array, features: Array) -> "Nearest":
        """Those of these stand-ins among the ranker's entries, by the least searching."""
        earlier = self.candidates.copy()
        earlier["probe"] = pd.Index(ids).get_indexer_for(pd.Index(self.ids))[earlier["probe"]]
        earlier = earlier[earlier["probe"] >= 0]
        _, floors = best_candidates(earlier, len(ids), _NEIGHBOURS)

        known = np.flatnonzero(np.isin(ids, self.ids))
        new_parts = [part for part in ranker.parts if part.shard.first_id not in self.shards]
        found = ranker.candidates(features[known], _NEIGHBOURS, floors[known], new_parts)
        found["probe"] = known[found["probe"]]
        is_left = state.has_ids(earlier["entry"])
        candidates = np.concatenate([earlier[is_left], found])

        # A neighbour that was only moved to a new shard has been found again. Any other leaves a
        # place that an entry of an old shard may take.
        is_stale = np.ones(len(ids), bool)
        is_stale[known] = False
        is_stale[_probes_without(earlier[~is_left], found)] = True
        stale = np.flatnonzero(is_stale)
        pieces = [candidates[~is_stale[candidates["probe"]]]]
        size = ranker.batch_size(_NEIGHBOURS)
        for start in range(0, len(stale), size):
            report("calibrate", start, len(stale))
            batch = stale[start : start + size]
            pieces.append(ranker.candidates(features[batch], _NEIGHBOURS))
            pieces[-1]["probe"] = batch[pieces[-1]["probe"]]
            report("calibrate", start + len(batch), len(stale))

        candidates = np.concatenate(pieces)
        best, _ = best_candidates(candidates, len(ids), _NEIGHBOURS)
        shards = np.array([part.shard.first_id for part in ranker.parts], np.int64)
        return Nearest(ids, shards, candidates[best])


def _probes_without(lost: Array, found: Array) -> Array:
    """The probes of those lost candidates whose subject was not found with as high a score."""
    both = pd.DataFrame(lost).merge(pd.DataFrame(found), "left", ["probe", "subject"])
    return both["probe"][~(both["score_y"] >= both["score_x"])].to_numpy()
