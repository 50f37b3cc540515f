"""A hint to the processor, for loops that jump through memory where it cannot foresee."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line of an element. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        element = builder.gep(data, [context.cast(builder, arguments[1], offset, types.intp)])
        address, flag = builder.bitcast(element, cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        hint = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
        builder.call(hint, [address, flag(0), flag(3), flag(1)])  # To read, to keep, as data.

    return types.void(array, offset), generate
