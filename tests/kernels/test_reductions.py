import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distlbp.kernels.comparator import Strips
from distlbp.kernels.reductions import empty_top_k, update_top_k


@given(
    st.integers(1, 300),
    st.integers(1, 12),
    st.integers(1, 200),
    st.sampled_from([3, 1000]),
    st.booleans(),
)
def test_leaders_equal_a_full_sort(targets, places, tile, levels, is_cut):
    rng = np.random.default_rng(targets)
    matrix = rng.integers(-levels, levels, (3, targets)).astype(np.float32)
    subjects, floors = rng.integers(0, 40, targets), np.array([-np.inf, 0, levels - 2])
    scores, rows = empty_top_k(floors, places)
    for first in range(0, targets, tile):
        part = matrix[:, first : first + tile]
        strips = cut(part, 20) if is_cut else Strips.whole(part)
        update_top_k(strips, first, subjects, scores, rows)
    for line, floor, best_scores, best_rows in zip(matrix, floors, scores, rows, strict=True):
        order = np.argsort(-line, kind="stable")[: (line > floor).sum()]
        expected = order[np.sort(np.unique(subjects[order], return_index=True)[1])][:places]
        assert best_rows.tolist() == expected.tolist() + [-1] * (places - len(expected))
        assert best_scores[: len(expected)].tolist() == line[expected].tolist()


def cut(tile, width):
    """As strips, with scores beyond the tile that would win."""
    rows, columns = tile.shape
    padded = np.pad(tile, [(0, 0), (0, -columns % width)], constant_values=np.inf)
    firsts = np.arange(0, columns, width)
    probes = np.arange(rows).repeat(len(firsts))
    return Strips(probes, np.tile(firsts, rows), padded.reshape(-1, width), columns)
