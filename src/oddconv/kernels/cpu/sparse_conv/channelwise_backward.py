"""Channelwise sparse convolution, backward.

grad [out_rows, C], features [rows, C] and table [taps, out_rows] -> partial sums [runs, blocks, taps, block] -> the
weight's gradient [taps, 1, C]. The features' gradient is `channelwise`, run backwards.

For the weights' gradient, a task takes a block of channels and a run of outputs, and sums each tap's pairs in
registers. The runs depend on the shapes alone, and their sums are added in order.
"""

from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Call, Operands, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Variant, for_rows, lowest_bit, prefetch, registers
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.pairs import TILE, Table, entries, late_table, present
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear
from oddconv.kernels.cpu.simd.packing import pixels
from oddconv.kernels.cpu.simd.sums import add_parts
from oddconv.kernels.cpu.simd.vector import fma, load, splat, store
from oddconv.kernels.cpu.sparse_conv.channelwise import blocked, channelwise_score, row_work, sums_program
from oddconv.kernels.cpu.sparse_conv.gradients import Gradients, Step, reversed_table
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem

_SHORTEST_RUN = 256  # outputs
_TASKS = 64


class _Job(NamedTuple):
    table: Table
    runs: int
    features: Pixels
    grad: Pixels
    partial: Floats  # [runs, blocks, taps, a block's channels]
    blocks: int
    channels: int


@inline
def _add_tap(v: Variant, job: _Job, cells: Int32s, left: int, first: int, start: int, total: Floats) -> None:
    sums = registers(splat(v, 0))
    features = job.features.data + start
    grads = at(job.grad, 0, first, start)
    for j in range(v.vectors):
        sums[j] = splat(v, 0)
    while left:
        i = lowest_bit(left)
        row = features + cells[i] * job.features.pixel_step
        grad = grads + i * job.grad.pixel_step
        for j in range(v.vectors):
            sums[j] = fma(load(v, row + j * v.lanes), load(v, grad + j * v.lanes), sums[j])
        left &= left - 1
    for j in range(v.vectors):
        store(total + j * v.lanes, load(v, total + j * v.lanes) + sums[j])


def _weights(v: Variant, job: _Job, index: int) -> None:
    t = job.table
    run, block = divmod(index, job.blocks)
    width = v.vectors * v.row_lanes
    totals = job.partial + index * t.taps * width
    start = min(block * width, job.channels - width)
    end = (run + 1) * t.out_rows // job.runs
    clear(for_rows(v), totals, t.taps * width)
    for first in range(run * t.out_rows // job.runs, end, TILE):
        for tap in range(t.taps):
            cells = t.entries + (tap * t.out_rows + first)
            for line in range(0, TILE, 16):
                prefetch(cells + (TILE + line))
            left = present(v, cells, end - first, 0, t.rows)
            _add_tap(for_rows(v), job, cells, left, first, start, totals + tap * width)


class Channelwise(Gradients):
    name = "channelwise"
    score = staticmethod(channelwise_score)

    def __init__(self, spec: SparseConvProblem, target: None) -> None:
        self._v = blocked(spec)
        self._row_work = row_work(spec)

    def _features_grad(self, call: Call[SparseConvProblem]) -> Step:
        program = sums_program(call, self._v, backwards=True)
        return lambda operands, rows: program(operands, **reversed_table(call, operands, rows))

    def _weight_grad(self, call: Call[SparseConvProblem]) -> Step:
        p = call.problem
        v = self._v
        program = Program(call, self._v)
        width = v.vectors * v.row_lanes
        blocks = -(-p.channels // width)
        partial = program.temporary((-(-_TASKS // blocks), blocks, p.taps, width))
        job = _Job(
            table=late_table(program),
            runs=program.late("runs"),
            features=pixels(program.operand("features", 2, unit_step=True, halves=True)),
            grad=pixels(program.operand("grad", 2, unit_step=True, halves=True)),
            partial=partial,
            blocks=blocks,
            channels=p.channels,
        )
        program.launch(_weights, v, job, tasks=program.late("tasks"), work=program.late("work"))
        add_parts(program, partial, program.output("weight", partial.shape[1:]), count=program.late("runs"))

        def run(operands: Operands, rows: int) -> dict[str, Array]:
            out_rows = operands["grad"].shape[0]
            runs = min(out_rows // _SHORTEST_RUN + 1, partial.shape[0])
            *whole, last = program(
                operands,
                table=entries(operands["table"], call.frame),
                rows=rows,
                out_rows=out_rows,
                runs=runs,
                tasks=runs * blocks,
                work=out_rows * self._row_work,
            )["weight"]
            overlap = blocks * width - p.channels
            return {"weight": np.concatenate([*whole, last[:, overlap:]], 1)[:, None]}

        return run


serve(SPARSE_CONV.gradient, Channelwise)
