"""The search for weak classifiers, spread over shards of label images on the workers.

Neither pairs × candidates nor images × candidates ever exists. A shard holds the label images
of one band, and only the few candidates that win a screen leave it. What a strip yields does not
depend on its band, so the number of bands follows the cluster.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import with_slack
from distlbp.kernels.screening import running_histograms
from distlbp.kernels.stump_search import best_splits
from distlbp.learning.pair_distances import Distance
from distlbp.learning.pairs import WeightedPairs
from distlbp.learning.shares import Rows, row_blocks
from distlbp.learning.windows import Band, Pool
from distlbp.runtime.reserve import call_up_workers
from distlbp.runtime.resident import SAFE_SHARE, Resident
from distlbp.runtime.tasks import memory_per_task, thread_count, usable_memory

#: Two screens are under way at a time, and at the paper's size they have about so many strips.
MOST_SHARDS = 128
_SHARD_BYTES = 2**28
#: Bands overlap, so that beyond this number they hardly get smaller.
_MOST_BANDS_FOR_MEMORY = 16
#: Small shards come in this number for each thread, which evens out the threads' loads.
_SHARDS_PER_THREAD = 3


@dataclass(frozen=True)
class _Shard:
    band: Band
    labels: Array

    def __sizeof__(self) -> int:
        """Dask decides what to spill by this."""
        return self.labels.nbytes


class CandidateSearch:
    """Searches the windows of `views`, uint8 (faces, views, height, width).

    `bank` has a band for each scale, which is cut into at least `bands`.
    """

    def __init__(self, views: Rows, bank: list[Band], bands: int, distance: Distance) -> None:
        self.distance, self._views, self._bank = distance, views, bank
        for_memory = min(_MOST_BANDS_FOR_MEMORY, -(-int(np.prod(views.shape)) // _SHARD_BYTES))
        self._bands = [part for band in bank for part in band.split(max(bands, for_memory))]
        if sum(self._sizes()) > SAFE_SHARE * usable_memory():
            call_up_workers()  # Only they can spill.
        are_small = _SHARDS_PER_THREAD * max(self._sizes()) <= SAFE_SHARE * memory_per_task()
        self._per_thread = _SHARDS_PER_THREAD if are_small else 1
        self._planned, self._shards = len(self._bands), self._resident()
        self._cut(thread_count() * self._per_thread)

    @contextmanager
    def screen(
        self, drawn: WeightedPairs, strips: int, pool: int, number: int, seed: int
    ) -> Iterator[Callable[[], Pool]]:
        """Start screen `number`, of so many strips. Yields a function that waits for their best."""
        self._follow_cluster()
        starts = np.cumsum([0, *(len(band.strips) for band in self._bands)])
        chosen = spread_strips(starts[-1], strips, number, seed)
        kept, homes = -(-pool // len(chosen)), np.searchsorted(starts, chosen, "right") - 1
        work = [
            (home, (self.distance, drawn, chosen[homes == home] - starts[home], kept))
            for home in np.unique(homes).tolist()
        ]
        shards = self._shards
        try:
            with shards.started("screen", _screen, work) as results:
                yield lambda: Pool.joined(results())
        finally:
            if shards is not self._shards:
                shards.close()

    def search_all(self, pairs: WeightedPairs) -> Pool:
        """The very best candidate on all the pairs; of equals, the first."""
        self._follow_cluster()
        work = [(number, (self.distance, pairs)) for number in range(len(self._bands))]
        return max(self._shards.map("screen", _search_all, work), key=lambda found: found[0])[1]

    def close(self) -> None:
        self._shards.close()

    def _follow_cluster(self) -> None:
        """Cut more bands when workers would go without. Doubling keeps that rare."""
        if (threads := thread_count()) > self._planned:
            self._cut(max(threads * self._per_thread, 2 * self._planned))

    def _cut(self, shards: int) -> None:
        if (shards := min(shards, MOST_SHARDS)) > self._planned:
            count = -(-shards // len(self._bank))
            self._bands = [part for band in self._bank for part in band.split(count)]
            self._shards.close()
            self._planned, self._shards = count * len(self._bank), self._resident()

    def _sizes(self) -> list[int]:
        faces, copies, _, width = self._views.shape
        return [faces * copies * int(np.prod(band.shape(width))) for band in self._bands]

    def _resident(self) -> Resident:
        descriptions = [(self._views, band) for band in self._bands]
        return Resident("shard", _load_shard, descriptions, self._sizes())


def spread_strips(total: int, count: int, screen: int, seed: int) -> Array:
    """One strip from each of `count` equal runs of the bank, so that all shards have equal work.

    Successive screens go through each run in bit-reversed order, from a random start. They thus
    cover it evenly, and two that run together use different halves of it.
    """
    count = min(count, total)
    bounds = np.arange(count + 1) * total // count
    turn = int(f"{screen:032b}"[::-1], 2) / 2**32
    places = (np.random.default_rng([seed, count]).random(count) + turn) % 1
    strips: Array = bounds[:-1] + (places * np.diff(bounds)).astype(np.int64)
    return strips


def _load_shard(description: tuple[Rows, Band]) -> _Shard:
    views, band = description
    faces, copies, height, width = views.shape
    labels = np.empty((faces * copies, *band.shape(width)), np.uint8)
    for block in row_blocks(faces):
        images = views[block].reshape(-1, height, width)
        labels[block.start * copies : block.stop * copies] = band.labelling(images, band.rows)
    return _Shard(band, labels)


def _screen(shard: _Shard, work: tuple[Distance, WeightedPairs, Array, int]) -> Pool:
    distance, drawn, strips, kept = work
    band, edges, running = shard.band, shard.band.edges, None
    candidates, features = [], []
    for strip in strips:
        running = running_histograms(shard.labels, *band.strip_in_shard(strip), running)
        gains = distance.screen(running, edges, drawn, band.strips[strip, 1] * band.spans[:, 1])
        best = np.argsort(-gains, axis=None, kind="stable")[:kept]
        spans, bins = np.unravel_index(best, gains.shape)
        candidates.append(band.candidates(strip, spans, bins))
        features += [distance.from_strip(running, *each) for each in np.c_[edges[spans], bins]]
    return Pool(np.concatenate(candidates), np.stack(features))


def _search_all(shard: _Shard, work: tuple[Distance, WeightedPairs]) -> tuple[float, Pool]:
    distance, pairs = work
    band, labels = shard.band, with_slack(shard.labels.shape, np.uint8)
    labels[:] = shard.labels

    def best_of(place: tuple[Any, ...]) -> tuple[float, Pool]:
        strip, span = place
        candidates = band.candidates(strip, np.array([span]), np.arange(distance.bins))
        features = distance.features(labels, band.in_shard(candidates))
        pool = Pool(candidates, features.swapaxes(0, 1))
        gains = best_splits(distance.between(pool, pairs.pairs), pairs.weights, pairs.genuine).gain
        return gains.max(), pool.take([gains.argmax()])

    places = np.ndindex(len(band.strips), len(band.spans))
    return max(map(best_of, places), key=lambda found: found[0])
