"""A circuit of full adders that gives the weighted sum of many bits, as binary digits.

On a vector, each gate serves as many sums as it has bits. Three bits of one weight make a bit of
that weight and one of twice it. What is left over counts twice, with its weight split in two.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from distlbp.arrays import Array

#: Wire 0 is always 0. The digits of the sum so far come next, the lowest first, then the inputs.
FIRST_PLANE = 1


@dataclass(frozen=True)
class Circuit:
    """Stages, each of which adds some inputs to the sum so far. The first reads no such sum.

    Attributes
    ----------
    adders : (adders, 5), the wires of the three bits, their sum and their carry
    stages : (stages + 1,), the first adder of each
    planes : (stages, digits), the wires on which each stage leaves the sum
    wires : how many there are
    """

    adders: Array
    stages: Array
    planes: Array
    wires: int


def weighing_circuit(weights: list[int], stage_inputs: int) -> Circuit:
    """For whole weights that are not negative. Sorted ones take the fewest adders."""
    digits = sum(weights).bit_length()
    adders: list[int] = []
    stages, planes, most = [0], [], 0
    for first in range(0, len(weights), stage_inputs):
        inputs = weights[first : first + stage_inputs]
        so_far = [1 << digit if 1 << digit <= most else 0 for digit in range(digits)]
        most += sum(inputs)
        planes.append(_add_stage(so_far + inputs, most, digits, adders))
        stages.append(len(adders) // 5)
    wires = max(FIRST_PLANE + digits + stage_inputs, max(adders, default=0) + 1)
    listed = np.array(adders, np.uint16).reshape(-1, 5)
    return Circuit(listed, np.array(stages), np.array(planes, np.uint16), wires)


def _add_stage(weights: list[int], most: int, digits: int, adders: list[int]) -> list[int]:
    """Append the adders for wires of these weights, and return the wire of each digit."""
    # Weights with the most set bits go first, since they pass wires on to those with fewer.
    waiting: dict[tuple[int, int], list[int]] = defaultdict(list)
    for wire, weight in enumerate(weights, FIRST_PLANE):
        if weight:
            waiting[-weight.bit_count(), weight].append(wire)
    # Wires are used again, so that they all stay in the first cache.
    spare, unused = list[int](), FIRST_PLANE + len(weights)
    further_readers, planes = Counter[int](), [0] * digits
    while waiting:
        negated_bits, weight = key = min(waiting)
        wires, is_digit = waiting.pop(key), negated_bits == -1
        if weight > most:  # Such a bit is never set.
            continue
        while len(wires) > (1 if is_digit else 2):
            taken, wires = wires[:3], wires[3:]
            for wire in taken:
                if further_readers.get(wire):
                    further_readers[wire] -= 1
                else:
                    spare.append(wire)
            while len(spare) < 2:
                spare.append(unused)
                unused += 1
            low, carry = spare.pop(), spare.pop()
            adders += [*[*taken, 0][:3], low, carry]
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
