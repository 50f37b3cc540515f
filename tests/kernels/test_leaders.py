import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distlbp.kernels.leaders import no_leaders, update_leaders


@given(st.integers(1, 300), st.integers(1, 12), st.integers(1, 200), st.sampled_from([3, 1000]))
def test_leaders_equal_a_full_sort(targets, places, tile, levels):
    rng = np.random.default_rng(targets)
    matrix = rng.integers(-levels, levels, (3, targets)).astype(np.float32)
    subjects = rng.integers(0, 40, targets)
    scores, rows = no_leaders(3, min(places, len(set(subjects))))
    for first in range(0, targets, tile):
        update_leaders(matrix[:, first : first + tile], first, subjects, scores, rows)
    for line, best_scores, best_rows in zip(matrix, scores, rows, strict=True):
        order = np.argsort(-line, kind="stable")
        expected = order[np.sort(np.unique(subjects[order], return_index=True)[1])][:places]
        assert best_rows.tolist() == expected.tolist()
        assert best_scores.tolist() == line[expected].tolist()
