"""One block of a planar transposed convolution as straight-line code, for the window in `v.window`.

`v.rows` by `v.lanes` inputs of one plane, with their margin -> the block of outputs that is `stride` times as large.

Neighbouring taps, phases and rows read the same inputs. Knowing the window lets each be loaded once for all.

Stores go to several rows at once, which the processor does not foresee, so each block asks for the lines of the one
below it. That is faster than non-temporal stores, in the cache and beyond it.
"""

from collections import defaultdict
from typing import Any, TypeAlias

from numba import types

from oddconv.kernels.cpu.compiler.native import I64, emit_prefetch, intrinsic, llvm_type
from oddconv.kernels.cpu.simd.vector import Vector, emit_fma, emit_interleave, emit_load, emit_splat, emit_store

# For each phase of an axis, its (tap, shift): output `q * stride + phase` reads input `q + shift`.
Phases: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]


@intrinsic
def unrolled_block(v: Any, source: Any, step: Any, weights: Any, bias: Any, out: Any, out_step: Any) -> Any:
    """All the outputs of `v.rows` rows by `v.lanes` columns of inputs. Row taps count in whole rows of `weights`."""
    down, across = v.variant.window
    rows = range(v.variant.rows)
    lanes = v.variant.lanes
    kind = llvm_type(Vector(v.dtype, lanes))

    def emit(builder: Any, _: Any, source: Any, step: Any, weights: Any, bias: Any, out: Any, out_step: Any) -> None:
        def at(start: Any, step: Any, row: int, column: int) -> Any:
            return builder.gep(start, [builder.add(builder.mul(step, I64(row)), I64(column))])

        for row_phase, row_taps in enumerate(down):
            readers = defaultdict(list)
            for row_tap, y in row_taps:
                for phase, taps in enumerate(across):
                    for tap, x in taps:
                        weight = emit_splat(builder, builder.load(builder.gep(weights, [I64(row_tap + tap)])), lanes)
                        for r in rows:
                            readers[r + y, x].append((r, phase, weight))
            sums = [[bias] * len(across) for _ in rows]
            for (y, x), uses in sorted(readers.items()):
                value = emit_load(builder, at(source, step, y, x), kind)
                for r, phase, weight in uses:
                    sums[r][phase] = emit_fma(builder, value, weight, sums[r][phase])
            for r in rows:
                emit_store(builder, at(out, out_step, r * len(down) + row_phase, 0), emit_interleave(builder, sums[r]))
                for column in range(0, len(across) * lanes, v.variant.line):
                    emit_prefetch(builder, at(out, out_step, (len(rows) + r) * len(down) + row_phase, column), True)

    return types.none, emit
