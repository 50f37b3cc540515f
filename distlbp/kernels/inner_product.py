"""Exact inner products of integer rows, and a search that skips most of them.

Vectors are rounded to integers of norm under 4,096. A product is then an integer under 2²⁴, which
float32 holds exactly. 16-bit integers also take half the memory of floats, and half the time.

Bytes multiply twice as fast again. A search therefore quantises the rows to bytes, bounds each
score from above (`ByteBounds`), and computes exactly only those that may be among the hits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distlbp.arrays import Array
from distlbp.errors import DistlbpError
from distlbp.kernels.buffers import ceil_divide, frozen, padded_empty, round_up
from distlbp.kernels.comparator import Comparator, Searcher, Strips
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.simd import (
    REGISTER_BYTES,
    add_byte_products,
    all_lanes,
    convert,
    finish_byte_products,
    item,
    load,
    paired_products,
    prefetch,
    put,
    reinterpret,
    splat,
    square_root,
    store,
    where,
)

MAX_NORM = 4096
#: Each row has an int32 offset, kept in its last two int16 columns.
OFFSET_COLUMNS = 2

# The sums of four queries, and the targets, must stay in registers: AVX-512 has 32, others 16.
LANES = 64 if REGISTER_BYTES == 64 else REGISTER_BYTES // 2
_QUERIES = 4
_PAIR_LANES = 2 * LANES

# With fewer queries, or shorter rows, quantising the targets costs more than it saves.
_MIN_BOUNDED_QUERIES = 160
_MIN_BOUNDED_PAIRS = 16
#: Scoring more than this share of a tile, after the bounds, takes longer than scoring it all.
_MAX_CANDIDATE_SHARE = 0.35
#: A word is four bytes of a row. One accumulator of `add_byte_products` sums a run of words.
_RUN_WORDS = 32
_LINE_WORDS = 16
_PAGE_WORDS = 1024
# The largest norms of bytes that `add_byte_products` allows, less what rounding may add to them.
# Two products, with one side moved up by 128, fit int16. So does half a run's sum, since 181² does.
_PAIR_NORM = np.float32(109)
_HALF_RUN_NORM = np.float32(180.9 - (2 * _RUN_WORDS) ** 0.5 / 2)
#: 0x80808080. An exclusive or with it turns signed bytes into unsigned ones, 128 higher, and back.
_SIGN_BITS = np.int32(-0x7F7F7F80)
#: Added before truncating, it rounds a value to the nearest integer and moves it up by 128.
_ROUNDING_BIAS = np.float32(128.5)
#: Far more than float32 loses in a score or in its bound, relative to their terms.
_MARGIN = np.float32(2.0**-16)
# With factors in this range, nothing in a bound overflows or underflows.
_MIN_FACTOR = 2.0**-55
_MAX_FACTOR = 2.0**40
#: What a bound needs to know of each quantised row. A slack follows for each run.
_STEP, _OFFSET, _SLACK = range(3)
#: A bound is tried one run later if it rules out less than this share of a panel's queries, and
#: after every so many panels it is tried one run sooner.
_LEAST_RULED_OUT = 0.4
_PANELS_BETWEEN_TRIALS = 32

#: Prepared targets: int32 (panels, pairs, lanes), with two int16 elements in each int32; their
#: float32 offsets; and the number of targets.
Panels = tuple[Array, Array, int]


def gain_for(largest_norm: float, length: int) -> float:
    """The largest factor that keeps vectors of this norm and length under `MAX_NORM`, rounded."""
    return float((MAX_NORM - 1 - np.sqrt(length) / 2) / largest_norm)


def integer_rows(vectors: Array, gain: float, offsets: Array | None = None) -> Array:
    """Round float vectors (rows, length), and their offsets, into int16 (rows, length + 2).

    `InnerProduct(gain)` then scores about ``a @ b + offset_a + offset_b``. A vector longer than
    `gain` allows for is shortened to fit.
    """
    if not np.isfinite(vectors).all():
        raise DistlbpError("Feature vectors must be finite; got NaN or infinity.")
    scaled = vectors.astype(np.float64) * gain
    norms = np.sqrt(np.square(scaled).sum(axis=1, keepdims=True))
    limit = gain_for(1, vectors.shape[1])
    rows = np.zeros((len(vectors), vectors.shape[1] + OFFSET_COLUMNS), np.int16)
    rows[:, :-OFFSET_COLUMNS] = np.rint(scaled * (limit / np.maximum(norms, limit)))
    if offsets is not None:
        integers = np.rint(np.clip(offsets * gain**2, -(2**30), 2**30)).astype("<i4")
        rows[:, -OFFSET_COLUMNS:] = integers[:, None].view("<i2")
    return rows


def unit_rows(vectors: Array) -> Array:
    """Normalise float vectors into int16 rows for `cosine(length)`. A zero vector scores 0."""
    vectors = vectors.astype(np.float64)
    norms = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
    return integer_rows(vectors / np.where(norms > 0, norms, 1), gain_for(1, vectors.shape[1]))


@dataclass(frozen=True)
class InnerProduct(Comparator):
    """``(a @ b + offset_a + offset_b) / gain**2`` over rows from `integer_rows`."""

    name = "inner-product"

    gain: float

    def prepare(self, targets: Array) -> Panels:
        pairs, offsets = _pack_pairs(targets, LANES)
        panels = padded_empty((len(pairs) // LANES, pairs.shape[1], LANES), np.int32)
        panels[:] = pairs.reshape(len(panels), LANES, pairs.shape[1]).transpose(0, 2, 1)
        return frozen(panels, np.int32), offsets, len(targets)

    def split(self, prepared: Panels, rows: int) -> list[Panels]:
        """Views of prepared targets, so many rows each. `rows` is a multiple of `LANES`."""
        panels, offsets, count = prepared
        blocks = []
        for start in range(0, count, rows):
            stop = start + rows
            block_panels = panels[start // LANES : stop // LANES]
            blocks.append((block_panels, offsets[start:stop], min(stop, count) - start))
        return blocks

    def compare(self, queries: Array, prepared: Panels) -> Array:
        return ProductScorer(self, queries).tile(prepared)

    def searcher(self, queries: Array) -> Searcher:
        products = ProductScorer(self, queries)

        def terms(offsets: Array) -> Array:
            factors = np.full(len(offsets), 1 / self.gain)
            return np.array([factors, offsets.astype(float) * self.gain**-2])

        def search(prepared: Panels, floors: Array) -> Strips:
            _, target_offsets, _ = prepared
            return products.above(prepared, floors, terms, products.offsets, target_offsets)

        return search

    def pairs(self, queries: Array, targets: Array) -> Array:
        a, a_offsets = _pack_pairs(queries, 1)
        b, b_offsets = _pack_pairs(targets, 1)
        sums = np.einsum("pk,pk->p", a.view(np.int16), b.view(np.int16), dtype=np.int32)
        scale = np.float32(self.gain**-2)
        scores: Array = (sums.astype(np.float32) + (a_offsets + b_offsets)) * scale
        return scores


def cosine(length: int) -> InnerProduct:
    """The comparator that gives the cosines of `unit_rows` of vectors of this length."""
    return InnerProduct(gain_for(1, length))


class ProductScorer:
    """Scores fixed queries against one block of prepared targets after another."""

    def __init__(self, comparator: InnerProduct, queries: Array) -> None:
        self._comparator = comparator
        self._queries = queries
        self._pairs, self.offsets = _pack_pairs(queries, 1)
        self._bounds: ByteBounds | None = None
        count, pairs = self._pairs.shape
        self._bounds_may_pay = (
            count >= _MIN_BOUNDED_QUERIES
            and pairs >= _MIN_BOUNDED_PAIRS
            and REGISTER_BYTES >= 32  # Narrower registers have no instruction for byte products.
        )
        # Where scores lie too close together for the bounds, retries back off exponentially.
        self._backoff = 0
        self._blocks_to_skip = 0

    def tile(self, prepared: Panels) -> Array:
        """All scores, as float32 (queries, targets)."""
        panels, _, target_count = prepared
        count = len(self._queries)
        starts = np.zeros(len(panels), int)
        stops = np.full(len(panels), count)
        return self._score(prepared, np.arange(count), starts, stops, target_count)

    def above(
        self,
        prepared: Panels,
        floors: Array,
        terms: Callable[[Array], Array],
        query_values: Array,
        target_values: Array,
    ) -> Strips:
        """The products of at least those pairs whose final score is above the query's floor.

        `terms` turns one value for each row, such as its norm, into the factors and offsets that
        make a final score of a product (see `ByteBounds`). It is called only if bounds are used.
        """
        panels, _, target_count = prepared
        candidates = None
        if self._blocks_to_skip:
            self._blocks_to_skip -= 1
        elif self._bounds_may_pay and np.isfinite(floors).all():
            if self._bounds is None:
                query_panels, _, _ = self._comparator.prepare(self._queries)
                self._bounds = ByteBounds(query_panels, terms(query_values))
            candidates = self._bounds.candidates(panels, terms(target_values), floors)
            self._backoff = 2 * self._backoff + 1 if candidates is None else 0
            self._blocks_to_skip = self._backoff
        if candidates is None:
            return Strips.whole(self.tile(prepared))
        probes, starts = candidates
        firsts = np.arange(0, target_count, LANES).repeat(starts[1:] - starts[:-1])
        scores = self._score(prepared, probes, starts[:-1], starts[1:], LANES)
        return Strips(probes, firsts, scores, target_count)

    def _score(
        self, prepared: Panels, probes: Array, starts: Array, stops: Array, width: int
    ) -> Array:
        """float32 (probes, width), in which panel p scores ``probes[starts[p]:stops[p]]``."""
        panels, target_offsets, _ = prepared
        # The kernel takes four queries at a time, so it may read and write a few more rows.
        listed = np.zeros(len(probes) + _QUERIES, np.int64)
        listed[: len(probes)] = probes
        scores = padded_empty((len(listed), width), np.float32)
        scale = np.float32(self._comparator.gain**-2)
        _multiply(
            self._pairs, self.offsets, listed, starts, stops, panels, target_offsets, scale, scores
        )
        return scores[: len(probes)]


def _pack_pairs(rows: Array, multiple: int) -> tuple[Array, Array]:
    """Split rows into their vectors, as an even number of int32 pairs, and float32 offsets.

    Rows of zeros are added up to a multiple of `multiple`.
    """
    count = round_up(len(rows), multiple)
    length = rows.shape[1] - OFFSET_COLUMNS
    vectors = np.zeros((count, round_up(length, 4)), np.int16)
    offsets = np.zeros(count, np.float32)
    vectors[: len(rows), :length] = rows[:, :length]
    offsets[: len(rows)] = np.ascontiguousarray(rows[:, length:]).view("<i4")[:, 0]
    return vectors.view(np.int32), offsets


@inline
def _pair_products(targets: Any, pair: Any) -> Any:
    """One pair of a query's elements, times the same pair of each target in a panel."""
    return paired_products(targets, reinterpret(splat(pair, LANES), np.int16))


