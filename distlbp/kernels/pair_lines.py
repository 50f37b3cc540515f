"""Parsing IJB's list of pairs, whose 15 million lines take a CSV reader over a second."""

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.jit import kernel

_LINE_FEED, _RETURN, _SPACE, _ZERO, _NINE = b"\n\r 09"


@kernel
def parse_pairs(text: Array, rows: Array, query: Array, target: Array, genuine: Array) -> int:
    """Parse lines such as ``12 345 1``, and look both numbers up in `rows`.

    Returns the number of lines, or -1 unless all are whole and plain, fit the outputs, and name
    rows of 0 or more.
    """
    if len(text) and text[-1] != _LINE_FEED:  # It ends every loop below.
        return -1
    at, one, line = np.uint64(0), np.uint64(1), 0
    while at < len(text):
        if line == len(query):
            return -1
        for side in range(2):
            start, number = at, np.int64(0)
            while text[at] >= _ZERO and text[at] <= _NINE:
                number, at = 10 * number + (np.int64(text[at]) - _ZERO), at + one
            if at == start or at - start > 9 or text[at] != _SPACE or number >= len(rows):
                return -1
            if rows[number] < 0:
                return -1
            (target if side else query)[line], at = rows[number], at + one
        flag = np.int64(text[at]) - _ZERO
        if flag < 0 or flag > 1:
            return -1
        at += one + np.uint64(text[at + one] == _RETURN)
        if text[at] != _LINE_FEED:
            return -1
        genuine[line], at, line = flag, at + one, line + 1
    return line
