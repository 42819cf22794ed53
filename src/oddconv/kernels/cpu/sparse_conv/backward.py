"""Sparse convolution, backward.

grad [out_rows, M], features [rows, C], weight [taps, C / groups, M] and table [taps, out_rows] -> gradients in the
shapes of features, weight and bias.

The features' gradient is the forward kernel, run the other way. For the weights', a task takes one tap of a run of
outputs, gathers both sides of its pairs a few rows at a time, and multiplies them into a partial sum of its own.
The runs depend on the shapes alone, and their sums are added in order.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.dispatch.binding import Call, Operands, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, lowest_bit, prefetch
from oddconv.kernels.cpu.rulebook.pairs import Table, entries, late_table, present
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear, pad_row
from oddconv.kernels.cpu.simd.packing import pixels
from oddconv.kernels.cpu.simd.sums import add_parts
from oddconv.kernels.cpu.simd.tile import Panels, list_rows, multiply, round_up, row_step, tiled
from oddconv.kernels.cpu.sparse_conv.forward import Product, by_group
from oddconv.kernels.cpu.sparse_conv.gradients import Gradients, Step, reversed_table
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem

_GATHERED = 64  # pairs multiplied at a time
_SHORTEST_RUN = 1024  # outputs
_MOST_TASKS = 256
_FEWEST_TASKS = 48
_PARTIAL_BYTES = 4 << 20  # more tasks than the fewest are made only while their sums fit in this


class _Job(NamedTuple):
    table: Table
    runs: int
    features: Pixels
    grad: Pixels
    partial: Floats  # [runs, taps, groups, padded channels, padded outputs]
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    inputs_step: int
    grads_step: int
    cached: int


class _Scratch(NamedTuple):
    inputs: Floats  # [_GATHERED, inputs_step]
    grads: Floats  # [_GATHERED, grads_step]
    columns: Int64s
    sum_rows: Int64s
    found: Int32s  # [3 * _GATHERED]: outputs that have a pair


def _weights(v: Variant, job: _Job, index: int, s: _Scratch) -> None:
    t = job.table
    run, group = divmod(index, job.groups)
    run, tap = divmod(run, t.taps)
    rows = -(-job.channels // v.rows) * v.rows
    panels = -(-job.out_channels // v.width)
    sums = job.partial + index * rows * panels * v.width
    cells = t.entries + tap * t.out_rows
    features = at(job.features, 0, 0, group * job.channels)
    grad = at(job.grad, 0, 0, group * job.out_channels)
    clear(v, s.inputs, _GATHERED * job.inputs_step)
    clear(v, s.grads, _GATHERED * job.grads_step)
    clear(v, sums, rows * panels * v.width)
    list_rows(v, s.columns, s.inputs, 1, rows)
    list_rows(v, s.sum_rows, sums, panels * v.width, rows)
    word = run * t.out_rows // job.runs
    end = (run + 1) * t.out_rows // job.runs
    waiting = 0
    while word < end or waiting:
        while word < end and waiting < 2 * _GATHERED:  # a batch ahead, so that its rows are on their way
            left = present(v, cells + word, end - word, 0, t.rows)
            while left:
                s.found[waiting] = output = word + lowest_bit(left)
                prefetch(features + cells[output] * job.features.pixel_step)
                prefetch(grad + output * job.grad.pixel_step)
                left = left & left - 1
                waiting = waiting + 1
            word += 64
        count = min(waiting, _GATHERED)
        for i in range(count):
            source = features + cells[s.found[i]] * job.features.pixel_step
            pad_row(v, source, s.inputs + i * job.inputs_step, job.channels)
            pad_row(v, grad + s.found[i] * job.grad.pixel_step, s.grads + i * job.grads_step, job.out_channels)
        waiting -= count
        for i in range(waiting):
            s.found[i] = s.found[count + i]
        if count:
            b = Panels(s.grads, job.grads_step, v.width, panels)
            multiply(v, s.columns, job.inputs_step, b, count, s.sum_rows, rows, job.cached)


class Tiled(Gradients):
    name = "tiled"

    def __init__(self, spec: SparseConvProblem, target: None) -> None:
        self._channels = spec.channels // spec.groups
        self._out_channels = spec.out_channels // spec.groups
        self._product = Product(spec, self._out_channels, self._channels)
        self._v = tiled(host(), spec.dtype, self._out_channels)
        self._cached = host().l1_bytes // 2

    def _features_grad(self, call: Call[SparseConvProblem]) -> Step:
        program = self._product.program(call, lambda once: by_group(once).transpose(0, 1, 3, 2), backwards=True)
        return lambda operands, rows: program(operands, **reversed_table(call, operands, rows))

    def _weight_grad(self, call: Call[SparseConvProblem]) -> Step:
        p = call.problem
        v = self._v
        program = Program(call, self._v)
        channels = self._channels
        out_channels = self._out_channels
        padded = round_up(self._channels, v.rows)
        shape = (p.taps, p.groups, padded, round_up(out_channels, v.width))
        tasks = p.taps * p.groups
        fitting = min(_PARTIAL_BYTES // (math.prod(shape) * v.itemsize), _MOST_TASKS // tasks)
        partial = program.temporary((max(fitting, -(-_FEWEST_TASKS // tasks)), *shape))
        job = _Job(
            table=late_table(program),
            runs=program.late("runs"),
            features=pixels(program.operand("features", 2, unit_step=True, halves=True)),
            grad=pixels(program.operand("grad", 2, unit_step=True, halves=True)),
            partial=partial,
            groups=p.groups,
            channels=channels,
            out_channels=out_channels,
            inputs_step=row_step(v, padded),
            grads_step=row_step(v, out_channels),
            cached=self._cached,
        )
        scratch = _Scratch(
            inputs=_GATHERED * job.inputs_step,
            grads=_GATHERED * job.grads_step,
            columns=padded + v.rows,
            sum_rows=padded + v.rows,
            found=3 * _GATHERED,
        )
        program.launch(_weights, v, job, tasks=program.late("tasks"), work=program.late("work"), scratch=scratch)
        add_parts(program, partial, program.output("weight", shape), count=program.late("runs"))

        def run(operands: Operands, rows: int) -> dict[str, Array]:
            out_rows = operands["grad"].shape[0]
            runs = min(out_rows // _SHORTEST_RUN + 1, partial.shape[0])
            sums = program(
                operands,
                table=entries(operands["table"], call.frame),
                rows=rows,
                out_rows=out_rows,
                runs=runs,
                tasks=runs * tasks,
                work=out_rows * self._product.row_work,
            )["weight"]
            by_tap = np.ascontiguousarray(sums[:, :, :channels, :out_channels].swapaxes(1, 2))
            return {"weight": by_tap.reshape(p.taps, channels, p.out_channels)}

        return run


serve(SPARSE_CONV.gradient, Tiled)
