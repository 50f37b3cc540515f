"""Upper bounds on inner products, from rows that are rounded to bytes.

A row is a whole step times bytes, plus an error. By Cauchy-Schwarz the product of two rows is that
of their roundings, give or take each one's norm times the other's error. Bytes multiply twice as
fast as 16-bit integers, and the bound rules out nearly all that a search would not list.

The score to bound is ``factor_a * factor_b * (a @ b) + offset_a + offset_b``.
"""

from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import with_slack
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.vectors import (
    REGISTER_BYTES,
    add_byte_products,
    all_lanes,
    convert,
    item,
    load,
    paired_products,
    put,
    reinterpret,
    splat,
    square_root,
    store,
    tallied,
    where,
)

# Four queries' sums, and the targets, must stay in registers: AVX-512 has 32, the others 16.
LANES = 64 if REGISTER_BYTES == 64 else REGISTER_BYTES // 2
QUERIES = 4
_PAIR_LANES = 2 * LANES
#: A word is four bytes, and a tally takes a run of so many.
_RUN_WORDS = 32
# What `add_byte_products` needs of the norms of bytes, less what rounding may add to them. Two
# products, with one side moved up by 128, fit int16; and so does half a run's sum, since 181² does.
_PAIR_NORM = np.float32(109)
_HALF_RUN_NORM = np.float32(180.9 - (2 * _RUN_WORDS) ** 0.5 / 2)
_SIGN_BITS, _RAISE = np.int32(-0x7F7F7F80), np.float32(128.5)
#: Far more than float32 loses in a score or in its bound, relative to their terms.
_MARGIN = np.float32(2.0**-16)
#: With such factors, nothing overflows or underflows.
_LEAST_FACTOR, _MOST_FACTOR = 2.0**-55, 2.0**40
#: Scoring more than this share of a tile, after the bounds, takes longer than scoring it all.
_MOST_CONTESTED = 0.35
_STEP, _NORM, _ERROR, _OFFSET, _MEASURES = range(5)


class Bounds:
    """For some queries. All rows come as int32 (panels, an even number of pairs, `LANES`).

    The terms of rows are float64 (2, rows): their factors, and their offsets.
    """

    def __init__(self, panels: Array, terms: Array) -> None:
        self._room = _room_for(panels)
        words, _, measures = _in_bytes(panels, terms, self._room)
        self._words, self._measures = _in_teams(words) ^ _SIGN_BITS, _in_teams(measures)
        self._is_safe = _are_safe(terms[0])

    def contested(self, panels: Array, terms: Array, floors: Array) -> tuple[Array, Array] | None:
        """The queries that may pass their float32 floors, and where each panel's begin.

        None if they are too many to be worth picking out.
        """
        if not (self._is_safe and _are_safe(terms[0])):
            return None
        bars = np.full(len(floors) + -len(floors) % QUERIES, np.inf, np.float32)
        with np.errstate(over="ignore", under="ignore"):
            bars[: len(floors)] = floors - abs(floors) * _MARGIN
        listed, starts = np.empty(len(panels) * len(bars), int), np.zeros(len(panels) + 1, int)
        if len(self._room) < len(panels):  # It is kept, since fresh pages are slow.
            self._room = _room_for(panels)
        rounded = _in_bytes(panels, terms, self._room)
        if _contest(self._words, self._measures, bars, *rounded, listed, starts):
            return listed[: starts[-1]], starts
        return None


def _are_safe(factors: Array) -> bool:
    least = factors.min(where=factors > 0, initial=1)
    return bool(least >= _LEAST_FACTOR and factors.max() <= _MOST_FACTOR)


def _in_teams(panels: Array) -> Array:
    """As panels of `QUERIES` lanes."""
    teams = panels.reshape(*panels.shape[:2], -1, QUERIES).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(teams)


