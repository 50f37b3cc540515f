"""The search for weak classifiers, spread over shards of label images on the workers.

Neither pairs × candidates nor images × candidates ever exists. A shard holds the label images
of one band, and only the few candidates that win a screen leave it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import with_slack
from distlbp.kernels.screening import running_histograms
from distlbp.kernels.stump_search import best_splits
from distlbp.learning.distances import Distance
from distlbp.learning.pairs import WeightedPairs
from distlbp.learning.shares import Rows, row_blocks
from distlbp.learning.windows import Band
from distlbp.runtime.resident import Resident


@dataclass(frozen=True)
class Pool:
    """Candidates (candidates, 6), and their features (images, candidates, ...)."""

    candidates: Array
    features: Array

    def take(self, columns: Array) -> "Pool":
        return Pool(self.candidates[columns], self.features.take(columns, axis=1))


@dataclass(frozen=True)
class _Shard:
    band: Band
    labels: Array

    def __sizeof__(self) -> int:
        """Dask decides what to spill by this."""
        return self.labels.nbytes

    def __reduce__(self) -> tuple[Callable[..., "_Shard"], tuple[Band, Array]]:
        return _with_slack, (self.band, self.labels)


def _with_slack(band: Band, labels: Array) -> _Shard:
    """A shard that was spilled or sent needs its slack again."""
    shard = _Shard(band, with_slack(labels.shape, np.uint8))
    shard.labels[:] = labels
    return shard


class CandidateSearch:
    """Searches the windows of `views`, uint8 (faces, views, height, width)."""

    def __init__(self, views: Rows, bands: list[Band], distance: Distance) -> None:
        self.bands, self.distance = bands, distance
        descriptions = [(views, band) for band in bands]
        costs = [band.edges.max() for band in bands]
        self._shards = Resident("shard", _load_shard, descriptions, costs)

    def screen(
        self, drawn: WeightedPairs, strips: int, pool: int, rng: np.random.Generator
    ) -> Pool:
        """Screen about `strips` random strips, and return about `pool` of their best."""
        work = []
        for band in self.bands:
            count = min(len(band.strips), -(-strips // len(self.bands)))
            kept = -(-pool // (count * len(self.bands)))
            work.append((self.distance, drawn, rng.choice(len(band.strips), count, False), kept))
        return self._gather(_screen, work)

    def search_all(self, pairs: WeightedPairs) -> Pool:
        """Each shard's very best candidate on all the pairs."""
        return self._gather(_search_all, [(self.distance, pairs)] * len(self.bands))

    def close(self) -> None:
        self._shards.close()

    def _gather(self, function: Callable[..., tuple[Array, Array]], work: list[Any]) -> Pool:
        found = self._shards.map("screen", function, list(enumerate(work)))
        candidates, features = zip(*found, strict=True)
        return Pool(np.concatenate(candidates), np.concatenate(features, axis=1))


def _load_shard(description: tuple[Rows, Band]) -> _Shard:
    views, band = description
    faces, copies, height, width = views.shape
    shape = len(band.rows) * band.labelling.layers, band.labelling.columns(width)
    labels = with_slack((faces * copies, *shape), np.uint8)
    for block in row_blocks(faces):
        images = views[block].reshape(-1, height, width)
        labels[block.start * copies : block.stop * copies] = band.labelling(images, band.rows)
    return _Shard(band, labels)


def _screen(shard: _Shard, work: tuple[Distance, WeightedPairs, Array, int]) -> tuple[Array, Array]:
    distance, drawn, strips, kept = work
    band, candidates, features = shard.band, [], []
    for strip in strips:
        running = running_histograms(shard.labels, *band.strip_in_shard(strip))
        gains = distance.screen(
            running, band.edges, drawn, band.strips[strip, 1] * band.spans[:, 1]
        )
        best = np.argsort(-gains, axis=None, kind="stable")[:kept]
        spans, bins = np.unravel_index(best, gains.shape)
        candidates.append(band.candidates(strip, spans, bins))
        features.append(distance.from_strip(running, band.edges[spans], bins))
    return np.concatenate(candidates), np.concatenate(features, axis=1)


def _search_all(shard: _Shard, work: tuple[Distance, WeightedPairs]) -> tuple[Array, Array]:
    distance, pairs = work
    band, most, best = shard.band, -1.0, (np.empty(0), np.empty(0))
    for strip, span in np.ndindex(len(band.strips), len(band.spans)):
        candidates = band.candidates(strip, np.array([span]), np.arange(distance.bins))
        features = distance.features(shard.labels, band.in_shard(candidates))
        distances = distance.between(features, candidates, pairs.pairs)
        gains = best_splits(distances, pairs.weights, pairs.genuine, int(distances.max()) + 1).gain
        if gains.max() > most:
            most, winner = gains.max(), [gains.argmax()]
            best = candidates[winner], features[:, winner]
    return best