@inline
def _scaled(sums: Any, query_offset: Any, target_offsets: Any, scale: Any) -> Any:
    # The offsets are added first, so that swapping the two rows rounds alike.
    offsets = splat(query_offset, LANES) + target_offsets
    return (convert(sums, np.float32) + offsets) * splat(scale, LANES)


@kernel
def _multiply(
    queries: Array,
    offsets: Array,
    listed: Array,
    starts: Array,
    stops: Array,
    panels: Array,
    target_offsets: Array,
    scale: Any,
    scores: Array,
) -> None:
    """Score each panel against its part of the `listed` queries, from its start to its stop.

    `scores` has a row for each listed query. It is as wide as all the targets, or as one panel.
    """
    pairs = queries.shape[1]
    pitch = scores.shape[1]
    count = panels.shape[0]
    # The last panel's spare lanes spill into the next row. It goes first, so they are overwritten.
    first = count - 1 if pitch > LANES else 0
    for turn in range(count):
        panel = (first + turn) % count
        panel_offsets = load(target_offsets, panel * LANES, LANES)
        # Rows beyond the stop are padding, or are written again by a later panel.
        for row in range(item(starts, panel), item(stops, panel), _QUERIES):
            a = item(listed, row)
            b = item(listed, row + 1)
            c = item(listed, row + 2)
            d = item(listed, row + 3)
            following = item(listed, row + _QUERIES) * pairs
            sums0 = sums1 = sums2 = sums3 = splat(np.int32(0), LANES)
            for k in range(pairs):
                # A tile's queries outgrow the L2 cache, and the CPU does not foresee short rows.
                prefetch(queries, following + _QUERIES * k)
                # With only a few queries, the search would wait for the targets in memory.
                for line in range(0, LANES, _LINE_WORDS):
                    prefetch(panels, (panel * pairs + k) * LANES + _PAGE_WORDS + line)
                targets = reinterpret(load(panels, (panel * pairs + k) * LANES, LANES), np.int16)
                sums0 = sums0 + _pair_products(targets, item(queries, a * pairs + k))
                sums1 = sums1 + _pair_products(targets, item(queries, b * pairs + k))
                sums2 = sums2 + _pair_products(targets, item(queries, c * pairs + k))
                sums3 = sums3 + _pair_products(targets, item(queries, d * pairs + k))
            at = row * pitch + (panel * LANES if pitch > LANES else 0)
            store(scores, at, _scaled(sums0, item(offsets, a), panel_offsets, scale))
            store(scores, at + pitch, _scaled(sums1, item(offsets, b), panel_offsets, scale))
            store(scores, at + 2 * pitch, _scaled(sums2, item(offsets, c), panel_offsets, scale))
            store(scores, at + 3 * pitch, _scaled(sums3, item(offsets, d), panel_offsets, scale))


