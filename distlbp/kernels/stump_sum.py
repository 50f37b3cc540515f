"""The boosted score of MB-LBP: a weighted count of the bins in which two faces are close.

A few queries are scored directly, with a 16-bit lane for each target. Many queries are scored by
bit slicing, with one bit of a vector for each target. Each count that the queries may have is then
tested once against a panel of targets. A query looks up its stumps' result bits, and a circuit of
full adders sums them with their weights.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.buffers import ceil_divide, padded_empty, round_up
from distlbp.kernels.comparator import Comparator
from distlbp.kernels.jit import inline, kernel
from distlbp.kernels.panels import transposed_panels
from distlbp.kernels.simd import (
    REGISTER_BYTES,
    convert,
    item,
    load,
    reinterpret,
    splat,
    store,
    where,
)

#: Weights have ten bits, so that `_RUN_STUMPS` of them add up in a 16-bit lane.
MAX_WEIGHT = 1023
#: With more stumps a sum could pass 2²⁴ and be rounded as float32.
MAX_STUMPS = 16_384
_BLOCK_QUERIES = 2048
_MIN_SLICED_QUERIES = 256

# Bit slicing. Bit b of lane l stands for target b * _LANES + l of a panel.
_LANES = REGISTER_BYTES // 2
_BITS = 16
_PANEL = _BITS * _LANES
#: This many queries pass through the circuit side by side, so a wire has `_WIRE_LANES` lanes.
_GROUP_QUERIES = 4
_WIRE_LANES = _GROUP_QUERIES * _LANES
#: This many stumps share a lookup table, which stays in the L2 cache.
STAGE_STUMPS = 128
_BAND_QUERIES = 32
#: Wire 0 is always 0. The digits of the sum so far come next, the lowest first, then the inputs.
FIRST_PLANE = 1

# Direct scoring. Four vectors of sums, which are half a panel, stay in registers.
_DIRECT_LANES = _PANEL // 8
_RUN_STUMPS = 64

# The 32-bit lanes in a vector of either kind.
_WORDS = _LANES // 2
_DIRECT_WORDS = _DIRECT_LANES // 2


@dataclass(frozen=True)
class Circuit:
    """Full adders that compute a weighted sum of bits, as binary digits.

    On vectors, each gate serves as many sums as a vector has bits. The circuit runs in stages, each
    of which adds some inputs to the sum so far. The first stage reads no earlier sum.

    Attributes
    ----------
    adders : uint16 (adders, 5), the wires of each adder's three inputs, its sum and its carry
    stages : int64 (stages + 1,), the first adder of each stage
    planes : uint16 (stages, digits), the wires on which each stage leaves the sum's digits
    wires : the number of wires
    """

    adders: Array
    stages: Array
    planes: Array
    wires: int


@dataclass(frozen=True)
class StumpSum(Comparator):
    """``sum(|weight| * ((|a - b| <= threshold) == (weight > 0)))`` over uint16 bin counts.

    Each column of a row has one decision stump: an integer threshold and an integer weight.
    """

    name = "stump-sum"

    thresholds: Array
    weights: Array

    def prepare(self, targets: Array) -> tuple[Array, int]:
        counts = self.counts(targets, len(self.weights))
        return transposed_panels(counts, _PANEL, self._order), len(targets)

    def compare(self, queries: Array, prepared: tuple[Array, int]) -> Array:
        return self.scorer(queries)(prepared)

    def scorer(self, queries: Array) -> Callable[[tuple[Array, int]], Array]:
        queries = self.counts(queries, len(self.weights))
        parts = [slice(k, k + _BLOCK_QUERIES) for k in range(0, len(queries), _BLOCK_QUERIES)]
        fills = [self._block_scorer(queries[part]) for part in parts]

        def score(prepared: tuple[Array, int]) -> Array:
            panels, target_count = prepared
            scores = padded_empty((len(queries), len(panels) * _PANEL), np.float32)
            for part, fill in zip(parts, fills, strict=True):
                fill(panels, scores[part])
            return scores[:, :target_count]

        return score

    def pairs(self, queries: Array, targets: Array) -> Array:
        gaps = np.maximum(queries, targets) - np.minimum(queries, targets)
        return sum_votes(gaps <= self.thresholds, self.weights)

    def _block_scorer(self, queries: Array) -> Callable[[Array, Array], None]:
        """A function of (panels, scores) that fills in the scores of these queries."""
        offsets, spans, weights = self._range_tests
        if len(queries) >= _MIN_SLICED_QUERIES:
            return _sliced_scorer(queries, self._order, offsets, spans, self._circuit)
        lows = queries.take(self._order, axis=1) + offsets
        stumps = _doubled(lows), _doubled(spans), _doubled(weights)

        def fill(panels: Array, scores: Array) -> None:
            _sum_directly(*stumps, panels, np.empty(4 * _DIRECT_LANES, np.int16), scores)

        return fill

    @cached_property
    def _order(self) -> Array:
        """The stumps by rising weight, in which order the circuit needs the fewest adders."""
        return np.argsort(abs(self.weights), kind="stable")

    @cached_property
    def _range_tests(self) -> tuple[Array, Array, Array]:
        """Each stump as one test, ``b - (a + offset) <= span``: offsets, spans and weights.

        The subtraction wraps in 16 bits, so "near" and "far" are both a single range. Both sides
        are moved by 2¹⁵, since AVX2 compares only signed integers.
        """
        thresholds = self.thresholds[self._order].astype(np.int64)
        weights = self.weights[self._order]
        offsets = np.where(weights > 0, -thresholds, thresholds + 1) + 2**15
        spans = np.where(weights > 0, 2 * thresholds, 2**16 - 2 - 2 * thresholds) + 2**15
        return offsets.astype(np.uint16), spans.astype(np.int16), abs(weights).astype(np.uint16)

    @cached_property
    def _circuit(self) -> Circuit:
        return weighted_sum_circuit(self._range_tests[2].tolist(), STAGE_STUMPS)


def sum_votes(is_near: Array, weights: Array) -> Array:
    """float32 scores (pairs,) from boolean `is_near` (pairs, stumps). The sums are exact."""
    scores: Array = (is_near == (weights > 0)).astype(np.float32) @ abs(weights).astype(np.float32)
    return scores


def weighted_sum_circuit(weights: list[int], stage_inputs: int) -> Circuit:
    """Build the circuit for non-negative integer weights, with `stage_inputs` in each stage."""
    digits = sum(weights).bit_length()
    adders: list[int] = []
    stages = [0]
    planes = []
    max_sum = 0
    for first in range(0, len(weights), stage_inputs):
        inputs = weights[first : first + stage_inputs]
        # The digits of the sum so far are inputs too. One that cannot be set yet weighs 0.
        so_far = [1 << digit if 1 << digit <= max_sum else 0 for digit in range(digits)]
        max_sum += sum(inputs)
        planes.append(_add_stage(so_far + inputs, max_sum, digits, adders))
        stages.append(len(adders) // 5)
    wires = max(FIRST_PLANE + digits + stage_inputs, max(adders, default=0) + 1)
    listed = np.array(adders, np.uint16).reshape(-1, 5)
    return Circuit(listed, np.array(stages), np.array(planes, np.uint16), wires)


def _add_stage(weights: list[int], max_sum: int, digits: int, adders: list[int]) -> list[int]:
    """Append the adders that sum wires of these weights, and return the wire of each digit.

    An adder turns three bits of one weight into a bit of that weight and a carry of twice it. Bits
    that are left over at a weight that is no power of two are used twice: at its lowest set bit,
    and at the remainder.
    """
    # Weights with the most set bits go first, since they pass wires on to those with fewer.
    waiting: dict[tuple[int, int], list[int]] = defaultdict(list)
    for wire, weight in enumerate(weights, FIRST_PLANE):
        if weight:
            waiting[-weight.bit_count(), weight].append(wire)
    # Wires are reused, so that they all stay in the L1 cache.
    spare: list[int] = []
    unused = FIRST_PLANE + len(weights)
    further_readers: Counter[int] = Counter()
    planes = [0] * digits
    while waiting:
        key = min(waiting)
        negated_bits, weight = key
        wires = waiting.pop(key)
        is_digit = negated_bits == -1
        if weight > max_sum:  # Such a bit is never set.
            continue
        while len(wires) > (1 if is_digit else 2):
            taken = wires[:3]
            wires = wires[3:]
            for wire in taken:
                if further_readers.get(wire):
                    further_readers[wire] -= 1
                else:
                    spare.append(wire)
            while len(spare) < 2:
                spare.append(unused)
                unused += 1
            low = spare.pop()
            carry = spare.pop()
            if len(taken) == 2:  # A half adder: its third input is the zero wire.
                taken.append(0)
            adders += [*taken, low, carry]
            wires.append(low)
            waiting[negated_bits, 2 * weight].append(carry)
        if is_digit:
            planes[weight.bit_length() - 1] = wires[0]
        else:
            lowest = weight & -weight
            waiting[-1, lowest] += wires
            waiting[negated_bits + 1, weight - lowest] += wires
            further_readers.update(wires)
    return planes


def _sliced_scorer(
    queries: Array, order: Array, offsets: Array, spans: Array, circuit: Circuit
) -> Callable[[Array, Array], None]:
    """A function of (panels, scores) that fills in the scores of these queries by bit slicing.

    A stump passes if ``target - (query + offset) <= span``, in int16. The stumps, and the features
    of the panels, are the queries' columns in this `order`.
    """
    counts, starts, shifts, slots = _table_entries(queries, order)
    lows = _doubled(counts + offsets.repeat(np.diff(starts)))
    table_size = np.diff(starts[:-1:STAGE_STUMPS], append=starts[-1]).max()

    def fill(panels: Array, scores: Array) -> None:
        table = padded_empty((table_size, _LANES), np.uint16)
        sums = padded_empty((slots.shape[1], circuit.planes.shape[1], _LANES), np.uint16)
        wires = padded_empty((circuit.wires, _WIRE_LANES), np.uint16)
        wires[0] = 0
        gates = circuit.adders, circuit.stages, circuit.planes
        _sum_sliced(lows, spans, starts, shifts, slots, *gates, panels, table, wires, sums, scores)

    return fill


def _doubled(values: Array) -> Array:
    """Each 16-bit value twice in 32 bits, which CPUs broadcast from memory at no cost."""
    return values.view(np.uint16) * np.uint32(0x10001)


def _table_entries(queries: Array, order: Array) -> tuple[Array, Array, Array, Array]:
    """The query counts for which each stump's test is tabulated, and where a query finds its own.

    A stump's entries are all counts from the lowest to the highest among the queries. If those
    outnumber the queries, each query's count is listed instead.

    Returns
    -------
    counts : uint16 (entries,), one stump's after another's
    starts : int64 (stumps + 1,), the first entry of each stump
    shifts : int64 (stumps,)
    slots : uint16 (stages, queries, `STAGE_STUMPS`); slot plus shift is a query's entry
    """
    count = len(queries)
    lowest = queries.min(axis=0)[order]
    highest = queries.max(axis=0)[order]
    sizes = np.minimum((highest - lowest).astype(np.int64) + 1, count)
    starts = np.r_[0, sizes.cumsum()]
    listed = np.flatnonzero(sizes == count)
    lowest[listed] = 0
    shifts = starts[:-1] - lowest
    query_numbers = np.arange(count)[:, None]
    counts = (np.arange(starts[-1]) - shifts.repeat(sizes)).astype(np.uint16)
    counts[starts[listed] + query_numbers] = queries[:, order[listed]]
    # The last query is repeated to fill its group, and the first stumps to fill the last stage.
    stages = np.resize(order, (ceil_divide(len(order), STAGE_STUMPS), STAGE_STUMPS))
    slots = np.empty((len(stages), round_up(count, _GROUP_QUERIES), STAGE_STUMPS), np.uint16)
    for first in range(0, count, _BAND_QUERIES):  # A band stays in cache for both steps.
        band = queries[first : first + _BAND_QUERIES].take(stages, axis=1, mode="wrap")
        slots[:, first : first + len(band)] = band.transpose(1, 0, 2)
    slots[listed // STAGE_STUMPS, :count, listed % STAGE_STUMPS] = query_numbers.T
    slots[:, count:] = slots[:, count - 1 : count]
    return counts, starts, shifts, slots


@inline
def _broadcast(values: Array, k: int) -> Any:
    """An int16 vector of ``values[k]``, where `values` comes from `_doubled`."""
    return reinterpret(splat(item(values, k), _DIRECT_WORDS), np.int16)


@inline
def _vote(sums: Any, counts: Any, low: Any, span: Any, weight: Any) -> Any:
    """Add a stump's weight in the lanes that pass its range test."""
    return where(reinterpret(counts, np.int16) - low <= span, sums + weight, sums)


