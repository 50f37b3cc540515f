"""Boosting's search for candidates, spread over the workers.

A shard is the label images of one band of windows, and stays in a worker's memory. Only the few
candidates that win a screen leave it, so neither pairs × candidates nor images × candidates ever
exists. What a strip yields does not depend on its band, so the number of bands follows the cluster.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from distlbp.learning.row_blocks import ReadableRows
from distlbp.learning.training_pairs import WeightedPairs
from distlbp.learning.weak_classifiers import BandLabels, Distance, Pool, spread_strips
from distlbp.learning.windows import Band
from distlbp.runtime.deferred import start_deferred_cluster
from distlbp.runtime.resident import SAFE_MEMORY_SHARE, ResidentShards
from distlbp.runtime.tasks import memory_per_task, thread_count, usable_memory

#: Two screens run at a time, and at the paper's size they have about this many strips together.
MOST_SHARDS = 128
_SHARD_BYTES = 2**28
#: Bands overlap, so that beyond this number for each scale they hardly get smaller.
_MOST_BANDS_FOR_MEMORY = 16
#: If shards are small, each thread gets this many, which evens out the threads' loads.
_SHARDS_PER_THREAD = 3


class ShardedSearch:
    """A `learning.boosting.CandidateSearch` of `views`, uint8 (faces, views, height, width).

    `bank` has one band for each scale, and each is split into at least `bands`.
    """

    def __init__(
        self, views: ReadableRows, bank: list[Band], bands: int, distance: Distance
    ) -> None:
        self.distance = distance
        self._views = views
        self._bank = bank
        for_memory = min(_MOST_BANDS_FOR_MEMORY, -(-math.prod(views.shape) // _SHARD_BYTES))
        self._bands = self._split_bank(max(bands, for_memory))
        sizes = self._shard_bytes()
        are_small = True
        if sum(sizes) > _SHARD_BYTES:  # Asking how much memory there is takes 0.2 seconds.
            if sum(sizes) > SAFE_MEMORY_SHARE * usable_memory():
                start_deferred_cluster()  # Workers can spill shards to disk, and threads cannot.
            are_small = _SHARDS_PER_THREAD * max(sizes) <= SAFE_MEMORY_SHARE * memory_per_task()
        self._shards_per_thread = _SHARDS_PER_THREAD if are_small else 1
        #: The number of shards asked for. Scales with few strips may give fewer.
        self._planned = len(self._bands)
        self._shards = self._make_shards()
        self._split_into(thread_count() * self._shards_per_thread)

    @contextmanager
    def screen(
        self, drawn: WeightedPairs, strips: int, pool: int, number: int, seed: int
    ) -> Iterator[Callable[[], Pool]]:
        self._follow_cluster()
        starts = np.cumsum([0, *(len(band.strips) for band in self._bands)])
        chosen = spread_strips(starts[-1], strips, number, seed)
        kept = -(-pool // len(chosen))
        band_of_strip = np.searchsorted(starts, chosen, "right") - 1
        work = []
        for band in np.unique(band_of_strip).tolist():
            own = chosen[band_of_strip == band] - starts[band]
            work.append((band, methodcaller("screen", self.distance, drawn, own, kept)))
        shards = self._shards
        try:
            with shards.start_map("screen", _call_on_shard, work) as results:
                yield lambda: Pool.joined(results())
        finally:
            if shards is not self._shards:  # The bank was split anew in the meantime.
                shards.close()

    def search_all(self, pairs: WeightedPairs) -> Pool:
        self._follow_cluster()
        search = methodcaller("search_all", self.distance, pairs)
        work = [(band, search) for band in range(len(self._bands))]
        found: list[tuple[float, Pool]] = self._shards.map("screen", _call_on_shard, work)
        return max(found, key=lambda gain_and_pool: gain_and_pool[0])[1]

    def close(self) -> None:
        """Drop the shards from the workers' memory."""
        self._shards.close()

    def _follow_cluster(self) -> None:
        """Make more shards if some threads would have none. Doubling keeps that rare."""
        threads = thread_count()
        if threads > self._planned:
            self._split_into(max(threads * self._shards_per_thread, 2 * self._planned))

    def _split_into(self, shards: int) -> None:
        """Have about this many shards, unless there are more already."""
        shards = min(shards, MOST_SHARDS)
        if shards <= self._planned:
            return
        for_each_scale = -(-shards // len(self._bank))
        self._bands = self._split_bank(for_each_scale)
        self._planned = for_each_scale * len(self._bank)
        self._shards.close()
        self._shards = self._make_shards()

    def _split_bank(self, for_each_scale: int) -> list[Band]:
        return [part for band in self._bank for part in band.split(for_each_scale)]

    def _shard_bytes(self) -> list[int]:
        faces, copies, _, width = self._views.shape[:4]
        return [faces * copies * math.prod(band.shape(width)) for band in self._bands]

    def _make_shards(self) -> ResidentShards:
        load = partial(BandLabels.from_views, self._views)
        return ResidentShards("shard", load, self._bands, self._shard_bytes())


def _call_on_shard(shard: BandLabels, call: Callable[[BandLabels], Any]) -> Any:
    return call(shard)
