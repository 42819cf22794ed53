"""The one tile product of the CPU kernels: C += A @ B, with `v.rows` by `v.width` sums held in registers.

A and C are given row by row, as lists of addresses. That is what lets a sparse layer multiply straight from
the feature rows, and add straight into the rows that want them. A list is padded to whole tiles with a row
that may be read (A) or overwritten (C). For a weight's gradient A is instead a pointer to its transpose,
[depth, rows in whole tiles]. B is cut into panels of `v.width` columns.

If `v.paired`, each element of A and B is two bfloat16 that are neighbours in depth, so depths are halved.
"""

import functools
from typing import Any, NamedTuple

from numba import types

from oddconv.kernels.cpu.compiler.halves import emit_dot
from oddconv.kernels.cpu.compiler.native import (
    I64,
    Floats,
    Int64s,
    Variant,
    address,
    emit_loop,
    emit_prefetch,
    emit_variable,
    intrinsic,
    llvm_type,
)
from oddconv.kernels.cpu.compiler.translate import inline, routine
from oddconv.kernels.cpu.runtime.machine import Machine, host
from oddconv.kernels.cpu.simd.vector import Vector, emit_fma, emit_load, emit_splat, emit_store

_MAX_ROWS = 8  # each row's address takes a general register
_FEW_SUMS = 12  # registers, beside which counting the steps takes a few percent
_SHALLOW = 32  # a deeper product is worth asking for C's lines before it starts


class Panels(NamedTuple):
    """The right-hand matrix B of the product, packed in panels of `v.width` columns.

    B's element [k, column] is at `data[column // v.width * panel_step + k * step + column % v.width]`.
    """

    data: Floats
    step: int
    panel_step: int
    count: int  # type: ignore[assignment]


@functools.cache
def plain(machine: Machine, dtype: str, **constants: Any) -> Variant:
    """The variant of a kernel with no tile product. Half precision is computed in float32."""
    v = Variant("float64" if dtype == "float64" else "float32", **constants)
    return v._replace(lanes=machine.vector_bytes // v.itemsize)


@functools.cache
def tiled(machine: Machine, dtype: str, columns: int, **constants: Any) -> Variant:
    """The widest tile that the registers hold and `columns` can fill without much waste."""
    v = plain(machine, dtype, **constants)
    needed = -(-columns // v.lanes)
    vectors = next(n for n in range(machine.registers // 8, 0, -1) if 4 * round_up(needed, n) <= 5 * needed)
    return v._replace(vectors=vectors, rows=min((machine.registers - vectors - 1) // vectors, _MAX_ROWS))


def for_factors(v: Variant, dtype: str, depth: int) -> Variant:
    """Multiply bfloat16 in pairs where the processor can, if a run of `depth` factors is whole pairs."""
    return v._replace(paired=int(host().bfloat16_dot and dtype == "bfloat16" and depth % 2 == 0))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def row_step(v: Variant, count: int) -> int:
    """A buffer's row length: whole tiles, and an odd number of cache lines so that rows spread over the sets."""
    lines = -(-round_up(count, v.width) // v.line)
    return (lines | 1) * v.line


@intrinsic
def _product(
    v: Any, a_rows: Any, a_step: Any, b: Any, b_step: Any, depth: Any, c_rows: Any, column: Any, adds: Any
) -> Any:
    lanes = v.variant.lanes
    rows = range(v.variant.rows)
    vectors = range(v.variant.vectors)
    kind = llvm_type(Vector(v.dtype, lanes))
    accumulate = emit_dot if v.variant.paired else emit_fma
    is_listed = a_rows.dtype == types.int64
    steps = 2 if len(rows) * len(vectors) <= _FEW_SUMS else 1  # of depth, in a turn of the loop

    def emit(builder: Any, _: Any, a_rows: Any, a_step: Any, b: Any, b_step: Any, depth: Any, *c: Any) -> None:
        def row(addresses: Any, i: int) -> Any:
            return builder.inttoptr(builder.load(builder.gep(addresses, [I64(i)])), b.type)

        a = [row(a_rows, i) if is_listed else builder.gep(a_rows, [I64(i)]) for i in rows]
        sums = [[emit_variable(builder, kind(None)) for _ in vectors] for _ in rows]
        with builder.if_then(builder.icmp_signed(">", depth, I64(_SHALLOW))):
            for i in rows:
                for j in range(0, v.variant.width, v.variant.line):
                    emit_prefetch(builder, builder.gep(builder.gep(row(c[0], i), [c[1]]), [I64(j)]))

        def step(k: Any) -> None:
            b_row = builder.gep(b, [builder.mul(k, b_step)])
            a_column = builder.mul(k, a_step)
            weights = [emit_load(builder, builder.gep(b_row, [I64(j * lanes)]), kind) for j in vectors]
            for i in rows:
                value = emit_splat(builder, builder.load(builder.gep(a[i], [a_column])), lanes)
                for weight, cell in zip(weights, sums[i], strict=True):
                    builder.store(accumulate(builder, value, weight, builder.load(cell)), cell)

        odd = builder.and_(depth, I64(steps - 1))
        if steps > 1:
            with builder.if_then(builder.icmp_signed("!=", odd, I64(0))):
                step(I64(0))
        with emit_loop(builder, builder.lshr(depth, I64(steps - 1))) as turn:
            for own in range(steps):
                step(builder.add(builder.add(builder.mul(turn.index, I64(steps)), odd), I64(own)))
        for i in rows:  # one row at a time, since a row of C may be listed twice
            start = builder.gep(row(c[0], i), [c[1]])
            for j in vectors:
                target = builder.gep(start, [I64(j * lanes)])
                value = builder.load(sums[i][j])
                added = builder.fadd(emit_load(builder, target, kind), value)
                emit_store(builder, target, builder.select(c[2], added, value))

    return types.none, emit


@inline
def multiply(
    v: Variant,
    a: Int64s | Floats,
    a_step: int,
    b: Panels,
    depth: int,
    c_rows: Int64s,
    count: int,
    cached: int,
    adds: bool,
) -> None:
    """Add A @ B to `count` rows of C, or unless it `adds`, which is a constant, store it there.

    All rows pass over each run of panels that fits in `cached` bytes.
    """
    run = max(cached // (depth * v.width * v.itemsize), 1)
    first = 0
    while first < b.count:
        last = min(first + run, b.count)
        for i in range(0, count, v.rows):
            for panel in range(first, last):
                weights = b.data + panel * b.panel_step
                _product(v, a + i, a_step, weights, b.step, depth, c_rows + i, panel * v.width, adds)
        first = last


@routine
def list_rows(v: Variant, addresses: Int64s, start: Floats, step: int, count: int) -> None:
    """List evenly spaced rows, to the end of their last tile. The buffer must reach that far."""
    for i in range(count + v.rows - 1):
        addresses[i] = address(start + i * step)