@kernel
def _sum_directly(
    lows: Array, spans: Array, weights: Array, panels: Array, sums: Array, scores: Array
) -> None:
    """Fill `scores` (queries, panels × `_PANEL`) by testing each stump on each pair.

    `lows` (queries, stumps) is each query's count plus the stump's offset. Runs of stumps are
    summed in 16 bits, and then added to the float32 scores through the scratch array `sums`.
    """
    stumps = spans.size
    pitch = scores.shape[1]
    for panel in range(panels.shape[0]):
        for first in range(0, stumps, _RUN_STUMPS):
            stop = first + _RUN_STUMPS if first + _RUN_STUMPS < stumps else stumps
            # Each query takes two passes, one for each half of the panel.
            for task in range(2 * lows.shape[0]):
                query = task >> 1
                lane = (task & 1) * 4 * _DIRECT_LANES
                # Four vectors, since the parts of one wide vector would all be loaded at once, and
                # spill from the registers.
                a = b = c = d = splat(np.int16(0), _DIRECT_LANES)
                for k in range(first, stop):
                    at = (panel * stumps + k) * _PANEL + lane
                    low = _broadcast(lows, query * stumps + k)
                    span = _broadcast(spans, k)
                    weight = _broadcast(weights, k)
                    a = _vote(a, load(panels, at, _DIRECT_LANES), low, span, weight)
                    b = _vote(b, load(panels, at + _DIRECT_LANES, _DIRECT_LANES), low, span, weight)
                    c = _vote(
                        c, load(panels, at + 2 * _DIRECT_LANES, _DIRECT_LANES), low, span, weight
                    )
                    d = _vote(
                        d, load(panels, at + 3 * _DIRECT_LANES, _DIRECT_LANES), low, span, weight
                    )
                store(sums, 0, a)
                store(sums, _DIRECT_LANES, b)
                store(sums, 2 * _DIRECT_LANES, c)
                store(sums, 3 * _DIRECT_LANES, d)
                for part in range(0, 4 * _DIRECT_LANES, _DIRECT_LANES):
                    at = query * pitch + panel * _PANEL + lane + part
                    added = convert(
                        reinterpret(load(sums, part, _DIRECT_LANES), np.uint16), np.float32
                    )
                    store(scores, at, added + load(scores, at, _DIRECT_LANES) if first else added)


