"""The operations of `simd`, as numba intrinsics that emit LLVM instructions.

Numba calls an intrinsic with the *types* of its arguments. It returns its signature and a function
that generates the code, or None if it does not take those types.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, voidptr_t
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distlbp.kernels.simd import CPU_FEATURES, REGISTER_BYTES

# LLVM does not find these instructions in the portable form once one factor is a broadcast.
_WORD_PAIRS = {64: "avx512.pmaddw.d.512", 32: "avx2.pmadd.wd"}.get(REGISTER_BYTES)
_BYTE_PAIRS = {64: "avx512.pmaddubs.w.512", 32: "avx2.pmadd.ub.sw"}.get(REGISTER_BYTES)
_HAS_BYTE_FOURS = {64: "+avx512vnni", 32: "+avxvnni"}.get(REGISTER_BYTES) in CPU_FEATURES
_INDEX = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """The numba type of a vector of `lanes` numbers of type `element`."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element = element
        self.lanes = lanes
        self.is_float = isinstance(element, types.Float)
        super().__init__(f"Vector({element} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(prefer_literal=True)(definition)  # type: ignore[no-any-return]


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Pick these lanes out of two vectors, which are numbered as if they were joined."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(lanes))(lanes))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    """A pointer to a `kind`, in the array and at the offset that are the first two arguments."""
    data = context.data_model_manager[signature.args[0]].get(builder, arguments[0], "data")
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(kind).as_pointer())


@_intrinsic
def item(_: Any, array: Any, offset: Any) -> Any:
    """Read one number. Unlike an index, the offset is not tested for being negative."""
    if array.layout != "C":
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, array.dtype))

    return array.dtype(array, offset), generate


@_intrinsic
def put(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store one number, cast to the array's type."""
    if array.layout != "C":
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, array.dtype))

    return types.void(array, offset, array.dtype), generate


@_intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Read a vector of `lanes` consecutive elements. `lanes` is a compile-time constant."""
    if array.layout != "C" or not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, vector), align=1)

    return vector(array, offset, lanes), generate


@_intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector of the array's own element type."""
    if array.layout != "C" or array.dtype != vector.element:
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, vector)
        builder.store(arguments[2], address, align=1)

    return types.void(array, offset, vector), generate


@_intrinsic
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """One value in every lane."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(types.unliteral(value), lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = context.get_value_type(vector)(None)
        first = builder.insert_element(empty, arguments[0], _INDEX(0))
        return _shuffle(builder, first, empty, [0] * vector.lanes)

    return vector(value, lanes), generate


@_intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Change the element type as a C cast does."""
    result = Vector(dtype.instance_type, vector.lanes)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        signed = getattr(vector.element, "signed", False)
        if vector.is_float:
            cast = builder.fptosi
        elif result.is_float:
            cast = builder.sitofp if signed else builder.uitofp
        elif result.element.bitwidth < getattr(vector.element, "bitwidth", 1):
            cast = builder.trunc
        else:
            cast = builder.sext if signed else builder.zext
        return cast(arguments[0], context.get_value_type(result))

    return result(vector, dtype), generate


@_intrinsic
def reinterpret(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as another element type."""
    element = dtype.instance_type
    result = Vector(element, vector.lanes * vector.element.bitwidth // element.bitwidth)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(vector, dtype), generate


@_intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`np.where`, lane by lane."""
    if chosen != otherwise:
        return None
    return chosen(mask, chosen, otherwise), lambda _, builder, __, values: builder.select(*values)


@_intrinsic
def running_sum(_: Any, vector: Any) -> Any:
    """Each integer lane plus all the lanes before it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        lanes = vector.lanes
        for step in range(lanes.bit_length() - 1):
            shift = 1 << step
            moved = [lanes] * shift + list(range(lanes - shift))
            sums = builder.add(sums, _shuffle(builder, sums, sums.type(None), moved))
        return sums

    return vector(vector), generate


@_intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the integer lanes, whose count is a power of two."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        lanes = vector.lanes
        while lanes > 1:
            lanes //= 2
            low = _shuffle(builder, sums, sums, list(range(lanes)))
            sums = builder.add(low, _shuffle(builder, sums, sums, list(range(lanes, 2 * lanes))))
        return builder.extract_element(sums, _INDEX(0))

    return vector.element(vector), generate


@_intrinsic
def last(_: Any, vector: Any) -> Any:
    """The last lane in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, arguments[0], arguments[0], [vector.lanes - 1] * vector.lanes)

    return vector(vector), generate


@_intrinsic
def square_root(_: Any, vector: Any) -> Any:
    """The square root of each float lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.sqrt.v{vector.lanes}f{vector.element.bitwidth}"
        return _call_llvm(builder, name, arguments[0].type, arguments)

    return vector(vector), generate


@_intrinsic
def all_lanes(_: Any, mask: Any) -> Any:
    """Whether a comparison holds in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = ir.IntType(mask.lanes)
        return builder.icmp_signed("==", builder.bitcast(arguments[0], bits), bits(-1))

    return types.boolean(mask), generate