class ByteBounds:
    """Upper bounds on the scores of fixed queries, from rows that are quantised to bytes.

    A row is an integer step times its bytes, plus an error. By Cauchy-Schwarz, the product of two
    rows differs from that of their quantisations by at most each one's norm times the other's
    error. The same inequality bounds the product of the runs that are still to come by their norms.
    Where floors are high, or the first elements vary most, a few runs so rule out most pairs.

    Applied once more, it bounds those three products by one: that of the two rows' *slacks*.

    The score to bound is ``factor_a * factor_b * (a @ b) + offset_a + offset_b``. Queries and
    targets both come as `panels`, from `InnerProduct.prepare`, and as `terms`: their factors and
    their offsets, float64 (2, rows).
    """

    def __init__(self, panels: Array, terms: Array) -> None:
        self._buffer = _byte_buffer(panels)
        quantized = _quantize(panels, self._buffer)
        self._error_ratio = quantized.error_ratio()
        self._words = _regroup_queries(quantized.words) ^ _SIGN_BITS
        self._statistics = _regroup_queries(quantized.statistics(terms, self._error_ratio))
        self._is_in_range = _are_in_range(terms[0])

    def candidates(self, panels: Array, terms: Array, floors: Array) -> tuple[Array, Array] | None:
        """For each panel of targets, the queries whose bound reaches their float32 floor.

        Returns the queries, one panel's after another's, and where each panel's begin. Returns None
        if they are too many to be worth picking out, or if the factors are out of range.
        """
        if not (self._is_in_range and _are_in_range(terms[0])):
            return None
        thresholds = np.full(round_up(len(floors), _QUERIES), np.inf, np.float32)
        with np.errstate(over="ignore", under="ignore"):
            thresholds[: len(floors)] = floors - abs(floors) * _MARGIN
        listed = np.empty(len(panels) * len(thresholds), int)
        starts = np.zeros(len(panels) + 1, int)
        if len(self._buffer) < len(panels):  # It is reused, since fresh pages are slow.
            self._buffer = _byte_buffer(panels)
        quantized = _quantize(panels, self._buffer)
        statistics = quantized.statistics(terms, self._error_ratio)
        targets = (quantized.words, quantized.corrections, statistics)
        if _find_candidates(self._words, self._statistics, thresholds, *targets, listed, starts):
            return listed[: starts[-1]], starts
        return None