@kernel
def _sum_sliced(
    lows: Array,
    spans: Array,
    starts: Array,
    shifts: Array,
    slots: Array,
    adders: Array,
    stages: Array,
    planes: Array,
    panels: Array,
    table: Array,
    wires: Array,
    sums: Array,
    scores: Array,
) -> None:
    """Fill `scores` (queries, panels × `_PANEL`) by bit slicing.

    `lows` is each table entry's count plus its stump's offset. See `_table_entries` and `Circuit`
    for the other inputs. `table`, `wires` and `sums` are scratch.
    """
    stumps = spans.shape[0]
    digits = planes.shape[1]
    zero = splat(np.uint16(0), _LANES)
    one = splat(np.uint16(1), _LANES)
    for panel in range(panels.shape[0]):
        for stage in range(planes.shape[0]):
            first = stage * STAGE_STUMPS
            stop = first + STAGE_STUMPS if first + STAGE_STUMPS < stumps else stumps
            stage_start = item(starts, first)
            # Test every entry against the panel, and pack the results as bits.
            for stump in range(first, stop):
                span = splat(item(spans, stump), _LANES)
                origin = (panel * stumps + stump) * _PANEL
                for entry in range(item(starts, stump), item(starts, stump + 1)):
                    low = reinterpret(splat(item(lows, entry), _WORDS), np.int16)
                    passed = zero
                    bit = one
                    for part in range(_BITS):
                        counts = reinterpret(load(panels, origin + part * _LANES, _LANES), np.int16)
                        passed = where(counts - low <= span, passed | bit, passed)
                        bit = bit + bit
                    store(table, (entry - stage_start) * _LANES, passed)
            for group in range(sums.shape[0] // _GROUP_QUERIES):
                origin = (stage * slots.shape[1] + group * _GROUP_QUERIES) * STAGE_STUMPS
                # Put the queries' result bits, and their sums so far, on the input wires.
                for k in range(stop - first):
                    wire = (FIRST_PLANE + digits + k) * _WIRE_LANES
                    shift = item(shifts, first + k) - stage_start
                    for query in range(_GROUP_QUERIES):
                        entry = item(slots, origin + query * STAGE_STUMPS + k) + shift
                        store(wires, wire + query * _LANES, load(table, entry * _LANES, _LANES))
                for plane in range(digits):
                    kept = load(sums, (group * digits + plane) * _WIRE_LANES, _WIRE_LANES)
                    store(wires, (FIRST_PLANE + plane) * _WIRE_LANES, kept)
                # Run this stage's adders, and keep the digits of the new sums.
                for adder in range(item(stages, stage), item(stages, stage + 1)):
                    at = 5 * adder
                    x = item(adders, at)
                    y = item(adders, at + 1)
                    z = item(adders, at + 2)
                    digit = item(adders, at + 3)
                    carry = item(adders, at + 4)
                    for lane in range(0, _WIRE_LANES, _LANES):
                        a = load(wires, x * _WIRE_LANES + lane, _LANES)
                        b = load(wires, y * _WIRE_LANES + lane, _LANES)
                        c = load(wires, z * _WIRE_LANES + lane, _LANES)
                        store(wires, digit * _WIRE_LANES + lane, a ^ b ^ c)
                        store(wires, carry * _WIRE_LANES + lane, (a & b) | ((a ^ b) & c))
                for plane in range(digits):
                    wire_of_digit = item(planes, stage * digits + plane)
                    kept = load(wires, wire_of_digit * _WIRE_LANES, _WIRE_LANES)
                    store(sums, (group * digits + plane) * _WIRE_LANES, kept)
        # Turn the binary digits into one number for each target.
        for query in range(scores.shape[0]):
            at = query // _GROUP_QUERIES * digits * _WIRE_LANES + query % _GROUP_QUERIES * _LANES
            bit = one
            for part in range(_BITS):
                score = convert(zero, np.int32)
                for plane in range(digits - 1, -1, -1):
                    is_set = (load(sums, at + plane * _WIRE_LANES, _LANES) & bit) == bit
                    score = score + score + convert(is_set, np.int32)
                column = panel * _PANEL + part * _LANES
                store(scores, query * scores.shape[1] + column, convert(score, np.float32))
                bit = bit + bit
