"""Stump sums for many queries, with a bit of a vector for each target.

Each count that the queries may have is tested once against a panel of targets. A query then looks
up its stumps' bits, and a circuit of adders weighs them.
"""

from collections.abc import Callable

import numpy as np

from distlbp.arrays import Array
from distlbp.kernels.adders import FIRST_PLANE, Circuit
from distlbp.kernels.buffers import with_slack
from distlbp.kernels.jit import kernel
from distlbp.kernels.vectors import (
    REGISTER_BYTES,
    convert,
    item,
    load,
    reinterpret,
    splat,
    store,
    where,
)

# Bit b of lane l is the target b * _LANES + l of a panel.
_LANES, _PAIRS, _BITS = REGISTER_BYTES // 2, REGISTER_BYTES // 4, 16
PANEL = _BITS * _LANES
#: A team of so many queries passes through the circuit side by side.
_QUERIES = 4
_ROW = _QUERIES * _LANES
#: So many stumps share a table, which stays in the second cache.
STAGE_STUMPS = 128
_BAND = 32


def tabled(
    queries: Array, order: Array, offsets: Array, spans: Array, circuit: Circuit
) -> Callable[[Array, Array], None]:
    """A function that fills float32 scores (queries, panels * `PANEL`) from panels of targets.

    A stump passes if ``target - (query + offset) <= span``, in int16. The stumps, and the features
    of the panels, are the queries' columns in this `order`.
    """
    counts, starts, shifts, slots = _entries(queries, order)
    lows = doubled(counts + offsets.repeat(np.diff(starts)))
    table_size = np.diff(starts[:-1:STAGE_STUMPS], append=starts[-1]).max()

    def fill(panels: Array, scores: Array) -> None:
        table = with_slack((table_size, _LANES), np.uint16)
        sums = with_slack((slots.shape[1], circuit.planes.shape[1], _LANES), np.uint16)
        wires = with_slack((circuit.wires, _ROW), np.uint16)
        wires[0] = 0
        gates = circuit.adders, circuit.stages, circuit.planes
        _sum_stumps(lows, spans, starts, shifts, slots, *gates, panels, table, wires, sums, scores)

    return fill


def doubled(values: Array) -> Array:
    """Each 16-bit value twice in 32 bits, which CPUs broadcast from memory at no cost."""
    return values.view(np.uint16) * np.uint32(0x10001)


def _entries(queries: Array, order: Array) -> tuple[Array, Array, Array, Array]:
    """Each stump's counts to test: all from the least to the most, or the queries' own if fewer.

    Returns
    -------
    counts, starts : the entries, and each stump's first
    shifts, slots : a query's entry is its stump's shift plus its slot (stages, queries, stumps)
    """
    count, least, most = len(queries), queries.min(axis=0)[order], queries.max(axis=0)[order]
    sizes = np.minimum((most - least).astype(np.int64) + 1, count)
    starts, own = np.r_[0, sizes.cumsum()], np.flatnonzero(sizes == count)
    least[own] = 0
    shifts, numbers = starts[:-1] - least, np.arange(count)[:, None]
    counts = (np.arange(starts[-1]) - shifts.repeat(sizes)).astype(np.uint16)
    counts[starts[own] + numbers] = queries[:, order[own]]
    # The last query is repeated to fill its team, and the first stumps to fill the last stage.
    stages = np.resize(order, (-(-len(order) // STAGE_STUMPS), STAGE_STUMPS))
    slots = np.empty((len(stages), count + -count % _QUERIES, STAGE_STUMPS), np.uint16)
    for first in range(0, count, _BAND):  # A band stays in cache between the two steps.
        band = queries[first : first + _BAND].take(stages, axis=1, mode="wrap")
        slots[:, first : first + len(band)] = band.transpose(1, 0, 2)
    slots[own // STAGE_STUMPS, :count, own % STAGE_STUMPS] = numbers.T
    slots[:, count:] = slots[:, count - 1 : count]
    return counts, starts, shifts, slots


@kernel
def _sum_stumps(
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
    stumps, depth = spans.shape[0], planes.shape[1]
    none, one = splat(np.uint16(0), _LANES), splat(np.uint16(1), _LANES)
    for panel in range(panels.shape[0]):
        for stage in range(planes.shape[0]):
            first = stage * STAGE_STUMPS
            stop = first + STAGE_STUMPS if first + STAGE_STUMPS < stumps else stumps
            least = item(starts, first)
            for stump in range(first, stop):
                span, origin = splat(item(spans, stump), _LANES), (panel * stumps + stump) * PANEL
                for entry in range(item(starts, stump), item(starts, stump + 1)):
                    low = reinterpret(splat(item(lows, entry), _PAIRS), np.int16)
                    passed, bit = none, one
                    for part in range(_BITS):
                        counts = reinterpret(load(panels, origin + part * _LANES, _LANES), np.int16)
                        passed, bit = where(counts - low <= span, passed | bit, passed), bit + bit
                    store(table, (entry - least) * _LANES, passed)
            for team in range(sums.shape[0] // _QUERIES):
                origin = (stage * slots.shape[1] + team * _QUERIES) * STAGE_STUMPS
                for k in range(stop - first):
                    wire, shift = (FIRST_PLANE + depth + k) * _ROW, item(shifts, first + k) - least
                    for query in range(_QUERIES):
                        entry = item(slots, origin + query * STAGE_STUMPS + k) + shift
                        store(wires, wire + query * _LANES, load(table, entry * _LANES, _LANES))
                for plane in range(depth):
                    kept = load(sums, (team * depth + plane) * _ROW, _ROW)
                    store(wires, (FIRST_PLANE + plane) * _ROW, kept)
                for adder in range(item(stages, stage), item(stages, stage + 1)):
                    at = 5 * adder
                    x, y, z = item(adders, at), item(adders, at + 1), item(adders, at + 2)
                    digit, carry = item(adders, at + 3), item(adders, at + 4)
                    for lane in range(0, _ROW, _LANES):
                        a = load(wires, x * _ROW + lane, _LANES)
                        b = load(wires, y * _ROW + lane, _LANES)
                        c = load(wires, z * _ROW + lane, _LANES)
                        store(wires, digit * _ROW + lane, a ^ b ^ c)
                        store(wires, carry * _ROW + lane, a & b | (a ^ b) & c)
                for plane in range(depth):
                    kept = load(wires, item(planes, stage * depth + plane) * _ROW, _ROW)
                    store(sums, (team * depth + plane) * _ROW, kept)
        for query in range(scores.shape[0]):
            at = query // _QUERIES * depth * _ROW + query % _QUERIES * _LANES
            bit = one
            for part in range(_BITS):
                score = convert(none, np.int32)
                for plane in range(depth - 1, -1, -1):
                    is_set = load(sums, at + plane * _ROW, _LANES) & bit == bit
                    score = score + score + convert(is_set, np.int32)
                column = panel * PANEL + part * _LANES
                store(scores, query * scores.shape[1] + column, convert(score, np.float32))
                bit = bit + bit
