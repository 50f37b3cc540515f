"""SIMD vectors as numba values, for loops that the compiler does not vectorise well.

They are LLVM's portable vectors: any lane count compiles for any CPU, with the same results.
Unlike numba's scalars they never widen, so integers wrap at their own width. `load` and `store`
take an element offset from the start of a C-contiguous array and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model


def _register_bytes() -> int:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return 64 if "+avx512bw" in features else 32 if "+avx2" in features else 16


#: The width of the CPU's vector registers. It shapes loops, never results.
REGISTER_BYTES = _register_bytes()
_INDEX = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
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
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(lanes))(lanes))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


@_intrinsic
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    if array.layout != "C" or not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, vector), align=1)

    return vector(array, offset, lanes), generate


@_intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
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
    if chosen != otherwise:
        return None
    return chosen(mask, chosen, otherwise), lambda _, builder, __, values: builder.select(*values)


@_intrinsic
def running_sum(_: Any, vector: Any) -> Any:
    """Each integer lane plus all the lanes before it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, lanes = arguments[0], vector.lanes
        for shift in (1 << step for step in range(lanes.bit_length() - 1)):
            moved = [lanes] * shift + list(range(lanes - shift))
            sums = builder.add(sums, _shuffle(builder, sums, sums.type(None), moved))
        return sums

    return vector(vector), generate


@_intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the integer lanes, whose count is a power of two."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, lanes = arguments[0], vector.lanes
        while lanes := lanes // 2:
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


def _define_operator(function: Any, emit: Callable[..., Any], *, compares: bool = False) -> None:
    @_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        result = Vector(types.boolean, left.lanes) if compares else left
        return result(left, right), lambda _, builder, __, values: emit(builder, left, *values)

    def choose(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and left == right:
            return lambda left, right: apply(left, right)
        return None

    overload(function, strict=False, jit_options={"forceinline": True})(choose)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, vector, *values: getattr(builder, "f" * vector.is_float + name)(*values)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: Vector, *values: Any) -> Any:
        if vector.is_float:
            return builder.fcmp_ordered(symbol, *values)
        compare = builder.icmp_signed if vector.element.signed else builder.icmp_unsigned
        return compare(symbol, *values)

    return emit


for _function in (operator.add, operator.sub, operator.mul):
    _define_operator(_function, _arithmetic(_function.__name__))
_define_operator(operator.truediv, _arithmetic("div"))
for _function, _symbol in ((operator.le, "<="), (operator.ge, ">="), (operator.eq, "==")):
    _define_operator(_function, _comparison(_symbol), compares=True)
