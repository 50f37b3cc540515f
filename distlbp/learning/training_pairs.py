"""The genuine and impostor pairs that boosting learns from."""

from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.stump_search import draw_by_weight


@dataclass(frozen=True)
class WeightedPairs:
    """Rows of int32 `pairs` (pairs, 2), of which the first `genuine` show one subject twice."""

    pairs: Array
    genuine: int
    weights: Array

    def classes(self) -> tuple[slice, slice]:
        """Where the genuine pairs are, and where the impostor pairs."""
        return slice(0, self.genuine), slice(self.genuine, len(self.pairs))

    def draw(self, count: int, rng: np.random.Generator) -> "WeightedPairs":
        """Draw half of `count` from each class by weight. Each class keeps its total weight."""
        half = max(1, count // 2)
        pairs = []
        weights = []
        for members in self.classes():
            drawn = draw_by_weight(self.weights[members], half, rng.random())
            pairs.append(self.pairs[members].take(drawn, axis=0))
            weights.append(np.full(half, self.weights[members].sum() / half, np.float32))
        return WeightedPairs(np.concatenate(pairs), half, np.concatenate(weights))


def genuine_pairs(subjects: Array, views: int, most: int, rng: np.random.Generator) -> Array:
    """int32 (pairs, 2): at most `most` pairs of views of two images of one subject.

    View `v` of image `i` is numbered ``i * views + v``. Subjects with the most pairs are sampled
    down first, so that a few people do not supply most of them.
    """
    members = np.split(np.argsort(subjects, kind="stable"), np.bincount(subjects).cumsum()[:-1])
    members = [images for images in members if len(images) > 1]
    possible = np.array([len(images) * (len(images) - 1) // 2 * views**2 for images in members])
    quotas = _quotas(possible, most, rng)
    pairs = []
    for images, available, wanted in zip(members, possible, quotas, strict=True):
        image_pair, view_pair = np.divmod(rng.choice(available, wanted, replace=False), views**2)
        # The pair of images (earlier, later) has the number later (later - 1) / 2 + earlier.
        later = ((1 + np.sqrt(1 + 8 * image_pair)) // 2).astype(np.int64)
        earlier = image_pair - later * (later - 1) // 2
        chosen = np.stack([images[earlier], images[later]], axis=1)
        pairs.append(chosen * views + np.stack(np.divmod(view_pair, views), axis=1))
    joined = np.concatenate(pairs)
    # Sorted, neighbouring pairs share images, which then stay in cache.
    return joined[np.argsort(joined[:, 0], kind="stable")].astype(np.int32)


def impostor_pairs(subjects: Array, views: int, most: int, rng: np.random.Generator) -> Array:
    """At most `most` distinct pairs of views of two subjects, drawn evenly from all there are."""
    owners = np.repeat(subjects, views)
    order = np.argsort(owners, kind="stable")
    # In this order, a view's partners are all the views from the end of its subject onwards.
    first_partner = np.bincount(owners).cumsum()[owners[order]]
    starts = np.r_[0, (len(order) - first_partner).cumsum()]
    if starts[-1] <= most:
        numbers = np.arange(starts[-1])
    else:
        # One from each of `most` equal stretches: distinct, even, and sorted.
        stretches = (np.arange(most + 1) * (starts[-1] / most)).astype(np.int64)
        numbers = rng.integers(stretches[:-1], stretches[1:])
    first = np.searchsorted(starts, numbers, side="right") - 1
    second = first_partner[first] + numbers - starts[first]
    return np.stack([order[first], order[second]], axis=1).astype(np.int32)


def _quotas(possible: Array, most: int, rng: np.random.Generator) -> Array:
    """How many pairs each subject gives, under the highest common cap that allows `most` in all."""
    if possible.sum() <= most:
        return possible
    if len(possible) > most:
        return (rng.permutation(len(possible)) < most).astype(np.int64)
    ascending = np.sort(possible)
    caps = (most - (ascending.cumsum() - ascending)) // np.arange(len(possible), 0, -1)
    return possible.clip(max=int(caps[np.argmax(caps < ascending)]))
