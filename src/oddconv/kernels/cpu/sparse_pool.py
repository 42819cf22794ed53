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
from oddconv.kernels.cpu.rulebook.pairs import TILE, Pairs, Table, by_input, entries, late_pairs, late_table, present
from oddconv.kernels.cpu.runtime import buffers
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


class Tiled(Bound[SparsePoolProblem]):
    name = "tiled"

    def __init__(self, spec: SparsePoolProblem, target: None) -> None:
        self._v = plain(host(), spec.dtype)
        self._step = round_up(spec.channels, self._v.lanes)

    def reshape(self, call: Call[SparsePoolProblem]) -> Run:
        p = call.problem
        v = self._v
        step = self._step
        program = Program(call, self._v)
        backward = call.wrt is not None
        scratch = _Scratch(sums=TILE * step, notes=TILE * step)
        work = program.late("work")
        pool = _Pool(
            table=late_table(program),
            features=pixels(program.operand("features", 2, unit_step=True)),
            adds=p.mode != "max",
            average=p.mode == "average",
            channels=p.channels,
            step=step,
            out=None if backward else program.late("out"),
            notes=program.late("notes") if backward else None,
        )
        program.launch(_pool, v, pool, tasks=program.late("out_tiles"), work=work, scratch=scratch)
        if backward:
            grad = pixels(program.operand("grad", 2, unit_step=True))
            pairs = late_pairs(program)
            spread = _Spread(pool=pool, pairs=pairs, grad=grad, features_grad=program.late("out"))
            program.launch(_spread, v, spread, tasks=program.late("tiles"), work=work, scratch=scratch)

        def run(operands: Operands) -> Array | dict[str, Array]:
            table = operands["table"]
            rows = check_row_count(operands["features"].shape[0])
            out_rows = table.array.shape[1]
            for_gradient = {}
            if backward:
                notes = buffers.empty((out_rows, step), v.dtype)
                for_gradient = {**by_input(table, rows, call)._asdict(), "notes": notes}
            out = buffers.result(call.frame, (rows if backward else out_rows, p.channels), v.dtype)
            program(
                operands,
                **for_gradient,
                entries=entries(table, call.frame),
                rows=rows,
                out_rows=out_rows,
                out=out,
                out_tiles=-(-out_rows // TILE),
                work=out_rows * p.taps * (p.channels + 16),
            )
            out = out.astype(p.dtype, copy=False)
            return dict.fromkeys(call.wanted, out) if backward else out

        return run


serve(SPARSE_POOL, Tiled)
serve(SPARSE_POOL.gradient, Tiled)
