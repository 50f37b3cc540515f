"""Parse IJB's list of pairs, whose 15 million lines take a CSV reader over a second."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.jit import kernel

_LINE_FEED, _RETURN, _SPACE, _ZERO, _NINE = b"\n\r 09"


@kernel
def parse_pairs(text: Array, rows: Array, query: Array, target: Array, genuine: Array) -> int:
    """Parse lines such as ``12 345 1``: two template numbers, and 1 for a genuine pair or 0.

    `text` is uint8. The integer array `rows` maps a template number to its row, or to -1. Each line
    fills one entry of `query`, `target` and `genuine`.

    Returns the number of lines. Returns -1 if a line has another form or names an unknown template,
    or if the outputs are too short.
    """
    if len(text) and text[-1] != _LINE_FEED:  # The final line feed ends every loop below.
        return -1
    # Unsigned indices skip numba's test for negative ones.
    at = np.uint64(0)
    one = np.uint64(1)
    line = 0
    while at < len(text):
        if line == len(query):
            return -1
        for side in range(2):
            start = at
            number = np.int64(0)
            while text[at] >= _ZERO and text[at] <= _NINE:
                number = 10 * number + (np.int64(text[at]) - _ZERO)
                at = at + one
            if at == start or at - start > 9 or text[at] != _SPACE or number >= len(rows):
                return -1
            if rows[number] < 0:
                return -1
            if side == 0:
                query[line] = rows[number]
            else:
                target[line] = rows[number]
            at = at + one
        flag = np.int64(text[at]) - _ZERO
        if flag < 0 or flag > 1:
            return -1
        at += one
        if text[at] == _RETURN:
            at += one
        if text[at] != _LINE_FEED:
            return -1
        genuine[line] = flag
        at = at + one
        line += 1
    return line
