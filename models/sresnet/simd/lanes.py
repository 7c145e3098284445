"""A SIMD vector for Numba, whose own vectoriser will not keep a tile of sums in registers.

Indices leave out the last axis, which holds the lanes. They are not checked, and one may run on into the next row.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
REGISTER = 16 if binding.get_host_cpu_features().get("avx512f") else 8  # lanes in one of the processor's registers

_FLOAT, _INT, _INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(f"Vector({size})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.size))


def _define(symbol: Callable[[Any, Any], Any], build: Callable[..., Any]) -> None:
    @type_callable(symbol)
    def result(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    lower_builtin(symbol, Vector, Vector)(lambda context, builder, signature, operands: build(builder, *operands))


_FUSING = ("contract",)  # allows fused multiply-add, and nothing that would lose a NaN
_define(operator.add, lambda builder, left, right: builder.fadd(left, right, flags=_FUSING))
_define(operator.sub, lambda builder, left, right: builder.fsub(left, right, flags=_FUSING))
_define(operator.mul, lambda builder, left, right: builder.fmul(left, right, flags=_FUSING))
# `a < b` is 1.0 where it holds, else 0.0.
_define(operator.lt, lambda builder, left, right: builder.uitofp(builder.fcmp_ordered("<", left, right), left.type))


def _element(context: Any, builder: Any, signature: Any, arguments: Any, stride: int) -> Any:
    """The address that (array, index) names in a contiguous array, with `stride` elements for each index."""
    assert signature.args[0].layout == "C"
    array, offset = context.make_array(signature.args[0])(context, builder, arguments[0]), _INDEX(0)
    for axis in range(len(signature.args[1])):
        offset = builder.mul(offset, builder.extract_value(array.shape, axis))
        offset = builder.add(offset, builder.extract_value(arguments[1], axis))
    return builder.gep(array.data, [builder.mul(offset, _INDEX(stride))])


def _read(builder: Any, address: Any, size: int, kind: ir.Type = _FLOAT) -> Any:
    return builder.load(builder.bitcast(address, ir.VectorType(kind, size).as_pointer()), align=4)


def _repeat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, LANES)(None))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _read(builder, _element(context, builder, signature, arguments, LANES), LANES)

    return Vector(LANES)(array, index), build


@intrinsic
def load_register(typing: Any, array: Any, index: Any, first_lane: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _element(context, builder, signature, arguments, LANES)
        return _read(builder, builder.gep(address, [arguments[2]]), REGISTER)

    return Vector(REGISTER)(array, index, types.int64), build


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _element(context, builder, signature, arguments, LANES)
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)

    return types.none(array, index, vector), build


@intrinsic
def spread(typing: Any, array: Any, index: Any) -> Any:
    """One element of an array that has no lanes, in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, builder.load(_element(context, builder, signature, arguments, 1)))

    return Vector(LANES)(array, index), build


@intrinsic
def full(typing: Any, value: Any) -> Any:
    return Vector(LANES)(types.float32), lambda context, builder, signature, values: _repeat(builder, values[0])


@intrinsic
def zero_register(typing: Any) -> Any:
    return Vector(REGISTER)(), lambda *call: ir.VectorType(_FLOAT, REGISTER)(None)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, arguments[0].type])
        reduce = builder.module.declare_intrinsic(f"llvm.vector.reduce.fadd.v{vector.size}f32", (), kind)
        return builder.call(reduce, [_FLOAT(-0.0), arguments[0]], fastmath=("reassoc",))

    return types.float32(vector), build


@intrinsic
def draws(typing: Any, keys: Any, index: Any, multiplier: Any) -> Any:
    """Each lane's int32 key times an element's multiplier, as in `masks.kept`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = _read(builder, _element(context, builder, signature, arguments, LANES), LANES, _INT)
        return builder.sitofp(builder.mul(bits, _repeat(builder, arguments[2])), ir.VectorType(_FLOAT, LANES))

    return Vector(LANES)(keys, index, types.int32), build
