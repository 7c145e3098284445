"""A SIMD vector for Numba, whose own vectoriser will not keep a tile of sums in registers.

Indices leave out the last axis, which holds the lanes. They are not checked, and one may run on into the next row.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
AHEAD = 64  # vectors, which make a page of memory. The processor's own prefetching stops at a page's end

FLOAT, INT, INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(f"Vector({size})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.size))


def _define(symbol: Callable[[Any, Any], Any], build: Callable[..., Any]) -> None:
    @type_callable(symbol)
    def result(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    lower_builtin(symbol, Vector, Vector)(lambda context, builder, signature, operands: build(builder, *operands))


FUSING = ("contract",)  # allows fused multiply-add, and nothing that would lose a NaN
_define(operator.add, lambda builder, left, right: builder.fadd(left, right, flags=FUSING))
_define(operator.sub, lambda builder, left, right: builder.fsub(left, right, flags=FUSING))
_define(operator.mul, lambda builder, left, right: builder.fmul(left, right, flags=FUSING))
# `a < b` is 1.0 where it holds, else 0.0.
_define(operator.lt, lambda builder, left, right: builder.uitofp(builder.fcmp_ordered("<", left, right), left.type))


def _element(context: Any, builder: Any, signature: Any, arguments: Any, stride: int) -> Any:
    """The address that (array, index) names in a contiguous array, with `stride` elements for each index."""
    assert signature.args[0].layout == "C"
    array, offset = context.make_array(signature.args[0])(context, builder, arguments[0]), INDEX(0)
    for axis in range(len(signature.args[1])):
        offset = builder.mul(offset, builder.extract_value(array.shape, axis))
        offset = builder.add(offset, builder.extract_value(arguments[1], axis))
    address = builder.gep(array.data, [builder.mul(offset, INDEX(stride))])
    if signature.args[0].ndim == 5:  # maps outgrow the cache, and are gone through in the order of memory
        _prefetch(builder, builder.gep(address, [INDEX(AHEAD * LANES)]))
    return address


def _prefetch(builder: Any, address: Any) -> None:
    """Asks for that line in the second cache. Any address is allowed."""
    kind = ir.FunctionType(ir.VoidType(), [address.type, INT, INT, INT])
    call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(call, [address, INT(0), INT(2), INT(1)])


def read(builder: Any, address: Any, size: int, kind: ir.Type = FLOAT) -> Any:
    return builder.load(builder.bitcast(address, ir.VectorType(kind, size).as_pointer()), align=4)


def repeat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(INT, LANES)(None))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return read(builder, _element(context, builder, signature, arguments, LANES), LANES)

    return Vector(LANES)(array, index), build


@intrinsic
def load_if(typing: Any, inside: Any, array: Any, index: Any) -> Any:
    """Zeros unless `inside`, with no branch."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _element(context, builder, signature.replace(args=signature.args[1:]), arguments[1:], LANES)
        zeros = cgutils.global_constant(builder, "zeros", ir.ArrayType(FLOAT, LANES)(None))
        return read(builder, builder.select(arguments[0], address, builder.bitcast(zeros, address.type)), LANES)

    return Vector(LANES)(types.boolean, array, index), build


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _element(context, builder, signature, arguments, LANES)
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)

    return types.none(array, index, vector), build


@intrinsic
def prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Of the vector at a flat place, which may lie past the end."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        _prefetch(builder, builder.gep(data, [builder.mul(arguments[1], INDEX(LANES))]))

    return types.none(array, types.int64), build


@intrinsic
def spread(typing: Any, array: Any, index: Any) -> Any:
    """One element of an array that has no lanes, in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return repeat(builder, builder.load(_element(context, builder, signature, arguments, 1)))

    return Vector(LANES)(array, index), build


@intrinsic
def full(typing: Any, value: Any) -> Any:
    return Vector(LANES)(types.float32), lambda context, builder, signature, values: repeat(builder, values[0])


@intrinsic
def larger(typing: Any, best: Any, value: Any) -> Any:
    """A NaN wins."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        best, value = arguments
        wins = builder.or_(builder.fcmp_ordered("<", best, value), builder.fcmp_unordered("uno", value, value))
        return builder.select(wins, value, best)

    return best(best, value), build


@intrinsic
def sigmoid(typing: Any, vector: Any) -> Any:
    """1 / (1 + e^-x), with e^-x = 2^n·e^r for a whole n and a small r. LLVM's own exp goes lane by lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def constant(value: float, kind: Any = FLOAT) -> Any:
            return ir.VectorType(kind, LANES)([kind(value)] * LANES)

        def fused(left: Any, right: Any, addend: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=FUSING), addend, flags=FUSING)

        x = builder.fneg(arguments[0])
        for order, limit in (("<", constant(-60.0)), (">", constant(60.0))):
            x = builder.select(builder.fcmp_ordered(order, x, limit), limit, x)
        rounder = constant(1.5 * 2**23 + 127)  # adding it leaves n + 127 in the lowest bits
        shifted = fused(x, constant(1 / math.log(2)), rounder)
        r = fused(builder.fsub(shifted, rounder), constant(-math.log(2)), x)
        power = builder.shl(builder.bitcast(shifted, constant(0, INT).type), constant(23, INT))
        series = constant(1 / math.factorial(6))
        for degree in reversed(range(6)):
            series = fused(series, r, constant(1 / math.factorial(degree)))
        return builder.fdiv(constant(1.0), fused(series, builder.bitcast(power, x.type), constant(1.0)))

    return vector(vector), build


@intrinsic
def draws(typing: Any, keys: Any, index: Any, multiplier: Any) -> Any:
    """Each lane's int32 key times an element's multiplier, as in `masks.kept`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = read(builder, _element(context, builder, signature, arguments, LANES), LANES, INT)
        return builder.sitofp(builder.mul(bits, repeat(builder, arguments[2])), ir.VectorType(FLOAT, LANES))

    return Vector(LANES)(keys, index, types.int32), build


@intrinsic
def transpose(typing: Any, source: Any, sources: Any, target: Any, targets: Any) -> Any:
    """Of LANES vectors. Each pair is the first one's place and the step to the next, in single values."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def places(number: int) -> list[Any]:
            data = context.make_array(signature.args[number])(context, builder, arguments[number]).data
            first, step = cgutils.unpack_tuple(builder, arguments[number + 1])
            return [builder.gep(data, [builder.add(first, builder.mul(step, INDEX(row)))]) for row in range(LANES)]

        rows, half = [read(builder, place, LANES) for place in places(0)], LANES // 2
        zips = [
            ir.VectorType(INT, LANES)([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)
        ]
        for _ in range(half.bit_length()):  # each round of interleaving turns the bits of an element's place by one
            rows = [builder.shuffle_vector(rows[row], rows[row + half], lanes) for row in range(half) for lanes in zips]
        for row, place in zip(rows, places(2), strict=True):
            builder.store(row, builder.bitcast(place, row.type.as_pointer()), align=4)

    return types.none(source, sources, target, targets), build