@_intrinsic
def paired_products(_: Any, left: Any, right: Any) -> Any:
    """``left[2k] * right[2k] + left[2k + 1] * right[2k + 1]``, as int32, from int16 vectors.

    The vectors fill a power of two of registers, as they do for `add_byte_products`.
    """
    if left != right or left.element != types.int16:
        return None
    result = Vector(types.int32, left.lanes // 2)
    return result(left, right), lambda _, builder, __, values: _word_products(builder, *values)


@_intrinsic
def add_byte_products(_: Any, accumulator: Any, unsigned: Any, signed: Any) -> Any:
    """Add the products of each int32 lane's four bytes to an accumulator, which starts as zeros.

    Only `finish_byte_products` can read the accumulator. Some CPUs keep the products of the first
    two bytes, and of the last two, in 16 bits each. So any such two must add up within int16, and
    so must each half's final sum.
    """
    if not accumulator == unsigned == signed or accumulator.element != types.int32:
        return None

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        sums = values[0]
        left = _as_lanes(builder, values[1], 8)
        right = _as_lanes(builder, values[2], 8)
        if _HAS_BYTE_FOURS:
            return _x86(builder, f"avx512.vpdpbusd.{8 * REGISTER_BYTES}", 32, [sums, left, right])
        if _BYTE_PAIRS:
            products = _x86(builder, _BYTE_PAIRS, 16, [left, right])
            return _as_lanes(builder, builder.add(_as_lanes(builder, sums, 16), products), 32)
        wide = ir.VectorType(_INDEX, left.type.count)
        products = builder.mul(builder.zext(left, wide), builder.sext(right, wide))
        return builder.add(sums, _add_neighbours(builder, _add_neighbours(builder, products)))

    return accumulator(accumulator, unsigned, signed), generate


@_intrinsic
def finish_byte_products(_: Any, accumulator: Any) -> Any:
    """The int32 sums in an accumulator of `add_byte_products`."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        if _HAS_BYTE_FOURS or not _BYTE_PAIRS:
            return values[0]
        halves = _as_lanes(builder, values[0], 16)
        return _word_products(builder, halves, halves.type([1] * halves.type.count))

    return accumulator(accumulator), generate


@_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line of an element. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        element = builder.gep(data, [context.cast(builder, arguments[1], offset, types.intp)])
        address = builder.bitcast(element, voidptr_t)
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        hint = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
        builder.call(hint, [address, flag(0), flag(3), flag(1)])  # To read, to keep, as data.

    return types.void(array, offset), generate


def _word_products(builder: Any, left: Any, right: Any) -> Any:
    """Emit `paired_products`."""
    if _WORD_PAIRS:
        return _x86(builder, _WORD_PAIRS, 32, [left, right])
    wide = ir.VectorType(_INDEX, left.type.count)
    return _add_neighbours(
        builder, builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    )


def _add_neighbours(builder: Any, vector: Any) -> Any:
    """Add each even lane to the odd lane after it."""
    even = _shuffle(builder, vector, vector, list(range(0, vector.type.count, 2)))
    odd = _shuffle(builder, vector, vector, list(range(1, vector.type.count, 2)))
    return builder.add(even, odd)


def _as_lanes(builder: Any, vector: Any, bits: int) -> Any:
    """The same bits, as integer lanes of this width."""
    lanes = vector.type.count * vector.type.element.width // bits
    return builder.bitcast(vector, ir.VectorType(ir.IntType(bits), lanes))


def _x86(builder: Any, name: str, result_bits: int, vectors: list[Any]) -> Any:
    """Emit an x86 instruction. Vectors wider than a register are halved until they fit."""
    lanes = vectors[0].type.count * vectors[0].type.element.width // result_bits
    if lanes * result_bits == 8 * REGISTER_BYTES:
        result = ir.VectorType(ir.IntType(result_bits), lanes)
        return _call_llvm(builder, f"llvm.x86.{name}", result, vectors)

    def half(vector: Any, which: int) -> Any:
        count = vector.type.count // 2
        return _shuffle(builder, vector, vector, list(range(which * count, (which + 1) * count)))

    low = _x86(builder, name, result_bits, [half(vector, 0) for vector in vectors])
    high = _x86(builder, name, result_bits, [half(vector, 1) for vector in vectors])
    return _shuffle(builder, low, high, list(range(lanes)))


def _call_llvm(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, signature, name), arguments)


def _define_operator(function: Any, emit: Callable[..., Any], *, compares: bool = False) -> None:
    """Define a binary operator on vectors of one type.

    Numba's `overload` would be slower: it compiles a function for each operator and vector type.
    """

    def result(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and left == right:
            return Vector(types.boolean, left.lanes) if compares else left
        return None

    def generate(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, signature.args[0], *values)

    type_callable(function)(lambda _: result)
    lower_builtin(function, Vector, Vector)(generate)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, *values: Any) -> Any:
        instruction = f"f{name}" if vector.is_float else name
        return getattr(builder, instruction)(*values)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, *values: Any) -> Any:
        if vector.is_float:
            return builder.fcmp_ordered(symbol, *values)
        compare = builder.icmp_signed if vector.element.signed else builder.icmp_unsigned
        return compare(symbol, *values)

    return emit


for _function in (
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    operator.or_,
    operator.xor,
):
    _define_operator(_function, _arithmetic(_function.__name__))
_define_operator(operator.truediv, _arithmetic("div"))
for _function, _symbol in ((operator.le, "<="), (operator.ge, ">="), (operator.eq, "==")):
    _define_operator(_function, _comparison(_symbol), compares=True)
