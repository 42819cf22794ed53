"""Sparse convolution, backward.

grad [out_rows, M], features [rows, C], weight [taps, C / groups, M] and table [taps, out_rows] -> gradients in the
shapes of features, weight and bias.

The features' gradient is the forward kernel, run the other way. For the weights', a task takes one tap of a run of
outputs, gathers both sides of its pairs a few rows at a time, and multiplies them into a partial sum of its own.
The runs depend on the shapes alone, and their sums are added in order. Features that are mostly zeros are skipped,
except among pairs whose gradient is not finite.
"""

import math
from typing import NamedTuple

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.sizes import equal
from oddconv.dispatch.binding import Call, Operands, serve
from oddconv.kernels.cpu.compiler.native import Floats, Int32s, Int64s, Variant, address, lowest_bit, prefetch
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.rulebook.pairs import Table, entries, late_table, present
from oddconv.kernels.cpu.runtime.machine import host
from oddconv.kernels.cpu.runtime.program import Program
from oddconv.kernels.cpu.simd.marks import SLICE, marks_if_sparse, transpose_marks
from oddconv.kernels.cpu.simd.matrix import Pixels, at, clear
from oddconv.kernels.cpu.simd.nonzero import AHEAD, Marked, multiply_nonzero, skipping
from oddconv.kernels.cpu.simd.packing import pixels
from oddconv.kernels.cpu.simd.sums import add_parts
from oddconv.kernels.cpu.simd.tile import Panels, list_rows, multiply, round_up, row_step, tiled
from oddconv.kernels.cpu.simd.vector import bits, fma, load_part, splat, store
from oddconv.kernels.cpu.sparse_conv.forward import Product, by_group
from oddconv.kernels.cpu.sparse_conv.gradients import Gradients, Step, reversed_table
from oddconv.ops.sparse_conv import SPARSE_CONV, SparseConvProblem

_GATHERED = SLICE  # pairs multiplied at a time
_FEWEST_SKIPPED = 32  # channels, among which the marks' transposition is shared
_MARGIN = 0.85  # of the break-even, for that transposition
_SHORTEST_RUN = 1024  # outputs
_MOST_TASKS = 256
_FEWEST_TASKS = 48
_PARTIAL_BYTES = 4 << 20  # more tasks than the fewest are made only while their sums fit in this


class _Steps(NamedTuple):
    """The layout of gathered rows, in panels of `v.width` channels."""

    row: int
    panel: int


class _Job(NamedTuple):
    table: Table
    runs: int
    features: Pixels
    grad: Pixels
    partial: Floats  # [runs, taps, groups, padded channels, padded outputs]
    groups: int
    channels: int  # in a group
    out_channels: int  # in a group
    padded: int  # channels
    inputs: _Steps
    grads: _Steps
    cached: int
    marks: Int64s = None  # [rows, groups, slices], for the variant that skips zeros


class _Scratch(NamedTuple):
    inputs: Floats  # [_GATHERED, channels]
    grads: Floats  # [_GATHERED, out_channels]
    marks: Int64s  # [channels in whole slices]: a bit for each gathered pair
    mark_places: Int64s
    columns: Int64s
    sum_rows: Int64s
    found: Int32s  # [3 * _GATHERED]: outputs that have a pair


@inline
def _gather(v: Variant, source: Floats, count: int, target: Floats, panel_step: int) -> int:
    """Copy a row into its panels. The variant that skips zeros returns whether a value is not finite."""
    zero = splat(v, 0)
    faults = zero
    for first in range(0, count, v.width):
        for j in range(0, v.width, v.lanes):
            value = load_part(v, source + (first + j), count - first - j)
            store(target + j, value)
            faults = fma(value, zero, faults)
        target += panel_step
    return bits(faults != zero) if v.skips else 0


@inline
def _mark_columns(job: _Job, s: _Scratch, group: int, cells: Int32s, count: int, keeps_all: int) -> None:
    """Turn the marks of the gathered rows into those of their channels."""
    slices = -(-job.channels // SLICE)
    for number in range(slices):
        words = s.marks + number * SLICE
        for i in range(count):
            words[i] = -1 if keeps_all else job.marks[(cells[s.found[i]] * job.groups + group) * slices + number]
        for i in range(count, SLICE):
            words[i] = 0
        transpose_marks(words)


def _weights(v: Variant, job: _Job, index: int, s: _Scratch) -> None:
    t = job.table
    run, group = divmod(index, job.groups)
    run, tap = divmod(run, t.taps)
    rows = job.padded
    panels = -(-job.out_channels // v.width)
    sums = job.partial + index * rows * panels * v.width
    cells = t.entries + tap * t.out_rows
    features = at(job.features, 0, 0, group * job.channels)
    grad = at(job.grad, 0, 0, group * job.out_channels)
    clear(v, s.inputs, 0 if v.skips else _GATHERED * job.inputs.row)
    clear(v, sums, rows * panels * v.width)
    for i in range(rows if v.skips else 0):
        s.columns[i] = address(s.inputs + (i // v.width * job.inputs.panel + i % v.width))
        s.mark_places[i] = address(s.marks + i)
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
        faults = 0
        for i in range(count):
            source = features + cells[s.found[i]] * job.features.pixel_step
            _gather(v, source, job.channels, s.inputs + i * job.inputs.row, job.inputs.panel)
            own = grad + s.found[i] * job.grad.pixel_step
            faults |= _gather(v, own, job.out_channels, s.grads + i * job.grads.row, job.grads.panel)
        b = Panels(s.grads, job.grads.row, job.grads.panel, panels)
        if count and v.skips:
            _mark_columns(job, s, group, cells, count, faults)
            multiply_nonzero(v, Marked(s.inputs, s.columns, s.mark_places, job.channels, count), b, s.sum_rows, sums)
        elif count:
            multiply(v, s.inputs, job.inputs.row, b, count, s.sum_rows, rows, job.cached, True)
        waiting -= count
        for i in range(waiting):
            s.found[i] = s.found[count + i]


def _launch(program: Program[SparseConvProblem], v: Variant, job: _Job) -> None:
    """Gathered rows lie whole for the tile product, and panel after panel for the one that skips zeros."""
    lengths = [row_step(v, count) for count in (job.padded, job.out_channels)]
    inputs, grads = (_Steps(v.width, _GATHERED * v.width) if v.skips else _Steps(n, v.width) for n in lengths)
    listed = job.padded + max(v.rows, AHEAD)
    scratch = _Scratch(
        inputs=_GATHERED * lengths[0],
        grads=_GATHERED * lengths[1],
        marks=round_up(job.channels, SLICE),
        mark_places=listed,
        columns=listed,
        sum_rows=listed,
        found=3 * _GATHERED,
    )
    job = job._replace(inputs=inputs, grads=grads)
    program.launch(_weights, v, job, tasks=program.late("tasks"), work=program.late("work"), scratch=scratch)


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
            padded=padded,
            inputs=_Steps(0, 0),
            grads=_Steps(0, 0),
            cached=self._cached,
        )
        skips = 0
        sparing, break_even = skipping(v, shape[3] // v.width, _GATHERED, host())
        if break_even > 0 and channels >= _FEWEST_SKIPPED:
            read = (1, job.table.rows, p.groups, channels)
            marks, skips = marks_if_sparse(
                program, job.features, read, None, break_even * _MARGIN, program.late("work")
            )
            with program.plan.when(skips):
                _launch(program, sparing._replace(weighs=1), job._replace(marks=marks))
        with program.plan.when(equal(skips, 0)):
            _launch(program, v, job)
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
