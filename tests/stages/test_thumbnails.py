from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import counting_tasks
from scipy.fft import dctn

from distlbp.stages.copies import _waves
from distlbp.stages.pictures import row_groups
from distlbp.stages.thumbnails import proposed, thumbnails
from distlbp.stages.trees import nearest_in_tree
from distlbp.stores.shelf import NO_SHELF


def test_a_thumbnail_holds_the_rounded_means_of_its_cells(rng):
    crops = rng.integers(0, 256, (20, 208, 176), np.uint8)
    crops[0] = 255
    means = crops.reshape(20, 26, 8, 22, 8).mean(axis=(2, 4))
    np.testing.assert_array_equal(thumbnails(crops), np.floor(means + 0.5))


def test_waves_equal_scipys(rng):
    boxes = rng.uniform(0, 255, (2, 144, 112))
    expected = dctn(boxes, axes=(1, 2), norm="ortho")[:, :18, :14] / 8
    np.testing.assert_allclose(_waves(boxes), expected.reshape(2, -1), atol=1e-9)


@pytest.mark.parametrize(("count", "levels"), [(2, 1021), (7, 1021), (300, 2), (2500, 1021)])
def test_a_tree_pairs_faces_as_a_naive_one_does(count, levels, rng):
    keys = rng.integers(0, levels, (count, 63))
    keys[0], keys[-1] = 0, levels - 1
    drawing, order, places = np.random.default_rng(3), np.arange(count), np.arange(count)
    for level in range((count // 6).bit_length() + 1):
        along = keys @ drawing.choice([-1, 1], 63)
        order = order[np.lexsort((along[order], (places << level) // count))]
    expected, steps = set(), np.arange(1, min(7, count))
    for place, face in enumerate(order):
        for near in (order[(place + steps) % count], order[(place - steps) % count]):
            other = near[np.square(keys[near] - keys[face]).sum(axis=1).argmin()]
            expected.add(min(face, other) * count + max(face, other))
    assert nearest_in_tree(3, keys.astype(np.int16)).tolist() == sorted(expected)


def test_shares_propose_the_pairs_that_one_task_would(rng, monkeypatch):
    count, shown = 90, rng.integers(0, 250, (30, 18, 14), np.uint8)
    small = shown[np.arange(count) % 30] + rng.integers(0, 3, (count, 18, 14), np.uint8)
    table = pd.DataFrame({"source_width": rng.choice([112, 224], count), "source_height": 144})
    # The rows left out fill a whole share, and parts of others.
    rows = rng.permutation(np.setdiff1d(np.arange(count), [*range(14, 28), 40, 89]))
    whole = proposed([NO_SHELF.put(small)], table, rows, NO_SHELF)
    expected = [
        pair for pair in combinations(range(len(rows)), 2) if not np.ptp(rows[[*pair]] % 30)
    ]
    assert list(map(tuple, whole)) == expected
    monkeypatch.setattr("distlbp.stages.thumbnails._FEWEST_IN_A_SHARE", 7)
    parcels = [NO_SHELF.put(part) for part in row_groups(small, 7)]
    with counting_tasks() as tasks:
        np.testing.assert_array_equal(proposed(parcels, table, rows, NO_SHELF), whole)
    assert sum(tasks.values()) > 24
