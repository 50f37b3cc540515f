"""Multiplying 16-bit integers and adding neighbours, which x86 does in one instruction."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

from distlbp.kernels.vectors import REGISTER_BYTES, Vector

# LLVM does not find the instruction in the portable form once one factor is a broadcast.
_INSTRUCTIONS = {64: "llvm.x86.avx512.pmaddw.d.512", 32: "llvm.x86.avx2.pmadd.wd"}
_INT32 = ir.IntType(32)


@intrinsic  # type: ignore[untyped-decorator]
def paired_products(_: Any, left: Any, right: Any) -> Any:
    """``left[2k] * right[2k] + left[2k + 1] * right[2k + 1]``, as int32, from int16 vectors.

    The vectors fill a power of two of registers.
    """
    if left != right or left.element != types.int16:
        return None

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _products(builder, *values)

    return Vector(types.int32, left.lanes // 2)(left, right), generate


def _products(builder: Any, left: Any, right: Any) -> Any:
    lanes, half = left.type.count, left.type.count // 2
    if REGISTER_BYTES not in _INSTRUCTIONS:
        wide = ir.VectorType(_INT32, lanes)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        return builder.add(*(_pick(builder, range(k, lanes, 2), products) for k in (0, 1)))
    if 2 * lanes == REGISTER_BYTES:
        signature = ir.FunctionType(ir.VectorType(_INT32, half), [left.type, right.type])
        function = get_or_insert_function(builder.module, signature, _INSTRUCTIONS[REGISTER_BYTES])
        return builder.call(function, [left, right])
    halves = [
        _products(builder, _pick(builder, part, left), _pick(builder, part, right))
        for part in (range(half), range(half, lanes))
    ]
    return _pick(builder, range(half), *halves)


def _pick(builder: Any, lanes: range, *vectors: Any) -> Any:
    mask = ir.VectorType(_INT32, len(lanes))(list(lanes))
    return builder.shuffle_vector(vectors[0], vectors[-1], mask)
