"""How imported embeddings are scored: in the fastest way that keeps their neighbours in order.

An import stores its rows as they came, so the choice can wait until it is known what they are
compared with. It is made on a fixed sample of whole stores, and so holds for every tile and batch.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.real_rows import COSINE, EUCLIDEAN, RealRows, RoundedRows
from distlbp.runtime.progress import log
from distlbp.stores.rows import RowReader

#: The sample has at most so many chunks, rows and values, and so many of its rows are probes.
_SAMPLE_CHUNKS = 8
_SAMPLE_ROWS = 4096
_SAMPLE_VALUES = 2**21
_SAMPLE_PROBES = 256
#: A row's best three matches, of which one is usually itself.
_LEADERS = 3
#: Values within half this many powers of two of 1 give scores that float32 holds.
_EXPONENT_STEP = 64
#: The share of rows whose margins may be under so many errors. Both keep wrong top hits under 1%.
_TOLERATED = {8: 0.05, 0.25: 0.008}
#: The middle half of a row's scores must span this many margins.
_BULK_MARGINS = 20


def choose_precision(comparator: Comparator, arrays: Sequence[RowReader]) -> Comparator:
    """The comparator with which to score the rows of these distinct arrays.

    Only that of embeddings has a choice. A method's is returned as it is.
    """
    if not isinstance(comparator, RealRows):
        return comparator
    rows = _sample_rows(arrays)
    exponent = 0
    if comparator.metric != COSINE:
        magnitude = np.median(np.frexp(abs(rows).max(axis=1))[1])
        exponent = _EXPONENT_STEP * round(magnitude / _EXPONENT_STEP)
    chosen = _fastest(RealRows(comparator.metric, exponent), rows)
    if exponent:
        log.info("Scores are divided by 2^%d, so that float32 holds them.", 2 * exponent)
    if chosen.shift:
        log.info("%r is subtracted from the scores, so that float32 parts them.", chosen.shift)
    return chosen


def _fastest(plain: RealRows, rows: Array) -> RealRows:
    """16-bit integers if they keep the sample's scores apart, or else floats, perhaps shifted."""
    if len(rows) < 2:
        return plain
    probes = _spread(rows, _SAMPLE_PROBES)
    reference = replace(plain, shift=float(plain.metric == COSINE))
    truth = reference.unrounded(probes, rows)
    leaders = _best_columns(truth)
    some = _spread(np.arange(len(rows)), _SAMPLE_PROBES)
    best = np.take_along_axis(truth, leaders, 1)
    gaps = abs(np.diff(best)).min(axis=1)
    bulk = np.ptp(np.quantile(truth[:, some], [0.25, 0.75], axis=1), axis=0)

    def crowding(scores: Array, shift: float) -> Array:
        """The shares of rows whose scores lie too close for their errors, over what is allowed."""
        errors = abs(scores.astype(np.float64) + (shift - reference.shift) - truth)
        top = np.take_along_axis(errors, leaders, 1).max(axis=1)
        usual = np.median(errors[:, some], axis=1)
        return np.array(
            [
                np.mean((gaps < times * top) | (bulk < times * _BULK_MARGINS * usual)) / share
                for times, share in _TOLERATED.items()
            ]
        )

    rounded = RoundedRows(plain.metric, plain.exponent)
    if crowding(rounded.compare(probes, rounded.prepare(rows)), 0).max() <= 1:
        return rounded
    if plain.metric == EUCLIDEAN:  # Near rows score near 0, where float32 is finest.
        return plain
    shifted = replace(plain, shift=reference.shift or float(np.median(best[:, -1])))
    without = crowding(plain.compare(probes, rows), plain.shift)
    with_shift = crowding(shifted.compare(probes, rows), shifted.shift)
    return shifted if (without - with_shift).max() > 1 else plain


def _best_columns(scores: Array) -> Array:
    """Each row's best columns, best first. `argpartition` would break ties by the CPU."""
    left = scores.copy()
    leaders = []
    for _ in range(min(_LEADERS, scores.shape[1])):
        leaders.append(left.argmax(axis=1))
        left[np.arange(len(left)), leaders[-1]] = -np.inf
    return np.column_stack(leaders)


def _sample_rows(arrays: Sequence[RowReader]) -> Array:
    """Distinct rows from a few chunks. Neighbours stay together, as they may be the most alike."""
    distinct = sorted(arrays, key=lambda array: array.layout.shape)
    chunks = [(a, a.layout.region(index)[0]) for a in distinct for index in a.layout.row_chunks()]
    chosen = [chunks[k] for k in _spread(np.arange(len(chunks)), _SAMPLE_CHUNKS)]
    most = min(_SAMPLE_ROWS, _SAMPLE_VALUES // distinct[0].layout.shape[1]) // len(chosen)
    blocks = (array.take(np.r_[chunk][:most]) for array, chunk in chosen)
    rows = {row.tobytes() for block in blocks for row in block.astype(np.float64)}
    return np.array([np.frombuffer(row) for row in sorted(rows)])


def _spread(values: Array, most: int) -> Array:
    """At most so many of the values, evenly spaced."""
    return values.take(np.linspace(0, len(values) - 1, min(most, len(values))).astype(int), axis=0)
