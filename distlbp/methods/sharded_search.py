"""Boosting's search for candidates, spread over the workers.

A shard is the label images of one band of windows. It stays in a worker's memory, or lies in the
scratch folder if the workers cannot hold all the shards. Only the few candidates that win a screen
leave it, so neither pairs × candidates nor images × candidates ever exists. What a strip yields
does not depend on its band, so the number of bands follows the cluster.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from distlbp.kernels.buffers import ceil_divide
from distlbp.learning.training_pairs import WeightedPairs
from distlbp.learning.weak_classifiers import BandLabels, Distance, Pool, spread_strips
from distlbp.learning.windows import Band
from distlbp.runtime.resident import SAFE_MEMORY_SHARE, ResidentShards
from distlbp.runtime.tasks import current_client, map_rows, memory_per_task, task_name, thread_count
from distlbp.stores.chunks import ChunkedArray
from distlbp.stores.scratch import Scratch

#: Two screens run at a time, and at the paper's size they have about this many strips together.
_MOST_SHARDS = 128
#: If memory allows, each thread gets this many shards, which evens out the threads' loads.
_SHARDS_PER_THREAD = 3
#: Bands overlap. With this many for each scale, their files are 1.7 times those of a single band.
_MOST_STORED_BANDS = 4
#: Any machine holds shards of this size in all.
_FEW_BYTES = 2**28


class ShardPlan(NamedTuple):
    """Into how many bands each scale is split, and whether their shards lie in files."""

    bands: int
    is_stored: bool


class ShardedSearch:
    """A `learning.boosting.CandidateSearch` of `views`, uint8 (faces, views, height, width).

    `bank` has one band for each scale, and each is split into at least `bands`. A screen draws
    `screen_pairs` pairs, or with 0 takes all of them.
    """

    def __init__(
        self,
        views: ChunkedArray,
        bank: list[Band],
        bands: int,
        distance: Distance,
        screen_pairs: int,
        scratch: Scratch,
    ) -> None:
        self.distance = distance
        self._views = views
        self._bank = bank
        self._least_bands = bands
        self._scratch = scratch
        self._images = math.prod(views.shape[:2])
        #: The most images that a screen holds in memory of a stored shard.
        self._screened_images = min(self._images, 2 * screen_pairs or self._images)
        self._threads = thread_count()
        self._plan = self._plan_shards()
        self._shards = self._make_shards()

    @contextmanager
    def screen(
        self, drawn: WeightedPairs, strips: int, pool: int, number: int, seed: int
    ) -> Iterator[Callable[[], Pool]]:
        self._follow_cluster()
        bands = self._split_bank(self._plan.bands)
        starts = np.cumsum([0, *(len(band.strips) for band in bands)])
        chosen = spread_strips(starts[-1], strips, number, seed)
        kept = ceil_divide(pool, len(chosen))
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
        work = [(band, search) for band in range(len(self._split_bank(self._plan.bands)))]
        found: list[tuple[float, Pool]] = self._shards.map("screen", _call_on_shard, work)
        return max(found, key=lambda gain_and_pool: gain_and_pool[0])[1]

    def close(self) -> None:
        """Drop the shards from the workers' memory."""
        self._shards.close()

    def _follow_cluster(self) -> None:
        """Plan again whenever the cluster has doubled, which is rare."""
        threads = thread_count()
        if threads < 2 * self._threads:
            return
        self._threads = threads
        plan = self._plan_shards()
        if plan != self._plan:
            self._plan = plan
            self._shards.close()
            self._shards = self._make_shards()

    def _plan_shards(self) -> ShardPlan:
        """Shards in memory, as many as the threads can use and hold, or else shards in files."""
        least = self._least_bands
        wanted = min(self._threads * _SHARDS_PER_THREAD, _MOST_SHARDS)
        most = max(least, ceil_divide(wanted, len(self._bank)))
        # Without workers, asking how much memory there is takes 0.2 seconds.
        if current_client() is None and sum(self._shard_bytes(most, self._images)) <= _FEW_BYTES:
            return ShardPlan(most, is_stored=False)

        room = SAFE_MEMORY_SHARE * memory_per_task()
        for bands in range(most, least - 1, -1):  # Fewer bands overlap less.
            sizes = self._shard_bytes(bands, self._images)
            # A screen may copy most of the shard that it works on.
            if 2 * max(sizes) <= room and sum(sizes) <= room * self._threads:
                return ShardPlan(bands, is_stored=False)

        for bands in range(least, _MOST_STORED_BANDS):
            sizes = self._shard_bytes(bands, self._screened_images)
            if max(sizes) <= room and len(sizes) >= self._threads:
                return ShardPlan(bands, is_stored=True)
        return ShardPlan(max(least, _MOST_STORED_BANDS), is_stored=True)

    def _split_bank(self, for_each_scale: int) -> list[Band]:
        return [part for band in self._bank for part in band.split(for_each_scale)]

    def _shard_bytes(self, for_each_scale: int, images: int) -> list[int]:
        width = self._views.shape[3]
        return [images * math.prod(band.shape(width)) for band in self._split_bank(for_each_scale)]

    def _make_shards(self) -> ResidentShards:
        bands = self._split_bank(self._plan.bands)
        sizes = self._shard_bytes(self._plan.bands, self._images)
        if self._plan.is_stored:
            stored = [BandLabels(band, self._store_labels(band)) for band in bands]
            return ResidentShards("shard", _unchanged, stored, sizes)
        return ResidentShards("shard", partial(BandLabels.from_views, self._views), bands, sizes)

    def _store_labels(self, band: Band) -> ChunkedArray:
        """Write the band's label images to the scratch folder, unless they are there."""
        rows = band.rows
        images = self._views.lazy(task_name("read")).reshape(-1, *self._views.shape[2:])
        example = np.empty((0, *band.shape(self._views.shape[3])), np.uint8)
        labels = map_rows("labels", partial(band.labelling, rows=rows), example, images)
        name = f"labels-{band.labelling.scale}-{rows.start}-{rows.stop}"
        return self._scratch.spill(name, labels)


def _unchanged(shard: BandLabels) -> BandLabels:
    return shard


def _call_on_shard(shard: BandLabels, call: Callable[[BandLabels], Any]) -> Any:
    return call(shard)
