"""The product for rows that are mostly zeros, as a trained network's are after a ReLU: C += A @ B, a row at a time.

    rows [n, depth] -> `marks` -> a bit for each factor that is not zero -> `multiply_nonzero`

A row's sums for a *block* of `v.skips` panels stay in registers. Each set bit costs one broadcast, and a multiply-add
from the first-level cache for each register. Where a block is too narrow to keep the multipliers busy, two rows go
together, and skip only where both are zero.

B is packed as for the tile product, and the factors are added in the same order, so both give the same bits. That
fails only for a weight that is not finite, whose product with zero is NaN; such weights are left to the tile product.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from oddconv.kernels.cpu.compiler.halves import emit_widen, typed_like
from oddconv.kernels.cpu.compiler.native import (
    I64,
    Floats,
    Int64s,
    Variant,
    address,
    emit_variable,
    floats_at,
    int64s_at,
    intrinsic,
    llvm_type,
    prefetch,
    prefetch_for_later,
    registers,
)
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.machine import Machine
from oddconv.kernels.cpu.simd.marks import SLICE
from oddconv.kernels.cpu.simd.tile import Panels
from oddconv.kernels.cpu.simd.vector import Vector, emit_fma, emit_load, emit_splat, load, splat, store

AHEAD = 4  # rows
_CACHED_DEPTH = 256  # a deeper layer has too many weights for the caches to keep
_MOST_SUMS = 14  # registers
_BUSY = 8  # sums in flight that keep the multipliers busy


class Skipping(NamedTuple):
    """How a layer would skip zeros, and the largest share of other factors at which that is faster."""

    v: Variant
    break_even: float


def _break_even(vectors: int, depth: int, machine: Machine) -> float:
    """From a model of one row's cycles, fitted to 32 to 128 channels on AMD's Zen 2 and Zen 3, which have AVX2.

    A prototype broke even at about 0.7 of that share with AVX-512. NEON has not been timed, and gets the same.
    """
    tile = depth * vectors / 2 / 0.8
    fixed = (20 + 4 * vectors) * -(-depth // SLICE)  # the end of the loop is mispredicted, and the sums are moved
    factor = max(0.6 * (vectors + 1), 2.5)
    return (tile - fixed) / (depth * factor) * (0.95 if machine.vector_bytes == 32 else 0.67)


def skipping(v: Variant, panels: int, depth: int, machine: Machine) -> Skipping:
    """The best block for `panels` panels of the tile product's variant. Its slice of B must stay in the cache."""
    fitting = machine.l1_bytes * 3 // 4 // (min(depth, SLICE) * v.width * v.itemsize)
    counts = [count for count in range(2, min(_MOST_SUMS // v.vectors, fitting) + 1) if panels % count == 0]
    share, count = max((_break_even(count * v.vectors, depth, machine), count) for count in (1, *counts))
    rows = 2 if count * v.vectors < _BUSY - 1 else 1
    return Skipping(v._replace(skips=count, rows=rows), 0.0 if v.paired else share)


@intrinsic
def _products(v: Any, rows: Any, marks: Any, b: Any, panel_step: Any, sums: Any) -> Any:
    """Add to `sums` [v.rows, block] the marked factors of `v.rows` rows, times their rows of B.

    `marks` has a bit for each place where any of them has a factor.
    """
    lanes = v.variant.lanes
    kind = llvm_type(Vector(v.dtype, lanes))
    cells = [(panel, j * lanes) for panel in range(v.variant.skips) for j in range(v.variant.vectors)]
    together = range(v.variant.rows)

    def emit(builder: Any, _: Any, rows: Any, marks: Any, b: Any, panel_step: Any, sums: Any) -> None:
        panels = [builder.gep(b, [builder.mul(panel_step, I64(panel))]) for panel in range(v.variant.skips)]
        left = emit_variable(builder, marks)
        body = builder.append_basic_block()
        end = builder.append_basic_block()
        builder.cbranch(builder.icmp_unsigned("!=", builder.load(left), I64(0)), body, end)
        builder.position_at_end(body)
        word = builder.load(left)
        builder.store(builder.and_(word, builder.sub(word, I64(1))), left)
        k = builder.cttz(word, ir.IntType(1)(1))
        first = builder.mul(k, I64(v.variant.width))
        values = []
        for r in together:
            place = builder.gep(builder.load(builder.gep(rows, [I64(r)])), [first if v.variant.weighs else k])
            values.append(emit_splat(builder, emit_widen(builder, builder.load(place), kind.element), lanes))
        for i, (panel, column) in enumerate(cells):
            weight = emit_load(builder, builder.gep(builder.gep(panels[panel], [first]), [I64(column)]), kind)
            for r in together:
                cell = builder.gep(sums, [I64(r * len(cells) + i)])
                builder.store(emit_fma(builder, values[r], weight, builder.load(cell)), cell)
        builder.cbranch(builder.icmp_unsigned("!=", builder.load(left), I64(0)), body, end)
        builder.position_at_end(end)

    return types.none, emit


class Marked(NamedTuple):
    """Rows of A by their addresses, each with the address of its marks. The lists reach `AHEAD` past their ends.

    If `v.weighs`, a row is a column of a panel, so its factors are `v.width` apart.
    """

    like: Floats  # any pointer of the rows' type
    rows: Int64s
    marks: Int64s
    count: int  # type: ignore[assignment]
    depth: int


@inline
def _look_up(v: Variant, a: Marked, i: int, first: int, rows: Floats) -> int:
    """Point `rows` at the slices of `v.rows` rows from `i` on, and return their marks together."""
    marks = 0
    for r in range(v.rows):
        own = min(i + r, a.count - 1)
        rows[r] = typed_like(a.like, floats_at(v, a.rows[own])) + first
        marks |= int64s_at(a.marks[own])[first >> 6]
    return marks


@inline
def multiply_nonzero(v: Variant, a: Marked, b: Panels, c_rows: Int64s, partial: Floats) -> None:
    """Add A @ B to the listed rows of C. `partial` has room for a block of each, between slices.

    If `c_rows` is null, B is one block, and `partial` keeps the product.
    """
    vectors = v.skips * v.vectors
    rows = registers(a.like)
    cold_lines = SLICE * v.width // v.line if v.rows == 1 and a.depth > _CACHED_DEPTH else 0  # of the next slice
    next_rows = registers(a.like)
    sums = registers(splat(v, 0))
    for panel in range(0, b.count if a.count else 0, v.skips):
        for first in range(0, a.depth, SLICE):
            adds = first + SLICE >= a.depth and address(c_rows) != 0
            weights = b.data + (panel * b.panel_step + first * v.width)
            next_marks = _look_up(v, a, 0, first, next_rows)
            for i in range(0, a.count, v.rows):
                marks = next_marks
                for r in range(v.rows):
                    rows[r] = next_rows[r]
                    own = min(i + r, a.count - 1) if r else i
                    ahead = typed_like(a.like, floats_at(v, a.rows[own + AHEAD])) + first
                    for line in range(0, 0 if v.weighs else min(vectors * v.lanes, SLICE), v.line):
                        prefetch(ahead + line)
                    for j in range(vectors):
                        sums[r * vectors + j] = splat(v, 0)
                    if first:
                        for j in range(vectors):
                            sums[r * vectors + j] = load(v, partial + (own * vectors + j) * v.lanes)
                if i < cold_lines:
                    for own in range(v.skips):
                        prefetch_for_later(weights + (own * b.panel_step + SLICE * v.width + i * v.line))
                # Ahead of the loop, whose end is mispredicted, so that the next one can start at once.
                next_marks = _look_up(v, a, i + v.rows, first, next_rows)
                _products(v, rows, marks, weights, b.panel_step, sums)
                for r in range(v.rows):
                    if i + r < a.count and adds:
                        target = floats_at(v, c_rows[i + r]) + panel * v.width
                        for j in range(vectors):
                            store(target + j * v.lanes, load(v, target + j * v.lanes) + sums[r * vectors + j])
                    elif i + r < a.count:
                        for j in range(vectors):
                            store(partial + ((i + r) * vectors + j) * v.lanes, sums[r * vectors + j])