def _room_for(panels: Array) -> Array:
    return with_slack((len(panels), panels.shape[1] // 2, LANES), np.int32)


def _in_bytes(panels: Array, terms: Array, room: Array) -> tuple[Array, Array, Array]:
    """Panels of signed bytes, of tallies that cancel a query's 128s, and of the rows' measures."""
    count, length, words = len(panels), room.shape[1], room[: len(panels)]
    tallies = np.empty((count, -(-length // _RUN_WORDS), LANES), np.int32)
    measures = with_slack((count, _MEASURES, LANES), np.float32)
    padded = np.zeros((2, count * LANES), np.float32)
    with np.errstate(over="ignore", under="ignore"):
        padded[:, : terms.shape[1]] = terms
    _round(panels, padded, words, tallies, measures)
    return words, tallies, measures


@kernel
def _round(panels: Array, terms: Array, words: Array, tallies: Array, measures: Array) -> None:
    length, runs, none = words.shape[1], tallies.shape[1], splat(np.int32(0), LANES)
    signs, margin = splat(_SIGN_BITS, LANES), splat(_MARGIN, LANES)
    for panel in range(panels.shape[0]):
        origin = panel * length
        peak = widest = squares = errors = none
        for run in range(runs):
            stop = origin + ((run + 1) * _RUN_WORDS if run + 1 < runs else length)
            for half in range(2):
                of_half = none
                for word in range(origin + run * _RUN_WORDS, stop):
                    values = reinterpret(load(panels, (2 * word + half) * LANES, LANES), np.int16)
                    of_pair = paired_products(values, values)
                    of_half, peak = of_half + of_pair, where(of_pair >= peak, of_pair, peak)
                squares, widest = squares + of_half, where(of_half >= widest, of_half, widest)
        by_pair = square_root(convert(peak, np.float32)) / splat(_PAIR_NORM, LANES)
        by_run = square_root(convert(widest, np.float32)) / splat(_HALF_RUN_NORM, LANES)
        least = where(by_pair >= by_run, by_pair, by_run)
        step = convert(least, np.int32) + splat(np.int32(1), LANES)
        steps = reinterpret(step * splat(np.int32(0x10001), LANES), np.int16)
        inverses = splat(np.float32(1), _PAIR_LANES) / convert(steps, np.float32)
        for run in range(runs):
            stop, tally = origin + ((run + 1) * _RUN_WORDS if run + 1 < runs else length), none
            for word in range(origin + run * _RUN_WORDS, stop):
                packed = none
                for half in range(1, -1, -1):
                    values = reinterpret(load(panels, (2 * word + half) * LANES, LANES), np.int16)
                    raised = convert(values, np.float32) * inverses + splat(_RAISE, _PAIR_LANES)
                    codes = convert(convert(raised, np.int32), np.int16)
                    error = values - (codes - splat(np.int16(128), _PAIR_LANES)) * steps
                    errors = errors + paired_products(error, error)
                    two_bytes = convert(reinterpret(convert(codes, np.uint8), np.uint16), np.int32)
                    packed = packed * splat(np.int32(2**16), LANES) | two_bytes
                store(words, word * LANES, packed ^ signs)
                negated = reinterpret(signs, np.int8) - reinterpret(packed, np.int8)
                tally = add_byte_products(tally, signs, reinterpret(negated, np.int32))
            store(tallies, (panel * runs + run) * LANES, tally)
        factor, at = load(terms, panel * LANES, LANES), panel * _MEASURES * LANES
        offset = load(terms, terms.shape[1] + panel * LANES, LANES)
        distance = square_root(convert(errors, np.float32))
        # This covers the norms of both the row and its rounding.
        norm = square_root(convert(squares, np.float32)) + distance
        store(measures, at + _STEP * LANES, convert(step, np.float32) * factor)
        store(measures, at + _NORM * LANES, norm * factor)
        store(measures, at + _ERROR * LANES, (distance + norm * margin) * factor)
        more, less = offset + offset * margin, offset - offset * margin
        store(measures, at + _OFFSET * LANES, where(more >= less, more, less))


@inline
def _excess(sums: Any, bar: Any, own: Array, k: int, others: Array, at: int) -> Any:
    """Bounds less the bar, as int32 of the same sign. Measures begin at `k` and at `at`."""
    step, steps = item(own, k + _STEP * QUERIES), load(others, at + _STEP * LANES, LANES)
    norm, norms = item(own, k + _NORM * QUERIES), load(others, at + _NORM * LANES, LANES)
    error, errors = item(own, k + _ERROR * QUERIES), load(others, at + _ERROR * LANES, LANES)
    offset, offsets = item(own, k + _OFFSET * QUERIES), load(others, at + _OFFSET * LANES, LANES)
    doubt = splat(norm, LANES) * errors + splat(error, LANES) * norms
    rest = doubt + (offsets + splat(offset - bar, LANES))
    return reinterpret(convert(sums, np.float32) * (splat(step, LANES) * steps) + rest, np.int32)


@kernel
def _contest(
    queries: Array,
    query_measures: Array,
    bars: Array,
    words: Array,
    tallies: Array,
    measures: Array,
    listed: Array,
    starts: Array,
) -> bool:
    length, runs, count, found = words.shape[1], tallies.shape[1], bars.shape[0], 0
    minus_one = splat(np.int32(-1), LANES)
    for panel in range(words.shape[0]):
        for query in range(0, count, QUERIES):
            sums0 = sums1 = sums2 = sums3 = splat(np.int32(0), LANES)
            for run in range(runs):
                a = b = c = d = load(tallies, (panel * runs + run) * LANES, LANES)
                stop = (run + 1) * _RUN_WORDS if run + 1 < runs else length
                for word in range(run * _RUN_WORDS, stop):
                    targets = load(words, (panel * length + word) * LANES, LANES)
                    k = query * length + word * QUERIES
                    a = add_byte_products(a, splat(item(queries, k), LANES), targets)
                    b = add_byte_products(b, splat(item(queries, k + 1), LANES), targets)
                    c = add_byte_products(c, splat(item(queries, k + 2), LANES), targets)
                    d = add_byte_products(d, splat(item(queries, k + 3), LANES), targets)
                sums0, sums1 = sums0 + tallied(a), sums1 + tallied(b)
                sums2, sums3 = sums2 + tallied(c), sums3 + tallied(d)
            k, at = query * _MEASURES, panel * _MEASURES * LANES
            first = _excess(sums0, item(bars, query), query_measures, k, measures, at)
            second = _excess(sums1, item(bars, query + 1), query_measures, k + 1, measures, at)
            third = _excess(sums2, item(bars, query + 2), query_measures, k + 2, measures, at)
            fourth = _excess(sums3, item(bars, query + 3), query_measures, k + 3, measures, at)
            # Nearly always all four are ruled out, which their sign bits tell at once.
            if all_lanes(first & second & third & fourth <= minus_one):
                continue
            put(listed, found, query)
            found += not all_lanes(first <= minus_one)
            put(listed, found, query + 1)
            found += not all_lanes(second <= minus_one)
            put(listed, found, query + 2)
            found += not all_lanes(third <= minus_one)
            put(listed, found, query + 3)
            found += not all_lanes(fourth <= minus_one)
        put(starts, panel + 1, found)
        if found > count * (_MOST_CONTESTED * panel + 2):
            return False
    return True
