from collections import Counter
from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distlbp.kernels.stump_search import draw_by_weight
from distlbp.learning.training_pairs import genuine_pairs, impostor_pairs


@given(st.lists(st.integers(0, 4), max_size=12), st.integers(1, 3), st.integers(1, 900))
def test_pairs_are_distinct_and_all_there_are_up_to_the_limit(others, views, most):
    subjects, rng = np.unique([0, 1, 0, *others], return_inverse=True)[1], np.random.default_rng(0)
    every = [
        p for p in combinations(range(len(subjects) * views), 2) if p[0] // views != p[1] // views
    ]
    for draw, same in ((genuine_pairs, True), (impostor_pairs, False)):
        possible = {
            (a, b) for a, b in every if (subjects[a // views] == subjects[b // views]) == same
        }
        drawn = [tuple(sorted(pair)) for pair in draw(subjects, views, most, rng).tolist()]
        assert len(set(drawn)) == len(drawn)
        assert set(drawn) <= possible
        assert min(most - 5, len(possible)) <= len(drawn) <= most


def test_subjects_with_many_images_are_sampled_down_first(rng):
    subjects = np.repeat([0, 1, 2], [3, 100, 200])
    assert Counter(subjects[genuine_pairs(subjects, 1, 103, rng)[:, 0]]) == {0: 3, 1: 50, 2: 50}


@given(st.integers(0, 999), st.integers(1, 500))
def test_draws_are_within_one_of_their_share(seed, draws):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(1, 60).astype(np.float32) ** 3
    counts = np.bincount(draw_by_weight(weights, draws, rng.random()), minlength=60)
    assert abs(counts - draws * weights / weights.sum()).max() < 1.001
