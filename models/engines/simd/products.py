"""The two inner loops that do nearly all multiplications. Each keeps a tile of sums in the processor's registers.

Places in arrays are flat, and count vectors, or single values where the array has no lanes.
"""

import platform
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.models.engines.simd.lanes import FLOAT, FUSING, INDEX, INT, LANES, read, repeat

_FEATURES = binding.get_host_cpu_features()
REGISTER = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4  # lanes in one register
REGISTERS = 32 if REGISTER == 16 or platform.machine() in ("aarch64", "arm64") else 16
# Each tile's sums take all the registers that its factors leave.
TILE = min((REGISTERS - 1) * REGISTER // LANES - 1, 12)  # maps of `weighted_sums`
TAPS = 4  # and the taps and maps of `add_products`
MAPS = (REGISTERS - 1) // (TAPS + 1)


def _unpack(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Arrays as the addresses of their data, and tuples as lists."""
    return [
        context.make_array(kind)(context, builder, value).data
        if isinstance(kind, types.Array)
        else cgutils.unpack_tuple(builder, value)
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _at(builder: Any, address: Any, count: Any, size: Any = LANES) -> Any:
    return builder.gep(address, [builder.mul(*(INDEX(n) if isinstance(n, int) else n for n in (count, size)))])


def _accumulate(builder: Any, total: Any, left: Any, right: Any) -> None:
    builder.store(builder.fadd(builder.load(total), builder.fmul(left, right, flags=FUSING), flags=FUSING), total)


def _zeros(builder: Any, count: int, lanes: int) -> list[Any]:
    return [cgutils.alloca_once_value(builder, ir.VectorType(FLOAT, lanes)(None)) for _ in range(count)]


@intrinsic
def weighted_sums(typing: Any, x: Any, xs: Any, w: Any, ws: Any, out: Any, outs: Any, counts: Any) -> Any:
    """With xs = (x0, x_next, x_run), ws = (w0, w_run, w_map), outs = (out0, out_next, maps) and
    counts = (repeats, runs, span), for each n < repeats and each map m, summed over r < runs and i < span:

    out[out0 + n·out_next + m] = Σ x[x0 + n·x_next + r·x_run + i] · w[w0 + m·w_map + r·w_run + i]
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, xs, w, ws, out, (out0, out_next, maps), (repeats, runs, span) = _unpack(
            context, builder, signature, arguments
        )
        (x0, x_next, x_run), (w0, w_run, w_map) = xs, ws

        def sum_tile(count: int, first: Any, n: Any) -> None:
            sums = _zeros(builder, count, LANES)
            filters = _at(builder, _at(builder, w, w0, 1), first, w_map)
            with cgutils.for_range(builder, runs) as run:
                values = _at(
                    builder, x, builder.add(builder.add(x0, builder.mul(n, x_next)), builder.mul(run.index, x_run))
                )
                rows = [_at(builder, _at(builder, filters, run.index, w_run), m, w_map) for m in range(count)]
                with cgutils.for_range(builder, span) as i:
                    value = read(builder, _at(builder, values, i.index), LANES)
                    for total, row in zip(sums, rows, strict=True):
                        _accumulate(builder, total, value, repeat(builder, builder.load(builder.gep(row, [i.index]))))
            place = _at(builder, out, builder.add(builder.add(out0, first), builder.mul(n, out_next)))
            for m, total in enumerate(sums):
                builder.store(builder.load(total), builder.bitcast(_at(builder, place, m), total.type), align=4)

        tiles = builder.udiv(builder.add(maps, INDEX(TILE - 1)), INDEX(TILE))
        done = cgutils.alloca_once_value(builder, INDEX(0))
        with cgutils.for_range(builder, tiles) as tile:  # tiles are as even as they can be, so that none is tiny
            first = builder.load(done)
            size = builder.udiv(
                *(builder.trunc(builder.sub(*ends), INT) for ends in ((maps, first), (tiles, tile.index)))
            )
            builder.store(builder.add(first, builder.zext(size, INDEX)), done)
            switch = builder.switch(size, end := builder.append_basic_block())
            for count in range(1, TILE + 1):
                switch.add_case(INT(count), block := builder.append_basic_block())
                builder.position_at_end(block)
                with cgutils.for_range(builder, repeats) as n:
                    sum_tile(count, first, n.index)
                builder.branch(end)
            builder.position_at_end(end)

    return types.none(x, xs, w, ws, out, outs, counts), build


@intrinsic
def add_products(typing: Any, a: Any, taps: Any, steps: Any, b: Any, bs: Any, out: Any, outs: Any, counts: Any) -> Any:
    """With steps = (a_line, a_step), bs = (b0, b_map), outs = (out0, out_map) and counts = (lines, width), for each of
    MAPS maps m and of the TAPS places `taps[j]`, summed over the lanes, l < lines and i < width:

    out[out0 + m·out_map + j] += Σ a[taps[j] + l·a_line + i·a_step] · b[b0 + m·b_map + l·width + i]
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, taps, (a_line, a_step), b, (b0, b_map), out, (out0, out_map), (lines, width) = _unpack(
            context, builder, signature, arguments
        )
        sums = [_zeros(builder, TAPS, REGISTER) for _ in range(MAPS)]
        starts = [_at(builder, a, tap) for tap in taps]
        rows = [_at(builder, b, builder.add(b0, builder.mul(b_map, INDEX(m)))) for m in range(MAPS)]
        with cgutils.for_range(builder, lines) as line, cgutils.for_range(builder, width) as i:
            a_at = builder.add(builder.mul(line.index, a_line), builder.mul(i.index, a_step))
            b_at = builder.add(builder.mul(line.index, width), i.index)
            for lane in range(0, LANES, REGISTER):
                factors = [read(builder, _at(builder, _at(builder, row, b_at), lane, 1), REGISTER) for row in rows]
                values = [_at(builder, _at(builder, start, a_at), lane, 1) for start in starts]
                for j, m in product(range(TAPS), range(MAPS)):
                    _accumulate(builder, sums[m][j], read(builder, values[j], REGISTER), factors[m])
        for m, own in enumerate(sums):
            place = _at(builder, _at(builder, out, out0, 1), m, out_map)
            totals = builder.fadd(read(builder, place, TAPS), _totals(builder, [*map(builder.load, own)]))
            builder.store(totals, builder.bitcast(place, totals.type.as_pointer()), align=4)

    return types.none(a, taps, steps, b, bs, out, outs, counts), build


def _totals(builder: Any, four: list[Any]) -> Any:
    """Each register's total. Shuffles stay within groups of four lanes, where they are cheapest."""

    def pick(left: Any, right: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(INT, len(lanes))(lanes))

    def pairs(left: Any, right: Any) -> Any:
        evens = [group + lane for group in range(0, REGISTER, 4) for lane in (0, 2, REGISTER, REGISTER + 2)]
        return builder.fadd(pick(left, right, evens), pick(left, right, [lane + 1 for lane in evens]))

    totals = pairs(pairs(*four[:2]), pairs(*four[2:]))
    while (half := totals.type.count // 2) >= TAPS:
        totals = builder.fadd(*(pick(totals, totals, [*range(start, start + half)]) for start in (0, half)))
    return totals
