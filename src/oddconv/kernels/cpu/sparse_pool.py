"""Sparse pooling, forward and backward.

features [rows, C], table [taps, out_rows] of input rows or -1 -> out [out_rows, C]. Vectors run along C.

Forward, a task owns a tile of outputs and folds each tap's rows into it. Backward, the same pass notes which
tap won each channel (or how many took part), and then a task owns a tile of inputs and collects their shares.
"""

from typing import NamedTuple

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Bound, Call, Operands, Run, serve
from oddconv.kernels.cpu.compiler.native import Floats, Variant, address, lowest_bit
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.pairs import (
    TILE,
    Pairs,
    ReadsTable,
    Table,
    by_input,
    entries,
    late_pairs,
    late_table,
    present,
)
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, copy_matrix
from oddconv.kernels.cpu.simd.packing import pixels
from oddconv.kernels.cpu.simd.tile import plain, round_up
from oddconv.kernels.cpu.simd.vector import load, load_first, splat, store, where
from oddconv.ops.rulebook import check_row_count
from oddconv.ops.sparse_pool import SPARSE_POOL, SparsePoolProblem


class _Pool(NamedTuple):
    table: Table
    features: Pixels
    adds: int
    average: int
    channels: int
    step: int  # the channels, in whole vectors
    out: Floats  # [out_rows, channels], or null
    notes: Floats  # [out_rows, step], or null: the winning tap, or the number of taps


class _Scratch(NamedTuple):
    sums: Floats  # [TILE, step]
    notes: Floats  # the same, for a job that keeps none


@inline
def _fold(v: Variant, job: _Pool, row: Floats, tap: int, pooled: Floats, notes: Floats, is_first: bool) -> None:
    for j in range(0, job.channels, v.lanes):
        new = load_first(v, row + j, job.channels - j)
        old = load(v, pooled + j)
        note = splat(v, tap)
        if job.adds:
            new = old + new
            note = load(v, notes + j) + splat(v, 1)
        elif not is_first:
            keep = (old >= new) | (old != old)  # NaN wins, as in dense pooling
            new = where(keep, old, new)
            note = where(keep, load(v, notes + j), note)
        store(pooled + j, new)
        store(notes + j, note)


def _pool(v: Variant, job: _Pool, index: int, scratch: _Scratch) -> None:
    t = job.table
    first = index * TILE
    pooled = scratch.sums
    count = min(TILE, t.out_rows - first)
    seen = 0
    notes = job.notes + first * job.step if address(job.notes) else scratch.notes
    clear(v, pooled, count * job.step)
    clear(v, notes, count * job.step)
    for tap in range(t.taps):
        cells = t.entries + (tap * t.out_rows + first)
        left = found = present(v, cells, count, 0, t.rows)
        while left:
            i = lowest_bit(left)
            row = at(job.features, 0, cells[i], 0)
            _fold(v, job, row, tap, pooled + i * job.step, notes + i * job.step, seen >> i & 1 == 0)
            left &= left - 1
        seen |= found
    if address(job.out):
        if job.average:
            for j in range(0, count * job.step, v.lanes):
                taps = load(v, notes + j)
                one = splat(v, 1)
                store(pooled + j, load(v, pooled + j) / where(taps < one, one, taps))
        copy_matrix(v, pooled, job.step, 1, job.out + first * job.channels, job.channels, count, job.channels)


class _Spread(NamedTuple):
    pool: _Pool
    pairs: Pairs
    grad: Pixels
    features_grad: Floats


def _spread(v: Variant, job: _Spread, tile: int, scratch: _Scratch) -> None:
    t = job.pool.table
    p = job.pairs
    step = job.pool.step
    channels = job.pool.channels
    first = tile * TILE
    sums = scratch.sums
    clear(v, sums, TILE * step)
    for tap in range(t.taps):
        starts = p.starts + (tap * (p.tiles + 1) + tile)
        for i in range(tap * t.out_rows + starts[0], tap * t.out_rows + starts[1]):
            row = sums + (p.inputs[i] - first) * step
            notes = job.pool.notes + p.outputs[i] * step
            for j in range(0, channels, v.lanes):
                grad = load_first(v, at(job.grad, 0, p.outputs[i], j), channels - j)
                note = load(v, notes + j)
                if job.pool.average:
                    grad = grad / note
                elif not job.pool.adds:
                    grad = where(note != splat(v, tap), splat(v, 0), grad)
                store(row + j, load(v, row + j) + grad)
    copy_matrix(v, sums, step, 1, job.features_grad + first * channels, channels, min(TILE, t.rows - first), channels)


def _record(call: Call[SparsePoolProblem], v: Variant, backwards: bool) -> Program[SparsePoolProblem]:
    p = call.problem
    program = Program(call, v)
    table = late_table(program)
    step = round_up(p.channels, v.lanes)
    out = program.output("out", (p.channels,), rows=program.late("rows" if backwards else "out_rows"))
    scratch = _Scratch(sums=TILE * step, notes=TILE * step)
    work = table.out_rows * p.taps * (p.channels + 16)
    pool = _Pool(
        table=table,
        features=pixels(program.operand("features", 2, unit_step=True)),
        adds=p.mode != "max",
        average=p.mode == "average",
        channels=p.channels,
        step=step,
        out=None if backwards else out,
        notes=program.temporary((table.out_rows, step)) if backwards else None,
    )
    program.launch(_pool, v, pool, tasks=-(-table.out_rows // TILE), work=work, scratch=scratch)
    if backwards:
        grad = pixels(program.operand("grad", 2, unit_step=True))
        spread = _Spread(pool=pool, pairs=late_pairs(program), grad=grad, features_grad=out)
        program.launch(_spread, v, spread, tasks=spread.pairs.tiles, work=work, scratch=scratch)
    return program


class Tiled(ReadsTable[SparsePoolProblem]):
    name = "tiled"

    def __init__(self, spec: SparsePoolProblem, target: None) -> None:
        self._v = plain(host(), spec.dtype)

    def record(self, call: Call[SparsePoolProblem]) -> Program[SparsePoolProblem]:
        return _record(call, self._v, backwards=False)

    def reshape(self, call: Call[SparsePoolProblem]) -> Run:
        run = super().reshape(call)
        dtype = call.problem.dtype
        return run if dtype == self._v.dtype else lambda operands: run(operands).astype(dtype)


class TiledGrad(Bound[SparsePoolProblem]):
    name = "tiled"

    def __init__(self, spec: SparsePoolProblem, target: None) -> None:
        self._v = plain(host(), spec.dtype)

    def reshape(self, call: Call[SparsePoolProblem]) -> Run:
        program = _record(call, self._v, backwards=True)

        def run(operands: Operands) -> dict[str, Array]:
            table = operands["table"]
            rows = check_row_count(operands["features"].shape[0])
            pairs = by_input(table, rows, call)._asdict()
            out = program(operands, **pairs, table=entries(table, call.frame), rows=rows, out_rows=table.array.shape[1])
            return dict.fromkeys(call.wanted, out["out"].astype(call.problem.dtype, copy=False))

        return run


serve(SPARSE_POOL, Tiled)
serve(SPARSE_POOL.gradient, TiledGrad)
