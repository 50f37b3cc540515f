"""What one core can do at best, and a way to run a benchmark with and without AVX-512.

A limit is the rate of a loop that does a kernel's essential step and nothing else, on data that
lie in registers or in the first cache.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np

from benchmarks.common import timed
from benchmarks.processes import AVX2_ONLY, CHECKOUT
from distlbp.kernels.buffers import padded_empty
from distlbp.kernels.jit import kernel
from distlbp.kernels.simd import (
    REGISTER_BYTES,
    add_byte_products,
    item,
    load,
    put,
    splat,
    store,
    where,
)

LEVEL = {64: "AVX-512", 32: "AVX2"}.get(REGISTER_BYTES, "128-bit vectors")
METHOD = (
    "A limit is the rate, in this run, of a loop that does only the step named, on data in "
    "registers or in the first cache."
)
# Elements of 16 and of 32 bits in a register, and enough registers to hide every latency.
SHORTS, WORDS = REGISTER_BYTES // 2, REGISTER_BYTES // 4
_FOUR, _EIGHT, _EIGHT_WORDS = 4 * SHORTS, 8 * SHORTS, 8 * WORDS
_ROWS = 16


def at_each_level(measure, bench, again=None):
    """Call ``measure(bench)``; with AVX-512, then call it or `again` with all kept to AVX2."""
    measure(bench)
    if REGISTER_BYTES == 64:
        script = "import pickle, sys; call, bench = pickle.load(sys.stdin.buffer); call(bench)"
        sent = pickle.dumps((again or measure, replace(bench, folder=bench.folder.resolve())))
        path = os.pathsep.join([str(CHECKOUT), *sys.path])
        environment = os.environ | AVX2_ONLY | {"PYTHONPATH": path}
        subprocess.run([sys.executable, "-c", script], input=sent, env=environment, check=True)


def compared_pixels(bench):
    """16-bit numbers compared, each setting a bit, in a second."""
    return _rate(_compare, np.int16, _FOUR, bench)


def increments(bench):
    """Counters looked up and raised in a second."""
    return _rate(_count, np.uint16, 1, bench)


def added_bits(bench):
    """Bits through a full adder in a second."""
    return _rate(_add_bits, np.uint16, 16 * _FOUR, bench)


def added_bytes(bench):
    """Bytes loaded and added in a second."""
    return _rate(_add_rows, np.uint16, 2 * _EIGHT, bench)


def byte_products(bench):
    """Bytes multiplied and added in a second."""
    return _rate(_multiply_bytes, np.int32, 4 * _EIGHT_WORDS, bench)


def _rate(loop, dtype, per_step, bench):
    data, steps = padded_empty((_ROWS + 2, _EIGHT), dtype), bench.size(2**22, 2**10)
    data[:] = np.arange(data.size).reshape(data.shape) * 7 % 1021
    return per_step * steps / timed(lambda: loop(data, steps), 7)[0]


@kernel
def _compare(data, steps):
    codes, centre = load(data, 0, _FOUR), splat(item(data, 99), _FOUR)
    for step in range(steps):
        is_lower = load(data, (step & _ROWS - 1) * _FOUR, _FOUR) <= centre
        codes = where(is_lower, codes ^ centre, codes)
    store(data, 0, codes)


@kernel
def _count(data, steps):
    for step in range(steps):
        at = 128 + item(data, step & 127)
        put(data, at, item(data, at) + 1)


@kernel
def _add_bits(data, steps):
    a, b = load(data, 0, _FOUR), load(data, _FOUR, _FOUR)
    for step in range(steps):
        c = load(data, (step & _ROWS - 1) * _FOUR, _FOUR)
        a, b = a ^ b ^ c, a & b | (a ^ b) & c
    store(data, 0, a + b)


@kernel
def _add_rows(data, steps):
    sums = load(data, 0, _EIGHT)
    for step in range(steps):
        sums = sums + load(data, (step & _ROWS - 1) * _EIGHT, _EIGHT)
    store(data, 0, sums)


@kernel
def _multiply_bytes(data, steps):
    tally = load(data, 0, _EIGHT_WORDS)
    for step in range(steps):
        row = load(data, (step & _ROWS - 1) * _EIGHT_WORDS, _EIGHT_WORDS)
        tally = add_byte_products(tally, splat(item(data, 0), _EIGHT_WORDS), row)
    store(data, 0, tally)