def _are_in_range(factors: Array) -> bool:
    smallest = factors.min(where=factors > 0, initial=1)
    return bool(smallest >= _MIN_FACTOR and factors.max() <= _MAX_FACTOR)


def _regroup_queries(panels: Array) -> Array:
    """Cut panels of `LANES` rows into contiguous panels of `_QUERIES` rows."""
    groups = panels.reshape(*panels.shape[:2], -1, _QUERIES).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(groups)


def _byte_buffer(panels: Array) -> Array:
    return padded_empty((len(panels), panels.shape[1] // 2, LANES), np.int32)


class _Quantized(NamedTuple):
    """Panels of int16 rows as signed bytes.

    Attributes
    ----------
    words : int32 (panels, words, lanes), with four bytes in each
    corrections : int32 (panels, runs, lanes). Queries are multiplied as unsigned bytes, 128 too
        high. An accumulator that starts from its run's correction cancels that.
    steps : int32 (panels, lanes)
    squares, errors : int32 (panels, runs, lanes): up to the end of each run, the squared norms of
        the rows and of their errors
    """

    words: Array
    corrections: Array
    steps: Array
    squares: Array
    errors: Array

    def error_ratio(self) -> float:
        """The usual ratio of a row's error to its norm. Slacks are tightest for such rows."""
        errors = self.errors[:, -1].sum(dtype=float)
        squares = self.squares[:, -1].sum(dtype=float)
        return max(float(np.sqrt(errors / max(squares, 1))), float(_MARGIN))

    def statistics(self, terms: Array, error_ratio: float) -> Array:
        """float32 (panels, `_SLACK` + runs, lanes). Both sides must take one `error_ratio`."""
        count, runs, _ = self.squares.shape
        padded = np.zeros((2, count * LANES), np.float32)
        statistics = padded_empty((count, _SLACK + runs, LANES), np.float32)
        with np.errstate(over="ignore", under="ignore"):
            padded[:, : terms.shape[1]] = terms
        _fill_statistics(
            self.steps, self.squares, self.errors, padded, np.float32(error_ratio), statistics
        )
        return statistics


def _quantize(panels: Array, buffer: Array) -> _Quantized:
    """The bytes are written into `buffer`."""
    count = len(panels)
    by_run = (count, ceil_divide(buffer.shape[1], _RUN_WORDS), LANES)
    quantized = _Quantized(
        words=buffer[:count],
        corrections=np.empty(by_run, np.int32),
        steps=np.empty((count, LANES), np.int32),
        squares=np.empty(by_run, np.int32),
        errors=np.empty(by_run, np.int32),
    )
    _quantize_panels(panels, *quantized)
    return quantized


@kernel
def _quantize_panels(
    panels: Array,
    words: Array,
    corrections: Array,
    row_steps: Array,
    run_squares: Array,
    run_errors: Array,
) -> None:
    """Fill the fields of `_Quantized`. Each lane is one row."""
    length = words.shape[1]
    runs = corrections.shape[1]
    zero = splat(np.int32(0), LANES)
    signs = splat(_SIGN_BITS, LANES)
    for panel in range(panels.shape[0]):
        origin = panel * length
        # Find the squared norms of the row, of its largest pair and of its largest half of a run.
        max_pair = max_half = squares = errors = zero
        for run in range(runs):
            stop = origin + ((run + 1) * _RUN_WORDS if run + 1 < runs else length)
            for half in range(2):
                of_half = zero
                for word in range(origin + run * _RUN_WORDS, stop):
                    values = reinterpret(load(panels, (2 * word + half) * LANES, LANES), np.int16)
                    of_pair = paired_products(values, values)
                    of_half = of_half + of_pair
                    max_pair = where(of_pair >= max_pair, of_pair, max_pair)
                squares = squares + of_half
                max_half = where(of_half >= max_half, of_half, max_half)
            store(run_squares, (panel * runs + run) * LANES, squares)
        # The smallest integer step with which neither of those overflows an accumulator.
        by_pair = square_root(convert(max_pair, np.float32)) / splat(_PAIR_NORM, LANES)
        by_run = square_root(convert(max_half, np.float32)) / splat(_HALF_RUN_NORM, LANES)
        min_step = where(by_pair >= by_run, by_pair, by_run)
        step = convert(min_step, np.int32) + splat(np.int32(1), LANES)
        store(row_steps, panel * LANES, step)
        steps = reinterpret(step * splat(np.int32(0x10001), LANES), np.int16)
        inverses = splat(np.float32(1), _PAIR_LANES) / convert(steps, np.float32)
        # Divide by the step, pack the bytes four to a word, and sum the squared errors.
        for run in range(runs):
            stop = origin + ((run + 1) * _RUN_WORDS if run + 1 < runs else length)
            correction = zero
            for word in range(origin + run * _RUN_WORDS, stop):
                packed = zero
                # The next panel arrives from memory meanwhile.
                for line in range(0, 2 * LANES, _LINE_WORDS):
                    prefetch(panels, 2 * (word + length) * LANES + line)
                for half in range(1, -1, -1):
                    values = reinterpret(load(panels, (2 * word + half) * LANES, LANES), np.int16)
                    quotients = convert(values, np.float32) * inverses
                    biased = quotients + splat(_ROUNDING_BIAS, _PAIR_LANES)
                    codes = convert(convert(biased, np.int32), np.int16)
                    error = values - (codes - splat(np.int16(128), _PAIR_LANES)) * steps
                    errors = errors + paired_products(error, error)
                    two_bytes = convert(reinterpret(convert(codes, np.uint8), np.uint16), np.int32)
                    packed = packed * splat(np.int32(2**16), LANES) | two_bytes
                store(words, word * LANES, packed ^ signs)
                negated = reinterpret(signs, np.int8) - reinterpret(packed, np.int8)
                correction = add_byte_products(correction, signs, reinterpret(negated, np.int32))
            store(corrections, (panel * runs + run) * LANES, correction)
            store(run_errors, (panel * runs + run) * LANES, errors)


@kernel
def _fill_statistics(
    steps: Array, squares: Array, errors: Array, terms: Array, ratio: Any, statistics: Array
) -> None:
    """See `_Quantized.statistics`.

    With n and e the norms of a row's runs so far and of their error, and t that of its other runs,
    ``n * e' + e * n' + t * t'`` is at most the product of ``sqrt(ratio * n² + e² / ratio + t²)``
    for the two rows.
    """
    runs = squares.shape[1]
    margin = splat(_MARGIN, LANES)
    ratios = splat(ratio, LANES)
    for panel in range(squares.shape[0]):
        at = panel * (_SLACK + runs) * LANES
        factor = load(terms, panel * LANES, LANES)
        step = convert(load(steps, panel * LANES, LANES), np.float32)
        store(statistics, at + _STEP * LANES, step * factor)
        # Move the offset up by the margin, whatever its sign.
        offset = load(terms, terms.shape[1] + panel * LANES, LANES)
        raised = offset + offset * margin
        lowered = offset - offset * margin
        store(statistics, at + _OFFSET * LANES, where(raised >= lowered, raised, lowered))
        whole = load(squares, (panel * runs + runs - 1) * LANES, LANES)
        rounding = convert(whole, np.float32) * (margin + margin)
        for run in range(runs):
            so_far = load(squares, (panel * runs + run) * LANES, LANES)
            error = convert(load(errors, (panel * runs + run) * LANES, LANES), np.float32)
            # This covers the norms of both the row and its quantisation.
            norm = square_root(convert(so_far, np.float32)) + square_root(error)
            rest = convert(whole - so_far, np.float32) + rounding
            slack = square_root(ratios * norm * norm + error / ratios + rest)
            store(statistics, at + (_SLACK + run) * LANES, (slack + slack * margin) * factor)


@inline
def _excess(
    sums: Any, threshold: Any, query_stats: Array, k: int, target_stats: Array, at: int, run: int
) -> Any:
    """One query's upper bounds minus its threshold, as float32 bits: only their sign is used.

    `sums` are the products of the bytes up to the end of `run`. The query's statistics begin at
    `k`, and the panel's at `at`.
    """
    step = item(query_stats, k + _STEP * _QUERIES)
    steps = load(target_stats, at + _STEP * LANES, LANES)
    slack = item(query_stats, k + (_SLACK + run) * _QUERIES)
    slacks = load(target_stats, at + (_SLACK + run) * LANES, LANES)
    offset = item(query_stats, k + _OFFSET * _QUERIES)
    offsets = load(target_stats, at + _OFFSET * LANES, LANES)
    rest = splat(slack, LANES) * slacks + (offsets + splat(offset - threshold, LANES))
    return reinterpret(convert(sums, np.float32) * (splat(step, LANES) * steps) + rest, np.int32)


@kernel
def _find_candidates(
    queries: Array,
    query_stats: Array,
    thresholds: Array,
    words: Array,
    corrections: Array,
    stats: Array,
    listed: Array,
    starts: Array,
) -> bool:
    """Fill `listed` and `starts` for `ByteBounds.candidates`. False if they are too many."""
    length = words.shape[1]
    runs = corrections.shape[1]
    count = thresholds.shape[0]
    found = 0
    minus_one = splat(np.int32(-1), LANES)
    first_bounded_run = 0
    for panel in range(words.shape[0]):
        at = panel * (_SLACK + runs) * LANES
        ruled_out_at_first = 0
        for query in range(0, count, _QUERIES):
            sums0 = sums1 = sums2 = sums3 = splat(np.int32(0), LANES)
            for run in range(runs):
                a = b = c = d = load(corrections, (panel * runs + run) * LANES, LANES)
                stop = (run + 1) * _RUN_WORDS if run + 1 < runs else length
                for word in range(run * _RUN_WORDS, stop):
                    targets = load(words, (panel * length + word) * LANES, LANES)
                    k = query * length + word * _QUERIES
                    a = add_byte_products(a, splat(item(queries, k), LANES), targets)
                    b = add_byte_products(b, splat(item(queries, k + 1), LANES), targets)
                    c = add_byte_products(c, splat(item(queries, k + 2), LANES), targets)
                    d = add_byte_products(d, splat(item(queries, k + 3), LANES), targets)
                sums0 = sums0 + finish_byte_products(a)
                sums1 = sums1 + finish_byte_products(b)
                sums2 = sums2 + finish_byte_products(c)
                sums3 = sums3 + finish_byte_products(d)
                if run < first_bounded_run:
                    continue
                k = query * (_SLACK + runs)
                a = _excess(sums0, item(thresholds, query), query_stats, k, stats, at, run)
                b = _excess(sums1, item(thresholds, query + 1), query_stats, k + 1, stats, at, run)
                c = _excess(sums2, item(thresholds, query + 2), query_stats, k + 2, stats, at, run)
                d = _excess(sums3, item(thresholds, query + 3), query_stats, k + 3, stats, at, run)
                # Nearly always all four are ruled out, which their sign bits tell at once.
                if all_lanes(a & b & c & d <= minus_one):
                    if run == first_bounded_run:
                        ruled_out_at_first += _QUERIES
                    break
                if run + 1 < runs:
                    continue
                # Each query is written, but counted only if a lane passes. A branch here would
                # often be mispredicted.
                put(listed, found, query)
                found += not all_lanes(a <= minus_one)
                put(listed, found, query + 1)
                found += not all_lanes(b <= minus_one)
                put(listed, found, query + 2)
                found += not all_lanes(c <= minus_one)
                put(listed, found, query + 3)
                found += not all_lanes(d <= minus_one)
        put(starts, panel + 1, found)
        if found > count * (_MAX_CANDIDATE_SHARE * panel + 2):
            return False
        if ruled_out_at_first < _LEAST_RULED_OUT * count and first_bounded_run + 1 < runs:
            first_bounded_run += 1
        elif panel % _PANELS_BETWEEN_TRIALS == _PANELS_BETWEEN_TRIALS - 1 and first_bounded_run:
            first_bounded_run -= 1
    return True
